"""Runs the Python blocks of the README and of each page of the manual."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    pytest.param(page, id=page.name, marks=[pytest.mark.peers] * ("import torch\n" in code))
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (code := "".join(BLOCK.findall(page.read_text())))
]


@pytest.mark.parametrize("page", PAGES)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": __name__}
    for block in BLOCK.finditer(text):
        if "import torch\n" in block[1]:
            pytest.importorskip("torch", reason="the rest of this page needs PyTorch")
        if "import jax\n" in block[1]:
            pytest.importorskip("jax", "0.10", reason="the rest of this page needs JAX 0.10")
        padding = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(padding + block[1], str(page), "exec"), namespace)
