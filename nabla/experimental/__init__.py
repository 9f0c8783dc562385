"""What Nabla has of `jax.experimental`, under the same names."""

from ..hints import hinting
from . import ode

__all__ = ["ode"]

hinting(__name__)
