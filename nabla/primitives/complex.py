"""The parts of complex values.

A cotangent pairs with a tangent as Re(ct * t), with no conjugate, as in JAX. So whatever is
holomorphic keeps its real rules, and the transpose of `imag` is ct ↦ -i ct.
"""

from typing import Any

import numpy as np

from ..interpreters.basics import as_dtype, like, real, select
from ..interpreters.core import Op
from ..interpreters.families import add, elementwise, require
from ..ir import ArrayType, Raw
from ..ir.types import COMPLEXES, complex_dtype, real_dtype
from .elementwise import abs, div, eq, mul, neg
from .rules import filled


def _complex_type(x: ArrayType, y: ArrayType) -> ArrayType:
    require(x.matches(y) and x.dtype in map(real_dtype, COMPLEXES), "complex", x, y)
    return ArrayType(x.shape, complex_dtype(x.dtype))


def _complex_eval(x: Raw, y: Raw) -> Raw:
    out = np.empty(x.shape, complex_dtype(x.dtype))
    out.real, out.imag = x, y  # x + 1j * y would turn an infinite y into NaN
    return out


complex: Op = elementwise(
    "complex",
    _complex_eval,
    type_rule=_complex_type,
    jvp=lambda out, xs, dxs: complex(*filled(xs, dxs)),
    transpose=lambda ct, x, y: [real(ct), neg(imag(ct))],
    masking="keep",
    allocates=True,
)
imag: Op = elementwise(
    "imag",
    lambda z: z.imag,
    lambda dz, out, z: imag(dz),
    type_rule=real.type_rule,
    transpose=lambda ct, z: [imaginary(neg(ct))],
    masking="keep",
)
conj: Op = elementwise(
    "conj",
    np.conjugate,
    lambda dz, out, z: conj(dz),
    dtypes=COMPLEXES,
    transpose=lambda ct, z: [conj(ct)],
    masking="keep",
)


def _magnitude_jvp(dz: Raw, out: Raw, z: Raw) -> Raw:
    size = select(eq(out, like(out, 0)), like(out, 1), out)
    return add(mul(real(dz), div(real(z), size)), mul(imag(dz), div(imag(z), size)))


# |z|, whose slope at zero is zero.
magnitude: Op = elementwise("magnitude", np.abs, _magnitude_jvp, type_rule=real.type_rule)


def imaginary(y: Raw) -> Raw:
    """i y, for a real y."""
    return complex(like(y, 0), y)


def by_parts(function: Any, z: Raw) -> Raw:
    return complex(function(real(z)), function(imag(z)))


# These take real values too, and then add no equation that a real formula would not have.
def conjugated(x: Raw) -> Raw:
    return conj(x) if x.dtype in COMPLEXES else x


def real_part(x: Raw) -> Raw:
    return real(x) if x.dtype in COMPLEXES else x


def absolute(x: Raw) -> Raw:
    return magnitude(x) if x.dtype in COMPLEXES else abs(x)


def squared_magnitude(x: Raw) -> Raw:
    """|x|², which unlike the square of `magnitude` is smooth at zero."""
    if x.dtype not in COMPLEXES:
        return mul(x, x)
    return add(squared_magnitude(real(x)), squared_magnitude(imag(x)))


def scaled(x: Raw, factor: Raw) -> Raw:
    """x times a real factor of the same shape."""
    if x.dtype not in COMPLEXES:
        return mul(x, factor)
    return by_parts(lambda part: mul(part, as_dtype(factor, part.dtype)), x)
