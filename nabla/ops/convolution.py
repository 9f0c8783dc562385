"""Convolution (as cross-correlation) and pooling: sliding windows, then a contraction or reduction.

Channels come last, after one to three spatial axes; any axes before those, or none, are the batch.
`padding` is an int, one int for each spatial axis, a (before, after) for each, flat or nested,
"VALID" or "SAME". A negative amount crops. Windows overlap, so 16-bit floats are widened first.
"""

from __future__ import annotations

from typing import Any

from .. import primitives as p
from ..ir import Raw
from ..ir.types import refuse_complex
from ..tensors.dtypes import DType, extremes
from ..tensors.handle import ArrayLike, broadcast_raw, promote, unwrap, wide_raw, wrap
from ..tensors.tensor import Tensor
from . import reduction
from .windows import batch_rank, padded, padding_pairs, per_axis, windows

_LAYOUTS = {"input_layout": ("NHWC",), "filter_layout": ("RSCF", "HWIO")}


def _operands(name: str, rank: int, x: Any, filter: Any, bias: Any, **layouts: Any) -> list[Raw]:
    for option, layout in layouts.items():
        if layout is not None and getattr(layout, "name", layout) not in _LAYOUTS[option]:
            raise ValueError(
                f"{name}: the only {option} is {_LAYOUTS[option][0]}, not {layout}; "
                "reorder the axes with nb.permute"
            )
    x, w, *b = promote(x, filter, *([] if bias is None else [bias]))
    if x.dtype == DType.bool:
        raise TypeError(f"{name} does not take bool; convert it with .astype(...)")
    batch_rank(name, x, rank)
    if len(w.shape) != rank + 2 or 0 in w.shape[:rank]:
        raise ValueError(
            f"{name}: the filter must have {rank} non-empty spatial axes and then 2 of channels, "
            f"but has shape {w.shape}"
        )
    return [x, w, b[0] if b else None]


