"""The training examples, at small sizes."""

import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import nabla as nb

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, flags=None):
    main = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]
    return main() if flags is None else main(flags.split())


def test_the_sine_network_starts_at_its_published_loss_and_learns_four_points():
    result = run("sine_mlp", "--four-points --steps 1000 --backend numpy")
    assert_allclose(result["losses"][0], 2.015263, atol=2e-6)
    assert min(result["losses"]) < 0.01 and result["stats"].misses == 1


def test_the_sine_network_fits_the_curve_on_fresh_batches():
    result = run("sine_mlp", "--steps 600 --batch 64 --backend numpy")
    assert result["error"] < 0.0125 and result["stats"].misses == 1


def test_the_cnn_learns_the_same_eagerly_and_compiled():
    losses = run("cnn_regression", "--steps 6 --batch 8 --backend numpy")
    assert_allclose(losses["eager"], losses["compiled"], rtol=1e-4)
    assert losses["eager"][-1] < losses["eager"][0] / 2


def test_a_module_and_a_dict_learn_the_same():
    module, plain = run("transforms_tour", "--steps 50 --backend numpy")
    assert_allclose(module, plain, rtol=1e-4)
    assert module[-1] < module[0] / 4


def test_the_trainer_in_the_style_of_jax_learns():
    first, last = run("tabular_mlp", "--rows 200 --backend numpy")
    assert last < first / 4


def test_the_tape_learns():
    losses = run("tape_mlp", "--epochs 10 --batches 2")
    assert losses[-1] < losses[0] / 4


def test_the_digits_pass_97_percent_and_a_killed_run_resumes_with_the_same_bits(tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    flags = "--steps 200 --backend numpy --checkpoint {}"
    command = [sys.executable, EXAMPLES / "digits.py", *flags.format(broken).split()]
    with subprocess.Popen(command) as process:
        while not broken.exists() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    accuracy, stats = run("digits", flags.format(whole))
    assert accuracy > 0.97 and (stats.misses, stats.hits) == (1, 199)
    assert 0 < run("digits", flags.format(broken))[1].hits < 199
    assert broken.read_bytes() == whole.read_bytes()


@pytest.mark.max
def test_a_mojo_kernel_runs_under_grad_vmap_and_compile():
    errors = run("mojo_kernel")
    assert len(errors) == 4 and all(error < 1e-5 for error in errors.values())


def test_the_language_model_learns_in_one_trace_and_resumes(tmp_path):
    def train(flags):
        nb.seed(0)
        return run("language_model", f"--steps 24 --backend numpy --bfloat16 {flags}")

    whole, stats = train("")
    assert whole < 2 < train(f"--stop 5 --checkpoint {tmp_path / 'run'}")[0] and stats.misses == 1
    assert train(f"--checkpoint {tmp_path / 'run'}")[0] == whole
    assert len((EXAMPLES / "language_model.py").read_text().splitlines()) < 100


@pytest.mark.peers
def test_the_spectral_solver_gives_jax_s_results_from_the_same_source():
    source, scope = (EXAMPLES / "spectral_pde.py").read_text(), {"__name__": "under_jax"}
    exec(source.replace("import nabla", "import jax"), scope)
    found = run("spectral_pde")
    for ours, theirs in zip(found, scope["main"](), strict=True):
        assert_allclose(ours, theirs, atol=2e-5 * abs(theirs).max().item(), strict=True)
    assert_allclose(found[-1], [0.05, 0.02], rtol=1e-4)
