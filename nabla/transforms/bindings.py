"""Finds the globals and closure variables that a function names, so that a rebinding is noticed."""

from __future__ import annotations

import dis
import functools
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from ..errors import PACKAGE
from .tree import same_static

UNBOUND = object()


class Binding(NamedTuple):
    name: str
    place: Any  # a module's globals, or a closure's cell
    value: Any

    def current(self) -> Any:
        if isinstance(self.place, dict):
            return self.place.get(self.name, UNBOUND)
        try:
            return self.place.cell_contents
        except ValueError:
            return UNBOUND

    def holds(self) -> bool:
        return same_static(self.current(), self.value)


@functools.cache
def _installed() -> tuple[str, ...]:
    """The folders of code that is not the user's."""
    import sysconfig  # which would slow `import nabla`

    return PACKAGE, *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


@functools.lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> frozenset[str]:
    own = {i.argval for i in dis.get_instructions(code) if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return frozenset(own.union(*(_global_names(c) for c in code.co_consts if type(c) is CodeType)))


def find_bindings(*roots: Callable[..., Any]) -> list[Binding]:
    """Those of these functions, and of the user's own functions that they name in turn."""
    found: dict[Any, Binding] = {}
    pending: list[Any] = list(roots)
    seen: dict[int, Any] = {}
    while pending:
        item = pending.pop()
        if id(item) in seen or not callable(item):
            continue
        seen[id(item)] = item
        if type(item) is functools.partial:
            pending += [item.func, *item.args, *item.keywords.values()]
        elif type(item) is MethodType:
            pending.append(item.__func__)
        elif not issubclass(type(item), type):
            pending.append(getattr(item, "__dict__", {}).get("__wrapped__"))
            if type(item) is not FunctionType:
                methods = (getattr(type(item), name, None) for name in ("__call__", "forward"))
                pending += [method for method in methods if type(method) is FunctionType]
        if type(item) is FunctionType and not item.__code__.co_filename.startswith(_installed()):
            places: list[Any] = [(name, item.__globals__) for name in _global_names(item.__code__)]
            for name, place in places + list(
                zip(item.__code__.co_freevars, item.__closure__ or ())
            ):
                value = Binding(name, place, None).current()
                found[name, id(place)] = Binding(name, place, value)
                pending.append(value)
    return list(found.values())
