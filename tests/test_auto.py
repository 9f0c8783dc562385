"""The "auto" backend, with a stand-in for MAX and real worker processes."""

import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import nabla as nb
from nabla import passes
from nabla.backends import cache
from nabla.backends import numpy as numpy_backend
from nabla.backends.auto import background, chooser, smoke, worker
from nabla.backends.executable import Executable
from nabla.errors import BackendError, NablaWarning
from nabla.ir import ArrayType, Equation, Program, Var
from nabla.primitives.mojo import mojo

X = np.linspace(-1, 1, 12, dtype="float32").reshape(4, 3)


def fun(x):
    return nb.tanh(x) * x


class FakeMax:
    """Runs on NumPy. Time is simulated: a call takes `cost` ms here, and 2 ms on NumPy."""

    key = "fake"

    def __init__(self):
        self.cost, self.now, self.calls, self.compiles = 1, 0.0, 0, 0
        self.fault = self.error = None
        self.gate = threading.Event()
        self.gate.set()

    def prepare(self, program):
        run = numpy_backend.lower(program)

        def on_max(*args):
            if self.error:
                raise self.error
            self.calls += 1
            self.now += (self.cost - 2) / 1000
            return run(*args)

        return type("Plan", (), {"key": self.key, "load": lambda *_: on_max})()

    def work(self, program, sample, key, timeout):
        self.gate.wait(20)
        self.compiles += 1
        cache.write(key, b"code")
        return b"code", self.fault

    def perf_counter(self):
        self.now += 0.002
        return self.now

    monotonic = staticmethod(time.monotonic)


@pytest.fixture
def fake(monkeypatch, tmp_path):
    fake = FakeMax()
    monkeypatch.setenv("NABLA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("NABLA_HOT_SECONDS", "0.009")
    monkeypatch.setattr(background, "prepare", fake.prepare)
    monkeypatch.setattr(background, "_max_started", False)
    monkeypatch.setattr(chooser, "time", fake)
    fake.real_work = worker.run
    monkeypatch.setattr(worker, "run", fake.work)
    with warnings.catch_warnings():
        warnings.simplefilter("error", NablaWarning)
        yield fake


def auto(function=fun, **options):
    return nb.compile(function, backend="auto", **options)


def called(compiled, times=1):
    for _ in range(times):
        np.testing.assert_allclose(compiled(X), np.tanh(X) * X, rtol=1e-6)
    return compiled


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_numpy_answers_until_max_is_ready_and_faster(fake):
    fake.gate.clear()
    f = called(auto(), 3)
    assert f.backend == "numpy" and "not run for long enough" in f.reason
    assert "background" in called(f, 10).reason and not f.wait(0.01)
    fake.gate.set()
    eventually(lambda: "took" in called(f).reason)
    assert (f.backend, fake.compiles) == ("max", 1) and "1.0 ms on MAX and 2.0 ms" in f.reason
    before = fake.calls
    called(f)
    assert fake.calls == before + 1


@pytest.mark.parametrize(("cost", "winner"), [(1, "max"), (3, "numpy")])
def test_the_verdict_is_remembered(fake, cost, winner):
    fake.cost = cost
    first = called(auto())
    assert first.wait() and called(first).backend == winner
    timed, second = fake.calls, called(auto())
    assert second.wait() and second.backend == winner and "from the cache" in second.reason
    assert (fake.compiles, fake.calls) == (1, timed)


def test_one_lucky_call_does_not_win(fake, monkeypatch):
    cost = property(lambda self: 1 if self.calls % 5 == 1 else 4)
    monkeypatch.setattr(FakeMax, "cost", cost, raising=False)
    f = called(auto())
    assert f.wait() and called(f).backend == "numpy"


def test_an_artifact_that_fails_its_check_never_serves(fake):
    fake.fault = "result 0 is off"
    for _ in range(2):
        f = called(auto())
        with pytest.warns(NablaWarning, match="failed its check: result 0 is off"):
            f.wait()
        assert called(f).backend == "numpy"
    assert (fake.compiles, fake.calls) == (1, 0)


def test_a_failure_during_a_call_costs_one_warning(fake):
    f = called(auto())
    f.wait()
    fake.error = BackendError("out of order")
    with pytest.warns(NablaWarning, match="out of order"):
        called(f)
    assert called(f).backend == "numpy"


def test_waiting_repeats_no_print(fake, capsys):
    f = called(auto(lambda x: (nb.debug.print("once"), fun(x))[1]))
    assert f.wait() and f.backend == "max" and capsys.readouterr().out == "once\n"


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


def test_dynamic_sizes_are_timed_like_for_like(fake):
    f = auto(dynamic_dims={0: {0: "n"}})
    sizes = iter(range(10**6))
    eventually(lambda: (f(X[: next(sizes) % 4 + 1]), "took" in f.reason)[1])
    assert f.backend == "max"


def test_threads_share_one_compile(fake):
    f, errors = called(auto()), []

    def loop():
        try:
            called(f, 60).wait()
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=loop) for _ in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert not errors and fake.compiles == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:os.fork:RuntimeWarning")
@pytest.mark.parametrize("ready", [False, True])
def test_a_forked_child_has_its_answers(fake, ready):
    fake.gate.set() if ready else fake.gate.clear()
    f = called(auto(), 6)
    assert f.wait(None if ready else 0.05) == ready
    if not (child := os.fork()):
        status = 1
        try:
            signal.alarm(20)
            fake.gate = threading.Event()
            fake.gate.set()
            called(f).wait()
            status = called(f).backend != ("numpy" if ready else "max")
        finally:
            os._exit(status)
    fake.gate.set()
    assert os.waitpid(child, 0)[1] == 0
    assert f.wait() and called(f).backend == "max"


