"""A model's Jacobian on a batch: one pass forward, and one back for each element of the output.

What comes back is written as if each example's gradient were built. The passes see that it is only
reduced, and keep it as its factors where that is cheaper.
"""

from __future__ import annotations

from collections.abc import Callable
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
from ..ir import ArrayType, Atom, Program, Raw, is_float
from ..ir.types import refuse_complex
from ..passes.cost import estimate
from ..passes.dead_code import remove_dead_code
from ..primitives.shape import INDEX
from ..pytrees.flat import Flat, Trained
from ..pytrees.ravel import starts_of
from ..tensors.handle import is_array, wide_raw, wrap
from ..tensors.scope import Scope
from ..transforms.autodiff import Differentiated, grad, scalar_only
from .batches import Batch, Numbered
from .matrix import over_range, seed
from .outer import Kind, Reader, inlined

Function = Callable[..., Any]
Term = Callable[[list[Any], list[Any]], list[Raw]]
NUMBER = ArrayType((), INDEX)


def weights_of(name: str, params: Any) -> Trained:
    weights = Trained(params)
    if not weights.values:
        raise TypeError(f"{name}: the parameters have no floating-point leaf that is trainable")
    refuse_complex(name, *(x.dtype for x in weights.values))
    return weights


def in_weights(name: str, fun: Function, params: Any, example: Any) -> Differentiated:
    """`fun(params, *example)` as a function of the trainable leaves alone."""
    flat = Differentiated(name, fun, (params, *example), argnums=0)
    flat.inputs = weights_of(name, flat.inputs.rebuild(flat.inputs.values))
    flat.roles = flat.inputs.roles
    return flat


def _example_program(
    name: str, model: Function, loss: Function | None, params: Any, examples: Batch
) -> tuple[Program, list[Raw], Flat]:
    """One example's Program, what it captures, and the model's outputs.

    It takes the example's number, its arrays, and a cotangent for each output. It gives the
    gradient of each weight, and then the loss's Hessian times the cotangents.
    """
    data = Flat(examples.args, is_array)
    with StageTrace(name) as trace:
        number = wrap(trace.new_input(NUMBER))
        example = data.rebuild([trace.new_input(t.with_shape(t.shape[1:])) for t in data.types])
        flat, weighed = in_weights(name, model, params, example), []
        with Scope(name, Numbered(examples.key, number)):
            linear = linearize(flat, flat.inputs.values, name)
            types = flat.outputs.types
            if not types or not all(is_float(t.dtype) for t in types):
                found = ", ".join(map(str, types)) or "nothing"
                raise TypeError(f"{name}: the output must be real floats, but is {found}")
            cotangents = [*map(trace.new_input, types)]
            if loss is not None:
                gradient = grad(scalar_only(name, loss))
                slope = lambda *ys: Flat(gradient(flat.outputs.rebuild(ys), *example)).values
                weighed = [*map(instantiate, jvp(slope, linear.outs, cotangents, name)[1], types)]
        return *trace.finish([*flat.named(pull_back(linear, cotangents)), *weighed]), flat.outputs


class Sweep:
    """`model(params, *example)` for each example of a batch, ready to be run backwards.

    A backward pass gives each weight's gradients, with the examples along axis 0. But where
    `factored(i, positions)` is true of weight `i` and the number of positions for each kind of its
    uses, it gives a dict from those kinds to their factors: see `outer`.
    """

    def __init__(
        self,
        name: str,
        model: Function,
        loss: Function | None,
        params: Any,
        examples: Batch,
        factored: Callable[[int, dict[Kind, int]], bool] | None = None,
    ) -> None:
        program, captured, self.outputs = _example_program(name, model, loss, params, examples)
        self.name, self.axis, self.has_loss = name, Axis(examples.size), loss is not None
        self.width = starts_of(self.outputs.types)[-1]
        args = [*captured, examples.numbers(), *Flat(examples.args, is_array).values]
        program = inlined(program) if factored else program
        count = len(program.outputs) - self.has_loss * len(self.outputs.values)
        reader = Reader(program, program.inputs[len(args) :])
        self.is_used = [bool(reader.summands(x)) for x in program.outputs[:count]]
        self.kinds: list[list[Kind]] = []
        results: list[Atom] = []
        for i, gradient in enumerate(program.outputs[:count]):
            found = reader.factors(gradient) if factored else {}
            positions = {kind: estimate(a.type.shape[0]) for kind, (a, _) in found.items()}
            found = found if factored and found and factored(i, positions) else {}
            self.kinds.append([*found])
            results += [x for pair in found.values() for x in pair] or [gradient]
        program = remove_dead_code(reader.giving(results + program.outputs[count:]))

        # All that no cotangent changes runs here, once.
        unknown = [i >= len(args) for i in range(len(program.inputs))]
        first, self.second, self.varies, forwarded = split_program(program, unknown)
        mapped = [i >= len(captured) for i in range(len(args))]
        values, batched = self._over_examples(first, args, mapped)
        known = self.varies.count(False)
        self.fixed = self.axis.spread(values[:known], batched[:known])
        self.residuals = [args[i] for i in forwarded] + values[known:]
        self.batched = [mapped[i] for i in forwarded] + batched[known:]
        self.is_result = [i < len(results) for i in range(len(self.varies))]

    def _over_examples(self, program: Program, args: list[Raw], batched: list[bool]) -> Any:
        return batch(lambda *xs: eval_program(program, xs), self.axis, args, batched)

    def _backward(self, wanted: list[bool], cotangents: list[Raw], batched: bool) -> list[Raw]:
        outputs = chosen(chosen(self.varies, wanted), self.second.outputs)
        program = remove_dead_code(self.second.pruned(outputs))
        flags = self.batched + [batched] * len(cotangents)
        outs = self.axis.spread(*self._over_examples(program, self.residuals + cotangents, flags))
        fixed = chosen(others(self.varies, wanted), self.fixed)
        return merge(chosen(wanted, self.varies), outs, fixed)

    def _pull(self, cotangents: list[Raw], batched: bool) -> list[Any]:
        values = iter(self._backward(self.is_result, cotangents, batched))
        pair = lambda: (next(values), next(values))
        return [{kind: pair() for kind in own} or wide_raw(next(values)) for own in self.kinds]

    def row(self, i: Raw = None) -> list[Any]:
        """The backward pass from element `i` of the output, by default the first."""
        return self._pull(seed(p.like(NUMBER, 0) if i is None else i, self.outputs.types), False)

    def rows(self) -> list[Raw]:
        """The gradients of every element, along an axis before that of the examples."""
        return Axis(self.width).spread(*over_range(self.row, self.width, None, self.name))

    def total(self, term: Term) -> list[Raw]:
        """Σ_c term(J.T @ e_c, J.T @ H @ e_c), for the unit vectors e_c, one at a time.

        The outer products of those pairs sum to J.T @ H @ J, and H is never built or factorised.
        """

        def column(i: Raw) -> list[Raw]:
            left = right = self.row(i)
            if self.has_loss:
                is_weighed = [not flag for flag in self.is_result]
                weighed = self._backward(is_weighed, seed(i, self.outputs.types), False)
                right = self._pull(weighed, True)
            return term(left, right)

        if self.width == 1:
            return column(p.like(NUMBER, 0))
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
