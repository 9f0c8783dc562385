"""Losses, under PyTorch's names and with its options. Classes are on the last axis by default.

They are computed in at least 32 bits. Whatever is stored at a position that is ignored or has
weight zero, NaN included, reaches neither the result nor a gradient.
"""

from __future__ import annotations

import math
from typing import Any

from ..ir import is_float
from ..ir.types import accumulator
from ..ops.creation import asarray, iota
from ..ops.elementwise import exp, isfinite, log, log1p, sign, where
from ..ops.reduction import accumulating
from ..ops.shaping import moveaxis
from ..ops.special import below_peak, softplus
from ..tensors.dtypes import DType
from ..tensors.handle import ArrayLike, as_axis, broadcast_shapes, result_dtype, same_shape
from ..tensors.tensor import Tensor
from .activations import log_softmax
from .checks import broadcasts_to, check_probability, in_range, integers


def _reduced(name: str, terms: Tensor, reduction: str, weights: Tensor | None = None) -> Tensor:
    """With `weights`, a mean divides by their total, and is 0 if there is nothing to count."""
    if reduction == "none":
        return terms
    if reduction == "sum":
        return terms.sum()
    if reduction == "batchmean":
        if terms.ndim == 0:
            raise ValueError(f'{name}: "batchmean" needs a batch axis; for one example use "sum"')
        return terms.sum() / terms._shape[0]
    if reduction != "mean":
        raise ValueError(
            f'{name}: reduction must be "mean", "sum", "batchmean" or "none", not {reduction!r}'
        )
    if weights is None:
        return terms.mean()
    total = weights.broadcast_to(terms._shape).sum()
    return terms.sum() / where(total == 0, 1, total)


def _times(weight: Tensor, terms: Tensor) -> Tensor:
    """weight * terms, where zero times NaN or an infinity is zero."""
    return weight * where((weight == 0) & ~isfinite(terms), 0, terms)


def _pair(name: str, input: ArrayLike, target: ArrayLike, spread: bool = False) -> Any:
    """Both in one wide dtype, and the result's. With `spread`, one may broadcast to the other."""
    dtype = dtype if is_float(dtype := result_dtype([input, target])) else DType.float32
    a, b = (asarray(x, dtype=accumulator(dtype)) for x in (input, target))
    size = math.prod(broadcast_shapes(name, a._shape, b._shape))
    if size not in (a._size, b._size):
        raise ValueError(
            f"{name}: the shapes {a.shape} and {b.shape} would compare every prediction with "
            "every target; reshape one of them"
        )
    if not spread and b.ndim and a._size != b._size:
        raise ValueError(
            f"{name}: the input has shape {a.shape}, but the target has {b.shape}; broadcast it "
            "yourself if that is meant"
        )
    return a, b, dtype


def _factor(name: str, what: str, factor: ArrayLike, terms: Tensor) -> Tensor:
    factor = asarray(factor, dtype=terms.dtype)
    if not broadcasts_to(factor._shape, terms._shape):
        raise ValueError(
            f"{name}: {what} has shape {factor.shape}, which does not broadcast to {terms.shape}"
        )
    return factor


def _weighted(
    name: str, terms: Tensor, weight: ArrayLike, reduction: str, by_weight: bool = False
) -> Tensor:
    if weight is None:
        return _reduced(name, terms, reduction)
    weight = _factor(name, "weight", weight, terms)
    return _reduced(name, _times(weight, terms), reduction, weight if by_weight else None)


def mse_loss(
    predictions: ArrayLike, targets: ArrayLike, *, reduction: str = "mean", weight: ArrayLike = None
) -> Tensor:
    """The squared differences. With `weight`, the mean divides by the total weight."""
    a, b, dtype = _pair("mse_loss", predictions, targets, spread=True)
    difference = a - b
    return _weighted("mse_loss", difference * difference, weight, reduction, True).astype(dtype)


def l1_loss(
    input: ArrayLike, target: ArrayLike, *, reduction: str = "mean", weight: ArrayLike = None
) -> Tensor:
    """|input - target|, with slope 0 at 0. With `weight`, the mean divides by the total weight."""
    a, b, dtype = _pair("l1_loss", input, target)
    difference = a - b
    terms = difference * sign(difference)
    return _weighted("l1_loss", terms, weight, reduction, True).astype(dtype)


def huber_loss(
    input: ArrayLike,
    target: ArrayLike,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: ArrayLike = None,
) -> Tensor:
    """d² / 2 where the difference d is within `delta`, and delta (|d| - delta / 2) beyond."""
    if not delta > 0:
        raise ValueError(f"huber_loss: delta must be positive, but is {delta}")
    a, b, dtype = _pair("huber_loss", input, target)
    size = abs(a - b)
    terms = where(size < delta, 0.5 * size * size, delta * (size - 0.5 * delta))
    return _weighted("huber_loss", terms, weight, reduction).astype(dtype)


def binary_cross_entropy_with_logits(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike = None,
    *,
    reduction: str = "mean",
    pos_weight: ArrayLike = None,
) -> Tensor:
    """-pos_weight target log sigmoid(input) - (1 - target) log sigmoid(-input), times `weight`."""
    name = "binary_cross_entropy_with_logits"
    x, y, dtype = _pair(name, input, target)
    hits = _times(y, softplus(-x))
    if pos_weight is not None:
        hits = _times(_factor(name, "pos_weight", pos_weight, hits), hits)
    return _weighted(name, hits + _times(1 - y, softplus(x)), weight, reduction).astype(dtype)


