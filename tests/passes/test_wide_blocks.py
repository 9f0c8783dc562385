"""Attention and cross-entropy in blocks: the answer, the memory, and what a mask saves."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nabla as nb
from nabla.backends import numpy as numpy_backend
from nabla.backends.executable import compiled_plan
from nabla.ir import check_program
from nabla.nn import functional as F
from nabla.passes import optimize, remove_dead_code, simplify
from nabla.passes.blocks.wide import cut_wide
from nabla.passes.cost import products

T = 384


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def heads(length=T, dtype=np.float32):
    return [normal(1, 2, length, 4, seed=i, dtype=dtype) for i in range(3)]


def scores(q, k):
    return q @ k.swapaxes(-1, -2) / 2


def causal(q):
    return nb.tril(nb.ones((q.shape[-2],) * 2, dtype=bool))


def by_hand(s):
    e = nb.exp(s - s.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def ahead(q):
    place = nb.arange(q.shape[-2])
    return place - place[:, None]


CAUSAL = {
    "where": lambda q, k, v: nb.softmax(nb.where(causal(q), scores(q, k), -1e9)) @ v,
    "by hand": lambda q, k, v: by_hand(nb.where(ahead(q) > 0, -math.inf, scores(q, k))) @ v,
    "added": lambda q, k, v: nb.softmax(scores(q, k) + (ahead(q) > 0).astype(q.dtype) * -1e4) @ v,
    "capped, with a slope": lambda q, k, v: (
        nb.nn.softmax(nb.where(causal(q), nb.tanh(scores(q, k)) + ahead(q) / 8, -1e9)) @ v
    ),
    "linear": lambda q, k, v: (scores(q, k) * causal(q)) @ v / 20,
    "nn": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    "einsum": lambda q, k, v: nb.einsum(
        "bkqh,bhkd->bhqd",
        nb.softmax(nb.where(causal(q).T[..., None], nb.einsum("bhqd,bhkd->bkqh", q, k), -1e9), 1),
        v,
    ),
}


def trained(attend):
    """Through two layers, with a loss that the gradient has to wait for."""

    def loss(q, k, v, *rest):
        out = attend(q, k, v, *rest)
        return nb.sin(attend(out, out + k, v, *rest)).mean() ** 2, out

    return nb.value_and_grad(loss, (0, 1, 2), has_aux=True)


def once(attend):
    def run(q, k, v, *rest):
        out, back = nb.vjp(lambda *xs: attend(*xs, *rest), q, k, v)
        return out, back(nb.cos(nb.flip(q, -2)))

    return run


def run(program, args):
    """The results, the multiply-adds that were made, and the size of the largest array."""
    made, sizes = [], []

    def hook(equation, step):
        def counted(*xs, **out):
            made.append(products(equation))
            sizes.extend(v.type.size for v in equation.outputs if not equation.primitive.view)
            return step.function(*xs, **out)

        return counted

    return numpy_backend.lower(program, hook)(*args), sum(made), max(sizes)


def compare(f, *args, tolerance=1e-4, on_max=False):
    """Checks the blocks against the Program as written. Gives their share of its work and size."""
    plain = remove_dead_code(simplify(nb.trace(f, *map(nb.asarray, args))))
    blocked = cut_wide(plain, 1 << 14)
    check_program(blocked)
    (found, work, size), (expected, all_work, all_size) = run(blocked, args), run(plain, args)
    if on_max:
        found, expected = [*found, *compiled_plan(blocked, "f").load()(*args)], [*expected] * 2
    for x, y in zip(found, expected, strict=True):
        assert x.dtype == y.dtype
        x, y = x.astype(float), y.astype(float)
        assert_allclose(x, y, atol=tolerance * np.abs(y[np.isfinite(y)]).max(initial=0), rtol=0)
    return work / max(all_work, 1), size / all_size


@pytest.mark.max
@pytest.mark.parametrize("name", CAUSAL)
def test_causal_attention_skips_what_is_hidden(name):
    work, size = compare(trained(CAUSAL[name]), *heads(), on_max=True)
    assert work < 0.9 and size <= 0.5  # though the scores are made twice, which would give 7 / 6


@pytest.mark.parametrize("dtype, tolerance", [(np.float64, 1e-12), (np.float16, 5e-3)])
def test_other_dtypes_and_a_length_that_nothing_divides(dtype, tolerance):
    assert compare(once(CAUSAL["added"]), *heads(331, dtype), tolerance=tolerance)[1] < 0.6


def masked(q, k, v, mask):
    return nb.softmax(nb.where(mask, scores(q, k), -1e9)) @ v


def biased(q, k, v, mask):
    return by_hand(scores(q, k) + nb.where(mask, 0.0, -math.inf)) @ v


def blind_row(q, k, v, mask):
    mask[5] = False


def one_far_key(q, k, v, mask):
    mask[5, -2] = True


def scores_under_the_fill(q, k, v, mask):
    q[..., 0, :], k[..., 0, :] = 4e4, -4e4


def hidden_score_overflows(q, k, v, mask):
    q[..., 3, :], k[..., -1, :] = 1e20, 1e20


def spoil(which, row, value):
    return lambda *args: args[which][0, 1, row].fill(value)


HARD = [blind_row, one_far_key, scores_under_the_fill, hidden_score_overflows]
HARD += [spoil(1, -1, np.nan), spoil(2, -3, np.inf), spoil(0, 2, np.nan), spoil(0, 2, -np.inf)]


@pytest.mark.max
@pytest.mark.parametrize("change", HARD)
@pytest.mark.parametrize("attend", [masked, biased])
def test_hidden_columns_count_where_they_would_have(attend, change):
    args = *heads(), np.tri(T, dtype=bool)
    change(*args)
    compare(once(attend), *args, on_max=True)


def test_a_mask_that_is_an_argument_saves_what_its_values_allow():
    work = lambda mask: compare(masked, *heads(), mask)[0]
    assert work(np.tri(T, dtype=bool)) < 0.7
    assert work(np.tri(T, dtype=bool).T.copy()) == 1


def test_scores_that_choose_from_a_table_are_not_masked_by_it():
    compare(lambda q, k, v: nb.where(scores(q, k) > 0, ahead(q) / T, 0.0) @ v, *heads())


def test_a_fill_that_counts_is_not_skipped():
    compare(lambda q, k, v: nb.where(causal(q), scores(q, k), 0.5) @ v, *heads())
    compare(lambda q, k, v: nb.where(causal(q), scores(q, k), 0.0).max(-1), *heads())
    compare(lambda q, k, v: nb.where(causal(q), scores(q, k), 0.0).min(-1), *heads())


def picked(x, w, targets):
    return -nb.take_along_axis(nb.log_softmax(x @ w.T), targets[..., None], axis=-1).mean()


def flattened(x, w, targets):
    return F.cross_entropy((x @ w.T).reshape(-1, len(w)), targets.reshape(-1))


def indexed(x, w, targets):
    return -nb.log_softmax(x[0] @ w.T)[nb.arange(x.shape[1], dtype=int), targets[0]].mean()


def shifted(x, w, targets):
    return F.cross_entropy((x @ w.T + w[:, 0])[:, :-1].reshape(-1, len(w)), targets[:, 1:].ravel())


@pytest.mark.parametrize(
    "loss, batch", [(picked, 1), (indexed, 1), (flattened, 1), (flattened, 4), (shifted, 4)]
)
def test_cross_entropy_makes_its_logits_once(loss, batch):
    targets = np.arange(256).reshape(batch, -1)
    args = normal(*targets.shape, 4), normal(700, 4), targets
    work, size = compare(nb.value_and_grad(loss, (0, 1)), *args)
    assert work == 1 and size <= 0.5
    with pytest.raises(IndexError, match="700"):
        plain = optimize(nb.trace(nb.grad(loss), *map(nb.asarray, args)))
        run(cut_wide(plain, 1 << 14), [*args[:2], targets + 445])


def test_rows_that_are_indexed_out_of_order_are_not_taken_for_their_own():
    def loss(x, w, targets):
        return nb.log_softmax(x @ w.T)[nb.arange(len(x), dtype=int)[::-1], targets].sum()

    compare(nb.value_and_grad(loss), normal(256, 4), normal(700, 4), np.arange(256))


def test_dropout_draws_the_same_weights_in_blocks():
    def attend(q, k, v):
        key = nb.random.key(1)
        return F.scaled_dot_product_attention(q, k, v, None, 0.3, True, dropout_key=key)

    work, size = compare(once(attend), *heads())
    assert work < 0.9 and size <= 0.5


def test_pairwise_distances_are_cut_too():
    def energy(x):
        return nb.exp(-((x[:, None] - x) ** 2).sum(-1)).sum()

    assert compare(nb.grad(energy), normal(300, 3))[1] < 0.5


def test_what_needs_the_whole_array_is_left_alone():
    weights = lambda q, k: nb.softmax(scores(q[0, 0], k[0, 0]))
    assert compare(weights, *heads()[:2]) == (1, 1)
    assert compare(lambda q, k: ((w := weights(q, k)) * w.T).sum(), *heads()[:2]) == (1, 1)


def test_prints_keep_their_order(capsys):
    def f(q, k, v):
        weights = nb.softmax(scores(q, k))
        nb.debug.print("first {}", (weights @ v).sum() > 1e9)
        nb.debug.print("second")
        return weights @ k

    assert compare(f, *heads())[1] <= 0.5
    assert capsys.readouterr().out.split() == ["first", "False", "second"] * 2


def largest(f, *shapes):
    args = [nb.zeros(shape, dtype=int if len(shape) == 1 else "float32") for shape in shapes]
    equations = optimize(nb.trace(f, *args)).walk()
    return max(v.type.size for e in equations if not e.primitive.view for v in e.outputs)


@pytest.mark.parametrize("batch", [1, 3])
def test_memory_grows_as_the_length_does(batch):
    short, long = (largest(once(CAUSAL["nn"]), *[(batch, 2, n, 16)] * 3) for n in (4096, 16384))
    assert long <= 5 * short < 1 << 24


def test_a_reordering_does_not_keep_the_logits_whole():
    def loss(w, x, targets):
        logits = x @ w.T
        return (
            nb.logsumexp(logits, -1) - nb.take_along_axis(logits, targets[:, None], 1)[:, 0]
        ).sum()

    assert largest(nb.grad(loss), (9000, 16), (4096, 16), (4096,)) < 9000 * 1024


@pytest.mark.max
@pytest.mark.parametrize("backend", ["numpy", "max"])
def test_a_compiled_function_with_a_dynamic_batch_gives_the_eager_answer(backend):
    args = *(normal(3, 1, 1024, 4, seed=i) for i in range(3)), np.tri(1024, dtype=bool)
    blind_row(*args)
    dynamic = {i: {0: "batch"} for i in range(3)}
    compiled = nb.compile(once(masked), backend=backend, dynamic_dims=dynamic)
    found = compiled(*args)
    assert "cond" in str(optimize(compiled._latest().program))
    for x, y in zip(*map(nb.tree_leaves, (found, once(masked)(*map(nb.asarray, args))))):
        assert_allclose(x, y, atol=2e-5)
