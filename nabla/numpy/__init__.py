"""NumPy's functions on Tensors, and the array API standard.

`import nabla.numpy as jnp` ports a JAX model. The top level of `nabla` has the same functions, but
follows nabla-ml where that differs.
"""

# ruff: noqa: I001

import sys
import typing as _typing
from math import e, inf, nan, pi

from numpy import (
    complexfloating, dtype, euler_gamma, floating, inexact, integer, newaxis, number, signedinteger,
    unsignedinteger,
)  # fmt: skip

from .. import late as _late, linalg
from ..ops.complex import angle, conj, imag, iscomplex, iscomplexobj, isreal, isrealobj, real
from ..ops.contraction import (
    convolve, correlate, cross, dot, inner, kron, matmul, outer, tensordot, vdot, vecdot,
)  # fmt: skip
from ..ops.creation import (
    arange, array, asarray, astype, copy, eye, from_dlpack, full, full_like, identity, indices,
    linspace, logspace, meshgrid, ones, ones_like, tri, zeros, zeros_like,
)  # fmt: skip
from ..ops.distinct import unique, unique_all, unique_counts, unique_inverse, unique_values
from ..ops.elementwise import (
    abs, acos, acosh, add, asin, asinh, atan, atan2, atanh, bitwise_and, bitwise_or, bitwise_xor,
    ceil, cos, cosh, deg2rad, digamma, divide, equal, erf, erfc, erfinv, exp, exp2, expm1, floor,
    floor_divide, greater, greater_equal, invert, isfinite, isinf, isnan, left_shift, less,
    less_equal, lgamma, log, log10, log1p, log2, logaddexp, logical_and, logical_not, logical_or,
    logical_xor, maximum, minimum, multiply, negative, nextafter, not_equal, positive, power,
    rad2deg, reciprocal, relu, remainder, right_shift, rint, rsqrt, sigmoid, sign, signbit, sin,
    sinh, sqrt, square, subtract, tan, tanh, trunc, where,
)  # fmt: skip
from ..ops.indexing.gathering import (
    argwhere, bincount, delete, flatnonzero, nonzero, one_hot, put_along_axis, segment_max,
    segment_min, segment_sum, take, take_along_axis, unravel_index,
)  # fmt: skip
from ..ops.matrices import (
    diag, diag_indices, diagonal, trace, tril, tril_indices, triu, triu_indices,
)  # fmt: skip
from ..ops.printing import printoptions, set_printoptions
from ..ops.reduction import (
    all, any, argmax, argmin, count_nonzero, max, mean, min, prod, std, sum, var,
)  # fmt: skip
from ..ops.repeating import pad, repeat, roll, tile
from ..ops.shaping import (
    append, array_split, atleast_1d, atleast_2d, atleast_3d, block, broadcast_arrays,
    broadcast_shapes, broadcast_to, column_stack, concatenate, dstack, expand_dims, flip, fliplr,
    flipud, hstack, matrix_transpose, moveaxis, ndim, ravel, reshape, shape, size, split, squeeze,
    stack, swapaxes, transpose, unstack, vstack,
)  # fmt: skip
from ..ops.sorting import (
    argsort, digitize, interp, isin, lexsort, median, percentile, quantile, searchsorted, sort,
    top_k,
)  # fmt: skip
from ..ops.special import (
    allclose, array_equal, cbrt, clip, copysign, divmod, fmax, fmin, fmod, gelu, heaviside, hypot,
    isclose, isneginf, isposinf, log_sigmoid, log_softmax, logsumexp, nan_to_num, round, select,
    silu, sinc, softmax, softplus, xlogy, array_equiv, bitwise_count,
)  # fmt: skip
from ..ops.statistics import (
    average, corrcoef, cov, cumprod, cumsum, cumulative_prod, cumulative_sum, diff, nanmax, nanmean,
    nanmin, nanstd, nansum, nanvar, polyval, ptp, trapezoid, nanargmax, nanargmin,
)  # fmt: skip
from ..ops.einsum import einsum
from ..tensors.tensor import Tensor as ndarray
from ..tensors.tensor import extends_tensor as _extends_tensor
from . import ufuncs as _ufuncs  # noqa: F401
from .dtypes import (
    NamespaceInfo, bfloat16, bool_, can_cast, finfo, float16, float32, float64, iinfo, int16, int32,
    int64, int8, isdtype, issubdtype, promote_types, result_type, uint16, uint32, uint64, uint8,
    complex64, complex128,
)  # fmt: skip

if _typing.TYPE_CHECKING:
    from . import fft
    from .grids import mgrid, ogrid, r_, ravel_multi_index
    from .mapping import piecewise, vectorize
    from .samples import gradient, histogram, polyfit
_LATE = {
    "grids": "mgrid ogrid r_ ravel_multi_index",
    "mapping": "piecewise vectorize",
    "samples": "gradient histogram polyfit",
}
_late.import_late(__name__, _LATE, "fft")

__array_api_version__ = "2024.12"
__array_namespace_info__ = NamespaceInfo
sys.modules[f"{__name__}.linalg"] = linalg  # for `from nabla.numpy.linalg import ...`


