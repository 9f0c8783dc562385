"""What a function reads from outside while it is traced, so that `compile` notices a change.

Tracing runs the function, and Python reports each piece of code that starts. The paths that this
code mentions are followed from its variables, and each place on the way is noted with its value.
Places in objects that die with the trace are dropped at the end.
"""

from __future__ import annotations

import fnmatch
import gc
import inspect
import os
import sys
import threading
import weakref
from collections import defaultdict, deque
from functools import cache, lru_cache, partial
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, TypeVar

import numpy as np

from ...errors import warn
from ...pytrees.roles import AnyModule
from ...pytrees.tree import flatten_fields
from ...tensors.number import Number
from ...tensors.scope import Clock, scopes
from ...tensors.tensor import Tensor
from .bindings import BYTES, UNBOUND, WHOLE, Binding, bind, is_a, reader
from .mentions import IF_DICT, LENGTH, Mentions, Path, pattern_of

T = TypeVar("T")
_LIBRARIES = frozenset(["nabla", "numpy", "scipy", "ml_dtypes", "opt_einsum"])
_STANDARD = os.path.dirname(os.__file__) + os.sep
_CONTAINERS = list, tuple, dict, set, frozenset, deque
# Through these, such as a `d.get` or a `d.values()` that was kept, C code reads another object.
_VIEWS = MappingProxyType, BuiltinMethodType, MethodWrapperType, partial
_VIEWS += type({}.keys()), type({}.values()), type({}.items())  # type: ignore[assignment]
_REQUIRES_GRAD = vars(Tensor)["requires_grad"]
_CELL = vars(CellType)["cell_contents"]
_PARTS = vars(FunctionType)["__code__"], vars(FunctionType)["__defaults__"]
_KEYWORDS = vars(FunctionType)["__kwdefaults__"]
_CACHED = type(cache(len))
_COPIERS = "copy", "dataclasses"  # modules whose functions read every field of their first argument
_INSPECTORS = "fields", "is_dataclass"  # but for these
_WRITERS = "append", "appendleft", "extend", "add"  # methods that read nothing
_FORM = "shape", "ndim", "size", "dtype", "nbytes", "device", "dim", "numel"  # of an array
_mentions = lru_cache(maxsize=4096)(Mentions)
_NOTHING = _mentions((lambda: None).__code__)
_observed: set[int] = set()  # the ids of Nabla's own code that counts as the user's


def observed(thing: T) -> T:
    """Marks a function or a class of Nabla's that reads what users set, such as `optimizer.lr`."""
    for member in vars(thing).values() if isinstance(thing, type) else [thing]:
        if type(function := getattr(member, "fget", member)) is FunctionType:
            _observed.add(id(function.__code__))
    return thing


