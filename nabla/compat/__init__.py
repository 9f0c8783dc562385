"""nabla-ml's spellings, and the import paths of earlier releases."""

import sys
from typing import Any

from .. import ops, transforms
from ..derivatives.jacobian import hessian, jacfwd, jacrev
from . import functions, methods, moved

__all__ = ["functions", "methods"]


def _top_level_function(name: str) -> Any:
    """`nabla.ops.f` is the top level's `nabla.f`, as it is in nabla-ml."""
    top = sys.modules["nabla"]
    if name in vars(top).get("__all__", ()) and callable(found := getattr(top, name)):
        return found
    raise AttributeError(f"module 'nabla.ops' has no attribute {name!r}")


vars(ops)["__getattr__"] = _top_level_function
transforms.hessian, transforms.jacfwd, transforms.jacrev = hessian, jacfwd, jacrev
moved.install()
