"""Keeps the modules of earlier releases importable, since pickles name classes by those paths."""

from __future__ import annotations

import functools
import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# For each earlier path, the modules that hold its names now.
_GONE = {
    "backends.auto.background": "",  # none of its names was public, and none is left
    "backends.auto.chooser": "backends.auto",
    "backends.auto.samples": "",
    "backends.auto.smoke": "",
    "backends.auto.worker": "",
    "krylov": "derivatives.krylov",
    "notebook": "display.notebook",
    "ops.compat_methods": "compat.methods",
    "ops.gathering": "ops.indexing.gathering ops.distinct",
    "ops.imperative": "tensors.tape",
    "ops.operators": "ops.methods.operators",
    "ops.selection": "ops.indexing.keys",
    "ops.subscripts": "ops.einsum",
    "primitives.storable": "transforms.export.rules",
    "transforms.bindings": "transforms.compile.bindings",
    "transforms.references": "",
} | {
    f"{old}.{name}": f"{new}.{name}"
    for old, new, names in [
        ("passes", "passes.reorder", "contract factored terms"),
        ("ir", "ir.serial", "container files storage"),
        ("ops", "tensors", "devices dtypes handle number scope stream tensor"),
        ("transforms", "derivatives", "clipping curvature jacobian matrix sparse"),
        ("transforms", "pytrees", "ravel roles tree"),
        ("transforms", "transforms.compile", "dispatch explain profile static tracing"),
        ("transforms", "transforms.control", "bodies branches loops"),
    ]
    for name in names.split()
}
_NOW_PACKAGES = {
    "compat": "compat.functions pytrees.flat",
    "display": "display.tree",
    "ops.indexing": "ops.indexing.access",
    "ops.methods": "ops.methods.functions",
}


def _find(old: str, name: str) -> Any:
    for new in (_GONE | _NOW_PACKAGES)[old].split():
        names = vars(importlib.import_module(f"nabla.{new}"))
        if name == "__all__":
            return names.get(name) or [key for key in names if not key.startswith("_")]
        if name in names and not name.startswith("__"):
            return names[name]
    raise AttributeError(f"module 'nabla.{old}' has no attribute {name!r}")


class _Finder:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        is_ours = name.startswith("nabla.") and name.removeprefix("nabla.") in _GONE
        return ModuleSpec(name, self) if is_ours else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(_find, module.__name__.partition(".")[2])


def install() -> None:
    sys.meta_path.append(_Finder())
    vars(sys.modules["nabla.backends.auto"])["__path__"] = []  # so that it may hold modules
    for old in _NOW_PACKAGES:
        _Finder().exec_module(importlib.import_module(f"nabla.{old}"))
