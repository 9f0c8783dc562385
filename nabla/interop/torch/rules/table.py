"""The table of rules, and how an op's arguments meet a rule's parameters."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

F = TypeVar("F", bound=Callable[..., Any])
RULES: dict[str, Callable[..., Any]] = {}


def torch_rule(op: Any) -> Callable[[F], F]:
    """Decorates the function on Tensors that `from_torch` is to run for a PyTorch op.

    `op` is one overload, as in "aten.add.Tensor", or all of them, as in "aten.add". The function
    gets the op's positional arguments in order, and its keyword-only ones unless they have their
    defaults. An argument that it has no parameter for must have its default. Its result is
    converted to PyTorch's dtype, which a keyword-only parameter `out_dtype` receives.
    """
    name = str(getattr(op, "_opoverload", op)).replace("::", ".")
    if not re.fullmatch(r"\w+\.\w+(\.\w+)?", name):
        raise ValueError(f'torch_rule: expected an op, such as "aten.add", but got {op!r}')

    def register(function: F) -> F:
        for overload in [key for key in RULES if key.startswith(f"{name}.")]:
            del RULES[overload]
        RULES[name] = function
        bound.cache_clear()
        return function

    return register


def aten(names: str) -> Callable[[F], F]:
    """Registers a rule of our own under several names."""

    def register(function: F) -> F:
        RULES.update({f"aten.{name}": function for name in names.split()})
        return function

    return register


def each(rules: dict[str, Callable[..., Any]]) -> None:
    for names, function in rules.items():
        aten(names)(function)


def find(op: str) -> Callable[..., Any] | None:
    return RULES.get(op) or RULES.get(op.rpartition(".")[0])


class Bound(NamedTuple):
    function: Callable[..., Any]
    count: int  # type: ignore[assignment]  # of the positional arguments that it takes
    takes_dtype: bool


@functools.cache
def bound(op: str, given: int, needed: int, keywords: tuple[str, ...]) -> Any:
    """How to call the op's rule so that it sees every argument that matters, or why one cannot."""
    if (function := find(op)) is None:
        return f"{op} has no rule"
    signature = inspect.signature(function)
    kinds = [p.kind for p in signature.parameters.values()]
    room = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
    count = given if inspect.Parameter.VAR_POSITIONAL in kinds else min(given, room)
    if count < needed:
        return f"the rule for {op} does not take argument {needed}"
    takes_dtype = "out_dtype" in signature.parameters
    try:
        signature.bind(*[None] * count, **dict.fromkeys((*keywords, *["out_dtype"] * takes_dtype)))
    except TypeError as error:
        return f"the rule for {op} does not fit ({error})"
    return Bound(function, count, takes_dtype)
