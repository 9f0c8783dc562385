"""The less common names of `nabla.numpy`, which are imported on first use."""

import importlib
import sys
from typing import Any

from ..hints import missing

_NAMES = {
    "grids": "mgrid ogrid r_ ravel_multi_index",
    "mapping": "piecewise vectorize",
    "samples": "gradient histogram polyfit",
}


def __getattr__(name: str) -> Any:
    if name == "fft":
        return importlib.import_module("nabla.numpy.fft")
    for module, names in _NAMES.items():
        if name in names.split():
            value = getattr(importlib.import_module(f"nabla.numpy.{module}"), name)
            return vars(sys.modules["nabla.numpy"]).setdefault(name, value)
    missing("nabla.numpy", name)


def __dir__() -> list[str]:
    known = vars(sys.modules["nabla.numpy"])
    return sorted({*known, *known["__all__"]})
