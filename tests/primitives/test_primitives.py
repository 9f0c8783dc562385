"""Checks every rule of every primitive, on the rows of primitive_table.py."""

import importlib
import itertools
import math
import pathlib
import pkgutil

import numpy as np
import pytest
from primitive_table import ELSEWHERE, ROWS

from nabla import passes, primitives
from nabla.backends import numpy as numpy_backend
from nabla.interpreters.batch import Axis, batch
from nabla.interpreters.flags import chosen, cut, merge, others
from nabla.interpreters.jvp import jvp
from nabla.interpreters.partial_eval import linearize
from nabla.interpreters.stage import stage_closed
from nabla.interpreters.transpose import pull_back
from nabla.ir import Primitive, check_program, is_float, is_inexact, sub_programs, type_of
from nabla.ir.types import BFLOAT16
from nabla.primitives.rules import filled, without

TOLERANCE = {"float64": 1e-12, "float32": 1e-5, "float16": 1e-2, "bfloat16": 5e-2}
TOLERANCE |= {"complex128": 1e-12, "complex64": 1e-5}
STEP, DIFFERENCE_TOLERANCE = 1e-6, 1e-6
every_row = pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)


def function_of(row, rule=None):
    def function(*args):
        out = (rule or row.primitive)(*args, **row.params)
        return list(out) if row.primitive.multiple_results else [out]

    return function


def assert_same(found, expected, tolerance=None):
    assert [type_of(x) for x in found] == [type_of(x) for x in expected]
    for x, y in zip(found, expected):
        slack = tolerance or TOLERANCE.get(x.dtype.name, 0)
        x, y = x.astype(complex), y.astype(complex)
        np.testing.assert_allclose(x, y, rtol=slack, atol=slack, equal_nan=False)


def subsets(allowed):
    """Flags for each choice of at least one of the allowed operands."""
    choices = itertools.product(*([False, True] if ok else [False] for ok in allowed))
    return filter(any, choices)


def variants(row):
    """The operands; and, unless a Program fixes their types, the same in each narrower float."""
    yield row.operands
    fixed = {"body", "branches", "callee", "backward", "maps"} & set(row.params)
    if not fixed and any(is_float(x.dtype) for x in row.operands):
        narrow = (np.float32, np.float16, BFLOAT16)
        for dtype in narrow[: 1 if row.primitive.name in ("complex", "rfft") else 3]:
            yield [x.astype(dtype) if is_float(x.dtype) else x for x in row.operands]


def test_every_primitive_has_a_row_or_a_test_of_its_own():
    covered = {row.primitive for row in ROWS.values()}
    for module in pkgutil.iter_modules(primitives.__path__):
        names = vars(importlib.import_module(f"nabla.primitives.{module.name}"))
        if module.name in ELSEWHERE:
            assert (pathlib.Path(__file__).parents[1] / ELSEWHERE[module.name]).exists()
            covered |= {x for x in names.values() if isinstance(x, Primitive)}
    assert set(Primitive.registry.values()) - covered == set()


def test_every_primitive_has_a_lowering_to_max():
    from nabla.backends.max import prepare

    for row in ROWS.values():
        program = stage_closed(function_of(row), [type_of(x) for x in row.operands])
        prepare(passes.optimize(program))  # raises for a primitive that it does not know


@every_row
def test_value(row):
    found, expected = function_of(row)(*row.operands), row.reference(*row.operands)
    for x, y in zip(found, expected if isinstance(expected, tuple) else [expected], strict=True):
        assert x.shape == np.shape(y)
        np.testing.assert_allclose(
            x.astype(complex), np.asarray(y, complex), rtol=1e-11, atol=1e-12
        )


