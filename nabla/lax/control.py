"""Branches and loops under JAX's signatures. `unroll` is a hint to XLA, and changes nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .. import primitives as p
from ..ir import Raw
from ..primitives.rules import replaced
from ..pytrees.flat import Flat
from ..tensors.handle import as_axis, as_size
from ..tracebacks import entry_point
from ..transforms.boundary import label
from ..transforms.control import branches as _branches
from ..transforms.control import loops
from ..transforms.vmap import vmap

_ABSENT: Any = object()


def _operands(name: str, operands: tuple[Any, ...], operand: Any) -> tuple[Any, ...]:
    if operands and operand is not _ABSENT:
        raise TypeError(f"{name}: give the operands by position or as operand=, but not both")
    return operands if operand is _ABSENT else (operand,)


def cond(
    pred: Any,
    true_fun: Callable[..., Any],
    false_fun: Callable[..., Any],
    *operands: Any,
    operand: Any = _ABSENT,
) -> Any:
    """`true_fun(*operands) if pred else false_fun(*operands)`, for a `pred` that may be traced."""
    return _branches.cond(pred, true_fun, false_fun, *_operands("cond", operands, operand))


def switch(
    index: Any, branches: Sequence[Callable[..., Any]], *operands: Any, operand: Any = _ABSENT
) -> Any:
    """`branches[index](*operands)`. An index out of range picks the nearest branch."""
    return _branches.switch(index, branches, *_operands("switch", operands, operand))


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` along the first axis of `xs`, as `nb.scan` does."""
    return loops.scan(f, init, xs, length, reverse)


def while_loop(
    cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any
) -> Any:
    """`while cond_fun(carry): carry = body_fun(carry)`, starting from `init_val`."""
    return loops.while_loop(cond_fun, body_fun, init_val)


def fori_loop(
    lower: Any,
    upper: Any,
    body_fun: Callable[[Any, Any], Any],
    init_val: Any,
    *,
    unroll: int | bool | None = None,
) -> Any:
    """`for i in range(lower, upper): carry = body_fun(i, carry)`."""
    return loops.fori_loop(lower, upper, body_fun, init_val)


@entry_point
def map(f: Callable[[Any], Any], xs: Any, *, batch_size: int | None = None) -> Any:
    """Stacks `f(x)` for each x along the first axis of `xs`: in a loop, or `batch_size` at a time.

    A `batch_size` of 0 takes all at once.
    """
    name = label("map", f)
    if batch_size is None:
        return loops.scan(lambda _, x: (None, f(x)), None, xs)[1]
    if (size := as_size(name, batch_size)) < 0:
        raise ValueError(f"{name}: batch_size cannot be negative, but is {size}")
    return vmap(f, chunk_size=size or None)(xs)


def _woven(even: Raw, odd: Raw, axis: int) -> Raw:
    """even[0], odd[0], even[1], ...; `even` may have one element more."""
    count = odd.shape[axis]
    pair = [p.slice_axis(even, axis, 0, count), odd]
    pair = [p.reshape(x, shape=replaced(odd.shape, axis, count, 1)) for x in pair]
    out = p.reshape(p.concatenate(*pair, axis=axis + 1), shape=replaced(odd.shape, axis, 2 * count))
    if even.shape[axis] == count:
        return out
    return p.concatenate(out, p.slice_axis(even, axis, count, 1), axis=axis)


@entry_point
def associative_scan(
    fn: Callable[[Any, Any], Any], elems: Any, reverse: bool = False, axis: int = 0
) -> Any:
    """The running results a, fn(a, b), fn(fn(a, b), c), ... along an axis of a pytree's arrays.

    `fn` is associative, and is given many elements along that axis at once. It is called about
    2 log2(n) times, on 2n elements in all. With `reverse` the results run from the end.
    """
    name, flat = label("associative_scan", fn), Flat(elems)
    axes = [as_axis(name, axis, len(x.shape)) for x in flat.values]
    sizes = {path: int(x.shape[a]) for path, x, a in zip(flat.paths("elems"), flat.values, axes)}
    if len({*sizes.values()}) != 1:
        raise ValueError(f"{name}: axis {axis} must have one size, but has {sizes or 'none'}")

    def part(xs: list[Raw], start: int, count: int, step: int) -> list[Raw]:
        return [p.slice_axis(x, a, start, count, step) for x, a in zip(xs, axes)]

    def joined(early: list[Raw], late: list[Raw]) -> list[Raw]:
        first = flat.rebuild(early)
        return Flat(first).matching(fn(first, flat.rebuild(late)), f"{name}: the result")

    def running(xs: list[Raw], n: int) -> list[Raw]:
        # The running results of the pairs (0, 1), (2, 3), ... are those at 1, 3, ...; one more
        # element joined to each gives those at 2, 4, ...
        if n < 2:
            return xs
        odd = running(joined(part(xs, 0, n // 2, 2), part(xs, 1, n // 2, 2)), n // 2)
        even = part(xs, 0, 1, 1)
        if later := (n - 1) // 2:
            rest = joined(part(odd, 0, later, 1), part(xs, 2, later, 2))
            even = [p.concatenate(x, y, axis=a) for x, y, a in zip(even, rest, axes)]
        return [_woven(*items) for items in zip(even, odd, axes)]

    def turned(xs: list[Raw]) -> list[Raw]:
        return [p.flip(x, axes=(a,)) for x, a in zip(xs, axes)] if reverse else xs

    return flat.rebuild(turned(running(turned(flat.values), max(sizes.values()))))
