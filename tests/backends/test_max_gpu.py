"""The GPU lowering. Without a GPU it is compiled for a virtual one, and run on MAX's CPU device."""

import functools
import math
import threading

import gpu_cases
import max_cases
import numpy as np
import pytest
from gpu_cases import GPU, SM_90, slow
from max_cases import BF16, F32, F64, Cases, assert_close, normal, rng, staged, whole

import nabla as nb
from nabla import primitives as p
from nabla.errors import BackendError, NablaWarning
from nabla.interpreters.eval import eval_program
from nabla.interpreters.stage import stage_closed
from nabla.ir import ArrayType, Device, symbol, type_of
from nabla.tensors import handle

pytestmark = pytest.mark.max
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


def identities(x):
    """What a compiler might simplify as if floats were real numbers."""
    zero, same = p.like(x, 0), p.reshape(p.repeat(x, 1), shape=x.shape)
    with_constants = [p.mul(x, zero), p.add(x, zero), p.sub(zero, x), p.div(x, p.like(x, 3))]
    masked = p.mul(x, p.convert(p.lt(x, zero), dtype=F32))
    return [*with_constants, masked, *(f(x, same) for f in (p.sub, p.eq, p.ne, p.le))]


add("identities", identities, edges(F32))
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
add(
    "bytes",
    lambda x, i: [p.scatter(x, i, p.gather(x, i), op="add"), p.cumsum(x, axis=1, reverse=False)],
    x.astype("i1") * 41,
    rng.integers(0, 5, (3, 9)),
)
add("dot", lambda x, y: p.dot(x, y, labels=((0, 1), (2, 0), (2, 1))), whole(4, 7), whole(5, 4),
    zero_signs=False)  # fmt: skip
add("integer-dot", lambda x: p.dot(x, x, labels=((0, 1, 2), (0, 3, 2), (3, 0, 1))), x.astype("i4"))
add("products", lambda x: [p.reduce_prod(x, axes=(2,)), p.reduce_min(x, axes=(0, 2))], x)
add(
    "views",
    lambda x: p.exp(
        p.slice(p.transpose(x, axes=(2, 0, 1)), start=(1, 1, 0), shape=(4, 2, 5), step=(1, 1, 1))
    ),
    x,
    ulps=4,
)


def exactly(function):
    """A judge that works in float64."""
    return lambda *xs: function(*(x.astype(F64) for x in xs)).astype(xs[0].dtype)


# Positive terms with every bit in use: a lost digit shows, and no cancellation excuses it.
full = lambda *shape: rng.uniform(1, 2, shape).astype(F32)
matmul = lambda x, y: p.dot(x, y, labels=((0, 1), (1, 2), (0, 2)))
total = lambda x: p.reduce_sum(x, axes=(0,))
add("long-sum", total, full(1_000_003), judge=exactly(total), ulps=4)
add("deep-product", matmul, full(3, 100_003), full(100_003, 2), judge=exactly(matmul), ulps=4)
a, b = full(2048, 16), np.floor(full(16, 2048) * 2**20) / 2**20
a[0, 0], a[1, 1], a[2], b[0, 0] = np.inf, np.nan, 0, 1
a[2, 2], b[2] = np.finfo(F32).max, b[2] / 2
b[0, 1], a[3, 3], b[3, 3] = 0, -1.0003e30, 1e30  # an infinity times zero, and a term that overflows
add("large-product", matmul, a, b, judge=exactly(matmul), ulps=8)
# The last is the float64 nearest to a multiple of pi / 2. NumPy's cosine of it can be 7 units off.
angles = [*(rng.uniform(-1, 1, 200) * 10 ** rng.uniform(0, 38, 200)), 6381956970095103 * 2.0**797]
# SciPy's lgamma(-inf) and erfinv(-0.0) have the wrong sign, and its erfc is short of digits.
judges = {
    "lgamma": lambda x: np.where(np.isinf(x), np.inf, p.lgamma(x)),
    "erf_inv": lambda x: np.copysign(p.erf_inv(x), x),
    "erfc": np.vectorize(math.erfc),
}
for dtype in (F32, F64):
    with np.errstate(over="ignore"):
        large = np.array(angles).astype(dtype)
    names = "sin cos tan sqrt asin acos sinh cosh asinh acosh atanh erf erfc erf_inv".split()
    for name in names if dtype == F64 else "sin cos tan sqrt asin erf erfc erf_inv lgamma".split():
        f = getattr(p, name)
        values = np.concatenate([edges(dtype), large, normal(200, dtype=dtype) * 3])
        ulps = 8 if (name, dtype) == ("cos", F64) else 4
        add(f"{name}-{dtype}", f, values, judge=exactly(judges.get(name, f)), ulps=ulps)
    add(f"atan2-{dtype}", p.atan2, *pairs(dtype), ulps=4)
    add(f"rem-{dtype}", p.rem, *pairs(dtype))
    add(f"pow-{dtype}", p.pow, *pairs(dtype), ulps=4)
