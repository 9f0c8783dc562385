"""The front end of `compile`: signatures, run-time numbers, captured values and dynamic sizes."""

import dataclasses
import math
import threading
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nabla as nb
from nabla.errors import ConcretizationError, EscapedTracerError, NablaWarning

X = nb.asarray([1.0, 2.0, 3.0])
SCALE = 2.0


def test_one_trace_serves_a_signature():
    f = nb.compile(lambda x, *, y: {"sum": x + y, "tag": "kept", "none": None})
    assert f.backend is None
    for _ in range(9):
        out = f(X, y=np.ones(3, np.float32))
    assert out["sum"].tolist() == [2, 3, 4] and out["tag"] == "kept" and out["none"] is None
    assert f(X.astype("float64"), y=X)["sum"].dtype == np.float64
    assert repr(f.stats) == "CompilationStats(hits=8, misses=2, fallbacks=0, hit_rate=80.0%)"
    assert f.backend == "numpy"


def test_least_recently_used_signature_goes():
    f = nb.compile(lambda x: x * 2, max_cache_size=2)
    for n in (1, 2, 1, 3, 1, 2):
        f(nb.ones(n))
    assert (f.stats.hits, f.stats.misses, f.stats.cache_size) == (2, 4, 2)


def adam(w, step, lr):
    return w - lr * w / (1 - 0.9**step), step + 1


def test_numbers_are_inputs_and_give_the_eager_answer():
    f = nb.compile(adam)
    for step in range(1, 50):
        (got, after), (expected, _) = f(X, step, 1 / step), adam(X, step, 1 / step)
        assert_array_equal(got, expected)
        assert type(after) is int and after == step + 1
    assert f.stats.misses == 1


@pytest.mark.parametrize(
    "fun",
    [
        lambda x, n: x * 2 if n > 2 else x,
        lambda x, n: x * len(range(n)),
        lambda x, n: x * isinstance(n, int),
        lambda x, n: x * math.sqrt(n),
        lambda x, n: x * np.sqrt(n),
        lambda x, n: x * (np.float64(2) * n),
        lambda x, n: x * {1: 5, 2: 6, 3: 7}[n],
        lambda x, n: x * float(f"{n}.5"),
        lambda x, n: x * len([0] * n),
        lambda x, n: x * max(n, 2),
        lambda x, n: x * 2 ** (n - 2),
        lambda x, n: x * n.bit_length(),
        lambda x, n: x * ((1 << n) + (n >> 1) + (n ^ 3) + ~n),
        lambda x, n: x.sum() + nb.ones(n).sum(),
        lambda x, n: x[n - 1],
        lambda x, n: (x - 2) ** n,
        lambda x, n: x.astype("int32") ** n,
        lambda x, n: x.astype("float16") * (n / 7),
        lambda x, n: nb.where(n > 1, x, -x),
        lambda x, n: nb.fori_loop(0, n, lambda i, c: c * 2, x),
    ],
)
def test_python_may_use_a_number_in_any_way(fun):
    compiled = nb.compile(fun, fullgraph=True)
    for n in (1, 2, 3, 2):
        assert compiled(X, n).dtype == fun(X, n).dtype
        assert_allclose(compiled(X, n), fun(X, n), rtol=1e-6)


def test_only_the_number_that_python_needs_becomes_static():
    f = nb.compile(lambda x, n, lr: x[:n] * lr)
    for lr in (0.1, 0.2, 0.3):
        assert_allclose(f(X, 2, lr), [lr, 2 * lr], rtol=1e-6)
    assert f.stats.misses == 1


def test_static_values_differ_by_type_and_bits():
    f = nb.compile(lambda k: nb.asarray(k), static_argnames="k")
    assert [f(k).dtype.kind for k in (1, 1.0, True)] == ["i", "f", "b"]
    assert [np.signbit(f(k).item()) for k in (0.0, -0.0)] == [False, True]


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r'config\["tags"\] is a set'):
        nb.compile(lambda x, config: x)(X, {"tags": {1}})
    with pytest.raises(TypeError, match="y is an array"):
        nb.compile(lambda x, y: x, static_argnums=1)(X, X)
    with pytest.raises(ValueError, match="no argument 'z'"):
        nb.compile(lambda x: x, static_argnames="z")
    with pytest.raises(ValueError, match="backend"):
        nb.compile(lambda x: x, backend="xla")


def test_a_branch_on_a_value_falls_back_with_one_warning():
    def fun(params):
        return params["w"] if params["w"].sum() > 0 else -params["w"]

    f = nb.compile(fun)
    with pytest.warns(NablaWarning, match=r'test_compile.py:\d+.*params\["w"\]') as caught:
        assert f({"w": X}).tolist() == f({"w": -X}).tolist() == [1, 2, 3]
    assert len(caught) == 1 and f.stats.fallbacks == 2 and f.backend == "eager"
    for options in ({"fullgraph": True}, {"backend": "max"}):
        with pytest.raises(ConcretizationError, match="nb.cond"):
            nb.compile(fun, **options)({"w": X})


