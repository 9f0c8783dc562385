"""Per-example gradients, clipped and summed, as DP-SGD needs them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..interpreters.flags import chosen, merge
from ..ops.creation import ones_like, zeros, zeros_like
from ..ops.elementwise import sqrt, where
from ..primitives import squared_magnitude
from ..pytrees.flat import Flat, is_differentiable, is_numeric
from ..pytrees.prefixes import spread_prefix
from ..pytrees.roles import BUFFER, FROZEN
from ..pytrees.tree import tree_flatten, tree_leaves, tree_map
from ..tensors.dtypes import DType
from ..tensors.handle import (
    as_size,
    is_array,
    is_known,
    require,
    scalar_kind,
    tensor_of,
    unwrap,
    wide,
    wrap,
)
from ..transforms.autodiff import grad
from ..transforms.boundary import label, transformed
from .chunks import sum_over_examples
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


def _measured(grads: Sequence[Any], max_norm: Any) -> tuple[list[Any], Any, Any]:
    """A gradient in units that keep its square in range, its norm in them, and the unit."""
    if not grads:
        return [], zeros(()), 1
    unit = _unit(grads, max_norm)
    grads = [g * unit.astype(g.dtype) for g in grads]
    square = _square(grads)
    # The root is not taken of zero, where its derivative is infinite.
    return grads, where(square == 0, 0, sqrt(where(square == 0, 1, square))), unit


def _hidden(keep: Any, tree: Any) -> Any:
    """Zeros unless `keep`, even for a NaN. None keeps all."""
    hide = lambda x: where(keep, x, zeros_like(x)) if is_numeric(x) else x
    return tree if keep is None else tree_map(hide, tree)


def is_one_number(x: Any) -> bool:
    return bool(scalar_kind(x) or (is_array(x) and not x.shape))


class Clipping:
    """The options of `clipped_grad`, checked, and the sums in at least 32 bits.

    Each bound is lowered by `slack` last places of the gradient's dtype.
    """

    def __init__(
        self,
        name: str,
        loss: Callable[..., Any],
        max_norm: Any,
        has_aux: bool,
        chunk_size: int | None,
        skip_nonfinite: bool,
        slack: int = 0,
    ) -> None:
        self.name, self.gradient, self.has_aux = name, grad(loss, has_aux=has_aux), has_aux
        self.chunk_size, self.skip_nonfinite, self.slack = chunk_size, skip_nonfinite, slack
        self.bounds, self.layers = tree_flatten(max_norm)
        if not (self.bounds and all(map(is_one_number, self.bounds))):
            raise TypeError(
                f"{name}: max_norm must be one number, or a tree of them, but is {max_norm!r:.60}"
            )
        for bound, path in zip(self.bounds, self.layers.paths("max_norm")):
            if is_known(bound) and not bound > 0:
                raise ValueError(f"{name}: {path} must be positive, but is {bound}")
        if chunk_size is not None and as_size(f"{name}: chunk_size", chunk_size) < 1:
            raise ValueError(f"{name}: chunk_size must be at least 1, but is {chunk_size}")

    def layer_of_each(self, params: Flat) -> list[int | None]:
        """For each float of the parameters, which bound it is under; None if it does not train."""
        names = self.layers.paths("max_norm")
        found = spread_prefix(
            self.layers.unflatten(names), params.treedef, f"{self.name}: max_norm"
        )
        trains = [role not in (BUFFER, FROZEN) for role in params.roles]
        found = chosen(params.selected, found)
        for layer, path in chosen(trains, zip(found, params.paths("params"))):
            if layer is None:
                raise ValueError(f"{self.name}: max_norm has no bound for {path}")
        return merge(trains, map(names.index, chosen(trains, found)))

    def _clipped(self, grads: list[Any], layers: list[Any]) -> tuple[list[Any], list[Any]]:
        """One example's gradient with each layer under its bound, and the layers' norms."""
        parts, norms, finite = [], [], []
        eps = max((float(np.finfo(g.dtype).eps) for g in grads), default=0)
        for layer, bound in enumerate(self.bounds):
            bound = bound * (1 - self.slack * eps) if self.slack else bound
            own, norm, unit = _measured([g for g, k in zip(grads, layers) if k == layer], bound)
            fits = norm <= bound * unit
            scale = where(fits, 1 / unit, bound / where(fits, 1, norm))
            parts.append(iter([g * scale.astype(g.dtype) for g in own]))
            norms.append(norm / unit)
            finite.append(norm < np.inf)
        keep = functools.reduce(operator.and_, finite) if self.skip_nonfinite else None
        return _hidden(keep, [next(parts[layer]) for layer in layers]), norms

    def __call__(self, params: Flat, batch: Sequence[Any], mask: Any) -> tuple[Any, Any, Any]:
        """The sum for each float of the parameters, or None; the norms; and the auxiliary tree."""
        if not any(map(is_array, tree_leaves(batch))):
            raise TypeError(f"{self.name}: call it as (params, *batch), with an array in the batch")
        if mask is not None:
            mask = wrap(unwrap(mask))
            if mask.dtype != DType.bool or len(mask.shape) != 1:
                raise TypeError(
                    f"{self.name}: mask must have one bool for each example, but has dtype "
                    f"{mask.dtype} and shape {mask.shape}"
                )
        for bound in self.bounds:
            if not is_known(bound):  # a negative one would turn each gradient round
                require(~(tensor_of(bound) < 0), f"{self.name}: max_norm must not be negative")
        layers = self.layer_of_each(params)
        trains, tree = [k is not None for k in layers], params.treedef.unflatten(params.leaves)

        def example(mask: Any, *batch: Any) -> Any:
            result = self.gradient(tree, *batch)
            grads, aux = result if self.has_aux else (result, None)
            grads = chosen(trains, chosen(params.selected, params.treedef.flatten_up_to(grads)))
            grads = _hidden(mask, [*map(wide, grads)])
            grads, norms = self._clipped(grads, chosen(trains, layers))
            return grads, (self.layers.unflatten(norms), _hidden(mask, aux))

        summed = lambda mask, *xs: sum_over_examples(self.name, example, mask, xs, self.chunk_size)
        sums, (norms, aux) = rewritten(summed, mask, *batch, name=self.name, each=tree)
        return merge(trains, sums), norms, aux


def like_parameters(params: Flat, values: Sequence[Any]) -> Any:
    """A gradient from its floats, in the parameters' dtypes. None stands for zeros."""
    pairs = zip(values, params.types)
    return params.fill(
        zeros(t.shape, t.dtype, device=t.device) if x is None else x.astype(t.dtype)
        for x, t in pairs
    )


