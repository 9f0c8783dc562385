"""What a function reads from outside while it is traced, so that `compile` notices a change.

Tracing runs the function, and Python reports each piece of code that starts or ends. `Places` is
given that code with its variables. Libraries' code is left out, since nobody edits it.
"""

from __future__ import annotations

import gc
import sys
from types import (
    CellType,
    CodeType,
    FrameType,
    FunctionType,
)
from typing import Any, TypeVar

from ...errors import warn
from ...pytrees.roles import AnyModule
from ...pytrees.tree import flatten_fields
from ...tensors.tensor import Tensor
from .bindings import UNBOUND, is_a
from .mentions import mentions_of
from .objects import (
    can_change,
    fields_of,
    has,
    is_library,
)
from .places import Places

T = TypeVar("T")
_REQUIRES_GRAD = vars(Tensor)["requires_grad"]
_COPIERS = "copy", "dataclasses"  # modules whose functions read every field of their first argument
_INSPECTORS = "fields", "is_dataclass"  # but for these
_NOTHING = mentions_of((lambda: None).__code__)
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
        self.places = Places()
        self._ignored: dict[int, CodeType] = {}
        self._running: list[tuple[Any, Any]] = [(None, {})]  # each frame, with its variables
        self._ended: list[tuple[FrameType, Any]] = []
        self.places.open(_NOTHING, getattr(fun, "__name__", "the function"), fun)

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
            self._follow(frame, frame.f_locals)  # some came out of calls
            if (caller := self._running[-1][0]) and can_change(type(result)):
                self.places.open(mentions_of(caller.f_code), "a result", result)
        # Before 3.13, Python now writes `f_locals` back. A fresh one undoes no thread's write.
        frame.f_locals  # noqa: B018
        return self._on_event

    def _on_call(self, frame: FrameType) -> bool:
        """Returns whether it is to be told of this frame's end."""
        code, caller = frame.f_code, frame.f_back
        if is_library(frame.f_globals.get("__name__")) and id(code) not in _observed:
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
        self._follow(frame, variables)
        owner = variables.get(code.co_varnames[0]) if code.co_argcount else None
        if can_change(type(owner)) and has(type(owner), code.co_name):
            # A method, which only Nabla or Python may have named, or `super()` have reached.
            for cls in type(owner).__mro__:
                self.places.attribute(f"{cls.__name__}.{code.co_name}", cls, code.co_name)
        if is_a(owner, AnyModule):  # a subclass may come to override a built-in layer's
            self.places.attribute(f"{type(owner).__name__}.forward", type(owner), "forward")
        return True

    def _follow(self, frame: FrameType, variables: Any) -> None:
        self.places.follow(frame.f_code, variables, frame.f_globals, id(frame.f_code) in _observed)

    def _on_library_call(self, frame: FrameType) -> None:
        """Such code is not followed, but it may read all of its first argument."""
        code = frame.f_code
        first = code.co_varnames[0] if code.co_argcount else ""
        is_copier = frame.f_globals.get("__name__") in _COPIERS and code.co_name not in _INSPECTORS
        is_copier |= (is_deep := code is flatten_fields.__code__)
        x = frame.f_locals.get(first) if is_copier or first == "self" else None
        if code is _REQUIRES_GRAD.fget.__code__:
            if frame.f_back is self._running[-1][0]:
                self.places.note("a tensor's requires_grad", x, _REQUIRES_GRAD)
        elif not (is_copier or is_a(x, AnyModule)):
            self._ignored[id(code)] = code
        elif self._running[-1][1] is not None:
            # `compile(layer.forward)` reaches the layer through no code of the user's.
            if is_a(x, AnyModule):
                self.places.meet(type(x).__name__, x)
            elif not is_a(x, type):
                self.places.open(_NOTHING, name := f"a copied {type(x).__name__}", x)
                for key in fields_of(x):
                    field = self.places.attribute(at := f"{name}.{key}", x, key)
                    if is_deep and key in frame.f_locals["fields"]:
                        self.places.open(_NOTHING, at, field)

    def _find_cells(self) -> None:
        """A frame shows the cells of its closure, which come last, only once it has ended."""
        while self._ended:
            frame, variables = self._ended.pop()
            if (code := frame.f_code).co_freevars and id(code) not in _observed:
                cells = [x for x in gc.get_referents(frame) if type(x) is CellType]
                for name, cell in zip(reversed(code.co_freevars), reversed(cells)):
                    if name in mentions_of(code).names:
                        self.places.note_cell(name, cell, variables.get(name, UNBOUND))
