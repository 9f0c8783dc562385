"""Matrix products and their relatives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import primitives as p
from ..interpreters.core import EVAL, QUIET, state
from ..interpreters.summing import SHORT_PRODUCT
from ..ir import Raw
from ..ir.types import ARITHMETIC, DTYPES
from ..tensors import handle as h
from ..tensors.dtypes import DType, as_dtype, promote_types
from ..tensors.handle import ArrayLike, as_axes, as_axis, broadcast_shapes, tensor_of, wrap
from ..tensors.tensor import Tensor
from . import elementwise as e
from .complex import conj
from .elementwise import operands
from .shaping import moveaxis, ravel, stack, unstack

_BLAS = (DType.float32, DType.float64)
_MATRICES = ((0, 1), (1, 2), (0, 2))


def preferring(name: str, dtype: Any, product: Callable[..., Tensor], *xs: ArrayLike) -> Tensor:
    """A product of that dtype, computed in one that holds both it and the operands."""
    dtype = as_dtype(dtype, name)
    wide = promote_types(h.result_dtype(xs), dtype)
    return product(*(wrap(h.unwrap(x, wide)) for x in xs)).astype(dtype)


def matmul(
    x: ArrayLike, y: ArrayLike, /, *, precision: Any = None, preferred_element_type: Any = None
) -> Tensor:
    """x @ y. A vector counts as a row on the left and a column on the right; batches broadcast.

    The result is summed in `preferred_element_type` if that is wider, and has that dtype.
    `precision` is a hint to JAX's compiler, and changes nothing here.
    """
    if preferred_element_type is not None:
        return preferring("matmul", preferred_element_type, matmul, x, y)
    if type(x) is Tensor and type(y) is Tensor and state.dynamic is EVAL:
        a, b = x._value, y._value
        if a.dtype == b.dtype and a.dtype in _BLAS:
            if type(a) is np.ndarray is type(b) and a.flags.forc and b.flags.forc:
                # NumPy multiplies a stack by one matrix piece by piece, which pays only if small.
                is_quick = a.ndim == b.ndim or a.ndim + b.ndim < 4 or a.size < 512 > b.size
                if is_quick and not state.observer and a.shape[-1:] <= (SHORT_PRODUCT,):
                    try:
                        return wrap(QUIET.copy().run(np.matmul, a, b))
                    except ValueError:
                        pass  # said below in our own words
            if len(a.shape) == 2 == len(b.shape) and a.shape[1] == b.shape[0]:
                return wrap(p.dot(a, b, labels=_MATRICES))
    a, b = operands("matmul", DTYPES, x, y)
    if not a.shape or not b.shape or not h.same_size(a.shape[-1], b.shape[-2:][0]):
        raise ValueError(f"matmul: the shapes {a.shape} and {b.shape} have no inner size in common")
    if a.dtype == DType.bool:
        return matmul(wrap(a).astype(DType.int64), wrap(b)) != 0
    batch = broadcast_shapes("matmul", a.shape[:-2], b.shape[:-2])
    row, inner, column = range(len(batch), len(batch) + 3)

    def labelled(v: Raw, own: tuple[int, ...]) -> tuple[Raw, tuple[int, ...]]:
        """Drops the batch axes that would be broadcast, so that they are never copied."""
        lead = v.shape[:-2]
        kept = tuple(k for k, n in enumerate(lead, len(batch) - len(lead)) if n == batch[k])
        return p.reshaped(v, (*(batch[k] for k in kept), *v.shape[-2:])), kept + own

    a, left = labelled(a, (row, inner)[-len(a.shape) :])
    b, right = labelled(b, (inner, column)[: len(b.shape)])
    out = tuple(k for k in range(column + 1) if k != inner and k in left + right)
    return wrap(p.dot(a, b, labels=(left, right, out)))


def _contract(
    name: str, x: ArrayLike, y: ArrayLike, left: Sequence[int], right: Sequence[int]
) -> Tensor:
    """Sums over pairs of axes. The others come in order, first x's and then y's."""
    a, b = operands(name, DTYPES, x, y)
    left, right = as_axes(name, left, len(a.shape)), as_axes(name, right, len(b.shape))
    if not h.same_shape(tuple(a.shape[k] for k in left), tuple(b.shape[k] for k in right)):
        raise ValueError(f"{name}: axes {left} of {a.shape} do not match axes {right} of {b.shape}")
    if a.dtype == DType.bool:
        return _contract(name, wrap(a).astype(DType.int64), wrap(b), left, right) != 0
    pairs, first = dict(zip(right, left)), tuple(range(len(a.shape)))
    second = tuple(pairs.get(k, len(first) + k) for k in range(len(b.shape)))
    out = tuple(k for k in first + second if k not in left)
    return wrap(p.dot(a, b, labels=(first, second, out)))


def tensordot(x: ArrayLike, y: ArrayLike, /, axes: Any = 2) -> Tensor:
    """Sums over the last n axes of x and the first n of y, or over a pair of lists of axes."""
    if not isinstance(axes, (tuple, list)):
        (n,) = h.as_shape("tensordot", axes)
        axes = range(-n, 0), range(n)
    if len(axes) != 2:
        raise ValueError(f"tensordot: axes must be a count or a pair, not {axes}")
    return _contract("tensordot", x, y, *axes)


def dot(
    x: ArrayLike, y: ArrayLike, /, *, precision: Any = None, preferred_element_type: Any = None
) -> Tensor:
    """Sums over the last axis of x and the second last (or only) axis of y; see `matmul`."""
    if preferred_element_type is not None:
        return preferring("dot", preferred_element_type, dot, x, y)
    m, n = tensor_of(x).ndim, tensor_of(y).ndim
    if not m or not n:
        return e.multiply(x, y)
    if m <= 2 >= n and type(x) is Tensor is type(y) and x._shape[-1] == y._shape[0]:
        return matmul(x, y)
    return _contract("dot", x, y, [-1], [max(n - 2, 0)])


def inner(x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """Sums over the last axes."""
    if not tensor_of(x).ndim or not tensor_of(y).ndim:
        return e.multiply(x, y)
    return _contract("inner", x, y, [-1], [-1])


def vdot(x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """The dot product of the flattened tensors, of which the first is conjugated."""
    return _contract("vdot", conj(ravel(x)), ravel(y), [0], [0])


def outer(x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """The outer product of the flattened tensors."""
    return _contract("outer", ravel(x), ravel(y), [], [])


def vecdot(x: ArrayLike, y: ArrayLike, /, *, axis: int = -1) -> Tensor:
    """Dot products along one axis, with x conjugated; the other axes broadcast."""
    a, b = (moveaxis(v, as_axis("vecdot", axis, v.ndim), -1) for v in map(tensor_of, (x, y)))
    if not h.same_size(a._shape[-1], b._shape[-1]):
        raise ValueError(f"vecdot: axis {axis} has the sizes {a.shape[-1]} and {b.shape[-1]}")
    broadcast_shapes("vecdot", a._shape, b._shape)
    return matmul(conj(a)[..., None, :], b[..., None])[..., 0, 0]


def kron(x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """The Kronecker product."""
    x, y = tensor_of(x), tensor_of(y)
    rank = max(x.ndim, y.ndim)
    first, second = ((1,) * (rank - v.ndim) + v._shape for v in (x, y))
    x = x.reshape([k for n in first for k in (n, 1)])
    y = y.reshape([k for n in second for k in (1, n)])
    return (x * y).reshape([m * n for m, n in zip(first, second)])


def cross(x: ArrayLike, y: ArrayLike, /, *, axis: int = -1) -> Tensor:
    """The cross product of vectors of three elements."""
    x, y = tensor_of(x), tensor_of(y)
    if any(v._shape[as_axis("cross", axis, v.ndim)] != 3 for v in (x, y)):
        raise ValueError(f"cross: axis {axis} must have size 3, but got {x.shape} and {y.shape}")
    a, b = unstack(x, axis), unstack(y, axis)
    broadcast_shapes("cross", a[0]._shape, b[0]._shape)
    return stack([a[i] * b[j] - a[j] * b[i] for i, j in [(1, 2), (2, 0), (0, 1)]], axis)


def _correlate(name: str, x: ArrayLike, y: ArrayLike, mode: str) -> Tensor:
    a, b = (p.reshaped(v, v.shape or (1,)) for v in operands(name, ARITHMETIC, x, y))
    if len(a.shape) != 1 or len(b.shape) != 1 or 0 in a.shape + b.shape:
        raise ValueError(f"{name}: takes two vectors, but got shapes {a.shape} and {b.shape}")
    if swapped := a.shape[0] < b.shape[0]:
        a, b = b, a
    n = int(b.shape[0])
    margins = {"valid": (0, 0), "same": (n // 2, (n - 1) // 2), "full": (n - 1, n - 1)}
    if mode not in margins:
        raise ValueError(f"{name}: mode must be one of {[*margins]}, not {mode!r}")
    a = p.pad(a, start=margins[mode][:1], shape=(a.shape[0] + sum(margins[mode]),), step=(1,))
    taps = p.flip(b, axes=(0,)) if name == "convolve" else b
    windows = p.windows(a, axis=0, size=n, stride=1, dilation=1)
    out = p.dot(windows, taps, labels=((0, 1), (1,), (0,)))
    return wrap(p.flip(out, axes=(0,)) if swapped and name == "correlate" else out)


def convolve(x: ArrayLike, y: ArrayLike, /, mode: str = "full") -> Tensor:
    """The convolution of two vectors. `mode` is "full", "same" or "valid"."""
    return _correlate("convolve", x, y, mode)


def correlate(x: ArrayLike, y: ArrayLike, /, mode: str = "valid") -> Tensor:
    """The cross-correlation of two vectors. `mode` is "full", "same" or "valid"."""
    return _correlate("correlate", x, conj(y), mode)
