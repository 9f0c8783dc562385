"""nabla-ml's methods of `Tensor`. Its functions are in `nabla/compat.py`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from .. import ops
from .methods import one_or_many

if TYPE_CHECKING:
    import numpy as np

    from .tensor import Tensor


def _top_level(name: str) -> Any:
    """A constructor that is the function of that name in `nabla`, which is a later layer."""

    def constructor(*args: Any, **options: Any) -> Tensor:
        return getattr(sys.modules["nabla"], name)(*args, **options)

    constructor.__doc__ = f"`nabla.{name}`."
    return staticmethod(constructor)


class NablaMLMethods:
    """Those that only nabla-ml's tensor has."""

    __slots__ = ()
    is_realized = True

    constant = _top_level("constant")
    full = _top_level("full")
    zeros = _top_level("zeros")
    ones = _top_level("ones")
    arange = _top_level("arange")
    uniform = _top_level("uniform")
    gaussian = _top_level("gaussian")
    normal = _top_level("normal")
    from_numpy = _top_level("from_dlpack")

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
        if ops.devices.is_device(target):
            return ops.devices.to_device(self, target)
        return ops.creation.astype(self, target)

    def cuda(self, device: Any = 0) -> Tensor:
        """This tensor on a GPU."""
        number = ops.handle.scalar_kind(device) is int
        return ops.devices.to_device(self, ops.devices.Accelerator(device) if number else device)

    def expand(self: Any, *shape: Any) -> Tensor:
        """`broadcast_to`, where -1 keeps a size."""
        sizes = ops.handle.as_shape("expand", one_or_many(shape), wildcard=True)
        own = (-1,) * (len(sizes) - self.ndim) + self.shape
        return ops.shaping.broadcast_to(self, [m if n == -1 else n for m, n in zip(own, sizes)])

    def new_full(
        self, shape: Any, fill_value: Any, *, dtype: Any = None, device: Any = None
    ) -> Tensor:
        """A filled tensor, by default with this one's dtype and device."""
        return ops.creation.full_like(self, fill_value, dtype, shape=shape, device=device)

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
        return ops.devices.cpu(self)

    def cast(self, dtype: Any) -> Tensor:
        """See `nabla.numpy.astype`."""
        return ops.creation.astype(self, dtype)

    def type_as(self, other: Tensor) -> Tensor:
        """This tensor in the other's dtype."""
        return ops.creation.astype(self, other.dtype)

    def view(self, *shape: Any) -> Tensor:
        """See `nabla.numpy.reshape`."""
        return ops.shaping.reshape(self, one_or_many(shape))

    def broadcast_to(self, shape: Any) -> Tensor:
        """See `nabla.numpy.broadcast_to`."""
        return ops.shaping.broadcast_to(self, shape)

    def permute(self, *order: Any) -> Tensor:
        """See `nabla.numpy.transpose`."""
        return ops.shaping.transpose(self, one_or_many(order))

    def swap_axes(self, axis1: int, axis2: int) -> Tensor:
        """See `nabla.numpy.swapaxes`."""
        return ops.shaping.swapaxes(self, axis1, axis2)

    def unsqueeze(self, axis: Any) -> Tensor:
        """See `nabla.numpy.expand_dims`."""
        return ops.shaping.expand_dims(self, axis)

    def flip(self, axis: Any = None) -> Tensor:
        """See `nabla.numpy.flip`."""
        return ops.shaping.flip(self, axis)

    def softmax(self, axis: Any = -1) -> Tensor:
        """See `nabla.numpy.softmax`."""
        return ops.special.softmax(self, axis)

    def logsoftmax(self, axis: Any = -1) -> Tensor:
        """See `nabla.numpy.log_softmax`."""
        return ops.special.log_softmax(self, axis)

    def gelu(self, approximate: bool | str = "none") -> Tensor:
        """See `nabla.numpy.gelu`."""
        return ops.special.gelu(self, approximate)

    def silu(self) -> Tensor:
        """See `nabla.numpy.silu`."""
        return ops.special.silu(self)

    def abs(self) -> Tensor:
        """See `nabla.numpy.abs`."""
        return ops.elementwise.abs(self)

    def acos(self) -> Tensor:
        """See `nabla.numpy.acos`."""
        return ops.elementwise.acos(self)

    def atanh(self) -> Tensor:
        """See `nabla.numpy.atanh`."""
        return ops.elementwise.atanh(self)

    def cos(self) -> Tensor:
        """See `nabla.numpy.cos`."""
        return ops.elementwise.cos(self)

    def erf(self) -> Tensor:
        """See `nabla.numpy.erf`."""
        return ops.elementwise.erf(self)

    def exp(self) -> Tensor:
        """See `nabla.numpy.exp`."""
        return ops.elementwise.exp(self)

    def floor(self) -> Tensor:
        """See `nabla.numpy.floor`."""
        return ops.elementwise.floor(self)

    def is_inf(self) -> Tensor:
        """See `nabla.numpy.isinf`."""
        return ops.elementwise.isinf(self)

    def is_nan(self) -> Tensor:
        """See `nabla.numpy.isnan`."""
        return ops.elementwise.isnan(self)

    def log(self) -> Tensor:
        """See `nabla.numpy.log`."""
        return ops.elementwise.log(self)

    def log1p(self) -> Tensor:
        """See `nabla.numpy.log1p`."""
        return ops.elementwise.log1p(self)

    def relu(self) -> Tensor:
        """See `nabla.numpy.relu`."""
        return ops.elementwise.relu(self)

    def rsqrt(self) -> Tensor:
        """See `nabla.numpy.rsqrt`."""
        return ops.elementwise.rsqrt(self)

    def sigmoid(self) -> Tensor:
        """See `nabla.numpy.sigmoid`."""
        return ops.elementwise.sigmoid(self)

    def sin(self) -> Tensor:
        """See `nabla.numpy.sin`."""
        return ops.elementwise.sin(self)

    def sqrt(self) -> Tensor:
        """See `nabla.numpy.sqrt`."""
        return ops.elementwise.sqrt(self)

    def tanh(self) -> Tensor:
        """See `nabla.numpy.tanh`."""
        return ops.elementwise.tanh(self)

    def trunc(self) -> Tensor:
        """See `nabla.numpy.trunc`."""
        return ops.elementwise.trunc(self)
