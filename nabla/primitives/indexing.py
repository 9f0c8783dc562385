"""One gather and its scatter.

With B any leading axes and R any trailing ones, the operand has shape B + (n,) + R, the indices
B + (m,), and the gathered values or the updates B + (m,) + R. Indices are int64 and in range: the
functions in `ops` check and clamp them first.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..interpreters.batch import Axis
from ..interpreters.core import Op
from ..interpreters.cotangents import is_linear, not_linear
from ..interpreters.summing import add_at
from ..ir import ArrayType, Raw, Shape, kinds
from ..ir.primitive import Labels
from . import shape as s
from .elementwise import as_dtype, div, eq, mul, select
from .reduction import argsort
from .rules import filled, jvp_of, partials, replaced, require
from .shape import INDEX, like

_COMBINE: dict[str, Any] = {
    "add": add_at,
    "mul": np.multiply.at,
    "min": np.minimum.at,
    "max": np.maximum.at,
}


def _gather_type(x: ArrayType, index: ArrayType) -> ArrayType:
    axis = len(index.shape) - 1
    fits = 0 <= axis < len(x.shape) and x.shape[:axis] == index.shape[:axis]
    require(fits and index.dtype == INDEX, "gather", x, index)
    return ArrayType(replaced(x.shape, axis, index.shape[axis]), x.dtype)


def _rows(x: np.ndarray, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The operand with its leading and indexed axes merged, and the indices into that."""
    lead, n = index.shape[:-1], x.shape[index.ndim - 1]
    count = math.prod(lead)
    if lead:
        index = index + (np.arange(count) * n).reshape(*lead, 1)
    return x.reshape(count * n, *x.shape[len(lead) + 1 :]), index


def _gather_eval(x: Raw, index: Raw) -> Raw:
    if index.ndim > 1 and index.size and not any(index.strides[:-1]):
        return x.take(index[(0,) * (index.ndim - 1)], index.ndim - 1)
    rows, index = _rows(x, index)
    return rows.take(index, 0)


def _gather_batch(over: Axis, args: Sequence[Raw], batched: Sequence[bool]) -> Raw:
    if batched[0]:
        return gather(*over.spread(args, batched))
    # All the examples read one operand, so they are just more indices.
    x, index = args
    axis, m = len(index.shape) - 2, index.shape[-1]
    index = s.reshape(s.move_axis(index, 0, axis), shape=(*x.shape[:axis], over.size * m))
    out = s.reshape(gather(x, index), shape=replaced(x.shape, axis, over.size, m))
    return s.move_axis(out, axis, 0)


def _gather_labels(x: Shape, index: Shape, out: Shape) -> Labels:
    axes = range(len(x))
    return replaced(axes, len(index) - 1, None), axes[: len(index)], axes


gather: Op = Op(
    "gather",
    _gather_type,
    _gather_eval,
    jvp=partials(lambda dx, out, x, index: gather(dx, index), None),
    transpose=lambda ct, x, index: [scatter(like(x, 0), index, ct, op="add"), None],
    batch=_gather_batch,
    labels=_gather_labels,
    picks=True,
    masking="move",
    params={},
    allocates=True,
)


def _scatter_type(x: ArrayType, index: ArrayType, updates: ArrayType, op: str) -> ArrayType:
    fits = _gather_type(x, index).matches(updates)
    require(fits and (op == "set" or op in _COMBINE), "scatter", x, index, updates, op)
    return x


def _scatter_eval(x: Raw, index: Raw, updates: Raw, op: str) -> Raw:
    out = np.array(x, s.accumulator(x.dtype), order="C")
    rows, index = _rows(out, index)
    width = math.prod(rows.shape[1:])
    if op == "set":
        rows[index.ravel()] = updates.reshape(index.size, *rows.shape[1:])
    else:  # `ufunc.at` is quick only in one dimension
        flat = index if width == 1 else (index * width)[..., None] + np.arange(width)
        _COMBINE[op](out.reshape(-1), flat.ravel(), updates.astype(out.dtype, copy=False).ravel())
    return out.astype(x.dtype, copy=False)


def _scatter_product(x: Raw, index: Raw, updates: Raw) -> Raw:
    """Multiplies the updates that share an index by doubling, so that no derivative divides."""
    axis, m = len(index.shape) - 1, int(index.shape[-1])
    order = argsort(index, axis=axis)
    index, factors = gather(index, order), gather(updates, order)
    for gap in (2**k for k in range(max(m - 1, 0).bit_length())):
        early, late = (s.slice_axis(factors, axis, start, m - gap) for start in (0, gap))
        same = eq(*(s.slice_axis(index, axis, start, m - gap) for start in (0, gap)))
        late = select(s.leading(same, late.shape), mul(early, late), late)
        factors = s.concatenate(s.slice_axis(factors, axis, 0, gap), late, axis=axis)
    return mul(x, scatter(like(x, 1), index, factors, op="set"))


def _scatter_jvp(out: Raw, primals: Sequence[Raw], tangents: Sequence[Raw], op: str) -> Raw:
    if op == "mul":
        return jvp_of(_scatter_product)(out, primals, tangents)
    x, index, updates = primals
    if op == "add" and tangents[2] is None:
        return tangents[0]
    dx, du = filled([x, updates], tangents[::2])
    if op in ("add", "set"):
        return scatter(dx, index, du, op=op)
    kept, won = as_dtype(eq(x, out), x.dtype), as_dtype(eq(updates, gather(out, index)), x.dtype)
    total = scatter(mul(dx, kept), index, mul(du, won), op="add")
    return div(total, scatter(kept, index, won, op="add"))


def _scatter_transpose(ct: Raw, x: Any, index: Raw, updates: Any, op: str) -> list[Raw]:
    if op not in ("add", "set"):
        raise not_linear(f"a scatter with {op}")
    du = gather(ct, index) if is_linear(updates) else None
    if op == "add":
        return [ct, None, du]
    if du is not None:  # of the updates that share an index, only the last was kept
        axis = len(index.shape) - 1
        turn = s.broadcast(s.iota(size=index.shape[axis]), shape=index.shape, axes=(axis,))
        last = scatter(s.full(ct.shape[: axis + 1], 0, INDEX), index, turn, op="max")
        du = select(s.leading(eq(gather(last, index), turn), du.shape), du, like(du, 0))
    return [scatter(ct, index, like(updates, 0), op="set") if is_linear(x) else None, None, du]


def _scatter_labels(x: Shape, index: Shape, updates: Shape, out: Shape, op: str) -> Labels:
    table = replaced(range(len(x)), len(index) - 1, None)
    return table, table[: len(index)], table, table


# `op` is "set", where the last write wins, or "add", "mul", "min" or "max".
scatter: Op = Op(
    "scatter",
    _scatter_type,
    _scatter_eval,
    jvp=_scatter_jvp,
    transpose=_scatter_transpose,
    batch=lambda over, args, batched, op: scatter(*over.spread(args, batched), op=op),
    labels=_scatter_labels,
    masking="move",
    params={"op": kinds.TEXT},
    allocates=True,
)
