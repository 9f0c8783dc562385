"""Published results of programs written for nabla-ml and for JAX, which Nabla must reproduce."""

import numpy as np
import pytest

import nabla as nb


@pytest.fixture(params=["eager", "numpy", pytest.param("max", marks=pytest.mark.max)])
def prepared(request):
    """Compiles a function for one backend, and afterwards checks that it served, with one miss."""
    made = []

    def prepare(function):
        if request.param == "eager":
            return function
        made.append(nb.compile(function, backend=request.param))
        return made[-1]

    yield prepare
    for function in made:
        assert (function.backend, function.stats.misses) == (request.param, 1)
        assert function.stats.fallbacks == 0


def descent(loss):
    def step(params, x, y, rate):
        value, grads = nb.value_and_grad(loss)(params, x, y)
        return nb.tree_map(lambda p, g: p - rate * g, params, grads), value

    return step


def test_the_cnn_follows_its_published_losses(prepared):
    images = np.random.default_rng(0).normal(size=(64, 16, 16, 1)).astype(np.float32)
    targets = (images[:, 4:12, 4:12] ** 2).mean((1, 2, 3), keepdims=True)
    rng = np.random.default_rng(1)
    layers = [
        (nb.asarray(scale * rng.normal(size=shape), "float32"), nb.zeros(shape[-1]))
        for scale, shape in [(0.1, (3, 3, 1, 8)), (0.08, (3, 3, 8, 16)), (0.1, (256, 1))]
    ]

    def loss(layers, x, y):
        for (w, b), pool in zip(layers, [nb.avg_pool2d, nb.max_pool2d]):
            x = pool(nb.relu(nb.conv2d(x, w, bias=b, padding=(1, 1, 1, 1))), kernel_size=(2, 2))
        w, b = layers[-1]
        # The published figures come from broadcasting (64, 1) against (64, 1, 1, 1).
        return nb.mean((nb.relu(x.reshape((64, 256)) @ w + b) - y) ** 2)

    step, losses = prepared(descent(loss)), []
    x, y = nb.asarray(images), nb.asarray(targets)
    for _ in range(61):
        layers, value = step(layers, x, y, 0.03)
        losses.append(value.item())
    published = [0.029387, 0.029257, 0.029142, 0.029040, 0.028946, 0.028860]
    np.testing.assert_allclose(losses[10::10], published, atol=1e-6, rtol=0)


def test_the_jax_trainer_gives_jaxs_checksum_and_losses(prepared):
    def features(raw):
        centred = raw - raw.mean(1, keepdims=True)
        scores = centred / (nb.sqrt((centred**2).mean(1, keepdims=True)) + 1e-8)
        neighbours = nb.concatenate([scores[:, 1:], scores[:, :1]], axis=1)
        both = nb.concatenate([scores, scores * neighbours], axis=1)
        return both, both.sum()

    def loss(params, x, y):
        w1, b1, w2, b2 = params
        return nb.mean((nb.maximum(x @ w1 + b1, 0.0) @ w2 + b2 - y) ** 2)

    shapes = [(20_000, 16), (20_000, 1), (32, 32), (32, 1)]
    raw, y, w1, w2 = map(nb.random.normal, nb.random.split(nb.random.PRNGKey(0), 4), shapes)
    x, checksum = prepared(features)(raw.astype("float64"))
    assert checksum.dtype == np.float64
    assert checksum.item() == pytest.approx(-21433.891867, rel=1e-6)

    step, losses = prepared(descent(loss)), []
    params, x = [0.1 * w1, nb.zeros(32), 0.1 * w2, nb.zeros(1)], x.astype("float32")
    for _ in range(102):
        params, value = step(params, x, y, 0.02)
        losses.append(f"{value:.4f}")
    assert (losses[0], losses[101]) == ("1.0663", "1.0109")


JACOBIAN = """\
Tensor(
  [[ 0.5224 -0.2612]
   [ 0.2135  0.5693]
   [-0.183   0.5491]] : f32[3,2]
)"""
PRINTED = [
    "Tensor(\n  [[ 4.  0.]\n   [ 0.  6.]\n   [10. 10.]] : f32[3,2]\n)",
    JACOBIAN,
    JACOBIAN,
    "Tensor(9. : f32[])",
    "Tensor([4. 7.] : f32[2])",
    "Tensor(\n  [[2. 1.]\n   [1. 3.]] : f32[2,2]\n)",
]


def test_transforms_print_as_published(prepared):
    weights, bias = nb.asarray([[1, 0.3, -0.2], [-0.5, 0.8, 0.6]]), nb.asarray([0.1, -0.1, 0.2])
    stiffness = nb.asarray([[2.0, 1], [1, 3]])
    squared = lambda example, w: nb.reduce_sum(w * example) ** 2
    layer = lambda x: nb.tanh(x @ weights + bias)
    energy = lambda x: 0.5 * nb.reduce_sum(x * (stiffness @ x))

    def results(examples, w, at_layer, at_energy):
        return [
            nb.vmap(nb.grad(squared, argnums=1), in_axes=(0, None))(examples, w),
            *(jacobian(layer)(at_layer) for jacobian in (nb.jacrev, nb.jacfwd)),
            *(f(at_energy) for f in (energy, nb.grad(energy), nb.jacfwd(nb.grad(energy)))),
        ]

    inputs = [[[1.0, 0], [0, 1], [1, 1]], [2.0, 3], [1, 0.5], [1.0, 2]]
    assert list(map(str, prepared(results)(*map(nb.asarray, inputs)))) == PRINTED
