"""Taking the leaves that train, or any others, out of a pytree."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..tracebacks import entry_point
from .flat import is_differentiable
from .roles import PARAMETER, AnyModule, AnyView, leaf_roles
from .tree import KINDS, broadcast_prefix, register_pytree_node, tree_flatten, tree_map


@entry_point
def partition(tree: Any, where: Any = None) -> tuple[Any, Any]:
    """Two trees like this one: the chosen leaves and the rest, each with None for the other's.

    `where` is a function of a leaf, or a tree of bools that may stop short of the leaves. By
    default the floats are chosen, but for a module's buffers and frozen parameters.
    """
    leaves, treedef = tree_flatten(tree)
    if where is None:
        pairs = zip(leaves, leaf_roles(treedef))
        flags = [role in (None, PARAMETER) and is_differentiable(x) for x, role in pairs]
    elif callable(where) and KINDS[type(where)] is None:  # a module of bools can be called too
        flags = [where(x) for x in leaves]
    else:
        flags = broadcast_prefix(where, treedef, "partition: where")
    for flag, path in zip(flags, treedef.paths("tree")):
        if not isinstance(flag, (bool, np.bool_)):
            raise TypeError(f"partition: `where` must give a bool for {path}, not {flag!r:.60}")
    return (
        treedef.unflatten(x if flag else None for x, flag in zip(leaves, flags)),
        treedef.unflatten(None if flag else x for x, flag in zip(leaves, flags)),
    )


@entry_point
def combine(tree: Any, *others: Any) -> Any:
    """Undoes `partition`: at each leaf, the first that is not None."""
    first = lambda *leaves: next((x for x in leaves if x is not None), None)
    return tree_map(first, tree, *others, is_leaf=lambda x: x is None)


class Trainable(AnyView):
    """What `trainable` returns. Calls, attributes and items are those of `module`."""

    __slots__ = ("module",)
    module: Any

    def __init__(self, module: Any) -> None:
        object.__setattr__(self, "module", module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # such as the probes of NumPy and pickle
            raise AttributeError(f"a view of trainable leaves has no attribute {name!r}")
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.module, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.module)

    def __reduce__(self) -> tuple[Any, ...]:
        return Trainable, (self.module,)

    def __repr__(self) -> str:
        return f"trainable({self.module!r})"


register_pytree_node(
    Trainable, lambda view: ([view.module], None), lambda _, xs: Trainable(*xs), lambda _: [""]
)


def trainable(module: Any) -> Any:
    """A view of a module in which only the trainable parameters are variables.

    `grad`, `ravel`, the Jacobians and the curvature tools then treat buffers and frozen parameters
    as they treat integers: they take no room in a vector, and their derivative is None. The view
    can be called like the module, which is its `.module`.
    """
    if not isinstance(module, (AnyModule, Trainable)):
        raise TypeError(
            f"trainable needs an nn.Module, but got {type(module).__name__}; for other pytrees use "
            "partition and combine"
        )
    return module if isinstance(module, Trainable) else Trainable(module)
