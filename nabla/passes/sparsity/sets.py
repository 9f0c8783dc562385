"""Sets of column numbers, many at a time.

Each element of an array gets the *id* of a set. Moving elements only moves ids, and a broadcast
shares them, so a sum that is spread over a million elements is stored once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

Ids = np.ndarray  # int64; 0 is the empty set


class OverBudget(Exception):
    """Finding the pattern would cost more than was allowed."""


@dataclass(frozen=True, eq=False)
class Pattern:
    """Where a matrix can be non-zero, sorted by row and then by column."""

    shape: tuple[int, int]
    rows: np.ndarray
    columns: np.ndarray

    @cached_property
    def row_lengths(self) -> np.ndarray:
        return np.bincount(self.rows, minlength=self.shape[0])

    def only(self, kept: np.ndarray) -> Pattern:
        return Pattern(self.shape, self.rows[kept], self.columns[kept])

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Pattern)
            and self.shape == other.shape
            and np.array_equal(self.rows, other.rows)
            and np.array_equal(self.columns, other.columns)
        )

    def __hash__(self) -> int:
        return hash((self.shape, len(self.rows)))

    def __repr__(self) -> str:
        return f"Pattern({self.shape[0]}x{self.shape[1]}, {len(self.rows)} entries)"


def compact(*arrays: np.ndarray) -> list[np.ndarray]:
    """Arrays of one shape, cut to length 1 along the axes over which all are broadcast."""
    steps = zip(*(x.strides for x in arrays))
    region = (*[slice(None) if any(strides) else slice(0, 1) for strides in steps], ...)
    return [x[region] for x in arrays]


def spread(x: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    return x if x.shape == shape else np.broadcast_to(x, shape)


def _appended(buffer: np.ndarray, used: int, new: np.ndarray) -> np.ndarray:
    if used + len(new) > len(buffer):
        old, buffer = buffer, np.empty(2 * (used + len(new)), buffer.dtype)
        buffer[:used] = old[:used]
    buffer[used : used + len(new)] = new
    return buffer


class IndexSets:
    """A growing table of subsets of `range(width)`, in which set `j + 1` is `{j}`.

    The `budget` is the number of members that may be handled in all. Every Program takes several
    steps, so one that needs a quarter of it is refused at once.
    """

    def __init__(self, width: int, budget: float) -> None:
        self.width, self.budget, self.count = width, budget, width + 1
        self.largest_step = budget / 4
        self.members = np.arange(width, dtype=np.int32 if width < 2**31 else np.int64)
        self.starts = np.maximum(np.arange(-1, width + 1), 0)

    def spend(self, cost: float) -> None:
        self.budget -= cost
        if self.budget < 0 or cost > self.largest_step:
            raise OverBudget

    def lengths(self, ids: Ids) -> np.ndarray:
        return self.starts[1:][ids] - self.starts[ids]

    def listed(self, ids: Ids) -> tuple[np.ndarray, np.ndarray]:
        """The length of each set of a vector, and all their members one after another."""
        lengths = self.lengths(ids)
        total = int(lengths.sum())
        self.spend(total + ids.size)
        # Each member lies at its position in the list, plus a shift that its whole set shares.
        places = (self.starts[1:][ids] - lengths.cumsum()).repeat(lengths)
        places += np.arange(total)
        return lengths, self.members[places]

    def merge(self, groups: np.ndarray, ids: Ids, count: int) -> Ids:
        """For each of `count` groups, the union of the sets that `groups` assigns to it."""
        lengths, members = self.listed(ids.ravel())
        # A key has its group above its member, so one sort orders both and puts repeats together.
        bits = self.width.bit_length()
        keys = (groups.ravel() << bits).repeat(lengths)
        keys |= members
        keys.sort()
        first = np.ones(len(keys), bool)
        np.not_equal(keys[1:], keys[:-1], out=first[1:])
        keys = keys[first]
        sizes, used = np.bincount(keys >> bits, minlength=count), self.starts[self.count]
        self.members = _appended(self.members, used, keys & ((1 << bits) - 1))
        self.starts = _appended(self.starts, self.count + 1, used + sizes.cumsum())
        self.count += count
        return np.where(sizes, np.arange(self.count - count, self.count), 0)

    def union(self, a: Ids, b: Ids) -> Ids:
        """Element by element."""
        if a is b:
            return a
        shape, (a, b) = a.shape, compact(a, b)
        self.spend(a.size / 8)
        out = np.array(np.maximum(a, b))  # which is the union if they are equal, or one is empty
        mixed = (a != b) & (np.minimum(a, b) > 0)
        if count := int(np.count_nonzero(mixed)):
            groups = np.arange(2 * count) % count
            out[mixed] = self.merge(groups, np.concatenate([a[mixed], b[mixed]]), count)
        return spread(out, shape)

    def reduce(self, ids: Ids, axes: Sequence[int]) -> Ids:
        """The union along these axes, which stay with length 1."""
        shape = tuple(1 if a in axes else n for a, n in enumerate(ids.shape))
        (ids,) = compact(ids)
        small = tuple(1 if a in axes else n for a, n in enumerate(ids.shape))
        if small != ids.shape:
            self.spend(ids.size / 8)
            groups = np.arange(np.prod(small)).reshape(small)
            ids = self.merge(spread(groups, ids.shape), ids, groups.size).reshape(small)
        return spread(ids, shape)

    def pattern(self, ids: Ids) -> Pattern:
        """The matrix that has one row for each set of a vector."""
        lengths, members = self.listed(ids)
        rows = np.arange(len(ids)).repeat(lengths)
        return Pattern((len(ids), self.width), rows, members.astype(np.int64))
