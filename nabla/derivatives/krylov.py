"""Conjugate gradients and Lanczos: a solve and a spectrum from a symmetric matrix's products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import primitives as p
from ..interpreters.eval import eval_program
from ..interpreters.stage import stage
from ..ir import Raw
from ..ir.types import COMPLEXES, real_dtype, refuse_complex
from ..ops.complex import conj, imag, real
from ..ops.contraction import matmul
from ..ops.creation import arange, asarray, zeros, zeros_like
from ..ops.elementwise import maximum, sqrt, where
from ..ops.matrices import diag
from ..ops.reduction import argmin
from ..ops.shaping import concatenate
from ..passes.sparsity import constants_behind
from ..primitives.linalg import eigh
from ..primitives.shape import accumulator
from ..pytrees.flat import Trained
from ..pytrees.ravel import common, pieces
from ..pytrees.roles import FROZEN
from ..tensors.handle import as_size, is_array, unwrap, wrap
from ..tensors.scope import Scope
from ..tensors.tensor import Tensor
from ..tracebacks import entry_point
from ..transforms.autodiff import stop_gradient
from ..transforms.control.loops import scan, while_loop
from ..transforms.vmap import vmap
from .implicit import linear_solve

__all__ = ["Solution", "Spectrum", "conjugate_gradient", "lanczos"]

Product = Callable[[Tensor], Tensor]


class Solution(NamedTuple):
    x: Any
    converged: Tensor
    steps: Tensor
    residual: Tensor  # the norm of b - A @ x, as the iteration has it


class Spectrum(NamedTuple):
    values: Tensor  # in ascending order
    vectors: Any  # a pytree; each leaf has a leading axis that goes with `values`
    errors: Tensor  # the norms of A @ v - value * v: some eigenvalue is at least that close


class Space:
    """The pytrees that are like one, as flat real vectors of at least 32 bits.

    With `pairs` they may be complex: a vector is then the real parts, followed by the imaginary.
    A module's tensors whose role is among those `held` take no room in it, and are zero in a tree.
    """

    def __init__(self, name: str, tree: Any, pairs: bool = False, held: Sequence[str] = ()) -> None:
        self.name, self.flat = name, Trained(tree, held)
        if not self.flat.values:
            raise TypeError(
                f"{name} needs a vector with floating-point leaves, but got {tree!r:.60}"
            )
        vector = common(self.flat.values)
        if not pairs:
            refuse_complex(name, vector.dtype)
        self.paired = vector.dtype in COMPLEXES
        self.vector = self.real(vector).astype(accumulator(real_dtype(vector.dtype)))

    def real(self, elements: Raw) -> Tensor:
        x = wrap(elements)
        if self.paired:
            return concatenate([real(x), imag(x)])
        refuse_complex(self.name, x.dtype)
        return x

    def elements(self, vector: Tensor) -> Raw:
        """Undoes `real`."""
        return p.complex(*map(unwrap, vector.reshape((2, -1)))) if self.paired else unwrap(vector)

    def tree(self, vector: Tensor) -> Any:
        return self.flat.beside_zeros(pieces(self.flat, self.elements(vector)))

    def ravel(self, tree: Any, what: str) -> Tensor:
        values = self.flat.matching(tree, f"{self.name}: {what}")
        return self.real(common(values)).astype(self.vector.dtype)

    def product(self, matrix: Any, what: str) -> Product:
        """Traces the product once, so that every step meets one matrix, random or not."""
        if not callable(matrix) and not is_array(matrix):
            raise TypeError(
                f"{self.name}: {what} must be a function of a vector, an array or a SparseMatrix, "
                f"but is a {type(matrix).__name__}"
            )
        apply = matrix if callable(matrix) else lambda v: matmul(matrix, v)

        def flat(v: Any) -> list[Any]:
            with Scope(self.name):
                return [unwrap(self.ravel(apply(self.tree(wrap(v))), f"the product with {what}"))]

        program, captured = stage(flat, [self.vector.type], self.name)
        program = program.pruned()  # of arithmetic on the zeros of frozen parameters
        return lambda v: wrap(*eval_program(program, [*captured, unwrap(v)]))


def length(v: Tensor) -> Tensor:
    return sqrt(real(conj(v) @ v))


def scale_of(v: Tensor) -> Tensor:
    """What to divide by so that no square overflows or underflows.

    Unlike `as_unit` it keeps an infinity, which gives NaN: an infinite tolerance would be met.
    """
    largest = concatenate([abs(v), zeros(1, v.dtype)]).max()
    return stop_gradient(where(largest > 0, largest, 1))


def conjugate_steps(
    times: Product,
    precondition: Product,
    b: Tensor,
    start: Tensor | None,
    limits: tuple[Any, Any, Any],
    definite: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The fields of a `Solution`. Unless `definite`, it goes on through negative curvature."""
    (rtol, atol, max_steps), scale = limits, scale_of(b)
    b = b / scale
    x = zeros_like(b) if start is None else where((b != 0).any(), start / scale, 0)
    r = b if start is None else b - times(x)
    goal = maximum(rtol * length(b), atol / scale)

    def unfinished(state: Any) -> Tensor:
        _, r, _, _, steps, convex = state
        return (length(r) > goal) & (steps < max_steps) & convex

    def step(state: Any) -> Any:
        x, r, direction, rz, steps, _ = state
        product = times(direction)
        curvature = direction @ product
        convex = (curvature if definite else abs(curvature)) > 0
        x = where(convex, x + rz / curvature * direction, x)
        r = where(convex, r - rz / curvature * product, r)
        z = precondition(r)
        return x, r, z + (r @ z) / rz * direction, r @ z, steps + convex, convex

    z = precondition(r)
    x, r, _, _, steps, _ = while_loop(unfinished, step, (x, r, z, r @ z, 0, True))
    return x * scale, length(r) <= goal, steps, length(r) * scale


