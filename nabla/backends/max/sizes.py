"""Symbolic sizes: guessed for choosing a kernel's shape, and put in at the time of a call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from nabla.errors import BackendError
from nabla.ir import ArrayType, Dim, Raw, Size

__all__ = ["Bindings", "Size", "binder", "evaluate", "typical"]

Bindings = dict[str, int]
_GUESS = 256


def evaluate(size: Size, bindings: Bindings) -> int:
    return size.evaluate(bindings) if type(size) is Dim else int(size)


def typical(size: Size) -> int:
    if type(size) is Dim:
        return max(abs(size.evaluate(defaultdict(lambda: _GUESS))), 1)
    return int(size)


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

    def bind(args: Sequence[Raw]) -> Bindings:
        if len(args) != len(types):
            raise BackendError(f"the Program takes {len(types)} inputs, but got {len(args)}")
        bindings = {}
        for name, (i, axis, slope, intercept) in sources.items():
            shape = args[i].shape
            bindings[name] = (shape[axis] - intercept) // slope if axis < len(shape) else 0
            if bindings[name] < 1:
                raise BackendError(f"the Program takes {types[i]} with {name} > 0, but got {shape}")
        return bindings

    return bind
