"""The methods of `Tensor`. Importing this puts them on the class; see `tensors/tensor.py`."""

from . import conversions, functions, operators

__all__ = ["conversions", "functions", "operators"]
