"""A model's Jacobian on a batch: one pass forward, and one back for each element of the output.

What comes back is written as if each example's gradient were built. The passes see that it is only
reduced, and keep it as its factors where that is cheaper.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .. import primitives as p
from ..interpreters.basics import instantiate
from ..interpreters.batch import Axis, batch
from ..interpreters.eval import eval_program
from ..interpreters.flags import chosen, cut, merge, others
from ..interpreters.jvp import jvp
from ..interpreters.partial_eval import linearize, split_program
from ..interpreters.stage import StageTrace, stage, stage_closed
from ..interpreters.transpose import pull_back
from ..ir import ArrayType, Program, Raw, is_float
from ..ir.types import refuse_complex
from ..passes.dead_code import remove_dead_code
from ..primitives.shape import INDEX, accumulator
from ..pytrees.flat import Flat, Trained
from ..pytrees.ravel import starts_of
from ..tensors.handle import is_array, wrap
from ..tensors.scope import Scope
from ..transforms.autodiff import Differentiated, grad, scalar_only
from .batches import Batch, Numbered
from .matrix import over_range, seed

Function = Callable[..., Any]
Term = Callable[[list[Raw], list[Raw]], list[Raw]]
NUMBER = ArrayType((), INDEX)


def wide(x: Raw) -> Raw:
    return p.as_dtype(x, accumulator(x.dtype))


def weights_of(name: str, params: Any) -> Trained:
    weights = Trained(params)
    if not weights.values:
        raise TypeError(f"{name}: the parameters have no floating-point leaf that is trainable")
    refuse_complex(name, *(x.dtype for x in weights.values))
    return weights


class Sweep:
    """`model(params, *example)` for each example of a batch, ready to be run backwards.

    `program` is one example's. Its last inputs are the cotangents of the model's `outputs`, and it
    gives the gradient of each weight. Whoever wants something else of the backward pass may put
    another Program in its place, with the same inputs, before calling `forward`.
    """

    def __init__(
        self, name: str, model: Function, loss: Function | None, params: Any, examples: Batch
    ) -> None:
        self.name, self.axis = name, Axis(examples.size)
        data, weights = Flat(examples.args, is_array), weights_of(name, params)
        with StageTrace(name) as trace:
            number = trace.new_input(NUMBER)
            example = data.rebuild([trace.new_input(t.with_shape(t.shape[1:])) for t in data.types])
            with Scope(name, Numbered(examples.key, wrap(number))):
                flat = Differentiated(name, model, (params, *example), argnums=0)
                flat.inputs = weights
                linear = linearize(flat, weights.values, name)
                self.outputs = flat.outputs
                if not flat.count or not all(is_float(t.dtype) for t in flat.outputs.types):
                    found = ", ".join(map(str, flat.outputs.types)) or "nothing"
                    raise TypeError(f"{name}: the output must be real floats, but is {found}")
                cotangents = [trace.new_input(t) for t in flat.outputs.types]
                weighed: list[Raw] = []  # the loss's Hessian times the cotangents
                if loss:
                    gradient = grad(scalar_only(name, loss))
                    slope = lambda *ys: Flat(gradient(flat.outputs.rebuild(ys), *example)).values
                    _, changes = jvp(slope, linear.outs, cotangents, name)
                    weighed = [*map(instantiate, changes, flat.outputs.types)]
            whole, captured = trace.finish(pull_back(linear, cotangents) + weighed)
        gradients, self.weighed = cut(whole.outputs, len(weights.values))
        self.program = Program(whole.inputs, whole.equations, gradients)
        self.args = [*captured, examples.numbers(), *data.values]
        self.batched = [i >= len(captured) for i in range(len(self.args))]
        self.width = starts_of(self.outputs.types)[-1]

    def _over_examples(self, program: Program, args: list[Raw], batched: list[bool]) -> Any:
        return batch(lambda *xs: eval_program(program, xs), self.axis, args, batched)

    def joint(self) -> Program:
        """`program`, which also gives the loss's Hessian times the cotangents."""
        program = self.program
        return Program(program.inputs, program.equations, program.outputs + self.weighed)

    def forward(self) -> None:
        """Runs all that no cotangent changes."""
        program, count = remove_dead_code(self.joint()), len(self.program.outputs)
        unknown = [i >= len(self.args) for i in range(len(program.inputs))]
        first, second, self.varies, forwarded = split_program(program, unknown)
        values, batched = self._over_examples(first, self.args, self.batched)
        known = self.varies.count(False)
        self.fixed = self.axis.spread(values[:known], batched[:known])
        self.residuals = [self.args[i] for i in forwarded] + values[known:]
        self.flags = [self.batched[i] for i in forwarded] + batched[known:]
        results = [i < count for i in range(len(self.varies))]
        self.parts = [
            (
                wanted,
                remove_dead_code(
                    second.pruned(chosen(chosen(self.varies, wanted), second.outputs))
                ),
            )
            for wanted in (results, [not r for r in results])
        ]

    def _backward(self, part: int, cotangents: Sequence[Raw], batched: bool) -> list[Raw]:
        wanted, program = self.parts[part]
        flags = self.flags + [batched] * len(cotangents)
        outs = self._over_examples(program, [*self.residuals, *cotangents], flags)
        fixed = chosen(others(self.varies, wanted), self.fixed)
        return merge(chosen(wanted, self.varies), self.axis.spread(*outs), fixed)

    def row(self, i: Raw) -> list[Raw]:
        """The results for element `i` of the output, with the examples along axis 0."""
        return [*map(wide, self._backward(0, seed(i, self.outputs.types), False))]

    def rows(self) -> list[Raw]:
        """The results for every element, along an axis before that of the examples."""
        return Axis(self.width).spread(*over_range(self.row, self.width, None, self.name))

    def total(self, term: Term) -> list[Raw]:
        """Σ_c term(J.T @ e_c, J.T @ H @ e_c), for the unit vectors e_c, one at a time.

        For a bilinear term that is the same of J.T @ H @ J, and H need not be built or factorised.
        """

        def column(i: Raw) -> list[Raw]:
            left = right = self.row(i)
            if self.weighed:
                weighed = self._backward(1, seed(i, self.outputs.types), False)
                right = [*map(wide, self._backward(0, weighed, True))]
            return term(left, right)

        if self.width == 1:
            return column(p.full((), 0, INDEX))
        program, consts = stage(column, [NUMBER], self.name)
        sums = program.out_types

        def step(*args: Raw) -> list[Raw]:
            fixed, totals, index = cut(args, len(consts), len(sums))
            return [*map(p.add, totals, eval_program(program, fixed + index))]

        return p.scan(
            *consts,
            *(p.like(t, 0) for t in sums),
            p.iota(size=self.width),
            body=stage_closed(step, [*program.in_types[:-1], *sums, NUMBER]),
            consts=len(consts),
            carries=len(sums),
            length=self.width,
            reverse=False,
        )
