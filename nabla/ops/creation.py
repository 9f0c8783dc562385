"""Functions that make tensors. Without a dtype, floats are float32 and integers int64."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .. import primitives as p
from ..ir import Dim, Raw
from ..ir.types import FLOATS, INEXACT, refuse_complex
from ..tensors import dlpack
from ..tensors import handle as h
from ..tensors.devices import place
from ..tensors.dtypes import DType, as_dtype, default_float, dtype_or_default
from ..tensors.foreign import viewed
from ..tensors.handle import (
    ArrayLike,
    as_axis,
    as_shape,
    as_size,
    is_tensor,
    scalar_kind,
    unwrap,
    wrap,
)
from ..tensors.number import size_behind
from ..tensors.tensor import Tensor
from . import elementwise as e


def _converted(name: str, data: ArrayLike, dtype: Any) -> Raw:
    if dtype is not None:
        return unwrap(data, as_dtype(dtype, name))
    value = unwrap(data)
    if default_float() not in FLOATS and value.dtype in FLOATS and h.is_python_data(data):
        return unwrap(data, default_float())
    return value


def asarray(
    data: ArrayLike, /, dtype: Any = None, *, device: Any = None, copy: bool | None = None
) -> Tensor:
    """A tensor from numbers, lists or an array. Python floats give float32, and ints int64.

    An array is copied, unless `copy=False`: then they share memory, and it must not be written.
    """
    if copy is False:
        value = unwrap(data) if is_tensor(data) else data
        shareable = is_tensor(data) or (type(value) is np.ndarray and value.dtype.isnative)
        if not shareable or as_dtype(value.dtype if dtype is None else dtype) != value.dtype:
            raise ValueError(f"asarray: this {type(data).__name__} needs a copy, but copy=False")
        value = value if is_tensor(data) else value.view(as_dtype(value.dtype))
    else:
        value = _converted("asarray", data, dtype)
    return wrap(value if device is None and is_tensor(data) else place(value, device))


def array(
    data: ArrayLike, /, dtype: Any = None, *, device: Any = None, copy: Any = True, ndmin: int = 0
) -> Tensor:
    """`asarray`, with leading axes added until there are `ndmin`."""
    value = unwrap(asarray(data, dtype, device=device, copy=copy))
    return wrap(p.reshaped(value, (1,) * (ndmin - len(value.shape)) + value.shape))


def astype(x: ArrayLike, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tensor:
    """x in another dtype. Floats truncate to integers; NaN gives 0, and excess saturates.

    With `copy=False`, a tensor that needs no change is returned itself.
    """
    dtype = as_dtype(dtype, "astype")
    if not copy and is_tensor(x) and x.dtype == dtype and device is None:
        return x
    value = unwrap(x, dtype)
    return wrap(value if device is None else place(value, device))


def copy(x: ArrayLike, /) -> Tensor:
    """A new handle on the same value: assigning into one leaves the other as it is."""
    return wrap(unwrap(x))


def from_dlpack(array: Any, /, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """A tensor from another library's array. `copy=False` shares its memory: do not write it.

    With a `device`, the library is asked to copy an array that is not in the host's memory.
    """
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"from_dlpack: {type(array).__name__} is not an array; use nb.asarray")
    if hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] != dlpack.HOST:
        if device is not None:
            array = dlpack.imported(array, device="cpu", copy=copy)
    if copy is False and not is_tensor(array):
        array = viewed(array)
    return asarray(array, device=device, copy=copy)


def full(shape: Any, fill_value: ArrayLike, dtype: Any = None, *, device: Any = None) -> Tensor:
    """A tensor that holds one value everywhere."""
    value = h.fitted("full", _converted("full", fill_value, dtype), as_shape("full", shape))
    return wrap(place(value, device))


def zeros(shape: Any, dtype: Any = None, device: Any = None) -> Tensor:
    """A tensor of zeros."""
    return wrap(
        place(p.full(as_shape("zeros", shape), 0, dtype_or_default(dtype, "zeros")), device)
    )


def ones(shape: Any, dtype: Any = None, device: Any = None) -> Tensor:
    """A tensor of ones."""
    return wrap(place(p.full(as_shape("ones", shape), 1, dtype_or_default(dtype, "ones")), device))


def full_like(
    x: ArrayLike, /, fill_value: Any, dtype: Any = None, *, shape: Any = None, device: Any = None
) -> Tensor:
    """`full` with the shape, dtype and device of x."""
    x = h.tensor_of(x)
    shape, dtype = x._shape if shape is None else shape, x.dtype if dtype is None else dtype
    return full(shape, fill_value, dtype, device=x.device if device is None else device)


def zeros_like(
    x: ArrayLike, /, dtype: Any = None, *, shape: Any = None, device: Any = None
) -> Tensor:
    """Zeros with the shape, dtype and device of x."""
    return full_like(x, 0, dtype, shape=shape, device=device)


def ones_like(
    x: ArrayLike, /, dtype: Any = None, *, shape: Any = None, device: Any = None
) -> Tensor:
    """Ones with the shape, dtype and device of x."""
    return full_like(x, 1, dtype, shape=shape, device=device)


def iota(size: Any) -> Tensor:
    return wrap(p.iota(size=size))


def arange(
    start: Any, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: Any = None
) -> Tensor:
    """start, start + step, and so on, short of stop. The length must be known when tracing."""
    start, stop = (0, start) if stop is None else (start, stop)
    bounds = [*map(size_behind, (start, stop, 1 if step is None else step))]
    if any(type(b) is not Dim and scalar_kind(b) is None and np.ndim(b) for b in bounds):
        raise TypeError(f"arange: start, stop and step must be scalars, but got {bounds}")
    kinds = [scalar_kind(b) or (float if unwrap(b).dtype in INEXACT else int) for b in bounds]
    if complex in kinds:
        refuse_complex("arange", h.result_dtype(bounds))
    whole = float not in kinds
    start, stop, step = (b if whole and type(b) is Dim else k(b) for k, b in zip(kinds, bounds))
    if step == 0 or not (whole or math.isfinite((stop - start) / step)):
        raise ValueError(f"arange: cannot go from {start} to {stop} in steps of {step}")
    count = max(-((start - stop) // step) if whole else math.ceil((stop - start) / step), 0)
    dtype = DType.int64 if whole and dtype is None else dtype_or_default(dtype, "arange")
    if not whole:  # in float64 on the host, so that each value is rounded only once
        return asarray(start + np.arange(count) * step, dtype, device=device)
    values = iota(count) if step == 1 else iota(count) * step
    return wrap(place(unwrap(values if start == 0 else values + start, dtype), device))


def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    """`num` evenly spaced values. The ends may be tensors, and are then differentiable."""
    (num,) = map(int, as_shape("linspace", num))
    plain = h.is_python_data([start, stop]) and h.result_dtype([start, stop]).kind != "c"
    natural = default_float() if plain else h.promote(start, stop, inexact=True)[0].dtype
    dtype = natural if dtype is None else as_dtype(dtype, "linspace")
    intervals = num - 1 if endpoint else num
    if type(start) in (int, float) and type(stop) in (int, float):
        host, gap = np.linspace(start, stop, num, endpoint, retstep=True)
        out, step = wrap(host), wrap(unwrap(gap, natural))
    else:
        wide = DType.float64 if DType.float64 == dtype or dtype not in FLOATS else natural
        if "c" in (dtype.kind, natural.kind):
            wide = np.promote_types(dtype, natural)
        wide = np.promote_types(wide if wide.itemsize > 2 else DType.float32, DType.float32)
        ends = h.broadcast_together("linspace", [unwrap(start, wide), unwrap(stop, wide)])
        first, last = map(wrap, ends)
        step = (last - first) / (intervals if intervals > 0 else math.nan)
        index = iota(num).reshape(num, *[1] * first.ndim)
        out = first + index * ((last - first) / max(intervals, 1))
        out = e.where(index == intervals, last, out) if endpoint and num > 1 else out
    value = unwrap(out if dtype in INEXACT else e.floor(out), dtype)
    out = wrap(place(p.move_axis(value, 0, as_axis("linspace", axis, out.ndim)), device))
    return (out, step) if retstep else out


def logspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    base: float = 10.0,
    dtype: Any = None,
) -> Tensor:
    """base ** linspace(start, stop)."""
    exact = dtype is not None and as_dtype(dtype, "logspace") in (DType.float64, DType.complex128)
    out = e.power(base, linspace(start, stop, num, endpoint, dtype=dtype if exact else None))
    return out if dtype is None else out.astype(dtype)


def _diagonals(name: str, rows: Any, columns: Any, k: Any) -> tuple[Tensor, Tensor]:
    """Row and column numbers that are equal on diagonal k."""
    rows, columns = as_shape(name, (rows, rows if columns is None else columns))
    return iota(rows)[:, None] + (k if is_tensor(k) else as_size(name, k)), iota(columns)


def eye(
    n: int, m: int | None = None, /, k: int = 0, dtype: Any = None, *, device: Any = None
) -> Tensor:
    """An n by m matrix with ones on diagonal k."""
    return wrap(
        place(unwrap(e.equal(*_diagonals("eye", n, m, k)), dtype_or_default(dtype, "eye")), device)
    )


def identity(n: int, /, dtype: Any = None) -> Tensor:
    """The n by n identity matrix."""
    return eye(n, dtype=dtype)


def tri(n: int, m: int | None = None, /, k: int = 0, dtype: Any = None) -> Tensor:
    """An n by m matrix with ones on and below diagonal k."""
    below = e.greater_equal(*_diagonals("tri", n, m, k))
    return wrap(place(unwrap(below, dtype_or_default(dtype, "tri"))))


def meshgrid(*xs: ArrayLike, indexing: str = "xy", sparse: bool = False) -> list[Tensor]:
    """Coordinate grids from coordinate vectors. With "xy" the first two axes are exchanged."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid: indexing must be 'xy' or 'ij', not {indexing!r}")
    axes = list(range(len(xs)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    grids = [
        p.reshaped(v, [math.prod(v.shape) if a == axis else 1 for a in range(len(xs))])
        for v, axis in zip(map(unwrap, xs), axes)
    ]
    return [wrap(v) for v in (grids if sparse else h.broadcast_together("meshgrid", grids))]


def indices(shape: Any, /, dtype: Any = int) -> Tensor:
    """The index grids of a shape, stacked along a first axis."""
    grids = meshgrid(*map(iota, as_shape("indices", shape)), indexing="ij")
    return asarray(grids, dtype)
