"""Traces a Python function into a Program, with all that it takes to call that Program again.

Besides the arrays among the arguments, the Program has an input for each thing that may change
between calls: a captured tensor, a Python number, and the position in the random stream.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ... import primitives as p
from ...errors import PACKAGE, raised
from ...interpreters.stage import StageTrace
from ...ir import ArrayType, Program, Raw, Specialize, symbol, type_of
from ...pytrees.flat import Flat
from ...pytrees.tree import PyTreeDef, tree_flatten
from ...tensors.dtypes import DType
from ...tensors.handle import is_array, scalar_kind, unwrap, wrap
from ...tensors.number import Number, size_behind
from ...tensors.scope import Scope, scopes
from ...tensors.stream import Stream
from ...tensors.tensor import Tensor
from ...tracebacks import entry_point
from ..boundary import argument_paths, label
from .dynamic import DynamicDims


class Feed(NamedTuple):
    """What fills one hidden input: kind "handle", "number", "key" or "position"."""

    kind: str
    source: Any  # the Tensor, or the Number
    type: ArrayType


class Arithmetic(NamedTuple):
    """One step of arithmetic among Python numbers."""

    result: Number
    function: Callable[..., Any]
    operands: tuple[Any, ...]


class InputStream(Stream):
    def __init__(self, capture: Capture) -> None:
        self.capture = capture

    def key(self) -> Raw:
        return self.capture.feed("key", None, ArrayType((2,), DType.uint32))

    def position(self, slot: int) -> Raw:
        start = self.capture.feed("position", None, ArrayType((), DType.int64))
        return p.add(start, super().position(slot))


class Capture(Scope):
    """The scope of a function that is being compiled: it turns what is outside into inputs."""

    stream: InputStream

    def __init__(self, trace: StageTrace, exact: bool) -> None:
        super().__init__(trace.name, InputStream(self))
        self.trace = trace
        self.feeds: dict[Any, tuple[Feed, Raw]] = {}
        self.written: dict[Tensor, Raw] = {}
        self.peeked: dict[Tensor, Raw] = {}
        self.updated: list[Tensor] = []  # the left sides of `-=` and the like under `no_grad`
        self.steps: dict[Any, Arithmetic] = {}
        self.exact = exact
        # Python asks a stand-in nothing for `type(n)` or `flag is True`, so `outside` reports them.
        self.typed: set[Any] = set()  # the sources of the stand-ins that went to `type`
        self.uses_is = False

    def feed(self, kind: str, source: Any, type: ArrayType) -> Raw:
        key = kind, id(source), type
        if key not in self.feeds:
            self.require_alive()
            self.feeds[key] = Feed(kind, source, type), self.trace.new_input(type)
        return self.feeds[key][1]

    def require_alive(self) -> None:
        if not self.trace.alive:
            raise self.trace.escaped()

    def make_exact(self, name: str) -> None:
        """A function with `exact=True` joins the Program, which is then exact as a whole."""
        if not (self.exact or self.trace.alive):
            raise RuntimeError(
                f"{name} has exact=True, but a custom derivative rule calls it after {self.name} "
                "was traced without it; give that function exact=True too"
            )
        self.exact = True

    def read(self, handle: Tensor) -> Raw:
        if handle in self.written:
            return self.written[handle]
        return self.feed("handle", handle, type_of(handle._value))

    def peek(self, handle: Tensor) -> Raw:
        """The value itself, which the trace then depends on."""
        if handle in self.written:
            return self.written[handle]
        return self.peeked.setdefault(handle, handle._value)

    def write(self, handle: Tensor, value: Raw) -> None:
        self.written[handle] = value

    def number(self, number: Number, dtype: np.dtype) -> Raw:
        return self.feed("number", number, ArrayType((), dtype))

    def derive(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Number:
        key = function, *(id(x) if type(x) is Number else (type(x), repr(x)) for x in operands)
        if key not in self.steps:
            self.require_alive()
            numbers = [x for x in operands if type(x) is Number]
            sources = frozenset().union(*(x.sources for x in numbers))
            try:
                example = function(*(x.example if type(x) is Number else x for x in operands))
            except Exception:  # which the function may catch, though only for these values
                raise Specialize(sources) from None
            if not scalar_kind(example):
                raise Specialize(sources)
            self.steps[key] = Arithmetic(Number(self, example, sources), function, operands)
        return self.steps[key].result

    def __enter__(self) -> Capture:
        self.outer_capture, scopes.capture = scopes.capture, self
        self.outer_requests, raised.requests = raised.requests, []
        return super().__enter__()

    def __exit__(self, *_: object) -> None:
        scopes.capture, raised.requests = self.outer_capture, self.outer_requests
        super().__exit__()

    def require_faithful(self) -> None:
        """Raises if the stand-ins may have led the function where real values would not."""
        for request in raised.requests or ():
            catcher = request.__traceback__ and request.__traceback__.tb_frame.f_code
            # Code that names the error means to tell a traced value from another.
            if catcher and not catcher.co_filename.startswith(PACKAGE):
                if type(request).__name__ not in catcher.co_names:
                    raise request
        flags = [s.result for s in self.steps.values() if type(s.result.example) is bool]
        if needed := self.typed.union(*(x.sources for x in flags if self.uses_is)):
            raise Specialize(needed)


class Argument(NamedTuple):
    """A leaf of the arguments: an "array" of a type, a run-time "number", or a "static" value."""

    kind: str
    value: Any


@dataclass
class Traced:
    """The Program takes the constants, the array arguments and the feeds, in that order. It gives
    the arrays among the results, and then the new values of the handles in `writes`."""

    program: Program
    constants: list[Raw]
    arguments: PyTreeDef  # of (args, kwargs)
    leaves: list[Argument]
    feeds: list[Feed]
    steps: list[Arithmetic]
    results: Flat  # a leaf that is not selected is a Number, or is returned as it is
    writes: list[Tensor | int]  # a captured handle, or the position of an argument's leaf
    peeked: dict[Tensor, Raw]
    draws: int  # how far one call advances the random stream
    updated: Sequence[int] = ()  # the positions of the leaves that are in `Capture.updated`
    exact: bool = False


def classify(
    leaves: Sequence[Any], static: Collection[Any], dynamic_dims: DynamicDims | None, name: str
) -> list[Argument]:
    """`static` holds the positions of leaves, and the names of symbols, that are not to vary."""
    result, arrays = [], []
    for i, leaf in enumerate(leaves):
        if is_array(leaf) and i not in static:
            arrays.append(i)
            result.append(Argument("array", type_of(unwrap(leaf))))
        else:
            varies = scalar_kind(leaf) in (int, float, complex) and i not in static
            result.append(Argument("number" if varies else "static", leaf))
    sizes: dict[str, int] = {}
    for position, axes in (dynamic_dims or {}).items():
        if not 0 <= position < len(arrays):
            raise ValueError(
                f"{name}: dynamic_dims names array {position}, but there are {len(arrays)}"
            )
        found = result[arrays[position]].value
        shape = list(found.shape)
        for axis, size in axes.items():
            if not -len(shape) <= axis < len(shape):
                raise ValueError(
                    f"{name}: dynamic_dims names axis {axis} of array {position}, {found}"
                )
            if sizes.setdefault(size, found.shape[axis]) != found.shape[axis]:
                raise ValueError(
                    f"{name}: the dynamic size {size!r} is both {sizes[size]} and "
                    f"{found.shape[axis]}"
                )
            if size not in static and found.shape[axis] > 0:
                shape[axis] = symbol(size)
        result[arrays[position]] = Argument("array", found.with_shape(tuple(shape)))
    return result


def trace_function(
    fun: Callable[..., Any],
    arguments: PyTreeDef,
    leaves: Sequence[Argument],
    name: str,
    exact: bool = False,
) -> Traced:
    """Raises `Specialize` with the leaves' positions, or the symbols, whose values it needs."""
    with StageTrace(name) as trace, Capture(trace, exact) as capture:
        trace.input_names = lambda: [
            path
            for path, leaf in zip(argument_paths(fun, *arguments.children), leaves)
            if leaf.kind == "array"
        ]
        given = {
            i: trace.new_input(leaf.value) for i, leaf in enumerate(leaves) if leaf.kind == "array"
        }
        leaves = [
            Argument("number", Number(capture, leaf.value, frozenset([i])))
            if leaf.kind == "number"
            else leaf
            for i, leaf in enumerate(leaves)
        ]
        items = [wrap(given[i]) if i in given else leaf.value for i, leaf in enumerate(leaves)]
        args, kwargs = arguments.unflatten(items)
        results = Flat(fun(*args, **kwargs), is_array)
        capture.require_faithful()
        results.leaves = [*map(size_behind, results.leaves)]
        writes: dict[Any, Raw] = {
            i: items[i]._value for i in given if items[i]._value is not given[i]
        }
        writes |= capture.written
        program, constants = trace.finish(results.values + list(writes.values()))
    feeds, steps = [feed for feed, _ in capture.feeds.values()], list(capture.steps.values())
    updated = set(map(id, capture.updated))
    return Traced(
        program.pruned(),
        constants,
        arguments,
        leaves,
        feeds,
        steps,
        results,
        list(writes),
        capture.peeked,
        capture.stream.count,
        [i for i in given if id(items[i]) in updated],
        capture.exact,
    )


@entry_point
def trace(fun: Callable[..., Any], *args: Any, **kwargs: Any) -> Program:
    """The Program that `fun` runs for arguments like these. Print it to read it.

    Python numbers count as constants. Captured arrays appear as further inputs.
    """
    name = label("trace", fun)
    leaves, arguments = tree_flatten((args, kwargs))
    numbers = {i for i, leaf in enumerate(leaves) if not is_array(leaf)}
    return trace_function(fun, arguments, classify(leaves, numbers, None, name), name).program
