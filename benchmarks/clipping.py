"""`clipped_grad` beside Opacus's ghost clipping, and its memory beside an ordinary gradient's.

Run `python -m benchmarks --clipping [MODEL ...]`. Each model is written once, over `torch.nn` or
`nabla.nn`. Run as a module, this file is the process of one contender.
"""

import functools
import tracemalloc
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

import nabla as nb

from . import contender, libraries, runner
from .models import Case, Data
from .workloads import WORKLOADS, Workload

BOUND = 1.0  # under the norm of every example's gradient, so that the answers depend on the norms
Layers = Any  # torch.nn or nabla.nn


def _mlp(n: Layers, *widths: int) -> Any:
    layers = [x for a, b in zip(widths, widths[1:]) for x in (n.Linear(a, b), n.ReLU())]
    return n.Sequential(*layers[:-1])


def _cnn(n: Layers) -> Any:
    """The widths are those of Opacus's example for CIFAR-10."""

    class Mean(n.Module):
        def forward(self, x: Any) -> Any:
            return x.mean((1, 2) if n is nb.nn else (2, 3))

    widths = 3, 32, 64, 64, 128
    block = lambda a, b: n.Conv2d(a, b, 3, padding=1)
    layers = [
        x for a, b in zip(widths, widths[1:]) for x in (block(a, b), n.ReLU(), n.AvgPool2d(2))
    ]
    return n.Sequential(*layers[:-1], Mean(), n.Linear(128, 10))


