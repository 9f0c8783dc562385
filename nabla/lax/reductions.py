"""JAX's reductions, over axes or windows, its running ones, and sorting. Dtypes never widen."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from .. import primitives as p
from ..ir import Raw
from ..ir.types import ARITHMETIC, BITS, FLOATS, accumulator
from ..ops import elementwise as e
from ..ops import reduction as r
from ..ops import sorting, statistics
from ..ops.indexing.gathering import gather_along
from ..ops.shaping import flip, permuted
from ..primitives.rules import replaced, without
from ..pytrees.flat import Flat
from ..tensors.dtypes import DType, as_dtype, extremes
from ..tensors.handle import (
    HOST,
    ArrayLike,
    as_axes,
    as_axis,
    broadcast_raw,
    same_shape,
    tensor_of,
    unwrap,
    wrap,
)
from ..tensors.tensor import Tensor
from ..tracebacks import entry_point
from ..transforms.vmap import vmap
from .control import associative_scan
from .convolution import dilated, steps
from .shapes import padtype_to_pads, pairs_of, spaced

Axes = Sequence[int]


def _keeping_dtype(function: Callable[..., Tensor], x: ArrayLike, axes: Axes) -> Tensor:
    return function(x := tensor_of(x), axis=tuple(axes)).astype(x.dtype)


def reduce_sum(operand: ArrayLike, axes: Axes) -> Tensor:
    """The sum over these axes."""
    return _keeping_dtype(r.sum, operand, axes)


def reduce_prod(operand: ArrayLike, axes: Axes) -> Tensor:
    """The product over these axes."""
    return _keeping_dtype(r.prod, operand, axes)


def _extreme(function: Callable[..., Tensor], end: int, x: ArrayLike, axes: Axes) -> Tensor:
    x = tensor_of(x)
    empty = {"initial": extremes(x.dtype)[end]} if 0 in x._shape else {}
    return function(x, axis=tuple(axes), **empty)


def reduce_max(operand: ArrayLike, axes: Axes) -> Tensor:
    """The largest over these axes. Ties share the slope."""
    return _extreme(r.max, 0, operand, axes)


def reduce_min(operand: ArrayLike, axes: Axes) -> Tensor:
    """The smallest over these axes. Ties share the slope."""
    return _extreme(r.min, 1, operand, axes)


def _bitwise(name: str, join: Any, on_bools: Any, operand: ArrayLike, axes: Axes) -> Tensor:
    x = wrap(*e.operands(name, BITS, operand))
    if on_bools and x.dtype == DType.bool:
        return on_bools(x, axis=tuple(axes))
    zero = wrap(p.full((), 0, x.dtype))
    return reduce(x, ~zero if join is e.bitwise_and else zero, join, axes)


def reduce_and(operand: ArrayLike, axes: Axes) -> Tensor:
    """The bits that are set in every element over these axes."""
    return _bitwise("reduce_and", e.bitwise_and, r.all, operand, axes)


def reduce_or(operand: ArrayLike, axes: Axes) -> Tensor:
    """The bits that are set in some element over these axes."""
    return _bitwise("reduce_or", e.bitwise_or, r.any, operand, axes)


def reduce_xor(operand: ArrayLike, axes: Axes) -> Tensor:
    """The bits that are set in an odd number of elements over these axes."""
    return _bitwise("reduce_xor", e.bitwise_xor, None, operand, axes)


def argmax(operand: ArrayLike, axis: int, index_dtype: Any) -> Tensor:
    """The index of the first largest element along an axis."""
    return r.argmax(operand, operator.index(axis)).astype(as_dtype(index_dtype, "argmax"))


def argmin(operand: ArrayLike, axis: int, index_dtype: Any) -> Tensor:
    """The index of the first smallest element along an axis."""
    return r.argmin(operand, operator.index(axis)).astype(as_dtype(index_dtype, "argmin"))


_DIRECT: dict[Any, Callable[[Tensor, Axes], Tensor]] = {
    e.add: reduce_sum,
    operator.add: reduce_sum,
    e.multiply: reduce_prod,
    operator.mul: reduce_prod,
    e.maximum: reduce_max,
    e.minimum: reduce_min,
}


def _direct(computation: Any) -> Any:
    return next((direct for known, direct in _DIRECT.items() if known is computation), None)


def _initial(name: str, operands: Flat, init: Any) -> list[Raw]:
    leaves = operands.treedef.flatten_up_to(init, f"{name}: the initial value")
    starts = [unwrap(leaf, x.dtype) for leaf, x in zip(leaves, operands.values, strict=True)]
    shapes = [x.shape for x in operands.values]
    if (
        not shapes
        or any(x.shape for x in starts)
        or not all(same_shape(s, shapes[0]) for s in shapes)
    ):
        raise ValueError(
            f"{name}: takes operands of one shape and scalar initial values, but got the shapes "
            f"{shapes} and {[x.shape for x in starts]}"
        )
    return starts


def _as_rows(x: Raw, axes: Axes) -> Raw:
    """A matrix with a row for each result, and these axes merged along it."""
    kept = without(range(len(x.shape)), axes)
    shape = [math.prod(x.shape[a] for a in group) for group in (kept, axes)]
    return p.reshaped(permuted(x, [*kept, *axes]), shape)


def _reduced(name: str, flat: Flat, xs: list[Raw], starts: list[Raw], join: Any, axes: Axes) -> Any:
    shape, count = without(xs[0].shape, axes), int(math.prod(xs[0].shape[a] for a in axes))
    if (direct := _direct(join)) and len(xs) == 1:
        return flat.fill([_with_start(direct(wrap(xs[0]), axes), starts[0], join)])

    def joined(early: list[Raw], late: list[Raw]) -> list[Raw]:
        first = flat.rebuild(early)
        out = vmap(vmap(join))(first, flat.rebuild(late))
        return Flat(first).matching(out, f"{name}: the result of the computation")

    # Neighbours are joined in pairs, so that the order of the elements is kept.
    rows = [_as_rows(x, axes) for x in xs]
    firsts = [broadcast_raw(start, (x.shape[0], 1)) for start, x in zip(starts, rows)]
    rows, count = [p.concatenate(*pair, axis=1) for pair in zip(firsts, rows)], count + 1
    while count > 1:
        pairs = joined(*([p.slice_axis(x, 1, i, count // 2, 2) for x in rows] for i in (0, 1)))
        if count % 2:
            lasts = [p.slice_axis(x, 1, count - 1, 1) for x in rows]
            pairs = [p.concatenate(*pair, axis=1) for pair in zip(pairs, lasts)]
        rows, count = pairs, (count + 1) // 2
    return flat.rebuild(p.reshaped(x, shape) for x in rows)


def _with_start(out: Tensor, start: Raw, join: Any) -> Tensor:
    """Leaves out a start that changes nothing, which would share the slope at a tie."""
    direct = _direct(join)
    neutral = {reduce_sum: 0, reduce_prod: 1}.get(direct)
    if neutral is None:
        neutral = extremes(out.dtype)[direct is reduce_min]
    return out if type(start) in HOST and start == neutral else join(out, wrap(start))


@entry_point
def reduce(operands: Any, init_values: Any, computation: Any, dimensions: Axes) -> Any:
    """Reduces axes with an associative function of two scalars, or of two pytrees of them."""
    flat = Flat(operands)
    starts = _initial("reduce", flat, init_values)
    axes = sorted(as_axes("reduce", tuple(dimensions), len(flat.values[0].shape)))
    return _reduced("reduce", flat, flat.values, starts, computation, axes)


@entry_point
def reduce_window(
    operand: Any,
    init_value: Any,
    computation: Any,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int] | None = None,
    padding: Any = "VALID",
    base_dilation: Sequence[int] | None = None,
    window_dilation: Sequence[int] | None = None,
) -> Any:
    """`reduce` over each sliding window, which has a size on every axis, as in pooling.

    `init_value` fills the padding, so it should be the identity of the computation. Under `max` or
    `min`, the first of a window's equal extremes has all of the slope.
    """
    name, flat = "reduce_window", Flat(operand)
    starts, shape = _initial(name, flat, init_value), flat.values[0].shape
    rank = len(shape)
    sizes = steps(name, "window_dimensions", window_dimensions, rank)
    strides = steps(name, "window_strides", window_strides, rank)
    spread = steps(name, "base_dilation", base_dilation, rank)
    gaps = steps(name, "window_dilation", window_dilation, rank)
    spans = dilated(sizes, gaps)
    if isinstance(padding, str):
        padding = padtype_to_pads(shape, spans, strides, padding)
    config = [(a, b, k - 1) for (a, b), k in zip(pairs_of(name, padding, rank), spread)]
    xs = [spaced(name, x, start, config) for x, start in zip(flat.values, starts)]
    counts = tuple(max((n - k) // s + 1, 0) for n, k, s in zip(xs[0].shape, spans, strides))
    if 0 in counts:
        return flat.rebuild(p.full(counts, 0, x.dtype) for x in xs)
    taps: list[int] = []
    for a, (size, stride, gap) in enumerate(zip(sizes, strides, gaps)):
        if size > 1 or stride > 1:
            axis = a + len(taps)
            xs = [p.windows(x, axis=axis, size=size, stride=stride, dilation=gap) for x in xs]
            taps.append(axis + 1)
    beats = {reduce_max: e.greater, reduce_min: e.less}.get(_direct(computation))
    if beats is None or len(xs) > 1 or xs[0].dtype not in FLOATS:
        return _reduced(name, flat, xs, starts, computation, taps)
    (best,) = xs
    for axis in reversed(taps):
        best = _first_extreme(best, axis, beats)
    return flat.fill([_with_start(wrap(best), starts[0], computation)])


def _first_extreme(x: Raw, axis: int, beats: Any) -> Raw:
    """Picks one element along an axis, where `reduce_max` would share the slope among equals."""
    shape, count = without(x.shape, [axis]), x.shape[axis]
    if count > 8:  # each comparison below is a few equations, but they fuse into one loop
        index = (p.argmax if beats is e.greater else p.argmin)(x, axis=axis)
        index = p.reshape(index, shape=replaced(x.shape, axis, 1))
        return p.reshape(gather_along(x, index, axis), shape=shape)
    best, *rest = (wrap(p.reshape(p.slice_axis(x, axis, i, 1), shape=shape)) for i in range(count))
    for tap in rest:
        best = e.where(beats(tap, best) | e.isnan(tap), tap, best)
    return unwrap(best)


def cumsum(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> Tensor:
    """Running sums along an axis; with `reverse`, from its end."""
    (x,) = e.operands("cumsum", ARITHMETIC, operand)
    return wrap(p.cumsum(x, axis=as_axis("cumsum", axis, len(x.shape)), reverse=bool(reverse)))


def cumprod(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> Tensor:
    """Running products along an axis."""
    x = wrap(*e.operands("cumprod", ARITHMETIC, operand))
    axis = as_axis("cumprod", axis, x.ndim)
    out = statistics.cumprod(flip(x, axis) if reverse else x, axis, x.dtype)
    return flip(out, axis) if reverse else out


def cummax(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> Tensor:
    """The largest so far along an axis."""
    return associative_scan(e.maximum, tensor_of(operand), reverse, axis)


def cummin(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> Tensor:
    """The smallest so far along an axis."""
    return associative_scan(e.minimum, tensor_of(operand), reverse, axis)


def cumlogsumexp(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> Tensor:
    """log(cumsum(exp(x))) along an axis, without overflow."""
    x = wrap(*e.operands("cumlogsumexp", FLOATS, operand))
    wide = x.astype(accumulator(x.dtype))
    return associative_scan(e.logaddexp, wide, reverse, axis).astype(x.dtype)


def sort(operand: Any, dimension: int = -1, is_stable: bool = True, num_keys: int = 1) -> Any:
    """Sorts an array along an axis, or a sequence of them together, by the first `num_keys`.

    Ties always keep their order, which `is_stable=False` allows too. NaN is largest.
    """
    several = isinstance(operand, (tuple, list))
    xs = [unwrap(x) for x in (operand if several else [operand])]
    if not 1 <= num_keys <= len(xs) or not all(same_shape(x.shape, xs[0].shape) for x in xs):
        raise ValueError(
            f"sort: takes arrays of one shape, and from one to all of them as keys, but got "
            f"{[x.shape for x in xs]} and num_keys={num_keys}"
        )
    axis = as_axis("sort", dimension, len(xs[0].shape))
    order = p.argsort(xs[num_keys - 1], axis=axis)
    for key in reversed(xs[: num_keys - 1]):
        order = gather_along(order, p.argsort(gather_along(key, order, axis), axis=axis), axis)
    outs = tuple(wrap(gather_along(x, order, axis)) for x in xs)
    return outs if several else outs[0]


def sort_key_val(
    keys: ArrayLike, values: ArrayLike, dimension: int = -1, is_stable: bool = True
) -> tuple[Tensor, Tensor]:
    """The keys in order along an axis, and the values in that same order."""
    return sort((keys, values), dimension, is_stable)


def top_k(operand: ArrayLike, k: int, *, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The k largest elements along an axis, largest first, and their indices as int32."""
    values, indices = sorting.top_k(operand, k, axis)
    return values, indices.astype(DType.int32)
