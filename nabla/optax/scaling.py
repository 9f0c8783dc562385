"""Transformations with no moments: rates, weight decay, clipping and trust ratios."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..ops import elementwise as e
from ..tensors.dtypes import DType
from ..tensors.tensor import Tensor
from . import formulas as f
from .combining import masked
from .formulas import Scalar, like, require, times
from .leaves import Leaves, cast, in_order_of
from .protocol import (
    EmptyState,
    GradientTransformation,
    ScalarOrSchedule,
    Schedule,
    identity,
    leafwise,
    mapping,
    transformation,
)


class ScaleByScheduleState(NamedTuple):
    """How many steps have been taken."""

    count: Tensor  # type: ignore[assignment]


def scale(step_size: Scalar) -> GradientTransformation:
    """Multiplies the updates by a number."""
    if callable(step_size):
        raise TypeError("scale takes a number; for a schedule use scale_by_schedule")
    return mapping("scale", lambda u: times(step_size, u))


def scale_by_schedule(step_size_fn: Schedule) -> GradientTransformation:
    """Multiplies the updates by a function of the count of earlier steps, which is a tensor."""

    def prepare(count: Tensor, dtype: Any) -> Any:
        step_size = step_size_fn(count - 1)
        return lambda u: times(step_size, u)

    return leafwise("scale_by_schedule", prepare, ScaleByScheduleState)


def scale_by_learning_rate(
    learning_rate: ScalarOrSchedule = None, *, flip_sign: bool = True
) -> GradientTransformation:
    """Multiplies by minus a number or a schedule, since updates are added. None does nothing."""
    if learning_rate is None:
        return identity()
    signed = lambda rate: -rate if flip_sign else rate
    if callable(learning_rate):
        return scale_by_schedule(lambda count: signed(learning_rate(count)))
    return scale(signed(learning_rate))


def scale_by_sign() -> GradientTransformation:
    """Keeps only the sign of each element."""
    return mapping("scale_by_sign", e.sign)


def add_decayed_weights(
    weight_decay: ScalarOrSchedule = 0.0, mask: Any = None
) -> GradientTransformation:
    """Adds `weight_decay * params`, where `mask` is true; see `masked`. It may be a schedule."""

    def prepare(count: Any, dtype: Any) -> Any:
        decay = weight_decay if count is None else weight_decay(count - 1)
        return lambda u, param: f.plus(u, decay, param)

    kind = ScaleByScheduleState if callable(weight_decay) else EmptyState
    decay = leafwise("add_decayed_weights", prepare, kind, needs_params=True)
    return decay if mask is None else masked(decay, mask)


def _at_least(x: Tensor, floor: Scalar) -> Tensor:
    return e.maximum(x, like(floor, x))


def scale_by_trust_ratio(
    min_norm: Scalar = 0.0, trust_coefficient: Scalar = 1.0, eps: Scalar = 0.0
) -> GradientTransformation:
    """Multiplies each leaf by trust_coefficient |param| / (|update| + eps), unless a norm is 0."""
    require("scale_by_trust_ratio", min_norm=min_norm, eps=eps)

    def rule(u: Tensor, param: Tensor) -> Tensor:
        wanted, found = _at_least(f.norm(param), min_norm), _at_least(f.norm(u), min_norm)
        is_zero = (wanted == 0) | (found == 0)
        divisor = e.where(is_zero, 1, found + like(eps, u))
        return u / divisor * e.where(is_zero, 1, times(trust_coefficient, wanted))

    return mapping("scale_by_trust_ratio", rule, needs_params=True)


def scale_by_param_block_norm(min_scale: Scalar = 1e-3) -> GradientTransformation:
    """Multiplies each leaf by its parameter's norm, or by `min_scale` if that is larger."""
    rule = lambda u, param: u * _at_least(f.norm(param), min_scale)
    return mapping("scale_by_param_block_norm", rule, needs_params=True)


def scale_by_param_block_rms(min_scale: Scalar = 1e-3) -> GradientTransformation:
    """Multiplies each leaf by its parameter's root mean square, or by `min_scale` if larger."""
    rule = lambda u, param: u * _at_least(f.rms(param), min_scale)
    return mapping("scale_by_param_block_rms", rule, needs_params=True)


def clip(max_delta: Scalar) -> GradientTransformation:
    """Keeps each element within ±max_delta."""
    f.require_bound("clip", max_delta=max_delta)
    return mapping("clip", lambda u: e.minimum(_at_least(u, -max_delta), like(max_delta, u)))


def clip_by_block_rms(threshold: Scalar) -> GradientTransformation:
    """Scales each leaf down to a root mean square of at most `threshold`."""
    f.require_bound("clip_by_block_rms", threshold=threshold)
    rule = lambda u: f.clipped([u], threshold * u._size**0.5)[0][0]
    return mapping("clip_by_block_rms", rule)


def clip_by_global_norm(max_norm: Scalar) -> GradientTransformation:
    """Scales all the updates together to a `global_norm` of at most `max_norm`."""
    name = "clip_by_global_norm"
    f.require_bound(name, max_norm=max_norm)

    def update(updates: Any, state: Any, params: Any) -> tuple[Any, Any]:
        leaves = Leaves(name, updates)
        return leaves.updates(f.clipped(leaves.values, max_norm)[0]), state

    return transformation(name, EmptyState, lambda params: EmptyState(), update)


def global_norm(updates: Any) -> Tensor:
    """The Euclidean norm of all the trained leaves together, whatever their scale."""
    return f.norm(*Leaves("global_norm", updates).values)


class ZeroNansState(NamedTuple):
    """For each leaf, whether its last update held a NaN."""

    found_nan: Any


def zero_nans() -> GradientTransformation:
    """Replaces each NaN with zero."""

    def init(params: Any) -> ZeroNansState:
        leaves = Leaves("zero_nans", params, "params")
        return ZeroNansState(leaves.only([cast(False, DType.bool) for _ in leaves.values]))

    def update(updates: Any, state: Any, params: Any) -> tuple[Any, Any]:
        leaves = Leaves("zero_nans", updates)
        found = [e.isnan(u) for u in leaves.values]
        cleaned = [e.where(nans, 0, u) for nans, u in zip(found, leaves.values)]
        flags = in_order_of(state.found_nan, leaves.only([x.any() for x in found]))
        return leaves.updates(cleaned), ZeroNansState(flags)

    return transformation("zero_nans", ZeroNansState, init, update)
