"""`from_jax` on functions that need only JAX."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax_reference import converts
from jax_reference import from_jax as in_jax

import nabla as nb
from nabla.interop.jax.table import RULES

pytestmark = converts
X = np.random.default_rng(0).normal(size=(4, 4))
SINGLE = X.astype("float32")


def assert_same(actual, expected, tolerance=1e-9):
    for a, b in zip(nb.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert isinstance(a, nb.Tensor) and (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, *[tolerance * (a.dtype.kind == "f")] * 2)


@jax.custom_jvp
def doubled_slope(x, n):
    return jnp.sin(x) * n


doubled_slope.defjvp(lambda p, t: (doubled_slope(*p), 2 * doubled_slope(p[0] + 1, p[1]) * t[0]))


@jax.custom_vjp
def odd_gradient(x, n):
    return x * x, n + 1


odd_gradient.defvjp(lambda x, n: (odd_gradient(x, n), jnp.cos(x)), lambda r, g: (r * g[0], None))
pool = lambda x: jax.lax.reduce_window(x, -np.inf, jax.lax.max, (2, 3), (1, 2), "SAME")
spd = lambda x: x @ x.T + jnp.eye(4)
FUNCTIONS = {
    "activations": lambda x: (
        jax.nn.relu(x) + jax.nn.gelu(x) * jax.nn.softplus(x) + jax.nn.softmax(x)
    ),
    "custom_jvp": lambda x: doubled_slope(x, jnp.int32(3)),
    "custom_vjp": lambda x: jnp.multiply(*odd_gradient(x, jnp.int32(3))),
    "scan": lambda x: jax.lax.scan(lambda c, r: (jax.nn.relu(c) * r + x[1], c), x[0], x)[1],
    "remat": jax.checkpoint(
        lambda x: jnp.tanh(x @ x), policy=jax.checkpoint_policies.dots_saveable
    ),
    "cond": lambda x: jax.lax.cond(x[0, 0] > 0, jnp.sin, lambda y: y * x, x),
    "indexing": lambda x: x[jnp.array([2, -1, 0]), 1:].at[jnp.array([0, 7])].set(x[1, :3] ** 2),
    "fft": lambda x: (
        jnp.fft.irfft2(jnp.fft.rfft2(x, (4, 5)) ** 2, (4, 5))[:, 1:]
        + jnp.fft.ifft(jnp.fft.fft(x, axis=0, norm="ortho") * x).imag
    ),
    "tied pooling": lambda x: pool(x - jax.lax.stop_gradient(x - jnp.round(x))),
    "jax's own grad": jax.grad(lambda x: jax.checkpoint(lambda x: pool(jnp.sin(x)) ** 2)(x).sum()),
    "jax's own jvp": lambda x: jax.jvp(jnp.cumprod, (x,), (x * x,))[1],
    "clamp at a bound": lambda x: jax.lax.clamp(x.T, x, x[::-1]),
    "searching": lambda x: (
        jnp.interp(x, jnp.sort(x[0]) + 0.1, x[1]) + jnp.diagonal(x) + jnp.median(x)
    ),
    "cholesky": lambda x: jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(spd(x)), True), x),
    "solve": lambda x: jnp.linalg.solve(x, x[0]) + jnp.linalg.inv(x) + jnp.linalg.slogdet(x)[1],
    "cg": lambda x: jax.scipy.sparse.linalg.cg(spd(x), x[0], tol=1e-14)[0],
    "lu": lambda x: jnp.multiply(*jax.lax.linalg.lu(jnp.stack([x, x[::-1] ** 2]))[0]),
    "spectra": lambda x: (
        jnp.linalg.eigh(spd(x))[1] ** 2 + jnp.linalg.svd(x)[2] ** 2 + jnp.linalg.qr(x)[1] ** 2
    ),
}


@pytest.mark.peers
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_derivatives_are_jaxs(name):
    def everything(lib, xp, f, x):
        gradient = lib.grad(lambda x: xp.sin(f(x)).sum())
        return f(x), gradient(x), lib.grad(lambda x: (gradient(x) * X).sum())(x)

    f = nb.from_jax(FUNCTIONS[name])
    expected = in_jax(lambda x: everything(jax, jnp, FUNCTIONS[name], x), X)
    ours = lambda x: everything(nb, nb, f, x)
    assert_same(ours(nb.asarray(X)), expected)
    batched = nb.compile(nb.vmap(ours), fullgraph=True)(np.stack([-X, X]))
    assert_same([y[1] for y in batched], expected)
    slope = nb.jvp(lambda x: nb.sin(f(x)).sum(), (X,), (X,))[1]
    assert float(slope) == pytest.approx((expected[1] * X).sum())


@pytest.mark.peers
@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_keys_give_jaxs_bits(make):
    random = jax.random

    def draws(key, seed):
        keys = random.split(random.fold_in(key, seed), (2, 3))
        last, rows = jax.lax.scan(
            lambda k, _: (random.split(k)[0], random.bits(k, (2,))), key, length=3
        )
        each = jax.vmap(jax.vmap(lambda k: random.uniform(k, (2,))))(keys)
        words = random.key_data(jax.vmap(random.key)(jnp.stack([seed, -seed])))
        samples = random.randint(keys[1, seed], (9,), -5, 70), random.permutation(key, 9)
        return random.key_data(last), rows, each, words, samples, random.bits(key, (3,), "uint8")

    expected, f = in_jax(draws, make(3), 2, x64=False), nb.from_jax(draws)
    for key in make(3), nb.random.key(3):
        assert_same(f(key, 2), expected, 0)
        assert_same(nb.compile(f, fullgraph=True)(key, 2), expected, 0)
    keys = nb.from_jax(random.split)(make(3))
    assert_same(keys, random.key_data(random.split(make(3))))
    normals = nb.vmap(nb.from_jax(random.normal))(random.split(make(3)))
    assert_same(normals, jax.vmap(random.normal)(random.split(make(3))), 1e-5)


def test_keys_that_would_give_other_bits_are_refused():
    with pytest.raises(NotImplementedError, match="key<rbg>"):
        nb.from_jax(lambda n: jax.random.bits(jax.random.key(n, impl="rbg")))(0)
    with jax.threefry_partitionable(False), pytest.raises(NotImplementedError, match="other bits"):
        nb.from_jax(jax.random.bits)(nb.random.key(0))


def test_a_custom_rule_in_a_loop_holds_to_second_order():
    """JAX itself loses the rule there, so the reference is the loop written out."""
    step = lambda _, c: doubled_slope(c, 1) * c
    second = lambda f: nb.grad(nb.grad(nb.from_jax(f)))(0.5).item()
    looped = second(lambda x: jax.lax.fori_loop(0, 2, step, x))
    assert looped == pytest.approx(second(lambda x: step(0, step(0, x))), rel=1e-5)


def test_a_callback():
    f = nb.from_jax(lambda x: jax.pure_callback(np.sort, x, x, vmap_method="sequential"))
    np.testing.assert_array_equal(nb.compile(nb.vmap(f))(SINGLE), np.sort(SINGLE))


def test_a_loop_that_jax_has_batched():
    halved = lambda x: jax.lax.while_loop(lambda c: c[0] > 1, lambda c: c / 2, x)
    out = nb.from_jax(jax.vmap(halved))(nb.asarray([[8.0, 1], [0.5, 1], [3, 1]]))
    assert out.tolist() == [[1, 0.125], [0.5, 1], [0.75, 0.25]]


def test_it_traces_once_for_each_signature():
    calls = []
    f = nb.from_jax(lambda x, scale, act: calls.append(x.shape) or act(x) * scale)
    for scale in 1.0, 2.0:
        np.testing.assert_allclose(f(SINGLE, scale, jnp.sin), np.sin(SINGLE) * scale, 1e-6)
    nb.vmap(nb.grad(lambda x: f(x, 3.0, jnp.sin).sum()))(nb.ones((5, 4, 4)))
    assert calls == [(4, 4)]
    step = nb.compile(lambda x, scale: f(x, scale, jnp.abs), fullgraph=True)
    assert [step(-nb.ones(1), scale).item() for scale in (2.0, 3.0, 4.0)] == [2, 3, 4]
    assert calls == [(4, 4), (1,)] and step.stats.misses == 1


def test_numbers_are_static_where_the_function_needs_their_values():
    f = nb.from_jax(lambda x, n, scale, on: (x[:n] * scale if on else x, n, scale, "text"))
    for run in f, nb.compile(f):
        for n in 1, 2:
            out, *rest = run(nb.ones(3, "bfloat16"), n, 2.5, on=True)
            assert out.tolist() == [2.5] * n and out.dtype == nb.bfloat16
            assert float(rest[1]) == 2.5 and rest[2] == "text"
    assert f(nb.ones(3), 1, 2.5, False)[1:] == (1, 2.5, "text")
    with pytest.raises(jax.errors.TracerBoolConversionError):
        f(nb.ones(3), 1, 2.5, nb.asarray(True))


def test_dynamic_sizes_become_static():
    f = nb.compile(nb.from_jax(jnp.mean), dynamic_dims={0: {0: "n"}})
    assert [f(nb.arange(n, dtype="float32")).item() for n in (3, 5)] == [1, 2]


def test_64_bits_are_never_lost():
    f = nb.from_jax(lambda x: x + 1)
    assert f(np.float64(1e-12)).item() == 1 + 1e-12 and not jax.config.jax_enable_x64
    assert f(nb.asarray([5])).dtype == nb.int32
    for run in f, nb.compile(f):
        with pytest.raises(ValueError, match="x holds 8589934592, which does not fit JAX's int32"):
            run(nb.asarray([1, 2**33]))
    with jax.enable_x64():
        assert f(nb.asarray([2**33])).item() == 2**33 + 1


def test_a_rule_that_closes_over_an_argument():
    def scaled(x, w):
        f = jax.custom_jvp(lambda x: x * w)
        f.defjvp(lambda p, t: (f(*p), 10 * w * t[0]))
        return f(x)

    f = nb.from_jax(scaled)
    assert nb.compile(f)(nb.asarray(2.0), nb.asarray(3.0)) == 6
    assert nb.grad(f, argnums=(0, 1))(2.0, 3.0) == (30, 2)


def test_named_axes_printing_and_backward(capsys):
    centred = nb.from_jax(lambda x: x - jax.lax.pmean(x, "i") + jax.lax.axis_index("i"))
    assert nb.vmap(centred, axis_name="i")(nb.asarray([1.0, 3.0])).tolist() == [-1, 2]
    assert nb.vmap(centred, axis_name="i")(nb.asarray([1.0, 2, 6])).tolist() == [-2, 0, 5]
    x = nb.array([-1.0, 2.0], requires_grad=True)
    f = lambda x: jax.debug.print("{} {n}", "at", n=x[1]) or (jax.nn.relu(x) ** 2).sum()
    nb.from_jax(f)(x).backward()
    assert x.grad.tolist() == [0, 4] and capsys.readouterr().out == "at 2.0\n"


def primitive(name):
    made = Primitive(name)
    made.def_abstract_eval(lambda x, **_: x)
    return made


def test_one_error_names_everything_that_has_no_rule():
    first, second = primitive("first"), primitive("second")

    def f(x):
        y = first.bind(x)
        y = jax.lax.fori_loop(0, 2, lambda _, c: second.bind(c), y)
        return first.bind(y.at[0].apply(jnp.sin))

    with pytest.raises(NotImplementedError) as caught:
        nb.from_jax(f)(SINGLE)
    a, b, c = (f"{__file__}:{f.__code__.co_firstlineno + i}" for i in (1, 2, 3))
    assert str(caught.value).splitlines()[1:-1] == [
        f"  first, at {a}, {c}",
        f"  second, at {b}",
        f"  scatter with a function, as from .at[...].apply, at {c}",
    ]


def test_a_dtype_that_nabla_lacks():
    with pytest.raises(NotImplementedError, match=r"JAX's:\n  convert_element_type on int4, at"):
        nb.from_jax(jax.jit(lambda x: x.astype(jnp.int4)))(SINGLE)


def test_a_users_rule(monkeypatch):
    monkeypatch.setitem(RULES, "scale", None)  # so that the test leaves none behind
    scale = primitive("scale")
    nb.jax_rule(scale)(lambda x, by: x * by)
    assert nb.grad(nb.from_jax(lambda x: scale.bind(x, by=3)))(1.0) == 3
    with pytest.raises(NotImplementedError, match="scale with precision=None, at"):
        nb.from_jax(lambda x: scale.bind(x, by=3, precision=None))(1.0)
    nb.jax_rule("scale")(lambda x: x.sum())
    with pytest.raises(TypeError, match=r"scale gave \[f32\[\]\], but JAX has \[f32\[4,4\]\] at"):
        nb.from_jax(scale.bind)(SINGLE)
    with pytest.raises(TypeError, match="takes a primitive or its name"):
        nb.jax_rule(lambda x: x)


def test_a_derivative_with_no_rule_matters_only_if_it_is_taken():
    f = jax.custom_jvp(lambda x: 2 * x)
    f.defjvp(lambda p, t: (f(*p), primitive("slope").bind(p[0]) * t[0]))
    assert nb.from_jax(f)(1.0) == 2
    with pytest.raises(nb.errors.NotDifferentiableError, match="slope, at .*test_from_jax.py"):
        nb.grad(nb.from_jax(f))(1.0)


def test_a_nan_is_blamed_on_the_line_in_jax():
    f = lambda x: jnp.log(x) + 1
    with (
        nb.debug.nans(),
        pytest.raises(FloatingPointError, match=f"py:{f.__code__.co_firstlineno} "),
    ):
        nb.from_jax(f)(-1.0)


def test_jax_is_no_dependency():
    code = "import sys; sys.modules['jax'] = None; import nabla as nb; nb.lax.map; nb.from_jax(abs)"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "ImportError: from_jax(abs) needs JAX" in error


def test_an_old_jax_is_refused(monkeypatch):
    monkeypatch.delattr(jax, "enable_x64")
    with pytest.raises(ImportError, match="too old. Install JAX 0.10"):
        nb.from_jax(jnp.sin)
