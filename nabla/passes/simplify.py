"""Inlines calls, merges common subexpressions, folds constants, and simplifies algebra and layout.

No rewrite changes a NaN, an infinity or the sign of a zero, so `x * 0` and `x + 0` stay for floats.
Only a new layout for a `dot` or a sum can change rounding; `exact` forbids it.
Only scalars are folded: broadcasts sink below elementwise primitives, so that covers filled arrays.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import primitives as p
from ..interpreters.core import QUIET
from ..interpreters.lower import expansion
from ..ir import Atom, Literal, Primitive, Program, Shape, is_float, sub_programs
from ..ir.specialize import substitute
from ..ir.types import Axes
from ..primitives.contraction import Labels
from ..primitives.rules import without
from ..primitives.scan import hoist
from .builder import Builder


class Simplifier(Builder):
    def __init__(self, exact: bool) -> None:
        super().__init__()
        self.exact = exact
        self.uses: Counter[Atom] = Counter()  # of the new atoms, as far as the old Program tells
        self.filters: set[Atom] = set()  # what windows have been multiplied with

    def replay(self, program: Program, args: Sequence[Atom]) -> list[Atom]:
        """Writes a Program's equations on `args`, and gives its outputs."""
        env: dict[Atom, Atom] = dict(zip(program.inputs, args))
        uses = Counter(a for equation in program.equations for a in equation.inputs)
        uses.update(program.outputs)

        def read(atoms: Sequence[Atom]) -> list[Atom]:
            return [self.literal(a) if type(a) is Literal else env[a] for a in atoms]

        for equation in program.pruned().equations:
            primitive, inputs, outputs, params, line = equation
            self.line = line
            operands = read(inputs)
            results: Sequence[Atom]
            if primitive.inlines:
                (body,), sizes = sub_programs(params), dict(params.get("sizes", ()))
                if params.get("again"):  # or a recomputation would merge with the first
                    operands = list(self.write(p.barrier, operands, {"rare": False}))
                results = self.replay(substitute(body, sizes) if sizes else body, operands)
            elif primitive is p.custom_linear:
                results = self.replay(expansion(equation), operands)
            elif primitive is p.cond and type(index := operands[0]) is Literal:
                results = self.replay(params["branches"][int(index.value)], operands[1:])
            elif primitive.multiple_results:
                inner = equation.map_programs(lambda body: simplify(body, self.exact))
                results = self.higher_order(primitive, operands, inner.params)
            else:
                results = [self.apply(primitive, *operands, **params)]
            for old, new in zip(outputs, results):
                env[old] = new
                self.uses[new] += uses[old]
        return read(program.outputs)

    def higher_order(
        self, primitive: Primitive, operands: list[Atom], params: dict[str, Any]
    ) -> Sequence[Atom]:
        if primitive is p.check and (ok := self.splat(operands[0])) is not None and ok:
            return []
        if primitive is p.scan:
            # What no step changes is computed once, before the loop. A broadcast is free, and the
            # passes over the body would take one from outside for a large array.
            before, body = hoist(params["body"], params["consts"], kept=p.broadcast)
            line = self.line
            operands = (
                self.replay(before, operands[: params["consts"]]) + operands[params["consts"] :]
            )
            params, self.line = params | {"body": body, "consts": len(before.outputs)}, line
        return self.write(primitive, operands, params)

    def apply(self, primitive: Primitive, *xs: Any, **params: Any) -> Atom:
        """Writes the simplest form of a primitive of one result. A rule gives None to decline."""
        if (rule := _RULES.get(primitive)) and (result := rule(self, *xs, **params)):
            return result
        if (
            primitive.elementwise
            and xs[0].type.shape
            and (result := self.sink(primitive, xs, params))
        ):
            return result
        if xs and all(type(x) is Literal for x in xs) and not primitive.host:
            (out,) = primitive.infer([x.type for x in xs], params)
            if not out.shape and primitive is not p.transfer:
                value = QUIET.copy().run(primitive.eval, *(x.value for x in xs), **params)
                return self.literal(Literal(np.asarray(value)))
        return self.write(primitive, xs, params)[0]

    def spread(self, x: Atom) -> tuple[Atom, Axes]:
        """What `x` is a broadcast of, and on which of its axes that lies."""
        if made := self.made_by(x, p.broadcast):
            return made.inputs[0], made.params["axes"]
        return x, tuple(range(len(x.type.shape)))

    def splat(self, x: Atom) -> Any:
        """The scalar that fills `x`, if it is known."""
        core, axes = self.spread(x)
        return core.value if type(core) is Literal and not axes else None

    def sink(self, primitive: Primitive, xs: Sequence[Atom], params: dict[str, Any]) -> Atom | None:
        """Computes before broadcasting, over the axes that all operands only repeat along.

        exp(broadcast(x)) = broadcast(exp(x)), which takes one exp for each element of x.
        """
        shape, parts = xs[0].type.shape, [self.spread(x) for x in xs]
        axes = tuple(sorted({a for _, own in parts for a in own}))
        if len(axes) == len(shape):
            return None
        small = tuple(shape[a] for a in axes)
        xs = [
            self.apply(p.broadcast, x, shape=small, axes=tuple(map(axes.index, own)))
            for x, own in parts
        ]
        return self.apply(p.broadcast, self.apply(primitive, *xs, **params), shape=shape, axes=axes)


