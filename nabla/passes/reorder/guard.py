"""Computes a factored form, and finds from the values which of its rows can be trusted.

A sum in a new order can go wrong in two ways where the code as written does not.

It can cancel. With x1 ≈ x2, the program takes g = x1 c - x2 c and then squares what is left. The
new order takes |x1|²|c|² - 2 (x1·x2)|c|² + |x2|²|c|², whose error is a rounding of those three
terms, however small their sum. So the sum is compared with the sum of its terms' magnitudes.

It can leave the range of its dtype. With x = 1e-25 and c = 1e20, (x c)² fits but x² and c² do not.
So the largest elements of the factors must allow their product to be taken in any order. That also
rules out infinity and NaN, which would spread differently.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ... import primitives as p
from ...ir import ArrayType, Raw, is_float
from ...ir.types import Axes, accumulator
from ...primitives.rules import replaced
from .contract import evaluate
from .factored import Factored
from .terms import Factor, Term

CANCELLATION = 16  # how many times larger than a result its terms may be
BOOL, FLOAT64 = np.dtype(bool), np.dtype("float64")


class Sum(NamedTuple):
    """A piece of a result, with what its checks need."""

    total: Raw
    terms: Sequence[Term]
    tails: Sequence[Term]


def build(x: Factored, type: ArrayType) -> tuple[Raw, list[Sum]]:
    """Computes the array, piece by piece."""
    sums = [_sum(piece.terms, accumulator(type.dtype)) for piece in x.pieces]
    if x.axis is None or not sums:
        return p.as_dtype(sums[0].total, type.dtype) if sums else p.like(type, 0), sums
    axis, parts, done = x.axis, [], 0
    zeros = lambda count: p.full(replaced(x.shape, axis, count), 0, type.dtype)
    for (start, stop, _), own in zip(x.pieces, sums):
        if start > done:
            parts.append(zeros(start - done))
        parts.append(p.as_dtype(own.total, type.dtype))
        done = stop
    if x.shape[axis] > done:
        parts.append(zeros(x.shape[axis] - done))
    return p.concatenate(*parts, axis=axis) if len(parts) > 1 else parts[0], sums


def _sum(terms: Sequence[Term], dtype: np.dtype) -> Sum:
    """Delicate terms are computed and added in float64, so that float32 seldom has to fall back."""
    terms = [t._replace(delicate=True) if len(t.axes) > 1 and is_rescaled(t) else t for t in terms]
    dtypes = [dtype, *(f.value.dtype for term in terms for f in term.factors)]
    dtype = max(filter(is_float, dtypes), key=lambda dtype: dtype.itemsize)
    values, tails = zip(*(evaluate(t, FLOAT64 if t.delicate else dtype) for t in terms))
    widest_first = sorted(values, key=lambda value: -value.dtype.itemsize)
    total = functools.reduce(lambda a, b: p.add(a, p.as_dtype(b, a.dtype)), widest_first)
    return Sum(p.as_dtype(total, dtype), terms, tails)


class Guard:
    """Each check gives one bool, or one for each index of the result's first axis."""

    def __init__(self) -> None:
        # The peaks of each factor so far, by its value's id. The value keeps that id in use.
        self._peaks: dict[int, tuple[Raw, Raw]] = {}

    def check_sum(self, own: Sum, by_lines: bool, is_fed_back: bool) -> list[Raw]:
        """See `_is_accurate` for `by_lines`.

        A result that `is_fed_back` into the large array, as a norm is by clipping, has to agree
        with that array as a fallback would round it. So it gains little leeway from float64.
        """
        total, terms, tails = own
        dtype = total.dtype
        share = np.finfo(FLOAT64).eps / np.finfo(dtype).eps  # of a delicate term's magnitude
        share = max(share, 1 / CANCELLATION**2) if is_fed_back else share
        # One product with no sum inside it can cancel only where the program's own reduction does.
        may_cancel = (len(terms) > 1 or bool(terms[0].inner)) and not all(map(_is_square, terms))
        checks, magnitudes, squares = [], [], []
        for term, tail in zip(terms, tails):
            is_squared = may_cancel and not term.expanded
            wide = FLOAT64 if term.delicate and not (is_fed_back or is_squared) else dtype
            high, low = self._extremes(term, wide)
            checks.append(_is_in_range(high, low, 0.5 if is_squared else 1))
            if term.expanded:
                magnitude = p.add(_magnitude(tail, wide), _underflow(high, total))
                magnitude = _scaled(magnitude, share if term.delicate else 1)
                magnitudes.append(magnitude := p.as_dtype(magnitude, dtype))
                if wide != dtype:
                    peak = _reduced(p.reduce_max, magnitude, range(1, len(total.shape)))
                    checks.append(p.lt(peak, p.like(peak, np.finfo(dtype).max / CANCELLATION)))
            elif is_squared:
                squares.append(evaluate(_squares(tail), dtype)[0])
        if magnitudes:
            checks.append(_is_accurate(total, functools.reduce(p.add, magnitudes), by_lines))
        if squares:
            checks.append(_is_accurate_in_norm(total, functools.reduce(p.add, squares)))
        return checks

    def check_finite(self, term: Term) -> list[Raw]:
        peaks = [self._peak(term, f, ()) for f in term.factors if is_float(f.value.dtype)]
        return [p.lt(peak, p.like(peak, math.inf)) for peak in peaks]

    def excuse_zeros(
        self, result: Raw, terms: list[Term], checks: list[Raw]
    ) -> tuple[Raw, list[Raw]]:
        """A vector and its checks, with the elements whose terms are all zero set and passed."""
        zero = p.leading(combined(p.and_, [*map(self._is_zero, terms)], BOOL), result.shape)
        sound = p.or_(zero, p.leading(combined(p.and_, checks, BOOL), result.shape))
        return p.select(zero, p.like(result, 0), result), [sound]

    def _is_zero(self, term: Term) -> Raw:
        """For each row, whether one factor is all zeros there, and the others are finite."""
        floats = {(id(f.value), f.labels): f for f in term.factors if is_float(f.value.dtype)}
        peaks = [_per_row(term, p.reduce_max, self._peaks_of(term, f)) for f in floats.values()]
        nonzero = combined(p.and_, [p.ne(x, p.like(x, 0)) for x in peaks], BOOL)
        finite = [p.lt(x, p.like(x, math.inf)) for x in peaks]
        return combined(p.and_, [p.not_(nonzero), *finite], BOOL)

    def _extremes(self, term: Term, dtype: np.dtype) -> tuple[Raw, Raw]:
        """The largest and the smallest product of some of the factors' peaks, leaving out zeros."""
        floats = [f for f in term.factors if is_float(f.value.dtype)]
        highs, lows = [], []
        for factor in floats:
            own = self._peaks_of(term, factor)
            peaks, kept = p.as_dtype(own.value, dtype), own.labels
            one = p.like(peaks, 1)
            low = p.select(p.eq(peaks, p.like(peaks, 0)), one, p.minimum(peaks, one))
            highs.append(_per_row(term, p.reduce_max, Factor(p.maximum(peaks, one), kept)))
            lows.append(_per_row(term, p.reduce_min, Factor(low, kept)))
        return combined(p.mul, highs, dtype), combined(p.mul, lows, dtype)

    def _peaks_of(self, term: Term, factor: Factor) -> Factor:
        """In x[b,i] x[b,i], each example's x meets only itself, so it needs a peak of its own."""
        labels, visible = [k for f in term.factors for k in f.labels], sum(term.axes, ())
        kept = tuple(k for k in factor.labels if k in visible and labels.count(k) > 1)
        return Factor(self._peak(term, factor, kept), kept)

    def _peak(self, term: Term, factor: Factor, kept: Axes) -> Raw:
        """The largest magnitude for each index of the kept labels."""
        if not kept and id(factor.value) in self._peaks:  # which saves reading the factor again
            _, peaks = self._peaks[id(factor.value)]
            return _reduced(p.reduce_max, peaks, range(len(peaks.shape)))
        axes = [a for a, k in enumerate(factor.labels) if k not in kept]
        peaks = _reduced(p.reduce_max, p.abs(term.array(factor)), axes)
        self._peaks[id(factor.value)] = factor.value, peaks
        return peaks


