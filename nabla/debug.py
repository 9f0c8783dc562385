"""Seeing what happens inside transforms."""

from __future__ import annotations

import contextlib
import string
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from . import primitives as p
from .interpreters.core import QUIET, Op, concrete, state, user_line
from .ir import Raw, is_inexact
from .pytrees.tree import tree_flatten
from .tensors.handle import is_array, unwrap
from .tensors.number import Number
from .transforms.callbacks import io_callback

__all__ = ["callback", "nans", "print"]


class _Slot:
    def __repr__(self) -> str:
        return "\0"


def print(fmt: str, /, *args: Any, **kwargs: Any) -> None:
    """Prints `fmt.format(*args, **kwargs)` with the values that the tensors have at run time.

    It prints once for each call, loop step and example of a `vmap`, in order, and never again for
    a derivative. An argument may be a pytree; a format such as `{:.3f}` applies to each element.
    """
    if not isinstance(fmt, str):
        raise TypeError("debug.print takes a format first, as in debug.print('x = {}', x)")
    formatter, automatic = string.Formatter(), iter(range(len(fmt)))
    pieces, values, specs = [""], [], []
    for text, field, spec, conversion in formatter.parse(fmt):
        pieces[-1] += text
        if field is None:
            continue
        item, _ = formatter.get_field(field or str(next(automatic)), args, kwargs)
        leaves, treedef = tree_flatten(item)
        varies = [is_array(x) or type(x) is Number for x in leaves]
        if not any(varies):
            pieces[-1] += format(formatter.convert_field(item, conversion), spec or "")
            continue
        first, *rest = repr(
            treedef.unflatten(_Slot() if v else x for x, v in zip(leaves, varies))
        ).split("\0")
        pieces[-1] += first
        pieces += rest
        for leaf in (x for x, v in zip(leaves, varies) if v):
            precise = type(leaf) is Number and type(leaf.example) is float
            values.append(unwrap(leaf, np.dtype(float) if precise else None))
            format(values[-1].dtype.type(0).item(), spec or "")  # a bad format fails at this line
            specs.append(spec or "")
    p.debug_print(*values, pieces=tuple(pieces), specs=tuple(specs), lanes=0)


def callback(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Calls `function` with the tensors' values as NumPy arrays, whenever `print` would print."""
    io_callback(function, None, *args, **kwargs)


def _has_nan(values: Sequence[Raw]) -> bool:
    return any(is_inexact(x.dtype) and np.isnan(concrete(x, "debug.nans")).any() for x in values)


def _watch(primitive: Op, args: Sequence[Raw], out: Any) -> None:
    outs = out if primitive.multiple_results else [out]
    if QUIET.copy().run(lambda: _has_nan(outs) and not _has_nan(args)):
        line = user_line()
        advice = "Its value is fine, so look for an infinite slope, as of sqrt or a norm at 0."
        raise FloatingPointError(
            f"the {'derivative' if line.derivative else 'value'} of the operation at {line} made "
            f"the first NaN (in {primitive}). {advice * line.derivative}".strip()
        )


@contextlib.contextmanager
def nans() -> Iterator[None]:
    """In this block, an operation that makes a NaN from none raises FloatingPointError.

    The error names the line, and says whether its value or its derivative was at fault. Compiled
    functions run eagerly meanwhile.
    """
    before, state.observer = state.observer, _watch
    try:
        yield
    finally:
        state.observer = before
