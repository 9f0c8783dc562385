"""What every transform does at its edge: it picks and names the function's arguments."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from ..pytrees.roles import AnyModule
from ..pytrees.tree import PyTreeDef
from ..tracebacks import entry_point

F = TypeVar("F", bound=Callable[..., Any])


def label(transform: str, fun: Any) -> str:
    if not callable(fun):
        raise TypeError(f"{transform} needs a function, but got {type(fun).__name__}")
    return f"{transform}({getattr(fun, '__name__', type(fun).__name__)})"


def parameters_of(fun: Any) -> Mapping[str, inspect.Parameter]:
    """A function's, or those of a module's `forward`; none if Python cannot tell."""
    if isinstance(fun, AnyModule) and type(fun).__call__.__qualname__ == "Module.__call__":
        fun = fun.forward  # type: ignore[attr-defined]
    try:
        return inspect.signature(fun).parameters
    except (TypeError, ValueError):
        return {}


def parameter_names(fun: Any, count: int) -> list[str]:
    """What the user calls the first `count` positional arguments."""
    parameters = parameters_of(fun).values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    return (names + [f"{rest}[{i}]" for i in range(count)])[:count]


def argument_paths(fun: Any, args: PyTreeDef, kwargs: PyTreeDef | None = None) -> list[str]:
    """The path of each leaf of a call's arguments, as in `params["dense"][0]`."""
    named = list(zip(parameter_names(fun, len(args.children)), args.children))
    named += zip(kwargs.static, kwargs.children) if kwargs else []
    return [path for name, child in named for path in child.paths(name)]


def positions(name: str, argnums: int | Sequence[int], count: int) -> list[int]:
    """The positions of the arguments that `argnums` picks from `count`."""
    asked = [operator.index(i) for i in (argnums if isinstance(argnums, Sequence) else [argnums])]
    if not all(-count <= i < count for i in asked):
        raise TypeError(f"{name}: argnums={argnums}, but the call has {count} positional arguments")
    if len({i % count for i in asked}) < len(asked):
        raise ValueError(f"{name}: argnums={argnums} names one argument twice")
    return [i % count for i in asked]


def called(name: str) -> Callable[[F], F]:
    """Gives a function of ours the name by which errors and `explain` should speak of it."""

    def rename(function: F) -> F:
        function.__name__ = function.__qualname__ = name
        return function

    return rename


def transformed(fun: Callable[..., Any]) -> Callable[[F], F]:
    """Gives a transform's result the name, docstring and signature of the user's function."""
    return lambda function: functools.update_wrapper(entry_point(function), fun, updated=())  # type: ignore[return-value]
