"""Each optimizer, schedule and loss of `nabla.optax` gives what Optax itself gives."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax as theirs
import pytest
from jax_reference import from_jax
from numpy.testing import assert_allclose
from optimizer_table import BACKENDS, COMBINED, NAMED, on, stepper

import nabla as nb
from nabla import optax

RNG = np.random.default_rng(0)
START = {"w": RNG.normal(size=(4, 3)), "b": RNG.normal(size=3), "k": RNG.normal(size=(3, 2, 4))}
TABLE, STEPS = NAMED | COMBINED, 6


def slope(xp, params):
    """In another order than the parameters, since dicts pair up by key."""
    return {key: xp.cos(params[key]) + 0.8 * params[key] for key in sorted(params)}


@functools.cache
def their_path(name):
    tx = TABLE[name](theirs)

    def step(carry, _):
        updates, state = tx.update(slope(jnp, carry[0]), carry[1], carry[0])
        return (theirs.apply_updates(carry[0], updates), state), carry[0]

    return from_jax(lambda p: jax.lax.scan(step, (p, tx.init(p)), length=STEPS + 1)[1], START)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", TABLE)
def test_the_trajectory_is_optaxs(name, backend):
    (init, step), params = stepper(TABLE[name](optax)), nb.tree_map(nb.asarray, START)
    run, state = on(backend, lambda p, state: step(p, slope(nb, p), state)), init(params)
    for i in range(1, STEPS + 1):
        params, state = run(params, state)
        for key, path in their_path(name).items():
            assert_allclose(params[key], path[i], rtol=2e-6, atol=2e-7)  # schedules are float32
    assert backend == "eager" or run.stats.misses == 1


def rosenbrock(xp, params, steep=100.0):
    x = xp.concatenate([params["head"], params["rest"]])
    return (steep * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def barrier(xp, params, steep):
    """Long steps leave its domain."""
    return sum((steep * (2 - x) - xp.log(2 - x)).sum() for x in params.values())


SEARCHES = {
    "default": (rosenbrock, lambda o: o.lbfgs(memory_size=4)),
    "outside the domain": (barrier, lambda o: o.lbfgs(30.0, scale_init_precond=False)),
    "short first guess": (
        rosenbrock,
        lambda o: o.chain(o.sgd(1e-5), o.scale_by_zoom_linesearch(9, 60.0, curv_rtol=0.1)),
    ),
    "gives up": (
        rosenbrock,
        lambda o: o.lbfgs(linesearch=o.scale_by_zoom_linesearch(2, curv_rtol=1e-3)),
    ),
    "backtracking": (
        rosenbrock,
        lambda o: o.lbfgs(linesearch=o.scale_by_backtracking_linesearch(15, store_grad=True)),
    ),
}
CORNER = {"rest": np.array([-1.2, 1.0, 0.3]), "head": np.array([-0.7])}


def searcher(o, xp, name):
    loss, make = SEARCHES[name]
    tx, loss = make(o), functools.partial(loss, xp)

    def step(carry, _=None):
        params, state = carry
        value, grad = o.value_and_grad_from_state(loss)(params, state=state, steep=20.0)
        keywords = {"value": value, "grad": grad, "value_fn": loss, "steep": 20.0}
        updates, state = tx.update(grad, state, params, **keywords)
        tries = o.tree_utils.tree_get(state, "num_linesearch_steps")
        return (o.apply_updates(params, updates), state), (value, tries, o.tree.norm(grad))

    return tx, step


@functools.cache
def their_search(name):
    tx, step = searcher(theirs, jnp, name)
    return from_jax(lambda p: jax.lax.scan(step, (p, tx.init(p)), length=12)[1], CORNER)


@pytest.mark.parametrize(
    "name, backend",
    [("default", "eager"), pytest.param("default", "max", marks=pytest.mark.max)]
    + [(name, "numpy") for name in SEARCHES],
)
def test_a_line_search_tries_the_points_that_optax_does(name, backend):
    (tx, step), params = searcher(optax, nb, name), nb.tree_map(nb.asarray, CORNER)
    run, carry = on(backend, step), (params, tx.init(params))
    assert max(their_search(name)[1]) > 1
    for expected in zip(*their_search(name)):
        carry, found = run(carry)
        assert_allclose([float(x) for x in found], expected, rtol=1e-6, atol=1e-9)
    assert backend == "eager" or run.stats.misses == 1


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "make",
    [
        lambda o: o.apply_if_finite(o.adam(0.1), 2),
        lambda o: o.MultiSteps(o.adam(0.1), 2, should_skip_update_fn=o.skip_not_finite),
    ],
    ids=["apply_if_finite", "MultiSteps"],
)
def test_gradients_that_are_not_finite_are_skipped(make, backend):
    grads = np.float32([1, np.nan, 2, np.inf, np.nan, 3, 4, np.nan, np.nan, np.nan])
    tx, reference = make(optax), make(theirs)
    step = lambda state, g: reference.update(g, state)[::-1]
    end, expected = from_jax(
        lambda gs: jax.lax.scan(step, reference.init(gs[0]), gs), grads, x64=False
    )
    run, state = on(backend, tx.update), tx.init(nb.zeros(()))
    for grad, wanted in zip(grads, expected):
        update, state = run(nb.asarray(grad), state)
        assert_allclose(update, wanted, rtol=1e-4)
    assert [int(x) for x in state[:2]] == [int(x) for x in end[:2]]


CYCLE = {"init_value": 0.1, "peak_value": 1.0, "warmup_steps": 2, "decay_steps": 5}
SCHEDULES = [
    ("constant_schedule", 0.3),
    ("linear_schedule", 1.0, 0.2, 4, 3),
    ("linear_schedule", 1.0, 0.2, 0),
    ("polynomial_schedule", 1.0, 0.2, 2.5, 6, -1),
    ("piecewise_constant_schedule", 1.0, {6: 0.1, 3: 0.5}),
    ("exponential_decay", 1.0, 2, 0.5, 3, True, 0.2),
    ("exponential_decay", 1.0, 3, 2, 0, False, 5.0),
    ("cosine_decay_schedule", 2.0, 8, 0.1, 1.5),
    ("cosine_onecycle_schedule", 10, 1.0),
    ("warmup_constant_schedule", 0.0, 1.0, 3),
    ("warmup_cosine_decay_schedule", 0.1, 1.0, 3, 9, 0.2),
    ("warmup_cosine_decay_schedule", 0.0, 1.0, 0, 9),
    ("warmup_exponential_decay_schedule", 0.0, 1.0, 3, 2, 0.5, 1),
    ("sgdr_schedule", [CYCLE, CYCLE | {"peak_value": 0.5}]),
    ("join_schedules", [lambda n: 1.0 * n, lambda n: 2.0, lambda n: 3.0 + n], [2, 7]),
]


@pytest.mark.parametrize("row", SCHEDULES, ids=lambda row: row[0])
def test_a_schedule_is_optaxs_for_any_kind_of_count(row):
    schedule, counts = getattr(optax, row[0])(*row[1:]), np.arange(12)
    expected = from_jax(jax.vmap(getattr(theirs, row[0])(*row[1:])), counts)
    compiled = nb.compile(lambda n: schedule(n))
    for function in (schedule, compiled, lambda n: schedule(nb.asarray(n, "int32"))):
        assert_allclose([float(function(n)) for n in range(12)], expected, rtol=1e-6, atol=1e-8)
    assert type(schedule(4)) is float and compiled.stats.misses == 1


LOGITS, OTHERS = 3 * RNG.normal(size=(2, 3, 4)), RNG.uniform(size=(2, 3, 4))
KEPT = np.array([[1, 1, 0, 1], [0, 0, 0, 0], [1, 1, 1, 1]], bool)[None].repeat(2, 0)
LABELS = np.array([[0, 3, -1], [1, 2, 2]])
LOSSES = [
    ("softmax_cross_entropy", OTHERS, {"axis": 1}),
    ("softmax_cross_entropy", OTHERS, {"where": KEPT}),
    ("softmax_cross_entropy_with_integer_labels", LABELS, {}),
    ("softmax_cross_entropy_with_integer_labels", LABELS, {"where": KEPT[..., 0]}),
    ("softmax_cross_entropy_with_integer_labels", np.ones((2, 4), int), {"axis": 1}),
    ("sigmoid_binary_cross_entropy", OTHERS, {}),
    ("squared_error", OTHERS, {}),
    ("l2_loss", None, {}),
    ("huber_loss", OTHERS, {"delta": 1.5}),
]


@pytest.mark.parametrize("name, targets, options", LOSSES, ids=[row[0] for row in LOSSES])
def test_a_loss_and_its_gradient_are_optaxs(name, targets, options):
    def both(lib, o, x):
        loss = lambda x: getattr(o, name)(x, targets, **options)
        return loss(x), lib.grad(lambda x: (loss(x) ** 2).sum())(x)

    expected = from_jax(lambda x: both(jax, theirs, x), LOGITS)
    for found, wanted in zip(both(nb, optax, nb.asarray(LOGITS)), expected):
        assert_allclose(found, np.nan_to_num(wanted), rtol=1e-10, atol=1e-12)


def test_the_signatures_are_optaxs():
    """Each parameter is in Optax's place with Optax's default. Only these are left out."""
    absent = {"verbose", "mask_compatible_extra_args", "decay_rate_fn", "mode", "smooth_beta"}
    own_defaults = {"linesearch", "accumulator_dtype", "dtype_momentum"}
    for ours, other in ((optax, theirs), (optax.contrib, theirs.contrib)):
        for name in ours.__all__:
            if inspect.isfunction(function := getattr(ours, name)) or name == "MultiSteps":
                listed = lambda f: [
                    (p.name, p.kind, None if p.name in own_defaults else p.default)
                    for p in inspect.signature(f).parameters.values()
                    if p.name not in absent
                ]
                assert listed(function) == listed(getattr(other, name)), name
