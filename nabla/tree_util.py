"""Pytrees as `jax.tree_util` has them. Unlike the top level's, these sort dicts by key."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from .pytrees import tree as _tree
from .pytrees.paths import (
    DictKey,
    FlattenedIndexKey,
    GetAttrKey,
    Keyed,
    KeyPath,
    SequenceKey,
    key_paths,
    keystr,
)
from .pytrees.tree import KINDS, IsLeaf, PyTreeDef, broadcast_prefix, flatten_into, tree_unflatten
from .tracebacks import entry_point

__all__ = [
    "DictKey", "FlattenedIndexKey", "GetAttrKey", "KeyPath", "Partial", "PyTreeDef", "SequenceKey",
    "all_leaves", "keystr", "register_dataclass", "register_pytree_node",
    "register_pytree_node_class", "register_pytree_with_keys", "register_pytree_with_keys_class",
    "register_static", "tree_all", "tree_broadcast", "tree_flatten", "tree_flatten_with_path",
    "tree_leaves", "tree_leaves_with_path", "tree_map", "tree_map_with_path", "tree_reduce",
    "tree_reduce_associative", "tree_structure", "tree_transpose", "tree_unflatten",
    "treedef_children", "treedef_is_leaf", "treedef_tuple",
]  # fmt: skip

C = TypeVar("C", bound=type)
Function = Callable[..., Any]
_NOTHING: Any = object()


def tree_flatten(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], PyTreeDef]:
    """The leaves, and the structure that holds them."""
    leaves: list[Any] = []
    return leaves, flatten_into(leaves, tree, is_leaf, sort=True)


def tree_leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    """The leaves."""
    return tree_flatten(tree, is_leaf)[0]


def tree_structure(tree: Any, is_leaf: IsLeaf = None) -> PyTreeDef:
    """The structure, without the leaves."""
    return tree_flatten(tree, is_leaf)[1]


def tree_flatten_with_path(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], PyTreeDef]:
    """A `(path, leaf)` for each leaf, and the structure. `keystr` spells a path."""
    leaves, treedef = tree_flatten(tree, is_leaf)
    return list(zip(key_paths(treedef), leaves)), treedef


def tree_leaves_with_path(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    """A `(path, leaf)` for each leaf."""
    return tree_flatten_with_path(tree, is_leaf)[0]


@entry_point
def tree_map(f: Function, tree: Any, *rest: Any, is_leaf: IsLeaf = None) -> Any:
    """Applies `f` to each leaf of `tree`, and to whatever the other trees hold in its place."""
    return _tree.map_leaves(f, *tree_flatten(tree, is_leaf), rest)


@entry_point
def tree_map_with_path(f: Function, tree: Any, *rest: Any, is_leaf: IsLeaf = None) -> Any:
    """`tree_map`, with the leaf's path as the first argument of `f`."""
    pairs, treedef = tree_flatten_with_path(tree, is_leaf)
    return _tree.map_leaves(lambda pair, *xs: f(*pair, *xs), pairs, treedef, rest)


def tree_reduce(
    function: Function, tree: Any, initializer: Any = _NOTHING, is_leaf: IsLeaf = None
) -> Any:
    """`functools.reduce` over the leaves."""
    start = () if initializer is _NOTHING else (initializer,)
    return functools.reduce(function, tree_leaves(tree, is_leaf), *start)


def tree_reduce_associative(
    operation: Function, tree: Any, *, identity: Any = _NOTHING, is_leaf: IsLeaf = None
) -> Any:
    """Combines the leaves by halves. A tree with none gives `identity`."""

    def reduce(xs: list[Any]) -> Any:
        half = len(xs) // 2
        return operation(reduce(xs[:half]), reduce(xs[half:])) if half else xs[0]

    if not (leaves := tree_leaves(tree, is_leaf)) and identity is _NOTHING:
        raise TypeError("tree_reduce_associative: a tree with no leaves needs an identity")
    return reduce(leaves or [identity])


def tree_all(tree: Any, *, is_leaf: IsLeaf = None) -> bool:
    """Whether every leaf is true."""
    return all(tree_leaves(tree, is_leaf))


@entry_point
def tree_broadcast(prefix_tree: Any, full_tree: Any, is_leaf: IsLeaf = None) -> Any:
    """A tree like `full_tree`, in which each leaf of the prefix fills its whole subtree."""
    leaves, prefix = tree_flatten(prefix_tree, is_leaf)
    full = tree_structure(full_tree, is_leaf)
    places = broadcast_prefix(prefix.unflatten(range(len(leaves))), full, "the prefix")
    return full.unflatten(None if i is None else leaves[i] for i in places)


@entry_point
def tree_transpose(
    outer_treedef: PyTreeDef, inner_treedef: PyTreeDef | None, pytree_to_transpose: Any
) -> Any:
    """Turns a tree of trees inside out, as a list of dicts into a dict of lists."""
    parts = outer_treedef.flatten_up_to(pytree_to_transpose, "tree_transpose: the tree")
    inner = tree_structure(parts[0]) if inner_treedef is None else inner_treedef
    rows = [inner.flatten_up_to(part, "tree_transpose: an inner tree") for part in parts]
    columns = ([row[i] for row in rows] for i in range(inner.num_leaves))
    return inner.unflatten(map(outer_treedef.unflatten, columns))


