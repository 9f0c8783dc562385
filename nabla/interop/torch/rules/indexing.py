"""Reading and writing at indices."""

from __future__ import annotations

from typing import Any

from .... import numpy as xp
from ....nn import functional as F
from ....tensors.handle import require
from .shapes import along, span
from .table import aten, each


def _key(indices: list[Any]) -> tuple[Any, ...]:
    """PyTorch takes uint8 for a mask, as it did before it had bools."""
    return tuple(
        slice(None) if i is None else i != 0 if i.dtype == xp.uint8 else i for i in indices
    )


@aten("embedding")
def _embedding(weight: Any, indices: Any, padding_index: int) -> Any:
    rows = F.embedding(indices, weight)
    if padding_index < 0:
        return rows
    return xp.where((indices == padding_index)[..., None], rows.detach(), rows)


@aten("index_put _unsafe_index_put")
def _index_put(x: Any, indices: list[Any], values: Any, accumulate: bool) -> Any:
    key, values = _key(indices), values.astype(x.dtype)
    if indices[-1] is not None and key[-1].dtype == xp.bool and values.ndim == 0:
        if all(i is None for i in indices[:-1]):  # `x[mask] = 0` need not know the mask's count
            mask = key[-1][(..., *[None] * (x.ndim - len(key) + 1 - key[-1].ndim))]
            return xp.where(mask, x + values if accumulate else values, x)
    return x.at[key].add(values) if accumulate else x.at[key].set(values)


@aten("gather")
def _gather(x: Any, dim: int, index: Any, *, sparse_grad: bool = False) -> Any:
    require(index >= 0, "gather: the index {} is negative", index, "IndexError")
    corner = [slice(None if a == dim % x.ndim else n) for a, n in enumerate(index.shape)]
    return xp.take_along_axis(x[tuple(corner)], index, dim)


def _scattered(x: Any, dim: int, index: Any, source: Any) -> tuple[Any, Any]:
    """The places that `index` names along one axis, and the values that go there."""
    key = list(xp.meshgrid(*map(xp.arange, index.shape), indexing="ij", sparse=True))
    key[dim] = index
    source = xp.asarray(source, x.dtype)
    return x.at[tuple(key)], source[tuple(map(slice, index.shape))] if source.ndim else source


@aten("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def _scatter(x: Any, dim: int, index: Any, source: Any, *, reduce: str = "set") -> Any:
    places, values = _scattered(x, dim, index, source)
    return getattr(places, reduce)(values)


@aten("scatter_reduce")
def _scatter_reduce(
    x: Any, dim: int, index: Any, source: Any, reduce: str, *, include_self: bool = True
) -> Any:
    how = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "max", "amin": "min"}[reduce]
    if not include_self:
        info = xp.iinfo(x.dtype) if x.dtype.kind in "iu" else None
        low, high = (info.min, info.max) if info else (-xp.inf, xp.inf)
        x = _scatter(x, dim, index, {"add": 0, "multiply": 1, "max": low, "min": high}[how])
    total = _scatter(x, dim, index, source, reduce=how)
    if reduce != "mean":
        return total
    count = xp.maximum(_scatter(xp.full_like(x, include_self), dim, index, 1, reduce="add"), 1)
    return total // count if x.dtype.kind in "iu" else total / count


each(
    {
        "index.Tensor _unsafe_index": lambda x, indices: x[_key(indices)],
        "index_select": lambda x, dim, index: x[along(x, dim, index.reshape(-1))],
        "slice_scatter": lambda x, y, dim, *bounds: x.at[along(x, dim, span(*bounds))].set(y),
        "select_scatter": lambda x, y, dim, i: x.at[along(x, dim, i)].set(y),
        "scatter_add": lambda x, dim, index, source: _scatter(x, dim, index, source, reduce="add"),
        "nonzero": lambda x: xp.argwhere(x),
        "masked_select": lambda x, mask: (both := xp.broadcast_arrays(x, mask))[0][both[1]],
        "one_hot": lambda x, n: F.embedding(x, xp.eye(x.max().item() + 1 if n < 0 else n)),
    }
)
