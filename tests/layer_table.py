"""Small models of each kind of layer, and their curvature as dense matrices.

A model is written over `layer(name, x)`, which multiplies by a weight. The dense side puts a tap
on each product, so that it has every layer's inputs and cotangents with no help from the IR.
"""

import functools
import tracemalloc
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.special

import nabla as nb

COUNT, CLASSES = 7, 3


class Plain:
    """The layers as a user writes them."""

    scan = staticmethod(nb.scan)

    def __init__(self, params):
        self.params = params

    def __call__(self, name, x):
        return x @ self.params[name]

    def convolve(self, name, x):
        return nb.conv2d(x, self.params[name])

    def embed(self, name, tokens):
        return self.params[name][tokens]

    def unembed(self, name, x):
        return x @ self.params[name].T


class Tapped(Plain):
    """The same with matrix products and Python loops alone."""

    def __init__(self, params, taps=None):
        self.params, self.taps, self.uses = params, taps, []

    def product(self, name, x, w):
        y = x @ w
        self.uses.append((name, x, y))
        return y if self.taps is None else y + self.taps[len(self.uses) - 1]

    def __call__(self, name, x):
        return self.product(name, x, self.params[name])

    def convolve(self, name, x):
        w, n = self.params[name], len(x) - 1
        patches = nb.concatenate([x[i : i + n, j : j + n] for i in (0, 1) for j in (0, 1)], -1)
        return self.product(name, patches, w.reshape((-1, w.shape[-1])))

    def embed(self, name, tokens):
        return self(name, nb.asarray(np.eye(len(self.params[name]))[tokens]))

    def unembed(self, name, x):
        return self.product(name + ".T", x, self.params[name].T)

    @staticmethod
    def scan(step, carry, xs):
        for x in xs:
            carry, _ = step(carry, x)
        return carry, None


def dense(layer, x):
    return layer("out", nb.tanh(layer("w", x) + layer.params["b"]))


def convolutional(layer, x):
    x = nb.tanh(layer.convolve("first", x) + layer.params["b"])
    return layer("out", nb.tanh(layer.convolve("second", x)).mean((0, 1)))


def recurrent(layer, xs):
    step = lambda h, x: (nb.tanh(layer("ih", x) + layer("hh", h) + layer.params["b"]), None)
    return layer("out", layer.scan(step, nb.ones(4, "float64"), xs)[0])


def attention(layer, x):
    q, k, v = (layer(name, x * layer.params["gain"]) for name in "qkv")
    return layer("out", (nb.softmax(q @ k.T, axis=-1) @ v).mean(0))


def tied(layer, tokens):
    x = nb.tanh(layer("w", layer.embed("table", tokens)))
    return layer.unembed("table", nb.tanh(layer("w", x)).mean(0))


SHAPES = {
    dense: ((5,), {"w": (5, 4), "b": (4,), "out": (4, 3)}),
    convolutional: (
        (4, 4, 2),
        {"first": (2, 2, 2, 3), "b": (3,), "second": (2, 2, 3, 2), "out": (2, 3)},
    ),
    recurrent: ((3, 2), {"ih": (2, 4), "hh": (4, 4), "b": (4,), "out": (4, 3)}),
    attention: ((3, 4), {"gain": (4,), "q": (4, 2), "k": (4, 2), "v": (4, 2), "out": (2, 3)}),
    tied: ((4,), {"table": (3, 2), "w": (2, 2)}),
}


def cross_entropy(logits, x, y):
    return nb.logsumexp(logits) - logits[y]


class Case(NamedTuple):
    network: object
    params: dict
    x: np.ndarray
    y: np.ndarray
    jacobians: np.ndarray  # by example, class and parameter
    slopes: np.ndarray  # of each example's loss in its logits
    hessians: np.ndarray

    def model(self, params, x, y=None):
        return self.network(Plain(params), x)

    def loss(self, params, x, y):
        return cross_entropy(self.model(params, x), x, y)

    @property
    def gradients(self):
        return np.einsum("nc,ncp->np", self.slopes, self.jacobians)

    @property
    def gauss_newton(self):
        return np.einsum("ncp,ncd,ndq->pq", self.jacobians, self.hessians, self.jacobians)

    def batches(self, *arrays):
        return nb.Batches.split(*(arrays or (self.x, self.y)), size=4, progress=False)

    def kronecker(self, middle):
        """K-FAC as a dense matrix, with these matrices in place of the loss's Hessians."""
        inputs, outputs = {}, {}
        for x, hessian in zip(self.x, middle):
            self.network(layer := Tapped(self.params), x)
            tapped = lambda taps, x=x: self.network(Tapped(self.params, taps), x)
            slopes = nb.jacrev(tapped)([nb.zeros_like(y) for _, _, y in layer.uses])
            for (name, a, y), g in zip(layer.uses, slopes):
                g = np.asarray(g).reshape(CLASSES, -1, y.shape[-1])
                inputs.setdefault(name, []).extend(np.asarray(a).reshape(-1, a.shape[-1]))
                outputs[name] = outputs.get(name, 0) + np.einsum("cti,cd,dtj->ij", g, hessian, g)
        moments = {name: np.array(a).T @ np.array(a) / len(a) for name, a in inputs.items()}
        exact, blocks, start = self._replace(hessians=middle).gauss_newton, [], 0
        for name, w in self.params.items():
            block = exact[start : start + w.size, start : start + w.size]
            if name in moments:
                block = np.kron(moments[name], outputs[name])
            if name + ".T" in moments:
                both = block + np.kron(outputs[name + ".T"], moments[name + ".T"])
                both = both.reshape(w.shape * 2)
                block = np.kron(np.einsum("ijkj", both), np.einsum("ijil", both))
                block /= np.einsum("ijij", both)
            blocks.append(block)
            start += w.size
        return scipy.linalg.block_diag(*blocks)


@functools.cache
def case_of(network):
    rng, (shape, shapes) = np.random.default_rng(0), SHAPES[network]
    params = {name: nb.asarray(0.7 * rng.normal(size=s)) for name, s in shapes.items()}
    x = rng.integers(0, 3, (COUNT, *shape)) if network is tied else rng.normal(size=(COUNT, *shape))
    y, (vector, unravel) = rng.integers(0, CLASSES, COUNT), nb.ravel(params)
    logits = lambda v: nb.stack([network(Tapped(unravel(v)), example) for example in x])
    chances = scipy.special.softmax(np.asarray(logits(vector)), 1)
    hessians = np.array([np.diag(p) - np.outer(p, p) for p in chances])
    jacobians = np.asarray(nb.jacfwd(logits)(vector))
    return Case(network, params, x, y, jacobians, chances - np.eye(CLASSES)[y], hessians)


def flat(tree):
    return np.asarray(nb.ravel(tree)[0])


def matrix_of(product, like):
    vector, unravel = nb.ravel(like)
    column = lambda v: nb.ravel(product(unravel(v)))[0]
    return np.asarray(nb.vmap(column)(np.eye(vector.size, dtype=vector.dtype))).T


def peak_of(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def close(found, expected, tolerance=1e-9):
    assert np.shape(found) == np.shape(expected)
    scale = np.abs(np.asarray(expected)).max(initial=0)
    np.testing.assert_allclose(np.asarray(found), expected, tolerance, tolerance * scale)
