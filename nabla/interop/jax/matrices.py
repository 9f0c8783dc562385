"""The rules for JAX's factorisations and triangular solves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ... import lax, linalg
from ...ops import elementwise as e
from ...ops.matrices import tril
from ...tensors.tensor import Tensor
from ...transforms.vmap import vmap
from .unsupported import Unsupported


def _only(**options: tuple[Any, Any]) -> None:
    """Each option is its value and the one that is honoured."""
    for name, (value, honoured) in options.items():
        if value != honoured:
            raise Unsupported(f"with {name}={value}")


def _eigh(a: Tensor, lower: bool, sort_eigenvalues: bool, subset_by_index: Any) -> Any:
    _only(subset_by_index=(subset_by_index, None))  # and unsorted eigenvalues may be in any order
    return linalg.eigh(a, "L" if lower else "U")[::-1]


def _svd(a: Tensor, full_matrices: bool, compute_uv: bool, subset_by_index: Any) -> Any:
    _only(subset_by_index=(subset_by_index, None))
    if not compute_uv:
        return linalg.svdvals(a)
    u, s, vh = linalg.svd(a, full_matrices)
    return s, u, vh


def _qr(a: Tensor, pivoting: bool, full_matrices: bool) -> Any:
    _only(pivoting=(pivoting, False))
    return linalg.qr(a, "complete" if full_matrices else "reduced")


def _triangular_solve(
    a: Tensor,
    b: Tensor,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Tensor:
    _only(conjugate_a=(conjugate_a and a.dtype.kind == "c", False))
    turned = int(transpose_a == left_side)  # x @ a = b is a.T @ x.T = b.T
    x = linalg.solve_triangular(a, b if left_side else b.mT, turned, lower, unit_diagonal)
    return x if left_side else x.mT


def _lu(a: Tensor) -> Any:
    """Both factors in one matrix, the row swapped in at each step, and the order of the rows."""
    if a.ndim > 2:
        return vmap(_lu)(a)
    rows, columns = (lax.iota("int32", n) for n in a.shape)

    def eliminate(carry: tuple[Tensor, Tensor], k: Tensor) -> Any:
        a, order = carry
        pivot = lax.argmax(e.where(rows >= k, abs(a[:, k]), -1), 0, "int32")
        swap = e.where(rows == k, pivot, e.where(rows == pivot, k, rows))
        a = a[swap]
        factors = (a[:, k] / e.where(a[k, k] == 0, 1, a[k, k]))[:, None]
        below = e.where(columns > k, a - factors * a[k], e.where(columns == k, factors, a))
        return (e.where((rows > k)[:, None], below, a), order[swap]), pivot

    (a, order), pivots = lax.scan(eliminate, (a, rows), rows[: min(a.shape)])
    return a, pivots, order


RULES: dict[str, Callable[..., Any]] = {
    "cholesky": lambda a: linalg.cholesky(tril(a) + tril(a, -1).mT.conj()),
    "eigh": _eigh,
    "lu": _lu,
    "qr": _qr,
    "svd": _svd,
    "triangular_solve": _triangular_solve,
}
