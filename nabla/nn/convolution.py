"""Convolution and pooling layers over (..., *space, channels)."""

from __future__ import annotations

import math
from typing import Any

from ..ops import convolution as ops
from ..ops.creation import zeros
from ..ops.windows import padding_pairs, per_axis
from ..random.keyless import normal
from ..tensors.handle import ArrayLike
from ..tensors.tensor import Tensor
from .checks import positive, require_features
from .module import Module
from .noise import using_key


class _Sliding(Module):
    _rank: int  # how many spatial axes it has
    _function: Any

    def _place(self, kernel_size: Any, stride: Any, padding: Any, dilation: Any) -> None:
        """Checks the options where the layer is made, and not at its first call."""
        name, rank = type(self).__name__, self._rank
        self.kernel_size = tuple(per_axis(name, "kernel_size", kernel_size, rank))
        per_axis(name, "stride", stride, rank)
        per_axis(name, "dilation", dilation, rank)
        padding_pairs(name, padding, [0] * rank)

    def _slide(self, *operands: ArrayLike, **options: Any) -> Tensor:
        steps = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        return type(self)._function(*operands, **steps, **options)

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}"


class _Conv(_Sliding):
    weight: Tensor
    bias: Tensor | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        dtype: Any = None,
        key: ArrayLike = None,
    ) -> None:
        self._place(kernel_size, stride, padding, dilation)
        self.in_channels, self.out_channels, self.groups = positive(
            self, in_channels=in_channels, out_channels=out_channels, groups=groups
        )
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{type(self).__name__}: {in_channels} and {out_channels} channels do not make "
                f"{groups} groups"
            )
        self.stride, self.padding, self.dilation = stride, padding, dilation
        split, whole = (in_channels, out_channels)[:: -1 if isinstance(self, _Transposed) else 1]
        std = math.sqrt(2 / (math.prod(self.kernel_size) * in_channels // groups))
        with using_key(key):
            weight = normal((*self.kernel_size, split // groups, whole), 0.0, std, dtype=dtype)
        self.register_parameter("weight", weight)
        self.register_parameter("bias", zeros(out_channels, weight.dtype) if bias else None)

    def forward(self, x: ArrayLike) -> Tensor:
        require_features(self, x, self.in_channels, rank=self._rank + 1)
        extra = {"output_paddings": self.output_padding} if isinstance(self, _Transposed) else {}
        return self._slide(x, self.weight, bias=self.bias, groups=self.groups, **extra)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}"


class _Transposed(_Conv):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Any = 1,
        *,
        dtype: Any = None,
        key: ArrayLike = None,
    ) -> None:
        per_axis(type(self).__name__, "output_padding", output_padding, self._rank, least=0)
        sizes = in_channels, out_channels, kernel_size
        super().__init__(*sizes, stride, padding, dilation, groups, bias, dtype=dtype, key=key)
        self.output_padding = output_padding


class _Pool(_Sliding):
    def __init__(
        self, kernel_size: Any, stride: Any = None, padding: Any = 0, *, dilation: Any = 1
    ) -> None:
        stride = kernel_size if stride is None else stride
        self._place(kernel_size, stride, padding, dilation)
        self.stride, self.padding, self.dilation = stride, padding, dilation

    def forward(self, x: ArrayLike) -> Tensor:
        return self._slide(x, kernel_size=self.kernel_size)


class Conv1d(_Conv):
    """`nb.conv1d` over (..., L, C); `weight` is (K, in / groups, out)."""

    _rank, _function = 1, ops.conv1d


class Conv2d(_Conv):
    """`nb.conv2d` over (..., H, W, C); `weight` is (KH, KW, in / groups, out)."""

    _rank, _function = 2, ops.conv2d


class Conv3d(_Conv):
    """`nb.conv3d` over (..., D, H, W, C); `weight` is (KD, KH, KW, in / groups, out)."""

    _rank, _function = 3, ops.conv3d


class ConvTranspose1d(_Transposed):
    """`nb.conv1d_transpose` over (..., L, C); `weight` is (K, out / groups, in)."""

    _rank, _function = 1, ops.conv1d_transpose


class ConvTranspose2d(_Transposed):
    """`nb.conv2d_transpose` over (..., H, W, C); `weight` is (KH, KW, out / groups, in)."""

    _rank, _function = 2, ops.conv2d_transpose


class ConvTranspose3d(_Transposed):
    """`nb.conv3d_transpose` over (..., D, H, W, C); `weight` is (KD, KH, KW, out / groups, in)."""

    _rank, _function = 3, ops.conv3d_transpose


class MaxPool1d(_Pool):
    """`nb.max_pool1d` over (..., L, C)."""

    _rank, _function = 1, ops.max_pool1d


class MaxPool2d(_Pool):
    """`nb.max_pool2d` over (..., H, W, C)."""

    _rank, _function = 2, ops.max_pool2d


class MaxPool3d(_Pool):
    """`nb.max_pool3d` over (..., D, H, W, C)."""

    _rank, _function = 3, ops.max_pool3d


class AvgPool1d(_Pool):
    """`nb.avg_pool1d` over (..., L, C)."""

    _rank, _function = 1, ops.avg_pool1d


class AvgPool2d(_Pool):
    """`nb.avg_pool2d` over (..., H, W, C)."""

    _rank, _function = 2, ops.avg_pool2d


class AvgPool3d(_Pool):
    """`nb.avg_pool3d` over (..., D, H, W, C)."""

    _rank, _function = 3, ops.avg_pool3d
