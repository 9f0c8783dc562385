"""An array as an unevaluated product of factors, summed over some labels, as in einsum.

Nothing here makes an array larger than a factor. What cannot be said that way raises `Opaque`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import primitives as p
from ...ir import Raw, Shape, Size, Specialize
from ...ir.types import Axes
from ...primitives.contraction import Labels
from ...primitives.rules import replaced


class Opaque(Exception):
    """The result has no factored form."""


class Factor(NamedTuple):
    """An array with one axis for each label; `value` has its elements in any shape.

    With `hot`, the values are indices, and the factor is 1 where that further label equals them and
    0 elsewhere. A scatter-add is a product with such a factor.
    """

    value: Raw
    labels: Axes
    hot: int | None = None
    parts: tuple[Factor, ...] = ()  # what it is the product of, if summing that may have cancelled


class Term(NamedTuple):
    """Each axis runs over a tuple of labels, in row-major order, and all other labels are summed.

    g[b,i,j] = Σ_t x[b,t,i] c[b,t,j] has two factors and the axes (b,), (i,), (j,). Ravelling each
    example's g only regroups them as (b,), (i, j), and summing over an axis only drops it.

    No label has size 1. One that is in no factor is a broadcast.
    """

    factors: tuple[Factor, ...]
    axes: tuple[Axes, ...]
    sizes: dict[int, Size]
    bare: bool = False  # a contraction as the program wrote it, at most moved about
    expanded: bool = False  # comes from multiplying out two sums, which squares any cancellation
    delicate: bool = False  # taken in float64, mostly as it may cancel like a difference's square
    inner: Axes = ()  # the labels that the program sums before the reduction that made this term

    def shape_of(self, labels: Iterable[int]) -> Shape:
        return tuple([self.sizes[k] for k in labels])

    def array(self, factor: Factor) -> Raw:
        return p.reshaped(factor.value, self.shape_of(factor.labels))

    def spread(self, factor: Factor, labels: Sequence[int]) -> Raw:
        """The factor as an array over `labels`, which include its own."""
        own = [k for k in labels if k in factor.labels]
        x = self.array(factor)
        if tuple(own) != factor.labels:
            x = p.transpose(x, axes=tuple(map(factor.labels.index, own)))
        if len(own) == len(labels):
            return x
        return p.broadcast(x, shape=self.shape_of(labels), axes=tuple(map(labels.index, own)))

    def picked(self, axes: Iterable[int]) -> Term:
        """With these axes in this order, and the others summed."""
        return self._replace(axes=tuple([self.axes[a] for a in axes]), inner=self.summed)

    @property
    def summed(self) -> Axes:
        visible = sum(self.axes, ())
        return tuple([k for k in self.sizes if k not in visible])

    @property
    def fresh(self) -> int:
        return max(self.sizes, default=-1) + 1


def ones(shape: Shape) -> Term:
    sizes = {k: n for k, n in enumerate(shape) if n != 1}
    return Term((), tuple((k,) if k in sizes else () for k in range(len(shape))), sizes)


def dense(value: Raw, shape: Shape, axes: Iterable[int]) -> Term:
    """An ordinary array, broadcast so that it lies along `axes` of `shape`."""
    term = ones(shape)
    return term._replace(factors=(Factor(value, tuple(k for k in axes if k in term.sizes)),))


def one_hot(index: Raw, size: Size) -> Term:
    """The indices, with a last axis of the given size."""
    if size == 1:
        return ones((*index.shape, 1))
    term = dense(index, (*index.shape, size), range(len(index.shape)))
    return term._replace(factors=(term.factors[0]._replace(hot=len(index.shape)),))


def quotient(size: Size, divisor: Size) -> Size | None:
    """None unless the division is exact, whatever the symbols stand for."""
    try:
        result = size // divisor
    except Specialize:
        return None
    return result if result * divisor == size else None


def _substituted(term: Term, names: dict[int, Axes], added: dict[int, Size]) -> Term:
    """Replaces labels by tuples of them. `added` has the sizes of those that are new."""

    def renamed(labels: Axes) -> Axes:
        return tuple([new for k in labels for new in names.get(k, (k,))])

    factors = []
    for value, labels, hot, _ in term.factors:
        if hot is not None:
            if len(renamed((hot,))) != 1:
                raise Opaque
            (hot,) = renamed((hot,))
        factors.append(Factor(value, renamed(labels), hot))
    sizes = {k: n for k, n in term.sizes.items() if k not in names} | added
    axes, inner = tuple(map(renamed, term.axes)), renamed(term.inner)
    return term._replace(factors=tuple(factors), axes=axes, sizes=sizes, inner=inner)


def _renumbered(term: Term, order: Iterable[int], first: int = 0) -> Term:
    names = {k: new for new, k in enumerate(dict.fromkeys(order), first)}
    sizes = {new: term.sizes[k] for k, new in names.items()}
    return _substituted(term, {k: (new,) for k, new in names.items()}, sizes)


def canonical(term: Term) -> Term:
    """Numbers the labels and orders the factors so that terms of one structure look alike."""
    visible = sum(term.axes, ())
    place = lambda f: [visible.index(k) if k in visible else -1 for k in f.labels]
    factors = tuple(sorted(term.factors, key=place))
    order = [*visible, *(k for f in factors for k in f.labels), *term.sizes]
    return _renumbered(term._replace(factors=factors), order)


def _unified(term: Term, first: int, second: int) -> Term:
    """Makes two axes of one size run over the same labels, splitting labels where they differ.

    For (a,) of size 6 and (b, c) of sizes 2 and 3, a becomes (b, c). Sizes (6, 4) and (4, 6) have
    no split in common.
    """
    done = 0
    while done < len(term.axes[first]):
        a, b = term.axes[first][done], term.axes[second][done]
        if term.sizes[a] == term.sizes[b]:
            term, done = _substituted(term, {b: (a,)}, {}), done + 1
            continue
        if quotient(term.sizes[a], term.sizes[b]) is None:
            a, b = b, a
        if (rest := quotient(term.sizes[a], term.sizes[b])) is None:
            raise Opaque
        outer, inner = term.fresh, term.fresh + 1
        term = _substituted(term, {a: (outer, inner)}, {outer: term.sizes[b], inner: rest})
    return term


def _beside(x: Term, y: Term) -> Term:
    """The outer product: the axes of both, with no label in common."""
    y = _renumbered(y, y.sizes, x.fresh)
    return Term(x.factors + y.factors, x.axes + y.axes, x.sizes | y.sizes, **_risks(x, y))


def _risks(x: Term, y: Term) -> dict[str, Any]:
    return {"expanded": x.expanded or y.expanded, "delicate": x.delicate or y.delicate}


def product(x: Term, y: Term, labels: Labels | None = None) -> Term:
    """Like `dot`, or elementwise without `labels`. The factors of `y` come last.

    Summed labels stay apart, and shared axes merge: (Σ_t A[t,i]) (Σ_t B[t,i]) = Σ_st A[s,i] B[t,i].
    """
    left, right, out = labels or (tuple(range(len(x.axes))),) * 3
    term = _beside(x, y)
    for axis, k in enumerate(right, len(left)):
        if k in left:
            term = _unified(term, left.index(k), axis)
    return term.picked(map((left + right).index, out))


def reshaped(term: Term, shape: Shape) -> Term:
    """No factor moves. Both shapes, ravelled, are one axis, so their labels can be unified."""
    both, rank = _beside(term, ones(shape)), len(term.axes)
    old, new = both.axes[:rank], both.axes[rank:]
    both = _unified(both._replace(axes=(sum(old, ()), sum(new, ()), *new)), 0, 1)
    return both._replace(axes=both.axes[2:], bare=term.bare)


def times(term: Term, number: float, dtype: np.dtype) -> Term:
    return term._replace(factors=(*term.factors, Factor(np.array(number, dtype), ())), bare=False)


def _along(term: Term, label: int, size: Size, change: Callable[[Raw, int], Raw]) -> Term:
    """Applies `change(array, axis)`, which resizes the label, to each factor that has it."""
    if any(f.hot == label for f in term.factors):
        raise Opaque
    factors = tuple(
        f._replace(value=change(term.array(f), f.labels.index(label))) if label in f.labels else f
        for f in term.factors
    )
    term = term._replace(factors=factors, sizes=term.sizes | {label: size})
    return _substituted(term, {label: ()}, {}) if size == 1 else term


def _in_rows(term: Term, axis: int, *counts: Size) -> list[Size]:
    """Positions on an axis, counted in steps of its first label."""
    row = math.prod(term.shape_of(term.axes[axis][1:]))
    rows = [quotient(n, row) for n in counts]
    if any(n is None for n in rows):
        raise Opaque
    return rows


def sliced(term: Term, axis: int, start: Size, count: Size) -> Term:
    """(Σ_t A[t,i] B[t,j])[2:5, :] = Σ_t A[t,2:5] B[t,j]: each factor with the label is sliced."""
    if count == math.prod(term.shape_of(term.axes[axis])):
        return term
    start, count = _in_rows(term, axis, start, count)
    return _along(term, term.axes[axis][0], count, lambda x, a: p.slice_axis(x, a, start, count))


def padded(term: Term, axis: int, start: Size, size: Size) -> Term:
    """Pads each factor that has the axis's first label. If none has, a mask supplies the zeros."""
    if size == math.prod(term.shape_of(term.axes[axis])):
        return term
    if not term.axes[axis]:
        axes = replaced(term.axes, axis, (term.fresh,))
        term = term._replace(axes=axes, sizes=term.sizes | {term.fresh: 1})
    label = term.axes[axis][0]
    start, size = _in_rows(term, axis, start, size)
    if not any(label in f.labels and f.hot is None for f in term.factors):
        inside = Factor(p.full((term.sizes[label],), 1, np.dtype(bool)), (label,))
        term = term._replace(factors=(*term.factors, inside))

    def pad(x: Raw, a: int) -> Raw:
        rank = len(x.shape)
        corner = replaced((0,) * rank, a, start)
        return p.pad(x, start=corner, shape=replaced(x.shape, a, size), step=(1,) * rank)

    return _along(term, label, size, pad)


