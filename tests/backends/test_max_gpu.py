"""The GPU lowering. Without a GPU it is compiled for a virtual one, and run on MAX's CPU device."""

import os

import max_cases
import numpy as np
import pytest
from max_cases import BF16, F32, F64, Cases, assert_close, rng, staged, whole

from nabla import primitives as p
from nabla.errors import BackendError, NablaWarning
from nabla.interpreters.eval import eval_program
from nabla.interpreters.stage import stage_closed
from nabla.ir import CPU, ArrayType, Device, symbol, type_of

pytestmark = pytest.mark.max
GPU = Device("gpu", 0)
slow = pytest.mark.skipif(
    not os.environ.get("NABLA_TEST_GPU"), reason="compiles for many minutes; set NABLA_TEST_GPU=1"
)
cases = Cases()
add = cases.add


def edges(dtype):
    """Without the values that are or give subnormals, which MAX's own ops flush to zero."""
    x = max_cases.edges(dtype)
    size = abs(x.astype(F64))
    extreme = (
        (0 < size) & (size < 1e-10) | (700 < size) & (size < 750) | (1e20 < size) & (size < 1e35)
    )
    return np.where(extreme, dtype.type(4), x)


def pairs(dtype):
    return [x.ravel() for x in np.meshgrid(edges(dtype), edges(dtype))]


x, holes = whole(3, 5, 6), whole(4, 7)
holes[1, 3] = holes[1, 5] = np.nan
add("own", lambda x, y: [p.div(x, y), p.le(x, y), p.ne(x, y), p.maximum(x, y)], *pairs(F32),
    zero_signs=False)  # fmt: skip
add("ours", lambda x: [p.exp(x), p.log1p(x)], edges(F64), ulps=4)
add("convert", lambda x: p.convert(x, dtype=np.dtype("int32")), edges(F32))
add("narrow", p.tanh, edges(BF16), ulps=1)
add("threefry", p.threefry, *rng.integers(0, 2**32, (4, 9), np.uint32))
add(
    "slice",
    lambda x: p.flip(p.slice(x, start=(1, 0, 1), shape=(2, 5, 3), step=(1, 1, 2)), axes=(1,)),
    x,
)
add("pad", lambda x: p.pad(x, start=(1, 0, 2), shape=(5, 5, 14), step=(1, 1, 2)), x)
steps = {"axis": 1, "stride": 2, "dilation": 1}
add("windows", lambda x: p.overlap_add(p.windows(x, size=3, **steps), length=5, **steps), x)
add("sum", lambda x: p.reduce_sum(p.repeat(x, 2), axes=(1, 3)), x)
add("extrema", lambda x: [p.reduce_max(x, axes=(1,)), p.argmax(x, axis=1)], holes)
add("cumsum", lambda x: p.cumsum(x, axis=1, reverse=True), x)
add(
    "indexing",
    lambda x, i: p.scatter(x, i, p.gather(x, i), op="add"),
    x,
    rng.integers(0, 5, (3, 9)),
)
add("dot", lambda x, y: p.dot(x, y, labels=((0, 1), (2, 0), (2, 1))), whole(4, 7), whole(5, 4),
    zero_signs=False)  # fmt: skip
add("on-host", lambda x: p.argsort(x, axis=1), holes)


def control(xs, index):
    def step(total, x):
        return [p.add(total, x), total]

    row = p.full(xs.shape[1:], 1, F32)
    loop = {"consts": 0, "carries": 1, "length": xs.shape[0], "reverse": True}
    total, totals = p.scan(row, xs, body=staged(step, row, row), **loop)
    test = staged(lambda i: [p.lt(i, p.like(i, 5))], index)
    (index,) = p.while_(index, test=test, body=staged(lambda i: [p.add(i, i)], index), consts=0)
    p.check(p.lt(index, p.like(index, 9)), index, error="IndexError", message="{} is too large")
    branches = (staged(lambda x: [p.add(x, x)], row), staged(lambda x: [x], row))
    (total,) = p.cond(p.sub(index, index), total, branches=branches)
    both = p.concatenate(totals, xs, axis=0)
    return [total, p.reshape(both, shape=(xs.shape[0] * 8,)), p.size_value(xs.shape[0] + 1)]


def build():
    """One Program of all the cases, whose leading inputs have a dynamic size."""
    inner, args, counts = cases.program()

    def on_gpu(*values):
        xs, index, *rest = (p.transfer(x, device=GPU) for x in values)
        return [*control(xs, index), *eval_program(inner, rest)]

    types = [ArrayType((symbol("n"), 4), F32), type_of(np.int64(0)), *inner.in_types]
    return stage_closed(on_gpu, types), args, counts


def lowered(program, accelerator=None):
    from nabla.backends.max import prepare

    with pytest.warns(NablaWarning, match="argsort of float32 has no GPU kernel"):
        return prepare(program, accelerator)


@pytest.fixture(scope="module")
def run():
    from nabla.backends.max import devices, job, runtime

    program, args, _ = build()
    with pytest.MonkeyPatch.context() as patch:
        if devices.accelerator_count():
            function = lowered(program).load()
        else:
            encode, host, describe = job._encode, runtime.handle(CPU), job.Job.describe
            session = runtime._session(())
            patch.setattr(job, "_encode", lambda x: encode(CPU if type(x) is Device else x))
            patch.setattr(job.Job, "describe", lambda self: describe(self) | {"accelerator": None})
            patch.setattr(runtime, "handle", lambda device: host)
            patch.setattr(runtime, "_session", lambda devices: session)
            patch.setattr(devices, "require", lambda device: None)
            function = lowered(program, ("none", "none")).load()
        yield lambda xs, index: [*map(devices.download, function(xs, np.int64(index), *args))]


def test_a_small_program_compiles_for_a_virtual_gpu():
    from nabla.backends.max import prepare

    program = stage_closed(lambda x: [p.expm1(p.add(x, p.like(x, 1)))], [ArrayType((8,), F32, GPU)])
    assert b"sm_90" in prepare(program, ("cuda", "sm_90")).graphs()


def test_every_rule_lowers_and_the_key_names_the_architecture():
    assert len({lowered(build()[0], ("cuda", name)).key for name in ("sm_80", "sm_90")}) == 2


@slow
def test_every_rule_compiles_for_a_virtual_gpu():
    plan = lowered(build()[0], ("cuda", "sm_90"))
    assert b"sm_90" in plan.graphs()


def test_asking_for_a_missing_gpu_is_an_error():
    from nabla.backends.max import devices

    with pytest.raises(BackendError, match="MAX finds"):
        devices.upload(np.ones(3), Device("gpu", devices.accelerator_count()))


@slow
@pytest.mark.parametrize("name", cases)
def test_agrees_with_eval(run, name):
    outs = iter(run(whole(2, 4), 1)[3:])
    cases.results = {key: [[next(outs) for _ in range(n)]] for key, n in build()[2].items()}
    cases.check(name)


@slow
@pytest.mark.parametrize("length", [1, 6])
def test_control_flow_and_dynamic_sizes(run, length):
    xs = whole(length, 4)
    for found, expected in zip(run(xs, 1), control(xs, np.int64(1))):
        assert_close(found, expected)
    with pytest.raises(IndexError, match="11 is too large"):
        run(xs, 11)
