"""Reads the environment variables that steer the backends."""

import math
import os


def hot_seconds() -> float:
    return _seconds("NABLA_HOT_SECONDS", 0.05)


def compile_timeout() -> float:
    return _seconds("NABLA_COMPILE_TIMEOUT", 1800)


def allows_tf32() -> bool:
    return _switch("NABLA_TF32")


def counts_metal() -> bool:
    return _switch("NABLA_METAL")


def _switch(variable: str) -> bool:
    text = os.environ.get(variable) or "0"
    if text not in ("0", "1"):
        raise ValueError(f"{variable} must be 0 or 1, but is {text!r}")
    return text == "1"


def _seconds(variable: str, default: float) -> float:
    text = os.environ.get(variable)
    try:
        value = float(text) if text else default
    except ValueError:
        value = math.nan
    if not value >= 0:
        raise ValueError(f"{variable} must be a number of seconds, but is {text!r}")
    return value
