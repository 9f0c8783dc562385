"""Calls from transformed code back into plain Python, which gets NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..interpreters.core import Op, concrete
from ..interpreters.flags import merge, others
from ..ir import ArrayType, Raw, is_inexact
from ..primitives import callback as primitives
from ..pytrees.flat import Flat, is_numeric
from ..pytrees.tree import tree_flatten
from ..tensors.handle import unwrap, wrap
from ..tracebacks import entry_point
from .abstract import described
from .boundary import label

_METHODS = None, "sequential", "sequential_unrolled", *primitives.AT_ONCE
# NumPy and SciPy return 64 bits unasked, and JAX narrows them.
_WIDE = {"float32": "float64", "complex64": "complex128", "int32": "int64", "uint32": "uint64"}


def _call(
    op: Op, name: str, callback: Callable[..., Any], like: Any, call: Any, **params: Any
) -> Any:
    given, (wanted, treedef) = Flat(call), tree_flatten(like)
    paths, constants = treedef.paths("the result"), others(given.selected, given.leaves)
    selected, arguments = given.selected, given.treedef  # and not `given`, which holds tracers

    def checked(x: Any, t: ArrayType, path: str) -> Raw:
        is_weak = type(x) is int or (type(x) in (float, complex) and is_inexact(t.dtype))
        value = unwrap(x, t.dtype if is_weak else None) if is_numeric(x) else None
        if value is not None and _WIDE.get(t.dtype.name) == value.dtype.name:
            narrow = np.asarray(value).astype(t.dtype)
            value = narrow if is_inexact(t.dtype) or (narrow == value).all() else value
        if value is None or (value.shape, value.dtype) != (t.shape, t.dtype):
            found = type(x).__name__ if value is None else wrap(value).type
            raise TypeError(f"{name}: {path} should be {t}, but is {found}")
        return concrete(value, name)

    def function(*values: Raw, results: Sequence[ArrayType]) -> list[Raw]:
        # Copies, since a backend's buffers are used again and the callback may keep them.
        args, kwargs = arguments.unflatten(merge(selected, map(np.array, values), constants))
        out = callback(*args, **kwargs)
        leaves = treedef.flatten_up_to(out, f"{name}: the result") if results else ()
        return list(map(checked, leaves, results, paths))

    types = tuple(described(name, x, path) for x, path in zip(wanted, paths))
    return treedef.unflatten(
        map(wrap, op(*given.values, function=function, results=types, **params))
    )


@entry_point
def pure_callback(
    callback: Callable[..., Any],
    result_shape_dtypes: Any,
    /,
    *args: Any,
    vmap_method: str | None = None,
    **kwargs: Any,
) -> Any:
    """`callback(*args, **kwargs)` on NumPy arrays, also under `compile` and `vmap`.

    `result_shape_dtypes` is like the result, with anything that has a shape and a dtype at its
    leaves; 64 bits are narrowed where it asks for 32. The call may be dropped or repeated, so it
    should have no effect. Under `vmap` it is made for each example, or once with
    `vmap_method="expand_dims"` or "broadcast_all".
    """
    name = label("pure_callback", callback)
    if vmap_method not in _METHODS:
        raise ValueError(f"{name}: vmap_method must be one of {_METHODS}, not {vmap_method!r}")
    call = args, kwargs
    return _call(primitives.callback, name, callback, result_shape_dtypes, call, method=vmap_method)


@entry_point
def io_callback(
    callback: Callable[..., Any],
    result_shape_dtypes: Any,
    /,
    *args: Any,
    ordered: bool = False,
    **kwargs: Any,
) -> Any:
    """`pure_callback` for one with effects: it runs once for each call, step and example.

    The calls are always in order, so `ordered` changes nothing.
    """
    name = label("callback", callback)
    return _call(primitives.io_callback, name, callback, result_shape_dtypes, (args, kwargs))
