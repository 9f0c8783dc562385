"""Flax's and Equinox's models, with Optax's optimizers, give under Nabla what they do under JAX."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_reference import converts

import nabla as nb
from nabla.passes import optimize

WHY = "it is no dependency of Nabla's; .ci/run says how to install it"
optax = pytest.importorskip("optax", reason=f"needs Optax: {WHY}")
pytestmark = [pytest.mark.peers, converts]
BATCH, KEY, RNG = 6, jax.random.key(0), np.random.default_rng(0)
LABELS = RNG.integers(0, 5, BATCH)
quickly = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def at_random(make):
    """Weights from NumPy, since JAX would compile each initializer."""
    noise = lambda x: jnp.asarray(RNG.normal(0, 0.2, x.shape).astype(x.dtype))
    return jax.tree.map(noise, jax.eval_shape(make))


def linen():
    nn = pytest.importorskip("flax.linen", reason=f"needs Flax: {WHY}")
    from flax.core import freeze

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.max_pool(nn.relu(nn.Conv(8, (3, 3))(x)), (2, 2), (2, 2)).reshape(-1, 8)
            x = x + nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
            x = nn.Dropout(0.3, deterministic=False)(nn.gelu(nn.Dense(64)(x)))
            return nn.Dense(5)(nn.tanh(nn.Dense(96)(x.mean(0))))

    x = RNG.normal(size=(BATCH, 4, 4, 2)).astype("float32")
    params = freeze(at_random(lambda: Net().init(KEY, x[0])))
    return (lambda params, x, key: Net().apply(params, x, rngs={"dropout": key})), params, x


def nnx():
    nnx = pytest.importorskip("flax.nnx", reason=f"needs Flax: {WHY}")

    def make():
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(64, 96, rngs=rngs), nnx.RMSNorm(96, rngs=rngs), nnx.silu
        return nnx.Sequential(*layers, nnx.Linear(96, 5, rngs=rngs))

    graph, state = nnx.split(nnx.eval_shape(make))
    x = RNG.normal(size=(BATCH, 64)).astype("float32")
    return (
        (lambda state, x, key: nnx.merge(graph, state)(x)),
        at_random(lambda: nnx.state(make())),
        x,
    )


def equinox():
    eqx = pytest.importorskip("equinox", reason=f"needs Equinox: {WHY}")

    class Net(eqx.Module):
        embed: eqx.nn.Embedding
        cell: eqx.nn.GRUCell
        drop: eqx.nn.Dropout
        head: eqx.nn.MLP

        def __call__(self, tokens, key):
            step = lambda h, x: (self.cell(x, h), None)
            h, _ = jax.lax.scan(step, jnp.zeros(8), jax.vmap(self.embed)(tokens))
            return self.head(self.drop(h, key=key))

    def make():
        embed, cell = eqx.nn.Embedding(11, 4, key=KEY), eqx.nn.GRUCell(4, 8, key=KEY)
        return Net(embed, cell, eqx.nn.Dropout(0.25), eqx.nn.MLP(8, 5, 80, 2, key=KEY))

    shapes, rest = eqx.partition(eqx.filter_eval_shape(make), lambda x: hasattr(x, "shape"))
    params = at_random(lambda: jax.tree.map(jnp.zeros_like, shapes))
    tokens = RNG.integers(0, 11, (BATCH, 3))
    return (lambda params, x, key: eqx.combine(params, rest)(x, key)), params, tokens


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert isinstance(a, nb.Tensor) and (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, 2e-4, 2e-5)


@functools.cache
def problem(model):
    """The loss and the optimizer's step, their arguments, and what JAX makes of them."""
    apply, params, x = model()
    loss = lambda params, x, y, key: cross_entropy(apply(params, x, key), y)
    optimizer = optax.adamw(optax.cosine_decay_schedule(0.1, 9), eps=1e-3)
    batch = x, LABELS, jax.random.split(KEY, BATCH)

    def update(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def reference(params, x, y, keys):
        each = jax.vmap(jax.grad(loss), (None, 0, 0, 0))(params, x, y, keys)
        norms = jax.vmap(optax.tree.norm)(each)
        clipped = jax.tree.map(lambda g: jnp.tensordot(jnp.minimum(1, 2 / norms), g, 1), each)
        outputs = jax.vmap(apply, (None, 0, 0))(params, x, keys)
        total = jax.tree.map(lambda g: g.sum(0), each)
        return outputs, total, norms, update(params, optimizer.init(params), clipped)

    apply_, loss_, init_, update_ = map(nb.from_jax, (apply, loss, optimizer.init, update))

    def ours(params, x, y, keys):
        total = nb.grad(lambda p: nb.vmap(loss_, (None, 0, 0, 0))(p, x, y, keys).sum())(params)
        clipped, norms = nb.clipped_grad(loss_, 2.0, return_norms=True)(params, x, y, keys)
        outputs = nb.vmap(apply_, (None, 0, 0))(params, x, keys)
        return outputs, total, norms, update_(params, init_(params), clipped)

    return ours, loss_, (params, *batch), quickly(reference)(params, *batch)


models = pytest.mark.parametrize("model", [linen, nnx, equinox])


@models
def test_outputs_gradients_norms_and_a_step(model):
    ours, _, args, expected = problem(model)
    assert_same(ours(*args), expected)
    compiled = nb.compile(ours, backend="numpy", fullgraph=True)
    assert_same(out := compiled(*args), expected)
    params = compiled(out[3][0], *args[1:])[3][0]
    misses = compiled.stats.misses
    compiled(params, *args[1:])
    assert compiled.stats.misses == misses


@pytest.mark.max
@pytest.mark.parametrize("model", [linen, equinox])
def test_on_max(model):
    ours, _, args, expected = problem(model)
    assert_same(nb.compile(ours, backend="max", fullgraph=True)(*args), expected)


@models
def test_clipping_does_not_build_each_examples_gradient(model):
    _, loss, args, _ = problem(model)
    each = BATCH * max(x.size for x in jax.tree.leaves(args[0]))
    largest = lambda p: max(math.prod(v.type.shape) for e in p.equations for v in e.outputs)
    program = nb.trace(nb.clipped_grad(loss, 1.0), *args)
    assert largest(program) >= each > 2 * largest(optimize(program))


def test_an_equinox_module_goes_through_whole():
    eqx = pytest.importorskip("equinox", reason=f"needs Equinox: {WHY}")
    model = eqx.nn.Sequential([eqx.nn.MLP(3, 2, 4, 1, key=KEY), eqx.nn.Dropout(0.5)])
    x, loss = jnp.ones(3), lambda model, x: (model(x, key=KEY) ** 2).sum()
    same = nb.from_jax(lambda model: model)(model)
    assert same.layers[0].activation is jax.nn.relu and type(same.layers[1].p) is float
    grads = nb.compile(nb.grad(nb.from_jax(loss)), fullgraph=True)(same, x)
    assert_same(grads.layers[0], eqx.filter_jit(eqx.filter_grad(loss))(model, x).layers[0])
    assert nb.from_jax(lambda drop, x: drop(x))(eqx.nn.Dropout(0.0), x).tolist() == [1, 1, 1]
    assert nb.tree_structure(model).paths("m")[0] == "m.layers[0].layers[0].weight"
