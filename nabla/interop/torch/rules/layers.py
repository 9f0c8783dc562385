"""Dense layers, norms, dropout and attention. Channels are on axis 1."""

from __future__ import annotations

import math
from typing import Any

from .... import numpy as xp
from .... import primitives as p
from ....ir.types import accumulator
from ....nn import functional as F
from ....ops.special import softmax
from ....random import keyless
from ....tensors.handle import wide, wrap
from . import channels
from .table import aten


@aten("linear")
def linear(x: Any, weight: Any, bias: Any = None) -> Any:
    return F.linear(x, weight.T, bias)


def _last(shape: list[Any]) -> tuple[int, ...]:
    return tuple(range(-len(shape), 0))


def _per_channel(x: Any, values: Any) -> Any:
    return values if values is None else wide(values).reshape((-1, *[1] * (x.ndim - 2)))


def _affine(x: Any, weight: Any, bias: Any) -> Any:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@aten("layer_norm")
def _layer_norm(x: Any, shape: Any, weight: Any, bias: Any, eps: float, cudnn: bool) -> Any:
    return F.layer_norm(wide(x), weight, bias, eps, _last(shape))


@aten("rms_norm")
def _rms_norm(x: Any, shape: Any, weight: Any, eps: float | None) -> Any:
    eps = float(xp.finfo(accumulator(x.dtype)).eps) if eps is None else eps
    return F.rms_norm(wide(x), weight, eps, _last(shape))


@aten("group_norm")
def _group_norm(x: Any, groups: int, weight: Any, bias: Any, eps: float, cudnn: bool) -> Any:
    y = F.layer_norm(wide(x).reshape((x.shape[0], groups, -1)), eps=eps).reshape(x.shape)
    return _affine(y, _per_channel(x, weight), _per_channel(x, bias))


@aten("_native_batch_norm_legit_functional")
def _batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, var: Any, training: bool, momentum: Any, eps: float
) -> Any:
    """The result, the batch's mean and 1 / deviation, and the running mean and variance."""
    x, axes = wide(channels.last(x)), tuple(range(x.ndim - 1))
    if training:
        count = math.prod(x.shape[:-1])
        if type(count) is int and count < 2:
            raise ValueError("this batch has fewer than two values for each channel; call eval()")
        center = xp.mean(x, axes)
        spread = xp.mean((x - center) ** 2, axes)
        if mean is not None:
            mean = (1 - momentum) * mean + momentum * center
            var = (1 - momentum) * var + momentum * spread * count / (count - 1)
    else:
        center, spread = wide(mean), wide(var)
    scale = 1 / xp.sqrt(spread + eps)
    y = channels.first(_affine((x - center) * scale, weight, bias))
    return y, *((center, scale) if training else [xp.zeros(0)] * 2), mean, var


@aten("native_dropout")
def _dropout_and_mask(x: Any, rate: float, training: bool | None) -> Any:
    if training is False:
        return x, xp.ones(x.shape, xp.bool)
    kept = keyless.uniform(x.shape, dtype=xp.float32) >= rate
    return xp.where(kept, x * (1 / (1 - rate) if rate < 1 else 0.0), 0), kept


@aten("feature_dropout")
def _feature_dropout(x: Any, rate: float, training: bool) -> Any:
    return x * F.dropout(xp.ones((*x.shape[:2], *[1] * (x.ndim - 2)), x.dtype), rate, training)


@aten("scaled_dot_product_attention")
def _attention(
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    rate: float,
    is_causal: bool,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Unlike in `nn.functional`, a query that may attend to nothing gives zeros."""
    query, key, value = wide(query), wide(key), wide(value)
    if enable_gqa:
        key, value = (xp.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ xp.swapaxes(
        key, -1, -2
    )
    if mask is not None and mask.dtype != xp.bool:
        scores, mask = scores + mask, mask != -math.inf
    if is_causal:
        rows, columns = (wrap(p.iota(size=n)) for n in scores._shape[-2:])
        mask = rows[:, None] >= columns if mask is None else mask & (rows[:, None] >= columns)
    return F.dropout(softmax(scores, where=mask), rate) @ value


@aten("_native_batch_norm_legit_no_training")
def _batch_norm_fixed(
    x: Any, weight: Any, bias: Any, mean: Any, var: Any, momentum: Any, eps: float
) -> Any:
    return _batch_norm(x, weight, bias, mean, var, False, momentum, eps)[:3]


@aten("_native_batch_norm_legit.no_stats")
def _batch_norm_untracked(
    x: Any, weight: Any, bias: Any, training: bool, momentum: Any, eps: float
) -> Any:
    return _batch_norm(x, weight, bias, None, None, training, momentum, eps)[:3]


aten("dropout")(lambda x, rate, training: F.dropout(x, rate, training))
