"""JAX-style function transforms for Python, compiled with MAX."""

from . import errors
from .ops.contraction import matmul
from .ops.creation import asarray, from_dlpack, full, ones, zeros
from .ops.dtypes import DType
from .ops.elementwise import (
    abs,
    add,
    cos,
    exp,
    log,
    logaddexp,
    maximum,
    minimum,
    power,
    relu,
    sigmoid,
    sin,
    sqrt,
    tanh,
    where,
)
from .ops.reduction import all, any, max, mean, min, sum
from .ops.shaping import concatenate, reshape, stack
from .ops.tensor import Tensor
from .transforms.autodiff import grad, hvp, jvp, linearize, stop_gradient, value_and_grad, vjp
from .transforms.jacobian import hessian, jacfwd, jacrev
from .transforms.tree import (
    PyTreeDef,
    register_pytree_node,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_structure,
    tree_unflatten,
)
from .transforms.vmap import vmap

__version__ = "0.1.0"

Array = Tensor
reduce_sum = sum
