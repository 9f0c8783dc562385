"""Branches and loops that stay branches and loops in the Program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import primitives as p
from ..interpreters.eval import eval_program
from ..interpreters.flags import chosen
from ..interpreters.stage import StageTrace, stage_closed
from ..ir import ArrayType, Program, Raw, Var, is_float, type_of
from ..ops.dtypes import DType, promote_weak
from ..ops.handle import (
    as_size,
    is_array,
    is_tensor,
    is_traced,
    result_dtype,
    scalar_kind,
    unwrap,
    wrap,
)
from ..ops.scope import Scope
from ..ops.stream import LaneStream
from .boundary import F, Flat, entry_point, label, parameter_names, transformed

INDEX = ArrayType((), DType.int64)


class Staged(NamedTuple):
    program: Program  # takes the captured values first
    captured: list[Raw]
    counts_steps: bool = False  # whether it takes the step's number as a last input


def stage_body(
    name: str,
    fun: Callable[..., Any],
    args: Flat,
    read: Callable[[Any], Sequence[Raw]],
    types: Sequence[ArrayType] | None = None,
    loop: bool = False,
) -> Staged:
    """Stages `fun` on a tuple like `args`; `read` takes the raw results from what it returns."""
    steps: list[Raw] = []

    def step_number() -> Raw:
        steps[:] = steps or [trace.new_input(INDEX)]
        return steps[0]

    def paths() -> list[str]:
        parts = zip(args.treedef.children, parameter_names(fun, len(args.treedef.children)))
        return chosen(args.selected, [path for part, root in parts for path in part.paths(root)])

    with StageTrace(name) as trace, Scope(name, LaneStream(step_number) if loop else None):
        trace.input_names = paths
        inputs = [trace.new_input(t) for t in (args.types if types is None else types)]
        program, captured = trace.finish(read(fun(*args.rebuild(inputs))))
    return Staged(program.pruned(), captured, bool(steps))


def _share_captured(parts: Sequence[Staged]) -> tuple[list[Program], list[Raw]]:
    """The Programs, each taking what any of them captured."""
    everything = {id(x): x for part in parts for x in part.captured}
    programs = []
    for program, captured, _ in parts:
        own = dict(zip(map(id, captured), program.inputs))
        inputs = [own.get(key) or Var(type_of(x)) for key, x in everything.items()]
        programs.append(
            Program(inputs + program.inputs[len(captured) :], program.equations, program.outputs)
        )
    return programs, list(everything.values())


def _scalar(name: str, what: str, x: Any) -> Raw:
    value = unwrap(x)
    if value.shape:
        raise ValueError(
            f"{name}: {what} must be a scalar, but has shape {value.shape}; reduce it with any or all, or use where"
        )
    return value


def _branch(
    name: str, index: Raw, funs: Sequence[Callable[..., Any]], titles: Sequence[str], operands: Any
) -> Any:
    args, outs = Flat(operands, is_array), []

    def read(out: Any) -> list[Raw]:
        outs.append(Flat(out))
        return outs[-1].values

    parts = [stage_body(label(name, fun), fun, args, read) for fun in funs]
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
                    f"{name}: the branches must agree, but {path} is {a} from {titles[0]} and {b} from {title}"
                )
    branches, captured = _share_captured(parts)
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
    index = p.as_dtype(p.as_dtype(_scalar("cond", "pred", pred), DType.bool), DType.int64)
    return _branch("cond", index, [false_fn, true_fn], ["false_fn", "true_fn"], operands)


@entry_point
def switch(index: Any, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    """`branches[index](*operands)`. As in JAX, an index out of range picks the nearest branch."""
    value = _scalar("switch", "the index", index)
    if is_float(value.dtype) or not len(branches):
        raise TypeError(
            f"switch needs an integer index and a branch, but got {value.dtype} and {len(branches)}"
        )
    value = p.as_dtype(value, DType.int64)
    value = p.minimum(p.maximum(value, p.like(value, 0)), p.like(value, len(branches) - 1))
    return _branch(
        "switch", value, branches, [f"branch {i}" for i in range(len(branches))], operands
    )


class Carry:
    """A loop's carry. A Python number in the initial one takes the dtype that the body gives it."""

    def __init__(self, name: str, init: Any) -> None:
        self.name, self.flat = name, Flat(init)
        self.widened = False

    def read(self, out: Any) -> list[Raw]:
        flat, root = self.flat, f"{self.name}: the new carry"
        pairs = chosen(flat.selected, zip(flat.leaves, flat.treedef.flatten_up_to(out, root)))
        for i, (old, new) in enumerate(pairs):
            if (kind := scalar_kind(old)) and (is_tensor(new) or scalar_kind(new) is float):
                dtype = new.dtype if is_tensor(new) else promote_weak(flat.values[i].dtype, float)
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
            f"{self.name}: the carry's dtypes change at every step; give the initial carry as tensors"
        )


