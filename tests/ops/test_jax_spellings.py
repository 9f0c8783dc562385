"""What JAX's array functions take beyond NumPy's, and the names of the array API standard."""

from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nabla as nb
import nabla.numpy as xp


def test_every_name_of_the_array_api_standard():
    names = (Path(__file__).parents[1] / "data/array_api_2024.txt").read_text().split()
    assert attrgetter(*names)(xp)  # which raises for a name that is missing
    assert {*np.fft.__all__} == {*xp.fft.__all__}


def test_the_preferred_element_type_holds_the_sum():
    x = xp.full(4, 100, "int8")
    for product in xp.dot, xp.matmul, lambda *xs, **options: xp.einsum("i,i", *xs, **options):
        out = product(x, x, precision="highest", preferred_element_type=xp.int32)
        assert (out.dtype, out.item()) == (xp.int32, 40000)
    x = xp.asarray([256, 1], "bfloat16")
    assert xp.dot(x, x, preferred_element_type="float32").item() == 65537


def test_updates_take_hints():
    x, hints = xp.asarray([-2.0, 3.0]), {"unique_indices": True, "indices_are_sorted": True}
    assert x.at[0].set(1, **hints).at[1].mul(2, **hints).at[:].get(**hints).tolist() == [1, 6]
    assert xp.segment_sum(x, [0, 0], 1, indices_are_sorted=True).tolist() == [1]
    slope = nb.grad(lambda y: x.at[1].power(y).sum())(2.0)
    assert slope.item() == pytest.approx(9 * np.log(3))


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_unique_with_a_size(axis):
    x = np.array([[3, 1, 3], [0, 2, 0], [3, 1, 3]])
    expected = np.unique(x, True, True, True, axis)
    size = len(expected[1])
    sized = nb.compile(lambda x: xp.unique(x, True, True, True, axis, size=size), fullgraph=True)
    for found, wanted in zip(sized(x), expected, strict=True):
        assert_array_equal(found, wanted)


def test_sizes_cut_and_fill():
    x = xp.asarray([5.0, np.nan, 2, 5, np.nan])
    assert_array_equal(xp.unique(x, size=5), [2, 5, np.nan, 2, 2])
    assert_array_equal(xp.unique(x, size=5, fill_value=-1, equal_nan=False)[3:], [np.nan, -1])
    assert [v.tolist() for v in xp.unique(x, return_counts=True, size=1)] == [[2], [1]]
    assert nb.jit(lambda x: xp.where(x > 3, size=3, fill_value=9))(x)[0].tolist() == [0, 3, 9]
    assert xp.nanargmax([[np.nan, -np.inf], [np.nan, np.nan]], 1).tolist() == [1, -1]


def test_log1p_is_accurate_near_zero():
    assert_allclose(xp.log1p(np.array(1e-12 + 1e-12j)).real, 1e-12, 1e-10)


BAD = {
    "xp.fft.fft(x, 0)": "at least one point",
    "xp.fft.irfft(x[:1])": "at least one point",
    "xp.fft.fft(x, norm='unit')": "norm must be",
    "xp.fft.fftn(x, (2, 2), (0,))": "one size for each",
    "xp.fft.fft2(x)": "out of range",
    "xp.linalg.eig(x[None])": "eig: expected matrices",
    "xp.linalg.multi_dot([x[None], x[None]])": "matrices that chain",
    "xp.where(x > 0, x, x, size=2)": "condition alone",
    "xp.unique(x, fill_value=0)": "needs a size",
    "xp.histogram(x, x[::-1])": "must increase",
    "xp.histogram(x / 0)": "must be finite",
    "xp.gradient(x, x[:2])": "do not fit 3 points",
    "xp.polyfit(x, x[:2], 1)": "polyfit: takes x",
    "xp.ravel_multi_index((1, 3), (2, 3))": "coordinate 3 is outside axis 1",
    "xp.lexsort([x, x[:2]])": "one shape",
    "xp.vectorize(xp.dot, signature='(n),(n)->()')(x, x[:2])": "argument 1 has the core shape",
    "xp.vectorize(lambda v: x)(x)": "a result has the core shape",
    "xp.piecewise(x, [x > 0], [1, 2, 3])": "1 conditions",
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input(case):
    with pytest.raises(ValueError, match=BAD[case]):
        eval(case, {"xp": xp, "x": xp.arange(3.0)})


@pytest.mark.peers
def test_complex_normals_are_jax_s():
    import jax

    expected = jax.random.normal(jax.random.key(3), (5,), "complex64")
    assert_allclose(nb.random.normal(nb.random.key(3), (5,), "complex64"), expected, 1e-5)