class Outside:
    """Observes this thread within its `with` block."""

    def __init__(self, fun: Any) -> None:
        self._start = Clock.now
        self._modules: dict[int, tuple[str, Any]] = {}  # which watch their own attributes
        # For each holder, by id: itself, and for each key a name and the value first met.
        self._places: dict[int, tuple[Any, dict[Any, tuple[str, Any]]]] = {}
        self._arrays: dict[int, tuple[weakref.ref[Any], str, Any]] = {}  # too large to keep alive
        # Patterns of the names that a piece of code hands to `getattr`, with who knows what object.
        self._asked: dict[Mentions, set[str]] = defaultdict(set)
        self._seen: dict[Any, Any] = {}  # keeping an object stops another from taking its id
        self._ignored: dict[int, CodeType] = {}
        self._running: list[tuple[Any, Any]] = [(None, {})]  # each frame, with its variables
        self._ended: list[tuple[FrameType, Any]] = []
        self._open(_NOTHING, getattr(fun, "__name__", "the function"), fun)

    def __enter__(self) -> Outside:
        # A profiler that is written in C cannot be put back, so it keeps its hook.
        hooks: Any = (sys.getprofile, sys.setprofile), (sys.gettrace, sys.settrace)
        self._get_hook, self._set_hook = hooks[sys.getprofile() is not None]
        self._before: Any = self._get_hook()
        self._set_hook(self._on_event)
        return self

    def __exit__(self, error: object, *_: object) -> None:
        was_lost = self._get_hook() != self._on_event
        self._set_hook(self._before)
        self._find_cells()
        if was_lost and error is None:
            warn(
                "a profiler or a RecursionError inside a compiled function hid what it reads from "
                "outside. After you change a variable that it uses, call its clear_cache()."
            )

    def _on_event(self, frame: FrameType, event: str, result: Any) -> Any:
        if event == "call":
            # Nearly all calls are of Nabla's own code, so the first test has to be quick.
            if id(frame.f_code) in self._ignored or not self._on_call(frame):
                return None
        elif event != "return" or frame is not self._running[-1][0]:
            return None
        elif (entry := self._running.pop())[1] is not None:
            self._ended.append(entry)
            self._follow(frame.f_code, frame.f_locals, frame.f_globals)  # some came out of calls
            if (caller := self._running[-1][0]) and _can_change(type(result)):
                self._open(_mentions(caller.f_code), "a result", result)
        # Before 3.13, Python now writes `f_locals` back. A fresh one undoes no thread's write.
        frame.f_locals  # noqa: B018
        return self._on_event

    def _on_call(self, frame: FrameType) -> bool:
        """Returns whether it is to be told of this frame's end."""
        code, caller = frame.f_code, frame.f_back
        if _is_library(frame.f_globals.get("__name__")) and id(code) not in _observed:
            self._on_library_call(frame)
            return False
        if self._running[-1][1] is None:
            return False
        # An import runs much code, and only once. The garbage collector calls back at any time.
        is_import = caller and caller.f_code.co_filename.startswith("<frozen importlib")
        if is_import or any(getattr(f, "__code__", None) is code for f in gc.callbacks):
            self._running.append((frame, None))
            return True
        self._find_cells()
        self._running.append((frame, variables := dict(frame.f_locals)))
        self._follow(code, variables, frame.f_globals)
        owner = variables.get(code.co_varnames[0]) if code.co_argcount else None
        if _can_change(type(owner)) and _has(type(owner), code.co_name):
            # A method, which only Nabla or Python may have named, or `super()` have reached.
            for cls in type(owner).__mro__:
                self._attribute(f"{cls.__name__}.{code.co_name}", cls, code.co_name)
        if is_a(owner, AnyModule):  # a subclass may come to override a built-in layer's
            self._attribute(f"{type(owner).__name__}.forward", type(owner), "forward")
        return True

    def _on_library_call(self, frame: FrameType) -> None:
        """Such code is not followed, but it may read all of its first argument."""
        code = frame.f_code
        first = code.co_varnames[0] if code.co_argcount else ""
        is_copier = frame.f_globals.get("__name__") in _COPIERS and code.co_name not in _INSPECTORS
        is_copier |= (is_deep := code is flatten_fields.__code__)
        x = frame.f_locals.get(first) if is_copier or first == "self" else None
        if code is _REQUIRES_GRAD.fget.__code__:
            if frame.f_back is self._running[-1][0]:
                self._note("a tensor's requires_grad", x, _REQUIRES_GRAD)
        elif not (is_copier or is_a(x, AnyModule)):
            self._ignored[id(code)] = code
        elif self._running[-1][1] is not None:
            # `compile(layer.forward)` reaches the layer through no code of the user's.
            if is_a(x, AnyModule):
                self._meet(type(x).__name__, x)
            elif not is_a(x, type):
                self._open(_NOTHING, name := f"a copied {type(x).__name__}", x)
                for key in _fields(x):
                    field = self._attribute(at := f"{name}.{key}", x, key)
                    if is_deep and key in frame.f_locals["fields"]:
                        self._open(_NOTHING, at, field)

    def _find_cells(self) -> None:
        """A frame shows the cells of its closure, which come last, only once it has ended."""
        while self._ended:
            frame, variables = self._ended.pop()
            if (code := frame.f_code).co_freevars and id(code) not in _observed:
                cells = [x for x in gc.get_referents(frame) if type(x) is CellType]
                for name, cell in zip(reversed(code.co_freevars), reversed(cells)):
                    if name in _mentions(code).names:
                        place = name, variables.get(name, UNBOUND)
                        self._places.setdefault(id(cell), (cell, {_CELL: place}))

    def _note(self, name: str, holder: Any, key: Any) -> Any:
        value = reader(holder, key)()
        self._places.setdefault(id(holder), (holder, {}))[1].setdefault(key, (name, value))
        return value

    def _follow(self, code: CodeType, variables: Any, space: dict[str, Any]) -> None:
        """Notes all that `code` mentions of these variables and globals."""
        mentions, is_ours = _mentions(code), id(code) in _observed

        def value(kind: str, name: Any) -> Any:
            if kind in ("constant", "globals", "like"):
                return {"constant": name, "globals": space, "like": UNBOUND}[kind]
            own = variables.get(name, UNBOUND)  # for `eval`, it may come before a global
            if kind == "local" or is_ours or (own is not UNBOUND and own is not space.get(name)):
                return own
            return self._note(name, space, name)

        end_of = partial(self._end_of, mentions, value)
        capture = None if is_ours else scopes.capture
        for path, taker in mentions.uses:
            name, x = end_of(path)
            if capture and type(x) is Number and taker == (("global", "type"),):
                capture.typed.update(x.sources)
            if _can_change(type(x)):
                if taker is None or (taker and _is_users(end_of(taker)[1])):
                    self._meet(name, x)  # what that function does with it will be seen
                else:
                    self._open(mentions, name, x)
        for module in mentions.modules:
            self._open(mentions, module, sys.modules.get(module))
        if capture:
            capture.uses_is |= mentions.uses_is

    def _end_of(self, mentions: Mentions, value: Any, path: Path) -> tuple[str, Any]:
        name, x = path[0][1] or "globals()", value(*path[0])
        for step in path[1:]:
            self._meet(name, x)
            if step[0] == "named by":
                key = self._end_of(mentions, value, step[1])[1]  # perhaps of a `StrEnum`
                step = ".", str.__str__(key) if is_a(key, str) else pattern_of(step[1])
                if x is UNBOUND or hasattr(type(x), "__get__"):  # such as a property
                    self._asked[mentions].add(step[1])
            if _can_change(type(x)):
                name, x = self._step(mentions, name, x, step, value)
            else:
                x = UNBOUND
        return name, x

    def _step(self, mentions: Mentions, name: str, x: Any, step: Any, value: Any) -> Any:
        """The name and the value one step further. If that is not known, all of x is noted."""
        if step[0] == "." and "*" in step[1]:
            for field in self._matches(name, x, step[1]):
                self._open(mentions, at := f"{name}.{field}", self._attribute(at, x, field))
            return name, UNBOUND
        if step[0] == ".":
            if is_a(x, _CONTAINERS + _VIEWS) and step[1] not in _WRITERS:
                self._open(mentions, name, x)
            elif _is_array(x) and step[1] not in _FORM:
                self._open(mentions, name, x)
            return (name := f"{name}.{step[1]}"), self._attribute(name, x, step[1])
        if step == IF_DICT and is_a(x, dict):
            return name, x
        if step == LENGTH and _is_array(x):
            return name, UNBOUND
        if step == LENGTH and is_a(x, _CONTAINERS):
            return name, self._note(f"len({name})", x, len)
        key = None if step in (IF_DICT, LENGTH) else value(*step)
        key = key.example if type(key) is Number else key
        kinds = (str, int) if is_a(x, dict) else (int,) if type(x) in (list, tuple) else ()
        if type(key) in kinds:
            return (name := f"{name}[{key!r}]"), self._note(name, x, key)
        self._open(mentions, name, x)
        return name, UNBOUND

    def _open(self, mentions: Mentions, name: str, x: Any) -> None:
        """For a value that may go anywhere: notes its items, each of its attributes that the code
        asks of any object, and the same of what these lead to."""
        pending, start, asked = [(name, x)], x, self._asked[mentions]
        while pending:
            name, x = pending.pop()
            if not _can_change(type(x)) or (visit := (mentions, len(asked), id(x))) in self._seen:
                continue
            if _is_array(x):
                if id(x) not in self._arrays:
                    ref = weakref.ref(x, partial(self._arrays.pop, id(x)))
                    self._arrays[id(x)] = ref, name, reader(x, BYTES)()
                continue
            self._seen[visit] = x
            self._meet(name, x)
            if is_a(x, _CONTAINERS):
                is_fixed = is_a(x, (tuple, frozenset))
                items = x if is_fixed else self._note(f"an item of {name}", x, WHOLE)
                if any(map(_can_change, set(map(type, items)))):
                    pending += [(name, item) for item in items]
            elif type(x) is partial and _is_users(_unbound(x.func)):  # its reads will be seen
                self._note(f"a keyword of {name}", x.keywords, WHOLE)
                pending.append((name, _unbound(x.func)))
            elif is_a(x, _VIEWS) and getattr(x, "__name__", "") not in _WRITERS:
                pending += [(name, held) for held in gc.get_referents(x)]
            if type(x) in _CONTAINERS:
                continue
            keys = [key for key in mentions.attributes if _may_be_read(x, key, mentions)]
            for pattern in asked:
                if "*" not in pattern:
                    keys.append(pattern)
                # An imported package or a class among the fields would lead to all of Python.
                elif x is start or not is_a(x, (ModuleType, type)):
                    keys += self._matches(name, x, pattern)
            pending += [(at := f"{name}.{key}", self._attribute(at, x, key)) for key in keys]

    def _matches(self, name: str, x: Any, pattern: str) -> list[str]:
        if (own := _attributes(x)) is not None and not is_a(x, (AnyModule, FunctionType)):
            self._note(f"an attribute of {name}", own, len)  # one may be added
        return fnmatch.filter(_fields(x), pattern)

    def _meet(self, name: str, x: Any) -> None:
        """Notes what matters of a module or a function, whatever is done with it."""
        if id(x) in self._seen or not is_a(x, (AnyModule, FunctionType, _CACHED)):
            return
        self._seen[id(x)] = x
        if is_a(x, AnyModule) and x._born <= self._start:
            self._modules[id(x)] = name, x
        elif _is_users(function := x.__wrapped__ if type(x) is _CACHED else x):
            for part in _PARTS if function.__defaults__ else _PARTS[:1]:
                self._note(name, function, part)  # which a notebook's autoreload replaces
            if function.__kwdefaults__:
                self._note(f"a default of {name}", self._note(name, function, _KEYWORDS), WHOLE)
            # A cache may answer for its function, and a generator's frame may never end.
            if function is not x or x.__code__.co_flags & inspect.CO_GENERATOR:
                cells = zip(function.__code__.co_freevars, function.__closure__ or ())
                variables = {name: self._note(name, cell, _CELL) for name, cell in cells}
                self._follow(function.__code__, variables, function.__globals__)

    def _attribute(self, name: str, x: Any, key: str) -> Any:
        """Its value, found without running any of the user's code."""
        if is_a(x, ModuleType) and _is_library(vars(x).get("__name__")):
            return part if is_a(part := vars(x).get(key), ModuleType) else UNBOUND
        if key in ("__class__", "__dict__"):
            return type(x) if key == "__class__" else _attributes(x)
        if (own := _attributes(x)) is not None:
            value = own.get(key, UNBOUND) if is_a(x, AnyModule) else self._note(name, own, key)
            if value is not UNBOUND:
                return value
        for cls in _classes(x):
            if not _is_library(cls.__module__):
                value = self._note(name, cls, key)
                if type(value) is MemberDescriptorType and not is_a(x, type):
                    return self._note(name, x, value)
                if type(value) is GetSetDescriptorType and not is_a(x, type):
                    # An extension's field, unless it is made anew each time, as a transpose is.
                    if (read := reader(x, value))() is read():
                        return self._note(name, x, value)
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


