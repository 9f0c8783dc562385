"""JAX's top-level names: callbacks, shapes, transposes, devices and options."""

import subprocess
import sys

import jax
import numpy as np
import pytest
import scipy.special
from runners import everywhere

import nabla as nb

X = np.float32([[0.5, 1.5], [2.0, 3.0], [0.25, 4.0]])


@everywhere
@pytest.mark.parametrize("method", ["sequential", "expand_dims", "broadcast_all"])
def test_a_callback_sees_the_shapes_that_jax_gives_it(run, method):
    def result(library, wrap):
        seen = []

        def host(x, scale):
            seen.append((x.shape, scale.shape))
            return {"y": np.asarray(x) * np.asarray(scale)}

        like = {"y": library.ShapeDtypeStruct((2,), np.float32)}
        f = lambda x: library.pure_callback(host, like, x, scale=X[0], vmap_method=method)
        return wrap(library.vmap(f))(X)["y"].tolist(), seen

    assert result(nb, run) == result(jax, jax.jit)


@everywhere
def test_a_callback_takes_a_custom_rule_to_second_order(run):
    @nb.custom_jvp
    def gammaln(x):
        return nb.pure_callback(scipy.special.gammaln, x, x)

    gammaln.defjvp(lambda xs, ts: (gammaln(*xs), nb.digamma(*xs) * ts[0]))
    curvature = run(nb.vmap(nb.grad(nb.grad(gammaln))))(X[0])
    np.testing.assert_allclose(curvature, scipy.special.polygamma(1, X[0]), rtol=1e-5)
    with pytest.raises(nb.errors.NotDifferentiableError, match="custom_jvp"):
        nb.grad(lambda x: nb.pure_callback(np.sin, x, x))(nb.ones(()))


@everywhere
def test_a_callback_that_fails_says_so(run):
    with pytest.raises(TypeError, match=r"the result should be f32\[3,2\], but is f16\[3,2\]"):
        run(lambda x: nb.pure_callback(np.float16, x, x))(X)
    with pytest.raises(ZeroDivisionError):
        run(lambda x: nb.pure_callback(lambda x: 1 / 0, x, x))(X)


@everywhere
def test_a_debug_callback_runs_once_for_each_step_and_example(run):
    seen = []

    def step(total, x):
        nb.debug.callback(lambda x, tag: seen.append((tag, x)), x, tag="x")
        return total * x, None

    slopes = run(nb.vmap(nb.grad(lambda xs: nb.scan(step, 1.0, xs, unroll=2)[0])))(X)
    assert slopes.tolist() == X[:, ::-1].tolist()
    assert sorted(seen) == [("x", x) for x in sorted(X.flat)]


def test_eval_shape_computes_nothing():
    f = lambda x, n, w: {"y": (x @ w)[:n], "name": "kept"}
    huge = nb.ShapeDtypeStruct((10**7, 10**7), "bfloat16")
    out = nb.eval_shape(f, huge, 3, w=nb.ShapeDtypeStruct((10**7, 2), "float32"))
    assert out == {"y": nb.ShapeDtypeStruct((3, 2), "float32"), "name": "kept"}
    assert nb.typeof(X) == nb.make_jaxpr(nb.sin, return_shape=True)(X)[1]
    assert "sin" in str(nb.make_jaxpr(nb.sin)(X))


def test_linear_transpose_is_jaxs_and_refuses_what_is_not_linear():
    def result(library):
        f = lambda x, y: library.numpy.cumsum(library.numpy.asarray(X) @ x["a"]) - 2 * y
        like = library.ShapeDtypeStruct((2,), np.float32)
        return library.linear_transpose(f, {"a": like}, 1.0)(X[:, 0])

    ours, theirs = result(nb), result(jax)
    np.testing.assert_allclose(ours[0]["a"], theirs[0]["a"])
    np.testing.assert_allclose(ours[1], theirs[1])
    for f in (nb.sin, lambda x: x * x):
        with pytest.raises(nb.errors.NotDifferentiableError, match="is not linear"):
            nb.linear_transpose(f, 1.0)(1.0)


def test_devices_and_transfers():
    assert nb.devices() == nb.local_devices("cpu") == [nb.cpu()] and nb.device_count() == 1
    tree = nb.device_get(nb.device_put({"x": X, "name": "kept"}, nb.devices()[0]))
    assert type(tree["x"]) is np.ndarray and tree["name"] == "kept"
    with pytest.raises(RuntimeError, match="no 'tpu'"):
        nb.devices("tpu")


