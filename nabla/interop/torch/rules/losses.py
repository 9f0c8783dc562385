"""Losses. PyTorch decomposes the others into ops that have rules."""

from __future__ import annotations

from typing import Any

from .... import numpy as xp
from ....ir.types import accumulator
from ....ops.special import log_softmax
from ....tensors.handle import require, wide
from .table import aten

NONE, MEAN, SUM = range(3)


def _reduced(terms: Any, reduction: int) -> Any:
    return terms if reduction == NONE else terms.mean() if reduction == MEAN else terms.sum()


@aten("mse_loss")
def _mse(x: Any, y: Any, reduction: int, *, out_dtype: Any) -> Any:
    dtype = accumulator(out_dtype)
    return _reduced((x.astype(dtype) - y.astype(dtype)) ** 2, reduction)


@aten("binary_cross_entropy")
def _binary(x: Any, y: Any, weight: Any, reduction: int) -> Any:
    """Logarithms stop at -100, and have a finite slope there."""
    x = wide(x)
    require((x >= 0) & (x <= 1), "binary_cross_entropy: an input is outside [0, 1]")
    log = xp.where(x > 0, xp.maximum(xp.log(xp.where(x > 0, x, 1)), -100), -100)
    log_rest = xp.where(x < 1, xp.log1p(-xp.where(x < 1, x, 0)), -100)
    terms = -y * log - (1 - y) * log_rest
    return _reduced(terms if weight is None else terms * weight, reduction)


def _nll(
    log_p: Any, target: Any, weight: Any, reduction: int, ignored: int, smoothing: float
) -> Any:
    log_p = xp.moveaxis(wide(log_p), min(1, log_p.ndim - 1), -1)
    classes = log_p.shape[-1]
    weighted = log_p if weight is None else log_p * weight
    if target.dtype.kind not in "iu":  # probabilities
        target = xp.moveaxis(target, min(1, target.ndim - 1), -1)
        target = target * (1 - smoothing) + smoothing / classes
        return _reduced(-(weighted * target).sum(-1), reduction)
    target = target.astype(xp.int64)
    counted = target != ignored
    ok = ~counted | ((target >= 0) & (target < classes))
    message = f"the target {{}} is outside the range from 0 up to {log_p._shape[-1]}"
    require(ok, message, target, "IndexError")
    chosen = (target[..., None] == xp.arange(classes)) & counted[..., None]
    terms = -xp.where(chosen, weighted, 0).sum(-1)
    if smoothing:
        terms = (1 - smoothing) * terms - smoothing * xp.where(counted, weighted.mean(-1), 0)
    if reduction != MEAN:
        return _reduced(terms, reduction)
    total = counted.sum() if weight is None else xp.where(chosen, weight, 0).sum()
    return terms.sum() / total


@aten("cross_entropy_loss")
def _cross_entropy(
    logits: Any, target: Any, weight: Any, reduction: int, ignored: int, smoothing: float
) -> Any:
    log_p = log_softmax(wide(logits), axis=min(1, logits.ndim - 1))
    return _nll(log_p, target, weight, reduction, ignored, smoothing)
