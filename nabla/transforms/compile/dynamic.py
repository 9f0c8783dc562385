"""Reads `dynamic_dims`, whose keys name arguments, parts of them, or arrays by their count."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from ...tensors.handle import is_array
from ..boundary import parameters_of

DynamicDims = Mapping[Any, Mapping[int, str]]  # the keys are ints or strings


def check_dynamic_dims(name: str, dims: Any) -> None:
    keyed = lambda x, *types: isinstance(x, Mapping) and all(type(key) in types for key in x)
    if not keyed(dims, int, str) or not all(keyed(axes, int) for axes in dims.values()):
        raise TypeError(
            f"{name}: dynamic_dims must be like {{'x': {{0: 'batch'}}}}, for axis 0 of the arrays "
            f"in the argument x, or like {{'x.tokens': {{0: 'batch'}}}}, but is {dims!r:.80}"
        )
    for size in (size for axes in dims.values() for size in axes.values()):
        if not (isinstance(size, str) and size.isascii() and size.isidentifier()):
            raise ValueError(f"{name}: a dynamic size needs a name like 'batch', not {size!r}")


def _steps(path: str) -> list[str]:
    """`batch["tokens"]` and `batch.tokens` both give ["batch", "tokens"]."""
    return re.findall(r"""[^\[\]."']+""", path)


def by_position(
    name: str,
    fun: Callable[..., Any],
    dims: DynamicDims,
    paths: Sequence[str],
    leaves: Sequence[Any],
    static: Collection[Any],
) -> dict[int, dict[int, str]]:
    """The same, with each key as the count of an array among those that are not static."""
    arrays = [i for i, leaf in enumerate(leaves) if is_array(leaf) and i not in static]
    result = {key: dict(axes) for key, axes in dims.items() if type(key) is int}
    for key in (key for key in dims if type(key) is str):
        steps = _steps(key) or [key]
        found = [i for i, path in enumerate(paths) if _steps(path)[: len(steps)] == steps]
        left_out = not found and key in parameters_of(fun)  # as `mask=None` may be
        if not left_out and not any(is_array(leaves[i]) for i in found):
            known = ", ".join(paths[i] for i in arrays)
            raise ValueError(
                f"{name}: dynamic_dims names {key}, which holds no array. The arrays are "
                f"{known or 'none':.300}"
            )
        for position, i in enumerate(arrays):
            shape = tuple(leaves[i].shape)
            for axis, size in dims[key].items() if i in found else ():
                if not -len(shape) <= axis < len(shape):
                    raise ValueError(
                        f"{name}: dynamic_dims names axis {axis} of {paths[i]}, which has shape "
                        f"{shape}"
                    )
                if result.setdefault(position, {}).setdefault(axis % len(shape), size) != size:
                    raise ValueError(f"{name}: dynamic_dims names axis {axis} of {paths[i]} twice")
    return result
