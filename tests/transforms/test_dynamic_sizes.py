"""A function with a dynamic size gives the eager answer, whatever it asks of that size."""

import copy
import numbers
import pickle
import statistics

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nabla as nb
from nabla.ir import Specialize, symbol

BATCH = {0: {0: "batch"}}
QUESTIONS = {
    "numpy integer": lambda b, n: b == np.int64(4),
    "float": lambda b, n: b == 4.0,
    "run-time number": lambda b, n: b == n,
    "unequal": lambda b, n: b != n,
    "set": lambda b, n: b in {4},
    "dict": lambda b, n: {4: 2}.get(b, 3),
    "isinstance": lambda b, n: isinstance(b, int) + isinstance(b, numbers.Integral),
    "equal to a tensor": lambda b, n: b == nb.asarray(4),
    "above a tensor": lambda b, n: b > nb.asarray(3.5),
    "below a tensor": lambda b, n: b < nb.asarray(4.5),
    "unsigned": lambda b, n: b <= nb.asarray(4, "uint8"),
    "text": lambda b, n: len(f"{b}") + len(str((b, 10 * b))),
    "in a tuple": lambda b, n: (b, 1) == (4, 1),
    "among others": lambda b, n: [None, "4", 4, b].index(b),
    "library code": lambda b, n: statistics.mode([b, 4, 4, 5, 1, 1]),
    "quotient": lambda b, n: 2 * b // 2.5,
    "remainder": lambda b, n: 2 * b % nb.asarray(2.5),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_size_answers_as_an_int_does(name):
    def f(x, n):
        return x * QUESTIONS[name](x.shape[0], n)

    compiled = nb.compile(f, dynamic_dims=BATCH, fullgraph=True)
    for size in (4, 1, 5):
        assert_array_equal(compiled(nb.ones(size), 4), f(nb.ones(size), 4), strict=True)


def test_squeeze_sees_a_size_of_one():
    f = nb.compile(nb.numpy.squeeze, dynamic_dims=BATCH)
    assert [f(nb.ones((n, 3))).shape for n in (4, 1)] == [(4, 3), (3,)]


def test_batch_norm_refuses_one_example_and_keeps_its_statistics():
    norm = nb.nn.BatchNorm(3)
    f = nb.compile(lambda x: norm(x), dynamic_dims=BATCH)
    f(nb.ones((4, 3)))
    before = norm.running_var.tolist()
    with pytest.raises(ValueError, match="fewer than two"):
        f(nb.ones((1, 3)))
    assert norm.running_var.tolist() == before and f.stats.misses == 1


def test_an_escaped_size_says_what_happened():
    kept = []
    nb.compile(lambda x: kept.append(x.shape), dynamic_dims=BATCH)(nb.ones(2))
    with pytest.raises(Specialize, match="'batch' has no value outside"):
        nb.zeros(kept[0])


def test_a_size_can_be_copied():
    size = 2 * symbol("n") + 1
    assert repr(copy.deepcopy(size)) == repr(pickle.loads(pickle.dumps(size))) == "2*n+1"


@pytest.mark.parametrize("dims", [{0: 0}, {"x": "b"}, [0], {0: {"b": 0}}])
def test_malformed_dynamic_dims_are_refused(dims):
    with pytest.raises(TypeError, match="dynamic_dims must be like"):
        nb.compile(nb.sin, dynamic_dims=dims)


@nb.custom_jvp
def tripled(x):
    return 3 * x


tripled.defjvp(lambda xs, ts: (tripled(*xs), ts[0] * nb.ones(xs[0].shape) * 3))


def by_backward(f, x):
    x = x.detach().requires_grad_()
    f(x).backward()
    return x.grad


@pytest.mark.parametrize(
    "later",
    [
        by_backward,
        lambda f, x: nb.grad(nb.checkpoint(f))(x),
        lambda f, x: nb.hessian(lambda x: nb.cond(True, f, f, x))(x),
        lambda f, x: nb.laplacian(f)(x),
        lambda f, x: nb.hessian_diagonal(f)(x),
        lambda f, x: nb.sparse_hessian(f)(x).to_dense(),
    ],
)
@pytest.mark.parametrize("f", [lambda x: tripled(x).prod(), lambda x: nb.logsumexp(tripled(x))])
def test_a_derivative_that_is_taken_after_the_call_may_need_the_size(later, f):
    compiled = nb.compile(f, dynamic_dims=BATCH)
    for size in (3, 2):
        x = nb.arange(1, size + 1) / 4
        assert_allclose(later(compiled, x), later(f, x), rtol=1e-5)


def test_a_size_prints_as_its_value(capsys):
    f = nb.compile(lambda x: nb.debug.print("{} rows", x.shape[0]), dynamic_dims=BATCH)
    f(nb.ones(2)), f(nb.ones(3))
    assert capsys.readouterr().out == "2 rows\n3 rows\n"


def test_what_a_polynomial_can_say_needs_no_new_trace():
    def f(x):
        (n,), total = x.shape, x.type.size
        assert isinstance(n, int) and n == total == nb.size(x) and n > 0 and n != None  # noqa: E711
        both = nb.concatenate([x, x]).reshape(*copy.deepcopy(nb.broadcast_shapes((2, 1), x.shape)))
        return both[:, n - 1] + nb.arange(2 * n)[-n], 3 * n // n, n + 1

    compiled = nb.compile(f, dynamic_dims=BATCH, fullgraph=True)
    for size in (4, 1, 5):
        found, expected = compiled(nb.ones(size)), f(nb.ones(size))
        assert (found[0].tolist(), *found[1:]) == (expected[0].tolist(), *expected[1:])
    assert compiled.stats.misses == 1


def masked_mean(params, batch, mask=None):
    scores = params["w"][batch["tokens"]].sum(1) * batch["weights"] + params["b"]
    return (scores if mask is None else scores * mask).mean()


@pytest.mark.parametrize("backend", ["numpy", pytest.param("max", marks=pytest.mark.max)])
def test_dynamic_sizes_go_by_an_arguments_name(backend):
    dims = {"batch": {0: "n"}, "batch['tokens']": {-1: "length"}, "mask": {0: "n"}}
    params = {"w": nb.arange(4), "b": nb.ones(())}
    batch = lambda n, length: {"weights": nb.arange(n), "tokens": nb.full((n, length), 2, int)}
    f = nb.compile(masked_mean, dynamic_dims=dims, backend=backend)
    exported = nb.export(masked_mean, params, batch=batch(2, 3), dynamic_dims=dims)
    for n, length in (2, 3), (5, 1), (7, 4):
        mean = length * (n - 1) + 1
        assert f(params, batch(n, length)) == mean == exported(params, batch=batch(n, length))
        assert f(params, mask=nb.full((n,), 2.0), batch=batch(n, length)) == 2 * mean
    assert f.stats.misses == 2


def test_a_modules_arguments_are_those_of_its_forward():
    f = nb.compile(nb.nn.Linear(2, 3), dynamic_dims={"x": {0: "n"}})
    assert [f(nb.ones((n, 2))).shape for n in (4, 5)] == [(4, 3), (5, 3)] and f.stats.misses == 1


@pytest.mark.parametrize(
    "dims, text",
    [
        ({"bat": {0: "n"}}, r'names bat, which holds no array. The arrays are params\["w"\]'),
        ({"batch.token": {0: "n"}}, "names batch.token, which holds no array"),
        ({"batch": {1: "n"}}, r'axis 1 of batch\["weights"\], which has shape \(2,\)'),
        ({"batch": {0: "n"}, "batch.tokens": {0: "m"}}, r'axis 0 of batch\["tokens"\] twice'),
    ],
)
def test_a_name_that_does_not_fit_is_refused(dims, text):
    batch = {"tokens": nb.zeros((2, 3), int), "weights": nb.ones(2)}
    with pytest.raises(ValueError, match=text):
        nb.compile(masked_mean, dynamic_dims=dims)({"w": nb.ones(1), "b": 0}, batch)
