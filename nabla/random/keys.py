"""Keys, and the random bits that a key stands for. Both are JAX's, bit for bit."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import primitives as p
from ..ir import Raw, Shape, type_of
from ..ir.types import INTEGERS
from ..primitives.threefry import fold_in as _fold_in
from ..primitives.threefry import hashed_positions, paired, words_of
from ..tensors.dtypes import DType, as_dtype, drawn_bits
from ..tensors.handle import ArrayLike, as_shape, is_array_like, scalar_kind, unwrap, wrap
from ..tensors.stream import as_key
from ..tensors.tensor import Tensor


def _integer(name: str, number: ArrayLike) -> Raw:
    """As an int64. One that fits 32 bits has no high word, even if it is negative."""
    if type(number) is int and not -(2**63) <= number < 2**63:
        raise ValueError(f"{name}: {number} does not fit a signed 64-bit integer")
    value = unwrap(number) if is_array_like(number) else None
    if value is None or value.shape or value.dtype not in INTEGERS:
        found = type(number).__name__ if value is None or scalar_kind(number) else type_of(value)
        raise TypeError(f"{name}: expected one integer, but got {found}")
    value = p.as_dtype(value, DType.int64)
    negative_and_short = p.eq(p.shift_right(value, p.like(value, 31)), p.like(value, -1))
    return p.select(negative_and_short, p.and_(value, p.like(value, 2**32 - 1)), value)


def subkeys(key: Raw, count: int = 2) -> list[Raw]:
    """`split`. The first keys do not depend on how many are made."""
    keys = paired(hashed_positions(key, (count,)))
    return [p.reshape(p.slice_axis(keys, 0, i, 1), shape=(2,)) for i in range(count)]


def random_bits(key: Raw, shape: Shape, dtype: np.dtype) -> Raw:
    return bits_of(hashed_positions(key, shape), dtype)


def bits_of(words: list[Raw], dtype: np.dtype) -> Raw:
    if dtype != DType.uint64:
        return p.as_dtype(p.xor(*words), dtype)
    high, low = (p.as_dtype(word, dtype) for word in words)
    return p.or_(p.shift_left(high, p.like(high, 32)), low)


def key(seed: ArrayLike) -> Tensor:
    """The key for an integer seed: a uint32[2] tensor. One key always gives the same draw."""
    return wrap(paired(words_of(_integer("key", seed))))


def split(key: ArrayLike, num: Any = 2) -> Tensor:
    """`num` independent keys, of shape (num, 2); `num` may also be a shape."""
    return wrap(paired(hashed_positions(as_key("split", key), as_shape("split", num))))


def fold_in(key: ArrayLike, data: ArrayLike) -> Tensor:
    """A new key from a key and an integer, such as the number of a training step."""
    return wrap(_fold_in(as_key("fold_in", key), _integer("fold_in", data)))


def bits(key: ArrayLike, shape: Any = (), dtype: Any = None) -> Tensor:
    """Uniformly random unsigned integers."""
    if (dtype := as_dtype(f"uint{drawn_bits()}" if dtype is None else dtype)).kind != "u":
        raise TypeError(f"bits: the dtype must be an unsigned integer, but is {dtype}")
    return wrap(random_bits(as_key("bits", key), as_shape("bits", shape), dtype))


def _keys(name: str, keys: ArrayLike) -> Tensor:
    value = unwrap(keys) if is_array_like(keys) else None
    if value is None or value.shape[-1:] != (2,) or value.dtype != DType.uint32:
        found = type(keys).__name__ if value is None else type_of(value)
        raise TypeError(f"{name}: expected keys (ui32[..., 2]), but got {found}")
    return wrap(value)


def key_data(keys: ArrayLike) -> Tensor:
    """The words of these keys. A key is its two words, so this only checks them."""
    return _keys("key_data", keys)


def wrap_key_data(key_bits_array: ArrayLike, *, impl: str | None = None) -> Tensor:
    """The keys with these words. The only `impl` is "threefry2x32"."""
    if impl not in (None, "threefry2x32"):
        raise ValueError(f'wrap_key_data: the only generator is "threefry2x32", not {impl!r}')
    return _keys("wrap_key_data", key_bits_array)


def clone(key: ArrayLike) -> Tensor:
    """The same key, which marks its reuse as deliberate."""
    return _keys("clone", key)