@every_row
def test_type_rule_expansion_and_numpy_backend_agree_with_eval(row):
    function = function_of(row)
    for args in variants(row):
        types, saved = [type_of(x) for x in args], [x.copy() for x in args]
        expected, program = function(*args), stage_closed(function, types)
        assert row.primitive.infer(types, row.params) == [type_of(x) for x in expected]
        check_program(program)
        assert_same(numpy_backend.lower(passes.optimize(program))(*args), expected)
        if row.primitive.expand:
            assert_same(function_of(row, row.primitive.expand)(*args), expected)
        assert_same(args, saved)


@every_row
def test_what_a_primitive_declares_is_true(row):
    primitive, params, function = row.primitive, row.params, function_of(row)
    outs, (x, *_) = function(*row.operands), row.operands or [None]
    if primitive.params is not None:
        assert params.keys() == primitive.params.keys()
        assert all(kind(params[key]) for key, kind in primitive.params.items())
    assert (primitive.inlines or primitive.control_flow) == (
        any(sub_programs(params))
        and primitive not in (primitives.custom_linear, primitives.linear_map)
    )
    if primitive.view and outs[0].size and x.ndim:
        assert np.shares_memory(outs[0], x)
    if primitive.allocates:
        assert not any(np.shares_memory(outs[0], y) for y in row.operands)
    if primitive.moves:
        assert set(outs[0].flat) <= {0}.union(*(y.flat for y in row.operands))
    if primitive.reduces:
        assert outs[0].shape == without(x.shape, primitive.axes(params))
    if primitive.along and x.ndim and 0 not in primitive.axes(params):
        assert_same(function(*(y[1:] for y in row.operands)), [outs[0][1:]])
    if primitive.linear and all(is_inexact(y.dtype) for y in row.operands):
        others = [np.cos(y) for y in row.operands]
        both = function(*map(np.add, row.operands, others))
        assert_same(both, [outs[0] + function(*others)[0]])
    if primitive.extremum:
        assert set(outs[0].flat) <= {0}.union(*(y.flat for y in row.operands))
    if primitive.extremum or (primitive.rises and is_float(x.dtype)):
        assert (function(np.maximum(x, np.ones_like(x)), *row.operands[1:])[0] >= outs[0]).all()
    doubled = lambda i: function(*(y + y if j == i else y for j, y in enumerate(row.operands)))
    for i in range(primitive.addends):
        assert_same(doubled(i), [outs[0] + row.operands[i]])
    for i in primitive.scales:
        assert_same(doubled(1 - i), [outs[0] + outs[0]])


@every_row
def test_parts_cut_along_a_label_give_the_parts_of_the_result(row):
    primitive, params = row.primitive, row.params
    if primitive.multiple_results or not row.operands:
        return
    (whole,) = function_of(row)(*row.operands)
    arrays = [*row.operands, whole]
    labels = [list(names) for names in primitive.label([x.shape for x in arrays], params)]
    assert [len(names) for names in labels] == [x.ndim for x in arrays]
    for label in set().union(*labels) - {None}:
        axes = [names.index(label) if label in names else None for names in labels]
        count = math.gcd(*(x.shape[a] for x, a in zip(arrays, axes) if a is not None))
        if count < 2 or (axes[-1] is None and not primitive.sums):
            continue
        parts = [[x] * count if a is None else np.split(x, count, a) for x, a in zip(arrays, axes)]
        found = []
        for *operands, part in zip(*parts):
            changed = {"shape": part.shape} if "shape" in params else {}
            found.append(primitive(*operands, **params | changed))
        joined = (
            np.sum(found, 0, whole.dtype) if axes[-1] is None else np.concatenate(found, axes[-1])
        )
        assert_same([joined], [whole])


def forward(function, count):
    """From `count` primals and their tangents to the tangents of the float results."""

    def derivative(*args):
        outs, douts = jvp(function, *cut(args, count))
        return [dx for dx in filled(outs, douts) if is_inexact(dx.dtype)]

    return derivative


