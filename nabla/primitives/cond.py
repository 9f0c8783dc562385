"""`cond`: runs the one of its `branches` that an int64 scalar, which is in range, selects."""

from collections.abc import Callable, Sequence
from typing import Any

from ..interpreters.basics import instantiate
from ..interpreters.batch import Axis, batch_program
from ..interpreters.core import Op
from ..interpreters.cotangents import Masked, unmasked
from ..interpreters.eval import eval_program
from ..interpreters.flags import Flags, chosen, cut, merge, others, union
from ..interpreters.jvp import jvp_program
from ..interpreters.partial_eval import PartialTrace, split_program
from ..interpreters.stage import stage_closed
from ..ir import ArrayType, Equation, Program, Raw, Var, kinds, type_of
from ..ir.effects import Collective, Local
from . import shape as s
from .backwards import backward_operands, backwards, cotangents_from
from .elementwise import BOOL, as_dtype, eq, select, stop_gradient
from .indexing import gather
from .reduction import argmax, reduce_max
from .rules import require
from .scan import require_types, scan
from .shape import INDEX

Branches = tuple[Program, ...]


def _type(index: ArrayType, *args: ArrayType, branches: Branches) -> list[ArrayType]:
    require(branches and index.matches(ArrayType((), INDEX)), "cond", index)
    for branch in branches:
        require_types("cond", args, branch.in_types)
        require_types("cond", branch.out_types, branches[0].out_types)
    return branches[0].out_types


def _alike(transform: Callable[..., tuple[Program, Flags]], branches: Branches) -> Any:
    """Transforms the branches so that all flag the same outputs."""
    results = [transform(branch, ()) for branch in branches]
    flags = union(*(own for _, own in results))
    pairs = zip(branches, results)
    return tuple(new if own == flags else transform(b, flags)[0] for b, (new, own) in pairs), flags


def _jvp(primals: Sequence[Raw], tangents: Sequence[Raw], branches: Branches) -> Any:
    nonzero = [t is not None for t in tangents[1:]]
    branches, returned = _alike(lambda b, force: jvp_program(b, nonzero, force), branches)
    results = cond(*primals, *chosen(nonzero, tangents[1:]), branches=branches)
    outs, douts = cut(results, len(returned))
    return outs, merge(returned, douts)


def _partial_eval(trace: PartialTrace, operands: Sequence[Raw], branches: Branches) -> list[Raw]:
    index, *args = operands
    if trace.owns(index):
        return trace.record(cond, operands, {"branches": branches})
    unknown = [trace.owns(x) for x in args]
    known = others(unknown, args)

    def split(branch: Program, force: Flags) -> Any:
        halves = split_program(branch, unknown, force)
        return halves, halves.out_unknown

    splits, out_unknown = _alike(split, branches)
    count = out_unknown.count(False)
    # Every branch has a slot for the residuals of every other, which it fills with zeros.
    slots = [(i, t) for i, h in enumerate(splits) for t in h.known.out_types[count:]]

    def first_half(i: int) -> Program:
        def run(*xs: Raw) -> list[Raw]:
            outs, mine = cut(eval_program(splits[i].known, xs), count)
            return outs + [mine.pop(0) if j == i else s.like(t, 0) for j, t in slots]

        return stage_closed(run, splits[i].known.in_types)

    forwarded = sorted({k for h in splits for k in h.forwarded})

    def second_half(i: int) -> Program:
        program, own = splits[i].unknown, splits[i].forwarded
        passed, mine, rest = cut(program.inputs, len(own), sum(j == i for j, _ in slots))
        inputs = [passed[own.index(k)] if k in own else Var(type_of(known[k])) for k in forwarded]
        inputs += [mine.pop(0) if j == i else Var(t) for j, t in slots]
        return Program(inputs + rest, program.equations, program.outputs)

    numbers = range(len(branches))
    outs, residuals = cut(cond(index, *known, branches=tuple(map(first_half, numbers))), count)
    later = [index, *(known[k] for k in forwarded), *residuals, *chosen(unknown, args)]
    rest = trace.record(cond, later, {"branches": tuple(map(second_half, numbers))})
    return merge(out_unknown, rest, outs)


