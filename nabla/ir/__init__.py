"""The intermediate representation: types, primitives and Programs."""

from .checker import check_program
from .dims import Dim, Size, Specialize, symbol
from .primitive import Primitive
from .program import Atom, Equation, Line, Literal, Program, Var, sub_programs
from .types import CPU, ArrayType, Device, DeviceArray, Raw, Shape, is_float, is_inexact, type_of

__all__ = [
    "CPU",
    "ArrayType",
    "Atom",
    "Device",
    "DeviceArray",
    "Dim",
    "Equation",
    "Line",
    "Literal",
    "Primitive",
    "Program",
    "Raw",
    "Shape",
    "Size",
    "Specialize",
    "Var",
    "check_program",
    "is_float",
    "is_inexact",
    "sub_programs",
    "symbol",
    "type_of",
]
