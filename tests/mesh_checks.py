"""Checks of shard_map against plain single-device code, for a simulated mesh and for MPI ranks.

Each takes `(line, grid)`: meshes of one size, with the axis "i" and the axes "a" and "b".
"""

import functools
import importlib.util
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import nabla as nb
from nabla import P

CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def meshes(size, simulate):
    line = nb.DeviceMesh("line", (size,), ("i",), simulate=simulate)
    return line, nb.DeviceMesh("grid", (2, size // 2), ("a", "b"), simulate=simulate)


def randoms(*shapes):
    rng = np.random.default_rng(len(shapes))
    return [nb.asarray(rng.standard_normal(shape)) for shape in shapes]


def assert_same(found, expected, tolerance=1e-10):
    found, expected = nb.tree_leaves(found), nb.tree_leaves(expected)
    assert len(found) == len(expected) > 0
    for a, b in zip(found, expected):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a.astype(float), b.astype(float), tolerance, tolerance)


def derivatives(f, *args):
    """The value, and derivatives to second order in every mix of the two modes."""
    every = tuple(range(len(args)))
    scalar = lambda *xs: sum(nb.sum(nb.sin(y)) for y in nb.tree_leaves(f(*xs)))
    gradient = nb.grad(scalar, every)
    slope = lambda *xs: nb.jvp(scalar, xs, nb.tree_map(nb.cos, args))[1]
    curvature = nb.grad(lambda *xs: sum(nb.sum(g * g) for g in gradient(*xs)), every)
    forward = nb.jvp(gradient, args, args)
    return f(*args), forward, nb.value_and_grad(slope, every)(*args), curvature(*args)


def assert_acts_like(f, plain, *args):
    expected = derivatives(plain, *args)
    assert_same(derivatives(f, *args), expected)
    assert_same(nb.compile(functools.partial(derivatives, f))(*args), expected)
    assert_same(derivatives(nb.compile(f), *args), expected)
    stacked = nb.stack([args[0], 2 * args[0]])
    twice = lambda g: nb.vmap(nb.value_and_grad(lambda x: nb.sum(g(x, *args[1:]) ** 2)))(stacked)
    assert_same(twice(f), twice(plain))


@check
def each_collective(line, grid):
    n = line.size
    x, w = randoms((2 * n, 3 * n), (3 * n,))
    blocks = lambda x: x.reshape(n, 2, 3 * n)
    ring = [(i, (i + 1) % n) for i in range(n)]

    def mapped(x, w):
        y = nb.tanh(x * w)
        rows = [
            y * nb.psum(y, "i"),
            y * nb.pmean(w, "i") + nb.psum(w, "i") * nb.axis_index("i"),
            y * nb.pmax(y, "i") - nb.pmin(y, "i"),
            nb.ppermute(y, "i", ring) * y + nb.ppermute(y * y, "i", ring[1:]),
            nb.reduce_scatter(nb.all_gather(y, "i", tiled=True) * y[0], "i", tiled=True),
            nb.all_to_all(
                nb.all_to_all(y, "i", 1, 0, tiled=True)[::-1] ** 2, "i", 0, 1, tiled=True
            ),
        ]
        return nb.stack(rows)

    def plain(x, w):
        whole = nb.tanh(x * w)
        y = blocks(whole)
        shifted = lambda y: nb.concatenate([y[-1:], y[:-1]])
        index = np.arange(n).reshape(n, 1, 1)
        rows = [
            y * y.sum(0),
            y * w + n * w * index,
            y * y.max(0) - y.min(0),
            shifted(y) * y + shifted(y * y) * (index != 1),
            y * y[:, 0].sum(0),
            blocks(whole[::-1] ** 2),
        ]
        return nb.stack(rows).reshape(-1, 2 * n, 3 * n)

    assert_acts_like(nb.shard_map(mapped, line, (P("i"), P()), P(None, "i")), plain, x, w)


@check
def every_layout_on_two_axes(line, grid):
    x, w, b = randoms((4, 8), (8, 4), (4,))

    def product(x, w, b):
        return nb.tanh(nb.psum(x @ w, "b") + b)

    f = nb.shard_map(product, grid, (P("a", "b"), P("b"), P()), P("a"))
    assert_acts_like(f, lambda x, w, b: nb.tanh(x @ w + b), x, w, b)

    for names in [("a", "b"), ("b", "a")]:

        def mixed(x, names=names):
            turned = nb.all_to_all(x * nb.axis_index(names), names, 1, 0, tiled=True)
            gathered = nb.all_gather(x, names, tiled=True)
            return turned + nb.reduce_scatter(gathered, names, scatter_dimension=1, tiled=True)

        index = np.arange(grid.size).repeat(4 // grid.size)[:, None]
        f = nb.shard_map(mixed, grid, P(names), P(None, names))
        assert_same(derivatives(f, x), derivatives(lambda x, i=index: x * (i + grid.size), x))


@check
def replicated_outputs_and_closures(line, grid):
    x, w = randoms((8, 3), (3,))

    def f(x, w):
        block = lambda x: (nb.pmean(nb.mean(nb.tanh(x @ w)), ("a", "b")), w * w, w * w)
        mean, square, tiled = nb.shard_map(block, grid, P(("a", "b")), (P(), P(), P("a")))(x)
        return nb.concatenate([mean[None], square, tiled])

    plain = lambda x, w: nb.concatenate([nb.mean(nb.tanh(x @ w))[None], w * w, w * w, w * w])
    assert_acts_like(f, plain, x, w)


@check
def gradients_taken_inside(line, grid):
    x, w1, w2, scale = randoms((8, 3), (3, 4), (4, 3), (3,))
    params, specs = (w1, w2, scale), (P(None, "b"), P("b"), P())

    def loss(params, x, total=lambda y: y):
        w1, w2, scale = params
        return nb.mean((total(nb.tanh((x * scale) @ w1) @ w2) + x * scale) ** 2)

    local = lambda params, x: loss(params, x, lambda y: nb.psum(y, "b"))
    whole = lambda params, x: nb.pmean(local(params, x), "a")
    ways = [
        lambda params, x: nb.pmean(nb.grad(local)(params, x), "a"),
        nb.grad(whole),
        nb.compile(nb.grad(whole)),
        nb.grad(nb.compile(whole)),
        nb.jacrev(whole),
        lambda params, x: nb.pmean(nb.grad(whole)(params, x), "a"),
    ]
    for way in ways:
        assert_same(
            nb.shard_map(way, grid, (specs, P("a")), specs)(params, x), nb.grad(loss)(params, x)
        )

    inside = nb.shard_map(nb.grad(whole), grid, (specs, P("a")), specs)
    spread = lambda f: lambda x, *params: f(params, x)
    assert_same(
        derivatives(spread(inside), x, *params), derivatives(spread(nb.grad(loss)), x, *params)
    )

    def second_order(f, total):
        def both(params, x):
            def size(params):
                g1, g2, g3 = nb.grad(f)(params, x)
                return total(nb.sum(g1 * g1) + nb.sum(g2 * g2)) + nb.sum(g3 * g3)

            return nb.grad(size)(params), nb.jvp(lambda q: nb.grad(f)(q, x), (params,), (params,))[
                1
            ]

        return both

    twice = second_order(whole, lambda y: nb.psum(y, "b"))
    found = nb.shard_map(twice, grid, (specs, P("a")), (specs, specs))(params, x)
    assert_same(found, second_order(loss, lambda y: y)(params, x))

    each = lambda f: nb.vmap(nb.grad(f), in_axes=(None, 0))
    out_specs = P("a", None, "b"), P("a", "b"), P("a")
    assert_same(
        nb.shard_map(each(local), grid, (specs, P("a")), out_specs)(params, x),
        each(loss)(params, x),
    )


@check
def without_check_vma_gradients_are_those_of_vmap(line, grid):
    x, w = randoms((line.size, 3), (3,))
    f = nb.grad(lambda w, x: nb.sum(nb.psum(nb.sin(x * w), "i") ** 2), (0, 1))
    rows = lambda w, x: nb.tree_map(lambda g: g[None], f(w, x[0]))
    found = nb.shard_map(rows, line, (P(), P("i")), P("i"), check_vma=False)(w, x)
    assert_same(found, nb.vmap(f, (None, 0), axis_name="i")(w, x))


@check
def control_flow_and_custom_rules(line, grid):
    x, w = randoms((8, 3), (3,))

    def model(x, w, total):
        @nb.custom_jvp
        def norm(x):
            return nb.sqrt(total(nb.sum(x * x)))

        norm.defjvp(lambda xs, ts: (norm(*xs), total(nb.sum(xs[0] * ts[0])) / norm(*xs)))

        @nb.custom_vjp
        def centred(x):
            return x - total(nb.sum(x, axis=0)) / 8

        centred.defvjp(lambda x: (centred(x), None), lambda _, g: (centred(g),))

        def step(carry, scale):
            x, mean = carry
            x = nb.cond(mean > 0, lambda: x * w / norm(x), lambda: nb.sin(centred(x) * scale))
            return (x, nb.checkpoint(lambda x: total(nb.sum(x)) - mean)(x)), None

        return nb.scan(step, (x, w[0] * w[0]), nb.concatenate([w, -w]))[0]

    total = lambda y: nb.psum(y, "i")
    plain = lambda x, w: model(x, w, lambda y: y)
    f = nb.shard_map(lambda x, w: model(x, w, total), line, (P("i"), P()), (P("i"), P()))
    assert_same(derivatives(f, x, w), derivatives(plain, x, w))
    inside = nb.grad(lambda x, w: model(x, w, total)[1], (0, 1))
    found = nb.shard_map(inside, line, (P("i"), P()), (P("i"), P()))(x, w)
    assert_same(found, nb.grad(lambda x, w: plain(x, w)[1], (0, 1))(x, w))

    shrink = lambda x, total: nb.while_loop(lambda x: total(nb.sum(x * x)) > 1, lambda x: x / 2, x)
    found = nb.shard_map(lambda x: shrink(x, total), line, P("i"), P("i"))(x)
    assert_same(found, shrink(x, lambda y: y))


@check
def ranks_may_part_along_other_axes(line, grid):
    (x,) = randoms((2, grid.shape[1]))
    block = lambda x: nb.cond(nb.axis_index("a") == 0, lambda: nb.psum(x * x, "b"), lambda: x)
    plain = lambda x: nb.stack([x[0] * 0 + nb.sum(x[0] ** 2), x[1]])
    f = nb.shard_map(block, grid, P("a", "b"), P("a", "b"))
    assert_same(derivatives(f, x), derivatives(plain, x))
    with pytest.raises(ValueError, match="collective over 'b'.*wait forever"):
        parting = lambda x: nb.cond(x[0, 0] > 0, lambda: nb.psum(x, "b"), lambda: x)
        nb.shard_map(parting, grid, P("a", "b"), P("a", "b"))(x)


@check
def false_claims_of_replication_are_refused(line, grid):
    x = np.arange(8.0)
    rolled = lambda x: nb.scan(
        lambda c, _: ((c[1], x), None), (x * 0, nb.ones(x.shape, x.dtype)), length=2
    )[0][0]
    for f in (lambda x: x, lambda x: nb.axis_index("i"), rolled, lambda x: nb.uniform((2,))):
        with pytest.raises(ValueError, match="the same along 'i', but it may vary"):
            nb.shard_map(f, line, P("i"), P())(x)
    with pytest.raises(ValueError, match="the same along 'b', but it may vary"):
        nb.shard_map(lambda x: nb.psum(x, "a"), grid, P(("a", "b")), P())(x)
    trusting = nb.shard_map(lambda x: x, line, P("i"), P(), check_vma=False)
    for f in (trusting, nb.compile(trusting)):
        block = np.array([1.0, np.inf, np.nan])
        assert_same(f(np.tile(block, line.size)), block)
        with pytest.raises(ValueError, match="position 1 differs"):
            f(np.concatenate([block + i for i in range(line.size)]))


@check
def a_branch_not_taken_gives_no_nan(line, grid):
    x = np.arange(8.0) % 2
    roots = nb.shard_map(lambda x: nb.psum(nb.sqrt(x), "a"), grid, P(("a", "b")), P("b"))
    found = nb.grad(lambda x: nb.sum(nb.where(x[:4] > 0, roots(x), 0.0)))(x)
    assert_same(found, x / 2)


@check
def dtypes_and_odd_shapes(line, grid):
    n = line.size
    for dtype in (bool, np.int8, np.uint64, np.float16, ml_dtypes.bfloat16, np.float32):
        x = (np.arange(n * n).reshape(n, n) % 3).astype(dtype)
        f = lambda x: (
            nb.psum(x, "i"),
            nb.all_gather(x[0, 0], "i"),
            nb.pmax(x, "i"),
            nb.all_to_all(x, "i", 1, 0, tiled=True),
            nb.reduce_scatter(x[0], "i")[None],
        )
        total = x.astype(float).sum(0).astype(np.int64 if dtype is bool else dtype)
        found = nb.shard_map(f, line, P("i"), (P(), P(), P(), P(None, "i"), P("i")))(x)
        assert_same(found, (total[None], x[:, 0], x.max(0)[None], x, total))
    big = np.full(n, 60000, np.float16)
    assert_same(nb.shard_map(lambda x: nb.pmean(x, "i"), line, P("i"), P())(big), big[:1])
    empty = nb.shard_map(lambda x: nb.psum(x, "i"), line, P("i"), P("i"))(np.zeros((n, 0)))
    assert empty.shape == (n, 0)


@check
def each_rank_draws_its_own_numbers(line, grid):
    draw = lambda mesh: nb.shard_map(lambda: nb.uniform((1, 3)), mesh, (), P(mesh.axis_names))
    nb.seed(3)
    expected = nb.vmap(lambda: nb.uniform((3,)), axis_size=line.size)()
    for f in (draw(line), draw(grid), nb.compile(draw(grid))):
        nb.seed(3)
        assert_same(f(), expected)


@check
def sharded_arrays_stay_on_their_ranks(line, grid):
    whole, asked = np.arange(32.0).reshape(4, 8), []
    x = nb.load_sharded(whole.shape, grid, P("b", "a"), lambda at: asked.append(at) or whole[at])
    held = (4 // grid.shape[1], 4) if grid.is_distributed else whole.shape
    assert len(asked) == 1 and (x.shape, x.local.shape) == (whole.shape, held)
    assert_same(x, nb.shard(whole, grid, P("b", "a")))
    sums = nb.shard_map(lambda x: nb.psum(x * x, "a"), grid, P("b", "a"), P("b"), keep_sharded=True)
    assert type(sums(x)) is nb.Sharded
    plain = lambda x: x[:, :4] ** 2 + x[:, 4:] ** 2
    assert_same(nb.unshard(nb.compile(sums)(x)), plain(whole))
    gradient = nb.grad(lambda x: nb.sum(nb.sin(nb.unshard(sums(x)))))(x)
    assert_same(nb.unshard(gradient), nb.grad(lambda x: nb.sum(nb.sin(plain(x))))(whole))
    with pytest.raises(ValueError, match="is sharded as P.*unshard"):
        nb.shard_map(lambda x: x, grid, P("a"), P("a"))(x)


@functools.cache
def example(name):
    spec = importlib.util.spec_from_file_location(
        name, Path(__file__).parents[1] / "examples" / f"{name}.py"
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def renamed(mesh, axis):
    return nb.DeviceMesh("example", mesh.shape, (axis,), simulate=not mesh.is_distributed)


def clipped_training(steps):
    """The losses and gradients of the data-parallel example, in NumPy and by hand."""
    e = example("data_parallel")
    w1, b1, w2 = (np.asarray(w) for w in e.initial_params().values())
    for step in range(steps):
        rows = e.read_rows(step, slice(0, e.BATCH))
        x, y = rows[:, :-1], rows[:, -1]
        h = np.tanh(x @ w1 + b1)
        error = h @ w2 - y
        dh = 2 * error[:, None] * w2 * (1 - h * h)
        each = [x[:, :, None] * dh[:, None], dh, 2 * error[:, None] * h]
        norms = np.sqrt(sum((g * g).reshape(e.BATCH, -1).sum(1) for g in each))
        assert (norms > e.CLIP).any() and (norms < e.CLIP).any()
        grads = [np.tensordot(np.minimum(1, e.CLIP / norms), g, 1) / e.BATCH for g in each]
        w1, b1, w2 = (w - e.LEARNING_RATE * g for w, g in zip((w1, b1, w2), grads))
        yield step, np.mean(error**2), grads


@check
def data_parallel_example(line, grid):
    found = example("data_parallel").train(renamed(line, "data"), 4)
    assert_same(list(found), list(clipped_training(4)), 1e-5)


@check
def tensor_parallel_example(line, grid):
    e = example("tensor_parallel")
    params, (x, y) = e.initial_params(), e.data()
    plain = lambda q: nb.mean((nb.tanh(x @ q["w1"] + q["b1"]) @ q["w2"] + q["b2"] - y) ** 2)
    for _, loss, grads in e.train(renamed(line, "model"), 4):
        expected = nb.value_and_grad(plain)(params)
        assert_same((loss, nb.unshard(grads)), expected, 1e-5)
        params = nb.tree_map(lambda w, g: w - e.LEARNING_RATE * g, params, expected[1])
    assert grads["w1"].local.shape[1] == e.HIDDEN // (line.size if line.is_distributed else 1)


@check
def split_hessian_example(line, grid):
    e = example("split_hessian")
    found = nb.unshard(e.derivatives(renamed(line, "columns"), e.THETA))
    assert_same(found, (*nb.value_and_grad(e.loss)(e.THETA), nb.hessian(e.loss)(e.THETA)))
