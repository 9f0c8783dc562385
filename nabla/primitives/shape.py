"""Primitives that make, move or sum elements without looking at them.

`broadcast` and `reduce_sum` are defined beside the interpreters, which apply them.
"""

import builtins
import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from ..interpreters.basics import broadcast, full, like, reduce_sum, repeat, unreduce  # noqa: F401
from ..interpreters.core import Op
from ..ir import ArrayType, Device, DeviceArray, Dim, Raw, Shape, Size, kinds
from ..ir.primitive import Labels
from ..ir.types import Axes, accumulator
from .rules import are_axes, filled, linear, replaced, require, without

INDEX = np.dtype("int64")


def _reshape_type(x: ArrayType, shape: Shape) -> ArrayType:
    require(x.size == math.prod(shape), "reshape", x, shape)
    return ArrayType(shape, x.dtype)


def _reshape_labels(before: Shape, after: Shape, **_: Any) -> Labels:
    """Two axes are cut alike if as many elements lie before each, as 6 and 2 in (6, 5), (2, 15)."""
    starts = [
        [None if n == 1 else math.prod(s[:a]) for a, n in enumerate(s)] for s in (before, after)
    ]
    shared = set(starts[0]) & set(starts[1])
    return [[k if k in shared else None for k in names] for names in starts]


reshape: Op = linear(
    "reshape",
    _reshape_type,
    lambda x, shape: x.reshape(shape),
    lambda ct, before, shape: reshape(ct, shape=before),
    shift=lambda n, shape: {"shape": (n, *shape)},
    labels=_reshape_labels,
    params={"shape": kinds.SHAPE},
    view=True,
)


def _transpose_type(x: ArrayType, axes: Axes) -> ArrayType:
    require(sorted(axes) == list(range(len(x.shape))), "transpose", x, axes)
    return ArrayType(tuple([x.shape[a] for a in axes]), x.dtype)


transpose: Op = linear(
    "transpose",
    _transpose_type,
    lambda x, axes: x.transpose(axes),
    lambda ct, _, axes: transpose(ct, axes=tuple(map(axes.index, range(len(axes))))),
    shift=lambda _, axes: {"axes": (0, *(a + 1 for a in axes))},
    labels=lambda *_, axes: (range(len(axes)), axes),
    params={"axes": kinds.COUNTS},
    view=True,
)


def _span(count: Size, step: int) -> Size:
    """How many positions `count` elements cover when they lie `step` apart."""
    return 0 if count == 0 else (count - 1) * step + 1


def _spare(outer: Shape, inner: Shape, start: Shape, step: Axes) -> Shape:
    return tuple(n - a - _span(m, k) for n, m, a, k in zip(outer, inner, start, step, strict=True))


def _require_inside(name: str, outer: Shape, inner: Shape, start: Shape, step: Axes) -> None:
    margins = (*start, *inner, *_spare(outer, inner, start, step))
    require(all(n >= 0 for n in margins) and all(k > 0 for k in step), name, outer, inner, start)


def _region(start: Shape, shape: Shape, step: Axes) -> tuple[builtins.slice, ...]:
    return tuple([builtins.slice(a, a + n * k, k) for a, n, k in zip(start, shape, step)])


def _slice_type(x: ArrayType, start: Shape, shape: Shape, step: Axes) -> ArrayType:
    _require_inside("slice", x.shape, shape, start, step)
    return ArrayType(shape, x.dtype)


def _pad_type(x: ArrayType, start: Shape, shape: Shape, step: Axes) -> ArrayType:
    _require_inside("pad", shape, x.shape, start, step)
    return ArrayType(shape, x.dtype)


def _pad_eval(x: Raw, start: Shape, shape: Shape, step: Axes) -> Raw:
    out = np.zeros(shape, x.dtype)
    out[_region(start, x.shape, step)] = x
    return out


def _shift_region(n: Size, start: Shape, shape: Shape, step: Axes) -> dict[str, Any]:
    return {"start": (0, *start), "shape": (n, *shape), "step": (1, *step)}


