"""The containers around a module's inputs and outputs, described without their classes."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...pytrees.tree import register_pytree_node


class Output(dict[str, Any]):
    """In place of a dataclass, such as Hugging Face's outputs: read it by name, key or position.

    A field that is None is an attribute, but has no key or position.
    """

    def __init__(self, fields: Any = ()) -> None:
        fields = dict(fields)
        super().__init__({name: x for name, x in fields.items() if x is not None})
        self._fields = tuple(fields)
        vars(self).update(fields)

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def to_tuple(self) -> tuple[Any, ...]:
        """The fields that are not None."""
        return tuple(self.values())


register_pytree_node(
    Output,
    lambda output: ([output.get(name) for name in output._fields], output._fields),
    lambda names, values: Output(zip(names, values)),
    lambda names: [f".{name}" for name in names],
)


@functools.cache
def _named_tuple(name: str, *fields: str) -> Any:
    return collections.namedtuple(name, fields)


def describe(tree: Any, path: str, is_leaf: Callable[[Any], bool], leaves: dict[str, Any]) -> Any:
    """A description for `build`. The leaves go into `leaves` under their paths, in order.

    `(x, {"n": 3})` gives `["tuple", [0, 1], [["leaf", 0], ["dict", ["n"], [["constant", 3]]]]]`.
    """
    if is_leaf(tree):
        leaves[path] = tree
        return ["leaf", len(leaves) - 1]
    if tree is None or isinstance(tree, (bool, int, float, str)):
        return ["constant", tree]
    items: dict[Any, Any]
    if dataclasses.is_dataclass(tree):
        kind, items = "fields", {f.name: getattr(tree, f.name) for f in dataclasses.fields(tree)}
    elif isinstance(tree, Mapping) and all(isinstance(key, (int, str)) for key in tree):
        kind, items = "dict", dict(tree)
    elif isinstance(tree, tuple) and hasattr(tree, "_fields"):
        kind, items = f"named {type(tree).__name__}", dict(zip(tree._fields, tree))
    elif isinstance(tree, (tuple, list)):
        kind, items = "list" if isinstance(tree, list) else "tuple", dict(enumerate(tree))
    else:
        raise TypeError(
            f"{path} is a {type(tree).__name__}, but a converted module takes and gives only "
            "tensors, numbers, strings and None, in tuples, lists, dicts and dataclasses"
        )
    children = [describe(x, f"{path}[{key!r}]", is_leaf, leaves) for key, x in items.items()]
    return [kind, list(items), children]


def build(description: Any, leaves: Sequence[Any]) -> Any:
    kind, *rest = description
    if kind in ("leaf", "constant"):
        return leaves[rest[0]] if kind == "leaf" else rest[0]
    keys, values = rest[0], [build(child, leaves) for child in rest[1]]
    if kind in ("fields", "dict"):
        return (dict if kind == "dict" else Output)(zip(keys, values))
    if kind in ("tuple", "list"):
        return values if kind == "list" else tuple(values)
    return _named_tuple(kind.removeprefix("named "), *keys)(*values)


def collect(description: Any, tree: Any, path: str, leaves: dict[int, Any]) -> None:
    """Puts the leaves of a tree that fits the description into `leaves`, by their numbers."""
    kind, *rest = description
    if kind == "leaf":
        leaves[rest[0]] = tree
    elif kind == "constant":
        if not is_same_constant(tree, rest[0]):
            raise ValueError(
                f"{path} was {rest[0]!r} in the example, and only tensors can change afterwards. "
                "Convert the module again, with the value that you need or with a tensor."
            )
    else:
        if dataclasses.is_dataclass(tree):
            tree = vars(tree)
        elif isinstance(tree, (tuple, list)):
            tree = dict(zip(getattr(tree, "_fields", range(len(tree))), tree))
        if not isinstance(tree, Mapping) or set(tree) != set(rest[0]):
            raise TypeError(f"{path} must have the items {rest[0]}, as it had in the example")
        for key, child in zip(*rest):
            collect(child, tree[key], f"{path}[{key!r}]", leaves)


def is_same_constant(value: Any, constant: Any) -> bool:
    return (value is None or isinstance(value, (int, float, str))) and value == constant
