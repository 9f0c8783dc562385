"""Every value that an equation can give lies within the bounds that its rule gives."""

import itertools

import numpy as np
import pytest

import nabla as nb
from nabla.interpreters.eval import eval_program
from nabla.passes import optimize
from nabla.passes.blocks.bounds import extremes, rule_for

VALUES = np.array([-np.inf, -3e38, -200, -1, 0, 1e-30, 2, 3e38, np.inf, np.nan], np.float32)
RANGES = [VALUES[i : i + n] for n in (1, 3, 7) for i in range(len(VALUES) + 1 - n)]
FUNCTIONS = [nb.add, nb.subtract, nb.multiply, nb.divide, nb.maximum, nb.less, nb.less_equal]
FUNCTIONS += [
    nb.not_equal,
    lambda x, y: nb.where(x < y, nb.exp(x), -nb.tanh(y)).astype("float16"),
    lambda x, y: x @ y.T,
]


@pytest.mark.parametrize("f", FUNCTIONS)
def test_bounds_hold_on_hard_values(f):
    program = optimize(nb.trace(f, *[nb.zeros((7, 7))] * 2))
    for a, b in itertools.product(RANGES, repeat=2):
        args = np.meshgrid(np.resize(a, 7), np.resize(b, 7))
        bounds = {v: extremes(x, (0, 1)) for v, x in zip(program.inputs, args)}
        for e in program.equations:
            bounds[e.outputs[0]] = rule_for(e)(*(bounds[v] for v in e.inputs))
        (low, high), (out,) = bounds[program.outputs[0]], eval_program(program, args)
        assert (np.isnan(low) and np.isnan(high)) or ((low <= out) & (out <= high)).all(), (a, b)
