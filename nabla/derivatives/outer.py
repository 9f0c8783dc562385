"""Finds the layers in a backward pass: the weights whose gradient is a sum of outer products.

For y = x @ w the backward pass holds `dot(x, dy)`. So the gradient of w is Σ_t x[t] ⊗ dy[t], over
the positions t at which w is used. Walking back from a gradient, `Reader` passes through sums,
changes of layout and scans until it meets such products, and gives their operands in its place.
Convolutions, attention and recurrences are all `dot`s here, and an embedding's is a `scatter`.

Each axis of the weight has an *owner*, which is the operand that varies along it:

    "a"   the layer's input, which no cotangent changes
    "g"   the cotangent of its output
    "b"   both, as for the groups of a convolution or the layers that a scan stacks
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import primitives as p
from ..interpreters.eval import eval_program
from ..interpreters.lower import lower
from ..interpreters.stage import stage_closed
from ..ir import (
    Atom,
    Equation,
    Literal,
    Primitive,
    Program,
    Raw,
    Shape,
    Var,
    is_float,
    sub_programs,
)
from ..primitives.call import with_fixed_calls
from ..primitives.shape import accumulator

Runs = tuple[tuple[str, int], ...]


class Kind(NamedTuple):
    """The uses of one weight that can be laid end to end, as more positions of one use."""

    runs: Runs
    hot: bool


def size_of(runs: Runs, owner: str) -> int:
    return math.prod(n for o, n in runs if o == owner)


def swapped(runs: Runs) -> Runs:
    """Those of a use that takes the weight's rows for its columns."""
    return tuple(({"a": "g", "g": "a"}.get(o, o), n) for o, n in runs)


class Unfactored(Exception):
    """The gradient is no sum of outer products, as far as its operations show."""


class Use(NamedTuple):
    """Σ_t a[t] g[t], broadcast. After the positions, each has the weight's axes or 1 in place.

    If it is `hot`, `a` holds only an index for each position, which stands for a one-hot vector.
    """

    a: Atom
    g: Atom
    shape: Shape  # the weight's, up to a reshape
    owners: str
    hot: bool = False

    def extent(self, side: str) -> Shape:
        return tuple(n if o in (side, "b") else 1 for n, o in zip(self.shape, self.owners))

    @property
    def runs(self) -> Runs:
        """The owner and size of each axis, once neighbours with one owner are merged."""
        axes = ((o, int(n)) for o, n in zip(self.owners, self.shape) if n != 1)
        groups = itertools.groupby(axes, lambda axis: axis[0])
        return tuple((o, math.prod(n for _, n in group)) for o, group in groups)


def _owners(runs: Runs, shape: Shape) -> str:
    """Of each axis of `shape`, if none lies across two runs."""
    owners, pending, (owner, left) = "", iter(runs), ("g", 1)
    for n in map(int, shape):
        if left == 1 and n != 1:
            owner, left = next(pending)
        if left % n:
            raise Unfactored
        owners, left = owners + (owner if n != 1 else "g"), left // n
    return owners


def inlined(program: Program) -> Program:
    """Without calls and checkpoints, which would hide the products."""

    def emit(equation: Equation, args: list[Raw]) -> Sequence[Raw]:
        if equation.primitive in (p.call, p.checkpoint):
            return run(next(sub_programs(equation.params)), args)
        equation = equation.map_programs(inlined)
        inputs = [Var(x.type) for x in equation.inputs]
        return eval_program(
            Program(inputs, [equation._replace(inputs=inputs)], equation.outputs), args
        )

    def run(body: Program, args: Sequence[Raw]) -> list[Raw]:
        return lower(with_fixed_calls(body), args, emit, lambda literal: literal.value)

    if not any(e.primitive in (p.call, p.checkpoint) for e in program.walk()):
        return program
    return stage_closed(lambda *xs: run(program, xs), program.in_types)


