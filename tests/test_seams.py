"""Where features meet: compile, modules, the imperative style, control flow and custom rules."""

import copy
import pickle
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nabla as nb
from nabla import nn
from nabla.errors import NablaWarning, NotDifferentiableError

X = nb.asarray(np.arange(12, dtype=np.float32).reshape(4, 3))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_loop_sums_16_bit_gradients_in_32_bits(dtype):
    x, w = nb.ones(2560, dtype), nb.ones((), dtype)
    chunked = lambda w: nb.vmap(lambda r: r * w, chunk_size=1)(x).sum()
    gradient = nb.grad(chunked)(w)
    assert (gradient.item(), gradient.dtype) == (2560, w.dtype)


@nb.compile
def doubled(x):
    return 2 * x


def test_a_compiled_function_can_be_copied_and_pickled():
    assert pickle.loads(pickle.dumps(doubled)) is copy.deepcopy(doubled) is doubled
    model = nn.Sequential(nn.Linear(3, 1), nb.compile(nb.numpy.sum, static_argnames="axis"))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_array_equal(twin(X), model(X))


def test_an_iterator_is_refused_before_it_is_used_up():
    rows = iter([X, X])
    with pytest.raises(TypeError, match="rows is an iterator"):
        nb.compile(lambda rows, k: sum(rows) * float(k))(rows, 1.0)
    assert len(list(rows)) == 2


def test_compile_updates_parameters_in_place_as_eager_code_does():
    def by_operator(model):
        with nb.no_grad():
            for w in model.parameters():
                w -= 1

    def by_attribute():
        model.bias = model.bias - 1

    model = nn.Linear(3, 2)
    start, steps = model.bias.to_numpy(), [nb.compile(by_operator), nb.compile(by_attribute)]
    for _ in range(2):
        steps[0](model), steps[1]()
    assert_allclose(model.bias, start - 4, rtol=1e-6)
    assert model.bias.requires_grad and [f.stats.misses for f in steps] == [1, 1]


def test_freezing_a_captured_module_is_noticed():
    model = nn.Linear(3, 1)
    f = nb.compile(lambda: nb.grad(lambda m: m(X).sum())(model).bias)
    assert f().item() == 4
    nb.ones(1).requires_grad_()
    assert (f().item(), f.stats.misses) == (4, 1)
    model.freeze()
    assert f().item() == 0


@pytest.mark.parametrize(
    "through",
    [
        lambda f, m: nb.checkpoint(f)(m),
        lambda f, m: nb.cond(True, f, f, m),
        lambda f, m: nb.fori_loop(0, 1, lambda _, m: (f(m), m)[1], m),
        lambda f, m: nb.vmap(f)(nb.tree_map(lambda x: x[None], m)),
        lambda f, m: nb.compile(nb.checkpoint(f))(m),
    ],
)
def test_statistics_are_never_silently_lost(through):
    with pytest.raises(RuntimeError, match="model.apply"):
        through(lambda m: m(X), nn.BatchNorm(3))
    through(lambda m: m.apply(X), nn.BatchNorm(3))


@pytest.mark.parametrize(
    "hide",
    [
        lambda m: nb.compile(m.layer),
        lambda m: nb.checkpoint(m.layer),
        lambda m: m.layer.forward,
        lambda m: m.weighted,
        lambda m: lambda x: m.layer(x),
    ],
)
def test_parameters_behind_a_function_are_pointed_out(hide):
    class Net(nn.Module):
        def weighted(self, x):
            return self.layer(x)

        def scaled(self, x):
            return self.scale * x

    net = Net()
    net.layer, net.scale = nn.Linear(3, 1), 2.0
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        net.harmless = [net.scaled, nb.relu, lambda x: net.scale * x]
    with pytest.warns(NablaWarning, match="Net.f is a function that uses"):
        net.f = hide(net)


def test_a_loop_may_rebind_the_buffer_of_the_module_that_it_carries():
    counter = nn.Module()
    counter.count = nb.zeros(())

    def tick(_, m):
        m.count = m.count + 1
        return m

    loop = lambda m: nb.fori_loop(0, 3, tick, m).count
    assert loop(counter).item() == nb.compile(loop)(counter).item() == 3


def test_backward_goes_through_a_rule_that_calls_numpy():
    foreign = lambda f, x: nb.asarray(f(x.to_numpy()))
    sine = nb.custom_vjp(lambda x: foreign(np.sin, x))
    sine.defvjp(lambda x: (sine(x), x), lambda x, g: (foreign(np.cos, x) * g,))
    x = nb.array([0.5, 1.0], requires_grad=True)
    (sine(2 * x) ** 2).sum().backward()
    assert_allclose(x.grad, 2 * np.sin(4 * np.array([0.5, 1.0])), rtol=1e-5)
    with pytest.raises(NotDifferentiableError, match="close over"):
        nb.custom_vjp(lambda y: x * foreign(np.sin, y))(x)


def test_export_refuses_a_schedule_that_runs_in_python():
    step = lambda w, state: nn.optim.sgd_update(w, w, state, lr=lambda n: 1.0 if n < 2 else 0.1)
    with pytest.raises(TypeError, match="schedule that branches"):
        nb.export(step, [X], nn.optim.sgd_init([X]))


def test_a_loop_refuses_to_change_a_leaf_that_is_no_number():
    step = lambda suffix: lambda _, carry: {"name": carry["name"] + suffix, "n": carry["n"] + 1}
    assert nb.fori_loop(0, 2, step(""), {"name": "a", "n": 0})["n"].item() == 2
    with pytest.raises(TypeError, match=r"\"name\"\] is 'ab', but must stay 'a'"):
        nb.fori_loop(0, 2, step("b"), {"name": "a", "n": 0})
