"""`Tensor`: a handle on a raw value. Its operators and most methods are in their own files."""

from __future__ import annotations

import math
import sys
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..errors import ConcretizationError
from ..ir import ArrayType, Device, Raw, Shape, type_of
from ..ir.types import FLOATS, INTEGERS
from .compat_methods import NablaMLMethods
from .imperative import Imperative
from .methods import Methods
from .operators import Operators
from .scope import Clock

_PRINT_OPTIONS: dict[str, Any] = {
    "precision": 4,
    "suppress_small": True,
    "threshold": 6,
    "edgeitems": 3,
    "max_line_width": 1000,
}


class Tensor(Operators, Methods, NablaMLMethods, Imperative):
    """An n-dimensional array. Its value never changes; `x[i] = v` points it at a new one."""

    __slots__ = ("__weakref__", "_born", "_value")
    __array_priority__ = 100
    _value: Raw
    _born: int

    def __init__(self, data: Any, dtype: Any = None) -> None:
        self._value, self._born = creation.asarray(data, dtype)._value, Clock.now

    @staticmethod
    def from_dlpack(array: Any, *, copy: bool | None = None) -> Tensor:
        """A tensor with the values and dtype of another library's array; see `nb.from_dlpack`."""
        return creation.from_dlpack(array, copy=copy)

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self._value.shape

    @property
    def dtype(self) -> np.dtype:
        """The NumPy dtype of the elements."""
        return self._value.dtype

    @property
    def type(self) -> ArrayType:
        """The shape, dtype and device together."""
        return type_of(self._value)

    @property
    def device(self) -> Device:
        """Where the value lives."""
        return self.type.device

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._value.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._value.shape)

    def to_numpy(self) -> np.ndarray:
        """A copy as a NumPy array. `np.asarray(x)` gives a read-only view instead."""
        return np.array(h.value_of(self, "to_numpy()"), order="C")

    def _scalar(self, use: str) -> Any:
        if self.size != 1:
            raise ValueError(f"{use} needs a tensor with one element, but got shape {self.shape}")
        return h.value_of(self, use).item()

    def item(self) -> Any:
        """The only element, as a Python number. It carries no derivative."""
        return self._scalar("item()")

    def tolist(self) -> Any:
        """The elements, as nested lists of Python numbers."""
        return h.value_of(self, "tolist()").tolist()

    def __bool__(self) -> bool:
        return bool(self._scalar("a Python `if` or bool()"))

    def __float__(self) -> float:
        value = self._scalar("float()")
        if self.dtype in FLOATS and h.is_traced(self):
            raise ConcretizationError(
                "float() of this tensor would lose its derivative. In place of a function of "
                "`math`, call nabla.numpy's; if the value is all you need, use x.item()."
            )
        return float(value)

    def __int__(self) -> int:
        return int(self._scalar("int()"))

    def __index__(self) -> int:
        if self.dtype not in INTEGERS or self.shape:
            raise TypeError(f"only an integer scalar can be an index or a size, not {self.type}")
        return self._scalar("a Python index or size")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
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

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """Exports a copy, since not every library honours a read-only flag, unless `copy=False`."""
        array = self.__array__(copy=copy is not False)
        return array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0  # the export is always in host memory

    def __reduce__(self) -> tuple[Any, ...]:
        state = (None, {"requires_grad": True}) if self.requires_grad else None
        return Tensor, (self.to_numpy(),), state

    def __copy__(self) -> Tensor:
        return h.wrap(h.unwrap(self))

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().requires_grad_() if self.requires_grad else self.__copy__()

    def __repr__(self) -> str:
        try:
            array = h.printable(h.value_of(self, "repr()"))
        except (ConcretizationError, RuntimeError):
            return f"Tensor(traced : {self.type})"
        text = f"{np.array2string(array, **_PRINT_OPTIONS)} : {self.type}"
        return f"Tensor(\n{textwrap.indent(text, '  ')}\n)" if "\n" in text else f"Tensor({text})"

    def __format__(self, spec: str) -> str:
        return format(self._scalar(f"the format {spec!r}"), spec) if spec else repr(self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar tensor has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> Tensor:
        return indexing.get(self, key)

    def __setitem__(self, key: Any, values: Any) -> None:
        h.assign(self, h.unwrap(indexing.updated(self, key, values, "set")))

    @property
    def at(self) -> indexing.At:
        """`x.at[key].set(v)`, `.add(v)` and so on: updates that return a new tensor."""
        return indexing.At(self)

    def __contains__(self, item: Any) -> bool:
        return bool((self == item).any())

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self._scalar("round()")) if ndigits is None else self.round(ndigits)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        if api_version not in (None, "2021.12", "2022.12", "2023.12", "2024.12"):
            raise ValueError(f"nabla.numpy follows the array API up to 2024.12, not {api_version}")
        return sys.modules["nabla.numpy"]


# These import this module in turn, and so come after the class that they need.
from . import creation, indexing  # noqa: E402
from . import handle as h  # noqa: E402
