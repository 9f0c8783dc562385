"""Loops that stay loops in the Program."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ... import primitives as p
from ...interpreters.eval import eval_program
from ...interpreters.flags import chosen, others
from ...interpreters.stage import stage_closed
from ...ir import Raw, is_inexact, type_of
from ...pytrees.flat import Flat
from ...pytrees.tree import register_pytree_node, same_static, tree_leaves
from ...tensors.dtypes import DType, promote_weak
from ...tensors.handle import (
    as_size,
    is_array,
    is_tensor,
    is_traced,
    result_dtype,
    scalar_kind,
    unwrap,
    wrap,
)
from ...tracebacks import entry_point
from ..boundary import label
from .bodies import Staged, as_scalar, share_captured, stage_body
from .bounded import bounded


class Carry:
    """A loop's carry. A Python number in the initial one takes the dtype that the body gives it."""

    def __init__(self, name: str, init: Any) -> None:
        self.name, self.flat = name, Flat(init)
        self.widened = False

    def read(self, out: Any) -> list[Raw]:
        flat, root = self.flat, f"{self.name}: the new carry"
        pairs = list(zip(flat.leaves, flat.treedef.flatten_up_to(out, root)))
        for i, (old, new) in others(flat.selected, enumerate(pairs)):
            if not same_static(old, new):
                raise TypeError(
                    f"{flat.treedef.paths(root)[i]} is {new!r:.60}, but must stay {old!r:.60}: "
                    "only tensors and numbers can change from step to step"
                )
        for i, (old, new) in enumerate(chosen(flat.selected, pairs)):
            if (kind := scalar_kind(old)) and (
                is_tensor(new) or scalar_kind(new) in (float, complex)
            ):
                dtype = (
                    new.dtype
                    if is_tensor(new)
                    else promote_weak(flat.values[i].dtype, scalar_kind(new) or float)
                )
                if dtype != flat.values[i].dtype and dtype == promote_weak(dtype, kind):
                    self.dtypes[i], self.widened = dtype, True
        return [] if self.widened else flat.matching(out, root)

    def settle(self, stage: Callable[[Any], Staged]) -> Staged:
        """Stages the body, on a carry like the initial one, until its dtypes stop changing."""
        numbers = chosen(self.flat.selected, self.flat.leaves)
        for _ in range(len(numbers) + 2):
            self.dtypes: dict[int, np.dtype] = {}
            self.widened = False
            staged = stage(self.flat.rebuild(self.flat.values))
            if not self.widened:
                return staged
            for i, dtype in self.dtypes.items():
                self.flat.values[i] = unwrap(numbers[i], dtype)
        raise TypeError(
            f"{self.name}: the carry's dtypes change at every step; give the initial carry as "
            "tensors"
        )


