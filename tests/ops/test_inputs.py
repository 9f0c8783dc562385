"""Values as users have them: Python's numbers, masked arrays, frames and PyTorch's tensors."""

import operator

import numpy as np
import pandas as pd
import pytest
from array_table import ROUGH, SMOOTH, function, inputs
from runners import everywhere

import nabla as nb
import nabla.numpy as xp

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
RELATIONS = [getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")]


@everywhere
def test_python_floats_take_the_default_dtype(run):
    def results(a, n):
        return [
            nb.grad(nb.sin)(a),
            nb.jvp(nb.sin, (a,), (1.0,))[1],
            nb.hessian(nb.exp)(a),
            nb.sqrt(a),
            nb.stack([a, 1])[0],
            nb.where(n > 0, a, 0),
            nb.cond(n > 0, lambda: a, lambda: 0),
            nb.fori_loop(0, 3, lambda i, c: c + a, 0.0),
            nb.scan(lambda c, x: (c + x, None), 0, [a, a][0] * nb.ones(3))[0],
            nb.while_loop(lambda c: c < 0.25, lambda c: c + a, 0.0),
            nb.vmap(lambda _: a)(nb.ones(1))[0],
            n * a,
            n / 30,
            nb.mean(nb.stack([n, n - 3, n - 2])),
            nb.log(n),
            n.astype(float) / 30,
        ]

    wanted = [np.cos(0.1)] * 2 + [np.exp(0.1), 0.1**0.5] + [0.1] * 3 + [0.3] * 3
    with nb.default_dtype("float64"):
        found = run(results)(0.1, nb.asarray(3))
    assert {x.dtype for x in found} == {np.dtype(float)}
    np.testing.assert_allclose(found, [*wanted, 0.1, 0.3, 0.1, 4 / 3, np.log(3), 0.1], rtol=1e-14)


def test_a_narrow_default_leaves_wider_operands_their_digits():
    with nb.default_dtype("float16"):
        assert nb.sqrt(2.0).dtype == nb.grad(nb.sin)(1.0).dtype == "float16"
        assert (nb.asarray(100_001) / 2).item() == (nb.asarray(100_001) * 0.5).item() == 50_000.5
        assert (nb.ones(1, "float32") * [0.1]).item() == np.float32(0.1)
    with nb.defaults_like(nb.asarray(1)):
        assert nb.sqrt(2.25).item() == 1.5


@pytest.mark.parametrize("default", ["bfloat16", "float64"])
def test_the_default_dtype_does_not_reach_a_function_of_float32_tensors(default):
    values = inputs(0, "float32")
    for case in SMOOTH + ROUGH:
        names, f = function(case, xp)
        args = [nb.asarray(values[name]) for name in names]
        if args and all(x.dtype == "float32" for x in args):
            expected = f(*args)
            with nb.default_dtype(default):
                for found, wanted in zip(f(*args), expected):
                    np.testing.assert_array_equal(found, wanted, case, strict=True)


def test_the_default_dtype_leaves_a_keys_indices_alone():
    key, odds = nb.random.key(0), [0.1, 0.2, 0.7]
    draws = lambda: [
        nb.random.bernoulli(key, 0.3, (99,)).tolist(),
        nb.random.categorical(key, odds, shape=(99,)).tolist(),
        nb.random.choice(key, 3, (99,), p=odds).tolist(),
    ]
    expected = draws()
    for default in "bfloat16", "float64":
        with nb.default_dtype(default):
            assert draws() == expected


@pytest.mark.parametrize(
    "values, text",
    [
        (3.2e-6, "3.2e-06 : f32[]"),
        ([1e-5, 2e-5], "[1.e-05 2.e-05] : f32[2]"),
        ([1, -1e-9, np.nan], "[ 1.e+00 -1.e-09     nan] : f32[3]"),
        ([0, 0.001, 5000], "[   0.       0.001 5000.   ] : f32[3]"),
        ([1, 2, 3, 1e-9, 4, 5, 6000], "[   1.    2.    3. ...    4.    5. 6000.] : f32[7]"),
        (nb.asarray(2.0**-20, "bfloat16"), "9.5367e-07 : bf16[]"),
        (nb.asarray(2.0**-20, "float16"), "9.5e-07 : f16[]"),
    ],
)
def test_printing_hides_no_value(values, text):
    assert repr(x := nb.asarray(values)) == str(x) == f"{x}" == f"Tensor({text})"


def test_the_notebook_and_debug_print_hide_none_either(capsys):
    nb.debug.print("{}", x := nb.asarray([1.0, 3.2e-6]))
    assert "3.2e-06" in x._repr_html_() and "3.2e-06" in capsys.readouterr().out


@everywhere
@pytest.mark.parametrize("dtype", INTEGERS)
def test_an_int_beyond_the_dtype_compares_and_clips_as_in_python(run, dtype):
    info = np.iinfo(dtype)
    values = [info.min, 1, info.max]

    def results(x, n, low, high):
        compared = [f(*pair) for f in RELATIONS for pair in [(x, n), (n, x)]]
        flipped = [xp.less(n, x), xp.greater(n, x), xp.greater_equal(n, x)]
        return compared + flipped, [xp.clip(x, low, high), xp.fmin(high, xp.fmax(low, x))]

    f, x = run(results), nb.asarray(values, dtype)
    for n in [1, info.max, info.max + 1, info.min, info.min - 1, 2**70, -(2**70)]:
        low, high = min(n, 0), max(n, 2)
        compared, clipped = f(x, n, low, high)
        wanted = [[g(*(v, n)[::s]) for v in values] for g in RELATIONS for s in (1, -1)]
        assert [y.tolist() for y in compared] == wanted + [wanted[k] for k in (5, 9, 11)], n
        for y in clipped:
            assert y.dtype == dtype and y.tolist() == [min(max(v, low), high) for v in values]
    assert not hasattr(f, "stats") or f.stats.misses == 1


@everywhere
def test_such_an_int_may_be_searched_for(run):
    f = run(
        lambda x, n: [xp.searchsorted(x, n), xp.isin(x, n), xp.isclose(n, x), x < np.int64(300)]
    )
    found = f(nb.asarray([0, 44, 255], "uint8"), 300)
    assert [y.tolist() for y in found] == [3, [False] * 3, [False] * 3, [True] * 3]


@everywhere
@pytest.mark.parametrize("f", [xp.add, xp.maximum])
def test_a_result_that_would_hold_such_an_int_is_refused(run, f):
    with pytest.raises(OverflowError, match="300 out of bounds for uint8"):
        run(f)(nb.asarray([1], "uint8"), 300)


def test_such_an_int_may_be_a_dynamic_size_or_an_exported_argument():
    x, dims = nb.full((300,), 200, "uint8"), {"x": {0: "n"}}
    f = nb.compile(lambda x: (x < x.shape[0], xp.minimum(x, x.shape[0])), dynamic_dims=dims)
    assert [y[0].item() for n in (7, 300) for y in f(x[:n])] == [False, 7, True, 200]
    assert f.stats.misses == 1
    with pytest.raises(ValueError, match="the size 300 does not fit uint8"):
        nb.compile(lambda x: x + x.shape[0], dynamic_dims=dims)(x)
    exported = nb.export(lambda x, n: (x < n, x.clip(-n, n)), x[0], 7)
    assert [y.item() for y in exported(x[0], 300)] == [True, 200]


@everywhere
@pytest.mark.parametrize("dtype", [*INTEGERS, "bfloat16"])
def test_a_loops_index_does_not_widen_the_carry(run, dtype):
    half = 0.5 if dtype == "bfloat16" else 1

    def loops(start, n):
        body = lambda i, c: {"own": c["own"] + i * half, "wide": c["wide"] + i * 2**40}
        return [nb.fori_loop(0, upper, body, {"own": start, "wide": 0}) for upper in (3, n)]

    for found in run(loops)(nb.zeros((), dtype), nb.asarray(3)):
        assert (found["own"].dtype, found["own"].item()) == (dtype, 3 * half)
        assert found["wide"].item() == 3 * 2**40


@everywhere
def test_nor_does_it_through_an_inner_loop_or_branch(run):
    def body(i, c):
        c = nb.fori_loop(0, 2, lambda j, d: d + 10 * i + j, c)
        return nb.cond(i > 1, lambda: c + i, lambda: c)

    found = run(lambda start: nb.fori_loop(0, 3, body, start))(xp.int32(0))
    assert (found.dtype, found.item()) == ("int32", 60 + 3 + 2)


def test_a_carry_that_widens_for_another_reason_is_named():
    table = nb.asarray([2**40] * 3)
    with pytest.raises(
        TypeError, match=r'fori_loop\(<lambda>\): the new carry\["n"\] should be i32'
    ):
        nb.fori_loop(0, 3, lambda i, c: {"n": c["n"] + table[i]}, {"n": xp.int32(0)})


MASKED = np.ma.masked_array([1.0, 2.0, 99.0], [False, False, True])
WAYS_IN = {
    "function": nb.mean,
    "conversion": lambda a: nb.array(a).sum(),
    "shared": lambda a: nb.from_dlpack(a, copy=False).sum(),
    "list": lambda a: nb.asarray([a]).sum(),
    "elements": lambda a: nb.asarray(list(a)).sum(),
    "operator": lambda a: (nb.ones(3) * a).sum(),
    "reflected": lambda a: (a * nb.ones(3)).sum(),
    "update": lambda a: nb.zeros(3).at[:].set(a).sum(),
    "index": lambda a: nb.ones(100)[a.astype(int)].sum(),
    "compile": nb.compile(lambda x: x.sum()),
    "grad": nb.grad(lambda x: (x * x).sum()),
    "vmap": nb.vmap(lambda x: x + 1),
    "scan": lambda a: nb.scan(lambda c, x: (c + x, None), 0.0, a)[0],
    "assert_allclose": lambda a: nb.testing.assert_allclose(a, MASKED.data) or nb.ones(()),
}


@pytest.mark.parametrize("way", WAYS_IN.values(), ids=WAYS_IN)
def test_a_masked_array_is_refused_if_it_hides_anything(way):
    assert way(np.ma.masked_array(MASKED.data, False)).tolist() == way(MASKED.data).tolist()
    with pytest.raises(ValueError, match="hides 1 of its elements"):
        way(MASKED)


@everywhere
def test_frames_and_series_are_arrays(run):
    frame = pd.DataFrame({"a": [1.0, 2.0], "b": [True, False], "c": pd.array([3, 4], "Int64")})
    f = run(lambda x, y: nb.sum(x, 1) * y)
    assert f(frame, frame["a"]).tolist() == [5, 12]
    assert f(frame[::-1], frame["a"]).tolist() == [6, 10]
    assert run(nb.vmap(nb.sum))(frame).tolist() == [5, 6]
    assert run(nb.grad(lambda x: (x * x).sum()))(frame["a"]).tolist() == [2, 4]
    assert run(lambda s: nb.scan(lambda c, x: (c + x, None), 0.0, s)[0])(frame["c"]) == 7
    for bad in frame.assign(a=["1", "2"]), frame.assign(c=pd.array([3, None], "Int64")):
        with pytest.raises(TypeError, match="this DataFrame holds text, missing values"):
            f(bad, 1.0)


def test_pytorchs_tensors_keep_their_values_in_bfloat16():
    torch = pytest.importorskip("torch", reason="PyTorch makes the tensors")
    theirs = torch.tensor([[1.5, -3e38], [1e-30, 7]], dtype=torch.bfloat16, requires_grad=True).T
    shared = lambda x: nb.from_dlpack(x, copy=False)
    for way in nb.asarray, nb.from_dlpack, shared, nb.compile(lambda x: x), nb.vmap(lambda x: x):
        assert (ours := way(theirs)).dtype == nb.bfloat16 and ours.tolist() == theirs.tolist()
    assert nb.asarray(theirs[1, 1]).item() == nb.asarray(theirs.float())[1, 1] == 7
    copied, view = nb.asarray(theirs), shared(theirs)
    theirs.detach().zero_()
    assert copied.any() and not view.any()


def test_a_frame_keeps_its_columns_inside_a_branch_or_a_checkpoint():
    frame, column = pd.DataFrame({"a": [1.0, 2.0]}), lambda frame: nb.asarray(frame["a"]).sum()
    assert nb.cond(True, column, column, frame) == nb.checkpoint(column)(frame) == 3
