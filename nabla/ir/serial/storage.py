"""Programs as JSON, with their types and arrays in tables.

A Program is `[input types, equations, outputs]`, and an equation `[primitive, operands, result
types, parameters]`. Variables are numbered as they are defined, and the operand `~i` is array `i`.
In a value, a list stands for a tuple, and `{tag: content}` for whatever JSON lacks. A sub-Program
is written out at each use, so that the work of reading is bounded by the length of the text.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import FormatError
from ..dims import Dim, Size, polynomial
from ..kinds import MAX_TERMS, is_shape
from ..primitive import Primitive
from ..program import Atom, Equation, Literal, Program, Var
from ..types import BY_NAME, DTYPES, ArrayType, Device, DeviceArray, Raw

MAX_NESTING = 64
_MAX_DEGREE = 16
_ALIGNMENT = 64

# The arrays' bytes: in one block as a file has them, or each where it lies, which spares a copy.
Data = np.ndarray | list[np.ndarray]


class Unstorable(TypeError):
    """The format has no way to write this."""


def expect(condition: object, what: str) -> None:
    if not condition:
        raise FormatError(f"it has {what}")


def pick(table: Sequence[Any], index: Any) -> Any:
    expect(type(index) is int and 0 <= index < len(table), "a reference to nothing")
    return table[index]


def listed(items: Any) -> list[Any]:
    expect(type(items) is list, "something else in place of a list")
    return items


class Encoder:
    def __init__(self) -> None:
        self._types: dict[ArrayType, int] = {}
        self._arrays: dict[int, tuple[int, Raw]] = {}

    def tables(self) -> tuple[dict[str, Any], list[np.ndarray]]:
        """The header's entries for the types and arrays so far, and each array's bytes."""
        kinds, pieces = [], []
        for _, x in self._arrays.values():
            array = np.asarray(x.to_host() if isinstance(x, DeviceArray) else x, order="C")
            kinds.append(self.type_number(ArrayType(array.shape, array.dtype)))
            pieces.append(array.reshape(-1).view(np.uint8))
        types = [self.value((t.shape, t.dtype.name, *t.device)) for t in self._types]
        return {"types": types, "arrays": kinds}, pieces

    def type_number(self, type: ArrayType) -> int:
        return self._types.setdefault(type, len(self._types))

    def array(self, x: Raw) -> int:
        return self._arrays.setdefault(id(x), (len(self._arrays), x))[0]

    def value(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is tuple:
            return [self.value(item) for item in value]
        if type(value) is float:
            return {"float": value.hex()}
        if type(value) is complex:
            return {"complex": [value.real.hex(), value.imag.hex()]}
        if type(value) is Dim:
            return {"dim": self.value(value.terms)}
        if type(value) is Device:
            return {"device": list(value)}
        if type(value) is Program:
            return {"program": self.program(value)}
        if isinstance(value, np.dtype) and value in DTYPES:
            return {"dtype": value.name}
        if isinstance(value, np.generic) and value.dtype in DTYPES:
            return {"scalar": self.array(value)}
        raise Unstorable(f"a value of type {type(value).__name__}")

    def program(self, program: Program) -> Any:
        numbers: dict[Atom, int] = {}

        def define(variables: Sequence[Var]) -> list[int]:
            for v in variables:
                numbers[v] = len(numbers)
            return [self.type_number(v.type) for v in variables]

        def use(atoms: Sequence[Atom]) -> list[int]:
            return [~self.array(a.value) if isinstance(a, Literal) else numbers[a] for a in atoms]

        inputs, equations = define(program.inputs), []
        for primitive, operands, outputs, params, _ in program.equations:
            stored = {key: self.value(value) for key, value in params.items()}
            equations.append([primitive.name, use(operands), define(outputs), stored])
        return [inputs, equations, use(program.outputs)]


def chunks_of(data: Data) -> list[Any]:
    """The bytes as a file holds them."""
    if isinstance(data, np.ndarray):
        return [data.data]
    return [chunk for x in data for chunk in (x.data, bytes(-len(x) % _ALIGNMENT))]


class Decoder:
    """Each symbol is read as its entry in `sizes`. The Programs still need `check_program`."""

    def __init__(self, header: Any, data: Data, sizes: Mapping[str, Size]) -> None:
        self.sizes = sizes
        self._monomials: set[tuple[str, ...]] = set()
        self.types: list[ArrayType] = []
        self.arrays: list[np.ndarray] = []
        for entry in listed(header["types"]):
            shape, dtype, *device = self.value(entry)
            expect(is_shape(shape), f"an impossible shape, {shape!r:.80}")
            self.types.append(ArrayType(shape, BY_NAME[dtype], _device(*device)))
        start = 0
        for i, number in enumerate(listed(header["arrays"])):
            shape, dtype, _ = kind = pick(self.types, number)
            expect(Dim not in map(type, shape), "an array of no fixed size")
            end = start + kind.size * dtype.itemsize
            piece = data[start:end] if isinstance(data, np.ndarray) else data[i]
            expect(len(piece) == end - start, "an array that runs past its end")
            self.arrays.append(array := piece.view(dtype).reshape(shape))
            expect(dtype.kind != "b" or piece.max(initial=0) <= 1, "a bool that is not 0 or 1")
            array.flags.writeable = False
            start = end + -end % _ALIGNMENT

    def value(self, item: Any, depth: int = 0) -> Any:
        expect(depth <= MAX_NESTING, f"values nested more than {MAX_NESTING} deep")
        if type(item) is list:
            return tuple([self.value(x, depth + 1) for x in item])
        if type(item) is not dict:
            expect(type(item) is not float, "an untagged float")
            expect(type(item) is not int or abs(item) <= 1 << 64, "an integer beyond 64 bits")
            return item
        ((tag, content),) = item.items()
        return self.tagged(tag, content, depth + 1)

    def tagged(self, tag: str, content: Any, depth: int) -> Any:
        match tag:
            case "float":
                return float.fromhex(content)
            case "complex":
                return complex(*map(float.fromhex, listed(content)))
            case "dim":
                return self._dim(content)
            case "device":
                return _device(*content)
            case "program":
                return self.program(content, depth)
            case "dtype":
                return BY_NAME[content]
            case "scalar":
                expect(not pick(self.arrays, content).shape, "an array in place of a scalar")
                return self.arrays[content][()]
        raise FormatError(f"it has a value of the unknown kind {tag!r:.40}")

    def _dim(self, terms: Any) -> Size:
        expect(len(listed(terms)) <= MAX_TERMS, "a size with too many terms")
        for names, factor in terms:
            known = len(listed(names)) <= _MAX_DEGREE and all(n in self.sizes for n in names)
            expect(known and type(factor) is int and abs(factor) < 1 << 60, "an impossible size")
            self._monomials.add(tuple(sorted(names)))
        expect(len(self._monomials) <= MAX_TERMS, "sizes with too many different terms")
        size = polynomial((tuple(sorted(names)), factor) for names, factor in terms)
        return size.evaluate(self.sizes) if type(size) is Dim else size

    def program(self, item: Any, depth: int = 0) -> Program:
        variables: list[Var] = []

        def define(numbers: Any) -> list[Var]:
            variables.extend(new := [Var(pick(self.types, n)) for n in listed(numbers)])
            return new

        def use(numbers: Any) -> list[Atom]:
            return [
                pick(variables, n) if n >= 0 else Literal(pick(self.arrays, ~n))
                for n in listed(numbers)
            ]

        in_types, rows, outputs = listed(item)
        inputs, equations = define(in_types), []
        for name, operands, types, stored in listed(rows):
            expect(name in Primitive.registry, f"the unknown primitive {name!r:.40}")
            params = {key: self.value(value, depth) for key, value in stored.items()}
            equations.append(
                Equation(Primitive.registry[name], use(operands), define(types), params)
            )
        return Program(inputs, equations, use(outputs))


def _device(kind: Any, number: Any) -> Device:
    known = type(number) is int and 0 <= number < {"cpu": 1, "gpu": 1 << 16}.get(kind, 0)
    expect(known, "an unknown device")
    return Device(kind, number)
