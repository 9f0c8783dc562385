"""Linear algebra with SciPy's arguments, over any batch of matrices.

The `overwrite_` options and `check_finite` are hints about speed, and have no effect: values never
change, and a matrix that is not finite gives NaN.
"""

from __future__ import annotations

import math
from typing import Any

from .. import linalg
from .. import numpy as xp
from ..ir.types import real_dtype
from ..linalg.operands import as_matrices
from ..ops.special import constant
from ..primitives import matrix_functions
from ..tensors.handle import ArrayLike, as_size, tensor_of, unwrap, wide, wrap
from ..tensors.tensor import Tensor
from ..tracebacks import entry_point
from ..transforms.autodiff import jvp
from ..transforms.control.branches import cond
from ..transforms.control.loops import scan
from ..transforms.custom import custom_jvp
from .matrices import block_diag, circulant, hankel, hilbert, toeplitz
from .operands import inexact, one_of

__all__ = [
    "block_diag", "cho_factor", "cho_solve", "cholesky", "circulant", "det", "eigh", "expm",
    "expm_frechet", "hankel", "hilbert", "inv", "lu", "lu_factor", "lu_solve", "polar", "qr",
    "solve", "solve_triangular", "sqrtm", "svd", "toeplitz",
]  # fmt: skip


def _square(name: str, a: ArrayLike) -> Tensor:
    return wrap(as_matrices(name, a, square=True))


def _adjoint(a: Tensor) -> Tensor:
    return xp.conj(a.mT)


def _mirrored(name: str, a: ArrayLike, lower: bool) -> Tensor:
    """The Hermitian matrix that one triangle stands for."""
    a = _square(name, a)
    a = a if lower else _adjoint(a)
    return xp.where(xp.tri(a._shape[-1], dtype=bool), a, _adjoint(a))


