"""The array functions: broadcasting, promotion and checks on the user's input.

`compat/` lets `nabla.ops.f` stand for the top level's `nabla.f`, as it does in nabla-ml.
"""

from . import methods
from .einsum import einsum  # which hides its module here; reach that with `from .einsum import`

__all__ = ["einsum", "methods"]
