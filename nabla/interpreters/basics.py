"""The primitives that the interpreters apply themselves, and so cannot leave to `primitives`.

They make zeros, give a value a batch axis and carry masks. Their rules lead to no others but `add`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..ir import ArrayType, Raw, Shape, Size, kinds
from ..ir.effects import Collective
from ..ir.types import BITS, BOOL, COMPLEXES, FLOATS, INTEGERS, Axes, real_dtype
from .core import Op
from .cotangents import Masked, is_linear
from .families import are_axes, elementwise, linear, require, without
from .flags import Flags
from .summing import total


def _broadcast_type(x: ArrayType, shape: Shape, axes: Axes) -> ArrayType:
    fits = are_axes(axes, len(shape)) and x.shape == tuple([shape[a] for a in axes])
    require(fits, "broadcast", x, shape, axes)
    return ArrayType(shape, x.dtype)


def _broadcast_eval(x: Raw, shape: Shape, axes: Axes) -> Raw:
    strides = [0] * len(shape)
    for axis, stride in zip(axes, x.strides):
        strides[axis] = stride
    if x.flags.c_contiguous and x.size and x.dtype.isbuiltin == 1:
        return np.ndarray(shape, x.dtype, x, 0, strides)  # several times quicker than the below
    sizes = [n if a in axes else 1 for a, n in enumerate(shape)]
    return np.broadcast_to(x.reshape(sizes), shape)


# The operand's axes become `axes` of the result, at the same size; the other axes are new.
broadcast: Op = linear(
    "broadcast",
    _broadcast_type,
    _broadcast_eval,
    lambda ct, _, shape, axes: reduce_sum(ct, axes=without(range(len(shape)), axes)),
    shift=lambda n, shape, axes: {"shape": (n, *shape), "axes": (0, *(a + 1 for a in axes))},
    labels=lambda *_, shape, axes: (axes, range(len(shape))),
    params={"shape": kinds.SHAPE, "axes": kinds.COUNTS},
    view=True,
)


def reduced_type(x: ArrayType, axes: Axes) -> ArrayType:
    require(are_axes(axes, len(x.shape)), "reduction", x, axes)
    return ArrayType(without(x.shape, axes), x.dtype)


def _sum_eval(x: Raw, axes: Axes) -> Raw:
    return total(x, axes).astype(x.dtype, copy=False)


def unreduce(x: Raw, shape: Shape, axes: Axes) -> Raw:
    """Broadcasts the result of a reduction back over the reduced axes."""
    return broadcast(x, shape=shape, axes=without(range(len(shape)), axes))


REDUCTION: dict[str, Any] = {"params": {"axes": kinds.COUNTS}, "along": "axes", "reduces": True}
reduce_sum: Op = linear("reduce_sum", reduced_type, _sum_eval, unreduce, sums=True, **REDUCTION)


def full(shape: Shape, value: Any, dtype: np.dtype) -> Raw:
    scalar = np.array(value, dtype)
    return broadcast(scalar, shape=shape, axes=()) if shape else scalar


def like(x: Raw, value: Any) -> Raw:
    """A constant of the shape and dtype of `x`."""
    return full(x.shape, value, x.dtype)


def instantiate(x: Raw | None, type: ArrayType) -> Raw:
    """Turns a symbolic zero into an array."""
    return full(type.shape, 0, type.dtype) if x is None else x


def repeat(x: Raw, size: Size) -> Raw:
    """Adds a leading axis."""
    return unreduce(x, (size, *x.shape), (0,))


and_ = elementwise("and", np.bitwise_and, None, None, dtypes=BITS)
or_ = elementwise("or", np.bitwise_or, None, None, dtypes=BITS)
not_ = elementwise("not", np.invert, None, dtypes=BITS)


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
    jvp=lambda out, xs, dxs: select(xs[0], *[like(out, 0) if dx is None else dx for dx in dxs[1:]]),
    transpose=_select_transpose,
    masking="keep",
)


def _real_type(z: ArrayType) -> ArrayType:
    require(z.dtype in COMPLEXES, "a part of a complex value", z)
    return ArrayType(z.shape, real_dtype(z.dtype))


real: Op = elementwise(
    "real",
    lambda z: z.real,
    lambda dz, out, z: real(dz),
    type_rule=_real_type,
    transpose=lambda ct, z: [convert(ct, dtype=z.dtype)],
    masking="keep",
)


def keep_imaginary(source: np.dtype, target: np.dtype) -> None:
    """Every conversion passes here, so that code which assumes real values cannot drop a part."""
    if source in COMPLEXES and target not in COMPLEXES and target != BOOL:
        raise TypeError(
            f"a {source} value cannot become {target}, which has no imaginary part; take its "
            ".real, its .imag or its abs() first, or make the other operand complex"
        )


def _convert_type(x: ArrayType, dtype: np.dtype) -> ArrayType:
    keep_imaginary(x.dtype, dtype)
    return ArrayType(x.shape, dtype)


def _convert_transpose(ct: Raw, x: Any, dtype: np.dtype) -> list[Raw]:
    if dtype in COMPLEXES and x.dtype not in COMPLEXES:
        return [as_dtype(real(ct), x.dtype)]
    return [convert(ct, dtype=x.dtype)]


def _convert_eval(x: Raw, dtype: np.dtype) -> Raw:
    if x.dtype in COMPLEXES:
        keep_imaginary(x.dtype, dtype)
    elif x.dtype in FLOATS and dtype in INTEGERS:
        # NumPy leaves NaN and overflow to the processor; as in JAX, they give 0 and saturate.
        wide, info = np.asarray(x, np.float64), np.iinfo(dtype)
        inside = np.where(wide >= info.min, wide, np.where(wide == wide, info.min, 0))
        return np.where(wide >= info.max, dtype.type(info.max), inside.astype(dtype))
    return x.astype(dtype)


convert: Op = elementwise(
    "convert",
    _convert_eval,
    lambda dx, out, x, dtype: convert(dx, dtype=dtype),
    type_rule=_convert_type,
    transpose=_convert_transpose,
    masking="keep",
    params={"dtype": kinds.DTYPE},
    allocates=True,
)


def as_dtype(x: Raw, dtype: np.dtype) -> Raw:
    return x if x.dtype == dtype else convert(x, dtype=dtype)


def any_of(mask: Raw, axes: Axes) -> Raw:
    return as_dtype(reduce_sum(as_dtype(mask, np.dtype(np.int32)), axes=axes), BOOL)


def masked(value: Raw, mask: Raw) -> Masked:
    """A cotangent that is zero outside the mask, whatever `value` holds there."""
    return Masked(select(mask, value, like(value, 0)), mask)


def _once_jvp(primals: Sequence[Raw], tangents: Sequence[Raw], **params: Any) -> Any:
    outs, dx = count_once(*primals, **params), tangents[0]
    return outs, [None] if dx is None else count_once(dx, *primals[1:], **params)


def _once_transpose(cts: Sequence[Raw], x: Any, *witnesses: Any, **params: Any) -> list[Raw]:
    known = [cts[0] if is_linear(w) else w for w in witnesses]
    return [*count_once(cts[0], *known, **params), *[None] * len(witnesses)]


def _once_batch(axis: Any, xs: Sequence[Raw], batched: Flags, **params: Any) -> Any:
    return xs[:1] if params["over"] == axis.name else count_once(*xs, **params), batched[:1]


# Reverse mode differentiates the sum of the participants' outputs, which would count an output that
# is replicated over a mesh axis many times. So where none of the other operands, its witnesses,
# varies over the axis, `shard_map` turns this into a division by the size (`step="share"`, for a
# cotangent going in) or a psum (`step="sum"`, for one coming out). Elsewhere it is the identity.
count_once: Op = Op(
    "count_once",
    lambda x, *witnesses, over, step: [x],
    lambda x, *witnesses, over, step: [x],
    jvp=_once_jvp,
    transpose=_once_transpose,
    batch=_once_batch,
    expand=lambda x, *witnesses, over, step: [x],
    multiple_results=True,
    effect=lambda over, step: Collective(over),
    separable=True,
)
