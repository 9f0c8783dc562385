"""Optimizers and schedules against their formulas in NumPy."""

import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nabla as nb
from nabla import nn
from nabla.nn import optim

START = np.array([0.5, -1.0, 2.0])


def expected(name, steps=4, lr=0.1, decay=0.2):
    """Descent on sum(sin(p))."""
    p, m, v = START, 0, 0
    for t in range(1, steps + 1):
        g = np.cos(p) + (0 if name == "adamw" else decay * p)
        if name == "sgd":
            change = m = 0.7 * m + g
        elif name == "rmsprop":
            v = 0.99 * v + 0.01 * g * g
            change = g / (np.sqrt(v) + 1e-8)
        else:
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            change = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        p = p - lr * (change + (decay * p if name == "adamw" else 0))
    return p


@pytest.mark.parametrize("cls", [optim.SGD, optim.Adam, optim.AdamW, optim.RMSProp])
@pytest.mark.parametrize("style", ["eager", "compiled", "loop", "in place", "pure step"])
def test_every_style_follows_the_formula(cls, style):
    name, params = cls.__name__.lower(), {"p": nb.asarray(START), "n": nb.asarray(3)}
    options = {"lr": 0.1, "weight_decay": 0.2} | ({"momentum": 0.7} if name == "sgd" else {})
    slope = nb.grad(lambda params: nb.sin(params["p"]).sum())
    step = lambda p, state: getattr(optim, f"{name}_update")(p, slope(p), state, **options)
    carry = params, getattr(optim, f"{name}_init")(params)
    if style == "loop":
        carry = nb.fori_loop(0, 4, lambda i, carry: step(*carry), carry)
    elif style in ("eager", "compiled"):
        run = step if style == "eager" else nb.compile(step)
        for _ in range(4):
            carry = run(*carry)
    else:
        optimizer = cls(params, **options)
        for _ in range(4):
            if style == "in place":
                nb.sin(params["p"].requires_grad_()).sum().backward()
                assert optimizer.step() is params
            else:
                optimizer.step(slope(optimizer.params))
                assert_array_equal(params["p"], START)
        carry = optimizer.params, optimizer.state_dict()
    assert_allclose(carry[0]["p"], expected(name), rtol=1e-10)
    assert carry[0]["n"] == 3 and carry[1]["step"] == 4


def branching(step):
    return 0.1 if step < 3 else 1 / math.sqrt(step)


SCHEDULES = [
    (optim.linear_schedule(1.0, 0.2, 4), [1, 0.8, 0.6, 0.4, 0.2, 0.2]),
    (optim.cosine_schedule(1.0, 5, warmup_steps=2, end=0.2), [0, 0.5, 1, 0.8, 0.4, 0.2, 0.2]),
    (optim.exponential_schedule(1.0, 0.25, 2), [1, 0.5, 0.25, 0.125]),
    (optim.exponential_schedule(1.0, 0.5, 2, staircase=True), [1, 1, 0.5, 0.5, 0.25]),
    (branching, [0.1, 0.1, 0.1, 3**-0.5, 0.5]),
]


@pytest.mark.parametrize("schedule, rates", SCHEDULES)
def test_a_schedule_does_not_retrace(schedule, rates):
    step = nb.compile(lambda state: optim.sgd_update(nb.zeros(()), -1.0, state, lr=schedule))
    state = optim.sgd_init(nb.zeros(()))
    for rate in rates:
        moved, state = step(state)
        assert_allclose(moved, rate, atol=1e-7)
    assert step.stats.misses == 1
    if schedule is not branching:
        assert_allclose(schedule(nb.asarray(range(len(rates)))), rates, atol=1e-6)


def test_changing_settings_do_not_retrace():
    @nb.compile
    def step(model, state, lr, decay, limit):
        grads = optim.clip_by_global_norm(nb.grad(lambda m: m(nb.ones(2)).sum())(model), limit)
        return optim.adamw_update(model, grads, state, lr=lr, weight_decay=decay)

    model = nn.Linear(2, 2)
    state = optim.adamw_init(model)
    for k in range(1, 6):
        model, state = step(model, state, 0.1 / k, 0.01 * k, 1.0 / k)
    assert (step.stats.misses, step.stats.hits, state["step"]) == (1, 4, 5)


