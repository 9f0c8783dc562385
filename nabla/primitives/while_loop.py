"""`while`: a loop that runs until its `test` gives False.

Its operands are `consts` values and then the carries. The `test` and the `body` each take all of
them; the body returns the new carries.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ..errors import NotDifferentiableError
from ..interpreters.batch import Axis, batch_program
from ..interpreters.core import Op, state
from ..interpreters.eval import eval_program
from ..interpreters.flags import Flags, chosen, cut, fixed_point, merge, others
from ..interpreters.jvp import jvp_program
from ..interpreters.partial_eval import PartialTrace, split_program
from ..interpreters.stage import stage_closed
from ..ir import ArrayType, Program, Raw, Var, kinds, type_of
from ..ir.effects import Collective, Local
from .cond import lane_by_lane, mirror_active
from .elementwise import BOOL, and_, select
from .reduction import reduce_max
from .rules import filled
from .scan import require_types
from .shape import leading


def _type(*args: ArrayType, test: Program, body: Program, consts: int) -> list[ArrayType]:
    require_types("while", test.in_types, args)
    require_types("while", body.in_types, args)
    require_types("while", test.out_types, [ArrayType((), BOOL)])
    require_types("while", body.out_types, args[max(consts, 0) :])
    return body.out_types


def run_while(test: Callable, step: Callable, args: Sequence[Raw], consts: int) -> list[Raw]:
    """The loop itself, around functions that run the test and the body."""
    fixed, carry = cut(args, consts)
    while test(*fixed, *carry)[0]:
        carry = list(step(*fixed, *carry))
    return carry


def _eval(*args: Raw, test: Program, body: Program, consts: int) -> list[Raw]:
    return run_while(
        lambda *x: eval_program(test, x), lambda *x: eval_program(body, x), args, consts
    )


def _jvp(primals: list[Raw], tangents: list[Raw], test: Program, body: Program, consts: int) -> Any:
    fixed, carry = cut([t is not None for t in tangents], consts)
    new, carry = fixed_point(lambda carry: jvp_program(body, fixed + carry, carry), carry)
    nonzero = fixed + carry

    def arranged(items: Sequence[Any]) -> list[Any]:
        a, b, da, db = cut(items, consts, len(carry), sum(fixed))
        return a + da + b + db

    unused = [Var(t) for t in chosen(nonzero, test.in_types)]
    results = while_(
        *arranged(primals + filled(chosen(nonzero, primals), chosen(nonzero, tangents))),
        test=Program(arranged(test.inputs + unused), test.equations, test.outputs),
        body=Program(arranged(new.inputs), new.equations, new.outputs),
        consts=consts + sum(fixed),
    )
    return results[: len(carry)], merge(carry, results[len(carry) :])


def _partial_eval(trace: PartialTrace, args: list[Raw], **params: Any) -> list[Raw]:
    """No residuals can be kept for an unknown number of steps, so the whole loop runs again."""
    test, body, consts = params["test"], params["body"], params["consts"]
    fixed, carry = cut([trace.owns(x) for x in args], consts)

    def step(carry: list[bool]) -> Any:
        split = split_program(body, fixed + carry, carry)
        return split.known, split.out_unknown

    known_body, carry = fixed_point(step, carry)
    decision = split_program(test, fixed + carry)
    if decision.out_unknown[0]:
        return trace.record(while_, args, params)
    outs = while_(
        *others(fixed + carry, args),
        test=decision.known.pruned(decision.known.outputs[:1]),
        body=known_body.pruned(known_body.outputs[: carry.count(False)]),
        consts=fixed.count(False),
    )
    quiet = {"test": test.pruned(effects=False), "body": body.pruned(effects=False)}
    return merge(carry, chosen(carry, trace.record(while_, args, params | quiet)), outs)


def _transpose(*_: Any, **params: Any) -> Any:
    raise NotDifferentiableError(
        f"reverse mode cannot go through the while_loop at {state.line}, since its number of steps "
        "has no bound. Pass max_steps=n to while_loop or fori_loop, or use scan or forward mode."
    )


def _batch(axis: Axis, args: list[Raw], batched: Flags, **params: Any) -> Any:
    test, body, consts = params["test"], params["body"], params["consts"]
    fixed, carry = cut(batched, consts)
    new, carry = fixed_point(lambda carry: batch_program(body, axis, fixed + carry, carry), carry)
    new_test, (varies,) = batch_program(test, axis, fixed + carry)
    if not varies:
        args = axis.spread(args, batched, fixed + carry)
        return while_(*args, test=new_test, body=new, consts=consts), carry
    effects = test.effects | body.effects
    if Collective(axis.name) in effects:
        raise ValueError(
            f"while_loop: a collective over {axis.name!r} is inside a loop that its participants "
            "may leave at different steps; make the condition the same for all of them"
        )
    if axis.size == 0 or Local.PRINT in effects:
        return lane_by_lane(while_, axis, args, batched, **params)

    # The loop goes on while any lane is active, and a finished lane keeps its carry.
    carry = [True] * len(carry)
    new, _ = batch_program(body, axis, fixed + carry, carry)
    new_test, _ = batch_program(test, axis, fixed + carry, [True])

    def step(*xs: Raw) -> list[Raw]:
        *operands, active = xs
        outs = eval_program(new, mirror_active(active, operands, fixed + carry))
        outs = [select(leading(active, x.shape), x, y) for x, y in zip(outs, operands[consts:])]
        return [*outs, and_(active, *eval_program(new_test, operands[:consts] + outs))]

    args = axis.spread(args, batched, fixed + carry)
    args += eval_program(new_test, args)
    types = [type_of(x) for x in args]
    anyone = stage_closed(lambda *xs: [reduce_max(xs[-1], axes=(0,))], types)
    return while_(*args, test=anyone, body=stage_closed(step, types), consts=consts)[:-1], carry


while_: Op = Op(
    "while",
    _type,
    _eval,
    jvp=_jvp,
    partial_eval=_partial_eval,
    transpose=_transpose,
    batch=_batch,
    multiple_results=True,
    params={"test": kinds.PROGRAM, "body": kinds.PROGRAM, "consts": kinds.COUNT},
    control_flow=True,
)
