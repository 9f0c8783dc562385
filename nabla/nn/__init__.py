"""Modules, layers and optimizers."""

from . import optim
from .module import Module

__all__ = ["Module", "optim"]
