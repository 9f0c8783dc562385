"""Matrix products and their relatives."""

from __future__ import annotations

import numpy as np

from .. import primitives as p
from ..interpreters.core import EVAL, QUIET, state
from ..ir import Raw
from .dtypes import DType
from .handle import ArrayLike, broadcast_shapes, promote, wrap
from .tensor import Tensor

_BLAS = (DType.float32, DType.float64)
_MATRICES = ((0, 1), (1, 2), (0, 2))


def matmul(x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """x @ y. A vector counts as a row on the left and a column on the right; batches broadcast."""
    if type(x) is Tensor and type(y) is Tensor and state.dynamic is EVAL:
        a, b = x._value, y._value
        if len(a.shape) == 2 == len(b.shape) and a.shape[1] == b.shape[0] and a.dtype == b.dtype:
            if a.dtype in _BLAS:
                if type(a) is np.ndarray is type(b) and a.flags.forc and b.flags.forc:
                    if not state.observer:
                        return wrap(QUIET.copy().run(np.matmul, a, b))
                return wrap(p.dot(a, b, labels=_MATRICES))
    a, b = promote(x, y)
    if not a.shape or not b.shape or a.shape[-1] != b.shape[-2:][0]:
        raise ValueError(f"matmul: the shapes {a.shape} and {b.shape} have no inner size in common")
    if a.dtype == DType.bool:
        return matmul(wrap(a).astype(DType.int64), wrap(b)) != 0
    batch = broadcast_shapes("matmul", a.shape[:-2], b.shape[:-2])
    row, inner, column = range(len(batch), len(batch) + 3)

    def labelled(v: Raw, own: tuple[int, ...]) -> tuple[Raw, tuple[int, ...]]:
        """Drops the batch axes that would be broadcast, so that the contraction never copies them."""
        lead = v.shape[:-2]
        kept = tuple(k for k, n in enumerate(lead, len(batch) - len(lead)) if n == batch[k])
        return p.reshaped(v, (*(batch[k] for k in kept), *v.shape[-2:])), kept + own

    a, left = labelled(a, (row, inner)[-len(a.shape) :])
    b, right = labelled(b, (inner, column)[: len(b.shape)])
    out = tuple(k for k in range(column + 1) if k != inner and k in left + right)
    return wrap(p.dot(a, b, labels=(left, right, out)))