def _region_labels(before: Shape, after: Shape, **_: Any) -> Labels:
    return [[a if n == m else None for a, (n, m) in enumerate(zip(before, after))]] * 2


_REGION = {"start": kinds.SIZES, "shape": kinds.SHAPE, "step": kinds.COUNTS}
# `slice` reads the elements at start + i * step, and `pad` writes them there among zeros.
# In both, `shape` is the result's.
slice: Op = linear(
    "slice",
    _slice_type,
    lambda x, start, shape, step: x[_region(start, shape, step)],
    lambda ct, before, start, shape, step: pad(ct, start=start, shape=before, step=step),
    shift=_shift_region,
    labels=_region_labels,
    params=_REGION,
    view=True,
    picks=True,
)
pad: Op = linear(
    "pad",
    _pad_type,
    _pad_eval,
    lambda ct, before, start, shape, step: slice(ct, start=start, shape=before, step=step),
    shift=_shift_region,
    labels=_region_labels,
    params=_REGION,
    moves=True,
    allocates=True,
)


def _flip_type(x: ArrayType, axes: Axes) -> ArrayType:
    require(are_axes(axes, len(x.shape)), "flip", x, axes)
    return x


flip: Op = linear(
    "flip",
    _flip_type,
    lambda x, axes: np.flip(x, axes),
    lambda ct, _, axes: flip(ct, axes=axes),
    params={"axes": kinds.COUNTS},
    along="axes",
    view=True,
)


def _concatenate_type(*xs: ArrayType, axis: int) -> ArrayType:
    alike = len({(without(x.shape, [axis]), x.dtype) for x in xs}) == 1
    require(alike and all(0 <= axis < len(x.shape) for x in xs), "concatenate", *xs, axis)
    return ArrayType(replaced(xs[0].shape, axis, sum(x.shape[axis] for x in xs)), xs[0].dtype)


def _concatenate_transpose(ct: Raw, *xs: Raw, axis: int) -> list[Raw]:
    starts = accumulate((x.shape[axis] for x in xs), initial=0)
    return [slice_axis(ct, axis, start, x.shape[axis]) for start, x in zip(starts, xs)]


concatenate: Op = Op(
    "concatenate",
    _concatenate_type,
    lambda *xs, axis: np.concatenate(xs, axis),
    jvp=lambda out, xs, dxs, axis: concatenate(*filled(xs, dxs), axis=axis),
    transpose=_concatenate_transpose,
    batch=lambda over, xs, batched, axis: concatenate(*over.spread(xs, batched), axis=axis + 1),
    masking="move",
    params={"axis": kinds.COUNT},
    along="axis",
    linear=True,
    moves=True,
    allocates=True,
)


def _windows_type(x: ArrayType, axis: int, size: int, stride: int, dilation: int) -> ArrayType:
    valid = 0 <= axis < len(x.shape) and min(size, stride, dilation) > 0
    require(valid and x.shape[axis] >= _span(size, dilation), "windows", x, axis, size, dilation)
    count = (x.shape[axis] - _span(size, dilation)) // stride + 1
    return ArrayType(replaced(x.shape, axis, count, size), x.dtype)


def _windows_eval(x: Raw, axis: int, size: int, stride: int, dilation: int) -> Raw:
    count, step = (x.shape[axis] - _span(size, dilation)) // stride + 1, x.strides[axis]
    strides = replaced(x.strides, axis, step * stride, step * dilation)
    bits = x.view("u2") if x.itemsize == 2 else x  # as_strided does not know bfloat16
    shape = replaced(x.shape, axis, count, size)
    return np.lib.stride_tricks.as_strided(bits, shape, strides, writeable=False).view(x.dtype)


def _overlap_type(x: ArrayType, axis: int, length: Size, stride: int, dilation: int) -> ArrayType:
    require(0 <= axis < len(x.shape) - 1, "overlap_add", x, axis)
    out = ArrayType((*x.shape[:axis], length, *x.shape[axis + 2 :]), x.dtype)
    fits = _windows_type(out, axis, x.shape[axis + 1], stride, dilation).matches(x)
    require(fits, "overlap_add", x, axis, length, stride, dilation)
    return out


