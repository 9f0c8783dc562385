"""What a function reads from outside while it is traced, so that `compile` notices a change.

Tracing runs the function, and Python reports each piece of code that starts. From that code's
arguments, closure and globals, the attributes and items that it mentions are followed, and each
place on the way is noted with its value. When the trace is over, two kinds of place are dropped:
those that the function changed itself, such as a counter, and those in objects that died with it.
"""

from __future__ import annotations

import gc
import inspect
import os
import sys
import threading
from collections.abc import Callable
from functools import cache, partial
from operator import is_
from types import (
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple, TypeVar

from ...errors import warn
from ...pytrees.roles import AnyModule
from ...pytrees.tree import same_static
from ...tensors.number import Number
from ...tensors.scope import Clock, scopes
from .mentions import WHOLE, Mentions, mentions

T = TypeVar("T")
MAX_ITEMS = 1000  # a larger container would take too long to check on every call
_UNBOUND = object()
_LIBRARIES = frozenset(["nabla", "numpy", "scipy", "ml_dtypes", "opt_einsum"])
_STANDARD = os.path.dirname(os.__file__) + os.sep
_CONTAINERS = list, tuple, dict
_CELL = vars(CellType)["cell_contents"]
_PARTS = vars(FunctionType)["__code__"], vars(FunctionType)["__defaults__"]
_CACHED = type(cache(len))
_RESULT = "a result"
_observed: set[int] = set()  # the ids of Nabla's own code that counts as the user's


def observed(thing: T) -> T:
    """Marks a function or a class of Nabla's that reads what users set, such as `optimizer.lr`."""
    for member in vars(thing).values() if isinstance(thing, type) else [thing]:
        if type(function := getattr(member, "fget", member)) is FunctionType:
            _observed.add(id(function.__code__))
    return thing


class _Contents(tuple):
    """The items of a list, or the keys and values of a dict."""


def is_unchanged(now: Any, then: Any) -> bool:
    if type(now) is _Contents:
        is_same = lambda test: all(map(test, now, then))
        return len(now) == len(then) and (is_same(is_) or is_same(is_unchanged))
    # An equal list or dict will not do, since other bindings go on watching the old one.
    return now is then or (type(now).__hash__ is not None and same_static(now, then))


class Binding(NamedTuple):
    name: str  # as the user spells it
    read: Callable[[], Any]
    value: Any
    comes_back: bool = False  # as a module's mode does, so its trace is worth keeping

    def holds(self) -> bool:
        return is_unchanged(self.read(), self.value)


def _reader(holder: Any, key: Any) -> Callable[[], Any]:
    """`key` is one of a dict or a class, the descriptor of a slot, or WHOLE for the contents."""
    if key is WHOLE:
        values = holder.values if _is_a(holder, dict) else tuple
        return lambda: _Contents((*holder, *values()))
    if _is_a(holder, dict):
        return partial(dict.get, holder, key, _UNBOUND)  # type: ignore[arg-type]
    if _is_a(holder, type):
        return partial(vars(holder).get, key, _UNBOUND)

    def read() -> Any:
        try:
            return key.__get__(holder)
        except (AttributeError, ValueError):  # an empty slot or cell
            return _UNBOUND

    return read


class Outside:
    """Observes this thread within its `with` block."""

    def __init__(self) -> None:
        self._start = Clock.now
        self._modules: dict[int, tuple[str, Any]] = {}  # which watch their own attributes
        # For each holder, by id: itself, and for each key a name and the value first met.
        self._places: dict[int, tuple[Any, dict[Any, tuple[str, Any]]]] = {}
        self._seen: dict[Any, Any] = {}  # keeping an object stops another from taking its id
        self._running: list[tuple[FrameType, dict[str, Any] | None]] = []  # with its variables
        self._ended: list[tuple[FrameType, Any]] = []

    def __enter__(self) -> Outside:
        self._profiler: Any = sys.getprofile()
        sys.setprofile(self._on_event)
        return self

    def __exit__(self, error: object, *_: object) -> None:
        was_lost = sys.getprofile() != self._on_event
        sys.setprofile(self._profiler if callable(self._profiler) else None)
        if hasattr(self._profiler, "enable"):  # cProfile's, which Python cannot put back
            self._profiler.enable()
        self._find_cells()
        if was_lost and error is None:
            warn(
                "a profiler or a RecursionError inside a compiled function hid what it reads from "
                "outside. After you change a variable that it uses, call its clear_cache()."
            )

    def _on_event(self, frame: FrameType, event: str, result: Any) -> None:
        if type(self._profiler) in (FunctionType, MethodType):
            self._profiler(frame, event, result)
        if event == "call":
            if _is_library(frame.f_globals.get("__name__")) and id(frame.f_code) not in _observed:
                return
            self._on_call(frame)
        elif event == "return" and self._running and frame is self._running[-1][0]:
            if (entry := self._running.pop())[1] is not None:
                self._ended.append(entry)
                self._follow(frame.f_code, frame.f_locals)  # some came out of calls
                if self._running:
                    self._follow(self._running[-1][0].f_code, {_RESULT: result})
        else:
            return
        # Before 3.13, Python now writes `f_locals` back. A fresh one undoes no thread's write.
        frame.f_locals  # noqa: B018

    def _on_call(self, frame: FrameType) -> None:
        code, caller = frame.f_code, frame.f_back
        if self._running and self._running[-1][1] is None:
            return
        if caller and caller.f_code.co_filename.startswith("<frozen importlib"):
            return self._running.append((frame, None))  # an import runs much code, and only once
        self._find_cells()
        self._running.append((frame, variables := dict(frame.f_locals)))
        self._follow(code, variables)
        owner = variables.get(code.co_varnames[0]) if code.co_argcount else None
        if _has(type(owner), code.co_name):  # a method, which only Nabla or Python may have named
            for cls in type(owner).__mro__:  # any of which `super()` may have reached
                self._attribute(f"{cls.__name__}.{code.co_name}", cls, code.co_name)
        if _is_a(owner, AnyModule):  # a subclass may come to override a built-in layer's
            self._attribute(f"{type(owner).__name__}.forward", type(owner), "forward")
        if id(code) not in _observed:
            self._follow_globals(code, frame.f_globals)

    def _follow_globals(self, code: CodeType, space: dict[str, Any]) -> None:
        uses = mentions(code)
        self._follow(code, {name: self._note(name, space, name) for name in uses.globals})
        for name in uses.modules:
            self._follow(code, {_RESULT: sys.modules.get(name)})

    def _follow_unseen(self, function: FunctionType) -> None:
        """For one that a cache may answer for, or a generator, whose frame may never end."""
        code = function.__code__
        if id(function) not in self._seen:
            self._seen[id(function)] = function
            cells = zip(code.co_freevars, function.__closure__ or ())
            self._follow(code, {name: self._note(name, cell, _CELL) for name, cell in cells})
            self._follow_globals(code, function.__globals__)

    def _find_cells(self) -> None:
        """A frame shows the cells of its closure, which come last, only once it has ended."""
        while self._ended:
            frame, variables = self._ended.pop()
            cells = [x for x in gc.get_referents(frame) if type(x) is CellType]
            for name, cell in zip(reversed(frame.f_code.co_freevars), reversed(cells)):
                if id(frame.f_code) not in _observed:
                    place = name, variables.get(name, _UNBOUND)
                    self._places.setdefault(id(cell), (cell, {_CELL: place}))

    def _note(self, name: str, holder: Any, key: Any) -> Any:
        value = _reader(holder, key)()
        self._places.setdefault(id(holder), (holder, {}))[1].setdefault(key, (name, value))
        return value

    def _follow(self, code: CodeType, variables: Any) -> None:
        """Notes all that `code` mentions of these values, and of what they lead to."""
        uses = mentions(code)
        if (capture := scopes.capture) and id(code) not in _observed:
            capture.uses_is |= uses.uses_is
            asked = [variables.get(name) for name in uses.typed]
            capture.typed.update(*(x.sources for x in asked if type(x) is Number))
        pending = [(k, k, x) for k, x in variables.items() if k in uses.steps or k is _RESULT]
        while pending:
            name, last, x = pending.pop()
            if not _can_change(type(x)) or (visit := (id(code), last, id(x))) in self._seen:
                continue
            self._seen[visit], steps = x, uses.steps.get(last, {WHOLE})
            keys = {kind: [key for k, key in steps if k == kind] for kind in (".", "[]")}
            if _is_a(x, dict):
                for key in keys["[]"]:
                    pending.append((at := f"{name}[{key!r}]", key, self._note(at, x, key)))
            is_indexed = _is_a(x, dict) and len(keys["[]"]) == len(steps)
            if _is_a(x, _CONTAINERS) and not is_indexed and _count(x) <= MAX_ITEMS:
                items = x if _is_a(x, tuple) else self._note(f"an item of {name}", x, WHOLE)
                pending += [(name, WHOLE, item) for item in items]
            if len(keys["."]) < len(steps):  # it may go on under another name
                keys["."] += [key for key in uses.attributes if _may_be_read(x, key, uses)]
            for key in () if type(x) in _CONTAINERS else keys["."]:
                pending.append((at := f"{name}.{key}", key, self._attribute(at, x, key)))
            if type(x) is FunctionType and not _is_library(x.__module__):
                for part in _PARTS if x.__defaults__ else _PARTS[:1]:
                    self._note(name, x, part)  # which a notebook's autoreload replaces
                if x.__code__.co_flags & inspect.CO_GENERATOR:
                    self._follow_unseen(x)
            elif type(x) is _CACHED and type(inner := x.__wrapped__) is FunctionType:
                if not _is_library(inner.__module__):
                    self._follow_unseen(inner)
            elif _is_a(x, AnyModule) and x._born <= self._start:
                self._modules.setdefault(id(x), (name, x))

    def _attribute(self, name: str, x: Any, key: str) -> Any:
        """Its value, found without running any of the user's code."""
        if _is_a(x, ModuleType) and _is_library(vars(x).get("__name__")):
            return _UNBOUND
        if key == "__class__":
            return type(x)
        if (own := _attributes(x)) is not None:
            value = own.get(key, _UNBOUND) if _is_a(x, AnyModule) else self._note(name, own, key)
            if value is not _UNBOUND:
                return value
        for cls in _classes(x):
            if not _is_library(cls.__module__):
                value = self._note(name, cls, key)
                if type(value) is MemberDescriptorType and not _is_a(x, type):
                    return self._note(name, x, value)
                if value is not _UNBOUND:
                    return value
        return _UNBOUND

    def bindings(self) -> list[Binding]:
        """Those that are worth checking on each call."""
        self._seen.clear()
        places, count = self._places, None
        while count != (count := len(places)):  # dropping one holder may free those that it held
            for key in list(places):
                if _references(places[key]) <= _OURS_ALONE:
                    del places[key]
        found = []
        for holder, keys in places.values():
            for key, (name, first) in keys.items():
                binding = Binding(name, read := _reader(holder, key), read())
                # What the function changes itself would spoil the trace of every other signature.
                # But what it only sets up, as on its first call, is watched from now on.
                if first is None or first is _UNBOUND or is_unchanged(binding.value, first):
                    found.append(binding)
                elif key is WHOLE and _is_a(holder, dict):  # it may have changed a few items only
                    then = zip(first, first[len(first) // 2 :])
                    items = [Binding(name, _reader(holder, k), x) for k, x in then]
                    found += [item for item in items if item.holds()]
        covered: set[int] = set()
        for name, module in self._modules.values():
            if id(module) not in covered:
                covered.update(map(id, module.modules()))
                found.append(Binding(f"the module {name}", module._guard(), True, True))
        return found


def _references(entry: tuple[Any, Any]) -> int:
    return sys.getrefcount(entry[0])


_OURS_ALONE = _references((object(), None))


@cache
def _is_library(module: Any) -> bool:
    """Whether a module, by name, is Python's or one that Nabla is made of. Nobody edits those."""
    if (root := str(module).partition(".")[0]) not in sys.stdlib_module_names:
        return root in _LIBRARIES or root.startswith("namedtuple_")  # whose code Python writes
    if module == "collections":  # whose `UserDict` and `ChainMap` hold the user's values
        return False
    file = getattr(sys.modules.get(root), "__file__", None)
    return file is None or file.startswith(_STANDARD)  # or else it is the user's `trace.py`


def _is_a(x: Any, cls: Any) -> bool:
    return issubclass(type(x), cls)  # `isinstance` would run a proxy's own code


def _can_change(cls: type) -> bool:
    return (
        bool(cls.__dictoffset__)
        or issubclass(cls, (*_CONTAINERS, threading.local))
        or not _is_library(cls.__module__)
    )


def _attributes(x: Any) -> dict[str, Any] | None:
    if _is_a(x, threading.local):
        return threading.local.__getattribute__(x, "__dict__")
    has_dict = type(x).__dictoffset__ and not _is_a(x, type)
    return object.__getattribute__(x, "__dict__") if has_dict else None


def _classes(x: Any) -> tuple[type, ...]:
    return (x if _is_a(x, type) else type(x)).__mro__


def _has(x: Any, key: str) -> bool:
    return key in (_attributes(x) or ()) or any(key in vars(cls) for cls in _classes(x))


def _may_be_read(x: Any, key: str, uses: Mentions) -> bool:
    if key in uses.methods:  # `schedule.step()` does not read the number `self.step`
        own = (_attributes(x) or {}).get(key, _UNBOUND)
        return _has(x, key) if own is _UNBOUND else callable(own)
    return key in uses.optional or _has(x, key)


def _count(container: Any) -> int:
    """Its items and theirs, counted only until they are too many."""
    pending, count = [container], 0
    while pending and (count := count + len(item := pending.pop()) + 1) <= MAX_ITEMS:
        values = item.values() if _is_a(item, dict) else item
        pending += [x for x in values if _is_a(x, _CONTAINERS)]
    return count
