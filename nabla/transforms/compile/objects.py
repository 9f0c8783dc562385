"""What can be known of an object without running any of the user's code."""

from __future__ import annotations

import os
import sys
import threading
from collections import deque
from functools import cache, partial
from types import (
    BuiltinMethodType,
    FunctionType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np

from .bindings import is_a

_LIBRARIES = frozenset(["nabla", "numpy", "scipy", "ml_dtypes", "opt_einsum"])
_STANDARD = os.path.dirname(os.__file__) + os.sep
CONTAINERS = list, tuple, dict, set, frozenset, deque
# Through these, such as a `d.get` or a `d.values()` that was kept, C code reads another object.
VIEWS = MappingProxyType, BuiltinMethodType, MethodWrapperType, partial
VIEWS += type({}.keys()), type({}.values()), type({}.items())  # type: ignore[assignment]


@cache
def is_library(module: Any) -> bool:
    """Whether a module, by name, is Python's or one that Nabla is made of. Nobody edits those."""
    if (root := str(module).partition(".")[0]) not in sys.stdlib_module_names:
        return root in _LIBRARIES or root.startswith("namedtuple_")  # whose code Python writes
    if module == "collections":  # whose `UserDict` and `ChainMap` hold the user's values
        return False
    file = getattr(sys.modules.get(root), "__file__", None)
    return file is None or file.startswith(_STANDARD)  # or else it is the user's `trace.py`


def is_users(x: Any) -> bool:
    """Whether it is a function whose code is observed when it runs."""
    return type(x) is FunctionType and not is_library(x.__globals__.get("__name__"))


def unbound(x: Any) -> Any:
    return x.__func__ if type(x) is MethodType else x


def can_change(cls: type) -> bool:
    return (
        bool(cls.__dictoffset__)
        or issubclass(cls, (*CONTAINERS, *VIEWS, threading.local, np.ndarray))
        or not is_library(cls.__module__)
    )


def is_writable(x: Any) -> bool:
    """Whether it is an array that can be written to: NumPy's or PyTorch's."""
    if is_a(x, np.ndarray):
        return x.flags.writeable or is_writable(x.base)
    return is_a(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def fields_of(x: Any) -> list[str]:
    """The names of all the data that a user's object, class or Python module holds."""
    spaces: list[Any] = [vars(cls) for cls in classes_of(x) if not is_library(cls.__module__)]
    if spaces or is_a(x, ModuleType) or type(x).__module__ in ("types", "argparse"):
        spaces.append(attributes_of(x) or ())
    return [key for space in spaces for key in [*space] if type(key) is str and key[:2] != "__"]


def attributes_of(x: Any) -> dict[str, Any] | None:
    if is_a(x, threading.local):
        return threading.local.__getattribute__(x, "__dict__")
    has_dict = type(x).__dictoffset__ and not is_a(x, type)
    return object.__getattribute__(x, "__dict__") if has_dict else None


def classes_of(x: Any) -> tuple[type, ...]:
    return (x if is_a(x, type) else type(x)).__mro__


def has(x: Any, key: str) -> bool:
    return key in (attributes_of(x) or ()) or any(key in vars(cls) for cls in classes_of(x))
