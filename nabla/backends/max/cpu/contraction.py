"""The rule for `dot`: a fused product and sum if it is thin, else `kernels/contract.mojo`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nabla.backends.max import target
from nabla.backends.max.cpu import arrays, catalogue, formulas
from nabla.backends.max.cpu.builder import Builder
from nabla.backends.max.cpu.schedule import TASK_WORK, Call
from nabla.backends.max.cpu.views import Value, View, merged_axes, rearrange
from nabla.backends.max.sizes import Size, typical
from nabla.ir import ArrayType, is_float

Labels = Sequence[int]
_BLOCK_ROWS, _BLOCK_COLUMNS = 256, 512  # a task's share of the result, which stays in cache
_SMALL_BYTES = 1 << 17  # a matrix that each thread may as well read in full
_TINY = 64  # products per matrix


def dot(b: Builder, out: ArrayType, x: Value, y: Value, labels: Sequence[Labels]) -> Value:
    left, right, result = labels
    sizes = dict(zip([*left, *right], x.shape + y.shape))
    if 0 in sizes.values():
        return formulas.constant(0, out.dtype, out.shape)
    groups = _Groups(sizes, left, right, result)
    counts = [typical(groups.size(g)) for g in (groups.rows, groups.columns, groups.summed)]
    x, y = formulas.accumulated(x), formulas.accumulated(y)
    if 1 in counts or math.prod(counts) <= _TINY or not is_float(out.dtype):
        return formulas.convert(_fused(b, x, y, groups), out.dtype)
    if result.index(groups.columns[-1]) < result.index(groups.rows[-1]):
        x, y, groups = y, x, _Groups(sizes, right, left, result)
    return formulas.convert(_tiled(b, x, y, groups), out.dtype)


class _Groups:
    """The labels of a contraction by role, less those of size 1."""

    def __init__(self, sizes: dict[int, Size], left: Labels, right: Labels, result: Labels):
        self.sizes, self.left, self.right, self.result = sizes, left, right, result
        real = [k for k in result if sizes[k] != 1]
        self.batch = [k for k in real if k in left and k in right]
        self.rows = [k for k in real if k not in right]
        self.columns = [k for k in real if k not in left]
        self.summed = [k for k in left if k not in result and sizes[k] != 1]

    def size(self, group: Labels) -> Size:
        return math.prod(self.sizes[k] for k in group)

    def runs(self, view: View, labels: Labels, group: Labels) -> list[tuple[Size, Size]]:
        strides = tuple(view.strides[labels.index(k)] for k in group)
        return merged_axes(tuple(self.sizes[k] for k in group), strides)

    def fits(self, view: View, labels: Labels, *groups: Labels) -> bool:
        return all(len(self.runs(view, labels, group)) <= 1 for group in groups)

    def stride(self, view: View, labels: Labels, group: Labels) -> Size:
        return view.strides[labels.index(group[-1])] * view.dtype.itemsize if group else 0


def _fused(b: Builder, x: Value, y: Value, groups: _Groups) -> Value:
    order = [*groups.result, *(k for k in groups.left if k not in groups.result)]
    shape = tuple(groups.sizes[k] for k in order)

    def spread(value: Value, labels: Labels) -> Value:
        if math.prod(value.shape) != math.prod(shape):
            value = b.view(value)
        return rearrange(value, shape, lambda v: v.broadcast(shape, [*map(order.index, labels)]))

    product = formulas.apply("mul", x.dtype, spread(x, groups.left), spread(y, groups.right))
    return arrays.reduce(b, product, "add", tuple(range(len(groups.result), len(order))))


def _outermost_first(view: View, labels: Labels, group: Labels) -> list[int]:
    return sorted(group, key=lambda k: -abs(typical(view.strides[labels.index(k)])))


def _laid_out(labels: Labels, order: Labels) -> tuple[list[int], list[int]]:
    """The transposes into `order` and back."""
    axes = [i for i, k in enumerate(labels) if k not in order] + [labels.index(k) for k in order]
    return axes, [axes.index(i) for i in range(len(axes))]


def _matrices(b: Builder, view: View, labels: Labels, free: Labels, groups: _Groups) -> View:
    """An operand with one stride for each group of labels, which may take a copy."""
    outer, inner = groups.batch[:1], groups.batch[1:]
    if groups.fits(view, labels, outer, inner, free, groups.summed):
        return view

    def unit_run(group: Labels) -> int:
        size, stride = groups.runs(view, labels, group)[-1]
        return typical(size) if stride == 1 else 0

    first, last = sorted([free, groups.summed], key=unit_run)
    there, back = _laid_out(labels, [*groups.batch, *first, *last])
    return b.dense(view.transpose(there)).transpose(back)


def _tile(m: int, n: int, dtype: np.dtype, lanes: int) -> tuple[int, int]:
    """The rows and vectors of the register tile that wastes the fewest cycles."""

    def cycles(tile: tuple[int, int]) -> float:
        rows, vectors = tile
        steps = -(-m // rows) * -(-n // (vectors * lanes))
        return steps * (rows * vectors + 0.6 * (rows + vectors))

    return min(catalogue.product_tiles(dtype, lanes), key=cycles)


def _tiled(b: Builder, x: Value, y: Value, groups: _Groups) -> Value:
    left, right, result = groups.left, groups.right, groups.result
    x, y = b.view(x), b.view(y)
    larger = (x, left) if x.footprint >= y.footprint else (y, right)
    groups.summed = _outermost_first(*larger, groups.summed)
    for view, labels, free in ((x, left, groups.rows), (y, right, groups.columns)):
        natural = _outermost_first(view, labels, free)
        if not groups.fits(view, labels, free) and groups.fits(view, labels, natural):
            free[:] = natural
    x = _matrices(b, x, left, groups.rows, groups)
    y = _matrices(b, y, right, groups.columns, groups)
    outer, inner = groups.batch[:1], groups.batch[1:]
    batch, m, n, k = map(groups.size, (groups.batch, groups.rows, groups.columns, groups.summed))
    count, rows, columns, depth = map(typical, (batch, m, n, k))
    if rows <= 64 and groups.stride(y, right, groups.columns) != y.dtype.itemsize:
        # A few rows do not pay for transposing B, so a loop over the same B does it only once.
        there, back = _laid_out(right, [*groups.batch, *groups.summed, *groups.columns])
        y = b.hoisted(y.transpose(there)).transpose(back)

    # A small result of a long sum is cut along the sum, or one thread would do all of it.
    splits = max(min(depth // 512, (1 << 16) // (count * rows * columns), 16), 1)
    splits = max(splits, depth >> 16)  # nor may a running total grow so long that it drifts
    splits -= splits % 2 if splits > 1 else 0
    shape, split = tuple(groups.sizes[label] for label in result), -1
    labels = [split, *result]
    z = b.allocate((splits, *shape), x.dtype)
    in_order = groups.fits(z, labels, inner, groups.rows, groups.columns)
    if not in_order or groups.stride(z, labels, groups.columns) != z.dtype.itemsize:
        there, back = _laid_out(labels, [split, *groups.batch, *groups.rows, *groups.columns])
        z = b.allocate(z.transpose(there).shape, x.dtype).transpose(back)

    size = x.dtype.itemsize
    *narrow, widest = catalogue.product_lanes(x.dtype)
    lanes = next((lanes for lanes in narrow if lanes >= columns), widest)
    tile_rows, vectors = _tile(rows, columns, x.dtype, lanes)
    panels = -(-columns // (vectors * lanes))
    a_row, a_step = groups.stride(x, left, groups.rows), groups.stride(x, left, groups.summed)
    b_step = groups.stride(y, right, groups.summed)
    b_column = groups.stride(y, right, groups.columns)
    # A transposed A is packed if several panels read it, and if its strips fit in the scratch.
    packs_a = a_row == size and typical(a_step) >= 1024 and panels > 1 and depth >= 32
    packs_a = packs_a and isinstance(m, int) and tile_rows >= 6
    packs_b = b_column != size or (typical(b_step) >= 1024 and rows > 3 * tile_rows)
    m_blocks, n_blocks = -(-rows // _BLOCK_ROWS), -(-columns // _BLOCK_COLUMNS)
    cycles = 0.7 / lanes * (vectors * lanes * panels / columns)
    wanted = min(2 * target.threads(), count * rows * columns * depth * cycles // (2 * TASK_WORK))
    while count * splits * m_blocks * n_blocks < wanted:
        # Cutting the rows repeats the packing of B, and cutting the columns that of A.
        by_rows = rows // m_blocks >= 4 * tile_rows
        by_columns = n_blocks * 2 <= panels
        shares_b = rows // m_blocks > 64 or y.footprint * size <= _SMALL_BYTES
        if by_rows and (not by_columns or (packs_a or not packs_b) and shares_b):
            m_blocks *= 2
        elif by_columns:
            n_blocks *= 2
        else:
            break

    arguments = [x, y, z, m, n, k, a_row, a_step, b_step, b_column]
    arguments += [groups.stride(z, labels, groups.rows), groups.size(inner)]
    for view, names in ((x, left), (y, right), (z, labels)):
        arguments += [groups.stride(view, names, outer), groups.stride(view, names, inner)]
    arguments += [splits, z.strides[0] * size, m_blocks, n_blocks, int(packs_a), int(packs_b)]
    kernel = f"contract[{formulas.mojo_dtype(x.dtype)}, {lanes}, {tile_rows}, {vectors}]"
    b.emit(Call(kernel, arguments, [batch, splits, m_blocks, n_blocks], batch * m * n * k, cycles))
    return arrays.reduce(b, z, "add", (0,))
