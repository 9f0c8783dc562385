"""The check that a fresh artifact must pass before it serves a call.

Two correct backends round differently, and by how much depends on the Program. So the judge is a
run in float64, and the candidate may be a few times as far from it as NumPy is, on the same inputs
or on inputs that differ in their last bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ... import primitives as p
from ...ir import ArrayType, Atom, Equation, Literal, Program, Raw, Var, is_float
from .. import Run
from .. import numpy as numpy_backend
from . import samples

_WIDE = np.dtype("float64")
_SLACK = 16
_PROBES = 4
# An error below this share of a result's largest element always passes.
_TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}


def find_fault(program: Program, candidate: Run, sample: samples.Sample | None) -> str | None:
    """How `candidate` departs from the Program, or None if it does not."""
    reference, judge = numpy_backend.lower(program), numpy_backend.lower(widened(program))
    trials = {"the function's own": samples.complete(program, sample)}
    with np.errstate(all="ignore"):
        if not samples.has_open_loop(program):
            trials["random"] = samples.shaken(trials["the function's own"], 0.5, 0, floor=0.1)
        for kind, args in trials.items():
            if fault := _compare(candidate, reference, judge, args):
                return f"on {kind} inputs, {fault}"
    return None


def _attempt(run: Run, args: Sequence[Raw]) -> list[np.ndarray] | Exception:
    try:
        return [np.asarray(x) for x in run(*args)]
    except samples.REFUSALS as error:
        return error


def _compare(candidate: Run, reference: Run, judge: Run, args: Sequence[Raw]) -> str | None:
    found, expected = _attempt(candidate, args), _attempt(reference, args)
    if isinstance(expected, Exception):
        return None if type(found) is type(expected) else f"it did not raise {expected!r}"
    if isinstance(found, Exception):
        return f"it raised {found!r}"
    if [(x.shape, x.dtype) for x in found] != [(x.shape, x.dtype) for x in expected]:
        return "its results have the wrong shapes or dtypes"
    judged = _attempt(judge, [_widen(x) for x in args])
    truth = expected if isinstance(judged, Exception) else judged
    errors = list(map(_distance, found, truth, expected))
    allowed = [*map(_allowance, expected, truth)]
    last_bits = 64 * max(
        [float(ml_dtypes.finfo(x.dtype).eps) for x in args if is_float(x.dtype)] or [0]
    )
    for seed in range(_PROBES):
        if all(error <= bound for error, bound in zip(errors, allowed)):
            return None
        probe = _attempt(reference, samples.shaken(args, min(last_bits, 1e-3), seed))
        if not isinstance(probe, Exception):
            allowed = list(map(max, allowed, map(_allowance, probe, truth)))
    for i, (error, bound) in enumerate(zip(errors, allowed)):
        if error > bound:
            unit = "" if is_float(expected[i].dtype) else " elements"
            return f"result {i} is off by {error:.3g}{unit}, where rounding explains {bound:.3g}"
    return None


def _distance(x: np.ndarray, truth: np.ndarray, expected: np.ndarray) -> float:
    """The largest error of a float array, or the number of wrong elements of any other."""
    if not is_float(x.dtype):
        return float(np.count_nonzero((x != truth) & (x != expected)))
    x, expected = _widen(x), _widen(expected)
    # Where only one of NumPy and the judge overflows, neither can say what is right.
    agreed = np.isfinite(truth) == np.isfinite(expected)
    same = (x == truth) | (x == expected) | (np.isnan(x) & (np.isnan(truth) | np.isnan(expected)))
    gaps = np.where(agreed & ~same, abs(x - truth), 0)
    return float(np.where(np.isnan(gaps), np.inf, gaps).max(initial=0))


def _allowance(x: np.ndarray, truth: np.ndarray) -> float:
    """How far from the truth a result may be, given that the correct run `x` is where it is."""
    if not is_float(x.dtype):
        return float(np.count_nonzero(x != truth)) * 4
    gaps, scale = abs(_widen(x) - truth), abs(_widen(truth))
    floor = _TOLERANCES[x.dtype.name] * scale[np.isfinite(scale)].max(initial=0)
    tiny = float(ml_dtypes.finfo(x.dtype).tiny)
    return float(_SLACK * gaps[np.isfinite(gaps)].max(initial=0) + floor + tiny)


def _widen(x: Raw) -> Raw:
    return np.asarray(x, _WIDE) if is_float(x.dtype) else x


def widened(program: Program) -> Program:
    """The same Program with every float a float64."""
    variables: dict[Atom, Var] = {}

    def atom(a: Atom) -> Any:
        if isinstance(a, Literal):
            return Literal(_widen(a.value))
        return variables.setdefault(a, Var(_parameter(a.type)))

    equations: list[Equation] = []
    for equation in program.equations:
        inputs, outputs = [*map(atom, equation.inputs)], [*map(atom, equation.outputs)]
        if equation.primitive in (p.bitcast, p.nextafter):  # these depend on the width
            narrow, result = [Var(a.type) for a in equation.inputs], Var(equation.outputs[0].type)
            equations += map(_conversion, inputs, narrow)
            equations.append(equation._replace(inputs=narrow, outputs=[result]))
            equations.append(_conversion(result, outputs[0]))
        else:
            params = {key: _parameter(value) for key, value in equation.params.items()}
            equations.append(equation._replace(inputs=inputs, outputs=outputs, params=params))
    return Program([*map(atom, program.inputs)], equations, [*map(atom, program.outputs)])


def _conversion(source: Atom, target: Var) -> Equation:
    return Equation(p.convert, [source], [target], {"dtype": target.type.dtype})


def _parameter(value: Any) -> Any:
    if isinstance(value, Program):
        return widened(value)
    if isinstance(value, ArrayType):
        return value._replace(dtype=_parameter(value.dtype))
    if isinstance(value, np.dtype):
        return _WIDE if is_float(value) else value
    return tuple(map(_parameter, value)) if type(value) is tuple else value
