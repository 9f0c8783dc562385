"""Writes the function that serves one signature of a compiled function.

It checks the arguments, runs the Program and builds the result with no loop or recursion, which is
what keeps a call to a few microseconds. Its source holds generated names only, never the user's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ... import primitives as p
from ...backends.executable import Executable
from ...interpreters.core import EVAL, Tracer, state
from ...interpreters.flags import merge, others
from ...ir import CPU, ArrayType, Dim, type_of
from ...ir.effects import axis_names
from ...pytrees.roles import leaf_roles, unrecorded_call
from ...pytrees.tree import LEAF, PyTreeDef, same_static
from ...tensors.devices import current_device
from ...tensors.dtypes import default_float, drawn_bits
from ...tensors.handle import HOST, assign, is_array, is_tensor, scalar, unwrap
from ...tensors.number import Number
from ...tensors.scope import Clock
from ...tensors.stream import current_stream
from ...tensors.tensor import Tensor
from ...tracebacks import define
from .bindings import Binding, condensed, is_unchanged
from .tracing import Argument, Traced

MISS = object()
Serve = Callable[..., Any]  # (args, kwargs), and on the call that traced it, `is_first`

_SHARED = {
    "MISS": MISS, "is_unchanged": is_unchanged, "EVAL": EVAL, "HOST": HOST,
    "Clock": Clock, "Tensor": Tensor, "Tracer": Tracer, "assign": assign, "call": p.call,
    "current_stream": current_stream, "is_array": is_array, "is_tensor": is_tensor,
    "new": object.__new__, "same": same_static, "scalar": scalar, "state": state,
    "type_of": type_of, "unwrap": unwrap,
}  # fmt: skip


class Entry(NamedTuple):
    serve: Serve
    executable: Executable | None  # None if this signature runs eagerly
    arguments: PyTreeDef
    leaves: Sequence[Argument]
    bindings: Sequence[Binding]
    traced: Traced | None = None


def _settings() -> tuple[Any, ...]:
    """What a trace has built in besides its arguments: the defaults, and the named axes' sizes."""
    axes = [trace.axis for trace in state.axes.values()] if state.axes else None  # type: ignore[attr-defined]
    return default_float(), drawn_bits(), current_device(), axes


