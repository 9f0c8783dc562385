"""Computes large arrays a block at a time, so that they stay in cache and are never whole.

`batch` does so for a whole Program, and `wide` for each part that is far larger than the rest.
"""

from ...ir import Program
from .batch import cut_batch, row_bytes
from .wide import WIDE_BYTES, cut_wide


def cut_into_blocks(program: Program) -> Program:
    """The batch goes first, since it makes nothing twice, unless a single row is itself wide."""
    if row_bytes(program) >= 4 * WIDE_BYTES:
        return cut_batch(cut_wide(program))
    return cut_wide(cut_batch(program))