def scaled(x):
    return x * SCALE


def test_rebinding_a_global_or_a_closure_is_noticed(monkeypatch):
    shift = 1.0
    f = nb.compile(nb.vmap(lambda x: scaled(x) + shift))
    assert f(X).tolist() == [3, 5, 7]
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert f(X).tolist() == [4, 7, 10]
    shift = 0.0
    assert f(X).tolist() == f(X).tolist() == [3, 6, 9]
    assert (f.stats.misses, f.stats.cache_size) == (3, 1)


def test_captured_handles_are_reread_and_written_back():
    total = nb.zeros(3)

    @nb.compile
    def accumulate(x):
        local = nb.asarray(np.zeros(3, np.float32))
        local[0] = local[0] + 1
        total[:] = total + x
        return total + local

    assert accumulate(X).tolist() == [2, 2, 3]
    total[1] = 10.0
    assert accumulate(X).tolist() == [3, 12, 6]
    assert total.tolist() == [2, 12, 6] and accumulate.stats.misses == 1


def test_a_write_to_an_argument_is_seen_under_both_its_names():
    def fun(a, b):
        a[0] = 7.0
        return b + 0

    f, a, b = nb.compile(fun), nb.zeros(2), nb.zeros(2)
    assert f(a, b).tolist() == [0, 0] and a.tolist() == [7, 0]
    assert f(b, b).tolist() == [7, 0]


def test_a_value_read_from_a_captured_tensor_is_not_stale():
    n = nb.asarray([2])
    f = nb.compile(lambda x: x[: n.item()])
    assert f(X).shape == (2,)
    n[0] = 1
    assert f(X).shape == (1,)


@pytest.mark.parametrize("transform", [nb.grad, nb.vmap, lambda f: nb.grad(nb.compile(f))])
def test_other_transforms_refuse_a_write_to_an_outer_tensor(transform):
    outer = nb.zeros(())

    def fun(x):
        outer[...] = x.sum()
        return x.sum()

    with pytest.raises(RuntimeError, match="in place"):
        transform(fun)(X)
    assert outer.item() == 0


def test_retracing_warning_names_the_argument():
    f = nb.compile(lambda batch: batch["x"].sum())
    with pytest.warns(NablaWarning, match=r'batch\["x"\] changed from f32\[7\] to f32\[8\]'):
        for n in range(1, 12):
            f({"x": nb.ones(n)})


def test_transforms_of_a_compiled_function_stay_compiled():
    traces = []

    def fun(x):
        traces.append(1)
        return (nb.sin(x) * x).sum()

    f, x = nb.compile(fun), np.array([1.0, 2.0, 3.0])
    for _ in range(2):
        assert_allclose(nb.grad(f)(x), np.sin(x) + x * np.cos(x))
        assert_allclose(nb.hessian(f)(x), np.diag(2 * np.cos(x) - x * np.sin(x)))
        assert_allclose(nb.vmap(f)(np.stack([x, x])), [(np.sin(x) * x).sum()] * 2)
    assert len(traces) == 1


def test_closure_over_a_tracer():
    def outer(w):
        return nb.compile(lambda x: (x * w).sum())(X)

    assert nb.grad(outer)(X).tolist() == [1, 2, 3]
    assert nb.vmap(outer)(X).tolist() == [6, 12, 18]


def batch_loss(w, x):
    hidden = nb.tanh(x @ w).reshape(-1)
    return nb.mean(nb.concatenate([hidden, hidden[1:]]) ** 2) + x.sum() / x.shape[0]


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, c: c(f),
        lambda f, c: c(nb.grad(f, (0, 1))),
        lambda f, c: nb.grad(c(f), (0, 1)),
        lambda f, c: nb.hessian(c(f)),
        lambda f, c: c(nb.vmap(nb.grad(lambda w, x: f(w, x[None])), (None, 0))),
        lambda f, c: lambda w, x: nb.vmap(c(f), (0, None))(nb.stack([w, -w]), x),
    ],
)
def test_one_trace_serves_every_batch_size(transform):
    made, rng = [], np.random.default_rng(0)

    def compiled(f):
        made[:] = made or [nb.compile(f, dynamic_dims={1: {0: "batch"}})]
        return made[0]

    dynamic, eager = transform(batch_loss, compiled), transform(batch_loss, lambda f: f)
    w = rng.normal(size=(3, 2))
    for n in (4, 1, 7):
        x = rng.normal(size=(n, 3))
        nb.tree_map(lambda a, b: assert_allclose(a, b, atol=1e-12), dynamic(w, x), eager(w, x))
    assert made[0].stats.misses == 1


