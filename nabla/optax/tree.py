"""What Optax's loops ask of a state or a gradient. `tree_utils` has these under longer names."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..pytrees.tree import KINDS
from ..tensors.tensor import Tensor
from . import formulas as f
from .leaves import Leaves

__all__ = ["get", "norm"]


def _found(tree: Any, key: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, dict):
        items = list(tree.items())
    elif isinstance(tree, (tuple, list)) and KINDS[type(tree)]:
        items = list(zip(getattr(tree, "_fields", range(len(tree))), tree))
    else:
        return
    for name, item in items:
        if key in (name, type(item).__name__ if hasattr(item, "_fields") else name):
            yield f"{path}.{name}", item
        else:
            yield from _found(item, key, f"{path}.{name}")


def get(tree: Any, key: Any, default: Any = None) -> Any:
    """The one field, dict entry or named tuple of a state that has this name, at any depth."""
    found = dict(_found(tree, key, "state"))
    if len(found) > 1:
        raise KeyError(f"{key!r} names several parts of the state: {', '.join(found)}")
    return next(iter(found.values()), default)


def norm(tree: Any, *, squared: bool = False) -> Tensor:
    """The Euclidean norm of all the trained leaves together, or its square."""
    values = Leaves("norm", tree, "tree").values
    return f.dot(values, values) if squared else f.norm(*values)
