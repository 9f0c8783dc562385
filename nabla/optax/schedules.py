"""Schedules: functions of the count of earlier steps.

They give a Python float for a Python count and a tensor for a tensor. Under `compile` a Python
count stays a run-time input. A length of 0 or less gives a constant, as in Optax.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..ops import elementwise as e
from ..tensors.handle import is_array, is_known
from ..tensors.number import Number, derive
from .combining import inject_hyperparams as inject_hyperparams  # Optax has it here too
from .formulas import Scalar
from .protocol import Schedule


def _on_any(on_numbers: Callable[..., Any], on_tensors: Callable[..., Any]) -> Callable[..., Any]:
    def function(*args: Any) -> Any:
        if any(map(is_array, args)):
            return on_tensors(*args)
        return derive(on_numbers, *args) if Number in map(type, args) else on_numbers(*args)

    return function


_min, _max, _sin = _on_any(min, e.minimum), _on_any(max, e.maximum), _on_any(math.sin, e.sin)
_where = _on_any(lambda test, a, b: float(a if test else b), e.where)


def _within(count: Any, steps: Any) -> Any:
    return _min(_max(count, 0), steps)


def _between(start: Scalar, end: Scalar, height: Any) -> Any:
    """`start` at a height of 1, and `end` at 0."""
    return start * height if is_known(end) and end == 0 else end + (start - end) * height


def _is_empty(steps: Any) -> bool:
    return is_known(steps) and steps <= 0


def constant_schedule(value: Scalar) -> Schedule:
    """Always `value`."""
    return lambda count: value


def polynomial_schedule(
    init_value: Scalar,
    end_value: Scalar,
    power: Scalar,
    transition_steps: int,
    transition_begin: int = 0,
) -> Schedule:
    """end + (init - end) * left ** power, where `left` falls from 1 to 0 over the transition."""
    if _is_empty(transition_steps):
        return constant_schedule(init_value)

    def schedule(count: Any) -> Any:
        count, steps = count - _max(transition_begin, 0), transition_steps
        if not is_known(steps):  # a run-time length may be 0 too, and then no step counts
            count, steps = count * (steps > 0), steps + (steps == 0)
        done = _within(count, steps)
        # A warm-up from 0 would cancel in the general form, and lose its first steps' digits.
        if is_known(power) and power == 1 and is_known(init_value) and init_value == 0:
            return end_value * (done / steps)
        return _between(init_value, end_value, ((steps - done) / steps) ** power)

    return schedule


def linear_schedule(
    init_value: Scalar, end_value: Scalar, transition_steps: int, transition_begin: int = 0
) -> Schedule:
    """`init_value` until `transition_begin`, and then a line to `end_value`, where it stays."""
    return polynomial_schedule(init_value, end_value, 1, transition_steps, transition_begin)


def piecewise_constant_schedule(
    init_value: Scalar, boundaries_and_scales: Mapping[int, Scalar] | None = None
) -> Schedule:
    """`init_value`, times the scale of each boundary that the count has reached."""
    scales = dict(boundaries_and_scales or {})
    if any(is_known(scale) and scale < 0 for scale in scales.values()):
        raise ValueError(f"piecewise_constant_schedule: a scale of {scales} is negative")
    factors = lambda count: (_where(count < at, 1.0, scale) for at, scale in scales.items())
    return lambda count: math.prod(factors(count), start=init_value)


def exponential_decay(
    init_value: Scalar,
    transition_steps: int,
    decay_rate: Scalar,
    transition_begin: int = 0,
    staircase: bool = False,
    end_value: Scalar = None,
) -> Schedule:
    """init_value * decay_rate ** ((count - transition_begin) / transition_steps).

    With `staircase` the exponent is rounded down. It stops at `end_value`, if there is one.
    """
    if _is_empty(transition_steps) or (is_known(decay_rate) and decay_rate == 0):
        return constant_schedule(init_value)

    def schedule(count: Any) -> Any:
        if not _is_empty(transition_begin):
            count = _max(count - transition_begin, 0)
        periods = count // transition_steps * 1.0 if staircase else count / transition_steps
        value = init_value * decay_rate**periods
        if end_value is None:
            return value
        return _where(decay_rate < 1, _max(value, end_value), _min(value, end_value))

    return schedule


def _cosine(name: str, start: Scalar, end: Scalar, steps: Any, exponent: Scalar) -> Schedule:
    if _is_empty(steps):
        raise ValueError(f"{name} must be positive, but is {steps}")
    # (1 + cos(pi done)) / 2, in a form that does not cancel near the end.
    angle = lambda count: (steps - _within(count, steps)) * (math.pi / 2 / steps)
    return lambda count: _between(start, end, _sin(angle(count)) ** (2 * exponent))


def cosine_decay_schedule(
    init_value: Scalar, decay_steps: int, alpha: Scalar = 0.0, exponent: Scalar = 1.0
) -> Schedule:
    """Half a cosine, to the power `exponent`, from `init_value` to `alpha * init_value`."""
    name = "cosine_decay_schedule: decay_steps"
    return _cosine(name, init_value, alpha * init_value, decay_steps, exponent)


def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[int]) -> Schedule:
    """The first schedule, and from each boundary on the next, which counts from 0 there."""
    (first, *later), boundaries = schedules, list(boundaries)
    if len(later) != len(boundaries):
        raise ValueError(
            f"join_schedules: {len(schedules)} schedules need {len(later)} boundaries, but there "
            f"are {len(boundaries)}"
        )

    def schedule(count: Any) -> Any:
        value = first(count)
        for boundary, following in zip(boundaries, later):
            if not is_known(is_before := count < boundary) or not is_before:
                # Python would raise at the root of a negative count, where a tensor holds NaN.
                own = count - boundary if is_array(count) else _max(count - boundary, 0)
                value = _where(is_before, value, following(own))
        return value

    return schedule


def warmup_constant_schedule(init_value: Scalar, peak_value: Scalar, warmup_steps: int) -> Schedule:
    """A line from `init_value` to `peak_value`, where it stays."""
    return linear_schedule(init_value, peak_value, warmup_steps)


def warmup_cosine_decay_schedule(
    init_value: Scalar,
    peak_value: Scalar,
    warmup_steps: int,
    decay_steps: int,
    end_value: Scalar = 0.0,
    exponent: Scalar = 1.0,
) -> Schedule:
    """A line to the peak at `warmup_steps`, then half a cosine to the end at `decay_steps`."""
    name = "warmup_cosine_decay_schedule: decay_steps - warmup_steps"
    fall = _cosine(name, peak_value, end_value, decay_steps - warmup_steps, exponent)
    rise = linear_schedule(init_value, peak_value, warmup_steps)
    return join_schedules([rise, fall], [warmup_steps])


def warmup_exponential_decay_schedule(
    init_value: Scalar,
    peak_value: Scalar,
    warmup_steps: int,
    transition_steps: int,
    decay_rate: Scalar,
    transition_begin: int = 0,
    staircase: bool = False,
    end_value: Scalar = None,
) -> Schedule:
    """A line to `peak_value` at `warmup_steps`, and then `exponential_decay`."""
    fall = exponential_decay(
        peak_value, transition_steps, decay_rate, transition_begin, staircase, end_value
    )
    rise = linear_schedule(init_value, peak_value, warmup_steps)
    return join_schedules([rise, fall], [warmup_steps])


def cosine_onecycle_schedule(
    transition_steps: int,
    peak_value: Scalar,
    pct_start: float = 0.3,
    div_factor: Scalar = 25.0,
    final_div_factor: Scalar = 1e4,
) -> Schedule:
    """Half a cosine up from start = peak_value / div_factor, then to start / final_div_factor."""
    name, top = "cosine_onecycle_schedule: the steps of the", int(pct_start * transition_steps)
    start = peak_value / div_factor
    rise = _cosine(f"{name} rise", start, peak_value, top, 1)
    fall = _cosine(f"{name} fall", peak_value, start / final_div_factor, transition_steps - top, 1)
    return join_schedules([rise, fall], [top])


def sgdr_schedule(cosine_kwargs: Sequence[Mapping[str, Any]]) -> Schedule:
    """Warm restarts: one `warmup_cosine_decay_schedule` after another, each from its keywords."""
    cycles = list(cosine_kwargs)
    ends = itertools.accumulate(cycle["decay_steps"] for cycle in cycles[:-1])
    return join_schedules([warmup_cosine_decay_schedule(**cycle) for cycle in cycles], [*ends])
