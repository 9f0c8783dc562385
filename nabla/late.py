"""Imports a package's less common names on first use, which keeps `import nabla` quick."""

import importlib
import sys
from typing import Any

from .hints import missing


def import_late(package: str, names: dict[str, str], modules: str = "") -> None:
    """Offers the `names` of each of its modules, and the `modules` themselves.

    This sets the package's `__getattr__`. A type checker that saw one would accept every name.
    """
    known = vars(sys.modules[package])
    homes = {name: module for module, words in names.items() for name in words.split()}

    def find(name: str) -> Any:
        if name in modules.split():
            return importlib.import_module(f"{package}.{name}")
        if name not in homes:
            missing(package, name)
        home = importlib.import_module(f"{package}.{homes[name]}")
        return known.setdefault(name, getattr(home, name))

    known["__getattr__"], known["__dir__"] = find, lambda: sorted({*known, *known["__all__"]})
