"""Control flow, effects, symbolic sizes and the runner."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from max_cases import BF16, F32, assert_close, staged, whole

from nabla import primitives as p
from nabla.errors import BackendError
from nabla.interpreters.eval import eval_program
from nabla.interpreters.stage import stage_closed
from nabla.ir import ArrayType, Primitive, symbol, type_of
from nabla.primitives.mojo import mojo

pytestmark = pytest.mark.max
KERNELS = str(Path(__file__).parents[1] / "data" / "max_kernels")
MATMUL = ((0, 1), (1, 2), (0, 2))


def scan(step, consts, carry, xs, reverse=False):
    types = [type_of(x) for x in consts + carry] + [ArrayType(x.shape[1:], x.dtype) for x in xs]
    counts = {"consts": len(consts), "carries": len(carry), "length": xs[0].shape[0]}
    return p.scan(*consts, *carry, *xs, body=stage_closed(step, types), reverse=reverse, **counts)


def loops(w, h, xs, limit):
    def inner(total, x):
        return [p.add(total, x), total]

    def step(w, a, b, x):
        total, partial = scan(inner, [], [p.like(p.reduce_sum(x, axes=(0,)), 0)], [x], True)
        new = p.sign(p.add(p.dot(a, w, labels=MATMUL), x))
        return [b, new, new, total, partial, a]

    def count(limit, i, x):
        index = p.rem(i, p.like(i, 3))
        branches = (
            lambda x: [x],
            lambda x: [p.add(x, p.like(x, 2))],
            lambda x: [p.flip(x, axes=(0,))],
        )
        (x,) = p.cond(index, x, branches=tuple(staged(f, x) for f in branches))
        return [p.add(i, p.like(i, 1)), x]

    state = [limit, np.int64(0), h]
    test, body = staged(lambda n, i, x: [p.lt(i, n)], *state), staged(count, *state)
    return [
        *scan(step, [w], [h, p.neg(h)], [xs]),
        *scan(step, [w], [h, h], [p.slice_axis(xs, 0, 0, 0)]),
        *p.while_(*state, test=test, body=body, consts=1),
    ]


def effects(index, verbose):
    def step(verbose, total, i):
        p.check(p.lt(i, p.like(i, 10)), i, error="IndexError", message="index {} is too large")
        say = lambda i: p.debug_print(i, pieces=("saw ", ""), specs=("",), lanes=0)
        p.cond(verbose, i, branches=(staged(lambda i: [], i), staged(say, i)))
        return [p.add(total, i)]

    return scan(step, [verbose], [np.int64(0)], [index])


def dynamic(x, w):
    n = x.shape[0]
    y = p.dot(x, w, labels=MATMUL)
    doubled = p.concatenate(y, p.flip(y, axes=(0,)), axis=0)
    return [
        p.dot(x, y, labels=((0, 1), (0, 2), (1, 2))),
        p.reduce_sum(p.reshape(doubled, shape=(n * 40,)), axes=(0,)),
        p.transpose(p.slice_axis(doubled, 0, 1, n), axes=(1, 0)),
        p.add(p.iota(size=n), p.repeat(p.size_value(2 * n + 1), n)),
        p.cumsum(p.gather(y, p.argsort(p.reduce_max(x, axes=(1,)), axis=0)), axis=0, reverse=False),
    ]


def everything(w, h, xs, limit, index, verbose, x, narrow):
    return [*loops(w, h, xs, limit), *effects(index, verbose), *dynamic(x, w), p.neg(narrow)]


def arguments(**changes):
    batch = changes.pop("batch", 5)
    defaults = {
        "w": whole(20, 20),
        "h": whole(8, 20),
        "xs": whole(batch, 8, 20),
        "limit": np.int64(7),
        "index": np.array([1, 2, 3]),
        "verbose": np.int64(0),
        "x": whole(batch, 20),
        "narrow": whole(3, dtype=BF16),
    }
    return list((defaults | changes).values())


def dynamic_program():
    types = [type_of(x) for x in arguments()]
    for i in (2, 6):
        types[i] = types[i].with_shape((symbol("n"), *types[i].shape[1:]))
    return stage_closed(everything, types)


@pytest.fixture(scope="module")
def run():
    from nabla.backends.max import prepare

    return prepare(dynamic_program()).load()


def assert_right(found, args):
    for x, y in zip(found, eval_program(staged(everything, *args), args), strict=True):
        assert_close(x, y, zero_signs=False)


@pytest.mark.parametrize("batch", [1, 2, 17, 1500])
def test_one_program_serves_every_size(run, batch):
    args = arguments(batch=batch)
    assert_right(run(*args), args)


@pytest.mark.parametrize("limit", [0, 1, 9000])
def test_while_runs_any_number_of_steps(run, limit):
    args = arguments(limit=np.int64(limit))
    assert_right(run(*args), args)


def test_effects_happen_in_order_and_a_check_stops_them(run, capsys):
    with pytest.raises(IndexError, match="index 12 is too large"):
        run(*arguments(index=np.array([4, 12, 5]), verbose=np.int64(1)))
    assert capsys.readouterr().out == "saw 4\n"
    args = arguments()
    assert_right(run(*args), args)


def test_inputs_may_have_any_layout_and_outputs_are_fresh(run):
    unaligned = np.frombuffer(b"x" + whole(8, 20).tobytes(), F32, offset=1).reshape(8, 20)
    args = arguments(
        w=whole(20, 20).T,
        h=unaligned,
        xs=np.broadcast_to(whole(20), (5, 8, 20)),
        x=pickle.loads(pickle.dumps(whole(5, 20))),
    )
    first = run(*args)
    run(*arguments())
    assert_right(first, args)
    assert all(x.flags.writeable and x.flags.owndata for x in first)


@pytest.mark.parametrize("wrong", [whole(8, 21), whole(8, 20, dtype=np.float64), whole(160), None])
def test_an_input_of_the_wrong_type_is_refused(run, wrong):
    with pytest.raises(BackendError, match=r"takes f32\[8,20\]"):
        run(*arguments(h=wrong))


def test_threads_may_call_at_once(run):
    calls = [arguments(batch=batch) for batch in [300, 3, 700, 40] * 3]
    with ThreadPoolExecutor(4) as pool:
        for found, args in zip(pool.map(lambda args: run(*args), calls), calls):
            assert_right(found, args)


def test_results_do_not_depend_on_the_thread_count(run, monkeypatch):
    from nabla.backends.max import prepare

    args = arguments(batch=3000, x=np.random.default_rng(0).standard_normal((3000, 20), F32))
    for count in ("1", "5"):
        monkeypatch.setenv("NABLA_THREADS", count)
        plan = prepare(dynamic_program())
        for x, y in zip(plan.load()(*args), run(*args)):
            assert_close(x, y)


def add_constant(x, value, package=KERNELS):
    parameters = (("value", value),)
    return mojo(
        x, package=package, name="add_constant", results=(type_of(x),), parameters=parameters
    )


def test_a_users_kernel_runs_inside_a_loop():
    from nabla.backends.max import prepare

    def twice(xs):
        step = lambda total, x: [p.add(total, *add_constant(x, 3))]
        return add_constant(*scan(step, [], [p.full((4,), 0, F32)], [xs]), 100)

    xs = whole(5, 4)
    assert_close(*prepare(staged(twice, xs)).load()(xs), xs.sum(0) + 115)


def test_a_kernel_that_does_not_compile_gives_the_compilers_words(tmp_path):
    from nabla.backends.max import prepare

    program = staged(lambda x: add_constant(x, 1, str(tmp_path)), whole(4))
    with pytest.raises(BackendError, match="no __init__.mojo"):
        prepare(program)
    keys = set()
    for name in ("first_mistake", "second_mistake"):
        (tmp_path / "__init__.mojo").write_text(f"def f():\n    {name}()\n")
        keys.add(prepare(program).key)
    assert len(keys) == 2
    with pytest.raises(BackendError, match="__init__.mojo:2.*second_mistake"):
        prepare(program).graphs()


def test_every_primitive_has_a_lowering():
    import nabla  # noqa: F401  (registers every primitive)
    from nabla.backends.max.cpu.lowering import can_lower
    from nabla.passes.pairs.formulas import FORMULAS

    ours = [x for x in Primitive.registry.values() if not x.name.startswith("test")]
    assert [x.name for x in ours if not can_lower(x) and x not in FORMULAS] == []


def test_a_timed_plan_counts_each_step(run):
    from nabla.backends.max import prepare

    plan = prepare(dynamic_program(), timed=True)
    args = arguments(batch=17)
    assert_right(plan.load()(*args), args)
    steps = plan.read_clocks()
    assert {runs for origin, _, runs in steps if origin.primitive == "dot"} == {1, 17}
    assert 0 < sum(seconds for _, seconds, _ in steps) < 60
    assert plan.read_clocks() == []


def test_max_starts_when_its_threads_have_a_setting():
    code = "from nabla.backends.max import runtime; runtime._session(())"
    env = os.environ | {"MODULAR_THREAD_BUSY_WAIT_US": "50"}
    assert subprocess.run([sys.executable, "-c", code], env=env).returncode == 0
