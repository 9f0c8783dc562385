"""Random sums and products of low-rank arrays keep their value when they are reordered."""

import math

import numpy as np
import pytest

from nabla import primitives as p
from nabla.interpreters.eval import eval_program
from nabla.interpreters.stage import stage
from nabla.ir import check_program
from nabla.passes import simplify
from nabla.passes.reorder import reorder, rewriter

SIZES = (1, 2, 3, 4, 6)


class Generator:
    """Each method whose name starts with `op_` takes a large array and makes another."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def axes(self, rank, chance=0.5):
        return tuple(a for a in range(rank) if self.rng.random() < chance)

    def array(self, *shape):
        return self.rng.normal(size=shape)

    def thin(self, shape, make=None):
        axes = self.axes(len(shape), 0.35)
        core = (make or self.array)(*(shape[a] for a in axes))
        return p.broadcast(np.asarray(core), shape=shape, axes=axes)

    def source(self, shape):
        rank, kind = len(shape), self.rng.random()
        if kind < 0.3:
            axis, count = int(self.rng.integers(rank)), self.pick((1, 2))
            index = self.rng.integers(shape[axis], size=(*shape[:axis], count))
            updates = self.array(*index.shape, *shape[axis + 1 :])
            return p.scatter(p.full(shape, 0, updates.dtype), index, updates, op="add")
        if kind < 0.4:
            return p.mul(self.thin(shape), self.thin(shape))
        sides, summed = self.rng.choice(3, rank, p=[0.4, 0.4, 0.2]), (rank,) * (kind < 0.7)
        left, right = (tuple(a for a in range(rank) if sides[a] != s) + summed for s in (0, 1))
        x, y = (self.array(*((*shape, 2)[k] for k in labels)) for labels in (left, right))
        return p.dot(x, y, labels=(left, right, tuple(range(rank))))

    def other(self, x):
        return self.pick([self.source, self.source, self.thin, lambda _: x])(x.shape)

    def op_transpose(self, x):
        return p.transpose(x, axes=tuple(map(int, self.rng.permutation(len(x.shape)))))

    def op_merge(self, x):
        a = int(self.rng.integers(len(x.shape)))
        return p.reshape(x, shape=(*x.shape[:a], math.prod(x.shape[a : a + 2]), *x.shape[a + 2 :]))

    def op_split(self, x):
        a = int(self.rng.integers(len(x.shape)))
        n = self.pick([n for n in SIZES if x.shape[a] % n == 0])
        return p.reshape(x, shape=(*x.shape[:a], n, x.shape[a] // n, *x.shape[a + 1 :]))

    def op_broadcast(self, x):
        a = int(self.rng.integers(len(x.shape) + 1))
        return p.unreduce(x, (*x.shape[:a], self.pick((1, 2)), *x.shape[a:]), (a,))

    def op_flip(self, x):
        return p.flip(x, axes=self.axes(len(x.shape)))

    def op_slice(self, x):
        a = int(self.rng.integers(len(x.shape)))
        start = int(self.rng.integers(x.shape[a]))
        return p.slice_axis(x, a, start, int(self.rng.integers(x.shape[a] - start)) + 1)

    def op_pad(self, x):
        start, after = (self.rng.choice(3, len(x.shape), p=[0.7, 0.2, 0.1]) for _ in range(2))
        shape = tuple(map(int, start + x.shape + after))
        return p.pad(x, start=tuple(map(int, start)), shape=shape, step=(1,) * len(shape))

    def op_concatenate(self, x):
        parts = self.pick([(x, self.other(x)), (self.other(x), x, self.other(x))])
        return p.concatenate(*parts, axis=int(self.rng.integers(len(x.shape))))

    def op_combine(self, x):
        return self.pick([p.add, p.add, p.sub, p.mul])(*[x, self.other(x)][:: self.pick((1, -1))])

    def op_shift_and_add(self, x):
        a, other = int(self.rng.integers(len(x.shape))), self.other(x)
        halves = p.concatenate(x, other, axis=a), self.op_flip(p.concatenate(other, x, axis=a))
        return self.pick([p.add, p.mul])(*halves)

    def op_scale(self, x):
        return self.pick([p.mul, p.div])(x, self.thin(x.shape))

    def op_negate(self, x):
        return p.neg(x)

    def op_square(self, x):
        return p.mul(x, x)

    def op_select(self, x):
        mask = self.thin(x.shape, lambda *shape: self.array(*shape) > 0)
        other = self.pick([self.other, self.op_scale, lambda x: p.like(x, 0)])(x)
        return p.select(mask, *[x, other][:: self.pick((1, -1))])

    def op_scatter(self, x):
        axis = int(self.rng.integers(len(x.shape)))
        index = self.rng.integers(x.shape[axis], size=(*x.shape[:axis], 2))
        return p.scatter(x, index, self.array(*index.shape, *x.shape[axis + 1 :]), op="add")

    def op_multiply_matrix(self, x):
        rank, a = len(x.shape), int(self.rng.integers(len(x.shape)))
        out = tuple(rank if k == a else k for k in range(rank))
        matrix = self.array(x.shape[a], x.shape[a])
        return p.dot(x, matrix, labels=(tuple(range(rank)), (a, rank), out))

    def reduction(self, x):
        every, kept, kind = (
            tuple(range(len(x.shape))),
            self.axes(len(x.shape), 0.4),
            self.rng.random(),
        )
        if kind < 0.6:
            y = p.mul(x, x) if kind < 0.3 else x
            return p.reduce_sum(y, axes=tuple(a for a in every if a not in kept))
        if kind < 0.8:
            return p.dot(x, self.other(x), labels=(every, every, kept[::-1]))
        summed = tuple(a for a in every if a not in kept)
        return p.dot(self.array(*(x.shape[a] for a in summed)), x, labels=(summed, every, kept))

    def __call__(self):
        operations = [getattr(self, name) for name in dir(self) if name.startswith("op_")]
        x = self.source(tuple(self.pick((3, 4, 6)) for _ in range(self.pick((2, 3, 3)))))
        results = []
        for _ in range(self.rng.integers(5)):
            x = self.pick(operations)(x) if math.prod(x.shape) < 2000 else x
            if self.rng.random() < 0.2:
                results.append(self.reduction(x))
        return [*results, self.reduction(x)]


def is_rewritten_correctly(seed, backend):
    program, args = stage(Generator(seed), [], "a random program")
    simple = simplify(program)
    reordered = reorder(simple, margin=math.inf)
    check_program(reordered)
    run = lambda *args: eval_program(reordered, args)
    if backend == "max":
        from nabla.backends.max import prepare

        run = prepare(reordered).load()
    for found, expected in zip(run(*args), eval_program(program, args), strict=True):
        tolerance = 1e-9 * (1 + np.abs(expected).max())
        np.testing.assert_allclose(
            found, expected, 0, tolerance, err_msg=f"seed {seed}", strict=True
        )
    return reordered is not simple


@pytest.mark.parametrize("backend", ["numpy", pytest.param("max", marks=pytest.mark.max)])
@pytest.mark.parametrize("first", range(0, 600, 200))
def test_reordering_keeps_the_answer(first, backend, monkeypatch):
    fall_back(monkeypatch, False)  # which would hide a wrong factored form
    assert sum(is_rewritten_correctly(seed, backend) for seed in range(first, first + 200)) > 80


@pytest.mark.parametrize("backend", ["numpy", pytest.param("max", marks=pytest.mark.max)])
def test_the_fallback_keeps_the_answer(backend, monkeypatch):
    fall_back(monkeypatch, True)
    assert sum(is_rewritten_correctly(seed, backend) for seed in range(150)) > 60


def fall_back(monkeypatch, always):
    combined = rewriter.combined
    monkeypatch.setattr(rewriter, "combined", lambda *args: p.like(combined(*args), not always))