def test_memory_is_flat_while_undecided(fake, monkeypatch):
    monkeypatch.setenv("NABLA_HOT_SECONDS", "inf")
    f = called(auto(), 100)
    gc.collect()
    before = sys.getallocatedblocks()
    for _ in range(20_000):
        f(X)
    assert sys.getallocatedblocks() - before < 500


@pytest.mark.parametrize(
    ("command", "timeout", "message"),
    [
        ("os.kill(os.getpid(), 9)", 60, "signal 9, which may mean that memory ran out"),
        ("raise MemoryError", 60, "status 1. MemoryError"),
        ("os._exit(0)", 60, "could not work"),
        ("import time; time.sleep(100)", 0.3, "stopped after 0.3 s"),
    ],
)
def test_a_broken_worker_costs_one_warning(fake, monkeypatch, command, timeout, message):
    monkeypatch.setattr(worker, "run", fake.real_work)
    monkeypatch.setattr(worker, "COMMAND", command)
    monkeypatch.setenv("NABLA_COMPILE_TIMEOUT", str(timeout))
    f = called(auto())
    with pytest.warns(NablaWarning, match=message) as caught:
        f.wait()
        called(f, 10).wait()
    assert len(caught) == 1 and f.backend == "numpy" and not worker._running


def test_workers_that_share_a_cache_compile_once(monkeypatch, tmp_path):
    """As MPI ranks do. Only the compiler is a stand-in, and MAX refuses its output."""
    command = f"""
        import time
        from nabla.backends.max import compiler
        def build(job):
            with open({str(tmp_path / "builds")!r}, "a") as file:
                file.write("x")
            time.sleep(1)
            return b"not machine code"
        compiler.build = build
    """
    monkeypatch.setenv("NABLA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(worker, "COMMAND", textwrap.dedent(command) + worker.COMMAND)
    program = passes.optimize(nb.trace(fun, X))
    with ThreadPoolExecutor() as ranks:
        key = background.prepare(program).key
        jobs = [ranks.submit(worker.run, program, [X], key, 60) for _ in range(2)]
    assert all(isinstance(job.exception(), BackendError) for job in jobs)
    assert (tmp_path / "builds").read_text() == "x"


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_nothing_outlives_a_script_with_no_main_guard(tmp_path, ending):
    (temporary := tmp_path / "tmp").mkdir()
    report = tmp_path / "pids"
    command = (
        "import pathlib, subprocess, time; child = subprocess.Popen(['sleep', '100']); "
        f"pathlib.Path({str(report)!r})"
        ".write_text(f'{os.getpid()} {child.pid} {os.nice(0)}'); time.sleep(100)"
    )
    script = f"""
        import os, time, types, nabla as nb
        from nabla.backends.auto import background, chooser, worker
        print("started", flush=True)
        worker.COMMAND, chooser._MAX_CALL_SECONDS = {command!r}, 0
        background.prepare = lambda program: types.SimpleNamespace(key="fake")
        f = nb.compile(nb.sin, backend="auto")
        f(nb.ones(3))
        while not (os.path.exists({str(report)!r}) and os.path.getsize({str(report)!r})):
            f.wait(0.02)
        {ending}
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    settings = {"TMPDIR": str(temporary), "NABLA_CACHE_DIR": str(tmp_path / "cache")}
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (done.stdout, done.stderr) == ("started\n", "")
    *pids, niceness = map(int, report.read_text().split())
    assert niceness == min(os.nice(0) + 10, 19)
    eventually(lambda: not any(map(is_running, pids)) and not os.listdir(temporary))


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


def test_a_bad_setting_is_named(monkeypatch):
    monkeypatch.setenv("NABLA_HOT_SECONDS", "soon")
    with pytest.raises(ValueError, match="NABLA_HOT_SECONDS must be a number of seconds"):
        auto()(X)


def fault_of(function, candidate, *args):
    programs = [passes.optimize(nb.trace(f, *args)) for f in (function, candidate)]
    return smoke.find_fault(programs[0], numpy_backend.lower(programs[1]), args)


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: fun(x) * 1.01,
        lambda x: fun(x).at[3, 2].set(0),
        lambda x: fun(x).at[0, 0].set(np.nan),
        lambda x: fun(x).T,
    ],
)
def test_the_check_catches_wrong_results(wrong):
    assert "own inputs" in fault_of(fun, wrong, X)


def test_the_check_sees_past_inputs_that_are_all_zero():
    assert "random inputs" in fault_of(fun, lambda x: 2 * fun(x), 0 * X)


def test_the_check_allows_what_rounding_explains():
    x = np.random.default_rng(0).normal(1000, 1, 5000).astype("float32")
    centred = lambda x: (x - x.mean()).sum()
    backwards = lambda x: (x - nb.cumsum(x.reshape(100, 50).sum(1), 0)[-1] / 5000).sum()
    assert abs(float(centred(nb.asarray(x)) - backwards(nb.asarray(x)))) > 0.01
    assert fault_of(centred, backwards, x) is None


def test_the_check_keeps_indices_random_bits_and_errors():
    def noisy(x, i, key):
        rows = nb.scan(lambda c, row: (c + row, c), x[0], x)[1]
        return rows[i] * nb.random.normal(key, (3,)), nb.log(x), nb.argmax(x)

    key = np.asarray(nb.random.key(0))
    assert fault_of(noisy, noisy, X, np.array(3), key) is None
    assert "elements" in fault_of(nb.argmax, nb.argmin, X)
    assert "did not raise" in fault_of(lambda x, i: x[i], lambda x, i: x[0], X, np.array(9))


REAL = """
    import os, sys, warnings, numpy as np, nabla as nb
    warnings.simplefilter("error", nb.errors.NablaWarning)

    def fun(x, i):
        nb.debug.print("call")
        return nb.tanh(x[i]) * 2

    x, i = np.linspace(0, 1, 12, dtype="float32").reshape(4, 3), np.array([3, 0])
    expect = lambda f: np.testing.assert_allclose(f(x, i), np.tanh(x[i]) * 2, rtol=1e-5)
    if sys.argv[1] == "save":
        expect(f := nb.compile(fun, backend="auto"))
        assert f.backend == "numpy" and f.wait()
        expect(f)
        assert f.backend == "max", f.reason
        if not os.fork():
            expect(f)
            try:
                nb.compile(fun, backend="max")(x, i)
            except nb.errors.BackendError as error:
                os._exit(f.backend != "numpy" or "fork" not in str(error))
            os._exit(1)
        assert os.wait()[1] == 0
        nb.export(fun, x, i).save("f.nabla", artifact=True)
    else:
        expect(f := nb.load("f.nabla", trust_artifact=True))
        assert f.backend == "max" and not os.path.exists(os.environ["NABLA_CACHE_DIR"])
"""


@pytest.mark.max
def test_the_real_worker_and_a_saved_artifact(tmp_path):
    def run(mode, **settings):
        command = [sys.executable, "-c", textwrap.dedent(REAL), mode]
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True
        )
        assert done.returncode == 0 and "compiling" not in done.stderr, done.stderr
        return done.stdout.count("call\n")

    assert run("save") == 3
    assert run("load", NABLA_CACHE_DIR=str(tmp_path / "empty")) == 1
