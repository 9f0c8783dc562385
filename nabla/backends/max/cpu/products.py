"""Plans one call of `kernels/contract.mojo`: its register tile, its packing and its tasks.

Only the cuts along the sum can change a bit of the result, and they follow from the shapes alone.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nabla.backends.max import target
from nabla.backends.max.cpu import catalogue, formulas
from nabla.backends.max.cpu.builder import Builder
from nabla.backends.max.cpu.schedule import TASK_WORK, Argument, Call
from nabla.backends.max.cpu.tails import Tail
from nabla.backends.max.cpu.views import View, merged_axes
from nabla.backends.max.sizes import Quotient, Size, typical

_DEPTH, MOST_ROWS = 256, 2048  # `DEPTH` and `MOST_ROWS` in the kernel
_BLOCK_ROWS, _BLOCK_COLUMNS = 256, 512  # a task's share of the result, which stays in cache
_PANEL_BYTES = 1 << 15  # of B, which stays in the first level of the cache
_SMALL_BYTES = 1 << 17  # a matrix that each thread may as well read in full
_STREAMED_BYTES, _STREAMS = 1 << 21, 16
_FIRST_CACHE_BYTES = 1 << 15
_SKINNY = 16
_LONGEST_RUN = 1024  # terms that one running total may take; with more it would drift


class Tile(NamedTuple):
    """The part of the result that stays in registers, and the cycles for one step of the sum."""

    cycles: float
    lanes: int
    rows: int
    vectors: int


def _tile(m: int, n: int, lanes: int, rows: int, vectors: int) -> Tile:
    count = -(-m // rows) * -(-n // (vectors * lanes))
    return Tile(count * (0.45 * rows * vectors + 0.27 * (rows + vectors)), lanes, rows, vectors)


def best_tile(m: int, n: int, dtype: np.dtype) -> Tile:
    *narrow, widest = catalogue.product_lanes(dtype)
    lanes = next((lanes for lanes in narrow if lanes >= n), widest)
    return min(_tile(m, n, lanes, *shape) for shape in catalogue.product_tiles(dtype, lanes))


def small_tile(m: int, n: int, k: int, dtype: np.dtype) -> Tile | None:
    """For `kernels/small.mojo`, if B fits in the first cache and one thread should do it all."""
    lanes = best_tile(m, n, dtype).lanes
    tiles = catalogue.small_products(dtype)
    tile = min(_tile(m, n, w, 4, nv) for w, nv in tiles if w == lanes and (nv - 1) * w < n)
    fits = k <= _DEPTH and k * n * dtype.itemsize <= _FIRST_CACHE_BYTES
    return tile if fits and tile.cycles * k < 2 * TASK_WORK else None


def multiply_small(b: Builder, x: View, y: View, z: View, tile: Tile) -> None:
    """The shapes are (batch, m, k), (batch, k, n) and (batch, m, n)."""
    (batch, m, k), n = x.shape, y.shape[2]
    strides = (*x.strides[1:], y.strides[1], x.strides[0], y.strides[0])
    arguments: list[Argument] = [x, y, z, m, n, k, *(s * x.dtype.itemsize for s in strides)]
    kernel = catalogue.small_products(x.dtype)[tile.lanes, tile.vectors]
    b.emit(Call(kernel, arguments, [batch], batch * (k + 8), tile.cycles))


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


def dots_cycles(m: int, n: int, k: int, dtype: np.dtype) -> float:
    """What a product costs with vectors along the sum, if both operands lie that way."""
    _, lanes, columns = catalogue.dots(dtype)
    if min(m, n) > _SKINNY or k > _LONGEST_RUN * lanes:
        return math.inf
    return -(-m // 4) * -(-n // columns) * columns * (2.5 * -(-k // lanes) + 10)


class _Plan(NamedTuple):
    kernel: str
    cycles: float  # for each term
    block_rows: int
    block_columns: int
    y: View
    panel: Size = 0  # elements from one panel of `y` to the next
    stride: int = 0  # the depth of a pass
    packs_a: bool = False
    packs_b: bool = False


def _tiles(b: Builder, x: View, y: View, z: View, overlap: int) -> _Plan:
    (splits, outer, inner, *row_sizes, n), size = z.shape, x.dtype.itemsize
    count, rows, columns = map(typical, (splits * outer * inner, math.prod(row_sizes), n))
    depth = typical(y.shape[2])
    span, b_bytes = -(-depth // typical(splits)), depth * columns * size
    tile = best_tile(rows, columns, x.dtype)
    width = tile.vectors * tile.lanes

    def needs_packing(y: View) -> bool:
        # Rows that are far apart compete for the same few lines of the cache.
        return y.strides[3] != 1 or (typical(y.strides[2]) * size >= 1024 and rows > 3 * tile.rows)

    panel = y.strides[3] * width
    if needs_packing(y) and b.can_hoist(y):  # a loop over the same B packs it once
        across = width if isinstance(n, int) and n % width == 0 else n
        shape = (*y.shape[:3], n // width if across == width else 1, across)
        panels = replace(y, shape=shape, strides=(*y.strides[:3], panel, y.strides[3]))
        y = b.hoisted(panels.transpose((0, 1, 3, 2, 4)))
        panel = y.strides[2] if across == width else width
        y = replace(y, shape=(*shape[:3], across), strides=(*y.strides[:2], across, 1))
    packs_b = needs_packing(y)
    # A transposed A is packed if several panels read it, and each strip is all of a piece.
    (runs, run, a_row, *_), (_, _, a_step, *_) = _a_axes(x, z)
    packs_a = a_row == size and typical(a_step) >= 1024 and columns > width and depth >= 32
    packs_a = packs_a and (runs == 1 or (isinstance(run, int) and run % tile.rows == 0))
    packs_a = packs_a and tile.rows >= 6 and not overlap

    cycles = 1.2 * tile.cycles / (rows * columns)
    wanted = min(2 * target.threads(), count * rows * columns * span * cycles // (2 * TASK_WORK))
    shares_b, is_small = packs_a or not packs_b, b_bytes <= _SMALL_BYTES
    blocks = _blocks(count, rows, columns, tile, overlap or 1, wanted, shares_b, is_small)
    stride = -(-span // -(-span // min(_DEPTH, _PANEL_BYTES // (width * size))))
    is_streamed = b_bytes >= _STREAMED_BYTES and span <= _STREAMS * _LONGEST_RUN
    if is_streamed and rows <= 2 * tile.rows and not packs_b and not overlap:
        # A few rows wait for memory, which is quickest when a few rows of B are read end to end.
        stride, blocks = _STREAMS, (rows, _rounded_up(-(-columns // target.threads()), width))
    kernel = f"contract[{formulas.mojo_dtype(x.dtype)}, {tile.lanes}, {tile.rows}, {tile.vectors}]"
    return _Plan(kernel, cycles, *blocks, y, panel, stride, packs_a, packs_b)


def _a_axes(x: View, z: View) -> tuple[list[Size], list[Size]]:
    """Those of its rows, and those of the sum."""
    middle = len(z.shape) - 2
    return _axes(x, 2, middle), _axes(x, middle, len(x.shape))


def multiply(
    b: Builder,
    x: View,
    y: View,
    z: View,
    overlap: int = 0,
    along_sum: bool = False,
    tail: Tail | None = None,
) -> None:
    """Sets `z[s]` to the s-th share of the sum `x @ y`.

    The shapes are (outer, inner, *rows, *summed), (outer, inner, k, n) and (splits, outer, inner,
    *rows, n), where the first two are a batch. With `overlap` it adds to `z`, in which each run of
    that many rows may share memory. `along_sum` asks for the kernel that `dots_cycles` prices.
    """
    splits, outer, inner, *row_sizes, n = z.shape
    assert isinstance(splits, int)
    m, k, size = math.prod(row_sizes), y.shape[2], x.dtype.itemsize
    if along_sum:
        kernel, lanes, _ = catalogue.dots(x.dtype)
        plan = _Plan(kernel, 1 / lanes, 64, 32, y)
    else:
        plan = _tiles(b, x, y, z, overlap)
    y, blocks = plan.y, [Quotient(m, plan.block_rows), Quotient(n, plan.block_columns)]
    arguments: list[Argument] = [x, y, z, m, n, k]
    arguments += [y.strides[2] * size, y.strides[3] * size, plan.panel * size, inner]
    arguments += [s * size for s in (*x.strides[:2], *y.strides[:2], *z.strides[1:3])]
    arguments += [splits, z.strides[0] * size, plan.block_rows, plan.block_columns, *blocks]
    arguments += [Quotient(k, splits), plan.stride, *map(int, (plan.packs_a, plan.packs_b))]
    a_rows, steps = _a_axes(x, z)
    arguments.append(int(overlap > 0))
    if tail:
        assert isinstance(tail.addend, View) and isinstance(tail.scale, View)
        is_whole = tail.addend.footprint == z.footprint
        flags = is_whole, tail.subtracts, tail.rectifies
        arguments += [tail.addend, tail.scale, *map(int, flags)]
    else:
        arguments += [0] * 5
    arguments += [*a_rows, *_axes(z, 3, -1), *steps]
    counts = [outer * inner, splits, *blocks]
    b.emit(Call(plan.kernel, arguments, counts, outer * inner * m * n * k, plan.cycles))
