"""A `dot` that goes straight into `overlap_add`s, as a transposed convolution's does."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nabla.backends.max.cpu import arrays, contraction, formulas, products
from nabla.backends.max.cpu.builder import Builder
from nabla.backends.max.cpu.contraction import Groups, Labels, operands, shares
from nabla.backends.max.cpu.loops import Loop
from nabla.backends.max.cpu.views import Value, View
from nabla.ir import Equation

_MOST_CALLS = 64


def dot(b: Builder, x: Value, y: Value, labels: Sequence[Labels], chain: list[Equation]) -> Value:
    if total := _added_in_place(b, x, y, labels, chain):
        return total
    z = contraction.dot(b, chain[0].inputs[0].type, x, y, labels)
    for link in chain:
        z = arrays.RULES["overlap_add"](b, link.outputs[0].type, z, **link.params)
    return z


def _added_in_place(
    b: Builder, x: Value, y: Value, labels: Sequence[Labels], chain: list[Equation]
) -> Value | None:
    """A transposed convolution that adds each patch where it belongs; None if that does not pay.

    For `dx[h + i, w + j, c] += dy[h, w, f] * filter[i, j, c, f]` it makes a call for each `i`, with
    the pixels for rows and (j, c) for columns. Patches then overlap only within a line of pixels,
    so threads can share the lines.
    """
    left, right, result = labels
    groups = Groups(dict(zip([*left, *right], x.shape + y.shape)), left, right, result)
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
    if not (isinstance(overlap, int) and isinstance(calls, int) and isinstance(run, int)):
        return None
    if overlap > products.MOST_ROWS or calls > _MOST_CALLS or stride != 1 or run < 8:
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
        products.multiply(b, *operands(b, x, part, groups), shares(into, groups), overlap)
    return total


def _at(view: View, labels: Labels, index: dict[int, int]) -> View:
    shape = tuple(1 if k in index else n for k, n in zip(labels, view.shape))
    return view.window(tuple(index.get(k, 0) for k in labels), shape)
