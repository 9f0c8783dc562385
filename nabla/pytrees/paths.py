"""The path of a leaf as a tuple of keys, in JAX's terms."""

from __future__ import annotations

import json
import re
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from .tree import LEAF, PyTreeDef

KeyPath = tuple[Any, ...]
_STEP = re.compile(r'\.([^.\[]+)|\[(\d+)\]|\[("(?:[^"\\]|\\.)*")\]|\[([^\]]*)\]')


@dataclass(frozen=True)
class DictKey:
    """An item of a dict."""

    key: Any

    def __str__(self) -> str:
        return f"[{self.key!r}]"


@dataclass(frozen=True)
class SequenceKey:
    """An item of a list or a tuple."""

    idx: int

    def __str__(self) -> str:
        return f"[{self.idx}]"


@dataclass(frozen=True)
class GetAttrKey:
    """An attribute of a module, a dataclass or a named tuple."""

    name: str

    def __str__(self) -> str:
        return f".{self.name}"


@dataclass(frozen=True)
class FlattenedIndexKey:
    """A child of a container that was registered with no names."""

    key: int

    def __str__(self) -> str:
        return f"[<flat index {self.key}>]"


class Keyed(NamedTuple):
    """The static data of a container that gives the keys of its children itself."""

    data: Any
    keys: tuple[Any, ...]


def keystr(keys: Iterable[Any], *, simple: bool = False, separator: str = "") -> str:
    """A path as text: `['dense'][0]`, or with `simple=True, separator="/"`, `dense/0`."""
    ours = DictKey, SequenceKey, GetAttrKey, FlattenedIndexKey
    bare = lambda key: next(iter(vars(key).values())) if isinstance(key, ours) else key
    return separator.join(str(bare(key) if simple else key) for key in keys)


def _parsed(name: str) -> Iterator[Any]:
    """A module is one node, whose children have names of several steps: `.layers[0].weight`."""
    for attribute, index, text, other in _STEP.findall(name):
        if attribute or index:
            yield GetAttrKey(attribute) if attribute else SequenceKey(int(index))
        else:
            yield DictKey(json.loads(text) if text else other)


def _steps(node: PyTreeDef) -> list[KeyPath]:
    """How to get from a container to each of its children."""
    if node.cls in (dict, OrderedDict, defaultdict):
        return [(DictKey(k),) for k in (node.static[1] if node.cls is defaultdict else node.static)]
    if type(node.static) is Keyed:
        return [(key,) for key in node.static.keys]
    if node.kind.names:
        return [tuple(_parsed(name)) for name in node.names()]
    key = SequenceKey if node.cls in (list, tuple) else FlattenedIndexKey
    return [(key(i),) for i in range(len(node.children))]


def key_paths(node: PyTreeDef) -> list[KeyPath]:
    """The path of each leaf."""
    if node is LEAF:
        return [()]
    pairs = zip(_steps(node), node.children)
    return [step + path for step, child in pairs for path in key_paths(child)]
