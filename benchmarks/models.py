"""The data, networks and optimizers that workloads are made of, over a namespace `xp`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .libraries import Library

Case = tuple[Any, tuple[Any, ...]]  # a function, and its arguments in NumPy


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


def momentum(xp: Library, loss: Any, params: Any, *batch: Any) -> Case:
    def step(state: Any, *batch: Any) -> Any:
        params, speed = state
        speed = xp.tree_map(lambda v, g: 0.9 * v + g, speed, xp.grad(loss)(params, *batch))
        return xp.tree_map(lambda p, v: p - 0.03 * v, params, speed), speed

    return step, ((params, xp.tree_map(np.zeros_like, params)), *batch)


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


def language_model(
    xp: Library,
    data: Data,
    width: int,
    length: int,
    batch: int,
    layers: int = 2,
    vocabulary: int = 1000,
    gpt: bool = False,
) -> tuple[Any, ...]:
    """The loss of a pre-norm causal transformer, its parameters and a batch.

    A GPT has heads of width 64, GELU for ReLU, and its embedding for a head.
    """
    heads, activation = (max(width // 64, 1), xp.gelu) if gpt else (4, xp.relu)
    place = xp.array(np.arange(length, dtype=np.int32))
    shape = data.scaled(batch) if batch > 1 else 1, length

    def norm(x: Any, gain: Any, bias: Any) -> Any:
        x = x - x.mean(-1, keepdims=True)
        return x / xp.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * gain + bias

    def attend(x: Any, block: Any) -> Any:
        split = lambda y: y.reshape((*x.shape[:-1], heads, width // heads)).swapaxes(-2, -3)
        q, k, v = (split(x @ block[name]) for name in "qkv")
        scores = q @ k.swapaxes(-1, -2) / math.sqrt(width // heads)
        mixed = xp.softmax(xp.where(place[:, None] >= place, scores, -1e9)) @ v
        return mixed.swapaxes(-2, -3).reshape(x.shape) @ block["o"]

    def loss(params: Any, tokens: Any, targets: Any) -> Any:
        x = params["embedding"][tokens] + params["positions"]
        for block in params["blocks"]:
            x = x + attend(norm(x, *block["attention_norm"]), block)
            x = x + mlp(activation, block["mlp"], norm(x, *block["mlp_norm"]))
        logits = norm(x, *params["norm"]) @ (params["embedding"].T if gpt else params["head"])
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
        "blocks": [block() for _ in range(layers)],
        "embedding": data.normal(vocabulary, width, deviation=0.1 if gpt else 1),
        **({} if gpt else {"head": data.weight(width, vocabulary)}),
        "norm": gains(),
        "positions": data.normal(length, width, deviation=0.1),
    }
    return loss, params, *data.rng.integers(vocabulary, size=(2, *shape))


def residual_network(xp: Library, data: Data, widths: list[int], batch: int) -> tuple[Any, ...]:
    """The loss of a classifier of 32 by 32 images, its parameters and a batch.

    A block that is wider than the one before it halves the image.
    """

    def convolved(layer: Any, x: Any, stride: int = 1) -> Any:
        w, gain, bias = layer
        x = xp.conv2d(x, w, stride)
        x = x - x.mean((0, 1, 2))
        return x / xp.sqrt((x * x).mean((0, 1, 2)) + 1e-5) * gain + bias

    def loss(params: Any, x: Any, labels: Any) -> Any:
        stem, blocks, (w, b) = params
        x = xp.relu(convolved(stem, x))
        for first, second, *shortcut in blocks:
            y = convolved(second, xp.relu(convolved(first, x, 2 if shortcut else 1)))
            x = xp.relu(y + (convolved(shortcut[0], x, 2) if shortcut else x))
        return -xp.pick(xp.log_softmax(x.mean((1, 2)) @ w + b), labels).mean()

    def layer(side: int, m: int, n: int) -> list[np.ndarray]:
        return [data.weight(side, side, m, n), np.ones(n, np.float32), np.zeros(n, np.float32)]

    blocks = [
        [layer(3, m, n), layer(3, n, n), *([layer(1, m, n)] if m != n else [])]
        for m, n in zip([widths[0], *widths], widths)
    ]
    params = [layer(3, 3, widths[0]), blocks, data.layer(widths[-1], 10)]
    batch = data.scaled(batch)
    return loss, params, data.normal(batch, 32, 32, 3), data.rng.integers(10, size=batch)
