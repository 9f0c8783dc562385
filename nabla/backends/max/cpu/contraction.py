"""The rule for `dot`: a fused product and sum if it is thin, else matrices for `products.py`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nabla.backends.max.cpu import arrays, formulas, products
from nabla.backends.max.cpu.builder import Builder
from nabla.backends.max.cpu.loops import Loop
from nabla.backends.max.cpu.views import Value, View, merged_axes, rearrange
from nabla.backends.max.sizes import Size, typical
from nabla.ir import ArrayType, Atom, Equation, Program, is_float
from nabla.primitives import overlap_add

Labels = Sequence[int]
_SPLIT = -1  # the label of the partial sums
_MOST_CALLS = 64  # for one transposed convolution
_START = 400  # the cycles that `contract` takes to plan a product
_TINY = 64  # products per matrix


def dot(b: Builder, out: ArrayType, x: Value, y: Value, labels: Sequence[Labels]) -> Value:
    left, right, result = labels
    sizes = dict(zip([*left, *right], x.shape + y.shape))
    if 0 in sizes.values():
        return formulas.constant(0, out.dtype, out.shape)
    groups = _Groups(sizes, left, right, result)
    x, y = formulas.accumulated(x), formulas.accumulated(y)
    if groups.is_thin() or not is_float(out.dtype):
        return formulas.convert(_fused(b, x, y, groups), out.dtype)
    return formulas.convert(_tiled(b, b.view(x), b.view(y), groups), out.dtype)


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

    def counts(self) -> list[int]:
        return [typical(self.size(group)) for group in (self.rows, self.columns, self.summed)]

    def is_thin(self) -> bool:
        return 1 in self.counts() or math.prod(self.counts()) <= _TINY

    def is_turned(self) -> bool:
        """Whether the result's innermost axis is a row."""
        return self.result.index(self.columns[-1]) < self.result.index(self.rows[-1])

    def turned(self) -> _Groups:
        """With the operands exchanged."""
        return _Groups(self.sizes, self.right, self.left, self.result)

    def runs(self, view: View, labels: Labels, group: Labels) -> list[tuple[Size, Size]]:
        strides = tuple(view.strides[labels.index(k)] for k in group)
        return merged_axes(tuple(self.sizes[k] for k in group), strides)

    def fits(self, view: View, labels: Labels, *groups: Labels) -> bool:
        return all(len(self.runs(view, labels, group)) <= 1 for group in groups)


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


def _arranged(view: View, labels: Labels, *groups: Labels) -> View:
    """A view with one axis for each group, whose labels it must be able to merge."""
    sizes = dict(zip(labels, view.shape))
    shape = tuple(math.prod(sizes[k] for k in group) for group in groups)
    strides = tuple(view.strides[labels.index(group[-1])] if group else 0 for group in groups)
    return replace(view, shape=shape, strides=strides)


def _copied(b: Builder, view: View, labels: Labels, free: Labels, groups: _Groups) -> View:
    """An operand with one stride for each group of labels."""

    def unit_run(group: Labels) -> int:
        size, stride = groups.runs(view, labels, group)[-1]
        return typical(size) if stride == 1 else 0

    first, last = sorted([free, groups.summed], key=unit_run)
    there, back = _laid_out(labels, [*groups.batch, *first, *last])
    return b.dense(view.transpose(there)).transpose(back)


def _order(x: View, y: View, groups: _Groups) -> None:
    """Puts the labels of each group in the order in which the operands hold them."""
    left, right = groups.left, groups.right
    larger = (x, left) if x.footprint >= y.footprint else (y, right)
    orders = [_outermost_first(*operand, groups.summed) for operand in (larger, (y, right))]
    groups.summed = next((order for order in orders if groups.fits(y, right, order)), orders[0])
    for view, labels, free in ((x, left, groups.rows), (y, right, groups.columns)):
        natural = _outermost_first(view, labels, free)
        if not groups.fits(view, labels, free) and groups.fits(view, labels, natural):
            free[:] = natural


def _cycles(y: View, groups: _Groups) -> float:
    """About what one product costs with vectors along the columns, which `y` holds."""
    m, n, k = groups.counts()
    tile = products.best_tile(m, n, y.dtype)
    packing = 0.0  # for each element of `y`
    if not groups.fits(y, groups.right, groups.columns, groups.summed):
        packing = 8 / tile.lanes
    elif y.strides[groups.right.index(groups.columns[-1])] != 1:
        packing = 3 / tile.lanes
    # Whatever reads a result that is laid out the other way goes an element at a time.
    is_turned = groups.is_turned()
    return (tile.cycles * (k + 2) + packing * k * n + is_turned * 6 * m * n) * (1 + is_turned / 4)


