"""Keeps the library's own frames out of the errors that users see."""

import functools
import os
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar

from .errors import PACKAGE

F = TypeVar("F", bound=Callable[..., Any])


def hide_frames(error: BaseException) -> None:
    """Drops the library's frames from a traceback, unless NABLA_TRACEBACK=full."""
    if os.environ.get("NABLA_TRACEBACK") == "full" or isinstance(error, AssertionError):
        return
    entries, entry = [], error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    for old in reversed(entries):
        if not old.tb_frame.f_code.co_filename.startswith(PACKAGE):
            entry = TracebackType(entry, old.tb_frame, old.tb_lasti, old.tb_lineno)
    error.__traceback__ = entry


def entry_point(function: F) -> F:
    """Marks a function through which errors return to the user."""

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            hide_frames(error)
            raise

    return guarded  # type: ignore[return-value]
