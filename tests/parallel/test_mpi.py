"""Real ranks on this machine. Launches are few, and each runs many checks: see mpi_job.py."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

BESIDE_PYTHON = Path(sys.executable).with_name("mpiexec")
MPIEXEC = str(BESIDE_PYTHON) if BESIDE_PYTHON.exists() else "mpiexec"
JOB = str(Path(__file__).parents[1] / "mpi_job.py")


def launch(ranks, job, folder, seconds=240, **variables):
    """The exit status and the output. The launcher ends the ranks of a job that hangs."""
    variables |= {"OPENBLAS_NUM_THREADS": "1", "MPIEXEC_TIMEOUT": str(seconds)}
    done = subprocess.run(
        [MPIEXEC, "-n", str(ranks), sys.executable, JOB, job, str(folder)],
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=seconds + 20,
    )
    return done.returncode, done.stdout + done.stderr


def succeed(ranks, job, folder, **options):
    status, output = launch(ranks, job, folder, **options)
    assert status == 0, output
    assert len(list(folder.glob(f"{job} finished on *"))) == ranks


def fail(ranks, job, folder):
    status, output = launch(ranks, job, folder, seconds=90)
    assert status != 0 and "timed out" not in output.lower(), output
    assert time.time() - (folder / "run.safetensors").stat().st_mtime < 20
    return output


def test_two_ranks_fail_by_raising_and_four_resume_and_pass_every_check(tmp_path):
    output = fail(2, "raises", tmp_path)
    assert "Rank 1 of 2 failed" in output and "absent shard" in output
    succeed(4, "everything", tmp_path)


def test_one_of_four_ranks_is_killed_and_two_resume_and_pass_every_check(tmp_path):
    assert "signal 9" in fail(4, "killed", tmp_path)
    succeed(2, "everything", tmp_path)


def test_a_rank_that_exits_early_leaves_nobody_waiting(tmp_path):
    assert "another rank ended its program" in fail(2, "exits", tmp_path)


def test_a_rank_that_raises_before_mpi_starts_ends_the_job(tmp_path):
    status, output = launch(2, "raises_at_once", tmp_path, seconds=60)
    assert status != 0 and "no data here" in output and "timed out" not in output.lower()


@pytest.mark.parametrize(
    "setup, message",
    [
        ("os.environ['MPI4PY_LIBMPI'] = 'absent.so'", "mpi4py cannot load an MPI library"),
        ("sys.modules['mpi4py'] = None", "mpi4py is missing"),
    ],
)
def test_a_missing_library_is_named(setup, message, tmp_path):
    code = f"import os, sys, nabla; {setup}; nabla.process_count()"
    variables = os.environ | {"PMIX_RANK": "0"}
    done = subprocess.run(
        [sys.executable, "-c", code], env=variables, cwd=tmp_path, capture_output=True, text=True
    )
    assert (
        f"BackendError: this process was started by an MPI launcher, but {message}" in done.stderr
    )


@pytest.mark.max
def test_ranks_compile_once_and_may_use_different_backends(tmp_path):
    succeed(2, "on_max", tmp_path, seconds=900, NABLA_CACHE_DIR=str(tmp_path / "cache"))
    assert len(list(tmp_path.glob("compiled by *"))) == 1
