"""Random programs agree eagerly, compiled and in JAX. NABLA_TEST_SEEDS=100:400 runs other seeds."""

import os

import numpy as np
import pytest
from jax_reference import from_jax
from max_cases import assert_same_bits, in_both_forms, specialise
from programs import NABLA, jax_library, random_program

import nabla as nb
from nabla.interpreters.stage import stage
from nabla.ir import type_of
from nabla.passes import optimize
from nabla.tensors.handle import unwrap, wrap

SEEDS = range(*map(int, os.environ.get("NABLA_TEST_SEEDS", "10").split(":")))


def assert_agree(found, expected, program):
    assert np.isfinite(expected).all(), program
    np.testing.assert_allclose(
        np.asarray(found), expected, rtol=1e-9, atol=1e-10, err_msg=repr(program), strict=True
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_eager_compiled_and_jax_agree(seed):
    program = random_program(seed)
    expected, f = from_jax(program.function(jax_library()), *program.args), program.function(NABLA)
    assert_agree(f(*program.args), expected, program)
    assert_agree(nb.compile(f, backend="numpy", fullgraph=True)(*program.args), expected, program)


@pytest.mark.max
@pytest.mark.parametrize("seed", SEEDS)
def test_the_engine_agrees_with_eager(seed):
    program = random_program(seed)
    f = program.function(NABLA)
    found = nb.compile(f, backend="max")(*program.args)
    assert_agree(found, np.asarray(f(*program.args)), program)


@pytest.mark.max
def test_interpreted_and_compiled_loops_agree():
    from nabla.backends.max import prepare

    def planned(program):
        f = program.function(NABLA)
        flat = lambda *args: [unwrap(f(*map(wrap, args)))]
        staged, constants = stage(flat, [*map(type_of, program.args)], "a random program")
        return program, prepare(optimize(staged)), [*constants, *program.args]

    cases = [planned(random_program(seed)) for seed in SEEDS]
    cells = specialise(*(plan for _, plan, _ in cases))
    for program, plan, args in cases:
        assert_same_bits(*in_both_forms(plan, cells, args), program)
