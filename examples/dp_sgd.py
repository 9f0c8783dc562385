"""Differentially private SGD on scikit-learn's handwritten digits.

    pip install dp-accounting scikit-learn
    python examples/dp_sgd.py --epsilon 4

The accountant's bound holds for Poisson sampling, where each example joins each batch
independently, so a batch has a random size. That size is a dynamic one, so nothing traces again.

The random numbers are not cryptographic, which a real release of a model would need.
"""

import argparse

import dp_accounting
import numpy as np
from sklearn.datasets import load_digits

import nabla as nb

HIDDEN, TRAINING_SIZE, EXPECTED_BATCH = 128, 1500, 250
MAX_NORM, LEARNING_RATE, DELTA = 1.0, 1.0, 1e-5
SAMPLING_RATE = EXPECTED_BATCH / TRAINING_SIZE


def logits(params, x):
    return nb.relu(x @ params["w1"] + params["b1"]) @ params["w2"] + params["b2"]


def example_loss(params, x, label):
    return -nb.log_softmax(logits(params, x))[label]


@nb.compile(dynamic_dims={"x": {0: "batch"}, "labels": {0: "batch"}})
def step(params, x, labels, noise_multiplier, key):
    gradient = nb.private_grad(example_loss, MAX_NORM, noise_multiplier, EXPECTED_BATCH)
    grads = gradient(params, x, labels, key=key)
    return nb.tree_map(lambda p, g: p - LEARNING_RATE * g, params, grads)


def privacy_event(noise_multiplier, steps):
    noise = dp_accounting.GaussianDpEvent(noise_multiplier)
    sampled = dp_accounting.PoissonSampledDpEvent(SAMPLING_RATE, noise)
    return dp_accounting.SelfComposedDpEvent(sampled, steps)


def accountant():
    return dp_accounting.rdp.RdpAccountant(orders=range(2, 65))


def train(epsilon, steps, seed):
    """Gives the accuracy on held-out digits, the epsilon that was spent, and the noise."""
    images, labels = load_digits(return_X_y=True)
    images = (images / 8 - 0.6).astype(np.float32)  # constants, since statistics would leak
    noise_multiplier = dp_accounting.calibrate_dp_mechanism(
        accountant, lambda noise: privacy_event(noise, steps), epsilon, DELTA
    )
    rng = np.random.default_rng(seed)
    start, noise = nb.random.split(nb.random.key(int(rng.integers(2**63))))
    first, second = nb.random.split(start)
    params = {
        "w1": nb.random.normal(first, (64, HIDDEN)) / 8,
        "b1": nb.zeros((HIDDEN,)),
        "w2": nb.random.normal(second, (HIDDEN, 10)) / HIDDEN,
        "b2": nb.zeros((10,)),
    }
    for i in range(steps):
        rows = np.flatnonzero(rng.random(TRAINING_SIZE) < SAMPLING_RATE)
        key = None if seed is None else nb.random.fold_in(noise, i)  # None asks the system
        params = step(params, images[rows], labels[rows], noise_multiplier, key)
    guesses = np.asarray(logits(params, nb.asarray(images[TRAINING_SIZE:]))).argmax(1)
    spent = accountant().compose(privacy_event(noise_multiplier, steps)).get_epsilon(DELTA)
    return np.mean(guesses == labels[TRAINING_SIZE:]), spent, noise_multiplier


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Differentially private SGD on digits.")
    parser.add_argument("--epsilon", type=float, default=4.0, help="the privacy budget")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--seed", type=int, help="for repeatable runs; a known seed is no privacy")
    options = parser.parse_args()
    if not (options.epsilon > 0 and options.steps > 0):
        parser.error("--epsilon and --steps must be positive")
    accuracy, spent, noise = train(options.epsilon, options.steps, options.seed)
    print(f"accuracy {accuracy:.3f} at epsilon {spent:.2f}, delta {DELTA}, noise {noise:.2f}")
