"""An option is honoured or refused, and one that asks for what happens anyway is accepted."""

import copy

import numpy as np
import pytest

import nabla as nb
import nabla.numpy as xp

x, v = nb.ndarange((2, 3)), nb.arange(3)
CHAIN = "ij,jk,k->i", x, xp.ones((3, 3)), v
REFUSED = {
    "nb.sum(x, 0, axes=1)": "axis and axes are one option",
    "x.mean(0, axes=1)": "axis and axes are one option",
    "nb.full((2,), 1.0, value=2.0)": "fill_value and value",
    "nb.unsqueeze(x, 1, axes=2)": "axis and axes",
    "nb.transpose(x, 0, 1, axes=(0, 1))": "not both",
    "nb.transpose(x, 0, axis_1=1)": "axis1 and axis_1",
    "nb.pad(v, 1, value=1, constant_values=2)": "value and constant_values",
    "nb.pad(v, 1, pad_width=2)": "paddings and pad_width",
    "nb.pad(v, [slice(3)], (4,), end_values=1)": "does not take end_values",
    "nb.take(x, axis=1)": "without indices",
    "x.reshape(6, shape=(3, 2))": "sizes and shape",
    "x.transpose(1, 0, axes=(0, 1))": "order and axes",
    "xp.clip(x, 1, a_min=2)": "min and a_min",
    "xp.take(v, [7], mode='clip', fill_value=0)": "fill_value has no use",
    "xp.bincount([1], minlength=5, length=3)": "less than minlength",
    "xp.interp(v, v, v, left=7, period=2)": "drop left and right",
    "xp.trapezoid(v, v, dx=2)": "not both",
    "xp.cov(x, bias=True, ddof=1)": "means ddof=0",
    "xp.einsum(*CHAIN, optimize='fastest')": "optimize must be",
    "xp.einsum(*CHAIN, optimize=[(0, 1)])": "joins all operands",
    "xp.einsum(*CHAIN, optimize=[(0, 1), (1, 2)])": "joins all operands",
    "xp.einsum(*CHAIN, optimize=('greedy', 10))": "optimize must be",
    "xp.__array_namespace_info__().dtypes(device='abacus')": "abacus",
}
ACCEPTED = {
    "nb.sum(x, 0, axes=0, out=None)": [3, 5, 7],
    "nb.argmax(x, axes=None)": 5,
    "nb.pad(v, [slice(3)], (4,), value=7)": [0, 1, 2, 7],
    "xp.bincount([1], minlength=2, length=3)": [0, 1, 0],
    "xp.trapezoid(v, v, dx=1.0)": 2,
    "xp.cov(2 * v[:2], bias=True, ddof=0)": 1,
    "xp.einsum(*CHAIN, optimize='optimal')": [9, 36],
}


@pytest.mark.parametrize("call", REFUSED)
def test_an_option_that_would_have_no_effect_is_refused(call):
    with pytest.raises((TypeError, ValueError), match=REFUSED[call]):
        eval(call)


@pytest.mark.parametrize("call", ACCEPTED)
def test_a_harmless_one_is_accepted(call):
    assert eval(call).tolist() == ACCEPTED[call]


@pytest.mark.parametrize("first, shape", [((0, 1), (2, 3)), ((1, 2), (3,))])
def test_einsum_follows_a_path(first, shape):
    f = lambda *xs: xp.einsum(CHAIN[0], *xs, optimize=["einsum_path", first, (0, 1)])
    assert nb.trace(f, *CHAIN[1:]).equations[0].outputs[0].type.shape == shape
    np.testing.assert_array_equal(f(*CHAIN[1:]), np.einsum(*CHAIN))


def test_astype_copies_only_if_it_must_or_is_asked_to():
    assert x.astype("float32", copy=False) is x and xp.astype(x, "float32") is not x
    assert x.astype("int8", copy=False).dtype == "int8"


def test_a_copy_of_a_compiled_function_keeps_its_options(capsys):
    copy.copy(nb.compile(lambda x: nb.sin(x), show_graph=True))(x)
    assert "sin" in capsys.readouterr().out
