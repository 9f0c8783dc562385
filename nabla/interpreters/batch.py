"""Batching: each value stands for a whole batch, whose axis is always the first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..errors import ConcretizationError
from ..ir import ArrayType, Program, Raw, Size, type_of
from .basics import repeat
from .core import Op, Trace, Tracer, state
from .eval import eval_program
from .flags import Flags, union
from .stage import FlatFunction, stage_closed


class Axis(NamedTuple):
    size: Size
    name: str | None = None

    def of(self, type: ArrayType, batched: bool = True) -> ArrayType:
        return type.with_shape((self.size, *type.shape)) if batched else type

    def spread(self, values: Sequence[Raw], batched: Flags, wanted: Flags = ()) -> list[Raw]:
        """Gives the axis to the values that lack it: all of them, or those in `wanted`."""
        triples = zip(values, batched, wanted or [True] * len(values))
        return [repeat(x, self.size) if w and not b else x for x, b, w in triples]


class BatchTracer(Tracer):
    __slots__ = ("source", "value")

    def __init__(self, trace: BatchTrace, value: Raw, source: int) -> None:
        self.trace, self.value, self.source = trace, value, source
        self.shape, self.dtype = value.shape[1:], value.dtype

    @property
    def type(self) -> ArrayType:
        return type_of(self.value).with_shape(self.shape)

    def concrete(self, use: str) -> Raw:
        names = self.trace.input_names()[self.source : self.source + 1]
        raise ConcretizationError(
            f"{use} needs one value, but under {self.trace.name} this tensor ({self.type}) has one "
            f"for each example{''.join(f'; it comes from the argument {n}' for n in names)}. To "
            "branch on it use nb.where or nb.cond, and to see it use nb.debug.print."
        )


class BatchTrace(Trace):
    def __init__(self, axis: Axis, name: str = "vmap") -> None:
        super().__init__(name)
        self.axis = axis
        self.input_names: Callable[[], Sequence[str]] = list

    def pack(self, values: Sequence[Raw], batched: Flags) -> list[Raw]:
        return [BatchTracer(self, x, i) if batched[i] else x for i, x in enumerate(values)]

    def unpack(self, values: Sequence[Raw]) -> tuple[list[Raw], list[bool]]:
        batched = [type(x) is BatchTracer and x.trace is self for x in values]
        return [x.value if b else x for x, b in zip(values, batched)], batched

    def process(self, primitive: Op, args: Sequence[Raw], params: dict[str, Any]) -> Any:
        values, batched = self.unpack(args)
        source = args[batched.index(True)].source if True in batched else -1
        out = primitive.batch(self.axis, values, batched, **params)
        if primitive.multiple_results:
            return [BatchTracer(self, x, source) if b else x for x, b in zip(*out)]
        return BatchTracer(self, out, source)

    def __enter__(self) -> BatchTrace:
        self.outer_axes = state.axes
        if self.axis.name is not None:
            state.axes = {**state.axes, self.axis.name: self}
        return self

    def __exit__(self, *_: object) -> None:
        self.alive, state.axes = False, self.outer_axes


def batch(
    fun: FlatFunction, axis: Axis, args: Sequence[Raw], batched: Flags
) -> tuple[list[Raw], list[bool]]:
    with BatchTrace(axis) as trace:
        return trace.unpack(fun(*trace.pack(args, batched)))


def batch_program(
    program: Program, axis: Axis, batched: Flags, force: Flags = ()
) -> tuple[Program, list[bool]]:
    """The Program over a batch, and which outputs have the axis; those in `force` always do."""
    returned = [*force, *[False] * (len(program.outputs) - len(force))]

    def over_batch(*args: Raw) -> list[Raw]:
        outs, has_axis = batch(lambda *xs: eval_program(program, xs), axis, args, batched)
        returned[:] = union(returned, has_axis)
        return axis.spread(outs, has_axis, returned)

    return stage_closed(over_batch, list(map(axis.of, program.in_types, batched))), returned
