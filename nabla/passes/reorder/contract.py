"""Evaluates a Term, two factors at a time, in the order that costs least."""

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from ... import primitives as p
from ...ir import Raw
from ...ir.types import Axes
from ..cost import estimate, kernel_cost
from .terms import Factor, Opaque, Term, canonical

MAX_FACTORS = 7  # the search for an order takes 3 ** n steps


def evaluate(term: Term, dtype: np.dtype) -> tuple[Raw, Term]:
    """The array that the term stands for, computed in `dtype`, and the term's *tail*.

    The tail is the same term, with the factors as they were just before an inner label was summed.
    That of Σ_stij x[s,i] c[s,j] x[t,i] c[t,j] is Σ_st X[s,t] C[s,t], with two Gram matrices. Their
    sizes bound the rounding error, which the size of the result does not.
    """
    term, scattered = _resolve_indices(canonical(term))
    out = sum(term.axes, ())
    if scattered is None:
        product = _contract(term, out, dtype)
        result, tail = term.spread(product, out), _parts(product)
    else:  # out[n] = Σ_m [index[m] = n] updates[m], where the updates are the other factors
        lead, moving, rest = _roles(scattered, out)
        index = _flat_index(term, scattered, lead, moving)
        product = _contract(term, (*lead, *moving, *rest), dtype, scattered.hot)
        updates = term.spread(product, (*lead, *moving, *rest))
        updates = p.reshaped(updates, index.shape + term.shape_of(rest))
        made: Any = (*lead, scattered.hot, *rest)
        total = p.scatter(p.full(term.shape_of(made), 0, dtype), index, updates, op="add")
        result, tail = term.spread(Factor(total, made), out), (*_parts(product), scattered)
    left = set(out).union(*(f.labels for f in tail))
    sizes = {k: n for k, n in term.sizes.items() if k in left}
    shape = [math.prod(term.shape_of(labels)) for labels in term.axes]
    return p.reshaped(result, shape), Term(tail, term.axes, sizes)


def _parts(factor: Factor) -> tuple[Factor, ...]:
    return factor.parts or (factor,)


def _made(term: Term, value: Raw, labels: Axes, *operands: Factor) -> Factor:
    """The result of a step, which remembers its operands once an inner label has been summed."""
    cancels = any(k in term.inner and k not in labels for f in operands for k in f.labels)
    if cancels or any(f.parts for f in operands):
        return Factor(value, labels, parts=sum(map(_parts, operands), ()))
    return Factor(value, labels)


def _roles(index: Factor, labels: Axes) -> tuple[Axes, Axes, Axes]:
    """The labels that an index shares with an array, those of its own, and the array's own."""
    return (
        tuple(k for k in index.labels if k in labels),
        tuple(k for k in index.labels if k not in labels),
        tuple(k for k in labels if k not in index.labels and k != index.hot),
    )


def _flat_index(term: Term, index: Factor, lead: Axes, moving: Axes) -> Raw:
    shape = (*term.shape_of(lead), math.prod(term.shape_of(moving)))
    return p.reshaped(term.spread(index, lead + moving), shape)


def _looked_up(term: Term, factor: Factor, index: Factor) -> Factor:
    """The factor, with the label that `index` fixes replaced by the index.

    Σ_n [i[s] = n] A[n] = A[i[s]] is a gather, and Σ_n [i[s] = n] [j[t] = n] = [i[s] = j[t]] is the
    Gram matrix of an embedding.
    """
    if factor.hot == index.hot:
        labels = tuple(dict.fromkeys(index.labels + factor.labels))
        return Factor(p.eq(term.spread(index, labels), term.spread(factor, labels)), labels)
    if index.hot is None or index.hot not in factor.labels:
        return factor
    lead, moving, rest = _roles(index, factor.labels)
    table = term.spread(factor, (*lead, index.hot, *rest))
    rows = p.gather(table, _flat_index(term, index, lead, moving))
    return Factor(rows, lead + moving + rest, factor.hot)


def _resolve_indices(term: Term) -> tuple[Term, Factor | None]:
    """Turns one-hot factors into gathers and comparisons. One may be left over, to scatter by."""
    scattered = None
    while index := next((f for f in term.factors if f.hot is not None), None):
        # A label that is an axis of the result cannot be summed away, and takes the scatter.
        visible = any(index.hot in labels for labels in term.axes)
        circular = any(f.hot in f.labels for f in term.factors)
        if circular or (scattered and (visible or index.hot in scattered.labels)):
            raise Opaque
        factors = tuple(_looked_up(term, f, index) for f in term.factors if f is not index)
        scattered = index if visible else scattered
        sizes = {k: n for k, n in term.sizes.items() if visible or k != index.hot}
        term = term._replace(factors=factors, sizes=sizes)
    return term, scattered


