"""Random numbers: explicit keys against JAX, the hidden stream, and the seeded functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_reference import from_jax

import nabla as nb

WEIGHTS = np.array([0.1, 0, 0.4, 0.2, 0.3, 0], np.float32)
TABLE = np.arange(24, dtype=np.float32).reshape(2, 4, 3) / 7

# Each takes `nb.random` or `jax.random`, and a key.
EXACT = {
    "key": lambda r, k: k,
    "negative seed": lambda r, k: r.PRNGKey(-5),
    "split": lambda r, k: r.split(k, (2, 3)),
    "fold_in": lambda r, k: r.fold_in(k, 2**31 + 5),
    "bits": lambda r, k: r.bits(k, (5,), "uint8"),
    "uniform": lambda r, k: r.uniform(k, (3, 50)),
    "uniform scalar": lambda r, k: r.uniform(k),
    "uniform float16": lambda r, k: r.uniform(k, (50,), "float16"),
    "uniform bfloat16": lambda r, k: r.uniform(k, (50,), jnp.bfloat16),
    "bernoulli": lambda r, k: r.bernoulli(k, WEIGHTS, (9, 6)),
    "randint": lambda r, k: r.randint(k, (40, 2), -3, np.array([10, 100_000], np.int32)),
    "randint empty range": lambda r, k: r.randint(k, (4,), 3, 3),
    "randint uint8": lambda r, k: r.randint(k, (50,), 0, 256, "uint8"),
    "permutation in two rounds": lambda r, k: r.permutation(k, 2000),
    "permutation of rows": lambda r, k: r.permutation(k, TABLE, axis=1),
    "permutation independent": lambda r, k: r.permutation(k, TABLE, 1, independent=True),
    "categorical": lambda r, k: r.categorical(k, TABLE, axis=1, shape=(5, 2, 3)),
    "choice": lambda r, k: r.choice(k, TABLE, (2, 5), axis=1),
    "choice distinct": lambda r, k: r.choice(k, 9, (4,), replace=False),
    "choice weighted": lambda r, k: r.choice(k, 6, (99,), p=WEIGHTS),
    "choice weighted distinct": lambda r, k: r.choice(k, 6, (3,), False, WEIGHTS),
}
TO_ROUNDING = {
    "uniform bounds": lambda r, k: r.uniform(k, (4, 6), minval=WEIGHTS, maxval=3.0),
    "normal": lambda r, k: r.normal(k, (1000,)),
    "truncated_normal": lambda r, k: r.truncated_normal(k, -1.0, WEIGHTS, (9, 6)),
    "gumbel": lambda r, k: r.gumbel(k, (99,)),
    "exponential": lambda r, k: r.exponential(k, (99,)),
}
DRAWS = EXACT | TO_ROUNDING


def draw_all(r, key):
    return {name: draw(r, key) for name, draw in DRAWS.items()}


@pytest.fixture(scope="module")
def expected():
    return from_jax(lambda seed: draw_all(jax.random, jax.random.PRNGKey(seed)), 42, x64=False)


def assert_same_draw(name, found, expected):
    assert found.shape == expected.shape
    if name in EXACT:
        np.testing.assert_array_equal(np.asarray(found), expected, err_msg=name)
    else:
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("name", DRAWS)
def test_draws_match_jax(name, expected):
    assert_same_draw(name, DRAWS[name](nb.random, nb.random.key(42)), expected[name])


def test_64_bit_draws_match_jax():
    def draws(r):
        k = r.PRNGKey(2**40 + 3)
        big = r.randint(k, (9,), -5, 2**50, "int64")
        return k, big, r.uniform(k, (9,), "float64"), r.normal(k, (9,), "float64")

    for found, wanted in zip(draws(nb.random), from_jax(lambda: draws(jax.random))):
        assert found.dtype == wanted.dtype
        np.testing.assert_allclose(found, np.asarray(wanted), rtol=1e-12)


def test_vmap_over_keys_is_a_loop():
    keys = nb.random.split(nb.random.key(1), 3)
    batched = nb.vmap(lambda k: draw_all(nb.random, k))(keys)
    for name, value in draw_all(nb.random, keys[2]).items():
        np.testing.assert_array_equal(np.asarray(batched[name][2]), np.asarray(value), name)


def test_compiled_draws_take_the_seed_at_run_time(expected):
    draw = nb.compile(lambda seed: draw_all(nb.random, nb.random.key(seed)), backend="numpy")
    draw(0)
    for name, value in draw(42).items():
        assert_same_draw(name, value, expected[name])
    assert draw.stats.misses == 1


def test_a_draw_is_differentiable_in_its_parameters():
    key = nb.random.key(3)
    slope = nb.grad(lambda top: nb.random.uniform(key, (5,), maxval=top).sum())(2.0)
    np.testing.assert_allclose(slope, nb.random.uniform(key, (5,)).sum(), rtol=1e-6)


def test_randint_covers_a_whole_dtype():
    x = np.asarray(nb.random.randint(nb.random.key(0), (2000,), -(2**31), 2**31))
    assert x.min() < -2e9 and x.max() > 2e9


def test_rare_events_keep_their_odds_in_bfloat16():
    hits = nb.random.bernoulli(nb.random.key(0), nb.asarray(0.001, "bfloat16"), (100_000,))
    assert 70 < hits.sum() < 130


def test_a_draw_does_not_depend_on_how_many_are_made():
    """The hash takes one path for a few elements, and goes block by block for many."""
    key = nb.random.key(5)
    many = np.asarray(nb.random.bits(key, (7, 10_001)))
    np.testing.assert_array_equal(
        many, from_jax(lambda: jax.random.bits(jax.random.key(5), many.shape, "uint32"))
    )
    assert nb.random.bits(key, (3,)).tolist() == many[0, :3].tolist()


def test_the_stream_restarts_and_resumes():
    nb.seed(7)
    first, state, second = nb.normal((4,)), nb.random.get_state(), nb.uniform((4,))
    assert nb.uniform((4,)).tolist() != second.tolist()
    nb.random.set_state(state)
    assert nb.uniform((4,)).tolist() == second.tolist()
    nb.seed(7)
    assert nb.gaussian((4,)).tolist() == first.tolist()


def test_draws_take_the_default_dtype():
    with nb.default_dtype("float64"):
        draws = nb.uniform(), nb.randn(()), nb.random.normal(nb.random.key(0))
    assert [x.dtype for x in draws] == [np.float64] * 3


def test_keyless_draws_have_the_moments_asked_for():
    nb.seed(0)
    x, u = np.asarray(nb.normal((20_000,), 3.0, 2.0)), np.asarray(nb.uniform((20_000,), -1, 3))
    np.testing.assert_allclose([x.mean(), x.std(), u.mean(), u.var()], [3, 2, 1, 4 / 3], atol=0.05)
    assert u.min() >= -1 and u.max() < 3


def test_compiled_keyless_draws_are_fresh_and_equal_eager_ones():
    noise = lambda: nb.uniform((3,)) + nb.normal((3,))
    nb.seed(1)
    eager = [noise().tolist() for _ in range(3)]
    nb.seed(1)
    compiled = nb.compile(noise, backend="numpy")
    np.testing.assert_allclose([compiled().tolist() for _ in range(3)], eager, rtol=1e-6)
    assert eager[0] != eager[1]


def test_lanes_of_vmap_draw_apart_but_columns_of_a_jacobian_together():
    assert len(set(nb.vmap(lambda x: x + nb.uniform())(nb.zeros(5)).tolist())) == 5
    jacobian = np.asarray(nb.jacfwd(lambda x: x.sum() * nb.uniform((3,)))(nb.ones(2)))
    np.testing.assert_array_equal(jacobian[:, 0], jacobian[:, 1])


@pytest.mark.parametrize(
    "name, law, a, b",
    [
        ("rand", "uniform", 0, 1),
        ("randn", "normal", 0, 1),
        ("he_normal", "normal", 0, (2 / 3) ** 0.5),
        ("he_uniform", "uniform", -(2**0.5), 2**0.5),
        ("lecun_normal", "normal", 0, (1 / 3) ** 0.5),
        ("lecun_uniform", "uniform", -1, 1),
        ("xavier_normal", "normal", 0, 0.5),
        ("xavier_uniform", "uniform", -(0.75**0.5), 0.75**0.5),
        ("glorot_uniform", "uniform", -(0.75**0.5), 0.75**0.5),
    ],
)
def test_seeded_functions_give_numpys_values(name, law, a, b):
    before = np.random.get_state()[1].copy()
    expected = getattr(np.random.RandomState(9), law)(a, b, (2, 3, 5)).astype(np.float32)
    np.testing.assert_array_equal(getattr(nb, name)((2, 3, 5), seed=9), expected, strict=True)
    np.testing.assert_array_equal(np.random.get_state()[1], before)


def test_seeded_functions_follow_a_template():
    template = np.zeros((2, 3))
    state = np.random.RandomState
    np.testing.assert_array_equal(nb.rand_like(template, 1, 2), state(0).uniform(1, 2, (2, 3)))
    np.testing.assert_array_equal(nb.randn_like(template, seed=4), state(4).normal(size=(2, 3)))


@pytest.mark.parametrize(
    "call, error, text",
    [
        (lambda k: nb.random.normal((3,)), TypeError, "normal: the first argument must be a key"),
        (lambda k: nb.random.normal(nb.random.split(k)), ValueError, "takes one key"),
        (lambda k: nb.random.key(1.5), TypeError, "key: expected one integer, but got float"),
        (lambda k: nb.random.key(2**70), ValueError, "64-bit"),
        (lambda k: nb.random.uniform(k, (2,), "int32"), TypeError, "must be a float"),
        (lambda k: nb.random.bernoulli(k, WEIGHTS, ()), ValueError, "do not fit"),
        (lambda k: nb.random.randint(k, (), 0, 2**40), ValueError, "1099511627776 is out of"),
        (lambda k: nb.random.choice(k, 3, (4,), False), ValueError, "4 samples from 3"),
        (lambda k: nb.random.set_state([1, 2]), ValueError, "get_state"),
        (lambda k: nb.grad(lambda x: nb.seed(0) or x)(1.0), RuntimeError, "nb.seed cannot be"),
        (lambda k: nb.he_normal((3,)), ValueError, r"he_normal: needs a shape"),
    ],
)
def test_mistakes_are_named(call, error, text):
    with pytest.raises(error, match=text):
        call(nb.random.key(0))


@pytest.mark.parametrize("draw", [nb.uniform, nb.normal])
def test_a_shape_in_last_place_is_refused(draw):
    with pytest.raises(TypeError, match="shape comes first"):
        draw(0, 1, (2,))
