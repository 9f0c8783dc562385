"""Integrals of samples. For differential equations, see `nabla.experimental.ode`."""

from ..ops.statistics import trapezoid

__all__ = ["trapezoid"]
