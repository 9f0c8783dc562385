"""The one contraction behind matmul, dot, einsum and convolution.

As in einsum, `labels` names the axes of the two operands and of the result, here with integers. A
label appears at most once in each, and in at least two of the three.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..interpreters.basics import any_of, masked, select
from ..interpreters.batch import Axis
from ..interpreters.core import Op
from ..interpreters.cotangents import Masked, Want, is_linear, not_linear, unmasked
from ..interpreters.summing import SHORT_PRODUCT, long_product
from ..ir import ArrayType, Raw, Shape, kinds
from .rules import partials, require
from .shape import Axes, accumulator, broadcast, like, transpose

Labels = tuple[Axes, Axes, Axes]


@functools.lru_cache(maxsize=4096)
def _result_shape(x: Shape, y: Shape, labels: Labels) -> Shape:
    left, right, out = labels
    sizes = dict(zip(left + right, x + y))
    valid = all(len(set(names)) == len(names) for names in labels)
    valid = valid and all(sum(k in names for names in labels) > 1 for k in left + right + out)
    fits = tuple(sizes.get(k) for k in left) == x and tuple(sizes.get(k) for k in right) == y
    require(valid and fits, "dot", x, y, labels)
    return tuple(sizes[k] for k in out)


def _dot_type(x: ArrayType, y: ArrayType, labels: Labels) -> ArrayType:
    require(x.dtype == y.dtype and x.dtype != bool, "dot", x, y)
    return ArrayType(_result_shape(x.shape, y.shape, labels), x.dtype)


def _blas_ready(x: np.ndarray) -> np.ndarray:
    """NumPy leaves BLAS for a very slow loop when a matrix has no unit stride."""
    rows, columns = x.strides[-2:]
    if (columns == x.itemsize and rows >= columns * x.shape[-1]) or (
        rows == x.itemsize and columns >= rows * x.shape[-2]
    ):
        return x
    return np.ascontiguousarray(x)


@functools.lru_cache(maxsize=4096)
def as_matmul(x: Shape, y: Shape, labels: Labels) -> Callable[[Raw, Raw], Raw]:
    """The contraction of these shapes as transposes, reshapes and one batched matrix product."""
    left, right, out = labels
    sizes = dict(zip(left + right, x + y))
    batch = [k for k in out if k in left and k in right]
    rows, columns = [k for k in out if k not in right], [k for k in out if k not in left]
    if rows and columns and out.index(columns[-1]) < out.index(rows[-1]):
        swapped = as_matmul(y, x, (right, left, out))  # so that the result needs no transpose
        return lambda a, b: swapped(b, a)
    summed = [k for k in (left if math.prod(x) >= math.prod(y) else right) if k not in out]
    lead = [sizes[k] for k in batch]
    m, n, depth = (math.prod(sizes[k] for k in group) for group in (rows, columns, summed))
    x_order = [left.index(k) for k in batch + rows + summed]
    y_order = [right.index(k) for k in batch + summed + columns]
    made = batch + rows + columns
    shape, order = [sizes[k] for k in made], [made.index(k) for k in out]

    def multiply(a: Raw, b: Raw) -> Raw:
        if depth == 1:
            return a * b
        if lead and m == n == 1 and depth <= SHORT_PRODUCT:
            return np.einsum("...ij,...ji->...", a, b)
        return _blas_ready(a) @ _blas_ready(b)

    def contract(a: Raw, b: Raw) -> Raw:
        a = a.transpose(x_order).reshape(*lead, m, depth)
        b = b.transpose(y_order).reshape(*lead, depth, n)
        product = multiply(a, b) if depth <= SHORT_PRODUCT else long_product(a, b, multiply)
        return product.reshape(shape).transpose(order)

    return contract


def _dot_eval(x: Raw, y: Raw, labels: Labels) -> Raw:
    contract, wide = as_matmul(x.shape, y.shape, labels), accumulator(x.dtype)
    if wide is x.dtype:
        return contract(x, y)
    return contract(x.astype(wide), y.astype(wide)).astype(x.dtype)


def _reached(mask: Raw, names: Axes, shape: Shape, own: Axes) -> Raw:
    """For an operand with these labels, which elements go into some result inside the mask."""
    kept = [k for k in names if k in own]
    mask = any_of(mask, tuple(a for a, k in enumerate(names) if k not in own))
    order = sorted(range(len(kept)), key=lambda a: own.index(kept[a]))
    mask = transpose(mask, axes=tuple(order))
    return broadcast(mask, shape=shape, axes=tuple(sorted(map(own.index, kept))))


def _dot_transpose(ct: Any, x: Any, y: Any, labels: Labels) -> list[Any]:
    left, right, out = labels
    if is_linear(x) and is_linear(y):
        raise not_linear("a product of two tangents")
    (wanted, own), (known, other) = [(x, left), (y, right)][:: 1 if is_linear(x) else -1]
    ct, mask = (
        ct if type(ct) is Masked and wanted.wants_mask is Want.UNUSED else (unmasked(ct), None)
    )
    if mask is not None:
        known = select(_reached(mask, out, known.shape, other), known, like(known, 0))
    if is_linear(x):
        result = dot(ct, known, labels=(out, right, left))
    else:
        result = dot(known, ct, labels=(left, out, right))
    if mask is not None:
        result = masked(result, _reached(mask, out, wanted.shape, own))
    return [result, None] if is_linear(x) else [None, result]


def _dot_batch(axis: Axis, xs: Sequence[Raw], batched: Sequence[bool], labels: Labels) -> Raw:
    new = max(labels[0] + labels[1], default=-1) + 1
    return dot(*xs, labels=tuple((new, *k) if b else k for k, b in zip(labels, [*batched, True])))


dot: Op = Op(
    "dot",
    _dot_type,
    _dot_eval,
    jvp=partials(
        lambda dx, out, x, y, labels: dot(dx, y, labels=labels),
        lambda dy, out, x, y, labels: dot(x, dy, labels=labels),
    ),
    transpose=_dot_transpose,
    batch=_dot_batch,
    labels=lambda *_, labels: labels,
    masking="mix",
    params={"labels": kinds.tuple_of(kinds.COUNTS, 3)},
    sums=True,
)
