"""Optimizers as composable transformations, with Optax's protocol, names, defaults and numbers."""

from .. import hints as _hints
from . import contrib, losses, schedules, tree, tree_utils
from .combining import (
    InjectHyperparamsState,
    MaskedState,
    PartitionState,
    chain,
    inject_hyperparams,
    masked,
    named_chain,
    partition,
)  # fmt: skip
from .linesearch import (
    ScaleByBacktrackingLinesearchState,
    ScaleByZoomLinesearchState,
    scale_by_backtracking_linesearch,
    scale_by_zoom_linesearch,
    value_and_grad_from_state,
)  # fmt: skip
from .losses import (
    huber_loss,
    l2_loss,
    sigmoid_binary_cross_entropy,
    softmax_cross_entropy,
    softmax_cross_entropy_with_integer_labels,
    squared_error,
)  # fmt: skip
from .moments import (
    EmaState,
    FactoredState,
    ScaleByAdamState,
    ScaleByLionState,
    ScaleByRmsState,
    ScaleByRssState,
    ScaleByRStdDevState,
    TraceState,
    ema,
    scale_by_adam,
    scale_by_factored_rms,
    scale_by_lion,
    scale_by_rms,
    scale_by_rss,
    scale_by_stddev,
    trace,
)  # fmt: skip
from .optimizers import (
    adafactor,
    adagrad,
    adam,
    adamw,
    lamb,
    lion,
    rmsprop,
    sgd,
)  # fmt: skip
from .protocol import (
    EmptyState,
    GradientTransformation,
    GradientTransformationExtraArgs,
    OptState,
    Params,
    ScalarOrSchedule,
    Schedule,
    Updates,
    apply_updates,
    identity,
    incremental_update,
    safe_increment,
    set_to_zero,
    stateless,
    with_extra_args_support,
)  # fmt: skip
from .quasi_newton import ScaleByLBFGSState, lbfgs, scale_by_lbfgs
from .scaling import (
    ScaleByScheduleState,
    ZeroNansState,
    add_decayed_weights,
    clip,
    clip_by_block_rms,
    clip_by_global_norm,
    global_norm,
    scale,
    scale_by_learning_rate,
    scale_by_param_block_norm,
    scale_by_param_block_rms,
    scale_by_schedule,
    scale_by_sign,
    scale_by_trust_ratio,
    zero_nans,
)  # fmt: skip
from .schedules import (
    constant_schedule,
    cosine_decay_schedule,
    cosine_onecycle_schedule,
    exponential_decay,
    join_schedules,
    linear_schedule,
    piecewise_constant_schedule,
    polynomial_schedule,
    sgdr_schedule,
    warmup_constant_schedule,
    warmup_cosine_decay_schedule,
    warmup_exponential_decay_schedule,
)  # fmt: skip
from .skipping import (
    ApplyIfFiniteState,
    MultiSteps,
    MultiStepsState,
    apply_if_finite,
    skip_not_finite,
)  # fmt: skip

multi_transform, MultiTransformState = partition, PartitionState
_hints.hinting(__name__, *(m.__name__ for m in (contrib, losses, schedules, tree, tree_utils)))

__all__ = [
    "ApplyIfFiniteState", "EmaState", "EmptyState", "FactoredState", "GradientTransformation",
    "GradientTransformationExtraArgs", "InjectHyperparamsState", "MaskedState", "MultiSteps",
    "MultiStepsState", "MultiTransformState", "OptState", "Params", "PartitionState",
    "ScalarOrSchedule", "ScaleByAdamState", "ScaleByBacktrackingLinesearchState",
    "ScaleByLBFGSState", "ScaleByLionState", "ScaleByRStdDevState", "ScaleByRmsState",
    "ScaleByRssState", "ScaleByScheduleState", "ScaleByZoomLinesearchState", "Schedule",
    "TraceState", "Updates", "ZeroNansState", "adafactor", "adagrad", "adam", "adamw",
    "add_decayed_weights", "apply_if_finite", "apply_updates", "chain", "clip", "clip_by_block_rms",
    "clip_by_global_norm", "constant_schedule", "contrib", "cosine_decay_schedule",
    "cosine_onecycle_schedule", "ema", "exponential_decay", "global_norm", "huber_loss", "identity",
    "incremental_update", "inject_hyperparams", "join_schedules", "l2_loss", "lamb", "lbfgs",
    "linear_schedule", "lion", "masked", "multi_transform", "named_chain", "partition",
    "piecewise_constant_schedule", "polynomial_schedule", "rmsprop", "safe_increment", "scale",
    "scale_by_adam", "scale_by_backtracking_linesearch", "scale_by_factored_rms", "scale_by_lbfgs",
    "scale_by_learning_rate", "scale_by_lion", "scale_by_param_block_norm",
    "scale_by_param_block_rms", "scale_by_rms", "scale_by_rss", "scale_by_schedule",
    "scale_by_sign", "scale_by_stddev", "scale_by_trust_ratio", "scale_by_zoom_linesearch",
    "set_to_zero", "sgd", "sgdr_schedule", "sigmoid_binary_cross_entropy", "skip_not_finite",
    "softmax_cross_entropy", "softmax_cross_entropy_with_integer_labels", "squared_error",
    "stateless", "trace", "tree", "tree_utils", "value_and_grad_from_state",
    "warmup_constant_schedule", "warmup_cosine_decay_schedule", "warmup_exponential_decay_schedule",
    "with_extra_args_support", "zero_nans",
]  # fmt: skip