@cache
def _is_library(module: Any) -> bool:
    """Whether a module, by name, is Python's or one that Nabla is made of. Nobody edits those."""
    if (root := str(module).partition(".")[0]) not in sys.stdlib_module_names:
        return root in _LIBRARIES or root.startswith("namedtuple_")  # whose code Python writes
    if module == "collections":  # whose `UserDict` and `ChainMap` hold the user's values
        return False
    file = getattr(sys.modules.get(root), "__file__", None)
    return file is None or file.startswith(_STANDARD)  # or else it is the user's `trace.py`


def _is_users(x: Any) -> bool:
    """Whether it is a function whose code is observed when it runs."""
    return type(x) is FunctionType and not _is_library(x.__globals__.get("__name__"))


def _unbound(x: Any) -> Any:
    return x.__func__ if type(x) is MethodType else x


def _can_change(cls: type) -> bool:
    return (
        bool(cls.__dictoffset__)
        or issubclass(cls, (*_CONTAINERS, *_VIEWS, threading.local, np.ndarray))
        or not _is_library(cls.__module__)
    )


def _is_array(x: Any) -> bool:
    """Whether it is an array that can be written to: NumPy's or PyTorch's."""
    if is_a(x, np.ndarray):
        return x.flags.writeable or _is_array(x.base)
    return is_a(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def _fields(x: Any) -> list[str]:
    """The names of all the data that a user's object, class or Python module holds."""
    spaces: list[Any] = [vars(cls) for cls in _classes(x) if not _is_library(cls.__module__)]
    if spaces or is_a(x, ModuleType) or type(x).__module__ in ("types", "argparse"):
        spaces.append(_attributes(x) or ())
    return [key for space in spaces for key in [*space] if type(key) is str and key[:2] != "__"]


def _attributes(x: Any) -> dict[str, Any] | None:
    if is_a(x, threading.local):
        return threading.local.__getattribute__(x, "__dict__")
    has_dict = type(x).__dictoffset__ and not is_a(x, type)
    return object.__getattribute__(x, "__dict__") if has_dict else None


def _classes(x: Any) -> tuple[type, ...]:
    return (x if is_a(x, type) else type(x)).__mro__


def _has(x: Any, key: str) -> bool:
    return key in (_attributes(x) or ()) or any(key in vars(cls) for cls in _classes(x))


def _may_be_read(x: Any, key: str, mentions: Mentions) -> bool:
    if mentions.attributes[key]:  # `schedule.step()` does not read the number `self.step`
        own = (_attributes(x) or {}).get(key, UNBOUND)
        return _has(x, key) if own is UNBOUND else callable(own)
    return _has(x, key)
