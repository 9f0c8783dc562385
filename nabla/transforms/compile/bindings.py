"""A place outside a compiled function, with the value that a trace relies on finding there."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, repeat
from operator import getitem, is_
from typing import Any, NamedTuple

import numpy as np

from ...errors import warn
from ...pytrees.tree import same_static
from ...tensors.foreign import viewed

UNBOUND, WHOLE, BYTES = object(), object(), object()
_MAX_BYTES = 16 << 20  # of an array, which then takes about a millisecond to compare
_FEW, _MANY = 16, 200_000  # values to check one by one; those that take milliseconds at once


def is_a(x: Any, cls: Any) -> bool:
    return issubclass(type(x), cls)  # `isinstance` would run a proxy's own code


class _Contents(tuple):
    """The items of a list or a set, or the keys and values of a dict."""


def is_unchanged(now: Any, then: Any) -> bool:
    if type(now) is _Contents:
        is_same = lambda test: all(map(test, now, then))
        return len(now) == len(then) and (is_same(is_) or is_same(is_unchanged))
    # An equal list or dict will not do, since other bindings go on watching the old one.
    return now is then or (type(now).__hash__ is not None and same_static(now, then))


class Binding(NamedTuple):
    name: str  # as the user spells it
    read: Callable[[], Any]
    value: Any
    place: tuple[Any, Any] = None, None  # the holder and the key, if `read` only looks there
    comes_back: bool = False  # as a module's mode does, so its trace is worth keeping
    is_own: bool = False  # the function changes it too

    def holds(self) -> bool:
        return is_unchanged(self.read(), self.value)


def reader(holder: Any, key: Any) -> Callable[[], Any]:
    """`key` is one of a container or a class, a descriptor, `len`, WHOLE or BYTES."""
    if key is BYTES:
        return _bytes_reader(holder)
    if key is WHOLE:
        values = holder.values if is_a(holder, dict) else tuple
        return lambda: _Contents((*holder, *values()))
    if key is len:
        return partial(len, holder)
    if is_a(holder, dict):
        return partial(dict.get, holder, key, UNBOUND)  # type: ignore[arg-type]
    if is_a(holder, type):
        return partial(vars(holder).get, key, UNBOUND)
    get = partial(getitem, holder, key) if type(key) is int else partial(key.__get__, holder)

    def read() -> Any:
        try:
            return get()
        except Exception:  # an empty slot or cell, a short list, or an extension's refusal
            return UNBOUND

    return read


def _bytes_reader(holder: Any) -> Callable[[], Any]:
    """It gives the very same object until the array is written to, and copies nothing till then."""

    def read(last: Any) -> Any:
        try:  # viewed anew, since `w.data = ...` gives a tensor of PyTorch's other memory
            array = holder if type(holder) is np.ndarray else viewed(holder)
        except (TypeError, ValueError, RuntimeError):  # it is masked, sparse or on a device
            return UNBOUND
        if array.nbytes > _MAX_BYTES:
            return UNBOUND
        form, flat = (array.shape, array.strides), array.ravel("K")
        if last is not UNBOUND and form == last[1] and last[0].startswith(flat):
            return last
        # Objects are kept, or others could take their addresses.
        return flat.tobytes(), form, flat.tolist() if flat.dtype == object else None

    return partial(read, read(UNBOUND))


class _Left:
    """What the last trace left in a place that it changed, as in `step = step + 1`.

    The traces that change it share this, so that none of them spoils another.
    """

    value: Any


_left: weakref.WeakValueDictionary[tuple[int, Any], _Left] = weakref.WeakValueDictionary()


def bind(name: str, holder: Any, key: Any, first: Any) -> Binding:
    """For a place that held `first` when the function that has just been traced met it."""
    now = (read := reader(holder, key))()
    if key is BYTES and now is UNBOUND:
        warn(
            f"a compiled function would not notice a write to {name}, of shape {(*holder.shape,)}, "
            "since it compares only plain arrays of up to 16 MB. Convert it once with nb.asarray, "
            "or pass it as an argument."
        )
    # What the function only sets up, as on its first call, is watched like any other value.
    if first is None or first is UNBOUND or is_unchanged(now, first):
        return Binding(name, read, now, (holder, key))
    left = _left.get((id(holder), key))
    if left is None or not is_unchanged(first, left.value):  # someone else has changed it
        left = _left[id(holder), key] = _Left()
    left.value = now
    return Binding(name, lambda: is_unchanged(read(), left.value), True, is_own=True)


def condensed(bindings: Sequence[Binding]) -> Sequence[Binding]:
    """Bindings that are quicker to check: many become one, which compares identities in C."""
    if (count := sum(map(_size, bindings))) <= _FEW:
        return bindings
    if count > _MANY:
        warn(
            f"a compiled function checks {count:,} values on each call, such as "
            f"{max(bindings, key=_size).name}. Make a tensor of them outside it, or a tuple."
        )
    holders, keys, reads = [], [], []
    views: list[Any] = []
    for binding in bindings:
        holder, key = binding.place
        if key is WHOLE:  # an `object()` marks the end
            views += holder, holder.values() if is_a(holder, dict) else (), [object()]
        elif is_a(holder, dict) and key is not len:
            holders.append(holder)
            keys.append(key)
        else:
            reads.append(binding.read)
    items = partial(map, dict.get, holders, keys, repeat(UNBOUND))
    found = lambda: chain([read() for read in reads], items(), *views)
    values = [*found()]

    def holds() -> bool:
        if not all(map(is_, found(), values)):
            if not all(binding.holds() for binding in reversed(bindings)):  # modules come last
                return False
            values[:] = found()  # some were replaced by equal ones
        return True

    return [Binding("", holds, True)]


def _size(binding: Binding) -> int:
    if binding.place[1] is BYTES and binding.value is not UNBOUND:
        return 32 + len(binding.value[0]) // 200  # as so many items of a list would cost
    return len(binding.value) if type(binding.value) is _Contents else 1
