"""A function that is only data: what `export` makes, and `load` reads."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from ... import passes
from ... import primitives as p
from ...backends import executable
from ...errors import FormatError, warn
from ...interpreters.eval import eval_program
from ...ir import ArrayType, Dim, Program, Raw, Size, symbol, type_of
from ...ir.serial import container
from ...ir.serial.storage import Data, chunks_of, expect
from ...ir.types import INTEGERS, is_float
from ...pytrees.tree import same_static
from ...tensors.handle import is_array, is_tensor, scalar_kind, tensor_of, unwrap, wrap
from ...tensors.number import Number, stand_in
from ...tensors.stream import current_stream
from ...tracebacks import entry_point
from ..compile.function import CompiledFunction
from .contents import Contents, example_sizes
from .trees import MissingClass, collect

Path = str | os.PathLike[str]


class Exported:
    """Call it like the function that it came from, under any transform. It runs compiled."""

    def __init__(
        self, header: Any, data: Data, classes: Collection[type], backend: str | None = None
    ) -> None:
        self._header, self._data, self._classes = header, data, classes
        self._examples = example_sizes(header)
        self._symbols = {name: symbol(name) for name in self._examples}
        self._contents = contents = Contents(header, data, self._symbols, classes)
        contents.check_symbols(self._symbols)
        self.__name__ = contents.name
        positional, keywords = contents.arguments.children
        self._roots = [*zip(contents.parameters, positional.children)]
        self._roots += zip(keywords.static, keywords.children)
        self._constants: dict[int, Raw] = {}
        self._compile(backend)

    def _compile(self, backend: str | None) -> None:
        def flat(*leaves: Any) -> Any:
            return self._apply(leaves)

        flat.__name__ = self.__name__
        dims = {
            i: {axis: repr(n) for axis, n in enumerate(t.shape) if type(n) is Dim}
            for i, t in enumerate(self._contents.array_types)
        }
        # The arrays go first, so that a tensor in a number's place leaves their positions alone.
        kinds = [kind for kind, _ in self._contents.leaves]
        self._order = [i for k in ("array", "number") for i, kind in enumerate(kinds) if kind == k]
        self._compiled = CompiledFunction(
            flat, backend=backend, fullgraph=True, dynamic_dims=dims, exact=self._contents.exact
        )

    @property
    def program(self) -> Program:
        """The Program that was saved."""
        return self._contents.program

    @property
    def backend(self) -> str | None:
        """What served the last call, as for a compiled function."""
        return self._compiled.backend

    @property
    def reason(self) -> str:
        """Why the last call ran on its backend."""
        return self._compiled.reason

    def wait(self, timeout: float | None = None) -> bool:
        """As for a compiled function: blocks until the backend is settled."""
        return self._compiled.wait(timeout)

    def __repr__(self) -> str:
        return f"<exported {self.__name__}({', '.join(name for name, _ in self._roots)})>"

    @entry_point
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        names, count = [name for name, _ in self._roots], len(self._contents.parameters)
        if len(args) > count or kwargs.keys() != set(names[len(args) :]):
            raise TypeError(
                f"{self!r} takes exactly these arguments, but got {len(args)} by position and "
                f"{list(kwargs)} by name"
            )
        leaves: list[Any] = []
        for (name, treedef), tree in zip(
            self._roots, [*args, *map(kwargs.get, names[len(args) :])]
        ):
            collect(treedef, tree, name, leaves)
        sizes: dict[str, Size] = {}
        accepted = [self._accept(i, leaf, sizes) for i, leaf in enumerate(leaves)]
        return self._compiled(*[accepted[i] for i in self._order])

    def _accept(self, i: int, leaf: Any, sizes: dict[str, Size]) -> Any:
        """The leaf as the Program takes it, or an error."""
        kind, wanted = self._contents.leaves[i]
        if kind == "static":
            if type(leaf) is Number and same_static(leaf.example, wanted):
                leaf.specialize()
            if same_static(leaf, wanted):
                return leaf
            expected = f"{wanted!r:.100}, as at the export, since the function uses it in Python"
        elif kind == "number":
            if (number := _as_number(leaf, wanted)) is not None:
                return number
            expected = f"one {wanted.__name__}"
        else:
            if not wanted.shape and _fits(scalar_kind(leaf), _kind_of(wanted.dtype)):
                return wrap(unwrap(leaf, wanted.dtype))
            if is_array(leaf):
                leaf = tensor_of(leaf)
                if leaf.dtype == wanted.dtype and _bind(wanted.shape, leaf._shape, sizes):
                    return leaf
            known = ", ".join(f"{name}={size}" for name, size in sizes.items())
            dynamic = f" ({known or 'each size at least 1'})" * (Dim in map(type, wanted.shape))
            expected = f"{wanted}{dynamic}"
        path = [path for name, treedef in self._roots for path in treedef.paths(name)][i]
        found = type_of(unwrap(leaf)) if is_array(leaf) else f"{leaf!r:.100}"
        error = TypeError if kind != "static" else ValueError
        raise error(f"{self!r}: {path} must be {expected}, but is {found}")

    def _apply(self, leaves: Sequence[Any]) -> Any:
        contents = self._contents
        slots: list[Any] = [None] * len(contents.leaves)
        sizes: dict[str, Size] = {}
        for i, leaf in zip(self._order, leaves):
            slots[i] = leaf
            if contents.leaves[i][0] == "array":
                _bind(contents.leaves[i][1].shape, leaf._shape, sizes)
        if any(not (type(n) is Dim and repr(n) == name) for name, n in sizes.items()):
            contents = Contents(self._header, self._data, sizes, self._classes)

        def read(kind: str, which: Any) -> Any:
            return slots[which] if kind in ("leaf", "number") else which

        for function, kind, operands in contents.steps:
            slots.append(_as_number(result := function(*[read(*x) for x in operands]), kind))
            if slots[-1] is None:
                raise ValueError(
                    f"{self!r}: {function.__name__} gives {result!r} for these numbers, where the "
                    f"examples gave one {kind.__name__}"
                )
        stream = current_stream()
        first_draw = stream.reserve(contents.draws) if contents.draws else 0

        def operand(i: int, kind: str, which: Any, wanted: ArrayType) -> Raw:
            if kind == "constant":
                if i not in self._constants:  # so that it goes to a GPU only once
                    self._constants[i] = p.transfer.eval(which, wanted.device)
                return self._constants[i]
            if kind in ("key", "position"):
                return stream.key() if kind == "key" else stream.position(first_draw)
            return unwrap(read(kind, which), wanted.dtype)

        inputs = enumerate(zip(contents.inputs, contents.program.in_types))
        outs = eval_program(contents.program, [operand(i, *x, t) for i, (x, t) in inputs])
        results = [
            wrap(outs[i]) if k == "output" else stand_in(read(k, i)) for k, i in contents.outputs
        ]
        return contents.results.unflatten(results)

    def _optimized(self) -> tuple[Program, bool]:
        """What a call with arguments like the examples hands to a backend, and if it is exact."""

        def placeholder(i: int) -> Any:
            kind, wanted = self._contents.leaves[i]
            if kind == "number":
                return self._contents.examples[i]
            shape = [n.evaluate(self._examples) if type(n) is Dim else n for n in wanted.shape]
            zeros = np.broadcast_to(np.zeros((), wanted.dtype), shape)
            return wrap(p.transfer.eval(zeros, wanted.device))

        leaves = tuple(map(placeholder, self._order))
        target = self._compiled._make_entry(leaves, {}).executable
        assert target
        return passes.optimize(target.program, target.exact), target.exact

    @entry_point
    def save(self, path: Path, *, artifact: bool = False) -> None:
        """Writes one file, atomically. `artifact` waits for MAX, and adds its machine code."""
        header, chunks = self._header | {"artifact": None}, chunks_of(self._data)
        if artifact:
            program, exact = self._optimized()
            plan = executable.compiled_plan(program, self.__name__, exact)
            chunks.append(memoryview(plan.bundle(self._examples)))
            header["artifact"] = [plan.key, len(chunks[-1])]
        container.write(path, header, chunks)


def _kind_of(dtype: np.dtype) -> type:
    if dtype.kind == "c":
        return complex
    return float if is_float(dtype) else int if dtype in INTEGERS else bool


def _fits(found: type | None, wanted: type) -> bool:
    return found is wanted or (found, wanted) in ((int, float), (int, complex), (float, complex))


def _as_number(x: Any, wanted: type) -> Any:
    """A number or a scalar tensor of the wanted kind, or None. An int will do for a float."""
    if is_array(x):
        x = tensor_of(x)
    found = (None if x._shape else _kind_of(x.dtype)) if is_tensor(x) else scalar_kind(x)
    return x if found is wanted else x * wanted(1) if _fits(found, wanted) else None


def _bind(pattern: Sequence[Size], shape: Sequence[Size], sizes: dict[str, Size]) -> bool:
    """Whether the shape fits, with each dynamic size as in `sizes` or else added to it."""
    return len(pattern) == len(shape) and all(
        n != 0 and sizes.setdefault(repr(want), n) == n if type(want) is Dim else n == want
        for want, n in zip(pattern, shape)
    )


@entry_point
def load(
    path: Path,
    *,
    types: Iterable[type] = (),
    backend: str | None = None,
    trust_artifact: bool = False,
) -> Exported:
    """The function that `export(...).save(path)` wrote. A bad file raises `FormatError`.

    `types` are the dataclasses and registered containers among its arguments and results. Nothing
    in the file is executed, unless `trust_artifact` lets MAX run the machine code saved with it.
    """
    try:
        header, data = container.read(path)
        example_sizes(header)
        key, artifact = None, b""
        if (stored := header.get("artifact")) is not None:
            expect(type(stored) is list and [*map(type, stored)] == [str, int], "a bad artifact")
            expect(0 < stored[1] <= len(data), "an artifact that runs past its end")
            key, artifact, data = stored[0], data[-stored[1] :].tobytes(), data[: -stored[1]]
        function = Exported(header, data, list(types), backend)
    except FormatError as error:
        raise FormatError(f"load: cannot read {os.fspath(path)}: {error}") from None
    except MissingClass as error:
        raise TypeError(
            f"load: the function in {os.fspath(path)} takes or returns a {error.args[0]!r:.100}; "
            "pass that class, once, in types=[...]"
        ) from None
    if trust_artifact:
        from ...backends.max import prepare

        program, exact = function._optimized()
        if key and (plan := prepare(program, exact=exact)).key == key:
            plan.adopt(artifact)
            function._compile(backend or "max")
        else:
            why = "one for another processor, Nabla or MAX" if key else "none"
            warn(f"load: the artifact of {os.fspath(path)} cannot be used: the file has {why}")
    return function
