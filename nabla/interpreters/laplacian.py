"""The forward Laplacian: each value carries its slope along every direction, and its Laplacian.

For y = f(x), with J the slopes of x,

    Δy = f'(x) Δx + Σ_d f''(x)[J_d, J_d]

so the second derivatives are summed over the directions at every step, and never stored for each.
No primitive has a rule for this: both terms come from its JVP and batch rules.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ..ir import ArrayType, Raw, is_inexact, type_of
from .batch import Axis, batch
from .core import Op, Trace, Tracer
from .families import add
from .flags import Flags, chosen, cut, merge
from .jvp import jvp, no_rule
from .stage import FlatFunction, stage


class Directions(Protocol):
    """The axis of the slopes, and the few array operations over it."""

    axis: Axis

    def first(self, x: Raw) -> Raw: ...

    def total(self, x: Raw) -> Raw: ...

    def inner(self, a: Raw, b: Raw) -> Raw:
        """`total(a * b)`."""

    def share(self, x: Raw) -> Raw:
        """`x` divided by the number of directions."""

    def ones(self, x: Raw) -> Raw: ...


class LaplacianTracer(Tracer):
    __slots__ = ("laplacian", "primal", "slopes")

    def __init__(self, trace: Trace, primal: Raw, slopes: Raw, laplacian: Raw | None) -> None:
        self.trace, self.primal, self.slopes, self.laplacian = trace, primal, slopes, laplacian
        self.shape, self.dtype = primal.shape, primal.dtype

    @property
    def type(self) -> ArrayType:
        return type_of(self.primal)

    def concrete(self, use: str) -> Raw:
        return self.primal


def _second(fun: FlatFunction, xs: Sequence[Raw], a: Sequence[Any], b: Sequence[Any]) -> Raw | None:
    """f''(x)[a, b], for a function with one result."""

    def slope(*xs: Raw) -> list[Raw]:
        return [t for t in jvp(fun, xs, a)[1] if t is not None]

    return next(iter(jvp(slope, xs, b)[1]), None)


@functools.lru_cache(maxsize=4096)
def _is_curved(
    primitive: Op, types: tuple[ArrayType, ...], a: Flags, b: Flags, params: Any
) -> bool:
    """Whether a second derivative is more than a symbolic zero. It is only staged, not computed."""

    def second(*xs: Raw) -> list[Raw]:
        along = ([x if flag else None for x, flag in zip(xs, flags)] for flags in (a, b))
        out = _second(lambda *xs: [primitive(*xs, **dict(params))], xs, *along)
        return [] if out is None else [out]

    return bool(stage(second, types, "laplacian")[0].outputs)


def _sum(terms: Sequence[Raw | None]) -> Raw | None:
    present = [x for x in terms if x is not None]
    return functools.reduce(add, present) if present else None


class LaplacianTrace(Trace):
    def __init__(self, directions: Directions, name: str) -> None:
        super().__init__(name)
        self.directions = directions

    def pack(self, primal: Raw, slopes: Raw | None, laplacian: Raw | None = None) -> Raw:
        return primal if slopes is None else LaplacianTracer(self, primal, slopes, laplacian)

    def unpack(self, values: Sequence[Raw]) -> list[list[Any]]:
        """The primals, the slopes and the Laplacians; None stands for zero."""
        rows = [
            (x.primal, x.slopes, x.laplacian) if self.owns(x) else (x, None, None) for x in values
        ]
        return [[row[k] for row in rows] for k in range(3)]

    def along_each(self, fun: Callable[[list[Any]], Sequence[Any]], slopes: list[Any]) -> list[Any]:
        """Maps `fun` over the directions; None passes through."""
        given = [x is not None for x in slopes]
        made: list[bool] = []

        def lane(*vs: Raw) -> list[Raw]:
            results = fun(merge(given, vs))
            made.extend(x is not None for x in results)
            return chosen(made, results)

        axis = self.directions.axis
        outs, batched = batch(lane, axis, chosen(given, slopes), [True] * sum(given))
        return merge(made, axis.spread(outs, batched))

    def process(self, primitive: Op, args: Sequence[Raw], params: dict[str, Any]) -> Any:
        if primitive.jvp is None:
            raise no_rule(primitive)
        if "callee" in params:  # a compiled function, whose equations each have a cheaper rule
            return primitive.expand(*args, **params)
        xs, slopes, laplacians = self.unpack(args)
        if primitive.multiple_results:
            return self.nested(lambda *xs: primitive(*xs, **params), xs, slopes, laplacians)
        out = primitive(*xs, **params)
        if not is_inexact(out.dtype):
            return out
        first = lambda tangents: primitive.jvp(out, xs, tangents, **params)
        (new_slopes,) = self.along_each(lambda vs: [first(vs)], slopes)
        if new_slopes is None:
            return out
        carried = first(laplacians) if any(x is not None for x in laplacians) else None
        return self.pack(
            out, new_slopes, _sum([carried, self.curvature(primitive, xs, slopes, params)])
        )

    def curvature(self, primitive: Op, xs: list[Raw], slopes: list[Any], params: Any) -> Raw | None:
        """Σ_d f''(x)[J_d, J_d]."""
        fun = lambda *xs: [primitive(*xs, **params)]
        types, key = tuple(map(type_of, xs)), tuple(params.items())
        varying = tuple(x is not None for x in slopes)
        if not _is_curved(primitive, types, varying, varying, key):
            return None
        if not primitive.elementwise or xs[0].dtype.kind == "c":  # |z| has no one number for f''
            (each,) = self.along_each(lambda vs: [_second(fun, xs, vs, vs)], slopes)
            return self.directions.total(each)
        # Element by element f'' is a number for each pair of operands, so the sum can go first.
        terms, places = [], range(len(xs))
        inner = functools.cache(lambda i, j: self.directions.inner(slopes[i], slopes[j]))
        for i in chosen(varying, places):
            for j in chosen(varying, places):
                a, b = (tuple(k == own for k in places) for own in (i, j))
                if _is_curved(primitive, types, a, b, key):
                    along = (
                        merge(a, [inner(*sorted((i, j)))]),
                        merge(b, [self.directions.ones(xs[j])]),
                    )
                    terms.append(_second(fun, xs, *along))
        return _sum(terms)

    def nested(self, fun: FlatFunction, xs: list[Raw], slopes: Any, laplacians: Any) -> list[Raw]:
        """For loops, branches and custom rules: the JVP of the JVP, which runs their effects once.

        Each direction carries an equal share of the Laplacian that came in.
        """
        shares = [None if x is None else self.directions.share(x) for x in laplacians]
        varying = [x is not None for x in slopes]
        nonzero: list[bool] = []

        def first(*args: Raw) -> list[Raw]:
            outs, douts = jvp(fun, args[: len(xs)], merge(varying, args[len(xs) :]), self.name)
            nonzero.extend(t is not None for t in douts)
            return outs + chosen(nonzero, douts)

        def lane(vs: list[Any]) -> list[Any]:
            args, tangents = xs + chosen(varying, vs), vs + chosen(varying, shares)
            values, second = jvp(first, args, tangents, self.name)
            n = len(nonzero)
            return [*values[:n], *merge(nonzero, values[n:]), *merge(nonzero, second[n:])]

        results = self.along_each(lane, slopes)
        primals, new_slopes, each = cut(results, len(nonzero), len(nonzero))
        totals = [None if x is None else self.directions.total(x) for x in each]
        return list(map(self.pack, map(self.directions.first, primals), new_slopes, totals))