def _overlap_eval(x: Raw, axis: int, length: int, stride: int, dilation: int) -> Raw:
    out = np.zeros((*x.shape[:axis], length, *x.shape[axis + 2 :]), accumulator(x.dtype))
    lead = (builtins.slice(None),) * axis
    for k in range(x.shape[axis + 1]):
        taps = _region((k * dilation,), (x.shape[axis],), (stride,))
        out[lead + taps] += x[(*lead, builtins.slice(None), k)]
    return out.astype(x.dtype, copy=False)


_STEPS = {"axis": kinds.COUNT, "stride": kinds.COUNT, "dilation": kinds.COUNT}
# One axis becomes two: out[..., i, k, ...] = x[..., i * stride + k * dilation, ...]. With `dot`
# this is convolution, and with a reduction pooling. `overlap_add` is its transpose.
windows: Op = linear(
    "windows",
    _windows_type,
    _windows_eval,
    lambda ct, before, axis, size, **steps: overlap_add(
        ct, axis=axis, length=before[axis], **steps
    ),
    params={"size": kinds.COUNT, **_STEPS},
    along="axis",
    view=True,
)
overlap_add: Op = linear(
    "overlap_add",
    _overlap_type,
    _overlap_eval,
    lambda ct, was, axis, length, **steps: windows(ct, axis=axis, size=was[axis + 1], **steps),
    params={"length": kinds.SIZE, **_STEPS},
    along="axis",
    allocates=True,
)

iota = Op(
    "iota",
    lambda size: ArrayType((size,), INDEX),
    lambda size: np.arange(size, dtype=INDEX),
    params={"size": kinds.SIZE},
)
dim_value = Op(
    "dim_value",
    lambda size: ArrayType((), INDEX),
    lambda size: np.int64(size),
    params={"size": lambda x: type(x) is int or kinds.SIZE(x)},
)


class Transfer(Op):
    upload: Any = None  # (array, device) -> DeviceArray; the backend that has devices sets it


def _transfer_eval(x: Raw, device: Device) -> Raw:
    if isinstance(x, DeviceArray):
        if x.type.device == device:
            return x
        x = x.to_host()
    return x if device.kind == "cpu" else Transfer.upload(np.asarray(x), device)


transfer: Op = Transfer(
    "transfer",
    lambda x, device: x._replace(device=device),
    _transfer_eval,
    jvp=lambda out, xs, dxs, device: transfer(dxs[0], device=device),
    transpose=lambda ct, x, device: [transfer(ct, device=x.type.device)],
    batch=lambda axis, xs, _, device: transfer(xs[0], device=device),
    params={"device": kinds.exactly(Device)},
    takes_buffers=True,
)


def size_value(size: Size) -> Raw:
    return dim_value(size=size) if type(size) is Dim else np.array(size, INDEX)


def leading(x: Raw, shape: Shape) -> Raw:
    """Broadcasts `x` over the leading axes of `shape`, by adding trailing ones."""
    return x if x.shape == shape else broadcast(x, shape=shape, axes=tuple(range(len(x.shape))))


def reshaped(x: Raw, shape: Sequence[Size]) -> Raw:
    return x if x.shape == tuple(shape) else reshape(x, shape=tuple(shape))


def move_axis(x: Raw, source: int, destination: int) -> Raw:
    if source == destination:
        return x
    axes = list(without(range(len(x.shape)), [source]))
    axes.insert(destination, source)
    return transpose(x, axes=tuple(axes))


def slice_axis(x: Raw, axis: int, start: Size, count: Size, step: int = 1) -> Raw:
    rank = len(x.shape)
    return slice(
        x,
        start=replaced([0] * rank, axis, start),
        shape=replaced(x.shape, axis, count),
        step=replaced([1] * rank, axis, step),
    )
