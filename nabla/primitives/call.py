"""Primitives that run one Program once: a compiled `call`, and `checkpoint`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import numpy as np

from ..errors import NotDifferentiableError
from ..interpreters.batch import Axis, batch_program
from ..interpreters.core import Op
from ..interpreters.cotangents import is_linear
from ..interpreters.eval import eval_program
from ..interpreters.flags import Flags, chosen, cut, merge, others
from ..interpreters.jvp import jvp_program
from ..interpreters.partial_eval import PartialTrace, split_program
from ..ir import ArrayType, Equation, Program, Raw, Specialize, kinds
from ..ir.primitive import Rule
from ..ir.specialize import substitute
from .backwards import backward_operands, backwards, cotangents_from, layout_of
from .callback import io_callback
from .scan import require_types

Sizes = tuple[tuple[str, int], ...]


class Callee(Protocol):
    """A Program with the means to run it."""

    program: Program
    derived: dict[Hashable, Any]  # its transforms, so that each is compiled only once

    def __call__(self, *args: Raw) -> Sequence[Raw]: ...

    def sibling(self, program: Program) -> Callee:
        """Another Program, to be run in the same way."""


def _derive(callee: Callee, key: Hashable, make: Callable[[], Sequence[Any]]) -> Any:
    if key not in callee.derived:
        callee.derived[key] = [callee.sibling(x) if isinstance(x, Program) else x for x in make()]
    return callee.derived[key]


def _sized(rule: Rule) -> Rule:
    """Applies a rule to the callee for just these sizes, if it turns out to need their values."""

    def apply(*args: Any, callee: Any, **p: Sizes) -> Any:
        try:
            return rule(*args, callee=callee, **p)
        except Specialize:
            if not p.get("sizes"):
                raise
        return rule(*args, callee=callee.fixed(p["sizes"]))

    return apply


def _call_type(*args: ArrayType, callee: Callee, sizes: Sizes = ()) -> Sequence[ArrayType]:
    types = tuple(callee.program.in_types), tuple(callee.program.out_types)
    ins, outs = substitute(types, dict(sizes)) if sizes else types
    require_types("call", args, ins)
    return outs


def _call_eval(*args: Raw, callee: Callee, sizes: Sizes = ()) -> Sequence[Raw]:
    return callee(*args, *[np.zeros(n, bool) for _, n in sizes])


def _call_jvp(primals: Sequence[Raw], tangents: Sequence[Raw], callee: Callee, **p: Sizes) -> Any:
    nonzero = tuple(t is not None for t in tangents)
    new, returned = _derive(callee, ("jvp", nonzero), lambda: jvp_program(callee.program, nonzero))
    outs, douts = cut(call(*primals, *chosen(nonzero, tangents), callee=new, **p), len(returned))
    return outs, merge(returned, douts)


def _call_partial_eval(
    trace: PartialTrace, args: Sequence[Raw], callee: Callee, **p: Sizes
) -> list[Raw]:
    unknown = tuple(trace.owns(x) for x in args)
    first, second, out_unknown, forwarded = _derive(
        callee, ("split", unknown), lambda: split_program(callee.program, unknown)
    )
    known = others(unknown, args)
    outs, residuals = cut(call(*known, callee=first, **p), out_unknown.count(False))
    later = [known[i] for i in forwarded] + residuals + chosen(unknown, args)
    return merge(out_unknown, trace.record(call, later, {"callee": second, **p}), outs)


def _call_transpose(cts: Sequence[Any], *args: Any, callee: Callee, **p: Sizes) -> list[Any]:
    key = "transpose", layout_of(cts), tuple(x.wants_mask if is_linear(x) else None for x in args)
    new, layout = _derive(callee, key, lambda: backwards(callee.program, args, cts))
    return cotangents_from(layout, call(*backward_operands(args, cts), callee=new, **p))


def _call_batch(axis: Axis, args: Sequence[Raw], batched: Flags, callee: Callee, **p: Sizes) -> Any:
    key = "batch", axis, tuple(batched)
    new, returned = _derive(callee, key, lambda: batch_program(callee.program, axis, batched))
    return call(*args, callee=new, **p), returned


# `sizes` gives the values of the callee's symbols, if it has any. The callee then takes a witness
# of each size after its arguments, since those of a transposed Program may not show it.
call: Op = Op(
    "call",
    _call_type,
    _call_eval,
    jvp=_sized(_call_jvp),
    partial_eval=_sized(_call_partial_eval),
    transpose=_sized(_call_transpose),
    batch=_sized(_call_batch),
    expand=lambda *args, callee, sizes=(): eval_program(
        substitute(callee.program, dict(sizes)), args
    ),
    multiple_results=True,
    masking="own",
    inlines=True,
    takes_buffers=True,
)


def with_fixed_calls(program: Program) -> Program:
    """The Program, in which no callee has symbolic sizes of its own."""

    def fixed(equation: Equation) -> Equation:
        if equation.primitive is call and (sizes := equation.params.get("sizes")):
            return equation._replace(params={"callee": equation.params["callee"].fixed(sizes)})
        return equation.map_programs(with_fixed_calls)

    return program.map_equations(fixed)


def _checkpoint_type(*args: ArrayType, body: Program, again: bool) -> list[ArrayType]:
    require_types("checkpoint", args, body.in_types)
    return body.out_types


def _checkpoint_jvp(
    primals: Sequence[Raw], tangents: Sequence[Raw], body: Program, **p: Any
) -> Any:
    nonzero = [t is not None for t in tangents]
    new, returned = jvp_program(body, nonzero)
    outs, douts = cut(
        checkpoint(*primals, *chosen(nonzero, tangents), body=new, **p), len(returned)
    )
    return outs, merge(returned, douts)


def _checkpoint_partial_eval(
    trace: PartialTrace, args: list[Raw], body: Program, again: bool
) -> Any:
    """Saves no residual but the inputs: the unknown half holds all that it needs to recompute."""
    unknown = [trace.owns(x) for x in args]
    first, _, out_unknown, _ = split_program(body, unknown)
    first = first.pruned(first.outputs[: out_unknown.count(False)])
    outs = checkpoint(*others(unknown, args), body=first, again=again)
    second = body.pruned(chosen(out_unknown, body.outputs), effects=False)
    if any(e.primitive is io_callback and e.outputs for e in second.walk()):
        raise NotDifferentiableError(
            "checkpoint: the derivative needs the result of an io_callback, or noise that has no "
            "key, which would differ when it is computed again. Pass that in as an argument."
        )
    return merge(out_unknown, trace.record(checkpoint, args, {"body": second, "again": True}), outs)


def _checkpoint_transpose(cts: Sequence[Any], *args: Any, body: Program, again: bool) -> list[Any]:
    new, layout = backwards(body, args, cts)
    return cotangents_from(layout, checkpoint(*backward_operands(args, cts), body=new, again=again))


def _checkpoint_batch(axis: Axis, args: list[Raw], batched: Flags, body: Program, **p: Any) -> Any:
    new, returned = batch_program(body, axis, batched)
    return checkpoint(*args, body=new, **p), returned


# `again` marks the recomputation, which a barrier keeps apart from the first computation.
checkpoint: Op = Op(
    "checkpoint",
    _checkpoint_type,
    lambda *args, body, again: eval_program(body, args),
    jvp=_checkpoint_jvp,
    partial_eval=_checkpoint_partial_eval,
    transpose=_checkpoint_transpose,
    batch=_checkpoint_batch,
    expand=lambda *args, body, again: eval_program(
        body, barrier(*args, rare=False) if again else args
    ),
    multiple_results=True,
    masking="own",
    params={"body": kinds.PROGRAM, "again": kinds.FLAG},
    inlines=True,
)

# The identity, which passes do not see through. It appears only on the way to a backend. A `rare`
# one starts the branch of a fallback that recomputes its result.
barrier: Op = Op(
    "barrier",
    lambda *types, rare: types,
    lambda *args, rare: list(args),
    jvp=lambda primals, tangents, rare: (barrier(*primals, rare=rare), tangents),
    batch=lambda axis, args, batched, rare: (barrier(*args, rare=rare), batched),
    expand=lambda *args, rare: list(args),
    multiple_results=True,
    params={"rare": kinds.FLAG},
    separable=True,
)