def cholesky(
    a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Tensor:
    """The upper triangular U with U.T @ U = a, or with `lower` U.T. It reads only that triangle."""
    return linalg.cholesky(_mirrored("cholesky", a, lower), upper=not lower)


def cho_factor(
    a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Tensor, bool]:
    """`(cholesky(a, lower), lower)`, for `cho_solve`."""
    return cholesky(a, lower), lower


@entry_point
def cho_solve(
    c_and_lower: tuple[ArrayLike, bool],
    b: ArrayLike,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Tensor:
    """The x with a @ x = b, from `cho_factor(a)`."""
    c, lower = _pair("cho_solve", "(factor, lower), as cho_factor gives", c_and_lower)
    low = _square("cho_solve", c) if lower else _adjoint(_square("cho_solve", c))
    b, vectors = _columns("cho_solve", low, b)
    x = linalg.solve_triangular(low, linalg.solve_triangular(low, b, lower=True), "C", True)
    return x[..., 0] if vectors else x


def _pair(name: str, what: str, pair: Any) -> Any:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise TypeError(f"{name}: the first argument must be {what}, not {type(pair).__name__}")
    return pair


def _columns(name: str, a: Tensor, b: ArrayLike) -> tuple[Tensor, bool]:
    """`b` as matrices, and whether it held vectors: one, or one for each matrix of `a`."""
    b = tensor_of(b)
    vectors = b.ndim == 1 or (b.ndim == a.ndim - 1 and b._shape[-1] == a._shape[-1])
    if not b.ndim or b._shape[-1 if vectors else -2] != a._shape[-1]:
        raise ValueError(f"{name}: b of shape {b.shape} does not fit a matrix of shape {a.shape}")
    return (b[..., None] if vectors else b), vectors


@entry_point
def solve(
    a: ArrayLike,
    b: ArrayLike,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    debug: Any = False,
    check_finite: bool = True,
    assume_a: str = "gen",
) -> Tensor:
    """The x with a @ x = b. With `assume_a="pos"` it reads only the triangle that `lower` names."""
    one_of("solve", "assume_a", assume_a, "gen", "sym", "her", "pos")
    one_of("solve", "debug", debug, False, None)
    if assume_a != "pos":
        return linalg.solve(a, b)
    if (b := tensor_of(b)).ndim > 1:  # matrices, as for the other kinds
        b = b.reshape((1,) * (tensor_of(a).ndim - b.ndim) + b._shape)
    return cho_solve(cho_factor(a, lower), b)


@entry_point
def solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    trans: Any = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    debug: Any = None,
    check_finite: bool = True,
) -> Tensor:
    """`nb.linalg.solve_triangular`, but `b` may also hold one vector for each matrix."""
    one_of("solve_triangular", "debug", debug, False, None)
    b, vectors = _columns("solve_triangular", _square("solve_triangular", a), b)
    x = linalg.solve_triangular(a, b, trans, lower, unit_diagonal)
    return x[..., 0] if vectors else x


def _lu(name: str, a: ArrayLike) -> list[Tensor]:
    packed, *rows = map(wrap, matrix_functions.lu(as_matrices(name, a)))
    failed = xp.isnan(packed).any((-2, -1))[..., None]  # and then no row has moved
    return [packed, *(xp.where(failed, xp.arange(x._shape[-1]), x).astype(xp.int32) for x in rows)]


@entry_point
def lu_factor(
    a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Tensor, Tensor]:
    """L and U in one matrix, and the row with which each row was exchanged, for `lu_solve`."""
    packed, pivots, _ = _lu("lu_factor", a)
    return packed, pivots


@entry_point
def lu(
    a: ArrayLike, permute_l: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Tensor, ...]:
    """(P, L, U) with P @ L @ U = a, or with `permute_l` (P @ L, U)."""
    packed, _, order = _lu("lu", a)
    m, k = packed._shape[-2], min(packed._shape[-2:])
    low = xp.tril(packed[..., :k], -1) + xp.eye(m, k, dtype=packed.dtype)
    rows, up = xp.arange(m)[:, None] == order[..., None, :], xp.triu(packed[..., :k, :])
    permutation = rows.astype(packed.dtype)
    return (permutation @ low, up) if permute_l else (permutation, low, up)


@entry_point
def lu_solve(
    lu_and_piv: tuple[ArrayLike, ArrayLike],
    b: ArrayLike,
    trans: int = 0,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Tensor:
    """The x with a @ x = b, or with `trans` a.T @ x = b, from `lu_factor(a)`."""
    one_of("lu_solve", "trans", trans, 0, 1, 2)
    packed, pivots = _pair("lu_solve", "(lu, pivots), as lu_factor gives", lu_and_piv)
    packed, pivots = _square("lu_solve", packed), tensor_of(pivots)
    (b, vectors), places = _columns("lu_solve", packed, b), xp.arange(packed._shape[-1])

    def exchange(order: Tensor, pair: Any) -> Any:
        i, j = pair[0], pair[1][..., None]
        return xp.where(order == i, j, xp.where(order == j, i, order)), None

    # Following each row through the exchanges gives where it ends up.
    start = xp.broadcast_to(places, pivots._shape)
    ends, _ = scan(exchange, start, (places, xp.moveaxis(pivots, -1, 0)))

    def rows(x: Tensor, order: Tensor) -> Tensor:
        x, order = xp.broadcast_arrays(x, order[..., None])
        return xp.take_along_axis(x, order, -2)

    low = lambda x: linalg.solve_triangular(packed, x, trans, lower=True, unit_diagonal=True)
    up = lambda x: linalg.solve_triangular(packed, x, trans)
    x = rows(low(up(b)), ends) if trans else up(low(rows(b, xp.argsort(ends))))
    return x[..., 0] if vectors else x


def det(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> Tensor:
    """The determinant."""
    return linalg.det(a)


def inv(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> Tensor:
    """The inverse."""
    return linalg.inv(a)


@entry_point
def eigh(
    a: ArrayLike,
    b: ArrayLike = None,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    *,
    check_finite: bool = True,
) -> Any:
    """The rising w and the columns v with a @ v = w * v, or w * (b @ v) for a positive definite b.

    As in JAX it takes the symmetric part of each, so `lower` makes no difference.
    """
    if b is None:
        return linalg.eigvalsh(a) if eigvals_only else tuple(linalg.eigh(a))
    low = linalg.cholesky(b)
    under = lambda x: linalg.solve_triangular(low, x, lower=True)
    if eigvals_only:
        return linalg.eigvalsh(under(_adjoint(under(a))))
    values, vectors = linalg.eigh(under(_adjoint(under(a))))
    return values, linalg.solve_triangular(low, vectors, "C", True)


@entry_point
def qr(
    a: ArrayLike,
    overwrite_a: bool = False,
    lwork: Any = None,
    mode: str = "full",
    pivoting: bool = False,
    check_finite: bool = True,
) -> tuple[Tensor, ...]:
    """(Q, R), full or "economic"; `mode="r"` gives (R,). `lwork` is a hint, and has no effect."""
    one_of("qr", "mode", mode, "full", "economic", "r")
    one_of("qr", "pivoting", pivoting, False)
    q, r = linalg.qr(a, "reduced" if mode == "economic" else "complete")
    return (r,) if mode == "r" else (q, r)


def svd(
    a: ArrayLike,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    lapack_driver: str = "gesdd",
) -> Any:
    """`nb.linalg.svd`. `lapack_driver` is a hint, and has no effect."""
    return linalg.svd(a, full_matrices, compute_uv)


@custom_jvp
def _orthonormal(a: Tensor) -> Tensor:
    """The U of `polar`. It has a slope where singular values are equal, as their vectors do not."""
    u, _, vt = linalg.svd(a, full_matrices=False)
    return u @ vt


@_orthonormal.defjvp
def _orthonormal_jvp(primals: Any, tangents: Any) -> tuple[Tensor, Tensor]:
    if primals[0]._shape[-2] < primals[0]._shape[-1]:
        u, du = _orthonormal_jvp([primals[0].mT], [tangents[0].mT])
        return u.mT, du.mT
    (a,), (da,) = primals, tangents
    u = _orthonormal(a)
    p, inside = _adjoint(u) @ a, _adjoint(u) @ da
    turn = wrap(matrix_functions.sylvester(unwrap(p), unwrap(inside - _adjoint(inside))))
    du = u @ (turn - _adjoint(turn)) / 2  # rounding may leave a symmetric part, if P is singular
    return u, du if a._shape[-2] == a._shape[-1] else du + (da - u @ inside) @ linalg.inv(p)


@entry_point
def polar(a: ArrayLike, side: str = "right", *, method: str = "svd") -> tuple[Tensor, Tensor]:
    """Orthonormal U and semidefinite P with U @ P = a, or P @ U for "left". It uses the SVD."""
    one_of("polar", "side", side, "right", "left")
    one_of("polar", "method", method, "svd", "qdwh")
    given = wrap(as_matrices("polar", a))
    u = _orthonormal(a := wide(given))
    p = _adjoint(u) @ a if side == "right" else a @ _adjoint(u)
    return u.astype(given.dtype), ((p + _adjoint(p)) / 2).astype(given.dtype)


@entry_point
def expm(A: ArrayLike, *, upper_triangular: bool = False, max_squarings: int = 16) -> Tensor:
    """The matrix exponential, by scaling, Padé's approximant and squaring.

    A matrix whose 1-norm needs more than `max_squarings` halvings to fall under about 4 gives NaN.
    `upper_triangular` is a hint about speed, and has no effect.
    """
    given = _square("expm", A)
    a = wide(given)
    degree, reach = (
        (13, 5.37) if real_dtype(a.dtype) == xp.float64 else (7, 3.92)
    )  # Higham's bounds
    norm = xp.max(abs(constant(a)).sum(-2), -1, initial=0)[..., None, None]
    halvings = xp.maximum(xp.ceil(xp.log2(norm / reach)), 0)
    a = a * 0.5**halvings
    square, power = a @ a, xp.eye(a._shape[-1], dtype=a.dtype)
    weight = lambda k: math.comb(degree, k) / math.perm(2 * degree, k)
    even, odd = power, weight(1) * power
    for k in range(2, degree, 2):
        power = square if k == 2 else power @ square
        even, odd = even + weight(k) * power, odd + weight(k + 1) * power
    odd = a @ odd

    def step(x: Tensor, i: Tensor) -> Any:
        def squared(x: Tensor) -> Tensor:
            active = xp.where(i < halvings, x, 0)  # a finished matrix's square could overflow
            return xp.where(i < halvings, active @ active, x)

        return cond((i < halvings).any(), squared, lambda x: x, x), None

    steps = xp.arange(as_size("expm", max_squarings))
    out, _ = scan(step, linalg.solve(even - odd, even + odd), steps)
    return xp.where(halvings <= max_squarings, out, math.nan).astype(given.dtype)


@entry_point
def expm_frechet(
    A: ArrayLike, E: ArrayLike, *, method: Any = None, compute_expm: bool = True
) -> Any:
    """`expm(A)`, and its derivative in the direction E. `method` is a hint, and has no effect."""
    a, direction = inexact("expm_frechet", A, E)
    both = jvp(expm, (a,), (direction,))
    return both if compute_expm else both[1]


@entry_point
def sqrtm(A: ArrayLike, blocksize: int = 1) -> Tensor:
    """The principal square root, in the dtype of A: a real A with a negative eigenvalue gives NaN.

    `blocksize` is a hint about speed, and has no effect.
    """
    return wrap(matrix_functions.sqrtm(as_matrices("sqrtm", A, square=True)))
