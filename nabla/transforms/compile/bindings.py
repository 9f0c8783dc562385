"""Finds what a function reads from outside, so that `compile` notices when that is replaced.

That is the globals and closure variables that it names, the attributes and items that it spells
out (`cfg.lr`, `params["w"]`), and the contents of the lists and dicts that it uses whole.
"""

from __future__ import annotations

import functools
import sys
import sysconfig
from collections.abc import Callable, Iterable, Mapping
from operator import is_
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from ...errors import PACKAGE
from ...pytrees.tree import same_static
from .references import references

_INSTALLED = (PACKAGE, *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))
_RECORDS = ("types", "argparse", "nabla.nn.optim.classes")  # not the user's, but the user sets them
MAX_ITEMS = 1000  # a larger container would take too long to check on every call
UNBOUND = object()


def _same(a: Any, b: Any) -> bool:
    """An equal list or dict will not do, since other bindings go on watching the old one."""
    return a is b or (type(a).__hash__ is not None and same_static(a, b))


class Binding(NamedTuple):
    name: str  # as the user spells it
    place: Any  # a closure's cell, `Contents`, or the mapping that has `key`
    key: Any
    value: Any

    def current(self) -> Any:
        if type(self.place) is not CellType:
            return self.place.get(self.key, UNBOUND)
        try:
            return self.place.cell_contents
        except ValueError:
            return UNBOUND

    def holds(self) -> bool:
        return _same(self.current(), self.value)


class Contents:
    """Some lists and dicts, as a mapping in which every key gives whether they are unchanged."""

    def __init__(self, holders: list[Any]) -> None:
        self.holders = holders
        self.items = self._read()

    def _read(self) -> list[Any]:
        items: list[Any] = []
        for holder in self.holders:
            items += holder
            if isinstance(holder, dict):
                items += holder.values()
            items.append(holder)  # marks its end
        return items

    def get(self, *_: Any) -> bool:
        now, then = self._read(), self.items
        return len(now) == len(then) and (all(map(is_, now, then)) or all(map(_same, now, then)))


def _is_a(x: Any, cls: Any) -> bool:
    return issubclass(type(x), cls)  # `isinstance` would run a proxy's own code


def _is_users(x: Any) -> bool:
    """Whether the attributes of an object, a class or a Python module are the user's to set."""
    if not _is_a(x, ModuleType):
        name = (x if _is_a(x, type) else type(x)).__module__
        if name in _RECORDS or (x := sys.modules.get(name)) is None:
            return True
    file = vars(x).get("__file__")
    return not file.startswith(_INSTALLED) if file else x.__name__ not in sys.builtin_module_names


def _attributes(x: Any) -> Mapping[str, Any]:
    try:
        return object.__getattribute__(x, "__dict__")
    except AttributeError:
        return {}


