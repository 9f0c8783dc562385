"""`Tensor` and the NumPy-like functions: broadcasting, promotion and checks on the user's input."""

# ruff: noqa: F401

import sys
from typing import Any

from . import tensor  # first, since it and the functions refer to each other

# isort: split
from . import (
    contraction,
    creation,
    devices,
    elementwise,
    gathering,
    handle,
    indexing,
    matrices,
    reduction,
    repeating,
    shaping,
    sorting,
    special,
    statistics,
)


def __getattr__(name: str) -> Any:
    """`nabla.ops.f` is the top level's `nabla.f`, as it is in nabla-ml."""
    top = sys.modules["nabla"]
    if name in vars(top).get("__all__", ()) and callable(found := getattr(top, name)):
        return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
