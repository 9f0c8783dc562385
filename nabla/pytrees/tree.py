"""Pytrees: nested containers whose leaves the transforms act on.

Lists, tuples, named tuples, dicts, None, dataclasses and types registered here or with JAX are
containers, and all else is a leaf. Dicts keep their order, and two of them pair up by key.
"""

from __future__ import annotations

import dataclasses
import json
import struct
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..tensors.handle import is_tensor

MAX_DEPTH = 100
IsLeaf = Callable[[Any], bool] | None


class Kind(NamedTuple):
    """How one type of container comes apart and goes together."""

    flatten: Callable[[Any], tuple[Iterable[Any], Any]]
    unflatten: Callable[[Any, Sequence[Any]], Any]
    names: Callable[[Any], Iterable[str]] | None = None  # from the static data, as in a path


def _key_names(keys: Iterable[Any]) -> list[str]:
    return [f"[{json.dumps(k, ensure_ascii=False) if type(k) is str else repr(k)}]" for k in keys]


def _mapping(cls: type) -> Kind:
    return Kind(lambda d: (d.values(), tuple(d)), lambda keys, xs: cls(zip(keys, xs)), _key_names)


def flatten_fields(x: Any, fields: Sequence[str], static: Sequence[str]) -> tuple[list[Any], Any]:
    return [getattr(x, name) for name in fields], tuple([getattr(x, name) for name in static])


def _dataclass(cls: type) -> Kind:
    static = [f.name for f in dataclasses.fields(cls) if f.metadata.get("static")]
    fields = [f.name for f in dataclasses.fields(cls) if f.name not in static]

    def unflatten(data: Any, children: Sequence[Any]) -> Any:
        obj: Any = object.__new__(cls)  # __post_init__ would check or convert tracers
        for name, value in zip(fields + static, (*children, *data)):
            object.__setattr__(obj, name, value)
        return obj

    return Kind(
        lambda x: flatten_fields(x, fields, static),
        unflatten,
        lambda _: [f".{name}" for name in fields],
    )


def _of_jax(trees: Any) -> Kind:
    """For a type registered with JAX, as Flax's and Equinox's are. `trees` is `jax.tree_util`."""

    def flatten(node: Any) -> tuple[list[Any], Any]:
        items, treedef = trees.tree_flatten_with_path(node, lambda x: x is not node)
        return [child for _, child in items], (treedef, tuple([key for (key,), _ in items]))

    names = lambda data: [_key_names([k.key])[0] if hasattr(k, "key") else str(k) for k in data[1]]
    return Kind(flatten, lambda data, children: data[0].unflatten(children), names)


class _Kinds(dict[type, Kind | None]):
    def __missing__(self, cls: Any) -> Kind | None:
        kind, jax = None, sys.modules.get("jax.tree_util")
        if issubclass(cls, tuple) and hasattr(cls, "_fields"):
            names = [f".{name}" for name in cls._fields]  # type: ignore[attr-defined]
            kind = Kind(lambda x: (x, None), lambda _, xs: tuple.__new__(cls, xs), lambda _: names)
        elif jax and hasattr(jax, "is_tree_node") and jax.is_tree_node(cls):
            kind = _of_jax(jax)
        elif dataclasses.is_dataclass(cls):
            kind = _dataclass(cls)  # type: ignore[arg-type]
        self[cls] = kind
        return kind


KINDS = _Kinds(
    {
        list: Kind(lambda x: (x, None), lambda _, xs: list(xs)),
        tuple: Kind(lambda x: (x, None), lambda _, xs: tuple(xs)),
        type(None): Kind(lambda x: ((), None), lambda _, xs: None),
        dict: _mapping(dict),
        OrderedDict: _mapping(OrderedDict),
        defaultdict: Kind(
            lambda d: (d.values(), (d.default_factory, tuple(d))),
            lambda data, xs: defaultdict(data[0], zip(data[1], xs)),
            lambda data: _key_names(data[1]),
        ),
    }
)


def register_pytree_node(
    cls: type,
    flatten_fn: Callable[[Any], tuple[Iterable[Any], Any]],
    unflatten_fn: Callable[[Any, Sequence[Any]], Any],
    names_fn: Callable[[Any], Iterable[str]] | None = None,
) -> None:
    """Makes exactly this type a container.

    `flatten_fn(obj)` gives `(children, static)`, and `unflatten_fn(static, children)` undoes it.
    `names_fn(static)` may spell the children for paths in messages, as in `[".weight"]`.
    """
    if not isinstance(cls, type) or cls in (list, tuple, dict, type(None)):
        raise TypeError(f"register_pytree_node: cannot register {cls!r}")
    KINDS[cls] = Kind(flatten_fn, unflatten_fn, names_fn)


