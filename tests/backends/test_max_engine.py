"""The engine as users meet it: what it compiles and when, forks, interrupts and memory."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from max_cases import assert_same_bits, in_both_forms, normal, specialise, staged

import nabla as nb
from nabla import primitives as p
from nabla.backends import cache
from nabla.errors import BackendError, NablaWarning
from nabla.interpreters.stage import stage_closed
from nabla.ir import ArrayType, symbol
from nabla.passes import optimize

pytestmark = pytest.mark.max


@pytest.fixture
def only_the_engine(monkeypatch, tmp_path):
    """A cache as `python -m nabla warm` leaves it, and a process that has compiled no loop."""
    from nabla.backends.max.cpu import engine, specialiser

    artifact = engine.build().result()
    specialiser.wait({}, None)
    if specialiser._task:
        specialiser._task.result()
    monkeypatch.setenv("NABLA_CACHE_DIR", str(tmp_path / "cache"))
    cache.write(engine.key(), artifact)
    for name, value in {
        "_cells": {},
        "_libraries": {},
        "_task": None,
        "_has_failed": False,
    }.items():
        monkeypatch.setattr(specialiser, name, value)
    with warnings.catch_warnings():
        warnings.simplefilter("error", NablaWarning)
        yield specialiser


@pytest.fixture
def compiles(only_the_engine, monkeypatch):
    """The number of loops in each compile. Building a graph is an error."""
    from nabla.backends.max import compiler

    counts, build = [], compiler.build_library

    def counted(files, main):
        counts.append(files[main].count("@export"))
        return build(files, main)

    monkeypatch.setattr(compiler, "build_library", counted)
    monkeypatch.setattr(compiler, "build", None)
    return counts


def script(code, *args, **settings):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    options = {"capture_output": True, "text": True, "timeout": 300}
    done = subprocess.run(command, env=os.environ | settings, **options)
    assert done.returncode == 0, done.stderr
    return done


def step(w, x, activation=nb.tanh):
    return w - 0.1 * nb.grad(lambda w: nb.mean(activation(x @ w + 1) ** 2))(w)


def test_a_new_program_needs_no_compile_and_waiting_changes_no_bit(compiles, capsys):
    f, args = nb.compile(step, backend="max"), (normal(20, 24), normal(512, 20))
    first = np.asarray(f(*args))
    np.testing.assert_allclose(first, step(*map(nb.asarray, args)), rtol=1e-5, atol=1e-6)
    assert compiles == [] and capsys.readouterr().err == ""
    assert f.wait() and len(compiles) == 1
    assert_same_bits([np.asarray(f(*args))], [first])


def test_loops_are_cached_one_by_one_and_outer_sizes_are_arguments(
    only_the_engine, compiles, monkeypatch
):
    monkeypatch.setattr(only_the_engine, "_COVERED", 1)

    def settled(batch, rate=0.3, tail=lambda w: w):
        only_the_engine._cells.clear(), only_the_engine._libraries.clear()  # as in a new process
        f = nb.compile(lambda w, x: tail(step(w, x) * rate), backend="max")
        f(normal(20, 24), normal(batch, 20))
        assert f.wait()

    settled(1000)
    settled(900, rate=0.2)
    assert len(compiles) == 1 and compiles[0] > 1
    settled(1000, tail=nb.sin)
    assert compiles[1:] == [1]


def test_only_loops_that_will_repay_it_are_compiled(only_the_engine, compiles, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: clock.now, now=0.0)
    monkeypatch.setattr(only_the_engine, "time", clock)
    x, small = normal(1 << 16), normal(8)
    hot, cold = (
        nb.compile(lambda x: x * x * 3 + x, backend="max"),
        nb.compile(nb.cos, backend="max"),
    )
    cold(small)

    def run(seconds, calls):
        clock.now += seconds
        for _ in range(calls):
            hot(x)
        only_the_engine.review()
        if only_the_engine._task:
            only_the_engine._task.result()
        return compiles

    assert run(0, 10) == [] and run(5, 10) == []  # it has run for long, but wasted little
    for cell in only_the_engine._cells.values():
        cell.noticed = None
    assert run(0, 100_000) == []  # it has wasted much, but may be about to end
    assert run(4, 10) == [1]


def test_a_failed_compiler_costs_one_warning_and_no_result(only_the_engine, monkeypatch):
    monkeypatch.setenv("MODULAR_MOJO_MAX_DRIVER_PATH", "/no/such/mojo")
    x = normal(100)
    with pytest.warns(NablaWarning, match="Loops stay interpreted") as caught:
        for function, judge in [(nb.sin, np.sin), (nb.exp, np.exp)]:
            f = nb.compile(function, backend="max")
            f(x)
            assert f.wait() and f.backend == "max"
            np.testing.assert_allclose(f(x), judge(x), rtol=1e-6)
    assert len(caught) == 1


def test_a_loop_that_compiles_wrongly_never_serves_and_is_not_kept(only_the_engine, monkeypatch):
    from nabla.backends.max import compiler

    build = compiler.build_library
    spoil = lambda files, main: build(files | {main: files[main].replace("exp(", "tanh(")}, main)
    monkeypatch.setattr(compiler, "build_library", spoil)
    f, x = nb.compile(lambda x: (nb.exp(x), nb.sin(x[1:])), backend="max"), normal(100)
    f(x)
    with pytest.warns(NablaWarning, match="did not give the interpreter's bits"):
        f.wait()
    np.testing.assert_allclose(f(x)[0], np.exp(x), rtol=1e-6)
    compiled = [cell.source.text for cell in only_the_engine._cells.values() if cell.library]
    assert len(compiled) == [e.kind for e in cache.entries()].count("note") == 1
    assert "sine" in compiled[0]


def test_the_sign_of_a_nan_does_not_change_when_loops_are_compiled(only_the_engine):
    f = nb.compile(lambda x, y: nb.copysign(y, y + -nb.sqrt(x)), backend="max")
    before = f(x := normal(100), y := normal(100))
    assert f.wait() and f(x, y).tolist() == before.tolist()


def test_waiting_compiles_the_loops_of_every_size_so_far(only_the_engine, monkeypatch):
    monkeypatch.setattr(only_the_engine, "_COVERED", 1)
    f = nb.compile(lambda x: nb.sin(x).sum(), backend="max", dynamic_dims={0: {0: "n"}})
    f(normal(100_000)), f(normal(2))
    assert f.wait() and all(cell.library for cell in only_the_engine._cells.values())


def test_threads_may_bring_the_first_strided_argument_at_once():
    x = normal(300, 300)
    with ThreadPoolExecutor(4) as pool:
        for _ in range(30):
            (f := nb.compile(lambda x: x + 1, backend="max"))(x)
            assert all((y == x.T + 1).all() for y in pool.map(f, [nb.asarray(x).T] * 4))


def test_hundreds_of_hot_shapes_take_one_thread_and_few_loops(only_the_engine, monkeypatch):
    monkeypatch.setenv("NABLA_HOT_SECONDS", "0")
    warnings.filterwarnings("ignore", ".*has been traced")
    f, w, threads = nb.compile(step, backend="auto"), normal(8, 8), threading.active_count()
    for batch in range(1000, 1300):
        f(w, normal(batch, 8))
        assert f.backend == "max" and threading.active_count() <= threads + 1
    assert len(only_the_engine._cells) < 20


def test_a_dynamic_size_is_summed_by_its_real_size():
    f = nb.compile(nb.mean, backend="max", dynamic_dims={0: {0: "n"}})
    for n in (3, 10**7):
        assert f(np.full(n, 0.1, "float32")).item() == pytest.approx(0.1, rel=1e-5)


def test_both_forms_agree_at_every_dynamic_size():
    from nabla.backends.max import prepare

    def sums(x):
        n, y = x.shape[0], p.sin(x)
        rest, taps = (
            p.slice_axis(y, 0, 1, n - 1),
            p.windows(y, axis=1, size=3, stride=1, dilation=1),
        )
        return [
            *(p.reduce_sum(z, axes=axes) for z in (y, rest) for axes in [(0,), (1,), (0, 1)]),
            p.overlap_add(taps, axis=1, length=20, stride=1, dilation=1),
            p.neg(p.transpose(rest, axes=(1, 0))),
        ]

    sizes = [1, 2, 5, 8, 50, 64, 3001, 4096]
    plan = prepare(stage_closed(sums, [ArrayType((symbol("n"), 20), np.dtype("float32"))]))
    cells = specialise(plan, sizes=[{"n": n} for n in sizes])
    for x in map(lambda n: normal(n, 20), sizes):
        first, second = in_both_forms(plan, cells, [x])
        assert_same_bits(first, second, len(x))
        for found, expected in zip(first, sums(x), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-3, strict=True)


def test_a_small_call_stays_on_its_thread(monkeypatch):
    from nabla.backends.max import engine, prepare

    run = prepare(staged(lambda x: [p.neg(x)], x := normal(8))).load()
    monkeypatch.setattr(engine.load(), "execute", None)
    np.testing.assert_array_equal(*run(x), -x)


def test_a_team_gives_way_to_one_thread_only_while_that_is_faster(monkeypatch):
    from nabla.backends.max.cpu import team

    clock, used = SimpleNamespace(perf_counter=lambda: clock.now, now=0.0), []
    monkeypatch.setattr(team, "time", clock)
    chooser = team.Team(4)

    def call(threads, seconds):
        clock.now += seconds[threads]
        used.append(threads)

    for seconds, best in [
        ({1: 2e-3, 4: 1e-3}, 4),
        ({1: 2e-3, 4: 3e-3}, 1),
        ({1: 2e-3, 4: 1e-3}, 4),
    ]:
        for _ in range(3000):
            chooser.run(call, seconds)
        assert used[-1000:].count(best) > 980


def vast(x):
    y = nb.cumsum(nb.sin(x[:, None] * x), axis=0)
    return y[-1]


@pytest.mark.parametrize("backend", ["auto", "max"])
def test_a_branch_takes_memory_only_if_it_is_taken(backend):
    def f(n, x):
        x = nb.cond(n > 0, vast, lambda x: x + 1, x)
        return nb.while_loop(lambda c: c[0] > 0, lambda c: (c[0] - 1, vast(c[1])), (n, x))[1]

    compiled = nb.compile(f, backend=backend)
    for _ in range(2):
        np.testing.assert_array_equal(compiled(nb.asarray(0), nb.zeros(2_000_000)), 1)
        assert compiled.wait() and compiled.backend == "max"
    x = normal(6000) / 100  # each branch is large enough to have memory of its own
    expected = vast(vast(nb.asarray(x)))
    np.testing.assert_allclose(compiled(nb.asarray(1), x), expected, rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize(
    "branch",
    [
        lambda x: nb.fori_loop(0, 2, lambda _, x: vast(x), x),
        lambda x: nb.while_loop(lambda x: vast(x).sum() > 0, lambda x: x - 1, x),
        lambda x: x[(x[:, None] * x).astype("int32")].max(0),
    ],
)
def test_nor_does_a_loop_or_a_check_inside_it(branch):
    f = nb.compile(lambda taken, x: nb.cond(taken, branch, lambda x: x + 1, x), backend="max")
    np.testing.assert_array_equal(f(nb.asarray(False), nb.zeros(2_000_000)), 1)


def test_an_interrupt_ends_a_loop_of_large_steps():
    def endless(h, w):
        return nb.while_loop(lambda h: h[0, 0] < 2, lambda h: nb.tanh(h @ w), h)

    f, w = nb.compile(endless, backend="max"), normal(1024, 1024)
    f(w + 9, w)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        start = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            f(0 * w, w)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert time.monotonic() - start < 10  # thousands of steps would take a minute
    np.testing.assert_array_equal(f(w + 9, w), w + 9)


@pytest.mark.parametrize("size", [4, 600])
def test_a_forked_child_runs_on_the_engine_and_exits_as_it_says(only_the_engine, size):
    code = """
        import os, sys, numpy as np, nabla as nb
        x = np.random.default_rng(0).normal(size=(int(sys.argv[1]),) * 2)
        f = nb.compile(lambda x: nb.tanh(x @ x), backend="max")
        expected = f(x)
        if not os.fork():
            new = nb.compile(lambda x: -nb.tanh(x @ x), backend="max")
            print((f(x) == expected).all().item(), (new(x) == -expected).all().item())
            sys.exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]), "max.graph" in sys.modules)
    """
    assert script(code, size).stdout == "True True\n7 False\n"


def test_the_order_of_sums_does_not_depend_on_the_cores(only_the_engine):
    code = """
        import os, sys, hashlib, numpy as np
        os.cpu_count = lambda: int(sys.argv[1])
        os.sched_getaffinity = lambda _: range(int(sys.argv[1]))
        import nabla as nb
        x, w = (np.random.default_rng(0).random((n, 32), "float32") - 0.5 for n in (80000, 32))
        f = nb.compile(nb.grad(lambda w, x: (nb.tanh(x @ w) ** 2).sum()), backend="max")
        print(hashlib.sha256(np.asarray(f(w, x))).hexdigest())
    """
    assert script(code, 2).stdout == script(code, 8).stdout


def test_a_saved_artifact_needs_no_cache_and_no_compiler(only_the_engine, tmp_path):
    x, path = normal(40, 3), tmp_path / "f.nabla"
    nb.export(lambda x: nb.tanh(x) * 2, x, dynamic_dims={0: {0: "n"}}).save(path, artifact=True)
    code = """
        import os, sys, warnings, numpy as np, nabla as nb
        warnings.simplefilter("error", nb.errors.NablaWarning)
        f, x = nb.load(sys.argv[1], trust_artifact=True), np.ones((50, 3), "float32")
        np.testing.assert_allclose(f(x), np.tanh(x) * 2, rtol=1e-6)
        assert f.wait() and f.backend == "max" and not os.path.exists(os.environ["NABLA_CACHE_DIR"])
    """
    settings = {"NABLA_CACHE_DIR": str(tmp_path / "none"), "MODULAR_MOJO_MAX_DRIVER_PATH": "/no"}
    assert script(code, path, **settings).stderr == ""


def test_warm_is_silent_when_there_is_nothing_to_do_and_fails_aloud(only_the_engine, tmp_path):
    warm = [sys.executable, "-m", "nabla", "warm"]
    done = subprocess.run(warm, capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")
    settings = {"NABLA_CACHE_DIR": str(tmp_path / "none"), "NABLA_COMPILE_TIMEOUT": "0.1"}
    done = subprocess.run(warm, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 1 and "building MAX's engine" in done.stderr
    assert "stopped after 0.1 s" in done.stderr and "Traceback" not in done.stderr


def test_the_text_of_a_loop_holds_no_float_constant():
    from nabla.backends.max import prepare

    def loops(op, constant):
        program = staged(lambda x: [op(x, p.like(x, constant))], normal(4))
        return [cell.name for cell in prepare(optimize(program)).loops()]

    assert loops(p.mul, 0.1) == loops(p.mul, 0.2) != loops(p.add, 0.2)


def test_an_error_in_the_lowering_is_a_backend_error(monkeypatch):
    from nabla.backends.max.cpu import arrays, lowering

    monkeypatch.setitem(lowering.RULES, "cumsum", arrays.RULES["gather"])
    with pytest.raises(BackendError, match="could not lower the Program"):
        nb.compile(nb.cumsum, backend="max")(normal(4))
