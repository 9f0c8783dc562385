"""The notebooks, whose own assertions check their results, and the example that plots."""

import runpy
from pathlib import Path

import matplotlib.image
import nbclient
import nbformat
import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
LONG = "influence", "laplace"  # they train a model, which moves to MAX
NOTEBOOKS = [
    pytest.param(path, id=path.stem, marks=[pytest.mark.max] * (path.stem in LONG))
    for path in sorted(ROOT.glob("notebooks/*.ipynb"))
]


@pytest.mark.parametrize("path", NOTEBOOKS)
def test_a_notebook_runs_and_draws(path, tmp_path, monkeypatch):
    notebook = nbformat.read(path, as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in cells), "clear the outputs"
    monkeypatch.delenv("MPLBACKEND", raising=False)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    outputs = [output for cell in cells for output in cell.outputs]
    shown = [kind for output in outputs for kind in output.get("data", ())]
    assert shown.count("image/png") == sum("plt.show()" in cell.source for cell in cells) > 0
    assert shown.count("text/html") == sum(o.output_type == "execute_result" for o in outputs) > 0
    assert not [output for output in outputs if "NablaWarning" in output.get("text", "")]


def test_the_hessian_is_plotted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hessian = runpy.run_path(str(ROOT / "examples/hessian_plot.py"))["main"]([])
    assert hessian.shape == (60, 60) and np.allclose(hessian, hessian.T, atol=1e-5)
    red, _, blue, _ = matplotlib.image.imread("hessian.png").T
    assert (red > blue + 0.2).mean() > 0.02 and (blue > red + 0.2).mean() > 0.02
