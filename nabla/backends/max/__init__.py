"""The MAX backend: `prepare(program).load()` is a function of raw values. See docs/max.md."""

from nabla.backends.max.cpu import engine
from nabla.backends.max.cpu.lowering import is_surely_faster
from nabla.backends.max.plan import Plan, prepare

__all__ = ["Plan", "engine", "is_surely_faster", "prepare"]
