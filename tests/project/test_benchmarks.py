"""The benchmarks run, compute what their peers do, and report what they measured."""

import importlib
import json
import sys
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))
answers, command, libraries, report, runner, workloads = (
    importlib.import_module(f"benchmarks.{name}")
    for name in ("answers", "__main__", "libraries", "report", "runner", "workloads")
)
STORED = ROOT / "tests" / "data" / "benchmarks-1.json"


def answer(name, xp, scale=0.06):
    function, args = workloads.prepared(name, xp, scale)
    return answers.answer(name, xp, args, function(*args))


@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_each_workload_gives_the_eager_answer_when_compiled(name):
    found, expected = answer(name, libraries.nabla("numpy")), answer(name, libraries.nabla(None))
    assert all(x.any() for x in expected)
    assert answers.difference(found, expected) < 2e-3


@pytest.mark.parametrize("name", ["cnn", "clipped", "laplacian"])
def test_a_workload_gives_the_answer_of_jax(name):
    found, expected = answer(name, libraries.nabla("numpy")), answer(name, libraries.jax(True))
    assert answers.difference(found, expected) < 1e-3


def test_wrong_answers_are_told_apart():
    x = np.ones(4, np.float32)
    for wrong in [x * 1.1], [x * np.nan], [x[:2]], [x.astype(np.float64)], [x, x]:
        assert answers.difference(wrong, [x]) > answers.TOLERANCE


def test_a_contender_that_disagrees_is_not_timed(monkeypatch):
    errors = iter([0.0, 0.5])
    monkeypatch.setattr(runner, "difference", lambda found, expected: next(errors))
    results = runner.measure("five", ["numpy", "eager"], 1, 2, 0.001)
    assert len(results["numpy"]["rounds_s"]) == 2
    assert results["eager"] == {"error": "its answer differs from numpy's by 0.5"}


def test_a_partial_run_merges_and_keeps_the_prose(tmp_path, monkeypatch):
    stored, page = tmp_path / "results.json", tmp_path / "performance.md"
    stored.write_text(STORED.read_text())
    before = json.loads(stored.read_text())
    page.write_text(f"Above.\n{report.BEGIN}\nold figures\n{report.END}\nBelow.\n")
    monkeypatch.setattr(command, "PAGE", page)
    monkeypatch.setattr(command.machine, "describe", lambda: before["machine"])
    quick = ["--rounds", "1", "--seconds", "0.001", "--json", str(stored), "--publish"]
    assert command.main(["adam", "-c", "numpy", "--grow", "numpy", *quick]) == 0

    after = json.loads(stored.read_text())["workloads"]
    assert after["five"] == before["workloads"]["five"]
    assert after["adam"]["contenders"]["numpy"]["growth"] > 0
    assert after["adam"]["work"]["flops"] == pytest.approx(6 * 4 * 82_048, rel=0.01)
    text = page.read_text()
    assert text.startswith("Above.\n") and text.endswith("\nBelow.\n") and "old figures" not in text
    five = before["workloads"]["five"]["contenders"]
    assert f"|  | {five['jax']['steady_s'] / five['numpy']['steady_s']:.2f} |" in text
    assert "five" in ElementTree.parse(page.with_suffix(".svg")).getroot().itertext()
    with pytest.raises(SystemExit, match="at scale 1, not 2"):
        command.main(["--scale", "2", *quick])


def test_a_job_is_reported_beside_the_run_of_jax_in_its_round():
    data = json.loads(STORED.read_text())
    runs = {"jax": [10, 20, 12], "default": [5, 5, 4], "no-engine": [20, 40, 24]}
    data["workloads"]["tall"] = {
        "contenders": {},
        "job": {"steps": 1200, "runs_s": runs},
    }
    assert "| `tall` | 1,200 | 12 s | 5.0 s | 3.0 | 0.50 |" in report.tables(data)


def test_openblas_and_nabla_are_given_the_same_product():
    name, xp = [*command.products.SHAPES][3], libraries.nabla("numpy")
    cases = (command.products.case(name, is_blas, xp, workloads.Data(0.1)) for is_blas in (0, 1))
    found, expected = ([np.asarray(f(*map(xp.array, args)))] for f, args in cases)
    assert expected[0].shape == (32, 320) and answers.difference(found, expected) < 1e-5


@pytest.mark.peers
def test_the_curvature_table_is_measured_and_agrees_with_jax(monkeypatch):
    monkeypatch.setattr(command.curvature, "TOOLS", [*command.curvature.TOOLS][:2])
    cases = command.curvature.measure(["numpy"], 0.02, 1, 0.001)
    assert cases["kernel"]["numpy"]["difference"] < 1e-5
    for results, seconds in zip(cases.values(), (2, 4, 10)):
        results["numpy"]["steady_s"] = seconds
    cases["kernel"]["jax"]["steady_s"] = 60
    text = report.tables(json.loads(STORED.read_text()) | {"curvature": cases})
    assert "`jax.jit` | 30 |" in text and "Fisher, time over a gradient's | 2.50 |" in text


@pytest.mark.peers
@pytest.mark.parametrize("name", ["mlp", "transformer", "cnn"])
def test_opacus_clips_to_the_same_sum(name):
    pytest.importorskip("opacus")
    results = []
    for xp in libraries.nabla("numpy"), libraries.torch(compiled=False):
        function, args = command.clipping.case(name, xp, workloads.Data(0.06))
        results.append([*map(np.asarray, xp.compile(function)(*xp.tree_map(xp.array, args)))])
    assert answers.difference(*results) < 1e-3


def test_clipping_is_reported_beside_opacus_and_a_gradient():
    times = {"torch": {"steady_s": 0.012}, "default": {"steady_s": 0.004}}
    entry = {"contenders": times, "clipped_mb": 60, "gradient_mb": 50}
    clipping = {"cnn": entry, "lstm": entry | {"contenders": {}}}
    text = report.tables(json.loads(STORED.read_text()) | {"clipping": clipping})
    assert "| `cnn` | 12 ms | 4.0 ms | 3.0 | 60 | 50 | 1.20 |" in text
    assert "| `lstm` |  |  |  | 60 | 50 | 1.20 |" in text
