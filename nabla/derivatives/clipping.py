"""Per-example gradients, clipped and summed, as DP-SGD needs them."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

from ..ops.elementwise import maximum, sqrt, where
from ..primitives import squared_magnitude
from ..primitives.shape import accumulator
from ..pytrees.tree import tree_leaves, tree_map
from ..tensors.dtypes import DType
from ..tensors.handle import is_array, scalar_kind, unwrap, wrap
from ..transforms.autodiff import grad
from ..transforms.boundary import label, transformed
from ..transforms.vmap import vmap


def clipped_grad(
    loss: Callable[..., Any], max_norm: Any, *, return_norms: bool = False
) -> Callable[..., Any]:
    """The sum over a batch of each example's gradient, scaled to a norm of at most `max_norm`.

    `loss(params, *example)` is one example's loss. The result is called as
    `(params, *batch, mask=None)`, where each array of `batch` has the examples along axis 0, and
    gives a tree like `params`. The norm is the 2-norm over all its leaves. Examples where the bool
    vector `mask` is false add nothing, even if their gradient is NaN. With `return_norms` it gives
    `(sum, norms)`, with each example's norm before clipping, or 0 if it is masked.

    Under `compile`, the per-example gradients are not built where that is cheaper.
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
            square = sum(wrap(squared_magnitude(unwrap(g))).sum() for g in tree_leaves(grads))
            # The root is of a number that is at least 1, so it and its derivative are safe at zero.
            scale = 1 / sqrt(maximum(square / max_norm / max_norm, 1))
            return tree_map(lambda g: kept(g * scale.astype(g.dtype)), grads), kept(sqrt(square))

        example.__name__ = name
        grads, norms = vmap(example)(mask, *batch)
        total = tree_map(
            lambda p, g: g if g is None else g.sum(0).astype(unwrap(p).dtype), params, grads
        )
        return (total, norms) if return_norms else total

    return clipped
