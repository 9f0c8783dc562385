"""Memory for large results, taken back from those that nobody holds any more.

A fresh page costs more than a pass over it. A training step's results die one call later, so its
loop alternates between two sets of blocks. Every view of a result refers to its block, so the
block's reference count says whether any is left.
"""

from __future__ import annotations

import functools
import math
import sys
import threading
from collections.abc import Callable, Sequence

import numpy as np

from nabla.backends.arena import ALIGNMENT

SIZES = range(1 << 16, 1 << 25)  # below, malloc is quick; above, keeping it is wasteful
_KEPT_BYTES = 1 << 26  # for all functions together
_MOST_OWN_BYTES = 1 << 30  # for one whose results need more, as long as it lives
_SETS = 3  # of a call's results: those that it writes, those that it reads, and a copy that is kept


class Pool:
    def __init__(self, limit: int = _KEPT_BYTES) -> None:
        self.limit, self.bytes = limit, 0
        self.blocks: dict[int, list[tuple[np.ndarray, int]]] = {}  # with where each is aligned
        self.lock = threading.Lock()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, size: int) -> np.ndarray:
        """Like `np.empty`, for an array of `size` bytes."""
        with self.lock:
            blocks = self.blocks.setdefault(size, [])
            for i, entry in enumerate(blocks):
                if _holders(entry) == _UNHELD:
                    blocks.append(blocks.pop(i))
                    return np.ndarray(shape, dtype, *entry)
            if self.bytes + size > self.limit:
                self.blocks, self.bytes = {size: []}, 0
            block = np.empty(size + ALIGNMENT, np.uint8)
            entry = block, -block.ctypes.data % ALIGNMENT
            self.blocks[size].append(entry)
            self.bytes += size
            return np.ndarray(shape, dtype, *entry)


def _holders(entry: tuple[np.ndarray, int]) -> int:
    return sys.getrefcount(entry[0])


_UNHELD = _holders((np.empty(0), 0))
_shared = Pool()


def makers(
    layouts: Sequence[tuple[tuple[int, ...], np.dtype]], own: Pool
) -> list[Callable[[], np.ndarray]]:
    """What gives each result its memory. `own` is the function's pool."""
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in layouts]
    pool, needed = _shared, _SETS * sum(size for size in sizes if size in SIZES)
    if needed > pool.limit:
        pool, own.limit = own, min(max(own.limit, needed), _MOST_OWN_BYTES)
    return [
        functools.partial(pool.empty, *layout, size)
        if size in SIZES
        else functools.partial(np.empty, *layout)
        for layout, size in zip(layouts, sizes)
    ]
