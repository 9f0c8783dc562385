"""The "auto" backend's choices, with a stand-in for MAX."""

import gc
import math
import subprocess
import sys
import textwrap
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nabla as nb
from nabla.backends import auto as auto_backend
from nabla.backends import max as max_backend
from nabla.backends import numpy as numpy_backend
from nabla.backends.executable import Executable
from nabla.errors import BackendError, NablaWarning
from nabla.ir import ArrayType, Equation, Program, Var
from nabla.primitives.mojo import mojo

X = np.linspace(-1, 1, 12, dtype="float32").reshape(4, 3)


def fun(x):
    return nb.tanh(x) * x


class FakeMax:
    """Runs on NumPy. Time is simulated: a call takes `cost` ms here, and 2 ms on NumPy."""

    def __init__(self):
        self.cost, self.now, self.calls = 1, 0.0, 0
        self.built, self.is_building, self.failure, self.error = True, False, None, None
        self.specialised = []

    def is_built(self):
        return self.built

    def wait(self, deadline):
        self.is_building = True
        self.built = deadline is None and not self.failure
        return self.built or bool(self.failure)

    def prepare(self, program, exact):
        self.run = numpy_backend.lower(program)
        return self

    def load(self):
        if self.failure:
            raise self.failure
        run = self.run

        def on_max(*args):
            if self.error:
                raise self.error
            self.calls += 1
            self.now += (self.cost - 2) / 1000
            return run(*args)

        return on_max

    def specialise(self, sizes, deadline):
        self.specialised = sizes
        return True

    def perf_counter(self):
        self.now += 0.002
        return self.now


@pytest.fixture
def fake(monkeypatch):
    fake = FakeMax()
    monkeypatch.setenv("NABLA_HOT_SECONDS", "0.009")
    monkeypatch.setattr(max_backend, "engine", fake)
    monkeypatch.setattr(max_backend, "prepare", fake.prepare)
    monkeypatch.setattr(auto_backend, "time", fake)
    monkeypatch.setattr(auto_backend, "_warned", set())
    with warnings.catch_warnings():
        warnings.simplefilter("error", NablaWarning)
        yield fake


def auto(function=fun, **options):
    return nb.compile(function, backend="auto", **options)


def called(compiled, times=1):
    for _ in range(times):
        np.testing.assert_allclose(compiled(X), np.tanh(X) * X, rtol=1e-6)
    return compiled


def test_numpy_answers_until_the_function_is_hot(fake):
    f = called(auto(), 5)
    assert (f.backend, fake.calls) == ("numpy", 0) and "not run for long enough" in f.reason
    assert (called(f, 300).backend, fake.calls) == ("max", 300)


def test_a_missing_engine_is_built_only_for_a_function_in_real_use(fake):
    fake.built = False
    f = called(auto(), 20)
    assert not fake.is_building and "not built yet; `python -m nabla warm`" in f.reason
    assert "in the background" in called(f, 40).reason and fake.is_building
    assert not f.wait(0.01) and f.backend == "numpy"
    fake.built = True
    assert called(f, 10).backend == "max"


def test_waiting_builds_the_engine_and_compiles_the_loops_of_each_size(fake):
    fake.built = False
    f = auto(dynamic_dims={0: {0: "n"}})
    f(X), f(X[:2])
    assert f.wait() and f.backend == "max" and fake.specialised == [{"n": 4}, {"n": 2}]


@pytest.mark.parametrize(("cost", "winner"), [(1, "max"), (2.1, "max"), (3, "numpy")])
def test_numpy_comes_back_if_it_is_clearly_faster(fake, cost, winner):
    fake.cost = cost
    f = called(auto(), 200)
    assert f.backend == winner and f.wait()
    assert winner == "max" or f.reason == "A call took 3.0 ms on MAX, and 2.0 ms on NumPy."