trigamma = lambda x: p.polygamma(x, n=1)
add("polygamma", trigamma, full(50) * 9 - 8.5, judge=exactly(trigamma), ulps=4)
for name in ("erfcx", "ndtri"):
    add(name, functools.partial(p.special, name=name), (full(50) - 1).astype(BF16), ulps=1)
add("narrow-sines", lambda x: [p.sin(x), p.cos(x)], edges(BF16), ulps=1)
add("narrow-pow", p.pow, *pairs(BF16), ulps=1)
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
    flat = p.reshape(both, shape=(xs.shape[0] * 8,))
    gram = p.dot(both, p.abs(p.sign(both)), labels=((0, 1), (0, 2), (1, 2)))

    def rotation(x, y, a, b):
        """With MAX's own gather for `a` and `b`, its compiler crashes on this."""
        real, imaginary = p.sub(p.mul(a, x), p.mul(b, y)), p.add(p.mul(a, y), p.mul(b, x))
        return [p.add(real, p.like(x, 1)), p.add(imaginary, p.like(x, 2))]

    loop |= {"carries": 2, "reverse": False}
    x, y = p.scan(row, row, xs, p.neg(xs), body=staged(rotation, *[row] * 4), **loop)
    return [total, flat, p.size_value(xs.shape[0] + 1), gram, p.reduce_max(flat, axes=(0,)), x, y]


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
    from nabla.backends.max import devices

    program, args, _ = build()
    with gpu_cases.some_gpu():
        function = lowered(program).load()
        yield lambda xs, index: [*map(devices.download, function(xs, np.int64(index), *args))]


@pytest.fixture(scope="module")
def results(run):
    outs = iter(run(whole(2, 4), 1)[7:])
    return {key: [[next(outs) for _ in range(n)]] for key, n in build()[2].items()}


def ops_of(function, *types):
    from nabla.backends.max import prepare

    program = stage_closed(lambda *xs: max_cases.listed(function(*xs)), types)
    (graph,) = prepare(program, SM_90)._job.graphs.values()
    return [node[0] for node in graph["nodes"]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [BF16, max_cases.F16, F32])
def test_elementwise_functions_stay_on_the_device(dtype):
    names = "sin cos tan exp log tanh erf erfc erf_inv lgamma asinh acos sqrt".split()
    every = lambda x: [*(getattr(p, name)(x) for name in names), p.pow(x, x), p.rem(x, x)]
    assert ops_of(every, ArrayType((8,), dtype, GPU)).count("custom") == len(names) + 2
    assert "custom" in ops_of(lambda x: p.special(x, name="ndtri"), ArrayType((8,), dtype, GPU))