class Reader:
    """Reads a Program, to which it appends the equations that the factors need.

    `linear` are the inputs that depend on a cotangent, and `uniform` those that repeat one number.
    """

    def __init__(self, program: Program, linear: Iterable[Atom], uniform: Iterable[Atom] = ()):
        self.program, self.equations = program, list(program.equations)
        self.places = {v: i for i, e in enumerate(program.equations) for v in e.outputs}
        self.linear, self.uniform = set(linear), set(uniform)
        self.bodies: dict[int, Reader] = {}
        for primitive, inputs, outputs, _, _ in program.equations:
            if not self.linear.isdisjoint(inputs):
                self.linear.update(outputs)
            elif primitive.elementwise or primitive.view or primitive is p.broadcast:
                if all(map(self.is_uniform, inputs)):
                    self.uniform.update(outputs)

    def is_uniform(self, x: Atom) -> bool:
        return x in self.uniform or (not x.type.shape and x not in self.linear)

    def made(self, x: Atom) -> Equation | None:
        return self.equations[self.places[x]] if x in self.places else None  # type: ignore[index]

    def emit(self, primitive: Primitive, *xs: Atom, **params: Any) -> Atom:
        out = Var(*primitive.infer([x.type for x in xs], params))
        self.equations.append(Equation(primitive, xs, [out], params))
        return out

    def reshaped(self, x: Atom, *shape: Any) -> Atom:
        return x if x.type.shape == shape else self.emit(p.reshape, x, shape=shape)

    def summands(self, x: Atom) -> list[Atom]:
        """With no recursion, since a weight may be used at each of thousands of steps."""
        found, pending = [], [x]
        while pending:
            made = self.made(x := pending.pop())
            if made and made.primitive is p.add:
                pending += made.inputs
                continue
            core = made.inputs[0] if made and made.primitive is p.broadcast else x
            if not (type(core) is Literal and not core.type.shape and core.value == 0):
                found.append(x)
        return found

    def uses(self, *gradients: Atom) -> list[Use]:
        found = []
        for x in itertools.chain(*map(self.summands, gradients)):
            made = self.made(x)
            if not made or x not in self.linear or 0 in x.type.shape:
                raise Unfactored
            if made.primitive is p.scan:
                found += self.scan(x)
            elif made.primitive is p.dot:
                found.append(self.dot(made))
            elif made.primitive is p.scatter:
                found += [*self.uses(made.inputs[0]), self.scatter(made)]
            elif made.primitive in _THROUGH:
                inner, *rest = sorted(made.inputs, key=lambda a: a not in self.linear)
                found += [_THROUGH[made.primitive](self, u, made, *rest) for u in self.uses(inner)]
            else:
                raise Unfactored
        return found

    def dot(self, equation: Equation) -> Use:
        *names, out = equation.params["labels"]
        sides = sorted(zip(equation.inputs, names), key=lambda side: side[0] in self.linear)
        (a, left), (g, right) = sides
        if a in self.linear:
            raise Unfactored
        summed = [k for k in left if k not in out]
        count = math.prod(a.type.shape[left.index(k)] for k in summed)
        owners = "".join("g" if k not in left else "b" if k in right else "a" for k in out)
        use = Use(a, g, equation.outputs[0].type.shape, owners)

        def arranged(x: Atom, own: Sequence[int], side: str) -> Atom:
            axes = tuple(own.index(k) for k in (*summed, *out) if k in own)
            return self.reshaped(self.emit(p.transpose, x, axes=axes), count, *use.extent(side))

        return use._replace(a=arranged(a, left, "a"), g=arranged(g, right, "g"))

    def scatter(self, equation: Equation) -> Use:
        table, index, rows = equation.inputs
        if equation.params["op"] != "add" or len(index.type.shape) != 1 or index in self.linear:
            raise Unfactored
        shape = table.type.shape
        g = self.reshaped(rows, *index.type.shape, 1, *shape[1:])
        return Use(index, g, shape, "a" + "g" * len(shape[1:]), hot=True)

    def scan(self, x: Atom) -> list[Use]:
        """The steps of a running sum are positions, and those of a stacked result are groups."""
        place = self.places[x]  # type: ignore[index]
        _, inputs, outputs, params, _ = self.equations[place]
        consts, carries, length = params["consts"], params["carries"], params["length"]
        if place not in self.bodies:
            pairs = [*zip(params["body"].inputs, inputs)]
            carried = params["body"].inputs[consts : consts + carries]
            linear = [v for v, outer in pairs if outer in self.linear] + carried
            uniform = [v for v, outer in pairs if self.is_uniform(outer) and v not in carried]
            self.bodies[place] = Reader(params["body"], linear, uniform)
        reader, body, i = self.bodies[place], params["body"], outputs.index(x)
        terms, found = reader.summands(body.outputs[i]), []
        if i < carries:
            if terms.count(body.inputs[consts + i]) != 1:
                raise Unfactored
            terms.remove(body.inputs[consts + i])
            found = self.uses(inputs[consts + i])
        for use in reader.uses(*terms):
            a, g = (self.stacked(place, factor) for factor in use[:2])
            if i < carries:
                a, g = (
                    self.reshaped(y, length * y.type.shape[1], *y.type.shape[2:]) for y in (a, g)
                )
            elif use.hot:
                raise Unfactored
            else:
                swap = (1, 0, *range(2, len(g.type.shape)))
                a, g = (self.emit(p.transpose, y, axes=swap) for y in (a, g))
                use = use._replace(shape=(length, *use.shape), owners="b" + use.owners)
            found.append(use._replace(a=a, g=g))
        return found

    def stacked(self, place: int, x: Atom) -> Atom:
        """Makes a value of a scan's body one more of its results."""
        old = self.equations[place]
        out = Var(x.type.with_shape((old.params["length"], *x.type.shape)))
        body = self.bodies[place].giving([*old.params["body"].outputs, x])
        self.equations[place] = old._replace(
            outputs=[*old.outputs, out], params=old.params | {"body": body}
        )
        return out

    def giving(self, outputs: Sequence[Atom]) -> Program:
        return Program(self.program.inputs, self.equations, outputs)

    def conformed(self, use: Use, shape: Shape) -> Use:
        """The same with exactly these axes."""
        if use.shape == shape:
            return use
        use, count = use._replace(shape=shape, owners=_owners(use.runs, shape)), use.g.type.shape[0]
        if use.hot and use.owners.count("a") > 1:
            raise Unfactored
        a = use.a if use.hot else self.reshaped(use.a, count, *use.extent("a"))
        return use._replace(a=a, g=self.reshaped(use.g, count, *use.extent("g")))

    def matrix(self, use: Use, side: str, dtype: np.dtype) -> Atom:
        """One factor, as (positions, groups, features)."""
        if use.hot and side == "a":
            return use.a
        order = sorted(range(len(use.owners)), key=lambda axis: use.owners[axis] != "b")
        x = self.emit(p.transpose, getattr(use, side), axes=(0, *(axis + 1 for axis in order)))
        x = self.reshaped(x, x.type.shape[0], size_of(use.runs, "b"), size_of(use.runs, side))
        return self.emit(p.convert, x, dtype=dtype)

    def factors(self, gradient: Atom) -> dict[Kind, list[Atom]]:
        """`a` and `g` for each kind of use; none unless all cut the weight along the same line."""
        kinds = defaultdict(list)
        try:
            for use in self.uses(gradient):
                kinds[Kind(use.runs, use.hot)].append(use)
        except Unfactored:
            return {}
        if len({min(kind.runs, swapped(kind.runs)) for kind in kinds}) > 1:
            return {}

        def joined(uses: list[Use], side: str) -> Atom:
            parts = [self.matrix(use, side, accumulator(gradient.type.dtype)) for use in uses]
            return self.emit(p.concatenate, *parts, axis=0) if parts[1:] else parts[0]

        return {kind: [joined(uses, side) for side in "ag"] for kind, uses in kinds.items()}


