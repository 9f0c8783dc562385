"""Rewrites a Program in real numbers, for a backend that has no complex ones.

Inside, a complex value is a `Pair` of arrays, so its arithmetic fuses like any other. At the edge
it is one real array with a last axis of two, which is how NumPy lays it out already:

    c64[3] -> mul -> c64[3]    becomes    f32[3,2] -> 2 slices, 4 mul, sub, add -> f32[3,2]

An equation with no form in `formulas`, such as an FFT, is put together again and runs on the host.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ... import primitives as p
from ...errors import BackendError
from ...interpreters.core import concrete, state
from ...interpreters.lower import lower
from ...interpreters.stage import stage_closed
from ...ir import ArrayType, Equation, Literal, Program, Raw
from ...ir.types import COMPLEXES, real_dtype
from ..simplify import simplify
from .formulas import FORMULAS, Pair, each

__all__ = ["holds_complex", "in_pairs", "interleaved_type"]


def holds_complex(program: Program) -> bool:
    atoms = [a for e in program.walk() for a in (*e.inputs, *e.outputs)]
    return any(a.type.dtype in COMPLEXES for a in (*program.inputs, *program.outputs, *atoms))


def interleaved_type(t: ArrayType) -> ArrayType:
    return ArrayType((*t.shape, 2), real_dtype(t.dtype), t.device) if t.dtype in COMPLEXES else t


def _part_types(types: Sequence[ArrayType]) -> list[ArrayType]:
    return [
        t._replace(dtype=real_dtype(t.dtype))
        for t in types
        for _ in range(2 if t.dtype in COMPLEXES else 1)
    ]


def _parts(values: Sequence[Any]) -> list[Raw]:
    return [part for x in values for part in (x if type(x) is Pair else [x])]


def _paired(parts: Sequence[Raw], types: Sequence[ArrayType], join: Any = Pair) -> list[Any]:
    """Undoes `_parts`."""
    rest = iter(parts)
    return [join(next(rest), next(rest)) if t.dtype in COMPLEXES else next(rest) for t in types]


def _staged(function: Callable[..., Sequence[Any]], types: list[ArrayType], join: Any) -> Program:
    """With each complex input and output as two real ones."""
    return stage_closed(lambda *xs: _parts(function(*_paired(xs, types, join))), _part_types(types))


def _body(program: Program) -> Program:
    return _staged(lambda *args: _walk(program, args), program.in_types, Pair)


def _constant(literal: Literal) -> Any:
    if literal.type.dtype not in COMPLEXES:
        return literal.value
    z = concrete(literal.value, "a constant")
    return Pair(np.array(z.real), np.array(z.imag))


def _applied(primitive: Any, xs: Sequence[Raw], params: dict[str, Any]) -> list[Raw]:
    out = primitive(*xs, **params)
    return out if primitive.multiple_results else [out]


def _on_host(equation: Equation, xs: list[Any]) -> list[Raw]:
    def apply(*args: Raw) -> list[Any]:
        outs = _applied(equation.primitive, args, equation.params)
        return [Pair(p.real(x), p.imag(x)) if x.dtype in COMPLEXES else x for x in outs]

    body = _staged(apply, [a.type for a in equation.inputs], p.complex)
    return p.callback.on_host(*_parts(xs), body=body)


def _control_flow(equation: Equation, xs: list[Any]) -> list[Raw]:
    params, start = dict(equation.map_programs(_body).params), 0
    for key in ("consts", "carries"):  # which count operands, one group after the other
        if key in params:
            end = start + params[key]
            params[key], start = len(_parts(xs[start:end])), end
    return _applied(equation.primitive, _parts(xs), params)


def _results(equation: Equation, xs: list[Any]) -> Sequence[Any] | None:
    primitive, params, types = (
        equation.primitive,
        equation.params,
        [v.type for v in equation.outputs],
    )
    state.line = equation.line
    if primitive.control_flow:
        return _paired(_control_flow(equation, xs), types)
    if primitive is p.barrier:
        return _paired(p.barrier(*_parts(xs), **params), types)
    if not holds_complex(Program([], [equation], [])):
        return _applied(primitive, xs, params)
    if primitive.user_kernel:
        raise BackendError(
            f"the Mojo kernel {params['name']!r} cannot take or give complex values; pass their "
            ".real and .imag"
        )
    if primitive in FORMULAS:
        return [FORMULAS[primitive](*xs, **params)]
    # What only moves or adds elements does so to each part.
    if primitive.masking == "move" and params.get("op") != "mul":
        return [each(primitive, *xs, **params)]
    return None if primitive.expand else _paired(_on_host(equation, xs), types)


def _walk(program: Program, args: Sequence[Any]) -> list[Any]:
    outer = state.line
    try:
        return lower(program, args, _results, _constant)
    finally:
        state.line = outer


def in_pairs(program: Program) -> Program:
    """A simplified Program in real numbers. Each input and output has its `interleaved_type`."""

    def split(x: Raw, t: ArrayType) -> Any:
        part = lambda k: p.reshape(p.slice_axis(x, len(t.shape), k, 1), shape=t.shape)
        return Pair(part(0), part(1)) if t.dtype in COMPLEXES else x

    def joined(z: Pair) -> Raw:
        shape = z.re.shape
        return p.concatenate(*(p.reshape(x, shape=(*shape, 1)) for x in z), axis=len(shape))

    def run(*args: Raw) -> list[Raw]:
        outs = _walk(program, [*map(split, args, program.in_types)])
        return [joined(x) if type(x) is Pair else x for x in outs]

    return simplify(stage_closed(run, [*map(interleaved_type, program.in_types)]))
