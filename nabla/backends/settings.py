"""Reads the environment variables that hold a time."""

import math
import os


def hot_seconds() -> float:
    return _seconds("NABLA_HOT_SECONDS", 0.05)


def compile_timeout() -> float:
    return _seconds("NABLA_COMPILE_TIMEOUT", 1800)


def _seconds(variable: str, default: float) -> float:
    text = os.environ.get(variable)
    try:
        value = float(text) if text else default
    except ValueError:
        value = math.nan
    if not value >= 0:
        raise ValueError(f"{variable} must be a number of seconds, but is {text!r}")
    return value
