"""Computes large arrays a block at a time, so that they stay in cache and are never whole.

`batch` does so for a whole Program, and `wide` for each part that is far larger than the rest.
"""

from ...ir import Program
from .batch import cut_batch
from .wide import cut_wide


def cut_into_blocks(program: Program) -> Program:
    """The Program itself if blocks would not pay."""
    return cut_wide(cut_batch(program))
