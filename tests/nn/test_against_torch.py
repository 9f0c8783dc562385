"""Losses and layers against PyTorch's values and gradients, in float64.

Each is also compiled, and mapped over a new leading axis.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nabla as nb
from nabla import nn
from nabla.nn import functional as F

torch = pytest.importorskip("torch", reason="PyTorch is the reference for these layers and losses")
pytestmark = pytest.mark.peers
T = torch.nn.functional
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape)


def compare(ours, theirs, *inputs):
    """Both take the inputs, and give a tensor or a tuple of them."""
    leaves = [torch.tensor(x, requires_grad=True) for x in inputs]
    expected = nb.tree_leaves(theirs(*leaves))
    sum(y.sin().sum() for y in expected).backward()
    expected = [y.detach().numpy() for y in expected] + [x.grad.numpy() for x in leaves]

    def results(*inputs):
        def loss(*inputs):
            outs = nb.tree_leaves(ours(*inputs))
            return sum(nb.sin(y).sum() for y in outs), outs

        grads, outs = nb.grad(loss, tuple(range(len(inputs))), has_aux=True)(*inputs)
        return [*outs, *grads]

    mapped = nb.compile(nb.vmap(results), fullgraph=True)(*(np.stack([x / 2, x]) for x in inputs))
    for found in results(*map(nb.asarray, inputs)), [x[1] for x in mapped]:
        for a, b in zip(found, expected, strict=True):
            assert_allclose(np.asarray(a), b, rtol=1e-9, atol=1e-11, strict=True)


def for_torch(options):
    return {k: torch.tensor(v) if type(v) is np.ndarray else v for k, v in options.items()}


X, Y, CHANCES = normal(2, 3, 4), normal(2, 3, 4), RNG.dirichlet(np.ones(4), (2, 3))
LABELS, WEIGHT = np.array([[0, 3, -100], [1, 1, 2]]), RNG.uniform(0.5, 2, 4)
REDUCTIONS = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


@REDUCTIONS
@pytest.mark.parametrize(
    "name, target, options",
    [
        ("cross_entropy", LABELS, {}),
        ("cross_entropy", LABELS, {"weight": WEIGHT, "label_smoothing": 0.2}),
        ("cross_entropy", LABELS % 4, {"ignore_index": 1, "label_smoothing": 0.2}),
        ("cross_entropy", CHANCES, {"weight": WEIGHT, "label_smoothing": 0.2}),
        ("nll_loss", LABELS, {"weight": WEIGHT}),
    ],
)
def test_losses_over_classes(name, target, options, reduction):
    options, loss = options | {"reduction": reduction}, getattr(F, name)
    second = target.swapaxes(1, 2) if target.ndim == 3 else target  # PyTorch's place for classes
    theirs = lambda x: getattr(T, name)(x.mT, torch.tensor(second), **for_torch(options))
    compare(lambda x: loss(x, target, **options), theirs, X)
    assert_allclose(loss(X.swapaxes(1, 2), second, axis=1, **options), theirs(torch.tensor(X)))


@REDUCTIONS
@pytest.mark.parametrize(
    "name, target, options",
    [
        ("mse_loss", Y, {"weight": CHANCES}),
        ("l1_loss", np.where(Y > 0, X, Y), {}),
        ("l1_loss", Y, {"weight": CHANCES}),
        ("huber_loss", Y, {"delta": 0.7, "weight": CHANCES}),
        ("binary_cross_entropy_with_logits", (Y > 0) * 1.0, {}),
        ("binary_cross_entropy_with_logits", CHANCES, {"weight": CHANCES, "pos_weight": WEIGHT}),
        ("kl_div", CHANCES, {}),
        ("kl_div", np.log(CHANCES), {"log_target": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
def test_elementwise_losses(name, target, options, reduction):
    options = options | {"reduction": "batchmean" if "log_target" in options else reduction}
    theirs = lambda x, y: getattr(T, name)(x, y, **for_torch(options))
    compare(lambda x, y: getattr(F, name)(x, y, **options), theirs, X, target)


def with_weights(layer, names, weights):
    layer = nb.tree_map(lambda x: x, layer)
    for name, weight in zip(names, weights, strict=True):
        *path, last = name.split(".")
        setattr(getattr(layer, path[0]) if path else layer, last, weight)
    return layer


def last(x):
    return x.movedim(1, -1)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_convolutions(kind, rank):
    options = {"stride": 2, "padding": 1, "dilation": (2, 1, 1)[:rank], "groups": 2}
    options |= {"output_padding": 1} if kind == "ConvTranspose" else {}
    ours, theirs = (
        getattr(lib, f"{kind}{rank}d")(4, 6, (3, 2, 1)[:rank], **options) for lib in (nn, torch.nn)
    )

    def reference(x, w, b):
        weights = {"weight": w.movedim((-1, -2), (0, 1)), "bias": b}
        return last(torch.func.functional_call(theirs, weights, x.movedim(-1, 1)))

    inputs = normal(2, *(5, 4, 3)[:rank], 4), normal(*ours.weight.shape), normal(*ours.bias.shape)
    compare(lambda x, *w: with_weights(ours, ["weight", "bias"], w)(x), reference, *inputs)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind, options", [("Max", (2,)), ("Max", (3, 2, 1)), ("Avg", (3, 2, 1))])
def test_pooling(kind, options, rank):
    ours, theirs = (getattr(lib, f"{kind}Pool{rank}d")(*options) for lib in (nn, torch.nn))
    compare(ours, lambda x: last(theirs(x.movedim(-1, 1))), normal(2, *(5, 4, 3)[:rank], 2))


@pytest.mark.parametrize("layers, both, lengths", [(2, True, [2, 4, 1]), (3, False, None)])
@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_recurrent_layers(kind, layers, both, lengths):
    ours = getattr(nn, kind)(3, 2, layers, bidirectional=both)
    theirs = getattr(torch.nn, kind)(3, 2, layers, bidirectional=both, batch_first=True).double()
    names = [name for name, _ in theirs.named_parameters()]
    assert [name.replace("_l0", "") for name in names] == list(ours.state_dict())
    state = lambda h: h if kind == "GRU" else (h, 2 * h)

    def reference(x, h, *weights):
        rnn, weights = torch.nn.utils.rnn, {n: w.t() for n, w in zip(names, weights)}
        x = rnn.pack_padded_sequence(x, lengths or [5] * 3, batch_first=True, enforce_sorted=False)
        y, end = torch.func.functional_call(theirs, weights, (x, state(h)))
        return rnn.pad_packed_sequence(y, batch_first=True, total_length=5)[0], end

    weights = [normal(*w.shape) for w in ours.parameters()]
    call = lambda x, h, *w: with_weights(ours, ours.state_dict(), w)(x, state(h), lengths=lengths)
    compare(call, reference, normal(3, 5, 3), normal(layers * (1 + both), 3, 2), *weights)


def test_padding_idx():
    indices, layer = [[0, 3], [3, 1]], nn.Embedding(4, 2, padding_idx=-1)
    assert not layer.weight[3].any() and layer.weight[:3].all()
    theirs = lambda w: T.embedding(torch.tensor(indices), w, padding_idx=-1)
    compare(lambda w: with_weights(layer, ["weight"], [w])(indices), theirs, normal(4, 2))


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "scale": 0.3},
        {"attn_mask": np.tril(np.ones((3, 5), bool), -1)},
        {"attn_mask": np.where(normal(2, 1, 3, 5) > 0, normal(3, 5), -np.inf)},
    ],
)
def test_grouped_query_attention(options):
    ours = lambda *qkv: F.scaled_dot_product_attention(*qkv, enable_gqa=True, **options)
    theirs = lambda *x: T.scaled_dot_product_attention(*x, enable_gqa=True, **for_torch(options))
    compare(ours, theirs, normal(2, 6, 3, 4), normal(2, 2, 5, 4), normal(2, 2, 5, 3))


@pytest.mark.parametrize("interleaved", [False, True])
def test_attention_with_shared_heads_and_rotary_embeddings(interleaved):
    rotary, positions = nn.RotaryEmbedding(100.0, interleaved), np.array([[0, 1, 2], [7, 9, 30]])
    layer = nn.MultiHeadAttention(16, 4, bias=False, num_kv_heads=2, rotary=rotary)

    def turned(x):
        """A rotation is a product of complex numbers."""
        angles = torch.tensor(positions[:, None, :, None] * np.array([1, 0.1]))
        pairs = x.unflatten(-1, (2, 2))
        z = torch.complex(*pairs.unbind(-1 if interleaved else -2)) * (1j * angles).exp()
        return torch.view_as_real(z).flatten(-2)

    def reference(x, *weights):
        q, k, v = ((x @ w).unflatten(-1, (-1, 4)).transpose(1, 2) for w in weights[:3])
        y = T.scaled_dot_product_attention(turned(q), turned(k), v, is_causal=True, enable_gqa=True)
        return y.transpose(1, 2).flatten(-2) @ weights[3]

    def ours(x, *weights):
        attend = with_weights(layer, layer.state_dict(), weights)
        return attend(x, x, x, is_causal=True, positions=positions)

    compare(ours, reference, normal(2, 3, 16), *(normal(*w.shape) / 4 for w in layer.parameters()))


@pytest.mark.parametrize(
    "name, options",
    [("ELU", [0.5]), ("LeakyReLU", [0.2]), ("GELU", ["tanh"]), ("GELU", []), ("Mish", [])]
    + [("Softplus", []), ("LogSoftmax", [1])],
)
def test_activation_layers(name, options):
    compare(getattr(nn, name)(*options), getattr(torch.nn, name)(*options), X)


def test_group_norm_of_one_image():
    layer = nn.GroupNorm(2, 4, affine=False, spatial_dims=2)
    compare(layer, lambda x: last(T.group_norm(x[None].movedim(-1, 1), 2))[0], X)
