"""The errors that meet habits from JAX and PyTorch."""

import importlib
import re

import pytest

import nabla as nb
from nabla import hints


@pytest.mark.parametrize(
    "code, message",
    [
        ("nb.lax.approx_max_k", "no attribute 'approx_max_k'; use nb.lax.top_k"),
        ("nb.numpy.c_", "no attribute 'c_'; use column_stack"),
        ("exec('from nabla.numpy import hanning')", r"; use nb.asarray\(numpy.hanning"),
        ("nb.nn.init", "; use nn.initializers$"),
        ("exec('from nabla import pmap')", "cannot import name 'pmap' from 'nabla'; use nb.shard"),
        ("exec('from nabla.nn import Flatten')", "; use x.flatten"),
        ("nb.nn.nothing", "^module 'nabla.nn' has no attribute 'nothing'$"),
        ("nb.zeros(2, 3)", "give the shape as one tuple"),
        ("nb.ones(2).sum(dim=0)", "axis= and keepdims="),
        ("nb.mean(nb.ones(2), keepdim=True)", "axis= and keepdims="),
    ],
)
def test_the_error_says_what_to_write(code, message):
    with pytest.raises((AttributeError, ImportError, TypeError), match=message):
        eval(code)


def test_hints_lead_from_missing_names_to_real_ones():
    for module, table in hints._INSTEAD.items():
        for names, advice in table.items():
            for name in names.split():
                assert not hasattr(importlib.import_module(module), name)
                for path in re.findall(r"\b(?:nb|nn)(?:\.\w+)+", advice.format(name)):
                    assert eval(path, {"nb": nb, "nn": nb.nn}) is not None
