"""A small language model that learns sums such as "27+5=32.", with a whole training recipe.

    python examples/language_model.py --checkpoint sums.safetensors --bfloat16

It has padded batches, no decay on biases and norms, warm-up, accumulation, an average of the
weights, and resuming. With --bfloat16 the model computes in 16 bits, from float32 master weights.
"""

import argparse
import os

import numpy as np
from tqdm import trange

import nabla as nb
from nabla import nn, optax
from nabla.nn import functional as F

LETTERS, LENGTH, PAD, BATCH, WIDTH, ACCUMULATE = "_0123456789+=.", 10, 0, 32, 64, 2


class Model(nn.Module):
    def __init__(self):
        self.embed = nn.Embedding(len(LETTERS), WIDTH, padding_idx=PAD)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        self.blocks = [nn.TransformerEncoderLayer(WIDTH, 4, 128, dropout=0.0) for _ in range(2)]
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, len(LETTERS), flat_bias=True)

    def forward(self, tokens):
        x = self.embed(tokens) + self.positions.weight[: tokens.shape[-1]]
        for block in self.blocks:
            x = block(x, is_causal=True)
        return self.head(self.norm(x))


def batch(seed):
    lines = [
        f"{a}+{b}={a + b}." for a, b in np.random.default_rng(seed).integers(0, 30, (BATCH, 2))
    ]
    return np.array([[LETTERS.index(c) for c in line.ljust(LENGTH, "_")] for line in lines])


def loss(model, tokens, dtype="float32"):
    model = nb.tree_map(lambda p: p.astype(dtype), model)  # the gradients come back as float32
    logits = model(tokens[:, :-1]).astype("float32")
    return F.cross_entropy(logits, tokens[:, 1:], ignore_index=PAD)


def decays(model):
    return {name: name.endswith("weight") and p.ndim > 1 for name, p in model.named_parameters()}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--stop", type=int, help="stop early, as an interruption would")
    parser.add_argument("--backend", choices=["auto", "numpy", "max"])
    parser.add_argument("--checkpoint", help="a file to save to, and to resume from if it exists")
    parser.add_argument("--bfloat16", action="store_true")
    args = parser.parse_args(argv)

    updates = args.steps // ACCUMULATE
    rate = optax.warmup_cosine_decay_schedule(0.0, 5e-3, updates // 10, updates)
    adamw = optax.adamw(rate, weight_decay=0.1, mask=decays)
    optimizer = optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1.0), adamw), ACCUMULATE)
    average, dtype = optax.ema(0.95), "bfloat16" if args.bfloat16 else "float32"

    @nb.compile(backend=args.backend)
    def step(model, state, history, tokens):
        value, grads = nb.value_and_grad(loss)(model, tokens, dtype)
        change, state = optimizer.update(grads, state, model)
        model = optax.apply_updates(model, change)
        smooth, history = average.update(model, history)
        return (model, state, history), smooth, value

    model = smooth = Model()
    run, done = (model, optimizer.init(model), average.init(model)), 0
    if args.checkpoint and os.path.exists(args.checkpoint):
        run, smooth, done = nb.load_checkpoint(args.checkpoint, (run, smooth, done))
    last = min(args.stop or args.steps, args.steps)
    for i in (bar := trange(done + 1, last + 1, disable=None, leave=False)):
        run, smooth, value = step(*run, batch(i))
        bar.set_postfix(loss=f"{value:.3f}", refresh=False)
        if args.checkpoint and (i % 100 == 0 or i == last):
            nb.save_checkpoint(args.checkpoint, (run, smooth, i))

    final = loss(smooth, batch(0)).item()
    print(f"loss of the averaged model on a fresh batch: {final:.3f}; traces: {step.stats.misses}")
    return final, step.stats


if __name__ == "__main__":
    nb.seed(0)
    main()