class Writer:
    def __init__(self) -> None:
        self.lines = ["def serve(args, kwargs, is_first=False):", " traced = False"]
        self.space: dict[str, Any] = dict(_SHARED)
        self.numbers: dict[int, str] = {}
        self.sizes: dict[Dim, str] = {}

    def constant(self, value: Any) -> str:
        self.space[name := f"c{len(self.space)}"] = value
        return name

    def do(self, *statements: str) -> None:
        self.lines += [f" {statement}" for statement in statements]

    def let(self, expression: str) -> str:
        self.do(f"{(name := f'v{len(self.lines)}')} = {expression}")
        return name

    def unpack(self, expression: str, count: int) -> list[str]:
        names = [f"v{len(self.lines)}_{i}" for i in range(count)]
        self.do(f"[{', '.join(names)}] = {expression}")
        return names

    def miss_if(self, condition: str) -> None:
        self.do(f"if {condition}: return MISS")

    def miss_unless_same(self, expression: str, value: Any) -> None:
        expected = self.constant(value)
        self.miss_if(f"(x := {expression}) is not {expected} and not same(x, {expected})")

    def take_apart(self, node: str, treedef: PyTreeDef) -> list[str]:
        """Checks a container's structure, and returns the names of its leaves."""
        if treedef is LEAF:
            return [node]
        count = len(treedef.children)
        self.miss_if(f"type({node}) is not {self.constant(treedef.cls)}")
        if treedef.cls is dict and all(type(key) is str for key in treedef.static):
            self.miss_if(f"tuple({node}) != {self.constant(treedef.static)}")
            node = f"{node}.values()"
        else:
            if treedef.cls not in (list, tuple):
                children, static = self.unpack(f"{self.constant(treedef.kind.flatten)}({node})", 2)
                self.miss_unless_same(static, treedef.static)
                node = self.let(f"tuple({children})")
            self.miss_if(f"len({node}) != {count}")
        pairs = zip(self.unpack(node, count), treedef.children)
        return [leaf for name, child in pairs for leaf in self.take_apart(name, child)]

    def put_together(self, treedef: PyTreeDef, leaves: Iterator[str]) -> str:
        if treedef is LEAF:
            return next(leaves)
        items = [self.put_together(child, leaves) for child in treedef.children]
        if treedef.cls is dict:
            pairs = (f"{self.constant(key)}: {item}" for key, item in zip(treedef.static, items))
            return self.let(f"{{{', '.join(pairs)}}}")
        joined = "".join(f"{item}, " for item in items)
        if treedef.cls in (list, tuple):
            return self.let(f"[{joined}]" if treedef.cls is list else f"({joined})")
        unflatten, static = self.constant(treedef.kind.unflatten), self.constant(treedef.static)
        return self.let(f"{unflatten}({static}, [{joined}])")

    def check_array(self, value: str, type: ArrayType) -> None:
        shape = self.constant(type.shape)
        if any(isinstance(size, Dim) for size in type.shape):
            self.miss_if(f"len({value}.shape) != {len(type.shape)}")
            for axis, size in enumerate(type.shape):
                if isinstance(size, Dim) and size not in self.sizes:
                    self.sizes[size] = self.let(f"{value}.shape[{axis}]")
                    self.miss_if(f"{self.sizes[size]} == 0")
            shape = f"({''.join(f'{self.sizes.get(size, size)}, ' for size in type.shape)})"
        dtype, device = self.constant(type.dtype), self.constant(type.device)
        self.miss_if(
            f"{value}.shape != {shape} or {value}.dtype is not {dtype} and {value}.dtype != {dtype}"
        )
        self.do(
            f"if type({value}) not in HOST:" if type.device == CPU else "if True:",
            f" if type_of({value}).device != {device}: return MISS",
            f" traced = traced or isinstance({value}, Tracer)",
        )

    def check_leaf(self, node: str, leaf: Argument) -> str | None:
        """Returns the name of the raw value, if the leaf is an array."""
        if leaf.kind == "array":
            value = f"r{node}"
            self.do(
                f"if type({node}) is Tensor: {value} = {node}._value",
                f"elif is_array({node}): {value} = unwrap({node})",
                "else: return MISS",
            )
            self.check_array(value, leaf.value)
            return value
        if leaf.kind == "static":
            self.miss_unless_same(node, leaf.value)
        else:
            self.check_number(node, leaf.value)
        return None

    def check_number(self, name: str, number: Any) -> None:
        example = number.example if type(number) is Number else number
        self.miss_if(f"type({name}) is not {self.constant(type(example))}")
        self.numbers[id(number)] = name

    def number(self, x: Any) -> str:
        return self.numbers[id(x)] if type(x) is Number else self.constant(x)

    def check_call(
        self, arguments: PyTreeDef, leaves: Sequence[Argument]
    ) -> tuple[list[str], list[str]]:
        """The names of all the leaves, and of the raw values of the arrays among them."""
        self.miss_if(f"{self.constant(_settings)}() != {self.constant(_settings())}")
        nodes = self.take_apart("args", arguments.children[0])
        if arguments.children[1].children:
            nodes += self.take_apart("kwargs", arguments.children[1])
        else:
            self.miss_if("kwargs")
        return nodes, [value for pair in zip(nodes, leaves) if (value := self.check_leaf(*pair))]

    def check_bindings(self, bindings: Sequence[Binding]) -> None:
        for binding in condensed(bindings):
            read, value = self.constant(binding.read), self.constant(binding.value)
            differs = f"(x := {read}()) is not {value} and not is_unchanged(x, {value})"
            self.miss_if(f"{differs} and not is_first")  # another thread may just have changed it

    def finish(self, result: str) -> Serve:
        return define("serve", "\n".join([*self.lines, f" return {result}"]), self.space)


