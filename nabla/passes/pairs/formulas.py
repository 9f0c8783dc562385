"""Complex functions in real primitives.

No square is formed that could overflow or vanish, and on a branch cut the sign of a zero imaginary
part says which side is meant: sqrt(-4 + 0i) is 2i, and sqrt(-4 - 0i) is -2i.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ... import primitives as p
from ...ir import Primitive, Raw
from ...ir.types import BOOL, COMPLEXES, real_dtype
from ...primitives import add, div, like, mul, neg, select, sub


class Pair(NamedTuple):
    re: Raw
    im: Raw


def each(primitive: Any, *xs: Any, **params: Any) -> Pair:
    """The primitive on the real parts and on the imaginary ones. Masks and indices go to both."""
    return Pair(
        *(primitive(*(x[k] if type(x) is Pair else x for x in xs), **params) for k in (0, 1))
    )


def _is(x: Raw, value: float) -> Raw:
    return p.eq(x, like(x, value))


def _times(x: Raw, factor: float) -> Raw:
    return mul(x, like(x, factor))


def _keeping_zero(x: Raw, factor: Raw) -> Raw:
    """x * factor, for a positive factor that may have overflowed."""
    return select(_is(x, 0), x, mul(x, factor))


def _with_sign_of(size: Raw, x: Raw) -> Raw:
    bits = p.bitcast(x, dtype=np.dtype(f"i{x.dtype.itemsize}"))
    return select(p.lt(bits, like(bits, 0)), neg(size), size)


def _product(times: Any, x: Pair, y: Pair) -> Pair:
    return Pair(
        sub(times(x.re, y.re), times(x.im, y.im)), add(times(x.re, y.im), times(x.im, y.re))
    )


def _div(x: Pair, y: Pair) -> Pair:
    """Smith's way: with r = d / c, (a + bi) / (c + di) = (a + bi)(1 - ri) / (c + dr).

    If d is the larger, both are first multiplied by -i, which exchanges the parts.
    """
    is_flat = p.le(p.abs(y.im), p.abs(y.re))
    (a, b), (c, d) = (each(select, is_flat, z, Pair(z.im, neg(z.re))) for z in (x, y))
    is_zero = _is(c, 0)
    r = select(is_zero, like(c, 0), div(d, c))
    below = select(is_zero, like(c, 0), add(c, mul(d, r)))
    return Pair(div(add(a, mul(b, r)), below), div(sub(b, mul(a, r)), below))


def _sides(z: Pair) -> tuple[Raw, Raw, Raw]:
    """The sizes of the larger and the smaller part, and the square of their ratio."""
    a, b = each(p.abs, z)
    large, small = p.maximum(a, b), p.minimum(a, b)
    ratio = select(p.eq(large, small), like(a, 1), div(small, large))  # of zeros and infinities too
    return large, small, mul(ratio, ratio)


def _magnitude(z: Pair) -> Raw:
    large, _, square = _sides(z)
    is_infinite = p.or_(*(_is(p.abs(x), math.inf) for x in z))  # even if the other part is NaN
    size = mul(large, p.sqrt(add(like(large, 1), square)))
    return select(is_infinite, like(large, math.inf), size)


def _sqrt(z: Pair) -> Pair:
    """The larger part is t = sqrt((|a| + |z|) / 2), which does not cancel, and the other b / 2t."""
    is_large = p.lt(like(z.re, 1), _sides(z)[0])
    choice = lambda large, small: select(is_large, like(z.re, large), like(z.re, small))
    scaled = each(mul, z, choice(2.0**-4, 2.0**60))  # away from overflow, and from lost digits
    t = p.sqrt(_times(add(p.abs(scaled.re), _magnitude(scaled)), 0.5))
    t = mul(t, choice(2.0**2, 2.0**-30))
    height = p.abs(z.im)
    other = select(_is(t, 0), t, div(height, add(t, t)))
    is_infinite = _is(height, math.inf)
    t, other = (select(is_infinite, height, x) for x in (t, other))
    is_left = p.lt(z.re, like(t, 0))
    return Pair(select(is_left, other, t), _with_sign_of(select(is_left, t, other), z.im))


def _log(z: Pair) -> Pair:
    """Near the unit circle, log |z| is small and comes from |z|² - 1 = (m - 1)(m + 1) + n²."""
    large, small, square = _sides(z)
    one = like(large, 1)
    is_near = p.and_(p.lt(like(large, 0.5), large), p.lt(large, like(large, 2)))
    excess = add(mul(sub(large, one), add(large, one)), mul(small, small))
    rest = _times(p.log1p(select(is_near, excess, square)), 0.5)
    return Pair(add(p.log(select(is_near, one, large)), rest), p.atan2(z.im, z.re))


def _exp(z: Pair) -> Pair:
    """Where exp(a) overflows, exp(a) cos(b) may not, so it is multiplied in by halves."""
    is_large = p.lt(like(z.re, math.log(np.finfo(z.re.dtype).max) - 1), z.re)
    first = p.exp(select(is_large, _times(z.re, 0.5), z.re))
    second = select(is_large, first, like(first, 1))
    return Pair(*(_keeping_zero(_keeping_zero(f(z.im), first), second) for f in (p.cos, p.sin)))


def _expm1(z: Pair) -> Pair:
    half = p.sin(_times(z.im, 0.5))
    re = sub(mul(p.expm1(z.re), p.cos(z.im)), _times(mul(half, half), 2))
    return Pair(re, _keeping_zero(p.sin(z.im), p.exp(z.re)))


def _hyperbolic(along: Any, across: Any, z: Pair) -> Pair:
    sine = p.sin(z.im)
    im = mul(sine, across(z.re))
    return Pair(mul(along(z.re), p.cos(z.im)), select(p.and_(_is(sine, 0), p.ne(im, im)), sine, im))


def _tanh(z: Pair) -> Pair:
    """(sinh a cosh a + i sin b cos b) / (sinh² a + cos² b), times 4 exp(-2|a|) above and below."""
    exponent = _times(p.abs(z.re), -2)
    weight, less, cosine = _times(p.exp(exponent), 4), p.expm1(exponent), p.cos(z.im)
    below = add(mul(less, less), mul(weight, mul(cosine, cosine)))
    re = _with_sign_of(p.abs(mul(less, add(less, like(less, 2)))), z.re)
    return Pair(div(re, below), div(mul(weight, mul(p.sin(z.im), cosine)), below))


def _turned(function: Callable[[Pair], Pair]) -> Callable[[Pair], Pair]:
    """-i f(iz), which is sin for sinh and tan for tanh."""

    def formula(z: Pair) -> Pair:
        out = function(Pair(neg(z.im), z.re))
        return Pair(out.im, neg(out.re))

    return formula


def _convert(x: Any, dtype: np.dtype) -> Any:
    if dtype not in COMPLEXES:
        return p.or_(*each(p.convert, x, dtype=BOOL))
    return each(p.as_dtype, x if type(x) is Pair else Pair(x, like(x, 0)), dtype=real_dtype(dtype))


_sinh, _cosh = (functools.partial(_hyperbolic, *fs) for fs in [(p.sinh, p.cosh), (p.cosh, p.sinh)])

FORMULAS: dict[Primitive, Callable[..., Any]] = {
    **{op: functools.partial(each, op) for op in (add, sub, neg, select, p.transfer)},
    p.complex: Pair,
    p.real: lambda z: z.re,
    p.imag: lambda z: z.im,
    p.conj: lambda z: Pair(z.re, neg(z.im)),
    p.convert: _convert,
    p.eq: lambda x, y: p.and_(*each(p.eq, x, y)),
    p.ne: lambda x, y: p.or_(*each(p.ne, x, y)),
    mul: functools.partial(_product, mul),
    p.dot: lambda x, y, labels: _product(functools.partial(p.dot, labels=labels), x, y),
    div: _div,
    p.magnitude: _magnitude,
    p.sqrt: _sqrt,
    p.log: _log,
    p.exp: _exp,
    p.expm1: _expm1,
    p.sinh: _sinh,
    p.cosh: _cosh,
    p.tanh: _tanh,
    p.sin: _turned(_sinh),
    p.cos: lambda z: _cosh(Pair(neg(z.im), z.re)),
    p.tan: _turned(_tanh),
}
