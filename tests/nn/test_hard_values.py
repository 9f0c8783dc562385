"""Every layer, loss and activation on hard values, eagerly and on each backend.

The judge is the same function in float64; the other files here tie that to PyTorch and JAX.
"""

import functools
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from scipy import special

import nabla as nb
from nabla import nn
from nabla.nn import functional as F

RNG = np.random.default_rng(0)
BACKENDS = ["eager", "numpy", pytest.param("max", marks=pytest.mark.max)]


def normal(*shape, mean=0.0, std=1.0):
    return RNG.normal(mean, std, shape)


class Row(NamedTuple):
    call: object  # takes the layer, if there is one, and then the inputs
    inputs: tuple
    make: object = None
    hidden: tuple = ()  # for each input, where a mask hides it
    scales: tuple = (1e-20, 30, 1e25)
    pointwise: bool = False  # whether each number must be accurate, or only beside the largest
    roundings: int = 1  # how often a 16-bit result is rounded on the way


def layer(make, x, call=lambda m, x: m(x), **options):
    return Row(call, (x,), make, **options)


TAILS = np.array([-60, -20, -12, -6, -2.5, -0.3, -1e-3, 1e-3, 0.4, 2.5, 5.5, 9, 20, 60])
OFFSET, WIDE = normal(3, 5, 4, mean=100), normal(3, 5, 4, std=3)
SURE = np.array([[14.0, 0, -3], [1, 30, 2], [0.5, -1, 0]])  # the first two are nearly certain
LABELS, LENGTHS = np.array([0, 1, 2]), np.array([5, 2, 0])
LIVE = np.arange(5) < LENGTHS[:, None]  # the last sequence is all padding
PAD = ~LIVE[..., None]
TOKENS = np.where(LIVE, RNG.integers(4, size=(3, 5)), -100)
KEYS = LIVE[:, None, None, :]
KEY = nb.random.key(0)
ROWS = {}

for name in """relu sigmoid tanh silu swish softplus log_sigmoid gelu elu celu selu leaky_relu relu6
    hard_tanh hard_sigmoid hard_silu hard_swish soft_sign mish squareplus sparse_plus
    sparse_sigmoid identity""".split():
    ROWS[name] = Row(getattr(nn, name), (TAILS,), pointwise=True, scales=(1e-20, 1e25))
for name in "ReLU Sigmoid Tanh SiLU Softplus GELU ELU LeakyReLU Mish".split():
    ROWS[name] = layer(getattr(nn, name), TAILS, pointwise=True, scales=(1e-20, 1e25))
for rank in 1, 2, 3:
    x = normal(2, *[(40,), (6, 6), (4, 4, 4)][rank - 1], 2, mean=1)
    for name in "Conv", "ConvTranspose", "MaxPool", "AvgPool":
        sizes = (2, 2, 3) if "Conv" in name else (3, 1)
        make = functools.partial(getattr(nn, f"{name}{rank}d"), *sizes, padding=1)
        ROWS[f"{name}{rank}d"] = layer(make, x)


def pointwise(call, *inputs, **options):
    return Row(call, inputs, pointwise=True, **options)


def masked(loss):
    return Row(lambda x, y: loss(x, y, weight=~PAD), (WIDE, OFFSET), hidden=(PAD, PAD))


def attention(hidden, **options):
    call = lambda *qkv: F.scaled_dot_product_attention(*qkv, **options)[:, :3]
    inputs = normal(3, 5, 4, std=0.5), normal(3, 5, 4, mean=20), normal(3, 5, 2)
    return Row(call, inputs, hidden=hidden, scales=(1e-20,))


def live(y):
    return nb.where(PAD, 0, y)


