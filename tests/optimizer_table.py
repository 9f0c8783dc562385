"""Every optimizer, as a function of the library that makes it: Optax, or `nabla.optax`."""

import functools

import pytest

import nabla as nb
from nabla import optax
from nabla.nn import optim

BACKENDS = ["eager", "numpy", pytest.param("max", marks=pytest.mark.max)]
MASK = {"b": False, "w": True, "k": True}


def warm(o):
    return o.warmup_cosine_decay_schedule(0.01, 0.1, 2, 6, 0.02)


NAMED = {
    "sgd": lambda o: o.sgd(0.1),
    "nesterov": lambda o: o.sgd(0.1, 0.8, nesterov=True),
    "adam": lambda o: o.adam(0.1),
    "nadamw": lambda o: o.adamw(0.1, nesterov=True, weight_decay=0.1),
    "rmsprop": lambda o: o.rmsprop(0.1),
    "rmsprop, eps outside": lambda o: o.rmsprop(0.1, eps_in_sqrt=False, momentum=0.5),
    "rmsprop, centred": lambda o: o.rmsprop(0.1, centered=True, eps_in_sqrt=False),
    "adagrad": lambda o: o.adagrad(0.1),
    "adagrad from zero": lambda o: o.adagrad(0.1, 0.0),
    "adafactor": lambda o: o.adafactor(0.1, min_dim_size_to_factor=2),
    "lamb": lambda o: o.lamb(0.1),
    "lion": lambda o: o.lion(0.1),
    "muon": lambda o: o.contrib.muon(0.1),
    "lbfgs, no search": lambda o: o.lbfgs(0.1, memory_size=3, linesearch=None),
    "clipped": lambda o: o.chain(o.clip_by_global_norm(0.5), o.sgd(1.0)),
}
COMBINED = {
    "masked adamw": lambda o: o.adamw(warm(o), 0.8, 0.9, 1e-3, 1e-2, weight_decay=0.3, mask=MASK),
    "16-bit moment": lambda o: o.sgd(0.1, 0.5, accumulator_dtype="float16"),
    "unbiased rmsprop": lambda o: o.rmsprop(0.1, eps=0.1, initial_scale=0.5, bias_correction=True),
    "unbiased and centred": lambda o: o.rmsprop(
        0.1, 0.8, 0.1, 0.5, False, True, 0.5, nesterov=True, bias_correction=True
    ),
    "adafactor in full": lambda o: o.adafactor(
        warm(o), 3, 0.7, -2, False, 0.5, 0.5, "float64", 0.1, weight_decay_mask=MASK
    ),
    "muon in full": lambda o: o.contrib.muon(
        0.1,
        [(3.0, -3.2, 1.2), (2.0, -1.5, 0.5)],
        weight_decay=0.1,
        nesterov=False,
        adaptive=True,
        adam_learning_rate=0.01,
        adam_weight_decay=0.2,
        consistent_rms=0.2,
        muon_weight_dimension_numbers={
            "b": None,
            "w": None,
            "k": o.contrib.MuonDimensionNumbers(2, 0),
        },
    ),
    "pieces": lambda o: o.named_chain(
        ("nans", o.zero_nans()),
        ("clip", o.clip(0.7)),
        ("decay", o.add_decayed_weights(warm(o))),
        ("trust", o.scale_by_trust_ratio(0.1, 0.5, 0.01)),
        ("size", o.scale_by_param_block_norm()),
        ("average", o.ema(0.6)),
        ("sign", o.masked(o.scale_by_sign(), {"b": True, "w": False, "k": False})),
        ("own", o.stateless(lambda updates, params: updates | {"b": updates["b"] * params["b"]})),
        ("rate", o.scale(-0.05)),
    ),
    "partition": lambda o: o.multi_transform(
        {0: o.adam(0.1), 1: o.sgd(0.2, 0.5), 2: o.set_to_zero()},
        lambda tree: {key: x.ndim - 1 for key, x in tree.items()},
    ),
    "every third": lambda o: o.MultiSteps(o.adamw(warm(o)), 3, accumulator_dtype="float64"),
    "growing sums": lambda o: o.MultiSteps(
        o.sgd(0.1, 0.5), lambda n: n + 1, False, None, "float64"
    ),
    "injected": lambda o: o.inject_hyperparams(o.adamw)(warm(o), b1=0.3, weight_decay=0.1),
}


def _released(name, **settings):
    """One of `nn.optim` as `(init, step)`."""
    update = functools.partial(getattr(optim, f"{name}_update"), lr=0.1, **settings)
    return getattr(optim, f"{name}_init"), update


def stepper(tx):
    def step(params, grads, state):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return tx.init, step


def _clip_and_subtract(params, grads, state):
    return optim.sgd_update(params, optim.clip_by_global_norm(grads, 0.5), state, lr=1.0)


STEPPERS = {name: stepper(make(optax)) for name, make in NAMED.items()} | {
    "optim.sgd": _released("sgd", momentum=0.8, weight_decay=0.1),
    "optim.adam": _released("adam"),
    "optim.adamw": _released("adamw", weight_decay=0.1),
    "optim.rmsprop": _released("rmsprop"),
    "optim.clipped": (optim.sgd_init, _clip_and_subtract),
}


def on(backend, function):
    return function if backend == "eager" else nb.compile(function, backend=backend, fullgraph=True)
