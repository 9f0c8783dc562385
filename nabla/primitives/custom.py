"""The primitives behind `custom_jvp` and `custom_vjp`.

`custom_jvp` computes its `body` and differentiates by its `rule`. A custom VJP is a custom JVP
whose rule applies `custom_linear` to the tangents: a linear map known only by its transpose.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import Any

from ..errors import NotDifferentiableError
from ..interpreters.basics import instantiate
from ..interpreters.batch import Axis, batch_program
from ..interpreters.core import Op
from ..interpreters.cotangents import Linear, unmasked
from ..interpreters.eval import eval_program
from ..interpreters.flags import Flags, cut
from ..interpreters.jvp import jvp
from ..interpreters.stage import stage_closed
from ..interpreters.transpose import transpose
from ..ir import ArrayType, Program, Raw, kinds
from ..ir.specialize import substitute
from .elementwise import add
from .rules import filled
from .scan import require_types
from .shape import reduce_sum


class LazyRule:
    """A Program from (operands, tangents of the explicit ones) to (results, their tangents).

    It is traced on demand, since a rule usually calls the function that it differentiates. Two
    rules with equal keys have equal Programs.
    """

    def __init__(self, name: str, key: Hashable, trace: Callable[[], Program]) -> None:
        self.name, self.key, self._trace = name, key, trace

    @cached_property
    def traced(self) -> Program:
        return self._trace()

    def with_sizes(self, sizes: Mapping[str, int]) -> LazyRule:
        key = self.key, tuple(sizes.items())
        return LazyRule(self.name, key, lambda: substitute(self.traced, sizes))

    def __repr__(self) -> str:
        return self.name


def _type(*args: ArrayType, body: Program, rule: LazyRule, consts: int) -> list[ArrayType]:
    require_types("custom_jvp", args, body.in_types)
    return body.out_types


def _jvp(
    primals: list[Raw], tangents: list[Raw], body: Program, rule: LazyRule, consts: int
) -> Any:
    closed, explicit = cut(tangents, consts)
    douts: list[Raw] = [None] * len(body.outputs)
    if any(t is not None for t in explicit):
        results = eval_program(rule.traced, primals + filled(primals[consts:], explicit))
        outs, douts = cut(results, len(body.outputs))
    else:  # an outer transform may still need the rule
        outs = custom_jvp(*primals, body=body, rule=rule, consts=consts)
    if any(t is not None for t in closed):
        # The rule says nothing about values that the function closes over, so the body does.
        inner = body.pruned(effects=False)
        _, extra = jvp(
            lambda *xs: eval_program(inner, xs), primals, closed + [None] * len(explicit)
        )
        douts = [a if b is None else b if a is None else add(a, b) for a, b in zip(douts, extra)]
    return outs, douts


def _batch(
    axis: Axis, args: list[Raw], batched: Flags, body: Program, rule: LazyRule, consts: int
) -> Any:
    # The rule is not traced yet, and may batch a result that the body does not.
    every = [True] * len(body.outputs)
    flags = [*batched, *batched[consts:]]
    new_rule = LazyRule(
        rule.name,
        (rule.key, axis, tuple(batched)),
        lambda: batch_program(rule.traced, axis, flags, every * 2)[0],
    )
    new, _ = batch_program(body, axis, batched, every)
    return custom_jvp(*args, body=new, rule=new_rule, consts=consts), every


def _run_body(*args: Raw, body: Program, rule: LazyRule, consts: int) -> list[Raw]:
    return eval_program(body, args)


# The first `consts` operands are what the function and its rule close over.
custom_jvp: Op = Op(
    "custom_jvp",
    _type,
    _run_body,
    jvp=_jvp,
    batch=_batch,
    partial_eval=lambda trace, args, **params: _run_body(*args, **params),
    expand=_run_body,
    multiple_results=True,
    params={"body": kinds.PROGRAM, "rule": kinds.exactly(LazyRule), "consts": kinds.COUNT},
    inlines=True,
)


def _linear_type(*args: ArrayType, backward: Program, residuals: int, name: str) -> Any:
    require_types("custom_linear", args, backward.in_types[:residuals] + backward.out_types)
    return backward.in_types[residuals:]


def _linear_forward(*args: Raw, backward: Program, residuals: int, name: str) -> list[Raw]:
    """Forward mode, by transposing the backward rule; that is possible if it is linear."""
    types = backward.in_types[residuals:]
    try:
        operands = [*args[:residuals], *map(Linear, types)]
        results = transpose(backward, operands, args[residuals:])[residuals:]
    except NotDifferentiableError:
        raise NotDifferentiableError(
            f"forward mode cannot go through {name}, since its backward rule is not linear in the "
            "cotangent. Use grad, vjp or jacrev, or define it with custom_jvp."
        ) from None
    return [instantiate(unmasked(t), type) for t, type in zip(results, types)]


def _linear_transpose(
    cts: list[Raw], *args: Any, backward: Program, residuals: int, name: str
) -> Any:
    cts = list(map(instantiate, cts, backward.in_types[residuals:]))
    return [None] * residuals + eval_program(backward, [*args[:residuals], *cts])


def _linear_batch(
    axis: Axis, args: list[Raw], batched: Flags, backward: Program, residuals: int, name: str
) -> Any:
    every = [True] * (len(backward.inputs) - residuals)
    new, _ = batch_program(
        backward, axis, [*batched[:residuals], *every], [True] * len(backward.outputs)
    )

    def summed(*xs: Raw) -> list[Raw]:
        pairs = zip(eval_program(new, xs), batched[residuals:])
        return [ct if b else reduce_sum(ct, axes=(0,)) for ct, b in pairs]

    backward = stage_closed(summed, new.in_types)
    return custom_linear(*args, backward=backward, residuals=residuals, name=name), every


def _linear_jvp(primals: list[Raw], tangents: list[Raw], **params: Any) -> Any:
    return jvp(lambda *xs: _linear_forward(*xs, **params), primals, tangents)


# Its operands are the residuals and then tangents. `backward` maps the residuals and the
# cotangents of the results to the cotangents of those tangents.
custom_linear: Op = Op(
    "custom_linear",
    _linear_type,
    _linear_forward,
    jvp=_linear_jvp,
    transpose=_linear_transpose,
    batch=_linear_batch,
    expand=_linear_forward,
    multiple_results=True,
    params={"backward": kinds.PROGRAM, "residuals": kinds.COUNT, "name": kinds.TEXT},
)
