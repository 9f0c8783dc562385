"""Learning-rate schedules: functions of the number of steps taken so far.

They give a Python float for a Python step and a tensor for a tensor. Under `compile` a Python step
stays a run-time input.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ...ir import Specialize
from ...ops import elementwise as e
from ...tensors.handle import is_tensor
from ...tensors.number import Number, derive

Schedule = Callable[[Any], Any]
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


def _apply(on_numbers: Callable[..., Any], on_tensors: Callable[..., Any], *args: Any) -> Any:
    if any(map(is_tensor, args)):
        return on_tensors(*args)
    return derive(on_numbers, *args) if Number in map(type, args) else on_numbers(*args)


def _progress(step: Any, steps: Any) -> Any:
    """step / steps, kept between 0 and 1."""
    clip = lambda x: e.minimum(e.maximum(x, 0.0), 1.0)
    return _apply(lambda x: min(max(x, 0.0), 1.0), clip, step / steps)


def _require_positive(name: str, **lengths: Any) -> None:
    for key, length in lengths.items():
        if type(length) in (int, float) and not length > 0:
            raise ValueError(f"{name}: {key} must be positive, but is {length}")


def linear_schedule(start: float, end: float, steps: int) -> Schedule:
    """From `start` to `end` in `steps` steps, and `end` from then on."""
    _require_positive("linear_schedule", steps=steps)
    return lambda step: start + (end - start) * _progress(step, steps)


def cosine_schedule(
    peak: float, steps: int, *, warmup_steps: int = 0, end: float = 0.0
) -> Schedule:
    """A line from 0 to `peak` at `warmup_steps`, and then half a cosine to `end` at `steps`."""
    _require_positive("cosine_schedule", **{"steps - warmup_steps": steps - warmup_steps})

    def schedule(step: Any) -> Any:
        angle = math.pi * _progress(step - warmup_steps, steps - warmup_steps)
        rate = end + (peak - end) * (1 + _apply(math.cos, e.cos, angle)) / 2
        return rate * _progress(step, warmup_steps) if warmup_steps else rate

    return schedule


def exponential_schedule(
    start: float, factor: float, every: int = 1, *, staircase: bool = False
) -> Schedule:
    """start * factor ** (step / every); with `staircase` the exponent is rounded down."""
    _require_positive("exponential_schedule", every=every, factor=factor)
    return lambda step: start * factor ** (step // every if staircase else step / every)
