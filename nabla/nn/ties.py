"""Weights that a module holds under several names, as other libraries' files store them."""

from __future__ import annotations

from collections.abc import Mapping

from ..ops.special import array_equal
from ..pytrees.roles import AnyModule, every_name
from ..tensors.handle import ArrayLike
from ..tensors.tensor import Tensor


def under_own_names(
    name: str, module: AnyModule, own: Mapping[str, Tensor], given: Mapping[str, ArrayLike]
) -> Mapping[str, ArrayLike]:
    """`given`, with each tied weight only under the name that it has in `own`."""
    if given.keys() <= own.keys():
        return given
    first = {id(x): key for key, x in own.items()}
    aliases = {key: first[id(x)] for key, x in every_name(module) if id(x) in first}
    sources: dict[str, str] = {}
    for key in given:
        other = sources.setdefault(aliases.get(key, key), key)
        if other != key and not array_equal(given[other], given[key], equal_nan=True):
            raise ValueError(
                f"{name}: {other} and {key} are one tensor here, but their values differ"
            )
    return {key: given[source] for key, source in sources.items()}
