"""Threefry-2x32 with 20 rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3")."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..interpreters.batch import Axis
from ..interpreters.core import Op
from ..interpreters.families import elementwise
from ..ir import ArrayType, Dim, Raw, Shape
from . import elementwise as e
from .rules import require
from .shape import concatenate, full, iota, leading, like, reshape, reshaped, slice_axis

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_UINT32 = np.dtype("uint32")
_PARITY = 0x1BD11BDA
_WORD = 2**32 - 1
_BLOCK = 2**15  # this many elements stay in the cache through all the rounds
_ON_INTS = (
    lambda x, y: (x + y) & _WORD,
    operator.xor,
    lambda x, bits: (x << bits) & _WORD,
    operator.rshift,
    lambda x, k: k,
)
_ON_ARRAYS = (np.add, np.bitwise_xor, np.left_shift, np.right_shift, lambda x, k: np.uint32(k))
_ON_TRACERS = (e.add, e.xor, e.shift_left, e.shift_right, like)


def _hash(k0: Raw, k1: Raw, x: Raw, y: Raw, arithmetic: Sequence[Any]) -> list[Raw]:
    add, xor, left, right, constant = arithmetic
    keys = [k0, k1, xor(xor(k0, k1), constant(k0, _PARITY))]
    x, y = add(x, k0), add(y, k1)
    for block in range(1, 6):
        for bits in _ROTATIONS[(block - 1) % 2]:
            x = add(x, y)
            y = xor(x, xor(left(y, constant(y, bits)), right(y, constant(y, 32 - bits))))
        x, y = add(x, keys[block % 3]), add(add(y, keys[(block + 1) % 3]), constant(y, block))
    return [x, y]


def _eval(k0: Raw, k1: Raw, x: Raw, y: Raw) -> list[Raw]:
    first, second = np.empty(x.shape, np.uint32), np.empty(x.shape, np.uint32)
    words, outs = [w.reshape(-1) for w in (k0, k1, x, y)], (first.reshape(-1), second.reshape(-1))
    parts: list[tuple[Any, list[Any], Any]]
    if x.size <= 4:  # keys are split and folded one or two at a time, where Python's ints win
        parts = [(i, [int(w[i]) for w in words], _ON_INTS) for i in range(x.size)]
    else:
        blocks = (slice(start, start + _BLOCK) for start in range(0, x.size, _BLOCK))
        parts = [
            (at, [w[at] if w.strides[0] else w[0] for w in words], _ON_ARRAYS) for at in blocks
        ]
    for at, (a, b, c, d), arithmetic in parts:
        outs[0][at], outs[1][at] = _hash(a, b, c, d, arithmetic)
    return [first, second]


def _type(k0: ArrayType, k1: ArrayType, x: ArrayType, y: ArrayType) -> list[ArrayType]:
    require(x.dtype == np.uint32 and all(map(x.matches, (k0, k1, y))), "threefry", k0, k1, x, y)
    return [x, x]


def _batch(axis: Axis, args: Sequence[Raw], batched: Sequence[bool]) -> Any:
    return threefry(*axis.spread(args, batched)), [True, True]


# Two words of key and two of counter give two random words, elementwise.
threefry: Op = Op(
    "threefry",
    _type,
    _eval,
    batch=_batch,
    expand=lambda *words: _hash(*words, _ON_TRACERS),  # type: ignore[call-arg]
    multiple_results=True,
    params={},
)


# The usual reading of those words as one. It appears only on the way to a backend.
random_word = elementwise(
    "random_word",
    lambda *words: np.bitwise_xor(*_eval(*words)),
    *[None] * 4,
    dtypes=[_UINT32],
    expand=lambda *words: e.xor(*threefry(*words)),
)


def words_of(number: Raw) -> list[Raw]:
    """The high and the low word of an int64."""
    return [e.as_dtype(x, _UINT32) for x in (e.shift_right(number, like(number, 32)), number)]


def paired(words: Sequence[Raw]) -> Raw:
    """Keys, which have their two words along the last axis."""
    shape = words[0].shape
    return concatenate(*(reshape(word, shape=(*shape, 1)) for word in words), axis=len(shape))


def hashed(key: Raw, high: Raw, low: Raw) -> list[Raw]:
    """Two random words for each counter, under one key."""
    halves = (reshape(slice_axis(key, 0, i, 1), shape=()) for i in (0, 1))
    return threefry(*(leading(half, low.shape) for half in halves), high, low)


def hashed_positions(key: Raw, shape: Shape) -> list[Raw]:
    """Each element is the hash of its own position, so that no draw depends on another."""
    size = math.prod(shape)
    position = reshaped(iota(size=size), shape)
    if type(size) is Dim or size > 2**32:
        return hashed(key, *words_of(position))
    return hashed(key, full(shape, 0, _UINT32), e.as_dtype(position, _UINT32))


def fold_in(key: Raw, number: Raw) -> Raw:
    """A new key from a key and an int64 scalar."""
    return paired(hashed(key, *words_of(number)))


def signs(key: Raw, shape: Shape, dtype: np.dtype) -> Raw:
    """Independent draws of 1 and -1."""
    word, _ = hashed_positions(key, shape)
    return e.select(e.lt(word, like(word, 2**31)), full(shape, 1, dtype), full(shape, -1, dtype))
