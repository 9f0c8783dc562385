"""Cuts a Program that uses a GPU into graphs, with the host's steps between them.

A run of equations that a graph can hold is one graph, whatever device their types name: constants
and broadcasts are typed as the host's, and must not be built there. Control flow is a loop on the
host around the graphs of its bodies, whose data stays on the device.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nabla import primitives as p
from nabla.backends.max import devices
from nabla.backends.max.cpu import formulas
from nabla.backends.max.gpu.graph import Graph, supports
from nabla.backends.max.job import Node, Recipe
from nabla.backends.max.sizes import Bindings, evaluate
from nabla.backends.max.stages import Stage, Stages
from nabla.errors import warn
from nabla.interpreters.eval import eval_program
from nabla.interpreters.flags import cut
from nabla.interpreters.lower import expansion, lower
from nabla.interpreters.stage import stage_closed
from nabla.ir import (
    CPU,
    ArrayType,
    Atom,
    Device,
    Dim,
    Equation,
    Literal,
    Program,
    Raw,
    Size,
    Var,
    is_float,
)
from nabla.ir.specialize import substitute
from nabla.primitives.shape import INDEX
from nabla.primitives.while_loop import run_while


def accelerators(program: Program) -> list[Device]:
    """The GPUs that a Program names."""
    atoms = [*program.inputs, *program.outputs]
    atoms += [a for equation in program.walk() for a in (*equation.inputs, *equation.outputs)]
    return sorted({a.type.device for a in atoms} - {CPU})


def _inlined(program: Program, args: Sequence[Atom], into: list[Equation]) -> list[Atom]:
    """Appends the equations with expansions put in, and with each check behind its own test."""

    def emit(equation: Equation, operands: list[Atom]) -> Sequence[Atom] | None:
        primitive = equation.primitive
        if primitive.expand and primitive.name != "threefry":
            return _inlined(expansion(equation), operands, into)
        if primitive is p.sub and is_float(operands[0].type.dtype):
            return _inlined(stage_closed(_difference, [a.type for a in operands]), operands, into)
        if primitive.name == "check" and 0 not in operands[0].type.shape:
            operands = [*_inlined(_all(operands[0].type), operands[:1], into), *operands]
        outputs = [Var(v.type) for v in equation.outputs]
        into.append(equation._replace(inputs=operands, outputs=outputs))
        return outputs

    return lower(program, args, emit, lambda literal: literal)


def _difference(x: Raw, y: Raw) -> list[Raw]:
    """MAX takes `x - x` to be zero, even where `x` is not finite."""
    return [p.add(x, p.mul(y, p.like(y, -1)))]


def _bits(literal: Literal) -> tuple[ArrayType, bytes]:
    return literal.type, devices.download(literal.value).tobytes()


def _all(flags: ArrayType) -> Program:
    axes = tuple(range(len(flags.shape)))
    return stage_closed(lambda x: [p.reduce_min(x, axes=axes)], [flags])


def _warn_of_copies(equation: Equation) -> None:
    """Unless the host is where the user asked for it to run, as for a print or a callback."""
    inner = equation.params["body"].equations if equation.primitive is p.callback.on_host else []
    # What has complex operands is wrapped, among the ops that join and part them.
    joins = (p.complex, p.real, p.imag)
    subject = next((e for e in inner if e.primitive not in joins), equation)
    primitive, params = subject.primitive, subject.params
    if primitive.user_kernel or subject.effects or primitive is p.callback.callback:
        return
    taken, given = (
        [a.type for a in atoms if a.type.device != CPU and 0 not in a.type.shape]
        for atoms in (subject.inputs, subject.outputs)
    )
    if taken and given:
        what = f"{params.get('name', primitive.name)} of {taken[0].dtype}"
        warn(f"this {what} has no GPU kernel, so its data goes to the host and back")


class Lowering:
    def __init__(self, stages: Stages, device: Device, symbols: Sequence[Dim]) -> None:
        self.stages, self.device, self.symbols = stages, device, symbols

    def program(self, program: Program) -> Stage:
        """The stage leaves each result wherever it was computed."""
        equations: list[Equation] = []
        flat = Program(program.inputs, [], _inlined(program, program.inputs, equations))
        groups = [*self.groups(equations)]
        equations = [e for _, group in groups for e in group]
        last_use = {a: i for i, e in enumerate(equations) for a in e.inputs}
        last_use |= dict.fromkeys(flat.outputs, len(equations))
        steps: list[tuple[Stage, Sequence[Atom], Sequence[Var], list[Atom]]] = []
        end = 0
        for device, group in groups:
            end += len(group)
            inputs, outputs = group[0].inputs, group[0].outputs
            if device is None:
                stage = self.on_host(group[0])
            else:
                made = dict.fromkeys(v for e in group for v in e.outputs)
                read = dict.fromkeys(a for e in group for a in e.inputs if isinstance(a, Var))
                needed = [v for v in read if v not in made]
                inputs, outputs = needed, [v for v in made if last_use.get(v, -1) >= end]
                if not outputs:
                    continue
                stage = self.graph(Program(needed, group, outputs), device)
            steps.append((stage, inputs, outputs, [a for a in inputs if last_use[a] < end]))

        def run(bindings: Bindings, args: Sequence[Raw]) -> list[Raw]:
            env: dict[Atom, Raw] = dict(zip(flat.inputs, args, strict=True))
            read = lambda atoms: [a.value if isinstance(a, Literal) else env[a] for a in atoms]
            for stage, inputs, outputs, dying in steps:
                env.update(zip(outputs, stage(bindings, read(inputs)), strict=True))
                for atom in dying:
                    env.pop(atom, None)
            return read(flat.outputs)

        return run

    def groups(self, equations: list[Equation]) -> Iterator[tuple[Device | None, list[Equation]]]:
        """Runs of equations that share a graph on a device, and single ones that the host runs."""
        group: list[Equation] = []
        device = self.device
        for equation in equations:
            named = next((v.type.device for v in equation.outputs if v.type.device != CPU), device)
            fits = supports(equation)
            is_upload = fits and equation.primitive is p.transfer
            if is_upload and not any(equation.inputs[0] in e.outputs for e in group):
                yield None, [equation]  # ahead of the group, which it need not end
                continue
            if group and (named != device or not fits):
                yield device, group
                group = []
            device = named
            if fits:
                group.append(equation)
            else:
                yield None, [equation]
        if group:
            yield device, group

    def graph(self, program: Program, device: Device) -> Stage:
        # MAX learns a symbol from an input's shape, and takes no other expression as one.
        rulers = [ArrayType((symbol,), formulas.UINT8) for symbol in self.symbols]
        declared = [
            ArrayType(
                tuple(f"d{i}_{k}" if type(n) is Dim else n for k, n in enumerate(t.shape)),
                t.dtype,
                device,
            )
            for i, t in enumerate(program.in_types)
        ]
        # Floats go in as inputs. If MAX saw them, `x * 0` would be 0 even where `x` is NaN.
        literals = (a for e in program.equations for a in e.inputs if isinstance(a, Literal))
        floats = {_bits(a): a for a in literals if is_float(a.type.dtype)}
        hidden = [a.type._replace(device=device) for a in floats.values()]
        recipe = Recipe(declared + hidden + rulers)
        graph = Graph(self.stages.job, recipe, device)
        args = [
            node
            if node.type.shape == t.shape
            else graph.op("rebind", t.shape, t.dtype, node, t.shape)
            for node, t in zip(recipe.inputs, program.in_types)
        ]
        nodes = dict(zip(floats, recipe.inputs[len(declared) :]))

        def constant(literal: Literal) -> Node:
            return nodes.get(_bits(literal)) or graph.constant(devices.download(literal.value))

        uploaded = functools.cache(
            lambda: [devices.moved(a.value, device) for a in floats.values()]
        )
        stage = self.stages.graph(recipe, lower(program, args, graph.emit, constant))

        def run(bindings: Bindings, args: Sequence[Raw]) -> list[Raw]:
            sizes = [np.empty(substitute(t.shape, bindings), t.dtype) for t in rulers]
            return stage(bindings, [*args, *uploaded(), *sizes])

        return run

    def on_host(self, equation: Equation) -> Stage:
        name, params = equation.primitive.name, equation.params
        if name == "transfer":
            return lambda bindings, args: [devices.moved(args[0], params["device"])]
        if name in ("cond", "scan", "while"):
            rule: Any = {"cond": self.cond, "scan": self.scan, "while": self.while_}[name]
            return rule(**params)
        if name == "check":
            fail = self.stages.outside(equation)
            return lambda bindings, xs: (
                [] if devices.download(xs[0]).all() else fail(bindings, xs[-2:])
            )
        _warn_of_copies(equation)
        return self.stages.outside(equation)

    def cond(self, branches: Sequence[Program]) -> Stage:
        stages = [self.program(branch) for branch in branches]
        return lambda bindings, xs: stages[int(devices.download(xs[0]))](bindings, xs[1:])

    def while_(self, test: Program, body: Program, consts: int) -> Stage:
        decide, step = self.program(test), self.program(body)

        def run(bindings: Bindings, args: Sequence[Raw]) -> list[Raw]:
            goes_on = lambda *xs: [devices.download(decide(bindings, xs)[0])]
            return run_while(goes_on, lambda *xs: step(bindings, xs), args, consts)

        return run

    def scan(self, body: Program, consts: int, carries: int, length: Size, reverse: bool) -> Stage:
        head, slices = cut(body.in_types, consts + carries)
        stacked = [t.with_shape((length, *t.shape)) for t in body.out_types[carries:]]

        def indexed(index: Raw, *args: Raw) -> list[Raw]:
            shared, stacks = cut(args, len(head))
            rows = [p.reshape(p.gather(x, index), shape=x.shape[1:]) for x in stacks]
            return eval_program(body, shared + rows)

        types = [ArrayType((1,), INDEX), *head, *(t.with_shape((length, *t.shape)) for t in slices)]
        step = self.program(stage_closed(indexed, types))

        def run(bindings: Bindings, args: Sequence[Raw]) -> list[Raw]:
            placed = [devices.moved(x, self.home(t)) for x, t in zip(args, types[1:])]
            fixed, carry, stacks = cut(placed, consts, carries)
            ys = [
                devices.empty(substitute(t._replace(device=self.home(t)), bindings))
                for t in stacked
            ]
            for i in range(evaluate(length, bindings))[:: -1 if reverse else 1]:
                outs = step(bindings, [np.array([i], INDEX), *fixed, *carry, *stacks])
                carry = outs[:carries]
                for y, row in zip(ys, outs[carries:]):
                    devices.set_row(y, i, row)
            return [*carry, *ys]

        return run

    def home(self, array_type: ArrayType) -> Device:
        return self.device if array_type.device == CPU else array_type.device
