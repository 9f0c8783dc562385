"""`einsum`: parses the subscripts, orders the products by cost, and makes each one a `dot`."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Sequence
from typing import Any

from .. import primitives as p
from ..ir import Raw, Shape
from ..ir.types import DTYPES
from ..passes.cost import estimate
from ..primitives.rules import without
from ..tensors import handle as h
from ..tensors.dtypes import DType, as_dtype
from ..tensors.handle import unwrap, wrap
from ..tensors.tensor import Tensor
from .contraction import preferring
from .elementwise import operands
from .shaping import permuted

_SEARCH = re.compile("auto|branch|dp|dynamic|eager|greedy|opportunistic|optimal|random")
MAX_OPERANDS = 128
Labels = tuple[str, ...]
Term = tuple[Raw, Labels]

_TERM = re.compile(r"([^\W\d_]*)(\.\.\.)?([^\W\d_]*)")


def _from_lists(arguments: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """The form `einsum(a, [0, 1], b, [1, 2], [0, 2])` as subscripts and operands."""

    def spelled(labels: Any) -> str:
        fits = lambda k: k is ... or (h.scalar_kind(k) is int and 0 <= k < 10_000)
        if not isinstance(labels, (list, tuple)) or not all(map(fits, labels)):
            raise TypeError(
                "einsum: expected subscripts first, or each operand followed by a list of "
                f"integers below 10000, but got {labels!r:.80}"
            )
        return "".join("..." if k is ... else chr(0x4E00 + k) for k in labels)

    text = ",".join(map(spelled, arguments[1::2]))
    if len(arguments) % 2:
        return f"{text}->{spelled(arguments[-1])}", arguments[:-1:2]
    return text, arguments[::2]


@functools.lru_cache(maxsize=1024)
def _parse(subscripts: str, ranks: tuple[int, ...]) -> tuple[list[Labels], Labels]:
    """Each operand's labels and the result's. The axes under `...` are "1", "2", from the right."""

    def fail(problem: str) -> ValueError:
        return ValueError(f"einsum: in {subscripts!r:.200}, {problem}")

    def expanded(term: str, rank: int, of: str | None) -> Labels:
        if not (match := _TERM.fullmatch(term)):
            raise fail(f"{term!r:.80} is not made of letters and at most one '...'")
        before, dots, after = match.groups()
        spare = rank - len(before + after) if of else rank
        if of and (spare < 0 or (spare and not dots)):
            raise fail(f"{term!r:.80} does not fit {of}, which has {rank} dimensions")
        return (*before, *map(str, range(spare if dots else 0, 0, -1)), *after)

    left, arrow, right = subscripts.replace(" ", "").partition("->")
    if len(terms := left.split(",")) != len(ranks):
        raise fail(f"there are {len(terms)} terms for {len(ranks)} operands")
    inputs = [expanded(*pair, f"operand {i}") for i, pair in enumerate(zip(terms, ranks))]
    used = [k for labels in inputs for k in labels]
    spare = max((int(k) for k in used if k.isdigit()), default=0)
    if not arrow:
        right = "..." + "".join(sorted(k for k in used if k.isalpha() and used.count(k) == 1))
    output = expanded(right, spare, None)
    if spare and "..." not in right:
        raise fail("the operands have axes under '...', so the result needs '...' too")
    if len(set(output)) < len(output):
        raise fail("the result names an axis twice")
    if unknown := [k for k in output if k not in used]:
        raise fail(f"the result has {unknown[0]!r}, which no operand has")
    return inputs, output


def _sizes(subscripts: str, shapes: Sequence[Shape], inputs: Sequence[Labels]) -> dict[str, Any]:
    sizes: dict[str, Any] = {}
    for shape, labels in zip(shapes, inputs):
        own = dict(zip(labels, shape))
        for k, n in zip(labels, shape):
            if sizes.setdefault(k, n) == 1:
                sizes[k] = n
            if not h.same_size(n, own[k]) or (n != 1 and not h.same_size(n, sizes[k])):
                raise ValueError(
                    f"einsum: in {subscripts!r:.200}, the shapes {list(shapes)} disagree on the "
                    f"size of {'...' if k.isdigit() else k!r}"
                )
    return sizes


def diagonal_of(x: Raw, first: int, second: int, offset: int = 0) -> Raw:
    """The diagonal of two axes, as a last axis: a strided slice of the two merged."""
    rows, columns = x.shape[first], x.shape[second]
    rest = without(range(len(x.shape)), [first, second])
    count = max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    x = p.reshape(
        permuted(x, [*rest, first, second]), shape=(*(x.shape[a] for a in rest), rows * columns)
    )
    start = 0 if count == 0 else offset if offset >= 0 else -offset * columns
    return p.slice_axis(x, len(rest), start, count, int(columns + 1))


def _tidied(x: Raw, labels: Labels, sizes: dict[str, Any]) -> Term:
    """Drops the axes that would be broadcast, and takes the diagonals of repeated labels."""
    labels = tuple(k for k, n in zip(labels, x.shape) if n == sizes[k])
    x = p.reshaped(x, [sizes[k] for k in labels])
    while repeated := [k for k in labels if labels.count(k) > 1]:
        first = labels.index(repeated[0])
        second = labels.index(repeated[0], first + 1)
        x, labels = diagonal_of(x, first, second), (*without(labels, [first, second]), repeated[0])
    return x, labels


def _summed(term: Term, needed: Collection[str]) -> Term:
    x, labels = term
    axes = tuple([a for a, k in enumerate(labels) if k not in needed])
    return (p.reduce_sum(x, axes=axes), without(labels, axes)) if axes else term


def _product(left: Term, right: Term, needed: Labels, final: bool) -> Term:
    a, first = _summed(left, needed + right[1])
    b, second = _summed(right, needed + first)
    shared = tuple(k for k in first if k in second)
    names = list(dict.fromkeys(shared + first + second))
    out = needed if final else tuple(k for k in names if k in needed)
    labels = tuple(tuple(map(names.index, group)) for group in (first, second, out))
    return p.dot(a, b, labels=labels), out


@functools.lru_cache(maxsize=1024)
def _order(inputs: tuple[Labels, ...], output: Labels, sizes: tuple[Any, ...]) -> Any:
    from opt_einsum import paths  # takes a while, and few programs multiply three operands

    costs = {k: max(estimate(n), 1) for k, n in sizes}
    search = paths.auto if len(inputs) <= 8 else paths.greedy  # the first is exponential
    return search([frozenset(labels) for labels in inputs], frozenset(output), costs)


def _given_order(path: Any, count: int) -> list[tuple[int, ...]]:
    """Each step takes operands by position from a list, and puts their product at its end."""
    steps = [step for step in path if step != "einsum_path"] if type(path) in (list, tuple) else []
    for step in steps:
        if type(step) not in (list, tuple) or len({*step} & {*range(count)}) < max(len(step), 1):
            break
        count -= len(step) - 1
    else:
        if steps and count == 1:
            return steps
    raise ValueError(
        "einsum: optimize must be a bool, a search such as 'optimal', or a path that joins all "
        f"operands, such as [(1, 2), (0, 1)], but is {path!r:.80}"
    )


def einsum(
    *arguments: Any,
    optimize: Any = True,
    dtype: Any = None,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Tensor:
    """A sum of products, as in `einsum("bij,bjk->bik", a, b)`, of up to 128 operands.

    The cheapest order of the products is sought, whichever search `optimize` names. With False it
    goes left to right, and with a path, as from `np.einsum_path`, in that order. `precision` and
    `preferred_element_type` are as for `matmul`.
    """
    if arguments and issubclass(type(arguments[0]), str):
        subscripts, tensors = arguments[0], arguments[1:]
    else:
        subscripts, tensors = _from_lists(arguments)  # type: ignore[assignment]
    if not 1 <= len(tensors) <= MAX_OPERANDS:
        raise ValueError(f"einsum: takes 1 to {MAX_OPERANDS} operands, but got {len(tensors)}")
    if preferred_element_type is not None:
        product = lambda *xs: einsum(subscripts, *xs, optimize=optimize, dtype=dtype)
        return preferring("einsum", preferred_element_type, product, *tensors)
    if dtype is None:
        values = operands("einsum", DTYPES, *tensors)
    else:
        values = [unwrap(x, as_dtype(dtype, "einsum")) for x in tensors]
    dtype, shapes = values[0].dtype, [v.shape for v in values]
    if dtype == DType.bool:
        values = [p.convert(v, dtype=DType.int64) for v in values]
    inputs, output = _parse(subscripts, tuple(map(len, shapes)))
    sizes = _sizes(subscripts, shapes, inputs)
    terms = [_tidied(v, labels, sizes) for v, labels in zip(values, inputs)]
    steps = [tuple(range(len(terms)))]
    if not (optimize in (None, False, True) or (type(optimize) is str and _SEARCH.match(optimize))):
        steps = _given_order(optimize, len(terms))
    elif len(terms) > 2 and optimize is not False:
        steps = _order(tuple(labels for _, labels in terms), output, tuple(sizes.items()))
    for step in steps:
        result, *group = [terms.pop(i) for i in sorted(step, reverse=True)][::-1]
        while group:
            term = group.pop(0)
            needed = output + tuple(k for _, labels in terms + group for k in labels)
            result = _product(result, term, needed, final=not terms and not group)
        terms.append(result)
    out, labels = _summed(terms[0], output)
    return wrap(p.as_dtype(permuted(out, [labels.index(k) for k in output]), dtype))
