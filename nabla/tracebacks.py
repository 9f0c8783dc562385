"""Keeps the library's own frames out of users' errors, and gives generated code its source."""

import contextlib
import functools
import itertools
import linecache
import os
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar

from .errors import PACKAGE

F = TypeVar("F", bound=Callable[..., Any])

_numbers = itertools.count()
_unused: list[str] = []  # the file names of generated code that has been collected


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
    # A bare `raise` in Python 3.10 goes on from the first entry, which is the handler's own.
    if entries and entries[0].tb_frame.f_code.co_filename.startswith(PACKAGE):
        entries[0].tb_next = entry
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


def define(name: str, source: str, namespace: dict[str, Any]) -> Callable[..., Any]:
    """The function `name` that `source` defines, with `namespace` as its globals.

    Its file name lies inside the package, so that its frames count as the library's own, and
    `linecache` has its source for as long as the function or a traceback of it lives.
    """
    # Entries go here and not in the finalizer, which could run while linecache loops over them.
    with contextlib.suppress(IndexError):
        while True:
            linecache.cache.pop(_unused.pop(), None)
    file = f"{PACKAGE}<generated {name} {next(_numbers)}>"
    exec(compile(source, file, "exec"), namespace)
    function = namespace.pop(name)  # or the two would keep each other alive
    linecache.cache[file] = len(source), None, f"{source}\n".splitlines(keepends=True), file
    weakref.finalize(function.__code__, _unused.append, file)
    return function
