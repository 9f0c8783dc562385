"""The primitives, one family to a file, each with all of its rules. They apply to raw values."""

from . import callback, collectives, determinants, eig, fft, linalg, matrix_functions, mojo
from .call import barrier, call, checkpoint
from .cholesky import cholesky
from .complex import (
    absolute, by_parts, complex, conj, conjugated, imag, imaginary, magnitude, real, real_part,
    scaled, squared_magnitude,
)  # fmt: skip
from .cond import cond
from .contraction import dot
from .custom import custom_jvp, custom_linear
from .effects import check, debug_print
from .elementwise import (
    abs, add, and_, as_dtype, bitcast, ceil, convert, div, eq, floor, floor_div, le, lt, maximum,
    minimum, mul, ne, neg, nextafter, not_, or_, relu, rem, round, select, shift_left, shift_right,
    sign, stop_gradient, sub, xor,
)  # fmt: skip
from .indexing import gather, scatter
from .linear_map import linear_map
from .reduction import argmax, argmin, argsort, cumsum, reduce_max, reduce_min, reduce_prod
from .scan import scan
from .shape import (
    broadcast, concatenate, dim_value, flip, full, iota, leading, like, move_axis, overlap_add, pad,
    reduce_sum, repeat, reshape, reshaped, size_value, slice, slice_axis, transfer, transpose,
    unreduce, windows,
)  # fmt: skip
from .special import special
from .threefry import random_word, threefry
from .transcendental import (
    acos, acosh, asin, asinh, atan2, atanh, cos, cosh, erf, erf_inv, erfc, exp, expm1, integer_pow,
    lgamma, log, log1p, logaddexp, logistic, ndtr, polygamma, pow, sin, sinh, sqrt, tan, tanh,
)  # fmt: skip
from .while_loop import while_
