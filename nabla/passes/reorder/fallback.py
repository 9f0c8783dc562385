"""A reduction as the program wrote it, for the values that its factored form cannot be trusted on.

It does not build the large arrays whole either. A loop takes a block of them at a time:

    n[b] = Σ_ij g[b,i,j]²       for each block of b: build that g, unless its n are sound already
    w[i,j] = Σ_b s[b] g[b,i,j]  for each block of b: build that g, and add its share to w
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import primitives as p
from ...interpreters.eval import eval_program
from ...interpreters.flags import cut
from ...interpreters.stage import stage_closed
from ...ir import ArrayType, Atom, Equation, Line, Literal, Program, Raw, Size, Var, type_of
from ...ir.types import accumulator
from ...primitives.rules import replaced
from ..cost import elements
from .guard import all_of
from .terms import quotient

BLOCK = 1 << 18  # elements of a block's largest array, if one row is no larger
LARGE = 1 << 22  # a block that is still larger than this is cut along another axis
STEPS = 16  # at least, so that a few unsound rows cost a small part of the whole
DEPTH = 3  # of loops

Part = tuple[Atom, int | None]  # a block of an array along an axis, or all of it


def index_of(sound: Raw) -> Raw:
    """Which of `branches` to take."""
    return p.as_dtype(all_of(sound), np.dtype("int64"))


def branches(old: Program, sound: ArrayType) -> tuple[Program, Program]:
    """From the new result, which of its rows are sound and the inputs of `old`, to the result."""

    def again(result: Raw, sound: Raw, *args: Raw) -> list[Raw]:
        return [
            _in_blocks(old, p.barrier(*args, rare=True), (result, sound) if sound.shape else ())
        ]

    types = [*old.out_types, sound, *old.in_types]
    return _at(stage_closed(again, types), old.equations[-1].line), stage_closed(_keep, types)


def _keep(result: Raw, *_: Raw) -> list[Raw]:
    return [result]


def _at(program: Program, line: Line | None) -> Program:
    move = lambda e: e.map_programs(lambda body: _at(body, line))._replace(line=line)
    return program.map_equations(move)


class BlockPlan(NamedTuple):
    """The equations for one block, each with the parts that it reads and the axis of its own."""

    steps: list[tuple[Equation, list[Part], int | None]]
    leaves: Sequence[Part]  # the inputs that are cut
    size: Size  # any divisor of this will do for the number of blocks

    def rank(self) -> tuple[int, int]:
        """Best is to leave nothing large whole, and then to cut the first array's first axis.

        All reductions of one array thus build it alike. If it is mostly rounding error, a norm and
        the sum that the norm clips still see the same numbers.
        """
        made = [(e, axis) for e, _, axis in self.steps[:-1] if not e.primitive.view]
        whole = [elements(e.outputs[0].type) for e, axis in made if axis is None]
        return max(whole, default=0), next((axis for _, axis in made if axis is not None), 0)


def _plan(program: Program, label: Hashable) -> BlockPlan | None:
    """Follows a cut along one label of the last equation back to the inputs."""
    wanted: dict[Atom, dict[int | None, None]] = {}
    steps: list[tuple[Equation, list[Part], int | None]] = []
    place = lambda k, labels: labels.index(k) if k is not None and k in labels else None
    for equation in reversed(program.equations):
        *operands, result = equation.labels
        if steps:  # once for each way in which its readers want it, where None is whole
            cuts = [(a, None if a is None else result[a]) for a in wanted[equation.outputs[0]]]
        else:  # the last equation, whose result lacks the label if it sums over that
            cuts = [(place(label, result), label)]
        for axis, k in cuts:
            if k is None and axis is not None:  # this axis has to stay whole
                return None
            parts = [(a, place(k, labels)) for a, labels in zip(equation.inputs, operands)]
            steps.append((equation, parts, axis))
            for atom, own in parts:
                wanted.setdefault(atom, {})[own] = None
    blocks = [(a, axis) for a in wanted for axis in wanted[a] if axis is not None]
    sizes = [a.type.shape[axis] for a, axis in blocks]
    common = [math.gcd(*sizes)] if all(type(n) is int for n in sizes) else sizes
    size = next((k for k in common if all(quotient(n, k) is not None for n in sizes)), 1)
    leaves = [(a, axis) for a, axis in blocks if type(a) is Literal or a in program.inputs]
    return None if size == 1 else BlockPlan(steps[::-1], leaves, size)


def _largest(program: Program) -> int:
    made = (e for e in program.equations[:-1] if not e.primitive.view)
    return max((elements(e.outputs[0].type) for e in made), default=0)


def _count(size: Size, largest: int) -> Size:
    """How many blocks to take."""
    if type(size) is not int:
        return size
    most_rows = max(size // max(largest // BLOCK, STEPS), 1)
    return size // next(rows for rows in range(most_rows, 0, -1) if size % rows == 0)


def _block(program: Program, plan: BlockPlan, count: Size) -> Program:
    """From the program's inputs and a block of each leaf, to a block or a share of its result."""

    def smaller(type: ArrayType, axis: int | None) -> ArrayType:
        if axis is None:
            return type
        return type.with_shape(replaced(type.shape, axis, type.shape[axis] // count))

    new = {(a, axis): Var(smaller(a.type, axis)) for a, axis in plan.leaves}
    inputs, equations = [*program.inputs, *new.values()], []
    for equation, parts, axis in plan.steps:
        (out,), params = equation.outputs, equation.params
        new[out, axis] = made = Var(smaller(out.type, axis))
        params = params | {"shape": made.type.shape} if "shape" in params else params
        operands = [new.get(part, part[0]) for part in parts]
        equations.append(equation._replace(inputs=operands, outputs=[made], params=params))
    return Program(inputs, equations, [made])


def _widened(program: Program) -> Program:
    """With a result of at least 32 bits, since a share of a sum is not to be rounded."""
    *before, last = program.equations
    if (dtype := accumulator(last.outputs[0].type.dtype)) == last.outputs[0].type.dtype:
        return program
    wide = lambda atom: Var(atom.type._replace(dtype=dtype))
    casts = [Equation(p.convert, [a], [wide(a)], {"dtype": dtype}) for a in last.inputs]
    last = last._replace(inputs=[e.outputs[0] for e in casts], outputs=[wide(last.outputs[0])])
    return Program(program.inputs, [*before, *casts, last], last.outputs)


def _in_blocks(program: Program, args: Sequence[Raw], known: Sequence[Raw], depth: int = 1) -> Raw:
    """Runs the program in a loop. `known` is empty, or a result and which of its rows to keep."""
    labels = dict.fromkeys(k for names in program.equations[-1].labels[:-1] for k in names)
    if not (plans := [plan for k in labels if (plan := _plan(program, k))]):
        return eval_program(program, args)[0]
    plan, (out,), largest = min(plans, key=BlockPlan.rank), program.out_types, _largest(program)
    count, axis = _count(plan.size, largest), plan.steps[-1][2]
    block = _block(program, plan, count)
    block = block if axis is not None else _widened(block)

    def compute(*xs: Raw) -> Raw:
        if depth < DEPTH and (_largest(block) > LARGE or 2 * plan.rank()[0] > largest):
            return _in_blocks(block, xs, (), depth + 1)
        return eval_program(block, xs)[0]

    def stack(x: Raw, axis: Any) -> Raw:
        shape = replaced(x.shape, axis, count, x.shape[axis] // count)
        return p.move_axis(p.reshape(x, shape=shape), axis, 0)

    def loop(step: Any, carries: list[Raw], stacks: list[Raw]) -> Raw:
        types = [*map(type_of, args), *(out._replace(dtype=x.dtype) for x in carries)]
        types += [type_of(x).with_shape(x.shape[1:]) for x in stacks]
        sizes = {"consts": len(args), "carries": len(carries), "length": count, "reverse": False}
        return p.scan(*args, *carries, *stacks, body=stage_closed(step, types), **sizes)[0]

    def add_share(*xs: Raw) -> list[Raw]:
        whole, (total,), blocks = cut(xs, len(args), 1)
        return [p.add(total, p.as_dtype(compute(*whole, *blocks), total.dtype))]

    def mend(*xs: Raw) -> list[Raw]:
        *operands, result, sound = xs
        types = [type_of(x) for x in (result, *operands)]
        again = stage_closed(lambda _, *ys: [compute(*ys)], types)
        return p.cond(
            index_of(sound), result, *operands, branches=(again, stage_closed(_keep, types))
        )

    given: dict[Atom, Raw] = dict(zip(program.inputs, args))
    stacks = [stack(a.value if type(a) is Literal else given[a], own) for a, own in plan.leaves]
    if axis is None:  # the total is in float64, so that many blocks do not make it drift
        return p.as_dtype(
            loop(add_share, [p.full(out.shape, 0, np.dtype("float64"))], stacks), out.dtype
        )
    if axis == 0 and known:
        blocks = loop(mend, [], stacks + [stack(x, 0) for x in known])
    else:
        blocks = loop(lambda *xs: [compute(*xs)], [], stacks)
    return p.reshape(p.move_axis(blocks, 0, axis), shape=out.shape)
