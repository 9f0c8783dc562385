"""Layers and losses as functions of their weights. Features and channels are on the last axis."""

from __future__ import annotations

import math
from typing import Any

from ..errors import warn
from ..ops.contraction import matmul
from ..ops.creation import asarray
from ..ops.elementwise import relu, where
from ..ops.reduction import accumulating
from ..ops.special import constant, gelu, silu, softplus
from ..random import keyless
from ..tensors.handle import ArrayLike, as_shape, as_size
from ..tensors.scope import scopes
from ..tensors.tensor import Tensor
from .activations import (
    celu,
    elu,
    glu,
    leaky_relu,
    log_softmax,
    mish,
    relu6,
    selu,
    sigmoid,
    softmax,
    standardize,
    tanh,
)
from .checks import in_range, per_feature
from .heads import rotary_embedding, scaled_dot_product_attention
from .losses import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    cross_entropy_loss,
    huber_loss,
    kl_div,
    l1_loss,
    mse_loss,
    nll_loss,
)
from .moments import affine, inverse_root, tamed
from .noise import dropout

__all__ = [
    "binary_cross_entropy_with_logits",
    "celu",
    "cross_entropy",
    "cross_entropy_loss",
    "dropout",
    "elu",
    "embedding",
    "gelu",
    "glu",
    "group_norm",
    "he_normal",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "mish",
    "mse_loss",
    "nll_loss",
    "relu",
    "relu6",
    "rms_norm",
    "rotary_embedding",
    "scaled_dot_product_attention",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
    "xavier_normal",
]


def _fans(name: str, shape: Any) -> tuple[Any, ...]:
    if len(sizes := as_shape(name, shape)) < 2:
        raise ValueError(f"{name}: the shape must begin (fan_in, fan_out), but is {sizes}")
    return sizes


def xavier_normal(shape: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    """A fresh normal draw with variance 2 / (shape[0] + shape[1])."""
    std = math.sqrt(2 / max(sum(_fans("xavier_normal", shape)[:2]), 1))
    return keyless.normal(shape, 0.0, std, dtype=dtype, device=device)


def he_normal(shape: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    """A fresh normal draw with variance 2 / shape[0]."""
    std = math.sqrt(2 / max(_fans("he_normal", shape)[0], 1))
    return keyless.normal(shape, 0.0, std, dtype=dtype, device=device)


def linear(x: ArrayLike, weight: ArrayLike, bias: ArrayLike = None) -> Tensor:
    """x @ weight + bias, with `weight` of shape (in, out)."""
    y = matmul(x, weight)
    return y if bias is None else y + per_feature("linear", "bias", bias, y)


def padding_row(name: str, padding_idx: int, rows: int) -> int:
    if not -rows <= as_size(f"{name}: padding_idx", padding_idx) < rows:
        raise ValueError(f"{name}: padding_idx {padding_idx} is not one of the {rows} rows")
    return padding_idx % rows


def embedding(indices: ArrayLike, weight: ArrayLike, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` that the integers in `indices` name. Row `padding_idx` is a constant."""
    weight = asarray(weight)
    indices = in_range("embedding", "index", indices, weight._shape[0])
    rows = weight[indices]
    if padding_idx is None:
        return rows
    padding = indices == padding_row("embedding", padding_idx, weight.shape[0])
    return where(padding[(..., *[None] * (weight.ndim - 1))], constant(rows), rows)


def layer_norm(
    x: ArrayLike,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    eps: float = 1e-5,
    axis: Any = -1,
) -> Tensor:
    """(x - mean) / √(variance + eps) * weight + bias, over one axis or a tuple of them."""
    x, dtype = accumulating("layer_norm", x)
    return affine("layer_norm", standardize(x, axis, epsilon=eps), dtype, weight, bias, axis)


def rms_norm(x: ArrayLike, weight: ArrayLike = None, eps: float = 1e-6, axis: Any = -1) -> Tensor:
    """x / √(mean(x²) + eps) * weight."""
    x, dtype = accumulating("rms_norm", x)
    x, _ = tamed(x, axis)
    return affine("rms_norm", x * inverse_root(x, axis, eps), dtype, weight, None, axis)


def _under_vmap() -> bool:
    scope = scopes.innermost
    while scope and not scope.name.startswith("vmap("):
        scope = scope.outer[0]
    return scope is not None


def group_norm(
    x: ArrayLike,
    num_groups: int,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    eps: float = 1e-5,
    *,
    spatial_dims: int | None = None,
) -> Tensor:
    """Standardizes each group of channels in each example of x (batch, ..., channels).

    With `spatial_dims`, an example is that many axes and the channels, and any axes before those,
    or none, are the batch: 2 serves both a batch of images and, under `vmap`, one image.
    """
    x, dtype = accumulating("group_norm", x)
    first = 1 if spatial_dims is None else x.ndim - 1 - as_size("group_norm", spatial_dims)
    if not 0 <= first < x.ndim or num_groups < 1 or x._shape[-1] % num_groups:
        axes = "batch, ..." if spatial_dims is None else f"..., {spatial_dims} spatial axes"
        raise ValueError(
            f"group_norm: expected ({axes}, channels) with channels in {num_groups} equal "
            f"groups, but got {x.shape}"
        )
    if spatial_dims is None and x._shape[0] != 1 and _under_vmap():
        warn(
            f"group_norm under vmap takes the first axis of {x._shape} for the batch. Give it, or "
            f"GroupNorm, spatial_dims={x.ndim - 1} if this is one example, or "
            f"spatial_dims={x.ndim - 2} if it is a batch."
        )
    size, width = math.prod(x._shape[first:-1]), x._shape[-1] // num_groups
    groups = standardize(
        x.reshape(*x._shape[:first], size, num_groups, width), (-3, -1), epsilon=eps
    )
    return affine("group_norm", groups.reshape(x._shape), dtype, weight, bias)
