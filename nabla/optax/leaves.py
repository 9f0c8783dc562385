"""Which leaves of a tree are trained, and what other trees hold in their places."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from .. import primitives as p
from ..ir import Shape, is_float, type_of
from ..pytrees.flat import is_differentiable
from ..pytrees.prefixes import by_path
from ..pytrees.roles import BUFFER, FROZEN, leaf_roles
from ..pytrees.tree import tree_flatten
from ..tensors.devices import place
from ..tensors.dtypes import DType, as_dtype, promote_types
from ..tensors.handle import ArrayLike, is_array_like, is_tensor, unwrap, wide, wrap
from ..tensors.tape import make_leaf, own_leaf
from ..tensors.tensor import Tensor


def cast(x: ArrayLike, dtype: np.dtype) -> Tensor:
    return wrap(unwrap(x, dtype))


def widest(values: Iterable[Tensor]) -> np.dtype:
    return functools.reduce(promote_types, [x.dtype for x in values], DType.float32)


class Moment(NamedTuple):
    """What a state keeps for each trained leaf: its first value, its dtype and its shape."""

    fill: Any = 0
    dtype: Any = None
    shape: Callable[[Shape], Shape] = tuple

    def start(self, leaf: Tensor) -> Tensor:
        shape, dtype, device = type_of(unwrap(leaf))
        dtype = dtype if self.dtype is None else as_dtype(self.dtype)
        if not is_float(dtype):
            raise TypeError(f"an optimizer's state must be floating-point, not {dtype}")
        filled = p.broadcast(unwrap(self.fill, dtype), shape=self.shape(shape), axes=())
        return wrap(place(filled, device))


ZEROS = Moment()


def _is_none(x: Any) -> bool:
    return x is None


def in_order_of(old: Any, new: Any) -> Any:
    """A state's dicts keep their order whatever the gradient's is, or `compile` would retrace."""
    treedef = tree_flatten(old, _is_none)[1]
    try:
        return treedef.unflatten(treedef.flatten_up_to(new))
    except ValueError:  # a module has changed its mode, and the state follows it
        return new


class Leaves:
    """A tree, opened. `values` are its trained leaves, widened, and `places` their positions.

    The others are buffers, frozen parameters, None, and whatever is not a float. `name` and `root`
    say in errors who opened which tree.
    """

    def __init__(self, name: str, tree: Any, root: str = "updates") -> None:
        self.name, self.root = name, root
        self.all, self.treedef = tree_flatten(tree, _is_none)
        self.roles = leaf_roles(self.treedef)
        self.places = [
            i
            for i, (x, role) in enumerate(zip(self.all, self.roles))
            if role not in (BUFFER, FROZEN) and is_differentiable(x)
        ]
        self.values = [wide(self.all[i]) for i in self.places]
        for i, x in zip(self.places, self.values):
            if not is_float(x.dtype):
                raise TypeError(
                    f"{name}: {self.path(i)} is {x.dtype}; train its .real and .imag as two leaves"
                )

    def path(self, place: int) -> str:
        return self.treedef.paths(self.root)[place]

    def aligned(self, tree: Any, what: str) -> list[Any]:
        """What `tree` holds at each leaf. Modules may differ in settings, as after `eval()`."""
        try:
            return self.treedef.flatten_up_to(tree, f"{self.name}: {what}")
        except ValueError:
            found, paths = by_path(tree), self.treedef.paths()
            if not {path for path, x in zip(paths, self.all) if x is not None} <= found.keys():
                raise
            items = [found.pop(path, None) for path in paths]
            if any(x is not None for x in found.values()):
                raise
            return items

    def narrow(self, items: list[Any]) -> None:
        """Stops training the leaves for which these, from `aligned`, hold None."""
        self.values = [x for i, x in zip(self.places, self.values) if items[i] is not None]
        self.places = [i for i in self.places if items[i] is not None]

    def successors(self, values: Iterable[Tensor]) -> Any:
        """New parameters: each of the old one's dtype, and a leaf of the tape if that was."""
        results = [cast(x, unwrap(self.all[i]).dtype) for i, x in zip(self.places, values)]
        for i, x in zip(self.places, results):
            if is_tensor(self.all[i]) and (leaf := own_leaf(self.all[i])) and not x.requires_grad:
                make_leaf(x, leaf.parameter)
        return self.build(results)

    def fitted(self, place: int, item: Any, what: str, shape: Shape, dtype: Any = None) -> Tensor:
        """Another tree's item as a tensor, which must not broadcast against the leaf."""
        if not is_array_like(item):
            raise TypeError(
                f"{self.name}: the {what} for {self.path(place)} is {item!r:.60}, not a tensor"
            )
        tensor = wrap(unwrap(item, dtype))
        if tensor._shape != shape:
            raise ValueError(
                f"{self.name}: {self.path(place)} has shape {wide(self.all[place]).shape}, but its "
                f"{what} has shape {tensor.shape}"
            )
        return tensor

    def beside(self, tree: Any, what: str = "parameter") -> list[Tensor]:
        """What `tree` holds at each trained leaf, in that leaf's widened dtype."""
        if tree is None and self.places and what == "parameter":
            raise ValueError(
                f"{self.name} needs the parameters: call update(updates, state, params)"
            )
        items = self.aligned(tree, f"{what}s")
        pairs = zip(self.places, self.values)
        return [self.fitted(i, items[i], what, x._shape, x.dtype) for i, x in pairs]

    def start(self, moment: Moment = ZEROS) -> Any:
        """A part of a new state, which has None for each leaf that is not trained."""
        return self.only(map(moment.start, self.values))

    def resume(
        self, tree: Any, what: str, moment: Moment = ZEROS
    ) -> tuple[list[Tensor], Callable[[Iterable[Tensor]], Any]]:
        """A part of a state at the trained leaves, and a function that stores its next values.

        A leaf that was frozen until now starts afresh, and one that is frozen now keeps its state.
        """
        items = self.aligned(tree, f"the state's {what}")
        values, dtypes = [], []
        for i, x in zip(self.places, self.values):
            item = moment.start(x) if items[i] is None else items[i]
            item = self.fitted(i, item, what, moment.shape(x._shape))
            values.append(cast(item, x.dtype))
            dtypes.append(widest([item, x]) if moment.dtype is None else item.dtype)
        return values, lambda new: in_order_of(tree, self.build(map(cast, new, dtypes), items))

    def build(self, values: Iterable[Any], rest: Iterable[Any] | None = None) -> Any:
        """The tree with these in place of the trained leaves, and else `rest` or what it had."""
        leaves = list(self.all if rest is None else rest)
        for i, value in zip(self.places, values, strict=True):
            leaves[i] = value
        return self.treedef.unflatten(leaves)

    def only(self, values: Iterable[Any]) -> Any:
        return self.build(values, [None] * len(self.all))

    def updates(self, values: Iterable[Tensor]) -> Any:
        """With zeros for buffers, whose gradients would else reach code that adds updates."""
        is_fixed = lambda x, role: role in (BUFFER, FROZEN) and is_differentiable(x)
        pairs = zip(self.all, self.roles)
        return self.build(values, [ZEROS.start(x) if is_fixed(x, r) else x for x, r in pairs])
