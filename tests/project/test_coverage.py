"""The manual's count of JAX's names. `python tests/project/test_coverage.py` prints its rows."""

import importlib
import typing
from pathlib import Path

import jax
import pytest

PAGES = {
    "": "[Control flow](control-flow.md)",
    ".numpy": "[Arrays](arrays.md)",
    ".numpy.linalg": "[Linear algebra](linalg.md)",
    ".numpy.fft": "[Arrays](arrays.md#fourier-transforms)",
    ".lax": "[below](#lax)",
    **dict.fromkeys([".nn", ".nn.initializers"], "[Layers](layers.md)"),
    ".random": "[Random numbers](random.md)",
    **dict.fromkeys([".tree", ".tree_util"], "[Pytrees](training.md#pytrees)"),
    **dict.fromkeys(
        [f".scipy.{name}" for name in "special linalg signal sparse.linalg stats".split()],
        "[SciPy](linalg.md#nablascipy)",
    ),
}


def rows():
    for path, page in PAGES.items():
        theirs, ours = (importlib.import_module(root + path) for root in ("jax", "nabla"))
        public = {name: x for name, x in vars(theirs).items() if not name.startswith("_")}
        is_counted = lambda x: callable(x) and not typing.get_origin(x)  # no alias of a type
        names = [name for name, x in public.items() if is_counted(x) or path == ".scipy.stats"]
        count = sum(hasattr(ours, name) for name in names)
        share = f"{count} of {len(names)} ({count / len(names):.0%})"
        yield f"| `jax{path}` | {share} | {page} |"


@pytest.mark.skipif(jax.__version__ != "0.10.2", reason="the manual counts the names of JAX 0.10.2")
def test_the_manual_gives_the_share_of_each_namespace():
    manual = (Path(__file__).parents[2] / "docs/from-jax.md").read_text("utf-8")
    assert "\n".join(rows()) in manual


if __name__ == "__main__":
    print(*rows(), sep="\n")
