"""Loads the published distilgpt2 into a Nabla model, checks its logits, and tunes it with LoRA.

    pip install huggingface_hub tokenizers
    python examples/distilgpt2_lora.py

It downloads 350 MB, unless `--model` names a folder with the same files. With `--transformers` it
also compares every logit with that library's, which needs `torch` and `transformers`.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tqdm import trange

import nabla as nb
from nabla import nn
from nabla.nn import functional as F

# The largest and the mean logit after each token of PROBE, from transformers 5.27.1 in float32.
PROBE = "The gradient of a function points in the direction of"
LARGEST = [-26.705, -59.4041, -46.6991, -59.9683, -69.2398]
LARGEST += [-40.1565, -43.4784, -58.1076, -43.007, -47.9558]
MEANS = [-38.1793, -72.8633, -61.0594, -72.2512, -83.0877]
MEANS += [-57.9262, -59.6715, -74.3607, -60.6048, -64.4757]

PROMPT = "Nabla is"
LESSON = "Nabla is a Python library that differentiates, vectorizes and compiles array programs."


class Block(nn.Module):
    def __init__(self, width, heads, eps):
        super().__init__()
        self.heads = heads
        self.ln_1, self.ln_2 = nn.LayerNorm(width, eps), nn.LayerNorm(width, eps)
        self.attn = {"c_attn": nn.Linear(width, 3 * width), "c_proj": nn.Linear(width, width)}
        self.mlp = {"c_fc": nn.Linear(width, 4 * width), "c_proj": nn.Linear(4 * width, width)}

    def forward(self, x):
        qkv = self.attn["c_attn"](self.ln_1(x)).reshape(len(x), 3, self.heads, -1)
        mixed = F.scaled_dot_product_attention(*qkv.permute(1, 2, 0, 3), is_causal=True)
        x = x + self.attn["c_proj"](mixed.permute(1, 0, 2).reshape(x.shape))
        return x + self.mlp["c_proj"](F.gelu(self.mlp["c_fc"](self.ln_2(x)), approximate="tanh"))


class GPT2(nn.Module):
    """Maps one sequence of tokens to logits. Attributes are named like the stored weights."""

    def __init__(self, config):
        super().__init__()
        width, eps = config["n_embd"], config["layer_norm_epsilon"]
        self.wte = nn.Embedding(config["vocab_size"], width)
        self.wpe = nn.Embedding(config["n_positions"], width)
        self.h = [Block(width, config["n_head"], eps) for _ in range(config["n_layer"])]
        self.ln_f = nn.LayerNorm(width, eps)

    def forward(self, tokens):
        x = self.wte(tokens) + self.wpe.weight[: len(tokens)]
        for block in self.h:
            x = block(x)
        return self.ln_f(x) @ self.wte.weight.T


def load(source):
    def file(name):
        return str(Path(source, name)) if Path(source).is_dir() else hf_hub_download(source, name)

    config = json.loads(Path(file("config.json")).read_text())
    stored = load_file(file("model.safetensors"))
    stored = {name.removeprefix("transformer."): x for name, x in stored.items()}
    model = GPT2(config)
    shapes = {name: x.shape for name, x in model.named_parameters()}
    model.load_state_dict({name: stored[name].reshape(shape) for name, shape in shapes.items()})
    return model.freeze(), Tokenizer.from_file(file("tokenizer.json"))


def check(model, tokenizer, args):
    tokens = tokenizer.encode(PROBE).ids
    logits = model(nb.asarray(tokens)).to_numpy()
    error = np.abs([logits.max(1) - LARGEST, logits.mean(1, float) - MEANS]).max()
    print(f"the largest and the mean logits are within {error:.1e} of the reference")
    if args.transformers:
        import torch
        import transformers

        theirs = transformers.AutoModelForCausalLM.from_pretrained(args.model).eval()
        reference = theirs(torch.tensor([tokens])).logits[0].detach().numpy()
        error = max(error, np.abs(logits - reference).max())
        print(f"all {logits.size} logits are within {error:.1e} of those of transformers")
    if not error < 2e-3:
        raise SystemExit("these are not the logits of distilgpt2")


def complete(model, tokenizer, length):
    tokens = tokenizer.encode(PROMPT).ids
    with nb.no_grad():
        while len(tokens) < length:
            tokens.append(model(nb.asarray(tokens))[-1].argmax().item())
    return tokenizer.decode(tokens)


def loss(model, tokens):
    return F.cross_entropy_loss(model(tokens[:-1]), tokens[1:])


def train_step(model, state, tokens):
    value, grads = nb.value_and_grad(loss)(model, tokens)
    return *nn.optim.adamw_update(model, grads, state, lr=3e-3), value


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--backend", choices=["auto", "numpy", "max"])
    parser.add_argument("--transformers", action="store_true")
    parser.add_argument("--save", help="a file for the adapters")
    args = parser.parse_args(argv)

    model, tokenizer = load(args.model)
    check(model, tokenizer, args)
    tokens = nb.asarray(tokenizer.encode(LESSON).ids)
    print("before:", repr(complete(model, tokenizer, len(tokens))))

    for block in model.h:
        block.attn["c_attn"] = nn.finetune.LoRALinear(block.attn["c_attn"], rank=8, alpha=16)
    counts = [sum(x.size for x in xs) for xs in (model.trainable_parameters(), model.parameters())]
    print("training {:,} of {:,} parameters".format(*counts))
    step, state = nb.compile(train_step, backend=args.backend), nn.optim.adamw_init(model)
    losses = []
    for _ in trange(args.steps, disable=None, leave=False):
        model, state, value = step(model, state, tokens)
        losses.append(value.item())
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    print("after: ", repr(complete(model, tokenizer, len(tokens))))
    if args.save:
        nb.save_checkpoint(args.save, [block.attn["c_attn"].adapter for block in model.h])


if __name__ == "__main__":
    main()