def _is_square(term: Term) -> bool:
    counts = collections.Counter((id(f.value), f.labels, f.hot) for f in term.factors)
    return all(n % 2 == 0 for n in counts.values())


def is_rescaled(term: Term) -> bool:
    """Whether each element has the square of a factor of its own, as a norm has to keep in range.

    Such a norm scales zeros by far more than the check of the range allows, and zeros are common.
    For a vector, `Guard.excuse_zeros` passes them. A larger result is computed in float64.
    """
    visible = set(sum(term.axes, ()))
    own = [
        id(f.value) for f in term.factors if set(f.labels) == visible and is_float(f.value.dtype)
    ]
    return len(set(own)) < len(own)


def _reduced(reduce: Callable[..., Raw], x: Raw, axes: Iterable[int]) -> Raw:
    return reduce(x, axes=axes) if (axes := tuple(axes)) else x


def all_of(flags: Raw, first: int = 0) -> Raw:
    """Whether all are true, over the axes from `first` on."""
    return _reduced(p.reduce_min, flags, range(first, len(flags.shape)))


def _scaled(x: Raw, number: float) -> Raw:
    return x if number == 1 else p.mul(x, p.like(x, number))


def combined(op: Callable[..., Raw], xs: Sequence[Raw], dtype: np.dtype) -> Raw:
    """The product or the conjunction of scalars and vectors. It is a scalar if they all are."""
    scalars, vectors = [x for x in xs if not x.shape], [x for x in xs if x.shape]
    scalar = functools.reduce(op, scalars) if scalars else p.full((), 1, dtype)
    if scalars and vectors:
        vectors.append(p.repeat(scalar, *vectors[0].shape))
    return functools.reduce(op, vectors) if vectors else scalar


