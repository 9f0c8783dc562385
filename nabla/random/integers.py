"""Uniform draws of integers."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import primitives as prim
from ..ir import Raw, type_of
from ..ir.types import INTEGERS
from ..tensors.dtypes import DType, as_dtype, drawn_bits
from ..tensors.handle import ArrayLike, scalar_kind, unwrap, wrap
from ..tensors.tensor import Tensor
from .continuous import spread
from .keys import as_key, random_bits, subkeys

_SLACK = 10  # with this many bits to spare, a remainder is even to one part in a thousand


def _bound(bound: ArrayLike, dtype: np.dtype, excess: int) -> Raw:
    """A bound as int64, which must be a value of the dtype once `excess` is taken off."""
    if type(bound) is int and not -(2**63) <= bound < 2**63:
        raise ValueError(
            f"randint: the bound {bound} is out of range for {dtype}, or is beyond int64 while the "
            "other is known only at run time"
        )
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


def _upper_half(a: Tensor, b: Tensor) -> Tensor:
    """The word that a * b loses by wrapping around, by long multiplication of half words."""
    half = 4 * a.itemsize
    mask = 2**half - 1
    a1, a0, b1, b0 = a >> half, a & mask, b >> half, b & mask
    middle = a1 * b0 + (a0 * b0 >> half)
    return a1 * b1 + (middle >> half) + ((middle & mask) + a0 * b1 >> half)


def _scaled(high: Tensor, low: Tensor, span: Tensor) -> Tensor:
    """The whole part of span * 0.high low, a fraction of two words."""
    rest = high * span
    return _upper_half(high, span) + (rest + _upper_half(low, span) < rest)


def _below(key: Raw, span: Raw, may_be_wide: bool) -> Raw:
    """JAX's draw below `span`, mended where it is uneven. A span of zero is the whole range."""
    keys, bits = subkeys(key, 2 + may_be_wide), 8 * span.dtype.itemsize
    high, low, *spare = (random_bits(k, span.shape, span.dtype) for k in keys)
    whole = prim.eq(span, prim.like(span, 0))
    span = prim.select(whole, prim.like(span, 1), span)
    root = prim.rem(prim.like(span, 2 ** (bits // 2)), span)
    carried = prim.mul(prim.rem(high, span), prim.rem(prim.mul(root, root), span))
    x = prim.rem(prim.add(carried, prim.rem(low, span)), span)
    if may_be_wide:
        # Past half a word, root * root wraps to 0 and x is only low % span. The last run of `span`
        # values of low is then cut short, and favours small results: those are drawn again.
        cut_short = prim.lt(prim.add(prim.not_(span), prim.like(span, 1)), prim.sub(low, x))
        wide = prim.lt(prim.like(span, 2 ** (bits - _SLACK)), span)
        again = unwrap(_scaled(wrap(high), wrap(spare[0]), wrap(span)))
        x = prim.select(prim.and_(wide, cut_short), again, x)
    return prim.select(whole, low, x)


def randint(
    key: ArrayLike, shape: Any, minval: ArrayLike, maxval: ArrayLike, dtype: Any = None
) -> Tensor:
    """Integers from minval up to maxval - 1, or minval if there are none; by default as in JAX."""
    dtype = f"int{drawn_bits()}" if dtype is None else dtype
    key, dtype = as_key("randint", key), as_dtype(dtype, "randint")
    if dtype not in INTEGERS:
        raise TypeError(f"randint: the dtype must be an integer, but is {dtype}")
    word, info = np.dtype(f"u{max(dtype.itemsize, 4)}"), np.iinfo(dtype)
    bits = 8 * word.itemsize
    plain = type(minval) is type(maxval) is int
    if plain and info.min <= minval <= info.max and info.min <= maxval <= info.max + 1:
        # In Python, since the ends of the 64-bit dtypes do not all fit int64.
        most = max(maxval - minval, 1)
        low, span = spread("randint", shape, *(unwrap(n % 2**bits, word) for n in (minval, most)))
    else:
        low, high = spread("randint", shape, _bound(minval, dtype, 0), _bound(maxval, dtype, 1))
        span = prim.select(prim.lt(low, high), prim.sub(high, low), prim.like(low, 1))
        low, span, most = prim.as_dtype(low, word), prim.as_dtype(span, word), 2**info.bits
    offset = _below(key, span, most > 2 ** (bits - _SLACK))
    return wrap(prim.as_dtype(prim.add(low, offset), dtype))
