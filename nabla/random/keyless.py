"""Random functions that take no key, and the hidden stream that they draw from."""

from __future__ import annotations

from typing import Any

from .. import primitives as p
from ..ir import type_of
from ..primitives.shape import accumulator
from ..tensors.devices import place
from ..tensors.dtypes import DType
from ..tensors.handle import ArrayLike, unwrap, value_of, wrap
from ..tensors.scope import scopes
from ..tensors.stream import GLOBAL, next_key
from ..tensors.tensor import Tensor
from .continuous import between, float_dtype, spread, standard_normal
from .keys import key


def _require_no_transform(name: str) -> None:
    if scopes.innermost:
        raise RuntimeError(
            f"{name} cannot be called under {scopes.innermost.name}. Call it before, or pass in a "
            "key and use the functions of nb.random."
        )


def seed(seed: ArrayLike) -> None:
    """Restarts the stream behind `nb.uniform`, `nb.normal`, dropout and the initialisers."""
    _require_no_transform("nb.seed")
    GLOBAL.words, GLOBAL.count = key(seed).to_numpy(), 0


def get_state() -> Tensor:
    """Where the hidden stream stands, as an int64[3] tensor: its key and its count of draws."""
    _require_no_transform("nb.random.get_state")
    return wrap(unwrap([*GLOBAL.words.tolist(), GLOBAL.count]))


def set_state(state: ArrayLike) -> None:
    """Puts the hidden stream back to where `get_state` found it."""
    _require_no_transform("nb.random.set_state")
    array = value_of(wrap(unwrap(state)), "set_state")
    fits = array.shape == (3,) and array.dtype == DType.int64
    if not fits or array.min() < 0 or array[:2].max() >= 2**32:
        found = array if fits else type_of(array)
        raise ValueError(f"set_state: expected a result of get_state(), but got {found}")
    GLOBAL.words, GLOBAL.count = array[:2].astype(DType.uint32), int(array[2])


def _require_shape_first(name: str, shape: Any, last: Any) -> None:
    """In NumPy's order, `normal(0, 1, (2,))`, the arguments would fit and give an empty tensor."""
    if type(last) is tuple and type(shape) not in (tuple, list):
        raise TypeError(f"{name}: the shape comes first, as in nb.{name}({last}, 0.0, 1.0)")


def uniform(
    shape: Any = (),
    low: ArrayLike = 0.0,
    high: ArrayLike = 1.0,
    *,
    dtype: Any = None,
    device: Any = None,
) -> Tensor:
    """Uniform on [low, high). Every call draws afresh, inside a compiled function too."""
    _require_shape_first("uniform", shape, high)
    dtype = float_dtype("uniform", dtype)
    return wrap(place(between("uniform", next_key(), shape, dtype, low, high), device))


def normal(
    shape: Any = (),
    mean: ArrayLike = 0.0,
    std: ArrayLike = 1.0,
    *,
    dtype: Any = None,
    device: Any = None,
) -> Tensor:
    """Normally distributed. Every call draws afresh, inside a compiled function too."""
    _require_shape_first("normal", shape, std)
    dtype = float_dtype("normal", dtype)
    wide = accumulator(dtype)
    centre, scale = spread("normal", shape, unwrap(mean, wide), unwrap(std, wide))
    draw = standard_normal(next_key(), scale.shape, wide)
    return wrap(place(p.as_dtype(p.add(p.mul(draw, scale), centre), dtype), device))
