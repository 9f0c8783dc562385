"""Where a layer's random numbers come from, and dropout."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ..ir import Raw
from ..ops.creation import asarray
from ..ops.elementwise import where
from ..ops.reduction import accumulating
from ..random.keyless import uniform
from ..random.keys import as_key
from ..tensors.dtypes import DType
from ..tensors.handle import ArrayLike
from ..tensors.scope import scopes
from ..tensors.stream import Stream
from ..tensors.tensor import Tensor
from .checks import check_probability


class _KeyStream(Stream):
    def __init__(self, words: Raw) -> None:
        self.words = words

    def key(self) -> Raw:
        return self.words


@contextlib.contextmanager
def using_key(key: ArrayLike) -> Iterator[None]:
    """Within the block, initial weights, dropout and `nb.normal` and its kin draw from `key`.

    Draw n uses `fold_in(key, n)`, and the stream of `nb.seed` stands still. None changes nothing.
    """
    outer = scopes.stream
    if key is not None:
        try:
            scopes.stream = _KeyStream(as_key("key=", key))
        except TypeError as error:
            raise TypeError(str(error).replace(": the first argument", "")) from None
    try:
        yield
    finally:
        scopes.stream = outer


def dropout(
    x: ArrayLike, p: float = 0.5, training: bool = True, *, key: ArrayLike = None
) -> Tensor:
    """Zeroes each element with probability `p`, and divides the others by 1 - p.

    The same `key` gives the same mask. Without one, each call has a new mask, also inside a
    compiled function, and so has each example of a `vmap`.
    """
    x = asarray(x)
    with using_key(key):
        if check_probability("dropout", p) == 0 or not training:
            return x
        kept = uniform(x._shape, dtype=DType.float32, device=x.device) >= p
    x, dtype = accumulating("dropout", x)
    return where(kept, x * (1 / (1 - p) if p < 1 else 0.0), 0).astype(dtype)
