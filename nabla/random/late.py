"""The less common samplers of `nabla.random`, which are imported on first use."""

import importlib
import sys
from typing import Any

from ..hints import missing


def __getattr__(name: str) -> Any:
    known = vars(sys.modules["nabla.random"])
    for module in ("transformed", "gammas", "counts") if name in known.get("__all__", ()) else ():
        if sampler := getattr(importlib.import_module(f"nabla.random.{module}"), name, None):
            return known.setdefault(name, sampler)
    missing("nabla.random", name)


def __dir__() -> list[str]:
    known = vars(sys.modules["nabla.random"])
    return sorted({*known, *known["__all__"]})
