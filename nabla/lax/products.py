"""JAX's general contraction. `precision` is a hint to XLA, and changes nothing."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np

from .. import primitives as p
from ..ir import Raw
from ..primitives.rules import without
from ..tensors.dtypes import DType, as_dtype, promote_types
from ..tensors.handle import (
    ArrayLike,
    as_axes,
    promote,
    same_shape,
    tensor_of,
    wrap,
)
from ..tensors.tensor import Tensor


class Precision(enum.Enum):
    """How far XLA may round the factors of a product. Nabla never rounds them."""

    DEFAULT = 0
    HIGH = 1
    HIGHEST = 2


def factors(name: str, lhs: ArrayLike, rhs: ArrayLike, preferred: Any) -> tuple[Raw, Raw, np.dtype]:
    """The operands in a dtype that is wide enough, and the result's dtype. Bools are counted."""
    x, y = promote(lhs, rhs)
    result = x.dtype if preferred is None else as_dtype(preferred, name)
    wide = promote_types(x.dtype, result)
    wide = DType.int32 if wide == DType.bool else wide
    return p.as_dtype(x, wide), p.as_dtype(y, wide), result


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: Any,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Tensor:
    """Contracts by `((lhs_summed, rhs_summed), (lhs_batch, rhs_batch))`, each a tuple of axes.

    The result has the batch axes, then the others of lhs, then the others of rhs.
    """
    name = "dot_general"
    x, y, dtype = factors(name, lhs, rhs, preferred_element_type)
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    x_axes = as_axes(name, (*x_batch, *x_summed), len(x.shape))
    y_axes = as_axes(name, (*y_batch, *y_summed), len(y.shape))
    sizes = tuple(x.shape[a] for a in x_axes), tuple(y.shape[a] for a in y_axes)
    if len(x_batch) != len(y_batch) or not same_shape(*sizes):
        raise ValueError(
            f"{name}: the axes that {dimension_numbers} pairs differ in size, for the shapes "
            f"{x.shape} and {y.shape}"
        )
    left, shared = tuple(range(len(x.shape))), dict(zip(y_axes, x_axes))
    right = tuple(shared.get(a, len(left) + a) for a in range(len(y.shape)))
    out = (*x_axes[: len(x_batch)], *without(left, x_axes), *without(right, y_axes))
    return wrap(p.as_dtype(p.dot(x, y, labels=(left, right, out)), dtype))


def dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    *,
    dimension_numbers: Any = None,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Tensor:
    """The product of vectors or matrices, or with `dimension_numbers` a `dot_general`."""
    if dimension_numbers is None:
        ranks = tensor_of(lhs).ndim, tensor_of(rhs).ndim
        if not {*ranks} <= {1, 2}:
            raise ValueError(f"dot: takes vectors or matrices, but the operands have {ranks} axes")
        dimension_numbers = ((-1,), (0,)), ((), ())
    return dot_general(lhs, rhs, dimension_numbers, precision, preferred_element_type)


def batch_matmul(lhs: ArrayLike, rhs: ArrayLike, precision: Any = None) -> Tensor:
    """The products of two stacks of matrices, whose leading axes agree."""
    x, y = tensor_of(lhs), tensor_of(rhs)
    if not x.ndim == y.ndim > 1:
        raise ValueError(
            f"batch_matmul: takes like stacks of matrices, not {x.shape} and {y.shape}"
        )
    batch = tuple(range(x.ndim - 2))
    return dot_general(x, y, (((-1,), (-2,)), (batch, batch)))