def test_a_slow_first_call_does_not_count_against_numpy(fake):
    """As when it imports SciPy. MAX sorts an element at a time, so it is not sure to win."""
    fake.cost, f, clock = 3, auto(nb.sort), fake.perf_counter
    fake.perf_counter = lambda: 1000 * clock()
    f(X)
    del fake.perf_counter
    backends = [(f(X), f.backend)[1] for _ in range(200)]
    assert (backends[0], backends[-1]) == ("max", "numpy")


def long_loop(step):
    return lambda x: nb.fori_loop(0, 200_000, lambda _, x: step(x), x)


def test_a_call_that_will_be_long_starts_on_max_unless_numpy_may_be_faster(fake):
    for step, backend in [(nb.sin, "max"), (nb.sort, "numpy")]:
        (f := auto(long_loop(step)))(X)
        assert f.backend == backend
    fake.built = False
    (f := auto(long_loop(nb.sin)))(X)
    assert f.backend == "numpy" and not fake.is_building


def test_a_compiler_that_fails_costs_one_warning_for_all_functions(fake):
    fake.built, fake.failure = False, BackendError("no compiler here")
    with pytest.warns(NablaWarning, match="no compiler here") as caught:
        functions = [called(auto(), 100) for _ in range(3)]
    assert len(caught) == 1 and caught[0].filename == __file__
    assert all(
        f.wait() and (f.backend, f.reason) == ("numpy", "no compiler here") for f in functions
    )


def test_a_failure_during_a_call_costs_one_warning(fake):
    f = called(auto())
    f.wait()
    fake.error = BackendError("out of order")
    with pytest.warns(NablaWarning, match="out of order"):
        called(f)
    assert called(f).backend == "numpy"


def test_no_print_is_repeated(fake, capsys):
    f = called(auto(lambda x: (nb.debug.print("once"), fun(x))[1]))
    assert f.wait() and f.backend == "max"
    called(f, 299)
    assert capsys.readouterr().out == "once\n" * 300


def test_the_family_reports_whoever_ran_last(fake):
    f = auto(lambda x: fun(x).sum())
    nb.grad(f)(X)
    assert f.wait() and f.backend == "max"
    f(X)
    assert f.backend == "numpy"
    nb.grad(f)(X)
    assert f.backend == "max"
    f(X)
    assert f.backend == "numpy"


def test_threads_may_call_and_wait_at_once(fake):
    f = auto()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: called(f, 60).wait(), range(4)))
    assert fake.calls


def test_memory_is_flat_while_undecided(fake, monkeypatch):
    monkeypatch.setenv("NABLA_HOT_SECONDS", str(math.inf))
    f, threads = called(auto(), 100), threading.active_count()
    gc.collect()
    before = sys.getallocatedblocks()
    for _ in range(20_000):
        f(X)
    assert sys.getallocatedblocks() - before < 500 and threading.active_count() <= threads


def test_numpy_and_cold_functions_never_import_max():
    code = """
        import sys, threading, nabla as nb
        f = nb.compile(nb.sin, backend="numpy")
        f(nb.ones(3)), f.wait(), nb.compile(nb.cos, backend="auto")(nb.ones(3))
        assert "max" not in sys.modules and threading.active_count() == 1
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(code)], check=True, timeout=60)


def test_numpy_refuses_a_mojo_kernel():
    x, y = Var(t := ArrayType(X.shape, X.dtype)), Var(t)
    params = {"package": ".", "name": "blur", "results": (t,), "parameters": ()}
    with pytest.raises(BackendError, match="f calls the Mojo kernel 'blur'"):
        Executable(Program([x], [Equation(mojo, [x], [y], params)], [y]), "numpy", "f")(X)


@pytest.mark.parametrize("variable", ["NABLA_HOT_SECONDS", "NABLA_COMPILE_TIMEOUT"])
def test_a_bad_setting_is_named(monkeypatch, variable):
    monkeypatch.setenv(variable, "soon")
    with pytest.raises(ValueError, match=f"{variable} must be a number of seconds"):
        auto()(X)
