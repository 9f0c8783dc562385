"""Kernels in Python against loops in NumPy, and what can be said of Mojo ones without MAX."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nabla as nb

RNG = np.random.default_rng(0)
A, B = RNG.normal(size=(3, 4)), RNG.normal(size=(4, 2))
PACKAGE = Path(__file__).parents[1] / "data" / "max_kernels"


@nb.kernel
def product(a: nb.array2d[float], b: nb.array2d[float], scale: float, out: nb.array2d[float]):
    i, j = nb.tid()
    total = 0.0
    for k in range(a.shape[1]):
        total += a[i, k] * b[k, j]
    out[i, j] = scale * total


def launched(a, b=B, scale=2.0):
    out = nb.zeros((3, 2), "float64")
    nb.launch(product, out.shape, inputs=[a, b, scale], outputs=[out])
    return out


def test_a_launch_is_array_code_to_every_transform():
    assert_allclose(launched(A), 2 * A @ B)
    assert_allclose(nb.vmap(launched)(np.stack([A, -A])), [2 * A @ B, -2 * A @ B])
    loss = lambda a: (launched(a) ** 2).sum()
    assert_allclose(nb.compile(nb.grad(loss))(A), 8 * A @ B @ B.T)
    assert_allclose(nb.hessian(loss)(A)[0, :, 0], 8 * B @ B.T)
    loss(a := nb.asarray(A).requires_grad_()).backward()
    assert_allclose(a.grad, 8 * A @ B @ B.T)
    compiled = nb.compile(launched)
    for scale in 1.0, 3.0:
        assert_allclose(compiled(A, B, scale), scale * A @ B)
    assert compiled.stats.misses == 1


def test_colliding_writes_are_atomic_and_compile_writes_them_back():
    calls = []

    @nb.kernel
    def histogram(bins: nb.array1d[int], x, total, count, low, high):
        calls.append(i := nb.tid())
        nb.atomic_add(total, bins[i], x[i])
        count[bins[i]] += 1
        nb.atomic_min(low, bins[i], x[i])
        nb.atomic_max(high, 0, x[i])

    bins, x = np.arange(50) % 3, RNG.normal(size=50)
    outs = total, count, low, high = [nb.zeros(3, t) for t in ("float64", int, *["float64"] * 2)]
    run = nb.compile(lambda: nb.launch(histogram, 50, [bins, x], outs))
    run(), run()
    assert len(calls) == 1
    assert_allclose(total, 2 * np.bincount(bins, x))
    assert_array_equal(count, 2 * np.bincount(bins))
    assert_array_equal(low, [x[bins == k].min() for k in range(3)])
    assert_array_equal(high, [x.max(), 0, 0])


def test_a_thread_reads_what_it_wrote_and_loops_by_transform():
    @nb.kernel
    def prefix(x, out):
        i = nb.tid()
        add = lambda k, total: total + x[k]
        out[i + 1] = nb.fori_loop(0, i + 1, add, nb.zeros(()))
        out[i + 1] = 2 * out[i + 1]

    out = nb.ones(5)
    nb.launch(prefix, 3, [nb.arange(1, 4)], [out])
    assert out.tolist() == [1, 2, 6, 12, 1]


def test_threads_draw_their_own_numbers_and_may_be_none():
    @nb.kernel
    def noise(out):
        out[nb.tid()] = nb.uniform(())

    out = nb.zeros((2, 3, 4))
    nb.launch(noise, (0, 3, 4), [out])
    assert not out.any()
    nb.launch(noise, out.shape, [out])
    assert len(np.unique(out)) == 24


def branches(x, out):
    if x[nb.tid()] > 0:
        out[0] = 1.0


def races(x, out):
    out[0] = x[nb.tid()]


def overruns(x, out):
    out[nb.tid()] = 1.0
    out[nb.tid() + 1] = 1.0


def writes_in_a_branch(x, out):
    nb.cond(x[nb.tid()] > 0, lambda: nb.atomic_add(out, 0, 1.0), lambda: None)


def writes_a_slice(x, out):
    out[:] = 1.0


def annotated(x: nb.array2d[float], out):
    pass


@pytest.mark.parametrize(
    "function, error, text",
    [
        (branches, TypeError, "kernel branches.*nb.where.*same statements"),
        (races, ValueError, "out at one place from every thread"),
        (overruns, IndexError, "3"),
        (writes_in_a_branch, RuntimeError, "writes to out inside cond"),
        (writes_a_slice, IndexError, "integer indices"),
        (annotated, TypeError, r"x of the kernel annotated is declared array2d\[float\].*f32\[3\]"),
        (lambda x, out: x[0], TypeError, "must not return"),
        (lambda x, out: x * 2, TypeError, "must index x"),
        (lambda x, out: nb.sum(x), TypeError, "must index x"),
        (lambda x: None, TypeError, r"takes \(x\), but got 2"),
    ],
)
def test_what_a_kernel_may_not_do_is_refused_and_changes_nothing(function, error, text):
    out = nb.zeros(3)
    with pytest.raises(error, match=text):
        nb.launch(nb.kernel(function), 3, [nb.ones(3)], [out])
    assert not out.any()
    with pytest.raises(RuntimeError, match="only in a kernel"):
        nb.tid()


class Product(nb.BinaryOperation):
    def kernel(self, args, kwargs):
        return [nb.stop_gradient(args[0] * args[1] * kwargs["k"])]


class Forward(Product):
    def jvp_rule(self, primals, tangents, outputs, kwargs):
        return [(primals[0] * tangents[1] + primals[1] * tangents[0]) * kwargs["k"]]


class Reverse(Product):
    def vjp_rule(self, primals, cotangents, outputs, kwargs):
        return [cotangents[0] * x * kwargs["k"] for x in primals[::-1]]


@pytest.mark.parametrize("op", [Forward(), Reverse()])
def test_either_rule_of_an_operation_serves_both_modes(op):
    f = lambda x: op([x, x[0]], {"k": 3})[0].sum()
    expected = nb.grad(lambda x: (3 * x * x[0]).sum())(A)
    for transform in nb.grad, nb.jacfwd:
        assert_allclose(nb.compile(transform(f))(A), expected)
    assert_allclose(op(A, A, k=2), 2 * A * A)


def test_mistakes_with_mojo_are_named_before_anything_compiles(tmp_path):
    x = nb.ones(3)
    call = lambda x, path=PACKAGE, value=1: nb.call_custom_kernel(
        "add_constant", path, x, x.type, parameters={"value": value}
    )
    with pytest.raises(FileNotFoundError, match="no Mojo package"):
        call(x, tmp_path)
    with pytest.raises(TypeError, match="value is a list"):
        call(x, value=[1])
    with pytest.raises(nb.errors.NotDifferentiableError, match="add_constant.*no derivative"):
        nb.grad(lambda x: call(x).sum())(x)
    with pytest.raises(nb.errors.BackendError, match="Mojo kernel"):
        nb.compile(call, backend="numpy")(x)
