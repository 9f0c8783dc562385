"""nabla-ml's spellings, where they differ from NumPy's. The top level offers these.

nabla-ml has had two generations of API. Both are served where the arguments tell them apart, and
otherwise the newer one. docs/nabla-ml.md lists what remains different.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .. import numpy as xp
from .. import primitives as p
from ..errors import agreed
from ..ir import Device, Dim
from ..ops import reduction
from ..ops.methods.functions import respelled
from ..pytrees.flat import block_until_ready
from ..tensors import devices
from ..tensors import handle as h
from ..tensors.dtypes import as_dtype, default_dtype, dtype_or_default
from ..tensors.handle import ArrayLike, as_axis, as_shape, tensor_of, wrap
from ..tensors.number import size_behind
from ..tensors.tape import with_requires_grad
from ..tensors.tensor import Tensor
from ..transforms.compile.function import clear_caches, compile
from ..transforms.compile.tracing import trace

sub, mul, div, neg, negate = xp.subtract, xp.multiply, xp.divide, xp.negative, xp.negative
is_inf, is_nan, logsoftmax, swap_axes = xp.isinf, xp.isnan, xp.log_softmax, xp.swapaxes
djit, _clear_caches = compile, clear_caches
zeros: Callable[..., Tensor] = with_requires_grad(xp.zeros)
ones: Callable[..., Tensor] = with_requires_grad(xp.ones)


@with_requires_grad
def array(data: ArrayLike, dtype: Any = None, device: Any = None) -> Tensor:
    """A tensor that is float32 unless told otherwise, whatever the data. `asarray` keeps dtypes."""
    return xp.asarray(data, dtype_or_default(dtype, "array"), device=device)


def constant(value: ArrayLike, *, dtype: Any = None, device: Any = None) -> Tensor:
    """`asarray`."""
    return xp.asarray(value, dtype, device=device)


@with_requires_grad
def full(
    shape: Any, fill_value: Any = None, dtype: Any = None, *, device: Any = None, value: Any = None
) -> Tensor:
    """A tensor that holds one value everywhere. A Python int gives float32 too."""
    value = agreed("full", None, fill_value=fill_value, value=value)
    whole = h.scalar_kind(value) is int
    return xp.full(shape, value, dtype_or_default(dtype, "full") if whole else dtype, device=device)


def arange(
    start: Any = 0, stop: Any = None, step: Any = 1, dtype: Any = None, device: Any = None
) -> Tensor:
    """start, start + step, and so on, short of stop: in float32, even for integers."""
    return xp.arange(start, stop, step, dtype_or_default(dtype, "arange"), device=device)


def ndarange(shape: Any, dtype: Any = None, device: Any = None) -> Tensor:
    """0, 1, 2 and so on, in a shape."""
    shape = as_shape("ndarange", shape)
    return arange(math.prod(shape), dtype=dtype, device=device).reshape(shape)


def hann_window(
    window_length: int, *, periodic: bool = True, dtype: Any = None, device: Any = None
) -> Tensor:
    """sin²(pi k / n), where n is the length, or one less if the window is not periodic."""
    (n,) = map(int, as_shape("hann_window", [window_length]))
    window = np.hanning(n + 1)[:n] if periodic and n > 1 else np.hanning(n)
    return xp.asarray(window, dtype_or_default(dtype, "hann_window"), device=device)


def cast(x: ArrayLike, dtype: Any = None) -> Tensor:
    """x in another dtype."""
    return xp.copy(x) if dtype is None else xp.astype(x, as_dtype(dtype, "cast"))


def _reduction(function: Callable[..., Tensor], default: int | None) -> Callable[..., Tensor]:
    def reduce(x: ArrayLike, /, axis: Any = default, keepdims: bool = False, **options: Any) -> Any:
        if options or type(keepdims) is not bool:
            return function(x, **respelled(axis, keepdims, options, default))
        return function(x, axis, keepdims=keepdims)

    reduce.__name__ = reduce.__qualname__ = name = function.__name__
    reduce.__doc__ = f"`nabla.numpy.{name}` with axis={default}; also takes `axes` and `keep_dims`."
    return reduce


sum = reduce_sum = _reduction(xp.sum, None)
max = reduce_max = _reduction(xp.max, None)
min = reduce_min = _reduction(xp.min, None)
mean = _reduction(xp.mean, None)
argmax = _reduction(xp.argmax, -1)
argmin = _reduction(xp.argmin, -1)


def minmax(x: ArrayLike) -> dict[str, Tensor]:
    """The smallest and the largest element, under "min" and "max"."""
    return {"min": xp.min(x), "max": xp.max(x)}


def cumsum(
    x: ArrayLike,
    axis: Any = -1,
    exclusive: bool = False,
    reverse: bool = False,
    *,
    dtype: Any = None,
) -> Tensor:
    """Running sums, which may leave out the element itself, or start from the end."""
    value, axis = reduction.along("cumsum", reduction.widened("cumsum", x, dtype), axis)
    out = wrap(p.cumsum(value, axis=axis, reverse=bool(reverse)))
    if not exclusive:
        return out
    lead, early, late = (slice(None),) * axis, slice(-1), slice(1, None)
    source, target = (late, early) if reverse else (early, late)
    return xp.zeros_like(out).at[(*lead, target)].add(out[(*lead, source)])


def _axes(name: str, axis: Any, axes: Any) -> Any:
    """The older `axes=None` means no axis."""
    return axis if axes is ... else agreed(name, 0, axis=axis, axes=() if axes is None else axes)


def squeeze(x: ArrayLike, axis: Any = 0, *, axes: Any = ...) -> Tensor:
    """Removes axes of size 1, by default the first."""
    return xp.squeeze(x, _axes("squeeze", axis, axes))


def unsqueeze(x: ArrayLike, axis: Any = 0, *, axes: Any = ...) -> Tensor:
    """Adds axes of size 1."""
    return xp.expand_dims(x, _axes("unsqueeze", axis, axes))


def transpose(x: ArrayLike, axis1: Any = -2, axis2: int = -1, **options: Any) -> Tensor:
    """Exchanges two axes, by default the last two. Given a sequence, it permutes them."""
    if options:
        axis1 = agreed("transpose", -2, axis1=axis1, axis_1=options.pop("axis_1", -2))
        axis2 = agreed("transpose", -1, axis2=axis2, axis_2=options.pop("axis_2", -1))
    if options or axis1 is None or type(axis1) in (tuple, list):
        if axis2 != -1 or (options and axis1 != -2):
            raise TypeError("transpose: give two axes to exchange, or one order of all, not both")
        return xp.transpose(x, **options or {"axes": axis1})
    rank = tensor_of(x).ndim
    if rank < 2 and (axis1, axis2) == (-2, -1):
        return xp.copy(x)
    return xp.swapaxes(x, as_axis("transpose", axis1, rank), as_axis("transpose", axis2, rank))


def permute(x: ArrayLike, order: Sequence[int]) -> Tensor:
    """Permutes the axes."""
    return xp.transpose(x, order)


def rebind(x: ArrayLike, shape: Any) -> Tensor:
    """x, after a check that it has this shape."""
    if not h.same_shape((x := tensor_of(x))._shape, shape := as_shape("rebind", shape)):
        raise ValueError(f"rebind: expected the shape {shape}, but got {x.shape}")
    return +x


def split(x: ArrayLike, num_splits: Any, axis: int = 0) -> list[Tensor]:
    """Cuts into a number of equal parts, or into parts with a list of sizes."""
    if type(num_splits) not in (list, tuple):
        return xp.split(x, num_splits, axis)
    x, ends = tensor_of(x), list(itertools.accumulate(as_shape("split", num_splits)))
    if not ends or not h.same_size(ends[-1], x._shape[as_axis("split", axis, x.ndim)]):
        raise ValueError(
            f"split: the sizes {num_splits} do not add up to axis {axis} of {x.shape}. To cut at "
            "positions, use nabla.numpy.split."
        )
    return xp.split(x, ends[:-1], axis)


def chunk(x: ArrayLike, chunks: int, axis: int = 0) -> list[Tensor]:
    """Cuts into parts of size ceil(n / chunks); the last may be smaller."""
    x = tensor_of(x)
    n = int(x._shape[as_axis("chunk", axis, x.ndim)])
    if h.as_size("chunk", chunks) <= 0:
        raise ValueError(f"chunk: cannot make {chunks} chunks")
    size = -(-n // chunks) or 1
    return xp.split(x, range(size, n, size), axis)


def unbind(x: ArrayLike, axis: int = 0) -> list[Tensor]:
    """The slices along an axis, without that axis."""
    return list(xp.unstack(x, axis))


def pad(
    x: ArrayLike, paddings: Any = None, mode: Any = "constant", value: Any = None, **options: Any
) -> Tensor:
    """`nabla.numpy.pad`; or, as `pad(x, slices, shape)`, x at the slices among `value`s."""
    paddings = agreed("pad", None, paddings=paddings, pad_width=options.pop("pad_width", None))
    value = agreed("pad", None, value=value, constant_values=options.pop("constant_values", None))
    if type(mode) not in (tuple, list):
        return xp.pad(x, paddings, mode, constant_values=0 if value is None else value, **options)
    if options:
        raise TypeError(f"pad(x, slices, shape) does not take {', '.join(options)}")
    return xp.full_like(x, 0 if value is None else value, shape=mode).at[tuple(paddings)].set(x)


def _window(name: str, x: Tensor, start: Sequence[Any], size: Sequence[Any]) -> Iterator[Any]:
    """For each axis a slice, or the indices if its start is known only at run time."""
    if not len(start) == len(size) == x.ndim:
        raise ValueError(f"{name}: needs a start and a size for each axis of {x.shape}")
    for first, count, n in zip(map(size_behind, start), as_shape(name, size), x._shape):
        if type(first) is not Dim and not issubclass(type(first), (int, np.integer)):
            yield xp.where(first < 0, first + n, first) + xp.arange(count)
        elif -n <= first and (first := first if first >= 0 else first + n) + count <= n:
            yield slice(first, first + count)
        else:
            raise IndexError(f"{name}: start {start} and size {size} leave the shape {x.shape}")


def slice_tensor(x: ArrayLike, start: Sequence[Any], size: Sequence[int]) -> Tensor:
    """The block with a start and a size for each axis. A start may be traced."""
    x = tensor_of(x)
    window = list(_window("slice_tensor", x, start, size))
    x = x[tuple(k if type(k) is slice else slice(None) for k in window)]
    for axis, k in enumerate(window):
        x = x if type(k) is slice else xp.take(x, k, axis)
    return x


def slice_update(
    x: ArrayLike, update: ArrayLike, start: Sequence[Any], size: Sequence[int]
) -> Tensor:
    """x with the block that `slice_tensor` reads replaced."""
    x = tensor_of(x)
    window = list(_window("slice_update", x, start, size))
    moving = [axis for axis, k in enumerate(window) if type(k) is not slice]
    if len(moving) > 1:  # several arrays pick points, so every axis must become part of a grid
        lines = [xp.arange(k.start, k.stop) if type(k) is slice else k for k in window]
        window = xp.meshgrid(*lines, indexing="ij", sparse=True)
    return x.at[tuple(window)].set(update)


def take(x: Any, indices: ArrayLike = None, axis: int | None = 0, **options: Any) -> Tensor:
    """`nabla.numpy.take` along axis 0 by default. Without indices it collects a sharded tensor."""
    if indices is None:
        if options or axis not in (0, None):
            raise TypeError("take: without indices it collects all shards, and has no options")
        from ..parallel import unshard  # which would slow `import nabla`

        return unshard(x)
    return xp.take(x, indices, axis, **options)


gather = take


def scatter(x: Any, indices: ArrayLike, updates: ArrayLike, axis: int | None = None) -> Tensor:
    """x with the slices at the indices replaced, along axis 0 by default.

    Given a shape for x, it starts from zeros, and the default is the last axis.
    """
    fresh = type(x) is tuple
    x = xp.zeros_like(updates, shape=x) if fresh else tensor_of(x)
    axis = as_axis("scatter", -fresh if axis is None else axis, x.ndim)
    return x.at[(*[slice(None)] * axis, indices)].set(updates)


def as_interleaved_complex(x: ArrayLike) -> Tensor:
    """Pairs up the last axis: (..., 2n) becomes (..., n, 2)."""
    if not (x := tensor_of(x)).ndim or x._shape[-1] % 2:
        raise ValueError(f"as_interleaved_complex: the last size of {x.shape} must be even")
    return x.reshape(*x._shape[:-1], x._shape[-1] // 2, 2)


def view_as_real_interleaved(x: ArrayLike) -> Tensor:
    """Undoes `as_interleaved_complex`."""
    if (x := tensor_of(x)).ndim < 2 or x._shape[-1] != 2:
        raise ValueError(f"view_as_real_interleaved: expected (..., n, 2), but got {x.shape}")
    return x.flatten(-2)


def defaults(dtype: Any = None, device: Any = None) -> tuple[np.dtype, Device]:
    """The dtype and the device, with this thread's defaults in place of None."""
    place = devices.current_device() if device is None else devices.as_device(device)
    return dtype_or_default(dtype, "defaults"), place


@contextlib.contextmanager
def defaults_like(like: Tensor) -> Iterator[None]:
    """Within the block, new tensors get the dtype and the device of this one."""
    with default_dtype(like.dtype), devices.default_device(like.device):
        yield


def realize_all(*tensors: Any) -> tuple[Any, ...]:
    """`block_until_ready` for several tensors or pytrees."""
    return block_until_ready(tensors)


def xpr(fn: Callable[..., Any], *primals: Any) -> str:
    """The text of the Program that `trace` gives."""
    return str(trace(fn, *primals))
