"""Making tensors, and moving their elements."""

from __future__ import annotations

import math
from typing import Any

from .... import numpy as xp
from ....ir.types import accumulator
from ....random import keyless
from .table import aten, each


def _axis(x: Any, dim: int) -> int:
    return dim % max(x.ndim, 1)  # PyTorch lets a scalar have an axis 0


def along(x: Any, dim: int, key: Any) -> tuple[Any, ...]:
    """The index that applies `key` to one axis."""
    return (*[slice(None)] * _axis(x, dim), key)


def span(start: Any, end: Any, step: Any = 1) -> slice:
    # PyTorch writes an open end as the largest int64, and comparing would fix a dynamic size.
    return slice(start, None if type(end) is int and end >= 2**62 else end, step)


@aten("expand")
def _expand(x: Any, sizes: list[Any], *, implicit: bool = False) -> Any:
    own = (*[1] * (len(sizes) - x.ndim), *x.shape)
    return xp.broadcast_to(x, [m if type(n) is int and n == -1 else n for m, n in zip(own, sizes)])


@aten("squeeze")
def _squeeze(x: Any, dims: Any = None) -> Any:
    dims = range(x.ndim) if dims is None else dims if type(dims) is list else [dims]
    axes = {_axis(x, dim) for dim in dims}
    return x.reshape([n for axis, n in enumerate(x.shape) if axis not in axes or n != 1])


@aten("flatten.using_ints")
def _flatten(x: Any, first: int, last: int) -> Any:
    first, end = _axis(x, first), _axis(x, last) + 1
    return x.reshape((*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:]))


@aten("unflatten.int")
def _unflatten(x: Any, dim: int, sizes: list[Any]) -> Any:
    return x.reshape((*x.shape[: _axis(x, dim)], *sizes, *x.shape[_axis(x, dim) + 1 :]))


