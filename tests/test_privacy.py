"""A whole DP-SGD step, against a loop over the examples and against Opacus."""

import math
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from runners import everywhere

import nabla as nb
from nabla import nn

B, KEY = 11, nb.random.key(3)
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(B, 48)).astype("float32"), RNG.integers(4, size=B)
AIM = 1 - 2**-14  # the share of its bound that private_grad clips to in float32
MASK = np.arange(B) % 4 > 0


class Net(nn.Module):
    """With a frozen layer, and a buffer that has a gradient."""

    def __init__(self):
        self.first, self.body, self.head = nn.Linear(48, 64), nn.Linear(64, 80), nn.Linear(80, 4)
        self.first.freeze()
        self.register_buffer("gain", nb.full((64,), 0.5))

    def forward(self, x):
        return self.head(nb.tanh(self.body(self.first(x) * self.gain)))


@pytest.fixture
def net():
    nb.seed(0)
    return Net()


def loss(net, x, y):
    return -nb.log_softmax(net(x).reshape(-1))[y]


def named(tree):
    return {name: np.asarray(x, float) for name, x in tree.state_dict().items()}


def by_a_loop(net, x, y, bounds):
    """The sum by name, and each bound's norms. A bound covers the trained names that start so."""
    total = {name: 0 * value for name, value in named(net).items()}
    norms = {start: [] for start in bounds}
    for example in zip(x, y):
        grads = named(nb.grad(loss)(net, *example))
        for start, bound in bounds.items():
            own = [k for k in grads if k.startswith(start) and k.startswith(("body", "head"))]
            norms[start].append(norm := math.sqrt(sum((grads[k] ** 2).sum() for k in own)))
            total |= {k: total[k] + grads[k] * min(1, bound / norm) for k in own}
    return total, norms


def assert_same(found, expected, atol=2e-6):
    for name, value in named(found).items():
        assert_allclose(value, expected[name], rtol=2e-5, atol=atol, err_msg=name)


@everywhere
@pytest.mark.parametrize("chunk_size", [None, 4])
def test_a_module_is_clipped_on_what_trains(net, run, chunk_size):
    with_aux = lambda *args: (value := loss(*args), {"loss": value, "name": "text"})
    clipped = nb.clipped_grad(with_aux, 5.0, return_norms=True, has_aux=True, chunk_size=chunk_size)
    total, norms, aux = run(clipped)(net, X, Y, mask=MASK)
    expected, wanted = by_a_loop(net, X[MASK], Y[MASK], {"": 5.0})
    assert min(wanted[""]) < 5 < max(wanted[""])
    assert_same(total, expected)
    assert_allclose(np.asarray(norms)[MASK], wanted[""], rtol=1e-5)
    losses = [float(loss(net, *example).detach()) for example in zip(X, Y)]
    assert_allclose(aux["loss"], losses * MASK, rtol=1e-5)
    assert aux["name"] == "text" and not np.asarray(norms)[~MASK].any()


@everywhere
def test_each_layer_has_its_own_bound(net, run):
    bounds = {"body": 0.5, "head.weight": 2.0, "head.bias": 0.1}
    total, norms = run(nb.clipped_grad(loss, bounds, return_norms=True, chunk_size=6))(net, X, Y)
    expected, wanted = by_a_loop(net, X, Y, bounds)
    assert_same(total, expected)
    for name in bounds:
        assert_allclose(norms[name], wanted[name], rtol=1e-5)


def test_bounds_are_a_prefix_of_any_tree(net):
    linear = lambda p, x: (p["a"][0] + p["a"][1] + p["b"]) * x
    params, x = {"a": [1.0, 1.0], "b": 1.0, "steps": 3}, np.array([3.0, 4.0], "float32")
    total = nb.clipped_grad(linear, {"a": 2**0.5, "b": 3.5, "steps": None})(params, x)
    assert_allclose([*total["a"], total["b"]], [2, 2, 6.5], rtol=1e-6)
    each = nb.clipped_grad(loss, nb.tree_map(lambda _: 0.1, net))(nb.trainable(net), X, Y).module
    names = "body.weight", "body.bias", "head.weight", "head.bias"
    expected, _ = by_a_loop(net, X, Y, dict.fromkeys(names, 0.1))
    assert_allclose(each.head.bias, expected["head.bias"], atol=1e-6)
    assert each.gain is None and each.first.weight is None


