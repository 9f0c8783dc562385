"""Dtypes, stability, errors, and how Tensors meet other libraries."""

import itertools
import math
import os
import subprocess
import sys

import numpy as np
import pytest

import nabla as nb
import nabla.numpy as xp
from nabla.testing import assert_allclose

INF = float("inf")
DTYPES = "bool uint8 uint32 int8 int32 int64 bfloat16 float16 float32 float64".split()
STANDARD = """
    abs acos acosh add all any arange argmax argmin argsort asarray asin asinh astype atan atan2
    atanh bitwise_and bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor
    bool broadcast_arrays broadcast_to can_cast ceil clip concat conj copysign cos cosh
    count_nonzero cumulative_prod cumulative_sum diff divide e empty empty_like equal exp
    expand_dims expm1 eye finfo flip float32 float64 floor floor_divide from_dlpack full full_like
    greater greater_equal hypot iinfo inf int16 int32 int64 int8 isdtype isfinite isinf isnan less
    less_equal linalg linspace log log10 log1p log2 logaddexp logical_and logical_not logical_or
    logical_xor matmul matrix_transpose max maximum mean meshgrid min minimum moveaxis multiply nan
    negative newaxis nextafter nonzero not_equal ones ones_like permute_dims pi positive pow prod
    real reciprocal remainder repeat reshape result_type roll round searchsorted sign signbit sin
    sinh sort sqrt square squeeze stack std subtract sum take take_along_axis tan tanh tensordot
    tile tril triu trunc uint16 uint32 uint64 uint8 unique_all unique_counts unique_inverse
    unique_values unstack var vecdot where zeros zeros_like
""".split()


def test_the_standard_names_are_there():
    assert xp.ones(1).__array_namespace__() is xp
    assert not set(STANDARD) - set(xp.__all__)
    assert xp.__array_namespace_info__().default_dtypes()["real floating"] == xp.float32


def test_promotion_is_jaxs_lattice_eager_and_traced():
    import jax
    from jax_reference import enable_x64

    tensors = [xp.asarray([0, 3], dtype) for dtype in DTYPES]
    for x, y in itertools.product(tensors, repeat=2):
        with enable_x64():
            assert (x * y).dtype == jax.numpy.promote_types(x.dtype, y.dtype)
    for x, y in itertools.product(tensors, [*tensors[::3], True, 2, 2.5, 1e30, np.float64(2)]):
        f = lambda x, y=y: [x * y, y / x, x < y, xp.where(x > 0, y, x)]
        for eager, traced in zip(f(x), nb.compile(f)(x)):
            assert eager.dtype == traced.dtype
            assert xp.array_equal(eager, traced, equal_nan=True)


def test_dtypes():
    assert (xp.ones(1, "float16") / np.sqrt(2)).dtype == xp.float16
    assert xp.float32(1).dtype == xp.float32 == np.float32 and xp.float32 != xp.float64
    assert xp.result_type(xp.int8, xp.ones(1, "uint8"), 3) == xp.int16
    assert xp.isdtype(xp.bfloat16, "real floating") and xp.issubdtype(xp.bfloat16, xp.floating)
    assert xp.finfo(xp.bfloat16).eps == 2**-7 and xp.iinfo(xp.int8).min == -128
    half = xp.ones(4096, xp.bfloat16)
    results = [half.sum(), half.mean(), half.var(), xp.softmax(half).sum(), half.cumsum()[-1]]
    assert [(float(x), x.dtype) for x in results] == [
        (v, half.dtype) for v in (4096, 1, 0, 1, 4096)
    ]
    with nb.default_dtype("float64"):
        assert xp.zeros(1).dtype == xp.asarray([0.1]).dtype == nb.arange(2).dtype == xp.float64
        assert xp.asarray(np.float32(1)).dtype == xp.float32
    assert nb.defaults() == (xp.float32, nb.cpu())
    assert nb.compile(xp.power)(xp.asarray([3, 0, -1]), xp.asarray([39, 64, 99])).tolist() == [
        3**39,
        0,
        -1,
    ]


@pytest.mark.parametrize("dtype", DTYPES)
def test_reductions_agree_eager_and_traced(dtype):
    x = xp.asarray([[1, 0, 3], [2, 120, 0]], dtype)
    names = "sum prod mean var std max min any all argmax".split()
    f = lambda x: [getattr(xp, name)(x, axis) for name in names for axis in (None, 1)]
    for eager, traced in zip(f(x), nb.compile(f)(x)):
        assert eager.type == traced.type
        assert_allclose(eager, traced)


def test_values_do_not_alias_the_users_memory():
    source = np.zeros(2)
    made = [xp.asarray(source), xp.reshape(source, 2), xp.broadcast_to(source, 2), xp.flip(source)]
    shared = xp.asarray(source, copy=False)
    source += 1
    assert [x.tolist() for x in made] == [[0, 0]] * 4 and shared.tolist() == [1, 1]


