"""Symbolic sizes: rounded up to choose a kernel's shape, and put in at the time of a call."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from nabla.errors import BackendError
from nabla.ir import ArrayType, Dim, Raw, Size

Bindings = dict[str, int]
T = TypeVar("T")
_assumed: contextvars.ContextVar[Bindings] = contextvars.ContextVar("assumed")


class Quotient(NamedTuple):
    """A size over a constant, rounded up."""

    size: Size
    divisor: int


def evaluate(size: Size | Quotient, bindings: Bindings) -> int:
    if isinstance(size, Quotient):
        return -(-evaluate(size.size, bindings) // size.divisor)
    return size.evaluate(bindings) if type(size) is Dim else int(size)


def size_class(size: int) -> int:
    """The next power of two. Calls whose sizes are in the same classes share a lowering."""
    return 1 << (size - 1).bit_length()


def assuming(classes: Bindings, lower: Callable[[], T]) -> T:
    """Calls `lower`, for which `typical` takes each symbol to be the top of its class."""
    context = contextvars.copy_context()
    context.run(_assumed.set, classes)
    return context.run(lower)


def assumed() -> Bindings:
    return _assumed.get()


def typical(size: Size) -> int:
    return max(abs(size.evaluate(assumed())), 1) if type(size) is Dim else int(size)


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
        for name, (i, axis, slope, intercept) in sorted(sources.items()):
            shape = args[i].shape
            bindings[name] = (shape[axis] - intercept) // slope if axis < len(shape) else 0
            if bindings[name] < 1:
                raise BackendError(f"the Program takes {types[i]} with {name} > 0, but got {shape}")
        return bindings

    return bind