def test_clipping():
    grads = {"a": nb.asarray([3.0]), "b": nb.asarray([4.0], "float16"), "c": None}
    clipped = optim.clip_by_global_norm(grads, 2.5)
    assert (clipped["a"].item(), clipped["b"].item(), clipped["b"].dtype) == (1.5, 2, np.float16)
    assert optim.clip_by_global_norm(grads, 9.0)["a"].item() == 3
    assert not optim.clip_by_global_norm(nb.zeros(2), 0.0).any()
    w = nb.ones(4, requires_grad=True)
    w.sum().backward()
    assert optim.clip_grad_norm_([w, w], 1.0).item() == 2 and w.grad.tolist() == [0.5] * 4


def test_half_precision_keeps_its_dtype_and_stays_finite():
    p = nb.ones(2, "float16")
    new, _ = optim.adam_update(p, nb.asarray([0, 1e-4], "float16"), optim.adam_init(p), lr=0.25)
    assert new.dtype == np.float16 and new.tolist() == [1, 0.75]


def test_an_update_is_differentiable():
    moved = lambda lr: optim.sgd_update(nb.ones(()), nb.full((), 3.0), lr=lr)[0]
    assert nb.grad(moved)(0.1).item() == -3


def test_mistakes_are_named():
    model = nn.Linear(2, 2)
    with pytest.raises(ValueError, match=r"params.bias has shape \(1, 2\), but its gradient"):
        optim.sgd_update(model, nn.Linear(2, 3), lr=0.1)
    with pytest.raises(ValueError, match="structures differ"):
        optim.sgd_update({"a": 1.0}, {"b": 1.0}, lr=0.1)
    with pytest.raises(TypeError, match="adamw_init"):
        optim.adamw_update(model, model, optim.sgd_init(model), lr=0.1)
    with pytest.raises(ValueError, match="beta2 must be in"):
        optim.Adam(model, lr=0.1, betas=(0.9, 1.0))
    with pytest.raises(RuntimeError, match="no parameter has a .grad"):
        optim.Adam(model, lr=0.1).step()
    with pytest.raises(ValueError, match="no parameters"):
        optim.Adam(iter([]), lr=0.1)
    with pytest.raises(ValueError, match="other shapes"):
        optim.Adam(model, lr=0.1).load_state_dict(optim.adam_init(nn.Linear(2, 3)))


GROUPS = {
    optim.SGD: ("SGD", {"momentum": 0.5, "weight_decay": 0.3}),
    optim.Adam: ("Adam", {"betas": (0.5, 0.7), "weight_decay": 0.3}),
    optim.AdamW: ("AdamW", {"eps": 0.1, "weight_decay": 0.3}),
    optim.RMSProp: ("RMSprop", {"alpha": 0.5, "eps": 0.1}),
}


def descend(lib, optimizer, params, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        sum(lib.sin(p).sum() for p in params).backward()
        optimizer.step()
    return np.array([p.tolist() for p in params])


@pytest.mark.peers
@pytest.mark.parametrize("cls", GROUPS)
def test_parameter_groups_behave_as_in_pytorch(cls):
    torch = pytest.importorskip("torch", reason="PyTorch is the reference")

    def run(lib, cls, make, settings):
        a, b, c, d = params = [make(START + i).requires_grad_() for i in range(4)]
        groups = [{"params": iter([a]), "lr": 0.5, **settings}, {"params": [b], "lr": 0.0}]
        optimizer = cls([*groups, {"params": [c], "name": "rest"}], lr=0.1, weight_decay=0.01)
        yield descend(lib, optimizer, params)
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] / 2 + 0.01
        optimizer.add_param_group({"params": [d], "weight_decay": 0.2})
        yield descend(lib, optimizer, params)
        resumed = cls([{"params": [p]} for p in params], lr=9.0)
        resumed.load_state_dict(optimizer.state_dict())
        yield descend(lib, resumed, params)
        assert optimizer.param_groups[2]["name"] == "rest"
        assert resumed.param_groups[1]["params"][0] is b

    name, settings = GROUPS[cls]
    wanted = run(torch, getattr(torch.optim, name), torch.tensor, settings)
    assert_allclose([*run(nb, cls, nb.asarray, settings)], [*wanted], rtol=1e-10)


