"""Elementwise arithmetic, comparison and selection. Operands agree in shape and dtype.

Those that the interpreters apply, such as `add` and `select`, are defined beside them.
"""

from collections.abc import Sequence

import numpy as np

from ..interpreters.basics import and_, as_dtype, convert, like, not_, or_, select  # noqa: F401
from ..interpreters.core import Op
from ..interpreters.cotangents import is_linear, not_linear
from ..interpreters.families import add, elementwise, require, same  # noqa: F401
from ..ir import ArrayType, Raw, kinds
from ..ir.types import ARITHMETIC, BITS, BOOL, DTYPES, INEXACT, INTEGERS, NUMBERS, REALS


def _sub_jvp(out: Raw, _: Sequence[Raw], tangents: Sequence[Raw]) -> Raw:
    dx, dy = tangents
    return dx if dy is None else neg(dy) if dx is None else sub(dx, dy)


def _mul_transpose(ct: Raw, x: Raw, y: Raw) -> list[Raw]:
    if is_linear(x) and is_linear(y):
        raise not_linear("a product of two tangents")
    return [mul(ct, y), None] if is_linear(x) else [None, mul(x, ct)]


def _div_transpose(ct: Raw, x: Raw, y: Raw) -> list[Raw]:
    if is_linear(y):
        raise not_linear("division")
    return [div(ct, y), None]


sub: Op = elementwise(
    "sub",
    np.subtract,
    None,
    None,
    dtypes=ARITHMETIC,
    jvp=_sub_jvp,
    transpose=lambda ct, x, y: [ct, neg(ct) if is_linear(y) else None],
    masking="keep",
    linear=True,
    addends=1,
)
neg: Op = elementwise(
    "neg",
    np.negative,
    lambda dx, out, x: neg(dx),
    dtypes=ARITHMETIC,
    transpose=lambda ct, x: [neg(ct)],
    masking="keep",
    linear=True,
)
mul: Op = elementwise(
    "mul",
    np.multiply,
    lambda dx, out, x, y: mul(dx, y),
    lambda dy, out, x, y: mul(x, dy),
    dtypes=ARITHMETIC,
    transpose=_mul_transpose,
    masking="scale",
    scales=(0, 1),
)
# -x / y² is written as -(x / y) / y, since higher derivatives would square y until it overflows.
div: Op = elementwise(
    "div",
    np.divide,
    lambda dx, out, x, y: div(dx, y),
    lambda dy, out, x, y: mul(dy, neg(div(out, y))),
    dtypes=INEXACT,
    transpose=_div_transpose,
    masking="scale",
    scales=(1,),
)
floor_div = elementwise("floor_div", np.floor_divide, None, None, dtypes=NUMBERS)
rem = elementwise(
    "rem", np.remainder, same, lambda dy, out, x, y: mul(dy, neg(floor_div(x, y))), dtypes=NUMBERS
)

eq = elementwise("eq", np.equal, None, None, dtypes=DTYPES, result=BOOL)
ne = elementwise("ne", np.not_equal, None, None, dtypes=DTYPES, result=BOOL)
lt = elementwise("lt", np.less, None, None, dtypes=REALS, result=BOOL)
le = elementwise("le", np.less_equal, None, None, dtypes=REALS, result=BOOL)
xor = elementwise("xor", np.bitwise_xor, None, None, dtypes=BITS)
shift_left = elementwise("shift_left", np.left_shift, None, None, dtypes=INTEGERS)
shift_right = elementwise("shift_right", np.right_shift, None, None, dtypes=INTEGERS)


def _bitcast_type(x: ArrayType, dtype: np.dtype) -> ArrayType:
    require(x.dtype.itemsize == dtype.itemsize and {x.dtype, dtype} <= NUMBERS, "bitcast", x, dtype)
    return ArrayType(x.shape, dtype)


bitcast = elementwise(
    "bitcast",
    lambda x, dtype: x.view(dtype),
    None,
    type_rule=_bitcast_type,
    params={"dtype": kinds.DTYPE},
)
# It is linear too: a batched `cond` inside a custom rule applies it to tangents.
stop_gradient: Op = elementwise(
    "stop_gradient",
    lambda x: x,
    None,
    dtypes=DTYPES,
    transpose=lambda ct, x: [stop_gradient(ct)],
    expand=lambda x: x,
    masking="keep",
    stops_gradient=True,
)


def _share(dx: Raw, wins: Raw, ties: Raw) -> Raw:
    """All of the tangent where an operand wins, and half at a tie."""
    return select(wins, dx, select(ties, mul(dx, like(dx, 0.5)), like(dx, 0)))


maximum = elementwise(
    "maximum",
    np.maximum,
    lambda dx, out, x, y: _share(dx, lt(y, x), eq(x, y)),
    lambda dy, out, x, y: _share(dy, lt(x, y), eq(x, y)),
    dtypes=REALS,
    extremum=True,
)
minimum = elementwise(
    "minimum",
    np.minimum,
    lambda dx, out, x, y: _share(dx, lt(x, y), eq(x, y)),
    lambda dy, out, x, y: _share(dy, lt(y, x), eq(x, y)),
    dtypes=REALS,
    extremum=True,
)
relu = elementwise(
    "relu",
    lambda x: np.maximum(x, x.dtype.type(0)),
    lambda dx, out, x: select(lt(like(x, 0), out), dx, like(dx, 0)),
    dtypes=NUMBERS,
    expand=lambda x: maximum(x, like(x, 0)),
    extremum=True,
)
abs = elementwise(
    "abs", np.abs, lambda dx, out, x: select(le(like(x, 0), x), dx, neg(dx)), dtypes=NUMBERS
)
sign = elementwise("sign", np.sign, None, dtypes=NUMBERS)
floor = elementwise("floor", np.floor, None)
ceil = elementwise("ceil", np.ceil, None)
round = elementwise("round", np.rint, None)
nextafter = elementwise("nextafter", np.nextafter, same, None)
