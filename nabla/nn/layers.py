"""Dense and embedding layers, dropout, activations, and `Sequential`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ..ops.creation import zeros
from ..tensors.handle import ArrayLike
from ..tensors.tensor import Tensor
from . import functional as F
from .checks import check_probability, configure, positive, require_features
from .convolution import Conv2d  # noqa: F401  # pickles name it by this path
from .module import Module
from .noise import using_key


class Linear(Module):
    """x @ weight + bias, with `weight` (in, out) and `bias` (1, out): a vector gives (1, out).

    With `flat_bias`, `bias` is (out,) and a vector gives (out,), which suits an example in `vmap`.
    """

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        flat_bias: bool = False,
        dtype: Any = None,
        key: ArrayLike = None,
    ) -> None:
        shape = positive(self, in_features=in_features, out_features=out_features)
        self.in_features, self.out_features = shape
        with using_key(key):
            self.register_parameter("weight", F.xavier_normal(shape, dtype=dtype))
        offsets = zeros(shape[1] if flat_bias else (1, shape[1]), self.weight.dtype)
        self.register_parameter("bias", offsets if bias else None)

    def forward(self, x: ArrayLike) -> Tensor:
        require_features(self, x, self.weight.shape[-2])  # type: ignore[arg-type]
        return F.linear(x, self.weight, self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        flat = len(getattr(self.bias, "shape", ())) == 1
        return f"{sizes}, bias={self.bias is not None}{', flat_bias=True' * flat}"


class Embedding(Module):
    """A table `weight` (num_embeddings, embedding_dim), whose rows integers look up.

    Row `padding_idx` starts as zeros, and gets no gradient from a look-up.
    """

    weight: Tensor
    padding_idx: int | None = None

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        dtype: Any = None,
        key: ArrayLike = None,
    ) -> None:
        shape = positive(self, num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        self.num_embeddings, self.embedding_dim = shape
        with using_key(key):
            weight = F.xavier_normal(shape, dtype=dtype)
        if padding_idx is not None:
            self.padding_idx = F.padding_row("Embedding", padding_idx, shape[0])
            weight = weight.at[self.padding_idx].set(0)
        self.register_parameter("weight", weight)

    def forward(self, indices: ArrayLike) -> Tensor:
        return F.embedding(indices, self.weight, self.padding_idx)

    def extra_repr(self) -> str:
        padding = f", padding_idx={self.padding_idx}" * (self.padding_idx is not None)
        return f"num_embeddings={self.num_embeddings}, embedding_dim={self.embedding_dim}{padding}"


class Dropout(Module):
    """`functional.dropout` while training, and the identity after `eval()`."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = check_probability("Dropout", p)

    def forward(self, x: ArrayLike, *, key: ArrayLike = None) -> Tensor:
        return F.dropout(x, self.p, self.training, key=key)

    def extra_repr(self) -> str:
        return f"p={self.p}"


class Softmax(Module):
    """exp(x) / sum(exp(x)) along an axis."""

    def __init__(self, axis: int = -1) -> None:
        self.axis = axis

    def forward(self, x: ArrayLike) -> Tensor:
        return F.softmax(x, axis=self.axis)


class LogSoftmax(Module):
    """log(softmax(x)) along an axis."""

    def __init__(self, axis: int = -1) -> None:
        self.axis = axis

    def forward(self, x: ArrayLike) -> Tensor:
        return F.log_softmax(x, axis=self.axis)


class ReLU(Module):
    """max(x, 0)."""

    def forward(self, x: ArrayLike) -> Tensor:
        return F.relu(x)


class LeakyReLU(Module):
    """x from zero up, and negative_slope x below."""

    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: ArrayLike) -> Tensor:
        return F.leaky_relu(x, self.negative_slope)


class ELU(Module):
    """x above zero, and alpha (exp(x) - 1) elsewhere."""

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = alpha

    def forward(self, x: ArrayLike) -> Tensor:
        return F.elu(x, self.alpha)


class GELU(Module):
    """x Φ(x): exact, or with `approximate="tanh"` in its tanh form."""

    approximate: bool | str = "none"

    def __init__(self, approximate: bool | str = "none") -> None:
        configure(self, approximate=approximate)

    def forward(self, x: ArrayLike) -> Tensor:
        return F.gelu(x, self.approximate)


class Softplus(Module):
    """log(1 + exp(x))."""

    def forward(self, x: ArrayLike) -> Tensor:
        return F.softplus(x)


class Mish(Module):
    """x tanh(softplus(x))."""

    def forward(self, x: ArrayLike) -> Tensor:
        return F.mish(x)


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
    """Applies modules or functions in turn. They are named "0", "1", ..., or by one dict's keys.

    A call's `key` serves every dropout inside, however deep.
    """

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

    def forward(self, x: Any, *, key: ArrayLike = None) -> Any:
        with using_key(key):
            for layer in self:
                x = layer(x)
        return x

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*[*self][index]) if isinstance(index, slice) else [*self][index]
