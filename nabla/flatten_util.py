"""`jax.flatten_util`."""

from collections.abc import Callable
from typing import Any

from .pytrees.flat import Flat
from .pytrees.ravel import raveled
from .tensors.tensor import Tensor
from .tracebacks import entry_point
from .tree_util import tree_map

__all__ = ["ravel_pytree"]


@entry_point
def ravel_pytree(pytree: Any) -> tuple[Tensor, Callable[[Any], Any]]:
    """All the numbers of a pytree as one vector, and a function that undoes this.

    Unlike `nb.ravel`, it takes integers too, and reads dicts in the order of their keys. If all the
    leaves have one dtype, the function keeps that of the vector that it is given.
    """
    flat = Flat(tree_map(lambda x: x, pytree))
    return raveled(flat, convert=len({t.dtype for t in flat.types}) > 1)
