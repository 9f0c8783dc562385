"""A Python int or float that `compile` passes at run time.

Arithmetic among such numbers is remembered, and replayed in Python before each call. Anything that
needs the value itself, `isinstance` included, specialises the trace on the arguments behind it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn

from ..errors import EscapedTracerError
from ..ir import Specialize


def _arithmetic(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Number, *other: Any) -> Any:
        if other and type(other[0]) not in (Number, int, float, bool):
            if hasattr(type(other[0]), "_value"):  # a Tensor, whose own method takes over
                return NotImplemented
            if not hasattr(type(other[0]), "is_integer"):  # NumPy's scalars can be replayed too
                self.specialize()
        return self.capture.derive(function, (*other, self) if reflected else (self, *other))

    return method


class Number:
    __slots__ = ("capture", "example", "sources")
    __array_priority__ = 100  # makes NumPy's scalars defer to the reflected operators

    def __init__(self, capture: Any, example: Any, sources: frozenset[Any]) -> None:
        self.capture, self.example, self.sources = capture, example, sources

    def specialize(self, *_: Any, **__: Any) -> NoReturn:
        if not self.capture.trace.alive:
            raise EscapedTracerError(
                f"a number traced by {self.capture.name} was used after it returned; return the "
                "number from the function, or name its argument in static_argnums"
            )
        raise Specialize(self.sources)

    __class__ = property(specialize)  # type: ignore[assignment]
    __bool__ = __int__ = __float__ = __complex__ = __index__ = __hash__ = specialize
    __round__ = __trunc__ = __floor__ = __ceil__ = __divmod__ = __rdivmod__ = specialize
    __repr__ = __format__ = __array__ = __reduce_ex__ = specialize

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
    __neg__, __pos__ = _arithmetic(operator.neg), _arithmetic(operator.pos)
    __abs__ = _arithmetic(operator.abs)
    __eq__, __ne__ = _arithmetic(operator.eq), _arithmetic(operator.ne)
    __lt__, __le__ = _arithmetic(operator.lt), _arithmetic(operator.le)
    __gt__, __ge__ = _arithmetic(operator.gt), _arithmetic(operator.ge)
