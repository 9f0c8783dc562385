"""Each workload, written once over a namespace `xp` from `libraries`.

`scale` multiplies its size: the batch, the length of a sequence that comes alone, or the entries of
a Hessian or a covariance.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .libraries import Library
from .models import (
    Case,
    Data,
    adamw,
    clipped_sum,
    language_model,
    mlp,
    momentum,
    residual_network,
    sgd,
    squared_error,
)


class Workload(NamedTuple):
    """A training step returns the next value of its first argument."""

    kind: str
    make: Callable[[Library, Data], Case]


WORKLOADS: dict[str, Workload] = {}


def workload(kind: str) -> Callable[[Any], Any]:
    def register(make: Any) -> Any:
        WORKLOADS[make.__name__.replace("_", "-")] = Workload(kind, make)
        return make

    return register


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


@workload("training")
def tall_tanh(xp: Library, data: Data) -> Case:
    return sgd(xp, squared_error(xp.tanh), *data.regression(10_000, 20, 48, 3))


@workload("training")
def wide_tanh(xp: Library, data: Data) -> Case:
    return sgd(xp, squared_error(xp.tanh), *data.regression(160, 512, 384, 384, 16))


@workload("training")
def resnet(xp: Library, data: Data) -> Case:
    return momentum(xp, *residual_network(xp, data, [16, 32, 32, 64, 64, 128], batch=48))


@workload("training")
def gpt(xp: Library, data: Data) -> Case:
    model = language_model(xp, data, 320, 192, batch=4, layers=4, vocabulary=10_000, gpt=True)
    return adamw(xp, *model)


@workload("training")
def gpt_long(xp: Library, data: Data) -> Case:
    model = language_model(xp, data, 192, data.scaled(3072), batch=1, vocabulary=10_000, gpt=True)
    return adamw(xp, *model)


@workload("training")
def ode(xp: Library, data: Data) -> Case:
    def loss(layers: Any, start: Any, end: Any, steps: Any) -> Any:
        def runge_kutta(y: Any, dt: Any) -> tuple[Any, None]:
            a = mlp(xp.tanh, layers, y)
            b = mlp(xp.tanh, layers, y + dt / 2 * a)
            c = mlp(xp.tanh, layers, y + dt / 2 * b)
            d = mlp(xp.tanh, layers, y + dt * c)
            return y + dt / 6 * (a + 2 * b + 2 * c + d), None

        return ((xp.scan(runge_kutta, start, steps)[0] - end) ** 2).mean()

    return adamw(xp, loss, *data.regression(4, 3, 24, 24, 3), np.full(300, 0.01, np.float32))


@workload("training")
def kalman(xp: Library, data: Data) -> Case:
    states, sensors = 6, 3
    eye, small_eye = (xp.array(np.eye(n, dtype=np.float32)) for n in (states, sensors))

    def loss(params: Any, mean: Any, readings: Any) -> Any:
        move, read, drift, noise = params

        def update(belief: Any, reading: Any) -> tuple[Any, None]:
            mean, spread, total = belief
            mean, spread = move @ mean, move @ spread @ move.T + eye * xp.exp(drift)
            surprise = reading - read @ mean
            expected = read @ spread @ read.T + small_eye * xp.exp(noise)
            gain = xp.solve(expected, read @ spread).T
            cost = surprise @ xp.solve(expected, surprise) + xp.slogdet(expected)[1]
            return (mean + gain @ surprise, spread - gain @ read @ spread, total + cost / 2), None

        return xp.scan(update, (mean, eye, mean.sum()), readings)[0][2] / len(readings)

    params = [0.5 * data.weight(states, states), data.weight(sensors, states)]
    params += [data.normal(n, deviation=0.1) for n in (states, sensors)]
    start = np.zeros(states, np.float32)
    return sgd(xp, loss, params, start, data.normal(data.scaled(400), sensors))


@workload("training")
def gp(xp: Library, data: Data) -> Case:
    points = data.scaled(1000, 1 / 2)
    eye = xp.array(np.eye(points, dtype=np.float32))

    def loss(params: Any, x: Any, y: Any) -> Any:
        reach, signal, noise = map(xp.exp, params)
        x = x / reach
        kernel = signal * xp.exp(-0.5 * ((x[:, None] - x) ** 2).sum(-1)) + noise * eye
        lower = xp.cholesky(kernel)
        white = xp.solve_lower(lower, y)
        return ((white * white).sum() / 2 + xp.log(lower.diagonal()).sum()) / points

    x = data.normal(points, 4)
    y = np.sin(x.sum(1, keepdims=True)) + data.normal(points, 1, deviation=0.3)
    params = [np.zeros(4, np.float32), np.zeros((), np.float32), np.full((), -1, np.float32)]
    return sgd(xp, loss, params, x, y)


@workload("training")
def sampler(xp: Library, data: Data) -> Case:
    def energy(w: Any, x: Any, y: Any) -> Any:
        logits = x @ w
        return (xp.softplus(logits) - y * logits).sum() + (w * w).sum() / 2

    def trajectory(state: Any, x: Any, y: Any, steps: Any) -> Any:
        def leapfrog(state: Any, dt: Any) -> tuple[Any, None]:
            w, speed = state
            w = w + dt / 2 * speed
            speed = speed - dt * xp.grad(energy)(w, x, y)
            return (w + dt / 2 * speed, speed), None

        return xp.scan(leapfrog, state, steps)[0]

    x = data.normal(data.scaled(400), 24)
    y = (x @ data.weight(24, 1)[:, 0] > data.normal(len(x))).astype(np.float32)
    state = data.normal(24, deviation=0.1), data.normal(24)
    return trajectory, (state, x, y, np.full(80, 0.01, np.float32))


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
