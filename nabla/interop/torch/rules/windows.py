"""Convolution, pooling and interpolation. PyTorch's channels come before the spatial axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .... import numpy as xp
from .... import primitives as p
from ....ops import convolution
from ....ops.windows import windows
from ....tensors.dtypes import extremes
from ....tensors.handle import unwrap, wide, wrap
from . import channels
from .shapes import along
from .table import aten, each


def _per_axis(values: Any, rank: int) -> list[Any]:
    values = values if type(values) is list else [values]
    return values * rank if len(values) == 1 else values


@aten("convolution")
def _convolution(
    x: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    extra: Any,
    groups: int,
) -> Any:
    rank = weight.ndim - 2
    x, weight = (
        channels.last(x, x.ndim - rank - 1),
        xp.permute_dims(weight, (*range(2, rank + 2), 1, 0)),
    )
    padding = padding if type(padding) is str else [(n, n) for n in _per_axis(padding, rank)]
    options = {"stride": _per_axis(stride, rank), "dilation": _per_axis(dilation, rank)}
    if transposed:
        options["output_paddings"] = _per_axis(extra, rank)
    function = getattr(convolution, f"conv{rank}d{'_transpose' * transposed}")
    y = function(x, weight, bias=bias, padding=padding, groups=groups, **options)
    return channels.first(y, y.ndim - rank - 1)


@aten("conv1d conv2d conv3d")
def _conv(x: Any, w: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> Any:
    return _convolution(x, w, bias, stride, padding, dilation, False, 0, groups)


@aten("conv_transpose1d conv_transpose2d conv_transpose3d")
def _conv_transpose(
    x: Any, w: Any, bias: Any, stride: Any, padding: Any, extra: Any, groups: int, dilation: Any
) -> Any:
    return _convolution(x, w, bias, stride, padding, dilation, True, extra, groups)


@aten("unfold")
def _unfold(x: Any, dim: int, size: int, step: int) -> Any:
    axis = dim % x.ndim
    patches = p.windows(unwrap(x), axis=axis, size=size, stride=step, dilation=1)
    return xp.moveaxis(wrap(patches), axis + 1, -1)


def _pooled(
    x: Any, rank: int, reduce: Any, fill: Any, options: Any, ceil: bool, border: Any = None
) -> Any:
    """Reduces each window. Padding holds `border`, and whatever `ceil` adds beyond it `fill`."""
    kernel, stride, padding, dilation = (_per_axis(values, rank) for values in options)
    stride, pairs = stride or kernel, []
    x = channels.last(x, x.ndim - rank - 1)
    for n, k, step, pad, gap in zip(x.shape[-rank - 1 :], kernel, stride, padding, dilation):
        more = (gap * (k - 1) + 1 - n - 2 * pad) % step if ceil else 0
        if more and n + 2 * pad + more - gap * (k - 1) - 1 >= n + pad:
            more = 0  # the last window would start in the padding
        pairs.append((pad, pad + more) if border is None else (0, more))
    if border is not None:
        around = [(0, 0)] * (x.ndim - rank - 1) + [(n, n) for n in padding] + [(0, 0)]
        x = xp.pad(x, around, constant_values=border)
    patches = windows("pool", unwrap(x), tuple(kernel), stride, dilation, pairs, fill)
    return channels.first(
        reduce(wrap(patches), axis=tuple(range(-2 * rank, 0, 2))), x.ndim - rank - 1
    )


def _first_largest(patches: Any, axis: tuple[int, ...], by: Any = None) -> Any:
    """Of equal elements, the first in row-major order gets all of the gradient."""
    x = (patches if by is None else by).detach()
    taps = [x.shape[a] if a in axis else 1 for a in range(axis[0], 0)]
    order = xp.arange(math.prod(taps), 0, -1, dtype=xp.float32).reshape(taps)
    ranks = xp.where((x == x.max(axis, keepdims=True)) | (x != x), order, 0)
    return xp.where(order == ranks.max(axis, keepdims=True), patches, 0).sum(axis)


def _adaptive(x: Any, sizes: list[Any], reduce: Any) -> Any:
    """Cell i of m covers from floor(i n / m) up to ceil((i + 1) n / m)."""
    if all(m == 1 for m in sizes):
        return reduce(x, axis=tuple(range(-len(sizes), 0)), keepdims=True)
    for axis, m in enumerate(sizes, x.ndim - len(sizes)):
        if (n := x.shape[axis]) % m == 0:
            x = reduce(x.reshape((*x.shape[:axis], m, n // m, *x.shape[axis + 1 :])), axis=axis + 1)
        else:
            cells = [slice(i * n // m, -(-(i + 1) * n // m)) for i in range(m)]
            x = xp.stack([reduce(x[along(x, axis, cell)], axis=axis) for cell in cells], axis)
    return x


def _pools(rank: int) -> None:
    def largest(x: Any, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> Any:
        return _pooled(
            x, rank, _first_largest, extremes(x.dtype)[0], (kernel, stride, padding, dilation), ceil
        )

    def located(x: Any, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> Any:
        """The values, and the flat index in its plane of each."""
        options, plane, seen = (kernel, stride, padding, dilation), x.shape[-rank:], []

        def values(patches: Any, axis: Any) -> Any:
            seen.append(patches)
            return _first_largest(patches, axis)

        index = xp.broadcast_to(xp.arange(math.prod(plane)).reshape(plane), x.shape)
        y = _pooled(x, rank, values, extremes(x.dtype)[0], options, ceil)
        return y, _pooled(index, rank, partial(_first_largest, by=seen[0]), 0, options, ceil)

    def average(
        x: Any, kernel: Any, stride: Any, pad: Any, ceil: bool, count_pad: bool, divisor: Any = None
    ) -> Any:
        options = kernel, stride, pad, 1
        total = _pooled(wide(x), rank, xp.sum, 0, options, ceil)
        if divisor is None and (ceil or not count_pad):
            ones = xp.ones((1, *x.shape[-rank:]), total.dtype)
            divisor = _pooled(ones, rank, xp.sum, 0, options, ceil, int(count_pad))
        return total / (math.prod(_per_axis(kernel, rank)) if divisor is None else divisor)

    def adaptive_largest(x: Any, sizes: Any) -> Any:
        """The values, and the first flat index at which each is found."""
        sizes, plane = _per_axis(sizes, rank), x.shape[-rank:]
        index = xp.broadcast_to(xp.arange(math.prod(plane)).reshape(plane), x.shape)
        for axis in range(-1, -rank - 1, -1):
            n, m = int(x.shape[axis]), int(sizes[axis])
            starts, ends = np.arange(m) * n // m, -(-np.arange(1, m + 1) * n // m)
            cells = np.minimum(
                starts[:, None] + np.arange((ends - starts).max()), ends[:, None] - 1
            )
            x, index = (y[along(y, axis, cells)] for y in (x, index))
            best = xp.argmax(x, axis=axis, keepdims=True)
            x, index = (xp.squeeze(xp.take_along_axis(y, best, axis), axis) for y in (x, index))
        return x, index

    each(
        {
            f"max_pool{rank}d": largest,
            f"max_pool{rank}d_with_indices": located,
            f"avg_pool{rank}d": average,
            f"adaptive_max_pool{rank}d": adaptive_largest,
            f"adaptive_avg_pool{rank}d _adaptive_avg_pool{rank}d": lambda x, sizes: _adaptive(
                wide(x), _per_axis(sizes, rank), xp.mean
            ),
        }
    )


def _resized(x: Any, sizes: Any, factors: Any, taps: Callable[..., Any]) -> Any:
    """One axis at a time. `taps(n, m, step)` gives indices and weights, each a (count, m) array."""
    real = np.float64 if x.dtype == xp.float64 else np.float32  # which decides a position's floor
    x = wide(x)
    for i, axis in enumerate(range(2, x.ndim)):
        n = int(x.shape[axis])
        m = int(sizes[i] if sizes else n * factors[i])
        indices, weights = taps(
            n, np.arange(m, dtype=real), real(1 / factors[i]) if factors else real(n) / real(m)
        )
        picked = [x[along(x, axis, index)] for index in np.clip(indices, 0, n - 1).astype(np.int64)]
        if weights is not None:
            shape = (m, *[1] * (x.ndim - axis - 1))
            picked = [y * w.astype(real).reshape(shape) for y, w in zip(picked, weights)]
        x = sum(picked[1:], picked[0])
    return x


def _nearest(offset: float) -> Callable[..., Any]:
    def taps(n: int, places: Any, step: Any) -> Any:
        if not offset and len(places) in (n, 2 * n):  # PyTorch then ignores the factor
            step = n / len(places)
        return [np.floor((places + offset) * step)], None

    return lambda x, sizes, factors: _resized(x, sizes, factors, taps)


def _smooth(cubic: bool) -> Callable[..., Any]:
    def rule(x: Any, sizes: Any, corners: bool, factors: Any) -> Any:
        def taps(n: int, places: Any, step: Any) -> Any:
            if corners or (len(places) == n and not cubic):
                at = places * ((n - 1) / max(len(places) - 1, 1))
            else:
                at = np.maximum((places + 0.5) * step - 0.5, -1 if cubic else 0)
            indices = np.floor(at) + np.arange(-cubic, 2 + cubic)[:, None]
            d, a = abs(indices - at), -0.75  # Keys's cubic kernel, with PyTorch's constant
            near, far = ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
            return indices, np.where(d <= 1, near, far) if cubic else 1 - d

        return _resized(x, sizes, factors, taps)

    return rule


for _rank, _linear in enumerate(["linear", "bilinear", "trilinear"], 1):
    _pools(_rank)
    aten(f"upsample_nearest{_rank}d.vec")(_nearest(0))
    aten(f"_upsample_nearest_exact{_rank}d.vec")(_nearest(0.5))
    aten(f"upsample_{_linear}{_rank}d.vec")(_smooth(False))
aten("upsample_bicubic2d.vec")(_smooth(True))
