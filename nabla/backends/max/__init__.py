"""The MAX backend: `prepare(program).load()` is a function of raw values. See docs/max.md."""

from nabla.backends.max.plan import Plan, prepare

__all__ = ["Plan", "prepare"]
