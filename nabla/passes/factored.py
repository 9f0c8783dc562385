"""An array as a sum of Terms, in pieces along one axis, and the operations that keep it so."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .. import primitives as p
from ..ir import ArrayType, Raw, Shape, Size, is_float
from ..primitives.contraction import Labels
from ..primitives.rules import replaced, without
from ..primitives.shape import Axes, accumulator
from . import terms as t
from .contract import evaluate
from .terms import Opaque, Term

MAX_TERMS = 16  # in one piece of a product


class Piece(NamedTuple):
    start: int
    stop: int
    terms: Sequence[Term]


class Factored(NamedTuple):
    """The sum of the pieces, and zero where there is none.

    Each covers a range of `axis`; without an axis it covers everything, and runs from 0 to 1.
    Pieces are in order and disjoint, except in the result of `add`, until it is `settled`.
    """

    shape: Shape
    axis: int | None
    pieces: list[Piece]

    def mapped(self, shape: Shape, axis: int | None, change: Callable[[Term], Term]) -> Factored:
        pieces = [Piece(a, b, [*map(change, terms)]) for a, b, terms in self.pieces]
        return Factored(shape, axis, pieces)

    def shape_of(self, piece: Piece) -> Shape:
        if self.axis is None:
            return self.shape
        return replaced(self.shape, self.axis, piece.stop - piece.start)

    def cut(self, piece: Piece, start: int, stop: int) -> list[Term]:
        """The terms of a part of a piece."""
        if self.axis is None:
            return list(piece.terms)
        return [t.sliced(x, self.axis, start - piece.start, stop - start) for x in piece.terms]

    def within(self, start: int, stop: int) -> Iterator[Piece]:
        first = bisect.bisect_right(self.pieces, start, key=lambda piece: piece.stop)
        last = bisect.bisect_left(self.pieces, stop, key=lambda piece: piece.start)
        for piece in self.pieces[first:last]:
            a, b = max(start, piece.start), min(stop, piece.stop)
            yield Piece(a, b, self.cut(piece, a, b))


def whole(shape: Shape, *terms: Term) -> Factored:
    return Factored(shape, None, [Piece(0, 1, terms)] if terms else [])


def _along(x: Factored, axis: int | None) -> Factored:
    """The same array, in pieces along another axis or in none."""
    if x.axis == axis:
        return x
    terms = [
        term if x.axis is None else t.padded(term, x.axis, piece.start, x.shape[x.axis])
        for piece in x.pieces
        for term in piece.terms
    ]
    size = 1 if axis is None else x.shape[axis]
    if type(size) is not int:
        raise Opaque
    return Factored(x.shape, axis, [Piece(0, size, t.stacked(terms))] if terms else [])


def settled(x: Factored) -> Factored:
    edges = sorted({edge for piece in x.pieces for edge in piece[:2]})
    if len(edges) < 2:
        return x
    cells: list[list[Term]] = [[] for _ in edges[1:]]
    for piece in x.pieces:
        for i in range(bisect.bisect_left(edges, piece.start), len(cells)):
            if edges[i] == piece.stop:
                break
            cells[i] += x.cut(piece, edges[i], edges[i + 1])
            if len(x.pieces) > MAX_TERMS < len(cells[i]) and piece[:2] != (edges[i], edges[i + 1]):
                raise Opaque  # many pieces that overlap in part would take quadratic time
    pieces = [Piece(a, b, t.stacked(cell)) for a, b, cell in zip(edges, edges[1:], cells) if cell]
    return x._replace(pieces=pieces)


def add(x: Factored, y: Factored) -> Factored:
    """Takes over the longer list of pieces, so that a chain of sums takes linear time."""
    axis = y.axis if x.axis is None else x.axis
    x, y = sorted((_along(x, axis), _along(y, axis)), key=lambda z: -len(z.pieces))
    x.pieces.extend(y.pieces)
    return x


def negate(x: Factored, dtype: np.dtype) -> Factored:
    return x.mapped(x.shape, x.axis, lambda term: t.times(term, -1, dtype))


def _may_cancel(terms: Sequence[Term]) -> bool:
    return len(terms) > 1 and not all(term.bare for term in terms)


def _multiplied(xs: Sequence[Term], ys: Sequence[Term], labels: Labels) -> list[Term]:
    if len(xs) > 1 < len(ys) and len(xs) * len(ys) > MAX_TERMS:
        raise Opaque
    terms = [t.product(x, y, labels) for x in xs for y in ys]
    if len(xs) > 1 < len(ys) and (_may_cancel(xs) or _may_cancel(ys)):
        return [term._replace(delicate=True) for term in terms]
    return terms


def product(x: Factored, y: Factored, labels: Labels | None = None) -> Factored:
    """Like `dot`, or elementwise without `labels`."""
    left, right, out = labels = labels or (tuple(range(len(x.shape))),) * 3
    shape = tuple((x.shape + y.shape)[(left + right).index(k)] for k in out)
    if x.axis is None and y.axis is None:
        label = None
    else:
        label = left[x.axis] if x.axis is not None else right[y.axis or 0]
    x, y = (_along(z, k.index(label) if label in k else None) for z, k in ((x, left), (y, right)))
    pairs: list[tuple[Piece, Sequence[Term], Sequence[Term]]]
    if x.axis is not None and y.axis is not None:
        pairs = [
            (b, x.cut(a, b.start, b.stop), b.terms) for a in x.pieces for b in y.within(*a[:2])
        ]
    else:
        pairs = [(b if x.axis is None else a, a.terms, b.terms) for a in x.pieces for b in y.pieces]
    pieces = [Piece(at.start, at.stop, _multiplied(xs, ys, labels)) for at, xs, ys in pairs]
    if label is not None and label in out:
        return Factored(shape, out.index(label), pieces)
    return whole(shape, *(term for piece in pieces for term in piece.terms))


def square(x: Factored, dtype: np.dtype) -> Factored:
    def squared(terms: Sequence[Term]) -> list[Term]:
        if len(terms) ** 2 > MAX_TERMS:
            raise Opaque
        results = [t.product(a, a) for a in terms]
        results += [t.times(t.product(a, b), 2, dtype) for a, b in itertools.combinations(terms, 2)]
        return [r._replace(delicate=True) for r in results] if _may_cancel(terms) else results

    return x._replace(pieces=[Piece(a, b, squared(terms)) for a, b, terms in x.pieces])


def select(condition: Term, opposite: Term, x: Factored, y: Factored, dtype: np.dtype) -> Factored:
    axis = y.axis if x.axis is None else x.axis
    x, y = _along(x, axis), _along(y, axis)

    def local(mask: Term, piece: Piece) -> Term:
        return x.cut(Piece(0, 0, [mask]), piece.start, piece.stop)[0]

    def outline(z: Factored) -> list[tuple[int, int, int]]:
        return [(a, b, len(terms)) for a, b, terms in z.pieces]

    def masked(z: Factored, mask: Term) -> list[Piece]:
        return [
            piece._replace(terms=[t.masked(term, local(mask, piece)) for term in piece.terms])
            for piece in z.pieces
        ]

    if outline(x) != outline(y):
        return settled(x._replace(pieces=masked(x, condition) + masked(y, opposite)))
    pieces = []
    for piece, other in zip(x.pieces, y.pieces):
        yes, no = local(condition, piece), local(opposite, piece)
        terms = []
        for a, b in zip(piece.terms, other.terms):
            one = t.rescaled(yes, a, b, accumulator(dtype))
            terms += [one] if one else [t.masked(a, yes), t.masked(b, no)]
        pieces.append(piece._replace(terms=terms))
    return x._replace(pieces=pieces)


def picked(x: Factored, axes: Axes) -> Factored:
    """With these axes in this order, and the others summed."""
    shape = tuple(x.shape[a] for a in axes)
    if x.axis is not None and x.axis in axes:
        return x.mapped(shape, axes.index(x.axis), lambda term: term.picked(axes))
    return whole(shape, *(term.picked(axes) for piece in x.pieces for term in piece.terms))


def reduce_sum(x: Factored, axes: Axes) -> Factored:
    return picked(x, without(range(len(x.shape)), axes))


def broadcast(x: Factored, shape: Shape, axes: Axes) -> Factored:
    every = tuple(range(len(shape)))
    new = without(every, axes)
    ones = t.ones(without(shape, axes))
    axis = None if x.axis is None else axes[x.axis]
    return x.mapped(shape, axis, lambda term: t.product(term, ones, (axes, new, every)))


def reshape(x: Factored, shape: Shape) -> Factored:
    if x.axis is not None:
        # Pieces stay pieces if an axis of the new shape begins where theirs does.
        before, row = math.prod(x.shape[: x.axis]), math.prod(x.shape[x.axis + 1 :])
        for axis in (a for a in range(len(shape)) if math.prod(shape[:a]) == before):
            new_row = math.prod(shape[axis + 1 :])
            edges = [[t.quotient(n * row, new_row) for n in piece[:2]] for piece in x.pieces]
            if all(type(n) is int for n in itertools.chain([shape[axis]], *edges)):
                out = Factored(shape, axis, [])
                for (start, stop), piece in zip(edges, x.pieces):
                    part = out.shape_of(moved := Piece(start or 0, stop or 0, ()))
                    terms = [t.reshaped(term, part) for term in piece.terms]
                    out.pieces.append(moved._replace(terms=terms))
                return out
    return _along(x, None).mapped(shape, None, lambda term: t.reshaped(term, shape))


def flip(x: Factored, axes: Axes) -> Factored:
    x = _along(x, None) if x.axis in axes else x
    return x.mapped(x.shape, x.axis, lambda term: t.flipped(term, axes))


def _shifted(pieces: Iterator[Piece] | list[Piece], by: Size) -> list[Piece]:
    if type(by) is not int:
        raise Opaque
    return [Piece(a + by, b + by, terms) for a, b, terms in pieces]


def slice(x: Factored, start: Shape, shape: Shape, step: Axes) -> Factored:
    for axis, (a, n) in enumerate(zip(start, shape)):
        smaller = replaced(x.shape, axis, n)
        if axis == x.axis:
            if type(a + n) is not int or type(a) is not int:
                raise Opaque
            x = Factored(smaller, axis, _shifted(x.within(a, a + n), -a))
        elif n != x.shape[axis]:
            x = x.mapped(smaller, x.axis, functools.partial(t.sliced, axis=axis, start=a, count=n))
    if x.axis is not None and [piece[:2] for piece in x.pieces] == [(0, shape[x.axis])]:
        return whole(shape, *x.pieces[0].terms)
    return x


def pad(x: Factored, start: Shape, shape: Shape, step: Axes) -> Factored:
    for axis, (a, n) in enumerate(zip(start, shape)):
        if n != x.shape[axis]:
            if type(n) is not int:
                raise Opaque
            x = Factored(replaced(x.shape, axis, n), axis, _shifted(_along(x, axis).pieces, a))
    return x


def concatenate(*xs: Factored, axis: int) -> Factored:
    pieces, size = [], 0
    for x in xs:
        pieces += _shifted(_along(x, axis).pieces, size)
        size += x.shape[axis]
    return Factored(replaced(xs[0].shape, axis, size), axis, pieces)


def build(x: Factored, type: ArrayType) -> Raw:
    """Computes the array. Terms that may cancel are computed and added in float64."""

    def total(terms: Sequence[Term]) -> Raw:
        dtypes = [accumulator(type.dtype), *(f.value.dtype for term in terms for f in term.factors)]
        widest = max(filter(is_float, dtypes), key=lambda dtype: dtype.itemsize)
        values = [evaluate(r, np.dtype("float64") if r.delicate else widest) for r in terms]
        values.sort(key=lambda value: -value.dtype.itemsize)
        result = functools.reduce(lambda a, b: p.add(a, p.as_dtype(b, a.dtype)), values)
        return p.as_dtype(result, type.dtype)

    if x.axis is None or not x.pieces:
        return total(x.pieces[0].terms) if x.pieces else p.full(x.shape, 0, type.dtype)
    parts, done = [], 0
    for start, stop, terms in [*x.pieces, Piece(x.shape[x.axis], 0, ())]:
        if start > done:
            parts.append(p.full(replaced(x.shape, x.axis, start - done), 0, type.dtype))
        if terms:
            parts.append(total(terms))
        done = stop
    return p.concatenate(*parts, axis=x.axis) if len(parts) > 1 else parts[0]
