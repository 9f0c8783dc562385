"""Draws of bools, integers and orders."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .. import primitives as prim
from ..ir import Raw, Shape, Size, type_of
from ..ir.types import INTEGERS
from ..primitives.rules import replaced, without
from ..primitives.shape import accumulator
from ..tensors.dtypes import DType, as_dtype
from ..tensors.handle import (
    ArrayLike,
    as_axis,
    as_shape,
    as_size,
    broadcast_raw,
    broadcast_shapes,
    promote,
    scalar_kind,
    unwrap,
    wrap,
)
from ..tensors.tensor import Tensor
from .continuous import spread, standard_gumbel, unit_interval
from .keys import as_key, random_bits, two_keys


def _odds(x: ArrayLike) -> Raw:
    """Probabilities or logits in at least float32: a 16-bit draw is too coarse for rare events."""
    (value,) = promote(x, inexact=True)
    return prim.as_dtype(value, accumulator(value.dtype))


def bernoulli(key: ArrayLike, p: ArrayLike = 0.5, shape: Any = None) -> Tensor:
    """Bools that are True with probability `p`."""
    key = as_key("bernoulli", key)
    (chance,) = spread("bernoulli", shape, _odds(p))
    return wrap(prim.lt(unit_interval(key, chance.shape, chance.dtype), chance))


def _bound(bound: ArrayLike, dtype: np.dtype, excess: int) -> Raw:
    """A bound as int64, which must be a value of the dtype once `excess` is taken off."""
    if type(bound) is int and not -(2**63) <= bound < 2**63:
        raise ValueError(f"randint: the bound {bound} does not fit int64; see nb.random.bits")
    value = unwrap(bound, DType.int64 if scalar_kind(bound) is int else None)
    if value.dtype not in INTEGERS:
        raise TypeError(f"randint: the bounds must be integers, but one is {type_of(value)}")
    value, info = prim.as_dtype(value, DType.int64), np.iinfo(dtype)
    least, most = info.min, min(info.max + excess, 2**63 - 1)
    if type(bound) is not int or not least <= bound <= most:
        fits = prim.le(prim.like(value, least), value), prim.le(value, prim.like(value, most))
        message = f"randint: the bound {{}} is out of range for {dtype}; pass a wider dtype"
        prim.check(prim.and_(*fits), value, error="ValueError", message=message)
    return value


def _below(key: Raw, span: Raw) -> Raw:
    """A number of twice the width, modulo `span`. A span of zero stands for the whole range."""
    high, low = (random_bits(k, span.shape, span.dtype) for k in two_keys(key))
    whole = prim.eq(span, prim.like(span, 0))
    span = prim.select(whole, prim.like(span, 1), span)
    root = prim.rem(prim.like(span, 2 ** (4 * span.dtype.itemsize)), span)
    carried = prim.mul(prim.rem(high, span), prim.rem(prim.mul(root, root), span))
    return prim.select(whole, low, prim.rem(prim.add(carried, prim.rem(low, span)), span))


def randint(
    key: ArrayLike, shape: Any, minval: ArrayLike, maxval: ArrayLike, dtype: Any = DType.int32
) -> Tensor:
    """Integers from minval up to maxval - 1, or minval if there are none; int32, as in JAX."""
    key, dtype = as_key("randint", key), as_dtype(dtype)
    if dtype not in INTEGERS:
        raise TypeError(f"randint: the dtype must be an integer, but is {dtype}")
    low, high = spread("randint", shape, _bound(minval, dtype, 0), _bound(maxval, dtype, 1))
    span = prim.select(prim.lt(low, high), prim.sub(high, low), prim.like(low, 1))
    offset = _below(key, prim.as_dtype(span, np.dtype(f"u{max(dtype.itemsize, 4)}")))
    return wrap(prim.as_dtype(prim.add(low, prim.as_dtype(offset, DType.int64)), dtype))


def _shuffled(key: Raw, x: Raw, axis: int) -> Raw:
    """Sorts by random words, often enough that a tie in every round is very unlikely."""
    last = len(x.shape) - 1
    rounds = math.ceil(3 * math.log(max(1, int(math.prod(x.shape)))) / math.log(2**32 - 1))
    shape, x = x.shape, prim.move_axis(x, axis, last)
    for _ in range(rounds):
        key, this_round = two_keys(key)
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


def categorical(key: ArrayLike, logits: ArrayLike, axis: int = -1, shape: Any = None) -> Tensor:
    """Indices drawn from softmax(logits, axis). `shape` ends with the other axes of `logits`."""
    key, scores = as_key("categorical", key), _odds(logits)
    axis = as_axis("categorical", axis, len(scores.shape))
    batch, classes = without(scores.shape, [axis]), scores.shape[axis]
    shape = batch if shape is None else as_shape("categorical", shape)
    if classes == 0 or broadcast_shapes("categorical", shape, batch) != shape:
        raise ValueError(f"categorical: logits of shape {scores.shape} cannot give {shape} draws")
    axis += len(shape) - len(batch)
    full: Shape = (*shape[:axis], classes, *shape[axis:])
    noisy = prim.add(standard_gumbel(key, full, scores.dtype), broadcast_raw(scores, full))
    return wrap(prim.argmax(noisy, axis=axis))


def _weighted(key: Raw, weights: Raw, count: Size, replace: bool) -> Raw:
    (n,) = weights.shape
    if not replace:
        noisy = prim.add(standard_gumbel(key, (n,), weights.dtype), prim.log(weights))
        return prim.slice_axis(prim.argsort(prim.neg(noisy), axis=0), 0, 0, count)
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
