"""The Mojo text of a custom op, which runs a function of `kernels/elements.mojo` or a formula."""

from __future__ import annotations

from collections.abc import Sequence

from nabla.ir import ArrayType

IMPORTS = """\
import extensibility
from extensibility import InputTensor, OutputTensor
from max.gpu.host import DeviceContext
from std.math import ceil, floor
from std.memory import bitcast

from .angles import acos, acosh, asin, asinh, atan2, atanh, cosh, sine, sinh
from .c_library import sqrt
from .elements import *
from .maths import *
from .powers import power
from .special import erf, erf_inv, erfc, erfcx, lgamma, ndtri, polygamma
"""
_OPERANDS, _SIZES = 4, 8


def method(element: str, types: Sequence[ArrayType], sizes: Sequence[str | int]) -> str:
    """The `execute` method for a result and operands of these `types`, whatever their sizes.

    A size such as "x0.1" is that of axis 1 of the first operand, and "out.2" is the result's.
    """
    names = ["out", *(f"x{i}" for i in range(len(types) - 1))]
    tensors = "".join(
        f"        {name}_: {'Out' if name == 'out' else 'In'}putTensor"
        f"[dtype=DType.{t.dtype.name}, rank={len(t.shape)}, ...],\n"
        for name, t in zip(names, types)
    )
    out, *xs = (f"Bytes(unsafe_from_address=Int({name}_.unsafe_ptr()))" for name in names)
    xs += xs[:1] * (_OPERANDS - len(xs))
    numbers = [
        "Int64({}_.dim_size({}))".format(*n.split(".")) if isinstance(n, str) else str(int(n))
        for n in [*sizes, *[0] * (_SIZES - len(sizes))]
    ]
    return (
        "    @staticmethod\n"
        f"    def execute[target: StaticString](\n{tensors}        ctx: DeviceContext,\n"
        "    ) raises:\n"
        f"        var x = Operands({', '.join(xs)}, Sizes({', '.join(numbers)}))\n"
        f"        launch[target, DType.{types[0].dtype.name}, {element}]"
        f"({out}, out_.size(), x, ctx)\n"
    )
