"""Threefry-2x32 with 20 rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3")."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..interpreters.batch import Axis
from ..interpreters.core import Op
from ..ir import ArrayType, Raw
from . import elementwise as e
from .rules import require
from .shape import like

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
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


def _type(k0: ArrayType, k1: ArrayType, x: ArrayType, y: ArrayType) -> list[ArrayType]:
    require(x.dtype == np.uint32 and all(map(x.matches, (k0, k1, y))), "threefry", k0, k1, x, y)
    return [x, x]


def _batch(axis: Axis, args: Sequence[Raw], batched: Sequence[bool]) -> Any:
    return threefry(*axis.spread(args, batched)), [True, True]


# Two words of key and two of counter give two random words, elementwise.
threefry: Op = Op(
    "threefry",
    _type,
    lambda *words: _hash(*words, _ON_ARRAYS),  # type: ignore[call-arg]
    batch=_batch,
    expand=lambda *words: _hash(*words, _ON_TRACERS),  # type: ignore[call-arg]
    multiple_results=True,
)
