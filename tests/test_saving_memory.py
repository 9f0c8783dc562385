"""Saving and loading weights hold at most one more copy of them."""

import tracemalloc

import numpy as np
import pytest

import nabla as nb

WEIGHTS = np.random.default_rng(0).standard_normal((1001, 1000), np.float32)
FORMS = {  # each with how many copies it needs to be written, and to be exported
    "tensor": (lambda: nb.asarray(WEIGHTS), 0, 0),
    "array": (lambda: WEIGHTS, 0, 1),  # which the user could change after the export
    "transposed": (lambda: nb.asarray(WEIGHTS.T.copy()).T, 1, 1),
}


def copies(action):
    """Its result, and its peak of memory in units of the weights."""
    action()  # which imports what it needs
    tracemalloc.start()
    result = action()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return result, round(peak / WEIGHTS.nbytes)


@pytest.mark.parametrize("form", FORMS)
def test_a_checkpoint(form, tmp_path):
    make, needed, _ = FORMS[form]
    tree, path = {"w": make()}, tmp_path / "w.safetensors"
    assert copies(lambda: nb.save_checkpoint(path, tree))[1] <= needed
    for like in None, tree:
        loaded, count = copies(lambda like=like: nb.load_checkpoint(path, like))
        np.testing.assert_array_equal(loaded["w"], WEIGHTS)
        assert count <= 1


@pytest.mark.parametrize("form", FORMS)
def test_an_export(form, tmp_path):
    make, _, needed = FORMS[form]
    w, x, path = make(), nb.ones(1001), tmp_path / "f.nabla"
    assert copies(lambda: nb.export(lambda x: x @ w, x).save(path))[1] <= needed
    loaded, count = copies(lambda: nb.load(path))
    np.testing.assert_allclose(loaded(x), WEIGHTS.sum(0), atol=1e-3)
    assert count <= 1


def test_an_export_keeps_the_values_that_it_saw(tmp_path):
    tensor, array = nb.ones(3), np.ones(3, np.float32)
    exported = nb.export(lambda x: x + tensor + array, nb.zeros(3))
    tensor[0], array[1] = 5, 5
    exported.save(tmp_path / "f.nabla")
    for function in exported, nb.load(tmp_path / "f.nabla"):
        assert function(nb.zeros(3)).tolist() == [2, 2, 2]
