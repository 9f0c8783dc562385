"""Draws of bools, categories and orders."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .. import primitives as prim
from ..ir import Raw, Shape, Size, is_float
from ..primitives.rules import replaced, without
from ..primitives.shape import accumulator
from ..tensors.dtypes import DType, inexact_dtype
from ..tensors.handle import (
    ArrayLike,
    as_axis,
    as_shape,
    as_size,
    broadcast_raw,
    broadcast_shapes,
    is_python_data,
    require,
    scalar_kind,
    unwrap,
    wrap,
)
from ..tensors.tensor import Tensor
from .continuous import fraction_of, spread, standard_gumbel, unit_interval
from .integers import randint
from .keys import as_key, hashed_positions, random_bits, subkeys

_RARE = 2.0**-13  # above this, 23 random bits give a probability to one part in a thousand
_LARGE_LOGIT = 256  # below this, adding noise in float32 ties two scores under once in 10**5


def _odds(x: ArrayLike, plain: np.dtype = DType.float32) -> Raw:
    """Probabilities or logits in at least float32: a 16-bit draw is too coarse for rare events.

    Python's numbers become `plain`, so that a key gives the same indices under any default dtype.
    """
    value = unwrap(x, plain if is_python_data(x) else None)
    return prim.as_dtype(value, accumulator(value.dtype) if is_float(value.dtype) else plain)


def bernoulli(key: ArrayLike, p: ArrayLike = 0.5, shape: Any = None) -> Tensor:
    """Bools that are True with probability `p`."""
    key = as_key("bernoulli", key)
    (chance,) = spread("bernoulli", shape, _odds(p))
    words = hashed_positions(key, chance.shape)
    u = fraction_of(words, chance.dtype)
    if u.dtype == DType.float32 and not (type(p) is float and p >= _RARE):
        # u is 0 once in 2**23 draws, which is far too often for p = 1e-10. It is made from the xor
        # of two words, so either word alone is independent of it, and supplies further digits.
        digits = prim.mul(prim.as_dtype(words[0], u.dtype), prim.like(u, 2.0**-55))
        u = prim.select(prim.lt(chance, prim.like(u, _RARE)), prim.add(u, digits), u)
    return wrap(prim.lt(u, chance))


def _shuffled(key: Raw, x: Raw, axis: int) -> Raw:
    """Sorts by random words, often enough that a tie in every round is very unlikely."""
    last = len(x.shape) - 1
    rounds = math.ceil(3 * math.log(max(1, int(math.prod(x.shape)))) / math.log(2**32 - 1))
    shape, x = x.shape, prim.move_axis(x, axis, last)
    for _ in range(rounds):
        key, this_round = subkeys(key)
        words = prim.move_axis(random_bits(this_round, shape, DType.uint32), axis, last)
        x = prim.gather(x, prim.argsort(words, axis=last))
    return prim.move_axis(x, last, axis)


def _population(name: str, x: ArrayLike) -> Raw:
    if scalar_kind(x) or not (value := unwrap(x)).shape:
        if (size := as_size(name, x)) < 0:
            raise ValueError(f"{name}: a count cannot be negative, but is {size}")
        return prim.iota(size=size)
    return value


def _taken(x: Raw, index: Raw, axis: int) -> Raw:
    return prim.move_axis(prim.gather(prim.move_axis(x, axis, 0), index), 0, axis)


def permutation(key: ArrayLike, x: ArrayLike, axis: int = 0, independent: bool = False) -> Tensor:
    """`x` shuffled along an axis; an integer stands for `arange(x)`.

    With `independent`, each vector along the axis gets an order of its own.
    """
    key, value = as_key("permutation", key), _population("permutation", x)
    axis = as_axis("permutation", axis, len(value.shape))
    if independent or len(value.shape) == 1:
        return wrap(_shuffled(key, value, axis))
    return wrap(_taken(value, _shuffled(key, prim.iota(size=value.shape[axis]), 0), axis))


def _near_zero(scores: Raw, axis: int) -> Raw:
    """Logits less their largest, where that is so large that it would swallow the noise."""
    peak = prim.unreduce(prim.reduce_max(scores, axes=(axis,)), scores.shape, (axis,))
    large = prim.lt(prim.like(peak, _LARGE_LOGIT), prim.abs(peak))
    large = prim.and_(large, prim.lt(prim.like(peak, -math.inf), peak))
    gap = prim.select(prim.eq(scores, peak), prim.like(peak, 0), prim.sub(scores, peak))
    return prim.select(large, gap, scores)


def categorical(key: ArrayLike, logits: ArrayLike, axis: int = -1, shape: Any = None) -> Tensor:
    """Indices drawn from softmax(logits, axis). `shape` ends with the other axes of `logits`."""
    key, scores = as_key("categorical", key), prim.stop_gradient(_odds(logits, inexact_dtype()))
    axis = as_axis("categorical", axis, len(scores.shape))
    batch, classes = without(scores.shape, [axis]), scores.shape[axis]
    shape = batch if shape is None else as_shape("categorical", shape)
    if classes == 0 or broadcast_shapes("categorical", shape, batch) != shape:
        raise ValueError(f"categorical: logits of shape {scores.shape} cannot give {shape} draws")
    scores = _near_zero(scores, axis)
    if is_python_data(logits):
        scores = prim.as_dtype(scores, DType.float32)
    axis += len(shape) - len(batch)
    full: Shape = (*shape[:axis], classes, *shape[axis:])
    noisy = prim.add(standard_gumbel(key, full, scores.dtype), broadcast_raw(scores, full))
    return wrap(prim.argmax(noisy, axis=axis))


def _weighted(key: Raw, weights: Raw, count: Size, replace: bool) -> Raw:
    (n,) = weights.shape
    zero = prim.like(weights, 0)
    valid = prim.and_(prim.le(zero, weights), prim.lt(weights, prim.like(weights, math.inf)))
    require(wrap(valid), "choice: the weights p must be finite and not negative")
    possible = prim.reduce_sum(prim.as_dtype(prim.lt(zero, weights), DType.int64), axes=(0,))
    enough = prim.le(prim.size_value(1 if replace else count), possible)
    message = "choice: only {} of the weights p are above zero, too few for these samples"
    prim.check(enough, possible, error="ValueError", message=message)
    if not replace:
        noisy = prim.add(standard_gumbel(key, (n,), weights.dtype), prim.log(weights))
        return prim.slice_axis(prim.argsort(prim.neg(noisy), axis=0), 0, 0, count)
    # A power of two changes no digit, and keeps the sums of extreme weights in range.
    peak = broadcast_raw(prim.reduce_max(weights, axes=(0,)), (n,))
    scale = prim.select(
        prim.lt(peak, prim.like(peak, 1)), *(prim.like(peak, 2.0**k) for k in (60, -60))
    )
    weights = prim.mul(weights, scale)
    sums = prim.cumsum(weights, axis=0, reverse=False)
    u = unit_interval(key, (count,), weights.dtype)
    total = broadcast_raw(prim.slice_axis(sums, 0, n - 1, 1), u.shape)
    target = prim.mul(total, prim.sub(prim.like(u, 1), u))
    # A binary search for the first sum that reaches the target, which the last one always does.
    found = prim.full(u.shape, 0, DType.int64)
    for bit in reversed(range(int(n - 1).bit_length())):
        further = prim.minimum(prim.add(found, prim.like(found, 2**bit)), prim.like(found, n - 1))
        before = prim.gather(sums, prim.sub(further, prim.like(found, 1)))
        found = prim.select(prim.lt(before, target), further, found)
    return found


def choice(
    key: ArrayLike,
    a: ArrayLike,
    shape: Any = (),
    replace: bool = True,
    p: ArrayLike = None,
    axis: int = 0,
) -> Tensor:
    """Samples of `a` along an axis, with weights `p`; an integer stands for `arange(a)`."""
    key, items, shape = as_key("choice", key), _population("choice", a), as_shape("choice", shape)
    axis = as_axis("choice", axis, len(items.shape))
    n, count = items.shape[axis], math.prod(shape)
    if (count != 0 and n == 0) or (not replace and count > n):
        how = "" if replace else " without replacement"
        raise ValueError(f"choice: cannot take {count} samples from {n}{how}")
    if count == 0:
        index = prim.iota(size=0)
    elif p is not None:
        weights = _odds(p)
        if weights.shape != (n,):
            raise ValueError(f"choice: p must have shape {(n,)}, but has {weights.shape}")
        index = _weighted(key, prim.stop_gradient(weights), count, replace)
    elif replace:
        index = unwrap(randint(wrap(key), (count,), 0, n), DType.int64)
    else:
        index = prim.slice_axis(_shuffled(key, prim.iota(size=n), 0), 0, 0, count)
    return wrap(prim.reshaped(_taken(items, index, axis), replaced(items.shape, axis, *shape)))
