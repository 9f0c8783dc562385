"""Interval arithmetic: scalars between which every element of an array lies.

Rounding never changes the order of two numbers, so computing with the ends of an interval in the
array's own dtype bounds what the array would hold. Both ends are NaN if any element may be. For
bools they say whether all elements are surely true, and whether any may be.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import primitives as p
from ...ir import Equation, Primitive, Raw, is_float

_FLOAT64 = np.dtype(np.float64)


class Bounds(NamedTuple):
    low: Raw
    high: Raw

    def is_zero(self) -> Raw:
        return p.and_(*(p.eq(end, p.like(end, 0)) for end in self))


def anything(dtype: np.dtype) -> Bounds:
    ends: Any = (False, True) if dtype.kind == "b" else (np.nan, np.nan)
    if dtype.kind in "iu":
        ends = np.iinfo(dtype).min, np.iinfo(dtype).max
    return Bounds(*(np.array(end, dtype) for end in ends))


def _around(*points: Raw) -> Bounds:
    least, most = (p.and_, p.or_) if points[0].dtype.kind == "b" else (p.minimum, p.maximum)
    return Bounds(functools.reduce(least, points), functools.reduce(most, points))


def _corners(primitive: Any, x: Bounds, y: Bounds) -> Bounds:
    return _around(*(primitive(a, b) for a in x for b in y))


def _unless(may_be_nan: Raw, x: Bounds) -> Bounds:
    return Bounds(*(p.select(may_be_nan, p.like(end, np.nan), end) for end in x))


def _magnitude(x: Bounds) -> Raw:
    return p.maximum(p.abs(x.low), p.abs(x.high))


def _holds_zero(x: Bounds) -> Raw:
    zero = p.like(x.low, 0)
    return p.and_(p.le(x.low, zero), p.le(zero, x.high))


def _is_infinite(x: Raw) -> Raw:
    return p.eq(x, p.like(x, np.inf))


def _mul(x: Bounds, y: Bounds) -> Bounds:
    clashes = (p.and_(_holds_zero(a), _is_infinite(_magnitude(b))) for a, b in [(x, y), (y, x)])
    return _unless(p.or_(*clashes), _corners(p.mul, x, y))


def _sum(equation: Equation, *factors: Bounds) -> Bounds:
    """Twice what the terms can come to, which allows for any order of rounding."""
    shape, dtype = equation.inputs[0].type.shape, equation.outputs[0].type.dtype
    first, *_, out = equation.labels
    terms = math.prod(n for k, n in zip(first, shape) if k not in out)
    sizes = [_magnitude(Bounds(*(p.as_dtype(end, _FLOAT64) for end in x))) for x in factors]
    most = functools.reduce(p.mul, [*sizes, p.as_dtype(p.size_value(2 * terms), _FLOAT64)])
    if not is_float(dtype):  # integers may wrap round, so only a sum of zeros is known
        zero, is_zero = np.zeros((), dtype), p.eq(most, p.like(most, 0))
        return Bounds(*(p.select(is_zero, zero, end) for end in anything(dtype)))
    most = p.as_dtype(most, dtype)
    return _unless(_is_infinite(most), Bounds(p.neg(most), most))


def _rising(primitive: Any) -> Callable[[Bounds], Bounds]:
    """A function that is good to a few units in the last place need not keep the order exactly."""

    def rule(x: Bounds) -> Bounds:
        ends = [primitive(end) for end in x]
        return _around(*(p.mul(end, p.like(end, k)) for end in ends for k in (0.5, 2)))

    return rule


def _select(pred: Bounds, x: Bounds, y: Bounds) -> Bounds:
    ends = zip(x, _around(*x, *y), y)
    return Bounds(*(p.select(pred.low, a, p.select(pred.high, either, b)) for a, either, b in ends))


def _not(x: Bounds) -> Bounds:
    return Bounds(p.not_(x.high), p.not_(x.low))


def _eq(x: Bounds, y: Bounds) -> Bounds:
    apart = p.or_(p.lt(x.high, y.low), p.lt(y.high, x.low))
    return Bounds(p.and_(p.eq(x.low, y.high), p.eq(x.high, y.low)), p.not_(apart))


def _end_by_end(primitive: Any) -> Callable[..., Bounds]:
    return lambda *xs: Bounds(*map(primitive, *xs))


_ON_FLOATS: dict[Primitive, Callable[..., Bounds]] = {
    p.add: functools.partial(_corners, p.add),
    p.sub: functools.partial(_corners, p.sub),
    p.mul: _mul,
    p.div: lambda x, y: _unless(_holds_zero(y), _corners(p.div, x, y)),
    p.neg: lambda x: Bounds(p.neg(x.high), p.neg(x.low)),
    p.lt: lambda x, y: Bounds(p.lt(x.high, y.low), p.not_(p.le(y.high, x.low))),
    p.le: lambda x, y: Bounds(p.le(x.high, y.low), p.not_(p.lt(y.high, x.low))),
    p.eq: _eq,
    p.ne: lambda x, y: _not(_eq(x, y)),
}
_ON_BOOLS: dict[Primitive, Callable[..., Bounds]] = {
    p.not_: _not,
    **{f: _end_by_end(f) for f in (p.and_, p.or_)},
}


def rule_for(equation: Equation) -> Callable[..., Bounds] | None:
    """From the bounds of the operands to those of the result."""
    primitive, dtype = equation.primitive, equation.inputs[0].type.dtype
    out = equation.outputs[0].type.dtype
    if primitive.view or (primitive.extremum and primitive.reduces):
        return lambda x: x
    if primitive is p.select:
        return _select
    if primitive.sums:
        return functools.partial(_sum, equation)
    if primitive is p.convert and (is_float(out) or dtype.kind == "b"):
        return _end_by_end(lambda end: p.convert(end, dtype=out))
    if not is_float(dtype):
        return _ON_BOOLS.get(primitive) if dtype.kind == "b" else None
    if primitive.extremum:
        return _end_by_end(primitive)
    return _rising(primitive) if primitive.rises else _ON_FLOATS.get(primitive)


def extremes(x: Raw, axes: Sequence[int]) -> Bounds:
    axes = tuple(axes)
    return Bounds(p.reduce_min(x, axes=axes), p.reduce_max(x, axes=axes)) if axes else Bounds(x, x)
