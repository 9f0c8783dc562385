"""Programs written for JAX, run as they are and with `jax` respelled as `nabla`."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
from jax_reference import enable_x64

import nabla as nb

TESTS = Path(__file__).parents[1]
GAUSSIAN_PROCESS = TESTS.parent / "examples/gaussian_process.py"
NAMES = "mixture_model", "neural_ode", "gamma_latents"
PROGRAMS = [GAUSSIAN_PROCESS, *(TESTS / f"ported/{name}.py" for name in NAMES)]


def run(path, library):
    source, names = re.sub(r"\b(jax|nabla)\b", library, path.read_text("utf-8")), {}
    exec(compile(source, str(path), "exec"), names)
    return names["main"]()


@pytest.fixture
def unoptimised_jax():
    """Each program runs once, so optimising it would only cost time."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.mark.peers
@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_a_program_gives_jaxs_results(path, unoptimised_jax):
    with enable_x64(True), nb.enable_x64():
        found, expected = nb.tree.leaves(run(path, "nabla")), jax.tree.leaves(run(path, "jax"))
    for x, y in zip(found, expected, strict=True):
        np.testing.assert_allclose(np.asarray(x), np.asarray(y), 1e-5, 1e-6, False, strict=True)


def test_the_gaussian_process_finds_the_curve_and_the_noise():
    with nb.enable_x64():
        result = run(GAUSSIAN_PROCESS, "nabla")
    error = abs(result["mean"] - np.sin(np.linspace(-6, 6, 7)))
    assert 0.07 < result["parameters"][2] < 0.13
    assert (error < 3 * result["deviation"]).all() and result["deviation"][3] < 0.06
