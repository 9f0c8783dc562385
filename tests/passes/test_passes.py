"""The simplifying passes, and the NumPy backend's use of memory."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nabla as nb
from nabla.ir import check_program
from nabla.passes import optimize

EDGES = nb.asarray([0.0, -0.0, np.inf, -np.inf, np.nan, 1.5])
M = nb.asarray(np.arange(6.0).reshape(2, 3))


def names(f, *args):
    program = optimize(nb.trace(f, *args))
    check_program(program)
    return [e.primitive.name for e in program.walk()]


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda x: [nb.exp(x), x][1], []),
        (lambda x: nb.sin(x) + nb.sin(x), ["sin", "add"]),
        (lambda x: nb.negative(-x) * (nb.ones((2, 3)) * 3 - 2) / 1 - 0.0, []),
        (lambda x: x.T.T.reshape(6).reshape(2, 3), []),
        (lambda x: (x.T @ x).T, ["dot"]),
        (lambda x: x[:, 1:][:, 1:], ["slice"]),
        (lambda x: nb.cond(True, nb.sin, nb.cos, nb.compile(nb.exp)(x)), ["exp", "sin"]),
        (
            lambda x: nb.scan(lambda c, _: ((c[0] * nb.exp(x), nb.sin(c[1])), c), (x, x), length=3)[
                0
            ][0],
            ["exp", "scan", "mul"],
        ),
        (
            lambda x: nb.while_loop(
                lambda c: c[0] < c[2], lambda c: (c[0] + c[2], nb.sin(c[1]), c[2]), (0, x, 2)
            )[0],
            ["while", "lt", "add"],
        ),
    ],
)
def test_what_is_left(f, expected):
    assert names(f, M) == expected
    assert_array_equal(nb.compile(f)(M), f(M))


def test_work_is_done_before_broadcasting():
    program = optimize(nb.trace(lambda v: nb.exp(nb.broadcast_to(v, (50, 3)).T * 2), M[0]))
    assert [e.outputs[0].type.shape for e in program.equations if e.primitive.name == "exp"] == [
        (3,)
    ]


def test_effects_are_neither_dropped_nor_merged():
    f = lambda x, i: [nb.debug.print("{}", x), nb.debug.print("{}", x), x[i]] and x
    assert [n for n in names(f, M, nb.asarray(1)) if n in ("print", "check", "gather")] == [
        "print",
        "print",
        "check",
    ]


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x + 0.0,
        lambda x: x + -0.0,
        lambda x: x - -0.0,
        lambda x: 0.0 - x,
        lambda x: x * 0,
        lambda x: x - x,
        lambda x: x / x,
        lambda x: nb.where(x == x, x, 7.0),
        lambda x: nb.concatenate([nb.where(nb.arange(6) > 1, x, z) for z in (0.0, -0.0)]),
        lambda x: nb.where(nb.arange(6000).reshape(1000, 6) % 5 > 1, x, 0.0),
        lambda x: nb.where(nb.arange(6000).reshape(1000, 6) % 5 > 1, -0.0, x),
        lambda x: nb.relu(nb.broadcast_to(x, (4, 6)).reshape(-1)),
    ],
)
def test_nan_infinity_and_signed_zero_survive(f):
    got, expected = np.asarray(nb.compile(f)(EDGES)), np.asarray(f(EDGES))
    assert_array_equal(got, expected)
    assert_array_equal(np.signbit(got)[got == 0], np.signbit(expected)[got == 0])


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * b.T,
    lambda a, b: a.T,
    lambda a, b: a[::-1],
    lambda a, b: nb.tanh(a),
    lambda a, b: nb.sigmoid(a),
    lambda a, b: nb.relu(a) - b[3],
    lambda a, b: a @ b / 96,
    lambda a, b: (a.T @ b).T / 96,
    lambda a, b: nb.where(a > b, a, 0.0),
    lambda a, b: nb.where(a[0] > 0, 0.0, b),
    lambda a, b: a - b.mean(0),
    lambda a, b: a - b.mean(1, keepdims=True),
    lambda a, b: a.reshape(-1, 4).max(1).reshape(96, -1)[:, :1] + b,
    lambda a, b: a.reshape(48, -1).T.reshape(96, 96),
    lambda a, b: nb.broadcast_to(a[0], (96, 96)),
    lambda a, b: nb.cond(a[0, 0] > b[0, 0], lambda: a, lambda: b * 2),
    lambda a, b: nb.scan(lambda c, _: ((nb.sin(c[1] * 2) + c[0], c[0]), None), (a, b), length=3)[0][
        1
    ],
]


@pytest.mark.parametrize("seed", range(25))
def test_buffers_are_reused_only_when_nothing_reads_them(seed):
    def f(x, y):
        rng, values = np.random.default_rng(seed), [x, y]
        for _ in range(25):
            operands = [values[-1 - int(rng.integers(min(len(values), 5)))] for _ in range(2)]
            values.append(STEPS[rng.integers(len(STEPS))](*operands))
        return values[-2:] + [values[rng.integers(len(values))]]

    compiled, rng = nb.compile(f), np.random.default_rng(seed)
    inputs = [[nb.asarray(rng.normal(size=(96, 96))) for _ in range(2)] for _ in range(2)]
    expected = [[v.to_numpy() for v in f(*pair) + pair] for pair in inputs]
    assert_allclose([compiled(*pair) + pair for pair in inputs], expected, rtol=1e-9, atol=1e-9)


def test_a_convolution_keeps_the_transposes_of_its_filter():
    """Taken into the labels, they would reorder the windows, which are far larger."""

    def products(arrange, shape):
        loss = lambda x, w: nb.sin(nb.conv2d(x, arrange(w))).sum()
        program = nb.trace(nb.grad(loss, (0, 1)), nb.ones((2, 6, 6, 4)), nb.ones(shape))
        return [e.params for e in optimize(program).equations if e.primitive.name == "dot"]

    turned = products(lambda w: nb.permute_dims(w, (2, 3, 1, 0)), (5, 4, 3, 3))
    assert turned == products(lambda w: w, (3, 3, 4, 5))