def _contract(term: Term, out: Axes, dtype: np.dtype, ignored: int | None = None) -> Factor:
    """The product of the factors over the labels `out`, summed over all others but `ignored`."""
    factors = [Factor(p.as_dtype(f.value, dtype), f.labels) for f in term.factors]
    used = {ignored, *out}.union(*(f.labels for f in factors))
    repeats = math.prod(n for k, n in term.sizes.items() if k not in used)  # Σ_k A = n A
    if repeats != 1 or not factors:
        factors.append(Factor(p.as_dtype(p.size_value(repeats), dtype), ()))

    def needed(others: Sequence[Factor]) -> set[int]:
        return set(out).union(*(f.labels for f in others))

    # Factors with the same labels are multiplied first, which costs little and shortens the search.
    distinct: list[Factor] = []
    for i, factor in enumerate(factors):
        twin = next((f for f in distinct if set(f.labels) == set(factor.labels)), None)
        distinct = [f for f in distinct if f is not twin]
        keep = needed(distinct + factors[i + 1 :])
        distinct.append(_pair(term, twin, factor, keep) if twin else _summed(term, factor, keep))
    if len(distinct) > MAX_FACTORS:
        raise Opaque
    sizes = tuple((k, estimate(n)) for k, n in term.sizes.items())
    waiting = {1 << i: f for i, f in enumerate(distinct)}
    for a, b in _cheapest_order(tuple(f.labels for f in distinct), out, sizes):
        x, y = waiting.pop(a), waiting.pop(b)
        waiting[a | b] = _pair(term, x, y, needed([*waiting.values()]), () if waiting else out)
    (result,) = waiting.values()
    return _summed(term, result, out)


def _summed(term: Term, factor: Factor, keep: Collection[int]) -> Factor:
    axes = tuple(a for a, k in enumerate(factor.labels) if k not in keep)
    if not axes:
        return factor
    labels = tuple(k for k in factor.labels if k in keep)
    return _made(term, p.reduce_sum(term.array(factor), axes=axes), labels, factor)


def _pair(term: Term, x: Factor, y: Factor, keep: set[int], order: Axes = ()) -> Factor:
    """The product of two factors, summed over the labels that are not in `keep`."""
    x, y = _summed(term, x, keep.union(y.labels)), _summed(term, y, keep.union(x.labels))
    for big, small in (x, y), (y, x):
        if set(small.labels) <= set(big.labels) <= keep:
            value = p.mul(term.array(big), term.spread(small, big.labels))
            return _made(term, value, big.labels, x, y)
    every = (*order, *(k for k in x.labels if k in y.labels), *x.labels, *y.labels)
    out = tuple(k for k in dict.fromkeys(every) if k in keep and k in x.labels + y.labels)
    # Labels are numbered afresh, so that equal contractions from different terms are shared.
    names = list(dict.fromkeys(x.labels + y.labels))
    labels = tuple(tuple(map(names.index, group)) for group in (x.labels, y.labels, out))
    return _made(term, p.dot(term.array(x), term.array(y), labels=labels), out, x, y)


def _splits(subset: int) -> Iterator[tuple[int, int]]:
    """Each way to part a bit mask in two, once."""
    part = subset
    while True:
        part = (part - 1) & subset  # the next smaller mask within the subset
        rest = subset ^ part
        if part <= rest:
            return
        yield part, rest


@functools.lru_cache(maxsize=1024)
def _cheapest_order(
    factors: tuple[Axes, ...], out: Axes, sizes: tuple[tuple[int, int], ...]
) -> tuple[tuple[int, int], ...]:
    """Pairs of subsets of the factors, as bit masks, by dynamic programming over all subsets.

    The product of a subset keeps only the labels that the result or another factor has. Its best
    order is that of its cheapest split in two, for which smaller subsets are already known.
    """
    size, everything = dict(sizes), (1 << len(factors)) - 1
    volume = functools.cache(lambda labels: math.prod(size[k] for k in labels))
    held = [
        frozenset(k for i, labels in enumerate(factors) if subset >> i & 1 for k in labels)
        for subset in range(everything + 1)
    ]
    kept = [own & held[everything ^ subset].union(out) for subset, own in enumerate(held)]
    best: dict[int, tuple[int, tuple[tuple[int, int], ...]]] = {}
    for subset in range(1, everything + 1):
        options = []
        for a, b in _splits(subset):
            touched = volume(kept[a]) + volume(kept[b]) + volume(kept[subset])
            cost = best[a][0] + best[b][0] + kernel_cost(volume(kept[a] | kept[b]), touched)
            options.append((cost, (*best[b][1], *best[a][1], (b, a))))
        best[subset] = min(options, default=(0, ()))
    return best[everything][1]