@entry_point
def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` along the first axis of `xs`; gives the last carry and the ys.

    All may be pytrees, and the carry keeps its structure, shapes and dtypes. Without `xs`, `length`
    gives the number of steps. With `reverse` it goes from the end; the ys still line up with `xs`.
    """
    name, sliced, ys = label("scan", f), Flat(xs), []
    sizes = {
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
                f"{name}: the body must return (carry, y), but returned {type(out).__name__}; y may be None"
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

    Reverse mode needs `max_steps`, and then keeps that many steps' residuals. A loop that has not
    finished by then raises RuntimeError.
    """
    name = label("while_loop", body_fn)
    carry = Carry(name, init_val)

    def decision(out: Any) -> list[Raw]:
        if not (is_array(out) or scalar_kind(out)) or unwrap(out).dtype != DType.bool:
            raise TypeError(
                f"{name}: cond_fn must return a bool, but returned {Flat(out).types or out}"
            )
        return [_scalar(name, "the result of cond_fn", out)]

    parts = [
        carry.settle(lambda init: stage_body(name, body_fn, Flat((init,)), carry.read, loop=True))
    ]
    parts.append(
        stage_body(
            name, cond_fn, Flat((carry.flat.rebuild(carry.flat.values),)), decision, loop=True
        )
    )
    (body, test), captured = _share_captured(parts)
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
        outs = _bounded(name, test, body, captured, values, as_size(name, max_steps))
    return carry.flat.rebuild(outs[: len(carry.flat.values)])


def _bounded(
    name: str, test: Program, body: Program, captured: list[Raw], values: list[Raw], steps: int
) -> list[Raw]:
    """A scan, whose steps after the loop has ended do nothing."""
    if steps < 0:
        raise ValueError(f"{name}: max_steps cannot be negative, but is {steps}")
    consts = len(captured)

    def advance(*xs: Raw) -> list[Raw]:
        new = eval_program(body, xs)
        return new + eval_program(test, [*xs[:consts], *new])

    rest = stage_closed(lambda *xs: [*xs[consts:], np.array(False)], body.in_types)
    branches = rest, stage_closed(advance, body.in_types)
    step = stage_closed(
        lambda *xs: p.cond(p.as_dtype(xs[-1], DType.int64), *xs[:-1], branches=branches),
        body.in_types + test.out_types,
    )
    values = values + eval_program(test, captured + values)
    *outs, going = p.scan(
        *captured,
        *values,
        body=step,
        consts=consts,
        carries=len(values),
        length=steps,
        reverse=False,
    )
    message = "while_loop: the loop has not finished after max_steps={} steps"
    p.check(p.not_(going), p.size_value(steps), error="RuntimeError", message=message)
    return outs


@entry_point
def fori_loop(
    lower: Any,
    upper: Any,
    body_fn: Callable[[Any, Any], Any],
    init_val: Any,
    *,
    max_steps: int | None = None,
) -> Any:
    """`for i in range(lower, upper): carry = body_fn(i, carry)`.

    With known bounds it is a `scan`. With traced ones it is a `while_loop`, and takes `max_steps`.
    """
    for bound in (lower, upper):
        if is_float(_scalar("fori_loop", "a bound", bound).dtype):
            raise TypeError(
                f"fori_loop: the bounds must be integers, but one is {unwrap(bound).dtype}"
            )

    def step(state: tuple[Any, Any]) -> tuple[Any, Any]:
        return state[0] + 1, body_fn(*state)

    step.__name__ = getattr(body_fn, "__name__", "body_fn")
    start = wrap(unwrap(lower, DType.int64)), init_val
    if any(is_tensor(bound) and is_traced(bound) for bound in (lower, upper)):
        return while_loop(lambda state: state[0] < upper, step, start, max_steps=max_steps)[1]
    length = max(as_size("fori_loop", upper) - as_size("fori_loop", lower), 0)
    if max_steps is not None and length > max_steps:
        raise RuntimeError(f"fori_loop: the loop has {length} steps, but max_steps={max_steps}")
    return scan(lambda state, _: (step(state), None), start, length=length)[0][1]


def _checkpointed(fun: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    inputs, outs = Flat((args, kwargs), is_array), []

    def read(out: Any) -> list[Raw]:
        outs.append(Flat(out, is_array))
        return outs[0].values

    body, captured, _ = stage_body(
        label("checkpoint", fun), lambda args, kwargs: fun(*args, **kwargs), inputs, read
    )
    return outs[0].rebuild(p.checkpoint(*captured, *inputs.values, body=body, again=False))


def checkpoint(fun: F) -> F:
    """Makes reverse mode keep only the arguments of `fun`, and recompute the rest when it needs it."""
    label("checkpoint", fun)
    return transformed(fun)(lambda *args, **kwargs: _checkpointed(fun, args, kwargs))  # type: ignore[return-value]