def _convert(reader: Reader, use: Use, equation: Equation) -> Use:
    if not is_float(equation.inputs[0].type.dtype):
        raise Unfactored
    return use


def _transpose(reader: Reader, use: Use, equation: Equation) -> Use:
    use, axes = reader.conformed(use, equation.inputs[0].type.shape), equation.params["axes"]
    turned = lambda x: reader.emit(p.transpose, x, axes=(0, *(axis + 1 for axis in axes)))
    owners = "".join(use.owners[axis] for axis in axes)
    a = use.a if use.hot else turned(use.a)
    return Use(a, turned(use.g), equation.outputs[0].type.shape, owners, use.hot)


def _pad(reader: Reader, use: Use, equation: Equation) -> Use:
    """The gradient of a slice of the weight, such as one of three fused projections."""
    old = reader.conformed(use, equation.inputs[0].type.shape)
    new, params = old._replace(shape=equation.params["shape"]), equation.params
    if old.hot and old.extent("a") != new.extent("a"):
        raise Unfactored

    def padded(x: Atom, side: str) -> Atom:
        start = (n if o in (side, "b") else 0 for n, o in zip(params["start"], old.owners))
        shape = (x.type.shape[0], *new.extent(side))
        return reader.emit(p.pad, x, start=(0, *start), shape=shape, step=(1, *params["step"]))

    return new._replace(a=old.a if old.hot else padded(old.a, "a"), g=padded(old.g, "g"))


def _flip(reader: Reader, use: Use, equation: Equation) -> Use:
    use = reader.conformed(use, equation.inputs[0].type.shape)
    if use.hot:
        raise Unfactored
    axes = tuple(axis + 1 for axis in equation.params["axes"])
    a, g = (reader.emit(p.flip, x, axes=axes) for x in use[:2])
    return use._replace(a=a, g=g)


def _scale(reader: Reader, use: Use, equation: Equation, *by: Atom) -> Use:
    """The gradient of a weight that is negated, or multiplied or divided by one number."""
    if not all(map(reader.is_uniform, by)):
        raise Unfactored

    def like_g(x: Atom) -> Atom:
        ones = (1,) * len(x.type.shape)
        x = reader.reshaped(reader.emit(p.slice, x, start=(0,) * len(ones), shape=ones, step=ones))
        return reader.emit(p.broadcast, x, shape=use.g.type.shape, axes=())

    g = reader.emit(p.convert, use.g, dtype=equation.outputs[0].type.dtype)
    return use._replace(g=reader.emit(equation.primitive, g, *map(like_g, by)))


_THROUGH: dict[Primitive, Any] = {
    p.reshape: lambda reader, use, equation: use,
    p.convert: _convert,
    p.transpose: _transpose,
    p.pad: _pad,
    p.flip: _flip,
    p.neg: _scale,
    p.mul: _scale,
    p.div: _scale,
}
