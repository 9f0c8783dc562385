"""`callback`: Python code that needs real arrays, such as a backward rule written with NumPy."""

from ..interpreters.core import Op
from ..interpreters.lower import lower
from ..ir import Equation, Program, Raw
from .cond import lane_by_lane

callback: Op = Op(
    "callback",
    lambda *types, function, results: results,
    lambda *args, function, results: function(*args),
    batch=lambda axis, args, batched, **params: lane_by_lane(
        callback, axis, args, batched, **params
    ),
    multiple_results=True,
    host=True,
)


def _run_on_host(*args: Raw, body: Program) -> list[Raw]:
    def run(equation: Equation, operands: list[Raw]) -> list[Raw]:
        out = equation.primitive.eval(*operands, **equation.params)
        return out if equation.primitive.multiple_results else [out]

    return lower(body, args, run, lambda literal: literal.value)


# Runs a Program that a backend cannot. Only `passes.pairs` writes it, after every transform.
on_host: Op = Op(
    "on_host", lambda *types, body: body.out_types, _run_on_host, multiple_results=True, host=True
)
