"""Lists that are split and joined by a list of flags, as every Program transform must."""

from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Any, TypeVar

T = TypeVar("T")
Flags = Sequence[bool]


def chosen(flags: Iterable[Any], items: Iterable[T]) -> list[T]:
    return [item for flag, item in zip(flags, items) if flag]


def others(flags: Iterable[Any], items: Iterable[T]) -> list[T]:
    return [item for flag, item in zip(flags, items) if not flag]


def merge(flags: Flags, flagged: Iterable[Any], rest: Iterable[Any] | None = None) -> list[Any]:
    """Undoes `chosen` and `others`; without `rest` the gaps hold None."""
    yes, no = iter(flagged), repeat(None) if rest is None else iter(rest)
    return [next(yes) if flag else next(no) for flag in flags]


def union(*flags: Flags) -> list[bool]:
    return [any(column) for column in zip(*flags)]


def cut(items: Sequence[T], *counts: int) -> list[list[T]]:
    """Consecutive pieces of the given lengths, and then what is left."""
    pieces, start = [], 0
    for count in counts:
        pieces.append(list(items[start : start + count]))
        start += count
    return [*pieces, list(items[start:])]


def fixed_point(
    step: Callable[[list[bool]], tuple[T, Flags]], flags: Flags
) -> tuple[T, list[bool]]:
    """Grows the flags of a loop's carry until one more turn of the loop adds none."""
    flags = list(flags)
    while True:
        result, after = step(flags)
        if union(flags, after) == flags:
            return result, flags
        flags = union(flags, after)
