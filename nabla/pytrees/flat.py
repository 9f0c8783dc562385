"""A pytree as the flat list of raw values that the interpreters work on."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import Any

from ..interpreters.basics import full, repeat
from ..interpreters.flags import chosen, merge, others
from ..ir import ArrayType, Raw, Shape, is_inexact, type_of
from ..tensors.handle import is_array, is_tensor, scalar_kind, unwrap, wrap
from ..tensors.tensor import Tensor
from .roles import BUFFER, FROZEN, leaf_roles, set_aside
from .tree import tree_flatten, tree_leaves


def is_numeric(leaf: Any) -> bool:
    return is_array(leaf) or scalar_kind(leaf) is not None


def is_differentiable(leaf: Any) -> bool:
    if is_array(leaf):
        return is_inexact(leaf.dtype if is_tensor(leaf) else unwrap(leaf).dtype)
    return scalar_kind(leaf) in (float, complex)


class Flat:
    """A pytree as the raw values of some of its leaves, and the means to put others there."""

    def __init__(self, tree: Any, select: Callable[[Any], bool] = is_numeric) -> None:
        self.leaves, self.treedef = tree_flatten(tree)
        self.selected = [select(leaf) for leaf in self.leaves]
        if select is is_differentiable:
            self.selected = [s and not a for s, a in zip(self.selected, set_aside(self.treedef))]
        self.values: list[Raw] = [unwrap(leaf) for leaf in chosen(self.selected, self.leaves)]

    @property
    def types(self) -> list[ArrayType]:
        return [type_of(x) for x in self.values]

    @property
    def roles(self) -> list[str | None]:
        return chosen(self.selected, leaf_roles(self.treedef))

    def rebuild(self, values: Iterable[Raw]) -> Any:
        """The tree with these values in place of the selected leaves."""
        return self.fill(map(wrap, values), others(self.selected, self.leaves))

    def fill(self, items: Iterable[Any], rest: Iterable[Any] | None = None) -> Any:
        """The tree with these items at the selected leaves, and by default None at the others."""
        return self.treedef.unflatten(merge(self.selected, items, rest))

    def paths(self, root: str) -> list[str]:
        return chosen(self.selected, self.treedef.paths(root))

    def matching(self, tree: Any, root: str, optional: bool = False) -> list[Raw]:
        """The raw values of another tree that must have this one's structure, shapes and dtypes."""
        values = []
        leaves = chosen(self.selected, self.treedef.flatten_up_to(tree, root))
        for i, (leaf, expected) in enumerate(zip(leaves, self.types)):
            value = None
            if is_numeric(leaf):
                weak = (kind := scalar_kind(leaf)) and (
                    expected.dtype.kind in {float: "fVc", complex: "c"}.get(kind, "biufVc")
                )
                value = unwrap(leaf, expected.dtype if weak else None)
            if not (optional and leaf is None) and (
                value is None or not expected.matches(type_of(value))
            ):
                found = type(leaf).__name__ if value is None else type_of(value)
                raise TypeError(f"{self.paths(root)[i]} should be {expected}, but is {found}")
            values.append(value)
        return values

    def converted(self, tree: Any, root: str) -> list[Raw]:
        """`matching`, after casting its arrays: SciPy tries a product on a vector of integers."""
        leaves = self.treedef.flatten_up_to(tree, root)
        dtypes = merge(self.selected, (x.dtype for x in self.values))
        cast = lambda v, dtype: wrap(unwrap(v, dtype)) if dtype is not None and is_array(v) else v
        return self.matching(self.treedef.unflatten(map(cast, leaves, dtypes)), root)


class Trained(Flat):
    """The floats of a pytree, but for a module's tensors whose role is among those `held`."""

    def __init__(self, tree: Any, held: Collection[str] = (FROZEN, BUFFER)) -> None:
        super().__init__(tree, is_differentiable)
        self.floats, kept = self.selected, [role not in held for role in self.roles]
        self.held: list[Raw] = others(kept, self.values)
        self.selected = [*map(bool, merge(self.floats, kept))]
        self.values = chosen(kept, self.values)

    def derivative(self, values: Iterable[Raw]) -> Any:
        """A tree like a gradient. Its zeros for the held leaves are views, which take no memory."""
        return self._with_zeros(values, (), None)

    def beside_zeros(self, values: Iterable[Raw], lead: Shape = ()) -> Any:
        """The same, but with the leaves that are no floats, and `lead` before every shape."""
        spread = lambda x: wrap(repeat(unwrap(x), *lead)) if lead and is_numeric(x) else x
        return self._with_zeros(values, lead, map(spread, others(self.floats, self.leaves)))

    def _with_zeros(self, values: Iterable[Raw], lead: Shape, rest: Iterable[Any] | None) -> Any:
        zeros = (full((*lead, *x.shape), 0, x.dtype) for x in self.held)
        floats = merge(chosen(self.floats, self.selected), values, zeros)
        return self.treedef.unflatten(merge(self.floats, map(wrap, floats), rest))


def tensor_leaves(tree: Any) -> list[Tensor]:
    """The leaves of a pytree that are tensors."""
    return [leaf for leaf in tree_leaves(tree) if is_tensor(leaf)]


def block_until_ready(tree: Any) -> Any:
    """Waits until the devices have computed every tensor of a pytree, and returns it."""
    for x in tensor_leaves(tree):
        x.block_until_ready()
    return tree
