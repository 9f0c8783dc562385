"""The function transforms. Pytrees end here: the interpreters below see flat lists.

The functions `compile` and `vmap` hide their modules here; reach those with `from .vmap import`.
"""

from .autodiff import grad, hvp, jvp, linearize, value_and_grad, vjp
from .compile import CompilationStats, CompiledFunction, compile, jit
from .jacobian import hessian, jacfwd, jacrev
from .tracing import trace
from .vmap import vmap

__all__ = [
    "CompilationStats", "CompiledFunction", "compile", "grad", "hessian", "hvp", "jacfwd", "jacrev",
    "jit", "jvp", "linearize", "trace", "value_and_grad", "vjp", "vmap",
]  # fmt: skip
