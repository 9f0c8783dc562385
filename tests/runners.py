"""The ways to run a function, for tests whose answer must be the same on each."""

import pytest

import nabla as nb

RUNNERS = {
    "eager": lambda f: f,
    "numpy": lambda f: nb.compile(f, backend="numpy", fullgraph=True),
    "max": lambda f: nb.compile(f, backend="max"),
}
everywhere = pytest.mark.parametrize(
    "run",
    [pytest.param(f, id=k, marks=[pytest.mark.max] * (k == "max")) for k, f in RUNNERS.items()],
)
