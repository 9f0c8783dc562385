"""Runs a Program on sets: for each element, the input elements that it may depend on.

An answer may be too large but never too small, whatever the run-time values. Only constants narrow
it, and a primitive with no rule here makes each result depend on all of its operands.

For x[1:] * x[:-1], x starts as the sets {0}, {1}, {2}. The slices move them, as they would numbers,
and the product takes their unions: {0, 1}, {1, 2}. Those are the rows of the pattern.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import primitives as p
from ...errors import NotDifferentiableError
from ...interpreters.core import QUIET
from ...interpreters.flags import cut
from ...interpreters.lower import expansion
from ...interpreters.stage import StageTracer
from ...ir import ArrayType, Atom, Equation, Literal, Primitive, Program, Raw, sub_programs
from ..cost import work
from .measures import symbols_of
from .sets import Ids, IndexSets, OverBudget, Pattern, compact, spread

MAX_TURNS = 8  # of a while loop, before it is taken to mix everything


class Varying(NamedTuple):
    ids: Ids


# What is known of a value: it is `Varying`, a constant array, or None if it is neither.
Fact = Any
Rule = Callable[["Analysis", Equation, list[Fact]], Ids | None]  # None mixes all the operands


def _ids(fact: Fact, type: ArrayType) -> Ids:
    return fact.ids if isinstance(fact, Varying) else np.broadcast_to(np.int64(0), type.shape)


def _is_constant(fact: Fact) -> bool:
    return isinstance(fact, (np.ndarray, np.generic))


def _varies(fact: Fact) -> bool:
    return type(fact) is Varying


class Analysis(IndexSets):
    step_cost = 0.0  # what one equation costs in one turn of a loop

    def run(self, program: Program, args: Sequence[Fact]) -> list[Fact]:
        env: dict[Atom, Fact] = dict(zip(program.inputs, args, strict=True))
        read = lambda atoms: [a.value if type(a) is Literal else env[a] for a in atoms]
        for equation in program.equations:
            env.update(zip(equation.outputs, self.apply(equation, read(equation.inputs))))
        return read(program.outputs)

    def apply(self, equation: Equation, args: list[Fact]) -> list[Fact]:
        primitive = equation.primitive
        if not any(map(_varies, args)):
            return self.fold(equation, args)
        if primitive.multiple_results:
            nested = _inline if primitive.inlines else _MULTIPLE_RESULTS.get(primitive)
            outs = nested(self, equation, args) if nested else None
        else:
            rule = _rule_for(primitive)
            ids = rule(self, equation, args) if rule else None
            outs = None if ids is None else [Varying(np.asarray(ids))]
        return self.mix(equation, args) if outs is None else outs

    def fold(self, equation: Equation, args: list[Fact]) -> list[Fact]:
        """Computes with constants, unless that is dear."""
        primitive, unknown = equation.primitive, [None] * len(equation.outputs)
        if not all(map(_is_constant, args)):
            return unknown
        if primitive.inlines:
            return _inline(self, equation, args)
        if not (_rule_for(primitive) or primitive is p.iota):
            return unknown
        if primitive is p.transfer or symbols_of(equation):
            return unknown
        if (cost := work([equation]) / 16) > self.budget / 4:
            return unknown
        self.spend(cost)
        return [QUIET.copy().run(primitive.eval, *args, **equation.params)]

    def mix(self, equation: Equation, args: list[Fact]) -> list[Fact]:
        ids = np.concatenate([compact(x.ids)[0].ravel() for x in args if _varies(x)])
        everything = self.reduce(ids, [0]).reshape(())
        return [Varying(spread(everything, v.type.shape)) for v in equation.outputs]

    def either(self, *facts: Fact) -> Fact:
        """What is known of a value that may be any of these."""
        varying = [x.ids for x in facts if _varies(x)]
        return Varying(functools.reduce(self.union, varying)) if varying else None


def _operands(equation: Equation, args: list[Fact]) -> list[Ids]:
    return [_ids(x, a.type) for x, a in zip(args, equation.inputs)]


def _move(_: Analysis, equation: Equation, args: list[Fact]) -> Ids:
    return equation.primitive.eval(*_operands(equation, args), **equation.params)


def _elementwise(analysis: Analysis, _: Equation, args: list[Fact]) -> Ids:
    return analysis.either(*args).ids


def _where(mask: np.ndarray, a: Ids, b: Ids) -> Ids:
    return spread(np.where(*compact(np.asarray(mask), a, b)), a.shape)


def _mul(analysis: Analysis, equation: Equation, args: list[Fact]) -> Ids:
    """Where a constant factor is zero, the product depends on nothing."""
    ids = analysis.either(*args).ids
    for x in filter(_is_constant, args):
        if not compact(np.asarray(x))[0].all():
            return _where(x, ids, _ids(None, equation.outputs[0].type))
    return ids


def _select(analysis: Analysis, equation: Equation, args: list[Fact]) -> Ids:
    if _is_constant(args[0]):
        return _where(args[0], *_operands(equation, args)[1:])
    return analysis.either(*args).ids


def _reduce(analysis: Analysis, equation: Equation, args: list[Fact]) -> Ids:
    axes = equation.primitive.axes(equation.params)
    return analysis.reduce(args[0].ids, axes).squeeze(axes)


def _along(analysis: Analysis, equation: Equation, args: list[Fact]) -> Ids:
    ids = args[0].ids
    return spread(analysis.reduce(ids, equation.primitive.axes(equation.params)), ids.shape)


def _summed_into(analysis: Analysis, equation: Equation, ids: Ids, read: Callable[..., Ids]) -> Ids:
    """The transpose of `read`, which picks an element of the result for each of `ids`."""
    out = equation.outputs[0].type
    places = read(np.arange(out.size).reshape(out.shape))
    return analysis.merge(places, ids, out.size).reshape(out.shape)


def _overlap_add(analysis: Analysis, equation: Equation, args: list[Fact]) -> Ids:
    params = {k: v for k, v in equation.params.items() if k != "length"}
    size = args[0].ids.shape[params["axis"] + 1]
    return _summed_into(
        analysis, equation, args[0].ids, lambda x: p.windows.eval(x, size=size, **params)
    )


def _anywhere(analysis: Analysis, equation: Equation, ids: Ids) -> Ids:
    """An index that is known only at run time can point anywhere along its axis."""
    axis = len(equation.inputs[1].type.shape) - 1
    return spread(analysis.reduce(ids, [axis]), equation.outputs[0].type.shape)


def _gather(analysis: Analysis, equation: Equation, args: list[Fact]) -> Ids | None:
    x, index = args
    if _is_constant(index):
        return p.gather.eval(x.ids, index)
    return None if _varies(index) else _anywhere(analysis, equation, x.ids)


def _scatter(analysis: Analysis, equation: Equation, args: list[Fact]) -> Ids | None:
    (x, _, updates), index = _operands(equation, args), args[1]
    if not _is_constant(index):
        return None if _varies(index) else analysis.union(x, _anywhere(analysis, equation, updates))
    if equation.params["op"] == "set":
        return p.scatter.eval(x, index, updates, op="set")
    read = lambda places: p.gather.eval(places, index)
    return analysis.union(x, _summed_into(analysis, equation, updates, read))


def _arranged(ids: Ids, labels: Sequence[int], out: Sequence[int], shape: Sequence[int]) -> Ids:
    """Puts labelled axes in the order of `out`, and broadcasts over those that are missing."""
    ids = ids.transpose([labels.index(k) for k in out if k in labels])
    return spread(ids[(*[slice(None) if k in labels else None for k in out], ...)], shape)


def _dot(analysis: Analysis, equation: Equation, args: list[Fact]) -> Ids:
    (left, right, out), shape = equation.params["labels"], equation.outputs[0].type.shape
    terms = []
    for x, own, y, other in ((args[0], left, args[1], right), (args[1], right, args[0], left)):
        if not _varies(x):
            continue
        if _is_constant(y) and 4 * np.count_nonzero(y) <= 3 * y.size and y.ndim:
            ids, labels = _sparse_dot(analysis, x.ids, own, y, other, out)
        else:
            axes = tuple(a for a, k in enumerate(own) if k not in out)
            ids, labels = analysis.reduce(x.ids, axes).squeeze(axes), [k for k in own if k in out]
        terms.append(_arranged(ids, labels, out, shape))
    return functools.reduce(analysis.union, terms)


def _sparse_dot(
    analysis: Analysis, ids: Ids, own: Any, matrix: np.ndarray, other: Any, out: Any
) -> tuple[Ids, list[int]]:
    """The product with a constant, by its non-zero entries; also gives the result's labels."""
    sizes = dict(zip(own + other, ids.shape + matrix.shape))
    shared, free = [k for k in own if k in other], [k for k in own if k not in other]
    kept, width = [k for k in other if k in out], math.prod(sizes[k] for k in free)
    analysis.spend(int(np.count_nonzero(matrix)) * width)
    entries = dict(zip(other, np.nonzero(matrix)))

    def flat(labels: list[int]) -> np.ndarray:
        index = np.zeros_like(entries[other[0]])
        for k in labels:
            index = index * sizes[k] + entries[k]
        return index

    rows = ids.transpose([own.index(k) for k in shared + free])
    rows = rows.reshape(math.prod(sizes[k] for k in shared), width)
    shape = [sizes[k] for k in kept + free]
    groups = flat(kept)[:, None] * width + np.arange(width)
    return analysis.merge(groups, rows[flat(shared)], math.prod(shape)).reshape(shape), kept + free


