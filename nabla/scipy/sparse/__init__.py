"""Iterative solvers. For sparse matrices themselves, see `nb.SparseMatrix`."""

from . import linalg

__all__ = ["linalg"]