def _transformer(n: Layers, width: int = 256, length: int = 32, heads: int = 4) -> Any:
    class Block(n.Module):
        def __init__(self) -> None:
            super().__init__()
            self.first, self.second = n.LayerNorm(width), n.LayerNorm(width)
            self.q, self.k, self.v, self.o = (n.Linear(width, width, bias=False) for _ in range(4))
            self.mlp = _mlp(n, width, 4 * width, width)

        def forward(self, x: Any) -> Any:
            y = self.first(x)
            split = lambda f: f(y).reshape((-1, length, heads, width // heads)).swapaxes(1, 2)
            q, k, v = map(split, (self.q, self.k, self.v))
            mixed = n.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self.o(mixed.swapaxes(1, 2).reshape(x.shape))
            return x + self.mlp(self.second(x))

    class Embedded(n.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tokens, self.places = n.Embedding(1000, width), n.Embedding(length, width)

        def forward(self, x: Any) -> Any:
            return self.tokens(x[..., 0]) + self.places(x[..., 1])

    return n.Sequential(Embedded(), Block(), Block(), n.LayerNorm(width), n.Linear(width, 1000))


def _lstm(n: Layers) -> Any:
    return n.Sequential(n.LSTM(128, 256), lambda out: out[0][:, -1], n.Linear(256, 10))


def _labelled(batch: int, *shape: int) -> Callable[[Data], Any]:
    return lambda d: (d.normal(d.scaled(batch), *shape), d.rng.integers(10, size=d.scaled(batch)))


def _text(data: Data) -> Any:
    tokens, targets = data.rng.integers(1000, size=(2, data.scaled(32), 32))
    return np.stack([tokens, np.indices(tokens.shape)[1]], -1), targets


MODELS: dict[str, tuple[Callable[[Layers], Any], Callable[[Data], Any]]] = {
    "mlp": (lambda n: _mlp(n, 784, 256, 10), _labelled(128, 784)),
    "wide-mlp": (lambda n: _mlp(n, 784, 512, 512, 10), _labelled(256, 784)),
    "transformer": (_transformer, _text),
    "cnn": (_cnn, _labelled(64, 32, 32, 3)),
    "lstm": (_lstm, _labelled(64, 32, 128)),
}
UNTIMED = "lstm"  # Opacus has to replace the layer with a Python loop


def _model(name: str, data: Data) -> tuple[Any, Any, Any]:
    nb.seed(0)
    build, draw = MODELS[name]
    return build(nb.nn), *draw(data)


def _loss(model: Any, x: Any, y: Any) -> Any:
    return nb.nn.functional.cross_entropy(model(x), y)


def _clipped(model: Any, x: Any, y: Any) -> list[Any]:
    total = nb.clipped_grad(lambda model, x, y: _loss(model, x[None], y[None]), BOUND)(model, x, y)
    return [g.squeeze() for _, g in sorted(total.state_dict().items())]


def _ghost(name: str, ours: Any, x: np.ndarray, y: np.ndarray) -> Case:
    """Opacus on the same weights, without the optimizer's step, which would add the noise."""
    import opacus
    import torch
    from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping

    warnings.filterwarnings("ignore", "Full backward hook")  # Opacus's own, on the first layer
    model = MODELS[name][0](torch.nn)
    views = {}  # from each parameter, or its gradient, to Nabla's layout
    for key, value in sorted(ours.state_dict().items()):
        is_table = isinstance(model.get_submodule(key.rpartition(".")[0]), torch.nn.Embedding)
        weight = model.get_parameter(key)
        views[weight] = {1: (0,), 2: (0, 1) if is_table else (1, 0), 4: (2, 3, 1, 0)}[weight.ndim]
        weight.data.permute(views[weight]).copy_(torch.from_dlpack(value.squeeze()))
    options = {"max_grad_norm": BOUND, "loss_reduction": "sum"}
    module = opacus.GradSampleModuleFastGradientClipping(model, **options)
    optimizer = opacus.optimizers.DPOptimizerFastGradientClipping(
        torch.optim.SGD(views, 0), noise_multiplier=0, expected_batch_size=len(x), **options
    )

    def clipped(x: Any, y: Any) -> list[Any]:
        optimizer.zero_grad(set_to_none=True)
        logits = module(x).flatten(0, -2)
        losses = torch.nn.functional.cross_entropy(logits, y.flatten(), reduction="none")
        DPTensorFastGradientClipping(
            module, optimizer, losses.reshape(len(x), -1).mean(1), "sum"
        ).backward()
        return [w.grad.permute(order) for w, order in views.items()]

    return clipped, (np.ascontiguousarray(x.transpose(0, 3, 1, 2)) if x.ndim == 4 else x, y)


def case(name: str, xp: libraries.Library, data: Data) -> Case:
    args = _model(name, data)
    return (_clipped, args) if xp.array is nb.asarray else _ghost(name, *args)


def _peak_mb(name: str, scale: float, clips: bool) -> float:
    """The arrays of a call in the steady state: those kept between calls, and the most it adds."""
    from nabla.backends.max import target
    from nabla.backends.max.cpu import encoding

    args = nb.tree_map(nb.asarray, _model(name, Data(scale)))
    compiled = nb.compile(_clipped if clips else nb.grad(_loss), backend="max")
    nb.compile(nb.negative, backend="max")(1.0)  # loads MAX, which tracemalloc would slow down
    tracemalloc.start()
    try:
        compiled(*args)
        arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        kept = sum(x.size for x in tracemalloc.take_snapshot().filter_traces([arrays]).traces)
        kept -= target.threads() * encoding.THREAD_BYTES  # which any function has
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        compiled(*args)
        return (kept + tracemalloc.get_traced_memory()[1] - before) / 2**20
    finally:
        tracemalloc.stop()


def measure(name: str, scale: float, rounds: int, seconds: float) -> dict[str, Any]:
    names = [] if name == UNTIMED else ["torch", "default"]
    results = runner.measure(f"clipped-{name}", names, scale, rounds, seconds, __name__)
    # A process for each, since compiled functions share their scratch memory.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        peaks = [*pool.map(_peak_mb, [name] * 2, [scale] * 2, [True, False])]
    return {"contenders": results, "clipped_mb": peaks[0], "gradient_mb": peaks[1]}


if __name__ == "__main__":
    for name in MODELS:
        WORKLOADS[f"clipped-{name}"] = Workload("per-example", functools.partial(case, name))
    contender.serve()
