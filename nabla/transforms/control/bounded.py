"""A `while` with a bound on its steps, as scans, so that reverse mode can go through it.

A scan of `max_steps` would visit every step, though most do nothing. So the steps are grouped as
the digits of a number are: 10,000 become 22 groups of 22 groups of 22, and a group is skipped whole
once the loop has ended. Each is a checkpoint, or it would still fill its residuals with zeros.
"""

from __future__ import annotations

import math

from ... import primitives as p
from ...interpreters.eval import eval_program
from ...interpreters.stage import stage_closed
from ...ir import Program, Raw, Size, type_of
from ...tensors.dtypes import DType

WIDEST = 64


def _grouping(steps: Size) -> tuple[int, Size]:
    """How many levels of groups there are, and how many parts each group has."""
    if type(steps) is not int or steps <= WIDEST:
        return 1, steps
    levels = math.ceil((steps - 1).bit_length() / math.log2(WIDEST))
    return levels, next(width for width in range(WIDEST + 1) if width**levels >= steps)


def _repeated(part: Program, consts: int, count: Size) -> Program:
    """Runs `part` that many times, or until the last of the carries, a bool, is false."""
    skip = stage_closed(lambda *xs: xs[consts:], part.in_types)
    step = stage_closed(
        lambda *xs: p.cond(p.as_dtype(xs[-1], DType.int64), *xs, branches=(skip, part)),
        part.in_types,
    )
    sizes = {"consts": consts, "carries": len(part.outputs), "length": count}
    return stage_closed(lambda *xs: p.scan(*xs, body=step, reverse=False, **sizes), part.in_types)


def _recomputed(part: Program) -> Program:
    return stage_closed(lambda *xs: p.checkpoint(*xs, body=part, again=False), part.in_types)


def bounded(
    name: str, test: Program, body: Program, captured: list[Raw], values: list[Raw], steps: Size
) -> list[Raw]:
    if steps < 0 or (type(steps) is int and steps >= 2**63):
        raise ValueError(f"{name}: max_steps cannot be negative or pass 2**63, but is {steps}")
    consts = len(captured)

    def status(values: list[Raw], fixed: list[Raw], left: Raw) -> list[Raw]:
        """The further carries: the steps left, whether the loop wants more, and whether it may."""
        (wants,) = eval_program(test, fixed + values)
        return [left, wants, p.and_(wants, p.lt(p.like(left, 0), left))]

    def advance(*xs: Raw) -> list[Raw]:
        new, left = eval_program(body, xs[:-3]), xs[-3]
        return new + status(new, list(xs[:consts]), p.sub(left, p.like(left, 1)))

    args = captured + values + status(values, captured, p.size_value(steps))
    levels, width = _grouping(steps)
    loop = _repeated(stage_closed(advance, [type_of(x) for x in args]), consts, width)
    for _ in range(levels - 1):
        loop = _repeated(_recomputed(loop), consts, width)
    *outs, _, wants, _ = eval_program(loop, args)
    message = "while_loop: the loop has not finished after max_steps={} steps"
    p.check(p.not_(wants), p.size_value(steps), error="RuntimeError", message=message)
    return outs
