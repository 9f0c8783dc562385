"""What Nabla has of `jax.experimental`, under the same names."""

from . import ode

__all__ = ["ode"]
