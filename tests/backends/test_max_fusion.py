"""Random Programs, which mix views, fusion, shared values and loops in ways nobody listed."""

import math
import os
import random

import numpy as np
import pytest
from max_cases import (
    assert_close,
    assert_same_bits,
    edges,
    in_both_forms,
    specialise,
    staged,
    whole,
)

from nabla import primitives as p
from nabla.interpreters.eval import eval_program
from nabla.interpreters.stage import stage_closed
from nabla.ir import ArrayType, type_of

pytestmark = pytest.mark.max
MOST_ELEMENTS = 60_000
SEEDS = range(*map(int, os.environ.get("NABLA_TEST_SEEDS", "300").split(":")))
SHAPES = [(5, 19), (3, 7, 33), (40, 24), (2, 1, 6, 9), (700, 3), (3, 2100), (5000,), (9, 64, 16)]
DTYPES = "float32 float64 int32 float32 int8 float16 int64".split()


def bounded(x):
    """Keeps values small integers, so that every order of summing is exact."""
    return p.maximum(p.minimum(x, p.like(x, 4)), p.like(x, -4))


def extend(draw, values, depth):
    """Makes a new value from earlier ones."""
    x = draw.choice(values[-4:])
    y = draw.choice([v for v in values if v.shape == x.shape])
    shape, rank = x.shape, len(x.shape)
    axis, order = draw.randrange(max(rank, 1)), tuple(draw.sample(range(rank), rank))
    kinds = ["add", "select", "mul", "repeat"]
    if rank:
        kinds += "transpose reshape slice flip pad concatenate sum max windows dot gather".split()
    if rank and depth:
        kinds += ["scan", "cond"]
    match draw.choice(kinds):
        case "add" | "mul" as name:
            return bounded(getattr(p, name)(x, y))
        case "select":
            return p.select(p.lt(x, y), p.neg(x), y)
        case "repeat":
            return p.move_axis(p.repeat(x, draw.choice([1, 2, 18])), 0, draw.randint(0, rank))
        case "transpose":
            return p.transpose(x, axes=order)
        case "reshape":
            return p.reshape(x, shape=(*shape[:axis], math.prod(shape[axis:])))
        case "slice":
            return p.slice_axis(x, axis, shape[axis] // 3, -(-shape[axis] // 3), draw.randint(1, 2))
        case "flip":
            return p.flip(x, axes=(axis,))
        case "pad":
            return p.pad(x, start=(1,) * rank, shape=tuple(n + 1 for n in shape), step=(1,) * rank)
        case "concatenate":
            return p.concatenate(x, y, axis=axis)
        case "sum" | "max" as name:
            axes = tuple(sorted(order[: draw.randint(1, 2)]))
            return bounded(getattr(p, f"reduce_{name}")(x, axes=axes))
        case "windows":
            steps = {"axis": axis, "stride": draw.randint(1, 2), "dilation": 1}
            taps = p.windows(x, size=min(shape[axis], 3), **steps)
            return bounded(p.overlap_add(p.abs(taps), length=shape[axis], **steps))
        case "dot":
            left = tuple(range(rank))
            right = tuple(k if k == axis or draw.random() < 0.5 else k + rank for k in left)
            out = sorted({*left, *right} - {axis})
            draw.shuffle(out)
            return bounded(p.dot(x, y, labels=(left, right, tuple(out))))
        case "gather":
            index = p.flip(p.iota(size=shape[0]), axes=(0,))
            return bounded(p.scatter(y, index, p.gather(x, index), op="add"))
        case "cond":
            seeds = [draw.random(), draw.random()]
            bodies = [lambda x, y, s=s: [grow(s, [x, y], shape)[0]] for s in seeds]
            branches = tuple(stage_closed(f, [type_of(x)] * 2) for f in bodies)
            return p.cond(np.int64(draw.randint(0, 1)), x, y, branches=branches)[0]
        case "scan":
            row, seed = ArrayType(shape[1:], x.dtype), draw.random()
            body = stage_closed(lambda *xs: grow(seed, list(xs), row.shape), [row] * 3)
            first = p.reshape(p.slice_axis(y, 0, 0, 1), shape=row.shape)
            loop = {"length": shape[0], "reverse": draw.random() < 0.5}
            carry, ys = p.scan(first, first, x, body=body, consts=1, carries=1, **loop)
            values.append(carry)
            return ys


def grow(seed, values, shape=None, steps=4, depth=0):
    """Two of the values after some random steps; with a `shape`, two that have it."""
    draw = random.Random(seed)
    for _ in range(steps):
        if math.prod((new := extend(draw, values, depth)).shape) <= MOST_ELEMENTS:
            values.append(new)
    candidates = [x for x in values if shape in (None, x.shape)]
    return [candidates[-1], draw.choice(candidates)]


def random_case(seed):
    from nabla.backends.max import prepare

    args = [whole(*SHAPES[seed % len(SHAPES)], dtype=DTYPES[seed % len(DTYPES)]) for _ in "xy"]
    program = staged(lambda x, y: grow(seed, [x, y], steps=14, depth=1), *args)
    return program, prepare(program), args


@pytest.mark.parametrize("seed", SEEDS)
def test_the_engine_agrees_with_eval(seed):
    program, plan, args = random_case(seed)
    for found, expected in zip(plan.load()(*args), eval_program(program, args), strict=True):
        assert_close(found, expected, zero_signs=False)


def test_interpreted_and_compiled_loops_agree_on_values_that_round():
    cases = {seed: random_case(seed) for seed in SEEDS[:56]}
    cells, rng = specialise(*(plan for _, plan, _ in cases.values())), np.random.default_rng(0)
    for seed, (_, plan, args) in cases.items():
        mild = [(rng.standard_normal(x.shape) / 30).astype(x.dtype) for x in args]
        hard = [np.where(rng.random(x.shape) < 0.02, rng.choice(edges(x.dtype), x.shape), x)
                for x in mild]  # fmt: skip
        for values in (args, mild, hard):
            assert_same_bits(*in_both_forms(plan, cells, values), seed)
