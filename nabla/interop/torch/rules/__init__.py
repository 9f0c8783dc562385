"""ATen's ops as functions on Tensors, a family to a file.

PyTorch decomposes an op that has no rule into others. So an op has a rule here if it is basic, if
it is common, or if its decomposition is slow or has a poor derivative.
"""

from . import indexing, layers, losses, pointwise, recurrent, reductions, shapes, windows
from .table import bound, find, torch_rule

__all__ = ["bound", "find", "torch_rule"]
_FAMILIES = indexing, layers, losses, pointwise, recurrent, reductions, shapes, windows
