"""How a tensor's elements are written out."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

_options: dict[str, Any] = {"precision": 4, "threshold": 6, "edgeitems": 3, "linewidth": 1000}


def as_text(array: np.ndarray) -> str:
    """In fixed notation, unless the decimals would hide an element that is shown."""
    options = dict(_options)
    shown, edge = array, options["edgeitems"]
    for axis, size in enumerate(array.shape):
        if size > 2 * edge and array.size > options["threshold"]:
            shown = shown.take(range(-edge, edge), axis)
    sizes = np.abs(shown.astype(np.complex128))
    hidden = bool(((sizes > 0) & (sizes < 10.0 ** -options["precision"])).any())
    suppress, width = options.pop("suppress", not hidden), options.pop("linewidth")
    return np.array2string(array, width, suppress_small=suppress, **options)


def set_printoptions(
    precision: int | None = None,
    threshold: int | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    suppress: bool | None = None,
    **others: Any,
) -> None:
    """NumPy's `set_printoptions`, for its arrays and for tensors."""
    given: dict[str, Any] = {"precision": precision, "threshold": threshold, "suppress": suppress}
    given |= {"edgeitems": edgeitems, "linewidth": linewidth}
    np.set_printoptions(**given, **others)
    _options.update({key: value for key, value in given.items() if value is not None})


@contextlib.contextmanager
def printoptions(*args: Any, **kwargs: Any) -> Iterator[None]:
    """`set_printoptions` for the length of a block."""
    outer = dict(_options)
    with np.printoptions():
        try:
            set_printoptions(*args, **kwargs)
            yield
        finally:
            _options.clear()
            _options.update(outer)
