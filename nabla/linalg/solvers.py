"""Linear systems and inverses. A singular system gives NaN."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .. import primitives as p
from ..ir import Raw
from ..ops import reduction
from ..ops.einsum import einsum
from ..primitives import linalg as la
from ..tensors.handle import (
    ArrayLike,
    as_size,
    broadcast_raw,
    broadcast_shapes,
    promote,
    same_size,
    tensor_of,
    unwrap,
    wrap,
)
from ..tensors.tensor import Tensor
from .factorizations import count_above, svdvals
from .operands import as_matrices, rounding


def _system(name: str, a: ArrayLike, b: ArrayLike, square: bool = True) -> tuple[Raw, Raw]:
    a, b = promote(a, b, inexact=True)
    a = as_matrices(name, wrap(a), square)
    if not b.shape or b.shape[-2:][0] != a.shape[-2]:
        n = a.shape[-2]
        raise ValueError(
            f"{name}: for a of shape {a.shape}, b must have shape ({n},) or (..., {n}, k), but has "
            f"{b.shape}; for a batch of vectors pass b[..., None]"
        )
    return a, b


def _solve(name: str, a: Raw, b: Raw, part: str) -> Tensor:
    columns = b.shape[-1:] if len(b.shape) > 1 else ()
    b = b if columns else p.reshape(b, shape=(*b.shape, 1))
    batch = broadcast_shapes(name, a.shape[:-2], b.shape[:-2])
    if batch and len(a.shape) == 2:  # one factorisation serves them all
        b = p.move_axis(b, len(batch), 0)
        x = la.solve(a, p.reshape(b, shape=(b.shape[0], math.prod(b.shape[1:]))), part=part)
        return wrap(p.move_axis(p.reshape(x, shape=b.shape), 0, len(batch)))
    a, b = (broadcast_raw(x, (*batch, *x.shape[-2:])) for x in (a, b))
    return wrap(p.reshaped(la.solve(a, b, part=part), (*b.shape[:-1], *columns)))


def solve(a: ArrayLike, b: ArrayLike) -> Tensor:
    """The x with a @ x = b, for a (..., n, n) and b (n,) or (..., n, k); batches broadcast."""
    return _solve("solve", *_system("solve", a, b), "all")


def solve_triangular(
    a: ArrayLike, b: ArrayLike, trans: Any = 0, lower: bool = False, unit_diagonal: bool = False
) -> Tensor:
    """`solve` that reads only the upper triangle of `a`, or the lower, with SciPy's options.

    `trans=1` or "T" solves a.T @ x = b, and 2 or "C" conjugates `a` too. `unit_diagonal` takes the
    diagonal to be ones.
    """
    name = "solve_triangular"
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f'{name}: trans must be 0, 1, 2, "N", "T" or "C", not {trans!r}')
    a, b = _system(name, a, b)
    if trans not in (0, "N"):
        a, lower = (la.mh if trans in (2, "C") else la.mt)(a), not lower
    if unit_diagonal:
        a = p.select(p.eq(*la.positions(a.shape)), p.like(a, 1), a)
    return _solve(name, a, b, "lower" if lower else "upper")


def inv(a: ArrayLike) -> Tensor:
    """The inverse. To apply it once, `solve` is quicker and more accurate."""
    return wrap(la.inverse(as_matrices("inv", a, square=True)))


def pinv(a: ArrayLike, rtol: float | None = None) -> Tensor:
    """The pseudo-inverse, without the singular values up to `rtol` times the largest.

    `rtol` defaults to max(m, n) eps. The derivative is that among matrices of the same rank.
    """
    value = as_matrices("pinv", a)
    return wrap(la.pinv(value, rtol=rounding(value) if rtol is None else float(rtol)))


def lstsq(
    a: ArrayLike, b: ArrayLike, rcond: float | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The shortest x that minimises |a @ x - b|; and the residuals, rank and singular values.

    As in JAX, there is always a sum of squared residuals for each column of b.
    """
    a, b = _system("lstsq", a, b, square=False)
    rtol = rounding(a) if rcond is None else float(rcond)
    rtol = rtol if rtol >= 0 else rounding(a) / max(*a.shape[-2:], 1)  # LAPACK's spelling of eps
    matrix, target = wrap(a), wrap(b if len(b.shape) > 1 else p.reshape(b, shape=(*b.shape, 1)))
    broadcast_shapes("lstsq", a.shape[:-2], b.shape[:-2])
    x, values = pinv(matrix, rtol) @ target, svdvals(matrix)
    residuals = reduction.sum(reduction.squares(matrix @ x - target), axis=-2)
    x = x if len(b.shape) > 1 else x.reshape(x._shape[:-1])
    return x, residuals, count_above(values, rtol), values


def matrix_power(a: ArrayLike, n: int) -> Tensor:
    """`a` multiplied by itself `n` times; a negative `n` inverts it."""
    n, value = int(as_size("matrix_power", n)), unwrap(a)
    floats = as_matrices("matrix_power", wrap(value), square=True)
    if n == 0:
        return wrap(la.identity(value))
    result = base = wrap(value if n > 0 else la.inverse(floats))
    for bit in bin(abs(n))[3:]:
        result = result @ result
        result = result @ base if bit == "1" else result
    return result


def multi_dot(arrays: Sequence[ArrayLike], *, precision: Any = None) -> Tensor:
    """The product of matrices, in a cheap order. The first and the last may be vectors.

    `precision` is a hint to JAX's compiler, and changes nothing here.
    """
    xs = [tensor_of(x) for x in arrays]
    fits = (
        len(xs) > 1 and all(x.ndim == 2 for x in xs[1:-1]) and {xs[0].ndim, xs[-1].ndim} <= {1, 2}
    )
    if not (fits and all(same_size(a._shape[-1], b._shape[0]) for a, b in zip(xs, xs[1:]))):
        raise ValueError(
            f"multi_dot: needs two or more matrices that chain, but got {[x.shape for x in xs]}"
        )
    labels = [[k, k + 1] for k in range(len(xs))]
    labels[0], labels[-1] = labels[0][-xs[0].ndim :], labels[-1][: xs[-1].ndim]
    ends = labels[0][:-1] + labels[-1][1:]
    return einsum(*(item for pair in zip(xs, labels) for item in pair), ends)