FUTURE = np.arange(5)[:, None] > 2
DEEP = {"roundings": 12, "scales": (1e-20,)}
ROWS |= {
    "log1mexp": pointwise(nn.log1mexp, abs(TAILS), scales=(1e-20, 1e25)),
    "glu": pointwise(nn.glu, np.stack([TAILS, TAILS[::-1]], -1), scales=(1e-20, 1e25)),
    "softmax": Row(lambda x: nn.softmax(x, 1, ~PAD), (WIDE,), hidden=(PAD,)),
    "log_softmax": Row(lambda x: live(nn.log_softmax(x, 1, ~PAD)), (WIDE,), hidden=(PAD,)),
    "logsumexp": Row(lambda x: nn.logsumexp(x, (0, 1), where=~PAD), (WIDE,), hidden=(PAD,)),
    "logmeanexp": Row(lambda x: nn.logmeanexp(x, (0, 1), ~PAD), (WIDE,), hidden=(PAD,)),
    "standardize": Row(
        lambda x: live(nn.standardize(x, (0, 1), where=~PAD)), (OFFSET,), hidden=(PAD,)
    ),
    "Softmax": layer(nn.Softmax, SURE[:2], pointwise=True, scales=(1e25,)),
    "LogSoftmax": layer(nn.LogSoftmax, SURE, pointwise=True, scales=(1e25,)),
    "Linear linear": layer(lambda: nn.Linear(4, 3), WIDE, roundings=2),
    "LoRALinear": layer(lambda: nn.finetune.LoRALinear(nn.Linear(4, 3), 2), WIDE, roundings=4),
    "Embedding embedding": Row(
        lambda m: m(np.arange(3000) % 3), (), lambda: nn.Embedding(3, 2, padding_idx=0)
    ),
    "Dropout dropout": layer(lambda: nn.Dropout(0.1), WIDE, lambda m, x: m(x, key=KEY)),
    "Sequential": layer(lambda: nn.Sequential(nn.Linear(4, 3), nn.ReLU()), WIDE, roundings=2),
    "LayerNorm layer_norm": layer(lambda: nn.LayerNorm(4), OFFSET),
    "RMSNorm rms_norm": layer(lambda: nn.RMSNorm(4), WIDE),
    "GroupNorm group_norm": layer(lambda: nn.GroupNorm(2, 4), OFFSET),
    "BatchNorm": layer(lambda: nn.BatchNorm(4), OFFSET, lambda m, x: m.apply(x)[0]),
    "BatchNorm (eval)": layer(lambda: nn.BatchNorm(4).eval(), OFFSET),
    "RotaryEmbedding rotary_embedding": layer(
        nn.RotaryEmbedding, WIDE, lambda m, x: m(x, np.arange(5) + 10**6)
    ),
    "scaled_dot_product_attention (bool)": attention((False, PAD, PAD), attn_mask=KEYS[:, 0]),
    "scaled_dot_product_attention (added)": attention(
        (PAD, PAD, PAD), attn_mask=np.where(KEYS[:, 0] & ~PAD, 0.5, -np.inf).astype("float16")
    ),
    "scaled_dot_product_attention (causal)": attention((FUTURE,) * 3, is_causal=True),
    "dot_product_attention": Row(
        lambda *qkv: nn.dot_product_attention(
            *qkv, query_seq_lengths=LENGTHS, key_value_seq_lengths=LENGTHS
        ),
        tuple(np.random.default_rng(1).normal(size=(3, 3, 5, 2, 4))),
        hidden=(PAD[..., None],) * 3,
        scales=(1e-20,),
    ),
    "MultiHeadAttention": layer(
        lambda: nn.MultiHeadAttention(4, 2, num_kv_heads=1, rotary=nn.RotaryEmbedding()),
        normal(3, 5, 4),
        lambda m, x: live(m(x, x, x, KEYS)),
        hidden=(PAD,),
        **DEEP,
    ),
    "TransformerEncoderLayer": layer(
        lambda: nn.TransformerEncoderLayer(4, 2, 6).eval(),
        WIDE,
        lambda m, x: m(x, is_causal=True)[:, :3],
        hidden=(FUTURE,),
        roundings=12,
    ),
    "TransformerDecoderLayer": Row(
        lambda m, x, memory: live(m(x, memory, KEYS, KEYS)),
        (WIDE, normal(3, 5, 4)),
        lambda: nn.TransformerDecoderLayer(4, 2, 6).eval(),
        hidden=(PAD, PAD),
        **DEEP,
    ),
    "GRU": layer(
        lambda: nn.GRU(4, 3, bidirectional=True),
        WIDE,
        lambda m, x: m(x, lengths=LENGTHS)[0],
        hidden=(PAD,),
        scales=(1e-20, 30),
    ),
    "LSTM": layer(
        lambda: nn.LSTM(4, 3, 2),
        WIDE,
        lambda m, x: m(x, lengths=LENGTHS)[1][1],
        hidden=(PAD,),
        scales=(1e-20, 30),
    ),
    "mse_loss": masked(F.mse_loss),
    "l1_loss": masked(F.l1_loss),
    "huber_loss": masked(F.huber_loss),
    "binary_cross_entropy_with_logits": Row(
        lambda x, y: F.binary_cross_entropy_with_logits(x, y, ~PAD, pos_weight=2.0),
        (WIDE, RNG.uniform(size=WIDE.shape)),
        hidden=(PAD, PAD),
        scales=(1e-20, 30),
    ),
    "binary_cross_entropy_with_logits (sure)": pointwise(
        lambda x: F.binary_cross_entropy_with_logits(x, TAILS > 0, reduction="none"),
        TAILS,
        scales=(1e-20, 1e25),
    ),
    "kl_div": Row(
        lambda x: F.kl_div(x, nb.where(PAD, 0, nb.ones_like(x) / 4)), (WIDE,), hidden=(PAD,)
    ),
    "nll_loss": Row(lambda x: F.nll_loss(x, TOKENS, [1, 2, 3, 4]), (OFFSET,), hidden=(PAD,)),
    "cross_entropy": Row(
        lambda x: F.cross_entropy(x, TOKENS, label_smoothing=0.1), (OFFSET,), hidden=(PAD,)
    ),
    "cross_entropy (sure)": pointwise(
        lambda x: F.cross_entropy(x, LABELS, reduction="none"), SURE, scales=(1e-20, 1e25)
    ),
    "cross_entropy_loss": Row(
        lambda x: F.cross_entropy_loss(x, np.eye(4)[TOKENS % 4] * ~PAD), (WIDE,), hidden=(PAD,)
    ),
}
# These make arrays, or modules, and take no floats.
NO_FLOATS = (
    "Module finetune functional initializers optim one_hot using_key he_normal xavier_normal"
)


