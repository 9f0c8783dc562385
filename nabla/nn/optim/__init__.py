"""Optimizers, as pure functions over pytrees and as objects; schedules; clipping."""

from .classes import SGD, Adam, AdamW, Optimizer, RMSProp, clip_grad_norm_
from .schedules import cosine_schedule, exponential_schedule, linear_schedule
from .updates import (
    adam_init,
    adam_update,
    adamw_init,
    adamw_step,
    adamw_update,
    clip_by_global_norm,
    global_norm,
    rmsprop_init,
    rmsprop_update,
    sgd_init,
    sgd_step,
    sgd_update,
)

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Optimizer",
    "RMSProp",
    "adam_init",
    "adam_update",
    "adamw_init",
    "adamw_step",
    "adamw_update",
    "clip_by_global_norm",
    "clip_grad_norm_",
    "cosine_schedule",
    "exponential_schedule",
    "global_norm",
    "linear_schedule",
    "rmsprop_init",
    "rmsprop_update",
    "sgd_init",
    "sgd_step",
    "sgd_update",
]