@aten("split_with_sizes split.sizes split.Tensor unsafe_split.Tensor")
def _split(x: Any, sizes: Any, dim: int) -> Any:
    if type(sizes) is not list:
        sizes = [sizes] * max(-(-x.shape[dim] // sizes), 1)
    starts = [sum(sizes[:i]) for i in range(len(sizes))]
    return [x[along(x, dim, slice(start, start + n))] for start, n in zip(starts, sizes)]


@aten("cat concat")
def _cat(xs: list[Any], dim: int, *, out_dtype: Any) -> Any:
    kept = [x for x in xs if x._shape != (0,)] or xs  # an empty vector goes with any shape
    return xp.concatenate([x.astype(out_dtype) for x in kept], dim)


@aten("arange")
def _arange(*bounds: Any, dtype: Any = None, out_dtype: Any) -> Any:
    exact = all(isinstance(n, int) for n in bounds)
    return xp.arange(*bounds, dtype=xp.int64 if exact else xp.float64)  # type: ignore[misc]


@aten("pad constant_pad_nd")
def pad(x: Any, amounts: list[Any], mode: Any = "constant", value: Any = None) -> Any:
    """`amounts` are pairs, from the last axis backwards. A negative one crops."""
    if type(mode) is not str:
        mode, value = "constant", mode
    pairs = [(0, 0)] * (x.ndim - len(amounts) // 2) + [*zip(amounts[::2], amounts[1::2])][::-1]
    options = {"constant_values": value or 0} if mode == "constant" else {}
    mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    x = xp.pad(x, [(max(a, 0), max(b, 0)) for a, b in pairs], mode, **options)
    return x[tuple(slice(max(-a, 0), b if b < 0 else None) for a, b in pairs)]


def _full(sizes: Any, value: Any, *, dtype: Any = None, out_dtype: Any) -> Any:
    return xp.full(sizes, value, out_dtype)


def _made(name: str, make: Any) -> None:
    """The three forms of an op that needs only a shape and a dtype."""
    each(
        {
            name: lambda sizes, *, dtype=None, out_dtype: make(sizes, out_dtype),
            f"new_{name}": lambda x, sizes, *, dtype=None, out_dtype: make(sizes, out_dtype),
            f"{name}_like": lambda x, *, dtype=None, out_dtype: make(x.shape, out_dtype),
        }
    )


_made("zeros", xp.zeros)
_made("empty", xp.zeros)
_made("ones", xp.ones)
_made("rand", lambda sizes, dtype: keyless.uniform(sizes, dtype=dtype))
_made("randn", lambda sizes, dtype: keyless.normal(sizes, dtype=dtype))

each(
    {
        # Every result is converted to the dtype that PyTorch gave it.
        "to _to_copy type_as": lambda x, like=None, *, dtype=None: x,
        "alias clone contiguous lift_fresh_copy": lambda x: x,
        "detach": lambda x: x.detach(),
        "_assert_tensor_metadata": lambda x, size, stride, dtype: None,  # `run` checks each type
        "sym_constrain_range_for_size": lambda size, *, min=None, max=None: None,  # asserted too
        "sym_size.int": lambda x, dim: x.shape[dim],
        "sym_numel": lambda x: math.prod(x.shape),
        "item _local_scalar_dense": lambda x: x.item(),
        "view.default reshape _unsafe_view": lambda x, sizes: x.reshape(sizes),
        "view_as reshape_as": lambda x, y: x.reshape(y.shape),
        "expand_as": lambda x, y: xp.broadcast_to(x, y.shape),
        "unsqueeze": lambda x, dim: xp.expand_dims(x, dim),
        "permute": lambda x, dims: xp.permute_dims(x, dims),
        "transpose.int": lambda x, a, b: xp.swapaxes(x, a, b) if x.ndim else x,
        "t numpy_T": lambda x: xp.permute_dims(x),
        "slice.Tensor": lambda x, dim, *bounds: x[along(x, dim, span(*bounds))],
        "select.int": lambda x, dim, i: x[along(x, dim, i)],
        "unbind.int": lambda x, dim: xp.unstack(x, axis=dim),
        "chunk": lambda x, count, dim: _split(x, -(-x.shape[dim] // count), dim),
        "stack": lambda xs, dim, *, out_dtype: xp.stack([x.astype(out_dtype) for x in xs], dim),
        "repeat": lambda x, counts: xp.tile(x, counts),
        "repeat_interleave.self_int": lambda x, count, dim: xp.repeat(x, count, dim),
        "flip": lambda x, dims: xp.flip(x, tuple(dims)),
        "roll": lambda x, shifts, dims: (
            xp.roll(x, tuple(shifts), tuple(dims)) if dims else xp.roll(x, shifts[0])
        ),
        "tril": lambda x, k: xp.tril(x, k),
        "triu": lambda x, k: xp.triu(x, k),
        "diagonal": lambda x, k, a, b: xp.diagonal(x, k, a, b),
        "copy": lambda x, source: xp.broadcast_to(source, x.shape),
        "fill": lambda x, value: xp.full(x.shape, value, x.dtype),
        "full": _full,
        "full_like": lambda x, value, *, dtype=None, out_dtype: xp.full(x.shape, value, out_dtype),
        "new_full": lambda x, sizes, value, *, dtype=None, out_dtype: xp.full(
            sizes, value, out_dtype
        ),
        "scalar_tensor": lambda value, *, dtype=None, out_dtype: xp.full((), value, out_dtype),
        "empty_permuted empty_strided": lambda sizes, order, *, dtype=None: xp.zeros(sizes),
        "bernoulli.default": lambda p: keyless.uniform(p.shape, dtype=accumulator(p.dtype)) < p,
        "bernoulli.p": lambda x, p: keyless.uniform(x.shape, dtype=xp.float32) < p,
        "exponential": lambda x, rate: (
            -xp.log1p(-keyless.uniform(x.shape, dtype=accumulator(x.dtype))) / rate
        ),
        "uniform": lambda x, low, high: keyless.uniform(x.shape, low, high, dtype=x.dtype),
        "normal_functional": lambda x, mean, std: keyless.normal(x.shape, mean, std, dtype=x.dtype),
    }
)
