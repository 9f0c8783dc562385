"""Every function of `lax` against JAX, finite differences and a loop, eager and compiled."""

import jax
import numpy as np
import pytest
from jax_reference import converts
from jax_reference import from_jax as in_jax
from lax_table import ROUGH, SMOOTH, function, inputs, used

import nabla as nb
from nabla import lax

VALUES, OTHERS, CASES = inputs(0), inputs(1), SMOOTH + ROUGH


def tensors(case, values):
    return nb.tree_map(nb.asarray, used(case, values))


def agree(case, results, expected, tolerance=1e-11):
    for actual, wanted in zip(results, expected, strict=True):
        assert isinstance(actual, nb.Tensor), case
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype), case
        loose = tolerance * (actual.dtype.kind == "f" and "nextafter" not in case)
        np.testing.assert_allclose(
            actual.to_numpy(), np.asarray(wanted), loose, loose, err_msg=case
        )


def test_every_function_has_a_case():
    elsewhere = """all_gather all_to_all axis_index axis_size pmax pmean pmin ppermute pshuffle psum
        psum_scatter pswapaxes broadcast_shapes conv_dimension_numbers dtype padtype_to_pads
        custom_linear_solve fft"""
    functions = {name for name in lax.__all__ if name.islower()} - {*elsewhere.split()}
    assert [name for name in functions if f"lax.{name}(" not in "".join(CASES)] == []


@pytest.mark.peers
@converts
@pytest.mark.parametrize("part", range(4))
def test_values_are_jaxs_and_so_are_those_of_from_jax(part):
    cases = CASES[part::4]
    everything = lambda values: [function(case, jax.lax)(values) for case in cases]
    converted = nb.from_jax(everything)(VALUES)
    for case, expected, results in zip(cases, in_jax(everything, VALUES), converted, strict=True):
        agree(case, function(case, lax)(tensors(case, VALUES)), expected)
        agree(case, results, expected)


@pytest.mark.parametrize("case", CASES)
def test_compiled_and_batched(case):
    f, lanes = function(case, lax), [tensors(case, values) for values in (VALUES, OTHERS)]
    expected = [f(lane) for lane in lanes]
    agree(case, nb.compile(f, backend="numpy", fullgraph=True)(lanes[0]), expected[0])
    both = nb.vmap(f)(nb.tree_map(lambda *xs: nb.stack(xs), *lanes))
    for lane in range(2):
        agree(case, [x[lane] for x in both], expected[lane])


def with_slope(case, values):
    """A scalar of the float inputs, its slope along a direction, those inputs and the direction."""
    f, args, rng = function(case, lax), tensors(case, values), np.random.default_rng(2)
    noise = lambda x: nb.asarray(np.asarray(rng.normal(size=x.shape), values["x"].dtype))
    start = {name: x for name, x in args.items() if x.dtype.kind == "f"}
    weights, direction = [noise(x) for x in f(args)], nb.tree_map(noise, start)
    loss = lambda floats: sum(nb.sin(out + w).sum() for out, w in zip(f(args | floats), weights))
    slope = lambda floats: sum(nb.vdot(g, direction[k]) for k, g in nb.grad(loss)(floats).items())
    return loss, slope, start, direction


@pytest.mark.parametrize("case", SMOOTH)
def test_derivatives_to_second_order(case):
    (loss, slope, start, direction), step = with_slope(case, VALUES), 1e-7
    for g in (loss, slope):
        ahead, behind = ({k: x + h * direction[k] for k, x in start.items()} for h in (step, -step))
        expected = pytest.approx(float(g(ahead) - g(behind)) / (2 * step), rel=1e-5, abs=1e-5)
        assert float(nb.jvp(g, (start,), (direction,))[1]) == expected
        back = sum(nb.vdot(d, direction[k]) for k, d in nb.grad(g)(start).items())
        assert float(back) == expected


@pytest.mark.max
def test_values_and_gradients_on_max():
    single = inputs(0, "float32")
    losses = [with_slope(case, single) for case in SMOOTH]
    starts, args = [start for _, _, start, _ in losses], nb.tree_map(nb.asarray, single)

    def everything(args, starts):
        slopes = [nb.tree_leaves(nb.grad(loss)(x)) for (loss, *_), x in zip(losses, starts)]
        return [function(case, lax)(args) for case in CASES] + slopes

    results = nb.compile(everything, backend="max", fullgraph=True)(args, starts)
    for case, *pair in zip(CASES + SMOOTH, results, everything(args, starts), strict=True):
        agree(case, *pair, tolerance=2e-4)
