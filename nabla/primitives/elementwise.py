"""Elementwise arithmetic, comparison and selection. Operands agree in shape and dtype."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from ..interpreters.core import Basics, Op
from ..interpreters.transpose import Masked, is_linear, not_linear
from ..ir import ArrayType, Raw
from ..ir.primitive import Rule
from ..ir.types import DTYPES, FLOATS, INTEGERS
from .rules import filled, partials, require
from .shape import like

BOOL = np.dtype(bool)
NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | {BOOL}


def elementwise(
    name: str,
    eval: Callable[..., Any],
    *slopes: Rule | None,
    dtypes: Collection[np.dtype] = FLOATS,
    result: np.dtype | None = None,
    **rules: Any,
) -> Op:
    """`slopes` has one `(tangent, out, *primals)` for each operand, or None where it is flat."""

    def type_rule(x: ArrayType, *rest: ArrayType, **_: Any) -> ArrayType:
        fits = x.dtype in dtypes and len(rest) + 1 == len(slopes)
        for y in rest:
            fits = fits and x.shape == y.shape and x.dtype == y.dtype
        require(fits, name, x, *rest)
        return x if result is None else ArrayType(x.shape, result)

    op: Op = Op(
        name,
        rules.pop("type_rule", type_rule),
        eval,
        jvp=rules.pop("jvp", partials(*slopes)),
        batch=lambda axis, xs, batched, **params: op(*axis.spread(xs, batched), **params),
        elementwise=True,
        **rules,
    )
    return op


def _same(dx: Raw, *_: Raw) -> Raw:
    return dx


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


add: Op = elementwise(
    "add", np.add, _same, _same, dtypes=NUMBERS, transpose=lambda ct, x, y: [ct, ct], masking="keep"
)
sub: Op = elementwise(
    "sub",
    np.subtract,
    None,
    None,
    dtypes=NUMBERS,
    jvp=_sub_jvp,
    transpose=lambda ct, x, y: [ct, neg(ct) if is_linear(y) else None],
    masking="keep",
)
neg: Op = elementwise(
    "neg",
    np.negative,
    lambda dx, out, x: neg(dx),
    dtypes=NUMBERS,
    transpose=lambda ct, x: [neg(ct)],
    masking="keep",
)
mul: Op = elementwise(
    "mul",
    np.multiply,
    lambda dx, out, x, y: mul(dx, y),
    lambda dy, out, x, y: mul(x, dy),
    dtypes=NUMBERS,
    transpose=_mul_transpose,
    masking="scale",
)
# -x / y² is written as -(x / y) / y, since higher derivatives would square y until it overflows.
div: Op = elementwise(
    "div",
    np.divide,
    lambda dx, out, x, y: div(dx, y),
    lambda dy, out, x, y: mul(dy, neg(div(out, y))),
    transpose=_div_transpose,
    masking="scale",
)
floor_div = elementwise("floor_div", np.floor_divide, None, None, dtypes=NUMBERS)
rem = elementwise(
    "rem", np.remainder, _same, lambda dy, out, x, y: mul(dy, neg(floor_div(x, y))), dtypes=NUMBERS
)

eq = elementwise("eq", np.equal, None, None, dtypes=DTYPES, result=BOOL)
ne = elementwise("ne", np.not_equal, None, None, dtypes=DTYPES, result=BOOL)
lt = elementwise("lt", np.less, None, None, dtypes=DTYPES, result=BOOL)
le = elementwise("le", np.less_equal, None, None, dtypes=DTYPES, result=BOOL)
and_ = elementwise("and", np.bitwise_and, None, None, dtypes=BITS)
or_ = elementwise("or", np.bitwise_or, None, None, dtypes=BITS)
xor = elementwise("xor", np.bitwise_xor, None, None, dtypes=BITS)
not_ = elementwise("not", np.invert, None, dtypes=BITS)
shift_left = elementwise("shift_left", np.left_shift, None, None, dtypes=INTEGERS)
shift_right = elementwise("shift_right", np.right_shift, None, None, dtypes=INTEGERS)


def _select_type(pred: ArrayType, x: ArrayType, y: ArrayType) -> ArrayType:
    require(pred.dtype == BOOL and pred.shape == x.shape and x.matches(y), "select", pred, x, y)
    return x


def _select_transpose(ct: Raw, pred: Raw, x: Raw, y: Raw) -> list[Any]:
    zero = like(ct, 0)
    dx = select(pred, ct, zero) if is_linear(x) else None
    dy = select(pred, zero, ct) if is_linear(y) else None
    return [
        None,
        Masked(dx, pred) if is_linear(x) and x.wants_mask else dx,
        Masked(dy, not_(pred)) if is_linear(y) and y.wants_mask else dy,
    ]


select: Op = elementwise(
    "select",
    np.where,
    type_rule=_select_type,
    jvp=lambda out, xs, dxs: select(xs[0], *filled(xs[1:], dxs[1:])),
    transpose=_select_transpose,
    masking="keep",
)


def _convert_eval(x: Raw, dtype: np.dtype) -> Raw:
    if x.dtype in FLOATS and dtype in INTEGERS:
        # NumPy leaves NaN and overflow to the processor; as in JAX, they give 0 and saturate.
        wide, info = np.asarray(x, np.float64), np.iinfo(dtype)
        inside = np.where(wide >= info.min, wide, np.where(wide == wide, info.min, 0))
        return np.where(wide >= info.max, dtype.type(info.max), inside.astype(dtype))
    return x.astype(dtype)


def _bitcast_type(x: ArrayType, dtype: np.dtype) -> ArrayType:
    require(
        x.dtype.itemsize == dtype.itemsize and BOOL not in (x.dtype, dtype), "bitcast", x, dtype
    )
    return ArrayType(x.shape, dtype)


convert: Op = elementwise(
    "convert",
    _convert_eval,
    lambda dx, out, x, dtype: convert(dx, dtype=dtype),
    type_rule=lambda x, dtype: ArrayType(x.shape, dtype),
    transpose=lambda ct, x, dtype: [convert(ct, dtype=x.dtype)],
    masking="keep",
)
bitcast = elementwise("bitcast", lambda x, dtype: x.view(dtype), None, type_rule=_bitcast_type)
# It is linear too: a batched `cond` inside a custom rule applies it to tangents.
stop_gradient: Op = elementwise(
    "stop_gradient",
    lambda x: x,
    None,
    dtypes=DTYPES,
    transpose=lambda ct, x: [stop_gradient(ct)],
    expand=lambda x: x,
    masking="keep",
)


def as_dtype(x: Raw, dtype: np.dtype) -> Raw:
    return x if x.dtype == dtype else convert(x, dtype=dtype)


def _share(dx: Raw, wins: Raw, ties: Raw) -> Raw:
    """All of the tangent where an operand wins, and half at a tie."""
    return select(wins, dx, select(ties, mul(dx, like(dx, 0.5)), like(dx, 0)))


maximum = elementwise(
    "maximum",
    np.maximum,
    lambda dx, out, x, y: _share(dx, lt(y, x), eq(x, y)),
    lambda dy, out, x, y: _share(dy, lt(x, y), eq(x, y)),
    dtypes=DTYPES,
)
minimum = elementwise(
    "minimum",
    np.minimum,
    lambda dx, out, x, y: _share(dx, lt(x, y), eq(x, y)),
    lambda dy, out, x, y: _share(dy, lt(y, x), eq(x, y)),
    dtypes=DTYPES,
)
relu = elementwise(
    "relu",
    lambda x: np.maximum(x, x.dtype.type(0)),
    lambda dx, out, x: select(lt(like(x, 0), out), dx, like(dx, 0)),
    dtypes=NUMBERS,
    expand=lambda x: maximum(x, like(x, 0)),
)
abs = elementwise(
    "abs", np.abs, lambda dx, out, x: select(le(like(x, 0), x), dx, neg(dx)), dtypes=NUMBERS
)
sign = elementwise("sign", np.sign, None, dtypes=NUMBERS)
floor = elementwise("floor", np.floor, None)
ceil = elementwise("ceil", np.ceil, None)
round = elementwise("round", np.rint, None)
nextafter = elementwise("nextafter", np.nextafter, _same, None)

Basics.add, Basics.both, Basics.either, Basics.as_dtype = add, and_, or_, as_dtype
Basics.one_outside = lambda mask, x: select(mask, x, like(x, 1))
