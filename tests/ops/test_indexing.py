"""Indexing and einsum: seeded fuzzing against NumPy, and what NumPy has no answer for."""

import random

import numpy as np
import pytest
from array_table import updated

import nabla as nb
import nabla.numpy as xp


def random_key(rng, shape):
    def item(axis):
        n, numbers = (
            shape[min(axis, len(shape) - 1)] if shape else 1,
            np.random.default_rng(rng.getrandbits(32)),
        )
        bound = lambda: rng.choice([None, rng.randint(-n - 2, n + 2)])
        return rng.choice([
            lambda: rng.randint(-n - 1, n),
            lambda: slice(bound(), bound(), rng.choice([None, 1, 2, 3, -1, -2])),
            lambda: slice(None),
            lambda: rng.choice([None, None, ..., ..., True, False, 1.5, "a", []]),
            lambda: numbers.integers(-n, max(n, 1), rng.choice([(), 2, 2, (2, 1), 1, 3])),
            lambda: numbers.random(shape[axis : axis + rng.randint(1, 2)]) < 0.6,
        ])()  # fmt: skip

    return tuple(item(axis) for axis in range(rng.randint(0, len(shape) + 1)))


def with_traced_arrays(f, key, kinds):
    """f(x, key) compiled, with the arrays of these kinds as arguments."""
    arrays = {
        k: v for k, v in enumerate(key) if isinstance(v, np.ndarray) and v.dtype.kind in kinds
    }
    inner = lambda x, given: f(x, tuple(given.get(k, v) for k, v in enumerate(key)))
    return lambda x, _: nb.compile(inner, fullgraph=True)(x, nb.tree_map(nb.asarray, arrays))


@pytest.mark.parametrize("seed", range(4))
def test_random_keys(seed):
    rng, valid = random.Random(seed), 0
    for _ in range(300):
        shape = tuple(rng.choice([1, 2, 3, 3, 4, 4, 5, 0]) for _ in range(rng.randint(0, 4)))
        x, key = np.arange(np.prod(shape), dtype=float).reshape(shape), random_key(rng, shape)
        x, read = np.asarray(x), lambda x, key: x[key]
        try:
            expected = x[key]
        except IndexError:
            for f in (read, with_traced_arrays(read, key, "i")):
                with pytest.raises(IndexError, match="indexing"):
                    f(nb.asarray(x), key)
            continue
        valid += 1
        op = rng.choice(["set", "set", "add", "multiply", "min", "max"])
        new = np.arange(expected.size, dtype=float).reshape(expected.shape) - 2
        new = rng.choice([new, new, 7.0])
        write = lambda x, key, new=new, op=op: updated(x, key, new, op)
        pickers = sum(type(k) in (np.ndarray, list, bool, np.bool_) for k in key)
        for f, kinds in [(read, "i"), (write, "ib" if pickers == 1 else "i")]:
            for g in (f, with_traced_arrays(f, key, kinds)):
                try:
                    actual = g(nb.asarray(x), key).to_numpy()
                except IndexError:  # NumPy overlooks an index out of range if nothing is picked
                    assert expected.size == 0
                    continue
                np.testing.assert_array_equal(actual, f(x, key), f"{shape} {key} {op}", strict=True)
    assert valid > 100


def test_random_einsums():
    rng, numbers, valid = random.Random(0), np.random.default_rng(0), 0
    for _ in range(1200):
        sizes = {k: rng.choice([1, 2, 3, 3, 0]) for k in "abcD"}
        terms, operands = [], []
        for _ in range(rng.randint(1, 5)):
            labels = rng.choices("abcD", k=rng.randint(0, 3))
            shape = [sizes[k] if rng.random() < 0.95 else rng.randint(1, 3) for k in labels]
            if rng.random() < 0.3:
                labels.insert(at := rng.randint(0, len(labels)), "...")
                shape[at:at] = rng.choice([[], [2], [1], [3, 2]])
            terms.append("".join(labels) + (rng.choice("a.1> ") if rng.random() < 0.02 else ""))
            operands.append(numbers.normal(size=shape))
        output = "".join(rng.sample([*"abcD", "..."], rng.randint(0, 3)))
        text = ",".join(terms) + rng.choice(["", f"->{output}", f"->...{output[:1]}"])
        try:
            actual = xp.einsum(text, *map(np.asarray, operands))
        except ValueError as error:
            assert str(error).startswith("einsum: ")
            with pytest.raises(ValueError):
                np.einsum(text, *operands)
            continue
        valid += 1
        np.testing.assert_allclose(actual, np.einsum(text, *operands), 1e-9, 1e-9, err_msg=text)
    assert valid > 400


def test_einsum_orders_its_products_and_bounds_their_number():
    a = xp.ones((30, 30))
    program = nb.trace(lambda a, v: xp.einsum("ij,jk,k", a, a, v), a, a[0])
    assert all(len(v.type.shape) == 1 for e in program.equations for v in e.outputs)
    chain = [x for k in range(128) for x in (xp.eye(2), [k, k + 1])]
    assert xp.einsum(*chain, [0, 128]).tolist() == [[1, 0], [0, 1]]
    with pytest.raises(ValueError, match="1 to 128 operands"):
        xp.einsum(*chain, a, [0, 1])


