"""Modules as pytrees, and under each transform."""

import copy
import gc
import pickle
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nabla as nb
from nabla import nn
from nabla.interpreters.record import Application
from nabla.nn import optim

X = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nb.ones((3,), requires_grad=True)
        self.offset = nb.zeros((3,))
        self.layers = [nn.Linear(3, 3), nn.Linear(3, 3)]
        self.heads = {"a": nn.Linear(3, 1, bias=False)}
        self.first = self.layers[0]
        self.layers[1].weight = self.first.weight
        self.sizes = [3, (3, 1)]

    def forward(self, x):
        x = x * self.scale + self.offset
        for layer in self.layers:
            x = nb.tanh(layer(x))
        return self.heads["a"](x)


def loss(model, x=X):
    return (model(x) ** 2).mean()


def train_step(model, state, total):
    value, grads = nb.value_and_grad(loss)(model)
    return *optim.adamw_update(model, grads, state, lr=0.01), total + value


@pytest.fixture(autouse=True)
def seeded():
    nb.seed(0)


def test_names_follow_assignment_and_list_shared_things_once():
    names = ["scale", "layers.0.weight", "layers.0.bias", "layers.1.bias", "heads.a.weight"]
    model = Net()
    assert [name for name, _ in model.named_parameters()] == names
    assert list(model.state_dict()) == [*names, "offset"]
    assert len(list(model.modules())) == 4
    assert nb.tree_structure(model).paths()[:3] == [".scale", ".offset", ".first.bias"]
    assert repr(nn.Sequential(nn.Linear(4, 8), nn.ReLU())) == (
        "Sequential(\n  (0): Linear(in_features=4, out_features=8, bias=True)\n  (1): ReLU()\n)"
    )


def test_a_tied_weight_gets_the_sum_of_its_gradients():
    tied = Net()
    apart = copy.deepcopy(tied)
    apart.layers[1].weight = apart.first.weight.detach()
    one, two = nb.grad(loss)(tied), nb.grad(loss)(apart)
    assert type(one) is Net
    assert_allclose(one.first.weight, two.first.weight + two.layers[1].weight, atol=1e-7)


@pytest.mark.parametrize(
    "rebuilt",
    [
        lambda m: nb.tree_map(lambda x: x + 0, m),
        lambda m: nb.compile(lambda m: m)(m),
        lambda m: nb.fori_loop(0, 2, lambda i, m: m, m),
        lambda m: pickle.loads(pickle.dumps(m)),
        copy.deepcopy,
    ],
)
def test_a_rebuilt_module_keeps_ties_roles_and_its_own_gradients(rebuilt):
    model = Net()
    model.heads["a"].freeze()
    other = rebuilt(model)
    assert other.first is other.layers[0] and other.layers[1].weight is other.first.weight
    assert nb.tree_structure(other) == nb.tree_structure(model) and other.sizes == [3, (3, 1)]
    loss(other).backward()
    assert model.scale.grad is None and other.heads["a"].weight.grad is None
    assert_allclose(other.scale.grad, nb.grad(loss)(model).scale, atol=1e-7)


@pytest.mark.parametrize("captured", [False, True])
def test_compile_sees_every_change_to_a_module(captured):
    model = nn.Sequential(Net(), nn.Dropout(1.0))
    compiled = nb.compile(model) if captured else nb.compile(lambda m, x: m(x))
    net = model[0]
    changes = [
        model.eval,
        lambda: net.layers.append(nn.Linear(3, 3)),
        lambda: net.heads.update(a=nn.Linear(3, 1)),
        lambda: setattr(net, "scale", nb.full((3,), 2.0)),
        lambda: net.offset.__setitem__(0, 1.0),
        lambda: net.layers.reverse(),
        model.train,
    ]
    for change in [lambda: None, *changes]:
        change()
        assert_allclose(compiled(X) if captured else compiled(model, X), model(X), atol=1e-6)