@pytest.mark.parametrize("run", [lambda f: f, nb.compile])
def test_a_chunk_size_changes_nothing_not_even_dropout(run):
    model = nn.Sequential(nn.Linear(48, 8), nn.Dropout(0.5), nn.Linear(8, 4))
    results = []
    for chunk_size in None, 1, 5, B, 100:
        nb.seed(1)
        clipped = run(nb.clipped_grad(loss, 1.0, return_norms=True, chunk_size=chunk_size))
        results.append([clipped(model, X[[0] * B], Y[[0] * B]) for _ in range(2)])
    (_, first), (_, second) = results[0]
    assert len(set(first.tolist() + second.tolist())) > B  # each example and call has its own mask
    for result in results[1:]:
        for x, y in zip(nb.tree_leaves(result), nb.tree_leaves(results[0]), strict=True):
            assert_allclose(x, y, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("backend", ["numpy", pytest.param("max", marks=pytest.mark.max)])
@pytest.mark.parametrize("chunk_size", [None, 4])
def test_poisson_batches_of_any_size_share_a_trace(net, backend, chunk_size):
    private = nb.private_grad(loss, 1.0, 0.0, 5, chunk_size=chunk_size)
    sizes = {"x": {0: "n"}, "y": {0: "n"}}
    step = nb.compile(lambda net, x, y: private(net, x, y), dynamic_dims=sizes, backend=backend)
    for n in 3, 8, B, 1, 0:
        expected, _ = by_a_loop(net, X[:n], Y[:n], {"": AIM})
        assert_same(step(net, X[:n], Y[:n]), {k: x / 5 for k, x in expected.items()}, 1e-6)
        assert step.stats.misses == 1 + (n == 0)


def test_chunks_bound_the_memory_and_do_not_drift():
    w, x = nb.zeros((50, 50)), nb.ones((601, 50))
    elementwise = lambda w, x: nb.sin(w * x).sum()  # whose gradient has no factors
    clipped = nb.clipped_grad(elementwise, 100.1 * 50 / 1000, chunk_size=2)
    tracemalloc.start()
    total = clipped(w, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 601 * 2500 * 4 / 4
    assert_allclose(total, 601 * 0.1001, rtol=5e-7)


@pytest.mark.parametrize("run", [lambda f: f, lambda f: nb.compile(f, backend="numpy")])
def test_a_chunk_of_gradients_is_not_built_either(run):
    w, x = nb.zeros((400, 300)), nb.asarray(RNG.normal(size=(99, 400)), "float32")
    private = run(nb.private_grad(lambda w, x: nb.sin(x @ w).sum(), 1.0, 0, 1, chunk_size=50))
    tracemalloc.start()
    total = private(w, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50 * w.size * 4 / 3
    directions = x / nb.linalg.norm(x, axis=1, keepdims=True)
    assert_allclose(total[:, 0], AIM * directions.sum(0) / 300**0.5, atol=1e-6)


def test_a_chunked_sum_has_a_derivative():
    w = nb.asarray(X.T[:, :3])
    f = lambda w, n: nb.clipped_grad(lambda w, x: nb.sin(x @ w).sum(), 1.0, chunk_size=n)(w, X)
    slopes = [nb.grad(lambda w, n: (f(w, n) ** 2).sum())(w, n) for n in (None, 4)]
    assert_allclose(*slopes, rtol=1e-4, atol=1e-4)


@everywhere
@pytest.mark.parametrize("bounds", [{"body": 0.5, "head": 1.0}, 1.0])
def test_an_example_that_is_not_finite_adds_nothing(net, run, bounds):
    x = X.copy()
    x[0, 3], x[4], x[8, :2] = np.nan, np.inf, (np.inf, -np.inf)
    clipped = nb.clipped_grad(loss, bounds, skip_nonfinite=True, return_norms=True)
    total, norms = run(clipped)(net, x, Y)
    assert_same(total, named(clipped(net, X[MASK], Y[MASK])[0]))
    assert_array_equal(np.isfinite(nb.tree_leaves(norms)[0]), MASK)


@everywhere
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_no_example_moves_a_private_gradient_past_its_bound(run, dtype):
    w, x = np.zeros((96, 80), dtype), RNG.normal(size=(4, 3, 96)).astype(dtype)
    c, only = RNG.normal(size=(4, 3, 80)).astype(dtype), np.arange(4) == 1
    private = run(nb.private_grad(lambda w, x, c: ((x @ w) * c).sum(), 0.3, 0, 1))
    norm = lambda x, c: np.linalg.norm(np.asarray(private(w, x, c, mask=only), float))
    for scale in *10 ** RNG.uniform(0, 8, 12), 1e18, 1e35:
        assert 0.2999 < norm(x * float(scale), c) <= 0.3
    x[:, 1:], c[:, 1], c[:, 2] = x[:, :1], -c[:, 0], 0  # uses that nearly cancel
    for gap in 0.5, 0.1, 1e-3:
        apart = c + (gap * c[::-1, :1] * [[1], [0], [0]]).astype(dtype)
        assert 0.2999 < norm(x * 1e3, apart) <= 0.3
    for bad in np.inf, np.nan:
        assert norm(x * bad, c) == 0


@everywhere
def test_the_noise_has_the_deviation_that_the_bounds_need(net, run):
    bounds = {"first": 50.0, "body": 3.0, "head": 4.0}
    grads = named(run(nb.private_grad(loss, bounds, 2.0, 20))(net, X[:0], Y[:0], key=KEY))
    noise = np.concatenate([grads.pop(k).ravel() for k in [*grads] if k[:4] in ("body", "head")])
    assert not any(x.any() for x in grads.values())
    assert noise.std() == pytest.approx(2 * 5 / 20, rel=0.03) and abs(noise.mean()) < 0.03
    assert np.mean(noise**4) == pytest.approx(3 * 0.5**4, rel=0.15)
    assert len(set(noise)) > 0.999 * noise.size  # no two leaves share their draws


def test_a_private_gradient_is_its_parts(net):
    total = nb.add_noise(nb.clipped_grad(loss, 0.7 * AIM)(net, X, Y), 1.5 * 0.7, KEY)
    with_aux = lambda *args: (loss(*args), args[-1])
    private = lambda c, z, n: nb.private_grad(with_aux, c, z, n, has_aux=True)(net, X, Y, key=KEY)
    compiled = nb.compile(private)
    compiled(1.0, 1.0, 1)
    grads, labels = compiled(0.7, 1.5, 8)
    assert_same(grads, {k: x / 8 for k, x in named(total).items()}, atol=1e-5)
    assert labels.tolist() == Y.tolist() and compiled.stats.misses == 1


def test_16_bit_sums_are_rounded_after_the_noise():
    x = nb.ones((257, 4000), "bfloat16")  # 257 is 256 in bfloat16
    private = nb.private_grad(lambda w, x: w @ x, 100.0, 0.02, 1)
    total = private(nb.zeros(4000, "bfloat16"), x, key=KEY)
    assert total.dtype == nb.bfloat16
    assert np.asarray(total, float).mean() == pytest.approx(257, abs=0.15)


def test_noise_goes_to_what_trains_alone(net):
    tree = {"net": net, "norm": nn.BatchNorm(3), "step": 7, "ids": nb.asarray([1, 2]), "w": 1.0}
    noisy = nb.add_noise(tree, 10.0)
    for key in "net", "norm":
        before, after = named(tree[key]), named(noisy[key])
        changed = {name for name in before if (before[name] != after[name]).any()}
        assert changed == {k for k, x in tree[key].named_parameters() if x.requires_grad}
    assert noisy["step"] == 7 and noisy["ids"].tolist() == [1, 2] and noisy["w"] != 1


@everywhere
def test_the_system_seeds_every_draw_afresh(run):
    noise = lambda *_: nb.add_noise(nb.zeros(3), 1.0)
    looped = lambda: nb.scan(lambda c, _: (c, noise()), 0, None, length=4)[1]
    draws = run(lambda: nb.concatenate([nb.stack([noise(), noise()]), looped(), nb.vmap(noise)(Y)]))
    rows = []
    for _ in range(3):
        nb.seed(0)
        rows += map(tuple, draws().tolist())
    assert len(set(rows)) == len(rows) == 3 * (6 + B)
    keyed = run(lambda key: nb.add_noise(nb.zeros(3), 1.0, key))
    assert keyed(KEY).tolist() == keyed(KEY).tolist() != keyed(nb.random.key(4)).tolist()


def test_a_derivative_never_draws_the_noise_again():
    noisy = lambda x, key=None: nb.add_noise(x, 1.0, key)
    with pytest.raises(nb.errors.NotDifferentiableError, match="noise that has no key"):
        nb.grad(nb.checkpoint(lambda x: nb.exp(noisy(x))))(0.0)
    value, slope = nb.value_and_grad(nb.checkpoint(lambda x: nb.exp(noisy(x, KEY))))(0.0)
    assert value == slope and nb.grad(nb.checkpoint(noisy))(0.0) == 1
    x, f = nb.zeros((), requires_grad=True), nb.compile(lambda x, key: nb.exp(noisy(x, key)))
    with pytest.raises(nb.errors.NotDifferentiableError, match="noise that has no key"):
        f(x, None).backward()
    (value := f(x, KEY)).backward()
    assert value == x.grad


def test_a_file_does_not_keep_one_seed_from_the_system():
    with pytest.raises(TypeError, match="cannot be saved"):
        nb.export(lambda x: nb.add_noise(x, 1.0), X)


def test_batch_norm_cannot_mix_examples():
    image_loss = lambda model, x: (model(x[None]) ** 3).sum()
    x = X.reshape(B, 12, 4)
    with pytest.raises(RuntimeError, match=r"BatchNorm cannot update .* model.eval"):
        nb.private_grad(image_loss, 1.0, 1.0, B)(nn.BatchNorm(4), x)
    with pytest.raises(NameError, match="batch"):
        nb.private_grad(image_loss, 1.0, 1.0, B)(nn.BatchNorm(4, axis_name="batch"), x)
    grads = nb.private_grad(image_loss, 1.0, 1.0, B)(nn.BatchNorm(4).eval(), x)
    assert np.asarray(grads.weight).all() and not np.asarray(grads.running_var).any()


def test_bad_options_are_refused(net):
    for error, message, call in [
        (ValueError, "no bound for params.head", lambda: {"body": 1.0}),
        (ValueError, "entry for 'tail'", lambda: {"body": 1.0, "head": 1.0, "tail": 1.0}),
        (ValueError, r'max_norm\["head"\] must be positive', lambda: {"body": 1.0, "head": 0}),
        (ValueError, "max_norm must be finite", lambda: math.inf),
        (TypeError, "max_norm must be one number", dict),
    ]:
        with pytest.raises(error, match=message):
            nb.private_grad(loss, call(), 1.0, B)(net, X, Y)
    for message, options in [
        ("noise_multiplier must be finite and at least 0", (-1.0, B)),
        ("noise_multiplier must be finite", (math.nan, B)),
        ("expected_batch_size must be finite and positive", (1.0, 0)),
    ]:
        with pytest.raises(ValueError, match=message):
            nb.private_grad(loss, 1.0, *options)
    with pytest.raises(ValueError, match="chunk_size must be at least 1"):
        nb.clipped_grad(loss, 1.0, chunk_size=0)
    with pytest.raises(ValueError, match=f"mask has 3, .* has {B}"):
        nb.clipped_grad(loss, 1.0, chunk_size=2)(net, X, Y, mask=MASK[:3])
    with pytest.raises(TypeError, match="key must be None or from nb.random.key, but is 0"):
        nb.add_noise(X, 1.0, 0)
    with pytest.raises(TypeError, match="a leaf is complex64"):
        nb.add_noise(X + 1j, 1.0)


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("per_layer", [False, True])
def test_a_step_is_that_of_opacus(per_layer):
    opacus = pytest.importorskip("opacus", reason="Opacus is the reference")
    import torch
    from torch import nn as t

    torch.manual_seed(0)
    layers = t.Embedding(30, 8), t.Conv1d(6, 5, 3), t.Tanh(), t.LayerNorm(6), t.Flatten()
    theirs = t.Sequential(*layers, t.Linear(30, 40), t.Tanh(), t.Linear(40, 4))
    theirs[5].bias.requires_grad_(False)
    ids, labels = torch.randint(30, (B, 6)), torch.tensor(Y)
    ours = nb.from_torch(theirs, ids)
    trained = {name: x for name, x in theirs.named_parameters() if x.requires_grad}
    bounds = {name: 0.1 * k for k, name in enumerate(trained, 1)} if per_layer else 2.0
    example = lambda model, ids, y: loss(model, ids[None], y)
    grads = nb.compile(nb.private_grad(example, bounds, 0, 16, chunk_size=4))(ours, ids, labels)
    kind = opacus.optimizers.DPPerLayerOptimizer if per_layer else opacus.optimizers.DPOptimizer
    optimizer = kind(
        torch.optim.SGD(trained.values(), 0.1),
        noise_multiplier=0,
        max_grad_norm=[AIM * x for x in bounds.values()] if per_layer else AIM * bounds,
        expected_batch_size=16,
    )
    t.functional.cross_entropy(opacus.GradSampleModule(theirs)(ids), labels).backward()
    optimizer.step()
    expected = {name: x.grad.numpy() for name, x in trained.items()}
    assert_same(grads, expected | {"5.bias": 0})
