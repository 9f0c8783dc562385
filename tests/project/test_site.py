"""The manual builds with no broken link and no missing docstring, and lists every public name."""

import subprocess
import sys
from pathlib import Path

import nabla as nb

ROOT = Path(__file__).parents[2]


def test_the_site_builds_and_covers_the_public_names(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    pages = {path.stem: path.read_text("utf-8") for path in tmp_path.glob("api/*.html")}
    classes = {name: getattr(m, name) for m in (nb, nb.nn, nb.nn.optim) for name in m.__all__}
    everything = "".join(pages.values())
    for path in (ROOT / "tests/data/public_names.txt").read_text().split():
        owner, _, name = path.rpartition(".")
        if owner.startswith("nabla"):
            assert f'id="{path}"' in pages[owner] or f"<code>{name}</code>" in pages[owner], path
        elif callable(member := getattr(classes[owner], name)) or isinstance(member, property):
            bases = classes[owner].__mro__
            assert any(f"<code>{base.__name__}.{name}" in everything for base in bases), path
    assert "private_grad" in (tmp_path / "examples/dp_sgd.py.html").read_text("utf-8")
