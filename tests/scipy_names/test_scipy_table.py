"""Every case of scipy_table.py against SciPy, under each transform, and on MAX."""

import pytest
from scipy_table import INPUTS, NABLA, ROUGH, SCIPY, SMOOTH, function
from second_order import assert_close, check_batched_and_compiled, check_second_order

import nabla as nb


def reference(case):
    names, f = function(case, SCIPY)
    return f(*(INPUTS[name] for name in names))


@pytest.mark.parametrize("case", SMOOTH + ROUGH)
def test_against_scipy_under_each_transform(case):
    (names, f), expected = function(case, NABLA), reference(case)
    args = [INPUTS[name] for name in names]
    assert_close(f(*map(nb.asarray, args)), expected, 1e-10, 1e-12)
    single = f(*(nb.asarray(x.astype("float32") if x.dtype.kind == "f" else x) for x in args))
    assert {x.dtype.itemsize for x in nb.tree_leaves(single)} == {4}
    assert_close(single, expected, 1e-4, 1e-5)
    check_batched_and_compiled(f, args)
    if case in SMOOTH:
        check_second_order(f, args)


@pytest.mark.max
def test_every_case_on_max():
    def everything(values):
        pairs = (function(case, NABLA) for case in SMOOTH + ROUGH)
        return [f(*(values[name] for name in names)) for names, f in pairs]

    found = nb.compile(everything, backend="max", fullgraph=True)(nb.tree_map(nb.asarray, INPUTS))
    for case, results in zip(SMOOTH + ROUGH, found, strict=True):
        assert_close(results, reference(case), 1e-9, 1e-11)


def test_there_is_one_way_to_choose_nothing():
    """Not in the table, since SciPy 1.15 gives 0 for these."""
    assert nb.scipy.special.comb(nb.asarray([0, 0.3]), 0, repetition=True).tolist() == [1, 1]
