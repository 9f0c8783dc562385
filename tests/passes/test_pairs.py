"""Complex functions in real pairs, against NumPy's: at every scale, and on the branch cuts."""

import numpy as np
import pytest

import nabla as nb
import nabla.numpy as xp
from nabla.backends import numpy as numpy_backend
from nabla.backends.max import devices, prepare
from nabla.interpreters.stage import stage_closed
from nabla.ir import ArrayType, Device, check_program
from nabla.passes import optimize
from nabla.passes.pairs import in_pairs
from nabla.tensors.handle import unwrap, wrap


def paired(f):
    def run(*args):
        program = optimize(nb.trace(f, *args))
        check_program(real := in_pairs(program))
        assert not any(v.type.dtype.kind == "c" for e in real.equations for v in e.outputs)
        (out,) = numpy_backend.lower(real)(*map(devices.as_pairs, args))
        return devices.from_pairs(out, program.out_types[0].dtype)

    return run


on_max = lambda f: lambda *args: nb.compile(f, backend="max")(*args).to_numpy()
runners = pytest.mark.parametrize("run", [paired, pytest.param(on_max, marks=pytest.mark.max)])
dtypes = pytest.mark.parametrize("dtype", ["complex64", "complex128"])


def grid(sizes, dtype):
    parts = np.array([sign * x for x in sizes for sign in (1, -1)])
    z = np.empty((len(parts),) * 2, dtype)
    z.real, z.imag = parts[:, None], parts
    return z.ravel()


def scales(dtype):
    info = np.finfo(dtype)
    return [0.0, float(info.tiny) * 3, 1e-20, 1e-4, 0.3, 1.0, 7.5, 1e20, float(info.max) / 3]


def assert_parts_close(found, expected, ulps):
    """Each part by itself, and with the sign of a zero."""
    info = np.finfo(found.dtype)
    with np.errstate(all="ignore"):
        expected = expected.astype(found.dtype)
    for x, y in [(found.real, expected.real), (found.imag, expected.imag)]:
        np.testing.assert_allclose(x, y, ulps * info.eps, info.tiny)
    assert (np.signbit(found.imag) == np.signbit(expected.imag))[expected.imag == 0].all()


@runners
@dtypes
@pytest.mark.parametrize("name", ["abs", "sqrt", "log"])
def test_extreme_scales_and_branch_cuts(run, dtype, name):
    z = grid([*scales(dtype), float(np.finfo(dtype).max) * 0.7, np.inf], dtype)
    with np.errstate(all="ignore"):
        assert_parts_close(run(getattr(xp, name))(z), getattr(np, name)(z.astype(complex)), 4)


@runners
@dtypes
@pytest.mark.parametrize("name", "exp expm1 sin cos sinh cosh tan tanh".split())
def test_exponentials(run, dtype, name):
    z = grid([0.0, 1e-20, 1e-4, 0.3, 1.0, 7.5, 60.0], dtype)
    assert_parts_close(run(getattr(xp, name))(z), getattr(np, name)(z.astype(complex)), 32)


@runners
def test_results_that_fit_although_an_exponential_does_not(run):
    z = np.array([89 + 1.2j, 200 + 0j, -200 + 1j], np.complex64)
    assert_parts_close(run(xp.exp)(z), np.exp(z.astype(complex)), 8)
    assert_parts_close(run(xp.tanh)(z), np.tanh(z.astype(complex)), 8)


@runners
def test_division_at_extreme_scales(run):
    z = grid(scales("complex64"), "complex64")
    x, y = (v.ravel() for v in np.meshgrid(z, z[z != 0]))
    expected = x.astype(complex) / y.astype(complex)
    fits = abs(expected) < 1e38
    error = abs(run(xp.divide)(x, y)[fits] - expected[fits])
    assert (error <= 4e-7 * abs(expected[fits]) + 1e-37).all()
    assert np.isinf(run(xp.divide)(z[z != 0], 0 * z[z != 0])).all()


@runners
def test_control_flow_carries_pairs(run):
    def f(z, n):
        step = lambda c, x: ((c[0] * x + z[0], c[1] + 1), c[0].conj())
        (last, _), rows = nb.scan(step, (1j, 0), z)
        grown = nb.while_loop(lambda w: abs(w) < 50, lambda w: w * z[1] + z[2], last)
        return nb.cond(n > 0, lambda: xp.fft.fft(rows) * grown, lambda: rows)

    z = np.array([1 + 2j, 2 - 1j, 0.5j])
    for n in np.array(0), np.array(1):
        np.testing.assert_allclose(run(f)(z, n), f(nb.asarray(z), nb.asarray(n)), 1e-12)


@pytest.mark.max
def test_dynamic_sizes_and_effects_on_max(capsys):
    def f(z, scale):
        nb.debug.print("{}", z[0])
        return xp.fft.ifft(z * scale).sum(), z[::-1] / scale

    compiled = nb.compile(f, backend="max", dynamic_dims={0: {0: "n"}})
    for n, scale in (3, 2j), (5, 1 - 1j):
        z = (np.arange(2 * n) + 1j)[::2]
        nb.testing.assert_allclose(compiled(z, scale), (z[0] * scale, z[::-1] / scale))
    assert compiled.stats.misses == 1 and capsys.readouterr().out == "1j\n1j\n"


def test_a_gpu_is_given_real_graphs():
    def f(z):
        z = wrap(z)
        return [unwrap(xp.fft.fft(xp.exp(z) @ z) / xp.sqrt(z))]

    program = stage_closed(f, [ArrayType((2, 2), nb.DType.complex64, Device("gpu"))])
    with pytest.warns(nb.errors.NablaWarning, match="fft of complex64 has no GPU kernel"):
        plan = prepare(optimize(program), ("cuda", "sm_90"))
    graphs = plan._job.graphs
    assert len(graphs) == 2 and "complex" not in str(graphs)  # before the FFT, and after it


def test_a_gpu_graph_reads_rows_of_pairs_without_maxs_gather():
    """MAX's compiler crashes on arithmetic that follows it."""

    def f(z):
        return [unwrap(nb.scan(lambda c, x: (c * x, None), wrap(z)[0], wrap(z))[0])]

    program = stage_closed(f, [ArrayType((2, 2), nb.DType.complex64, Device("gpu"))])
    graphs = prepare(optimize(program), ("cuda", "sm_90"))._job.graphs.values()
    ops = {node[0] for graph in graphs for node in graph["nodes"]}
    assert "mul" in ops and "gather" not in ops
