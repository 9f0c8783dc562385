"""Random programs agree eagerly, compiled and in JAX. NABLA_TEST_SEEDS=100:400 runs other seeds."""

import os

import numpy as np
import pytest
from jax_reference import from_jax
from programs import NABLA, jax_library, random_program

import nabla as nb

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
def test_max_agrees_with_eager():
    programs = [random_program(seed) for seed in range(8)]
    everything = lambda all_args: [p.function(NABLA)(*args) for p, args in zip(programs, all_args)]
    compiled, args = nb.compile(everything, backend="max"), [p.args for p in programs]
    for program, found, expected in zip(programs, compiled(args), everything(args), strict=True):
        assert_agree(found, np.asarray(expected), program)
    assert compiled.backend == "max"
