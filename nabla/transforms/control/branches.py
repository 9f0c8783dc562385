"""Branches that stay branches in the Program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ... import primitives as p
from ...ir import ArrayType, Raw, is_inexact
from ...pytrees.flat import Flat
from ...tensors.dtypes import DType
from ...tensors.handle import HOST, is_array, is_tensor, result_dtype, scalar_kind, unwrap, wrap
from ...tracebacks import entry_point
from ..boundary import label
from .bodies import as_scalar, is_operand, share_captured, stage_body


def _branch(
    name: str,
    index: Raw,
    taken: int | None,
    funs: Sequence[Callable[..., Any]],
    titles: Sequence[str],
    operands: Any,
) -> Any:
    """`taken` is the index, if that is known already."""
    args, outs = Flat(operands, is_operand), []

    def read(out: Any) -> list[Raw]:
        outs.append(Flat(out))
        return outs[-1].values

    parts = []
    for number, fun in enumerate(funs):
        try:
            parts.append(stage_body(label(name, fun), fun, args, read))
        except (ArithmeticError, LookupError):  # what `cond(n != 0, lambda: 1 / n, ...)` guards
            if taken is None or taken == number:
                raise
            return _branch(name, np.int64(0), 0, [funs[taken]], [titles[taken]], operands)
    first = outs[0]
    rows = [
        first.treedef.flatten_up_to(
            out.treedef.unflatten(out.leaves), f"{name}: the result of {title}"
        )
        for out, title in zip(outs, titles)
    ]
    # A Python number takes the dtype that the other branches give, and dicts pair up by key.
    dtypes = [
        result_dtype(column)
        if any(map(scalar_kind, column))
        and all(is_array(x) or scalar_kind(x) for x in column)
        and len({x.dtype for x in column if is_tensor(x)}) < 2
        else None
        for column in zip(*rows)
    ]
    if any(dtype is not None for dtype in dtypes) or any(
        out.treedef != first.treedef for out in outs
    ):

        def aligned(out: Any) -> list[Raw]:
            leaves = zip(first.treedef.flatten_up_to(out), dtypes)
            return read(
                first.treedef.unflatten(x if d is None else wrap(unwrap(x, d)) for x, d in leaves)
            )

        outs.clear()
        parts = [stage_body(label(name, fun), fun, args, aligned) for fun in funs]
        first = outs[0]
    for out, title in zip(outs[1:], titles[1:]):
        for path, a, b in zip(
            first.treedef.paths("the result"), _described(first), _described(out)
        ):
            if a != b:
                raise TypeError(
                    f"{name}: the branches must agree, but {path} is {a} from {titles[0]} and {b} "
                    f"from {title}"
                )
    branches, captured = share_captured(parts)
    return first.rebuild(p.cond(index, *captured, *args.values, branches=tuple(branches)))


def _described(tree: Flat) -> list[str]:
    types = iter(tree.types)
    return [
        str(ArrayType(*next(types)[:2])) if s else repr(x)
        for x, s in zip(tree.leaves, tree.selected)
    ]


@entry_point
def cond(
    pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], *operands: Any
) -> Any:
    """`true_fn(*operands) if pred else false_fn(*operands)`, for a `pred` that may be traced.

    Both branches are traced, and must return the same structure, shapes and dtypes.
    """
    value = as_scalar("cond", "pred", pred)
    taken = int(bool(value)) if type(value) in HOST else None
    index = p.as_dtype(p.as_dtype(value, DType.bool), DType.int64)
    return _branch("cond", index, taken, [false_fn, true_fn], ["false_fn", "true_fn"], operands)


@entry_point
def switch(index: Any, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    """`branches[index](*operands)`. As in JAX, an index out of range picks the nearest branch."""
    value = as_scalar("switch", "the index", index)
    if is_inexact(value.dtype) or not len(branches):
        raise TypeError(
            f"switch needs an integer index and a branch, but got {value.dtype} and {len(branches)}"
        )
    taken = min(max(int(value), 0), len(branches) - 1) if type(value) in HOST else None
    value = p.as_dtype(value, DType.int64)
    value = p.minimum(p.maximum(value, p.like(value, 0)), p.like(value, len(branches) - 1))
    titles = [f"branch {i}" for i in range(len(branches))]
    return _branch("switch", value, taken, branches, titles, operands)