def _per_row(term: Term, reduce: Callable[..., Raw], factor: Factor) -> Raw:
    """Reduces a factor to a vector along the term's first axis, or to a scalar if it has none."""
    first = term.axes[0] if term.axes else ()
    axes = [a for a, k in enumerate(factor.labels) if k not in first]
    value = _reduced(reduce, factor.value, axes)
    if not (labels := tuple(k for k in factor.labels if k in first)):
        return value
    return p.reshaped(term.spread(Factor(value, labels), first), [math.prod(term.shape_of(first))])


def _magnitude(tail: Term, dtype: np.dtype) -> Raw:
    factors = (f if f.hot is not None else f._replace(value=p.abs(f.value)) for f in tail.factors)
    return evaluate(tail._replace(factors=tuple(factors)), dtype)[0]


def _squares(tail: Term) -> Term:
    """The sum of the squares of a tail's products, which takes one pass over each factor."""
    return Term(tail.factors + tuple(f for f in tail.factors if f.hot is None), (), tail.sizes)


def _is_in_range(high: Raw, low: Raw, power: float) -> Raw:
    """In float32, from 2^-100 to 2^80, each to the given power.

    That leaves room for long sums above, and for the digits of the smaller elements below.
    """
    info = np.finfo(high.dtype)
    most, least = 2.0 ** (power * (info.maxexp - 48)), 2.0 ** (power * (info.minexp + 26))
    return p.and_(p.le(high, p.like(high, most)), p.le(p.like(low, least), low))


def _underflow(high: Raw, total: Raw) -> Raw:
    """What large factors can make of a small element's square that vanished, as a magnitude.

    Peaks miss it in Σ_t x[t] c[t] where x is large at just the t where c is small. It counts as
    nothing for ordinary factors, so that a result that is truly zero passes.
    """
    info = np.finfo(high.dtype)
    excess = p.relu(p.sub(high, p.like(high, 1 / info.eps)))
    return p.leading(_scaled(excess, CANCELLATION * info.tiny / info.eps), total.shape)


def _is_accurate(total: Raw, magnitude: Raw, by_lines: bool) -> Raw:
    """For each row, whether each element is a fair share of its terms' magnitudes.

    In a product of two matrices some elements are small by chance, and as written they have few
    digits too. There it is the largest of each row and of each column that counts: `by_lines`.
    """
    size, rank = _scaled(p.abs(total), CANCELLATION), len(total.shape)
    if not by_lines:
        return all_of(p.le(magnitude, size), 1)
    lines = lambda axis: (p.reduce_max(x, axes=(axis,)) for x in (magnitude, size))
    return functools.reduce(p.and_, [all_of(p.le(*lines(axis))) for axis in range(rank)])


def _is_accurate_in_norm(total: Raw, squares: Raw) -> Raw:
    """For a sum that is linear in what cancels, whose elements are often small by chance.

    Its error is that of the code as written, unless the sum as a whole is far below what terms of
    random signs would add up to.
    """
    every = tuple(range(len(total.shape)))
    own = p.dot(total, total, labels=(every, every, ())) if every else p.mul(total, total)
    return p.le(squares, _scaled(own, CANCELLATION**2))
