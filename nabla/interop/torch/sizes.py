"""Sizes, and conditions on them, as data: 3, "s0", or ["Add", "s0", 3], with SymPy's names."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any


def _folded(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *terms: functools.reduce(function, terms)


# Each function, and the sign that messages write between its operands.
FUNCTIONS: dict[str, tuple[Callable[..., Any], str | None]] = {
    "Add": (_folded(operator.add), "+"),
    "Mul": (_folded(operator.mul), "*"),
    "And": (lambda *terms: all(terms), "and"),
    "Or": (lambda *terms: any(terms), "or"),
    "Not": (operator.not_, None),
    "Min": (min, None),
    "Max": (max, None),
    "Abs": (abs, None),
    "Equality": (operator.eq, "=="),
    "Unequality": (operator.ne, "!="),
    "LessThan": (operator.le, "<="),
    "GreaterThan": (operator.ge, ">="),
    "StrictLessThan": (operator.lt, "<"),
    "StrictGreaterThan": (operator.gt, ">"),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], (operator.floordiv, "//")),
    **dict.fromkeys(["Mod", "PythonMod"], (operator.mod, "%")),
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], (operator.pow, "**")),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], (operator.truediv, "/")),
    **dict.fromkeys(["FloorToInt", "floor"], (math.floor, None)),
    **dict.fromkeys(["CeilToInt", "ceiling"], (math.ceil, None)),
    "TruncToInt": (math.trunc, None),
    "RoundToInt": (round, None),
    "ToFloat": (float, None),
    "OpaqueUnaryFn_sqrt": (math.sqrt, None),
}


def evaluate(size: Any, symbols: Mapping[str, Any]) -> Any:
    if type(size) is list:
        return FUNCTIONS[size[0]][0](*[evaluate(term, symbols) for term in size[1:]])
    return symbols[size] if type(size) is str else size


def holds(condition: Any, symbols: Mapping[str, Any]) -> bool:
    try:
        return bool(evaluate(condition, symbols))
    except ZeroDivisionError:
        return False


def spelled(size: Any, names: Mapping[str, str], nested: bool = False) -> str:
    """As Python, with these names for the symbols."""
    if type(size) is not list:
        return names[size] if type(size) is str else str(size)
    if (sign := FUNCTIONS[size[0]][1]) is None:
        return f"{size[0].lower()}({', '.join(spelled(term, names) for term in size[1:])})"
    text = f" {sign} ".join(spelled(term, names, True) for term in size[1:])
    return f"({text})" if nested else text