def test_every_public_layer_loss_and_activation_has_a_row():
    layers = {name for name in nn.finetune.__all__ if isinstance(getattr(nn.finetune, name), type)}
    named = {word for name in ROWS for word in name.split() if word[0] != "("}
    assert {*nn.__all__, *F.__all__, *layers} - set(NO_FLOATS.split()) == named


def derivatives(row, args):
    """The value, a derivative in forward mode, and a gradient for each input and weight."""
    weights = lambda x: (np.cos(np.arange(x.size)).reshape(x.shape) * 4 + 2).round() / 4
    like = lambda x: nb.asarray(weights(x), dtype=x.dtype)
    out, pull_back = nb.vjp(row.call, *args)
    tangent = nb.jvp(row.call, args, nb.tree_map(like, args))[1]
    return [out, tangent, *nb.tree_leaves(pull_back(like(out)))]


@functools.cache
def model(name):
    rng, make = np.random.default_rng(1), ROWS[name].make
    moved = lambda x: np.asarray(x.detach(), "float64") + rng.normal(0, 0.2, x.shape)
    with nn.using_key(KEY):
        return () if make is None else (nb.tree_map(moved, make()),)


def arguments(name, dtype, inputs=None):
    args = (*model(name), *(inputs or ROWS[name].inputs))
    return nb.tree_map(lambda x: nb.asarray(np.asarray(x).astype(dtype)), args)


def results(name, backend, args):
    return [np.asarray(x, "float64") for x in function(name, backend)(args)]


@functools.cache
def function(name, backend):
    run = lambda args: derivatives(ROWS[name], args)
    return run if backend == "eager" else nb.compile(run, backend=backend, fullgraph=True)


def assert_near_float64(name, backend, args, dtype, ulps):
    row, info = ROWS[name], ml_dtypes.finfo(dtype)
    exact = results(name, "eager", nb.tree_map(lambda x: x.astype("float64"), args))
    largest = max(abs(x).max() for x in exact[2:])
    for i, (found, right) in enumerate(zip(results(name, backend, args), exact, strict=True)):
        if abs(right).max() < float(info.max):
            # A gradient that is zero by symmetry, like that of the keys' bias, is all rounding.
            size = max(abs(right).max(), (i > 1) * largest * (1 if row.roundings > 4 else 1e-3))
            size = abs(right) if row.pointwise else size
            slack = ulps * float(info.eps) * size + 4 * float(info.tiny)
            assert (abs(found - right) <= slack).all(), (i, found, right)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ROWS)
def test_a_row(name, backend):
    row = ROWS[name]
    for dtype in (nb.bfloat16, nb.float16)[: 2 if backend == "eager" else 1]:
        args = arguments(name, dtype)
        assert {x.dtype for x in function(name, backend)(args)} == {dtype}
        assert_near_float64(name, backend, args, dtype, row.roundings)
    for scale in 1, *row.scales:
        args = arguments(name, "float32", [x * scale for x in row.inputs])
        assert_near_float64(name, backend, args, "float32", 500)
    expected = results(name, backend, arguments(name, "float32"))
    for fill in (np.nan, np.inf, -np.inf, 1e18) if row.hidden else ():
        inputs = [np.where(hidden, fill, x) for hidden, x in zip(row.hidden, row.inputs)]
        for a, b in zip(results(name, backend, arguments(name, "float32", inputs)), expected):
            np.testing.assert_allclose(a, b, rtol=1e-6, equal_nan=False, err_msg=str(fill))


