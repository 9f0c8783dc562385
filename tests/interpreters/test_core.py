"""The IR, the interpreters' bookkeeping, and the layers."""

import linecache
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest

import nabla as nb
from nabla import ir
from nabla import primitives as p
from nabla.errors import ConcretizationError, EscapedTracerError
from nabla.interpreters.core import user_line
from nabla.tracebacks import define

PACKAGE = Path(nb.__file__).parent
X = nb.asarray([1.0, 2.0])


def test_printed_program():
    program = nb.trace(lambda x, y: nb.sum(nb.sin(x) * y), X, X)
    assert str(program) == (
        "fn(%a1: f32[2], %a2: f32[2]) {\n"
        "  %v1: f32[2] = sin(%a1)\n"
        "  %v2: f32[2] = mul(%v1, %a2)\n"
        "  %v3: f32[] = reduce_sum(%v2, axes=(0,))\n"
        "  return %v3\n"
        "}"
    )
    assert "body=fn(%a2: f32[2]) {\n    %v1" in str(nb.trace(nb.checkpoint(nb.sin), X))


def test_equations_remember_the_users_line_through_transforms():
    def f(x):
        y = nb.exp(x)
        return nb.sin(y)

    first = f.__code__.co_firstlineno
    lines = {e.primitive.name: e.line for e in nb.trace(nb.vmap(nb.grad(f)), X).equations}
    assert lines["exp"] == (__file__, first + 1, False)
    assert lines["cos"] == (__file__, first + 2, True)


def test_checker_rejects_malformed_programs():
    good = nb.trace(lambda x: nb.sin(nb.exp(x)), X)
    ir.check_program(good)
    first, second = good.equations
    wrong = ir.Var(ir.ArrayType((3,), np.dtype("float32")))
    for equations, message in [
        ([second, first], "not defined"),
        ([first, first, second], "second time"),
        ([first, second._replace(outputs=[wrong])], "declares"),
        ([first, second._replace(primitive=p.add)], "invalid operands"),
        ([first], "output list"),
    ]:
        with pytest.raises(TypeError, match=message):
            ir.check_program(ir.Program(good.inputs, equations, good.outputs))


def test_symbolic_sizes():
    n, m = ir.symbol("n"), ir.symbol("m")
    size = (2 * n + 1) * m - m
    assert str(size) == "2*m*n" and size.evaluate({"n": 3, "m": 5}) == 30
    assert size // (2 * m) == n and (n + 1) - n == 1 and (4 * n + 3) % 2 == 1
    assert n > 0 and n * m >= 1 and not n + 2 <= 2 and n != m and n != 1
    for question in (int, lambda n: n > 1, lambda n: n // 2, lambda n: 1 / n):
        with pytest.raises(ir.Specialize):
            question(n)


def test_types_carry_devices():
    on = lambda device: ir.ArrayType((2,), np.dtype("float32"), device)
    gpu = ir.Device("gpu")
    assert str(p.add.infer([on(ir.CPU), on(gpu)], {})) == "[f32[2]@gpu:0]"
    with pytest.raises(ValueError, match="move them"):
        p.add.infer([on(ir.Device("gpu", 1)), on(gpu)], {})


def test_no_pass_recurses_on_a_long_program():
    def f(x, sin=nb.sin):
        for _ in range(4 * sys.getrecursionlimit()):
            x = sin(x)
        return x

    # Each step gives a sine, a cosine and a product. The complex step gives the true slope.
    slope = nb.compile(nb.grad(f))(np.array(1.0))
    np.testing.assert_allclose(slope, f(1 + 1e-30j, np.sin).imag * 1e30)


@pytest.mark.parametrize(
    "transform",
    [
        nb.grad,
        nb.vmap,
        nb.compile,
        nb.jacfwd,
        lambda f: lambda x: nb.scan(lambda c, v: (c, f(v)), 0, x),
    ],
)
def test_an_escaped_tracer_is_an_error(transform):
    kept = []
    transform(lambda x: kept.append(x) or x.sum())(X)
    for use in (
        nb.sin,
        np.asarray,
        lambda x: x + 1,
        nb.compile(nb.sin),
        lambda x: nb.grad(lambda y: (y * x).sum())(1.0),
    ):
        with pytest.raises(EscapedTracerError, match="side effect"):
            use(kept[0])


def test_tracebacks_show_the_users_frames():
    def inner(x):
        return float(x["a"] * 2)

    with pytest.raises(ConcretizationError, match=r'argument x\["a"\]') as caught:
        nb.vmap(inner)({"a": X})
    with pytest.raises(ValueError, match=r"\(2,\) and \(3,\)") as deep:
        nb.compile(nb.vmap(nb.grad(lambda x: (x * X + nb.ones(3)).sum())))(X)
    for error in (caught, deep):
        files = [frame.filename for frame in traceback.extract_tb(error.tb)]
        assert files[-1] == __file__ and sum(f != __file__ for f in files) <= 1


def test_generated_code_shows_its_source_but_counts_as_the_librarys_own(monkeypatch):
    def frames():
        with pytest.raises(IndexError) as caught:
            nb.compile(lambda x, i: nb.sin(x)[i], backend="numpy")(X, nb.asarray(2))
        return [f.line for f in traceback.extract_tb(caught.tb) if "<generated run" in f.filename]

    assert frames() == []
    monkeypatch.setenv("NABLA_TRACEBACK", "full")
    (line,) = frames()
    assert line.startswith("[] = check_")
    assert define("f", "def f(): return user_line()", {"user_line": user_line})().file == __file__


def test_the_source_of_generated_code_lasts_as_long_as_the_code():
    files = [define("f", "def f(): pass", {}).__code__.co_filename for _ in range(100)]
    try:
        define("f", "def f():\n return 1 / 0", {})()
    except ZeroDivisionError as error:
        kept = error
    define("f", "def f(): pass", {})
    linecache.checkcache()
    assert linecache.cache.keys().isdisjoint(files)
    assert traceback.extract_tb(kept.__traceback__)[-1].line == "return 1 / 0"


def test_transforms_nest_deeply():
    f = nb.sin
    for i in range(8):
        f = [nb.grad, nb.jacfwd][i % 2](nb.compile(f) if i % 3 == 0 else f)
    x = np.array([[0.1, 0.2], [0.3, 0.4]])
    np.testing.assert_allclose(nb.vmap(nb.vmap(f))(x), np.sin(x))


def test_import_is_light():
    heavy = (
        "{'max', 'scipy', 'jax', 'mpi4py', 'nabla.nn', 'nabla.backends.cache'} & set(sys.modules)"
    )
    code = f"import sys, threading, nabla; print(threading.active_count(), {heavy})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1 set()\n"
