"""The collectives whose names or results differ between JAX and `nabla.parallel`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..parallel import collectives
from ..tensors.dtypes import DType
from ..tensors.tensor import Tensor


def axis_index(axis_name: collectives.AxisName) -> Tensor:
    """This participant's position along the axis, as an int32 scalar."""
    return collectives.axis_index(axis_name).astype(DType.int32)


def pshuffle(x: Any, axis_name: str, perm: Sequence[int]) -> Any:
    """Participant i gets the `x` of participant `perm[i]`."""
    if sorted(perm) != list(range(collectives.axis_size(axis_name))):
        raise ValueError(f"pshuffle: {perm} does not name each participant once")
    return collectives.ppermute(x, axis_name, [(source, i) for i, source in enumerate(perm)])


def pswapaxes(x: Any, axis_name: collectives.AxisName, axis: int) -> Any:
    """Swaps the named axis with an axis of `x` that has the same size."""
    return collectives.all_to_all(x, axis_name, axis, axis)
