"""Puts into words why a compiled function ran eagerly, or was traced again."""

from __future__ import annotations

from typing import Any

from ...pytrees.tree import same_static
from ...tracebacks import hide_frames
from ..boundary import argument_paths
from .dispatch import Entry
from .tracing import Argument


def why_eager(error: Exception) -> str:
    """The error that stopped tracing, with the user's line."""
    hide_frames(error)
    entry = error.__traceback__
    while entry and entry.tb_next:
        entry = entry.tb_next
    place = f"At {entry.tb_frame.f_code.co_filename}:{entry.tb_lineno}, " if entry else ""
    return f"{place}{error}"


def why_retraced(fun: Any, old: Entry, new: Entry) -> str:
    """The first difference between two signatures, and what to do about it."""
    paths = [argument_paths(fun, *entry.arguments.children) for entry in (old, new)]
    if old.arguments != new.arguments:
        changed = sorted(set(paths[0]) ^ set(paths[1]))
        return f"the structure of its arguments changed{f' at {changed[0]}' if changed else ''}."
    for path, was, now in zip(paths[1], old.leaves, new.leaves):
        a, b = was.value, now.value
        if was.kind == now.kind == "array" and a != b:
            return f"{path} changed from {a} to {b}. Pad it, or name the axis in dynamic_dims."
        if _differs(was, now):
            return (
                f"{path} changed from {a!r:.60} to {b!r:.60}. It is part of the signature, since "
                "it is no array and the function uses it in Python."
            )
    names = [binding.name for binding in old.bindings if not binding.holds()]
    culprit = names[0] if names else "something that it captures, or a default,"
    return f"{culprit} was changed. Pass that as an argument."


def _differs(was: Argument, now: Argument) -> bool:
    if was.kind != now.kind:
        return True
    if now.kind == "number":
        return type(was.value) is not type(now.value)
    return now.kind == "static" and not same_static(was.value, now.value)
