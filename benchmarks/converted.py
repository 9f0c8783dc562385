"""A compiled training step of a model from `from_torch`, beside the same model written in Nabla.

Run `python -m benchmarks.converted [MODEL ...]`, with PyTorch installed. It is quoted in
docs/from-torch.md. The two take turns, and each figure is the median of its rounds.
"""

import sys
import time

import numpy as np
import torch

import nabla as nb
from nabla import nn

T = torch.nn


class First(T.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0]


def mlp():
    build = lambda n: n.Sequential(
        n.Linear(256, 512), n.ReLU(), n.Linear(512, 512), n.ReLU(), n.Linear(512, 10)
    )
    return build(T), build(nn), (128, 256)


def transformer():
    options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
    theirs = T.Sequential(*(T.TransformerEncoderLayer(128, 4, 512, **options) for _ in range(2)))
    ours = nn.Sequential(*(nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0) for _ in range(2)))
    return theirs, ours, (16, 64, 128)


def cnn():
    def build(n, norm):
        block = lambda a, b: [n.Conv2d(a, b, 3, padding=1), norm(b), n.ReLU(), n.MaxPool2d(2)]
        return n.Sequential(*block(3, 32), *block(32, 64), *block(64, 64))

    return build(T, T.BatchNorm2d), build(nn, nn.BatchNorm), (16, 3, 32, 32)


def lstm():
    ours = nn.Sequential(nn.LSTM(64, 128), lambda out: out[0])
    return First(T.LSTM(64, 128, batch_first=True)), ours, (32, 32, 64)


def stepper(model, x):
    def loss(model, x):
        y, model = model.apply(x)
        return (y * y).mean(), model

    @nb.compile(backend="max")
    def step(model, state, x):
        grads, model = nb.grad(loss, has_aux=True)(model, x)
        return nn.optim.adamw_update(model, grads, state, lr=1e-4)

    carry = step(model, nn.optim.adamw_init(model), x)
    step.wait()

    def seconds(count=3):
        nonlocal carry
        start = time.perf_counter()
        for _ in range(count):
            carry = step(*carry, x)
        return (time.perf_counter() - start) / count

    return seconds


if __name__ == "__main__":
    models = {"MLP": mlp, "Transformer": transformer, "CNN": cnn, "LSTM": lstm}
    print("| Model | Written in Nabla, ms | Converted, ms | Ratio |\n|---|---|---|---|")
    for name in sys.argv[1:] or models:
        theirs, ours, shape = models[name]()
        x = torch.randn(shape)
        last = x.permute(0, 2, 3, 1) if x.ndim == 4 else x  # Nabla's channels come last
        pair = stepper(ours, nb.asarray(last)), stepper(nb.from_torch(theirs, x), nb.asarray(x))
        times = 1e3 * np.array([[seconds() for seconds in pair] for _ in range(40)])
        (native, converted), ratio = np.median(times, 0), np.median(times[:, 1] / times[:, 0])
        print(f"| {name} | {native:.1f} | {converted:.1f} | {ratio:.2f} |", flush=True)