def steps_alive():
    return sum(type(x) is Application for x in gc.get_objects())


def by_hand(model, state, total):
    value, grads = nb.value_and_grad(loss)(model)
    return nb.tree_map(lambda p, g: p - 0.1 * g, model, grads), state, total + value


@pytest.mark.parametrize("step", [train_step, by_hand, nb.compile(train_step), nb.compile(by_hand)])
def test_functional_training_gathers_no_history(step):
    first = model = Net()
    state, total, before = optim.adamw_init(model), nb.zeros(()), steps_alive()
    for _ in range(4):
        model, state, total = step(model, state, total)
        model(X)  # an eager evaluation, which makes the parameters leaves again
    assert steps_alive() <= before and not total.requires_grad
    assert loss(model) < loss(first)


def test_history_that_was_asked_for_goes_through_a_rebuilt_module():
    model = nn.Linear(3, 1)
    vector, rebuild = nb.ravel(model)
    vector = vector.detach().requires_grad_()
    loss(rebuild(vector)).backward()
    assert_allclose(vector.grad, nb.ravel(nb.grad(loss)(model))[0], atol=1e-6)

    def adapted(model):
        return loss(nb.tree_map(lambda p, g: p - 0.1 * g, model, nb.grad(loss)(model)))

    with nb.Tape():
        adapted(model).backward()
    assert_allclose(model.weight.grad, nb.grad(adapted)(model).weight, atol=1e-6)


def test_a_scaled_initial_value_is_a_parameter_but_a_kept_activation_is_not():
    model = nn.Linear(3, 1)
    model.gain = 0.1 * nb.ones(3, requires_grad=True)
    model.last = model(X * model.gain)
    model.last.sum().backward()
    assert model.gain.grad.all() and [name for name, _ in model.named_buffers()] == ["last"]


def test_compile_sees_settings_that_are_read_outside_a_call():
    class Scaler(nn.Module):
        def scale(self, x):
            return x * (2 if self.training else 1)

    model = Scaler()
    for compiled in nb.compile(model.scale), nb.compile(lambda x: model.scale(x)):
        for mode in True, False, True:
            assert_array_equal(model.train(mode).scale(X), compiled(X))
        assert compiled.stats.misses == 2


def test_a_rebuilt_module_shows_its_attributes_by_every_route():
    class Mixin:
        pass

    class Shadowed(nn.Linear):
        in_features = None

        @property
        def broken(self):
            return self.absent

    for cls in nn.Linear, Shadowed, type("Mixed", (Mixin, nn.Linear), {}):
        rebuilt = lambda cls=cls: nb.tree_map(lambda x: x, cls(3, 2))
        assert rebuilt().in_features == vars(rebuilt())["in_features"] == 3
        assert "weight" in dir(rebuilt()) and copy.copy(rebuilt()).weight.shape == (3, 2)
        (edited := rebuilt()).bias = None
        assert len(nb.tree_leaves(edited)) == 1
    with pytest.raises(AttributeError, match="absent"):
        _ = Shadowed(3, 2).broken


def test_a_module_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        model = nb.tree_map(lambda x: x + 0, Net())
        loss(model).backward()
        reference = weakref.ref(model.first.weight)
        del model
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("step", [train_step, by_hand, nb.compile(train_step)])
def test_frozen_parameters_stay(step):
    model = Net()
    model, state, _ = step(model, optim.adamw_init(model), 0.0)
    model.first.freeze()
    model.scale.requires_grad = False
    new, state, _ = step(model, state, 0.0)
    assert_array_equal(new.scale, model.scale)
    assert_array_equal(new.first.weight, model.first.weight)
    assert (new.layers[1].bias != model.layers[1].bias).all()
    assert len(list(new.trainable_parameters())) == 2
    assert (step(new.unfreeze(), state, 0.0)[0].scale != model.scale).all()


