"""Gives eager calls the rewrites of `compile`, by putting off only what the user cannot look at.

Tracing a whole function would change what it sees: it could not branch on a weight, print one, or
keep a result in a list. But what differs between the lanes of a `vmap` is out of Python's reach
already, as the tangents of a Jacobian are. So only primitives that depend on those are written
down, and all others run at once. The function runs one time, and sees what it sees in eager code.

    rewritten(lambda xs: vmap(lambda x: square(grad(loss)(w, x)).sum())(xs), xs, name="norms")

Here `exp(w)` inside `loss` is computed on the spot, and `x @ w` and its gradient are recorded.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from .. import passes
from .. import primitives as p
from ..backends.executable import Executable, needs_max
from ..backends.numpy.codegen import generate
from ..backends.numpy.memory import Scratch
from ..interpreters.core import EVAL, QUIET, Op, Tracer, state
from ..interpreters.eval import eval_program
from ..interpreters.flags import chosen, merge, others
from ..interpreters.partial_eval import PartialTrace, split_program
from ..interpreters.stage import FlatFunction, Recorder, StageTrace, stage_closed
from ..ir import ArrayType, Atom, Equation, Literal, Program, Raw, Var, sub_programs, type_of
from ..ir.effects import Local
from ..passes import cost
from ..pytrees.flat import Flat
from ..pytrees.tree import tree_leaves
from ..tensors.handle import HOST, is_array, is_tensor
from ..tensors.scope import scopes
from ..transforms.compile.function import is_disabled

# The passes take about as long over one equation as NumPy takes to write this many elements.
EQUATION_ELEMENTS = 50_000
MIN_ELEMENTS = 1 << 21  # building fewer costs less than recording does
KEPT_PROGRAMS = 16


def _is_debugged() -> bool:
    return bool(state.observer) or is_disabled()


def is_eager() -> bool:
    """Whether primitives run at once, and nobody is watching them."""
    return state.dynamic is EVAL and not _is_debugged()


class _Lanes(Recorder):
    """Records what depends on its inputs."""

    def __init__(self, name: str, values: Sequence[Raw]) -> None:
        super().__init__(name)
        self.values = list(values)
        self.tracers = [self.new_input(type_of(x)) for x in values]
        self.scalars: dict[Hashable, Raw] = {}

    def atom(self, x: Raw) -> Atom:
        if type(x) not in HOST or self.owns(x):
            return super().atom(x)
        if not x.shape and x.dtype != bool and x not in (0, 1, -1):
            # As a literal, a number that changes between calls would give each a new Program.
            x = self.scalars.setdefault((x.dtype, x.tobytes()), x)
            return self.captured.setdefault(id(x), (x, Var(type_of(x))))[1]
        if x.size and not all(x.strides):  # a broadcast, which the passes must know to be one
            core = x[(*[slice(None) if step else 0 for step in x.strides], ...)]
            axes = tuple(a for a, step in enumerate(x.strides) if step)
            return self.record(p.broadcast, [core], {"shape": x.shape, "axes": axes}).var
        return super().atom(x)

    def process(self, primitive: Op, args: Sequence[Raw], params: dict[str, Any]) -> Any:
        if Local.PRINT not in Equation(primitive, (), (), params).effects:
            return self.record(primitive, args, params)
        # It has to keep its place among Python's own effects, and to come after the checks so far.
        own = [self.owns(x) for x in args]
        program, captured = self.finish(chosen(own, args))
        values = eval_program(program.pruned(), captured + self.values)
        return primitive(*merge(own, values, others(own, args)), **params)


def _elements(each: Any, mapped: Any) -> int:
    shapes = lambda tree: [x.shape for x in tree_leaves(tree) if is_array(x)]
    lanes = max((shape[0] for shape in shapes(mapped) if shape), default=0)
    return lanes * sum(map(math.prod, shapes(each)))


def rewritten(fun: Callable[..., Any], *mapped: Any, name: str, each: Any = None) -> Any:
    """`fun(*mapped)`, with the rewrites of `compile` even in an eager call.

    `fun` must hand the arrays in `mapped` straight to `vmap`, and close over all else. `each` is
    a tree as large as what one lane would build, such as the parameters: little is just built.
    """
    if scopes.capture or _is_debugged():
        return fun(*mapped)
    if each is not None and _elements(each, mapped) < MIN_ELEMENTS:
        return fun(*mapped)
    if isinstance(state.dynamic, StageTrace):  # as in an eager `scan`, which makes no rewrites
        with StageTrace(name) as body:
            results = Flat(fun(*mapped), is_tensor)
            program, captured = body.finish(results.values)
        return results.rebuild(_run(program.pruned(), captured))
    inputs = Flat(mapped, is_array)
    with _Lanes(name, inputs.values) as trace:
        results = Flat(fun(*inputs.rebuild(trace.tracers)), is_tensor)
        own = [trace.owns(x) for x in results.values]
        program, captured = trace.finish(chosen(own, results.values))
    values = _run(program.pruned(), captured + inputs.values)
    return results.rebuild(merge(own, values, others(own, results.values)))


class _Tangents(PartialTrace):
    """Unlike its parent, it runs a `scan` twice rather than keep the residuals of every step."""

    def process(self, primitive: Op, args: Sequence[Raw], params: dict[str, Any]) -> Any:
        inner = (e.primitive for body in sub_programs(params) for e in body.walk())
        if not primitive.multiple_results or p.scan not in (primitive, *inner):
            return super().process(primitive, args, params)
        unknown = [self.owns(x) for x in args]
        whole = stage_closed(lambda *xs: primitive(*xs, **params), [*map(type_of, args)])
        first, _, later, _ = split_program(whole, unknown)
        first = first.pruned(first.outputs[: later.count(False)])
        outs = _run(first, others(unknown, args), always=True)
        if not any(later):
            return outs
        quiet = whole.pruned(effects=False).equations[0].params
        return merge(later, chosen(later, self.record(primitive, args, quiet)), outs)


def stage_linear(
    fun: FlatFunction, types: Sequence[ArrayType], name: str
) -> tuple[Program, list[Raw]]:
    """As `stage`, for a function of tangents; but what does not depend on them is computed now."""
    with _Tangents(name) as trace:
        return trace.finish(fun(*map(trace.new_input, types)))


def is_worth_study(program: Program, elements: int) -> bool:
    """Whether writing so many elements takes longer than passes over the Program would."""
    return elements > EQUATION_ELEMENTS * len([*program.walk()])


def compiled_within(program: Program) -> list[Executable]:
    callees = [e.params["callee"] for e in program.walk() if e.primitive is p.call]
    found = [getattr(callee, "executable", callee) for callee in callees]
    return [x for x in found if isinstance(x, Executable)]


def _run(program: Program, args: Sequence[Raw], always: bool = False) -> list[Raw]:
    """After the passes, if they can pay for themselves."""
    if not (always or is_worth_study(program, cost.work(program.equations))):
        return eval_program(program, args)
    # A compiled function inside still decides where it runs, and whether rounding may change.
    inner = compiled_within(program)
    lead = max(inner, key=lambda x: (x.requested == "max", x.requested == "numpy"), default=None)
    if any(x.exact for x in inner) or (not lead and needs_max(program)):
        return eval_program(program, args)
    if not any(isinstance(x, Tracer) for x in args):  # so no transform waits to differentiate it
        program = _without_rules(program)
    elif _without_rules(program) is not program:  # which would never be met again
        return eval_program(program, args) if lead else p.call(*args, callee=_OnNumPy(program))
    return p.call(*args, callee=_callee(_Same(program), lead))


def _without_rules(program: Program) -> Program:
    """Custom rules are new objects in each call, and hold on to its values."""

    def plain(equation: Equation) -> Equation:
        equation = equation.map_programs(_without_rules)
        if equation.primitive is not p.custom_jvp:
            return equation
        params = {"body": equation.params["body"], "again": False}
        return equation._replace(primitive=p.checkpoint, params=params)

    return program.map_equations(plain)


class _OnNumPy:
    """A callee that keeps its code between calls, but no scratch memory."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.derived: dict[Hashable, Any] = {}
        self.idle: list[Scratch] = []

    @functools.cached_property
    def run(self) -> Callable[..., list[Raw]]:
        return generate(passes.optimize(self.program), idle=self.idle)

    def __call__(self, *args: Raw) -> Sequence[Raw]:
        try:
            return QUIET.copy().run(self.run, *args)
        finally:
            self.idle.clear()

    def sibling(self, program: Program) -> _OnNumPy:
        return _OnNumPy(program)


def _spelled(x: Any) -> Any:
    """A Program or a parameter, in a form that compares by what it computes."""
    if isinstance(x, Program):
        made = [*x.inputs, *(v for e in x.equations for v in e.outputs)]
        places: dict[Atom, int] = {v: i for i, v in enumerate(made)}
        read = lambda atoms: [places[a] if a in places else _spelled(a) for a in atoms]
        steps = [(e.primitive, read(e.inputs), _spelled((*e.params.items(),))) for e in x.equations]
        return x.in_types, steps, read(x.outputs)
    if type(x) is Literal and type(x.value) in HOST:
        return x.type, x.value.tobytes()
    return tuple(map(_spelled, x)) if type(x) is tuple else x


class _Same:
    """A Program as a key, which equals that of any Program with the same equations."""

    def __init__(self, program: Program) -> None:
        self.program, self.key = program, _spelled(program)

    def __hash__(self) -> int:
        return len(self.program.equations)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.key == other.key


@functools.lru_cache(maxsize=KEPT_PROGRAMS)
def _callee(same: _Same, lead: Executable | None) -> Executable | _OnNumPy:
    return lead.sibling(same.program) if lead else _OnNumPy(same.program)
