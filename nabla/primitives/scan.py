"""`scan`: a loop of known `length`.

Its operands are `consts` values that every step reads, `carries` that each step replaces, and the
rest, which are sliced along their first axis. The `body` takes one step's share of the three, and
returns the new carries and then the slices of the stacked results.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..interpreters.basics import instantiate
from ..interpreters.batch import Axis, batch_program
from ..interpreters.core import Op
from ..interpreters.cotangents import Linear, unmasked
from ..interpreters.eval import eval_program
from ..interpreters.flags import Flags, chosen, cut, fixed_point, merge, others
from ..interpreters.jvp import jvp_program
from ..interpreters.partial_eval import PartialTrace, split_program
from ..interpreters.stage import stage_closed
from ..ir import ArrayType, Atom, Program, Raw, Size, Var, kinds, type_of
from .backwards import arrays_of, backward_operands, backwards, cotangents_from
from .elementwise import add, as_dtype, or_
from .rules import filled, require
from .shape import like, move_axis


def require_types(name: str, found: Sequence[ArrayType], expected: Sequence[ArrayType]) -> None:
    fits = len(found) == len(expected) and all(map(ArrayType.matches, found, expected))
    require(fits, name, found, expected)


def _type(
    *args: ArrayType, body: Program, consts: int, carries: int, length: Size, reverse: bool
) -> list[ArrayType]:
    require(min(consts, carries) >= 0 and consts + carries <= len(args), "scan", consts, carries)
    fixed, carry, sliced = cut(body.in_types, consts, carries)
    require_types("scan", args, fixed + carry + [Axis(length).of(t) for t in sliced])
    require_types("scan", body.out_types[:carries], carry)
    return carry + [Axis(length).of(t) for t in body.out_types[carries:]]


def run_scan(
    step: Any,
    args: Sequence[Raw],
    body: Program,
    consts: int,
    carries: int,
    length: int,
    reverse: bool,
) -> list[Raw]:
    """The loop itself, around a function that runs the body."""
    fixed, carry, xs = cut(args, consts, carries)
    ys = [np.empty((length, *t.shape), t.dtype) for t in body.out_types[carries:]]
    for i in range(length)[:: -1 if reverse else 1]:
        outs = step(*fixed, *carry, *[x[i] for x in xs])
        carry = outs[:carries]
        for y, value in zip(ys, outs[carries:]):
            y[i] = value
    return [*carry, *ys]


def _eval(*args: Raw, **params: Any) -> list[Raw]:
    return run_scan(lambda *xs: eval_program(params["body"], xs), args, **params)


def _interleave(items: Sequence[Any], *counts: int) -> list[Any]:
    """Turns the groups A, B, C, a, b, c into A, a, B, b, C, c; `counts` gives all but the last."""
    groups = cut(items, *counts)
    half = len(groups) // 2
    return [x for pair in zip(groups[:half], groups[half:]) for group in pair for x in group]


def _jvp(
    primals: list[Raw], tangents: list[Raw], body: Program, consts: int, carries: int, **loop: Any
) -> Any:
    fixed, carry, sliced = cut([t is not None for t in tangents], consts, carries)

    def step(carry: list[bool]) -> Any:
        result = jvp_program(body, fixed + carry + sliced, carry)
        return result, result[1][:carries]

    (new, returned), carry = fixed_point(step, carry)
    nonzero, ys = fixed + carry + sliced, len(returned) - carries
    ins = consts, carries, len(sliced), sum(fixed), sum(carry)
    outputs = _interleave(new.outputs, carries, ys, sum(carry))
    new = Program(_interleave(new.inputs, *ins), new.equations, outputs)
    args = _interleave(primals + filled(chosen(nonzero, primals), chosen(nonzero, tangents)), *ins)
    results = scan(
        *args, body=new, consts=consts + sum(fixed), carries=carries + sum(carry), **loop
    )
    outs, douts = cut(_interleave(results, carries, sum(carry), ys), len(returned))
    return outs, merge(returned, douts)


def hoist(body: Program, consts: int, kept: Op | None = None) -> tuple[Program, Program]:
    """Splits off what no step changes: a Program from the consts to new ones, and the new body.

    The body still applies the primitive `kept` for itself.
    """
    invariant: set[Atom] = set(body.inputs[:consts])
    before, inside = [], []
    for equation in body.equations:
        steady = all(a in invariant or not isinstance(a, Var) for a in equation.inputs)
        if steady and not equation.effects and not equation.primitive.multiple_results:
            before.append(equation)
            invariant.update(equation.outputs)
            if equation.primitive is not kept:
                continue
        inside.append(equation)
    if kept:
        inside = Program(body.inputs, inside, body.outputs).pruned().equations
        invariant.difference_update(v for equation in inside for v in equation.outputs)
    used = dict.fromkeys([a for equation in inside for a in equation.inputs] + body.outputs)
    passed: list[Any] = [a for a in used if a in invariant]
    return (
        Program(body.inputs[:consts], before, passed),
        Program(passed + body.inputs[consts:], inside, body.outputs),
    )


def _partial_eval(
    trace: PartialTrace, args: Sequence[Raw], body: Program, consts: int, carries: int, **loop: Any
) -> list[Raw]:
    fixed, carry, sliced = cut([trace.owns(x) for x in args], consts, carries)

    def step(carry: list[bool]) -> Any:
        split = split_program(body, fixed + carry + sliced, carry)
        return split, split.out_unknown[:carries]

    (first, second, out_unknown, forwarded), carry = fixed_point(step, carry)
    unknown, count = fixed + carry + sliced, out_unknown.count(False)
    known_fixed, known_carry, known_xs = cut(
        others(unknown, args), fixed.count(False), carry.count(False)
    )
    # Only the residuals that change from step to step, and are not slices already, are stacked.
    residuals = [first.inputs[i] for i in forwarded] + first.outputs[count:]
    before, first = hoist(
        Program(first.inputs, first.equations, first.outputs[:count] + residuals), len(known_fixed)
    )
    known_fixed = eval_program(before, known_fixed)
    steady = dict(zip(first.inputs, known_fixed))
    whole = dict(zip(first.inputs[len(known_fixed) + len(known_carry) :], known_xs))
    stacked = [v for v in dict.fromkeys(residuals) if v not in steady and v not in whole]
    first = Program(first.inputs, first.equations, first.outputs[:count] + stacked)
    sizes = {"consts": len(known_fixed), "carries": len(known_carry)}
    outs, stacks = cut(
        scan(*known_fixed, *known_carry, *known_xs, body=first, **sizes, **loop), count
    )
    values: dict[Any, Raw] = steady | whole | dict(zip(stacked, stacks))  # type: ignore[arg-type]

    is_steady = [v in steady for v in residuals]

    def arranged(items: Sequence[Any]) -> list[Any]:
        saved, rest = cut(items, len(residuals))
        return chosen(is_steady, saved) + rest + others(is_steady, saved)

    second = Program(arranged(second.inputs), second.equations, second.outputs)
    sizes = {"consts": sum(is_steady) + sum(fixed), "carries": sum(carry)}
    later = arranged([values[v] for v in residuals] + chosen(unknown, args))
    return merge(out_unknown, trace.record(scan, later, {"body": second, **sizes, **loop}), outs)


def _total_type(term: ArrayType, length: Size) -> ArrayType:
    """The sum of a const's cotangents has at least 32 bits, and 64 where it could drift."""
    is_small = type(term.size) is int and term.size <= 1024  # so that wider costs nothing
    is_long = length > 4096 if type(length) is int else is_small
    if term.dtype == np.float32 and is_long:
        return term._replace(dtype=np.dtype(np.float64))
    return term._replace(dtype=np.dtype(np.float32)) if term.dtype.itemsize == 2 else term


