"""A stored module from PyTorch keeps loading. This needs no PyTorch."""

import pickle
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

from nabla.errors import FormatError
from nabla.interop.torch import module

FILE = Path(__file__).parents[1] / "data" / "from_torch_v1.pickle"


def test_format_1_gives_what_pytorch_gave():
    model, ids, expected = pickle.loads(FILE.read_bytes())
    assert_allclose(model(ids).detach(), expected, atol=1e-5)
    assert model.head.weight is model.embed.weight and not model.layers[4].bias.requires_grad
    assert (model.train()(ids) != expected).any()


def test_another_version_is_refused(monkeypatch):
    model = pickle.loads(FILE.read_bytes())[0]
    with monkeypatch.context() as patch:
        patch.setattr(module, "VERSION", 2)
        stored = pickle.dumps(model)
    with pytest.raises(FormatError, match="stored in format 2"):
        pickle.loads(stored)
