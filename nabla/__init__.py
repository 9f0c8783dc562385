"""JAX-style function transforms for Python, compiled with MAX."""

from . import debug, errors, linalg, nn, random
from .checkpoints import load_checkpoint, save_checkpoint
from .ops.contraction import matmul
from .ops.convolution import (
    avg_pool1d,
    avg_pool2d,
    conv1d,
    conv1d_transpose,
    conv2d,
    conv2d_transpose,
    max_pool1d,
    max_pool2d,
)
from .ops.creation import asarray, from_dlpack, full, ones, zeros
from .ops.devices import (
    CPU,
    Accelerator,
    accelerator,
    accelerator_count,
    cpu,
    default_device,
    device,
    gpu,
    to_device,
    transfer_to,
)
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
from .ops.imperative import Tape, backward, no_grad
from .ops.reduction import all, any, max, mean, min, sum
from .ops.shaping import concatenate, reshape, stack
from .ops.tensor import Tensor
from .parallel import (
    DeviceMesh,
    P,
    PartitionSpec,
    Sharded,
    all_gather,
    all_to_all,
    axis_index,
    axis_size,
    load_sharded,
    pmax,
    pmean,
    pmin,
    ppermute,
    process_count,
    process_index,
    psum,
    reduce_scatter,
    shard,
    shard_map,
    unshard,
)
from .random.keyless import normal, seed, uniform
from .random.seeded import (
    glorot_normal,
    glorot_uniform,
    he_normal,
    he_uniform,
    lecun_normal,
    lecun_uniform,
    rand,
    rand_like,
    randn,
    randn_like,
    xavier_normal,
    xavier_uniform,
)
from .transforms.autodiff import grad, hvp, jvp, linearize, stop_gradient, value_and_grad, vjp
from .transforms.compile import CompilationStats, CompiledFunction, compile, disable_jit, jit
from .transforms.control_flow import checkpoint, cond, fori_loop, scan, switch, while_loop
from .transforms.curvature import (
    Curvature,
    gauss_newton_operator,
    gauss_newton_product,
    hessian_operator,
    hessian_product,
    laplacian,
)
from .transforms.custom import custom_jvp, custom_vjp
from .transforms.jacobian import hessian, jacfwd, jacrev
from .transforms.ravel import ravel
from .transforms.sparse import SparseMatrix, hessian_diagonal, sparse_hessian, sparse_jacobian
from .transforms.profile import profile
from .transforms.tracing import trace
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
gaussian = normal
reduce_sum = sum
