"""JAX's general convolution. `precision` is a hint to XLA, and changes nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import primitives as p
from ..ir import Raw
from ..ops.convolution import convolved, overlapped
from ..ops.shaping import permuted
from ..tensors.handle import (
    ArrayLike,
    scalar,
    tensor_of,
    unwrap,
    wrap,
)
from ..tensors.tensor import Tensor
from .products import dot_general, factors
from .shapes import one_each, padtype_to_pads, pairs_of, spaced


class ConvDimensionNumbers(NamedTuple):
    """The axes (batch, feature, *spatial), or for the kernel (output, input, *spatial)."""

    lhs_spec: Sequence[int]
    rhs_spec: Sequence[int]
    out_spec: Sequence[int]


def conv_dimension_numbers(
    lhs_shape: Sequence[int], rhs_shape: Sequence[int], dimension_numbers: Any
) -> ConvDimensionNumbers:
    """The axes that letters such as `("NHWC", "HWIO", "NHWC")` name. None is "NCHW" and "OIHW"."""
    axes = tuple(range(len(lhs_shape)))
    specs: list[Any] = [axes] * 3 if dimension_numbers is None else list(dimension_numbers)
    if len(specs) == 3 and all(isinstance(spec, str) for spec in specs):
        spatial = [letter for letter in specs[1] if letter not in "OI"]
        specs = [
            [text.find(letter) for letter in (*first, *spatial)] if len(text) == len(axes) else []
            for text, first in zip(specs, ("NC", "OI", "NC"))
        ]
    if len(rhs_shape) != len(axes) or len(axes) < 2 or [*map(sorted, specs)] != [list(axes)] * 3:
        raise ValueError(
            f"the dimension numbers {dimension_numbers} do not fit a convolution of the shapes "
            f"{tuple(lhs_shape)} and {tuple(rhs_shape)}; they are like ('NHWC', 'HWIO', 'NHWC')"
        )
    return ConvDimensionNumbers(*map(tuple, specs))


def dilated(sizes: Sequence[Any], gaps: Sequence[int]) -> list[Any]:
    return [0 if n == 0 else (n - 1) * gap + 1 for n, gap in zip(sizes, gaps)]


def steps(name: str, what: str, values: Any, rank: int) -> list[int]:
    return [1] * rank if values is None else [*map(int, one_each(name, what, values, rank, 1))]


def _turned(w: Raw, groups: int) -> Raw:
    """The kernel (*taps, in / groups, out), flipped and as (*taps, out / groups, in)."""
    *taps, inputs, outputs = w.shape
    rank = len(taps)
    w = p.reshape(
        p.flip(w, axes=tuple(range(rank))), shape=(*taps, inputs, groups, outputs // groups)
    )
    w = permuted(w, (*range(rank), rank + 2, rank + 1, rank))
    return p.reshape(w, shape=(*taps, outputs // groups, groups * inputs))


def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: Any,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Tensor:
    """Slides the kernel rhs over lhs, without flipping it, along any number of spatial axes.

    `padding` is "VALID", "SAME", "SAME_LOWER" or a (before, after) for each. A dilation spreads the
    elements of its operand apart. Each group of output features reads only its own group of the
    input's features, or of its batch.
    """
    name = "conv_general_dilated"
    x, w, dtype = factors(name, lhs, rhs, preferred_element_type)
    found = f"lhs of shape {x.shape} and rhs of shape {w.shape}"
    numbers = conv_dimension_numbers(x.shape, w.shape, dimension_numbers)
    (n, c, *places), (o, i, *taps), out = numbers
    x, w, rank = permuted(x, (n, *places, c)), permuted(w, (*taps, i, o)), len(taps)
    strides = steps(name, "window_strides", window_strides, rank)
    spread = steps(name, "lhs_dilation", lhs_dilation, rank)
    gaps = steps(name, "rhs_dilation", rhs_dilation, rank)
    counts = feature_group_count, batch_group_count
    features, batches = steps(name, "the group counts", counts, 2)
    if (
        min(features, batches) > 1
        or x.shape[-1] != w.shape[-2] * features
        or w.shape[-1] % (features * batches) != 0
        or x.shape[0] % batches != 0
    ):
        raise ValueError(
            f"{name}: {found} do not fit {features} feature group(s) and {batches} batch group(s) "
            f"under {numbers}"
        )
    spans = dilated(w.shape, gaps)
    if isinstance(padding, str):
        if max(spread, default=1) > 1:
            raise ValueError(f"{name}: with lhs_dilation, give the padding as pairs of numbers")
        padding = padtype_to_pads(x.shape[1:-1], spans, strides, padding)
    pairs = pairs_of(name, padding, rank)
    if batches > 1:  # the groups of the batch become groups of features
        x = p.move_axis(
            p.reshape(x, shape=(batches, x.shape[0] // batches, *x.shape[1:])), 0, rank + 1
        )
        x = p.reshape(x, shape=(*x.shape[:-2], batches * x.shape[-1]))
    lengths = [n + a + b for n, (a, b) in zip(dilated(x.shape[1:], spread), pairs)]
    sizes = [max((n - k) // s + 1, 0) for n, k, s in zip(lengths, spans, strides)]
    shape, groups = (x.shape[0], *sizes, w.shape[-1]), features * batches
    if any(0 in dims for dims in (shape, x.shape, w.shape)):
        y = p.full(shape, 0, dtype)
    elif max(spread, default=1) > 1 and max(strides) == 1:
        # This is a transposed convolution, which need not multiply by the zeros in between.
        crops = [(k - 1 - a, k - 1 - b) for k, (a, b) in zip(spans, pairs)]
        y = unwrap(overlapped(name, [x, _turned(w, groups), None], spread, gaps, crops, 0, groups))
    else:
        config = [(0, 0, 0), *((a, b, k - 1) for (a, b), k in zip(pairs, spread)), (0, 0, 0)]
        x = spaced(name, x, scalar(0, x.dtype), config)
        if rank == 0:
            x, w = p.reshape(x, shape=(shape[0], 1, x.shape[1])), p.reshape(w, shape=(1, *w.shape))
        y = unwrap(convolved(name, [x, w, None], strides or 1, gaps or 1, 0, groups))
    order = (out[0], *out[2:], out[1])
    y = permuted(p.reshaped(y, shape), [order.index(a) for a in range(rank + 2)])
    return wrap(p.as_dtype(y, dtype))


def conv_with_general_padding(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: Any,
    lhs_dilation: Sequence[int] | None,
    rhs_dilation: Sequence[int] | None,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Tensor:
    """`conv_general_dilated` with features first: lhs is (N, C, ...) and rhs (O, I, ...)."""
    options = window_strides, padding, lhs_dilation, rhs_dilation
    return conv_general_dilated(lhs, rhs, *options, preferred_element_type=preferred_element_type)


def conv(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: Any,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Tensor:
    """`conv_with_general_padding` with no dilation."""
    return conv_general_dilated(
        lhs, rhs, window_strides, padding, preferred_element_type=preferred_element_type
    )


def _transposed_padding(span: int, stride: int, kind: str) -> tuple[int, int]:
    """An axis of n becomes n * stride, and under "VALID" also what a kernel reaches beyond that."""
    if kind == "VALID":
        return span - 1, max(span, stride) - 1
    if kind != "SAME":
        raise ValueError(f'conv_transpose: padding must be "SAME", "VALID" or pairs, not {kind!r}')
    total = span + stride - 2
    before = min(span - 1, (total + 1) // 2)
    return before, total - before


def conv_transpose(
    lhs: ArrayLike,
    rhs: ArrayLike,
    strides: Sequence[int],
    padding: Any,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    transpose_kernel: bool = False,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Tensor:
    """A convolution of lhs spread `strides` apart. By default features come last, as in "HWIO".

    With `transpose_kernel` the kernel is flipped and its features swapped, which makes this the
    transpose of a convolution with that kernel.
    """
    name, x, w = "conv_transpose", unwrap(lhs), unwrap(rhs)
    rank = len(x.shape) - 2
    if dimension_numbers is None:
        last = (0, rank + 1, *range(1, rank + 1))
        dimension_numbers = last, (rank + 1, rank, *range(rank)), last
    image, (o, i, *taps), out = conv_dimension_numbers(x.shape, w.shape, dimension_numbers)
    strides, gaps = (
        steps(name, "strides", strides, rank),
        steps(name, "rhs_dilation", rhs_dilation, rank),
    )
    if isinstance(padding, str):
        spans = dilated([w.shape[a] for a in taps], gaps)
        padding = [_transposed_padding(k, s, padding) for k, s in zip(spans, strides)]
    if transpose_kernel:
        w, o, i = p.flip(w, axes=tuple(sorted(taps))), i, o
    options = [1] * rank, padding, strides, gaps, (image, (o, i, *taps), out)
    return conv_general_dilated(
        wrap(x), wrap(w), *options, preferred_element_type=preferred_element_type
    )


def conv_general_dilated_patches(
    lhs: ArrayLike,
    filter_shape: Sequence[int],
    window_strides: Sequence[int],
    padding: Any,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Tensor:
    """What a kernel of this shape sees at each place, as features in the order (feature, *taps)."""
    x, count = tensor_of(lhs), math.prod(filter_shape)
    image, _, out = conv_dimension_numbers(x._shape, (1, 1, *filter_shape), dimension_numbers)
    features = int(x._shape[image[1]])
    picks = np.tile(np.eye(count, dtype=x.dtype), (features, 1)).reshape(-1, 1, *filter_shape)
    options = window_strides, padding, lhs_dilation, rhs_dilation, (image, range(x.ndim), out)
    return conv_general_dilated(
        x, picks, *options, features, preferred_element_type=preferred_element_type
    )


def conv_general_dilated_local(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: Any,
    filter_shape: Sequence[int],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    precision: Any = None,
) -> Tensor:
    """A convolution with a kernel for each place. rhs has the result's spatial axes, and its input
    features are those of `conv_general_dilated_patches`."""
    x, w = tensor_of(lhs), tensor_of(rhs)
    numbers = conv_dimension_numbers(x._shape, w._shape, dimension_numbers)
    patches = conv_general_dilated_patches(
        x, filter_shape, window_strides, padding, lhs_dilation, rhs_dilation, numbers
    )
    (n, c, *places), (_, i, *taps) = numbers.out_spec, numbers.rhs_spec
    y = dot_general(patches, w, (((c,), (i,)), (places, taps)))
    return wrap(permuted(unwrap(y), [(*places, n, c).index(a) for a in range(x.ndim)]))
