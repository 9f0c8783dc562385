"""What an index key picks, and how to read and write that with primitives.

A key becomes a `Selection`. Its slices and plain integers cut out a region. Its arrays become one
flat index into one merged axis of that region, which is all that `gather` and `scatter` know.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from ... import primitives as p
from ...errors import ConcretizationError
from ...interpreters.core import Tracer, concrete
from ...ir import Dim, Raw, Shape, Size
from ...ir.types import INEXACT, INTEGERS, refuse_complex
from ...tensors import handle as h
from ...tensors.dtypes import DType
from ...tensors.handle import HOST, ArrayLike, is_tensor, scalar_kind, unwrap, wrap
from ...tensors.number import size_behind
from ...tensors.scope import scopes
from .. import elementwise as e
from ..shaping import permuted

_MODES = ("raise", "clip", "fill", "drop", "promise_in_bounds")
_COMBINE = {"add": e.add, "mul": e.multiply, "min": e.minimum, "max": e.maximum}


def as_index(name: str, index: ArrayLike) -> Raw:
    """An array of indices as int64."""
    value = unwrap(index)
    if value.dtype not in INTEGERS and (is_tensor(index) or math.prod(value.shape) != 0):
        raise IndexError(f"{name}: indices must be integers, but got {wrap(value).type}")
    if value.dtype == DType.uint64:  # or a huge one would turn negative, and so valid
        value = unwrap(e.minimum(wrap(value), 2**63 - 1))
    return value.astype(DType.int64) if type(value) in HOST else p.as_dtype(value, DType.int64)


def as_mode(name: str, mode: str | None, fill_value: ArrayLike = None) -> str:
    if mode is None:
        return "raise" if fill_value is None else "fill"
    if mode not in _MODES:
        raise ValueError(f"{name}: mode must be one of {_MODES}, not {mode!r}")
    if fill_value is not None and mode not in ("fill", "drop"):
        raise ValueError(f"{name}: fill_value has no use unless the mode is 'fill' or 'drop'")
    return "clip" if mode == "promise_in_bounds" else mode


def refuse(message: str, index: int) -> None:
    """Raises an IndexError now, or in a branch or a loop's body, if that code is ever run."""
    if not scopes.deferring:
        raise IndexError(message.replace("{}", str(index)))
    p.check(np.False_, np.int64(index), error="IndexError", message=message)


def in_range(name: str, index: Raw, size: Size, axis: int, mode: str) -> tuple[Raw, Raw | None]:
    """The index, counted from the start and clamped; to fill or drop, also where it was valid."""
    message = f"{name}: index {{}} is out of range for axis {axis} of size {size}"
    lenient = mode in ("fill", "drop")
    if size == 0 and not lenient and math.prod(index.shape) != 0:
        raise IndexError(f"{name}: cannot index axis {axis}, which is empty")
    if type(index) in HOST and type(size) is not Dim:  # settled now, so that no check is compiled
        if not lenient and index.size and index.min() >= 0 and index.max() < size:
            return index, None
        valid = (-size <= index) & (index < size)
        if mode == "raise" and not valid.all():
            refuse(message, np.asarray(index)[~valid].flat[0])
        index = np.maximum(np.minimum(np.where(index < 0, index + size, index), size - 1), 0)
        return index, valid if lenient else None
    given = wrap(index)
    counted = e.where(given < 0, given + size, given)
    clamped = e.maximum(e.minimum(counted, size - 1), 0)
    if mode != "raise" and not lenient:
        return unwrap(clamped), None
    valid = unwrap(clamped == counted) if size != 0 else p.full(index.shape, False, DType.bool)
    if mode == "raise":
        p.check(valid, index, error="IndexError", message=message)
    return unwrap(clamped), valid if lenient else None


def _bound(bound: Any) -> Size | None:
    bound = size_behind(bound)
    try:
        return bound if bound is None or type(bound) is Dim else operator.index(bound)
    except ConcretizationError as error:
        hint = "For a slice of fixed length at a traced position, use x[start + arange(length)]."
        raise ConcretizationError(f"{error} {hint}") from None
    except TypeError:
        raise TypeError(f"indexing: a slice takes integers or None, not {bound!r}") from None


