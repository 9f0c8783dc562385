"""Each workload, written once over a namespace `xp` from `libraries`.

`scale` multiplies its size: the batch, or for a Hessian without one, the entries of the answer.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .libraries import Library

Case = tuple[Any, tuple[Any, ...]]  # a function, and its arguments in NumPy


class Workload(NamedTuple):
    """A training step returns the next value of its first argument."""

    kind: str
    make: Callable[[Library, "Data"], Case]


class Data:
    """Seeded arrays, so that every process makes the same ones."""

    def __init__(self, scale: float) -> None:
        self.scale, self.rng = scale, np.random.default_rng(0)

    def scaled(self, size: int, power: float = 1) -> int:
        return max(2, round(size * self.scale**power))

    def normal(self, *shape: int, deviation: float = 1, dtype: Any = np.float32) -> np.ndarray:
        return (deviation * self.rng.standard_normal(shape)).astype(dtype)

    def weight(self, *shape: int) -> np.ndarray:
        return self.normal(*shape, deviation=math.prod(shape[:-1]) ** -0.5)

    def layer(self, *shape: int) -> list[np.ndarray]:
        return [self.weight(*shape), self.normal(shape[-1], deviation=0.1)]

    def regression(self, batch: int, *widths: int) -> tuple[Any, ...]:
        """The layers of an MLP, and a batch of its inputs and targets."""
        layers = [self.layer(m, n) for m, n in zip(widths, widths[1:])]
        return layers, *(self.normal(self.scaled(batch), n) for n in (widths[0], widths[-1]))


WORKLOADS: dict[str, Workload] = {}


def workload(kind: str) -> Callable[[Any], Any]:
    def register(make: Any) -> Any:
        WORKLOADS[make.__name__.replace("_", "-")] = Workload(kind, make)
        return make

    return register


def mlp(activation: Any, layers: Any, x: Any) -> Any:
    for w, b in layers[:-1]:
        x = activation(x @ w + b)
    w, b = layers[-1]
    return x @ w + b


def squared_error(activation: Any) -> Callable[..., Any]:
    return lambda layers, x, y: ((mlp(activation, layers, x) - y) ** 2).mean()


def sgd(xp: Library, loss: Any, params: Any, *batch: Any) -> Case:
    def step(params: Any, *batch: Any) -> Any:
        return xp.tree_map(lambda p, g: p - 0.03 * g, params, xp.grad(loss)(params, *batch))

    return step, (params, *batch)


def adamw(xp: Library, loss: Any, params: Any, *batch: Any) -> Case:
    rate, beta1, beta2, decay = 1e-3, 0.9, 0.999, 0.01

    def step(state: Any, *batch: Any) -> Any:
        params, mean, square, count = state
        grads, count = xp.grad(loss)(params, *batch), count + 1
        mean = xp.tree_map(lambda m, g: beta1 * m + (1 - beta1) * g, mean, grads)
        square = xp.tree_map(lambda v, g: beta2 * v + (1 - beta2) * g * g, square, grads)
        first, second = 1 - beta1**count, 1 - beta2**count

        def update(p: Any, m: Any, v: Any) -> Any:
            return p - rate * (m / first / (xp.sqrt(v / second) + 1e-8) + decay * p)

        return xp.tree_map(update, params, mean, square), mean, square, count

    moments = (xp.tree_map(np.zeros_like, params) for _ in range(2))
    return step, ((params, *moments, np.zeros((), np.float32)), *batch)


def clipped_sum(xp: Library, loss: Any, params: Any, *batch: Any) -> Case:
    def total(params: Any, *batch: Any) -> Any:
        def clipped_gradient(*example: Any) -> Any:
            grads = xp.grad(loss)(params, *example)
            norm = xp.sqrt(sum((g * g).sum() for g in xp.tree_leaves(grads)))
            return xp.tree_map(lambda g: g / xp.maximum(norm, 1.0), grads)

        return xp.tree_map(lambda g: g.sum(0), xp.vmap(clipped_gradient)(*batch))

    return total, (params, *batch)


def language_model(xp: Library, data: Data, width: int, length: int, batch: int) -> tuple[Any, ...]:
    """The loss of a two-layer pre-norm causal transformer, its parameters and a batch."""
    heads, vocabulary = 4, 1000
    causal = xp.array(np.tril(np.ones((length, length), bool)))

    def norm(x: Any, gain: Any, bias: Any) -> Any:
        x = x - x.mean(-1, keepdims=True)
        return x / xp.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * gain + bias

    def attend(x: Any, block: Any) -> Any:
        split = lambda y: y.reshape((*x.shape[:-1], heads, width // heads)).swapaxes(-2, -3)
        q, k, v = (split(x @ block[name]) for name in "qkv")
        scores = q @ k.swapaxes(-1, -2) / math.sqrt(width // heads)
        mixed = xp.softmax(xp.where(causal, scores, -1e9)) @ v
        return mixed.swapaxes(-2, -3).reshape(x.shape) @ block["o"]

    def loss(params: Any, tokens: Any, targets: Any) -> Any:
        x = params["embedding"][tokens] + params["positions"]
        for block in params["blocks"]:
            x = x + attend(norm(x, *block["attention_norm"]), block)
            x = x + mlp(xp.relu, block["mlp"], norm(x, *block["mlp_norm"]))
        logits = norm(x, *params["norm"]) @ params["head"]
        return -xp.pick(xp.log_softmax(logits), targets).mean()

    # Keys are in sorted order, which is the order of JAX's leaves.
    gains = lambda: [np.ones(width, np.float32), np.zeros(width, np.float32)]
    block = lambda: {
        "attention_norm": gains(),
        "k": data.weight(width, width),
        "mlp": [data.layer(width, 4 * width), data.layer(4 * width, width)],
        "mlp_norm": gains(),
        **{name: data.weight(width, width) for name in "oqv"},
    }
    params = {
        "blocks": [block(), block()],
        "embedding": data.normal(vocabulary, width),
        "head": data.weight(width, vocabulary),
        "norm": gains(),
        "positions": data.normal(length, width, deviation=0.1),
    }
    return loss, params, *data.rng.integers(vocabulary, size=(2, data.scaled(batch), length))


@workload("forward")
def five(xp: Library, data: Data) -> Case:
    def run(x: Any, y: Any) -> Any:
        for _ in range(5):
            x = xp.relu(x @ y + x)
        return x

    return run, (data.normal(data.scaled(32), 32), data.weight(32, 32))


@workload("training")
def adam(xp: Library, data: Data) -> Case:
    return adamw(xp, squared_error(xp.relu), *data.regression(4, 1, 64, 128, 256, 128, 64, 1))


@workload("training")
def tall(xp: Library, data: Data) -> Case:
    return sgd(xp, squared_error(xp.relu), *data.regression(20_000, 32, 32, 1))


@workload("training")
def wide(xp: Library, data: Data) -> Case:
    return sgd(xp, squared_error(xp.relu), *data.regression(256, 784, 512, 512, 10))


@workload("training")
def cnn(xp: Library, data: Data) -> Case:
    def loss(params: Any, x: Any, y: Any) -> Any:
        (w1, b1), (w2, b2), (w3, b3) = params
        x = xp.avg_pool(xp.relu(xp.conv2d(x, w1) + b1))
        x = xp.max_pool(xp.relu(xp.conv2d(x, w2) + b2))
        return ((xp.relu(x.reshape((x.shape[0], -1)) @ w3 + b3) - y) ** 2).mean()

    params = [data.layer(3, 3, 1, 8), data.layer(3, 3, 8, 16), data.layer(256, 1)]
    params[2][1] += 0.5  # so that the last ReLU starts open, and there is a gradient to compare
    x = data.normal(data.scaled(64), 16, 16, 1)
    return sgd(xp, loss, params, x, (x[:, 4:12, 4:12] ** 2).mean((1, 2)))


@workload("training")
def transformer(xp: Library, data: Data) -> Case:
    return adamw(xp, *language_model(xp, data, width=128, length=64, batch=16))


@workload("training")
def rnn(xp: Library, data: Data) -> Case:
    width, batch = 64, data.scaled(32)

    def loss(params: Any, start: Any, xs: Any, y: Any) -> Any:
        (from_input, bias), from_state, (w, b) = params

        def cell(h: Any, x: Any) -> tuple[Any, None]:
            a, c = x @ from_input + bias, h @ from_state
            reset = xp.sigmoid(a[:, :width] + c[:, :width])
            keep = xp.sigmoid(a[:, width : 2 * width] + c[:, width : 2 * width])
            new = xp.tanh(a[:, 2 * width :] + reset * c[:, 2 * width :])
            return keep * h + (1 - keep) * new, None

        return ((xp.scan(cell, start, xs)[0] @ w + b - y) ** 2).mean()

    params = [data.layer(width, 3 * width), data.weight(width, 3 * width), data.layer(width, 1)]
    start = np.zeros((batch, width), np.float32)
    return sgd(xp, loss, params, start, data.normal(200, batch, width), data.normal(batch, 1))


@workload("per-example")
def per_example(xp: Library, data: Data) -> Case:
    gradient = xp.grad(squared_error(xp.relu))
    run = lambda layers, *batch: xp.vmap(lambda *example: gradient(layers, *example))(*batch)
    return run, data.regression(256, 64, 64, 10)


@workload("per-example")
def clipped(xp: Library, data: Data) -> Case:
    return clipped_sum(xp, squared_error(xp.relu), *data.regression(128, 784, 256, 10))


@workload("per-example")
def unclipped(xp: Library, data: Data) -> Case:
    """The ordinary gradient of the network and batch of `clipped`."""
    return xp.grad(squared_error(xp.relu)), data.regression(128, 784, 256, 10)


@workload("per-example")
def clipped_sequence(xp: Library, data: Data) -> Case:
    return clipped_sum(xp, *language_model(xp, data, width=256, length=16, batch=32))


@workload("second order")
def hessian(xp: Library, data: Data) -> Case:
    rosenbrock = lambda x: (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()
    return xp.hessian(rosenbrock), (data.normal(data.scaled(1000, 1 / 2)),)


@workload("second order")
def hessian_mesh(xp: Library, data: Data) -> Case:
    def area(z: Any) -> Any:
        dx, dy = z[1:, :-1] - z[:-1, :-1], z[:-1, 1:] - z[:-1, :-1]
        return xp.sqrt(1 + dx**2 + dy**2).sum()

    side = data.scaled(40, 1 / 4)
    return xp.hessian(area), (data.normal(side, side),)


@workload("second order")
def hessian_mlp(xp: Library, data: Data) -> Case:
    widths = 8, 24, 24, 1

    def loss(flat: Any, x: Any, y: Any) -> Any:
        layers, start = [], 0
        for m, n in zip(widths, widths[1:]):
            middle = start + m * n
            layers.append((flat[start:middle].reshape((m, n)), flat[middle : middle + n]))
            start = middle + n
        return squared_error(xp.tanh)(layers, x, y)

    layers, x, y = data.regression(64, *widths)
    flat = np.concatenate([array.ravel() for layer in layers for array in layer])
    return xp.hessian(loss), tuple(array.astype(np.float64) for array in (flat, x, y))


@workload("second order")
def hvp(xp: Library, data: Data) -> Case:
    def product(layers: Any, direction: Any, x: Any, y: Any) -> Any:
        gradient = xp.grad(lambda layers: squared_error(xp.tanh)(layers, x, y))
        return xp.jvp(gradient, (layers,), (direction,))[1]

    layers, x, y = data.regression(256, 784, 512, 512, 10)
    return product, (layers, [data.layer(*w.shape) for w, _ in layers], x, y)


@workload("second order")
def laplacian(xp: Library, data: Data) -> Case:
    def run(layers: Any, points: Any) -> Any:
        return xp.vmap(xp.laplacian(lambda x: mlp(xp.tanh, layers, x).sum()))(points)

    return run, data.regression(256, 32, 128, 128, 1)[:2]


def prepared(name: str, xp: Library, scale: float = 1) -> Case:
    """A workload's function as the library runs it, and its arguments as the library's arrays."""
    function, args = WORKLOADS[name].make(xp, Data(scale))
    return xp.compile(function), xp.tree_map(xp.array, args)
