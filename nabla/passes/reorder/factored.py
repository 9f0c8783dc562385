"""An array as a sum of Terms, in pieces along one axis, and the operations that keep it so.

Pieces are for gradients that lie end to end. Once those of two layers are ravelled into one row,

    g[b, :6] = x[b,i] c[b,j]        g[b, 6:] = y[b,k] d[b,l]

the square of g has one term in each piece. As a sum of two padded terms, it would also have a cross
term that is zero, and n layers would have n² terms.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...ir import Shape, Size
from ...ir.types import Axes, accumulator
from ...primitives.contraction import Labels
from ...primitives.rules import replaced, without
from . import terms as t
from .terms import Opaque, Term

MAX_TERMS = 16  # in one piece of a product


class Piece(NamedTuple):
    start: int
    stop: int
    terms: Sequence[Term]

    @property
    def span(self) -> tuple[int, int]:
        return self.start, self.stop


class Factored(NamedTuple):
    """The sum of the pieces, and zero where there is none.

    Each covers a range of `axis`; without an axis it covers everything, and runs from 0 to 1.
    Pieces are in order and disjoint, except in the result of `add`, until it is `settled`.
    """

    shape: Shape
    axis: int | None
    pieces: list[Piece]

    @property
    def terms(self) -> list[Term]:
        return [term for piece in self.pieces for term in piece.terms]

    @property
    def has_zeros(self) -> bool:
        """Whether some elements are zero because no term reaches them."""
        covered = sum(piece.stop - piece.start for piece in self.pieces)
        indexed = any(f.hot is not None for term in self.terms for f in term.factors)
        return indexed or covered != (1 if self.axis is None else self.shape[self.axis])

    def mapped(self, shape: Shape, axis: int | None, change: Callable[[Term], Term]) -> Factored:
        pieces = [Piece(a, b, [*map(change, terms)]) for a, b, terms in self.pieces]
        return Factored(shape, axis, pieces)

    def cut(self, piece: Piece, start: int, stop: int) -> list[Term]:
        """The terms of a part of a piece."""
        if self.axis is None:
            return list(piece.terms)
        return [t.sliced(x, self.axis, start - piece.start, stop - start) for x in piece.terms]

    def within(self, start: int, stop: int) -> Iterator[Piece]:
        """The pieces that meet a range, cut down to it."""
        first = bisect.bisect_right(self.pieces, start, key=lambda piece: piece.stop)
        last = bisect.bisect_left(self.pieces, stop, key=lambda piece: piece.start)
        for piece in self.pieces[first:last]:
            a, b = max(start, piece.start), min(stop, piece.stop)
            yield Piece(a, b, self.cut(piece, a, b))


def whole(shape: Shape, *terms: Term) -> Factored:
    return Factored(shape, None, [Piece(0, 1, terms)] if terms else [])


def _along(x: Factored, axis: int | None) -> Factored:
    """The same array, in pieces along another axis or in none. Each term is padded with zeros."""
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
    """Cuts pieces that overlap: A on 0:4 and B on 2:6 give A on 0:2, A + B on 2:4 and B on 4:6."""
    edges = sorted({edge for piece in x.pieces for edge in piece.span})
    if len(edges) < 2:
        return x
    cells: list[list[Term]] = [[] for _ in edges[1:]]
    for piece in x.pieces:
        for i in range(bisect.bisect_left(edges, piece.start), len(cells)):
            if edges[i] == piece.stop:
                break
            cells[i] += x.cut(piece, edges[i], edges[i + 1])
            is_crowded = len(x.pieces) > MAX_TERMS and len(cells[i]) > MAX_TERMS
            if is_crowded and piece.span != (edges[i], edges[i + 1]):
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
    """Whether this may be a difference, such as g - mean(g), and not just a weight's uses."""
    return len(terms) > 1 and not all(term.bare for term in terms)


def _is_sum(terms: Sequence[Term]) -> bool:
    return len(terms) > 1 or any(term.summed for term in terms)


def _multiplied(xs: Sequence[Term], ys: Sequence[Term], labels: Labels) -> list[Term]:
    """(Σ xs)(Σ ys) = Σ x y over all pairs."""
    if min(len(xs), len(ys)) > 1 and len(xs) * len(ys) > MAX_TERMS:
        raise Opaque
    terms = [t.product(x, y, labels) for x in xs for y in ys]
    if not (_is_sum(xs) and _is_sum(ys)):
        return terms
    # Inner products of unrelated arrays come close to zero by chance.
    delicate = _may_cancel(xs) or _may_cancel(ys) or not is_matrix_product(labels)
    return [term._replace(expanded=True, delicate=term.delicate or delicate) for term in terms]


def is_matrix_product(labels: Labels) -> bool:
    """Whether each operand gives the result an axis of its own."""
    left, right, _ = map(set, labels)
    return bool(left - right and right - left)


def product(x: Factored, y: Factored, labels: Labels | None = None) -> Factored:
    """Like `dot`, or elementwise without `labels`."""
    left, right, out = labels = labels or (tuple(range(len(x.shape))),) * 3
    shape = tuple((x.shape + y.shape)[(left + right).index(k)] for k in out)
    label = None  # of the axis along which the pieces lie
    if x.axis is not None:
        label = left[x.axis]
    elif y.axis is not None:
        label = right[y.axis]
    x, y = (_along(z, k.index(label) if label in k else None) for z, k in ((x, left), (y, right)))
    pairs: list[tuple[Piece, Sequence[Term], Sequence[Term]]]
    if x.axis is not None and y.axis is not None:  # only where pieces overlap is it not zero
        pairs = [
            (b, x.cut(a, b.start, b.stop), b.terms) for a in x.pieces for b in y.within(*a.span)
        ]
    else:
        pairs = [(b if x.axis is None else a, a.terms, b.terms) for a in x.pieces for b in y.pieces]
    pieces = [Piece(at.start, at.stop, _multiplied(xs, ys, labels)) for at, xs, ys in pairs]
    if label is not None and label in out:
        return Factored(shape, out.index(label), pieces)
    return whole(shape, *(term for piece in pieces for term in piece.terms))