@pytest.mark.parametrize("wrapper", [lambda f: f, nb.compile], ids=["eager", "compiled"])
def test_indices_out_of_range(wrapper):
    x, i = xp.arange(3.0), xp.asarray([1, 5, -1, -4])
    for f in [
        lambda i: x[i],
        lambda i: x.at[i].add(1),
        lambda i: xp.take_along_axis(x, i),
        lambda i: x[i.astype("uint64")[2:3]],
    ]:
        with pytest.raises(IndexError, match="is out of range for axis 0 of size 3"):
            wrapper(f)(i)
    for f, expected in [
        (lambda i: x.at[i].get(mode="clip"), [1, 2, 2, 0]),
        (lambda i: x.at[i].get(fill_value=9), [1, 9, 2, 9]),
        (lambda i: x[:0].at[i].get(fill_value=9), [9] * 4),
        (lambda i: xp.take_along_axis(x, i, fill_value=9), [1, 9, 2, 9]),
        (lambda i: x.at[i].set(7, mode="drop"), [0, 7, 7]),
        (lambda i: x.at[i].add(1, mode="clip"), [1, 2, 4]),
        (lambda i: x.at[8].set(1, mode="drop"), [0, 1, 2]),
        (lambda i: xp.segment_sum(i, i, 3, mode="drop"), [0, 1, 0]),
        (lambda i: xp.nonzero(i > 0, size=3, fill_value=-1)[0], [0, 1, -1]),
        (lambda i: xp.bincount(abs(i), length=5), [0, 2, 0, 0, 1]),
        (lambda i: xp.repeat(x, abs(i[:3]), total_repeat_length=8), [0, 1, 1, 1, 1, 1, 2, 2]),
    ]:
        assert wrapper(f)(i).tolist() == expected


def test_assignment_changes_one_handle():
    def zero_negatives(x, values):
        y = x.copy()
        y[y < 0] = values
        return x, y

    x = xp.asarray([-1.0, 2.0, -3.0])
    for f in (zero_negatives, nb.compile(zero_negatives, fullgraph=True)):
        assert [v.tolist() for v in f(x, xp.asarray([7.0, 8.0]))] == [[-1, 2, -3], [7, 2, 8]]
        with pytest.raises(ValueError):
            f(x, xp.ones(3))
    xp.put_along_axis(x, xp.asarray([2, 0]), xp.asarray([5, 6]), 0)
    assert x.tolist() == [6, 2, 5]


def test_a_captured_mask_can_be_read_through_and_changed():
    mask = xp.asarray([True, False, True])
    f = nb.compile(lambda x: x[mask], fullgraph=True)
    assert f(xp.arange(3)).tolist() == [0, 2]
    mask[1] = True
    assert f(xp.arange(3)).tolist() == [0, 1, 2]


def test_repeated_indices_in_gradients():
    assert nb.grad(lambda x: x[[1, 1, 2]].sum())(xp.ones(3)).tolist() == [0, 2, 1]
    assert nb.grad(lambda v: xp.zeros(2).at[[0, 0]].set(v).sum())(xp.ones(2)).tolist() == [0, 1]
    u = [[1, 2, 3], [10, 20, 30]]
    out = nb.vmap(lambda a: a.at[[0, 0]].add(u), 2, 2)(xp.zeros((2, 3, 4)))
    assert out[:, :, 3].tolist() == [[11, 22, 33], [0, 0, 0]]


def test_a_number_as_an_index_does_not_retrace():
    f = nb.compile(
        lambda x, i: (
            x[i]
            + x.at[i, 0].set(9)[i - 1]
            + xp.roll(x, i, 0)[0]
            + nb.slice_tensor(x, (i, 0), (1, 2))[0]
        )
    )
    x = xp.arange(8.0).reshape(4, 2)
    for i in (0, 1, 3, -2):
        assert f(x, i).tolist() == f.__wrapped__(x, i).tolist()
    assert f.stats.misses == 1
    with pytest.raises(IndexError, match="index 4"):
        f(x, 4)


def test_symbolic_sizes_stay_symbolic():
    def f(x):
        parts = [x[1:], x[:-1], x[::-1], x[2], x[-1], x[:, [1, 0]], x.at[0].set(1), x.var(0)]
        parts += [xp.softmax(x, 0), xp.tile(x, 2), xp.pad(x, 1, "edge"), x.reshape(-1), x.mean()]
        parts += [xp.arange(x.shape[0]), xp.tril(x @ x.T), xp.einsum("bi,bj,bk", x, x, x)]
        return [*parts, x.at[x > 2].set(0), xp.sort(x, 0), xp.roll(x, 1, 0), xp.repeat(x, 2, 0)]

    compiled = nb.compile(f, dynamic_dims={0: {0: "n"}}, fullgraph=True)
    for n in (3, 5):
        x = xp.arange(2.0 * n).reshape(n, 2)
        for actual, expected in zip(compiled(x), f(x)):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, strict=True)
    assert compiled.stats.misses == 1
