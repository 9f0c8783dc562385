"""Cholesky's factorisation, and its derivative by blocks.

The closed form dL = L Φ(L⁻¹ dA L⁻ᴴ) takes 4 n³ operations. Differentiating the factorisation of
a matrix cut into four takes under n³, and its transpose is I. Murray's blocked reverse mode
("Differentiation of the Cholesky decomposition", 2016).
"""

from typing import Any

import numpy as np

from ..interpreters.basics import any_of, masked
from ..interpreters.core import Op
from ..interpreters.cotangents import Masked, is_linear, not_linear, unmasked
from ..ir import ArrayType, Raw, is_inexact
from .complex import conjugated
from .elementwise import add, mul, sub
from .linalg import hermitian, identity, lapack, mh, mm, solve, triangle
from .rules import jvp_of, partials, require
from .shape import concatenate, leading, like, slice_axis

_WHOLE = 64  # up to this order, cutting a matrix saves less than its extra steps cost


def _is_whole(a: Raw) -> bool:
    return not isinstance(a.shape[-1], int) or a.shape[-1] <= _WHOLE


def _quarters(a: Raw) -> list[Raw]:
    n, rank = a.shape[-1], len(a.shape)
    at = (n + 32) // 64 * 32
    halves = (0, at), (at, n - at)
    strips = (slice_axis(a, rank - 2, *rows) for rows in halves)
    return [slice_axis(strip, rank - 1, *columns) for strip in strips for columns in halves]


def _joined(*quarters: Raw) -> Raw:
    last = len(quarters[0].shape) - 1
    strips = (concatenate(*quarters[i : i + 2], axis=last) for i in (0, 2))
    return concatenate(*strips, axis=last - 1)


def _phi(x: Raw) -> Raw:
    """The lower triangle, with half of the diagonal."""
    return mul(triangle(x, True), sub(like(x, 1), mul(identity(x), like(x, 0.5))))


def _tangent(da: Raw, low: Raw) -> Raw:
    if _is_whole(low):
        x = solve(low, mh(solve(low, hermitian(da), part="lower")), part="lower")
        return mm(low, _phi(x))
    (a11, a12, a21, a22), (l11, _, l21, l22) = _quarters(da), _quarters(low)
    d11, a12 = _tangent(a11, l11), mul(add(a12, mh(a21)), like(a12, 0.5))
    d21 = mh(solve(l11, sub(a12, mm(d11, mh(l21))), part="lower"))
    return _joined(d11, like(a12, 0), d21, _tangent(sub(a22, mm(add(d21, d21), mh(l21))), l22))


def _adjoint(ct: Raw, low: Raw) -> Raw:
    if _is_whole(low):
        x = solve(mh(low), _phi(mm(mh(low), ct)), part="upper")
        return hermitian(solve(mh(low), mh(x), part="upper"))
    (c11, _, c21, c22), (l11, _, l21, l22) = _quarters(ct), _quarters(low)
    g22 = _adjoint(c22, l22)
    g12 = solve(mh(l11), sub(mul(mh(c21), like(mh(c21), 0.5)), mm(mh(l21), g22)), part="upper")
    moved = mm(g12, l21)
    return _joined(_adjoint(sub(c11, add(moved, moved)), l11), g12, mh(g12), g22)


def _tangent_type(da: ArrayType, low: ArrayType) -> ArrayType:
    is_square = len(da.shape) >= 2 and da.shape[-1] == da.shape[-2]
    require(is_square and is_inexact(da.dtype) and da.matches(low), "cholesky_tangent", da, low)
    return da


def _tangent_transpose(ct: Any, da: Any, low: Raw) -> list[Any]:
    if is_linear(low):
        raise not_linear("cholesky_tangent")
    x = conjugated(_adjoint(conjugated(unmasked(ct)), low))
    if type(ct) is Masked:  # a factorisation fails as a whole, so no finer mask is of use
        x = masked(x, leading(any_of(ct.mask, (len(x.shape) - 2, len(x.shape) - 1)), x.shape))
    return [x, None]


# The change in the factor `low` that the Hermitian part of `da` makes. As a primitive, its
# transpose carries no mask through the blocks, which would take twice as many equations.
cholesky_tangent: Op = Op(
    "cholesky_tangent",
    _tangent_type,
    _tangent,
    jvp=jvp_of(_tangent),
    transpose=_tangent_transpose,
    batch=lambda axis, xs, batched: cholesky_tangent(*axis.spread(xs, batched)),
    expand=_tangent,
    masking="mix",
    params={},
)

# It factors the Hermitian part of its operand.
cholesky: Op = lapack(
    "cholesky",
    lambda a: np.linalg.cholesky(a / 2 + a.mT.conj() / 2),
    lambda m, n: [(n, n)],
    jvp=partials(lambda da, low, a: (_tangent if _is_whole(a) else cholesky_tangent)(da, low)),
)
