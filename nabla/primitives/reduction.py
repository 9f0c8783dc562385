"""Reductions, running sums and sorting. The plain sum is in `interpreters/basics.py`."""

import math
from typing import Any

import numpy as np

from ..interpreters.basics import REDUCTION, reduced_type
from ..interpreters.core import Op
from ..interpreters.summing import running_totals
from ..ir import ArrayType, Raw, kinds
from ..ir.primitive import Rule
from . import shape as s
from .elementwise import as_dtype, div, eq, mul, select
from .rules import jvp_of, linear, partials, require, unary, without
from .shape import INDEX, Axes, accumulator, like, reduce_sum, unreduce

_ONE_AXIS: dict[str, Any] = {"params": {"axis": kinds.COUNT}, "along": "axis"}


def _extremum_jvp(dx: Raw, out: Raw, x: Raw, axes: Axes) -> Raw:
    """Ties share the derivative equally."""
    hits = eq(x, unreduce(out, x.shape, axes))
    count = reduce_sum(as_dtype(hits, x.dtype), axes=axes)
    return div(reduce_sum(select(hits, dx, like(dx, 0)), axes=axes), count)


def _extremum(name: str, ufunc: np.ufunc) -> Op:
    def type_rule(x: ArrayType, axes: Axes) -> ArrayType:
        out = reduced_type(x, axes)
        require(all(x.shape[a] != 0 for a in axes) and x.dtype.kind != "c", name, x, axes)
        return out

    eval = lambda x, axes: ufunc.reduce(x, axes)
    return unary(name, type_rule, eval, jvp=partials(_extremum_jvp), extremum=True, **REDUCTION)


reduce_max = _extremum("reduce_max", np.maximum)
reduce_min = _extremum("reduce_min", np.minimum)


def _product_by_halves(x: Raw, axes: Axes) -> Raw:
    """A product with no division in any of its derivatives, so that zeros are safe."""
    kept, n = without(x.shape, axes), int(math.prod(x.shape[a] for a in axes))
    if n == 0:
        return s.full(kept, 1, x.dtype)
    x = s.reshape(s.transpose(x, axes=axes + without(range(len(x.shape)), axes)), shape=(n, *kept))
    while n > 1:
        half = n // 2
        pairs = mul(s.slice_axis(x, 0, 0, half), s.slice_axis(x, 0, half, half))
        x = s.concatenate(pairs, s.slice_axis(x, 0, n - 1, 1), axis=0) if n % 2 else pairs
        n -= half
    return s.reshape(x, shape=kept)


reduce_prod = unary(
    "reduce_prod",
    reduced_type,
    lambda x, axes: np.multiply.reduce(x, axes, accumulator(x.dtype)).astype(x.dtype),
    jvp=jvp_of(_product_by_halves),
    **REDUCTION,
)


def _axis_type(x: ArrayType, axis: int, **_: Any) -> ArrayType:
    require(0 <= axis < len(x.shape), "axis", x, axis)
    return x


def _position(name: str, find: Rule) -> Op:
    """The index of the first extremum, where NaN beats everything."""

    def type_rule(x: ArrayType, axis: int) -> ArrayType:
        return ArrayType(reduce_max.type_rule(x, axes=(axis,)).shape, INDEX)

    eval = lambda x, axis: find(x, axis)
    return unary(name, type_rule, eval, jvp=partials(None), reduces=True, **_ONE_AXIS)


argmax = _position("argmax", np.argmax)
argmin = _position("argmin", np.argmin)
argsort = unary(
    "argsort",
    lambda x, axis: ArrayType(_axis_type(x, axis).shape, INDEX),
    lambda x, axis: np.argsort(x.astype(accumulator(x.dtype), copy=False), axis, kind="stable"),
    jvp=partials(None),
    **_ONE_AXIS,
)


def _cumsum_eval(x: Raw, axis: int, reverse: bool) -> Raw:
    return (
        np.flip(running_totals(np.flip(x, axis), axis), axis)
        if reverse
        else running_totals(x, axis)
    )


cumsum: Op = linear(
    "cumsum",
    _axis_type,
    _cumsum_eval,
    lambda ct, _, axis, reverse: cumsum(ct, axis=axis, reverse=not reverse),
    params={"axis": kinds.COUNT, "reverse": kinds.FLAG},
    along="axis",
)