def _broadcast(b: Simplifier, x: Atom, shape: Shape, axes: Axes) -> Atom | None:
    if len(axes) == len(shape):
        return x
    core, inner = b.spread(x)
    return (
        None
        if core is x
        else b.apply(p.broadcast, core, shape=shape, axes=tuple(axes[a] for a in inner))
    )


def _reshape(b: Simplifier, x: Atom, shape: Shape) -> Atom | None:
    if x.type.shape == shape:
        return x
    if made := b.made_by(x, p.reshape):
        return b.apply(p.reshape, made.inputs[0], shape=shape)
    core, axes = b.spread(x)
    if core is x:
        return None
    if not axes:
        return b.apply(p.broadcast, core, shape=shape, axes=())
    old, new = ([a for a, n in enumerate(s) if n != 1] for s in (x.type.shape, shape))
    if [x.type.shape[a] for a in old] != [shape[a] for a in new]:
        return None
    axes = tuple(new[old.index(a)] for a in axes if a in old)  # only axes of size 1 come or go
    core = b.apply(p.reshape, core, shape=tuple(shape[a] for a in axes))
    return b.apply(p.broadcast, core, shape=shape, axes=axes)


def _transpose(b: Simplifier, x: Atom, axes: Axes) -> Atom | None:
    shape = tuple(x.type.shape[a] for a in axes)
    if (moved := [a for a in axes if x.type.shape[a] != 1]) == sorted(moved):
        return b.apply(p.reshape, x, shape=shape)
    if made := b.made_by(x, p.transpose):
        return b.apply(
            p.transpose, made.inputs[0], axes=tuple(made.params["axes"][a] for a in axes)
        )
    # A product that has other uses would be made twice.
    if (made := b.made_by(x, p.dot)) and b.uses[x] <= 1 and not b.exact:
        left, right, out = made.params["labels"]
        if not any(b.made_by(y, p.windows) for y in made.inputs):  # see `_dot`
            return b.apply(p.dot, *made.inputs, labels=(left, right, tuple(out[a] for a in axes)))
    core, own = b.spread(x)
    if core is x:
        return None
    core = b.apply(p.transpose, core, axes=tuple(own.index(a) for a in axes if a in own))
    return b.apply(
        p.broadcast, core, shape=shape, axes=tuple(i for i, a in enumerate(axes) if a in own)
    )


def _slice(b: Simplifier, x: Atom, start: Shape, shape: Shape, step: Axes) -> Atom | None:
    if x.type.shape == shape:
        return x
    if made := b.made_by(x, p.slice):
        first, stride = made.params["start"], made.params["step"]
        start = tuple(a + i * k for a, i, k in zip(first, start, stride))
        step = tuple(j * k for j, k in zip(step, stride))
        return b.apply(p.slice, made.inputs[0], start=start, shape=shape, step=step)
    if made := b.made_by(x, p.pad):  # a slice of just what was padded
        (inner,) = made.inputs
        if (made.params["start"], inner.type.shape, made.params["step"]) == (start, shape, step):
            return inner
    core, axes = b.spread(x)
    if core is x:
        return None
    first, sizes, stride = (tuple(values[a] for a in axes) for values in (start, shape, step))
    core = b.apply(p.slice, core, start=first, shape=sizes, step=stride)
    return b.apply(p.broadcast, core, shape=shape, axes=axes)


def _dot(b: Simplifier, x: Atom, y: Atom, labels: Labels) -> Atom | None:
    """Takes an operand's transpose into the labels, and moves its broadcast to the result.

    A convolution's filter keeps its transpose, which is cheaper than reordering the windows.
    """
    if b.exact:
        return None
    operands, names, out = [x, y], list(labels[:2]), labels[2]
    for i, (operand, other) in enumerate([(x, y), (y, x)]):
        if b.made_by(other, p.windows):
            b.filters.add(operand)
        if (made := b.made_by(operand, p.transpose)) and operand not in b.filters:
            order = made.params["axes"]
            operands[i] = made.inputs[0]
            names[i] = tuple(names[i][order.index(a)] for a in range(len(order)))
        # An operand need not be broadcast along an axis that the result keeps.
        core, own = b.spread(operands[i])
        if core is not operands[i]:
            kept = [a for a, k in enumerate(names[i]) if a in own or k not in out]
            shape = tuple(operands[i].type.shape[a] for a in kept)
            operands[i] = b.apply(p.broadcast, core, shape=shape, axes=tuple(map(kept.index, own)))
            names[i] = tuple(names[i][a] for a in kept)
    # Labels are numbered as they appear, so that equal products are seen to be equal.
    number = {k: i for i, k in enumerate(dict.fromkeys(names[0] + names[1]))}
    new = tuple(tuple(number[k] for k in group if k in number) for group in (*names, out))
    if new == labels and operands == [x, y]:
        return None
    sizes = dict(zip(labels[0] + labels[1], x.type.shape + y.type.shape))
    axes = tuple(a for a, k in enumerate(out) if k in number)
    return b.apply(
        p.broadcast,
        b.apply(p.dot, *operands, labels=new),
        shape=tuple(sizes[k] for k in out),
        axes=axes,
    )