def square(x: Factored, dtype: np.dtype) -> Factored:
    """(A + B)² = A² + B² + 2 A B, which has fewer terms than a `product`."""

    def squared(terms: Sequence[Term]) -> list[Term]:
        if len(terms) ** 2 > MAX_TERMS:
            raise Opaque
        results = [t.product(a, a) for a in terms]
        results += [t.times(t.product(a, b), 2, dtype) for a, b in itertools.combinations(terms, 2)]
        if not _is_sum(terms):
            return results
        delicate = _may_cancel(terms)
        return [r._replace(expanded=True, delicate=r.delicate or delicate) for r in results]

    return x._replace(pieces=[Piece(a, b, squared(terms)) for a, b, terms in x.pieces])


def select(condition: Term, opposite: Term, x: Factored, y: Factored, dtype: np.dtype) -> Factored:
    """Masks the terms of each branch, but keeps one term where the branches only scale it."""
    axis = y.axis if x.axis is None else x.axis
    x, y = _along(x, axis), _along(y, axis)

    def local(mask: Term, piece: Piece) -> Term:
        return mask if axis is None else t.sliced(mask, axis, piece.start, piece.stop - piece.start)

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
    return whole(shape, *(term.picked(axes) for term in x.terms))


def reduce_sum(x: Factored, axes: Axes) -> Factored:
    return picked(x, without(range(len(x.shape)), axes))


def broadcast(x: Factored, shape: Shape, axes: Axes) -> Factored:
    """A product with ones over the new axes, which adds labels and no factor."""
    every = tuple(range(len(shape)))
    new = without(every, axes)
    ones = t.ones(without(shape, axes))
    axis = None if x.axis is None else axes[x.axis]
    return x.mapped(shape, axis, lambda term: t.product(term, ones, (axes, new, every)))


def reshape(x: Factored, shape: Shape) -> Factored:
    """Pieces stay pieces if a new axis begins where theirs does, and they are whole rows of it.

    From (b, 12) to (b, 3, 4), the piece 4:12 becomes 1:3, but the piece 5:12 has to be padded.
    """
    if x.axis is not None:
        before, row = math.prod(x.shape[: x.axis]), math.prod(x.shape[x.axis + 1 :])
        for axis in (a for a in range(len(shape)) if math.prod(shape[:a]) == before):
            new_row = math.prod(shape[axis + 1 :])
            spans: Any = [[t.quotient(n * row, new_row) for n in piece.span] for piece in x.pieces]
            if all(type(n) is int for n in itertools.chain([shape[axis]], *spans)):
                pieces = []
                for (start, stop), piece in zip(spans, x.pieces):
                    part = replaced(shape, axis, stop - start)
                    pieces.append(Piece(start, stop, [t.reshaped(a, part) for a in piece.terms]))
                return Factored(shape, axis, pieces)
    return _along(x, None).mapped(shape, None, lambda term: t.reshaped(term, shape))


def flip(x: Factored, axes: Axes) -> Factored:
    x = _along(x, None) if x.axis in axes else x
    return x.mapped(x.shape, x.axis, lambda term: t.flipped(term, axes))


def _shifted(pieces: Iterator[Piece] | list[Piece], by: Size) -> list[Piece]:
    if type(by) is not int:
        raise Opaque
    return [Piece(a + by, b + by, terms) for a, b, terms in pieces]


def slice(x: Factored, start: Shape, shape: Shape, step: Axes) -> Factored:
    """Picks pieces along their axis, and slices the factors along the others."""
    for axis, (a, n) in enumerate(zip(start, shape)):
        smaller = replaced(x.shape, axis, n)
        if axis == x.axis:
            if type(a + n) is not int or type(a) is not int:
                raise Opaque
            x = Factored(smaller, axis, _shifted(x.within(a, a + n), -a))
        elif n != x.shape[axis]:
            x = x.mapped(smaller, x.axis, functools.partial(t.sliced, axis=axis, start=a, count=n))
    if x.axis is not None and [piece.span for piece in x.pieces] == [(0, shape[x.axis])]:
        return whole(shape, *x.pieces[0].terms)
    return x


def pad(x: Factored, start: Shape, shape: Shape, step: Axes) -> Factored:
    """Only shifts the pieces, since where there is none the array is zero."""
    for axis, (a, n) in enumerate(zip(start, shape)):
        if n != x.shape[axis]:
            if type(n) is not int:
                raise Opaque
            x = Factored(replaced(x.shape, axis, n), axis, _shifted(_along(x, axis).pieces, a))
    return x


def concatenate(*xs: Factored, axis: int) -> Factored:
    """Lays the operands' pieces end to end."""
    pieces, size = [], 0
    for x in xs:
        pieces += _shifted(_along(x, axis).pieces, size)
        size += x.shape[axis]
    return Factored(replaced(xs[0].shape, axis, size), axis, pieces)
