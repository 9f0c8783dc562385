"""Where features meet: compile, modules, the imperative style, control flow and custom rules."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nabla as nb
from nabla import nn
from nabla.errors import NablaWarning, NotDifferentiableError

X = nb.asarray(np.arange(12, dtype=np.float32).reshape(4, 3))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_loop_sums_16_bit_gradients_in_32_bits(dtype):
    x, w = nb.ones(2560, dtype), nb.ones((), dtype)
    chunked = lambda w: nb.vmap(lambda r: r * w, chunk_size=1)(x).sum()
    gradient = nb.grad(chunked)(w)
    assert (gradient.item(), gradient.dtype) == (2560, w.dtype)
