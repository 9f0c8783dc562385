"""Iterative solvers of `A @ x = b`, which need only the product with A.

`A` and the preconditioner `M`, which is near A's inverse, are arrays or functions of a pytree like
`b`. Each solver stops when the residual's norm is at most `max(tol * norm(b), atol)`, and returns
`(x, info)`. As in SciPy, `info` is 0 if it got there, and otherwise the number of steps taken.

A derivative is that of the exact solution, by another solve. Unless `maxiter` was given, one that
ends far from the tolerance gives NaN.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from ... import linalg
from ... import numpy as xp
from ...derivatives.implicit import linear_solve
from ...derivatives.krylov import Product, Space, conjugate_steps, length, scale_of
from ...tensors.handle import as_size, unwrap, wrap
from ...tensors.tensor import Tensor
from ...tracebacks import entry_point
from ...transforms.control.loops import while_loop
from ..operands import one_of

__all__ = ["bicgstab", "cg", "gmres"]

# (times, precondition, b, start, goal, max_steps) -> (x, steps, the residual's norm)
Method = Callable[..., tuple[Tensor, Tensor, Tensor]]


def _solve(name: str, method: Method, A: Any, b: Any, x0: Any, M: Any, *limits: Any) -> Any:
    space, (tol, atol, maxiter) = Space(name, b, pairs=True), limits
    product = space.product(A, "A")
    inverse = space.product((lambda v: v) if M is None else M, "M")
    steps = 10 * space.vector._size if maxiter is None else maxiter
    if name != "cg" and all(map(xp.iscomplexobj, map(wrap, space.flat.values))):
        method = functools.partial(_in_complex, space, method)

    def run(times: Product, b: Tensor, start: Tensor | None) -> Any:
        scale = scale_of(b)
        b = b / scale
        start = xp.zeros_like(b) if start is None else xp.where((b != 0).any(), start / scale, 0)
        goal = xp.maximum(tol * length(b), atol / scale)
        x, taken, residual = method(times, inverse, b, start, goal, steps)
        near = (residual <= goal) | (residual <= tol**0.5 * length(b))
        return x * scale, xp.where(residual <= goal, 0, xp.maximum(taken, 1)), near

    def first(times: Product, b: Tensor) -> Any:
        return run(times, b, None if x0 is None else space.ravel(x0, "x0"))[:2]

    def again(times: Product, b: Tensor) -> Any:
        x, _, near = run(times, b, None)
        return (xp.where(near, x, math.nan) if maxiter is None else x), None

    x, info = linear_solve(name, product, space.vector, (first, again, again), name == "cg", True)
    return space.tree(x), info


def _in_complex(
    space: Space, method: Method, times: Product, inverse: Product, b: Tensor, x: Tensor, *rest: Any
) -> Any:
    """As a real matrix, A has the conjugates of its eigenvalues too, which stalls the methods."""
    whole = lambda v: wrap(space.elements(v))
    on_whole = lambda f: lambda z: whole(f(space.real(unwrap(z))))
    x, *outcome = method(on_whole(times), on_whole(inverse), whole(b), whole(x), *rest)
    return space.real(unwrap(x)), *outcome


def _cg(times: Product, inverse: Product, b: Tensor, x: Tensor, goal: Tensor, most: Any) -> Any:
    x, _, steps, residual = conjugate_steps(times, inverse, b, x, (0, goal, most), definite=False)
    return x, steps, residual


def _bicgstab(times: Product, inverse: Product, b: Tensor, x: Tensor, goal: Any, most: Any) -> Any:
    def unfinished(state: Any) -> Tensor:
        return (length(state[1]) > goal) & (state[-2] < most) & state[-1]

    def step(state: Any) -> Any:
        x, r, direction, rho, steps, _ = state
        move = inverse(direction)
        image = times(move)
        alpha = rho / (shadow @ image)
        s = r - alpha * image
        correction = inverse(s)
        t = times(correction)
        omega = xp.where(length(t) > 0, xp.vdot(t, s) / xp.vdot(t, t), 0)
        sound = xp.isfinite(alpha) & xp.isfinite(omega) & (alpha != 0)  # or it has broken down
        x = xp.where(sound, x + alpha * move + omega * correction, x)
        r = xp.where(sound, s - omega * t, r)
        direction = r + (shadow @ r) / rho * alpha / omega * (direction - omega * image)
        return x, r, direction, shadow @ r, steps + 1, sound

    r = b - times(x)
    shadow = xp.conj(r)
    x, r, _, _, steps, _ = while_loop(unfinished, step, (x, r, r, shadow @ r, 0, True))
    return x, steps, length(r)


def _gmres(
    restart: int, times: Product, inverse: Product, b: Tensor, x: Tensor, goal: Tensor, most: Any
) -> Any:
    size = min(restart, b._size)
    places = xp.arange(size + 1)
    first = (places == 0).astype(b.dtype)

    def extend(state: Any) -> Any:
        """Arnoldi's step. `null` is orthogonal to the columns so far, and the residual has shrunk
        by its length: that tells when to stop without solving for x."""
        basis, columns, null, k = state
        w = times(inverse(basis[k]))
        h = xp.conj(basis @ xp.conj(w))
        w = w - h @ basis
        rest = xp.conj(basis @ xp.conj(w))  # once more, for what rounding left
        w, h = w - rest @ basis, h + rest
        new, norm = places == k + 1, length(w)
        basis = xp.where(new[:, None] & (norm > 0), w / norm, basis)
        columns = xp.where(places[:-1] == k, xp.where(new, norm, h)[:, None], columns)
        return basis, columns, xp.where(new, -(null @ h) / norm, null), k + 1

    def cycle(state: Any) -> Any:
        x, r, steps, _ = state
        norm = length(r)
        start = first[:, None] * (r / norm), xp.zeros((size + 1, size), b.dtype), first, 0
        going = lambda state: (state[3] < size) & (norm / length(state[2]) > goal)
        basis, columns, _, _ = while_loop(going, extend, start)
        x = x + inverse(norm * linalg.pinv(columns)[:, 0] @ basis[:-1])
        r = b - times(x)
        return x, r, steps + 1, length(r) < norm  # a cycle that gains nothing would only repeat

    unfinished = lambda state: (length(state[1]) > goal) & (state[2] < most) & state[3]
    x, r, steps, _ = while_loop(unfinished, cycle, (x, b - times(x), 0, True))
    return x, steps, length(r)


@entry_point
def cg(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    tol: Any = 1e-5,
    atol: Any = 0.0,
    maxiter: Any = None,
    M: Any = None,
) -> tuple[Any, Tensor]:
    """Conjugate gradients, for a symmetric or Hermitian definite A."""
    return _solve("cg", _cg, A, b, x0, M, tol, atol, maxiter)


@entry_point
def bicgstab(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    tol: Any = 1e-5,
    atol: Any = 0.0,
    maxiter: Any = None,
    M: Any = None,
) -> tuple[Any, Tensor]:
    """Stabilised biconjugate gradients, for any square A."""
    return _solve("bicgstab", _bicgstab, A, b, x0, M, tol, atol, maxiter)


@entry_point
def gmres(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    tol: Any = 1e-5,
    atol: Any = 0.0,
    restart: int = 20,
    maxiter: Any = None,
    M: Any = None,
    solve_method: str = "batched",
) -> tuple[Any, Tensor]:
    """GMRES, for any square A. A step is a cycle of up to `restart` products, which it keeps.

    `solve_method` is a hint about speed, and has no effect.
    """
    one_of("gmres", "solve_method", solve_method, "batched", "incremental")
    if (restart := as_size("gmres", restart)) < 1:
        raise ValueError(f"gmres: restart must be at least 1, not {restart}")
    return _solve("gmres", functools.partial(_gmres, restart), A, b, x0, M, tol, atol, maxiter)
