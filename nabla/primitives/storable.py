"""Which equations a file may hold.

Type rules take their parameters on trust, and `eval` passes them on to NumPy. So a stored equation
must have exactly the parameters listed here, each of its kind, before any rule sees it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..ir import Device, Equation, Program
from ..ir.serial.storage import MAX_RANK, is_shape
from .custom import LazyRule

Test = Callable[[Any], bool]


def _is(cls: type) -> Test:
    return lambda x: type(x) is cls


def _each(test: Test, most: float = float("inf")) -> Test:
    return lambda x: type(x) is tuple and len(x) <= most and all(map(test, x))


def _among(*choices: str) -> Test:
    return lambda x: type(x) is str and x in choices


def _count(x: Any) -> bool:
    return type(x) is int and 0 <= x < 1 << 60


def _size(x: Any) -> bool:
    return is_shape((x,))


def _dtype(x: Any) -> bool:
    return isinstance(x, np.dtype)


_flag, _text, _program, _counts = _is(bool), _is(str), _is(Program), _each(_count, MAX_RANK)
_REGION: dict[str, Test] = {"start": _each(_size, MAX_RANK), "shape": is_shape, "step": _counts}
_STEPS: dict[str, Test] = {"axis": _count, "stride": _count, "dilation": _count}

# An elementwise primitive that has no row takes no parameters; any other cannot be stored.
PARAMETERS: dict[str, dict[str, Test]] = {
    **dict.fromkeys(["barrier", "cholesky", "cofactors", "det", "gather", "slogdet"], {}),
    **dict.fromkeys(["select", "threefry"], {}),
    **dict.fromkeys(["argmax", "argmin", "argsort", "concatenate"], {"axis": _count}),
    **dict.fromkeys(["reduce_max", "reduce_min", "reduce_prod", "reduce_sum"], {"axes": _counts}),
    **dict.fromkeys(["flip", "transpose"], {"axes": _counts}),
    **dict.fromkeys(["bitcast", "convert"], {"dtype": _dtype}),
    **dict.fromkeys(["pad", "slice"], _REGION),
    "broadcast": {"shape": is_shape, "axes": _counts},
    "check": {"error": _text, "message": _text},
    "checkpoint": {"body": _program, "again": _flag},
    "cond": {"branches": _each(_program)},
    "cumsum": {"axis": _count, "reverse": _flag},
    "custom_jvp": {"body": _program, "rule": _is(LazyRule), "consts": _count},
    "custom_linear": {"backward": _program, "residuals": _count, "name": _text},
    "dim_value": {"size": lambda x: type(x) is int or _size(x)},
    "dot": {"labels": _each(_counts, 3)},
    "eigh": {"vectors": _flag},
    "integer_pow": {"n": _is(int)},
    "iota": {"size": _size},
    "overlap_add": {"length": _size, **_STEPS},
    "pinv": {"rtol": _is(float)},
    "polygamma": {"n": _count},
    "print": {"pieces": _each(_text), "specs": _each(_text), "lanes": _count},
    "qr": {"full": _flag},
    "reshape": {"shape": is_shape},
    "root": {"order": lambda x: type(x) in (int, float) and x != 0},
    "scan": {
        "body": _program, "consts": _count, "carries": _count, "length": _size, "reverse": _flag
    },
    "scatter": {"op": _text},
    "solve": {"part": _among("all", "lower", "upper")},
    "svd": {"vectors": _among("full", "thin", "none")},
    "transfer": {"device": _is(Device)},
    "while": {"test": _program, "body": _program, "consts": _count},
    "windows": {"size": _count, **_STEPS},
}  # fmt: skip


def objection(equation: Equation) -> str | None:
    """Why a file may not hold this equation, or None if it may."""
    primitive, params = equation.primitive, equation.params
    tests = PARAMETERS.get(primitive.name, {} if primitive.elementwise else None)
    if tests is None:
        return f"the primitive {primitive}, which runs code or needs processes outside the file"
    if params.keys() != tests.keys() or not all(test(params[k]) for k, test in tests.items()):
        return f"the primitive {primitive} with parameters that it does not take"
    if max(params.get("consts", 0), params.get("residuals", 0)) > len(equation.inputs):
        return f"the primitive {primitive} with too few operands"
    return None
