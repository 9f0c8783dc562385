"""Symbolic sizes: guessed for choosing a kernel's shape, and put in at the time of a call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from nabla.errors import BackendError
from nabla.ir import ArrayType, Dim, Raw, Size

__all__ = ["Bindings", "Size", "binder", "evaluate", "substitute", "typical"]

Bindings = dict[str, int]
_GUESS = 256


def evaluate(size: Size, bindings: Bindings) -> int:
    return size.evaluate(bindings) if type(size) is Dim else int(size)


def typical(size: Size) -> int:
    if type(size) is Dim:
        return max(abs(size.evaluate(defaultdict(lambda: _GUESS))), 1)
    return int(size)


def substitute(value: Any, bindings: Bindings) -> Any:
    """A parameter, with numbers in place of its symbols."""
    if type(value) is ArrayType:
        return value.with_shape(substitute(value.shape, bindings))
    if type(value) is tuple:
        return tuple(substitute(item, bindings) for item in value)
    return evaluate(value, bindings) if type(value) is Dim else value


def binder(types: Sequence[ArrayType]) -> Callable[[Sequence[Raw]], Bindings]:
    """Reads each symbol off an axis whose size is linear in it alone."""
    sources: dict[str, tuple[int, int, int, int]] = {}
    symbols: set[str] = set()
    for i, array_type in enumerate(types):
        for axis, size in enumerate(array_type.shape):
            if type(size) is Dim:
                symbols |= size.symbols
                (names, slope), *rest = (term for term in size.terms if term[0])
                if len(names) == 1 and not rest:
                    sources.setdefault(names[0], (i, axis, slope, size.evaluate({names[0]: 0})))
    if missing := symbols - set(sources):
        raise BackendError(f"no input's shape gives the size of {', '.join(sorted(missing))}")
    return lambda args: {
        name: (args[i].shape[axis] - intercept) // slope
        for name, (i, axis, slope, intercept) in sources.items()
    }
