"""The stand-in for a number that `compile` learns only at run time: an argument, or a dynamic size.

Arithmetic on arguments is remembered, and replayed in Python before each call. Arithmetic on sizes
gives the polynomial that a shape can hold. Anything else that needs the value, such as `if`,
`range` or an f-string, specialises the trace on the arguments or the sizes behind it.

Users meet a size only as a stand-in, so `x.shape[0] == 4` asks whether it is 4 now. The library
reads `x._shape`, whose `Dim`s are equal only if they always are.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn

from ..errors import EscapedTracerError
from ..ir import Dim, Size, Specialize


def stand_in(size: Size) -> Any:
    """A size as users see it."""
    return Number(None, 1, frozenset(size.symbols), size) if type(size) is Dim else size


def size_behind(x: Any) -> Any:
    """Undoes `stand_in`, and leaves anything else as it is."""
    return x.dim if type(x) is Number and x.dim is not None else x


def derive(function: Callable[..., Any], *operands: Any) -> Number:
    """A stand-in for what the function gives for these numbers, of which one is a stand-in."""
    numbers = [x for x in operands if type(x) is Number]
    if sizes := [x.sources for x in numbers if x.dim is not None]:
        raise Specialize(frozenset().union(*sizes))
    return numbers[0].capture.derive(function, operands)


def _on_sizes(function: Callable[..., Any], *sizes: Size) -> Any:
    if function in (operator.eq, operator.ne):
        a, b = sizes
        return (a >= b and a <= b) == (function is operator.eq)
    try:
        return stand_in(function(*sizes))
    except TypeError:  # no polynomial says it
        raise Specialize(name for n in sizes if type(n) is Dim for name in n.symbols) from None


def _arithmetic(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Number, *other: Any) -> Any:
        operands = (*other, self) if reflected else (self, *other)
        if all(type(size_behind(x)) in (int, Dim) for x in operands):
            return _on_sizes(function, *map(size_behind, operands))
        if other and type(other[0]) not in (Number, int, float, bool, complex):
            if hasattr(type(other[0]), "_value"):  # a Tensor, whose own method takes over
                return NotImplemented
            if not hasattr(type(other[0]), "is_integer"):  # NumPy's scalars can be replayed too
                is_equality = function in (operator.eq, operator.ne)
                if is_equality and not hasattr(type(other[0]), "__float__"):
                    return NotImplemented  # no number equals None, a string or a tuple
                self.specialize()
        return derive(function, *operands)

    return method


class Number:
    """`example` has the value's type. A size has no `capture`, since its trace holds it."""

    __slots__ = ("capture", "dim", "example", "sources")
    __array_priority__ = 100  # makes NumPy's scalars defer to the reflected operators

    def __init__(
        self, capture: Any, example: Any, sources: frozenset[Any], dim: Dim | None = None
    ) -> None:
        self.capture, self.example, self.sources, self.dim = capture, example, sources, dim

    def specialize(self, *_: Any, **__: Any) -> NoReturn:
        if self.capture and not self.capture.trace.alive:
            raise EscapedTracerError(
                f"a number traced by {self.capture.name} was used after it returned; return the "
                "number from the function, or name its argument in static_argnums"
            )
        raise Specialize(self.sources)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`. Code that asks about an argument most often goes on to need it."""
        return self.specialize() if self.dim is None else int

    def __bool__(self) -> bool:
        return self.specialize() if self.dim is None else bool(self.dim)

    def __reduce_ex__(self, _: Any) -> Any:
        return self.specialize() if self.dim is None else (stand_in, (self.dim,))

    __int__ = __float__ = __complex__ = __index__ = __hash__ = specialize
    __round__ = __trunc__ = __floor__ = __ceil__ = __divmod__ = __rdivmod__ = specialize
    __repr__ = __format__ = __array__ = specialize

    def __getattr__(self, name: str) -> Any:
        if hasattr(self.example, name):
            self.specialize()
        raise AttributeError(f"{type(self.example).__name__!r} object has no attribute {name!r}")

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(operator.floordiv, True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, True)
    __and__, __rand__ = _arithmetic(operator.and_), _arithmetic(operator.and_, True)
    __or__, __ror__ = _arithmetic(operator.or_), _arithmetic(operator.or_, True)
    __xor__, __rxor__ = _arithmetic(operator.xor), _arithmetic(operator.xor, True)
    __lshift__, __rlshift__ = _arithmetic(operator.lshift), _arithmetic(operator.lshift, True)
    __rshift__, __rrshift__ = _arithmetic(operator.rshift), _arithmetic(operator.rshift, True)
    __neg__, __pos__ = _arithmetic(operator.neg), _arithmetic(operator.pos)
    __abs__, __invert__ = _arithmetic(operator.abs), _arithmetic(operator.invert)
    __eq__, __ne__ = _arithmetic(operator.eq), _arithmetic(operator.ne)
    __lt__, __le__ = _arithmetic(operator.lt), _arithmetic(operator.le)
    __gt__, __ge__ = _arithmetic(operator.gt), _arithmetic(operator.ge)
