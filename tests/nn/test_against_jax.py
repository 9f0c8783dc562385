"""The names that `nn` borrows from `jax.nn` give JAX's values and gradients."""

import jax
import numpy as np
import pytest
from jax_reference import from_jax
from numpy.testing import assert_allclose

import nabla as nb
from nabla import nn

# It includes each point at which one of them has a kink.
X = np.array([[-7, -3, -1.5, -1, -0.5, 0], [0.25, 1, 2, 3, 6, 8]])
MASK = np.array([True, False, True, True, True, False])
CALLS = {
    name: lambda f, x: f(x)
    for name in """celu elu gelu glu hard_sigmoid hard_silu hard_swish hard_tanh identity
        leaky_relu log_sigmoid log_softmax logmeanexp logsumexp mish relu relu6 selu sigmoid silu
        soft_sign softmax softplus sparse_plus sparse_sigmoid squareplus standardize swish
        tanh""".split()
} | {
    "celu alpha": lambda f, x: f(x, 0.5),
    "elu alpha": lambda f, x: f(x, alpha=0.5),
    "gelu exact": lambda f, x: f(x, approximate=False),
    "glu axis": lambda f, x: f(x, 0),
    "leaky_relu slope": lambda f, x: f(x, 0.3),
    "log1mexp": lambda f, x: f(x * x + 0.1),
    "logmeanexp where": lambda f, x: f(x, 1, MASK, True),
    "logsumexp sign": lambda f, x: sum(f(x, 1, -x, True, True, MASK)),
    "one_hot": lambda f, x: f(np.array([1, 7]), 6) * x,
    "softmax where": lambda f, x: f(x, (0, 1), MASK),
    "squareplus b": lambda f, x: f(x, 0.5),
    "standardize where": lambda f, x: f(x, epsilon=0.5, where=MASK),
    "standardize given": lambda f, x: f(x, mean=1.0, variance=3.0),
}


def test_activations():
    names = {name for name in CALLS if hasattr(jax.nn, name.split()[0])}  # an older JAX has fewer

    def results(lib, x):
        def both(name):
            f = lambda x: CALLS[name](getattr(lib.nn, name.split()[0]), x)
            return f(x), lib.grad(lambda x: (f(x) * (f(x) + 1)).sum())(x)

        return {name: both(name) for name in names}

    expected = from_jax(lambda x: results(jax, x), X)
    mapped = nb.compile(nb.vmap(lambda x: results(nb, x)))(X[None])
    for found in results(nb, nb.asarray(X)), nb.tree_map(lambda x: x[0], mapped):
        for name in names:
            for a, b in zip(found[name], expected[name]):
                assert_allclose(a, b, rtol=1e-9, atol=1e-12, err_msg=name)


INITIALIZERS = {
    name: lambda make: make()
    for name in set(nn.initializers.__all__) - {"Initializer", "zeros", "ones"}
} | {
    "zeros": lambda init: init,
    "ones": lambda init: init,
    "constant": lambda make: make(np.arange(4.0)),
    "variance_scaling": lambda make: make(0.5, "fan_out", "normal", (0, 1), 2),
    "variance_scaling batch": lambda make: make(3, "fan_geo_avg", "uniform", batch_axis=0),
    "truncated_normal bounds": lambda make: make(0.5, lower=-1.0, upper=3.0),
    "orthogonal wide": lambda make: make(2.0, column_axis=0),
}


def test_initializers():
    def draws(lib, key):
        made = {k: f(getattr(lib.nn.initializers, k.split()[0])) for k, f in INITIALIZERS.items()}
        return {name: init(key, (13, 3, 4)) for name, init in made.items()}

    expected = from_jax(lambda: draws(jax, jax.random.key(3)), x64=False)
    key = nb.random.key(3)
    for found in draws(nb, key), nb.compile(lambda key: draws(nb, key))(key):
        for name, x in found.items():
            assert_allclose(np.asarray(x), expected[name], 1e-4, 1e-6, err_msg=name, strict=True)
    assert nn.initializers.he_normal(dtype="float16")(key, (2, 2)).dtype == nb.float16
    assert nn.initializers.orthogonal()(key, (2, 2), nb.bfloat16).dtype == nb.bfloat16


@pytest.mark.parametrize("name", ["he_normal", "orthogonal", "delta_orthogonal"])
def test_an_initializer_refuses_a_vector(name):
    with pytest.raises(ValueError, match=r"shape.* \(3,\)"):
        getattr(nn.initializers, name)()(nb.random.key(0), (3,))


@pytest.mark.parametrize("batch", [(2,), ()])
@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0.3, "is_causal": True, "implementation": "xla"},
        {"bias": X[:1, None, None, :], "mask": MASK, "local_window_size": (2, 1)},
        {"query_seq_lengths": [4, 5], "key_value_seq_lengths": [3, 6], "local_window_size": 2},
    ],
)
def test_dot_product_attention(batch, options):
    if "query_seq_lengths" in options and jax.__version_info__ < (0, 7):
        pytest.skip("the last JAX for Python 3.10 gives NaN for a query that sees no key")
    rng = np.random.default_rng(0)
    operands = [rng.normal(size=(*batch, n, heads, 3)) for n, heads in [(5, 4), (6, 2), (6, 2)]]
    lengths = lambda x: np.int32(x if batch else x[:1])
    options = {k: lengths(x) if type(x) is list else x for k, x in options.items()}

    def results(lib, *qkv):
        f = lambda *qkv: lib.nn.dot_product_attention(*qkv, **options)
        return f(*qkv), *lib.grad(lambda *qkv: (f(*qkv) ** 2).sum(), (0, 1, 2))(*qkv)

    expected = from_jax(lambda *qkv: results(jax, *qkv), *operands)
    for found in results(nb, *operands), nb.compile(lambda *qkv: results(nb, *qkv))(*operands):
        for a, b in zip(found, expected, strict=True):
            assert_allclose(a, b, atol=1e-5)  # JAX's softmax is float32