class Search:
    """What some functions read, and what the user's own functions that they name read in turn."""

    def __init__(self, fun: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        """`arguments` gives, by path, the leaves of its arguments that are objects."""
        self._found: dict[Any, Binding] = {}
        self._seen: dict[Any, Any] = {}
        self.modules: list[Any] = []  # those of `nn`, which watch their own attributes
        self._pending = [(fun, arguments, UNBOUND), *((x, {}, UNBOUND) for x in arguments.values())]
        while self._pending:
            item, known, owner = self._pending.pop()
            if self._is_new(item, owner):
                self._visit(item, known, owner)
        self.bindings = list(self._found.values())

    def _is_new(self, *objects: Any) -> bool:
        new = (key := tuple(map(id, objects))) not in self._seen
        self._seen[key] = objects
        return new

    def _add(self, item: Any, known: Mapping[str, Any] = {}, owner: Any = UNBOUND) -> None:
        self._pending.append((item, known, owner))

    def _bind(self, name: str, place: Any, key: Any = None) -> Any:
        value = Binding(name, place, key, None).current()
        self._found[id(place), key] = Binding(name, place, key, value)
        return value

    def _visit(self, item: Any, known: Mapping[str, Any], owner: Any) -> None:
        """`owner` is the first argument, if `item` is a method."""
        if type(item) is MethodType:
            self._add(item.__self__)
            self._add(item.__func__, known, item.__self__)
        elif type(item) is functools.partial:
            for part in (item.func, *item.args, *item.keywords.values()):
                self._add(part)
        elif hasattr(type(item), "_guard"):
            self.modules.append(item)
            for cls in {type(module) for module in item.modules()}:
                self._add(cls.__call__)
                self._add(cls.forward)
        elif callable(item) and not _is_a(item, type):
            attributes = _attributes(item)
            self._add(attributes.get("__wrapped__"), known, owner)
            if "_rules" in attributes:  # a function with a custom derivative
                rules = self._bind(f"the rule of {attributes.get('name')}", attributes, "_rules")
                self._use_whole("its rules", rules)
            if type(item) is not FunctionType:
                if type(method := type(item).__call__) is FunctionType and _is_users(item):
                    self._add(method, known, item)
            elif not item.__code__.co_filename.startswith(_INSTALLED) or (
                owner is not UNBOUND and item.__module__ in _RECORDS
            ):
                self._read(item, known, owner)

    def _read(self, fun: FunctionType, known: Mapping[str, Any], owner: Any) -> None:
        code = fun.__code__
        cells = dict(zip(code.co_freevars, fun.__closure__ or ()))
        if owner is not UNBOUND and code.co_argcount:
            known = {**known, code.co_varnames[0]: owner}
        for is_global, name, steps in references(code):
            if is_global:
                self._follow(name, self._bind(name, fun.__globals__, name), steps)
            elif name in cells:
                self._follow(name, self._bind(name, cells[name]), steps)
            elif name in known:
                self._follow(name, known[name], steps)

    def _follow(self, name: str, value: Any, steps: Iterable[tuple[bool, Any]]) -> None:
        for is_attribute, key in steps:
            if is_attribute and key not in ("get", "items", "keys", "values"):
                name = f"{name}.{key}"
                value = self._attribute(name, value, key)
            elif not is_attribute and _is_a(value, dict):
                name = f"{name}[{key!r}]"
                value = self._bind(name, value, key)
            else:
                break
        self._use_whole(name, value)

    def _attribute(self, name: str, x: Any, key: str) -> Any:
        """Its value, found without running any of the user's code; UNBOUND if it is not watched."""
        guarded = hasattr(type(x), "_guard")
        if guarded or callable(x):
            self._add(x)
        if x is UNBOUND or not _is_users(x):
            return UNBOUND
        is_class = _is_a(x, type)
        classes = [vars(c) for c in (x if is_class else type(x)).__mro__ if key in vars(c)][:1]
        if classes and type(method := classes[0][key]) in (FunctionType, property):
            self._bind(name, classes[0], key)
            self._add(getattr(method, "fget", method), {}, UNBOUND if is_class else x)
            return UNBOUND
        places = [] if guarded else classes if is_class else [_attributes(x), *classes]
        for place in places:
            if (value := self._bind(name, place, key)) is not UNBOUND:
                if classes and place is classes[0] and callable(value) and not is_class:
                    self._add(value, {}, x)  # a method that is itself compiled
                return value
        return UNBOUND

    def _use_whole(self, name: str, value: Any) -> None:
        holders, leaves, pending, count = [], [], [value], 0
        while pending:
            if not _is_a(item := pending.pop(), (list, tuple, dict)):
                leaves.append(item)
            elif (count := count + len(item) + 1) > MAX_ITEMS:
                return
            else:
                holders += [] if _is_a(item, tuple) else [item]
                pending += item.values() if _is_a(item, dict) else item
        if holders and self._is_new(value):
            self._bind(f"an item of {name}", Contents(holders))
        for leaf in filter(callable, leaves):
            self._add(leaf)


def settled(before: Search, after: Search) -> list[Binding]:
    """The bindings after a trace, less those that the function changes itself, such as a counter.

    Otherwise the trace of one signature would spoil that of every other.
    """
    changed = {
        b.name
        for b in before.bindings
        if b.value is not None and b.value is not UNBOUND and not b.holds()
    }
    return [b for b in after.bindings if b.name not in changed]
