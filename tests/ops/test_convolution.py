"""Convolution and pooling, against loops over the kernel and against JAX."""

import jax
import numpy as np
import pytest
from jax_reference import from_jax

import nabla as nb


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) for shape in shapes]


# The options of `nb.conv2d`, and the same padding as JAX spells it.
OPTIONS = [
    ({}, "VALID"),
    ({"padding": 1, "stride": 2}, [(1, 1), (1, 1)]),
    ({"padding": (2, 0), "dilation": (2, 1)}, [(2, 2), (0, 0)]),
    ({"padding": (0, 4, -1, 2), "stride": (3, 1), "groups": 2}, [(0, 4), (-1, 2)]),
    ({"padding": ((1, 0), (0, 1)), "groups": 4}, [(1, 0), (0, 1)]),
    ({"padding": "same", "stride": (2, 3), "dilation": (1, 2)}, "SAME"),
]


def jax_conv(x, w, padding, options):
    pair = lambda name: tuple(np.broadcast_to(options.get(name, 1), 2).tolist())
    layouts, groups = ("NHWC", "HWIO", "NHWC"), options.get("groups", 1)
    return jax.lax.conv_general_dilated(
        x, w, pair("stride"), padding, None, pair("dilation"), layouts, groups
    )


@pytest.mark.parametrize("options, padding", OPTIONS)
def test_conv2d_and_its_per_example_gradients_match_jax(options, padding):
    x, w, b = normal((2, 7, 6, 4), (3, 2, 4 // options.get("groups", 1), 8), (8,))

    def results(lib, conv):
        loss = lambda w, x: (conv(x, w) ** 2).sum()
        return conv(x, w), *lib.vmap(lib.grad(loss, (0, 1)), (None, 0))(w, x[:, None])

    expected = from_jax(lambda: results(jax, lambda x, w: jax_conv(x, w, padding, options) + b))
    for found, wanted in zip(
        results(nb, lambda x, w: nb.conv2d(x, w, bias=b, **options)), expected
    ):
        np.testing.assert_allclose(np.asarray(found), wanted, rtol=1e-10, atol=1e-10, strict=True)


@pytest.mark.parametrize("options", [o for o, _ in OPTIONS] + [{"padding": "SAME", "stride": 4}])
def test_the_transposed_convolution_is_the_transpose(options):
    x, w = normal((2, 12, 12, 4), (3, 2, 4 // options.get("groups", 1), 8))
    y, pull_back = nb.vjp(lambda x: nb.conv2d(x, w, **options), x)
    short = nb.conv2d_transpose(y, w, **options).shape
    extra = (12 - short[1], 12 - short[2])
    assert extra == (0, 0) or not isinstance(options["padding"], str)
    found = nb.conv2d_transpose(y, w, output_paddings=extra, **options)
    np.testing.assert_allclose(found, pull_back(y)[0], atol=1e-10)


def test_one_dimension_matches_numpy():
    x, w = normal((9,), (3,))
    signal, kernel = x[:, None], w[:, None, None]
    np.testing.assert_allclose(nb.conv1d(signal, kernel)[:, 0], np.correlate(x, w))
    full = nb.conv1d(signal, kernel, padding=(2, 2), stride=2)
    np.testing.assert_allclose(full[:, 0], np.correlate(x, w, "full")[::2])
    np.testing.assert_allclose(nb.conv1d_transpose(signal, kernel)[:, 0], np.convolve(x, w))
    np.testing.assert_allclose(nb.max_pool1d(signal, kernel_size=3)[:, 0], x.reshape(3, 3).max(1))
    np.testing.assert_allclose(nb.avg_pool1d(signal, kernel_size=3)[:, 0], x.reshape(3, 3).mean(1))


@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize("pool, fill, reduce", [("max", -np.inf, np.max), ("avg", 0, np.mean)])
def test_pooling_matches_a_loop(pool, fill, reduce, dtype):
    x = (normal((2, 6, 7, 3))[0] * 9 - 50).astype(dtype)
    padded = np.pad(x.astype(float), [(0, 0), (1, 0), (1, 1), (0, 0)], constant_values=fill)
    expected = np.empty((2, 3, 3, 3))
    for i, j in np.ndindex(3, 3):
        expected[:, i, j] = reduce(padded[:, 2 * i : 2 * i + 2, 3 * j : 3 * j + 3 : 2], (1, 2))
    options = {"kernel_size": 2, "stride": (2, 3), "padding": (1, 0, 1, 1), "dilation": (1, 2)}
    np.testing.assert_allclose(getattr(nb, f"{pool}_pool2d")(x, **options), expected, rtol=1e-6)


def test_max_pooling_sends_the_gradient_to_the_winners():
    x = np.array([[-3.0], [-1], [-2], [-2], [-5]])
    slope = nb.grad(lambda x: nb.max_pool1d(x, kernel_size=2, stride=1, padding=1).sum())(x)
    assert slope[:, 0].tolist() == [1, 2, 0.5, 1.5, 1]


def test_an_empty_batch_gives_an_empty_result():
    assert nb.conv2d(nb.zeros((0, 5, 5, 2)), nb.ones((3, 3, 2, 4))).shape == (0, 3, 3, 4)


@pytest.mark.parametrize(
    "x, w, options, text",
    [
        ((1, 3, 8, 8), (3, 3, 3, 4), {}, r"\(1, 3, 8, 8\).*channels come last"),
        ((1, 2, 2, 1), (3, 3, 1, 1), {}, "does not fit"),
        ((8, 8), (3, 3, 1, 1), {}, "height, width, channels"),
        ((8, 8, 1), (3, 3), {}, "the filter must have"),
        ((8, 8, 1), (3, 3, 1, 2), {"stride": 0}, "stride must be"),
        ((8, 8, 1), (3, 3, 1, 2), {"padding": (1, 2, 3)}, "padding must be"),
        ((8, 8, 1), (3, 3, 1, 2), {"padding": -5}, "crops more"),
        ((8, 8, 1), (3, 3, 1, 2), {"bias": np.ones(3)}, r"bias must have shape \(2,\)"),
        ((8, 8, 1), (3, 3, 1, 2), {"input_layout": "NCHW"}, "only input_layout is NHWC"),
    ],
)
def test_mistakes_are_named(x, w, options, text):
    with pytest.raises(ValueError, match=f"conv2d: .*{text}"):
        nb.conv2d(nb.ones(x), nb.ones(w), **options)
