"""What the table cannot hold: errors, collectives, 16-bit floats and dynamic sizes."""

import jax
import numpy as np
import pytest
from jax_reference import from_jax as in_jax
from lax_table import SMOOTH, function, inputs

import nabla as nb
from nabla import lax

X, ROWS = nb.ones((3, 4)), nb.asarray([[0], [1]])


@pytest.mark.parametrize(
    "code, message",
    [
        ("dynamic_slice(X, (0,), (1, 1))", "needs 2 scalar start indices"),
        ("dynamic_slice(X, (0, 0), (4, 1))", r"shape \(4, 1\) does not fit into \(3, 4\)"),
        ("dynamic_update_slice(X, X, (0.0, 0))", "indices must be integers"),
        ("gather(X, ROWS, ((1,), (0,), (0,), (), ()), (2, 4))", "windows of .* do not fit"),
        ("gather(X, ROWS, ((1,), (0,), (0,), (), ()), (1, 4), mode='wrap')", "mode must be"),
        ("scatter(X, ROWS, X, ((1,), (0,), (0,), (), ()))", r"must have shape \(2, 4\)"),
        ("slice(X, (0, 0), (4, 4))", "is not inside the shape"),
        ("index_in_dim(X, 3)", "3 is out of range"),
        ("pad(X, 0, [(0, 0, 0), (-3, -2, 0)])", "crops more than all"),
        ("pad(X, 0, [(1, 1), (1, 1)])", "must be 3 integer"),
        ("select(X[0] > 0, X, X)", "nb.where broadcasts"),
        ("select_n(True, X, X, X)", "bool cannot choose among 3"),
        ("broadcast_in_dim(X, (3, 5), (0, 1))", "does not fit the axes"),
        ("dot_general(X, X, (((0,), (1,)), ((), ())))", "differ in size"),
        ("conv(X[None], X[None], (1, 1), 'SAME')", "window_strides must be 1 integer"),
        ("conv(X[None], X[None], (1,), 'FULL')", "padding must be"),
        ("conv(X[None], X[None, :2], (1,), 'SAME')", "do not fit 1 feature group"),
        ("conv_general_dilated(X[None], X[None], (1,), 'SAME', (2,))", "padding as pairs"),
        ("conv_dimension_numbers((1, 2, 3), (1, 2, 3), ('NWC', 'HIO', 'NWC'))", "do not fit"),
        ("reduce_window(X, 0.0, add, (2,))", "window_dimensions must be 2"),
        ("reduce(X, X, add, (0,))", "scalar initial values"),
        ("sort((X, X), num_keys=3)", "num_keys=3"),
        ("associative_scan(add, (X, X.T))", r"one size, but has .*elems\[1\]': 4"),
        ("associative_scan(lambda a, b: a.sum(), X)", r"the result should be f32\[1,4\]"),
        ("map(sin, X, batch_size=-1)", "cannot be negative"),
        ("cond(True, sin, cos, X, operand=X)", "but not both"),
        ("polygamma(0.5, X)", "one whole number"),
        ("bitcast_convert_type(X, 'float64')", "a last axis of 2"),
    ],
)
def test_errors(code, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        eval(code, vars(lax) | {"X": X, "ROWS": ROWS})


def test_a_name_that_is_left_out_says_what_to_use():
    with pytest.raises(ImportError, match="use nb.lax.top_k"):
        from nabla.lax import approx_max_k  # noqa: F401


@pytest.mark.peers
def test_collectives_and_helpers_are_jaxs():
    def everything(lax, x):
        sums = [f(x, "i") for f in (lax.psum, lax.pmean, lax.pmax, lax.pmin, lax.all_gather)]
        moved = lax.pshuffle(x, "i", [2, 0, 1]), lax.ppermute(x, "i", [(0, 1), (1, 2), (2, 0)])
        swapped = lax.pswapaxes(x, "i", 0), lax.all_to_all(x, "i", 0, 1), lax.psum_scatter(x, "i")
        return *sums, *moved, *swapped, lax.axis_index("i") * lax.axis_size("i")

    x = np.random.default_rng(0).normal(size=(3, 3, 2)).astype("float32")
    expected = in_jax(jax.vmap(lambda x: everything(jax.lax, x), axis_name="i"), x, x64=False)
    for a, b in zip(nb.vmap(lambda x: everything(lax, x), axis_name="i")(x), expected, strict=True):
        np.testing.assert_allclose(a, b, 1e-6, strict=True)
    for code in (
        "padtype_to_pads((5, 6), (2, 4), (1, 3), 'SAME_LOWER')",
        "conv_dimension_numbers((1,) * 4, (1,) * 4, ('NHWC', 'OWHI', 'CHNW'))",
        "broadcast_shapes((3, 1), (4,)), dtype(1.0), dtype(True)",
    ):
        assert eval(code, dict(vars(lax))) == eval(code, dict(vars(jax.lax)))


@pytest.mark.parametrize("size", [2, 9])
def test_a_tied_pooling_window_gives_the_slope_to_its_first(size):
    pooled = lambda x: lax.reduce_window(x, -np.inf, lax.max, (size,), (size,)).sum()
    assert nb.flatnonzero(nb.grad(pooled)(nb.ones(2 * size))).tolist() == [0, size]


def test_bfloat16_stays_bfloat16():
    values = nb.tree_map(nb.asarray, inputs(0))
    narrow = {k: x.astype("bfloat16") if x.dtype.kind == "f" else x for k, x in values.items()}
    for case in (c for c in SMOOTH if "lax.complex" not in c):  # which has no 16-bit form
        dtypes = [[x.dtype for x in function(case, lax)(v)] for v in (values, narrow)]
        assert [nb.bfloat16 if d == nb.float64 else d for d in dtypes[0]] == dtypes[1], case
    assert lax.dot(narrow["v"], narrow["v"], preferred_element_type="float32").dtype == nb.float32


def test_a_dynamic_batch_needs_one_trace():
    def f(x):
        y = lax.conv(x, nb.ones((2, 3, 2)), (1,), "SAME")
        y = lax.reduce_window(y, -np.inf, lax.max, (1, 1, 2), (1, 1, 2))
        return lax.cummax(lax.dynamic_slice_in_dim(y, 1, 2, axis=2), 2)

    compiled = nb.compile(f, dynamic_dims={0: {0: "n"}}, fullgraph=True)
    for n in 4, 5:
        x = nb.random.normal(nb.random.key(n), (n, 3, 8))
        nb.testing.assert_allclose(compiled(x), f(x), atol=1e-6)
    assert compiled.stats.misses == 1


def test_complex_values_are_reduced():
    z = nb.asarray([1j, 2, 3 + 1j])
    assert lax.reduce_window(z, 0j, lax.add, (2,)).tolist() == [2 + 1j, 5 + 1j]
    assert lax.reduce(z, 2j, lax.mul, (0,)).item() == -12 - 4j
    with pytest.raises(TypeError, match="cannot read the bits of complex64"):
        lax.bitcast_convert_type(z, "float32")


def test_fft_is_numpys_along_the_last_axes():
    x = np.arange(30.0).reshape(2, 3, 5) ** 2
    for forward, back, wanted in ("fft", "IFFT", np.fft.fft2), ("rfft", "irfft", np.fft.rfft2):
        spectrum = lax.fft(x, forward, (3, 5))
        np.testing.assert_allclose(spectrum, wanted(x), atol=1e-9)
        np.testing.assert_allclose(lax.fft(spectrum, back, (3, 5)), x, atol=1e-9)
    assert lax.fft(x, lax.FftType.RFFT, (5,)).shape == (2, 3, 3)
    with pytest.raises(ValueError, match="fft_type must be one of"):
        lax.fft(x, "dct", (5,))
