"""JAX's elementwise functions, where they are not NumPy's under another name."""

from __future__ import annotations

import enum
import operator
from collections.abc import Collection
from typing import Any

import numpy as np

from .. import primitives as p
from ..ir.types import (
    ARITHMETIC,
    DTYPES,
    FLOATS,
    INEXACT,
    INTEGERS,
    NUMBERS,
    complex_dtype,
    real_dtype,
)
from ..ops import elementwise as e
from ..ops.shaping import stack
from ..ops.special import fmod
from ..tensors.dtypes import DType, as_dtype
from ..tensors.handle import (
    ArrayLike,
    broadcast_raw,
    broadcast_together,
    promote,
    result_dtype,
    same_shape,
    tensor_of,
    unwrap,
    value_of,
    wrap,
)
from ..tensors.tensor import Tensor


class RoundingMethod(enum.IntEnum):
    """Where `round` takes a half."""

    AWAY_FROM_ZERO = 0
    TO_NEAREST_EVEN = 1


def _alike(name: str, dtypes: Collection[np.dtype], *xs: ArrayLike) -> list[Tensor]:
    return [wrap(x) for x in broadcast_together(name, e.operands(name, dtypes, *xs))]


def dtype(x: ArrayLike) -> np.dtype:
    """The dtype that x has, or would have as a tensor."""
    return result_dtype([x])


def convert_element_type(operand: ArrayLike, new_dtype: Any) -> Tensor:
    """The same values in another dtype. Floats become integers by dropping the fraction."""
    return tensor_of(operand).astype(as_dtype(new_dtype, "convert_element_type"))


def _viewed(x: Tensor, dtype: np.dtype) -> Tensor:
    return x if x.dtype == dtype else wrap(p.bitcast(unwrap(x), dtype=dtype))


def _unsigned(x: Tensor) -> Tensor:
    return _viewed(x, np.dtype(f"u{x.dtype.itemsize}"))


