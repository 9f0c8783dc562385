"""Symbolic dimensions: integer polynomials in named sizes, each of which is at least 1."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from ..errors import ValueRequest

Size = Any  # int | Dim
Monomial = tuple[str, ...]


class Specialize(ValueRequest):
    """Asks `compile` to trace again with the named run-time quantities made static.

    It is no `Exception`, so that the user's own handlers let it through.
    """

    def __init__(self, names: Iterable[Any]) -> None:
        self.names = frozenset(names)
        super().__init__(self.names)

    def __str__(self) -> str:  # seen only if no `compile` is there to catch it
        return (
            f"the dynamic size {', '.join(sorted(map(repr, self.names)))} has no value outside its "
            "compiled function. It left through a side effect; return it from the function instead."
        )


def symbol(name: str) -> Dim:
    return Dim((((name,), 1),))


def polynomial(terms: Iterable[tuple[Monomial, int]]) -> Size:
    """The sum of the terms in normal form, which is an int if no symbol is left."""
    total: dict[Monomial, int] = {}
    for names, factor in terms:
        total[names] = total.get(names, 0) + factor
    kept = tuple(sorted(term for term in total.items() if term[1]))
    return Dim(kept) if any(names for names, _ in kept) else total.get((), 0)


def _terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if type(size) is Dim else (((), int(size)),)


class Dim:
    """A size that is known only at run time. A question it cannot answer specialises the trace."""

    __slots__ = ("terms",)

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms

    @property
    def symbols(self) -> set[str]:
        return {name for names, _ in self.terms for name in names}

    def evaluate(self, sizes: Mapping[str, Any]) -> Any:
        return sum(k * math.prod(sizes[name] for name in names) for names, k in self.terms)

    def _specialize(self, *_: object) -> NoReturn:
        raise Specialize(self.symbols)

    def _foreign(self, other: object) -> Any:
        """Leaves arithmetic with a tensor to the tensor; with anything else it needs the value."""
        return NotImplemented if hasattr(type(other), "__dlpack__") else self._specialize()

    __index__ = __int__ = __float__ = __array__ = __rfloordiv__ = __rmod__ = _specialize
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = _foreign

    def __add__(self, other: Any) -> Size:
        if type(other) not in (int, Dim):
            return self._foreign(other)
        return polynomial(self.terms + _terms(other))

    def __mul__(self, other: Any) -> Size:
        if type(other) not in (int, Dim):
            return self._foreign(other)
        pairs = ((a, b) for a in self.terms for b in _terms(other))
        return polynomial((tuple(sorted(m + n)), j * k) for (m, j), (n, k) in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Any) -> Size:
        return self + -other if type(other) in (int, Dim) else self._foreign(other)

    def __rsub__(self, other: Any) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        if type(other) not in (int, Dim):
            return self._foreign(other)
        (divisors, d), *rest = _terms(other)
        quotient = []
        for names, k in self.terms:
            left = list(names)
            for name in divisors:
                left.remove(name) if name in left else self._specialize()
            if rest or (k % d and names):
                self._specialize()
            quotient.append((tuple(left), k // d))
        return polynomial(quotient)

    def __mod__(self, other: Size) -> Size:
        if type(other) not in (int, Dim):
            return self._foreign(other)
        return self - self // other * other

    def __ge__(self, other: Any) -> bool:
        if type(other) not in (int, Dim):
            return self._foreign(other)
        terms = _terms(self - other)
        at_one = sum(k for _, k in terms)
        if at_one >= 0 and all(k > 0 for names, k in terms if names):
            return True
        if at_one < 0 and all(k < 0 for names, k in terms if names):
            return False
        raise Specialize(name for names, _ in terms for name in names)

    def __gt__(self, other: Any) -> bool:
        return self - 1 >= other if type(other) in (int, Dim) else self._foreign(other)

    def __le__(self, other: Any) -> bool:
        return -self >= -other if type(other) in (int, Dim) else self._foreign(other)

    def __lt__(self, other: Any) -> bool:
        return -self - 1 >= -other if type(other) in (int, Dim) else self._foreign(other)

    def __eq__(self, other: object) -> bool:
        """Whether they are always equal."""
        return type(other) is Dim and self.terms == other.terms

    def __bool__(self) -> bool:
        return self > 0 or self < 0

    def __hash__(self) -> int:
        return hash(self.terms)

    def __reduce__(self) -> tuple[Any, ...]:
        return Dim, (self.terms,)

    def __repr__(self) -> str:
        parts = ("*".join([str(k)] * (k != 1 or not m) + list(m)) for m, k in reversed(self.terms))
        return "+".join(parts).replace("+-", "-")