def test_optimizers_leave_buffers_and_accept_a_change_of_mode():
    model = Net()
    state = optim.adamw_init(model)
    assert state["m"].offset is None
    assert not train_step(model.eval(), state, 0.0)[0].offset.any()


def test_an_ensemble_is_made_and_run_by_vmap():
    models = nb.vmap(lambda: nn.Linear(3, 2), axis_size=4)()
    w = np.asarray(models.weight)
    assert w.shape == (4, 3, 2) and len(np.unique(w)) == w.size
    assert_allclose(nb.vmap(lambda m: m(X))(models), X @ w, atol=1e-6)
    assert len(list(models.parameters())) == 2


def test_dropout_draws_anew_for_each_step_and_each_example():
    layer, x = nn.Dropout(0.25), nb.ones((4, 500))
    step = nb.compile(lambda layer, x: nb.vmap(layer)(x))
    masks = np.concatenate([step(layer, x), step(layer, x)])
    assert len(np.unique(masks, axis=0)) == 8 and step.stats.misses == 1
    assert_allclose(np.unique(masks), [0, 4 / 3])
    assert abs((masks == 0).mean() - 0.25) < 0.03
    assert_array_equal(step(layer.eval(), x), x)


def through_grad(layer):
    def total(layer):
        y, layer = layer.apply(X)
        return y.sum(), (y, layer)

    return nb.grad(total, has_aux=True)(layer)[1]


def through_vmap(layer):
    layer.axis_name = "batch"
    return nb.vmap(layer.apply, out_axes=(0, None), axis_name="batch")(X)


def through_scan(layer):
    layer, ys = nb.scan(lambda layer, x: layer.apply(x)[::-1], layer, X[None])
    return ys[0], layer


@pytest.mark.parametrize(
    "run",
    [
        lambda layer: (layer(X), layer),
        lambda layer: (nb.compile(layer)(X), layer),
        lambda layer: (nb.compile(lambda m: m(X))(layer), layer),
        lambda layer: nb.jvp(layer.apply, (X,), (X,), has_aux=True)[::2],
        lambda layer: nb.cond(nb.asarray(True), lambda m: m.apply(X), lambda m: (X, m), layer),
        lambda layer: nb.checkpoint(lambda m: m.apply(X))(layer),
        through_grad,
        nb.compile(through_grad),
        through_vmap,
        through_scan,
    ],
)
def test_batch_norm_statistics_come_through(run):
    y, layer = run(nn.BatchNorm(3))
    assert_allclose(y, (X - X.mean(0)) / np.sqrt(X.var(0) + 1e-5), atol=1e-5)
    mean, variance = 0.1 * X.mean(0), 0.9 + 0.1 * X.var(0, ddof=1)
    assert_allclose(layer.running_mean, mean, atol=1e-6)
    assert_allclose(layer.running_var, variance, atol=1e-6)
    assert_allclose(layer.eval()(X), (X - mean) / np.sqrt(variance + 1e-5), atol=1e-5)


def test_compiled_statistics_have_no_history():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm(3))
    forward = nb.compile(model)
    for _ in range(2):
        (forward(X) ** 3).sum().backward()
    assert not model[1].running_mean.requires_grad and model[0].weight.grad.any()


def test_a_buffer_that_forward_rebinds_is_written_back():
    class Counter(nn.Module):
        def __init__(self):
            self.calls = nb.zeros(())

        def forward(self, x):
            self.calls = self.calls + 1
            return x

    counter = Counter()
    for call in [nb.compile(counter), nb.compile(lambda x, m: m(x))]:
        for _ in range(2):
            call(X) if call.__wrapped__ is counter else call(X, counter)
    assert counter.calls.item() == 4


