"""Dense, convolutional and embedding layers, activations, and `Sequential`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from ..ops.convolution import conv2d
from ..ops.creation import zeros
from ..random.keyless import normal
from ..tensors.handle import ArrayLike, as_size, unwrap
from ..tensors.tensor import Tensor
from . import functional as F
from .module import Module


def positive(layer: Module, **sizes: Any) -> list[int]:
    """The sizes as ints, each of which must be at least 1."""
    name = type(layer).__name__
    for key, size in sizes.items():
        if as_size(f"{name}: {key}", size) < 1:
            raise ValueError(f"{name}: {key} must be at least 1, but is {size}")
    return [int(size) for size in sizes.values()]


def require_features(layer: Module, x: ArrayLike, *sizes: int, rank: int = 0) -> None:
    """Checks the last axes of a layer's input, and that it has at least `rank` axes."""
    shape = unwrap(x).shape
    if shape[max(len(shape) - len(sizes), 0) :] != sizes or len(shape) < rank:
        expected = ", ".join(["...", *["n"] * (rank - len(sizes)), *map(str, sizes)])
        raise ValueError(
            f"{type(layer).__name__}: expected the shape ({expected}), but got {shape}"
        )


class Linear(Module):
    """x @ weight + bias, with `weight` (in, out) and `bias` (1, out): a vector gives (1, out)."""

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, *, dtype: Any = None
    ) -> None:
        shape = positive(self, in_features=in_features, out_features=out_features)
        self.in_features, self.out_features = shape
        self.register_parameter("weight", F.xavier_normal(shape, dtype=dtype))
        self.register_parameter("bias", zeros((1, shape[1]), self.weight.dtype) if bias else None)

    def forward(self, x: ArrayLike) -> Tensor:
        require_features(self, x, self.weight.shape[-2])  # type: ignore[arg-type]
        return F.linear(x, self.weight, self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"


class Conv2d(Module):
    """`nb.conv2d` over (..., H, W, in_channels), with `weight` (KH, KW, in / groups, out)."""

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        dtype: Any = None,
    ) -> None:
        window = kernel_size if isinstance(kernel_size, (tuple, list)) else (kernel_size,) * 2
        if len(window) != 2:
            raise ValueError(f"Conv2d: kernel_size must be one size or two, but is {kernel_size}")
        self.kernel_size = tuple(positive(self, height=window[0], width=window[1]))
        self.in_channels, self.out_channels, self.groups = positive(
            self, in_channels=in_channels, out_channels=out_channels, groups=groups
        )
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"Conv2d: {in_channels} and {out_channels} channels do not make {groups} groups"
            )
        self.stride, self.padding, self.dilation = stride, padding, dilation
        shape = (*self.kernel_size, in_channels // groups, out_channels)
        std = math.sqrt(2 / math.prod(shape[:3]))
        self.register_parameter("weight", normal(shape, 0.0, std, dtype=dtype))
        self.register_parameter("bias", zeros(shape[3:], self.weight.dtype) if bias else None)

    def forward(self, x: ArrayLike) -> Tensor:
        require_features(self, x, self.in_channels, rank=3)
        steps = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        return conv2d(x, self.weight, bias=self.bias, groups=self.groups, **steps)

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding}"
        )


class Embedding(Module):
    """A table `weight` (num_embeddings, embedding_dim), whose rows integers look up."""

    weight: Tensor

    def __init__(self, num_embeddings: int, embedding_dim: int, *, dtype: Any = None) -> None:
        shape = positive(self, num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        self.num_embeddings, self.embedding_dim = shape
        self.register_parameter("weight", F.xavier_normal(shape, dtype=dtype))

    def forward(self, indices: ArrayLike) -> Tensor:
        return F.embedding(indices, self.weight)

    def extra_repr(self) -> str:
        return f"num_embeddings={self.num_embeddings}, embedding_dim={self.embedding_dim}"


class Dropout(Module):
    """`functional.dropout` while training, and the identity after `eval()`."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = F.check_probability("Dropout", p)

    def forward(self, x: ArrayLike) -> Tensor:
        return F.dropout(x, self.p, self.training)

    def extra_repr(self) -> str:
        return f"p={self.p}"


class Softmax(Module):
    """exp(x) / sum(exp(x)) along an axis."""

    def __init__(self, axis: int = -1) -> None:
        self.axis = axis

    def forward(self, x: ArrayLike) -> Tensor:
        return F.softmax(x, axis=self.axis)


class ReLU(Module):
    """max(x, 0)."""

    def forward(self, x: ArrayLike) -> Tensor:
        return F.relu(x)


class GELU(Module):
    """x Φ(x), in its exact form."""

    def forward(self, x: ArrayLike) -> Tensor:
        return F.gelu(x)


class Sigmoid(Module):
    """1 / (1 + exp(-x))."""

    def forward(self, x: ArrayLike) -> Tensor:
        return F.sigmoid(x)


class Tanh(Module):
    """The hyperbolic tangent."""

    def forward(self, x: ArrayLike) -> Tensor:
        return F.tanh(x)


class SiLU(Module):
    """x sigmoid(x)."""

    def forward(self, x: ArrayLike) -> Tensor:
        return F.silu(x)


class Sequential(Module):
    """Applies modules or functions in turn. They are named "0", "1", ..., or by one dict's keys."""

    def __init__(self, *layers: Any) -> None:
        named = len(layers) == 1 and isinstance(layers[0], Mapping)
        items = dict(layers[0]) if named else {str(i): layer for i, layer in enumerate(layers)}
        self._names = tuple(items)
        for name, layer in items.items():
            if not callable(layer):
                raise TypeError(
                    f"Sequential: layer {name} is a {type(layer).__name__}, which cannot be called"
                )
            if hasattr(self, name):
                raise ValueError(f"Sequential: a layer cannot be named {name!r}")
            setattr(self, name, layer)

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*[*self][index]) if isinstance(index, slice) else [*self][index]