def flipped(term: Term, axes: Axes) -> Term:
    """An axis runs backwards when each of its labels does."""
    for label in (k for axis in axes for k in term.axes[axis]):
        term = _along(term, label, term.sizes[label], lambda x, a: p.flip(x, axes=(a,)))
    return term


def _with_condition(term: Term, condition: Term) -> tuple[Term, Factor]:
    """The term, and the one factor of `condition` in its labels."""
    both = product(term, condition)
    return both._replace(factors=both.factors[:-1]), both.factors[-1]


def masked(term: Term, condition: Term) -> Term:
    """Zero where the condition fails. Factors are cleared, since 0 times a NaN in one is NaN.

    where(m[b], x[b,i] c[b,j], 0) = where(m[b], x[b,i], 0) where(m[b], c[b,j], 0)
    """
    term, mask = _with_condition(term, condition)

    def cleared(f: Factor) -> Factor:
        if f.hot is not None or (mask.labels and set(mask.labels).isdisjoint(f.labels)):
            return f
        if not set(mask.labels) <= set(f.labels):
            raise Opaque
        x = term.array(f)
        return Factor(p.select(term.spread(mask, f.labels), x, p.like(x, 0)), f.labels)

    factors = tuple(map(cleared, term.factors))
    untouched = all(a is b for a, b in zip(factors, term.factors))
    return term._replace(factors=(*factors, mask) if untouched else factors)


