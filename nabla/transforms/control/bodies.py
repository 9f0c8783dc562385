"""Stages the functions that a branch, a loop or `checkpoint` holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...interpreters.flags import chosen, merge, others
from ...interpreters.stage import StageTrace
from ...ir import ArrayType, Program, Raw, Var, type_of
from ...pytrees.flat import Flat
from ...pytrees.roles import seal
from ...tensors.dtypes import DType
from ...tensors.handle import unwrap, wrap
from ...tensors.scope import Scope
from ...tensors.stream import LaneStream
from ..boundary import parameter_names

INDEX = ArrayType((), DType.int64)


class Staged(NamedTuple):
    program: Program  # takes the captured values first
    captured: list[Raw]
    counts_steps: bool = False  # whether it takes the step's number as a last input


def is_operand(leaf: Any) -> bool:
    """Whether a body gets a leaf as a tensor. A frame goes in as it is, with its column names."""
    return hasattr(type(leaf), "__dlpack__")


def stage_body(
    name: str,
    fun: Callable[..., Any],
    args: Flat,
    read: Callable[[Any], Sequence[Raw]],
    types: Sequence[ArrayType] | None = None,
    loop: bool = False,
) -> Staged:
    """Stages `fun` on a tuple like `args`; `read` takes the raw results from what it returns."""
    steps: list[Raw] = []

    def step_number() -> Raw:
        steps[:] = steps or [trace.new_input(INDEX)]
        return steps[0]

    def paths() -> list[str]:
        parts = zip(args.treedef.children, parameter_names(fun, len(args.treedef.children)))
        return chosen(args.selected, [path for part, root in parts for path in part.paths(root)])

    stream = LaneStream(step_number) if loop else None
    with StageTrace(name) as trace, Scope(name, stream, defers=True):
        trace.input_names = paths
        inputs = [trace.new_input(t) for t in (args.types if types is None else types)]
        leaves = merge(args.selected, map(wrap, inputs), others(args.selected, args.leaves))
        seal(args.treedef, leaves)
        program, captured = trace.finish(read(fun(*args.treedef.unflatten(leaves))))
    return Staged(program.pruned(), captured, bool(steps))


def share_captured(parts: Sequence[Staged]) -> tuple[list[Program], list[Raw]]:
    """The Programs, each taking what any of them captured."""
    everything = {id(x): x for part in parts for x in part.captured}
    programs = []
    for program, captured, _ in parts:
        own = dict(zip(map(id, captured), program.inputs))
        inputs = [own.get(key) or Var(type_of(x)) for key, x in everything.items()]
        programs.append(
            Program(inputs + program.inputs[len(captured) :], program.equations, program.outputs)
        )
    return programs, list(everything.values())


def as_scalar(name: str, what: str, x: Any) -> Raw:
    value = unwrap(x)
    if value.shape:
        raise ValueError(
            f"{name}: {what} must be a scalar, but has shape {value.shape}; reduce it with any or "
            "all, or use where"
        )
    return value