def _accumulate(total: Raw, term: Raw) -> Raw:
    if total.dtype == bool:
        return or_(total, term)
    return add(total, as_dtype(term, total.dtype))


def _transpose(
    cts: list[Raw],
    *args: Any,
    body: Program,
    consts: int,
    carries: int,
    length: Size,
    reverse: bool,
) -> list[Raw]:
    """Masks cross with the consts and the slices, where residuals travel, but not the carries."""
    carry_types = body.out_types[:carries]
    fixed, _, sliced = cut(args, consts, carries)
    ct_carry = [instantiate(unmasked(ct), t) for ct, t in zip(cts, carry_types)]
    operands = [*fixed, *map(Linear, carry_types), *sliced]
    back, layout = backwards(body, operands, [*ct_carry, *cts[carries:]])
    known, known_xs = backward_operands(fixed, []), backward_operands(sliced, [])
    term_types = back.out_types[: sum(layout[:consts])]
    totals = [_total_type(t, length) for t in term_types]

    def step(*values: Raw) -> list[Raw]:
        steady, sums, carry, xs, ct_ys = cut(
            values, len(known), len(totals), carries, len(known_xs)
        )
        results = cotangents_from(layout, eval_program(back, steady + xs + carry + ct_ys))
        terms, carry, ct_xs = cut(results, consts, carries)
        sums = list(map(_accumulate, sums, arrays_of(terms)))
        return [*sums, *map(instantiate, map(unmasked, carry), carry_types), *arrays_of(ct_xs)]

    xs = known_xs + arrays_of(cts[carries:])
    types = back.in_types[: len(known)] + totals + carry_types
    results = scan(
        *known,
        *[like(t, 0) for t in totals],
        *ct_carry,
        *xs,
        body=stage_closed(step, types + [type_of(x).with_shape(x.shape[1:]) for x in xs]),
        consts=len(known),
        carries=len(totals) + carries,
        length=length,
        reverse=not reverse,
    )
    results[: len(totals)] = [as_dtype(x, t.dtype) for x, t in zip(results, term_types)]
    return cotangents_from([*layout[:consts], *[1] * carries, *layout[consts + carries :]], results)


def _batch(
    axis: Axis,
    args: list[Raw],
    batched: Flags,
    body: Program,
    consts: int,
    carries: int,
    **loop: Any,
) -> Any:
    fixed, carry, sliced = cut(batched, consts, carries)

    def step(carry: list[bool]) -> Any:
        result = batch_program(body, axis, fixed + carry + sliced, carry)
        return result, result[1][:carries]

    def swapped(values: list[Raw], flags: Flags) -> list[Raw]:
        return [move_axis(x, 0, 1) if b else x for x, b in zip(values, flags)]

    (new, returned), carry = fixed_point(step, carry)
    head, xs = cut(axis.spread(args, batched, fixed + carry + sliced), consts + carries)
    results = scan(*head, *swapped(xs, sliced), body=new, consts=consts, carries=carries, **loop)
    return results[:carries] + swapped(results[carries:], returned[carries:]), returned


scan: Op = Op(
    "scan",
    _type,
    _eval,
    jvp=_jvp,
    partial_eval=_partial_eval,
    transpose=_transpose,
    batch=_batch,
    multiple_results=True,
    masking="own",
    params={
        "body": kinds.PROGRAM,
        "consts": kinds.COUNT,
        "carries": kinds.COUNT,
        "length": kinds.SIZE,
        "reverse": kinds.FLAG,
    },
    control_flow=True,
)
