"""nabla-ml's methods of `Tensor`. Its functions are in `functions.py`."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..ops import creation, elementwise, shaping, special
from ..ops.methods.functions import one_or_many
from ..random import keyless
from ..tensors import devices, handle
from ..tensors.tensor import Tensor, extends_tensor
from . import functions


@extends_tensor
class NablaMLMethods:
    """Those that only nabla-ml's tensor has."""

    is_realized = True

    constant = staticmethod(functions.constant)
    full = staticmethod(functions.full)
    zeros = staticmethod(functions.zeros)
    ones = staticmethod(functions.ones)
    arange = staticmethod(functions.arange)
    uniform = staticmethod(keyless.uniform)
    gaussian = staticmethod(keyless.normal)
    normal = staticmethod(keyless.normal)
    from_numpy = staticmethod(creation.from_dlpack)

    @staticmethod
    def to_numpy_all(*tensors: Tensor) -> tuple[np.ndarray, ...]:
        """A NumPy copy of each."""
        return tuple(x.to_numpy() for x in tensors)

    def numpy(self: Any) -> np.ndarray:
        """`to_numpy`."""
        return self.to_numpy()

    def numel(self: Any) -> int:
        """The number of elements."""
        return self.size

    def dim(self: Any) -> int:
        """The number of axes."""
        return self.ndim

    num_elements, rank = numel, property(dim)

    def to(self, target: Any) -> Tensor:
        """This tensor on a device, or in a dtype."""
        if devices.is_device(target):
            return devices.to_device(self, target)
        return creation.astype(self, target)

    def cuda(self, device: Any = 0) -> Tensor:
        """This tensor on a GPU."""
        number = handle.scalar_kind(device) is int
        return devices.to_device(self, devices.Accelerator(device) if number else device)

    def expand(self: Any, *shape: Any) -> Tensor:
        """`broadcast_to`, where -1 keeps a size."""
        sizes = handle.as_shape("expand", one_or_many(shape), wildcard=True)
        own = (-1,) * (len(sizes) - self.ndim) + self._shape
        return shaping.broadcast_to(self, [m if n == -1 else n for m, n in zip(own, sizes)])

    def new_full(
        self, shape: Any, fill_value: Any, *, dtype: Any = None, device: Any = None
    ) -> Tensor:
        """A filled tensor, by default with this one's dtype and device."""
        return creation.full_like(self, fill_value, dtype, shape=shape, device=device)

    def new_zeros(self, shape: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
        """`new_full` with zeros."""
        return self.new_full(shape, 0, dtype=dtype, device=device)

    def new_ones(self, shape: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
        """`new_full` with ones."""
        return self.new_full(shape, 1, dtype=dtype, device=device)

    new_empty = new_zeros

    def realize(self: Any) -> Tensor:
        """`block_until_ready`."""
        return self.block_until_ready()

    def cpu(self) -> Tensor:
        """This tensor on the host."""
        return devices.cpu(self)

    def cast(self, dtype: Any) -> Tensor:
        """See `nabla.numpy.astype`."""
        return creation.astype(self, dtype)

    def type_as(self, other: Tensor) -> Tensor:
        """This tensor in the other's dtype."""
        return creation.astype(self, other.dtype)

    def view(self, *shape: Any) -> Tensor:
        """See `nabla.numpy.reshape`."""
        return shaping.reshape(self, one_or_many(shape))

    def broadcast_to(self, shape: Any) -> Tensor:
        """See `nabla.numpy.broadcast_to`."""
        return shaping.broadcast_to(self, shape)

    def permute(self, *order: Any) -> Tensor:
        """See `nabla.numpy.transpose`."""
        return shaping.transpose(self, one_or_many(order))

    def swap_axes(self, axis1: int, axis2: int) -> Tensor:
        """See `nabla.numpy.swapaxes`."""
        return shaping.swapaxes(self, axis1, axis2)

    def unsqueeze(self, axis: Any) -> Tensor:
        """See `nabla.numpy.expand_dims`."""
        return shaping.expand_dims(self, axis)

    def flip(self, axis: Any = None) -> Tensor:
        """See `nabla.numpy.flip`."""
        return shaping.flip(self, axis)

    def softmax(self, axis: Any = -1) -> Tensor:
        """See `nabla.numpy.softmax`."""
        return special.softmax(self, axis)

    def logsoftmax(self, axis: Any = -1) -> Tensor:
        """See `nabla.numpy.log_softmax`."""
        return special.log_softmax(self, axis)

    def gelu(self, approximate: bool | str = "none") -> Tensor:
        """See `nabla.numpy.gelu`."""
        return special.gelu(self, approximate)

    def silu(self) -> Tensor:
        """See `nabla.numpy.silu`."""
        return special.silu(self)

    def abs(self) -> Tensor:
        """See `nabla.numpy.abs`."""
        return elementwise.abs(self)

    def acos(self) -> Tensor:
        """See `nabla.numpy.acos`."""
        return elementwise.acos(self)

    def atanh(self) -> Tensor:
        """See `nabla.numpy.atanh`."""
        return elementwise.atanh(self)

    def cos(self) -> Tensor:
        """See `nabla.numpy.cos`."""
        return elementwise.cos(self)

    def erf(self) -> Tensor:
        """See `nabla.numpy.erf`."""
        return elementwise.erf(self)

    def exp(self) -> Tensor:
        """See `nabla.numpy.exp`."""
        return elementwise.exp(self)

    def floor(self) -> Tensor:
        """See `nabla.numpy.floor`."""
        return elementwise.floor(self)

    def is_inf(self) -> Tensor:
        """See `nabla.numpy.isinf`."""
        return elementwise.isinf(self)

    def is_nan(self) -> Tensor:
        """See `nabla.numpy.isnan`."""
        return elementwise.isnan(self)

    def log(self) -> Tensor:
        """See `nabla.numpy.log`."""
        return elementwise.log(self)

    def log1p(self) -> Tensor:
        """See `nabla.numpy.log1p`."""
        return elementwise.log1p(self)

    def relu(self) -> Tensor:
        """See `nabla.numpy.relu`."""
        return elementwise.relu(self)

    def rsqrt(self) -> Tensor:
        """See `nabla.numpy.rsqrt`."""
        return elementwise.rsqrt(self)

    def sigmoid(self) -> Tensor:
        """See `nabla.numpy.sigmoid`."""
        return elementwise.sigmoid(self)

    def sin(self) -> Tensor:
        """See `nabla.numpy.sin`."""
        return elementwise.sin(self)

    def sqrt(self) -> Tensor:
        """See `nabla.numpy.sqrt`."""
        return elementwise.sqrt(self)

    def tanh(self) -> Tensor:
        """See `nabla.numpy.tanh`."""
        return elementwise.tanh(self)

    def trunc(self) -> Tensor:
        """See `nabla.numpy.trunc`."""
        return elementwise.trunc(self)
