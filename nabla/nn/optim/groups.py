"""Parameter groups: parts of an optimizer's parameters that have settings of their own."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping, Set, ValuesView
from typing import Any

from ...pytrees.flat import tensor_leaves
from ...pytrees.tree import tree_leaves
from ...tensors.handle import is_array

NOTES = "name", "initial_lr"  # keys that a group only keeps, for the user's own code


def listed(params: Any) -> Any:
    if isinstance(params, Set):
        raise TypeError("the parameters are a set, whose order can change; pass a list")
    return list(params) if isinstance(params, (Iterator, ValuesView)) else params


def is_group(item: Any, settings: tuple[str, ...]) -> bool:
    """`{"params": ..., "batch_stats": arrays}` is no group, but a tree of parameters."""
    if not isinstance(item, dict) or "params" not in item:
        return False
    others = [x for key, x in item.items() if key not in ("params", *settings, *NOTES)]
    return not any(map(is_array, tree_leaves(others)))


def are_groups(name: str, params: Any, settings: tuple[str, ...]) -> bool:
    sets_something = lambda group: not group.keys().isdisjoint(("lr", *settings))
    if is_group(params, settings) and sets_something(params):
        raise TypeError(f"{name}: parameter groups go in a list, even if there is only one")
    if type(params) not in (list, tuple):
        return False
    flags = [is_group(item, settings) for item in params]
    if flags and all(flags):
        return True
    for i, item in enumerate(params):
        has_rate = isinstance(item, dict) and type(item.get("lr")) in (int, float)
        if has_rate or (flags[i] and sets_something(item)):
            raise TypeError(
                f'{name}: each parameter group must be a dict of "params" and settings, but item '
                f"{flags.index(False)} is not"
            )
    return False


class ParamGroup(MutableMapping[str, Any]):
    """One group's `"params"` and settings, as a dict. A write takes effect at the next step.

    It is a view of the optimizer, whose attributes serve where the group has no value of its own.
    """

    def __init__(self, optimizer: Any, index: int) -> None:
        self._optimizer, self._index = optimizer, index

    @property
    def _own(self) -> dict[str, Any]:
        return self._optimizer._groups[self._index]

    def __iter__(self) -> Iterator[str]:
        return iter(["params", *self._optimizer._SETTINGS, *(k for k in NOTES if k in self._own)])

    def __len__(self) -> int:
        return len([*iter(self)])

    def __getitem__(self, key: str) -> Any:
        optimizer = self._optimizer
        if key not in iter(self):
            raise KeyError(key)
        if key != "params":
            return self._own[key] if key in self._own else getattr(optimizer, key)
        whole = optimizer.params
        tree = whole[self._index]["params"] if optimizer._is_grouped else whole
        return tree if type(tree) is list and all(map(is_array, tree)) else tensor_leaves(tree)

    def __setitem__(self, key: str, value: Any) -> None:
        optimizer = self._optimizer
        optimizer._check({key: value})
        if optimizer._is_grouped or key in NOTES:
            groups = list(optimizer._groups)
            groups[self._index] = self._own | {key: value}
            optimizer._groups = tuple(groups)
        else:
            setattr(optimizer, key, value)

    def __delitem__(self, key: str) -> None:
        raise TypeError(f"a parameter group cannot lose its {key!r}; set it instead")

    def __repr__(self) -> str:
        return repr(dict(self))
