"""Transformations that keep running averages of the updates or of their squares."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..ir import Shape
from ..ops import elementwise as e
from ..ops.shaping import expand_dims
from ..tensors.handle import is_known
from ..tensors.tensor import Tensor
from . import formulas as f
from .formulas import Scalar, like, require, times
from .leaves import Moment, cast
from .protocol import GradientTransformation, leafwise


class TraceState(NamedTuple):
    """The decayed sum of the updates."""

    trace: Any


def trace(
    decay: Scalar, nesterov: bool = False, accumulator_dtype: Any = None
) -> GradientTransformation:
    """Momentum: t = decay t + u. It gives t, or with `nesterov` u + decay t."""
    require("trace", decay=decay)
    rule = lambda u, t: f.momentum(u, t, decay, nesterov)
    return leafwise("trace", lambda *_: rule, TraceState, trace=Moment(dtype=accumulator_dtype))


class EmaState(NamedTuple):
    """The count of steps, and the average before its bias is corrected."""

    count: Tensor  # type: ignore[assignment]
    ema: Any


def _require_decay(name: str, corrected: bool, decay: Scalar) -> None:
    """A decay of 1 gathers no weight, which the correction of the bias divides by."""
    if corrected or not (is_known(decay) and decay == 1):
        require(name, 1, decay=decay)


def ema(
    decay: Scalar, debias: bool = True, accumulator_dtype: Any = None
) -> GradientTransformation:
    """The average a = decay a + (1 - decay) u, divided by 1 - decay ** steps if `debias`.

    Given a module in place of updates, it gives one with averaged parameters, whose buffers and
    frozen parameters are those of the latest.
    """
    _require_decay("ema", debias, decay)

    def prepare(count: Tensor, dtype: np.dtype) -> Any:
        weight = f.gathered(decay, count, dtype) if debias else None

        def rule(u: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
            mean = f.average(mean, u, decay)
            return mean / like(weight, u) if debias else mean, mean

        return rule

    return leafwise("ema", prepare, EmaState, keeps_rest=True, ema=Moment(dtype=accumulator_dtype))


class ScaleByAdamState(NamedTuple):
    """The count of steps, and the averages of the gradients and of their squares."""

    count: Tensor  # type: ignore[assignment]
    mu: Any
    nu: Any


def scale_by_adam(
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """m / (√(v + eps_root) + eps), for the unbiased averages m of u and v of u²."""
    require("scale_by_adam", 1, b1=b1, b2=b2)
    require("scale_by_adam", eps=eps, eps_root=eps_root)
    prepare = lambda count, dtype: f.adam(count, dtype, b1, b2, eps, eps_root, nesterov)
    return leafwise("scale_by_adam", prepare, ScaleByAdamState, mu=Moment(dtype=mu_dtype))


class ScaleByLionState(NamedTuple):
    """The count of steps, and the average of the gradients."""

    count: Tensor  # type: ignore[assignment]
    mu: Any


def scale_by_lion(
    b1: Scalar = 0.9, b2: Scalar = 0.99, mu_dtype: Any = None
) -> GradientTransformation:
    """sign(b1 m + (1 - b1) u), after which m = b2 m + (1 - b2) u."""
    require("scale_by_lion", 1, b1=b1, b2=b2)
    rule = lambda u, m: (e.sign(f.average(m, u, b1)), f.average(m, u, b2))
    return leafwise("scale_by_lion", lambda *_: rule, ScaleByLionState, mu=Moment(dtype=mu_dtype))


class ScaleByRssState(NamedTuple):
    """The sum of all the squared gradients."""

    sum_of_squares: Any


def scale_by_rss(
    initial_accumulator_value: Scalar = 0.1, eps: Scalar = 1e-7
) -> GradientTransformation:
    """u / √(s + eps), where s sums every u² so far; 0 while s is."""
    require("scale_by_rss", initial_accumulator_value=initial_accumulator_value, eps=eps)
    # From a positive start s is never zero, and the guard would only cost time.
    is_positive = is_known(initial_accumulator_value) and initial_accumulator_value > 1e-30

    def rule(u: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
        total = total + u * u
        scaled = f.over_root(u, total, eps, 0)
        return scaled if is_positive else e.where(total == 0, 0, scaled), total

    start = Moment(initial_accumulator_value)
    return leafwise("scale_by_rss", lambda *_: rule, ScaleByRssState, sum_of_squares=start)


class ScaleByRmsState(NamedTuple):
    """The average of the squared gradients."""

    nu: Any


class ScaleByRmsWithCountState(NamedTuple):
    count: Tensor  # type: ignore[assignment]
    nu: Any


class ScaleByRStdDevState(NamedTuple):
    """The averages of the gradients and of their squares."""

    mu: Any
    nu: Any


class ScaleByRStdDevWithCountState(NamedTuple):
    count: Tensor  # type: ignore[assignment]
    mu: Any
    nu: Any


def _by_spread(
    name: str, kind: Any, decay: Scalar, eps: Scalar, initial_scale: Scalar, eps_in_sqrt: bool
) -> GradientTransformation:
    """Divides by a root mean square, which is centred if `kind` keeps a mean."""
    _require_decay(name, "count" in kind._fields, decay)
    require(name, eps=eps, initial_scale=initial_scale)

    def prepare(count: Any, dtype: np.dtype) -> Any:
        # As in `formulas.adam`, the correction is applied to everything but the squares.
        weight = 1.0 if count is None else f.gathered(decay, count, dtype)
        shrink = weight**0.5
        epsilons = (eps * weight, 0) if eps_in_sqrt else (0, eps * shrink)

        def rule(u: Tensor, *moments: Tensor) -> tuple[Tensor, ...]:
            means = [f.average(mean, u, decay) for mean in moments[:-1]]
            spread = square = f.average_square(moments[-1], u, decay)
            for mean in means:  # rounding may take a variance of nearly 0 below it
                spread = e.maximum(square - mean / like(weight, u) * mean, 0)
            scaled = f.over_root(u if count is None else times(shrink, u), spread, *epsilons)
            return scaled, *means, square

        return rule

    return leafwise(name, prepare, kind, nu=Moment(initial_scale))


def scale_by_rms(
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
) -> GradientTransformation:
    """u / √(v + eps) for the average v of u²; without `eps_in_sqrt`, u / (√v + eps)."""
    kind = ScaleByRmsWithCountState if bias_correction else ScaleByRmsState
    return _by_spread("scale_by_rms", kind, decay, eps, initial_scale, eps_in_sqrt)


def scale_by_stddev(
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
) -> GradientTransformation:
    """Like `scale_by_rms`, with the variance v - m² in place of v."""
    kind = ScaleByRStdDevWithCountState if bias_correction else ScaleByRStdDevState
    return _by_spread("scale_by_stddev", kind, decay, eps, initial_scale, eps_in_sqrt)


class FactoredState(NamedTuple):
    """Mean squares by row and by column, or else in full. What a leaf does not use is `[0]`."""

    count: Tensor  # type: ignore[assignment]
    v_row: Any
    v_col: Any
    v: Any


def scale_by_factored_rms(
    factored: bool = True,
    decay_rate: Scalar = 0.8,
    step_offset: Any = 0,
    min_dim_size_to_factor: int = 128,
    epsilon: Scalar = 1e-30,
) -> GradientTransformation:
    """Divides by the root of the average of u² + epsilon, whose decay is 1 - steps ** -decay_rate.

    A leaf with two axes of at least `min_dim_size_to_factor` keeps only the means along each of its
    two longest, and takes their product for the average.
    """
    require("scale_by_factored_rms", decay_rate=decay_rate, epsilon=epsilon)

    def longest(shape: Shape) -> list[int]:
        """The longest axis and the next, or none if the leaf is not factored."""
        axes = sorted(range(len(shape)), key=shape.__getitem__)[:-3:-1]
        fits = factored and len(axes) == 2 and shape[axes[1]] >= min_dim_size_to_factor
        return axes if fits else []

    def without(which: int) -> Moment:
        kept = lambda shape, axis: shape[:axis] + shape[axis + 1 :]
        return Moment(shape=lambda s: kept(s, longest(s)[which]) if longest(s) else (1,))

    def prepare(count: Tensor, dtype: np.dtype) -> Any:
        share = cast(count - step_offset, dtype) ** -decay_rate
        blend = lambda old, new: f.average(new, old, share)

        def rule(u: Tensor, rows: Tensor, columns: Tensor, full: Tensor) -> tuple[Tensor, ...]:
            squares = u * u + like(epsilon, u)
            if not (axes := longest(u._shape)):
                full = blend(full, squares)
                return u / f.root(full), rows, columns, full
            rows, columns = (
                blend(rows, squares.mean(axes[0])),
                blend(columns, squares.mean(axes[1])),
            )
            by_row = expand_dims(rows, axes[0])
            # Roots come before the ratio: an unused row's 1e-30 over a large mean would be 0.
            by_row = f.root(by_row.mean(axes[1], keepdims=True)) / f.root(by_row)
            return u * by_row / expand_dims(f.root(columns), axes[1]), rows, columns, full

        return rule

    whole = Moment(shape=lambda shape: (1,) if longest(shape) else shape)
    moments: Any = {"v_row": without(0), "v_col": without(1), "v": whole}
    return leafwise("scale_by_factored_rms", prepare, FactoredState, **moments)
