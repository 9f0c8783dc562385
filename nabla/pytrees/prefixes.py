"""Trees that stop short of the leaves, and that may address a module's parts by dotted names."""

from __future__ import annotations

import re
from typing import Any

from .roles import AnyModule, AnyView, every_name
from .tree import KINDS, LEAF, PyTreeDef, tree_flatten, tree_leaves


def by_path(tree: Any) -> dict[str, Any]:
    """Each leaf, and each None, under its path."""
    leaves, treedef = tree_flatten(tree, lambda x: x is None)
    return dict(zip(treedef.paths(), leaves))


def spread_prefix(prefix: Any, treedef: PyTreeDef, path: str) -> list[Any]:
    """The prefix's entry for each leaf, or None. `path` names the prefix in errors."""
    if prefix is None or KINDS[type(prefix)] is None:
        return [prefix] * treedef.num_leaves
    if treedef is LEAF:
        if tree_leaves(prefix):
            raise ValueError(f"{path} is {prefix!r:.60}, but the value there is a single leaf")
        return [None]
    if issubclass(treedef.cls, AnyView):  # its leaves have the paths of its module's
        (treedef,) = treedef.children
    if issubclass(treedef.cls, AnyModule):
        return _spread_over_module(prefix, treedef, path)
    parts = zip(treedef.children_of(prefix, lambda: path), treedef.children, treedef.names())
    return [x for item, child, name in parts for x in spread_prefix(item, child, path + name)]


def _words(path: str) -> tuple[str, ...]:
    """The same for `.layers[0].weight` and for `["layers.0"]["weight"]`."""
    return tuple(re.findall(r'[^][."]+', path))


def _spread_over_module(prefix: Any, treedef: PyTreeDef, path: str) -> list[Any]:
    """A module is one flat node, so its prefixes go by name, and the longest name decides."""
    entries = {_words(key): x for key, x in by_path(prefix).items() if x is not None}
    markers, known = [object() for _ in range(treedef.num_leaves)], set()
    found: dict[int, dict[str, Any]] = {id(marker): {} for marker in markers}
    for dotted, item in every_name(treedef.unflatten(markers)):
        name = _words(dotted)
        starts = [name[:end] for end in range(len(name), 0, -1)]
        known.update(starts)
        if id(item) in found and (start := next((s for s in starts if s in entries), None)):
            found[id(item)][".".join(name)] = entries[start]
    if unknown := [".".join(key) for key in entries if key not in known]:
        raise ValueError(
            f"{path} has an entry for {unknown[0]!r}, but the {treedef.cls.__name__} has no such "
            "attribute"
        )
    chosen = [next(iter(own.values()), None) for own in found.values()]
    for entry, own in zip(chosen, found.values()):
        if len(own) > 1 and any(other != entry for other in own.values()):
            raise ValueError(f"{path} must agree on a tied weight, but gives {own}")
    return chosen
