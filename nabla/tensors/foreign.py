"""Other libraries' arrays: which objects count as one, and how their values are read."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from ..ir.types import BFLOAT16
from .dlpack import imported
from .dtypes import as_dtype


class _ArrayTypes(dict[type, bool]):
    def __missing__(self, cls: type) -> bool:
        # pandas has no DLPack. NumPy's scalars have `__array__` too, but no length.
        like_pandas = all(hasattr(cls, name) for name in ("__array__", "__len__", "ndim"))
        return self.setdefault(cls, hasattr(cls, "__dlpack__") or like_pandas)


is_array_type = _ArrayTypes()


def refuse_masked(x: Any) -> None:
    """NumPy's conversions drop a mask, and the values that it hid would then count."""
    if type(x) is not np.ndarray and isinstance(x, np.ndarray) and np.ma.is_masked(x):
        raise ValueError(
            f"a tensor has no mask, but this masked array hides {np.ma.count_masked(x)} of its "
            "elements. Pass a.filled(value) or a.compressed(); a reduction takes where=~a.mask."
        )


def viewed(x: Any) -> np.ndarray:
    """An array as NumPy's, in the same memory where its library allows that."""
    refuse_masked(x)
    torch = sys.modules.get("torch")
    if torch and isinstance(x, torch.Tensor):
        if x.dtype == torch.bfloat16:  # which PyTorch cannot hand to NumPy, other than as bits
            return x.resolve_neg().view(torch.int16).numpy().view(BFLOAT16)
        return x.detach().resolve_conj().resolve_neg().numpy()
    if (jax := sys.modules.get("jax")) and str(getattr(x, "dtype", "")) == "key<fry>":
        return np.asarray(jax.random.key_data(x))  # a typed key, whose two words are Nabla's key
    if hasattr(x, "__array__"):
        refuse_masked(array := x.__array__())
        return np.asarray(array)
    if hasattr(x, "__dlpack__"):
        return imported(x)
    try:
        return np.asarray(memoryview(x))
    except TypeError:
        raise TypeError(
            f"expected a tensor, an array or a number, but got {type(x).__name__}"
        ) from None


def from_foreign(x: Any) -> np.ndarray:
    """A copy in row-major order, in one of our dtypes."""
    array = x if type(x) is np.ndarray else viewed(x)
    if array.dtype.kind == "O" and not isinstance(x, np.ndarray):
        # A frame gives Python's objects if it has both bools and numbers, or nullable columns.
        if (array := np.array(array.tolist())).dtype.kind not in "biufc":
            raise TypeError(
                f"this {type(x).__name__} holds text, missing values or other things that are not "
                "numbers; select the numeric columns, and fill or drop what is missing"
            )
    return np.array(array, as_dtype(array.dtype), order="C")