def test_a_state_dict_is_a_snapshot_and_loads_all_or_nothing():
    model, other = Net(), Net()
    saved = model.state_dict()
    model.scale[0] = 5.0
    assert saved["scale"][0] == 1 and model.scale.is_leaf
    before = other(X)
    with pytest.raises(ValueError, match=r"offset has shape \(3,\), but was given \(4,\)"):
        other.load_state_dict(saved | {"offset": np.zeros(4)})
    with pytest.raises(ValueError, match=r"missing \[\], and unexpected \['x'\]"):
        other.load_state_dict(saved | {"x": 1})
    assert_array_equal(other(X), before)
    other.load_state_dict(model.state_dict())
    assert_array_equal(other(X), model(X))
    assert other.to("float64").to("cpu").first.weight.dtype == np.float64


def test_mistakes_are_named():
    with pytest.raises(RuntimeError, match=r"BatchNorm.*under grad.*model.apply"):
        nb.grad(loss)(nn.BatchNorm(3))
    with pytest.raises(ValueError, match="fewer than two values"):
        nb.vmap(nn.BatchNorm(3).apply)(X)
    with pytest.raises(ValueError, match=r"Linear.training is True in one, .* False in the other"):
        nb.tree_map(nb.add, nn.Linear(3, 3), nn.Linear(3, 3).eval())
    model = Net()
    model.first.parent = model
    with pytest.raises(ValueError, match="contains itself"):
        nb.tree_leaves(model)


@pytest.mark.parametrize("arrival", ["appended", "thawed"])
def test_a_parameter_that_arrives_unannounced_gathers_no_history(arrival):
    model = nn.Linear(3, 1)
    model.extras = []
    nb.tree_leaves(model)
    if arrival == "appended":
        model.extras.append(nb.ones(3, requires_grad=True))
    else:
        model.weight.requires_grad_(False).requires_grad_(True)
    updated = nb.tree_map(lambda x: 0.9 * x, model)
    assert all(x.is_leaf for x in nb.tree_leaves(updated))


def test_a_role_moves_with_its_tensor_in_a_list():
    model = nn.Module()
    model.items = [nb.ones(1, requires_grad=True), nb.ones(2)]
    model = nb.tree_map(lambda x: x.detach(), model)
    model.items.insert(0, nb.ones(3, requires_grad=True))
    assert [p.size for p in model.parameters()] == [3, 1]
    assert [b.size for b in model.buffers()] == [2]


def test_a_lenient_load_takes_what_matches_and_lists_the_rest():
    layer = nn.Linear(2, 1)
    bias = layer.bias.tolist()
    report = layer.load_state_dict({"weight": np.ones((2, 1)), "other": 0}, strict=False)
    assert (report.missing_keys, report.unexpected_keys) == (["bias"], ["other"])
    assert layer.weight.tolist() == [[1], [1]] and layer.bias.tolist() == bias
    with pytest.raises(ValueError, match="weight has shape"):
        layer.load_state_dict({"weight": np.ones(3)}, strict=False)


def test_flattening_changes_no_tensor():
    model, w = nn.Module(), nb.ones(3, requires_grad=True)
    model.extras = []
    model.extras.append(w)
    structure = pickle.loads(pickle.dumps(nb.tree_structure(model)))
    assert not nb.grad(lambda m: (m.extras[0] ** 2).sum())(model).extras[0].requires_grad
    structure.unflatten([2 * w]).extras[0].sum().backward()  # history that is asked for
    assert w.grad.tolist() == [2, 2, 2]


def test_a_parameter_that_is_thawed_alone_gives_an_average_no_history():
    model = nn.Linear(3, 1)
    average = copy.deepcopy(model)
    model.weight.requires_grad_(False).requires_grad_(True)
    assert nb.tree_map(lambda a, p: 0.9 * a + 0.1 * p, average, model).weight.is_leaf


COPIES = [lambda m: m, copy.deepcopy, lambda m: nb.tree_map(lambda x: x * 1, m)]


