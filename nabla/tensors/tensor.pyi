from typing import Any, TypeVar

import numpy as np

from ..compat.methods import NablaMLMethods
from ..interpreters.record import Leaf
from ..ir import ArrayType, Device, Raw, Shape
from ..ops.methods.conversions import Conversions
from ..ops.methods.functions import Methods
from ..ops.methods.operators import Operators
from .tape import Imperative

_T = TypeVar("_T", bound=type)

class Tensor(Conversions, Operators, Methods, NablaMLMethods, Imperative):
    _value: Raw
    _born: int
    _leaf: Leaf | None
    _shape: Shape
    _size: int
    _type: ArrayType
    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> np.dtype: ...
    @property
    def type(self) -> ArrayType: ...
    @property
    def device(self) -> Device: ...
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> int: ...
    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any: ...

def extends_tensor(members: _T) -> _T: ...