def _inline(analysis: Analysis, equation: Equation, args: list[Fact]) -> list[Fact]:
    return analysis.run(next(sub_programs(equation.params)), args)


def _custom_linear(analysis: Analysis, equation: Equation, args: list[Fact]) -> list[Fact] | None:
    try:
        return analysis.run(expansion(equation), args)
    except NotDifferentiableError:  # a backward rule with no forward form
        return None


def _cond(analysis: Analysis, equation: Equation, args: list[Fact]) -> list[Fact] | None:
    if _varies(args[0]):
        return None
    outs = [analysis.run(branch, args[1:]) for branch in equation.params["branches"]]
    return [analysis.either(*facts) for facts in zip(*outs)]


def _row(fact: Fact, i: int) -> Fact:
    if _varies(fact):
        return Varying(fact.ids[i, ...])
    return None if fact is None else fact[i]


def _scan(analysis: Analysis, equation: Equation, args: list[Fact]) -> list[Fact] | None:
    body, length = equation.params["body"], equation.params["length"]
    fixed, carry, xs = cut(args, equation.params["consts"], equation.params["carries"])
    stacks = [v.type for v in equation.outputs[len(carry) :]]
    ys: list[Fact] = [None] * len(stacks)
    if analysis.step_cost * length * len(body.equations) > analysis.budget:
        raise OverBudget
    for i in reversed(range(length)) if equation.params["reverse"] else range(length):
        analysis.budget -= analysis.step_cost * len(body.equations)
        row = [_row(x, i) for x in xs]
        carry, outs = cut(analysis.run(body, fixed + carry + row), len(carry))
        for k, y in enumerate(outs):
            if _varies(y):
                ys[k] = ys[k] or Varying(np.zeros(stacks[k].shape, np.int64))
                ys[k].ids[i] = y.ids
    return carry + ys


