"""Cholesky's factorisation, and its derivative by blocks.

The closed form dL = L Φ(L⁻¹ dA L⁻ᴴ) takes 4 n³ operations. Differentiating the factorisation of
a matrix cut into four takes under n³, and its transpose is I. Murray's blocked reverse mode
("Differentiation of the Cholesky decomposition", 2016).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..interpreters.basics import instantiate
from ..interpreters.core import Op
from ..interpreters.cotangents import Masked, unmasked
from ..ir import ArrayType, Raw, kinds
from .elementwise import add, mul, sub
from .linalg import hermitian, identity, lapack, mh, mm, solve, triangle
from .rules import partials, replaced, require
from .shape import concatenate, full, like, slice_axis

_WHOLE = 96  # up to this order, cutting a matrix saves less than its extra steps cost


def _halves(x: Any, axis: int, at: int) -> list[Raw]:
    return [slice_axis(x, axis, 0, at), slice_axis(x, axis, at, x.shape[axis] - at)]


def _split_type(x: ArrayType, axis: int, at: int) -> list[ArrayType]:
    require(0 <= axis < len(x.shape) and 0 <= at <= x.shape[axis], "split", x, axis, at)
    return [ArrayType(replaced(x.shape, axis, n), x.dtype) for n in (at, x.shape[axis] - at)]


def _split_transpose(cts: Sequence[Any], x: Any, axis: int, at: int) -> list[Any]:
    types = _split_type(x.type, axis, at)
    whole = concatenate(*map(instantiate, map(unmasked, cts), types), axis=axis)
    if not x.wants_mask or not any(ct is None or type(ct) is Masked for ct in cts):
        return [whole]
    masks = [
        ct.mask if type(ct) is Masked else full(t.shape, ct is not None, np.dtype(bool))
        for ct, t in zip(cts, types)
    ]
    return [Masked(whole, concatenate(*masks, axis=axis))]


# Two slices that make up the whole, so that their cotangents are joined and not padded and added.
split: Op = Op(
    "split",
    _split_type,
    lambda x, axis, at: np.split(x, [at], axis),
    jvp=lambda xs, dxs, **params: (split(*xs, **params), split(*dxs, **params)),
    transpose=_split_transpose,
    batch=lambda over, xs, batched, axis, at: (split(*xs, axis=axis + 1, at=at), [True] * 2),
    expand=_halves,
    masking="own",
    multiple_results=True,
    params={"axis": kinds.COUNT, "at": kinds.COUNT},
)


def _tangent(da: Raw, low: Raw) -> Raw:
    """The change in the factor `low` that the Hermitian part of `da` makes."""
    n, rows, columns = low.shape[-1], len(low.shape) - 2, len(low.shape) - 1
    if not isinstance(n, int) or n <= _WHOLE:
        x = solve(low, mh(solve(low, hermitian(da), part="lower")), part="lower")
        return mm(low, mul(triangle(x, True), sub(like(x, 1), mul(identity(x), like(x, 0.5)))))
    at = (n + 32) // 64 * 32
    (l11, _), (l21, l22) = (_halves(x, columns, at) for x in _halves(low, rows, at))
    (a11, a12), (a21, a22) = (split(x, axis=columns, at=at) for x in split(da, axis=rows, at=at))
    d11 = _tangent(a11, l11)
    a12 = mul(add(a12, mh(a21)), like(a12, 0.5))
    d21 = mh(solve(l11, sub(a12, mm(d11, mh(l21))), part="lower"))
    d22 = _tangent(sub(a22, mm(add(d21, d21), mh(l21))), l22)
    above, below = concatenate(d11, like(a12, 0), axis=columns), concatenate(d21, d22, axis=columns)
    return concatenate(above, below, axis=rows)


# It factors the Hermitian part of its operand.
cholesky: Op = lapack(
    "cholesky",
    lambda a: np.linalg.cholesky(a / 2 + a.mT.conj() / 2),
    lambda m, n: [(n, n)],
    jvp=partials(lambda da, low, a: _tangent(da, low)),
)
