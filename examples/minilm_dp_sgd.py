"""Fine-tunes Hugging Face's MiniLM with DP-SGD, and hands the weights back to PyTorch.

Needs torch and transformers. The sentences are made up here; put your own in their place.
dp_sgd.py shows how to choose the noise for a privacy budget. The noise is not cryptographic.
"""

import itertools
import sys

import numpy as np
import torch
from tqdm import trange

import nabla as nb

MAX_NORM, NOISE, BATCH, BLOCK, RATE = 1.0, 0.8, 96, 32, 3e-4


def example_loss(model, inputs, label):
    logits = model(**{name: x[None] for name, x in inputs.items()}).logits
    return -nb.log_softmax(logits[0])[label]


@nb.compile
def add_clipped(total, model, inputs, labels, mask):
    clipped = nb.clipped_grad(example_loss, MAX_NORM, skip_nonfinite=True)
    return nb.tree_map(nb.add, total, nb.partition(clipped(model, inputs, labels, mask=mask))[0])


@nb.compile
def update(model, state, total):
    noisy = nb.tree_map(lambda g: g / BATCH, nb.add_noise(total, NOISE * MAX_NORM))
    return nb.nn.optim.adam_update(model, noisy, state, lr=RATE)


def fine_tune(module, inputs, labels, steps):
    model = nb.from_torch(module, **inputs).train()
    state, rng = nb.nn.optim.adam_init(model), np.random.default_rng()
    for _ in trange(steps, desc="DP-SGD"):
        chosen = np.flatnonzero(rng.random(len(labels)) < BATCH / len(labels))  # Poisson sampling
        total = nb.tree_map(nb.zeros_like, nb.partition(model)[0])
        for start in range(0, len(chosen), BLOCK):  # blocks of one size, so nothing traces again
            rows, mask = np.resize(chosen[start:], BLOCK), start + np.arange(BLOCK) < len(chosen)
            total = add_clipped(
                total, model, {k: x[rows] for k, x in inputs.items()}, labels[rows], mask
            )
        model, state = update(model, state, total)
    module.load_state_dict({name: torch.from_dlpack(x) for name, x in model.state_dict().items()})


if __name__ == "__main__":
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    module = AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
    module.bert.embeddings.requires_grad_(False)
    things = "food room film service book music staff trip hotel coffee show view".split()
    words = "awful great dull lovely poor superb terrible wonderful bad good nasty fine".split()
    rows = list(itertools.product(things, ["was", "is", "seemed", "was really"], range(len(words))))
    texts = [f"The {thing} {verb} {words[i]}." for thing, verb, i in rows]
    inputs = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    labels, held = torch.tensor([i % 2 for *_, i in rows]), 96  # the first two things are held out
    fine_tune(
        module, {k: x[held:] for k, x in inputs.items()}, labels[held:], int([*sys.argv, 20][1])
    )
    guesses = module(**{k: x[:held] for k, x in inputs.items()}).logits.argmax(1)
    print(f"held-out accuracy in PyTorch: {(guesses == labels[:held]).float().mean():.2f}")