def _needs_frozen(b: Any) -> bool:
    """Whether it may be other than zero at a frozen parameter, as a gradient is not."""
    flat = Trained(b, [FROZEN])
    known = constants_behind(flat.held, math.inf)
    return not flat.values or any(x is None or x.any() for x in known)


@entry_point
def conjugate_gradient(
    matrix: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    max_steps: int | None = None,
    preconditioner: Any = None,
) -> Solution:
    """Solves `A @ x = b` for a symmetric positive definite A, and a pytree `b`.

    `matrix` is a function from a pytree like `b` to A times it, or an array; `preconditioner` is
    the same for something near A's inverse. It stops when the residual's norm is at most
    `max(rtol * norm(b), atol)`. It also stops, with `converged` false, after `max_steps` (ten times
    the size by default) and before any direction whose curvature is not positive.

    A derivative, in either mode, is that of the exact solution. It takes one more solve, which
    gives NaN if it does not converge. A module's frozen parameters are no unknowns if `b` is zero
    there, as a gradient is.
    """
    space = Space("conjugate_gradient", b, held=[] if _needs_frozen(b) else [FROZEN])
    product = space.product(matrix, "the matrix")
    inverse = space.product(
        (lambda v: v) if preconditioner is None else preconditioner, "the preconditioner"
    )
    start = None if x0 is None else space.ravel(x0, "x0")
    steps = 10 * space.vector._size if max_steps is None else max_steps
    limits = asarray(rtol, space.vector.dtype), asarray(atol, space.vector.dtype), asarray(steps)

    def solve(times: Product, b: Tensor) -> Any:
        x, *report = conjugate_steps(times, inverse, b, start, limits)
        return x, report

    def again(times: Product, b: Tensor) -> Any:
        x, converged, _, _ = conjugate_steps(times, inverse, b, None, limits)
        return where(converged, x, np.nan), None

    x, report = linear_solve(space.name, product, space.vector, (solve, again, again), True, True)
    return Solution(space.tree(x), *report)


def ritz(product: Product, first: Tensor, steps: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Lanczos's eigenvalues, their vectors in its basis, that basis, and the last residual."""
    size, dtype = int(first._size), first.dtype

    def outside(basis: Tensor, v: Tensor) -> Tensor:
        return v - (basis @ v) @ basis

    def step(state: Any, i: Tensor) -> Any:
        basis, covered, w, left = state
        # When the vectors so far span an invariant space, it goes on from the least covered axis.
        ended = left <= 0
        v = where(ended, arange(size) == argmin(covered), w / scale_of(w))
        v = outside(basis, v)
        v = v / length(v)
        basis = where((arange(steps) == i)[:, None], v, basis)
        image = product(v)
        scale, w = scale_of(image), outside(basis, image)
        left = length(w / scale)
        left = where(left <= 8 * np.finfo(dtype).eps * length(image / scale), 0, left * scale)
        return (basis, covered + v * v, w, left), (v @ image, left)

    start = zeros((steps, size), dtype), zeros(size, dtype), first
    any_start = (first != 0).any().astype(dtype)
    (basis, *_), (diagonal, beside) = scan(step, (*start, any_start), arange(steps))
    tridiagonal = diag(diagonal) + diag(beside[:-1], 1) + diag(beside[:-1], -1)
    values, mixes = map(wrap, eigh(unwrap(tridiagonal), vectors=True))
    return values, mixes, basis, beside[-1]


@entry_point
def lanczos(matrix: Any, v0: Any, steps: int) -> Spectrum:
    """Estimates `steps` eigenvalues and eigenvectors of a symmetric matrix, extreme ones best.

    `matrix` is as for `conjugate_gradient`, and `v0` is a pytree to start from, best a random one.
    It keeps `steps` vectors and holds them orthogonal, so with as many steps as there are elements
    the whole spectrum is found, repeated eigenvalues included. A module's frozen parameters are
    left out, and are zero in the eigenvectors, unless there are more steps than other elements.
    """
    steps = int(as_size("lanczos", steps))
    has_room = sum(t.size for t in Trained(v0, [FROZEN]).types) >= steps
    space = Space("lanczos", v0, held=[FROZEN] if has_room else [])
    if not 1 <= steps <= (size := int(space.vector._size)):
        raise ValueError(f"lanczos: steps must be from 1 to the vector's size {size}, not {steps}")
    values, mixes, basis, left = ritz(space.product(matrix, "the matrix"), space.vector, steps)
    leaves = vmap(lambda v: [*map(wrap, pieces(space.flat, unwrap(v)))])(mixes.T @ basis)
    vectors = space.flat.beside_zeros(map(unwrap, leaves), (steps,))
    return Spectrum(values, vectors, left * abs(mixes[-1]))
