"""Helpers for tests of code that uses Nabla."""

from .transforms.check import check_grads

__all__ = ["check_grads"]
