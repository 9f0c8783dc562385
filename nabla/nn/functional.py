"""Layers and losses as functions of their weights. Features and channels are on the last axis."""

from __future__ import annotations

import math
from typing import Any

from .. import primitives as p
from ..ir import is_float
from ..ops.contraction import matmul
from ..ops.creation import asarray
from ..ops.elementwise import relu, sigmoid, sqrt, tanh, where
from ..ops.reduction import accumulating
from ..ops.shaping import expand_dims, swapaxes
from ..ops.special import gelu, log_softmax, silu, softmax
from ..random import keyless
from ..tensors.dtypes import DType
from ..tensors.handle import ArrayLike, as_axis, as_shape, broadcast_shapes, promote, unwrap, wrap
from ..tensors.tensor import Tensor

__all__ = [
    "cross_entropy_loss",
    "dropout",
    "embedding",
    "gelu",
    "group_norm",
    "he_normal",
    "layer_norm",
    "linear",
    "log_softmax",
    "mse_loss",
    "relu",
    "rms_norm",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "softmax",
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
    return y if bias is None else y + bias


def _require_range(name: str, what: str, values: Tensor, count: Any) -> None:
    """Unlike an index, a class or a token does not count from the end."""
    if values.dtype.kind not in "iu":
        raise TypeError(f"{name}: each {what} must be an integer, but they are {values.dtype}")
    values = values.astype(DType.int64)
    message = f"{name}: the {what} {{}} is outside the range from 0 up to {count}"
    ok = (values >= 0) & (values < count)
    p.check(unwrap(ok), unwrap(values), error="IndexError", message=message)


def embedding(indices: ArrayLike, weight: ArrayLike) -> Tensor:
    """The rows of `weight` that the integers in `indices` name."""
    indices, weight = asarray(indices), asarray(weight)
    _require_range("embedding", "index", indices, weight._shape[0])
    return weight[indices]


def affine(y: Tensor, dtype: Any, weight: ArrayLike, bias: ArrayLike) -> Tensor:
    y = y.astype(dtype) if weight is None else y.astype(dtype) * weight
    return y if bias is None else y + bias


def _standardized(x: Tensor, axis: Any, eps: float) -> Tensor:
    centered = x - x.mean(axis, keepdims=True)
    return centered * (1 / sqrt((centered * centered).mean(axis, keepdims=True) + eps))


def layer_norm(
    x: ArrayLike,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    eps: float = 1e-5,
    axis: Any = -1,
) -> Tensor:
    """(x - mean) / √(variance + eps) * weight + bias, over one axis or a tuple of them."""
    x, dtype = accumulating("layer_norm", x)
    return affine(_standardized(x, axis, eps), dtype, weight, bias)


def rms_norm(x: ArrayLike, weight: ArrayLike = None, eps: float = 1e-6, axis: Any = -1) -> Tensor:
    """x / √(mean(x²) + eps) * weight."""
    x, dtype = accumulating("rms_norm", x)
    return affine(x * (1 / sqrt((x * x).mean(axis, keepdims=True) + eps)), dtype, weight, None)


def group_norm(
    x: ArrayLike,
    num_groups: int,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    eps: float = 1e-5,
) -> Tensor:
    """Standardizes each group of channels in each example of x (batch, ..., channels)."""
    x, dtype = accumulating("group_norm", x)
    if x.ndim < 2 or num_groups < 1 or x._shape[-1] % num_groups:
        raise ValueError(
            f"group_norm: expected (batch, ..., channels) with channels in {num_groups} equal "
            f"groups, but got {x.shape}"
        )
    groups = x.reshape(
        x._shape[0], math.prod(x._shape[1:-1]), num_groups, x._shape[-1] // num_groups
    )
    return affine(_standardized(groups, (1, 3), eps).reshape(x._shape), dtype, weight, bias)


def check_probability(name: str, p: float) -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"{name}: the dropout probability must be in [0, 1], but is {p}")
    return p


