"""The structure of arguments and results, as JSON. A class is stored by name, never imported."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable
from typing import Any

from ...ir.serial.storage import Decoder, Encoder, Unstorable, expect, listed
from ...pytrees.tree import KINDS, LEAF, MAX_DEPTH, PyTreeDef

_BUILT_IN = {c.__name__: c for c in (list, tuple, dict, type(None), collections.OrderedDict)}
_MAX_RECORDS, _MAX_FIELDS = 256, 256  # making a named tuple's class takes a while


def _is_record(cls: Any) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def classes_of(treedef: PyTreeDef) -> set[type]:
    return set() if treedef is LEAF else {treedef.cls}.union(*map(classes_of, treedef.children))


def encode_tree(treedef: PyTreeDef, encoder: Encoder) -> Any:
    if treedef is LEAF:
        return None
    cls = treedef.cls
    kind = "built-in" if cls in _BUILT_IN.values() else "record" if _is_record(cls) else "class"
    try:
        static = encoder.value(cls._fields if kind == "record" else treedef.static)
    except Unstorable as error:
        raise Unstorable(
            f"a {cls.__name__} among its arguments or results, whose structure holds {error}. "
            "Close over it instead, or pass its arrays in a dict"
        ) from None
    return [kind, cls.__name__, static, [encode_tree(c, encoder) for c in treedef.children]]


@functools.lru_cache(_MAX_RECORDS)
def _record(name: str, fields: tuple[str, ...]) -> type:
    return collections.namedtuple(name, fields)  # which accepts only identifiers


class MissingClass(Exception):
    """The file names a container that the caller did not supply."""


class TreeDecoder:
    def __init__(self, decoder: Decoder, classes: Iterable[type]) -> None:
        self.decoder, self.classes = decoder, list(classes)
        self.records: set[type] = set()

    def tree(self, item: Any, depth: int = 0) -> PyTreeDef:
        if item is None:
            return LEAF
        expect(depth <= MAX_DEPTH, f"a pytree nested more than {MAX_DEPTH} deep")
        kind, name, stored, items = listed(item)
        static, count = self.decoder.value(stored), len(listed(items))
        given = [cls for cls in self.classes if cls.__name__ == name and KINDS[cls]]
        if kind == "built-in":
            cls = _BUILT_IN[name]
            if issubclass(cls, dict):
                expect(
                    type(static) is tuple and len(set(static)) == len(static) == count, "bad keys"
                )
            else:
                expect(static is None and not (count and name == "NoneType"), "a bad container")
        elif kind == "record":
            expect(type(static) is tuple and len(static) == count <= _MAX_FIELDS, "a bad record")
            given = [cls for cls in given if getattr(cls, "_fields", None) == static]
            self.records.add(cls := given[0] if given else _record(name, static))
            expect(len(self.records) <= _MAX_RECORDS, f"over {_MAX_RECORDS} kinds of named tuple")
            static = None
        else:
            expect(kind == "class" and type(name) is str, "an unknown kind of container")
            if len(set(given)) != 1:
                raise MissingClass(name)
            cls = given[0]
        treedef = PyTreeDef(cls, static, [self.tree(child, depth + 1) for child in items])
        expect(len(treedef.names()) == count, f"a {cls.__name__} with other fields than yours")
        return treedef


def collect(treedef: PyTreeDef, tree: Any, path: str, leaves: list[Any]) -> None:
    """Like `flatten_up_to`, but any named tuple with the right fields will do."""
    if treedef is LEAF:
        return leaves.append(tree)
    if _is_record(treedef.cls) and _is_record(type(tree)) and tree._fields == treedef.cls._fields:
        children = list(tree)
    else:
        children = treedef.children_of(tree, lambda: path)
    for child, item, name in zip(treedef.children, children, treedef.names()):
        collect(child, item, path + name, leaves)
