"""Arithmetic, comparisons and activations. At a kink, each has the slope that PyTorch gives it."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

from .... import numpy as xp
from ....ir import is_float
from ....ir.types import accumulator
from ....ops import elementwise, special
from ....tensors.dtypes import DType, promote_types
from ....tensors.handle import is_tensor, scalar_kind
from . import channels
from .table import RULES, aten, each

where = xp.where


def _cast(x: Any, dtype: Any) -> Any:
    return x.astype(dtype) if is_tensor(x) else x


def _arithmetic(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, on operands in the result's dtype. That is all of PyTorch's promotion."""

    def rule(x: Any, *rest: Any, out_dtype: Any, **options: Any) -> Any:
        dtype = accumulator(out_dtype)
        operands = [xp.asarray(x, dtype), *[_cast(y, dtype) for y in rest]]
        if not channels.prefer_last(operands):
            return function(*operands, **options)
        operands = [channels.last(y) if is_tensor(y) else y for y in operands]
        return channels.first(function(*operands, **options))

    signature = inspect.signature(function)
    extra = inspect.Parameter("out_dtype", inspect.Parameter.KEYWORD_ONLY)
    rule.__signature__ = signature.replace(parameters=[*signature.parameters.values(), extra])  # type: ignore[attr-defined]
    return rule


def _comparison(function: Callable[..., Any]) -> Callable[..., Any]:
    """Tensors with axes decide the dtype, then those without, then numbers; but a float beats an
    integer, and that a bool, wherever it stands."""

    def rule(x: Any, y: Any) -> Any:
        def rank(z: Any) -> tuple[int, int, Any]:
            dtype = z.dtype if is_tensor(z) else xp.asarray(scalar_kind(z)(0)).dtype  # type: ignore[misc]
            kind = 2 if is_float(dtype) else int(dtype != DType.bool)
            return kind, 1 + (z.ndim > 0) if is_tensor(z) else 0, dtype

        ranks = rank(x), rank(y)
        best = max(r[:2] for r in ranks)
        dtype = functools.reduce(promote_types, [r[2] for r in ranks if r[:2] == best])
        return function(_cast(x, dtype), _cast(y, dtype))

    return rule


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


def _divide(x: Any, y: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "trunc":
        return xp.trunc(x / y) if is_float(x.dtype) else (x - xp.fmod(x, y)) // y
    return x // y if rounding_mode == "floor" else x / y


def _clamp(x: Any, low: Any = None, high: Any = None) -> Any:
    x = x if low is None else where((x < low) | (low != low), low, x)
    return x if high is None else where((x > high) | (high != high), high, x)


def _hardtanh(x: Any, low: Any, high: Any) -> Any:
    return where(x <= low, low, where(x >= high, high, x))


def _elu(x: Any, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Any:
    return _scaled(where(x > 0, x, alpha * xp.expm1(where(x > 0, 0, x) * input_scale)), scale)


@aten("prelu")
def _prelu(x: Any, slope: Any) -> Any:
    return where(x > 0, x, x * slope.reshape((-1, *[1] * (x.ndim - 2)) if x.ndim > 1 else ()))


_SAME_NAME = """acos acosh asin asinh atan atanh ceil cos cosh exp exp2 expm1 floor log log10
    log1p log2 reciprocal sign sin sinc sinh sqrt square tan tanh trunc atan2 copysign fmax fmin
    fmod floor_divide hypot logaddexp maximum minimum pow remainder bitwise_and bitwise_or
    bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift"""
_SPECIAL = "digamma erf erfc erfinv lgamma log_sigmoid relu rsqrt sigmoid silu xlogy"
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(xp, name) for name in _SAME_NAME.split()},
    **{
        name: getattr(special, name, None) or getattr(elementwise, name)
        for name in _SPECIAL.split()
    },
    "add": lambda x, y, factor=1, *, alpha=1: x + _scaled(y, factor * alpha),
    "sub": lambda x, y, factor=1, *, alpha=1: x - _scaled(y, factor * alpha),
    "rsub": lambda x, y, factor=1, *, alpha=1: y - _scaled(x, factor * alpha),
    "abs": lambda x: where(x == 0, 0, xp.abs(x)),
    "mul": xp.multiply,
    "div true_divide": _divide,
    "neg": xp.negative,
    "max.other": xp.maximum,
    "min.other": xp.minimum,
    "__and__": xp.bitwise_and,
    "__or__": xp.bitwise_or,
    "__xor__": xp.bitwise_xor,
    "__lshift__": xp.bitwise_left_shift,
    "__rshift__": xp.bitwise_right_shift,
    "round": lambda x, *, decimals=0: xp.round(x, decimals),
    "clamp clip clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "gelu": lambda x, *, approximate="none": special.gelu(x, approximate == "tanh"),
    "leaky_relu": lambda x, slope: where(x > 0, x, x * slope),
    "elu": _elu,
    "celu": lambda x, alpha: _elu(x, alpha, 1, 1 / alpha),
    "hardtanh": _hardtanh,
    "relu6": lambda x: _hardtanh(x, 0, 6),
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _hardtanh(x + 3, 0, 6) / 6,
    "softplus": lambda x, beta, top: where(x * beta > top, x, special.softplus(x * beta) / beta),
    "mish": lambda x: x * xp.tanh(special.softplus(x)),
}
each({names: _arithmetic(function) for names, function in _ARITHMETIC.items()})
each({name: _comparison(getattr(operator, name)) for name in "eq ne lt le gt ge".split()})
_TESTS = "isnan isinf isfinite signbit logical_and logical_or logical_xor logical_not"
each({name: getattr(xp, name) for name in _TESTS.split()})


@aten("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def _where(condition: Any, x: Any, y: Any, *, out_dtype: Any) -> Any:
    return where(condition, xp.asarray(x, out_dtype), xp.asarray(y, out_dtype))


@aten("masked_fill")
def _masked_fill(x: Any, mask: Any, value: Any) -> Any:
    return _where(mask, value, x, out_dtype=x.dtype)


def _require(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(message)


# What Python does with sizes, and with the lists that some ops give.
_OPERATORS = "add sub mul truediv floordiv mod pow neg pos eq ne lt le gt ge and_ or_ getitem"
RULES.update({f"python.{name}": getattr(operator, name) for name in _OPERATORS.split()})
RULES.update({f"python.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc")})
RULES.update(
    {
        "python.sym_max": lambda a, b: max(a, b),
        "python.sym_min": lambda a, b: min(a, b),
        "python.sym_float": lambda a: float(a),
        "python.sym_int": lambda a: int(a),
        "python.sym_not": operator.not_,
        "python.sym_sum": lambda terms: sum(terms),
        "python.sym_ite": lambda condition, a, b: a if condition else b,
        "python._sym_sqrt": math.sqrt,
        "python.round": round,
        "aten._assert_scalar": _require,
    }
)