def _resolve(item: slice, size: Size) -> tuple[Size, Size, int]:
    """The lowest position, the count and the step. This is `slice.indices` for symbolic sizes."""
    start, stop, step = _bound(item.start), _bound(item.stop), _bound(item.step)
    if (step := 1 if step is None else int(step)) == 0:
        raise ValueError("indexing: the step of a slice cannot be zero")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamp(i: Size | None, default: Size) -> Size:
        return default if i is None else min(i, high) if i >= 0 else max(i + size, low)

    if step > 0:
        first, length = clamp(start, low), clamp(stop, high)
        length -= first
    else:
        first = clamp(start, high)
        length = first - clamp(stop, low)
    count = max((length + abs(step) - 1) // abs(step), 0)
    if count in (0, 1):
        return first if count else 0, count, 1
    return first if step > 0 else first + (count - 1) * step, count, step


def _item(item: Any) -> Any:
    """None, ..., a slice, an int or a symbolic size as it is, and anything else as a Tensor."""
    item = size_behind(item)
    if item is None or item is ... or type(item) in (slice, int, Dim):
        return item
    if issubclass(type(item), np.integer):
        return int(item)
    if not (h.is_array(item) or scalar_kind(item) or isinstance(item, (list, tuple, range))):
        if hasattr(type(item), "__index__"):
            return operator.index(item)
        if not hasattr(item, "__array__"):
            raise IndexError(f"indexing: {item!r} is no integer, slice, array, None or ...")
    if is_tensor(item) and item.dtype == DType.bool:
        return item
    value = unwrap(item)
    return wrap(value if value.dtype == DType.bool else as_index("indexing", item))


class Selection:
    """What a key picks from a shape. With `writing`, one mask may be a traced one."""

    def __init__(self, name: str, shape: Shape, key: Any, mode: str, writing: bool = False) -> None:
        self.name, self.shape, self.mode = name, shape, mode
        self.cuts: list[tuple[Size, Size, int]] = []  # for each axis: start, count, signed step
        self.region: list[Size] = []  # its shape, with integers' axes dropped and new ones added
        self.arrays: dict[int, tuple[Raw, Raw | None]] = {}  # region's axis: (index, validity)
        self.mask: Raw = None
        items = [_item(item) for item in (key if type(key) is tuple else (key,))]
        spare = len(shape) - sum(map(_rank, items))
        if spare < 0:
            raise IndexError(f"indexing: {len(shape) - spare} indices are too many for {shape}")
        if (ellipses := sum(item is ... for item in items)) > 1:
            raise IndexError("indexing: a key can hold only one ...")
        traceable = writing and sum(map(is_tensor, items)) == 1
        pickers: list[int] = []
        self.lead = 0
        for position, item in enumerate(items if ellipses else [*items, ...]):
            if item is None:
                self.region.append(1)
            elif item is ... or type(item) is slice:
                for _ in range(spare if item is ... else 1):
                    self._slice(slice(None) if item is ... else item)
            else:
                self.lead = self.lead if pickers else len(self.region)
                pickers.append(position)
                if not is_tensor(item):
                    self._integer(item)
                elif item.dtype == DType.bool:
                    self._mask(unwrap(item) if traceable else h.peeked(item), traceable)
                else:
                    self._array(unwrap(item))
        # As in NumPy, the arrays' axes stay in place if they are neighbours, and else come first.
        if pickers and pickers[-1] - pickers[0] >= len(pickers):
            self.lead = 0
        self._merge()

    def _slice(self, item: slice) -> None:
        self.cuts.append(_resolve(item, self.shape[len(self.cuts)]))
        self.region.append(self.cuts[-1][1])

    def _integer(self, i: Size) -> None:
        axis = len(self.cuts)
        size = self.shape[axis]
        unsure = type(size) is Dim and type(i) is int and i not in (0, -1)
        if not unsure and -size <= i < size:
            self.cuts.append((i if i >= 0 else i + size, 1, 1))
        elif unsure or self.mode != "raise" or scopes.deferring:
            self._array(unwrap(i if type(i) is Dim else max(min(i, 2**62), -(2**62))))
        else:
            raise IndexError(f"indexing: index {i} is out of range for axis {axis} of size {size}")

    def _array(self, index: Raw) -> None:
        axis = len(self.cuts)
        self.arrays[len(self.region)] = in_range(
            self.name, index, self.shape[axis], axis, self.mode
        )
        self._slice(slice(None))

    def _mask(self, mask: Raw, traceable: bool) -> None:
        axis, first = len(self.cuts), len(self.region)
        if not h.same_shape(mask.shape, self.shape[axis : axis + len(mask.shape)]):
            raise IndexError(
                f"indexing: a mask of shape {mask.shape} does not fit {self.shape} at axis {axis}"
            )
        for _ in mask.shape:
            self._slice(slice(None))
        self.region += [] if mask.shape else [1]
        found: Any = [None] * (len(self.region) - first)
        if traceable and isinstance(mask, Tracer) and not self.arrays:
            self.mask = p.reshaped(mask, [math.prod(mask.shape)])
        else:
            found = np.atleast_1d(shape_deciding("indexing with a mask", mask)).nonzero()
        self.arrays.update({a: (index, None) for a, index in enumerate(found, first)})

    def _merge(self) -> None:
        others = [a for a in range(len(self.region)) if a not in self.arrays]
        self.order = [*others[: self.lead], *self.arrays, *others[self.lead :]]
        before = tuple(self.region[a] for a in others[: self.lead])
        after = tuple(self.region[a] for a in others[self.lead :])
        self.merged = (*before, math.prod(self.region[a] for a in self.arrays), *after)
        self.index: Raw = None
        self.valid: Raw = None
        if self.mask is not None and any(i is not None for i, _ in self.arrays.values()):
            shape_deciding("indexing with a mask beside another array", self.mask)
        if self.mask is not None or not self.arrays:
            self.result = self.merged if self.arrays else tuple(self.region)
            return
        shapes = [index.shape for index, _ in self.arrays.values()]
        try:
            picked = h.broadcast_shapes("indexing", *shapes)
        except ValueError as error:
            raise IndexError(str(error)) from None
        flat = valid = None
        for axis, (index, ok) in self.arrays.items():
            flat = wrap(index) if flat is None else flat * self.region[axis] + wrap(index)
            if ok is not None:
                valid = wrap(ok) if valid is None else valid & wrap(ok)
        self.result, self.rows = (*before, *picked, *after), (*before, math.prod(picked), *after)
        self.index = p.reshaped(unwrap(flat), [math.prod(picked)])
        if valid is not None:
            self.valid = p.reshaped(h.broadcast_raw(unwrap(valid), picked), self.index.shape)

    def _spread(self, vector: Raw, shape: Shape) -> Raw:
        """A vector along the merged axis, repeated along the other axes of a shape."""
        return vector if len(shape) == 1 else p.broadcast(vector, shape=shape, axes=(self.lead,))

    def _cut(self, x: Raw) -> Raw:
        start, counts, steps = self._box()
        if counts != self.shape:
            x = p.slice(x, start=start, shape=counts, step=steps)
        x = p.reshaped(self._flip(x), self.region)
        return p.reshaped(permuted(x, self.order), self.merged) if self.arrays else x

    def _paste(self, region: Raw) -> Raw:
        """Undoes `_cut`, with zeros around the region."""
        start, counts, steps = self._box()
        if self.arrays:
            region = p.reshaped(region, [self.region[a] for a in self.order])
            region = permuted(region, [self.order.index(a) for a in range(len(self.order))])
        region = self._flip(p.reshaped(region, counts))
        if counts == self.shape:
            return region
        return p.pad(region, start=start, shape=self.shape, step=steps)

    def _box(self) -> tuple[Shape, Shape, tuple[int, ...]]:
        start, counts, steps = zip(*self.cuts) if self.cuts else ((), (), ())
        return start, counts, tuple(map(abs, steps))

    def _flip(self, x: Raw) -> Raw:
        axes = tuple([a for a, (_, _, step) in enumerate(self.cuts) if step < 0])
        return p.flip(x, axes=axes) if axes else x

    def read(self, x: Raw, fill_value: ArrayLike = None) -> Raw:
        out = self._cut(x)
        if self.index is None:
            return out
        if self.merged[self.lead] == 0:
            out = p.full(self.rows, 0, x.dtype)
        else:
            out = p.gather(out, self._spread(self.index, self.rows[: self.lead + 1]))
        if self.valid is not None:
            fill = unwrap(missing(x.dtype) if fill_value is None else fill_value, x.dtype)
            fill = h.fitted("indexing: fill_value", fill, self.rows)
            out = p.select(self._spread(self.valid, self.rows), out, fill)
        return p.reshaped(out, self.result)

    def write(self, x: Raw, update: Raw, op: str) -> Raw:
        while len(update.shape) > len(self.result) and update.shape[0] == 1:
            update = p.reshape(update, shape=update.shape[1:])
        if self.mask is not None:
            update = self._unpacked(update)
        update = h.fitted(self.name, update, self.result)
        if 0 in self.result or 0 in self.shape:
            return x
        if self.index is not None:
            new = self._scatter(self._cut(x), p.reshaped(update, self.rows), op)
        elif op == "add" and self.mask is None:
            return unwrap(wrap(x) + wrap(self._paste(update)))
        else:
            old = None if op == "set" and self.mask is None else self._cut(x)
            new = update if op == "set" else unwrap(_COMBINE[op](wrap(old), wrap(update)))
            if self.mask is not None:
                new = p.select(self._spread(self.mask, self.merged), new, old)
        start, counts, steps = self._box()
        if counts == self.shape:
            return self._paste(new)
        inside = p.pad(p.full(counts, True, DType.bool), start=start, shape=self.shape, step=steps)
        return p.select(inside, self._paste(new), x)

    def _scatter(self, region: Raw, update: Raw, op: str) -> Raw:
        index, size = self.index, self.merged[self.lead]
        if self.valid is not None:  # what is dropped lands in one more row, which is then cut off
            index = unwrap(e.where(wrap(self.valid), wrap(index), size))
            region = p.concatenate(region, p.slice_axis(region, self.lead, 0, 1), axis=self.lead)
        out = _scatter_op(region, self._spread(index, self.rows[: self.lead + 1]), update, op)
        return out if self.valid is None else p.slice_axis(out, self.lead, 0, size)

    def _unpacked(self, update: Raw) -> Raw:
        """An update with one row for each true element of a traced mask, spread to its places."""
        axis = self.lead - len(self.merged) + len(update.shape)
        if axis < 0 or update.shape[axis] == 1:
            return update
        count, ones = update.shape[axis], p.as_dtype(self.mask, DType.int64)
        found = p.reduce_sum(ones, axes=(0,))
        message = f"indexing: a mask with {{}} true elements cannot take {count} values"
        p.check(unwrap(wrap(found) == count), found, error="ValueError", message=message)
        if count == 0:
            return p.full((), 0, update.dtype)
        turn = unwrap((wrap(p.cumsum(ones, axis=0, reverse=False)) - 1).clip(0, count - 1))
        shape = (*update.shape[:axis], *turn.shape)
        return p.gather(update, p.broadcast(turn, shape=shape, axes=(axis,)))


def _rank(item: Any) -> int:
    """How many axes an item of a key uses up."""
    if item is None or item is ...:
        return 0
    return item.ndim if is_tensor(item) and item.dtype == DType.bool else 1


def _scatter_op(x: Raw, index: Raw, update: Raw, op: str) -> Raw:
    if op in ("min", "max"):
        refuse_complex(op, x.dtype)
    if x.dtype == DType.bool and op != "set":
        op = {"add": "max", "mul": "min"}.get(op, op)
    return p.scatter(x, index, update, op=op)


def missing(dtype: np.dtype) -> Any:
    """What `mode="fill"` reads outside a tensor, as in JAX."""
    if dtype in INTEGERS:
        return np.iinfo(dtype).min if dtype.kind == "i" else np.iinfo(dtype).max
    return math.nan if dtype in INEXACT else True


def shape_deciding(use: str, x: Raw) -> np.ndarray:
    """The host array behind a value on which the shape of a result depends."""
    try:
        return concrete(x, use)
    except ConcretizationError:
        raise ConcretizationError(
            f"{use} gives a shape that depends on the values of a tensor ({wrap(x).type}), which "
            "are not known while it is traced. Keep the shape fixed with nb.where(mask, x, 0), a "
            "reduction's where=, x.at[mask].set(v), or nonzero's size=."
        ) from None