def test_groups_take_modules_and_schedules_and_are_saved(tmp_path):
    def start():
        layer, w = nn.Linear(1, 1), nb.zeros((), requires_grad=True)
        groups = [{"params": layer, "lr": 0.0}, {"params": [w], "lr": lambda step: 10.0**step}]
        return layer, w, optim.SGD(groups)

    def step(layer, w, optimizer):
        (layer(nb.ones(1)).sum() - w).backward()
        optimizer.step()

    layer, w, optimizer = start()
    before = layer.weight.item()
    step(layer, w, optimizer), step(layer, w, optimizer)
    assert (layer.weight.item(), w.item()) == (before, 11)
    optimizer.param_groups[0]["lr"] = 1.0
    nb.save_checkpoint(tmp_path / "state", optimizer.state_dict())
    layer, w, optimizer = start()
    optimizer.load_state_dict(nb.load_checkpoint(tmp_path / "state", optimizer.state_dict()))
    before = layer.weight.item()
    step(layer, w, optimizer)
    assert_allclose([layer.weight.item(), w.item()], [before - 1, 100], rtol=1e-6)


@pytest.mark.parametrize("grouped", [False, True])
def test_a_compiled_update_and_a_pickle_follow_a_groups_settings(grouped):
    w = nb.ones(())
    optimizer = optim.SGD([{"params": [w]}] if grouped else [w], lr=0.5)
    moved = nb.compile(lambda p, state: nb.tree_leaves(optimizer.update(p, p, state)[0])[0])
    assert moved(optimizer.params, optimizer.state).item() == 0.5
    optimizer.lr = 0.75
    assert moved(optimizer.params, optimizer.state).item() == 0.25
    optimizer.param_groups[0]["lr"] = 0.25
    assert moved(optimizer.params, optimizer.state).item() == 0.75
    copy = pickle.loads(pickle.dumps(optimizer))
    assert nb.tree_leaves(copy.step(copy.params))[0].item() == 0.75
    assert ("param_groups" in copy.state_dict()) == grouped


def test_a_tree_that_only_looks_like_groups_is_trained():
    tree = [{"params": nb.ones(()), "scales": nb.ones(())}]
    assert nb.tree_leaves(optim.SGD(tree, lr=0.5).step(tree)) == [0.5, 0.5]


def test_no_setting_of_a_group_is_ignored():
    a, b = nb.ones(1), nb.ones(1)
    optimizer = optim.Adam([{"params": [a], "lr": 0.1, "betas": (0.5, 0.5)}])
    mistakes = {
        "cannot set 'nesterov'": lambda: optim.SGD([{"params": [a], "nesterov": True}], lr=1),
        "cannot set 'lr'": lambda: optim.Optimizer([{"params": [a], "lr": 0.1}]),
        "cannot set 'momentum'": lambda: optimizer.param_groups[0].update(momentum=0.9),
        "beta1 must be in": lambda: optimizer.param_groups[0].update(betas=(1.0, 0.5)),
        "its own lr": lambda: setattr(optimizer, "lr", 0.0),
        "its own betas": lambda: setattr(optimizer, "beta1", 0.0),
        "needs lr": lambda: optimizer.add_param_group({"params": [b]}),
        "in an earlier group": lambda: optimizer.add_param_group({"params": [a], "lr": 1}),
        "go in a list": lambda: optim.SGD({"params": [a], "lr": 0.5}, lr=1),
        "item 1 is not": lambda: optim.SGD([{"params": [a], "lr": 0.5}, b], lr=1),
        "item 0 is not": lambda: optim.SGD([{"parameters": [a], "lr": 0.5}], lr=1),
        "a set": lambda: optim.SGD([{"params": {a}}, {"params": [b]}], lr=1),
        "expected a state with": lambda: optim.RMSProp([a], lr=1).load_state_dict(
            optim.adam_init([a])
        ),
    }
    for message, mistake in mistakes.items():
        with pytest.raises((TypeError, ValueError, AttributeError), match=message):
            mistake()
    assert len(optimizer.param_groups) == 1


def test_a_state_loads_in_any_order_and_after_freezing():
    params = {"b": nb.ones(2), "a": nb.ones(3)}
    optimizer = optim.Adam(params, 0.1)
    optimizer.load_state_dict(nb.tree.map(lambda x: x, optimizer.state_dict()))
    assert_allclose(optimizer.step(params)["a"], [0.9] * 3, rtol=1e-6)
    with pytest.raises(ValueError, match="other shapes"):
        optimizer.load_state_dict(optim.adam_init({"a": nb.ones(2), "b": nb.ones(3)}))

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    saved = optim.Adam(model, lr=0.1).state_dict()
    model[0].freeze()
    (optimizer := optim.Adam(model, lr=0.1)).load_state_dict(saved)
    assert optimizer.m[0].weight is saved["m"][0].weight
