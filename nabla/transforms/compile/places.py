"""Follows the paths that code mentions, and notes each place on the way with its value.

For `cfg.model["width"]` those are the variable `cfg`, the attribute `model` and the item "width".
Places in objects that die with the trace are dropped at the end.
"""

from __future__ import annotations

import fnmatch
import gc
import inspect
import sys
import weakref
from collections import defaultdict
from functools import cache, partial
from types import (
    CellType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any

from ...pytrees.roles import AnyModule
from ...tensors.number import Number
from ...tensors.scope import Clock, scopes
from .bindings import BYTES, UNBOUND, WHOLE, Binding, bind, is_a, reader
from .mentions import IF_DICT, LENGTH, Mentions, Path, mentions_of, pattern_of
from .objects import (
    CONTAINERS,
    VIEWS,
    attributes_of,
    can_change,
    classes_of,
    fields_of,
    has,
    is_library,
    is_users,
    is_writable,
    unbound,
)

_CELL = vars(CellType)["cell_contents"]
_PARTS = vars(FunctionType)["__code__"], vars(FunctionType)["__defaults__"]
_KEYWORDS = vars(FunctionType)["__kwdefaults__"]
_CACHED = type(cache(len))
_WRITERS = "append", "appendleft", "extend", "add"  # methods that read nothing
_FORM = "shape", "ndim", "size", "dtype", "nbytes", "device", "dim", "numel"  # of an array


class Places:
    def __init__(self) -> None:
        self._start = Clock.now
        self._modules: dict[int, tuple[str, Any]] = {}  # which watch their own attributes
        # For each holder, by id: itself, and for each key a name and the value first met.
        self._places: dict[int, tuple[Any, dict[Any, tuple[str, Any]]]] = {}
        self._arrays: dict[int, tuple[weakref.ref[Any], str, Any]] = {}  # too large to keep alive
        # Patterns of the names that a piece of code hands to `getattr`, with who knows what object.
        self._asked: dict[Mentions, set[str]] = defaultdict(set)
        self._seen: dict[Any, Any] = {}  # keeping an object stops another from taking its id

    def note(self, name: str, holder: Any, key: Any) -> Any:
        value = reader(holder, key)()
        self._places.setdefault(id(holder), (holder, {}))[1].setdefault(key, (name, value))
        return value

    def note_cell(self, name: str, cell: CellType, first: Any) -> None:
        self._places.setdefault(id(cell), (cell, {_CELL: (name, first)}))

    def follow(self, code: CodeType, variables: Any, space: Any, is_ours: bool = False) -> None:
        """Notes all that `code` mentions of these variables and, unless it is ours, globals."""
        mentions = mentions_of(code)

        def value(kind: str, name: Any) -> Any:
            if kind in ("constant", "globals", "like"):
                return {"constant": name, "globals": space, "like": UNBOUND}[kind]
            own = variables.get(name, UNBOUND)  # for `eval`, it may come before a global
            if kind == "local" or is_ours or (own is not UNBOUND and own is not space.get(name)):
                return own
            return self.note(name, space, name)

        end_of = partial(self._end_of, mentions, value)
        capture = None if is_ours else scopes.capture
        for path, taker in mentions.uses:
            name, x = end_of(path)
            if capture and type(x) is Number and taker == (("global", "type"),):
                capture.typed.update(x.sources)
            if can_change(type(x)):
                if taker is None or (taker and is_users(end_of(taker)[1])):
                    self.meet(name, x)  # what that function does with it will be seen
                else:
                    self.open(mentions, name, x)
        for module in mentions.modules:
            self.open(mentions, module, sys.modules.get(module))
        if capture:
            capture.uses_is |= mentions.uses_is

    def _end_of(self, mentions: Mentions, value: Any, path: Path) -> tuple[str, Any]:
        name, x = path[0][1] or "globals()", value(*path[0])
        for step in path[1:]:
            self.meet(name, x)
            if step[0] == "named by":
                key = self._end_of(mentions, value, step[1])[1]  # perhaps of a `StrEnum`
                step = ".", str.__str__(key) if is_a(key, str) else pattern_of(step[1])
                if x is UNBOUND or hasattr(type(x), "__get__"):  # such as a property
                    self._asked[mentions].add(step[1])
            if can_change(type(x)):
                name, x = self._step(mentions, name, x, step, value)
            else:
                x = UNBOUND
        return name, x

    def _step(self, mentions: Mentions, name: str, x: Any, step: Any, value: Any) -> Any:
        """The name and the value one step further. If that is not known, all of x is noted."""
        if step[0] == "." and "*" in step[1]:
            for field in self._matches(name, x, step[1]):
                self.open(mentions, at := f"{name}.{field}", self.attribute(at, x, field))
            return name, UNBOUND
        if step[0] == ".":
            reads_items = is_a(x, CONTAINERS + VIEWS) and step[1] not in _WRITERS
            if reads_items or (is_writable(x) and step[1] not in _FORM):
                self.open(mentions, name, x)
            return (name := f"{name}.{step[1]}"), self.attribute(name, x, step[1])
        if step == IF_DICT and is_a(x, dict):
            return name, x
        if step == LENGTH and is_writable(x):
            return name, UNBOUND
        if step == LENGTH and is_a(x, CONTAINERS):
            return name, self.note(f"len({name})", x, len)
        key = None if step in (IF_DICT, LENGTH) else value(*step)
        key = key.example if type(key) is Number else key
        kinds = (str, int) if is_a(x, dict) else (int,) if type(x) in (list, tuple) else ()
        if type(key) in kinds:
            return (name := f"{name}[{key!r}]"), self.note(name, x, key)
        self.open(mentions, name, x)
        return name, UNBOUND

    def open(self, mentions: Mentions, name: str, x: Any) -> None:
        """For a value that may go anywhere: notes its items, each of its attributes that the code
        asks of any object, and the same of what these lead to."""
        pending, start, asked = [(name, x)], x, self._asked[mentions]
        while pending:
            name, x = pending.pop()
            if not can_change(type(x)) or (visit := (mentions, len(asked), id(x))) in self._seen:
                continue
            if is_writable(x):
                if id(x) not in self._arrays:
                    ref = weakref.ref(x, partial(self._arrays.pop, id(x)))
                    self._arrays[id(x)] = ref, name, reader(x, BYTES)()
                continue
            self._seen[visit] = x
            self.meet(name, x)
            if is_a(x, CONTAINERS):
                is_fixed = is_a(x, (tuple, frozenset))
                items = x if is_fixed else self.note(f"an item of {name}", x, WHOLE)
                if any(map(can_change, set(map(type, items)))):
                    pending += [(name, item) for item in items]
            elif type(x) is partial and is_users(unbound(x.func)):  # its reads will be seen
                self.note(f"a keyword of {name}", x.keywords, WHOLE)
                pending.append((name, unbound(x.func)))
            elif is_a(x, VIEWS) and getattr(x, "__name__", "") not in _WRITERS:
                pending += [(name, held) for held in gc.get_referents(x)]
            if type(x) in CONTAINERS:
                continue
            keys = [key for key in mentions.attributes if _may_be_read(x, key, mentions)]
            for pattern in asked:
                if "*" not in pattern:
                    keys.append(pattern)
                # An imported package or a class among the fields would lead to all of Python.
                elif x is start or not is_a(x, (ModuleType, type)):
                    keys += self._matches(name, x, pattern)
            pending += [(at := f"{name}.{key}", self.attribute(at, x, key)) for key in keys]

    def _matches(self, name: str, x: Any, pattern: str) -> list[str]:
        if (own := attributes_of(x)) is not None and not is_a(x, (AnyModule, FunctionType)):
            self.note(f"an attribute of {name}", own, len)  # one may be added
        return fnmatch.filter(fields_of(x), pattern)

    def meet(self, name: str, x: Any) -> None:
        """Notes what matters of a module or a function, whatever is done with it."""
        if id(x) in self._seen or not is_a(x, (AnyModule, FunctionType, _CACHED)):
            return
        self._seen[id(x)] = x
        if is_a(x, AnyModule) and x._born <= self._start:
            self._modules[id(x)] = name, x
        elif is_users(function := x.__wrapped__ if type(x) is _CACHED else x):
            for part in _PARTS if function.__defaults__ else _PARTS[:1]:
                self.note(name, function, part)  # which a notebook's autoreload replaces
            if function.__kwdefaults__:
                self.note(f"a default of {name}", self.note(name, function, _KEYWORDS), WHOLE)
            # A cache may answer for its function, and a generator's frame may never end.
            if function is not x or x.__code__.co_flags & inspect.CO_GENERATOR:
                cells = zip(function.__code__.co_freevars, function.__closure__ or ())
                variables = {name: self.note(name, cell, _CELL) for name, cell in cells}
                self.follow(function.__code__, variables, function.__globals__)

    def attribute(self, name: str, x: Any, key: str) -> Any:
        """Its value, found without running any of the user's code."""
        if is_a(x, ModuleType) and is_library(vars(x).get("__name__")):
            return part if is_a(part := vars(x).get(key), ModuleType) else UNBOUND
        if key in ("__class__", "__dict__"):
            return type(x) if key == "__class__" else attributes_of(x)
        if (own := attributes_of(x)) is not None:
            value = own.get(key, UNBOUND) if is_a(x, AnyModule) else self.note(name, own, key)
            if value is not UNBOUND:
                return value
        for cls in classes_of(x):
            if not is_library(cls.__module__):
                value = self.note(name, cls, key)
                if type(value) is MemberDescriptorType and not is_a(x, type):
                    return self.note(name, x, value)
                if type(value) is GetSetDescriptorType and not is_a(x, type):
                    # An extension's field, unless it is made anew each time, as a transpose is.
                    if (read := reader(x, value))() is read():
                        return self.note(name, x, value)
                if value is not UNBOUND:
                    return value
        return UNBOUND

    def bindings(self) -> list[Binding]:
        """Those that are worth checking on each call."""
        self._seen.clear()
        places, count = self._places, None
        while count != (count := len(places)):  # dropping one holder may free those that it held
            for key in list(places):
                if _references(places[key]) <= _OURS_ALONE:
                    del places[key]
        found = [
            bind(name, holder, key, first)
            for holder, keys in places.values()
            for key, (name, first) in keys.items()
        ]
        for ref, name, first in list(self._arrays.values()):
            if (array := ref()) is not None:
                found.append(bind(name, array, BYTES, first))
        self._arrays.clear()
        covered: set[int] = set()
        for name, module in self._modules.values():
            if id(module) not in covered:
                covered.update(map(id, module.modules()))
                found.append(Binding(f"the module {name}", module._guard(), True, comes_back=True))
        return found


def _references(entry: tuple[Any, Any]) -> int:
    return sys.getrefcount(entry[0])


_OURS_ALONE = _references((object(), None))


def _may_be_read(x: Any, key: str, mentions: Mentions) -> bool:
    if mentions.attributes[key]:  # `schedule.step()` does not read the number `self.step`
        own = (attributes_of(x) or {}).get(key, UNBOUND)
        return has(x, key) if own is UNBOUND else callable(own)
    return has(x, key)