def _while(analysis: Analysis, equation: Equation, args: list[Fact]) -> list[Fact] | None:
    """The carry's sets only grow, so once their total size stands still they hold for any turn."""
    body, (fixed, carry) = equation.params["body"], cut(args, equation.params["consts"])
    size = lambda facts: sum(1 + int(analysis.lengths(x.ids).sum()) for x in facts if _varies(x))
    carry = [analysis.either(x) for x in carry]
    for _ in range(MAX_TURNS):
        analysis.budget -= analysis.step_cost * len(body.equations)
        before, carry = carry, list(map(analysis.either, carry, analysis.run(body, fixed + carry)))
        if size(carry) == size(before):
            (decision,) = analysis.run(equation.params["test"], fixed + carry)
            return None if _varies(decision) else carry
    return None


_RULES: dict[Primitive, Rule] = {
    p.argsort: _along,
    p.cumsum: _along,
    p.dot: _dot,
    p.gather: _gather,
    p.mul: _mul,
    p.overlap_add: _overlap_add,
    p.scatter: _scatter,
    p.select: _select,
    p.transfer: _elementwise,
}
_MULTIPLE_RESULTS: dict[Primitive, Callable[..., list[Fact] | None]] = {
    p.barrier: lambda analysis, equation, args: args,
    p.cond: _cond,
    p.custom_linear: _custom_linear,
    p.scan: _scan,
    p.while_: _while,
}


def _rule_for(primitive: Primitive) -> Rule | None:
    if primitive in _RULES:
        return _RULES[primitive]
    if primitive.moves:
        return _move
    if primitive.reduces:
        return _reduce
    return _elementwise if primitive.elementwise else None


def constants_behind(values: Sequence[Raw], budget: float) -> list[np.ndarray | None]:
    """The array that each value is on every run of the Program being staged, or else None."""
    facts: list[Any] = [x if _is_constant(x) else None for x in values]
    for trace in {x.trace for x in values if type(x) is StageTracer}:
        places = [i for i, x in enumerate(values) if trace.owns(x)]
        program, captured = trace.finish([values[i] for i in places])
        args = constants_behind(captured, budget) + [None] * len(trace.inputs)
        found = Analysis(0, budget).run(program.pruned(effects=False), args)
        for i, fact in zip(places, found):
            facts[i] = fact
    return facts


def find_pattern(
    program: Program, fixed: Sequence[np.ndarray | None], budget: float, step_cost: float = 0
) -> Pattern:
    """Which output elements may depend on which elements of the inputs that follow `fixed`.

    `fixed` has an array for each leading input that is constant, and None for the others. Raises
    `OverBudget` rather than handle more than `budget` entries.
    """
    types = program.in_types[len(fixed) :]
    analysis = Analysis(sum(t.size for t in types), budget)
    analysis.step_cost = step_cost
    own = np.split(np.arange(1, analysis.width + 1), np.cumsum([t.size for t in types])[:-1])
    outs = analysis.run(
        program, [*fixed, *(Varying(x.reshape(t.shape)) for x, t in zip(own, types))]
    )
    rows = [_ids(x, t).ravel() for x, t in zip(outs, program.out_types)]
    return analysis.pattern(np.concatenate([np.zeros(0, np.int64), *rows]))
