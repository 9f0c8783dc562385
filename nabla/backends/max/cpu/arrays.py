"""Rules that move, reduce or index arrays, each called as `rule(builder, out, *xs, **params)`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nabla.backends.max.cpu import formulas
from nabla.backends.max.cpu.builder import Builder, repeated_axes
from nabla.backends.max.cpu.catalogue import CUMSUM_LANES, combining
from nabla.backends.max.cpu.formulas import accumulated, constant, convert, stored_dtype, unsigned
from nabla.backends.max.cpu.loops import LANES, Loop, Reduction
from nabla.backends.max.cpu.schedule import Argument, Call
from nabla.backends.max.cpu.views import Shape, Value, View, dense, rearrange, views_in
from nabla.backends.max.sizes import Quotient, Size, typical
from nabla.ir import ArrayType, is_float
from nabla.primitives.shape import INDEX

Axes = tuple[int, ...]
_RUN = 1024  # terms that one running total may take; with more it would drift
_COMBINE = {"add": "add", "mul": "mul", "max": "maximum", "min": "minimum", "set": "set"}


def broadcast(b: Builder, out: ArrayType, x: Value, shape: Shape, axes: Axes) -> Value:
    if math.prod(shape) != math.prod(x.shape) and any(view.buffer for view in views_in(x)):
        x = b.view(x)
    return rearrange(x, shape, lambda view: view.broadcast(shape, axes))


def reshape(b: Builder, out: ArrayType, x: Value, shape: Shape) -> Value:
    if not all(view.reshape(shape) for view in views_in(x)):
        x = b.dense(x)
        return dense(x.buffer, x.dtype, shape, x.offset)
    return rearrange(x, shape, lambda view: view.reshape(shape))


def transposed(x: Value, axes: Sequence[int]) -> Value:
    if list(axes) == sorted(axes):
        return x
    return rearrange(x, tuple(x.shape[i] for i in axes), lambda view: view.transpose(axes))


def _slice(b: Builder, out: ArrayType, x: Value, start: Shape, shape: Shape, step: Axes) -> Value:
    return rearrange(x, shape, lambda view: view.window(start, shape, step))


def _flip(b: Builder, out: ArrayType, x: Value, axes: Axes) -> Value:
    start = tuple(n - 1 if i in axes else 0 for i, n in enumerate(x.shape))
    step = tuple(-1 if i in axes else 1 for i in range(len(x.shape)))
    return _slice(b, out, x, start, x.shape, step)


def _zeros(b: Builder, shape: Shape, dtype: np.dtype) -> View:
    result = b.allocate(shape, dtype)
    b.run(Loop(shape, {result: constant(0, dtype, shape)}))
    return result


def _pad(b: Builder, out: ArrayType, x: Value, start: Shape, shape: Shape, step: Axes) -> Value:
    result = _zeros(b, shape, x.dtype)
    b.run(Loop(x.shape, {result.window(start, x.shape, step): x}))
    return result


def _concatenate(b: Builder, out: ArrayType, *xs: Value, axis: int) -> Value:
    result, start = b.allocate(out.shape, out.dtype), 0
    for x in xs:
        b.run(Loop(x.shape, {result.window((0,) * axis + (start,), x.shape): x}))
        start += x.shape[axis]
    return result


def windowed(x: View, shape: Shape, axis: int, stride: int, dilation: int) -> View:
    step = x.strides[axis]
    strides = (*x.strides[:axis], step * stride, step * dilation, *x.strides[axis + 1 :])
    return replace(x, shape=shape, strides=strides)


def _windows(b: Builder, out: ArrayType, x: Value, size: int, **params: int) -> Value:
    return windowed(b.view(x), out.shape, **params)


def _overlap_add(b: Builder, out: ArrayType, x: Value, length: Size, **params: int) -> Value:
    x, axis = accumulated(x), params["axis"]
    count, size = x.shape[axis : axis + 2]
    if params["dilation"] == 1 and params["stride"] == size and count * size == length:
        # The windows tile the axis, as pooling's do. Adding to zero makes a negative zero positive.
        x = formulas.apply("add", x.dtype, x, constant(0, x.dtype, x.shape))
        return convert(reshape(b, out, x, out.shape), out.dtype)
    result = _zeros(b, out.shape, x.dtype)
    b.run(Loop(x.shape, {windowed(result, x.shape, **params): x}, overlapping=(axis, axis + 1)))
    return convert(result, out.dtype)


def _identity(operation: str, dtype: np.dtype) -> Any:
    if operation in ("add", "mul"):
        return int(operation == "mul")
    limits = (-np.inf, np.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return limits[operation == "minimum"]


def _parts(x: Value, axes: Axes) -> int:
    """Into how many partial results to cut a long reduction, for threads and for accuracy."""
    depth = math.prod(typical(x.shape[i]) for i in axes)
    kept = math.prod(map(typical, x.shape)) // depth
    largest = max(views_in(x), key=lambda view: view.footprint, default=None)
    along_rows = kept >= 16 and largest and any(largest.strides[i] == 1 for i in axes)
    for_accuracy = (2 * depth - 1) // (LANES * _RUN if along_rows else _RUN)
    has_tasks = (along_rows and depth <= 1 << 16) or (kept >= 2048 and depth <= 4096)
    parts = max(1 if has_tasks else min(256, depth // 128, depth * kept // 8192), for_accuracy, 1)
    return 1 << parts.bit_length() - 1


def _outermost(x: Value, axes: Axes) -> int:
    largest = max(views_in(x), key=lambda view: view.footprint, default=None)
    return max(axes, key=lambda i: (x.shape[i] != 1, largest and abs(typical(largest.strides[i]))))


def _is_one_run(x: Value, axes: Axes) -> bool:
    """Whether every view goes through these axes at one stride, so that a loop merges them."""
    for view in views_in(x):
        steps = [(view.strides[i], x.shape[i]) for i in axes if x.shape[i] != 1]
        steps.sort(key=lambda step: abs(typical(step[0])))
        if any(stride * n != outer for (stride, n), (outer, _) in zip(steps, steps[1:])):
            return False
    return True


def reduce(b: Builder, x: Value, operation: str, axes: Axes) -> Value:
    """Reduces a value that is already `accumulated`."""
    kept = [i for i in range(len(x.shape)) if i not in axes]
    shape = tuple(x.shape[i] for i in kept)
    identity = constant(_identity(operation, x.dtype), x.dtype, shape)
    if 0 in x.shape:
        return identity
    if all(x.shape[i] == 1 for i in axes):
        return reshape(b, ArrayType(shape, x.dtype), x, shape)
    if repeated := [i for i in repeated_axes(x) if i not in axes]:  # one result serves them all
        small = tuple(1 if i in repeated else n for i, n in enumerate(x.shape))
        once = reduce(b, rearrange(x, small, lambda view: view.window((), small)), operation, axes)
        return b.view(once).broadcast(shape, range(len(shape)))
    parts, outermost = _parts(x, axes), _outermost(x, axes)
    depth = math.prod(typical(x.shape[i]) for i in axes if i != outermost)
    # Parts cut one axis alone: the outermost, or else a short one if vectors run along that.
    first: Axes = ()
    if depth > LANES * _RUN:
        first = tuple(i for i in axes if i != outermost)
    elif depth < _RUN < typical(x.shape[outermost]) // 4 and not _is_one_run(x, axes):
        first = (outermost,)
    if first and is_float(x.dtype):
        rest = tuple(k - sum(i < k for i in first) for k in axes if k not in first)
        return reduce(b, reduce(b, x, operation, first), operation, rest)
    partial = b.allocate((parts, *shape), x.dtype)
    result = dense(partial.buffer, x.dtype, shape)
    spread = result.broadcast(x.shape, kept)
    reduction = Reduction(operation, identity, x, axes, spread, parts, partial.strides[0])
    b.run(Loop(x.shape, reduction=reduction))
    return result if parts == 1 else reduce(b, partial, operation, (0,))


def _reduction(operation: str) -> Callable[..., Value]:
    return lambda b, out, x, axes: convert(reduce(b, accumulated(x), operation, axes), out.dtype)


def _along(
    b: Builder,
    kernel: str,
    shape: Shape,
    axis: int,
    arguments: Sequence[Argument],
    counts: Sequence[Size | Quotient],
    elements: Size,
    cycles: float,
) -> None:
    """Calls a kernel of `kernels/indexing.mojo`."""
    sizes = [math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])]
    b.emit(Call(kernel, [*sizes, *arguments], counts, elements, cycles))


def _gather(b: Builder, out: ArrayType, x: Value, index: Value) -> Value:
    axis, result = len(index.shape) - 1, b.allocate(out.shape, out.dtype)
    arguments = [index.shape[axis], b.dense(x), b.dense(index), result]
    kernel = f"gather[{stored_dtype(unsigned(x.dtype))}]"
    _along(b, kernel, x.shape, axis, arguments, index.shape, out.size, 1)
    return result


def _scatter(
    b: Builder,
    out: ArrayType,
    x: Value,
    index: Value,
    updates: Value,
    op: str,
    in_place: bool = False,
) -> Value:
    if op != "set":
        x, updates = accumulated(x), accumulated(updates)
    axis = len(index.shape) - 1
    if in_place and isinstance(x, View) and x.is_dense:
        result = x
    else:
        result = b.allocate(x.shape, x.dtype)
        b.run(Loop(x.shape, {result: x}))
    combine = "maximum" if out.dtype.kind == "b" and op == "add" else _COMBINE[op]
    arguments = [index.shape[axis], result, b.dense(index), b.dense(updates)]
    kernel, size = f"scatter[{combining(x.dtype, combine)}]", math.prod(updates.shape)
    if op == "add" and is_float(x.dtype) and typical(m := index.shape[axis]) > _RUN:
        lead, room = x.shape[:axis], typical(m) // 250 + 1
        arguments.append(b.allocate((*lead, room), INDEX))
        arguments.append(b.allocate((*lead, room, *x.shape[axis + 1 :]), x.dtype))
        kernel = f"scatter_sum[{stored_dtype(x.dtype)}]"
    _along(b, kernel, x.shape, axis, arguments, x.shape[:axis], size, 1)
    return convert(result, out.dtype)


def _cumsum(b: Builder, out: ArrayType, x: Value, axis: int, reverse: bool) -> Value:
    x = b.dense(accumulated(x))
    result, inner = b.allocate(x.shape, x.dtype), math.prod(x.shape[axis + 1 :])
    lanes = 1 if inner == 1 else CUMSUM_LANES
    kernel = f"cumsum[{stored_dtype(x.dtype if is_float(x.dtype) else unsigned(x.dtype))}, {lanes}]"
    counts = [*x.shape[:axis], Quotient(inner, lanes)]
    _along(b, kernel, x.shape, axis, [int(reverse), x, result], counts, out.size, 4 / lanes)
    return convert(result, out.dtype)


def _rows(b: Builder, x: Value, axis: int) -> tuple[View, list[int]]:
    order = [i for i in range(len(x.shape)) if i != axis] + [axis]
    return b.dense(accumulated(transposed(x, order))), order


def _position(largest: bool) -> Callable[..., Value]:
    def rule(b: Builder, out: ArrayType, x: Value, axis: int) -> Value:
        (rows, _), result = _rows(b, x, axis), b.allocate(out.shape, INDEX)
        kernel, size = f"position[{stored_dtype(rows.dtype)}, {largest}]", math.prod(x.shape)
        _along(b, kernel, rows.shape, len(out.shape), [rows, result], out.shape, size, 2)
        return result

    return rule


def _argsort(b: Builder, out: ArrayType, x: Value, axis: int) -> Value:
    rows, order = _rows(b, x, axis)
    result, spare = b.allocate(rows.shape, INDEX), b.allocate(rows.shape, INDEX)
    kernel, last = f"argsort[{stored_dtype(rows.dtype)}]", len(order) - 1
    _along(b, kernel, rows.shape, last, [rows, result, spare], rows.shape[:last], out.size, 100)
    return transposed(result, [order.index(i) for i in range(len(order))])


RULES: dict[str, Callable[..., Any]] = {
    "broadcast": broadcast,
    "reshape": reshape,
    "transpose": lambda b, out, x, axes: transposed(x, axes),
    "slice": _slice,
    "flip": _flip,
    "pad": _pad,
    "concatenate": _concatenate,
    "windows": _windows,
    "overlap_add": _overlap_add,
    "iota": lambda b, out, size: dense(None, INDEX, (size,)),
    "dim_value": lambda b, out, size: dense(None, INDEX, (), size),
    "transfer": lambda b, out, x, device: x,
    "reduce_sum": _reduction("add"),
    "reduce_prod": _reduction("mul"),
    "reduce_max": _reduction("maximum"),
    "reduce_min": _reduction("minimum"),
    "argmax": _position(largest=True),
    "argmin": _position(largest=False),
    "argsort": _argsort,
    "cumsum": _cumsum,
    "gather": _gather,
    "scatter": _scatter,
    "threefry": lambda b, out, *words: formulas.threefry(*words),
}