def same_static(a: Any, b: Any) -> bool:
    """Equality that tells 1, 1.0 and True apart, and 0.0 from -0.0; arrays go by identity."""
    if a is b:
        return True
    if type(a) is not type(b) or is_tensor(a) or isinstance(a, np.ndarray):
        return False
    if isinstance(a, (tuple, list)):
        return len(a) == len(b) and all(map(same_static, a, b))
    if isinstance(a, dict):
        return same_static(list(a.items()), list(b.items()))
    if isinstance(a, (complex, np.complexfloating)):
        return same_static([a.real, a.imag], [b.real, b.imag])
    if isinstance(a, (float, np.floating)):
        return struct.pack("d", a) == struct.pack("d", b)
    return (a == b) is True or (isinstance(a, np.generic) and bool(a == b))


class PyTreeDef:
    """The structure of a pytree, without its leaves."""

    __slots__ = ("children", "cls", "num_leaves", "static")

    def __init__(self, cls: Any, static: Any, children: Sequence[PyTreeDef]) -> None:
        self.cls, self.static, self.children = cls, static, children
        self.num_leaves: int = 1 if cls is None else sum([c.num_leaves for c in children])

    @property
    def kind(self) -> Any:
        """How the root container comes apart and goes together."""
        return KINDS[self.cls]

    @property
    def num_nodes(self) -> int:
        """The containers and the leaves together."""
        return 1 + sum(child.num_nodes for child in self.children)

    def compose(self, inner: PyTreeDef) -> PyTreeDef:
        """This structure with `inner` in place of each leaf."""
        if self.cls is None:
            return inner
        return PyTreeDef(self.cls, self.static, [c.compose(inner) for c in self.children])

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        """The tree of this structure that holds these leaves."""
        leaves = list(leaves)
        if len(leaves) != self.num_leaves:
            raise ValueError(f"{self} has {self.num_leaves} leaves, but got {len(leaves)}")
        return self._build(iter(leaves))

    def _build(self, leaves: Iterator[Any]) -> Any:
        if self.cls is None:
            return next(leaves)
        children = [next(leaves) if c is LEAF else c._build(leaves) for c in self.children]
        return self.kind.unflatten(self.static, children)

    def names(self) -> list[str]:
        """How each child of the root is spelled in a path."""
        spell = self.kind.names
        return list(spell(self.static)) if spell else _key_names(range(len(self.children)))

    def paths(self, root: str = "") -> list[str]:
        """The path of each leaf, as in `params["dense"][0]`."""
        if self.cls is None:
            return [root]
        return [p for c, name in zip(self.children, self.names()) for p in c.paths(root + name)]

    def children_of(self, tree: Any, path: Callable[[], str]) -> list[Any]:
        """The children of a node that must be like this one, in this one's order."""
        if type(tree) is self.cls:
            children, static = self.kind.flatten(tree)
            if self.cls in (dict, OrderedDict, defaultdict):
                keys = self.static[1] if self.cls is defaultdict else self.static
                if len(keys) == len(tree) and all(key in tree for key in keys):
                    return [tree[key] for key in keys]
            elif same_static(static, self.static):
                if len(children := list(children)) == len(self.children):
                    return children
        found = tree_structure(tree, lambda x: x is not tree)
        if found.cls is self.cls and hasattr(self.static, "difference"):
            why = self.static.difference(found.static)  # a module's layout knows more than names
            raise ValueError(f"the structures differ at {path() or 'the root'}: {why}")
        raise ValueError(
            f"the structures differ at {path() or 'the root'}: expected {self._outline()}, but got "
            f"{type(tree).__name__ if found is LEAF else found._outline()}"
        )

    def flatten_up_to(self, tree: Any, root: str = "") -> list[Any]:
        """What `tree` holds at each of this structure's leaves; `root` names it in errors."""
        leaves: list[Any] = []
        self._collect(tree, leaves, lambda: root)
        return leaves

    def _collect(self, tree: Any, leaves: list[Any], path: Callable[[], str]) -> None:
        if self.cls is None:
            return leaves.append(tree)
        for i, item in enumerate(self.children_of(tree, path)):
            self.children[i]._collect(item, leaves, lambda i=i: path() + self.names()[i])  # type: ignore[misc]

    def _outline(self) -> str:
        if self.cls is type(None):
            return "None"
        if self.cls in (list, tuple):
            return f"a {self.cls.__name__} of {len(self.children)}"
        data = "" if self.kind.names or self.static is None else f" and {self.static!r:.200}"
        return f"a {self.cls.__name__} with {', '.join(self.names()) or 'nothing'}{data}"

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, PyTreeDef)
            and self.cls is other.cls
            and same_static(self.static, other.static)
            and self.children == other.children
        )

    def __hash__(self) -> int:
        return hash((self.cls, self.num_leaves))  # the static data need not be hashable

    def __repr__(self) -> str:
        if self.cls is None or self.cls is type(None):
            return "None" if self.cls else "*"
        labels = [f"{n}=" if self.kind.names else "" for n in self.names()]
        return f"{self.cls.__name__}({', '.join(f'{n}{c}' for n, c in zip(labels, self.children))})"


