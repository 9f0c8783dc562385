"""A pytree as one vector, and back."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from .. import primitives as p
from ..interpreters.flags import chosen
from ..ir import ArrayType, Raw
from ..tensors.dtypes import DType
from ..tensors.handle import promote, same_shape, unwrap, wrap
from ..tensors.tensor import Tensor
from ..tracebacks import entry_point
from .flat import Flat, is_differentiable, is_numeric
from .roles import frozen_held


def starts_of(types: Sequence[ArrayType]) -> list[Any]:
    """Where each array begins when all are laid end to end, and then the total size."""
    return list(accumulate((t.size for t in types), initial=0))


def join(arrays: Sequence[Raw]) -> Raw:
    """The elements of all, as one vector."""
    vectors = [p.reshaped(x, (math.prod(x.shape),)) for x in arrays]
    return vectors[0] if len(vectors) == 1 else p.concatenate(*vectors, axis=0)


def common(values: Sequence[Raw]) -> Raw:
    """The elements of all as one vector, of the dtype in which they meet."""
    return join(promote(*map(wrap, values))) if values else p.full((0,), 0, DType.float32)


def pieces(flat: Flat, vector: Raw, convert: bool = True) -> list[Raw]:
    """Undoes `common(flat.values)`."""
    types = [t if convert else t._replace(dtype=vector.dtype) for t in flat.types]
    parts = (p.slice_axis(vector, 0, start, t.size) for t, start in zip(types, starts_of(types)))
    if any(t.dtype.kind == "c" for t in types):  # which made the real leaves complex too
        parts = (x if t.dtype.kind == "c" else p.real_part(x) for x, t in zip([*parts], types))
    return [p.as_dtype(p.reshaped(x, t.shape), t.dtype) for x, t in zip(parts, types)]


def raveled(flat: Flat, convert: bool = True) -> tuple[Tensor, Callable[[Any], Any]]:
    vector = common(flat.values)
    shape = vector.shape

    @entry_point
    def unravel(x: Any) -> Any:
        if (value := unwrap(x)).shape != shape:
            raise ValueError(f"unravel: expected a vector of shape {shape}, but got {value.shape}")
        return flat.rebuild(frozen_held(pieces(flat, value, convert), flat.roles))

    return wrap(vector), unravel


@entry_point
def ravel(tree: Any, like: Any = None) -> tuple[Tensor, Callable[[Any], Any]]:
    """The floating-point leaves of a pytree as one vector, and a function that undoes this.

    The order is that of `tree_leaves`, each leaf row by row. Other leaves are kept aside and put
    back, so a tree and its gradient give matching vectors. Each leaf gets its own dtype back, and
    a frozen parameter stays a constant. With `like`, the order is that tree's: dicts pair up by
    key, and the shapes must agree.
    """
    if like is None:
        return raveled(Flat(tree, is_differentiable))
    flat = Flat(like, is_differentiable)
    leaves = flat.treedef.flatten_up_to(tree, "ravel: tree")
    for leaf, path, t in zip(chosen(flat.selected, leaves), flat.paths("tree"), flat.types):
        if not is_numeric(leaf) or not same_shape(unwrap(leaf).shape, t.shape):
            found = f"has shape {unwrap(leaf).shape}" if is_numeric(leaf) else f"is {leaf!r:.40}"
            raise ValueError(f"ravel: {path} {found}, but in `like` its shape is {t.shape}")
    flat.leaves, flat.values = leaves, [unwrap(x) for x in chosen(flat.selected, leaves)]
    return raveled(flat)