def serve_eagerly(
    arguments: PyTreeDef, leaves: Sequence[Argument], bindings: Sequence[Binding], run: Serve
) -> Serve:
    """For a signature that cannot be traced."""
    w = Writer()
    w.check_call(arguments, leaves)
    w.check_bindings(bindings)
    return w.finish(f"{w.constant(run)}(args, kwargs)")


def serve_traced(
    traced: Traced, bindings: Sequence[Binding], callee: Any, symbols: Sequence[Dim]
) -> Serve:
    w = Writer()
    nodes, arrays = w.check_call(traced.arguments, traced.leaves)
    w.check_bindings(bindings)
    for handle, value in traced.peeked.items():
        w.miss_if(f"{w.constant(handle)}._value is not {w.constant(value)}")
    if any(leaf_roles(traced.results.treedef)):  # it returns a module: a functional training step
        w.space["call"] = unrecorded_call
    targets = [nodes[t] if type(t) is int else w.constant(t) for t in traced.writes]
    if targets:  # the trace is right only if no handle that it writes goes by two names
        known = {node for node, leaf in zip(nodes, traced.leaves) if leaf.kind == "array"}
        outer = {f.source for f in traced.feeds if f.kind == "handle"}
        outer.update(t for t in traced.writes if type(t) is not int)
        ids = w.let(f"[*map(id, [{', '.join([*known, *map(w.constant, outer)])}])]")
        w.miss_if(
            f"len(set({ids})) < len({ids}) and any({ids}.count(id(t)) > 1 for t in "
            f"[{', '.join(targets)}])"
        )
    for result, function, operands in traced.steps:
        name = w.let("None")
        w.do(f"try: {name} = {w.constant(function)}({', '.join(map(w.number, operands))})")
        w.do("except Exception: pass")  # a new trace then meets it, inside the function's handlers
        w.check_number(name, result)

    hidden = []
    for kind, source, expected in traced.feeds:
        if kind == "handle":
            hidden.append(w.let(f"{w.constant(source)}._value"))
            w.check_array(hidden[-1], expected)
        elif kind == "number":
            hidden.append(f"scalar({w.number(source)}, {w.constant(expected.dtype)})")
        else:
            hidden.append(kind)
    if traced.draws:
        w.do(
            "stream = current_stream()",
            f"key, position = stream.key(), stream.position(stream.reserve({traced.draws}))",
            "traced = traced or isinstance(key, Tracer)",
        )
    inputs = "".join(f"{x}, " for x in [*map(w.constant, traced.constants), *arrays, *hidden])
    sizes = "".join(f"({w.constant(str(size))}, {w.sizes[size]}), " for size in symbols)
    bound = f"call({inputs}callee={w.constant(callee)}{f', sizes=({sizes})' * bool(sizes)})"
    if not sizes and not axis_names(traced.program.effects):
        direct = f"{w.constant(callee)}.run({inputs})"
        bound = f"{bound} if traced or state.dynamic is not EVAL else {direct}"
    outs = w.unpack(bound, len(traced.program.outputs))

    results, handles = traced.results, []
    for target, value in zip(targets, outs[len(results.values) :]):
        w.do(f"if is_tensor({target}): assign({target}, {value})")
    w.do("now = Clock.now")
    for value in outs[: len(results.values)]:
        handles.append(x := w.let("new(Tensor)"))
        w.do(f"{x}._value, {x}._born, {x}._leaf = {value}, now, None")
    rest = [
        w.let(f"{w.constant(x.evaluate)}(dict(({sizes})))") if type(x) is Dim else w.number(x)
        for x in others(results.selected, results.leaves)
    ]
    return w.finish(w.put_together(results.treedef, iter(merge(results.selected, handles, rest))))
