"""Lowers a Program, with its control flow and its calls to the host, to one schedule."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from nabla.backends.max.cpu import arrays, contraction, formulas, linalg, overlap, spread, tails
from nabla.backends.max.cpu.builder import Builder
from nabla.backends.max.cpu.loops import Loop, Origin
from nabla.backends.max.cpu.schedule import (
    FIRST_ARRAY,
    Branch,
    Host,
    Join,
    Label,
    Move,
    Schedule,
    Spread,
)
from nabla.backends.max.cpu.views import Buffer, Formula, Value, View, dense, views_in
from nabla.backends.max.sizes import Bindings, Size, typical
from nabla.errors import BackendError
from nabla.interpreters.flags import cut
from nabla.interpreters.lower import expansion, lower
from nabla.ir import ArrayType, Atom, Equation, Primitive, Program, Var
from nabla.passes.cost import is_fallback, program_cost
from nabla.primitives.shape import INDEX

# Gives the function `(bindings, arrays) -> arrays` for an equation that leaves the schedule.
Outside = Callable[[Equation], Callable[..., Sequence[Any]]]


def _dot(b: Builder, out: ArrayType, x: Value, y: Value, *rest: Value, **params: Any) -> Value:
    """With what `tails.attached` has given it."""
    if "chain" in params:
        return overlap.dot(b, x, y, **params)
    if rest:
        scale = arrays.broadcast(b, out, rest[1], out.shape, ())
        params["tail"] = tails.Tail(rest[0], scale, *params["tail"])
    return contraction.dot(b, out, x, y, **params)


RULES: dict[str, Callable[..., Any]] = arrays.RULES | {"dot": _dot}
_SPECIAL = ("barrier", "check", "cond", "mojo", "scan", "while")


def can_lower(primitive: Primitive) -> bool:
    known = primitive.name in (*RULES, *formulas.NAMES, *_SPECIAL)
    return known or primitive.host or primitive.expand is not None


def _is_hosted(equation: Equation) -> bool:
    """The engine has kernels of its own for some uses of the host's primitives."""
    if equation.primitive.name == "special":
        return equation.params["name"] not in formulas.SPECIAL
    return equation.primitive.host and not linalg.is_native(equation)


def is_surely_faster(program: Program, sizes: Bindings) -> bool:
    """Whether little of the work is of a kind that NumPy may do more quickly than the engine."""

    def may_be_slow(equation: Equation) -> bool:
        name, dtypes = equation.primitive.name, [a.type.dtype for a in equation.inputs]
        if any(dtype.kind == "c" for dtype in dtypes):
            return True
        return _is_hosted(equation) or name == "argsort"

    return 10 * program_cost(program, sizes, may_be_slow) < program_cost(program, sizes)


def _updates(body: Program, carry: Var, output: Atom) -> list[Var] | None:
    """The scatters that lead from a carry to its next value, if they may all work in place.

    Only a gather may read a value on the way, since any other reader may be put off until later.
    """
    scatters: list[Var] = []
    spent: set[Atom] = set()  # overwritten
    aliases: set[Atom] = {carry}
    is_read = False
    for equation in body.equations:
        name, inputs = equation.primitive.name, equation.inputs
        if not spent.isdisjoint(inputs):
            return None
        if aliases.isdisjoint(inputs):
            continue
        is_read |= not aliases.isdisjoint(inputs[1:])
        if name == "reshape":
            aliases.update(equation.outputs)
        elif name == "scatter" and not is_read and output not in aliases:
            scatters += equation.outputs
            spent, aliases = spent | aliases, {*equation.outputs}
        elif name != "gather":
            is_read = True
    return scatters if output in aliases and spent.isdisjoint(body.outputs) else None


