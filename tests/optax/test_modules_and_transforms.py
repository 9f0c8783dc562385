"""Transformations on modules, under other transforms, in files, and misused."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from optimizer_table import NAMED, on, stepper

import nabla as nb
from nabla import nn, optax

X = nb.asarray(np.random.default_rng(0).normal(size=(5, 2)), "float32")


class Net(nn.Module):
    def __init__(self):
        self.layers = [nn.Linear(2, 2), nn.Linear(2, 2).freeze()]
        self.norm = nn.BatchNorm(2).eval()
        self.tied = self.layers[0].weight
        self.calls = nb.asarray(7)

    def forward(self, x):
        return self.norm(self.layers[1](self.layers[0](x))) @ self.tied


def loss(model):
    return ((model(X) - 1) ** 2).mean()


def training(tx, backend="eager"):
    def step(model, state):
        value, grads = nb.value_and_grad(loss)(model)
        extras = {"value": value, "grad": grads, "value_fn": loss}
        updates, state = optax.chain(tx).update(grads, (state,), model, **extras)
        return optax.apply_updates(model, updates), state[0]

    return on(backend, step)


def changed(before, after):
    old = before.state_dict()
    return {key for key, x in after.state_dict().items() if not np.array_equal(x, old[key])}


TRAINED = {"tied", "layers.0.bias", "norm.weight", "norm.bias"}
ON_MODULES = {name: NAMED[name](optax) for name in ("nadamw", "adafactor", "lamb", "muon")} | {
    "lbfgs": optax.lbfgs(),
    "wrapped": optax.apply_if_finite(
        optax.MultiSteps(optax.inject_hyperparams(optax.lion)(0.1, weight_decay=0.5), 2), 3
    ),
}


@pytest.mark.parametrize("name", ON_MODULES)
def test_a_module_trains_and_resumes_and_only_its_parameters_move(name, tmp_path):
    nb.seed(0)
    tx, model = ON_MODULES[name], Net()
    step, start = training(tx, "numpy"), (model, tx.init(model))
    paths = "".join(nb.tree_structure(start[1]).paths())
    assert "norm.weight" in paths and "running" not in paths and "layers[1]" not in paths
    middle = step(*start)
    end = step(*middle)
    assert changed(model, end[0]) == TRAINED and end[0].tied is end[0].layers[0].weight
    nb.save_checkpoint(tmp_path / "run", middle)
    assert not changed(end[0], step(*nb.load_checkpoint(tmp_path / "run", start))[0])
    assert step.stats.misses == 1
    assert not changed(end[0], step(*pickle.loads(pickle.dumps(middle)))[0])
    eager = training(tx)(*middle)
    assert_allclose(nb.ravel(eager[0])[0].detach(), nb.ravel(end[0])[0].detach(), atol=1e-5)


@pytest.mark.parametrize("backend", ["eager", "numpy"])
def test_freezing_thawing_and_a_change_of_mode_in_the_middle_of_a_run(backend):
    tx = optax.MultiSteps(optax.chain(optax.add_decayed_weights(0.1), optax.adagrad(0.1)), 2)
    step, model = training(tx, backend), Net()
    model, state = step(*step(model, tx.init(model)))
    model.layers[1].unfreeze(), model.norm.freeze(), model.layers[0].eval()
    halfway = step(model, state)
    assert not changed(model, halfway[0])
    new, after = step(*halfway)
    assert changed(model, new) == {"tied", "layers.0.bias", "layers.1.weight", "layers.1.bias"}
    sums = [optax.tree.get(s, "sum_of_squares") for s in (state, after)]
    assert_array_equal(sums[0].norm.weight, sums[1].norm.weight)
    grad = nb.grad(loss)(model).layers[1].bias + 0.1 * model.layers[1].bias.detach()
    assert_allclose(sums[1].layers[1].bias, 0.1 + grad**2, rtol=1e-5)


@pytest.mark.parametrize(
    "mask",
    [
        lambda model: pickle.loads(pickle.dumps(nb.tree_map(lambda p: p.ndim == 1, model))),
        lambda model: lambda tree: nb.tree_map(lambda p: p.ndim == 1, tree),
        lambda model: {"norm": True, "layers": False, "tied": False},
        lambda model: {"norm": True, "layers": [False, True], "tied": np.False_},
        lambda model: lambda tree: {"norm": False, "norm.weight": True, "norm.bias": 1} | REST,
    ],
    ids=["module", "function", "prefix", "nested prefix", "dotted names"],
)
def test_the_forms_of_a_mask(mask):
    model = nb.tree_map(lambda x: x + 1, Net())
    init, step = stepper(optax.adamw(0.1, weight_decay=0.5, mask=mask(model)))
    new, _ = step(model, nb.tree_map(nb.zeros_like, model), init(model))
    assert changed(model, new) == {"norm.weight", "norm.bias"}


REST = {"layers.0": False}  # which covers `tied` by its other name


def test_labels_by_prefix_and_masks_inside_them():
    params = {"net": Net(), "extra": {"a": nb.ones(2), "b": nb.ones(2)}, "empty": ()}
    labels = {"net": {"norm": "slow", "layers": "still", "tied": "still"}, "extra": "slow"}
    mask = {"net": True, "extra": {"b": False, "a": True}, "empty": True}
    slow = optax.chain(optax.add_decayed_weights(1.0, mask), optax.sgd(0.25))
    tx = optax.partition({"slow": slow, "still": optax.set_to_zero()}, labels | {"empty": "slow"})
    new, _ = stepper(tx)[1](params, nb.tree_map(nb.ones_like, params), tx.init(params))
    assert changed(params["net"], new["net"]) == {"norm.weight", "norm.bias"}
    assert (new["extra"]["a"].tolist(), new["extra"]["b"].tolist()) == ([0.5] * 2, [0.75] * 2)


def test_updates_are_zero_for_buffers_and_an_average_keeps_them():
    model, tx, average = Net(), optax.sgd(0.1), optax.ema(0.5)
    grads = nb.tree_map(nb.ones_like, model)
    assert not tx.update(grads, tx.init(model))[0].norm.running_var.any()
    doubled = nb.tree_map(lambda x: 2 * x, model)
    mean, _ = average.update(doubled, average.update(model, average.init(model))[1])
    for found, weight in [(mean, 5 / 3), (optax.incremental_update(doubled, model, 0.25), 1.25)]:
        assert_allclose(found.tied.detach(), weight * model.tied.detach(), rtol=1e-6)
        assert changed(doubled, found) <= TRAINED


def test_an_eager_loop_gathers_no_history_unless_a_tape_is_open():
    w, (init, step) = (
        nb.ones(2, requires_grad=True),
        stepper(optax.chain(optax.adamw(0.1), optax.ema(0.5))),
    )
    new, state = step(w, 3 * w, init(w))
    assert new.is_leaf and new.requires_grad
    assert not any(x.requires_grad for x in nb.tensor_leaves(state))
    init, step = stepper(optax.sgd(0.1))
    with nb.Tape() as tape:
        total = step(w, 3 * w, init(w))[0].sum()
    tape.backward(total)
    assert_allclose(w.grad, 0.7, rtol=1e-6)


def descend(make, steps=3):
    """The loss after some steps from `x`, with a setting that may be traced."""
    loss = lambda x: (nb.cosh(x) * nb.asarray([1.0, 30.0])).sum()

    def run(setting, x):
        tx = make(setting)

        def step(carry, _):
            value, grad = nb.value_and_grad(loss)(carry[0])
            updates, state = tx.update(grad, *carry[::-1], value=value, grad=grad, value_fn=loss)
            return (optax.apply_updates(carry[0], updates), state), None

        return loss(nb.scan(step, (x, tx.init(x)), length=steps)[0][0])

    return run


@pytest.mark.parametrize(
    "make",
    [
        lambda s: optax.chain(optax.clip_by_global_norm(9 * s), optax.adamw(s, b1=s, b2=1 - s)),
        lambda s: optax.chain(optax.apply_if_finite(optax.MultiSteps(optax.lamb(s), 2), 1)),
        lambda s: optax.lbfgs(
            9 * s, 2, linesearch=optax.scale_by_zoom_linesearch(4, curv_rtol=0.1)
        ),
    ],
    ids=["adamw", "wrapped", "lbfgs"],
)
def test_vmap_and_grad_through_a_run(make):
    run = descend(make)
    settings, xs = np.array([0.1, 0.3]), np.array([[1.0, -0.5], [2.0, 1.5]])
    values, slopes = nb.vmap(nb.value_and_grad(run))(settings, xs)
    single = nb.compile(run)
    for s, x, value, slope in zip(map(nb.asarray, settings), xs, values, slopes):
        assert_allclose(value, single(s, x), rtol=1e-12)
        assert_allclose(slope, (single(s + 1e-6, x) - single(s - 1e-6, x)) / 2e-6, 1e-5, 1e-7)


def test_injected_settings_can_be_set_without_a_new_trace():
    tx = optax.inject_hyperparams(optax.sgd)(learning_rate=0.5)
    update, state = nb.compile(tx.update), tx.init(1.0)
    for rate in (0.5, 0.25):
        state.hyperparams["learning_rate"] = nb.asarray(rate)
        step, state = update(nb.ones(()), state)
        assert step.item() == -rate
    assert update.stats.misses == 1


def test_a_search_finds_its_value_beside_a_parameter_of_that_name():
    params, loss, tx = {"value": nb.ones(2)}, lambda p: (p["value"] ** 2).sum(), optax.lbfgs()
    value, grad = optax.value_and_grad_from_state(loss)(params, state=tx.init(params))
    assert (value.item(), grad["value"].tolist()) == (2, [2, 2])


ONE = {"w": nb.ones(2)}


def once(tx, grads=ONE, params=ONE, **extras):
    return tx.update(grads, tx.init(ONE), params, **extras)


def square(params):
    return (params["w"] ** 2).sum()


MISTAKES = {
    "needs the parameters": lambda: once(optax.adamw(0.1), params=None),
    r'updates\["w"\] has shape \(3,\), but its mu': lambda: once(optax.adam(1), {"w": nb.ones(3)}),
    "structures differ": lambda: once(optax.adam(0.1), {"v": nb.ones(2)}),
    "expected the ScaleByAdamState": lambda: optax.adam(1).update(ONE, optax.sgd(1).init(ONE)),
    "The call is update": lambda: optax.adam(1).update(ONE, ONE, optax.adam(1).init(ONE)),
    "but its update has shape": lambda: optax.apply_updates(ONE, {"w": nb.ones((2, 2))}),
    "must both be floats": lambda: optax.apply_updates(nb.asarray([1]), nb.ones(1)),
    "other setting: cannot broadcast": lambda: once(optax.sgd(nb.ones((2, 1)))),
    "call it, as in adam": lambda: optax.chain(optax.adam),
    "b2 must be in": lambda: optax.adam(0.1, b2=1.0),
    "no effect without momentum": lambda: optax.sgd(0.1, nesterov=True),
    "no effect without weight_decay_rate": lambda: optax.adafactor(weight_decay_mask=True),
    "must be floating-point": lambda: optax.adam(0.1, mu_dtype="int8").init(ONE),
    "update takes no value": lambda: once(optax.scale(1), value=1),
    "needs True or False for": lambda: optax.masked(optax.scale(1), {"w": "yes"}).init(ONE),
    r"for params.layers\[0\].bias": lambda: optax.masked(
        optax.scale(1), {"norm": 1, "tied": 1}
    ).init(Net()),
    "entry for 'nrom'": lambda: optax.masked(optax.scale(1), {"nrom": True}).init(Net()),
    "agree on a tied": lambda: optax.masked(optax.scale(1), {"layers": 1, "tied": 0}).init(Net()),
    "has the label 'b'": lambda: optax.partition({"a": optax.scale(1)}, "b").init(ONE),
    "would round to 1": lambda: optax.inject_hyperparams(optax.adam)(1, b2=1 - 1e-8).init(ONE),
    "mask gave False": lambda: optax.inject_hyperparams(optax.adamw)(
        1, mask=lambda tree: nb.tree_map(lambda p: p.ndim > 1, tree)
    ).init(ONE),
    "positive integer": lambda: optax.MultiSteps(optax.sgd(1), 0),
    "lacks value, grad, value_fn": lambda: once(optax.lbfgs()),
    "keywords go to value_fn": lambda: once(optax.lbfgs(), value=2, grad=ONE, value_fn=square, x=1),
    "one value and gradient": lambda: optax.value_and_grad_from_state(square)(ONE, state=()),
    "must be a matrix": lambda: once(optax.contrib.scale_by_muon()),
    "need 1 boundaries": lambda: optax.join_schedules([abs, abs], []),
    "must be positive": lambda: optax.warmup_cosine_decay_schedule(0, 1, 5, 5),
    "but the targets": lambda: optax.l2_loss(nb.ones((3, 1)), nb.ones(3)),
    "for class numbers use": lambda: optax.softmax_cross_entropy(nb.ones((2, 2)), [0, 1]),
    "several parts": lambda: optax.tree.get(optax.adam(abs).init(ONE), "count"),
    "only a part of Optax": lambda: optax.yogi,
    "'prodigy'; Nabla has only": lambda: optax.contrib.prodigy,
    "nesterov=True": lambda: optax.nadam,
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((TypeError, ValueError, KeyError, AttributeError), match=message):
        MISTAKES[message]()


def test_a_view_of_trainable_leaves_takes_the_masks_of_its_module():
    view = nb.trainable(model := Net())
    grads = nb.grad(lambda m: m(X).sum())(view)
    for mask in (
        {"layers": False, "tied": False, "norm": True},
        nb.tree_map(lambda x: x.ndim == 1, model),
    ):
        tx = optax.masked(optax.set_to_zero(), mask)
        updates, _ = tx.update(grads, tx.init(view), view)
        assert updates.tied.any() and not updates.norm.bias.any()
