"""JAX-style function transforms for Python, compiled with MAX."""

from . import debug, errors, linalg, nn, numpy, random
from .compat import (
    _clear_caches, arange, argmax, argmin, array, as_interleaved_complex, block_until_ready, cast,
    chunk, constant, cumsum, defaults, defaults_like, div, djit, full, gather, hann_window, is_inf,
    is_nan, logsoftmax, max, mean, min, minmax, mul, ndarange, neg, negate, pad, permute,
    realize_all, rebind, reduce_max, reduce_min, reduce_sum, scatter, slice_tensor, slice_update,
    split, squeeze, sub, sum, swap_axes, take, tensor_leaves, transpose, unbind, unsqueeze,
    view_as_real_interleaved, xpr,
)  # fmt: skip
from .numpy import (
    abs, absolute, acos, acosh, add, all, allclose, amax, amin, any, append, arccos, arccosh,
    arcsin, arcsinh, arctan, arctan2, arctanh, argsort, argwhere, around, array_equal, array_split,
    asarray, asin, asinh, astype, atan, atan2, atanh, atleast_1d, atleast_2d, atleast_3d, average,
    bfloat16, bincount, bitwise_and, bitwise_invert, bitwise_left_shift, bitwise_not, bitwise_or,
    bitwise_right_shift, bitwise_xor, block, bool_, broadcast_arrays, broadcast_shapes,
    broadcast_to, can_cast, cbrt, ceil, clip, column_stack, concat, concatenate, conj, conjugate,
    convolve, copy, copysign, corrcoef, correlate, cos, cosh, count_nonzero, cov, cross, cumprod,
    cumulative_prod, cumulative_sum, deg2rad, degrees, delete, diag, diag_indices, diagonal, diff,
    digamma, digitize, divide, divmod, dot, dstack, einsum, empty, empty_like, equal, erf, erfc,
    erfinv, exp, exp2, expand_dims, expm1, eye, fabs, finfo, flatnonzero, flip, fliplr, flipud,
    float16, float32, float64, floor, floor_divide, fmax, fmin, fmod, from_dlpack, full_like, gelu,
    greater, greater_equal, heaviside, hstack, hypot, identity, iinfo, imag, indices, inf, inner,
    int16, int32, int64, int8, interp, invert, isclose, isdtype, isfinite, isin, isinf, isnan,
    isneginf, isposinf, issubdtype, kron, left_shift, less, less_equal, lgamma, linspace, log,
    log10, log1p, log2, log_sigmoid, log_softmax, logaddexp, logical_and, logical_not, logical_or,
    logical_xor, logspace, logsumexp, matmul, matrix_transpose, maximum, median, meshgrid, minimum,
    mod, moveaxis, multiply, nan, nan_to_num, nanmax, nanmean, nanmin, nanstd, nansum, nanvar, ndim,
    negative, newaxis, nextafter, nonzero, not_equal, one_hot, ones, ones_like, outer, percentile,
    permute_dims, pi, polyval, positive, pow, power, prod, promote_types, ptp, put_along_axis,
    quantile, rad2deg, radians, real, reciprocal, relu, remainder, repeat, reshape, result_type,
    right_shift, rint, roll, round, rsqrt, searchsorted, segment_max, segment_min, segment_sum,
    select, shape, sigmoid, sign, signbit, silu, sin, sinc, sinh, size, softmax, softplus, sort,
    sqrt, square, stack, std, subtract, swapaxes, take_along_axis, tan, tanh, tensordot, tile,
    top_k, trapezoid, tri, tril, tril_indices, triu, triu_indices, true_divide, trunc, uint16,
    uint32, uint64, uint8, unique, unique_all, unique_counts, unique_inverse, unique_values,
    unravel_index, unstack, var, vdot, vecdot, vstack, where, xlogy, zeros, zeros_like,
)  # fmt: skip
from .checkpoints import load_checkpoint, save_checkpoint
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
from .ops.dtypes import DType, default_dtype
from .ops.handle import is_tensor
from .ops.shaping import flatten
from .ops.imperative import Tape, backward, no_grad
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
from .transforms.clipping import clipped_grad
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
