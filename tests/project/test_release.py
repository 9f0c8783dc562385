"""What a release promises: its names, its types, and that it installs."""

import importlib
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import nabla as nb

ROOT = Path(__file__).parents[2]
MODULES = """scipy scipy.fft scipy.integrate scipy.interpolate scipy.linalg scipy.ndimage
    scipy.optimize scipy.signal scipy.sparse scipy.sparse.linalg scipy.special
    scipy.stats experimental experimental.ode
    config debug errors linalg nn nn.finetune nn.functional nn.optim numpy parallel random
    numpy.fft nn.initializers testing transforms lax flatten_util tree tree_util
    optax optax.contrib optax.tree optax.tree_utils"""
CLASSES = (
    nb.CompiledFunction, nb.Curvature, nb.DeviceMesh, nb.Exported, nb.Operation, nb.Sharded,
    nb.SparseMatrix, nb.Tape, nb.Tensor, nb.custom_jvp, nb.custom_vjp, nb.nn.Module,
    nb.nn.optim.Optimizer, nb.Batches, nb.Kronecker,
)  # fmt: skip


def public_names():
    for name in ["nabla", *(f"nabla.{module}" for module in MODULES.split())]:
        module = importlib.import_module(name)
        yield from (f"{name}.{member}" for member in module.__all__ if hasattr(module, member))
    for cls in CLASSES:
        yield from (f"{cls.__name__}.{member}" for member in dir(cls) if member[0] != "_")


def test_the_public_names_are_the_promised_ones():
    """A name may join the list on purpose. None may leave it."""
    promised = (ROOT / "tests/data/public_names.txt").read_text().split()
    assert set(public_names()) == set(promised)


def test_transforms_keep_their_functions_type(tmp_path):
    from mypy import api

    lines = [
        f"nb.{t}(f)(nb.ones(2), scale='two')" for t in ("grad", "hessian", "compile", "checkpoint")
    ]
    source = "import nabla as nb\ndef f(x: nb.Tensor, scale: float) -> nb.Tensor: return x\n"
    (tmp_path / "use.py").write_text(
        source + "\n".join([*lines, "nb.jit(f)(nb.ones(2), 2.0).sum()"])
    )
    report, _, _ = api.run(
        [
            "--follow-imports=silent",
            "--config-file",
            os.devnull,
            "--ignore-missing-imports",
            "--cache-dir",
            str(ROOT / ".mypy_cache/users"),
            str(tmp_path / "use.py"),
        ]
    )
    assert report.count('"scale"') == report.count("error:") == len(lines), report


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("backend", ["numpy", pytest.param("max", marks=pytest.mark.max)])
def test_an_installed_copy_runs_the_main_job(source, backend, tmp_path):
    """Only Nabla is installed afresh; its dependencies come from this environment."""
    uv = [sys.executable, "-m", "uv", "--quiet"]
    options = ["--python", sys.executable, "--no-build-isolation", "--offline"]
    if source == "wheel":
        subprocess.run([*uv, "build", "--wheel", *options, "--out-dir", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package, options = f"git+{ROOT.as_uri()}", options[:-1]
    else:
        pytest.skip("this is not a git checkout")
    site = tmp_path / "site"
    subprocess.run(
        [*uv, "pip", "install", *options, "--no-deps", "--target", site, package], check=True
    )
    assert (site / "nabla/py.typed").exists()
    # With -S, Python does not read the .pth file that points at the checkout.
    path = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    command = [
        sys.executable,
        "-S",
        ROOT / "examples/train_mlp.py",
        "--steps=300",
        f"--backend={backend}",
    ]
    output = subprocess.check_output(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, text=True
    )
    losses = [float(line.split()[3]) for line in output.splitlines() if line.startswith("step")]
    assert losses[-1] < losses[0] / 2 and f"{backend} ran the last step" in output.lower()
