"""Normalization layers. Channels are on the last axis, and statistics have at least 32 bits."""

from __future__ import annotations

import math
from typing import Any

from .. import primitives as p
from ..ir import Dim
from ..ops.creation import ones, zeros
from ..ops.elementwise import sqrt
from ..ops.reduction import accumulating
from ..parallel.collectives import pmean, psum
from ..tensors.handle import ArrayLike, as_shape, assign, unwrap, wrap
from ..tensors.number import size_behind
from ..tensors.scope import scopes
from ..tensors.tensor import Tensor
from . import functional as F
from .checks import configure, positive, require_features
from .module import Module
from .moments import affine, excess


class _Norm(Module):
    weight: Tensor | None
    bias: Tensor | None

    def __init__(self, shape: Any, eps: float, weight: bool, bias: bool, dtype: Any) -> None:
        self.normalized_shape: Any = as_shape(type(self).__name__, shape)
        self.eps = eps
        self.register_parameter("weight", ones(shape, dtype) if weight else None)
        self.register_parameter("bias", zeros(shape, dtype) if bias else None)

    def _axes(self, x: ArrayLike) -> tuple[int, ...]:
        require_features(self, x, *self.normalized_shape)
        return tuple(range(-len(self.normalized_shape), 0))

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


class LayerNorm(_Norm):
    """`functional.layer_norm` over the last axes, which have the shape `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        *,
        dtype: Any = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, elementwise_affine, dtype)

    def forward(self, x: ArrayLike) -> Tensor:
        return F.layer_norm(x, self.weight, self.bias, self.eps, self._axes(x))


class RMSNorm(_Norm):
    """`functional.rms_norm` over the last axes, which have the shape `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-6,
        elementwise_affine: bool = True,
        *,
        dtype: Any = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, False, dtype)

    def forward(self, x: ArrayLike) -> Tensor:
        return F.rms_norm(x, self.weight, self.eps, self._axes(x))


class GroupNorm(_Norm):
    """`functional.group_norm` of (batch, ..., num_channels). For `vmap`, give `spatial_dims`."""

    spatial_dims: int | None = None

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        spatial_dims: int | None = None,
        dtype: Any = None,
    ) -> None:
        self.num_groups, _ = positive(self, num_groups=num_groups, num_channels=num_channels)
        if num_channels % num_groups:
            raise ValueError(f"GroupNorm: {num_channels} channels do not make {num_groups} groups")
        super().__init__(num_channels, eps, affine, affine, dtype)
        configure(self, spatial_dims=spatial_dims)

    def forward(self, x: ArrayLike) -> Tensor:
        require_features(self, x, *self.normalized_shape)
        return F.group_norm(
            x, self.num_groups, self.weight, self.bias, self.eps, spatial_dims=self.spatial_dims
        )


class BatchNorm(_Norm):
    """Standardizes each channel of (..., num_features) over all the other axes.

    In training it uses the batch's statistics, and moves the buffers `running_mean` and
    `running_var` (unbiased) towards them by `momentum`; after `eval()` it uses the buffers. Under
    a transform other than `compile`, train through `Module.apply`. With `axis_name`, the batch
    also spans that axis of a `vmap` or a mesh.
    """

    running_mean: Tensor
    running_var: Tensor
    # In bfloat16, a tenth of the way from 98 to 100 is 98.
    _wide_buffers = "running_mean", "running_var"

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        axis_name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(positive(self, num_features=num_features), eps, affine, affine, dtype)
        if not 0 <= momentum <= 1:
            raise ValueError(f"BatchNorm: momentum must be in [0, 1], but is {momentum}")
        self.momentum, self.axis_name = momentum, axis_name
        self.track_running_stats = track_running_stats
        if track_running_stats:
            start, _ = accumulating("BatchNorm", zeros(num_features, dtype))
            self.register_buffer("running_mean", start)
            self.register_buffer("running_var", start + 1)

    def forward(self, x: ArrayLike) -> Tensor:
        require_features(self, x, *self.normalized_shape)
        x, dtype = accumulating("BatchNorm", x)
        if self.training or not self.track_running_stats:
            centred, variance = self._statistics(x)
        else:
            centred = x - self.running_mean.detach()
            variance, _ = accumulating("BatchNorm", self.running_var.detach())
        y = centred * (1 / sqrt(variance + self.eps))
        return affine("BatchNorm", y, dtype, self.weight, self.bias)

    def _statistics(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """x - mean and the variance, both of x without its `excess`."""
        axes = tuple(range(x.ndim - 1))

        def shared(y: Tensor) -> Tensor:
            return y if self.axis_name is None else pmean(y, self.axis_name)

        count: Any = math.prod(x._shape[:-1])
        if self.axis_name is not None:
            count = count * size_behind(psum(1, self.axis_name))
        message = (
            f"BatchNorm: a batch of shape {x._shape} has fewer than two values for each channel. "
            "Call eval(), or under vmap give both the same axis_name."
        )
        if type(count) is Dim:
            size = unwrap(count)
            p.check(unwrap(wrap(size) > 1), size, error="ValueError", message=message)
        elif type(count) is int and count < 2:
            raise ValueError(message)
        factor = shared(excess(x, axes).reshape(x._shape[-1]))
        x = x * (1 / factor)
        mean = shared(x.mean(axes))
        centred = x - mean
        variance = shared((centred**2).mean(axes))
        if self.training and self.track_running_stats:
            self._track(self.running_mean, mean * factor)
            self._track(self.running_var, variance * count / (count - 1) * factor * factor)
        return centred, variance

    def _track(self, buffer: Tensor, value: Tensor) -> None:
        scope = scopes.innermost
        if scope and scope is not scopes.capture and buffer._born < scope.start:
            raise RuntimeError(
                f"BatchNorm cannot update its statistics in place under {scope.name}. Write "
                "`out, model = model.apply(x)` and return that model too (for grad, with "
                "has_aux=True), or call model.eval()."
            )
        old, _ = accumulating("BatchNorm", buffer)
        moved = (1 - self.momentum) * old + self.momentum * value
        assign(buffer, unwrap(moved.detach(), old.dtype))
