"""Masks and labels, from any of their forms to one entry for each leaf."""

from __future__ import annotations

from typing import Any

from ..pytrees.prefixes import spread_prefix
from ..pytrees.tree import tree_leaves
from .leaves import Leaves


def is_function(x: Any) -> bool:
    """A module of bools can be called too, but it is a mask."""
    return callable(x) and all(map(callable, tree_leaves(x)))


def spread(leaves: Leaves, prefix: Any, what: str) -> list[Any]:
    """An entry for each leaf, from a tree, a prefix of one, or a function that gives either."""
    if is_function(prefix):
        prefix = prefix(leaves.treedef.unflatten(leaves.all))
    return spread_prefix(prefix, leaves.treedef, f"{leaves.name}: {what}")
