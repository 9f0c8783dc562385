"""A checkpoint's containers as JSON, so that plain ones can be built again without `like`.

A leaf is the name of its kind. A container is `[class name, keys, children]`, where the keys are
null unless it is a dict. One that only its own class can build is `[class name]`.
"""

from __future__ import annotations

import ast
import re
from collections import OrderedDict
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from ..pytrees.tree import LEAF, PyTreeDef
from ..tensors.devices import place
from ..tensors.handle import wrap

_PLAIN = {cls.__name__: cls for cls in (list, tuple, dict, OrderedDict, type(None))}
_KEY = re.compile(r"""\[("(?:[^"\\]|\\.)*"|[^\]]*)\]""")


class NeedsLike(Exception):
    """Says which part of the tree is no plain container."""


def _is_plain_key(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_plain_key, key))
    return key is None or type(key) in (bool, int, float, str)


def _key(stored: Any) -> Any:
    return tuple(map(_key, stored)) if type(stored) is list else stored


def outline_of(treedef: PyTreeDef, leaves: Iterator[Any]) -> Any:
    if treedef is LEAF:
        leaf = next(leaves)
        is_numpy = isinstance(leaf, (np.ndarray, np.generic))
        return ("scalar" if isinstance(leaf, np.generic) else "ndarray") if is_numpy else "leaf"
    if treedef.cls in _PLAIN.values() and _is_plain_key(treedef.static):
        children = [outline_of(child, leaves) for child in treedef.children]
        return [treedef.cls.__name__, treedef.static, children]
    list(islice(leaves, treedef.num_leaves))
    return [treedef.cls.__name__ + " with keys of a class" * (treedef.cls in _PLAIN.values())]


def _leaf(stored: Any, kind: str = "leaf") -> Any:
    if kind == "leaf":
        return wrap(place(stored)) if type(stored) is np.ndarray else stored
    return stored[()] if kind == "scalar" else stored


def from_outline(outline: Any, stored: dict[str, Any], path: str = "tree") -> Any:
    if type(outline) is str:
        return _leaf(stored[path], outline)
    if len(outline) == 1:
        raise NeedsLike(f"{path} is a {outline[0]}")
    name, keys, items = outline
    node = PyTreeDef(_PLAIN[name], _key(keys), [LEAF] * len(items))
    parts = zip(items, node.names(), strict=True)
    return node.unflatten(from_outline(item, stored, path + step) for item, step in parts)


def _keys_of(path: str) -> list[Any]:
    """`tree["w"][0]` gives ["w", 0]."""
    steps = _KEY.findall(path)
    try:
        if path == "tree" + "".join(f"[{step}]" for step in steps):
            return [ast.literal_eval(step) for step in steps]
    except (ValueError, SyntaxError):
        pass
    raise NeedsLike(f"{path} is part of a class")


def from_paths(stored: dict[str, Any]) -> Any:
    """For a file with no outline. The keys 0 to n - 1 make a list, and any others a dict."""

    def built(entries: list[tuple[list[Any], Any]]) -> Any:
        if not entries[0][0]:
            return _leaf(entries[0][1])
        groups: dict[Any, list[Any]] = {}
        for (key, *rest), value in entries:
            groups.setdefault(key, []).append((rest, value))
        if all(type(key) is int and 0 <= key < len(groups) for key in groups):
            return [built(groups[i]) for i in range(len(groups))]
        return {key: built(group) for key, group in groups.items()}

    return built([(_keys_of(path), value) for path, value in stored.items()]) if stored else None
