"""Cutting a long batch into blocks, and the memory that large results take turns with."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nabla as nb
from nabla.interpreters.eval import eval_program
from nabla.ir import check_program
from nabla.passes import optimize
from nabla.passes.blocks.batch import BLOCK_BYTES, cut_batch

rng = np.random.default_rng(0)


def regression(x, w):
    loss = lambda w: ((nb.tanh(nb.tanh(x @ w) @ w.T) - x) ** 2).mean()
    return nb.value_and_grad(loss)(w)


def rows_and_sums(x, w):
    y = nb.softmax(nb.sin(x @ w) * nb.arange(x.shape[0])[:, None], axis=-1)
    picked = nb.take_along_axis(y, nb.arange(len(x), dtype=int)[:, None] % 4, axis=1)
    return (
        picked,
        y.argmax(1),
        nb.cumsum(y, axis=1)[:, ::-1].sum(0),
        nb.concatenate([y, x], axis=1).max(1),
    )


def convolution(x, w):
    image, kernel = x.reshape(-1, 2, 2, 1), w.reshape(2, 2, 1, 4)
    loss = lambda k: nb.max_pool2d(nb.conv2d(image, k, padding=(1,) * 4), kernel_size=(2, 2)) ** 2
    return nb.grad(lambda k: loss(k).sum())(kernel)


def mixes_rows(x, w):
    """The long chain ends in each way that one row can reach another."""
    y = x
    for _ in range(12):
        y = nb.sin(y @ w) + x
    return y - y.mean(0), y[::-1] * y, nb.cumsum(y, axis=0), y.max(0), y[1:], y.T @ y


def normalised(x, w):
    y = nb.exp(nb.sin(nb.cos(x @ w)))
    return (nb.sin(nb.cos(nb.sin(x))) * y).sum() / y.sum(0)


@pytest.mark.parametrize("n", [240, 251])
@pytest.mark.parametrize("f", [regression, rows_and_sums, convolution, mixes_rows, normalised])
def test_blocks_keep_the_answer(f, n):
    args = [rng.standard_normal((n, 4)), rng.standard_normal((4, 4)) / 2]
    program = optimize(nb.trace(f, *map(nb.asarray, args)))
    blocked = cut_batch(program, 1024)
    check_program(blocked)
    assert [e.primitive.name for e in blocked.equations].count("scan") in (1, 2)
    for x, y in zip(eval_program(blocked, args), eval_program(program, args), strict=True):
        assert_allclose(x, y, rtol=1e-10, atol=1e-10)


def test_only_a_long_batch_with_small_weights_is_cut():
    def is_cut(n, width):
        x, w = nb.zeros((n, width)), nb.zeros((width, width))
        return any(e.primitive.name == "scan" for e in optimize(nb.trace(regression, x, w)).walk())

    assert is_cut(BLOCK_BYTES // 4, 8)
    assert not is_cut(100, 8)
    assert not is_cut(BLOCK_BYTES // 1024, 2048)


def test_a_check_still_comes_before_what_it_guards():
    def f(x, index):
        y = nb.sin(nb.cos(nb.sin(nb.cos(nb.sin(x)))))
        return nb.exp(nb.take_along_axis(y, index, axis=1)).sum()

    x, index = np.ones((240, 4)), np.full((240, 1), 7)
    blocked = cut_batch(optimize(nb.trace(f, nb.asarray(x), nb.asarray(index))), 1024)
    with pytest.raises(IndexError, match="7"):
        eval_program(blocked, [x, index])


def test_a_results_memory_is_reused_only_when_every_view_is_gone():
    from nabla.backends.max.cpu.results import Pool

    pool = Pool(limit=2400)
    new = lambda: pool.empty((10, 10), np.dtype(float), 800)
    first = new()
    first[...] = 1
    address, view, exported = first.ctypes.data, first.T[2:], memoryview(first[0])
    del first
    for holder in ("view", "exported"):
        new()[...] = 2
        assert_array_equal(exported, 1, err_msg=holder)
        view = None
    del exported, view
    assert address in [x.ctypes.data for x in (new(), new())]
    assert len({x.ctypes.data for x in [new() for _ in range(9)]}) == 9
    assert pool.bytes <= 2400


def test_a_step_with_large_results_takes_turns_with_them():
    from nabla.backends.max.cpu.results import Pool, makers

    own = Pool()
    step = makers([((1 << 21,), np.dtype(float))] * 6, own)  # 96 MB, which nothing touches
    state = [make() for make in step]
    first = {id(x.base) for x in state}
    for _ in range(2):
        state = [make() for make in step]
    assert {id(x.base) for x in state} == first and own.bytes == 2 * 96 << 20


def test_a_sum_over_many_blocks_does_not_drift():
    x = np.full(16 * 3000 + 5, 100.1, np.float32)
    program = cut_batch(optimize(nb.trace(lambda x: (x * x + x).sum(), x)), 64)
    check_program(program)
    assert any(e.primitive.name == "scan" for e in program.equations)
    assert_allclose(eval_program(program, [x])[0], float(x[0] * x[0] + x[0]) * len(x), rtol=3e-7)
