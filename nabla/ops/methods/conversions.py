"""How a `Tensor` meets Python: making one, indexing it, and turning it into something else."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...errors import ConcretizationError
from ...interpreters.record import Recorded
from ...ir.types import INEXACT, INTEGERS, refuse_complex
from ...tensors import dlpack
from ...tensors import handle as h
from ...tensors.scope import Clock
from ...tensors.tensor import Tensor, extends_tensor
from .. import creation
from ..indexing import access
from ..printing import as_text


@extends_tensor
class Conversions:
    def __init__(self: Any, data: Any, dtype: Any = None) -> None:
        self._value, self._born = creation.asarray(data, dtype)._value, Clock.now
        self._leaf = None

    @staticmethod
    def from_dlpack(array: Any, *, copy: bool | None = None) -> Tensor:
        """A tensor with the values and dtype of another library's array; see `nb.from_dlpack`."""
        return creation.from_dlpack(array, copy=copy)

    def to_numpy(self: Any) -> np.ndarray:
        """A copy as a NumPy array. `np.asarray(x)` gives a read-only view instead."""
        return np.array(h.value_of(self, "to_numpy()"), order="C")

    def _scalar(self: Any, use: str) -> Any:
        if self._size != 1:
            raise ValueError(f"{use} needs a tensor with one element, but got shape {self.shape}")
        return h.value_of(self, use).item()

    def item(self: Any) -> Any:
        """The only element, as a Python number. It carries no derivative."""
        return self._scalar("item()")

    def tolist(self: Any) -> Any:
        """The elements, as nested lists of Python numbers."""
        return h.value_of(self, "tolist()").tolist()

    def __bool__(self: Any) -> bool:
        return bool(self._scalar("a Python `if` or bool()"))

    def _number(self: Any, use: str) -> Any:
        value = self._scalar(use)
        if self.dtype in INEXACT and h.is_traced(self):
            raise ConcretizationError(
                f"{use} of this tensor would lose its derivative. In place of a function of "
                "`math`, call nabla.numpy's; if the value is all you need, use x.item()."
            )
        return value

    def __float__(self: Any) -> float:
        if type(value := self._number("float()")) is complex:
            refuse_complex("float()", self.dtype)
        return float(value)

    def __complex__(self: Any) -> complex:
        return complex(self._number("complex()"))

    def __int__(self: Any) -> int:
        return int(self._scalar("int()"))

    def __index__(self: Any) -> int:
        if self.dtype not in INTEGERS or self._shape:
            raise TypeError(f"only an integer scalar can be an index or a size, not {self.type}")
        return self._scalar("a Python index or size")

    def __array__(self: Any, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if h.is_traced(self):
            try:
                h.value_of(self, "conversion to NumPy")
            except ConcretizationError as error:
                hint = "In place of a NumPy function, call the one of the same name in nabla.numpy."
                raise ConcretizationError(f"{error} {hint}") from None
            raise ConcretizationError(
                "converting this tensor to NumPy would lose its derivative. Call the function of "
                "the same name in nabla.numpy, or nb.stop_gradient(x) if the value is all you need."
            )
        view = h.value_of(self, "conversion to NumPy").view()
        view.flags.writeable = False
        return np.array(view, dtype, copy=copy)

    def __dlpack__(self: Any, *, copy: bool | None = None, **options: Any) -> Any:
        """Exports a copy, since not every library honours a read-only flag, unless `copy=False`."""
        array = self.__array__(copy=False if copy is False else None)
        if copy is not False:
            array = array.copy()  # in C order: JAX 0.6 misreads 16-bit elements in any other
        return dlpack.exported(array, **options)

    def __dlpack_device__(self: Any) -> tuple[int, int]:
        return dlpack.HOST, 0  # the export is always in host memory

    def __reduce__(self: Any) -> tuple[Any, ...]:
        state = (None, {"requires_grad": True}) if self.requires_grad else None
        return Tensor, (self.to_numpy(),), state

    def __copy__(self: Any) -> Tensor:
        return h.wrap(h.unwrap(self))

    def __deepcopy__(self: Any, memo: Any) -> Tensor:
        is_recorded = type(self._value) is Recorded
        return self.detach().requires_grad_() if is_recorded else self.__copy__()

    def __repr__(self: Any) -> str:
        try:
            array = h.printable(h.value_of(self, "repr()"))
        except (ConcretizationError, RuntimeError):
            return f"Tensor(traced : {self._type})"
        text = f"{as_text(array)} : {self._type}"
        return f"Tensor(\n{textwrap.indent(text, '  ')}\n)" if "\n" in text else f"Tensor({text})"

    def __format__(self: Any, spec: str) -> str:
        return format(self._scalar(f"the format {spec!r}"), spec) if spec else repr(self)

    def __len__(self: Any) -> int:
        if not self._shape:
            raise TypeError("a scalar tensor has no length")
        return int(self._shape[0])

    def __iter__(self: Any) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self: Any, key: Any) -> Tensor:
        return access.get(self, key)

    def __setitem__(self: Any, key: Any, values: Any) -> None:
        h.assign(self, h.unwrap(access.updated(self, key, values, "set")))

    @property
    def at(self: Any) -> access.At:
        """`x.at[key].set(v)`, `.add(v)` and so on: updates that return a new tensor."""
        return access.At(self)

    def __contains__(self: Any, item: Any) -> bool:
        return bool((self == item).any())

    def __round__(self: Any, ndigits: int | None = None) -> Any:
        return round(self._scalar("round()")) if ndigits is None else self.round(ndigits)
