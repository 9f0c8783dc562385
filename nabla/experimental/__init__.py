"""What Nabla has of `jax.experimental`, under the same names."""

from ..hints import hinting
from ..transforms.callbacks import io_callback
from . import ode

__all__ = ["io_callback", "ode"]

hinting(__name__)