def clipped_grad(
    loss: Callable[..., Any],
    max_norm: Any,
    *,
    return_norms: bool = False,
    has_aux: bool = False,
    chunk_size: int | None = None,
    skip_nonfinite: bool = False,
) -> Callable[..., Any]:
    """The sum over a batch of each example's gradient, scaled to a norm of at most `max_norm`.

    `loss(params, *example)` is one example's loss. The result is called as
    `(params, *batch, mask=None)`, where each array of `batch` has the examples along axis 0, and
    gives a tree like `params`. The norm is the 2-norm over all its leaves, but for a module's
    buffers and frozen parameters, which get zeros. Examples where the bool vector `mask` is false
    add nothing, even if their gradient is NaN.

    `max_norm` may be a prefix tree of `params`, or for a module a dict by dotted names, to clip
    each part to a bound of its own. The per-example gradients are not built where that is cheaper.

    Options:
        return_norms: gives `(sum, norms)`, with each example's norm before clipping, in a tree like
            `max_norm`. It is 0 for one that is masked.
        has_aux: `loss` returns `(loss, aux)`, and the examples' `aux` come last in the result,
            stacked, with zeros for those that are masked.
        chunk_size: only that many examples are in memory at a time.
        skip_nonfinite: an example whose gradient has a NaN or an infinity adds nothing, where it
            would make the sum NaN. Its norm still shows it.
    """
    name = label("clipped_grad", loss)
    clipping = Clipping(name, loss, max_norm, has_aux, chunk_size, skip_nonfinite)

    @transformed(loss)
    def clipped(params: Any, *batch: Any, mask: Any = None) -> Any:
        flat = Flat(params, is_differentiable)
        sums, norms, aux = clipping(flat, batch, mask)
        total, extras = like_parameters(flat, sums), [norms] * return_norms + [aux] * has_aux
        return (total, *extras) if extras else total

    return clipped
