"""What every transform does at its edge: flatten pytrees, name arguments, and tidy tracebacks."""

from __future__ import annotations

import functools
import inspect
import operator
import os
from collections.abc import Callable, Iterable, Sequence
from types import TracebackType
from typing import Any, TypeVar

from ..errors import PACKAGE
from ..interpreters.flags import chosen, merge, others
from ..ir import ArrayType, Raw, type_of
from ..ops.handle import is_array, scalar_kind, unwrap, wrap
from .tree import PyTreeDef, tree_flatten

F = TypeVar("F", bound=Callable[..., Any])


def is_numeric(leaf: Any) -> bool:
    return is_array(leaf) or scalar_kind(leaf) is not None


class Flat:
    """A pytree as the raw values of some of its leaves, and the means to put others there."""

    def __init__(self, tree: Any, select: Callable[[Any], bool] = is_numeric) -> None:
        self.leaves, self.treedef = tree_flatten(tree)
        self.selected = [select(leaf) for leaf in self.leaves]
        self.values: list[Raw] = [unwrap(leaf) for leaf in chosen(self.selected, self.leaves)]

    @property
    def types(self) -> list[ArrayType]:
        return [type_of(x) for x in self.values]

    def rebuild(self, values: Iterable[Raw]) -> Any:
        """The tree with these values in place of the selected leaves."""
        return self.fill(map(wrap, values), others(self.selected, self.leaves))

    def fill(self, items: Iterable[Any], rest: Iterable[Any] | None = None) -> Any:
        """The tree with these items at the selected leaves, and by default None at the others."""
        return self.treedef.unflatten(merge(self.selected, items, rest))

    def paths(self, root: str) -> list[str]:
        return chosen(self.selected, self.treedef.paths(root))

    def matching(self, tree: Any, root: str, optional: bool = False) -> list[Raw]:
        """The raw values of another tree that must have this one's structure, shapes and dtypes."""
        values = []
        leaves = chosen(self.selected, self.treedef.flatten_up_to(tree, root))
        for i, (leaf, expected) in enumerate(zip(leaves, self.types)):
            value = None
            if is_numeric(leaf):
                weak = scalar_kind(leaf) and (
                    scalar_kind(leaf) is not float or expected.dtype.kind in "fV"
                )
                value = unwrap(leaf, expected.dtype if weak else None)
            if not (optional and leaf is None) and (
                value is None or not expected.matches(type_of(value))
            ):
                found = type(leaf).__name__ if value is None else type_of(value)
                raise TypeError(f"{self.paths(root)[i]} should be {expected}, but is {found}")
            values.append(value)
        return values


def label(transform: str, fun: Any) -> str:
    if not callable(fun):
        raise TypeError(f"{transform} needs a function, but got {type(fun).__name__}")
    return f"{transform}({getattr(fun, '__name__', type(fun).__name__)})"


def parameter_names(fun: Any, count: int) -> list[str]:
    """What the user calls the first `count` positional arguments."""
    try:
        parameters = list(inspect.signature(fun).parameters.values())
    except (TypeError, ValueError):
        parameters = []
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


def hide_frames(error: BaseException) -> None:
    """Drops the library's frames from a traceback, unless NABLA_TRACEBACK=full."""
    if os.environ.get("NABLA_TRACEBACK") == "full" or isinstance(error, AssertionError):
        return
    entries, entry = [], error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    for old in reversed(entries):
        if not old.tb_frame.f_code.co_filename.startswith(PACKAGE):
            entry = TracebackType(entry, old.tb_frame, old.tb_lasti, old.tb_lineno)
    error.__traceback__ = entry


def entry_point(function: F) -> F:
    """Marks a function through which errors return to the user."""

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            hide_frames(error)
            raise

    return guarded  # type: ignore[return-value]


def transformed(fun: Callable[..., Any]) -> Callable[[F], F]:
    """Gives a transform's result the name, docstring and signature of the user's function."""
    return lambda function: functools.update_wrapper(entry_point(function), fun, updated=())  # type: ignore[return-value]
