"""The sliding windows behind convolution and pooling, and the options that place them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .. import primitives as p
from ..ir import Raw, Shape, Size
from ..tensors.dtypes import DType
from ..tensors.handle import as_size

Pairs = list[tuple[Size, Size]]


def per_axis(name: str, what: str, value: Any, rank: int, least: int = 1) -> list[int]:
    items = value if isinstance(value, (tuple, list)) else [value] * rank
    sizes = [int(as_size(name, n)) for n in items]
    if len(sizes) != rank or min(sizes) < least:
        raise ValueError(f"{name}: {what} must be {rank} integer(s) from {least} up, not {value}")
    return sizes


def padding_pairs(name: str, padding: Any, same: Sequence[Size]) -> Pairs:
    """(before, after) for each axis; `same` is the total that "SAME" stands for on each."""
    rank = len(same)
    if isinstance(padding, str):
        if padding.upper() in ("SAME", "VALID"):
            return [(n // 2, n - n // 2) if padding.upper() == "SAME" else (0, 0) for n in same]
    else:
        items = padding if isinstance(padding, (tuple, list)) else [padding] * rank
        if len(items) == 2 * rank:
            items = list(zip(items[::2], items[1::2]))
        pairs = [pair if isinstance(pair, (tuple, list)) else (pair, pair) for pair in items]
        if [len(pair) for pair in pairs] == [2] * rank:
            return [(as_size(name, a), as_size(name, b)) for a, b in pairs]
    raise ValueError(
        f'{name}: padding must be "SAME", "VALID", an int, {rank} int(s) or {rank} '
        f"(before, after) pair(s), not {padding!r}"
    )


def padded(name: str, x: Raw, pairs: Pairs, fill: Any = 0) -> Raw:
    first = len(x.shape) - 1 - len(pairs)
    start = (*[0] * first, *(max(a, 0) for a, _ in pairs), 0)
    sizes = [n + max(a, 0) + max(b, 0) for n, (a, b) in zip(x.shape[first:], pairs)]
    if (shape := (*x.shape[:first], *sizes, x.shape[-1])) != x.shape:
        region = {"start": start, "shape": shape, "step": (1,) * len(shape)}
        grown = p.pad(x, **region)
        if fill != 0:
            inside = p.pad(p.full(x.shape, True, DType.bool), **region)
            grown = p.select(inside, grown, p.like(grown, fill))
        x = grown
    for axis, (a, b) in enumerate(pairs, first):
        if a < 0 or b < 0:
            if (left := x.shape[axis] + min(a, 0) + min(b, 0)) < 0:
                raise ValueError(f"{name}: the padding crops more than all of the shape {x.shape}")
            x = p.slice_axis(x, axis, max(-a, 0), left)
    return x


def batch_rank(name: str, x: Raw, rank: int) -> int:
    if len(x.shape) <= rank:
        axes = ("length", "height, width", "depth, height, width")[rank - 1]
        raise ValueError(f"{name}: x must have shape (..., {axes}, channels), but has {x.shape}")
    return len(x.shape) - rank - 1


def windows(
    name: str, x: Raw, kernel: Shape, stride: Any, dilation: Any, padding: Any, fill: Any = 0
) -> Raw:
    """Each spatial axis becomes two: the window's position, and the place within it."""
    rank, shape = len(kernel), x.shape
    first = batch_rank(name, x, rank)
    strides = per_axis(name, "stride", stride, rank)
    dilations = per_axis(name, "dilation", dilation, rank)
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations)]
    same: list[Size] = [0] * rank
    if isinstance(padding, str):
        same = [max(k - 1 - (n - 1) % s, 0) for n, k, s in zip(shape[first:], spans, strides)]
    x = padded(name, x, padding_pairs(name, padding, same), fill)
    if any(n < span for n, span in zip(x.shape[first:], spans)):
        raise ValueError(
            f"{name}: a window of {tuple(spans)} does not fit into x, whose shape {shape} is "
            f"{x.shape[first:-1]} after padding; channels come last"
        )
    for i, (size, step, gap) in enumerate(zip(kernel, strides, dilations)):
        x = p.windows(x, axis=first + 2 * i, size=int(size), stride=step, dilation=gap)
    return x
