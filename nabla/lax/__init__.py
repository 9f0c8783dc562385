"""`jax.lax` on Tensors: JAX's names, signatures and meanings, as composites of the primitives."""

# ruff: noqa: I001

from .. import hints as _hints
from ..derivatives.implicit import custom_linear_solve, custom_root
from ..ops.complex import conj, imag, real
from ..ops.creation import zeros as empty
from ..ops.elementwise import (
    abs, acos, acosh, add, asin, asinh, atan, atan2, atanh, bitwise_and, bitwise_or, bitwise_xor,
    ceil, cos, cosh, digamma, erf, erfc, exp, exp2, expm1, floor, lgamma, log, log1p, nextafter,
    reciprocal, rsqrt, sign, sin, sinh, sqrt, square, tan, tanh,
    equal as eq, erfinv as erf_inv, greater as gt, greater_equal as ge, invert as bitwise_not,
    isfinite as is_finite, left_shift as shift_left, less as lt, less_equal as le, maximum as max,
    minimum as min, multiply as mul, negative as neg, not_equal as ne, power as pow,
    sigmoid as logistic, subtract as sub,
)  # fmt: skip
from ..ops.repeating import tile
from ..ops.shaping import broadcast_shapes, stack, unstack
from ..ops.special import cbrt
from ..parallel.collectives import (
    all_gather, all_to_all, axis_size, pmax, pmean, pmin, ppermute, psum,
    reduce_scatter as psum_scatter,
)  # fmt: skip
from ..transforms.autodiff import stop_gradient
from .collectives import axis_index, pshuffle, pswapaxes
from .control import associative_scan, cond, fori_loop, map, scan, switch, while_loop
from .convolution import (
    ConvDimensionNumbers, conv, conv_dimension_numbers, conv_general_dilated,
    conv_general_dilated_local, conv_general_dilated_patches, conv_transpose,
    conv_with_general_padding,
)  # fmt: skip
from .dynamic import (
    dynamic_index_in_dim, dynamic_slice, dynamic_slice_in_dim, dynamic_update_index_in_dim,
    dynamic_update_slice, dynamic_update_slice_in_dim, index_take,
)  # fmt: skip
from .elementwise import (
    RoundingMethod, bitcast_convert_type, clamp, clz, convert_element_type, div, dtype, integer_pow,
    polygamma, population_count, rem, round, select, select_n, shift_right_arithmetic,
    shift_right_logical, complex,
)  # fmt: skip
from .fourier import FftType, fft
from .indexing import (
    GatherDimensionNumbers, GatherScatterMode, ScatterDimensionNumbers, gather, scatter,
    scatter_add, scatter_max, scatter_min, scatter_mul, scatter_sub,
)  # fmt: skip
from .products import Precision, batch_matmul, dot, dot_general
from .reductions import (
    argmax, argmin, cumlogsumexp, cummax, cummin, cumprod, cumsum, reduce, reduce_and, reduce_max,
    reduce_min, reduce_or, reduce_prod, reduce_sum, reduce_window, reduce_xor, sort, sort_key_val,
    top_k,
)  # fmt: skip
from .shapes import (
    broadcast, broadcast_in_dim, broadcast_to_rank, broadcasted_iota, collapse, concatenate,
    expand_dims, full, full_like, index_in_dim, iota, pad, padtype_to_pads, reshape, rev, slice,
    slice_in_dim, split, squeeze, transpose,
)  # fmt: skip

_hints.hinting(__name__)

__all__ = [
    "ConvDimensionNumbers", "FftType", "GatherDimensionNumbers", "GatherScatterMode", "Precision",
    "RoundingMethod", "ScatterDimensionNumbers", "abs", "acos", "acosh", "add", "all_gather",
    "all_to_all", "argmax", "argmin", "asin", "asinh", "associative_scan", "atan", "atan2", "atanh",
    "axis_index", "axis_size", "batch_matmul", "bitcast_convert_type", "bitwise_and", "bitwise_not",
    "bitwise_or", "bitwise_xor", "broadcast", "broadcast_in_dim", "broadcast_shapes",
    "broadcast_to_rank", "broadcasted_iota", "cbrt", "ceil", "clamp", "clz", "collapse", "complex",
    "concatenate", "cond", "conj", "conv", "conv_dimension_numbers", "conv_general_dilated",
    "conv_general_dilated_local", "conv_general_dilated_patches", "conv_transpose",
    "conv_with_general_padding", "convert_element_type", "cos", "cosh", "cumlogsumexp", "cummax",
    "cummin", "cumprod", "cumsum", "custom_linear_solve", "custom_root", "digamma", "div", "dot",
    "dot_general", "dtype", "dynamic_index_in_dim", "dynamic_slice", "dynamic_slice_in_dim",
    "dynamic_update_index_in_dim", "dynamic_update_slice", "dynamic_update_slice_in_dim", "empty",
    "eq", "erf", "erf_inv", "erfc", "exp", "exp2", "expand_dims", "expm1", "fft", "floor",
    "fori_loop", "full", "full_like", "gather", "ge", "gt", "imag", "index_in_dim", "index_take",
    "integer_pow", "iota", "is_finite", "le", "lgamma", "log", "log1p", "logistic", "lt", "map",
    "max", "min", "mul", "ne", "neg", "nextafter", "pad", "padtype_to_pads", "pmax", "pmean",
    "pmin", "polygamma", "population_count", "pow", "ppermute", "pshuffle", "psum", "psum_scatter",
    "pswapaxes", "real", "reciprocal", "reduce", "reduce_and", "reduce_max", "reduce_min",
    "reduce_or", "reduce_prod", "reduce_sum", "reduce_window", "reduce_xor", "rem", "reshape",
    "rev", "round", "rsqrt", "scan", "scatter", "scatter_add", "scatter_max", "scatter_min",
    "scatter_mul", "scatter_sub", "select", "select_n", "shift_left", "shift_right_arithmetic",
    "shift_right_logical", "sign", "sin", "sinh", "slice", "slice_in_dim", "sort", "sort_key_val",
    "split", "sqrt", "square", "squeeze", "stack", "stop_gradient", "sub", "switch", "tan", "tanh",
    "tile", "top_k", "transpose", "unstack", "while_loop",
]  # fmt: skip