@pytest.fixture(params=BACKENDS)
def run(request):
    backend = request.param
    compiled = lambda f: f if backend == "eager" else nb.compile(f, backend=backend)
    return lambda f, *args: compiled(f)(*args)


def test_a_query_that_sees_nothing_gives_zero(run):
    q, v = nb.ones((2, 1)), nb.asarray([[1.0], [100.0]])
    attend = lambda v, mask: F.scaled_dot_product_attention(q, q, v, mask, is_causal=True)
    assert run(attend, v, nb.asarray([False, True])).tolist() == [[0], [100]]
    mask = nb.asarray([[-np.inf, -np.inf], [0, -np.inf]])
    assert run(nb.grad(lambda v: attend(v, mask)[1, 0]), v).tolist() == [[1], [0]]


@pytest.mark.parametrize("broken", range(3))
def test_a_nan_that_can_be_seen_shows_in_the_result_and_the_gradient(run, broken):
    inputs, attend = normal(3, 4, 2).astype("float32"), nn.MultiHeadAttention(2, 1)
    inputs[broken, 2, 0] = np.nan
    for f in F.scaled_dot_product_attention, attend:
        out = run(lambda x, f=f: f(*x, is_causal=True), inputs)
        assert nb.isnan(out).all(-1).tolist() == [False, False, True, broken > 0]
    grads = run(nb.grad(lambda m: (m(*inputs, is_causal=True) ** 2).sum()), attend)
    assert nb.isnan(grads.v_proj.weight).all()


def test_results_that_16_bit_intermediates_would_lose(run):
    qkv = [[2, 2, 0, 0]], [[256, 0, 0, 0], [256, 1, 0, 0]], [[0], [1]]
    out = run(F.scaled_dot_product_attention, *(nb.asarray(x, nb.bfloat16) for x in qkv))
    assert out.item() == pytest.approx(0.731, abs=0.002)
    assert run(F.mse_loss, nb.asarray([300, 0, 0, 0], nb.float16), 0).item() == 22496
    assert run(F.l1_loss, nb.asarray([256], nb.bfloat16), nb.asarray([257])).item() == 1


def test_slopes_of_16_bit_values_that_have_rounded_to_one(run):
    x = nb.asarray(7, nb.bfloat16)
    assert run(nb.grad(nb.sigmoid), x).item() == pytest.approx(9.10e-4, rel=0.01)
    assert run(nb.grad(nb.tanh), x / 2).item() == pytest.approx(3.64e-3, rel=0.01)


def test_gelu_far_below_zero(run):
    for dtype, rtol in ("float32", 2e-5), ("float64", 1e-13):
        x = np.linspace(-12, 6, 1153)
        np.testing.assert_allclose(run(nb.gelu, x.astype(dtype)), x * special.ndtr(x), rtol)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("by_map", [False, True])
def test_running_statistics_of_a_16_bit_layer_keep_moving(backend, by_map):
    norm, x = nn.BatchNorm(1), nb.asarray([[99], [101]], nb.bfloat16)
    norm = nb.tree_map(lambda x: x.astype(nb.bfloat16), norm) if by_map else norm.to(nb.bfloat16)
    step = norm if backend == "eager" else nb.compile(norm, backend=backend)
    for _ in range(100):
        out = step(x)
    assert out.dtype == norm.eval()(x).dtype == nb.bfloat16
    assert norm.running_mean.item() == pytest.approx(100, abs=0.01)
    assert norm.running_var.item() == pytest.approx(2, abs=0.001)


def test_a_16_bit_batch_norm_loads_statistics_of_either_width(tmp_path):
    like = nn.BatchNorm(2).to(nb.bfloat16)
    for saved in like, nb.tree_map(lambda x: x.astype(nb.bfloat16), like):
        nb.save_checkpoint(tmp_path / "norm", nb.tree_map(lambda x: x + 2, saved))
        loaded = nb.load_checkpoint(tmp_path / "norm", like)
        assert loaded.running_var.dtype == nb.float32 and loaded.running_var.tolist() == [3, 3]