def test_extreme_values():
    x = xp.asarray([1000.0, 1000.0, -INF])
    assert_allclose(xp.softmax(x), [0.5, 0.5, 0])
    assert_allclose(nb.grad(lambda x: xp.log_softmax(x)[0])(x), [0.5, -0.5, 0])
    assert_allclose(nb.hessian(xp.logsumexp)(x), [[0.25, -0.25, 0], [-0.25, 0.25, 0], [0, 0, 0]])
    nothing = xp.full(2, -INF)
    assert xp.logsumexp(nothing) == -INF == xp.logsumexp(x[:0]) and xp.logsumexp([INF, 0]) == INF
    assert_allclose([nb.grad(xp.logsumexp)(nothing), nb.hessian(xp.logsumexp)(nothing)], [0, 0])
    masked = lambda x: xp.softmax(x, where=xp.asarray([[True], [False]]))
    assert_allclose(masked(xp.ones((2, 2))), [[0.5, 0.5], [0, 0]])
    assert_allclose(nb.jacrev(masked)(xp.ones((2, 2)))[1], 0)
    assert_allclose(xp.var(xp.asarray([-1.0, 1.0]) + 1e6), 1)
    assert_allclose(nb.grad(xp.std)(xp.ones(3)), 0)
    assert_allclose(xp.hypot(3e30, 4e30), 5e30)
    assert_allclose(
        nb.vmap(nb.grad(nb.grad(xp.softplus)))(xp.asarray([-1e3, 0, 1e3])), [0, 0.25, 0]
    )
    assert xp.log2(2.0 ** xp.arange(-20, 60)).tolist() == list(range(-20, 60))


MISTAKES = {
    "xp.add(a, v)": r"add: shapes \(2, 3\) and \(2,\)",
    "xp.greater(a, v)": r"greater: shapes \(2, 3\) and \(2,\)",
    "xp.sin('a')": "sin: .* str",
    "a & a": "bitwise_and does not take float32",
    "a @ a": r"matmul: .*\(2, 3\)",
    "xp.dot(a, a)": r"dot: .*\(2, 3\)",
    "xp.sum(a, 2)": "sum: axis 2",
    "xp.sum(a[0, 0], 0)": "sum: axis 0",
    "xp.mean(a, (0, 0))": r"mean: .*\(0, 0\)",
    "xp.softmax(a, 3)": "softmax: axis 3",
    "xp.max(a[:0])": r"max: .*\(0, 3\)",
    "xp.zeros(2, 'datetime64')": "zeros: 'datetime64'",
    "xp.ones(-1)": r"ones: .*\(-1,\)",
    "a.reshape(-2, 3)": r"reshape: .*\(-2, 3\)",
    "a.reshape(4, -1)": r"reshape: .*\(2, 3\) to \(4, -1\)",
    "xp.transpose(a, [0])": r"transpose: \[0\]",
    "xp.squeeze(a, 0)": r"squeeze: .*\(2, 3\)",
    "xp.stack([a, v])": r"stack: .*\(2, 3\), \(2,\)",
    "xp.split(a, 2, 1)": "split: .* 2 equal parts",
    "xp.clip(a, v)": r"clip: .*\(2,\)",
    "xp.pad(a, 1, 'mirror')": "pad: .*'mirror'",
    "xp.pad(a, -1)": "pad: .*negative",
    "xp.arange(0, 1, 0)": "arange: .* steps of 0",
    "xp.top_k(a, 4)": "top_k: .* 4 elements",
    "xp.take(a, [6])": "take: index 6",
    "xp.take(a, v)": r"take: .*f32\[2\]",
    "xp.segment_sum(v, [0, -1], 2)": "segment_sum: id -1",
    "xp.einsum('ij,ij', a, a.T)": "einsum: .* size of 'i'",
    "xp.einsum('ijk', a)": "einsum: .* 2 dimensions",
    "xp.asarray([2]) ** xp.asarray([-1])": "power: .* -1",
    "a[2]": "index 2 is out of range for axis 0 of size 2",
    "a[0, 0, 0]": r"3 indices are too many for \(2, 3\)",
    "a[:, v > 0]": r"mask of shape \(2,\)",
    "a.at[0].set(v)": r"\(2,\) to \(3,\)",
    "a.at[0].get(mode='nearest')": "'nearest'",
}


@pytest.mark.parametrize("code", MISTAKES)
def test_mistakes_are_named(code):
    f = eval(f"lambda a, v: {code}")
    for g in (f, nb.compile(f, fullgraph=True)):
        with pytest.raises((TypeError, ValueError, IndexError), match=MISTAKES[code]):
            g(xp.ones((2, 3)), xp.ones(2))


