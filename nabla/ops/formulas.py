"""What the functions of one operand in `elementwise` compute, if it takes several primitives."""

from collections.abc import Callable

import numpy as np

from .. import primitives as p
from ..ir import Raw
from ..ir.types import COMPLEXES, FLOATS, accumulator
from ..tensors.dtypes import DType


def whole(primitive: Callable[[Raw], Raw]) -> Callable[[Raw], Raw]:
    """A rounding, which leaves integers as they are."""
    return lambda x: primitive(x) if x.dtype in FLOATS else x


def trunc(x: Raw) -> Raw:
    return p.select(p.lt(x, p.like(x, 0)), p.ceil(x), p.floor(x))


def rint(x: Raw) -> Raw:
    return p.by_parts(p.round, x) if x.dtype in COMPLEXES else whole(p.round)(x)


def test(on_floats: Callable[[Raw], Raw], otherwise: bool) -> Callable[[Raw], Raw]:
    def rule(x: Raw) -> Raw:
        if x.dtype in COMPLEXES:  # it is finite if both parts are, and NaN or infinite if one is
            return (p.and_ if otherwise else p.or_)(rule(p.real(x)), rule(p.imag(x)))
        if x.dtype in FLOATS:
            return on_floats(p.stop_gradient(x))
        return p.full(x.shape, otherwise, DType.bool)

    return rule


def or_complex(on_reals: Callable[[Raw], Raw], rule: Callable[[Raw], Raw]) -> Callable[[Raw], Raw]:
    return lambda x: rule(x) if x.dtype in COMPLEXES else on_reals(x)


def signbit(x: Raw) -> Raw:
    if x.dtype in FLOATS:
        x = p.bitcast(x, dtype=np.dtype(f"i{x.dtype.itemsize}"))
    return p.lt(x, p.like(x, 0))


def logarithm(base: float) -> Callable[[Raw], Raw]:
    """log(x) / log(base), corrected at whole powers of the base so that floor(log2(8)) is 3."""

    def rule(x: Raw) -> Raw:
        if x.dtype in COMPLEXES:
            return p.by_parts(lambda part: p.div(part, p.like(part, np.log(base))), p.log(x))
        wide = p.as_dtype(x, accumulator(x.dtype))
        out = p.div(p.log(wide), p.like(wide, np.log(base)))
        nearest = p.round(out)
        error = p.sub(nearest, p.stop_gradient(out))
        exact = p.and_(p.eq(p.pow(p.like(wide, base), nearest), wide), p.eq(error, error))
        return p.as_dtype(p.add(out, p.select(exact, error, p.like(out, 0))), x.dtype)

    return rule


def absolute(x: Raw) -> Raw:
    return x if (kind := x.dtype.kind) == "b" else p.magnitude(x) if kind == "c" else p.abs(x)


def direction(z: Raw) -> Raw:
    """z / |z|. One infinite part sets the direction by itself."""
    size = p.magnitude(z)
    size = p.select(p.eq(size, p.like(size, 0)), p.like(size, np.inf), size)
    is_infinite = lambda x: p.eq(p.abs(x), p.like(x, np.inf))

    def part(x: Raw, other: Raw) -> Raw:
        alone = p.select(is_infinite(x), p.sign(x), p.div(x, size))
        beside = p.select(is_infinite(x), p.like(x, np.nan), p.like(x, 0))
        return p.select(is_infinite(other), beside, alone)

    return p.complex(part(p.real(z), p.imag(z)), part(p.imag(z), p.real(z)))


def log1p(z: Raw) -> Raw:
    """log(u) for the rounded u = 1 + z, plus what the rounding took, over u."""
    x = p.real(z)
    u = p.complex(p.add(x, p.like(x, 1)), p.imag(z))
    lost = p.sub(x, p.sub(p.real(u), p.like(x, 1)))
    rest = p.stop_gradient(p.div(p.as_dtype(lost, z.dtype), u))
    return p.select(p.lt(p.magnitude(z), p.like(x, 0.5)), p.add(p.log(u), rest), p.log(u))


def atan(z: Raw) -> Raw:
    """-i atanh(iz), turned by parts so that zeros keep their signs."""
    out = p.atanh(p.complex(p.neg(p.imag(z)), p.real(z)))
    return p.complex(p.imag(out), p.neg(p.real(out)))