def reverse(function, count):
    """From `count` primals and the cotangents of the float results to those of the primals."""

    def derivative(*args):
        primals, cotangents = cut(args, count)
        linear = linearize(function, primals)
        return pull_back(linear, merge([is_inexact(x.dtype) for x in linear.outs], cotangents))

    return derivative


def inner(xs, ys):
    return sum(np.sum(x * y).real for x, y in zip(xs, ys, strict=True))


def check_derivatives(function, args, modes, order, rng):
    real = lambda x: rng.normal(size=x.shape)
    draw = lambda x: real(x) + 1j * real(x) if x.dtype.kind == "c" else real(x)
    like = lambda xs: [np.asarray(draw(x)) for x in xs]
    moved = lambda step: function(*(np.asarray(x + step * dx) for x, dx in zip(args, tangents)))
    tangents = like(args)
    pairs = zip(moved(STEP), moved(-STEP))
    slopes = [np.asarray((a - b) / (2 * STEP)) for a, b in pairs if is_inexact(a.dtype)]
    derivatives = [(forward(function, len(args)), [*args, *tangents])]
    assert_same(derivatives[0][0](*args, *tangents), slopes, DIFFERENCE_TOLERANCE)
    if "reverse" in modes:
        cotangents = like(slopes)
        derivatives.append((reverse(function, len(args)), [*args, *cotangents]))
        pulled = derivatives[1][0](*args, *cotangents)
        assert [type_of(x) for x in pulled] == [type_of(x) for x in args]
        expected = pytest.approx(inner(cotangents, slopes), DIFFERENCE_TOLERANCE, 1e-6)
        assert inner(pulled, tangents) == expected
    for derivative, operands in derivatives:
        # Staging applies the type rules, which evaluation skips, to all that the rules emit.
        stage_closed(derivative, [type_of(x) for x in operands])
        if order > 1:
            check_derivatives(derivative, operands, modes, order - 1, rng)


DIFFERENTIABLE = {
    name: row
    for name, row in ROWS.items()
    if row.modes and any(is_inexact(x.dtype) for x in row.operands)
}


@pytest.mark.parametrize("row", DIFFERENTIABLE.values(), ids=DIFFERENTIABLE)
def test_derivatives_match_finite_differences_to_second_order(row):
    floats = [is_inexact(x.dtype) for x in row.operands]
    for moving in subsets(floats):
        function = lambda *xs, m=moving: function_of(row)(*merge(m, xs, others(m, row.operands)))
        order = 2 if sum(moving) in (1, sum(floats)) else 1
        rng = np.random.default_rng(0)
        check_derivatives(function, chosen(moving, row.operands), row.modes, order, rng)


def lanes(x):
    """Three examples that are valid wherever `x` is."""
    if is_inexact(x.dtype):
        return np.stack([x, x * 0.9, x * 1.1])
    return np.stack([x, np.flip(x) if x.ndim else 1 - x, np.roll(x, 1)])


@every_row
def test_batching_matches_a_loop(row):
    function = function_of(row)
    for batched in subsets([True] * len(row.operands)):
        args = [lanes(x) if b else x for x, b in zip(row.operands, batched)]
        loop = [function(*(x[i] if b else x for x, b in zip(args, batched))) for i in range(3)]
        mapped = lambda *xs, b=batched: Axis(3).spread(*batch(function, Axis(3), xs, b))
        expected = [np.stack(column) for column in zip(*loop)]
        assert_same(mapped(*args), expected)
        program = stage_closed(mapped, [type_of(x) for x in args])
        assert_same(numpy_backend.lower(passes.optimize(program))(*args), expected)
        empty = [Axis(0).of(type_of(x), b) for x, b in zip(row.operands, batched)]
        none = lambda *xs, b=batched: Axis(0).spread(*batch(function, Axis(0), xs, b))
        found = none(*(x[:0] if b else x for x, b in zip(args, batched)))
        assert [type_of(x) for x in found] == stage_closed(none, empty).out_types