class Lowering(Builder):
    """The registers of the call's arrays hold the inputs and then the outputs."""

    def __init__(self, program: Program, outside: Outside) -> None:
        types = program.in_types + program.out_types
        super().__init__(FIRST_ARRAY + len(types))
        self.outside = outside
        self.is_spread = False  # within a loop whose trips threads share
        self.in_place: set[Var] = set()  # results that overwrite an operand
        views = [
            dense(Buffer(t.size * t.dtype.itemsize, register=FIRST_ARRAY + i), t.dtype, t.shape)
            for i, t in enumerate(types)
        ]
        self.walk_into(program, *cut(views, len(program.inputs)))
        self.schedule: Schedule = self.finish()

    def walk(self, program: Program, args: Sequence[Value]) -> list[Value]:
        program = tails.attached(program)
        uses: Counter[Atom] = Counter(program.outputs)
        for equation in program.equations:
            uses.update(set(equation.inputs))
        products = {e.outputs[0] for e in program.equations if e.primitive.name == "dot"}
        for equation in filter(is_fallback, program.equations):
            if (kept := equation.inputs[1]) in products and uses[kept] == 1:
                self.in_place.update(equation.outputs)

        def emit(equation: Equation, operands: list[Value]) -> list[Value]:
            types = [v.type for v in equation.outputs]
            size = sum(typical(t.size) * t.dtype.itemsize for t in types)
            self.origin = Origin(equation.line or self.origin.line, equation.primitive.name, size)
            results = self.results(equation, [self.latest(x) for x in operands])
            self.origins.update((x, self.origin) for x in results if isinstance(x, Formula))
            return [self.settle(x, uses[v]) for x, v in zip(results, equation.outputs)]

        return lower(program, args, emit, lambda literal: self.constant(literal.value))

    def walk_into(self, program: Program, args: Sequence[Value], homes: Sequence[View]) -> None:
        for home, value in zip(homes, self.walk(program, args), strict=True):
            self.place(home, value)

    def results(self, equation: Equation, xs: list[Value]) -> Sequence[Value]:
        primitive, params = equation.primitive, equation.params
        name, types = primitive.name, [v.type for v in equation.outputs]
        if _is_hosted(equation) or primitive.user_kernel:
            return self.host(equation, xs)
        if name == "barrier":
            return xs
        if name == "check":
            return self.check(equation, *xs)
        if is_fallback(equation):
            return [self.fallback(xs, params["branches"][0], equation.outputs[0] in self.in_place)]
        if name in ("cond", "scan", "while"):
            rule: Any = {"cond": self.cond, "scan": self.scan, "while": self.while_}[name]
            return rule(types, xs, **params)
        if all(0 in t.shape for t in types) and not equation.effects:
            return self.allocate_all(types)
        if name == "special":
            return [formulas.special(xs[0], **params)]
        if name in linalg.RULES:
            return linalg.results(self, equation, xs)
        if name in formulas.NAMES:
            return [formulas.apply(name, types[0].dtype, *xs, **params)]
        if equation.outputs[0] in self.in_place:
            params = params | {"in_place": True}
        if name in RULES:
            out = RULES[name](self, types[0], *xs, **params)
            return out if primitive.multiple_results else [out]
        if primitive.expand is None:
            raise BackendError(f"{name} (at {equation.line}) has no lowering for MAX")
        return self.walk(expansion(equation), xs)

    def allocate_all(self, types: Sequence[ArrayType]) -> list[View]:
        return [self.allocate(t.shape, t.dtype) for t in types]

    def host(self, equation: Equation, xs: Sequence[Value]) -> list[View]:
        results = self.allocate_all([v.type for v in equation.outputs])
        self.emit(Host(self.outside(equation), [self.dense(x) for x in xs], results))
        return results

    def fetch(self, scalar: Value) -> int:
        """The register that an integer or a bool is loaded into."""
        register = self.pointer().register
        assert register is not None
        self.emit(Move(register, self.dense(formulas.convert(scalar, INDEX)), loads=True))
        return register

    def point(self, pointer: Buffer, source: View | Size) -> None:
        assert pointer.register is not None
        self.emit(Move(pointer.register, source))

    def check(self, equation: Equation, ok: Value, value: Value) -> list[Value]:
        """Only a check that fails leaves the graph, and the host then raises its error."""
        every_axis = tuple(range(len(ok.shape)))
        holds = self.fetch(arrays.reduce(self, formulas.accumulated(ok), "minimum", every_axis))
        end = Label()
        with self.block():
            self.emit(Branch(end, holds, 0))
            self.host(equation, [ok, value])
        self.emit(end)
        return []

    def cond(
        self, types: list[ArrayType], xs: list[Value], branches: Sequence[Program]
    ) -> list[View]:
        index, results, end = self.fetch(xs[0]), self.allocate_all(types), Label()
        args = [self.invariant(x) for x in xs[1:]]
        for number, branch in enumerate(branches):
            following = Label()
            with self.block():
                if number < len(branches) - 1:
                    self.emit(Branch(following, index, number))
                self.emit(self.scope)
                self.walk_into(branch, args, results)
            self.emit(Branch(end))
            self.emit(following)
        self.emit(end)
        return results

    def fallback(self, xs: list[Value], again: Program, in_place: bool) -> View:
        """A `cond` that nearly always keeps its first operand, which then need not be copied."""
        index, end, kept = self.fetch(xs[0]), Label(), xs[1]
        result = self.dense(kept) if in_place else self.allocate(kept.shape, kept.dtype)
        if not in_place:
            self.write(result, kept)
        args = [result, *map(self.invariant, xs[2:])]
        with self.block():
            self.emit(Branch(end, index, 0))
            self.scope.is_rare = True
            self.emit(self.scope)
            (value,) = self.walk(again, args)
            self.run(Loop(result.shape, {result: self.dense(value)}))
        self.emit(end)
        return result

    def invariant(self, x: Value) -> Value:
        """Computed before the block that reads it, unless it is a constant."""
        return self.view(x) if any(views_in(x)) else x

    def carries(self, body: Program, consts: int, values: list[Value]) -> list[tuple[View, View]]:
        pairs = []
        for initial, var, output in zip(values, body.inputs[consts:], body.outputs):
            scatters = _updates(body, var, output)
            self.in_place.update(scatters or ())
            pairs.append(self.carry(initial, scatters is not None))
        return pairs

    def carry(self, initial: Value, in_place: bool) -> tuple[View, View]:
        """The views that a step reads and writes. `swap` exchanges the buffers behind them."""
        buffers = [self.allocate(initial.shape, initial.dtype) for _ in range(2 - in_place)]
        self.write(buffers[0], initial)
        pointers = [self.pointer(*(view.buffer for view in buffers)) for _ in buffers]
        for pointer, view in zip(pointers, buffers):
            self.point(pointer, view)
        return replace(buffers[0], buffer=pointers[0]), replace(buffers[0], buffer=pointers[-1])

    def swap(self, carries: Sequence[tuple[View, View]]) -> None:
        spare = self.pointer()
        for now, following in carries:
            assert now.buffer and following.buffer
            self.point(spare, now)
            self.point(now.buffer, following)
            self.point(following.buffer, replace(now, buffer=spare))

    def cursor(self, stack: View, reverse: bool) -> tuple[View, View]:
        """A step's slice of `stack`, and the slice after it."""
        pointer, step = self.pointer(stack.buffer), stack.strides[0]
        self.point(pointer, stack.window((stack.shape[0] - 1 if reverse else 0,), stack.shape))
        current = View(pointer, stack.dtype, stack.shape[1:], stack.strides[1:])
        return current, replace(current, offset=-step if reverse else step)

    def scan(
        self,
        types: list[ArrayType],
        xs: list[Value],
        body: Program,
        consts: int,
        carries: int,
        length: Size,
        reverse: bool,
    ) -> list[View]:
        fixed, initial, stacks = cut(xs, consts, carries)
        fixed = [self.invariant(x) for x in fixed]
        if not self.is_spread and (parts := spread.split(body, consts, carries, length)):
            shares, ys = cut(self.spread(parts[0], fixed, stacks, length), carries)
            adding = types[:carries], [*initial, *shares], parts[1], 0, carries, length, reverse
            return [*(self.scan(*adding) if carries else ()), *ys]
        pairs = self.carries(body, consts, initial)
        results = self.allocate_all(types[carries:])
        reads = [self.cursor(self.view(x), reverse) for x in stacks]
        writes = [self.cursor(y, reverse) for y in results]
        count, top, test = self.pointer(), Label(), Label()
        self.point(count, 0)
        with self.block(fixed):
            self.emit(Branch(test))
            self.emit(top)
            args = [*fixed, *(now for now, _ in pairs + reads)]
            self.walk_into(body, args, [new for _, new in pairs] + [now for now, _ in writes])
        self.swap(pairs)
        for current, following in reads + writes:
            assert current.buffer
            self.point(current.buffer, following)
        self.point(count, dense(count, formulas.UINT8, (), 1))
        self.emit(test)
        assert count.register is not None
        self.emit(Branch(top, count.register, length))
        return [now for now, _ in pairs] + results

    def spread(
        self, body: Program, fixed: list[Value], stacks: Sequence[Value], length: Size
    ) -> list[View]:
        results = [self.allocate((length, *t.shape), t.dtype) for t in body.out_types]
        cursors = [self.cursor(self.view(x), False) for x in (*stacks, *results)]
        reads, writes = cut([now for now, _ in cursors], len(stacks))
        moves = [following for _, following in cursors]
        with self.block(fixed):
            self.emit(start := Spread(length, self.scope.register, moves))
            self.is_spread = True
            self.walk_into(body, [*fixed, *reads], writes)
            self.is_spread = False
        self.emit(Join(start))
        return results

    def while_(
        self, types: list[ArrayType], xs: list[Value], test: Program, body: Program, consts: int
    ) -> list[View]:
        fixed = [self.invariant(x) for x in xs[:consts]]
        pairs = self.carries(body, consts, xs[consts:])
        carried, top, decide = [now for now, _ in pairs], Label(), Label()
        with self.block(fixed):
            self.emit(Branch(decide))
            self.emit(top)
            self.emit(self.scope)
            self.walk_into(body, [*fixed, *carried], [new for _, new in pairs])
        self.swap(pairs)
        with self.block():
            self.emit(decide)
            goes_on = self.fetch(*self.walk(test, [*fixed, *carried]))
        self.emit(Branch(top, goes_on, 0))
        return carried
