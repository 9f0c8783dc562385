"""The parts of complex values. A real value is its own real part, and has no imaginary one."""

from __future__ import annotations

import math

from .. import primitives as p
from ..ir.types import COMPLEXES, DTYPES, INEXACT
from ..tensors.handle import ArrayLike, result_dtype, unwrap, wrap
from ..tensors.tensor import Tensor
from .creation import zeros_like
from .elementwise import operands, unary

real = unary("real", p.real_part, "The real part.", DTYPES)
conj = unary("conj", p.conjugated, "The complex conjugate.", DTYPES)


def imag(x: ArrayLike, /) -> Tensor:
    """The imaginary part."""
    return wrap(p.imag(unwrap(x))) if iscomplexobj(x) else zeros_like(x)


def angle(x: ArrayLike, /, deg: bool = False) -> Tensor:
    """The angle from the positive real axis, in [-pi, pi], or with `deg` in degrees."""
    z = wrap(*operands("angle", INEXACT, x))
    out = wrap(p.atan2(unwrap(imag(z)), unwrap(real(z))))
    return out * (180 / math.pi) if deg else out


def iscomplexobj(x: ArrayLike, /) -> bool:
    """Whether the dtype is complex, whatever the values."""
    return result_dtype([x]) in COMPLEXES


def isrealobj(x: ArrayLike, /) -> bool:
    """Whether the dtype is not complex."""
    return not iscomplexobj(x)


def iscomplex(x: ArrayLike, /) -> Tensor:
    """Whether each element has an imaginary part other than zero."""
    return imag(x) != 0


def isreal(x: ArrayLike, /) -> Tensor:
    """Whether each element's imaginary part is zero."""
    return imag(x) == 0