@pytest.mark.parametrize(
    "fun",
    [
        lambda x: x.sum() * (2 if x.shape[0] == 1 else 3),
        lambda x: x.sum() * (2 if x.shape == (3,) else 3),
        lambda x: x.sum() * (2 if x.shape[0] > 2 else 3),
        lambda x: sum(row for row in x),
        lambda x: x.sum() * math.sqrt(x.shape[0]),
        lambda x: (x + nb.ones(len(x))).sum(),
        lambda x: x.prod(),
    ],
)
def test_python_may_use_a_dynamic_size(fun):
    f = nb.compile(fun, dynamic_dims={0: {0: "n"}})
    for n in (3, 1, 2):
        x = nb.asarray(np.arange(2.0, 2 + n))
        assert_allclose(nb.grad(f)(x), nb.grad(fun)(x))


def test_dynamic_sizes_are_checked():
    f = nb.compile(lambda x, y: (x + y, x.shape[0] * 2), dynamic_dims={0: {0: "n"}, 1: {0: "n"}})
    assert f(X, X)[1] == 6 and f(nb.ones(0), nb.ones(0))[1] == 0
    with pytest.raises(ValueError, match="'n' is both 3 and 2"):
        f(X, nb.ones(2))


def test_keyless_draws_are_fresh_and_equal_to_eager_ones():
    def fun(x):
        rows = nb.vmap(lambda v: v + nb.uniform(()))(x * 0)
        steps = nb.scan(lambda c, _: (c, nb.uniform(())), 0.0, length=3)[1]
        return nb.concatenate([rows, steps, nb.normal((2,))])

    runs = []
    for f in (fun, nb.compile(fun)):
        nb.seed(3)
        runs.append(np.concatenate([f(X), f(X)]))
    assert_array_equal(*runs)
    assert len(set(runs[0])) == 16


def test_results_and_inputs_are_never_overwritten():
    f = nb.compile(lambda x: (nb.exp(x.T * 2) + 1, (x + 1)[1:].reshape(-1), x))
    sources = [np.full((300, 200), float(i)) for i in range(3)]
    results = [f(x) for x in sources]
    for i, (source, (a, b, c)) in enumerate(zip(sources, results)):
        source[...] = -1
        assert_allclose(a, np.exp(2 * i) + 1)
        assert (np.asarray(b) == i + 1).all() and (np.asarray(c) == i).all()


def test_threads_trace_and_call_at_once():
    shared, results = nb.compile(lambda x: nb.tanh(nb.exp(x) - 1).sum()), {}

    def work(k):
        x = nb.full((200, 200), k / 10)
        own = [nb.grad(nb.compile(lambda v: v * v * k))(1.0).item() for _ in range(10)]
        results[k] = own, [shared(x).item() for _ in range(20)]

    threads = [threading.Thread(target=work, args=(k,)) for k in range(6)]
    [t.start() for t in threads], [t.join() for t in threads]
    for k in range(6):
        assert results[k][0] == [2 * k] * 10
        assert_allclose(results[k][1], 40000 * np.tanh(np.expm1(k / 10)), rtol=1e-4)


def test_methods_and_dataclasses():
    @dataclasses.dataclass
    class Line:
        slope: nb.Tensor
        power: int = dataclasses.field(metadata={"static": True})

        @nb.compile
        def at(self, x):
            return Line(self.slope * x**self.power, self.power)

    assert Line(X, 2).at(X).slope.tolist() == [1, 8, 27]
    assert Line(X, 1).at(X).slope.tolist() == [1, 4, 9]


def test_an_escaped_number_is_an_error():
    kept = []
    nb.compile(lambda x, n: kept.append(n))(X, 1)
    for use in (lambda n: n + 1, float, lambda n: X * n):
        with pytest.raises(EscapedTracerError):
            use(kept[0])


def test_one_switch_turns_compilation_off():
    seen = []
    f = nb.compile(lambda x: seen.append(x.tolist()))
    with nb.disable_jit(), warnings.catch_warnings():
        warnings.simplefilter("error")
        f(X), f(X)
    assert seen == [[1, 2, 3]] * 2


def test_users_text_stays_text():
    key = "'}); raise SystemExit #\n"
    assert nb.compile(lambda d: {key: d[key] * 2})({key: X})[key].tolist() == [2, 4, 6]


def test_the_default_dtype_is_part_of_the_signature():
    f = nb.compile(lambda: nb.zeros(2))
    with nb.default_dtype("float64"):
        assert f().dtype == np.float64
    assert f().dtype == np.float32
