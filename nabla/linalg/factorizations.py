"""Factorisations and determinants. One that does not exist is NaN, as in JAX."""

from __future__ import annotations

from typing import NamedTuple

from .. import primitives as p
from ..ir import Raw
from ..ops import reduction
from ..primitives import linalg as la
from ..tensors.handle import ArrayLike, unwrap, wrap
from ..tensors.tensor import Tensor
from .operands import as_matrices, rounding


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def det(a: ArrayLike) -> Tensor:
    """The determinant. Its gradient and Hessian are right at singular matrices too."""
    return wrap(p.determinants.det(as_matrices("det", a, square=True)))


def slogdet(a: ArrayLike) -> SlogdetResult:
    """The sign of the determinant and the logarithm of its size, which cannot overflow."""
    return SlogdetResult(*map(wrap, p.determinants.slogdet(as_matrices("slogdet", a, square=True))))


def cholesky(a: ArrayLike, *, upper: bool = False) -> Tensor:
    """The lower triangular L with L @ Lᴴ = (a + aᴴ) / 2; NaN unless that is positive definite."""
    low = p.cholesky(as_matrices("cholesky", a, square=True))
    return wrap(la.mh(low) if upper else low)


def _mirrored(name: str, a: ArrayLike, side: str | None) -> Raw:
    value = as_matrices(name, a, square=True)
    if side is None:
        return value
    if side not in ("L", "U"):
        raise ValueError(f'{name}: UPLO must be "L", "U" or None, not {side!r}')
    sides = [value, la.mh(value)]
    return p.select(p.le(*la.positions(value.shape)), *(sides if side == "U" else sides[::-1]))


def eigh(a: ArrayLike, UPLO: str | None = None) -> EighResult:
    """The rising eigenvalues of (a + aᴴ) / 2, and its eigenvectors as columns.

    `UPLO` reads one triangle instead. Eigenvectors have no derivative at equal eigenvalues.
    """
    return EighResult(*map(wrap, la.eigh(_mirrored("eigh", a, UPLO), vectors=True)))


def eigvalsh(a: ArrayLike, UPLO: str | None = None) -> Tensor:
    """The eigenvalues that `eigh` gives."""
    return wrap(*la.eigh(_mirrored("eigvalsh", a, UPLO), vectors=False))


def eig(a: ArrayLike) -> EigResult:
    """The eigenvalues of any square matrix, in no order, and its right eigenvectors as columns.

    Both are always complex. Each vector has length 1 and a real largest element, and has no
    derivative at equal eigenvalues.
    """
    return EigResult(*map(wrap, p.eig.eig(as_matrices("eig", a, square=True), vectors=True)))


def eigvals(a: ArrayLike) -> Tensor:
    """The eigenvalues that `eig` gives."""
    return wrap(*p.eig.eig(as_matrices("eigvals", a, square=True), vectors=False))


def qr(a: ArrayLike, mode: str = "reduced") -> QRResult | Tensor:
    """Orthonormal Q and upper triangular R with Q @ R = a; `mode` may be "complete" or "r"."""
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f'qr: mode must be "reduced", "complete" or "r", not {mode!r}')
    result = QRResult(*map(wrap, la.qr(as_matrices("qr", a), full=mode == "complete")))
    return result.R if mode == "r" else result


def svd(a: ArrayLike, full_matrices: bool = True, compute_uv: bool = True) -> SVDResult | Tensor:
    """U, falling S and Vh with U @ diag(S) @ Vh = a.

    To differentiate it for a matrix that is not square, pass `full_matrices=False`.
    """
    value = as_matrices("svd", a)
    if not compute_uv:
        return svdvals(wrap(value))
    return SVDResult(*map(wrap, la.svd(value, vectors="full" if full_matrices else "thin")))


def svdvals(a: ArrayLike) -> Tensor:
    """The singular values, from the largest down."""
    return wrap(*la.svd(as_matrices("svdvals", a), vectors="none"))


def count_above(values: Tensor, rtol: ArrayLike) -> Tensor:
    """How many of the falling `values` exceed `rtol` times the first."""
    if values._shape[-1] == 0:
        return reduction.sum(values > 0, axis=-1)
    ratio = wrap(unwrap(rtol, values.dtype))
    cutoff = ratio.reshape((*ratio._shape, 1)) * reduction.max(values, axis=-1, keepdims=True)
    return reduction.sum(values > cutoff, axis=-1)


def matrix_rank(a: ArrayLike, *, rtol: ArrayLike = None) -> Tensor:
    """How many singular values exceed `rtol` (by default max(m, n) eps) times the largest."""
    value = p.stop_gradient(as_matrices("matrix_rank", a))
    return count_above(svdvals(wrap(value)), rounding(value) if rtol is None else rtol)
