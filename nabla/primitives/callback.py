"""Python code that needs real arrays: a user's callback, or a backward rule written with NumPy."""

from collections.abc import Sequence
from typing import Any

from ..errors import NotDifferentiableError
from ..interpreters.batch import Axis
from ..interpreters.core import Op
from ..interpreters.lower import lower
from ..ir import Equation, Program, Raw
from ..ir.effects import Local
from .cond import lane_by_lane
from .shape import reshape

# How the function wants a batch, if not one example at a time. They differ in what an operand that
# has no batch axis gets: one of the batch's size, one of size 1, or none.
AT_ONCE = "broadcast_all", "expand_dims", "legacy_vectorized"


def _callback(name: str, **rules: Any) -> Op:
    """`function(*arrays, results)` gives arrays of the types in `results`."""

    def batch(axis: Axis, args: Sequence[Raw], batched: list[bool], **params: Any) -> Any:
        if (method := params.get("method")) not in AT_ONCE:
            return lane_by_lane(op, axis, args, batched, **params)
        if method == "broadcast_all":
            args = axis.spread(args, batched)
        elif method == "expand_dims":
            args = [x if b else reshape(x, shape=(1, *x.shape)) for x, b in zip(args, batched)]
        outs = op(*args, **params | {"results": tuple(map(axis.of, params["results"]))})
        return outs, [True] * len(outs)

    def jvp(primals: Sequence[Raw], tangents: Sequence[Raw], **params: Any) -> Any:
        if params["results"]:
            raise NotDifferentiableError(
                "a callback has no derivative. Give the function around it one with custom_jvp or "
                "custom_vjp, or pass its arguments through stop_gradient."
            )
        return op(*primals, **params), []

    op: Op = Op(
        name,
        lambda *types, results, **_: results,
        lambda *args, function, results, **_: function(*args, results=results),
        jvp=jvp,
        batch=batch,
        multiple_results=True,
        host=True,
        **rules,
    )
    return op


callback = _callback("callback")
# It runs once for each call, step and example, in order, as a print does.
io_callback = _callback("io_callback", effect=lambda **_: Local.PRINT)


def _run_on_host(*args: Raw, body: Program) -> list[Raw]:
    def run(equation: Equation, operands: list[Raw]) -> list[Raw]:
        out = equation.primitive.eval(*operands, **equation.params)
        return out if equation.primitive.multiple_results else [out]

    return lower(body, args, run, lambda literal: literal.value)


# Runs a Program that a backend cannot. Only `passes.pairs` writes it, after every transform.
on_host: Op = Op(
    "on_host", lambda *types, body: body.out_types, _run_on_host, multiple_results=True, host=True
)