def test_options_hold_for_the_whole_process():
    code = """
import threading
import nabla as jax
slope = jax.jit(jax.grad(jax.numpy.sin))
assert slope(jax.numpy.ones(())).dtype == "float32"
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_platforms", "cpu")
found = []
thread = threading.Thread(target=lambda: found.append(slope(1.0).dtype))
thread.start(), thread.join()
assert found == ["float64"] and jax.config.jax_enable_x64
assert jax.random.normal(jax.random.key(0)).dtype == "float64"
jax.config.update("jax_debug_nans", True)
jax.numpy.log(-1.0)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stderr.splitlines()[-1].startswith("FloatingPointError"), done.stderr
    with pytest.raises(ValueError, match="no option 'jax_numpy_rank_promotion'"):
        nb.config.update("jax_numpy_rank_promotion", "raise")


@everywhere
@pytest.mark.parametrize(("taken", "bound"), [(10, 65536), (70, 70), (0, 10**9)])
def test_a_generous_bound_costs_only_the_steps_taken(run, taken, bound):
    def power(a, steps=taken):
        step = lambda c: (c[0] + 1, c[1] * a)
        return nb.while_loop(lambda c: c[0] < steps, step, (0, a * 0 + 1), max_steps=bound)[1]

    a = np.float64(1.01)
    np.testing.assert_allclose(run(nb.grad(power))(a), taken * a ** (taken - 1))
    program = nb.trace(nb.grad(power), nb.asarray(a))
    assert max(v.type.size for e in program.walk() for v in e.outputs) <= 64
    if taken == bound:
        np.testing.assert_allclose(run(nb.hessian(power))(a), taken * 69 * a**68)
        with pytest.raises(RuntimeError, match="after max_steps=70"):
            run(lambda a: power(a, 71))(a)


def test_hints_to_xla_are_accepted_and_other_options_are_not():
    f = nb.jit(nb.remat(nb.sin, prevent_cse=False), donate_argnums=0)
    lowered = f.lower(X)
    assert "sin" in lowered.as_text() and nb.allclose(lowered.compile()(X), np.sin(X))
    assert f.stats.misses == 1
    with pytest.raises(TypeError, match="no option 'in_shardings'"):
        nb.jit(nb.sin, in_shardings=None)


def test_a_callback_with_effects_gives_a_result_on_every_call():
    numbers = iter(range(9))
    draw = lambda: nb.experimental.io_callback(numbers.__next__, nb.typeof(0), ordered=True)
    f = nb.jit(lambda: 10 * draw() + draw())
    assert [f().item(), f().item()] == [1, 23]
    assert nb.grad(nb.sin, realize=False, create_graph=False)(0.0) == 1


def test_x64_draws_jaxs_integers():
    draw = nb.jit(lambda key: nb.random.choice(key, 10, (4,)), backend="numpy")
    key = nb.random.key(0)
    with nb.default_dtype("float64"):
        assert draw(key).tolist() == [9, 0, 2, 3]
    with nb.enable_x64():
        assert draw(key).tolist() == nb.random.randint(key, (4,), 0, 10).tolist() == [5, 1, 5, 7]
        assert nb.random.bits(key).dtype == "uint64"
    assert nb.random.bits(key).dtype == "uint32"


@everywhere
def test_a_callbacks_64_bits_are_narrowed(run):
    like = X, nb.ShapeDtypeStruct((), "int32")
    call = lambda n: run(lambda x: nb.pure_callback(lambda x: (x * np.ones(2), n), like, x))(X)
    x, n = call(np.int64(7))
    assert (x.dtype, x.tolist(), n.dtype, n.item()) == ("float32", X.tolist(), "int32", 7)
    with pytest.raises(TypeError, match=r"should be i32\[\], but is i64"):
        call(np.int64(2**40))


def test_shapes_are_enough_to_trace():
    like, double = nb.ShapeDtypeStruct(X.shape, X.dtype), nb.jit(lambda x: x * 2, backend="numpy")
    assert double.lower(like).compile()(X).tolist() == (X * 2).tolist()
    assert str(nb.make_jaxpr(nb.sin)(like)) == str(nb.make_jaxpr(nb.sin)(X))
    assert nb.devices("cpu")[0].platform == "cpu"