def bitcast_convert_type(operand: ArrayLike, new_dtype: Any) -> Tensor:
    """The same bits in another dtype. A narrower one adds a last axis, and a wider one takes it."""
    name = "bitcast_convert_type"
    x, new = tensor_of(operand), as_dtype(new_dtype, name)
    if {x.dtype.kind, new.kind} & {"b", "c"} and x.dtype != new:
        raise TypeError(f"{name}: cannot read the bits of {x.dtype} as {new}")
    old, word = x.dtype.itemsize, np.dtype(f"u{new.itemsize}")
    if new.itemsize < old:
        pieces = [_unsigned(x) >> bit for bit in range(0, 8 * old, 8 * new.itemsize)]
        x = stack(pieces, -1).astype(word)
    elif (count := new.itemsize // old) > 1:
        if x._shape[-1:] != (count,):
            raise ValueError(
                f"{name}: one {new} takes a last axis of {count} {x.dtype}, but the shape is "
                f"{x.shape}"
            )
        pieces = [_unsigned(x)[..., i].astype(word) << 8 * old * i for i in range(count)]
        x = sum(pieces[1:], pieces[0])
    return _viewed(x, new)


def _truncated(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The quotient of integers rounded towards zero, and its remainder."""
    by_zero = y == 0
    y = e.where(by_zero, 1, y)
    quotient, left = x // y, x % y
    if x.dtype.kind == "i":
        low = (left != 0) & ((x < 0) != (y < 0))
        quotient, left = e.where(low, quotient + 1, quotient), e.where(low, left - y, left)
    return e.where(by_zero, ~wrap(p.full((), 0, x.dtype)), quotient), e.where(by_zero, x, left)


def complex(x: ArrayLike, y: ArrayLike) -> Tensor:
    """x + iy, which leaves infinities and the signs of zeros as they are."""
    x, y = _alike("complex", FLOATS, x, y)
    dtype = real_dtype(complex_dtype(x.dtype))
    return wrap(p.complex(unwrap(x, dtype), unwrap(y, dtype)))


def div(x: ArrayLike, y: ArrayLike) -> Tensor:
    """x / y. Integers stay integers, rounded towards zero; a zero divisor sets every bit."""
    x, y = _alike("div", ARITHMETIC, x, y)
    return x / y if x.dtype in INEXACT else _truncated(x, y)[0]


def rem(x: ArrayLike, y: ArrayLike) -> Tensor:
    """The remainder with the sign of x. That of an integer by zero is x."""
    x, y = _alike("rem", NUMBERS, x, y)
    return fmod(x, y) if x.dtype in FLOATS else _truncated(x, y)[1]


def round(x: ArrayLike, rounding_method: int = RoundingMethod.AWAY_FROM_ZERO) -> Tensor:
    """The nearest whole number. Unlike in NumPy, halves go away from zero by default."""
    (x,) = _alike("round", FLOATS, x)
    if RoundingMethod(rounding_method) is RoundingMethod.TO_NEAREST_EVEN:
        return e.rint(x)
    whole = e.trunc(x)  # floor(x + 0.5) would round the float just below 0.5 up
    return e.where(abs(x - whole) >= 0.5, whole + e.sign(x), whole)


def clamp(min: ArrayLike, x: ArrayLike, max: ArrayLike) -> Tensor:
    """x, brought within the bounds. Exactly on a bound, no operand has a slope."""
    low, x, high = _alike("clamp", DTYPES, min, x, max)
    held = wrap(p.stop_gradient(unwrap(e.minimum(e.maximum(x, low), high))))
    if x.dtype not in FLOATS:
        return held
    out = e.where((x < low) & (low < high), low, e.where(high < x, high, held))
    return e.where(e.isnan(held), held, e.where((low < x) & (x < high), x, out))


def integer_pow(x: ArrayLike, y: int) -> Tensor:
    """x ** y by multiplication, for a fixed integer y."""
    (value,), y = e.operands("integer_pow", ARITHMETIC, x), operator.index(y)
    if y < 0 and value.dtype not in INEXACT:
        raise TypeError(f"integer_pow: integers cannot be raised to the negative power {y}")
    return wrap(p.integer_pow(value, n=y))


def polygamma(m: ArrayLike, x: ArrayLike) -> Tensor:
    """The mth derivative of digamma. The order m is one whole number, and cannot be traced."""
    orders = np.unique(value_of(tensor_of(m), "the order of polygamma"))
    if orders.size != 1 or orders[0] < 0 or orders[0] % 1:
        raise ValueError(f"polygamma: the order must be one whole number from 0 up, not {orders}")
    return wrap(p.polygamma(unwrap(_alike("polygamma", FLOATS, m, x)[1]), n=int(orders[0])))


def shift_right_logical(x: ArrayLike, y: ArrayLike) -> Tensor:
    """x >> y, filled with zeros."""
    x, y = _alike("shift_right_logical", INTEGERS, x, y)
    return _viewed(_unsigned(x) >> _unsigned(y), x.dtype)


def shift_right_arithmetic(x: ArrayLike, y: ArrayLike) -> Tensor:
    """x >> y, filled with the top bit, even if the dtype has no sign."""
    x, y = _alike("shift_right_arithmetic", INTEGERS, x, y)
    signed = np.dtype(f"i{x.dtype.itemsize}")
    return _viewed(_viewed(x, signed) >> _viewed(y, signed), x.dtype)


def _gaps(x: Tensor) -> list[int]:
    return [gap for gap in (1, 2, 4, 8, 16, 32) if gap < 8 * x.dtype.itemsize]


def population_count(x: ArrayLike) -> Tensor:
    """The number of bits that are set."""
    (x,) = _alike("population_count", INTEGERS, x)
    counts = _unsigned(x)
    for gap in _gaps(x):  # neighbouring fields of `gap` bits add up: masks 0x55…, 0x33…, 0x0f…
        mask = (256**x.dtype.itemsize - 1) // (2**gap + 1)
        counts = (counts & mask) + ((counts >> gap) & mask)
    return _viewed(counts, x.dtype)


def clz(x: ArrayLike) -> Tensor:
    """The number of zero bits above the highest that is set."""
    (x,) = _alike("clz", INTEGERS, x)
    for gap in _gaps(x):
        x = x | (x >> gap)
    return population_count(~x)


def _cases(name: str, which: Tensor, cases: tuple[ArrayLike, ...]) -> list[Tensor]:
    values = promote(*cases)
    shapes = [x.shape for x in values]
    if not all(same_shape(s, shapes[0]) for s in [*shapes, which._shape or shapes[0]]):
        raise TypeError(
            f"{name}: the cases must have one shape, and the selector that or none, but they have "
            f"{', '.join(map(str, shapes))} and {which.shape}; nb.where broadcasts"
        )
    return [wrap(x) for x in (broadcast_raw(unwrap(which), shapes[0]), *values)]


def select(pred: ArrayLike, on_true: ArrayLike, on_false: ArrayLike) -> Tensor:
    """`where`, for two cases of one shape, and a `pred` of that shape or none."""
    if (pred := tensor_of(pred)).dtype in INEXACT:
        raise TypeError(f"select: pred must be bool or an integer, but is {pred.dtype}")
    return e.where(*_cases("select", pred, (on_true, on_false)))


def select_n(which: ArrayLike, *cases: ArrayLike) -> Tensor:
    """Each element from the case that `which` names; False is 0. Out of range, the nearest."""
    which = tensor_of(which)
    is_bool = which.dtype == DType.bool
    if which.dtype in INEXACT or not cases or (is_bool and len(cases) > 2):
        raise TypeError(
            f"select_n: {which.dtype} cannot choose among {len(cases)} cases; it takes an integer "
            "and at least one, or a bool and at most two"
        )
    which, out, *rest = _cases("select_n", which, cases)
    for number, case in enumerate(rest, 1):
        out = e.where(which if is_bool else which >= number, case, out)
    return out
