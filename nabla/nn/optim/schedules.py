"""Learning-rate schedules: functions of the number of steps taken so far.

They give a Python float for a Python step and a tensor for a tensor. Under `compile` a Python step
stays a run-time input.
"""

from __future__ import annotations

from typing import Any

from ...ir import Specialize
from ...optax import Schedule, schedules
from ...tensors.number import Number, derive

Rate = Any  # a number, a tensor or a Schedule


def rate_at(lr: Rate, step: Any) -> Any:
    """The learning rate after `step` steps."""
    if not callable(lr):
        return lr
    try:
        return lr(step)
    except Specialize:
        if type(step) is not Number:
            raise
        # It branches on the step, so it runs in Python before each call of the compiled function.
        return derive(lambda n: float(lr(n)), step)


def _require_positive(name: str, **lengths: Any) -> None:
    for key, length in lengths.items():
        if type(length) in (int, float) and not length > 0:
            raise ValueError(f"{name}: {key} must be positive, but is {length}")


def linear_schedule(start: float, end: float, steps: int) -> Schedule:
    """From `start` to `end` in `steps` steps, and `end` from then on."""
    _require_positive("linear_schedule", steps=steps)
    return schedules.linear_schedule(start, end, steps)


def cosine_schedule(
    peak: float, steps: int, *, warmup_steps: int = 0, end: float = 0.0
) -> Schedule:
    """A line from 0 to `peak` at `warmup_steps`, and then half a cosine to `end` at `steps`."""
    _require_positive("cosine_schedule", **{"steps - warmup_steps": steps - warmup_steps})
    return schedules.warmup_cosine_decay_schedule(0.0, peak, warmup_steps, steps, end)


def exponential_schedule(
    start: float, factor: float, every: int = 1, *, staircase: bool = False
) -> Schedule:
    """start * factor ** (step / every); with `staircase` the exponent is rounded down."""
    _require_positive("exponential_schedule", every=every, factor=factor)
    return schedules.exponential_decay(start, every, factor, staircase=staircase)
