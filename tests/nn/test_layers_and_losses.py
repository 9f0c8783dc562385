"""Layers, losses and fine-tuning against their formulas in NumPy, in float64."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal, special

import nabla as nb
from nabla import nn
from nabla.nn import finetune
from nabla.nn import functional as F

RNG = np.random.default_rng(0)
X, MEMORY, IMAGES = (RNG.normal(size=s) for s in [(2, 5, 4), (2, 3, 4), (2, 5, 5, 4)])
CAUSAL = np.triu(np.full((5, 5), -np.inf), 1)
sigmoid = special.expit


def linear(m, x):
    return x @ m.weight + m.bias


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def norm(m, x):
    return standardized(x, -1) * m.weight + m.bias


def attention(m, x, memory, mask=0):
    q, k, v = linear(m.q_proj, x), linear(m.k_proj, memory), linear(m.v_proj, memory)
    heads = [
        special.softmax(q[..., h] @ k[..., h].mT / np.sqrt(2) + mask, -1) @ v[..., h]
        for h in (slice(2), slice(2, 4))
    ]
    return linear(m.out_proj, np.concatenate(heads, -1))


def transformer(m, x, memory=None):
    x = x + attention(m.self_attn, norm(m.norm1, x), norm(m.norm1, x), CAUSAL)
    if memory is not None:
        x = x + attention(m.cross_attn, norm(m.norm2, x), memory)
    hidden = linear(m.linear1, norm(m.norm2 if memory is None else m.norm3, x))
    return x + linear(m.linear2, hidden * special.ndtr(hidden))


def recurrent(m, x):
    h, c, outputs = np.zeros((2, 3)), 0, np.zeros((2, 5, 3))
    for t in range(5)[:: -1 if m.reverse else 1]:
        a, b = x[:, t] @ m.weight_ih + m.bias_ih, h @ m.weight_hh + m.bias_hh
        if type(m) is nn.GRU:
            r, z = np.split(sigmoid(a + b)[:, :6], 2, 1)
            h = (1 - z) * np.tanh(a[:, 6:] + r * b[:, 6:]) + z * h
        else:
            i, f, g, o = np.split(a + b, 4, 1)
            c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
            h = sigmoid(o) * np.tanh(c)
        outputs[:, t] = h
    return outputs


def convolution(m, x):
    x = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    planes = [signal.correlate(x, m.weight[None, ..., k], "valid") for k in range(3)]
    return np.concatenate(planes, -1)[:, ::2, ::2] + m.bias


CASES = {
    "Linear": (lambda: nn.Linear(4, 3), lambda m: m(X), lambda m: linear(m, X)),
    "Embedding": (lambda: nn.Embedding(3, 2), lambda m: m([2, 2]), lambda m: m.weight[[2, 2]]),
    "Conv2d": (
        lambda: nn.Conv2d(4, 3, (3, 2), 2, 1),
        lambda m: m(IMAGES),
        lambda m: convolution(m, IMAGES),
    ),
    "LayerNorm": (
        lambda: nn.LayerNorm((5, 4)),
        lambda m: m(X),
        lambda m: standardized(X, (1, 2)) * m.weight + m.bias,
    ),
    "RMSNorm": (
        lambda: nn.RMSNorm(4),
        lambda m: m(X),
        lambda m: X / np.sqrt((X * X).mean(-1, keepdims=True) + 1e-6) * m.weight,
    ),
    "GroupNorm": (
        lambda: nn.GroupNorm(2, 4),
        lambda m: m(IMAGES),
        lambda m: (
            np.concatenate([standardized(g, (1, 2, 3)) for g in np.split(IMAGES, 2, -1)], -1)
            * m.weight
            + m.bias
        ),
    ),
    "BatchNorm": (
        lambda: nn.BatchNorm(4, track_running_stats=False),
        lambda m: m(IMAGES),
        lambda m: standardized(IMAGES, (0, 1, 2)) * m.weight + m.bias,
    ),
    "bool mask": (
        lambda: nn.MultiHeadAttention(4, 2),
        lambda m: m(X, X, X, CAUSAL == 0),
        lambda m: attention(m, X, X, CAUSAL),
    ),
    "encoder": (
        lambda: nn.TransformerEncoderLayer(4, 2, 6).eval(),
        lambda m: m(X, CAUSAL),
        lambda m: transformer(m, X),
    ),
    "decoder": (
        lambda: nn.TransformerDecoderLayer(4, 2, 6).eval(),
        lambda m: m(X, MEMORY, is_causal=True),
        lambda m: transformer(m, X, MEMORY),
    ),
    "GRU": (lambda: nn.GRU(4, 3), lambda m: m(X)[0], lambda m: recurrent(m, X)),
    "LSTM": (lambda: nn.LSTM(4, 3, reverse=True), lambda m: m(X)[0], lambda m: recurrent(m, X)),
    "activations": (
        lambda: nn.Sequential(nn.Linear(4, 3), nn.SiLU(), nn.Tanh(), nn.Sigmoid(), nn.Softmax()),
        lambda m: m(X),
        lambda m: special.softmax(sigmoid(np.tanh((y := linear(m[0], X)) * sigmoid(y))), -1),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    make, call, reference = CASES[name]
    rng = np.random.default_rng(1)
    arrays, direction = (nb.tree_map(lambda x: rng.normal(size=x.shape), make()) for _ in "ab")
    model = nb.tree_map(nb.asarray, arrays)
    assert_allclose(call(model), reference(arrays), atol=1e-9)

    def moved(t):
        return np.sin(reference(nb.tree_map(lambda x, d: x + t * d, arrays, direction))).sum()

    loss = lambda model: nb.sin(call(model)).sum()
    loss(model).backward()
    for grads in nb.compile(nb.grad(loss))(model), nb.tree_map(lambda x: x.grad, model):
        slope = sum(nb.tree_leaves(nb.tree_map(lambda g, d: (g * d).sum(), grads, direction)))
        assert_allclose(slope, (moved(1e-6) - moved(-1e-6)) / 2e-6, rtol=1e-5)


@pytest.mark.parametrize("cls", [nn.GRU, nn.LSTM])
def test_a_sequence_can_be_fed_in_pieces_or_by_vmap(cls):
    layer = cls(4, 3, dtype="float64")
    whole = layer(X)[0]
    assert_allclose(layer(X[:, 2:], layer(X[:, :2])[1])[0], whole[:, 2:], atol=1e-12)
    assert_allclose(nb.vmap(layer)(X)[0], whole, atol=1e-12)


def test_initial_spreads():
    nb.seed(0)
    assert_allclose(nn.Linear(100, 300).weight.std(), (2 / 400) ** 0.5, rtol=0.03)
    assert_allclose(F.he_normal((100, 300)).std(), (2 / 100) ** 0.5, rtol=0.03)
    assert_allclose(nn.Conv2d(20, 100, 3).weight.std(), (2 / 180) ** 0.5, rtol=0.03)


def test_cross_entropy():
    labels = RNG.integers(4, size=(2, 5))
    terms = -np.take_along_axis(special.log_softmax(X, -1), labels[..., None], -1)[..., 0]
    assert_allclose(F.cross_entropy_loss(X, labels), terms.sum() / 2)
    assert_allclose(F.cross_entropy_loss(X, np.eye(4)[labels]), terms.sum() / 2)
    assert_allclose(F.cross_entropy_loss(X.mT, labels, axis=1), terms.sum() / 2)
    for logits in X[0], X[0][:, None]:  # one example, as it is and as `Linear` gives it
        for targets in labels[0], np.eye(4)[labels[0]]:
            assert_allclose(nb.vmap(F.cross_entropy_loss)(logits, targets), terms[0])
    for target in 0, [1.0, 0.0]:
        value, slope = nb.value_and_grad(F.cross_entropy_loss)(nb.asarray([0, -np.inf]), target)
        assert value == 0 and slope.tolist() == [0, 0]


def test_a_batch_of_padding_has_no_loss_and_no_gradient():
    value, slope = nb.value_and_grad(F.cross_entropy)(X, np.full((2, 5), -100))
    assert value == 0 and not slope.any()


def test_the_token_mean_takes_any_size_of_batch_without_tracing_again():
    layer, labels = nn.LSTM(4, 4, bidirectional=True), RNG.integers(4, size=(2, 5))

    def loss(x, labels, lengths):
        y = nn.RotaryEmbedding()(layer(x, lengths=lengths)[0])
        y = F.layer_norm(F.scaled_dot_product_attention(y, y, y, is_causal=True))
        return F.cross_entropy(y, labels, ignore_index=0, label_smoothing=0.1)

    sizes = {0: {0: "n", 1: "t"}, 1: {0: "n", 1: "t"}, 2: {0: "n"}}
    compiled = nb.compile(loss, dynamic_dims=sizes)
    for n, t in (2, 5), (3, 4):
        args = np.resize(X, (n, t, 4)), np.resize(labels, (n, t)), np.arange(n) + 2
        assert_allclose(compiled(*args), loss(*args))
    assert compiled.stats.misses == 1


def test_a_flat_bias_keeps_a_vector_a_vector():
    assert nb.vmap(nn.Linear(4, 3, flat_bias=True))(X[0]).shape == (5, 3)
    assert nb.vmap(nn.Linear(4, 3))(X[0]).shape == (5, 1, 3)


def test_group_norm_under_vmap_is_right_or_warns():
    loss = lambda layer, image: (layer(image) ** 3).sum()
    vague, told = nn.GroupNorm(2, 4), nn.GroupNorm(2, 4, spatial_dims=2)
    for layer, images in (told, IMAGES), (vague, IMAGES[:, None]):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            total = nb.clipped_grad(loss, 1e9)(layer, images)
            assert_allclose(total.weight, nb.grad(loss)(vague, IMAGES).weight, rtol=1e-5)
    for call in nb.vmap(vague), lambda x: nb.compile(nb.clipped_grad(loss, 1.0))(vague, x):
        with pytest.warns(nb.errors.NablaWarning, match="spatial_dims=2 if this is one example"):
            call(IMAGES)


def assert_decided_by_the_key(draw):
    state, keys = nb.random.get_state(), nb.random.split(nb.random.key(0))
    flat = lambda key: nb.concatenate([x.ravel() for x in nb.tree_leaves(draw(key))])
    first, second = flat(keys[0]), flat(keys[1])
    assert (first != second).any()
    assert_allclose(nb.compile(nb.vmap(flat))(keys), nb.stack([first, second]), atol=1e-5)
    assert_array_equal(nb.random.get_state(), state)


@pytest.mark.parametrize(
    "cls, sizes",
    [(nn.Linear, (4, 3)), (nn.Embedding, (4, 3)), (nn.Conv1d, (2, 2, 3)), (nn.LSTM, (2, 2, 2))]
    + [(nn.ConvTranspose2d, (2, 2, 3)), (nn.MultiHeadAttention, (4, 2))]
    + [(nn.TransformerDecoderLayer, (4, 2, 3)), (finetune.init_lora_adapter, (X[0], 2))],
)
def test_a_key_decides_the_initial_weights(cls, sizes):
    assert_decided_by_the_key(lambda key: cls(*sizes, key=key))


def test_a_key_decides_the_dropout():
    net = nn.Sequential(nn.Dropout(), nb.compile(nn.Dropout()))
    encoder, gru = nn.TransformerEncoderLayer(4, 2, 3), nn.GRU(4, 3, 2, dropout=0.5)
    assert_decided_by_the_key(lambda key: net(X, key=key))
    assert_decided_by_the_key(lambda key: encoder(X, dropout_key=key))
    assert_decided_by_the_key(lambda key: encoder.self_attn(X, X, X, dropout_key=key))
    assert_decided_by_the_key(lambda key: gru(X, dropout_key=key))
    kept = net(nb.ones(10_000), key=nb.random.key(1)) != 0  # the two masks are independent
    assert_allclose(kept.mean(), 0.25, atol=0.02)


def test_new_options_leave_no_trace_in_a_layer_that_does_not_use_them():
    """So one that an earlier release pickled has the same attributes as a new one."""
    released = {
        nn.GRU(2, 2): "input_size hidden_size reverse weight_ih weight_hh bias_ih bias_hh",
        nn.Embedding(2, 2): "num_embeddings embedding_dim weight",
        nn.GroupNorm(2, 2): "num_groups normalized_shape eps weight bias",
        nn.GELU(): "",
        nn.Conv2d(2, 2, 1): """kernel_size in_channels out_channels groups stride padding dilation
            weight bias""",
        nn.MultiHeadAttention(2, 2): """d_model num_heads head_dim dropout q_proj k_proj v_proj
            out_proj""",
    }
    for layer, names in released.items():
        assert list(vars(layer)) == ["training", *names.split()]


def attend(heads, *mask, **options):
    return nn.MultiHeadAttention(4, heads)(X, X, X, *mask, **options)


def adapter_for(weight):
    return finetune.init_lora_adapter(weight, 2)


@pytest.mark.parametrize(
    "call, error, text",
    [
        (lambda: nn.Linear(3, 2)(X), ValueError, r"Linear: expected the shape \(..., 3\)"),
        (lambda: nn.Linear(0, 2), ValueError, "in_features must be at least 1"),
        (lambda: nn.MultiHeadAttention(5, 2), ValueError, "do not divide"),
        (lambda: nn.Dropout(1.5), ValueError, "probability"),
        (lambda: nn.Sequential([nn.ReLU()]), TypeError, "layer 0 is a list"),
        (lambda: nn.GRU(4, 3)(X, np.zeros((3, 3))), ValueError, r"state must be \(2, 3\)"),
        (lambda: nb.compile(nn.Embedding(3, 2))(nb.asarray([-1])), IndexError, "index -1"),
        (lambda: F.cross_entropy_loss(X[0], [0, 1, 2, 3, 4]), IndexError, "class 4"),
        (lambda: F.cross_entropy_loss(X[0], np.zeros((5, 1), int)), ValueError, "targets have"),
        (lambda: F.mse_loss(np.zeros((3, 1)), np.zeros(3)), ValueError, "every prediction"),
        (lambda: F.l1_loss(np.eye(3), np.zeros(3)), ValueError, r"target has \(3,\)"),
        (lambda: F.l1_loss(X, X, weight=np.ones(5)), ValueError, r"weight has shape \(5,\)"),
        (lambda: F.huber_loss(X, X, "avg"), ValueError, "reduction must be"),
        (lambda: F.huber_loss(X, X, delta=0), ValueError, "delta must be positive"),
        (lambda: F.kl_div(X[0, 0], X[0, 0], reduction="batchmean"), ValueError, "one example"),
        (lambda: F.cross_entropy(X[0], [0, 1, 2, 3, -1]), IndexError, "class -1 .* 0 to 3"),
        (lambda: F.cross_entropy(X[0], np.zeros(5)), TypeError, "must be an integer"),
        (lambda: F.cross_entropy(X, X, np.ones(5)), ValueError, "each of the 4 classes"),
        (lambda: F.cross_entropy(X, X, ignore_index=0), ValueError, "not probabilities"),
        (lambda: F.cross_entropy(X, X, label_smoothing=2), ValueError, "label_smoothing must"),
        (lambda: F.nll_loss(X, X), ValueError, r"class numbers of shape \(2, 5\), but"),
        (lambda: attend(2, np.ones((2, 5), bool)), ValueError, r"mask of shape \(2, 5\)"),
        (lambda: attend(1, np.ones((2, 5, 5), bool)), ValueError, "is the heads'"),
        (lambda: attend(2, positions=np.arange(5)), ValueError, "built with rotary="),
        (lambda: nn.MultiHeadAttention(4, 4, num_kv_heads=3), ValueError, "do not divide 4"),
        (lambda: F.rotary_embedding(IMAGES, np.ones((5, 5))), ValueError, "positions must have"),
        (lambda: nn.LSTM(4, 3)(X, lengths=[6, 1]), IndexError, "length 6 .* 0 to 5"),
        (lambda: nn.LSTM(4, 3)(X, lengths=[1]), ValueError, "one number for each sequence"),
        (lambda: nn.GRU(4, 3, 2)(X, np.zeros((2, 3))), ValueError, r"must be \(2, 2, 3\)"),
        (lambda: nn.GRU(4, 3, dropout=0.5), ValueError, "between layers"),
        (lambda: nn.GRU(4, 3, reverse=True, bidirectional=True), ValueError, "not both"),
        (lambda: nn.Embedding(3, 2, 3), ValueError, "padding_idx 3"),
        (lambda: nn.Conv1d(3, 2, 3, padding="full"), ValueError, "Conv1d: padding must"),
        (lambda: nn.Linear(3, 2, key=0), TypeError, "key= must be a key"),
        (lambda: nn.glu(X, 1), ValueError, "cannot be halved"),
        (lambda: finetune.LoRALinear(nn.Embedding(4, 4), 2), TypeError, "must be a Linear"),
        (lambda: finetune.merge_lora_weight(X[0], adapter_for(X[0, :1])), ValueError, r"\(1, 4\)"),
    ],
)
def test_mistakes_are_named(call, error, text):
    with pytest.raises(error, match=text):
        call()


def test_lora():
    w, a, b = (RNG.normal(size=s) for s in [(4, 3), (4, 2), (2, 3)])
    assert not finetune.lora_delta(finetune.init_lora_adapter(w, 2)).any()
    adapter, merged = {"A": nb.asarray(a), "B": nb.asarray(b)}, w + 1.5 * a @ b
    assert_allclose(finetune.lora_linear(X, w, adapter, 3.0), X @ merged)
    assert_allclose(finetune.merge_lora_weight(w, adapter, 3.0), merged)
    assert_allclose(finetune.unmerge_lora_weight(merged, adapter, 3.0), w)
    assert_allclose(finetune.tree_lora_delta({"x": adapter}, 3.0)["x"], merged - w)

    layer = finetune.LoRALinear(nn.Linear(4, 3), 2, init_std=1.0)
    grads = nb.grad(lambda layer: layer(X).sum())(layer)
    tuned, _ = nn.optim.adamw_update(layer, grads, finetune.adamw_init(layer), lr=0.1)
    assert_array_equal(tuned.base.weight, layer.base.weight)
    assert tuned.adapter["B"].all()
    assert_allclose(tuned.merged()(X), tuned(X), atol=1e-5)


def test_nf4_takes_the_nearest_code():
    w = np.random.default_rng(2).normal(size=(4, 5)).astype(np.float32)
    w.flat[:8] = 0
    blocks = np.append(w, np.zeros(4)).reshape(3, 8)
    scales = np.array([1, *abs(blocks[1:]).max(1)])[:, None]
    codes = abs((blocks / scales)[..., None] - finetune.NF4_CODEBOOK).argmin(-1)
    quantized = finetune.quantize_nf4(w, 8)
    assert_array_equal(quantized["indices"], codes.ravel())
    restored = (finetune.NF4_CODEBOOK[codes] * scales).ravel()[:20].reshape(4, 5)
    adapter = finetune.init_lora_adapter(w, 2)
    assert_allclose(nb.compile(finetune.qlora_linear)(X, quantized, adapter), X @ restored, 1e-5)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, b: F.linear(x, np.eye(x.shape[-1]), b),
        lambda x, b: F.layer_norm(x, b),
        lambda x, b: F.layer_norm(x, None, b),
        lambda x, b: F.rms_norm(x, b),
    ],
)
def test_a_weight_or_a_bias_lies_along_the_features(call):
    for x, b in [((4, 4), (4, 1)), ((4,), (4, 1)), ((3, 4), (2, 1, 1)), ((3, 1), (3,))]:
        with pytest.raises(ValueError, match="are on the last axis"):
            call(np.ones(x), np.ones(b))
    for shape in [(), (1,), (4,), (1, 4), (5, 4), (5, 1), (2, 1, 4), (3, 1, 1, 4)]:
        b = RNG.normal(size=shape)
        whole = np.broadcast_to(b, np.broadcast_shapes(shape, X.shape))
        assert_allclose(call(X, b), call(X, whole))


def test_a_weight_that_seems_meant_for_another_axis_warns():
    with pytest.warns(UserWarning, match="reshape it"):
        F.layer_norm(np.ones((2, 4, 4)), np.ones(4), axis=1)
    F.layer_norm(np.ones((2, 4, 4)), np.ones((4, 1)), axis=1)
    F.layer_norm(IMAGES, np.ones(4), axis=(1, 2))


def test_a_rotary_query_among_more_keys_needs_its_position():
    attend = nn.MultiHeadAttention(4, 2, rotary=nn.RotaryEmbedding(), dtype="float64")
    last = attend(X[:, -1:], X, X, positions=[4], key_positions=np.arange(5))
    assert_allclose(last.detach(), attend(X, X, X, is_causal=True)[:, -1:].detach())
    with pytest.raises(ValueError, match="key_positions"):
        attend(X[:, -1:], X, X)
