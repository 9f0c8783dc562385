"""Lays buffers out in one block of memory, where those that are never in use together overlap."""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

Buffer = TypeVar("Buffer")
ALIGNMENT = 64


def place(
    spans: Mapping[Buffer, Sequence[int]], size_of: Callable[[Buffer], int], limit: float = math.inf
) -> tuple[dict[Buffer, int], int]:
    """The offset of each buffer, and the size of the whole.

    A span is the first and the last step that use a buffer. At its first step, it gets the smallest
    gap that fits it. One that would end beyond `limit` gets no offset.
    """
    # Within a step, buffers begin before any ends: a result must not overlap its operands.
    events = [(span[ends], ends, buffer) for buffer, span in spans.items() for ends in (0, 1)]
    offsets: dict[Buffer, int] = {}
    gaps: list[tuple[int, int]] = []  # below the top, in order
    top = peak = 0
    for _, ends, buffer in sorted(events, key=lambda event: event[:2]):
        size = (size_of(buffer) // ALIGNMENT + 1) * ALIGNMENT
        if ends:
            if buffer in offsets:
                _free(gaps, offsets[buffer], offsets[buffer] + size)
                if gaps[-1][1] == top:
                    top, _ = gaps.pop()
        elif fits := [(b - a, i) for i, (a, b) in enumerate(gaps) if b - a >= size]:
            room, i = min(fits)
            start, stop = gaps[i]
            offsets[buffer] = start
            gaps[i : i + 1] = [(start + size, stop)] if room > size else []
        elif top + size <= limit:
            offsets[buffer], top = top, top + size
            peak = max(peak, top)
    return offsets, peak


def _free(gaps: list[tuple[int, int]], start: int, stop: int) -> None:
    """Adds a gap, joined with those that it touches."""
    i = bisect.bisect(gaps, (start, stop))
    if i < len(gaps) and gaps[i][0] == stop:
        _, stop = gaps.pop(i)
    if i and gaps[i - 1][1] == start:
        gaps[i - 1] = gaps[i - 1][0], stop
    else:
        gaps.insert(i, (start, stop))