LEAF = PyTreeDef(None, None, [])


def flatten_into(
    leaves: list[Any], tree: Any, is_leaf: IsLeaf, sort: bool = False, depth: int = 0
) -> PyTreeDef:
    """With `sort`, plain dicts are read in the order of their keys, as JAX reads them."""
    kind = KINDS[type(tree)]
    if kind is None or (is_leaf and is_leaf(tree)):
        leaves.append(tree)
        return LEAF
    if depth > MAX_DEPTH:
        raise ValueError(f"a pytree is nested more than {MAX_DEPTH} deep, or contains itself")
    children, static = kind.flatten(_by_key(tree) if sort else tree)
    below = [flatten_into(leaves, c, is_leaf, sort, depth + 1) for c in children]
    return PyTreeDef(type(tree), static, below)


def _by_key(node: Any) -> Any:
    if type(node) not in (dict, defaultdict):
        return node
    try:
        items = {key: node[key] for key in sorted(node)}
    except TypeError:
        raise ValueError(f"the keys of a dict cannot be sorted: {list(node)!r:.80}") from None
    return items if type(node) is dict else defaultdict(node.default_factory, items)


def tree_flatten(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], PyTreeDef]:
    """The leaves, depth first, and the structure that holds them."""
    leaves: list[Any] = []
    return leaves, flatten_into(leaves, tree, is_leaf)


def tree_unflatten(treedef: PyTreeDef, leaves: Iterable[Any]) -> Any:
    """Undoes `tree_flatten`."""
    return treedef.unflatten(leaves)


def tree_leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    """The leaves, depth first."""
    return tree_flatten(tree, is_leaf)[0]


def tree_structure(tree: Any, is_leaf: IsLeaf = None) -> PyTreeDef:
    """The structure, without the leaves."""
    return tree_flatten(tree, is_leaf)[1]


def tree_map(fn: Callable[..., Any], tree: Any, *rest: Any, is_leaf: IsLeaf = None) -> Any:
    """Applies `fn` to each leaf of `tree`, and to whatever the other trees hold in its place."""
    return map_leaves(fn, *tree_flatten(tree, is_leaf), rest)


def map_leaves(
    fn: Callable[..., Any], leaves: list[Any], treedef: PyTreeDef, rest: Sequence[Any]
) -> Any:
    columns = [treedef.flatten_up_to(other, f"tree {i + 2}") for i, other in enumerate(rest)]
    return treedef.unflatten(map(fn, leaves, *columns))


def broadcast_prefix(prefix: Any, treedef: PyTreeDef, path: str) -> list[Any]:
    """One entry of `prefix` for each leaf; None and other leaves cover the whole subtree."""
    if prefix is None or KINDS[type(prefix)] is None:
        return [prefix] * treedef.num_leaves
    if treedef is LEAF:
        raise ValueError(f"{path} is {prefix!r}, but the value there is a single leaf")
    if type(prefix) in (list, tuple) and treedef.cls in (list, tuple):
        prefix = treedef.cls(prefix)
    parts = zip(treedef.children_of(prefix, lambda: path), treedef.children, treedef.names())
    return [x for item, child, name in parts for x in broadcast_prefix(item, child, path + name)]