def kl_div(
    input: ArrayLike, target: ArrayLike, *, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    """target (log target - input), where `input` holds log-probabilities.

    "mean" is over all elements. The divergence of a distribution is their "sum", and its mean over
    a (batch, classes) is "batchmean".
    """
    log_q, y, dtype = _pair("kl_div", input, target)
    if reduction == "batchmean" and log_q.ndim == 1:
        raise ValueError('kl_div: "batchmean" needs a batch axis; for one example use "sum"')
    chance, log_p = (exp(y), y) if log_target else (y, log(where(y == 0, 1, y)))
    return _reduced("kl_div", _times(chance, log_p - log_q), reduction).astype(dtype)


def _surprise(logits: Tensor, chosen: Tensor) -> Tensor:
    """-log_softmax at the chosen class, as accurate and in fewer passes over the logits.

    If that class leads, the others are summed apart from it: [20, 0] gives log1p(2e-9), and not 0.
    """
    shifted, _, _ = below_peak("cross_entropy", logits, -1, None)
    own, rest = where(chosen, shifted, 0).sum(-1), where(chosen, 0, exp(shifted)).sum(-1)
    leading = log1p(rest * exp(-where(own == 0, own, 0)))
    return where(own == 0, leading, log(rest + exp(own)) - own)


def _class_loss(
    name: str,
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike,
    ignore_index: int | None,
    reduction: str,
    smoothing: float,
    axis: int,
    logits: bool = True,
) -> Tensor:
    (x, dtype), target = accumulating(name, input), asarray(target)
    shape, axis = x._shape, as_axis(name, axis, x.ndim)
    x = moveaxis(x, axis, -1)
    positions, classes = x._shape[:-1], x._shape[-1]
    check_probability(name, smoothing, "label_smoothing")
    if weight is not None:
        if not same_shape((weight := asarray(weight, dtype=x.dtype))._shape, (classes,)):
            raise ValueError(
                f"{name}: weight needs one number for each of the {classes} classes, but has shape "
                f"{weight.shape}"
            )

    def fits(shape: tuple[Any, ...]) -> bool:  # `Linear` gives one example a leading axis of 1
        return same_shape(shape, target._shape) or shape == (1, *target._shape)

    soft = logits and fits(shape) and (is_float(target.dtype) or not fits(positions))
    kept = counts = None
    if soft:
        if ignore_index is not None and ignore_index != -100:
            raise ValueError(f"{name}: ignore_index needs class numbers, not probabilities")
        shares = moveaxis(target.astype(x.dtype).reshape(shape), axis, -1)
        if smoothing == 0:  # a row of zeros is padding
            x = where((shares != 0).any(-1, keepdims=True) | isfinite(x), x, 0)
    elif fits(positions):
        labels = integers(name, "class", target).reshape(positions)
        if ignore_index is not None:
            kept = labels != integers(name, "ignore_index", ignore_index)
            labels, x = where(kept, labels, 0), where(kept[..., None], x, 0)
        labels = in_range(name, "class", labels, classes)
        shares = labels[..., None] == iota(classes)
        counts = None if weight is None else weight[labels]
    else:
        raise ValueError(
            f"{name}: an input of shape {shape} with classes on axis {axis} needs class numbers of "
            f"shape {positions}{f' or probabilities of shape {shape}' * logits}, but the targets "
            f"have shape {target.shape}"
        )
    if soft or smoothing != 0:
        costs = -log_softmax(x) if weight is None else _times(weight, -log_softmax(x))
        shares = shares.astype(x.dtype) * (1 - smoothing) + smoothing / asarray(classes, x.dtype)
        terms = _times(shares, costs).sum(-1)
    else:
        terms = _surprise(x, shares) if logits else -where(shares, x, 0).sum(-1)
        terms = terms if counts is None else _times(counts, terms)
    if kept is not None:
        terms = where(kept, terms, 0)
        counts = kept.astype(x.dtype) if counts is None else where(kept, counts, 0)
    if reduction == "batchmean":  # the classes may be on the first axis, or the only one
        return (terms.sum() / (shape[0] if len(shape) > 1 else 1)).astype(dtype)
    return _reduced(name, terms, reduction, counts).astype(dtype)


def cross_entropy(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike = None,
    *,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    axis: int = -1,
) -> Tensor:
    """-log softmax(input) at the target class, for logits of shape (..., classes).

    `target` holds class numbers, or else probabilities with the shape of `input`. The mean is over
    all tokens that are not `ignore_index`, each counted by its class's `weight`; of none, it is 0.
    """
    options = weight, ignore_index, reduction, label_smoothing, axis
    return _class_loss("cross_entropy", input, target, *options)


def nll_loss(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike = None,
    *,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    axis: int = -1,
) -> Tensor:
    """`cross_entropy` for log-probabilities and class numbers."""
    options = weight, ignore_index, reduction, 0.0, axis
    return _class_loss("nll_loss", input, target, *options, logits=False)


def cross_entropy_loss(
    logits: ArrayLike,
    targets: ArrayLike,
    axis: int = -1,
    *,
    weight: ArrayLike = None,
    ignore_index: int | None = None,
    reduction: str = "batchmean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`cross_entropy`, by default with nothing ignored and the total divided by `logits.shape[0]`.

    Rank-1 logits are one example.
    """
    options = weight, ignore_index, reduction, label_smoothing, axis
    return _class_loss("cross_entropy_loss", logits, targets, *options)
