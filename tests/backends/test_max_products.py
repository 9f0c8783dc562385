"""Products and convolutions on the engine, on whole numbers, whose sums are exact in any order."""

import numpy as np
import pytest
from max_cases import F32, F64, edges, whole

import nabla as nb
from nabla import passes
from nabla.backends.max import prepare
from nabla.backends.max.cpu.schedule import Call, Spread

pytestmark = pytest.mark.max
SIZES = 2, 3, 5, 8, 16, 17, 24, 48, 65, 130, 300, 531


def schedule(f, *args):
    return prepare(passes.optimize(nb.trace(f, *args)))._runner.sized().schedule


def kernels(f, *args):
    steps = schedule(f, *args).steps
    return {s.kernel.split("[")[0] for s in steps if type(s) is Call and type(s.kernel) is str}


def assert_as_eager(f, *args):
    found, expected = nb.compile(f, backend="max")(*args), f(*map(nb.asarray, args))
    for x, y in zip(nb.tree_leaves(found), nb.tree_leaves(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(x), np.asarray(y))


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("layout", ["mk,kn->mn", "mk,nk->mn", "km,kn->mn", "km,nk->nm"])
def test_products_of_any_size_in_any_layout(layout, dtype):
    rng = np.random.default_rng(len(layout) + ord(layout[3]))
    shapes = [*rng.choice(SIZES, (25, 3)), (4, 1100, 600), (3, 3, 40_000), (700, 3, 48)]
    for sizes in shapes:
        size = dict(zip("mnk", map(int, sizes)))
        x, y = (whole(*map(size.get, names), dtype=dtype) for names in (layout[:2], layout[3:5]))
        found = nb.compile(lambda x, y: nb.einsum(layout, x, y), backend="max")(x, y)
        np.testing.assert_array_equal(found, np.einsum(layout, x, y, optimize=True), str(size))


@pytest.mark.parametrize("seed", range(30))
def test_contractions_over_axes_in_any_order(seed):
    rng = np.random.default_rng(seed)
    size = dict(zip("abmnpqkl", map(int, rng.choice([1, 2, 3, 4, 9, 16], 8))))
    size["a"], size["b"] = min(size["a"], 3), min(size["b"], 2)
    left, right, out = ("".join(rng.permutation([*s])) for s in ("abmnkl", "abpqkl", "abmnpq"))
    operands = (whole(*map(size.get, names)) for names in (left, right))
    assert_as_eager(lambda x, y: nb.einsum(f"{left},{right}->{out}", x[::-1], y), *operands)


def test_a_few_rows_by_a_transposed_matrix_pack_nothing():
    assert kernels(lambda x, w: x @ w.T, whole(4, 256), whole(300, 256)) == {"dots"}


def test_what_lies_past_an_operand_stays_out_of_the_result():
    x, y = np.full((9, 70), np.nan, F32), np.full((70, 70), np.nan, F32)
    x[:, :37], y[:37, :37] = whole(9, 37), whole(37, 37)
    assert_as_eager(lambda x, y: [x[:, :37] @ y[:37, :37], x[:4, :37] @ y[:37, :37].T], x, y)


@pytest.mark.parametrize("seed", range(60))
def test_convolutions_and_their_gradients(seed):
    rng = np.random.default_rng(seed)
    pick = lambda *values: int(rng.choice(values))
    rank, groups = pick(1, 2, 2, 3), pick(1, 1, 1, 2)
    taps = [pick(1, 2, 3) for _ in range(rank)]
    image = [pick(5, 8, 19 if rank < 3 else 6) for _ in range(rank)]
    options = {name: [pick(1, 1, 2) for _ in taps] for name in ("stride", "dilation")}
    conv = {1: nb.conv1d, 2: nb.conv2d, 3: nb.conv3d}[rank]
    channels, features, padding = pick(1, 3, 8, 16, 20), pick(2, 8, 24, 70), pick(0, 1)

    def loss(x, w):
        return (conv(x, w, padding=padding, groups=groups, **options) ** 2).sum()

    x = whole(pick(1, 3), *image, channels * groups, dtype=F64)
    w = whole(*taps, channels, features * groups, dtype=F64)
    gradient = nb.grad(loss, argnums=(0, 1))
    assert_as_eager(nb.vmap(gradient, in_axes=(0, None)) if seed % 4 == 0 else gradient, x, w)


def test_a_convolution_builds_no_matrix_of_patches():
    x, w = whole(2, 40, 40, 16), whole(5, 5, 16, 16)
    f = nb.grad(lambda x, w: (nb.conv2d(x, w, padding=2) ** 2).sum(), argnums=(0, 1))
    assert max(buffer.size for buffer in schedule(f, x, w).spans) < 2 * x.nbytes


def test_an_infinite_tap_reaches_only_its_own_pixels():
    x, w = whole(2, 6, 6, 16), whole(3, 3, 16, 16)
    x[x == 0], w[0, 0, 0, 0] = 1, np.inf
    with np.errstate(invalid="ignore"):
        assert_as_eager(lambda x, w: nb.conv2d_transpose(x, w, stride=2), x, w)


def test_a_symbolic_batch_and_width():
    f = nb.grad(lambda x, w: (nb.conv2d(x, w, padding=1) ** 2).sum(), argnums=(0, 1))
    compiled = nb.compile(f, backend="max", dynamic_dims={0: {0: "n", 2: "w"}})
    w = whole(3, 3, 8, 12, dtype=F64)
    for shape in (3, 6, 7, 8), (4, 6, 5, 8), (33, 6, 20, 8):
        x = whole(*shape, dtype=F64)
        for found, expected in zip(compiled(x, w), f(nb.asarray(x), nb.asarray(w))):
            np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("width", [256, 300])
@pytest.mark.parametrize("turned", [False, True])
def test_weights_that_a_loop_packs_once(width, turned):
    def run(h, w, xs):
        step = lambda h, x: (nb.sign(h @ (w.T if turned else w) + x), h.sum())
        return nb.scan(step, h, xs)

    assert_as_eager(run, whole(40, width), whole(width, width), whole(3, width))


TAILS = {
    "bias": lambda z, row, full, s: z + row,
    "relu": lambda z, row, full, s: nb.relu(row + z),
    "update": lambda z, row, full, s: full - 0.3 * z,
    "rate": lambda z, row, full, s: nb.relu(full + z * s),
    "reversed": lambda z, row, full, s: z - full,
    "column": lambda z, row, full, s: z + full[..., :1],
    "twice": lambda z, row, full, s: z + z,
    "late": lambda z, row, full, s: z + nb.abs(full),
    "scales": lambda z, row, full, s: full + row * z,
}


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("tail", TAILS)
def test_what_follows_a_product_rounds_as_it_does_alone(tail, dtype):
    rng = np.random.default_rng(0)
    for *batch, m, n, k in (70, 130, 600), (3, 9, 20, 7), (30, 1, 5), (8, 8, 2000), (4, 5, 0):
        x, y = whole(*batch, m, k, dtype=dtype), whole(*batch, k, n, dtype=dtype)
        x[..., 0, :] = 0  # so that a subnormal addend shows
        row, full = (rng.choice(edges(dtype), shape) for shape in (n, (*batch, m, n)))
        with np.errstate(all="ignore"):
            f = lambda x, y, *rest: TAILS[tail](x @ y, *rest)
            assert_as_eager(f, x, y, row, full, np.array(1 / 3, dtype))


def test_a_layer_and_an_update_take_no_loop():
    def f(x, w, b, v, u):
        h = nb.relu(x @ w + b)
        return u - 0.1 * (h @ v), h @ v[:, ::-1] + x @ w

    x, w = whole(128, 128), whole(128, 128)
    calls = [s for s in schedule(lambda *xs: f(*xs)[0], x, w, w[0], w, x).steps if type(s) is Call]
    assert [s.kernel[:8] for s in calls] == ["contract"] * 2
    assert_as_eager(f, x, w, w[0], w, x)


def summed_trips(w, xs, reverse=False):
    def step(totals, x):
        inner, _ = nb.scan(lambda h, _: (nb.tanh(h @ w), None), x, None, length=2)
        y = nb.cond(x[0, 0] > 0, lambda: inner, lambda: -2 * inner)
        return (totals[0] + y.sum(0), y.max() + totals[1]), y[:, 0]

    return nb.scan(step, (w[0], w[0, 0]), xs, reverse=reverse)


@pytest.mark.parametrize("reverse", [False, True])
def test_trips_that_threads_share_give_the_same_bits_on_any_number(reverse, monkeypatch):
    rng = np.random.default_rng(0)
    w, xs = rng.standard_normal((32, 32), F32) / 6, rng.standard_normal((37, 200, 32), F32)
    f = lambda w, xs: summed_trips(w, xs, reverse)
    assert any(type(step) is Spread for step in schedule(f, w, xs).steps)
    image, taps = (
        rng.standard_normal((5, 20, 20, 24), F32),
        rng.standard_normal((3, 3, 24, 24), F32),
    )
    runs = []
    for count in "125":
        monkeypatch.setenv("NABLA_THREADS", count)
        both = lambda w, xs, image, taps: (f(w, xs), nb.conv2d_transpose(image, taps))
        runs.append(nb.tree_leaves(nb.compile(both, backend="max")(w, xs, image, taps)))
    for one, *others in zip(*runs):
        assert all(np.array_equal(one, other) for other in others)
    for found, expected in zip(runs[0], nb.tree_leaves(f(nb.asarray(w), nb.asarray(xs)))):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-3)


def test_trips_whose_symbolic_size_makes_them_long_can_be_interrupted():
    def program(w, xs):
        run = lambda h: nb.scan(lambda h, x: (nb.tanh(h @ w + x), None), h, xs)[0]
        return nb.scan(lambda _, h: (None, run(h)), None, w)[1]

    traced = nb.export(program, whole(32, 32), whole(5), dynamic_dims={1: {0: "n"}}).program
    runner = prepare(passes.optimize(traced))._runner
    is_spread = lambda n: Spread in map(type, runner.lowered(("n", n)).steps)
    assert is_spread(64) and not is_spread(1 << 24)


def test_a_carry_that_is_read_keeps_its_trips_in_order():
    def running(xs):
        return nb.scan(lambda total, x: (total + (x @ x).sum(), total), nb.zeros(()), xs)

    assert_as_eager(running, whole(20, 30, 30))
