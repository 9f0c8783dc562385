"""What the rewrites did, and what they declined to do, for `nb.explain` to report.

A rewrite asks `if listener.on` before it puts anything into words, so that costs nothing otherwise:

    if listener.on:
        note(equation, "It is never built.")
        note(equation, "It is returned.", advice="Return only a statistic of it.")
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple

from ..ir import ArrayType, Equation, Line


class Subject(NamedTuple):
    """An array, by its type and the user's line that makes it."""

    type: ArrayType
    line: Line | None


class Note(NamedTuple):
    """With `advice`, a rewrite was declined and `text` says why. Without, it says what was done."""

    subject: Subject
    text: str
    advice: str
    topic: str  # what the array is, if the rewrite knows


class _Listener(threading.local):
    on = False
    notes: dict[object, Note]


listener = _Listener()


def note(
    about: Equation | Subject, text: str, advice: str = "", topic: str = "", key: object = None
) -> None:
    """A note replaces an earlier one with the same `key`, for a pass that tries several times."""
    if isinstance(about, Equation):
        about = Subject(about.outputs[0].type, about.line)
    listener.notes[key or object()] = Note(about, text, advice, topic)


@contextlib.contextmanager
def listening() -> Iterator[dict[object, Note]]:
    """Collects the notes that this thread makes in the block."""
    before = dict(vars(listener))
    listener.on, listener.notes = True, {}
    try:
        yield listener.notes
    finally:
        vars(listener).clear()
        vars(listener).update(before)