def _transpose(cts: Sequence[Any], index: Raw, *args: Any, branches: Branches) -> list[Any]:
    """An operand gets a mask if a branch masks or ignores it, and a slope lies behind it."""
    programs, layouts = zip(*(backwards(branch, args, cts) for branch in branches))
    layout = [
        0 if not any(counts) else 2 if x.wants_mask and set(counts) != {1} else 1
        for x, counts in zip(args, zip(*layouts))
    ]

    def arrays(ct: Any, x: Any, count: int) -> list[Raw]:
        if count < 2:
            return [instantiate(unmasked(ct), x.type)] if count else []
        if type(ct) is Masked:
            return list(ct)
        return [instantiate(ct, x.type), s.full(x.shape, ct is not None, BOOL)]

    def conformed(program: Program, own: Sequence[int]) -> Program:
        def run(*xs: Raw) -> list[Raw]:
            results = cotangents_from(own, eval_program(program, xs))
            return [x for group in map(arrays, results, args, layout) for x in group]

        return stage_closed(run, program.in_types)

    branches = tuple(map(conformed, programs, layouts))
    results = cond(index, *backward_operands(args, cts), branches=branches)
    return [None, *cotangents_from(layout, results)]


def mirror_active(active: Raw, args: Sequence[Raw], batched: Flags) -> list[Raw]:
    """Gives each inactive lane the operands of the first active one.

    An inactive lane then does nothing that an active one does not: it makes no NaN of its own, no
    index out of range and no endless loop.
    """
    first = s.reshape(argmax(active, axis=0), shape=(1,))

    def mirrored(x: Raw) -> Raw:
        donor = s.reshape(gather(stop_gradient(x), first), shape=x.shape[1:])
        return select(s.leading(active, x.shape), x, s.repeat(donor, x.shape[0]))

    return [mirrored(x) if b else x for x, b in zip(args, batched)]


def lane_by_lane(op: Op, axis: Axis, args: Sequence[Raw], batched: Flags, **params: Any) -> Any:
    """Batches with a loop, so that only the lanes that reach a print will print."""
    effects = Equation(op, (), (), params).effects
    require(Collective(axis.name) not in effects, op.name, "print and collective")
    shared, mapped = others(batched, args), chosen(batched, args)

    def lane(*xs: Raw) -> list[Raw]:
        return op(*merge(batched, xs[len(shared) :], xs), **params)

    types = [type_of(x) for x in shared] + [type_of(x).with_shape(x.shape[1:]) for x in mapped]
    sizes = {"consts": len(shared), "carries": 0, "length": axis.size, "reverse": False}
    outs = scan(*shared, *mapped, body=stage_closed(lane, types), **sizes)
    return outs, [True] * len(outs)


def _batch(axis: Axis, operands: Sequence[Raw], flags: Flags, branches: Branches) -> Any:
    (index, *args), batched = operands, flags[1:]
    if not flags[0]:
        branches, out = _alike(lambda b, force: batch_program(b, axis, batched, force), branches)
        return cond(index, *args, branches=branches), out
    effects = {effect for branch in branches for effect in branch.effects}
    if axis.size == 0 or Local.PRINT in effects:
        return lane_by_lane(cond, axis, operands, flags, branches=branches)
    if Collective(axis.name) in effects:
        raise ValueError(
            f"cond: a collective over {axis.name!r} is inside a branch that only some of its "
            "participants may take; call it before or after the cond"
        )
    everything = [True] * len(branches[0].outputs)
    outs = [s.like(axis.of(t), 0) for t in branches[0].out_types]
    for number, branch in enumerate(branches):
        program, _ = batch_program(branch, axis, batched, everything)
        active = eq(index, s.like(index, number))

        def run(active: Raw, *xs: Raw, program: Program = program) -> list[Raw]:
            old, args = cut(xs, len(everything))
            new = eval_program(program, mirror_active(active, args, batched))
            return [select(s.leading(active, x.shape), x, y) for x, y in zip(new, old)]

        types = [type_of(x) for x in (active, *outs, *args)]
        skip = stage_closed(lambda _, *xs: xs[: len(everything)], types)
        anyone = as_dtype(reduce_max(active, axes=(0,)), INDEX)
        outs = cond(anyone, active, *outs, *args, branches=(skip, stage_closed(run, types)))
    return outs, everything


cond: Op = Op(
    "cond",
    _type,
    lambda index, *args, branches: eval_program(branches[int(index)], args),
    jvp=_jvp,
    partial_eval=_partial_eval,
    transpose=_transpose,
    batch=_batch,
    multiple_results=True,
    masking="own",
    params={"branches": kinds.tuple_of(kinds.PROGRAM)},
    control_flow=True,
)
