"""Plans one call of `kernels/contract.mojo`: its register tile, its packing and its tasks.

Only the cuts along the sum can change a bit of the result, and they follow from the shapes alone.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from nabla.backends.max import target
from nabla.backends.max.cpu import catalogue, formulas
from nabla.backends.max.cpu.builder import Builder
from nabla.backends.max.cpu.schedule import TASK_WORK, Argument, Call
from nabla.backends.max.cpu.views import View, merged_axes
from nabla.backends.max.sizes import Quotient, Size, typical

_DEPTH, MOST_ROWS = 256, 2048  # `DEPTH` and `MOST_ROWS` in the kernel
_BLOCK_ROWS, _BLOCK_COLUMNS = 256, 512  # a task's share of the result, which stays in cache
_SMALL_BYTES = 1 << 17  # a matrix that each thread may as well read in full
_STREAMED_BYTES, _STREAMS = 1 << 21, 16


class Tile(NamedTuple):
    """The part of the result that stays in registers, and the cycles for one step of the sum."""

    cycles: float
    lanes: int
    rows: int
    vectors: int


def best_tile(m: int, n: int, dtype: np.dtype) -> Tile:
    *narrow, widest = catalogue.product_lanes(dtype)
    lanes = next((lanes for lanes in narrow if lanes >= n), widest)

    def tile(rows: int, vectors: int) -> Tile:
        count = -(-m // rows) * -(-n // (vectors * lanes))
        return Tile(count * (0.45 * rows * vectors + 0.27 * (rows + vectors)), lanes, rows, vectors)

    return min(tile(*shape) for shape in catalogue.product_tiles(dtype, lanes))


def _rounded_up(n: int, unit: int) -> int:
    return -(-n // unit) * unit


def _axes(view: View, start: int, stop: int) -> list[Size]:
    """Some axes of a view, as `tabulate` in the kernel reads them."""
    runs = merged_axes(view.shape[start:stop], view.strides[start:stop]) or [(1, 0)]
    size = view.dtype.itemsize
    return [len(runs), *(word for n, stride in reversed(runs) for word in (n, stride * size))]


def _blocks(
    count: int, m: int, n: int, tile: Tile, unit: int, wanted: float, shares_b: bool, small_b: bool
) -> tuple[int, int]:
    """The rows and columns of a task, so that `count` products make `wanted` tasks or more."""
    width = tile.vectors * tile.lanes
    panels, threads = -(-n // width), target.threads()
    m_blocks, n_blocks = -(-m // _BLOCK_ROWS), 1 if unit > 1 else -(-n // _BLOCK_COLUMNS)
    while count * m_blocks * n_blocks < wanted:
        # Cutting the rows repeats the packing of B, and cutting the columns that of A.
        by_rows = m // m_blocks >= 4 * tile.rows
        by_columns = n_blocks * 2 <= panels and unit == 1
        if by_rows and (not by_columns or shares_b and (small_b or m // m_blocks > 64)):
            m_blocks *= 2
        elif by_columns:
            n_blocks *= 2
        else:
            break
    if 1 < m_blocks and count * m_blocks * n_blocks % threads:
        m_blocks = _rounded_up(m_blocks, threads)
    whole = math.lcm(unit, tile.rows)
    rows = _rounded_up(-(-m // m_blocks), whole if whole <= _BLOCK_ROWS else unit)
    return rows, -(-panels // n_blocks) * width


def multiply(b: Builder, x: View, y: View, z: View, overlap: int = 0) -> None:
    """Sets `z[s]` to the s-th share of the sum `x @ y`.

    The shapes are (outer, inner, *rows, *summed), (outer, inner, k, n) and (splits, outer, inner,
    *rows, n), where the first two are a batch. With `overlap` it adds to `z`, in which each run of
    that many rows may share memory.
    """
    splits, outer, inner, *row_sizes, n = z.shape
    assert isinstance(splits, int)
    m, k, size = math.prod(row_sizes), y.shape[2], x.dtype.itemsize
    count, rows, columns, depth = map(typical, (outer * inner, m, n, k))
    tile = best_tile(rows, columns, x.dtype)
    width = tile.vectors * tile.lanes
    a_rows, c_rows = _axes(x, 2, 2 + len(row_sizes)), _axes(z, 3, -1)
    steps = _axes(x, 2 + len(row_sizes), len(x.shape))
    # Rows of B that are far apart compete for the same few lines of the cache.
    packs_b = y.strides[3] != 1 or (typical(y.strides[2]) * size >= 1024 and rows > 3 * tile.rows)
    b_panel = y.strides[3] * width
    if packs_b and b.can_hoist(y):  # a loop over the same B packs it once
        across = width if isinstance(n, int) and n % width == 0 else n
        panels = y.reshape((*y.shape[:3], n // across, across))
        assert panels
        y = b.hoisted(panels.transpose((0, 1, 3, 2, 4)))
        b_panel = y.strides[2] if across == width else width
        y = View(y.buffer, y.dtype, (outer, inner, k, across), (*y.strides[:2], across, 1))
        packs_b = typical(across) * size >= 1024 and rows > 3 * tile.rows
    # A transposed A is packed if several panels read it, and each strip is all of a piece.
    packs_a = a_rows[2] == size and typical(steps[2]) >= 1024 and columns > width and depth >= 32
    is_whole = a_rows[0] == 1 or (isinstance(a_rows[1], int) and a_rows[1] % tile.rows == 0)
    packs_a = packs_a and is_whole and tile.rows >= 6 and not overlap

    cycles = 1.2 * tile.cycles / (rows * columns)
    wanted = min(2 * target.threads(), count * rows * columns * depth * cycles // (2 * TASK_WORK))
    shares_b, b_bytes = packs_a or not packs_b, depth * columns * size
    block_rows, block_columns = _blocks(
        count * splits, rows, columns, tile, overlap or 1, wanted, shares_b, b_bytes <= _SMALL_BYTES
    )
    span = -(-depth // splits)
    stride = -(-span // -(-span // _DEPTH))
    if rows <= 2 * tile.rows and not packs_b and b_bytes >= _STREAMED_BYTES and span <= 1 << 14:
        # A few rows wait for memory, which is quickest when a few rows of B are read end to end.
        stride, block_columns = _STREAMS, _rounded_up(-(-columns // target.threads()), width)
    blocks = [Quotient(m, block_rows), Quotient(n, block_columns)]

    arguments: list[Argument] = [x, y, z, m, n, k]
    arguments += [y.strides[2] * size, y.strides[3] * size, b_panel * size, inner]
    arguments += [s * size for s in (*x.strides[:2], *y.strides[:2], *z.strides[1:3])]
    arguments += [splits, z.strides[0] * size, block_rows, block_columns, *blocks]
    arguments += [Quotient(k, splits), stride, int(packs_a), int(packs_b), int(overlap > 0)]
    kernel = f"contract[{formulas.mojo_dtype(x.dtype)}, {tile.lanes}, {tile.rows}, {tile.vectors}]"
    counts = [outer * inner, splits, *blocks]
    b.emit(
        Call(
            kernel,
            [*arguments, *a_rows, *c_rows, *steps],
            counts,
            outer * inner * m * n * k,
            cycles,
        )
    )