def treedef_is_leaf(treedef: PyTreeDef) -> bool:
    """Whether it is a single leaf, or an empty container."""
    return not treedef.children


def treedef_children(treedef: PyTreeDef) -> list[PyTreeDef]:
    """The structures just below the root."""
    return list(treedef.children)


def treedef_tuple(treedefs: Iterable[PyTreeDef]) -> PyTreeDef:
    """The structure of a tuple of trees with these structures."""
    return PyTreeDef(tuple, None, list(treedefs))


def all_leaves(iterable: Iterable[Any], is_leaf: IsLeaf = None) -> bool:
    """Whether none of the items is a container."""
    return all(KINDS[type(x)] is None or bool(is_leaf and is_leaf(x)) for x in iterable)


def register_pytree_node(
    nodetype: type,
    flatten_func: Function,
    unflatten_func: Function,
    flatten_with_keys_func: Function | None = None,
) -> None:
    """Makes a type a container: `flatten_func` gives `(children, static)`."""
    if flatten_with_keys_func:
        return register_pytree_with_keys(nodetype, flatten_with_keys_func, unflatten_func)
    _tree.register_pytree_node(nodetype, flatten_func, lambda s, xs: unflatten_func(s, tuple(xs)))


def register_pytree_with_keys(
    nodetype: type,
    flatten_with_keys: Function,
    unflatten_func: Function,
    flatten_func: Function | None = None,
) -> None:
    """Makes a type a container: `flatten_with_keys` gives `([(key, child), ...], static)`.

    `flatten_func` is JAX's quicker way to the same children, and is not needed here.
    """

    def flatten(node: Any) -> tuple[list[Any], Keyed]:
        pairs, data = flatten_with_keys(node)
        pairs = list(pairs)
        return [child for _, child in pairs], Keyed(data, tuple(key for key, _ in pairs))

    unflatten = lambda static, children: unflatten_func(static.data, tuple(children))
    _tree.register_pytree_node(nodetype, flatten, unflatten, lambda static: map(str, static.keys))


def register_pytree_node_class(cls: C) -> C:
    """Registers a class by its `tree_flatten` and its class method `tree_unflatten`."""
    register_pytree_node(cls, cls.tree_flatten, cls.tree_unflatten)  # type: ignore[attr-defined]
    return cls


def register_pytree_with_keys_class(cls: C) -> C:
    """Registers a class by its `tree_flatten_with_keys` and its class method `tree_unflatten`."""
    register_pytree_with_keys(cls, cls.tree_flatten_with_keys, cls.tree_unflatten)  # type: ignore[attr-defined]
    return cls


def register_static(cls: C) -> C:
    """Makes the objects of a class containers with no leaves, and so static under transforms."""
    register_pytree_node(cls, lambda x: ((), x), lambda x, _: x)
    return cls


def register_dataclass(
    nodetype: C,
    data_fields: Sequence[str] | None = None,
    meta_fields: Sequence[str] | None = None,
    drop_fields: Sequence[str] = (),
) -> C:
    """Says which fields are children and which are static; by default, those marked static are."""
    if (data_fields is None) != (meta_fields is None):
        raise TypeError("register_dataclass: give both data_fields and meta_fields, or neither")
    if dataclasses.is_dataclass(nodetype):
        fields = [f for f in dataclasses.fields(nodetype) if f.init and f.name not in drop_fields]
        if data_fields is None:
            meta_fields = [f.name for f in fields if f.metadata.get("static")]
            data_fields = [f.name for f in fields if f.name not in meta_fields]
        if odd := {f.name for f in fields} ^ {*data_fields, *(meta_fields or ())}:
            raise ValueError(f"register_dataclass: {sorted(odd)} must be both listed and fields")
    elif data_fields is None:
        raise TypeError(f"register_dataclass: {nodetype!r} is no dataclass, so list its fields")
    data, meta = list(data_fields), list(meta_fields or ())
    _tree.register_pytree_node(
        nodetype,
        lambda x: _tree.flatten_fields(x, data, meta),
        lambda static, children: nodetype(**dict(zip(data + meta, (*children, *static)))),
        lambda _: [f".{name}" for name in data],
    )
    return nodetype


class Partial(functools.partial):
    """A `functools.partial` that is a pytree of its arguments, and so may itself be one."""

    def __new__(cls, func: Function, /, *args: Any, **keywords: Any) -> Partial:
        # Given `func`, Python would merge an inner partial's arguments, which are static, in these.
        self = super().__new__(cls, lambda: None)
        self.__setstate__((func, args, keywords, None))  # type: ignore[attr-defined]
        return self


register_pytree_node(
    Partial,
    lambda p: ((p.args, p.keywords), p.func),
    lambda func, children: Partial(func, *children[0], **children[1]),
)
