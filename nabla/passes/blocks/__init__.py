"""Computes large arrays a block at a time, so that they stay in cache and are never whole.

`batch` does so for a whole Program, and `wide` for each part that is far larger than the rest.
"""

from ...ir import Program
from ..cost import program_cost
from .batch import BLOCK_BYTES, cut_batch, row_bytes
from .cuts import size_in_bytes
from .wide import LEAST_BLOCKS, WIDE_BYTES, cut_wide

_LARGE = LEAST_BLOCKS * WIDE_BYTES
_SPARING_BYTES = _LARGE // 2  # of a block that is there to spare memory, and need not fit a cache


def _blocked(program: Program, block_bytes: int = BLOCK_BYTES) -> Program:
    """The batch goes first, since it makes nothing twice, unless a single row is itself wide."""
    if row_bytes(program) >= _LARGE:
        return cut_batch(cut_wide(program), block_bytes)
    return cut_wide(cut_batch(program, block_bytes))


def _largest(program: Program) -> int:
    made = (v for e in program.walk() if not e.primitive.view for v in e.outputs)
    return max((size_in_bytes([v]) for v in made), default=0)


def cut_into_blocks(reordered: Program, written: Program) -> Program:
    """The `reordered` Program in blocks, where they pay.

    A reordering that saves little can keep an array whole for its fallback, as it does the logits
    in `logsumexp(logits) - picked`. The Program as `written` is then the better one to cut.
    """
    blocked = _blocked(reordered)
    if reordered is written or (largest := _largest(blocked)) < _LARGE:
        return blocked
    if 2 * program_cost(written, {}) > 3 * program_cost(reordered, {}):
        return blocked
    other = _blocked(written, _SPARING_BYTES)
    return other if 2 * _largest(other) <= largest else blocked
