"""Whole programs through the GPU lowering, with eager float64 on the host as the judge."""

import numpy as np
import pytest
from gpu_cases import GPU, SM_90, slow, some_gpu

import nabla as nb
from nabla import passes
from nabla.interpreters.stage import stage_closed
from nabla.ir import type_of
from nabla.tensors import handle

pytestmark = pytest.mark.max
rng = np.random.default_rng(0)


def normal(*shapes):
    return [(rng.standard_normal(shape) / 2).astype("float32") for shape in shapes]


def descend(loss, weights, *batch):
    value, gradients = nb.value_and_grad(loss)(weights, *batch)
    return [value, *(w - 0.1 * g for w, g in zip(weights, gradients))]


def mlp(weights, x, y):
    *hidden, (w, b) = zip(weights[::2], weights[1::2])
    for v, c in hidden:
        x = nb.tanh(x @ v + c)
    return nb.mean((x @ w + b - y) ** 2)


def training_step(x, y, *weights):
    return descend(mlp, weights, x, y)


def training_loop(xs, ys, *weights):
    def step(weights, batch):
        value, *weights = training_step(*batch, *weights)
        return weights, value

    weights, losses = nb.scan(step, [*weights], (xs, ys))
    return [losses, *weights]


def per_example(x, y, *weights):
    gradients = nb.vmap(nb.grad(mlp), in_axes=(None, 0, 0))(weights, x, y)
    norms = nb.sqrt(sum((g * g).reshape(len(x), -1).sum(1) for g in gradients))
    return [gradients[0], *(nb.tensordot(1 / nb.maximum(norms, 1), g, 1) for g in gradients)]


def hessian(x, y, w, *rest):
    return [nb.hessian(lambda w: mlp([w, *rest], x, y))(w)]


def cross_entropy(logits, labels):
    return -nb.take_along_axis(nb.nn.log_softmax(logits), labels[..., None], -1).mean()


def cnn(images, labels, *weights):
    def loss(weights):
        first, second, head = weights
        x = nb.max_pool2d(
            nb.relu(nb.conv2d(images, first, padding="SAME")), kernel_size=2, stride=2
        )
        x = nb.relu(nb.conv2d(x, second, stride=2))
        return cross_entropy(x.reshape(len(x), -1) @ head, labels)

    return descend(loss, weights)


def transformer(tokens, *weights):
    def normalised(x):
        return (x - x.mean(-1, keepdims=True)) / nb.sqrt(x.var(-1, keepdims=True) + 1e-5)

    def loss(weights):
        table, qkv, up, down = weights
        x = table[tokens[:, :-1]]
        q, k, v = nb.einsum("btd,sdhe->sbthe", normalised(x), qkv)
        x = x + nb.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        x = x + nb.nn.gelu(normalised(x) @ up) @ down
        return cross_entropy(x @ table.T, tokens[:, 1:])

    return descend(loss, weights)


WEIGHTS = normal((3, 8), 8, (8, 2), 2)
ARGUMENTS = {
    training_step: [*normal((70, 3), (70, 2)), *WEIGHTS],
    training_loop: [*normal((4, 5, 3), (4, 5, 2)), *WEIGHTS],
    per_example: [*normal((5, 3), (5, 2)), *WEIGHTS],
    hessian: [x.astype("float64") for x in [*normal((5, 3), (5, 2)), *WEIGHTS]],
    cnn: [*normal((2, 8, 8, 2)), np.array([2, 0]), *normal((3, 3, 2, 4), (2, 2, 4, 3), (12, 3))],
    transformer: [rng.integers(0, 11, (2, 6)), *normal((11, 8), (3, 8, 2, 4), (8, 16), (16, 8))],
}
each = pytest.mark.parametrize(
    "f", [pytest.param(f, marks=() if f is training_step else slow) for f in ARGUMENTS]
)


def optimized(f, arrays):
    raw = lambda *xs: [*map(handle.unwrap, f(*map(handle.wrap, xs)))]
    program = stage_closed(raw, [type_of(x)._replace(device=GPU) for x in arrays])
    return passes.optimize(program)


@pytest.mark.parametrize("f", [training_step, per_example, hessian, cnn, transformer])
def test_no_pass_makes_a_loop_for_the_host_to_drive(f):
    """But for the rare branch in which a rewrite that has lost digits is done again."""
    wide = [np.broadcast_to(x[0], (1 << 16, *x.shape[1:])) for x in ARGUMENTS[f][:2]]
    if f is transformer:
        wide = [np.broadcast_to(0, (8, 2049))]
    program = optimized(f, [*wide, *ARGUMENTS[f][len(wide) :]])
    assert not {"scan", "while"} & {e.primitive.name for e in program.equations}


@each
@pytest.mark.filterwarnings("error::nabla.errors.NablaWarning")
def test_compiles_for_a_virtual_gpu(f):
    from nabla.backends.max import prepare

    assert b"sm_90" in prepare(optimized(f, ARGUMENTS[f]), SM_90, exact=False).graphs()


@each
def test_gives_the_right_numbers_before_and_after_its_compile(f):
    arrays = ARGUMENTS[f]
    expected = f(*(nb.asarray(x.astype("float64") if x.dtype.kind == "f" else x) for x in arrays))
    with some_gpu():
        compiled, args = nb.compile(f, backend="auto", fullgraph=True), [*map(nb.gpu, arrays)]
        before = compiled(*args)
        assert compiled.wait() and compiled.backend == "max"
        for found, wanted in zip([*before, *compiled(*args)], expected * 2, strict=True):
            error = 64 * np.finfo(found.to_numpy().dtype).eps * abs(wanted).max().item()
            np.testing.assert_allclose(found.to_numpy(), wanted, rtol=0, atol=error)
            assert found.device == GPU
