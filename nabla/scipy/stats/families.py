"""What the distributions of one variable share: their arguments, support and complements.

A distribution gives its formulas for the standard variable z, inside the support. Outside it the
density is 0, and parameters that are out of range give NaN, as in SciPy.
"""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ... import numpy as xp
from ...tensors.handle import ArrayLike
from ...tensors.tensor import Tensor
from ...tracebacks import entry_point
from ..operands import bound, widened

Formula = Callable[..., Any]  # (z, *shapes) -> Tensor


@functools.cache
def _signature(names: str) -> inspect.Signature:
    kind, defaults = inspect.Parameter.POSITIONAL_OR_KEYWORD, {"loc": 0, "scale": 1}
    default = lambda name: defaults.get(name, inspect.Parameter.empty)
    return inspect.Signature(
        [inspect.Parameter(n, kind, default=default(n)) for n in names.split()]
    )


@dataclass(frozen=True, eq=False, repr=False)
class Family:
    name: str
    shapes: str  # the names of its parameters before `loc`
    log_density: Formula
    support: Formula | tuple[float, float] = (-math.inf, math.inf)  # (*shapes) -> the ends
    valid: Formula | None = None  # (*shapes) -> bools; by default all must be positive
    below: Formula | None = None
    above: Formula | None = None
    log_below: Formula | None = None  # where the logarithm of `below` would underflow
    log_above: Formula | None = None
    quantile: Formula | None = None
    upper_quantile: Formula | None = None
    symmetric: bool = False  # so that what is above z is what is below -z
    cancels: bool = False  # its log density is a small difference of terms like n log(n)

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(self._parameters().split())})"

    def _parameters(self) -> str:
        return f"{self.shapes} loc scale"

    def _apply(self, method: str, formula: Formula, first: str, args: Any, kwargs: Any) -> Tensor:
        """`formula(x, loc, scale, shapes)`, on the arguments of a call."""
        name, count = f"{self.name}.{method}", len(self.shapes.split())
        given = bound(name, _signature(f"{first} {self._parameters()}"), args, kwargs)
        (x, *rest), dtype = widened(name, *given)
        if self.cancels:  # in float32, poisson.logpmf(1e6, 1e6) would be -7 for -7.83
            x, *rest = (v.astype(xp.float64) for v in (x, *rest))
        shapes, loc = rest[:count], rest[count]
        scale: Any = rest[count + 1] if len(rest) > count + 1 else 1
        tests = [self.valid(*shapes)] if self.valid else [s > 0 for s in shapes]
        valid = functools.reduce(operator.and_, tests, scale > 0)
        return xp.where(valid, formula(x, loc, scale, shapes), math.nan).astype(dtype)

    def _ends(self, shapes: list[Tensor]) -> Any:
        return self.support(*shapes) if callable(self.support) else self.support

    def _log_density(self, z: Tensor, shapes: list[Tensor]) -> Tensor:
        low, high = self._ends(shapes)
        outside = (z < low) | (z > high) | xp.isinf(z)
        return xp.where(outside, -math.inf, self.log_density(z, *shapes))

    def _lacks(self, method: str) -> NotImplementedError:
        return NotImplementedError(
            f"{self.name}.{method} is not provided; use SciPy's, through nb.pure_callback if traced"
        )

    def _tail(self, method: str, z: Tensor, shapes: list[Tensor]) -> Tensor:
        """The share below z for "cdf", or above it for "sf"; or the logarithm of either."""
        upper, log = method.endswith("sf"), method.startswith("log")
        if self.symmetric and upper:
            return self._tail(method.replace("sf", "cdf"), -z, shapes)
        share, log_share = (self.above, self.log_above) if upper else (self.below, self.log_below)
        if log_share and (log or not share):
            return log_share(z, *shapes) if log else xp.exp(log_share(z, *shapes))
        if not share:
            raise self._lacks(method)
        if not log:
            return share(z, *shapes)
        z, *shapes = (x.astype(xp.float64) for x in (z, *shapes))  # where it underflows later
        out, rest = share(z, *shapes), self._tail("cdf" if upper else "sf", z, shapes)
        return xp.where(out < 0.5, xp.log(out), xp.log1p(-rest))

    def _beyond(self, z: Tensor, shapes: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """The point for the formulas, and whether nothing is below it, or nothing above."""
        low, high = self._ends(shapes)
        return z, z <= low, z >= high

    def _share(self, method: str, first: str, args: Any, kwargs: Any) -> Tensor:
        ends = [-math.inf, 0.0] if method.startswith("log") else [0.0, 1.0]
        start, end = reversed(ends) if method.endswith("sf") else ends

        def formula(x: Tensor, loc: Tensor, scale: Tensor, shapes: list[Tensor]) -> Tensor:
            z, before, after = self._beyond((x - loc) / scale, shapes)
            return xp.where(before, start, xp.where(after, end, self._tail(method, z, shapes)))

        return self._apply(method, formula, first, args, kwargs)

    _variable = "x"

    @entry_point
    def cdf(self, *args: ArrayLike, **kwargs: ArrayLike) -> Tensor:
        """The share of the distribution at or below x."""
        return self._share("cdf", self._variable, args, kwargs)

    @entry_point
    def sf(self, *args: ArrayLike, **kwargs: ArrayLike) -> Tensor:
        """The share above x, which keeps its digits where it is small."""
        return self._share("sf", self._variable, args, kwargs)

    @entry_point
    def logcdf(self, *args: ArrayLike, **kwargs: ArrayLike) -> Tensor:
        """The logarithm of `cdf`."""
        return self._share("logcdf", self._variable, args, kwargs)

    @entry_point
    def logsf(self, *args: ArrayLike, **kwargs: ArrayLike) -> Tensor:
        """The logarithm of `sf`."""
        return self._share("logsf", self._variable, args, kwargs)

    def _inverse(self, method: str, args: Any, kwargs: Any) -> Tensor:
        mirrored = method == "isf" and self.symmetric
        inverse = self.quantile if method == "ppf" or mirrored else self.upper_quantile
        if not inverse:
            raise self._lacks(method)

        def formula(q: Tensor, loc: Tensor, scale: Tensor, shapes: list[Tensor]) -> Tensor:
            z = -inverse(q, *shapes) if mirrored else inverse(q, *shapes)
            return xp.where((q >= 0) & (q <= 1), loc + scale * z, math.nan)

        return self._apply(method, formula, "q", args, kwargs)

    @entry_point
    def ppf(self, *args: ArrayLike, **kwargs: ArrayLike) -> Tensor:
        """The inverse of `cdf`."""
        return self._inverse("ppf", args, kwargs)

    @entry_point
    def isf(self, *args: ArrayLike, **kwargs: ArrayLike) -> Tensor:
        """The inverse of `sf`."""
        return self._inverse("isf", args, kwargs)


class Continuous(Family):
    """Its methods take x, the shape parameters, `loc=0` and `scale=1`, which all broadcast."""

    def _at(self, x: Tensor, loc: Tensor, scale: Tensor, shapes: list[Tensor]) -> Tensor:
        return self._log_density((x - loc) / scale, shapes) - xp.log(scale)

    @entry_point
    def logpdf(self, *args: ArrayLike, **kwargs: ArrayLike) -> Tensor:
        """The logarithm of the density."""
        return self._apply("logpdf", self._at, "x", args, kwargs)

    @entry_point
    def pdf(self, *args: ArrayLike, **kwargs: ArrayLike) -> Tensor:
        """The density."""
        return self._apply("pdf", lambda *xs: xp.exp(self._at(*xs)), "x", args, kwargs)


class Discrete(Family):
    """Its methods take k, the shape parameters and `loc=0`, which all broadcast."""

    _variable = "k"

    def _parameters(self) -> str:
        return f"{self.shapes} loc"

    def _beyond(self, z: Tensor, shapes: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        low, high = self._ends(shapes)
        return xp.floor(z), z < low, z >= high

    def _at(self, k: Tensor, loc: Tensor, _: Any, shapes: list[Tensor]) -> Tensor:
        return xp.where(xp.floor(k - loc) < k - loc, -math.inf, self._log_density(k - loc, shapes))

    @entry_point
    def logpmf(self, *args: ArrayLike, **kwargs: ArrayLike) -> Tensor:
        """The logarithm of the probability of k."""
        return self._apply("logpmf", self._at, "k", args, kwargs)

    @entry_point
    def pmf(self, *args: ArrayLike, **kwargs: ArrayLike) -> Tensor:
        """The probability of k."""
        return self._apply("pmf", lambda *xs: xp.exp(self._at(*xs)), "k", args, kwargs)
