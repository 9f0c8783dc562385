import collections
import dataclasses
import math
import os
from pathlib import Path

import numpy as np
import pytest

import nabla as nb
from nabla import numpy as xp
from nabla.errors import FormatError, NablaWarning, NotDifferentiableError
from nabla.ir import Primitive
from nabla.transforms.export.rules import MAX_ORDER

X = np.linspace(0.2, 1.3, 12).reshape(4, 3)
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    item: object


@pytest.fixture
def through(tmp_path):
    def reload(fun, *args, types=(), **options):
        nb.export(fun, *args, **options).save(tmp_path / "f.nabla")
        return nb.load(tmp_path / "f.nabla", types=types)

    return reload


def close(found, expected):
    assert nb.tree_structure(found) == nb.tree_structure(expected)
    for a, b in zip(nb.tree_leaves(found), nb.tree_leaves(expected)):
        assert np.asarray(a).dtype == np.asarray(b).dtype
        np.testing.assert_allclose(np.asarray(a, float), np.asarray(b, float), 1e-6, 1e-9)


def spd(x):
    return x.T @ x + xp.eye(3, dtype=x.dtype)


CASES = {
    "indexing": lambda x: x.at[xp.asarray([0, 2])].add(x[1, ::-1])[::2] ** 3,
    "sorting": lambda x: xp.cumsum(xp.sort(x, axis=0), axis=1) * xp.argmax(x) + xp.prod(x),
    "stable": lambda x: nb.logsumexp(nb.softplus(x), axis=1) + xp.pad(x, 1).max(),
    "convolution": lambda x: nb.conv1d(x, xp.ones((2, 3, 2), dtype=x.dtype)),
    "scan": lambda x: nb.scan(lambda c, row: (nb.sin(c) * row, c), x[0], x)[1],
    "cond": lambda x: nb.cond(x.sum() > 0, nb.tanh, nb.exp, x),
    "checkpoint": nb.checkpoint(lambda x: nb.sin(x) * x),
    "solve": lambda x: nb.linalg.solve(spd(x), x[0]) + nb.linalg.cholesky(spd(x))[2],
    "spectrum": lambda x: nb.linalg.eigvalsh(spd(x)) + nb.linalg.svdvals(x) + nb.linalg.norm(x),
    "factors": lambda x: nb.linalg.qr(x)[0] + nb.linalg.pinv(x).T * nb.linalg.det(spd(x)),
    "gradient": nb.grad(lambda x: nb.compile(nb.softplus)(x).sum()),
}


@pytest.mark.parametrize("name", CASES)
def test_values_derivatives_and_batches_survive(through, name):
    fun, x = CASES[name], nb.asarray(X**2)
    loaded = through(fun, x)
    close(loaded(x + 1), fun(x + 1))
    close(nb.vmap(loaded)(nb.stack([x, 2 * x])), nb.stack([fun(x), fun(2 * x)]))
    close(*(nb.grad(lambda x, f=f: f(x).sum())(x + X) for f in (loaded, fun)))


def test_every_primitive_is_storable_or_known_not_to_be():
    refused = {n for n, p in Primitive.registry.items() if p.params is None}
    talks = {n for n in refused if Primitive.registry[n].effect}
    assert refused - talks <= {"call", "callback", "enter", "leave", "mojo", "on_host"}


def test_pytrees_keywords_and_static_leaves(through):
    def fun(params, pair, *, mode):
        return {"y": params["w"] * pair.left, 3: [None, mode, Pair(params["b"], 1.5)]}

    x = nb.asarray(X)
    loaded = through(fun, {"w": x, "b": x[0]}, Pair(x, None), mode="fast")
    out = loaded({"b": x[1], "w": X}, pair=Pair(x, None), mode="fast")
    close(out["y"], X * X)
    close(out[3][2].left, X[1])
    assert out[3][:2] == [None, "fast"] and out[3][2].right == 1.5
    with pytest.raises(ValueError, match="mode must be 'fast'"):
        loaded({"w": x, "b": x[0]}, Pair(x, None), mode="slow")
    with pytest.raises(TypeError, match=r'params\["b"\] must be f64\[3\], but is f64\[4,3\]'):
        loaded({"w": x, "b": x}, Pair(x, None), mode="fast")
    with pytest.raises(TypeError, match="takes exactly these arguments"):
        loaded(x)


