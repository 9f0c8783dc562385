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
        return _reduce(ops.reduction.sum, self, axis, keepdims, options)

    def prod(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        return _reduce(ops.reduction.prod, self, axis, keepdims, options)

    def mean(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        return _reduce(ops.reduction.mean, self, axis, keepdims, options)

    def var(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        return _reduce(ops.reduction.var, self, axis, keepdims, options)

    def std(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        return _reduce(ops.reduction.std, self, axis, keepdims, options)

    def max(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        return _reduce(ops.reduction.max, self, axis, keepdims, options)

    def min(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        return _reduce(ops.reduction.min, self, axis, keepdims, options)

    def all(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        return _reduce(ops.reduction.all, self, axis, keepdims, options)

    def any(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        return _reduce(ops.reduction.any, self, axis, keepdims, options)

    def argmax(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        return _reduce(ops.reduction.argmax, self, axis, keepdims, options)

    def argmin(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        return _reduce(ops.reduction.argmin, self, axis, keepdims, options)

    def cumsum(self, axis: int | None = None, dtype: Any = None) -> Tensor:
        return ops.statistics.cumsum(self, axis, dtype)

    def cumprod(self, axis: int | None = None, dtype: Any = None) -> Tensor:
        return ops.statistics.cumprod(self, axis, dtype)

    def astype(self, dtype: Any, *, copy: bool = True) -> Tensor:
        return ops.creation.astype(self, dtype)

    def copy(self) -> Tensor:
        return ops.creation.copy(self)

    def to_device(self, device: Any, /) -> Tensor:
        return ops.devices.to_device(self, device)

    def reshape(self, *sizes: Any, shape: Any = None) -> Tensor:
        return ops.shaping.reshape(self, _one_or_many(sizes) if shape is None else shape)

    def ravel(self) -> Tensor:
        return ops.shaping.ravel(self)

    def squeeze(self, axis: Any = None) -> Tensor:
        return ops.shaping.squeeze(self, axis)

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        return ops.shaping.swapaxes(self, axis1, axis2)

    def clip(self, min: Any = None, max: Any = None) -> Tensor:
        return ops.special.clip(self, min, max)

    def round(self, decimals: int = 0) -> Tensor:
        return ops.special.round(self, decimals)

    def dot(self, other: Any) -> Tensor:
        return ops.contraction.dot(self, other)

    def take(self, indices: Any, axis: int | None = None, *, mode: str | None = None) -> Tensor:
        return ops.gathering.take(self, indices, axis, mode=mode)

    def repeat(self, repeats: Any, axis: int | None = None) -> Tensor:
        return ops.repeating.repeat(self, repeats, axis)

    def argsort(self, axis: int | None = -1, *, descending: bool = False) -> Tensor:
        return ops.sorting.argsort(self, axis, descending=descending)

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
        return ops.matrices.diagonal(self, offset, axis1, axis2)

    def trace(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
        return ops.matrices.trace(self, offset, axis1, axis2)

    def nonzero(self) -> tuple[Tensor, ...]:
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
        return ops.creation.copy(self)

    @property
    def itemsize(self: Any) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self: Any) -> int:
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
        return tuple(x.to_numpy() for x in tensors)

    def numpy(self: Any) -> np.ndarray:
        return self.to_numpy()

    def numel(self: Any) -> int:
        return self.size

    def dim(self: Any) -> int:
        return self.ndim

    num_elements, rank = numel, property(dim)

    def to(self, target: Any) -> Tensor:
        """This tensor on a device, or in a dtype."""
        if ops.devices.is_device(target):
            return ops.devices.to_device(self, target)
        return ops.creation.astype(self, target)

    def cuda(self, device: Any = 0) -> Tensor:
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
        return ops.creation.full_like(self, fill_value, dtype, shape=shape, device=device)

    def new_zeros(self, shape: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
        return self.new_full(shape, 0, dtype=dtype, device=device)

    def new_ones(self, shape: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
        return self.new_full(shape, 1, dtype=dtype, device=device)

    new_empty = new_zeros

    def realize(self: Any) -> Tensor:
        return self.block_until_ready()

    def cpu(self) -> Tensor:
        return ops.devices.cpu(self)

    def cast(self, dtype: Any) -> Tensor:
        return ops.creation.astype(self, dtype)

    def type_as(self, other: Tensor) -> Tensor:
        return ops.creation.astype(self, other.dtype)

    def view(self, *shape: Any) -> Tensor:
        return ops.shaping.reshape(self, _one_or_many(shape))

    def broadcast_to(self, shape: Any) -> Tensor:
        return ops.shaping.broadcast_to(self, shape)

    def permute(self, *order: Any) -> Tensor:
        return ops.shaping.transpose(self, _one_or_many(order))

    def swap_axes(self, axis1: int, axis2: int) -> Tensor:
        return ops.shaping.swapaxes(self, axis1, axis2)

    def unsqueeze(self, axis: Any) -> Tensor:
        return ops.shaping.expand_dims(self, axis)

    def flip(self, axis: Any = None) -> Tensor:
        return ops.shaping.flip(self, axis)

    def softmax(self, axis: Any = -1) -> Tensor:
        return ops.special.softmax(self, axis)

    def logsoftmax(self, axis: Any = -1) -> Tensor:
        return ops.special.log_softmax(self, axis)

    def gelu(self, approximate: bool | str = "none") -> Tensor:
        return ops.special.gelu(self, approximate)

    def silu(self) -> Tensor:
        return ops.special.silu(self)

    def abs(self) -> Tensor:
        return ops.elementwise.abs(self)

    def acos(self) -> Tensor:
        return ops.elementwise.acos(self)

    def atanh(self) -> Tensor:
        return ops.elementwise.atanh(self)

    def cos(self) -> Tensor:
        return ops.elementwise.cos(self)

    def erf(self) -> Tensor:
        return ops.elementwise.erf(self)

    def exp(self) -> Tensor:
        return ops.elementwise.exp(self)

    def floor(self) -> Tensor:
        return ops.elementwise.floor(self)

    def is_inf(self) -> Tensor:
        return ops.elementwise.isinf(self)

    def is_nan(self) -> Tensor:
        return ops.elementwise.isnan(self)

    def log(self) -> Tensor:
        return ops.elementwise.log(self)

    def log1p(self) -> Tensor:
        return ops.elementwise.log1p(self)

    def relu(self) -> Tensor:
        return ops.elementwise.relu(self)

    def rsqrt(self) -> Tensor:
        return ops.elementwise.rsqrt(self)

    def sigmoid(self) -> Tensor:
        return ops.elementwise.sigmoid(self)

    def sin(self) -> Tensor:
        return ops.elementwise.sin(self)

    def sqrt(self) -> Tensor:
        return ops.elementwise.sqrt(self)

    def tanh(self) -> Tensor:
        return ops.elementwise.tanh(self)

    def trunc(self) -> Tensor:
        return ops.elementwise.trunc(self)