def _reduction(primitive: Primitive) -> Callable[..., Atom | None]:
    """What only repeats along an axis that is kept is reduced once, and broadcast afterwards."""

    def rule(b: Simplifier, x: Atom, axes: Axes) -> Atom | None:
        if not axes:
            return x
        shape, (core, own) = x.type.shape, b.spread(x)
        needed = sorted({*own, *axes})
        if len(needed) == len(shape) or b.exact:
            return None
        small, kept = tuple(shape[a] for a in needed), without(range(len(shape)), axes)
        core = b.apply(p.broadcast, core, shape=small, axes=tuple(map(needed.index, own)))
        core = b.apply(primitive, core, axes=tuple(map(needed.index, axes)))
        places = tuple(kept.index(a) for a in needed if a in kept)
        return b.apply(p.broadcast, core, shape=without(shape, axes), axes=places)

    return rule


def _neutral(value: float, commutes: bool) -> Callable[..., Atom | None]:
    """x ∘ value = x. A zero's sign counts: -0.0 + 0.0 is 0.0, so only -0.0 is neutral in a sum."""

    def rule(b: Simplifier, x: Atom, y: Atom) -> Atom | None:
        for kept, other in [(x, y), (y, x)] if commutes else [(x, y)]:
            # A complex product with 1 is not neutral: it turns an infinite part into NaN.
            if (found := b.splat(other)) is not None and found == value and found.dtype.kind != "c":
                if not is_float(found.dtype) or np.signbit(float(found)) == np.signbit(value):
                    return kept
        return None

    return rule


def _mul(b: Simplifier, x: Atom, y: Atom) -> Atom | None:
    if x is y and (made := b.made_by(x, p.abs)):
        return b.apply(p.mul, *made.inputs, *made.inputs)
    return _neutral(1.0, commutes=True)(b, x, y)


def _select(b: Simplifier, pred: Atom, x: Atom, y: Atom) -> Atom | None:
    if (known := b.splat(pred)) is not None:
        return x if known else y
    if made := b.made_by(pred, p.not_):
        return b.apply(p.select, made.inputs[0], y, x)
    if (made := b.made_by(x, p.select)) and made.inputs[0] is pred:
        return b.apply(p.select, pred, made.inputs[1], y)
    return x if x is y else None


def _involution(primitive: Primitive) -> Callable[..., Atom | None]:
    return lambda b, x: made.inputs[0] if (made := b.made_by(x, primitive)) else None


_RULES: dict[Primitive, Callable[..., Atom | None]] = {
    p.broadcast: _broadcast,
    p.reshape: _reshape,
    p.transpose: _transpose,
    p.slice: _slice,
    p.dot: _dot,
    p.select: _select,
    p.add: _neutral(-0.0, commutes=True),
    p.sub: _neutral(0.0, commutes=False),
    p.mul: _mul,
    p.div: _neutral(1.0, commutes=False),
    p.neg: _involution(p.neg),
    p.not_: _involution(p.not_),
    p.conj: _involution(p.conj),
    p.real: lambda b, z: made.inputs[0] if (made := b.made_by(z, p.complex)) else None,
    p.imag: lambda b, z: made.inputs[1] if (made := b.made_by(z, p.complex)) else None,
    p.stop_gradient: lambda b, x: x,
    p.linalg.fragile: lambda b, x: x,
    p.integer_pow: lambda b, x, n: x if n == 1 else b.apply(p.mul, x, x) if n == 2 else None,
    p.convert: lambda b, x, dtype: x if x.type.dtype == dtype else None,
    p.pad: lambda b, x, shape, **_: x if x.type.shape == shape else None,
    p.concatenate: lambda b, x, *rest, axis: None if rest else x,
    **{f: _reduction(f) for f in (p.reduce_sum, p.reduce_max, p.reduce_min)},
    p.flip: lambda b, x, axes: None if axes else x,
}


def simplify(program: Program, exact: bool = False) -> Program:
    builder = Simplifier(exact)
    outputs = builder.replay(program, program.inputs)
    return Program(program.inputs, builder.equations, outputs).pruned()
