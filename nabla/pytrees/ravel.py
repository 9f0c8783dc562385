"""A pytree as one vector, and back."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from .. import primitives as p
from ..ir import ArrayType, Raw
from ..tensors.dtypes import DType
from ..tensors.handle import promote, unwrap, wrap
from ..tensors.tensor import Tensor
from ..tracebacks import entry_point
from .flat import Flat, is_differentiable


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


def pieces(flat: Flat, vector: Raw) -> list[Raw]:
    """Undoes `common(flat.values)`."""
    types = flat.types
    parts = (p.slice_axis(vector, 0, start, t.size) for t, start in zip(types, starts_of(types)))
    return [p.as_dtype(p.reshaped(x, t.shape), t.dtype) for x, t in zip(parts, types)]


@entry_point
def ravel(tree: Any) -> tuple[Tensor, Callable[[Any], Any]]:
    """The floating-point leaves of a pytree as one vector, and a function that undoes this.

    The order is that of `tree_leaves`, each leaf row by row. Other leaves are kept aside and put
    back, so a tree and its gradient give matching vectors. Each leaf gets its own dtype back.
    """
    flat = Flat(tree, is_differentiable)
    vector = common(flat.values)
    shape = vector.shape

    @entry_point
    def unravel(x: Any) -> Any:
        if (value := unwrap(x)).shape != shape:
            raise ValueError(f"unravel: expected a vector of shape {shape}, but got {value.shape}")
        return flat.rebuild(pieces(flat, value))

    return wrap(vector), unravel
