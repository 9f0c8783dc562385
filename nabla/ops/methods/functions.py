"""NumPy's methods of `Tensor`, which only forward to the functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...errors import agreed, warn
from ...tensors import devices, handle
from ...tensors.tensor import Tensor, extends_tensor
from .. import (
    complex,
    contraction,
    creation,
    matrices,
    reduction,
    repeating,
    shaping,
    sorting,
    special,
    statistics,
)
from ..indexing import gathering


def respelled(
    axis: Any, keepdims: bool, options: dict[str, Any], default: Any = None
) -> dict[str, Any]:
    """A reduction's keywords, given the older `axes` and `keep_dims` or NumPy's idle `out=None`."""
    options = {k: v for k, v in options.items() if v is not None or k not in ("out", "dtype")}
    if "dim" in options or "keepdim" in options:
        raise TypeError("a reduction takes axis= and keepdims=, in place of dim= and keepdim=")
    if "axes" in options:
        axis = agreed("a reduction", default, axis=axis, axes=options.pop("axes"))
    if "keep_dims" in options:
        keepdims = agreed(
            "a reduction", False, keepdims=keepdims, keep_dims=options.pop("keep_dims")
        )
    if type(keepdims) is not bool and keepdims not in (0, 1):
        raise TypeError(f"keepdims must be a bool, not {keepdims!r}; give a dtype as dtype=")
    return {"axis": axis, "keepdims": keepdims, **options}


def _reduce(f: Callable[..., Tensor], x: Any, axis: Any, keepdims: bool, options: Any) -> Tensor:
    if options or type(keepdims) is not bool:
        return f(x, **respelled(axis, keepdims, options))
    return f(x, axis, keepdims=keepdims)


def one_or_many(sizes: tuple[Any, ...]) -> Any:
    return sizes[0] if len(sizes) == 1 else sizes


@extends_tensor
class Methods:
    """Those that a NumPy or JAX array has too."""

    def sum(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        """See `nabla.numpy.sum`."""
        return _reduce(reduction.sum, self, axis, keepdims, options)

    def prod(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        """See `nabla.numpy.prod`."""
        return _reduce(reduction.prod, self, axis, keepdims, options)

    def mean(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        """See `nabla.numpy.mean`."""
        return _reduce(reduction.mean, self, axis, keepdims, options)

    def var(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        """See `nabla.numpy.var`."""
        return _reduce(reduction.var, self, axis, keepdims, options)

    def std(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        """See `nabla.numpy.std`."""
        return _reduce(reduction.std, self, axis, keepdims, options)

    def max(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        """See `nabla.numpy.max`."""
        return _reduce(reduction.max, self, axis, keepdims, options)

    def min(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        """See `nabla.numpy.min`."""
        return _reduce(reduction.min, self, axis, keepdims, options)

    def all(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        """See `nabla.numpy.all`."""
        return _reduce(reduction.all, self, axis, keepdims, options)

    def any(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        """See `nabla.numpy.any`."""
        return _reduce(reduction.any, self, axis, keepdims, options)

    def argmax(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        """See `nabla.numpy.argmax`."""
        return _reduce(reduction.argmax, self, axis, keepdims, options)

    def argmin(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        """See `nabla.numpy.argmin`."""
        return _reduce(reduction.argmin, self, axis, keepdims, options)

    def cumsum(self, axis: int | None = None, dtype: Any = None) -> Tensor:
        """See `nabla.numpy.cumsum`."""
        return statistics.cumsum(self, axis, dtype)

    def cumprod(self, axis: int | None = None, dtype: Any = None) -> Tensor:
        """See `nabla.numpy.cumprod`."""
        return statistics.cumprod(self, axis, dtype)

    def astype(self, dtype: Any, *, copy: bool = True) -> Tensor:
        """See `nabla.numpy.astype`."""
        return creation.astype(self, dtype, copy=copy)

    def copy(self) -> Tensor:
        """See `nabla.numpy.copy`."""
        return creation.copy(self)

    def to_device(self, device: Any, /) -> Tensor:
        """This tensor on a device."""
        return devices.to_device(self, device)

    def reshape(self, *sizes: Any, shape: Any = None) -> Tensor:
        """See `nabla.numpy.reshape`."""
        if shape is None:
            return shaping.reshape(self, one_or_many(sizes))
        return shaping.reshape(self, agreed("reshape", (), sizes=one_or_many(sizes), shape=shape))

    def ravel(self) -> Tensor:
        """See `nabla.numpy.ravel`."""
        return shaping.ravel(self)

    def squeeze(self, axis: Any = None) -> Tensor:
        """See `nabla.numpy.squeeze`."""
        return shaping.squeeze(self, axis)

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        """See `nabla.numpy.swapaxes`."""
        return shaping.swapaxes(self, axis1, axis2)

    def clip(self, min: Any = None, max: Any = None) -> Tensor:
        """See `nabla.numpy.clip`."""
        return special.clip(self, min, max)

    def round(self, decimals: int = 0) -> Tensor:
        """See `nabla.numpy.round`."""
        return special.round(self, decimals)

    def dot(self, other: Any) -> Tensor:
        """See `nabla.numpy.dot`."""
        return contraction.dot(self, other)

    def take(self, indices: Any, axis: int | None = None, *, mode: str | None = None) -> Tensor:
        """See `nabla.numpy.take`."""
        return gathering.take(self, indices, axis, mode=mode)

    def repeat(self, repeats: Any, axis: int | None = None) -> Tensor:
        """See `nabla.numpy.repeat`."""
        return repeating.repeat(self, repeats, axis)

    def argsort(self, axis: int | None = -1, *, descending: bool = False) -> Tensor:
        """See `nabla.numpy.argsort`."""
        return sorting.argsort(self, axis, descending=descending)

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
        """See `nabla.numpy.diagonal`."""
        return matrices.diagonal(self, offset, axis1, axis2)

    def trace(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
        """See `nabla.numpy.trace`."""
        return matrices.trace(self, offset, axis1, axis2)

    def nonzero(self, *, size: Any = None, fill_value: Any = 0) -> tuple[Tensor, ...]:
        """See `nabla.numpy.nonzero`."""
        return gathering.nonzero(self, size=size, fill_value=fill_value)

    def flatten(self: Any, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        """Merges a run of axes, by default all."""
        return shaping.flatten(self, start_dim, end_dim)

    def transpose(self: Any, *order: Any, axes: Any = None) -> Tensor:
        """Permutes the axes, by default into reverse order. Two integers exchange those two."""
        if order and axes is not None:
            agreed("transpose", None, order=one_or_many(order), axes=axes)
        if len(order) == 2:
            return shaping.swapaxes(self, *order)
        return shaping.transpose(self, one_or_many(order) if order else axes)

    @property
    def T(self: Any) -> Tensor:
        """The transpose of a matrix. A vector or a scalar stays as it is."""
        if len(self._value.shape) <= 2:
            return shaping.transpose(self)
        warn(
            f".T on shape {self._shape} exchanges the last two axes, where NumPy's reverses all of "
            "them. Say which is meant: .mT, or .transpose()."
        )
        return self.mT

    @property
    def mT(self) -> Tensor:
        """The last two axes exchanged."""
        return shaping.matrix_transpose(self)

    @property
    def real(self) -> Tensor:
        """The real part."""
        return complex.real(self)

    @property
    def imag(self) -> Tensor:
        """The imaginary part."""
        return complex.imag(self)

    def conj(self) -> Tensor:
        """The complex conjugate."""
        return complex.conj(self)

    conjugate = conj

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
        handle.wait_for(self)
        return self
