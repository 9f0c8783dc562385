"""What the package does with a name that it does not hold: imports it late, or gives a hint."""

import importlib
import sys
from functools import partial
from typing import Any

from .hints import missing

# Many programs use none of these, and importing them would slow `import nabla`.
_LATE = (
    ".transforms.curvature",
    ".krylov",
    ".kernels.threads",
    ".kernels.mojo",
    ".transforms.profile",
    ".transforms.export",
)


def _find(top: dict[str, Any], name: str) -> Any:
    for module in _LATE if name in top["__all__"] else ():
        if name in (members := vars(importlib.import_module(module, "nabla"))):
            return top.setdefault(name, members[name])
    missing("nabla", name)


def install() -> None:
    """Sets the modules' `__getattr__`. A type checker that saw one would accept every name."""
    top = vars(sys.modules["nabla"])
    top["__getattr__"] = partial(_find, top)
    top["__dir__"] = lambda: sorted({*top, *top["__all__"]})
    vars(sys.modules["nabla.nn"])["__getattr__"] = partial(missing, "nabla.nn")
