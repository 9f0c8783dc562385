"""Derivatives of a solution from the equation that it satisfies, not from the solver's steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .. import primitives as p
from ..interpreters.core import Tracer
from ..interpreters.eval import eval_program
from ..interpreters.jvp import jvp
from ..interpreters.stage import embed, stage
from ..ir import Program, Raw, is_inexact
from ..primitives.rules import filled
from ..pytrees.flat import Flat
from ..tensors.handle import unwrap, wrap
from ..tensors.scope import Scope
from ..tracebacks import entry_point
from ..transforms.autodiff import linearize, vjp
from ..transforms.control.bodies import Staged, share_captured
from ..transforms.custom import custom_jvp

__all__ = ["custom_linear_solve", "custom_root"]

Function = Callable[[Any], Any]
Solver = Callable[[Function, Any], Any]


def lifted(program: Program, captured: Sequence[Raw]) -> tuple[Program, list[Raw]]:
    """A staged function that takes, of what it captured, only the values that may vary."""
    pairs = list(zip(program.inputs, captured))
    fixed = [(v, x) for v, x in pairs if not isinstance(x, Tracer)]
    traced = [(v, x) for v, x in pairs if isinstance(x, Tracer)]
    inputs = [v for v, _ in fixed + traced] + program.inputs[len(pairs) :]
    program = embed(Program(inputs, program.equations, program.outputs), [x for _, x in fixed])
    return program.pruned(), [x for _, x in traced]


class _Unknowns:
    """Stages functions from a pytree like the solution to another."""

    def __init__(self, name: str, what: str, tree: Any) -> None:
        self.name, self.flat = name, Flat(tree)
        for path, t in zip(self.flat.paths(what), self.flat.types):
            if not is_inexact(t.dtype):
                raise TypeError(f"{name}: {path} must hold floats, but is {t}")
        self.aux = Flat(None)

    def stage(self, what: str, fun: Function, has_aux: bool = False) -> Staged:
        def flat(*xs: Raw) -> list[Raw]:
            with Scope(self.name):
                out = fun(self.flat.rebuild(xs))
            if has_aux:
                if not isinstance(out, (tuple, list)) or len(out) != 2:
                    raise TypeError(
                        f"{self.name}: with has_aux=True, {what} must return (solution, aux), but "
                        f"it returned {type(out).__name__}"
                    )
                out, self.aux = out[0], Flat(out[1])
            values = self.flat.matching(out, f"{self.name}: the result of {what}")
            return values + (self.aux.values if has_aux else [])

        program, captured = stage(flat, self.flat.types, self.name)
        return Staged(program.pruned(), captured)

    def function(self, program: Program, held: Sequence[Raw]) -> Function:
        def apply(x: Any) -> Any:
            values = self.flat.matching(x, f"{self.name}: the argument that the solver passed")
            return self.flat.rebuild(eval_program(program, [*held, *values]))

        return apply

    def results(self, outs: Sequence[Raw], has_aux: bool) -> Any:
        count = len(self.flat.values)
        x = self.flat.rebuild(outs[:count])
        return (x, self.aux.rebuild(outs[count:])) if has_aux else x


@entry_point
def custom_root(
    f: Function, initial_guess: Any, solve: Solver, tangent_solve: Solver, has_aux: bool = False
) -> Any:
    """`solve(f, initial_guess)`, differentiated as an exact root of `f`, in what `f` closes over.

    `f` maps a pytree like `initial_guess` to another. `tangent_solve(g, y)` gives the x with
    `g(x) = y` for a linear `g`: `y / g(1.0)` for a scalar, `linalg.solve(jacobian(g)(y), y)` for a
    small vector, or an iterative solver. `solve` itself is never differentiated. With `has_aux` it
    returns `(root, aux)`, and `aux` is a constant.
    """
    unknowns = _Unknowns("custom_root", "initial_guess", initial_guess)
    residual, held = lifted(*unknowns.stage("f", f)[:2])
    search = unknowns.stage("solve", lambda x: solve(unknowns.function(residual, held), x), has_aux)
    flat, count = unknowns.flat, len(unknowns.flat.values)
    operands = [
        p.stop_gradient(x) if is_inexact(x.dtype) else x for x in search.captured + flat.values
    ]
    outs = eval_program(search.program, operands)

    @custom_jvp
    def custom_root(held: list[Any], found: Any) -> Any:
        return found

    @custom_root.defjvp
    def rule(primals: Any, tangents: Any) -> Any:
        root = custom_root(*primals)
        values, at = [unwrap(x) for x in primals[0]], Flat(root).values
        moves = [unwrap(t) if is_inexact(t.dtype) else None for t in tangents[0]]
        changes = filled(*jvp(lambda *xs: eval_program(residual, [*xs, *at]), values, moves))
        _, slope = linearize(unknowns.function(residual, values), root)
        step = tangent_solve(slope, flat.rebuild(changes))
        step = flat.matching(step, "custom_root: the result of tangent_solve")
        return root, flat.rebuild(map(p.neg, step))

    if held:
        outs[:count] = Flat(custom_root([wrap(x) for x in held], flat.rebuild(outs[:count]))).values
    return unknowns.results(outs, has_aux)


def linear_solve(
    name: str,
    matvec: Function,
    b: Any,
    solvers: tuple[Solver, Solver, Solver | None],
    symmetric: bool,
    has_aux: bool,
) -> Any:
    """`custom_linear_solve` with one solver for `b`, one for tangents and one for cotangents."""
    unknowns, (first, again, transposed) = _Unknowns(name, "b", b), solvers
    product = unknowns.stage("matvec", matvec)
    times = unknowns.function(*product[:2])
    vecmat = times if symmetric else lambda y: vjp(times, y)[1](y)[0]
    parts = []
    if transposed and not (symmetric and transposed is again):
        parts.append(unknowns.stage("transpose_solve", lambda y: transposed(vecmat, y), has_aux))
    if again is not first:
        parts.append(unknowns.stage("solve", lambda y: again(times, y), has_aux))
    parts.append(unknowns.stage("solve", lambda y: first(times, y), has_aux))  # whose aux counts
    (*programs, inverse), held = share_captured([*parts, product])
    maps = programs[-1], programs[-1 if again is first else -2], *programs[: bool(transposed)]
    outs = p.linear_map(
        *held,
        *unknowns.flat.values,
        maps=maps,
        inverse=(inverse,),
        consts=len(held),
        symmetric=bool(symmetric),
    )
    return unknowns.results(outs, has_aux)


@entry_point
def custom_linear_solve(
    matvec: Function,
    b: Any,
    solve: Solver,
    transpose_solve: Solver | None = None,
    symmetric: bool = False,
    has_aux: bool = False,
) -> Any:
    """`solve(matvec, b)`, differentiated as the exact x with `matvec(x) = b`, by further solves.

    The derivative is in `b` and in what the linear function `matvec` closes over. Reverse mode
    calls `transpose_solve(vecmat, y)` with the transposed product; if `symmetric`, `solve` will do.
    With `has_aux` both return `(x, aux)`, and `aux` is a constant.
    """
    solvers = solve, solve, transpose_solve or (solve if symmetric else None)
    return linear_solve("custom_linear_solve", matvec, b, solvers, symmetric, has_aux)
