"""What a file says about a function, checked to be consistent before anything acts on it."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ...errors import FormatError
from ...ir import ArrayType, Dim, Size, Specialize, type_of
from ...ir.serial.storage import Data, expect, listed, pick
from ...ir.specialize import symbol_places
from ...tensors.handle import scalar_kind
from .rules import RuleDecoder
from .trees import MissingClass, TreeDecoder

UNARY = ("abs", "neg", "pos")
BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and_", "or_")
OPERATORS = (*UNARY, *BINARY, "eq", "ne", "lt", "le", "gt", "ge")
_KINDS = {"bool": bool, "int": int, "float": float, "complex": complex}
_STREAM = {
    "key": ArrayType((2,), np.dtype("uint32")),
    "position": ArrayType((), np.dtype("int64")),
}
_MAX_SYMBOLS = 32
_MAX_NAME = 1000


def example_sizes(header: Any) -> dict[str, int]:
    """The dynamic sizes, and what each was at the export."""
    sizes = header.get("sizes") if type(header) is dict else None
    expect(type(sizes) is dict and len(sizes) <= _MAX_SYMBOLS, "no table of at most 32 sizes")
    for name, size in sizes.items():  # type: ignore[union-attr]
        plain = name.isascii() and name.isidentifier() and len(name) <= _MAX_NAME
        expect(plain and type(size) is int and 0 < size < 1 << 60, "an impossible dynamic size")
    return sizes  # type: ignore[return-value]


class Contents:
    """The header that `writing.py` describes, read with these values for its dynamic sizes."""

    def __init__(
        self, header: Any, data: Data, sizes: Mapping[str, Size], classes: Collection[type]
    ) -> None:
        try:
            self._read(header, RuleDecoder(header, data, sizes), classes)
        except (FormatError, MissingClass, MemoryError):
            raise
        except (Exception, Specialize) as error:  # a wrong kind of JSON, or a type rule's refusal
            raise FormatError(f"it is not a valid Program: {error!r:.300}") from None

    def _read(self, header: Any, decoder: RuleDecoder, classes: Collection[type]) -> None:
        self._decoder, trees = decoder, TreeDecoder(decoder, classes)
        self.program = decoder.check(decoder.program(header["program"]))
        self.arguments, self.results = map(trees.tree, (header["arguments"], header["results"]))
        self.name, self.draws = header["name"], header["draws"]
        self.exact = header.get("exact", False)
        expect(type(self.exact) is bool, "an `exact` that is not true or false")
        self.parameters = listed(header["parameters"])
        positional, keywords = self.arguments.children
        expect((positional.cls, keywords.cls) == (tuple, dict), "arguments that are not a call's")
        expect(len(self.parameters) == len(positional.children), "unnamed arguments")
        names = [self.name, *self.parameters, *keywords.static]
        expect(all(type(x) is str and len(x) <= _MAX_NAME for x in names), "a name that is no name")
        expect(type(self.draws) is int and 0 <= self.draws < 1 << 32, "a bad count of draws")

        self.examples: dict[int, Any] = {}  # of the numbers, by position
        self.leaves = [self._leaf(i, *leaf) for i, leaf in enumerate(listed(header["leaves"]))]
        expect(len(self.leaves) == self.arguments.num_leaves, "the wrong number of leaves")
        self._is_number = [kind == "number" for kind, _ in self.leaves]
        self.steps = []
        for name, kind, operands in listed(header["steps"]):
            arity = 1 if name in UNARY else 2
            expect(name in OPERATORS and len(listed(operands)) == arity, "unknown arithmetic")
            sources = [self._source(sort, item, numeric=True) for sort, item in operands]
            self.steps.append((getattr(operator, name), _KINDS[kind], sources))
            self._is_number.append(True)

        pairs = zip(listed(header["inputs"]), self.program.in_types, strict=True)
        self.inputs = [self._input(kind, which, wanted) for (kind, which), wanted in pairs]
        expect(self.draws or _STREAM.keys().isdisjoint(k for k, _ in self.inputs), "a stale key")
        self.outputs = [self._output(*output) for output in listed(header["outputs"])]
        expect(len(self.outputs) == self.results.num_leaves, "the wrong number of results")

    @property
    def array_types(self) -> list[ArrayType]:
        return [value for kind, value in self.leaves if kind == "array"]

    def check_symbols(self, names: Collection[str]) -> None:
        """With the sizes left symbolic: each must be an axis of an argument, and the only such."""
        found = symbol_places(self.array_types)
        dims = {repr(n) for t in self.array_types for n in t.shape if type(n) is Dim}
        expect(set(found) == set(names) == dims, "a dynamic size that no argument gives")

    def _leaf(self, i: int, kind: Any, item: Any) -> tuple[str, Any]:
        if kind == "array":
            return kind, pick(self._decoder.types, item)
        if kind == "number":
            self.examples[i] = example = self._plain(item)
            expect(scalar_kind(example) and type(example) is not Dim, "a number that is none")
            return kind, scalar_kind(example)
        expect(kind == "static", "an unknown kind of argument")
        return kind, self._plain(item)

    def _plain(self, item: Any) -> Any:
        value = self._decoder.value(item)
        simple = value is None or type(value) in (bool, int, float, complex, str, Dim)
        expect(simple or isinstance(value, (np.dtype, np.generic)), "a leaf that is not plain data")
        return value

    def _source(self, kind: Any, item: Any, numeric: bool = False) -> tuple[str, Any]:
        if kind == "number":
            expect(pick(self._is_number, item), "an argument that is used as a number, but is none")
            return kind, item
        value = self._plain(item)
        is_number = type(value) in (bool, int, float, complex) or isinstance(value, np.generic)
        expect(kind == "value" and (is_number or not numeric), "an unknown kind of value")
        return kind, value

    def _input(self, kind: Any, which: Any, wanted: ArrayType) -> tuple[str, Any]:
        if kind == "constant":
            found = type_of(which := pick(self._decoder.arrays, which))
        elif kind == "leaf":
            sort, found = pick(self.leaves, which)
            expect(sort == "array", "an argument that is used as an array, but is none")
        elif kind == "number":
            self._source(kind, which)
            found = wanted.with_shape(())
        else:
            found = _STREAM[kind]
        expect(found.matches(wanted), "an input of the wrong type")
        return kind, which

    def _output(self, kind: Any, item: Any) -> tuple[str, Any]:
        if kind != "output":
            return self._source(kind, item)
        pick(self.program.outputs, item)
        return kind, item
