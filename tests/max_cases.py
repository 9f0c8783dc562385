"""Runs many small functions as one Program on MAX, with `primitive.eval` as the judge."""

import contextlib
import functools

import numpy as np

from nabla.interpreters.stage import stage_closed
from nabla.ir import is_float, type_of
from nabla.ir.types import BFLOAT16

F16, BF16, F32, F64 = np.dtype("float16"), BFLOAT16, np.dtype("float32"), np.dtype("float64")
EPSILON = {F16: 2.0**-10, BF16: 2.0**-7, F32: 2.0**-23, F64: 2.0**-52}
SMALLEST = {F16: 2.0**-24, BF16: 2.0**-133, F32: 2.0**-149, F64: 5e-324}
rng = np.random.default_rng(0)


def staged(function, *args):
    return stage_closed(function, [type_of(x) for x in args])


def normal(*shape, dtype=F32):
    return rng.standard_normal(shape).astype(dtype)


def whole(*shape, dtype=F32):
    """Small integers, whose sums and products are exact in any order."""
    return rng.integers(-3, 4, shape).astype(dtype)


def edges(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if not is_float(dtype):
        info = np.iinfo(dtype)
        values = [0, 1, 2, 3, 7, 8, 31, 64, 100, -1, -2, -7, info.min, info.max, info.max - 1]
        return np.array([v for v in values if v >= info.min], dtype)
    sizes = [0, 1e-310, 1e-40, 1e-20, 1e-7, 0.1, 0.5, 0.999, 1, 1.5, 2, 2.5, 3, 17.3, 88.6, 100]
    sizes += [300, 709.5, 740, 1e5, 3e9, 1e19, 1e30, 1e300, np.inf]
    with np.errstate(over="ignore"):
        return np.array([*sizes, *(-x for x in map(float, sizes)), np.nan]).astype(dtype)


def pairs(dtype):
    return [x.ravel() for x in np.meshgrid(edges(dtype), edges(dtype))]


def listed(out):
    return list(out) if isinstance(out, (list, tuple)) else [out]


def assert_close(found, expected, ulps=0, floor=0.0, zero_signs=True):
    """Equal to within `ulps` of the larger of each value and `floor`."""
    expected = np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if not is_float(found.dtype):
        return np.testing.assert_array_equal(found, expected)
    a, b, dtype = found.astype(F64), expected.astype(F64), found.dtype
    slack = ulps * (EPSILON[dtype] * floor + SMALLEST[dtype])
    np.testing.assert_allclose(a, b, rtol=ulps * EPSILON[dtype], atol=slack)
    if zero_signs:
        zeros = (a == 0) & (b == 0)
        np.testing.assert_array_equal(np.signbit(a[zeros]), np.signbit(b[zeros]))


def specialise(*plans, sizes=()):
    """Compiles every loop of these plans, and returns their cells."""
    from nabla.backends.max.cpu import specialiser

    cells = [cell for plan in plans for cell in plan.loops(sizes)]
    while wanted := [cell for cell in cells if cell.is_open]:
        assert specialiser.wait(dict.fromkeys(wanted, 1), None) and not specialiser._has_failed
    assert not any(cell.is_refused for cell in cells)
    return [cell for cell in cells if cell.library]


@contextlib.contextmanager
def interpreted(cells):
    for cell in cells:
        cell.words[0] = cell.words[2]
    yield
    for cell in cells:
        cell.use(cell.library)


def assert_same_bits(found, expected, note=""):
    """But for the sign and payload of a NaN."""
    for x, y in zip(found, expected, strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype), note
        parts = [np.stack([z.real, z.imag]) if z.dtype.kind == "c" else z for z in (x, y)]
        bits = [np.where(z != z, -1, z.view(f"i{z.itemsize}")) for z in map(np.asarray, parts)]
        np.testing.assert_array_equal(*bits, err_msg=str(note))


def in_both_forms(plan, cells, args):
    """The results with the loops interpreted, and with them compiled."""
    run = plan.load()
    with interpreted(cells):
        first = run(*args)
    return first, run(*args)


class Cases(dict):
    def add(self, name, function, *args, judge=None, **tolerance):
        assert name not in self
        self[name] = function, args, judge or function, tolerance

    def program(self):
        """One Program for all the cases, its arguments, and how many results each case has."""
        args, counts = [x for _, xs, _, _ in self.values() for x in xs], {}

        def everything(*values):
            rest, outs = iter(values), []
            for name, (function, xs, _, _) in self.items():
                results = listed(function(*(next(rest) for _ in xs)))
                counts[name] = len(results)
                outs += results
            return outs

        return stage_closed(everything, [type_of(x) for x in args]), args, counts

    @functools.cached_property
    def results(self):
        """For each case, its results in each form."""
        from nabla.backends.max import prepare

        program, args, counts = self.program()
        try:
            plan = prepare(program)
            forms = [*map(iter, in_both_forms(plan, specialise(plan), args))]
        except Exception as error:  # or every case would compile again
            return error
        return {name: [[next(xs) for _ in range(n)] for xs in forms] for name, n in counts.items()}

    def check(self, name):
        if isinstance(self.results, Exception):
            raise self.results
        _, args, judge, tolerance = self[name]
        with np.errstate(all="ignore"):
            wanted = listed(judge(*args))
        first, *others = self.results[name]
        for found, expected in zip(first, wanted, strict=True):
            assert_close(found, expected, **tolerance)
        for other in others:
            assert_same_bits(other, first)