def dropout(x: ArrayLike, p: float = 0.5, training: bool = True) -> Tensor:
    """Zeroes each element with probability `p`, and divides the others by 1 - p.

    Each call has a new mask, also inside a compiled function, and so has each example of a `vmap`.
    """
    x = asarray(x)
    if check_probability("dropout", p) == 0 or not training:
        return x
    kept = keyless.uniform(x._shape, dtype=DType.float32, device=x.device) >= p
    return where(kept, x * (1 / (1 - p) if p < 1 else 0.0), 0)


def scaled_dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    attn_mask: ArrayLike = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    training: bool = True,
) -> Tensor:
    """softmax(q kᵀ / √d + mask) v, for operands of shape (..., sequence, d).

    A float mask is added to the scores. In a bool mask, True marks what may be attended to.
    """
    query, key, value = map(asarray, (query, key, value))
    if min(query.ndim, key.ndim, value.ndim) < 2 or (
        query._shape[-1] != key._shape[-1] or key._shape[-2] != value._shape[-2]
    ):
        raise ValueError(
            "scaled_dot_product_attention: expected the shapes (..., L, d), (..., S, d) and "
            f"(..., S, e), but got {query.shape}, {key.shape} and {value.shape}"
        )
    scores = (query * query._shape[-1] ** -0.5) @ swapaxes(key, -1, -2)
    scores, dtype = accumulating("scaled_dot_product_attention", scores)
    if attn_mask is not None:
        mask = asarray(attn_mask)
        if mask.dtype != DType.bool and not is_float(mask.dtype):
            raise TypeError(
                f"scaled_dot_product_attention: a mask of {mask.dtype} is ambiguous; make it bool "
                "to select, or float to add"
            )
        scores = scores + mask if is_float(mask.dtype) else where(mask, scores, -1e9)
    if is_causal:
        rows, columns = (wrap(p.iota(size=n)) for n in scores._shape[-2:])
        scores = where(rows[:, None] >= columns, scores, -1e9)
    return dropout(softmax(scores, axis=-1).astype(dtype), dropout_p, training) @ value


def mse_loss(predictions: ArrayLike, targets: ArrayLike) -> Tensor:
    """The mean of the squared differences."""
    a, b = map(wrap, promote(predictions, targets, inexact=True))
    if math.prod(broadcast_shapes("mse_loss", a._shape, b._shape)) not in (a._size, b._size):
        raise ValueError(
            f"mse_loss: the shapes {a.shape} and {b.shape} would compare every prediction with "
            "every target; reshape one of them"
        )
    difference = a - b
    return (difference * difference).mean()


def cross_entropy_loss(logits: ArrayLike, targets: ArrayLike, axis: int = -1) -> Tensor:
    """The total cross entropy, divided by `logits.shape[0]`; rank-1 logits are one example.

    `targets` are class numbers, or else probabilities with the shape of `logits`. For a mean over
    the tokens of sequences, reshape to (tokens, classes) first.
    """
    name = "cross_entropy_loss"
    (logits, dtype), targets = accumulating(name, logits), asarray(targets)
    axis = as_axis(name, axis, logits.ndim)
    classes, positions = logits._shape[axis], logits._shape[:axis] + logits._shape[axis + 1 :]
    log_p = log_softmax(logits, axis=axis)

    def fits(shape: tuple[Any, ...]) -> bool:  # `Linear` gives one example a leading axis of 1
        return shape in (targets._shape, (1, *targets._shape))

    if fits(positions) and not (is_float(targets.dtype) and fits(logits.shape)):
        _require_range(name, "class", targets, classes)
        numbers = wrap(p.iota(size=classes)).reshape(classes, *[1] * (logits.ndim - axis - 1))
        chosen = expand_dims(targets.astype(DType.int64).reshape(positions), axis) == numbers
        terms = where(chosen, log_p, 0)
    elif fits(logits._shape):
        terms = targets * where((targets == 0) & (log_p == -math.inf), 0, log_p)
    else:
        raise ValueError(
            f"{name}: logits of shape {logits.shape} need class numbers of shape {positions} or "
            f"probabilities of shape {logits.shape}, but the targets have shape {targets.shape}"
        )
    return (-terms.sum() / (logits._shape[0] if logits.ndim > 1 else 1)).astype(dtype)
