"""The rule for `dot`: a fused product and sum if it is thin, else matrices for `products.py`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from nabla.backends.max.cpu import arrays, formulas, products
from nabla.backends.max.cpu.builder import Builder
from nabla.backends.max.cpu.tails import Tail
from nabla.backends.max.cpu.views import Value, View, merged_axes, rearrange
from nabla.backends.max.sizes import Size, typical
from nabla.ir import ArrayType, is_float

Labels = Sequence[int]
_SPLIT = -1  # the label of the partial sums
_START = 400  # the cycles that `contract` takes to plan a product
_TINY = 64  # products per matrix


def dot(
    b: Builder,
    out: ArrayType,
    x: Value,
    y: Value,
    labels: Sequence[Labels],
    tail: Tail | None = None,
) -> Value:
    """A `tail` comes only with float32 and float64."""
    finish = tail.apply if tail else lambda z: formulas.convert(z, out.dtype)
    left, right, result = labels
    sizes = dict(zip([*left, *right], x.shape + y.shape))
    if 0 in sizes.values():
        return finish(formulas.constant(0, out.dtype, out.shape))
    groups = Groups(sizes, left, right, result)
    x, y = formulas.accumulated(x), formulas.accumulated(y)
    if groups.is_thin() or not is_float(out.dtype):
        return finish(_fused(b, x, y, groups))
    z, is_finished = _tiled(b, b.view(x), b.view(y), groups, tail)
    return z if is_finished else finish(z)


class Groups:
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

    def turned(self) -> Groups:
        """With the operands exchanged."""
        return Groups(self.sizes, self.right, self.left, self.result)

    def runs(self, view: View, labels: Labels, group: Labels) -> list[tuple[Size, Size]]:
        strides = tuple(view.strides[labels.index(k)] for k in group)
        return merged_axes(tuple(self.sizes[k] for k in group), strides)

    def fits(self, view: View, labels: Labels, *groups: Labels) -> bool:
        return all(len(self.runs(view, labels, group)) <= 1 for group in groups)


def _fused(b: Builder, x: Value, y: Value, groups: Groups) -> Value:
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


def _copied(b: Builder, view: View, labels: Labels, free: Labels, groups: Groups) -> View:
    """An operand with one stride for each group of labels."""

    def unit_run(group: Labels) -> int:
        size, stride = groups.runs(view, labels, group)[-1]
        return typical(size) if stride == 1 else 0

    first, last = sorted([free, groups.summed], key=unit_run)
    there, back = _laid_out(labels, [*groups.batch, *first, *last])
    return b.dense(view.transpose(there)).transpose(back)


def _order(x: View, y: View, groups: Groups) -> None:
    """Puts the labels of each group in the order in which the operands hold them."""
    left, right = groups.left, groups.right
    larger = (x, left) if x.footprint >= y.footprint else (y, right)
    orders = [_outermost_first(*operand, groups.summed) for operand in (larger, (y, right))]
    groups.summed = next((order for order in orders if groups.fits(y, right, order)), orders[0])
    for view, labels, free in ((x, left, groups.rows), (y, right, groups.columns)):
        natural = _outermost_first(view, labels, free)
        if not groups.fits(view, labels, free) and groups.fits(view, labels, natural):
            free[:] = natural


def _cycles(y: View, groups: Groups) -> float:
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


def _dots_cycles(x: View, y: View, groups: Groups) -> float:
    """The same with vectors along the sum. A narrow `y` that lies the other way is copied."""
    m, n, k = groups.counts()
    lies = groups.runs(x, groups.left, groups.summed) == [(groups.size(groups.summed), 1)]
    if not (lies and groups.fits(x, groups.left, groups.batch[1:])):
        return math.inf
    return products.dots_cycles(m, n, k, x.dtype) + 4 * k * n * (not _runs_along_sum(y, groups))


def _runs_along_sum(y: View, groups: Groups) -> bool:
    lies = groups.runs(y, groups.right, groups.summed) == [(groups.size(groups.summed), 1)]
    return lies and groups.fits(y, groups.right, groups.batch[1:], groups.columns)


def operands(b: Builder, x: View, y: View, groups: Groups) -> tuple[View, View]:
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


def shares(z: View, groups: Groups) -> View:
    singly = ([k] for k in groups.rows)
    order = [_SPLIT], groups.batch[:1], groups.batch[1:], *singly, groups.columns
    return _arranged(z, [_SPLIT, *groups.result], *order)


def _small(b: Builder, x: View, y: View, groups: Groups, rival: float) -> View | None:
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


def _tiled(b: Builder, x: View, y: View, groups: Groups, tail: Tail | None) -> tuple[Value, bool]:
    """The product, and whether the kernel has applied the tail to it."""
    turned = groups.turned()
    _order(x, y, groups)
    _order(y, x, turned)
    if groups.is_turned():
        x, y, groups, turned = y, x, turned, groups
    cycles = _cycles(y, groups), _cycles(x, turned)
    if small := _small(b, x, y, groups, min(*cycles, _dots_cycles(x, y, groups))):
        return small, False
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
    own = None if along_sum or splits > 1 else tail and _beside(b, tail, z, groups)
    products.multiply(b, *operands(b, x, y, groups), shares(z, groups), 0, along_sum, own)
    return arrays.reduce(b, z, "add", (0,)), own is not None


def _beside(b: Builder, tail: Tail, z: View, groups: Groups) -> Tail | None:
    """The tail as the kernel takes it, if its addend is laid out as `z` is, or as one row of it."""
    if not isinstance(addend := tail.addend, View) or not addend.buffer:
        return None
    row = tuple(s if k in groups.columns else 0 for k, s in zip(groups.result, z.strides[1:]))
    if addend.strides not in (z.strides[1:], row):
        return None
    scale = rearrange(
        tail.scale, (), lambda view: View(view.buffer, view.dtype, (), (), view.offset)
    )
    return tail._replace(scale=b.in_memory(scale))
