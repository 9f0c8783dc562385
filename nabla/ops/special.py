"""Elementwise functions that are built from others, and the softmax family."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import ml_dtypes

from .. import primitives as p
from ..errors import agreed
from ..ir.types import BITS, COMPLEXES, DTYPES, FLOATS, INEXACT, refuse_complex
from ..primitives.shape import accumulator
from ..tensors.dtypes import DType
from ..tensors.handle import ArrayLike, as_axes, broadcast_together, tensor_of, unwrap, wrap
from ..tensors.tensor import Tensor
from . import elementwise as e
from . import reduction as r
from .elementwise import NUMBERS, operands, where
from .ranges import roomy


def _floats(name: str, *xs: ArrayLike) -> list[Tensor]:
    return [wrap(x) for x in broadcast_together(name, operands(name, FLOATS, *xs))]


def constant(x: Tensor) -> Tensor:
    return wrap(p.stop_gradient(unwrap(x)))


def clip(
    x: ArrayLike, /, min: Any = None, max: Any = None, *, a_min: Any = None, a_max: Any = None
) -> Tensor:
    """x, brought within the bounds; None is no bound. On a bound the slope is 1/2, as in JAX."""
    low = min if a_min is None else agreed("clip", None, min=min, a_min=a_min)
    high = max if a_max is None else agreed("clip", None, max=max, a_max=a_max)
    out = tensor_of(x)
    try:
        out = out if low is None else e.maximum(out, low)
        return e.positive(out) if high is None else e.minimum(out, high)
    except ValueError as error:
        raise ValueError(f"clip: {str(error).partition(': ')[2]}") from None


def round(x: ArrayLike, /, decimals: int = 0) -> Tensor:
    """Rounds to this many decimal places; halves go to even."""
    x, decimals = tensor_of(x), operator.index(decimals)
    if x.dtype in COMPLEXES:
        return wrap(p.by_parts(lambda part: unwrap(round(wrap(part), decimals)), unwrap(x)))
    if decimals == 0 or (decimals > 0 and x.dtype not in FLOATS):
        return e.rint(x)
    wide = x.astype(accumulator(x.dtype) if x.dtype in FLOATS else DType.float64)
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return (e.rint(wide / scale) * scale).astype(x.dtype)
    scaled = wide * scale  # where that overflows, x has no digits so far down
    return where(e.isfinite(scaled), e.rint(scaled) / scale, constant(wide)).astype(x.dtype)


def copysign(x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """The magnitude of x with the sign of y."""
    x, y = _floats("copysign", x, y)
    return where(e.signbit(x) == e.signbit(y), x, -x)


def fmod(x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """The remainder with the sign of x."""
    x, y = map(wrap, broadcast_together("fmod", operands("fmod", NUMBERS, x, y)))
    return where(x < 0, -(-x % abs(y)), x % abs(y))


def divmod(x: ArrayLike, y: ArrayLike, /) -> tuple[Tensor, Tensor]:
    """(x // y, x % y)."""
    return e.floor_divide(x, y), e.remainder(x, y)


def _ignoring_nan(out: Tensor, x: ArrayLike, y: ArrayLike) -> Tensor:
    return where(e.isnan(x), y, where(e.isnan(y), x, out)) if out.dtype in FLOATS else out


def fmax(x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """The larger, ignoring NaN."""
    return _ignoring_nan(e.maximum(x, y), x, y)


def fmin(x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """The smaller, ignoring NaN."""
    return _ignoring_nan(e.minimum(x, y), x, y)


def hypot(x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """sqrt(x² + y²) without overflow. Its slope at the origin is 0."""
    x, y = _floats("hypot", x, y)
    larger = e.maximum(abs(constant(x)), abs(constant(y)))
    origin = larger == 0
    scale = where(origin, 1, larger)
    out = scale * e.sqrt(where(origin, 1, (x / scale) ** 2 + (y / scale) ** 2))
    return where(e.isinf(x) | e.isinf(y), math.inf, where(origin, 0, out))


def cbrt(x: ArrayLike, /) -> Tensor:
    """The cube root, of negative numbers too."""
    (x,) = _floats("cbrt", x)
    return copysign(abs(x) ** (1 / 3), x)


def heaviside(x: ArrayLike, at_zero: ArrayLike, /) -> Tensor:
    """0 below zero and 1 above it."""
    x, at_zero = _floats("heaviside", x, at_zero)
    return where(x == 0, at_zero, e.relu(e.sign(x)))


def sinc(x: ArrayLike, /) -> Tensor:
    """sin(pi x) / (pi x). Near 0 it is a series, so that its derivatives are right there."""
    x, dtype = r.accumulating("sinc", x, None, INEXACT)
    t, whole = x * math.pi, e.rint(x.real)
    sine = e.sin((x - whole) * math.pi) * (1 - 2 * (whole % 2))  # t has lost its last digits
    near = abs(t) < 0.5
    far, square, series = where(near, 1, t), where(near, t, 0) ** 2, 1.0
    for k in range(14, 0, -2):
        series = 1 - square * series / (k * (k + 1))  # type: ignore[assignment]
    return where(near, series, sine / far).astype(dtype)


def xlogy(x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """x * log(y), and 0 where both are 0."""
    x, y = _floats("xlogy", x, y)
    return x * e.log(where((x == 0) & ((y <= 0) | (y == math.inf)), 1, y))


def isposinf(x: ArrayLike, /) -> Tensor:
    """x == inf."""
    refuse_complex("isposinf", tensor_of(x).dtype)
    return e.equal(x, math.inf)


def isneginf(x: ArrayLike, /) -> Tensor:
    """x == -inf."""
    refuse_complex("isneginf", tensor_of(x).dtype)
    return e.equal(x, -math.inf)


def nan_to_num(
    x: ArrayLike, /, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Tensor:
    """Replaces NaN, and the infinities: those by default with the largest finite numbers."""
    x = tensor_of(x)
    if not copy:
        raise ValueError("nan_to_num: values never change, so copy=False cannot be honoured")
    if x.dtype in COMPLEXES:
        fixed = lambda part: unwrap(nan_to_num(wrap(part), copy, nan, posinf, neginf))
        return wrap(p.by_parts(fixed, unwrap(x)))
    if x.dtype not in FLOATS:
        return +x
    largest = float(ml_dtypes.finfo(x.dtype).max)
    out = where(isposinf(x), largest if posinf is None else posinf, x)
    out = where(isneginf(x), -largest if neginf is None else neginf, out)
    return where(e.isnan(x), nan, out)


def isclose(
    x: ArrayLike, y: ArrayLike, /, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Tensor:
    """|x - y| <= atol + rtol * |y|. An infinity is close only to itself."""
    a, b = broadcast_together("isclose", operands("isclose", DTYPES, *roomy(x, y)))
    wide = accumulator(a.dtype) if a.dtype in INEXACT else DType.float64
    x, y = (constant(wrap(p.as_dtype(v, wide))) for v in (a, b))
    close = ((abs(x - y) <= atol + rtol * abs(y)) & e.isfinite(y)) | (x == y)
    return close | (e.isnan(x) & e.isnan(y)) if equal_nan else close


def allclose(
    x: ArrayLike, y: ArrayLike, /, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether `isclose` holds everywhere."""
    return r.all(isclose(x, y, rtol, atol, equal_nan))


def array_equal(x: ArrayLike, y: ArrayLike, /, equal_nan: bool = False) -> Tensor:
    """Whether the shapes and all the elements are equal."""
    x, y = tensor_of(x), tensor_of(y)
    if x.ndim != y.ndim or not all(m >= n >= m for m, n in zip(x._shape, y._shape)):
        return tensor_of(False)
    return r.all((x == y) | (e.isnan(x) & e.isnan(y)) if equal_nan else x == y)


def array_equiv(x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """Whether the shapes broadcast together, and all the elements are then equal."""
    x, y = tensor_of(x), tensor_of(y)
    if not all(m == 1 or n == 1 or m >= n >= m for m, n in zip(x._shape[::-1], y._shape[::-1])):
        return tensor_of(False)
    return r.all(x == y)


def bitwise_count(x: ArrayLike, /) -> Tensor:
    """How many bits of |x| are ones, as uint8."""
    n = abs(wrap(*operands("bitwise_count", BITS, x)))
    bits = n.astype(f"u{n.itemsize}").astype(DType.uint64)
    for width in (1, 2, 4, 8, 16, 32):  # neighbouring fields add up into fields twice as wide
        low = (2**64 - 1) // (2**width + 1)
        bits = (bits & low) + ((bits >> width) & low)
    return bits.astype(DType.uint8)


def select(conditions: Sequence[ArrayLike], choices: Sequence[Any], /, default: Any = 0) -> Tensor:
    """The choice that goes with the first condition that holds."""
    if len(conditions) != len(choices) or not len(choices):
        raise ValueError(f"select: got {len(conditions)} conditions and {len(choices)} choices")
    *values, otherwise = map(wrap, operands("select", DTYPES, *choices, default))
    pairs = reversed(list(zip(conditions, values)))
    return functools.reduce(lambda rest, pair: where(pair[0], pair[1], rest), pairs, otherwise)


def softplus(x: ArrayLike, /) -> Tensor:
    """log(1 + exp(x)), without overflow."""
    return e.logaddexp(x, 0.0)


def log_sigmoid(x: ArrayLike, /) -> Tensor:
    """log(sigmoid(x)), without underflow."""
    return -softplus(-_floats("log_sigmoid", x)[0])


def silu(x: ArrayLike, /) -> Tensor:
    """x * sigmoid(x)."""
    x, dtype = r.accumulating("silu", x)
    return (e.sigmoid(x) * x).astype(dtype)


def gelu(x: ArrayLike, /, approximate: bool | str = False) -> Tensor:
    """x times the normal distribution function; with `approximate`, its tanh form."""
    if approximate not in (False, True, "none", "tanh"):
        raise ValueError(f"gelu: approximate must be a bool, 'none' or 'tanh', not {approximate!r}")
    x, dtype = r.accumulating("gelu", x)
    if approximate in (True, "tanh"):
        # (1 + tanh(u)) / 2 is sigmoid(2 u), which does not cancel. Past 30 it is 0 or 1.
        t = where(abs(x) < 30, x, 30 * e.sign(x))
        step = e.sigmoid(math.sqrt(8 / math.pi) * (t + 0.044715 * t**3))
    else:
        step = wrap(p.ndtr(unwrap(x)))
    return (x * step).astype(dtype)


def _peak(x: Tensor, axes: tuple[int, ...], sloped: bool = False) -> Tensor:
    """What to subtract before `exp`. The result does not depend on it, so it needs no slope."""
    x = x if sloped else constant(x)
    return r.max(x, axes, keepdims=True, initial=-math.inf if x._size == 0 else None)


def logsumexp(
    x: ArrayLike,
    /,
    axis: Any = None,
    b: ArrayLike = None,
    keepdims: bool = False,
    return_sign: bool = False,
    where: ArrayLike = None,
) -> Any:
    """log(sum(b * exp(x))), without overflow. Where that is -inf, its gradient is 0.

    With `return_sign` the sum may be negative: it gives the log of its size, and its sign.
    """
    if b is not None:
        x, b = _floats("logsumexp", x, b)
    x, dtype = r.accumulating("logsumexp", x)
    axes = as_axes("logsumexp", axis, x.ndim)
    x = x if where is None else e.where(r.mask_for("logsumexp", x, where), x, -math.inf)
    peak = _peak(x if b is None else e.where(b == 0, -math.inf, x), axes)
    peak = e.where(e.isfinite(peak), peak, 0)
    terms = e.exp(x - peak)
    if b is not None:
        terms = b * e.where((b == 0) & ~e.isfinite(terms), 0, terms)
    total = r.sum(terms, axes, keepdims=keepdims)
    empty = total == 0
    out = e.log(e.where(empty, 1, abs(total) if return_sign else total))
    out = e.where(empty, -math.inf, out + peak.reshape(total._shape)).astype(dtype)
    return (out, e.sign(total).astype(dtype)) if return_sign else out


def below_peak(name: str, x: ArrayLike, axis: Any, mask: ArrayLike, sloped: bool = False) -> Any:
    """x less its largest element, with -inf outside the mask; the axes; the result's dtype."""
    x, dtype = r.accumulating(name, x)
    axes = as_axes(name, axis, x.ndim)
    if mask is not None:
        mask = r.mask_for(name, x, mask)
        # A row with nothing left in it is all zeros here, so that no NaN is made.
        x = where(mask, x, where(r.any(mask, axes, keepdims=True), -math.inf, 0.0))
    return x - _peak(x, axes, sloped), axes, dtype


def softmax(x: ArrayLike, /, axis: Any = -1, *, where: ArrayLike = None) -> Tensor:
    """exp(x) / sum(exp(x)). Elements that are -inf, or outside `where`, give 0."""
    shifted, axes, dtype = below_peak("softmax", x, axis, where)
    weights = e.exp(shifted)
    out = weights / r.sum(weights, axes, keepdims=True)
    return (out if where is None else e.where(where, out, 0)).astype(dtype)


def log_softmax(x: ArrayLike, /, axis: Any = -1, *, where: ArrayLike = None) -> Tensor:
    """log(softmax(x)), without underflow."""
    shifted, axes, dtype = below_peak("log_softmax", x, axis, where)
    out = shifted - e.log(r.sum(e.exp(shifted), axes, keepdims=True))
    return (out if where is None else e.where(where, out, -math.inf)).astype(dtype)