def rescaled(condition: Term, x: Term, y: Term, dtype: np.dtype) -> Term | None:
    """`select` as one term, if the two differ only in factors as small as the condition.

    where(m[b], s[b] G[b,i], G[b,i]) = where(m[b], s[b], 1) G[b,i], as in clipping.
    """
    cores, scales = [], []
    for branch in x, y:
        term, mask = _with_condition(canonical(branch), condition)
        small = lambda f, mask=mask: f.hot is None and set(f.labels) <= set(mask.labels)
        scale = p.full(term.shape_of(mask.labels), 1, dtype)
        for f in filter(small, term.factors):
            scale = p.mul(scale, p.as_dtype(term.spread(f, mask.labels), dtype))
        cores.append(term._replace(factors=tuple(f for f in term.factors if not small(f))))
        scales.append(scale)
    a, b = cores
    if _structure(a) != _structure(b) or any(
        f.value is not g.value for f, g in zip(a.factors, b.factors)
    ):
        return None
    scale = Factor(p.select(b.array(mask), *scales), mask.labels)
    return a._replace(factors=(*a.factors, scale), **_risks(x, y))


def _structure(term: Term) -> tuple[object, ...]:
    """All but the values of the factors. It compares equal only between `canonical` terms."""
    factors = tuple((f.labels, f.hot, f.value.dtype) for f in term.factors)
    return factors, term.axes, tuple(term.sizes.items())


def stacked(terms: Sequence[Term]) -> list[Term]:
    """The same sum, with bare terms of one structure joined under a new summed label.

    x1[b,i] c1[b,j] + x2[b,i] c2[b,j] = Σ_t x[b,t,i] c[b,t,j], where x stacks x1 and x2.

    A weight that is used n times then costs one n by n Gram matrix, and not n² small products.
    """
    if len(terms) == 1:
        return list(terms)
    groups: dict[object, list[Term]] = {}
    for term in (canonical(t) for t in terms if t.bare):
        groups.setdefault(_structure(term), []).append(term)
    return [*map(_stack, groups.values()), *(t for t in terms if not t.bare)]


def _stack(terms: Sequence[Term]) -> Term:
    first, label = terms[0], terms[0].fresh
    if len(terms) == 1:
        return first
    factors = []
    for alike in zip(*(t.factors for t in terms)):
        value, labels, hot, _ = alike[0]
        if any(f.value is not value for f in alike):
            axis = min(1, len(labels))  # behind what is most likely the batch
            shape = (*first.shape_of(labels[:axis]), 1, *first.shape_of(labels[axis:]))
            value = p.concatenate(*(p.reshaped(f.value, shape) for f in alike), axis=axis)
            labels = (*labels[:axis], label, *labels[axis:])
        factors.append(Factor(value, labels, hot))
    sizes = first.sizes | {label: len(terms)}
    return first._replace(factors=tuple(factors), sizes=sizes, inner=(*first.inner, label))