def test_classes_come_from_the_caller(through):
    fun = lambda box: Box(box.item * 2)
    close(through(fun, Box(X), types=[Box])(Box(X)), Box(2 * X))
    with pytest.raises(TypeError, match="'Box'; pass that class"):
        through(fun, Box(X))


def test_captured_tensors_are_saved_as_they_were(through):
    weight = nb.asarray(X, "bfloat16")
    layer = nb.nn.Linear(3, 2)
    fun = lambda x: layer(x * weight)
    x = nb.ones((4, 3))
    loaded, expected = through(fun, x), fun(x)
    weight[0] = 100
    close(loaded(x), expected)


def test_python_numbers_stay_inputs(through):
    fun = lambda x, lr, step: (x * lr / (1 - 0.9**step), step + 1)
    loaded = through(fun, X, 0.1, 1)
    for lr, step in [(0.3, 7), (2, 3)]:
        y, after = loaded(X, lr, step)
        close(y, X * lr / (1 - 0.9**step))
        assert type(after) is int and after == step + 1
    slope = nb.grad(lambda lr: loaded(X, lr, 2)[0].sum())(nb.asarray(0.5, "float64"))
    close(slope, X.sum() / 0.19)
    with pytest.raises(TypeError, match="step must be one int, but is 1.5"):
        loaded(X, 0.1, 1.5)


def test_a_number_that_python_needs_is_fixed(through):
    loaded = through(lambda x, n: x[:n], X, 2)
    close(loaded(X, 2), X[:2])
    close(nb.compile(loaded)(X, 2), X[:2])
    outer = nb.compile(loaded)
    outer(X, 2)
    for call in (loaded, outer):
        with pytest.raises(ValueError, match="n must be 2, as at the export"):
            call(X, 3)


def test_dynamic_sizes(through):
    fun = lambda x, y: nb.softplus(x * y).mean(axis=0)
    loaded = through(fun, X, X, dynamic_dims={0: {0: "batch"}, 1: {0: "batch"}})
    for n in (1, 2, 3):
        x = nb.asarray(X[:n])
        close(loaded(x, x), fun(x, x))
        close(*(nb.hessian(lambda x, f=f: f(x, x).sum())(x) for f in (loaded, fun)))
        close(nb.compile(loaded)(x, x), fun(x, x))
        close(nb.compile(loaded, dynamic_dims={0: {0: "n"}, 1: {0: "n"}})(x, x), fun(x, x))
    with pytest.raises(TypeError, match=r"y must be f64\[batch,3\] \(batch=4\), but is f64\[2,3\]"):
        loaded(X, X[:2])
    with pytest.raises(ValueError, match="'n' cannot be dynamic"):
        nb.export(lambda x: sum(x[i] for i in range(x.shape[0])), X, dynamic_dims={0: {0: "n"}})


def test_keyless_draws_stay_fresh_and_follow_the_seed(through):
    fun = lambda x: x + nb.normal((3,)) * nb.uniform((3,))
    loaded = through(fun, x := nb.zeros(3))
    runs = []
    for f in (fun, loaded):
        nb.seed(5)
        runs.append([f(x), f(x), nb.vmap(f)(nb.zeros((2, 3)))])
    close(*runs)
    first, second, lanes = map(np.asarray, runs[1])
    assert (first != second).all() and (lanes[0] != lanes[1]).all()


def derivative(fun, order):
    for _ in range(order):
        fun = nb.grad(fun)
    return fun(nb.asarray(0.3, "float64"))


def test_a_recursive_rule_holds_to_any_order(through):
    @nb.custom_jvp
    def doubled(x):
        return nb.exp(x)

    doubled.defjvp(lambda xs, dxs: (doubled(*xs), 2 * doubled(*xs) * dxs[0]))
    loaded = through(through(doubled, np.array(0.0)), np.array(0.0))
    order = MAX_ORDER + 1
    close(derivative(loaded, order), 2**order * np.exp(0.3))