@pytest.mark.parametrize(
    "function, warned",
    [
        (lambda x: nb.linalg.solve(x, x), ["solve of float32"]),
        (lambda x: nb.fft.fft(x).real, ["fft of complex64"]),
        (lambda x: nb.scipy.special.i0e(x), ["i0e of float32"]),
        (lambda x: nb.pure_callback(np.sin, x, x), []),
        (lambda x: x[:0].sum(0), []),
    ],
)
def test_a_trip_to_the_host_that_nobody_asked_for_warns(function, warned, recwarn):
    from nabla.backends.max import prepare

    raw = lambda x: [handle.unwrap(function(handle.wrap(x)))]
    prepare(stage_closed(raw, [ArrayType((3, 3), F32, GPU)]), SM_90)
    texts = [str(w.message) for w in recwarn]
    assert [text[len("this ") : text.index(" has no GPU kernel")] for text in texts] == warned


def test_a_forked_child_does_not_wait_for_its_parents_compile(monkeypatch):
    from nabla.backends.max import prepare, runtime

    plan = prepare(stage_closed(lambda x: [p.neg(x)], [ArrayType((3,), F32, GPU)]), SM_90)
    ended = threading.Event()
    monkeypatch.setattr(plan, "graphs", lambda seconds: ended.wait(10))
    has_ended = plan.start_compiling()
    assert not has_ended(0)
    monkeypatch.setattr(runtime, "is_orphan", True)
    with pytest.raises(BackendError, match="do not survive a fork"):
        has_ended(None)
    ended.set()


def test_max_is_shown_no_identity_that_fails_for_nan():
    ops = ops_of(identities, ArrayType((8,), F32, GPU))
    assert not {"constant", "sub", "div"} & {*ops} and ops.count("is_nan") == 3


def test_tf32_is_only_for_those_who_ask(monkeypatch):
    small, large = ([ArrayType((n, n), F32, GPU)] * 2 for n in (64, 1024))
    assert "matmul" not in ops_of(matmul, *small) and "custom" in ops_of(matmul, *large)
    monkeypatch.setenv("NABLA_TF32", "1")
    assert "matmul" not in ops_of(matmul, *small) and "custom" not in ops_of(matmul, *large)
    monkeypatch.setenv("NABLA_TF32", "no")
    with pytest.raises(ValueError, match="NABLA_TF32 must be 0 or 1"):
        ops_of(matmul, *large)


def test_every_rule_lowers_and_the_key_names_the_architecture():
    assert len({lowered(build()[0], ("cuda", name)).key for name in ("sm_80", "sm_90")}) == 2


@slow
def test_every_rule_compiles_for_a_virtual_gpu():
    plan = lowered(build()[0], SM_90)
    assert b"sm_90" in plan.graphs()


def test_asking_for_a_missing_gpu_is_an_error():
    from nabla.backends.max import devices

    with pytest.raises(BackendError, match="MAX finds"):
        devices.upload(np.ones(3), Device("gpu", devices.accelerator_count()))


@slow
@pytest.mark.parametrize("name", cases)
def test_agrees_with_eval(results, name):
    cases.results = results
    cases.check(name)


@slow
@pytest.mark.parametrize("length", [1, 6])
def test_control_flow_and_dynamic_sizes(run, length):
    xs = whole(length, 4)
    for found, expected in zip(run(xs, 1), control(xs, np.int64(1))):
        assert_close(found, expected)
    with pytest.raises(IndexError, match="11 is too large"):
        run(xs, 11)


@slow
def test_a_dynamic_axis_may_be_empty():
    def shifted(x):
        rows = nb.arange(x.shape[0] - 1, dtype="int64")
        slope = nb.grad(lambda x: (x[1:] * x[:-1]).sum() + x[rows].sum())(x)
        totals = nb.scan(lambda total, row: (total + row, total), x[0], x[1:])[1]
        return [slope, totals, x[1:].sum(0), nb.cumsum(x[1:], 0), x[1:].T @ x[1:], -x[:0:-1, ::2]]

    with gpu_cases.some_gpu():
        compiled = nb.compile(shifted, backend="max", dynamic_dims={0: {0: "n"}}, fullgraph=True)
        for x in (whole(n, 4) for n in (300, 2, 1)):
            for found, expected in zip(compiled(nb.gpu(x)), shifted(nb.asarray(x)), strict=True):
                assert_close(found.to_numpy(), expected.to_numpy(), zero_signs=False)
