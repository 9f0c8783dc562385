"""JAX's adaptive solver of ordinary differential equations."""

from ..derivatives.ode import odeint

__all__ = ["odeint"]