def _grouped(x: Raw, groups: int) -> Raw:
    """Splits the last axis. One group gets no axis, so that the contraction stays a plain one."""
    return x if groups == 1 else p.reshape(x, shape=(*x.shape[:-1], groups, x.shape[-1] // groups))


def _labels(first: int, rank: int, groups: int) -> tuple[tuple[int, ...], ...]:
    """The labels of the windows, the filter and the image with one pixel for each window."""
    batch = tuple(range(first))
    places, taps = (tuple(range(first + i, first + 2 * rank, 2)) for i in (0, 1))
    channel, feature, *group = range(first + 2 * rank, first + 2 * rank + 2 + (groups > 1))
    return (
        (*range(first + 2 * rank), *group, channel),
        (*taps, channel, *group, feature),
        (*batch, *places, *group, feature),
    )


def _with_bias(name: str, y: Raw, bias: Raw, dtype: Any) -> Tensor:
    if bias is not None and bias.shape != y.shape[-1:]:
        raise ValueError(f"{name}: the bias must have shape {y.shape[-1:]}, but has {bias.shape}")
    y = y if bias is None else p.add(y, broadcast_raw(wide_raw(bias), y.shape))
    return wrap(p.as_dtype(y, dtype))


def convolved(
    name: str, operands: list[Raw], stride: Any, dilation: Any, padding: Any, groups: Any
) -> Tensor:
    (x, w), bias, dtype = map(wide_raw, operands[:2]), operands[2], operands[0].dtype
    rank, (groups,) = len(w.shape) - 2, per_axis(name, "groups", groups, 1)
    if x.shape[-1] != w.shape[-2] * groups or w.shape[-1] % groups != 0:
        raise ValueError(
            f"{name}: x of shape {x.shape} in {groups} group(s) needs a filter of shape (..., "
            f"{x.shape[-1]} / {groups}, a multiple of {groups}), but got {w.shape}; "
            "channels come last"
        )
    patches = windows(name, x, w.shape[:rank], stride, dilation, padding)
    labels = _labels(len(x.shape) - rank - 1, rank, groups)
    y = p.dot(_grouped(patches, groups), _grouped(w, groups), labels=labels)
    return _with_bias(name, p.reshaped(y, (*y.shape[: len(x.shape) - 1], w.shape[-1])), bias, dtype)


def overlapped(
    name: str,
    operands: list[Raw],
    stride: Any,
    dilation: Any,
    padding: Any,
    output_paddings: Any,
    groups: Any,
) -> Tensor:
    (x, w), bias, dtype = map(wide_raw, operands[:2]), operands[2], operands[0].dtype
    rank, (groups,) = len(w.shape) - 2, per_axis(name, "groups", groups, 1)
    first = len(x.shape) - rank - 1
    if x.shape[-1] != w.shape[-1] or w.shape[-1] % groups != 0 or 0 in x.shape[first:-1]:
        raise ValueError(
            f"{name}: x must not be empty, and it and the filter must end with the same multiple "
            f"of {groups} channel(s), but their shapes are {x.shape} and {w.shape}"
        )
    strides = per_axis(name, "stride", stride, rank)
    dilations = per_axis(name, "dilation", dilation, rank)
    extra = per_axis(name, "output_paddings", output_paddings, rank, least=0)
    spans = [(k - 1) * d + 1 for k, d in zip(w.shape, dilations)]
    y = p.dot(_grouped(x, groups), _grouped(w, groups), labels=_labels(first, rank, groups)[::-1])
    y = p.reshaped(y, (*y.shape[: first + 2 * rank], groups * w.shape[-2]))
    for axis, (span, step, gap) in enumerate(zip(spans, strides, dilations), first):
        length = (x.shape[axis] - 1) * step + span
        y = p.overlap_add(y, axis=axis, length=length, stride=step, dilation=gap)
    pairs = padding_pairs(
        name, padding, [max(span - step, 0) for span, step in zip(spans, strides)]
    )
    if isinstance(padding, str) and padding.upper() == "SAME":
        extra = [n + max(step - span, 0) for n, span, step in zip(extra, spans, strides)]
    y = padded(name, y, [(-a, n - b) for (a, b), n in zip(pairs, extra)])
    return _with_bias(name, y, bias, dtype)


def conv1d(
    x: ArrayLike,
    filter: ArrayLike,
    *,
    stride: Any = 1,
    dilation: Any = 1,
    padding: Any = 0,
    groups: int = 1,
    bias: ArrayLike = None,
) -> Tensor:
    """Slides a filter (K, Cin / groups, Cout) over x (..., L, Cin), without flipping it."""
    operands = _operands("conv1d", 1, x, filter, bias)
    return convolved("conv1d", operands, stride, dilation, padding, groups)


def conv2d(
    x: ArrayLike,
    filter: ArrayLike,
    *,
    stride: Any = 1,
    dilation: Any = 1,
    padding: Any = 0,
    groups: int = 1,
    bias: ArrayLike = None,
    input_layout: Any = None,
    filter_layout: Any = None,
) -> Tensor:
    """Slides a filter (KH, KW, Cin / groups, Cout) over x (..., H, W, Cin), without flipping it.

    `padding` is an int, (h, w), (top, bottom, left, right), two pairs, "SAME" or "VALID".
    """
    layouts = {"input_layout": input_layout, "filter_layout": filter_layout}
    operands = _operands("conv2d", 2, x, filter, bias, **layouts)
    return convolved("conv2d", operands, stride, dilation, padding, groups)


def conv3d(
    x: ArrayLike,
    filter: ArrayLike,
    *,
    stride: Any = 1,
    dilation: Any = 1,
    padding: Any = 0,
    groups: int = 1,
    bias: ArrayLike = None,
) -> Tensor:
    """Slides a filter (KD, KH, KW, Cin / groups, Cout) over x (..., D, H, W, Cin)."""
    operands = _operands("conv3d", 3, x, filter, bias)
    return convolved("conv3d", operands, stride, dilation, padding, groups)


def conv1d_transpose(
    x: ArrayLike,
    filter: ArrayLike,
    *,
    stride: Any = 1,
    dilation: Any = 1,
    padding: Any = 0,
    output_paddings: Any = 0,
    groups: int = 1,
    bias: ArrayLike = None,
) -> Tensor:
    """The transpose of `conv1d` as a linear map; the filter is (K, Cout / groups, Cin)."""
    name = "conv1d_transpose"
    operands = _operands(name, 1, x, filter, bias)
    return overlapped(name, operands, stride, dilation, padding, output_paddings, groups)


def conv2d_transpose(
    x: ArrayLike,
    filter: ArrayLike,
    *,
    stride: Any = 1,
    dilation: Any = 1,
    padding: Any = 0,
    output_paddings: Any = 0,
    groups: int = 1,
    bias: ArrayLike = None,
    input_layout: Any = None,
    filter_layout: Any = None,
) -> Tensor:
    """The transpose of `conv2d` as a linear map; the filter is (KH, KW, Cout / groups, Cin).

    A size n becomes (n - 1) stride + (K - 1) dilation + 1 - before - after + output_paddings.
    """
    name = "conv2d_transpose"
    layouts = {"input_layout": input_layout, "filter_layout": filter_layout}
    operands = _operands(name, 2, x, filter, bias, **layouts)
    return overlapped(name, operands, stride, dilation, padding, output_paddings, groups)


def conv3d_transpose(
    x: ArrayLike,
    filter: ArrayLike,
    *,
    stride: Any = 1,
    dilation: Any = 1,
    padding: Any = 0,
    output_paddings: Any = 0,
    groups: int = 1,
    bias: ArrayLike = None,
) -> Tensor:
    """The transpose of `conv3d` as a linear map; the filter is (KD, KH, KW, Cout / groups, Cin)."""
    name = "conv3d_transpose"
    operands = _operands(name, 3, x, filter, bias)
    return overlapped(name, operands, stride, dilation, padding, output_paddings, groups)


def _pool(
    name: str, rank: int, x: ArrayLike, size: Any, stride: Any, dilation: Any, padding: Any
) -> Tensor:
    value, kernel = unwrap(x), tuple(per_axis(name, "kernel_size", size, rank))
    largest = name.startswith("max")
    if largest:
        refuse_complex(name, value.dtype)
    fill = extremes(value.dtype)[0] if largest else 0
    stride = kernel if stride is None else stride
    patches = windows(name, wide_raw(value), kernel, stride, dilation, padding, fill)
    taps = tuple(range(-2 * rank, 0, 2))
    out = (reduction.max if largest else reduction.mean)(wrap(patches), axis=taps)
    return out if patches.dtype == value.dtype else out.astype(value.dtype)


def avg_pool1d(
    x: ArrayLike, *, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1
) -> Tensor:
    """The mean of each window of x (..., L, C), padding included. By default they abut."""
    return _pool("avg_pool1d", 1, x, kernel_size, stride, dilation, padding)


def avg_pool2d(
    x: ArrayLike, *, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1
) -> Tensor:
    """The mean of each window of x (..., H, W, C), padding included. By default they abut."""
    return _pool("avg_pool2d", 2, x, kernel_size, stride, dilation, padding)


def avg_pool3d(
    x: ArrayLike, *, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1
) -> Tensor:
    """The mean of each window of x (..., D, H, W, C), padding included. By default they abut."""
    return _pool("avg_pool3d", 3, x, kernel_size, stride, dilation, padding)


def max_pool1d(
    x: ArrayLike, *, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1
) -> Tensor:
    """The largest of each window of x (..., L, C), padding ignored. Ties share the gradient."""
    return _pool("max_pool1d", 1, x, kernel_size, stride, dilation, padding)


def max_pool2d(
    x: ArrayLike, *, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1
) -> Tensor:
    """The largest of each window of x (..., H, W, C), padding ignored. Ties share the gradient."""
    return _pool("max_pool2d", 2, x, kernel_size, stride, dilation, padding)


def max_pool3d(
    x: ArrayLike, *, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1
) -> Tensor:
    """The largest of each window of x (..., D, H, W, C), padding ignored."""
    return _pool("max_pool3d", 3, x, kernel_size, stride, dilation, padding)