@_extends_tensor
class _ArrayAPI:
    def __array_namespace__(self, /, *, api_version: str | None = None) -> _typing.Any:
        if api_version not in (None, "2021.12", "2022.12", "2023.12", "2024.12"):
            raise ValueError(f"nabla.numpy follows the array API up to 2024.12, not {api_version}")
        return sys.modules[__name__]


bool = bool_
arcsin, arccos, arctan, arctan2 = asin, acos, atan, atan2
arcsinh, arccosh, arctanh = asinh, acosh, atanh
absolute, fabs, amax, amin, around = abs, abs, max, min, round
pow, mod, true_divide, radians, degrees = power, remainder, divide, deg2rad, rad2deg
bitwise_invert, bitwise_not = invert, invert
bitwise_left_shift, bitwise_right_shift = left_shift, right_shift
concat, permute_dims = concatenate, transpose
empty, empty_like = zeros, zeros_like
conjugate = conj

__all__ = [
    "abs", "absolute", "acos", "acosh", "add", "all", "allclose", "amax", "amin", "angle", "any",
    "append", "arange", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh",
    "argmax", "argmin", "argsort", "argwhere", "around", "array", "array_equal", "array_equiv",
    "array_split", "asarray", "asin", "asinh", "astype", "atan", "atan2", "atanh", "atleast_1d",
    "atleast_2d", "atleast_3d", "average", "bfloat16", "bincount", "bitwise_and", "bitwise_count",
    "bitwise_invert", "bitwise_left_shift", "bitwise_not", "bitwise_or", "bitwise_right_shift",
    "bitwise_xor", "block", "bool", "bool_", "broadcast_arrays", "broadcast_shapes", "broadcast_to",
    "can_cast", "cbrt", "ceil", "clip", "column_stack", "complex128", "complex64",
    "complexfloating", "concat", "concatenate", "conj", "conjugate", "convolve", "copy", "copysign",
    "corrcoef", "correlate", "cos", "cosh", "count_nonzero", "cov", "cross", "cumprod", "cumsum",
    "cumulative_prod", "cumulative_sum", "deg2rad", "degrees", "delete", "diag", "diag_indices",
    "diagonal", "diff", "digamma", "digitize", "divide", "divmod", "dot", "dstack", "dtype", "e",
    "einsum", "empty", "empty_like", "equal", "erf", "erfc", "erfinv", "euler_gamma", "exp", "exp2",
    "expand_dims", "expm1", "eye", "fabs", "fft", "finfo", "flatnonzero", "flip", "fliplr",
    "flipud", "float16", "float32", "float64", "floating", "floor", "floor_divide", "fmax", "fmin",
    "fmod", "from_dlpack", "full", "full_like", "gelu", "gradient", "greater", "greater_equal",
    "heaviside", "histogram", "hstack", "hypot", "identity", "iinfo", "imag", "indices", "inexact",
    "inf", "inner", "int16", "int32", "int64", "int8", "integer", "interp", "invert", "isclose",
    "iscomplex", "iscomplexobj", "isdtype", "isfinite", "isin", "isinf", "isnan", "isneginf",
    "isposinf", "isreal", "isrealobj", "issubdtype", "kron", "left_shift", "less", "less_equal",
    "lexsort", "lgamma", "linalg", "linspace", "log", "log10", "log1p", "log2", "log_sigmoid",
    "log_softmax", "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor",
    "logspace", "logsumexp", "matmul", "matrix_transpose", "max", "maximum", "mean", "median",
    "meshgrid", "mgrid", "min", "minimum", "mod", "moveaxis", "multiply", "nan", "nan_to_num",
    "nanargmax", "nanargmin", "nanmax", "nanmean", "nanmin", "nanstd", "nansum", "nanvar",
    "ndarray", "ndim", "negative", "newaxis", "nextafter", "nonzero", "not_equal", "number",
    "ogrid", "one_hot", "ones", "ones_like", "outer", "pad", "percentile", "permute_dims", "pi",
    "piecewise", "polyfit", "polyval", "positive", "pow", "power", "printoptions", "prod",
    "promote_types", "ptp", "put_along_axis", "quantile", "r_", "rad2deg", "radians", "ravel",
    "ravel_multi_index", "real", "reciprocal", "relu", "remainder", "repeat", "reshape",
    "result_type", "right_shift", "rint", "roll", "round", "rsqrt", "searchsorted", "segment_max",
    "segment_min", "segment_sum", "select", "set_printoptions", "shape", "sigmoid", "sign",
    "signbit", "signedinteger", "silu", "sin", "sinc", "sinh", "size", "softmax", "softplus",
    "sort", "split", "sqrt", "square", "squeeze", "stack", "std", "subtract", "sum", "swapaxes",
    "take", "take_along_axis", "tan", "tanh", "tensordot", "tile", "top_k", "trace", "transpose",
    "trapezoid", "tri", "tril", "tril_indices", "triu", "triu_indices", "true_divide", "trunc",
    "uint16", "uint32", "uint64", "uint8", "unique", "unique_all", "unique_counts",
    "unique_inverse", "unique_values", "unravel_index", "unsignedinteger", "unstack", "var", "vdot",
    "vecdot", "vectorize", "vstack", "where", "xlogy", "zeros", "zeros_like",
]  # fmt: skip
