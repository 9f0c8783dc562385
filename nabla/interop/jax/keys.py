"""JAX's typed keys. Inside a jaxpr each is one uint64, so that the rules which move elements about
need not know that a key has two words."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ... import lax, random
from ... import primitives as p
from ...tensors.dtypes import DType
from ...tensors.handle import broadcast_together, unwrap, wrap
from ...tensors.tensor import Tensor
from ...transforms.vmap import vmap
from .unsupported import Unsupported


def packed(words: Tensor) -> Tensor:
    return lax.bitcast_convert_type(words, DType.uint64)


def unpacked(keys: Tensor) -> Tensor:
    return lax.bitcast_convert_type(keys, DType.uint32)


def _require_threefry(impl: Any) -> None:
    if impl.name != "threefry2x32":
        raise Unsupported(f"with {impl.name} keys; use the default, threefry2x32")


def _each(function: Callable[..., Tensor], *xs: Tensor) -> Tensor:
    """Applies a function of scalars to each element."""
    xs = tuple(map(wrap, broadcast_together("from_jax", [unwrap(x) for x in xs])))
    for _ in range(xs[0].ndim):
        function = vmap(function)
    return function(*xs)


def _drawing(function: Callable[[Tensor], Tensor], keys: Tensor) -> Tensor:
    import jax

    if not jax.config.jax_threefry_partitionable:
        raise Unsupported("with jax_threefry_partitionable=False, which gives other bits")
    return _each(lambda key: function(unpacked(key)), keys)


def _seed(seeds: Tensor, impl: Any) -> Tensor:
    _require_threefry(impl)
    words = seeds.astype(DType.uint64 if seeds.dtype.itemsize == 8 else DType.uint32)
    words = words.astype(DType.uint64)
    return (words << 32) | (words >> 32)  # a key's first word is the high one of its seed


def _wrap(words: Tensor, impl: Any) -> Tensor:
    _require_threefry(impl)
    return packed(words)


RULES: dict[str, Callable[..., Any]] = {
    "random_bits": lambda keys, bit_width, shape: _drawing(
        lambda key: random.bits(key, shape, np.dtype(f"uint{bit_width}")), keys
    ),
    "random_fold_in": lambda keys, data: packed(
        _each(lambda key, n: random.fold_in(unpacked(key), n), keys, data)
    ),
    "random_seed": _seed,
    "random_split": lambda keys, shape: packed(_drawing(lambda k: random.split(k, shape), keys)),
    "random_unwrap": unpacked,
    "random_wrap": _wrap,
    "threefry2x32": lambda *words: [
        wrap(x) for x in p.threefry(*broadcast_together("from_jax", [unwrap(w) for w in words]))
    ],
}