def test_numpy_meets_tensors():
    x = xp.arange(4.0)
    assert all(map(nb.is_tensor, [np.ones(4) + x, np.ones((2, 4)) @ x, np.float32(2) * x]))
    assert_allclose(np.sin(x), xp.sin(x))
    results = [np.sum(x), np.mean(x), np.var(x), np.max(x), np.argmax(x), np.cumsum(x)[-1]]
    assert [float(v) for v in results] == [6, 1.5, 1.25, 3, 3, 6]
    assert np.reshape(x, (2, 2)).shape == np.transpose(x.reshape(2, 2), (0, 1)).shape == (2, 2)
    for transform in (nb.grad, nb.vmap, lambda f: nb.compile(f, fullgraph=True)):
        with pytest.raises(nb.errors.ConcretizationError, match="nabla.numpy"):
            transform(lambda x: np.sin(x).sum())(x)


def test_float_does_not_drop_a_derivative():
    with pytest.raises(nb.errors.ConcretizationError, match="lose its derivative"):
        nb.grad(lambda x: x * math.sin(x))(1.0)
    assert nb.grad(lambda x: x * x.item() * len(f"{x:.1f}") if x else x)(2.0) == 6
    assert float(nb.ones((), requires_grad=True) * 2) == 2


def test_a_run_time_number_keeps_a_numpy_scalars_dtype():
    def f(k):
        scaled = k * np.float64(0.1)
        return [xp.asarray(scaled), xp.sin(scaled), xp.add(scaled, 1), xp.ones(1) * scaled]

    for eager, compiled in zip(f(3), nb.compile(f)(3)):
        np.testing.assert_array_equal(compiled, eager, strict=True)


def test_einops():
    from einops import array_api

    x = np.arange(24.0).reshape(2, 3, 4)
    f = lambda x: array_api.reduce(
        array_api.rearrange(x, "a b (c d) -> (b c) a d", c=2), "n a d -> d n", "max"
    )
    assert_allclose(nb.compile(f, fullgraph=True)(xp.asarray(x)), f(x))
    slopes = nb.grad(lambda x: array_api.repeat(x, "a -> a k", k=3).sum())(xp.ones(2))
    assert slopes.tolist() == [3, 3]


def test_scipy():
    import scipy.optimize

    found = scipy.optimize.minimize(
        lambda x: ((xp.asarray(x) - 1) ** 2).sum(),
        xp.zeros(2),
        jac=nb.grad(lambda x: ((x - 1) ** 2).sum()),
    )
    assert_allclose(found.x, 1, atol=1e-5)
    # SciPy reads its switch for the array API once, on import.
    code = """if True:
        import nabla as nb, numpy as np, scipy, scipy.special as sp, scipy.integrate as si
        x, old = nb.asarray(np.arange(4.0)), np.lib.NumpyVersion(scipy.__version__) < '1.16.0'
        for f in (sp.logsumexp, sp.softmax, si.trapezoid):
            assert nb.is_tensor(f(x)) or (old and f is sp.softmax)  # which then knew only NumPy
            np.testing.assert_allclose(f(x), f(x.to_numpy()))
        np.testing.assert_allclose(nb.grad(si.trapezoid)(x), [0.5, 1, 1, 0.5])
    """
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"SCIPY_ARRAY_API": "1"}, check=True
    )


def test_pandas_and_matplotlib():
    import pandas as pd
    from matplotlib.figure import Figure

    x = xp.arange(6.0)
    assert pd.Series(x).dtype == np.float32 and pd.Series(x).sum() == 15
    assert pd.DataFrame({"x": x, "y": x * x})["y"].tolist() == [0, 1, 4, 9, 16, 25]
    assert pd.DataFrame(x.reshape(3, 2)).sum().tolist() == [6, 9]
    axes = Figure().subplots()
    assert axes.plot(x, x * x)[0].get_xydata()[-1].tolist() == [5, 25]
    assert axes.plot([x.sum(), x.max()])[0].get_xydata()[:, 1].tolist() == [15, 5]
    assert axes.imshow(x.reshape(2, 3)).get_array().shape == (2, 3)
    assert axes.hist(x, 2)[0].tolist() == [3, 3]
    assert len(axes.scatter(x, x, c=x).get_offsets()) == len(axes.bar(x, x)) == 6


def test_assert_allclose_can_fail():
    for actual, expected in [
        (xp.ones(2), [1, 1.1]),
        (xp.ones(2), xp.ones((1, 2))),
        ({"a": xp.ones(2)}, {"b": xp.ones(2)}),
        (xp.nan, xp.nan),
    ]:
        with pytest.raises(AssertionError):
            assert_allclose(actual, expected)