def _dots_cycles(x: View, y: View, groups: _Groups) -> float:
    """The same with vectors along the sum. A narrow `y` that lies the other way is copied."""
    m, n, k = groups.counts()
    lies = groups.runs(x, groups.left, groups.summed) == [(groups.size(groups.summed), 1)]
    if not (lies and groups.fits(x, groups.left, groups.batch[1:])):
        return math.inf
    return products.dots_cycles(m, n, k, x.dtype) + 4 * k * n * (not _runs_along_sum(y, groups))


def _runs_along_sum(y: View, groups: _Groups) -> bool:
    lies = groups.runs(y, groups.right, groups.summed) == [(groups.size(groups.summed), 1)]
    return lies and groups.fits(y, groups.right, groups.batch[1:], groups.columns)


def _operands(b: Builder, x: View, y: View, groups: _Groups) -> tuple[View, View]:
    """The kernel reads A through any strides, so only B and a scattered batch call for a copy."""
    left, right, batch = groups.left, groups.right, (groups.batch[:1], groups.batch[1:])
    if not groups.fits(x, left, *batch):
        x = _copied(b, x, left, groups.rows, groups)
    if not groups.fits(y, right, *batch, groups.columns, groups.summed):
        y = _copied(b, y, right, groups.columns, groups)
    singly = ([k] for k in (*groups.rows, *groups.summed))
    return (
        _arranged(x, left, *batch, *singly),
        _arranged(y, right, *batch, groups.summed, groups.columns),
    )


def _result(z: View, groups: _Groups) -> View:
    singly = ([k] for k in groups.rows)
    order = [_SPLIT], groups.batch[:1], groups.batch[1:], *singly, groups.columns
    return _arranged(z, [_SPLIT, *groups.result], *order)


def _small(b: Builder, x: View, y: View, groups: _Groups, rival: float) -> View | None:
    """The product by the kernel that starts at once, unless another's `rival` cycles are fewer."""
    (m, n, k), batch, columns = groups.counts(), groups.batch, groups.columns
    tile, left, right = products.small_tile(m, n, k, x.dtype), groups.left, groups.right
    if not (tile and isinstance(groups.size(columns), int)):
        return None
    there, back = _laid_out(right, [*batch, *groups.summed, *columns])
    lies = groups.fits(y, right, batch, groups.summed, columns)
    lies = lies and y.strides[right.index(columns[-1])] == 1
    cycles = tile.cycles * (k + 2) + (0 if lies or b.can_hoist(y) else 2 * k * n)
    if cycles > 1.2 * rival + _START or not groups.fits(x, left, batch, groups.rows, groups.summed):
        return None
    if not lies:
        y = (b.hoisted if b.can_hoist(y) else b.dense)(y.transpose(there)).transpose(back)
    there, back = _laid_out(groups.result, [*batch, *groups.rows, *columns])
    z = b.allocate(tuple(groups.sizes[groups.result[i]] for i in there), x.dtype).transpose(back)
    x, y = (
        _arranged(x, left, batch, groups.rows, groups.summed),
        _arranged(y, right, batch, groups.summed, columns),
    )
    products.multiply_small(b, x, y, z, tile)
    return z


