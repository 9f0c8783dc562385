"""The errors and warnings that Nabla adds to Python's own."""

import os
import sys
import threading
import warnings
from typing import Any

__all__ = [
    "BackendError",
    "ConcretizationError",
    "EscapedTracerError",
    "FormatError",
    "NablaWarning",
    "NotDifferentiableError",
]

PACKAGE = os.path.dirname(__file__) + os.sep


class _Raised(threading.local):
    requests: list[BaseException] | None = None  # a list while a function is being traced


raised = _Raised()


class ValueRequest(BaseException):
    """Python needs a value that tracing does not have. Each is noted, lest a handler hide it."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        if raised.requests is not None:
            raised.requests.append(self)


class ConcretizationError(ValueRequest, TypeError):
    """Python asked for the value of a tensor that is being traced."""


class EscapedTracerError(RuntimeError):
    """A traced value was used after its transform had returned."""


class NotDifferentiableError(TypeError):
    """The derivative that was asked for does not exist."""


class BackendError(RuntimeError):
    """A backend could not compile or run a Program."""


class FormatError(ValueError):
    """A stored file is damaged, or is not what it claims to be."""


class NablaWarning(UserWarning):
    """Something worked, but probably not in the way that was meant."""


def warn(message: str) -> None:
    """Warns at the nearest line outside the package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, NablaWarning, stacklevel=level)


def agreed(name: str, default: object, **spellings: Any) -> Any:
    """The value of an option that has two names, of which at most one may leave the default."""
    (first, a), (second, b) = spellings.items()
    if b is default or a is default:
        return a if b is default else b
    same = lambda a, b: a is b or (type(a) is type(b) in (bool, int, float, tuple, list) and a == b)
    if not (same(a, default) or same(b, default) or same(a, b)):
        raise TypeError(f"{name}: {first} and {second} are one option, but were given two values")
    return b if same(a, default) else a
