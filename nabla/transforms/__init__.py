"""The function transforms. Pytrees end here: the interpreters below see flat lists.

The functions `compile` and `vmap` hide their modules here; reach those with `from .vmap import`.
"""

from collections.abc import Callable
from typing import Any

from .autodiff import grad, hvp, jvp, linearize, value_and_grad, vjp
from .compile import CompilationStats, CompiledFunction, compile, jit
from .compile.tracing import trace
from .vmap import vmap

# nabla-ml has these here too. They are in `derivatives/`, and `compat/` fills them in.
hessian: Callable[..., Any]
jacfwd: Callable[..., Any]
jacrev: Callable[..., Any]

__all__ = [
    "CompilationStats", "CompiledFunction", "compile", "grad", "hessian", "hvp", "jacfwd", "jacrev",
    "jit", "jvp", "linearize", "trace", "value_and_grad", "vjp", "vmap",
]  # fmt: skip