def trained(model):
    """The names of the parameters that get a gradient, on which both styles must agree."""
    total = lambda m: sum(x.sum() for x in nb.tree_leaves(m))
    slopes = nb.grad(total)(model)
    names = [name for name, slope in slopes.named_parameters() if slope.any()]
    assert names == [name for name, x in model.named_parameters() if x.requires_grad]
    return names


@pytest.mark.parametrize("copied", COPIES)
@pytest.mark.parametrize("thawed", [False, True])
@pytest.mark.parametrize(
    ("make", "asks"),
    [
        (lambda other: nb.ones((2, 2)), False),
        (lambda other: 0.5 * other.weight, False),
        (lambda other: nb.ones((2, 2), requires_grad=True), True),
        (lambda other: 0.5 * nb.ones((2, 2), requires_grad=True), True),
        (lambda other: other.weight, True),
    ],
)
def test_a_tensor_assigned_over_a_frozen_one_is_not_trained_silently(copied, thawed, make, asks):
    model, other = copied(nn.Linear(2, 2, bias=False).freeze()), nn.Linear(2, 2)
    if thawed:
        model.unfreeze()
    is_unclear = copied is COPIES[0] and not (thawed or asks)
    with pytest.warns(nb.errors.NablaWarning, match="was frozen") if is_unclear else nullcontext():
        model.weight = make(other)
    assert model.weight.is_leaf and other.weight.requires_grad
    assert trained(model) == (["weight"] if thawed or asks or is_unclear else [])
    model.weight = nb.ones((2, 2)).requires_grad_(False)
    assert trained(model) == []
    assert trained(model.unfreeze()) == ["weight"]


@pytest.mark.parametrize("copied", COPIES)
def test_roles_follow_a_list_that_is_assigned_in_another_order(copied):
    model = nn.Module()
    model.items = [nb.ones(1, requires_grad=True), nb.ones(2, requires_grad=True)]
    model.items[0].requires_grad = False
    model = copied(model)
    model.items = model.items[::-1]
    assert trained(model) == ["items.0"]


@pytest.mark.parametrize("copied", COPIES)
def test_a_tensor_assigned_over_a_late_parameter_is_a_parameter(copied):
    model = nn.Module()
    model.promoted, model.items = nb.ones(1), []
    model.promoted.requires_grad = True
    model.items.append(nb.ones(1, requires_grad=True))
    model = copied(model)
    model.promoted, model.items = nb.zeros(1), [nb.zeros(1)]
    assert trained(model) == ["promoted", "items.0"]


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_tie_to_a_copy_of_a_frozen_weight_is_frozen(copied):
    source, model = copied(nn.Linear(2, 2).freeze()), nn.Linear(2, 2)
    model.weight = source.weight
    assert trained(source) == [] and trained(model) == ["bias"]


@pytest.mark.parametrize(
    "transform",
    [
        nb.compile,
        lambda f: lambda m: nb.value_and_grad(f)(m)[0],
        lambda f: lambda m: nb.compile(nb.value_and_grad(f))(m)[0],
        lambda f: lambda m: nb.jvp(f, (m,), (m,))[0],
        lambda f: lambda m: nb.vmap(lambda m, _: f(m), in_axes=(None, 0))(m, nb.ones(2))[0],
        lambda f: lambda m: nb.scan(lambda m, _: (m, f(m)), m, None, length=1)[1][0],
        lambda f: lambda m: nb.value_and_grad(nb.checkpoint(f))(m)[0],
        lambda f: nb.compile(lambda m: f(copy.deepcopy(m))),
    ],
)
def test_a_parameter_requires_a_gradient_inside_a_transform_too(transform):
    model = nn.Linear(2, 3)
    model.load_state_dict({name: nb.ones_like(x) for name, x in model.state_dict().items()})
    penalty = transform(lambda m: sum((p**2).sum() for p in m.parameters() if p.requires_grad))
    assert penalty(model).item() == 9
    model.bias.requires_grad = False
    assert penalty(model).item() == 6