def _tiled(b: Builder, x: View, y: View, groups: _Groups) -> Value:
    turned = groups.turned()
    _order(x, y, groups)
    _order(y, x, turned)
    if groups.is_turned():
        x, y, groups, turned = y, x, turned, groups
    cycles = _cycles(y, groups), _cycles(x, turned)
    if small := _small(b, x, y, groups, min(*cycles, _dots_cycles(x, y, groups))):
        return small
    if along_sum := _dots_cycles(x, y, groups) < min(cycles):
        if not _runs_along_sum(y, groups):
            there, back = _laid_out(groups.right, [*groups.batch, *groups.columns, *groups.summed])
            copy = b.hoisted if b.can_hoist(y) else b.dense
            y = copy(y.transpose(there)).transpose(back)
    elif cycles[1] < cycles[0]:
        x, y, groups = y, x, turned
    rows, columns, depth = groups.counts()
    # A small result of a long sum is cut along the sum, or one thread would do all of it.
    results = typical(groups.size(groups.batch)) * rows * columns
    splits = max(min(depth // 512, (1 << 16) // results, 16), 1)
    splits = max(splits, depth >> 16)  # nor may a running total grow so long that it drifts
    splits -= splits % 2 if splits > 1 else 0
    labels = [_SPLIT, *groups.result]
    z = b.allocate((splits, *(groups.sizes[k] for k in groups.result)), x.dtype)
    in_order = groups.fits(z, labels, groups.batch[1:], groups.columns)
    if not in_order or z.strides[labels.index(groups.columns[-1])] != 1:
        there, back = _laid_out(labels, [_SPLIT, *groups.batch, *groups.rows, *groups.columns])
        z = b.allocate(z.transpose(there).shape, x.dtype).transpose(back)
    products.multiply(b, *_operands(b, x, y, groups), _result(z, groups), along_sum=along_sum)
    return arrays.reduce(b, z, "add", (0,))


def overlaps(program: Program, uses: Counter[Atom]) -> dict[Atom, list[Equation]]:
    """For the result of each `dot`, the `overlap_add`s that it goes through and nowhere else."""
    chains: dict[Atom, list[Equation]] = {}
    for equation in reversed(program.equations):
        if equation.primitive is overlap_add and uses[equation.inputs[0]] == 1:
            chains[equation.inputs[0]] = [equation, *chains.pop(equation.outputs[0], [])]
    return chains


def overlapped_dot(
    b: Builder, x: Value, y: Value, labels: Sequence[Labels], chain: list[Equation]
) -> Value | None:
    """A transposed convolution that adds each patch where it belongs; None if that does not pay.

    For `dx[h + i, w + j, c] += dy[h, w, f] * filter[i, j, c, f]` it makes a call for each `i`, with
    the pixels for rows and (j, c) for columns. Patches then overlap only within a line of pixels,
    so threads can share the lines.
    """
    left, right, result = labels
    groups = _Groups(dict(zip([*left, *right], x.shape + y.shape)), left, right, result)
    out = chain[-1].outputs[0].type
    if groups.is_thin() or 0 in out.shape or out.dtype not in (np.float32, np.float64):
        return None
    if result[-1] in left:
        x, y, groups = y, x, groups.turned()
    total = z = b.allocate(out.shape, out.dtype)
    for equation in reversed(chain):
        params = {name: equation.params[name] for name in ("axis", "stride", "dilation")}
        z = arrays.windowed(z, equation.inputs[0].type.shape, **params)
    # Follows the labels through the chain. Each link takes an axis of places and then one of taps.
    kept, places, taps = list(result), [], []
    for axis in (equation.params["axis"] for equation in chain):
        places.append(kept[axis])
        taps.append(kept.pop(axis + 1))
    if (
        len({*places, *taps}) < 2 * len(chain)
        or {*places} & {*groups.right}
        or {*taps} & {*groups.left}
    ):
        return None
    run, stride = groups.runs(z, result, groups.columns)[-1]
    singly = list(groups.columns)
    groups.columns = []
    while singly and groups.fits(z, result, singly[-1:] + groups.columns):
        groups.columns.insert(0, singly.pop())
    # Taps that are columns overlap along their own places, which must be the innermost rows.
    crowded = [k for k, tap in zip(places, taps) if tap in groups.columns and k in groups.rows]
    overlap, calls = groups.size(crowded), groups.size(singly)
    if not (isinstance(overlap, int) and isinstance(calls, int) and stride == 1):
        return None
    if overlap > products.MOST_ROWS or calls > _MOST_CALLS or typical(run) < 8:
        return None
    if not groups.fits(z, result, groups.batch[1:]) or groups.counts()[2] > 1 << 16:
        return None
    # A load waits long for a store that it overlaps in part, so small images go column by column.
    inner = crowded + [k for k in places if k in groups.rows and k not in crowded]
    if crowded and isinstance(pixels := groups.size(inner), int) and pixels <= 256:
        crowded, overlap = inner, pixels
    groups.rows = [k for k in groups.rows if k not in crowded] + crowded
    x, y = b.view(x), b.view(y)
    b.run(Loop(out.shape, {total: formulas.constant(0, out.dtype, out.shape)}))
    for index in np.ndindex(*(groups.sizes[k] for k in singly)):
        at = dict(zip(singly, index))
        part, into = (_at(view, names, at) for view, names in ((y, groups.right), (z, result)))
        into = into.broadcast((1, *into.shape), range(1, len(result) + 1))
        products.multiply(b, *_operands(b, x, part, groups), _result(into, groups), overlap)
    return total


def _at(view: View, labels: Labels, index: dict[int, int]) -> View:
    shape = tuple(1 if k in index else n for k, n in zip(labels, view.shape))
    return view.window(tuple(index.get(k, 0) for k in labels), shape)