@entry_point
def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` along the first axis of `xs`; gives the last carry and the ys.

    All may be pytrees, and the carry keeps its structure, shapes and dtypes. Without `xs`, `length`
    gives the number of steps. With `reverse` it goes from the end; the ys still line up with `xs`.
    `unroll` is a hint to XLA, and changes nothing.
    """
    return _scan(label("scan", f), f, init, xs, length, reverse)


def _scan(
    name: str, f: Callable[..., Any], init: Any, xs: Any, length: int | None, reverse: bool
) -> tuple[Any, Any]:
    sliced = Flat(xs)
    ys: list[Flat] = []
    sizes: dict[str, Any] = {
        path: x.shape[0] if x.shape else "no axis"
        for path, x in zip(sliced.paths("xs"), sliced.values)
    }
    sizes |= {} if length is None else {"length": as_size(name, length)}
    if (
        len(set(sizes.values())) != 1
        or (steps := next(iter(sizes.values()))) == "no axis"
        or steps < 0
    ):
        raise ValueError(
            f"{name}: xs and length must give one number of steps, but give {sizes or 'none'}"
        )
    carry = Carry(name, init)

    def read(out: Any) -> list[Raw]:
        if not isinstance(out, (tuple, list)) or len(out) != 2:
            raise TypeError(
                f"{name}: the body must return (carry, y), but returned {type(out).__name__}; y "
                "may be None"
            )
        ys[:] = [Flat(out[1])]
        return carry.read(out[0]) + ys[0].values

    def stage(init: Any) -> Staged:
        types = carry.flat.types + [t.with_shape(t.shape[1:]) for t in sliced.types]
        return stage_body(name, f, Flat((init, xs)), read, types, loop=True)

    body, captured, counts_steps = carry.settle(stage)
    count = len(carry.flat.values)
    operands = [
        *captured,
        *carry.flat.values,
        *sliced.values,
        *([p.iota(size=steps)] if counts_steps else []),
    ]
    outs = p.scan(
        *operands,
        body=body,
        consts=len(captured),
        carries=count,
        length=steps,
        reverse=bool(reverse),
    )
    return carry.flat.rebuild(outs[:count]), ys[0].rebuild(outs[count:])


@entry_point
def while_loop(
    cond_fn: Callable[[Any], Any],
    body_fn: Callable[[Any], Any],
    init_val: Any,
    *,
    max_steps: int | None = None,
) -> Any:
    """`while cond_fn(carry): carry = body_fn(carry)`, starting from `init_val`.

    Reverse mode needs `max_steps`, which may be generous: the cost follows the steps that are
    taken. A loop that has not finished by then raises RuntimeError.
    """
    return _while(label("while_loop", body_fn), cond_fn, body_fn, init_val, max_steps)


def _while(
    name: str,
    cond_fn: Callable[[Any], Any],
    body_fn: Callable[[Any], Any],
    init_val: Any,
    max_steps: int | None,
) -> Any:
    carry = Carry(name, init_val)

    def decision(out: Any) -> list[Raw]:
        if not (is_array(out) or scalar_kind(out)) or unwrap(out).dtype != DType.bool:
            raise TypeError(
                f"{name}: cond_fn must return a bool, but returned {Flat(out).types or out}"
            )
        return [as_scalar(name, "the result of cond_fn", out)]

    parts = [
        carry.settle(lambda init: stage_body(name, body_fn, Flat((init,)), carry.read, loop=True))
    ]
    parts.append(
        stage_body(
            name, cond_fn, Flat((carry.flat.rebuild(carry.flat.values),)), decision, loop=True
        )
    )
    (body, test), captured = share_captured(parts)
    values, consts = list(carry.flat.values), len(captured)
    if any(part.counts_steps for part in parts):
        values.append(np.array(0, DType.int64))
        types = [type_of(x) for x in captured + values]
        step, check = body, test
        body = stage_closed(
            lambda *xs: [
                *eval_program(step, xs[: len(step.inputs)]),
                p.add(xs[-1], p.like(xs[-1], 1)),
            ],
            types,
        )
        test = stage_closed(lambda *xs: eval_program(check, xs[: len(check.inputs)]), types)
    if max_steps is None:
        outs = p.while_(*captured, *values, test=test, body=body, consts=consts)
    else:
        outs = bounded(name, test, body, captured, values, as_size(name, max_steps))
    return carry.flat.rebuild(outs[: len(carry.flat.values)])


class _Counted(NamedTuple):
    """The state of a `fori_loop`. Messages spell its carry as the user does, with no prefix."""

    step: Any
    carry: Any


register_pytree_node(_Counted, lambda x: (x, None), lambda _, xs: _Counted(*xs), lambda _: ["", ""])


def _narrowed(
    name: str, body_fn: Callable[[Any, Any], Any], first: int, init: Any, old: Any, new: Any
) -> Any:
    """The new carry, less any widening that is only due to the index being an int64 tensor.

    In a Python loop `c + i` keeps an int32 `c`, since a scalar takes the dtype that it meets. So
    where a dtype has changed, the body is traced once more with a scalar, to see if it still does.
    """
    flat, root = Flat(old), f"{name}: the new carry"
    leaves = flat.treedef.flatten_up_to(new, root)
    changed = [
        k
        for k, (start, a, b) in enumerate(zip(tree_leaves(init), flat.leaves, leaves))
        if is_array(start) and is_tensor(b) and a.dtype != b.dtype
    ]

    if not changed:
        return new
    plain: list[Any] = []

    def read(out: Any) -> list[Raw]:
        plain.extend(flat.treedef.flatten_up_to(out, root))
        return []

    with np.errstate(all="ignore"):
        stage_body(name, lambda c: body_fn(np.int64(first), c), Flat((old,)), read, loop=True)
    for k in changed:
        before, after = flat.leaves[k], plain[k]
        if result_dtype([before, after] if scalar_kind(after) else [after]) == before.dtype:
            leaves[k] = wrap(unwrap(leaves[k], before.dtype))
    return flat.treedef.unflatten(leaves)


@entry_point
def fori_loop(
    lower: Any,
    upper: Any,
    body_fn: Callable[[Any, Any], Any],
    init_val: Any,
    *,
    max_steps: int | None = None,
    unroll: int | bool | None = None,
) -> Any:
    """`for i in range(lower, upper): carry = body_fn(i, carry)`.

    With known bounds it is a `scan`. With traced ones it is a `while_loop`, and takes `max_steps`.
    `unroll` is a hint to XLA, and changes nothing.
    """
    for bound in (lower, upper):
        if is_inexact(as_scalar("fori_loop", "a bound", bound).dtype):
            raise TypeError(
                f"fori_loop: the bounds must be integers, but one is {unwrap(bound).dtype}"
            )

    name = label("fori_loop", body_fn)
    traced = any(is_tensor(bound) and is_traced(bound) for bound in (lower, upper))
    first = lower if traced else as_size("fori_loop", lower)
    example = first if type(first) is int else 0
    length = None if traced else max(as_size("fori_loop", upper) - first, 0)
    if max_steps is not None and length is not None and length > max_steps:
        raise RuntimeError(f"fori_loop: the loop has {length} steps, but max_steps={max_steps}")

    def step(carry: _Counted) -> _Counted:
        new = _narrowed(name, body_fn, example, init_val, carry.carry, body_fn(*carry))
        return _Counted(carry.step + 1, new)

    def run(index: np.dtype) -> Any:
        start = _Counted(wrap(unwrap(lower, index)), init_val)
        if traced:
            return _while(name, lambda state: state.step < upper, step, start, max_steps).carry
        return _scan(name, lambda carry, _: (step(carry), None), start, None, length, False)[
            0
        ].carry

    try:
        return run(DType.int64)
    except TypeError as error:
        # An inner loop or `cond` refuses `c + i` before `_narrowed` sees it. JAX's index is int32.
        bounds = (lower, upper) if traced else (first, first + length)
        if type(error) is not TypeError or not all(map(_fits_int32, bounds)):
            raise
        if not any(t.dtype == DType.int32 for t in Flat(init_val).types):
            raise
    return run(DType.int32)


def _fits_int32(bound: Any) -> bool:
    return abs(bound) < 2**31 if type(bound) is int else np.can_cast(unwrap(bound).dtype, "int32")
