"""The losses that Optax's loops call. None takes a mean, and 16 bits are computed in 32."""

from __future__ import annotations

import math
from typing import Any

from .. import primitives as p
from ..ir import is_float
from ..ops import elementwise as e
from ..ops.shaping import expand_dims, moveaxis
from ..ops.special import log_sigmoid, log_softmax
from ..tensors.dtypes import DType
from ..tensors.handle import (
    ArrayLike,
    as_axis,
    result_dtype,
    same_shape,
    tensor_of,
    unwrap,
    wide,
    wrap,
)
from ..tensors.tensor import Tensor
from .formulas import Scalar, like, require
from .leaves import cast


def _floats(name: str, what: str, x: ArrayLike) -> Tensor:
    if not is_float((x := tensor_of(x)).dtype):
        raise TypeError(f"{name}: the {what} must be floats, but are {x.type}")
    return x


def _log_probabilities(logits: Tensor, axis: Any, where: ArrayLike) -> tuple[Tensor, Any]:
    if where is not None and (where := tensor_of(where)).ndim != logits.ndim:
        where = expand_dims(where, axis)
    return log_softmax(wide(logits), axis, where=where), where


def _weighted(weights: Tensor, logs: Tensor) -> Tensor:
    """weights * logs, where a class that is impossible and has no weight adds nothing."""
    return weights * e.where((weights == 0) & (logs == -math.inf), 0, logs)


def softmax_cross_entropy(
    logits: ArrayLike, labels: ArrayLike, axis: Any = -1, where: ArrayLike = None
) -> Tensor:
    """-sum(labels * log_softmax(logits)) along `axis`, over the classes that `where` keeps."""
    name = "softmax_cross_entropy"
    logits, labels = _floats(name, "logits", logits), tensor_of(labels)
    if labels.ndim < logits.ndim and not is_float(labels.dtype):
        raise ValueError(
            f"{name}: the labels, {labels.type}, must be probabilities like the logits, "
            f"{logits.type}; for class numbers use {name}_with_integer_labels"
        )
    logs, where = _log_probabilities(logits, axis, where)
    if where is not None:
        logs, labels = e.where(where, logs, 0), e.where(where, labels, 0)
    return cast(-_weighted(labels, logs).sum(axis), result_dtype([logits, labels]))


def softmax_cross_entropy_with_integer_labels(
    logits: ArrayLike, labels: ArrayLike, axis: int = -1, where: ArrayLike = None
) -> Tensor:
    """-log_softmax(logits) at each label. It is 0 where `where` keeps no class.

    Elsewhere a label outside the classes gives NaN, as in Optax, and a negative one counts from
    the end.
    """
    name = "softmax_cross_entropy_with_integer_labels"
    logits, labels = _floats(name, "logits", logits), tensor_of(labels)
    axis = as_axis(name, axis, logits.ndim)
    classes, shape = logits._shape[axis], logits._shape[:axis] + logits._shape[axis + 1 :]
    if labels.dtype.kind not in "iu" or not same_shape(labels._shape, shape):
        raise ValueError(
            f"{name}: logits of shape {logits.shape} need integer labels of shape {shape}, but "
            f"got {labels.type}"
        )
    logs, where = _log_probabilities(logits, axis, where)
    labels = cast(labels, DType.int64)
    labels = e.where(labels < 0, labels + classes, labels)
    is_chosen = expand_dims(labels, -1) == wrap(p.iota(size=classes))
    loss = -e.where(is_chosen, moveaxis(logs, axis, -1), 0).sum(-1)
    loss = e.where((labels >= 0) & (labels < classes), loss, math.nan)
    return cast(loss if where is None else e.where(where.any(axis), loss, 0), logits.dtype)


def sigmoid_binary_cross_entropy(logits: ArrayLike, labels: ArrayLike) -> Tensor:
    """-labels log(sigmoid(logits)) - (1 - labels) log(sigmoid(-logits)), for each element."""
    x = wide(logits := _floats("sigmoid_binary_cross_entropy", "logits", logits))
    y = cast(labels, x.dtype)
    return cast(-_weighted(y, log_sigmoid(x)) - _weighted(1 - y, log_sigmoid(-x)), logits.dtype)


def _errors(name: str, predictions: ArrayLike, targets: ArrayLike, exact: bool) -> Any:
    predictions = _floats(name, "predictions", predictions)
    if targets is None:
        return wide(predictions), predictions.dtype
    if exact and not same_shape(predictions._shape, shape := unwrap(targets).shape):
        raise ValueError(
            f"{name}: the predictions have shape {predictions.shape}, but the targets {shape}"
        )
    return wide(predictions) - targets, result_dtype([predictions, targets])


def squared_error(predictions: ArrayLike, targets: ArrayLike = None) -> Tensor:
    """(predictions - targets) ** 2. The shapes must be equal."""
    errors, dtype = _errors("squared_error", predictions, targets, exact=True)
    return cast(errors * errors, dtype)


def l2_loss(predictions: ArrayLike, targets: ArrayLike = None) -> Tensor:
    """Half the `squared_error`."""
    errors, dtype = _errors("l2_loss", predictions, targets, exact=True)
    return cast(0.5 * errors * errors, dtype)


def huber_loss(predictions: ArrayLike, targets: ArrayLike = None, *, delta: Scalar = 1.0) -> Tensor:
    """`l2_loss` for errors up to `delta`, and a line of slope `delta` beyond."""
    require("huber_loss", delta=delta)
    errors, dtype = _errors("huber_loss", predictions, targets, exact=False)
    size, delta = e.abs(errors), like(delta, errors)
    return cast(e.where(size <= delta, 0.5 * errors * errors, delta * (size - 0.5 * delta)), dtype)
