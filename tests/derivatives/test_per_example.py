"""Statistics of per-example gradients, compiled, never build the gradients."""

import functools
import importlib
import inspect
import math
import runpy
import textwrap
from pathlib import Path

import numpy as np
import pytest

import nabla as nb
from nabla import nn
from nabla import numpy as xp
from nabla.ir import check_program
from nabla.passes import optimize, simplify
from nabla.passes.reorder import reorder

B, D = 24, 96
VIEWS = {"broadcast", "reshape", "transpose", "slice", "windows"}


def arrays(*shapes, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    return [nb.asarray((0.2 * rng.normal(size=shape)).astype(dtype)) for shape in shapes]


def tokens(*shape, below=200):
    return nb.asarray(np.random.default_rng(1).integers(below, size=shape))


def two_layers(params, x):
    w, b, v = params
    return nb.sum(nb.tanh(nb.tanh(x @ w + b) @ v))


def heads(params, x):
    return nb.sum(nb.tanh(xp.einsum("td,dhk->thk", x, params[0])))


def sliced_weight(params, x):
    (w,) = params
    return nb.sum(nb.tanh(x @ w[:, :D]) * (x @ w[:, D:]))


def flat_vector(params, x):
    (flat,) = params
    w, v = flat[: D * D].reshape(D, D), flat[D * D + D :].reshape(D, D)
    return two_layers((w, flat[D * D : D * D + D], v), x)


def convolution(params, x):
    return nb.sum(nb.tanh(nb.conv2d(x, params[0], padding=1, stride=2)))


def embedding(params, ids):
    table, positions = params
    return nb.sum(nb.tanh(table[ids] + positions[: len(ids)]) ** 3)


def tied_embedding(params, ids):
    (table,) = params
    return nb.sum(nb.tanh(nb.tanh(table[ids]) @ table.T))


def unrolled(params, x, steps=5):
    for _ in range(steps):
        x = nb.tanh(x @ params[0])
    return nb.sum(x)


def decayed(params, x):
    return two_layers(params, x) + 0.01 * nb.sum(params[0] ** 2)


MLP = (D, D), (D,), (D, D)
MODELS = {
    "dense": lambda: (two_layers, arrays(*MLP), *arrays((B, D), seed=1)),
    "sequence": lambda: (two_layers, arrays(*MLP), *arrays((B, 3, D), seed=1)),
    "heads": lambda: (heads, arrays((D, 4, D // 4)), *arrays((B, 3, D), seed=1)),
    "sliced weight": lambda: (sliced_weight, arrays((D, 2 * D)), *arrays((B, D), seed=1)),
    "flat vector": lambda: (flat_vector, arrays((2 * D * D + D,)), *arrays((B, D), seed=1)),
    "convolution": lambda: (convolution, arrays((3, 3, 24, 64)), *arrays((B, 4, 2, 24), seed=1)),
    "embedding": lambda: (embedding, arrays((200, D), (200, D)), tokens(B, 5, below=8)),
    "tied embedding": lambda: (tied_embedding, arrays((200, D)), tokens(B, 3, below=8)),
    "shared weight": lambda: (unrolled, arrays((D, D)), *arrays((B, D), seed=1)),
    "weight decay": lambda: (decayed, arrays(*MLP), *arrays((B, D), seed=1)),
}


def flat(grads):
    return xp.concatenate([g.reshape(-1) for g in grads])


def rows(grads):
    return xp.concatenate([g.reshape(g.shape[0], -1) for g in grads], axis=1)


def over_leaves(square):
    return lambda grads: xp.sqrt(sum(map(square, grads)))


NORMS = {
    "g * g": over_leaves(lambda g: (g * g).sum()),
    "g ** 2": over_leaves(lambda g: (g**2).sum()),
    "g ** 2.0": over_leaves(lambda g: xp.sum(g**2.0)),
    "square": over_leaves(lambda g: xp.square(g).sum()),
    "abs": over_leaves(lambda g: (abs(g) ** 2).sum()),
    "mean": over_leaves(lambda g: (g * g).mean() * math.prod(g.shape)),
    "axis by axis": over_leaves(lambda g: (g * g).sum(-1, keepdims=True).sum()),
    "linalg.norm": over_leaves(lambda g: nb.linalg.norm(g) ** 2),
    "vdot": over_leaves(lambda g: xp.vdot(g, g)),
    "einsum": over_leaves(lambda g: xp.einsum("...i,...i->...", g, g).sum()),
    "reshaped": over_leaves(lambda g: g.reshape(-1) @ g.reshape(-1)),
    "transposed": over_leaves(lambda g: (g.T * g.T).sum()),
    "widened": over_leaves(lambda g: (g.astype("float64") ** 2).sum().astype(g.dtype)),
    "norm of norms": lambda grads: nb.linalg.norm(xp.stack([nb.linalg.norm(g) for g in grads])),
    "concatenated": lambda grads: nb.linalg.norm(flat(grads)),
    "ravel": lambda grads: nb.linalg.norm(nb.ravel(grads)[0]),
}
SCALINGS = {
    "multiplied": lambda g, norm: g * xp.minimum(1.0, 20 / norm),
    "divided": lambda g, norm: g / xp.maximum(1.0, norm / 20),
    "both": lambda g, norm: 20 * g / xp.maximum(norm, 20),
    "where": lambda g, norm: xp.where(norm < 20, g, g / norm * 20),
}


def inside(norm=NORMS["g * g"], scaled=SCALINGS["multiplied"]):
    def statistic(gradient, x):
        def clipped(x):
            grads = gradient(x)
            return [scaled(g, norm(grads)) for g in grads]

        return [g.sum(0) for g in nb.vmap(clipped)(x)]

    return statistic


def outside(statistic):
    return lambda gradient, x: statistic(nb.vmap(gradient)(x))


def scales(grads):
    squares = sum((g**2).sum(tuple(range(1, g.ndim))) for g in grads)
    return 1 / xp.maximum(xp.sqrt(squares) / 20, 1)


def unravelled(gradient, x):
    def clipped(x):
        vector, unravel = nb.ravel(gradient(x))
        return unravel(vector / xp.maximum(nb.linalg.norm(vector), 1))

    return [g.mean(0) for g in nb.vmap(clipped)(x)]


STATISTICS = {
    "norms": lambda gradient, x: nb.vmap(lambda x: NORMS["g * g"](gradient(x)))(x),
    "clipped inside": inside(),
    "clipped outside": outside(lambda gs: [xp.tensordot(scales(gs), g, 1) for g in gs]),
    "mean": outside(lambda gs: [g.mean(0) for g in gs]),
    "variance": outside(lambda gs: [g.var(0) for g in gs]),
}
SPELLINGS = {
    **{name: inside(norm) for name, norm in NORMS.items()},
    **{name: inside(scaled=scaled) for name, scaled in SCALINGS.items()},
    "broadcast scales": outside(lambda gs: [(xp.transpose(g) * scales(gs)).mean(-1) for g in gs]),
    "einsum scales": outside(lambda gs: [xp.einsum("b,b...->...", scales(gs), g) for g in gs]),
    "rows": outside(lambda gs: (rows(gs) / nb.linalg.norm(rows(gs), axis=1, keepdims=True)).sum(0)),
    "unravelled": unravelled,
    "second moment": outside(lambda gs: [(g * g).mean(0) for g in gs]),
    "deviation of rows": outside(lambda gs: rows(gs).std(0)),
    "distance from the mean": outside(lambda gs: ((rows(gs) - rows(gs).mean(0)) ** 2).sum(1)),
    "reshaped scales": outside(
        lambda gs: [(g * scales(gs).reshape(-1, *[1] * (g.ndim - 1))).sum(0) for g in gs]
    ),
    "kernel": outside(lambda gs: rows(gs) @ rows(gs).T),
}


def largest_array(program):
    made = (v for e in program.walk() if e.primitive.name not in VIEWS for v in e.outputs)
    return max(v.type.size for v in made)


def assert_close(found, expected, tolerance=2e-4):
    for a, b in zip(nb.tree_leaves(found), nb.tree_leaves(expected), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        np.testing.assert_allclose(a, b, 0, tolerance * np.abs(b).max(), strict=True)


def assert_gradients_are_not_built(function, params, x):
    program = optimize(nb.trace(function, params, x))
    check_program(program)
    assert largest_array(program) < B * D * D / 2
    assert_close(nb.compile(function, backend="numpy")(params, x), function(params, x))


def of(statistic, loss):
    return lambda params, x: statistic(functools.partial(nb.grad(loss), params), x)


@pytest.mark.parametrize("statistic", STATISTICS)
@pytest.mark.parametrize("model", MODELS)
def test_each_kind_of_layer(model, statistic):
    loss, params, x = MODELS[model]()
    assert_gradients_are_not_built(of(STATISTICS[statistic], loss), params, x)


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("model", ["dense", "sequence", "tied embedding"])
def test_each_spelling(model, spelling):
    loss, params, x = MODELS[model]()
    assert_gradients_are_not_built(of(SPELLINGS[spelling], loss), params, x)


def is_left_alone(function, *args):
    program = simplify(nb.trace(function, *args))
    return reorder(program) is program


def test_the_example_that_opens_the_pass_is_true():
    _, code, _, before, _, _, _, after, *_ = inspect.getmodule(reorder).__doc__.split("\n\n")[1:]
    exec(textwrap.dedent(code), names := {"nb": nb})
    listed = lambda text: [line.split()[-2:] for line in text.splitlines()]
    made = lambda program: [[e.primitive.name, str(e.outputs[0].type)] for e in program.equations]
    w = nb.ones((300, 200))
    program = simplify(nb.trace(names["norms"], w, nb.ones((64, 8, 300))))
    assert made(program) == listed(before)
    optimized = optimize(program)
    _, result, *_ = optimized.equations[-1].inputs  # of the `cond`
    assert made(optimized.pruned([result])) == listed(before)[:2] + listed(after)
    assert is_left_alone(names["norms"], w, nb.ones((64, 800, 300)))


def test_what_cannot_gain_is_left_alone():
    loss, params, x = MODELS["dense"]()
    assert is_left_alone(of(outside(lambda gs: gs), loss), params, x)
    assert is_left_alone(of(outside(lambda gs: (gs, scales(gs))), loss), params, x)
    assert is_left_alone(of(outside(lambda gs: [abs(g).sum() for g in gs]), loss), params, x)
    assert is_left_alone(nb.grad(loss), params, x)
    assert is_left_alone(of(inside(), loss), params, *arrays((B, 4 * D, D)))  # a long sequence


def test_one_layer_that_cannot_be_factored_does_not_stop_the_others():
    def norms(grads):
        w, _, v = grads
        return (rows([w.reshape(B, 64, 144).swapaxes(1, 2), v]) ** 2).sum(1)

    loss, params, x = MODELS["dense"]()
    function = of(outside(norms), loss)
    dots = [e for e in optimize(nb.trace(function, params, x)).walk() if e.primitive.name == "dot"]
    assert sum(e.outputs[0].type.size == B * D * D for e in dots) == 1
    assert_close(nb.compile(function)(params, x), function(params, x))


def test_a_model_made_of_modules():
    nb.seed(0)
    layers = nn.Embedding(200, D), nn.TransformerEncoderLayer(D, 4, 2 * D), nn.Linear(D, 200)
    model = nn.Sequential(*layers)
    model.eval()
    clipped = nb.clipped_grad(lambda model, ids: nb.sum(model(ids) ** 2), 1.0)
    function = lambda model, ids: nb.ravel(clipped(model, ids))[0]
    assert largest_array(optimize(nb.trace(clipped, model, tokens(B, 4)))) < B * D * D / 2
    assert_close(nb.compile(function)(model, tokens(B, 4)), function(model, tokens(B, 4)))


def test_it_reaches_into_loops():
    loss, params, x = MODELS["dense"]()

    def train(params, x):
        step = lambda _, params: nb.tree_map(nb.add, params, nb.clipped_grad(loss, 0.01)(params, x))
        return nb.fori_loop(0, 2, step, params)

    assert_gradients_are_not_built(train, params, x)


@pytest.mark.parametrize("model", ["dense", "sequence", "embedding", "shared weight"])
def test_a_symbolic_batch(model):
    loss, params, x = MODELS[model]()
    both = lambda gradient, x: [STATISTICS[k](gradient, x) for k in ("clipped inside", "variance")]
    function = lambda x, params: of(both, loss)(params, x)
    compiled = nb.compile(function, dynamic_dims={0: {0: "batch"}})
    for size in 5, B:
        assert_close(compiled(x[:size], params), function(x[:size], params))
    assert compiled.stats.misses == 1
    program = optimize(compiled._latest().program)
    sizes = [
        v.type.size for e in program.walk() if e.primitive.name not in VIEWS for v in e.outputs
    ]
    assert max(n if type(n) is int else n.evaluate({"batch": B}) for n in sizes) < B * D * D / 2


def test_a_squared_norm_is_never_negative():
    x, y = arrays((200, 1, D), (200, 1, D))
    x, y = xp.concatenate([x, x * 3], 1), xp.concatenate([y * 3, -y], 1)  # they cancel
    squares = lambda x, y: (xp.einsum("bti,btj->bij", x, y) ** 2).sum((1, 2))
    assert not is_left_alone(squares, x, y)
    found = np.asarray(nb.compile(squares)(x, y))
    assert found.min() >= 0 and found.max() < 1e-10


def test_a_variance_far_below_the_mean_keeps_its_digits():
    x, y = (a * 1e-2 + 10 for a in arrays((B, D), (B, D)))
    variance = lambda x, y: (x[:, :, None] * y[:, None, :]).var(0)
    assert not is_left_alone(variance, x, y)
    exact = np.einsum("bi,bj->bij", *(np.asarray(a, np.float64) for a in (x, y))).var(0)
    np.testing.assert_allclose(nb.compile(variance)(x, y), exact, rtol=1e-4)


def test_a_branch_that_is_not_taken_gives_no_nan():
    loss, params, x = MODELS["dense"]()
    x = x.at[0].set(0)
    function = of(inside(scaled=SCALINGS["where"]), lambda params, x: loss(params, x) * (x @ x))
    assert_gradients_are_not_built(function, params, x)
    assert all(np.isfinite(g).all() for g in map(np.asarray, nb.compile(function)(params, x)))


def test_the_work_is_linear_in_the_length(monkeypatch):
    terms, made = importlib.import_module("nabla.passes.reorder.terms"), []
    substituted = terms._substituted
    monkeypatch.setattr(terms, "_substituted", lambda *a: made.append(1) or substituted(*a))

    def work(loss, params):
        made.clear()
        assert not is_left_alone(of(unravelled, loss), params, *arrays((8, 256)))
        return len(made)

    shared = lambda n: work(functools.partial(unrolled, steps=n), arrays((256, 256)))
    layers = lambda params, x: functools.reduce(lambda x, w: nb.tanh(x @ w), params, x).sum()
    deep = lambda n: work(layers, arrays((256, 256)) * n)
    assert shared(24) <= 4.2 * shared(6) and deep(24) <= 4.2 * deep(6)


def clipped_by_a_loop(loss, params, x, max_norm):
    total = [0.0] * len(params)
    for example in x:
        grads = [np.asarray(g) for g in nb.grad(loss)(params, example)]
        norm = math.sqrt(sum(np.vdot(g, g) for g in grads))
        total = [t + g * min(1, max_norm / norm) for t, g in zip(total, grads)]
    return total


@pytest.mark.parametrize("model", ["dense", "convolution", "tied embedding"])
def test_clipped_grad_agrees_with_a_loop(model):
    loss, params, x = MODELS[model]()
    norms = np.asarray(of(STATISTICS["norms"], loss)(params, x))
    bound, mask = float(np.median(norms)), np.arange(B) % 3 > 0
    masked = lambda params, x: nb.clipped_grad(loss, bound, return_norms=True)(params, x, mask=mask)
    assert_gradients_are_not_built(masked, params, x)
    expected = clipped_by_a_loop(loss, params, x[np.flatnonzero(mask)], bound)
    assert_close(nb.compile(masked)(params, x), (expected, norms * mask))


@pytest.mark.parametrize("transform", [lambda f: f, nb.compile])
def test_clipped_grad_at_the_edges(transform):
    loss = lambda params, x: nb.sum(nb.tanh(x @ params["w"]))
    w, x = arrays((D, D), (B, D))
    clipped = lambda x, bound=1.0, mask=None: nb.clipped_grad(loss, bound)(
        {"w": w, "n": 3}, x, mask=mask
    )
    run = transform(clipped)
    assert run(x)["n"] is None
    assert not np.asarray(run(x * 0)["w"]).any()
    assert not np.asarray(run(x, mask=np.zeros(B, bool))["w"]).any()
    assert_close(run(x.at[5:].set(np.nan), mask=np.arange(B) < 5), clipped(x[:5]))
    assert np.isnan(np.asarray(run(x.at[5].set(np.nan))["w"])).all()
    assert_close(run(x, math.inf), nb.grad(loss)({"w": w}, x))
    slope = transform(nb.grad(lambda x: clipped(x)["w"].sum()))(x * 0)
    assert np.isfinite(np.asarray(slope)).all()


def test_clipped_grad_takes_a_changing_bound_and_16_bits():
    loss, params, x = MODELS["dense"]()
    step = nb.compile(lambda params, x, bound: nb.clipped_grad(loss, bound)(params, x))
    for bound in 0.5, 2.0:
        assert_close(step(params, x, bound), clipped_by_a_loop(loss, params, x, bound))
    assert step.stats.misses == 1
    small = nb.tree_map(lambda a: a.astype("float16"), (params, x))
    assert_close(step(*small, 1.0), [g.astype("float16") for g in step(params, x, 1.0)], 2e-2)
    assert largest_array(optimize(nb.trace(nb.clipped_grad(loss, 1.0), *small))) < B * D * D / 2


def test_clipped_grad_refuses_bad_arguments():
    loss, params, x = MODELS["dense"]()
    for bound in 0, -1.0, math.nan, np.float32(0):
        with pytest.raises(ValueError, match="max_norm must be positive"):
            nb.clipped_grad(loss, bound)
    for bound in None, "1", np.ones(2):
        with pytest.raises(TypeError, match="max_norm must be one number"):
            nb.clipped_grad(loss, bound)
    clipped = nb.clipped_grad(loss, 1.0)
    with pytest.raises(TypeError, match="one bool for each example"):
        clipped(params, x, mask=np.ones(B))
    with pytest.raises(ValueError, match=f"mask has 3, .* has {B}"):
        clipped(params, x, mask=np.ones(3, bool))
    with pytest.raises(TypeError, match="an array in the batch"):
        clipped(params)


def test_the_dp_sgd_example_learns_within_its_budget():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "dp_sgd.py"))
    accuracy, spent, _ = example["train"](epsilon=3.0, steps=25, seed=0)
    assert accuracy > 0.6 and 2.99 < spent <= 3.0
    assert example["step"].stats.misses == 1


@pytest.mark.parametrize("tool", [nb.ntk, nb.fisher_diagonal, lambda f: nb.clipped_grad(f, 1.0)])
def test_examples_may_look_nothing_up(tool):
    (table,), loss = arrays((200, D)), lambda table, t: nb.sin(table[t]).sum()
    assert not nb.compile(tool(loss), backend="numpy")(table, tokens(B, 0)).any()


def test_a_negative_bound_is_refused_at_run_time_too():
    w, xs = nb.ones(4), nb.ones((2, 4))
    clipped = lambda bound: nb.clipped_grad(lambda w, x: (w * x).sum(), bound)(w, xs)
    for f in (lambda bound: clipped(nb.asarray(bound)), nb.compile(clipped)):
        assert f(1.0).tolist() == [1] * 4
        with pytest.raises(ValueError, match="max_norm must not be negative"):
            f(-1.0)
