"""Replays a Program. Under a trace this transforms it; under none it computes."""

from collections.abc import Sequence
from typing import Any

from ..ir import Program, Raw, Var
from .core import state


def eval_program(program: Program, args: Sequence[Raw]) -> list[Raw]:
    env: dict[Any, Raw] = dict(zip(program.inputs, args, strict=True))
    outer_line = state.line
    try:
        equation: Any
        for equation, dying in zip(program.equations, program.last_uses):
            primitive, inputs, outputs, params, state.line = equation
            out = primitive(*[env[a] if type(a) is Var else a.value for a in inputs], **params)
            if primitive.multiple_results:
                env.update(zip(outputs, out))
            else:
                env[outputs[0]] = out
            for v in dying:
                del env[v]
    finally:
        state.line = outer_line
    return [env[a] if isinstance(a, Var) else a.value for a in program.outputs]