def test_a_tower_that_never_closes_stops_with_an_error(through):
    def storey(k):
        fun = nb.custom_jvp(lambda x: nb.exp(x) * k)
        fun.defjvp(lambda xs, dxs: (nb.exp(xs[0]) * k, storey(k * (k > 0) + 1)(*xs) * dxs[0]))
        return fun

    loaded = through(storey(1), np.array(0.0))
    close(derivative(loaded, MAX_ORDER), np.float64((MAX_ORDER + 1) * math.exp(0.3)))
    with pytest.raises(NotDifferentiableError, match=f"saved to order {MAX_ORDER}"):
        derivative(loaded, MAX_ORDER + 1)


def test_an_ode_whose_rules_multiply_is_saved_with_its_first_derivatives(through):
    decayed = lambda a: nb.experimental.ode.odeint(lambda y, t: -a * y, a**0, np.arange(2.0))[1]
    close(derivative(through(decayed, np.array(0.0)), 2), np.exp(-0.3))


def test_a_custom_vjp_survives(through):
    clipped = nb.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (xp.clip(g, -1, 1),))
    loaded = through(lambda x: (clipped(x) ** 2).sum(), X)
    close(nb.grad(loaded)(X), np.minimum(2 * X, 1))


def test_a_rule_in_numpy_is_left_out_with_a_warning(through):
    fun = nb.custom_vjp(lambda x: nb.sin(x).sum())
    fun.defvjp(lambda x: (nb.sin(x).sum(), x), lambda x, g: (g * np.cos(np.asarray(x)),))
    with pytest.warns(NablaWarning, match="cannot be saved"):
        loaded = through(fun, X)
    close(loaded(X), np.sin(X).sum())
    with pytest.raises(NotDifferentiableError, match="no derivative of this order"):
        nb.grad(loaded)(X)


def test_checks_prints_and_names_stay_text(through, capsys):
    text = "'); raise SystemExit('\n\\"

    def fun(tree, i):
        nb.debug.print(text + " {}", i)
        return {text: tree[text][i]}

    loaded = through(fun, {text: X}, nb.asarray(1))
    assert capsys.readouterr().out == ""
    close(loaded({text: X}, 2), {text: X[2]})
    assert capsys.readouterr().out == text + " 2\n"
    with pytest.raises(IndexError):
        loaded({text: X}, 4)


def test_what_cannot_be_saved_is_refused():
    state = nb.zeros(3)

    def writes(x):
        state[0] = x

    with pytest.raises(TypeError, match="in place"):
        nb.export(writes, 1.0)
    with pytest.raises(TypeError, match="a value of type function"):
        nb.export(lambda f, x: f(x), lambda x: x, X)
    with pytest.raises(TypeError, match="a Linear among its arguments.*Close over it"):
        nb.export(lambda layer, x: layer(x), nb.nn.Linear(3, 2), nb.ones(3))
    with pytest.raises(nb.errors.ConcretizationError):
        nb.export(lambda x: x if x.sum() > 0 else -x, X)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    nb.export(nb.sin, X).save(path := tmp_path / "f.nabla")

    def full(_):
        raise OSError("no space left")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="no space"):
        nb.export(nb.cos, X).save(path)
    assert os.listdir(tmp_path) == ["f.nabla"]
    close(nb.load(path)(X), np.sin(X))
    with pytest.raises(FormatError, match="not a plain file"):
        nb.load(tmp_path)


def test_trusting_a_missing_artifact_warns(tmp_path):
    nb.export(nb.sin, X).save(tmp_path / "f")
    with pytest.warns(NablaWarning, match="the file has none"):
        close(nb.load(tmp_path / "f", trust_artifact=True)(X), np.sin(X))


def test_a_version_1_file_still_loads():
    """It holds `softplus(x @ [1, -2, 3]) * scale ** 2`, for any number of rows."""
    loaded = nb.load(Path(__file__).parents[1] / "data" / "function_v1.nabla")
    z = X @ [1, -2, 3]
    close(loaded(X, 3.0), 9 * np.logaddexp(0, z))
    close(nb.grad(lambda x: loaded(x, 1.0).sum())(X), np.outer(1 / (1 + np.exp(-z)), [1, -2, 3]))
