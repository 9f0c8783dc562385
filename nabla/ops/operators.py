"""The operators of `Tensor`. `x += y` makes a new tensor, as `x = x + y` does."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .. import ops

if TYPE_CHECKING:
    from .tensor import Tensor


class Operators:
    __slots__ = ()
    __hash__ = object.__hash__

    def __add__(self, other: Any) -> Tensor:
        return ops.elementwise.add(self, other)

    def __radd__(self, other: Any) -> Tensor:
        return ops.elementwise.add(other, self)

    def __sub__(self, other: Any) -> Tensor:
        return ops.elementwise.subtract(self, other)

    def __rsub__(self, other: Any) -> Tensor:
        return ops.elementwise.subtract(other, self)

    def __mul__(self, other: Any) -> Tensor:
        return ops.elementwise.multiply(self, other)

    def __rmul__(self, other: Any) -> Tensor:
        return ops.elementwise.multiply(other, self)

    def __truediv__(self, other: Any) -> Tensor:
        return ops.elementwise.divide(self, other)

    def __rtruediv__(self, other: Any) -> Tensor:
        return ops.elementwise.divide(other, self)

    def __floordiv__(self, other: Any) -> Tensor:
        return ops.elementwise.floor_divide(self, other)

    def __rfloordiv__(self, other: Any) -> Tensor:
        return ops.elementwise.floor_divide(other, self)

    def __mod__(self, other: Any) -> Tensor:
        return ops.elementwise.remainder(self, other)

    def __rmod__(self, other: Any) -> Tensor:
        return ops.elementwise.remainder(other, self)

    def __pow__(self, other: Any) -> Tensor:
        return ops.elementwise.power(self, other)

    def __rpow__(self, other: Any) -> Tensor:
        return ops.elementwise.power(other, self)

    def __and__(self, other: Any) -> Tensor:
        return ops.elementwise.bitwise_and(self, other)

    def __rand__(self, other: Any) -> Tensor:
        return ops.elementwise.bitwise_and(other, self)

    def __or__(self, other: Any) -> Tensor:
        return ops.elementwise.bitwise_or(self, other)

    def __ror__(self, other: Any) -> Tensor:
        return ops.elementwise.bitwise_or(other, self)

    def __xor__(self, other: Any) -> Tensor:
        return ops.elementwise.bitwise_xor(self, other)

    def __rxor__(self, other: Any) -> Tensor:
        return ops.elementwise.bitwise_xor(other, self)

    def __lshift__(self, other: Any) -> Tensor:
        return ops.elementwise.left_shift(self, other)

    def __rlshift__(self, other: Any) -> Tensor:
        return ops.elementwise.left_shift(other, self)

    def __rshift__(self, other: Any) -> Tensor:
        return ops.elementwise.right_shift(self, other)

    def __rrshift__(self, other: Any) -> Tensor:
        return ops.elementwise.right_shift(other, self)

    def __divmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return ops.special.divmod(self, other)

    def __rdivmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return ops.special.divmod(other, self)

    def __matmul__(self, other: Any) -> Tensor:
        return ops.contraction.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Tensor:
        return ops.contraction.matmul(other, self)

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return (
            ops.elementwise.equal(self, other)
            if ops.handle.is_array_like(other)
            else NotImplemented
        )

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        return (
            ops.elementwise.not_equal(self, other)
            if ops.handle.is_array_like(other)
            else NotImplemented
        )

    def __lt__(self, other: Any) -> Tensor:
        return ops.elementwise.less(self, other)

    def __le__(self, other: Any) -> Tensor:
        return ops.elementwise.less_equal(self, other)

    def __gt__(self, other: Any) -> Tensor:
        return ops.elementwise.greater(self, other)

    def __ge__(self, other: Any) -> Tensor:
        return ops.elementwise.greater_equal(self, other)

    def __neg__(self) -> Tensor:
        return ops.elementwise.negative(self)

    def __pos__(self) -> Tensor:
        return ops.elementwise.positive(self)

    def __abs__(self) -> Tensor:
        return ops.elementwise.abs(self)

    def __invert__(self) -> Tensor:
        return ops.elementwise.invert(self)
