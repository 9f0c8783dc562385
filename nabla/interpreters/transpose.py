"""Transposition: runs a linear Program backwards. Reverse mode is this after `linearize`.

A branch that `where` did not take gets a zero cotangent, and zero times an infinite slope is NaN.
So such a cotangent carries the mask outside which it is zero *by selection*, and slopes outside
the mask are never used. A primitive's `masking` says what it does with a mask:

    "keep"   elementwise, with no slope: the mask passes through
    "scale"  elementwise: its known operand is the slope, and is replaced by 1 outside the mask
    "move"   moves or sums elements: the mask is transposed like the cotangent
    "own"    its rule takes and gives `Masked` cotangents itself
    "mix"    a product or a solve: like "own", but only behind a "fragile" primitive
    "fragile"  marks a tangent that enters a factorisation

The slopes of a factorisation are often infinite for results that nobody reads: the eigenvectors of
a repeated eigenvalue, or one failed matrix of a batch. Behind it, therefore, what indexing leaves
out is masked as well. Zero values would not do for a mask: 0 / 0 can stand for any number.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..ir import Equation, Literal, Program, Raw, Var, is_inexact
from ..ir.effects import Collective
from ..ir.program import sub_programs
from .basics import and_, as_dtype, count_once, full, instantiate, like, or_, select
from .core import state
from .cotangents import Linear, Masked, Want, is_linear, not_linear, unmasked
from .eval import eval_program
from .families import add
from .flags import chosen, merge, others
from .partial_eval import Linearized, split_program


def _accumulate(a: Any, b: Any) -> Any:
    total = add(unmasked(a), unmasked(b))
    if type(a) is Masked and type(b) is Masked:
        return Masked(total, a.mask if a.mask is b.mask else or_(a.mask, b.mask))
    return total


def _transpose_masked(equation: Equation, cotangent: Masked, args: list[Any]) -> list[Any]:
    primitive, params = equation.primitive, equation.params
    value, mask = cotangent
    if primitive.masking == "scale":
        args = [x if is_linear(x) else select(mask, x, like(x, 1)) for x in args]
    if primitive.masking == "mix":
        return primitive.transpose(cotangent, *args, **params)
    results = primitive.transpose(value, *args, **params)
    wanted = [is_linear(x) and x.wants_mask and r is not None for x, r in zip(args, results)]
    if not primitive.masking or not any(wanted):
        return results
    masks = [mask] * len(args)
    if primitive.masking == "move":
        counts = primitive.transpose(as_dtype(mask, value.dtype), *args, **params)
        masks = merge(wanted, [as_dtype(n, np.dtype(bool)) for n in chosen(wanted, counts)])

    def attach(result: Any, mask: Raw) -> Masked:
        if type(result) is Masked:
            return Masked(result.value, and_(result.mask, mask))
        return Masked(result, mask)

    return [attach(r, m) if w else r for r, m, w in zip(results, masks, wanted)]


def _holds_fragile(params: dict[str, Any]) -> bool:
    return any("fragile" in program.maskings for program in sub_programs(params))


def _operands(program: Program, args: Sequence[Any]) -> dict[Any, Any]:
    """Each variable's value, or its `Linear`. A mask is wanted where it can reach a slope."""
    env: dict[Any, Any] = dict(zip(program.inputs, args, strict=True))
    for primitive, inputs, outputs, params, _ in program.equations:
        masking, wants = primitive.masking, Want.NONE
        for a in inputs if masking else ():
            if type(x := env.get(a)) is Linear and x.wants_mask > wants:
                wants = x.wants_mask
        if masking == "fragile" or (masking == "own" and _holds_fragile(params)):
            wants = Want.UNUSED
        elif wants < Want.UNUSED and masking in ("scale", "own", "mix"):
            wants = Want.NONE if masking == "mix" else Want.SELECTED
        for v in outputs:
            env[v] = Linear(v.type, wants)
    return env


def backward_pass(program: Program, args: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
    """The cotangent of each `Linear` in `args`, and None for the rest and for zeros.

    Every equation must depend on a linear input, as it does after partial evaluation.
    """
    env = _operands(program, args)
    sums: dict[Any, Any] = {}

    def collect(atoms: Sequence[Any], cotangents: Sequence[Any]) -> None:
        for atom, ct in zip(atoms, cotangents):
            if ct is not None and type(env.get(atom)) is Linear:
                sums[atom] = _accumulate(sums[atom], ct) if atom in sums else ct

    outer = state.line, state.derivative
    state.derivative = True
    try:
        collect(program.outputs, cotangents)
        for equation in reversed(program.equations):
            primitive, inputs, outputs, params, state.line = equation
            if primitive.multiple_results:
                ct: Any = [sums.pop(v, None) for v in outputs]
                if all(c is None for c in ct):
                    continue
                ct = ct if primitive.masking == "own" else [unmasked(c) for c in ct]
            elif (ct := sums.pop(outputs[0], None)) is None:
                continue
            if primitive.transpose is None:
                raise not_linear(primitive.name)
            operands = [a.value if type(a) is Literal else env[a] for a in inputs]
            if primitive.picks and env[outputs[0]].wants_mask is Want.UNUSED:
                if type(ct) is not Masked:
                    ct = Masked(ct, full(ct.shape, True, np.dtype(bool)))
            if type(ct) is Masked:
                collect(inputs, _transpose_masked(equation, ct, operands))
            else:
                collect(inputs, primitive.transpose(ct, *operands, **params))
    finally:
        state.line, state.derivative = outer
    return [sums.get(v) for v in program.inputs]


def transpose(program: Program, args: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
    """`backward_pass` for a Program that also computes with its known inputs alone."""
    linear = [is_linear(x) for x in args]
    known = others(linear, args)
    split = split_program(program, linear, [True] * len(program.outputs))
    residuals = [known[i] for i in split.forwarded]
    residuals += eval_program(split.known.pruned(effects=False), known)
    results = backward_pass(split.unknown, residuals + chosen(linear, args), cotangents)
    return merge(linear, results[len(residuals) :])


def pull_back(linearized: Linearized, cotangents: Sequence[Raw | None]) -> list[Raw]:
    """The cotangent of each primal, given one for each output."""
    _, program, residuals, nonzero, primals = linearized
    shared = [name for name in state.axes if Collective(name) in program.effects]
    if shared and primals and not state.transposing:
        return _pull_back_once(linearized, cotangents, shared)
    inputs: list[Var] = program.inputs[len(residuals) :]
    args = residuals + [Linear(v.type) for v in inputs]
    results = backward_pass(program, args, chosen(nonzero, cotangents))[len(residuals) :]
    return [instantiate(unmasked(ct), v.type) for ct, v in zip(results, inputs)]


def _pull_back_once(linearized: Linearized, cts: Sequence[Any], axes: list[str]) -> list[Raw]:
    """`pull_back` through collectives, which lets a mesh count a replicated output only once."""
    outs, primals = linearized.outs, linearized.primals
    ends = [x for out, ct in zip(outs, cts) if ct is not None for x in (out, ct)]

    def marked(step: str, x: Raw, *witnesses: Raw) -> Raw:
        for name in axes if x is not None and is_inexact(x.dtype) else ():
            (x,) = count_once(x, *witnesses, over=name, step=step)
        return x

    shares = [marked("share", ct, ct, out) for ct, out in zip(cts, outs)]
    results = pull_back(linearized._replace(primals=()), shares)
    return [marked("sum", ct, primal, *ends) for ct, primal in zip(results, primals)]
