"""The notebooks, whose own assertions check their results, and the example that plots."""

import re
import runpy
from pathlib import Path

import matplotlib.image
import nbformat
import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
PATHS = sorted(ROOT.glob("notebooks/*.ipynb"))
ADVICE = "outputs are missing: `./run notebooks` stores them"
LONG = "influence", "laplace"  # they train a model, which moves to MAX
NOTEBOOKS = [
    pytest.param(path, id=path.stem, marks=[pytest.mark.max] * (path.stem in LONG))
    for path in PATHS
]


def assert_complete(notebook):
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == [*range(1, len(cells) + 1)], ADVICE
    for cell in cells:
        shown = [kind for output in cell.outputs for kind in output.get("data", ())]
        results = [output for output in cell.outputs if output.output_type == "execute_result"]
        assert shown.count("image/png") == cell.source.count("plt.show()"), ADVICE
        assert shown.count("text/html") == len(results)
        assert cell.outputs or "print(" not in cell.source, ADVICE
        assert not [x for x in cell.outputs if x.get("name") == "stderr" or "traceback" in x]
    text = nbformat.writes(notebook)
    assert '"image/png"' in text and '"text/html"' in text and len(text) < 300_000
    assert not re.search(r"ipykernel_|site-packages|[\s\"'>]/(tmp|home|root|Users)/", text)
    assert f"{ROOT}/" not in text


@pytest.mark.parametrize("path", NOTEBOOKS)
def test_a_notebook_runs_and_draws(path):
    assert_complete(runpy.run_path(str(ROOT / "notebooks/refresh.py"))["executed"](path))


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_a_notebook_is_stored_with_its_outputs(path):
    assert_complete(nbformat.read(path, as_version=4))


def test_the_hessian_is_plotted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hessian = runpy.run_path(str(ROOT / "examples/hessian_plot.py"))["main"]([])
    assert hessian.shape == (60, 60) and np.allclose(hessian, hessian.T, atol=1e-5)
    red, _, blue, _ = matplotlib.image.imread("hessian.png").T
    assert (red > blue + 0.2).mean() > 0.02 and (blue > red + 0.2).mean() > 0.02
