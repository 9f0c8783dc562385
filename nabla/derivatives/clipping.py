"""Per-example gradients, clipped and summed, as DP-SGD needs them."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from ..ops.creation import ones_like
from ..ops.elementwise import sqrt, where
from ..primitives import squared_magnitude
from ..primitives.shape import accumulator
from ..pytrees.tree import tree_leaves, tree_map
from ..tensors.dtypes import DType
from ..tensors.handle import is_array, scalar_kind, unwrap, wrap
from ..transforms.autodiff import grad
from ..transforms.boundary import label, transformed
from ..transforms.vmap import vmap
from .deferred import rewritten


def _square(grads: Any) -> Any:
    return sum(wrap(squared_magnitude(unwrap(g))).sum() for g in tree_leaves(grads))


def _unit(grads: Any, max_norm: Any) -> Any:
    """A power of two to scale a gradient by, so that its square neither overflows nor vanishes.

    It is 1 for all but the most extreme gradients. A square that vanishes matters only if the
    gradient may still be over the bound.
    """
    big = 2.0 ** (min(np.finfo(g.dtype).maxexp for g in tree_leaves(grads)) * 3 // 4)
    square = _square(grads)
    one = ones_like(square)
    is_lost = (square < 1 / big) & (one * max_norm * max_norm < 1 / big)
    return where(square > big, one / big, where(is_lost, one * big, one))


def clipped_grad(
    loss: Callable[..., Any], max_norm: Any, *, return_norms: bool = False
) -> Callable[..., Any]:
    """The sum over a batch of each example's gradient, scaled to a norm of at most `max_norm`.

    `loss(params, *example)` is one example's loss. The result is called as
    `(params, *batch, mask=None)`, where each array of `batch` has the examples along axis 0, and
    gives a tree like `params`. The norm is the 2-norm over all its leaves. Examples where the bool
    vector `mask` is false add nothing, even if their gradient is NaN. With `return_norms` it gives
    `(sum, norms)`, with each example's norm before clipping, or 0 if it is masked.

    The per-example gradients are not built where that is cheaper.
    """
    name, gradient = label("clipped_grad", loss), grad(loss)
    if not (scalar_kind(max_norm) or (is_array(max_norm) and not max_norm.shape)):
        raise TypeError(f"{name}: max_norm must be one number, but is {max_norm!r:.60}")
    # `type`, since `isinstance` would make a run-time number part of `compile`'s signature.
    if issubclass(type(max_norm), numbers.Real) and not max_norm > 0:
        raise ValueError(f"{name}: max_norm must be positive, but is {max_norm}")

    @transformed(loss)
    def clipped(params: Any, *batch: Any, mask: Any = None) -> Any:
        if not any(map(is_array, tree_leaves(batch))):
            raise TypeError(f"{name}: call it as (params, *batch), with an array in the batch")
        if mask is not None:
            mask = wrap(unwrap(mask))
            if mask.dtype != DType.bool or len(mask.shape) != 1:
                raise TypeError(
                    f"{name}: mask must have one bool for each example, but has dtype {mask.dtype} "
                    f"and shape {mask.shape}"
                )

        def example(mask: Any, *batch: Any) -> Any:
            kept = lambda x: x if mask is None else where(mask, x, 0)
            grads = tree_map(lambda g: g.astype(accumulator(g.dtype)), gradient(params, *batch))
            grads = tree_map(kept, grads)
            unit = _unit(grads, max_norm)
            grads = tree_map(lambda g: g * unit.astype(g.dtype), grads)
            square = _square(grads)
            # The root is not taken of zero, where its derivative is infinite.
            norm = where(square == 0, 0, sqrt(where(square == 0, 1, square)))
            fits = norm <= max_norm * unit
            scale = where(fits, 1 / unit, max_norm / where(fits, 1, norm))
            return tree_map(lambda g: g * scale.astype(g.dtype), grads), norm / unit

        example.__name__ = name

        def summed(*mapped: Any) -> Any:
            grads, norms = vmap(example)(*mapped)
            add = lambda p, g: g if g is None else g.sum(0).astype(unwrap(p).dtype)
            return tree_map(add, params, grads), norms

        total, norms = rewritten(summed, mask, *batch, name=name, each=params)
        return (total, norms) if return_norms else total

    return clipped
