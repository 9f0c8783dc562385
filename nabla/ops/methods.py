"""The methods of `Tensor`, which only forward to the functions."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .. import ops
from ..errors import warn

if TYPE_CHECKING:
    import numpy as np

    from .tensor import Tensor


def respelled(axis: Any, keepdims: bool, options: dict[str, Any]) -> dict[str, Any]:
    """A reduction's keywords, given the older `axes` and `keep_dims` or NumPy's idle `out=None`."""
    options = {k: v for k, v in options.items() if v is not None or k not in ("out", "dtype")}
    if "dim" in options or "keepdim" in options:
        raise TypeError("a reduction takes axis= and keepdims=, in place of dim= and keepdim=")
    axis, keepdims = options.pop("axes", axis), options.pop("keep_dims", keepdims)
    if type(keepdims) is not bool and keepdims not in (0, 1):
        raise TypeError(f"keepdims must be a bool, not {keepdims!r}; give a dtype as dtype=")
    return {"axis": axis, "keepdims": keepdims, **options}


def _reduce(f: Callable[..., Tensor], x: Any, axis: Any, keepdims: bool, options: Any) -> Tensor:
    if options or type(keepdims) is not bool:
        return f(x, **respelled(axis, keepdims, options))
    return f(x, axis, keepdims=keepdims)


def _one_or_many(sizes: tuple[Any, ...]) -> Any:
    return sizes[0] if len(sizes) == 1 else sizes


class Methods:
    """Those that a NumPy or JAX array has too."""

    __slots__ = ()

    def sum(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        """See `nabla.numpy.sum`."""
        return _reduce(ops.reduction.sum, self, axis, keepdims, options)

    def prod(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        """See `nabla.numpy.prod`."""
        return _reduce(ops.reduction.prod, self, axis, keepdims, options)

    def mean(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        """See `nabla.numpy.mean`."""
        return _reduce(ops.reduction.mean, self, axis, keepdims, options)

    def var(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        """See `nabla.numpy.var`."""
        return _reduce(ops.reduction.var, self, axis, keepdims, options)

    def std(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        """See `nabla.numpy.std`."""
        return _reduce(ops.reduction.std, self, axis, keepdims, options)

    def max(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        """See `nabla.numpy.max`."""
        return _reduce(ops.reduction.max, self, axis, keepdims, options)

    def min(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        """See `nabla.numpy.min`."""
        return _reduce(ops.reduction.min, self, axis, keepdims, options)

    def all(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        """See `nabla.numpy.all`."""
        return _reduce(ops.reduction.all, self, axis, keepdims, options)

    def any(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        """See `nabla.numpy.any`."""
        return _reduce(ops.reduction.any, self, axis, keepdims, options)

    def argmax(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        """See `nabla.numpy.argmax`."""
        return _reduce(ops.reduction.argmax, self, axis, keepdims, options)

    def argmin(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        """See `nabla.numpy.argmin`."""
        return _reduce(ops.reduction.argmin, self, axis, keepdims, options)

    def cumsum(self, axis: int | None = None, dtype: Any = None) -> Tensor:
        """See `nabla.numpy.cumsum`."""
        return ops.statistics.cumsum(self, axis, dtype)

    def cumprod(self, axis: int | None = None, dtype: Any = None) -> Tensor:
        """See `nabla.numpy.cumprod`."""
        return ops.statistics.cumprod(self, axis, dtype)

    def astype(self, dtype: Any, *, copy: bool = True) -> Tensor:
        """See `nabla.numpy.astype`."""
        return ops.creation.astype(self, dtype)

    def copy(self) -> Tensor:
        """See `nabla.numpy.copy`."""
        return ops.creation.copy(self)

    def to_device(self, device: Any, /) -> Tensor:
        """This tensor on a device."""
        return ops.devices.to_device(self, device)

    def reshape(self, *sizes: Any, shape: Any = None) -> Tensor:
        """See `nabla.numpy.reshape`."""
        return ops.shaping.reshape(self, _one_or_many(sizes) if shape is None else shape)

    def ravel(self) -> Tensor:
        """See `nabla.numpy.ravel`."""
        return ops.shaping.ravel(self)

    def squeeze(self, axis: Any = None) -> Tensor:
        """See `nabla.numpy.squeeze`."""
        return ops.shaping.squeeze(self, axis)

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        """See `nabla.numpy.swapaxes`."""
        return ops.shaping.swapaxes(self, axis1, axis2)

    def clip(self, min: Any = None, max: Any = None) -> Tensor:
        """See `nabla.numpy.clip`."""
        return ops.special.clip(self, min, max)

    def round(self, decimals: int = 0) -> Tensor:
        """See `nabla.numpy.round`."""
        return ops.special.round(self, decimals)

    def dot(self, other: Any) -> Tensor:
        """See `nabla.numpy.dot`."""
        return ops.contraction.dot(self, other)

    def take(self, indices: Any, axis: int | None = None, *, mode: str | None = None) -> Tensor:
        """See `nabla.numpy.take`."""
        return ops.gathering.take(self, indices, axis, mode=mode)

    def repeat(self, repeats: Any, axis: int | None = None) -> Tensor:
        """See `nabla.numpy.repeat`."""
        return ops.repeating.repeat(self, repeats, axis)

    def argsort(self, axis: int | None = -1, *, descending: bool = False) -> Tensor:
        """See `nabla.numpy.argsort`."""
        return ops.sorting.argsort(self, axis, descending=descending)

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
        """See `nabla.numpy.diagonal`."""
        return ops.matrices.diagonal(self, offset, axis1, axis2)

    def trace(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
        """See `nabla.numpy.trace`."""
        return ops.matrices.trace(self, offset, axis1, axis2)

    def nonzero(self) -> tuple[Tensor, ...]:
        """See `nabla.numpy.nonzero`."""
        return ops.gathering.nonzero(self)

    def flatten(self: Any, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        """Merges a run of axes, by default all."""
        return ops.shaping.flatten(self, start_dim, end_dim)

    def transpose(self: Any, *order: Any, axes: Any = None) -> Tensor:
        """Permutes the axes, by default into reverse order. Two integers exchange those two."""
        if len(order) == 2:
            return ops.shaping.swapaxes(self, *order)
        return ops.shaping.transpose(self, _one_or_many(order) if order else axes)

    @property
    def T(self: Any) -> Tensor:
        """The transpose of a matrix. A vector or a scalar stays as it is."""
        if len(self._value.shape) <= 2:
            return ops.shaping.transpose(self)
        warn(
            f".T on shape {self.shape} exchanges the last two axes, where NumPy's reverses all of "
            "them. Say which is meant: .mT, or .transpose()."
        )
        return self.mT

    @property
    def mT(self) -> Tensor:
        """The last two axes exchanged."""
        return ops.shaping.matrix_transpose(self)

    @property
    def real(self) -> Tensor:
        """The real part, which is the tensor itself."""
        return ops.creation.copy(self)

    @property
    def itemsize(self: Any) -> int:
        """The bytes in one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self: Any) -> int:
        """The bytes in all elements."""
        return self.size * self.itemsize

    def block_until_ready(self: Any) -> Tensor:
        """Waits until a device has computed this tensor. On the host it always has."""
        ops.handle.wait_for(self)
        return self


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
        sizes = ops.handle.as_shape("expand", _one_or_many(shape), wildcard=True)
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
        return ops.shaping.reshape(self, _one_or_many(shape))

    def broadcast_to(self, shape: Any) -> Tensor:
        """See `nabla.numpy.broadcast_to`."""
        return ops.shaping.broadcast_to(self, shape)

    def permute(self, *order: Any) -> Tensor:
        """See `nabla.numpy.transpose`."""
        return ops.shaping.transpose(self, _one_or_many(order))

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
