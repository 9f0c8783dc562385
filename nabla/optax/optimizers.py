"""The named optimizers, each a short chain. A learning rate is a number or a schedule."""

from __future__ import annotations

from typing import Any

from . import moments, scaling
from .combining import Combined, chain
from .formulas import Scalar
from .protocol import ScalarOrSchedule, identity
from .scaling import add_decayed_weights, scale_by_learning_rate


def _momentum(name: str, momentum: Scalar, nesterov: bool, dtype: Any = None) -> Any:
    if momentum is not None:
        return moments.trace(momentum, nesterov, dtype)
    if nesterov or dtype is not None:
        option = "nesterov" if nesterov else "accumulator_dtype"
        raise ValueError(f"{name}: {option} has no effect without momentum")
    return identity()


def sgd(
    learning_rate: ScalarOrSchedule,
    momentum: Scalar = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
) -> Combined:
    """Gradient descent, through `trace` if there is a `momentum`."""
    direction = _momentum("sgd", momentum, nesterov, accumulator_dtype)
    return chain(direction, scale_by_learning_rate(learning_rate))


def adam(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
) -> Combined:
    """Adam; see `scale_by_adam`. With `nesterov` it is NAdam."""
    direction = moments.scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)
    return chain(direction, scale_by_learning_rate(learning_rate))


def adamw(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: Any = None,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
) -> Combined:
    """Adam, with a decay of learning_rate * weight_decay * params where `mask` is true."""
    return chain(
        moments.scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )


def rmsprop(
    learning_rate: ScalarOrSchedule,
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: Scalar = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> Combined:
    """`scale_by_rms`, or `scale_by_stddev` if `centered`; then the rate, and then momentum."""
    normalize = moments.scale_by_stddev if centered else moments.scale_by_rms
    return chain(
        normalize(decay, eps, initial_scale, eps_in_sqrt, bias_correction),
        scale_by_learning_rate(learning_rate),
        _momentum("rmsprop", momentum, nesterov),
    )


def adagrad(
    learning_rate: ScalarOrSchedule, initial_accumulator_value: Scalar = 0.1, eps: Scalar = 1e-7
) -> Combined:
    """Adagrad; see `scale_by_rss`."""
    direction = moments.scale_by_rss(initial_accumulator_value, eps)
    return chain(direction, scale_by_learning_rate(learning_rate))


def adafactor(
    learning_rate: ScalarOrSchedule = None,
    min_dim_size_to_factor: int = 128,
    decay_rate: Scalar = 0.8,
    decay_offset: int = 0,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: Scalar = 1.0,
    momentum: Scalar = None,
    dtype_momentum: Any = "float32",
    weight_decay_rate: Scalar = None,
    eps: Scalar = 1e-30,
    factored: bool = True,
    weight_decay_mask: Any = None,
) -> Combined:
    """Adafactor; see `scale_by_factored_rms`.

    Each leaf's step is clipped, and is relative to its size. The rate does not scale weight decay.
    """
    if weight_decay_mask is not None and weight_decay_rate is None:
        raise ValueError("adafactor: weight_decay_mask has no effect without weight_decay_rate")
    settings = factored, decay_rate, decay_offset, min_dim_size_to_factor, eps
    parts = [moments.scale_by_factored_rms(*settings)]
    if clipping_threshold is not None:
        parts.append(scaling.clip_by_block_rms(clipping_threshold))
    if learning_rate is not None:
        parts.append(scale_by_learning_rate(learning_rate, flip_sign=False))
    if multiply_by_parameter_scale:
        parts.append(scaling.scale_by_param_block_rms())
    if momentum is not None:
        parts.append(moments.ema(momentum, debias=False, accumulator_dtype=dtype_momentum))
    if weight_decay_rate is not None:
        parts.append(add_decayed_weights(weight_decay_rate, weight_decay_mask))
    return chain(*parts, scaling.scale(-1))


def lamb(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-6,
    eps_root: Scalar = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Any = None,
) -> Combined:
    """LAMB: AdamW's direction, scaled in each leaf to the parameter's norm."""
    return chain(
        moments.scale_by_adam(b1, b2, eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scaling.scale_by_trust_ratio(),
        scale_by_learning_rate(learning_rate),
    )


def lion(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.99,
    mu_dtype: Any = None,
    weight_decay: ScalarOrSchedule = 1e-3,
    mask: Any = None,
) -> Combined:
    """Lion, with weight decay as in `adamw`; see `scale_by_lion`."""
    return chain(
        moments.scale_by_lion(b1, b2, mu_dtype),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )
