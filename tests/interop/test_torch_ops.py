"""Rules against PyTorch: values, dtypes and gradients, in float64. A family is one conversion."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from torch_models import Function, torch

import nabla as nb

pytestmark = pytest.mark.peers
F, nn = torch.nn.functional, torch.nn

# Each line is an expression in x (n, 4, 6, 7), which is normal, m = x[:, :, 0], (n, 4, 7), and
# v and i (n, 4), of which i has integers from 0 to 3. k holds points where functions have kinks.
FAMILIES = {
    "arithmetic": """
        m.abs().log() + m.exp() + m.expm1() + m.exp2() + m.abs().log1p() + m.abs().log2()
        m.sin() + m.cos() + m.tan() + m.sinh() + m.cosh() + m.tanh() + m.sinc() + m.abs().log10()
        (m / 9).asin() + 2 * (m / 9).acos() + m.atan() + m.asinh() + (m / 9).atanh()
        m.erf() + 2 * m.erfc() + (m / 9).erfinv() + m.abs().lgamma() + m.abs().digamma()
        m.abs().sqrt() + m.abs().rsqrt() + m.reciprocal() + m.square() + m.sign() - m
        m.floor() + 2 * m.ceil() + 3 * m.round() + 5 * m.trunc() + m.round(decimals=1) + m.frac()
        torch.add(m, m.flip(1), alpha=2) * torch.sub(m, 3, alpha=0.5) / (7 - m)
        m**2 + 2**m + m.abs() ** m + m**-1 + m % 0.3 + m.fmod(0.3)
        torch.atan2(m, m.flip(1)) + torch.hypot(m, m.flip(1)) + torch.logaddexp(m, m.flip(1))
        torch.max(m, m.flip(1)) + 2 * torch.minimum(m, m.flip(2)) + torch.xlogy(m, m.abs())
        m.div(0.3, rounding_mode="trunc") + torch.lerp(m, m.flip(1), 0.3) + m.addcmul(m, m, value=2)
        torch.where(m > 0, m, 0.1) + m.masked_fill(m < 0, 2) + (1 / (m * (m > 0))).isinf()
        k.clamp(-1, 1) + k.clamp_min(0) + 2 * k.clamp(max=3) + k.abs() + k.clamp(k.flip(0))
    """,
    "promotion": """
        i / 3, i * 0.5, i // 2, (i - 2).div(2, rounding_mode="trunc"), (i - 2) % 3, i.sqrt(), i**2
        i.int() + i[0, 0], i.int() + i, i.to(torch.uint8) + i.to(torch.int8), i.half() + i
        m.float() * m[0, 0, 0], m.float() * m, i + m[0, 0, 0], m.detach().half()
        m.detach().bfloat16()
        (i > 1) + (i > 2), (i > 1) * (i < 3), (i > 1) + 1, (i > 1) * 2.5, (i > 1).sum()
        i.int().sum()
        i > 1.5, i == m[..., 0].round(), i.float() * 0.1 == torch.tensor(0.1, dtype=torch.float64)
        ~(i > 1) | (i == 0) ^ (i != 2), i & 1, i << 2, i >> 1, torch.logical_and(i, m[..., 0])
        m.long(), i.bool(), i.type_as(m), i.to(m), i.int().cumsum(1), i.sum(dtype=torch.float32)
        torch.cat([i, m[..., 0]], 1), torch.where(i > 1, i, 0.5), i.clamp(0.5, 2.5), i.clamp(1, 2)
    """,
    "activations": """
        F.relu(k), F.relu6(k), F.leaky_relu(k, 0.2), F.hardtanh(k), F.elu(k, 0.5), F.selu(k)
        F.celu(k, 2), F.hardswish(k), F.hardsigmoid(k), F.softplus(k, 2, 3), F.mish(k), F.silu(k)
        F.gelu(k), F.gelu(k, approximate="tanh"), F.logsigmoid(k), k.sigmoid(), F.softsign(k)
        F.softshrink(m), F.hardshrink(m), F.tanhshrink(m), F.threshold(m, 0.1, 2), F.glu(m, 1)
        F.prelu(m, m[0, :, 0]), m.softmax(1), m.log_softmax(-1), F.softmin(m, 1)
    """,
    "shapes": """
        x.flatten(1, 2), x.unflatten(2, (2, -1)), x.permute(0, 3, 1, 2), x.mT, m[0].T, m[0].t()
        x[:, 1:, ::2, -3:], x[:, -1, None], x.narrow(2, 1, 3), m[:, :1].squeeze(1), m.squeeze(1)
        m[:, :1].expand(2, -1, 3, -1), m.repeat(2, 1, 2, 1), m.repeat_interleave(2, 1)
        m.movedim(1, 2)
        *m.split(3, 2), *m.split([1, 3], 1), *m.chunk(3, 1), *m.unbind(1), torch.stack([m, -m], -1)
        m.roll(2, 1), m.roll(3), m.tril(1), m.triu(-1), m.diagonal(1, 1, 2), m.unfold(2, 3, 2)
        F.pad(x, (1, 2, -1, 1), value=3), F.pad(x, (2, 1, 1, 0), "reflect"), F.pad(m, (1, 2))
        F.pad(x, (2, 1, 0, 3), "replicate"), F.pad(m, (2, 1), "circular"), F.pixel_shuffle(x, 2)
        torch.arange(m.shape[0]), torch.arange(1, 2, 0.25), torch.linspace(0, 1, 5), torch.eye(3)
        torch.full_like(m, 2), m.new_ones(3), m.new_full((2,), 0.1), torch.zeros_like(i)
        torch.tensor([1, 2])
    """,
    "indexing": """
        m[:, i[0]], x[:, i[0], :, i[1]], m[torch.arange(m.shape[0])[:, None], i]
        m.index_select(2, i[0])
        m.gather(2, i[:, :2, None]), F.one_hot(i, 5), F.embedding(i, m[0], padding_idx=1)
        m.scatter(2, i[..., None], m[..., :1] * 2), m.scatter(2, i[..., None], 5)
        m[..., 0].scatter_add(1, i, m[..., 1])
        m.index_add(1, i[0], m * 2), m.index_fill(1, i[0], 3), m.index_put((i[0] % 2,), m[0], True)
        *(v.scatter_reduce(1, i, m[..., 1], how, include_self=False) for how in ("mean", "amax"))
    """,
    "reductions": """
        m.sum(), m.sum((0, 2), True), m.mean(1), m.prod(2), m.amax((1, 2)), m.amin(1), m.max()
        m.min()
        *m.max(1), *m.min(2, True), *(k * 0).max(0), m.argmax(), m.argmin(1), m.logsumexp(1)
        m.var(), m.var(1, unbiased=False), m.std(2, correction=2, keepdim=True)
        *torch.var_mean(m, 1)
        m.norm(dim=1), m.norm(1), F.normalize(m), (m > 1).any(1), (m > -1).all(2), (m > 0).any()
        m.cumsum(1), m.cumprod(2), *m.sort(1, True), *m.topk(2), *m.topk(2, 1, False), m.argsort(1)
        m @ m.mT, torch.baddbmm(m[..., :4], m, m.mT, beta=2, alpha=3)
        torch.einsum("nab,ncb->nca", m, m), torch.cdist(m, m), torch.cdist(m, m[0] + 1, 1)
        F.linear(m, m[0], m[1, :, 0]), F.cosine_similarity(m, m.flip(2)), torch.outer(k, k)
    """,
    "norms": """
        F.layer_norm(x, (6, 7), x[0, 0], x[0, 1], 0.1), F.rms_norm(m, (7,), m[0, 0])
        F.group_norm(x, 2, m[0, :, 0], m[0, :, 1]), F.instance_norm(x, weight=m[0, :, 0])
        F.batch_norm(m, None, None, m[0, :, 0], training=True), F.local_response_norm(x, 2)
        F.scaled_dot_product_attention(x, x.flip(2), -x, is_causal=True, scale=0.3)
        F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], x[..., :6], enable_gqa=True)
        F.scaled_dot_product_attention(m, m, m, i[..., None] > i[:, None])
    """,
    "windows": """
        F.conv2d(x, x[0, :, None, :2, :3].repeat(1, 2, 1, 1), m[0, :, 0], (2, 1), (1, 2), (1, 2), 2)
        F.conv1d(m, x[0, :, :4, :3], padding="same")
        F.conv3d(x[:, None], x[:2, None, :2, :2, :2], stride=2)
        F.conv_transpose2d(x, x[0, :, None, :3, :2], None, 2, 1, 1, 2)
        F.conv_transpose1d(m, x[0], stride=3)
        F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, ceil_mode=True)
        F.max_pool1d(m, 2, 1, dilation=2), F.max_pool2d(x - x.detach() + x.round(), 3, 2, 1)
        *F.max_pool2d(x - x.detach() + x.round(), 3, 2, 1, return_indices=True)
        F.max_unpool1d(*F.max_pool1d(m, 2, return_indices=True), 2)
        F.max_pool3d(x[:, None], 2), F.avg_pool1d(m, 2)
        F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)
        F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool2d(x, 2, 2, 1, True)
        F.avg_pool2d(x, 2, divisor_override=3)
        F.adaptive_avg_pool2d(x, (3, 4)), F.adaptive_avg_pool1d(m, 1)
        *F.adaptive_max_pool2d(x, (4, 3), True)
        *(resize(x, (9, 5), mode=mode) for mode in ("nearest-exact", "bilinear", "bicubic"))
        *(resize(x, scale_factor=1.7, mode=mode) for mode in ("nearest", "bilinear", "bicubic"))
        *(resize(x, (4, 11), mode=mode, align_corners=True) for mode in ("bilinear", "bicubic"))
        resize(m, scale_factor=2, mode="linear"), resize(x[:, None], scale_factor=2)
        F.unfold(x, 2), F.grid_sample(x, x[..., :2], align_corners=False)
        (F.max_pool2d(x, 1) + x).relu() * x[:, :1], F.prelu(F.avg_pool2d(x, 2), m[0, :, 0])
    """,
    "losses": """
        F.mse_loss(m, m.flip(1)), F.l1_loss(m, m.flip(1), reduction="sum")
        F.smooth_l1_loss(m, m.flip(1))
        F.huber_loss(m, m.flip(1), reduction="none")
        F.kl_div(m, m.softmax(1), reduction="batchmean")
        F.binary_cross_entropy(m.sigmoid(), (m > 0.5).double(), m.detach().abs())
        F.binary_cross_entropy_with_logits(k, k.detach().sigmoid() / 2, pos_weight=k.detach().abs())
        F.cross_entropy(m.mT, i, ignore_index=1), F.nll_loss(m[..., 0], i[:, 0], reduction="none")
        F.cross_entropy(m.mT, i, m[0, 0].detach().abs(), ignore_index=2, label_smoothing=0.2)
        F.cross_entropy(m, m.flip(2).softmax(1), label_smoothing=0.1)
        F.cross_entropy(m[0, 0], i[0, 0])
        F.cross_entropy(m[..., 0], i[:, 0], reduction="none")
        F.cross_entropy(m.mT, i, reduction="none")
    """,
}
KINKS = [-800.0, -3, -1, -0.5, 0, 1, 3, 6, 800]


def arguments(size):
    torch.manual_seed(size)
    x, k = torch.randn(size, 4, 6, 7).double(), torch.tensor(KINKS).double()
    return x.requires_grad_(), k.requires_grad_(), torch.randint(4, (size, 4))


def assert_agree(theirs, size=3):
    """For a module from `arguments` to a dict of tensors. It runs at another size than it saw."""
    ours, (x, k, i) = nb.from_torch(theirs, *arguments(2)), arguments(size)
    expected, found = theirs(x, k, i), ours(x, k, i)
    for name, y in expected.items():
        assert str(found[name].dtype) == str(y.dtype).removeprefix("torch."), name
        tolerance = 1e-6 if y.element_size() > 2 else 1e-2
        assert_allclose(
            found[name].detach().astype("float64"),
            y.detach().double(),
            tolerance,
            1e-9,
            err_msg=name,
            strict=True,
        )
    weights = {name: torch.randn_like(y) for name, y in expected.items() if y.requires_grad}

    def total(outputs):
        return sum((outputs[name] * w).sum() for name, w in weights.items())

    grads = nb.compile(nb.grad(lambda x, k: total(ours(x, k, i)), (0, 1)), fullgraph=True)(x, k)
    for a, b in zip(grads, torch.autograd.grad(total(expected), (x, k), materialize_grads=True)):
        assert_allclose(a, b, 1e-5, 1e-6)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family(family):
    def outputs(x, k, i):
        assert x.shape[1:] == (4, 6, 7) and i.shape == x.shape[:2]  # which makes tracing quicker
        names = {"torch": torch, "F": F, "x": x, "k": k, "i": i, "m": x[:, :, 0]}
        names |= {"v": x[:, :, 0, 0], "resize": F.interpolate}
        lines = FAMILIES[family].strip().splitlines()
        return {
            f"{line} [{n}]": y for line in lines for n, y in enumerate(eval(f"[{line}]", names))
        }

    assert_agree(Function(outputs))


def test_writes_in_place_reach_every_view():
    def outputs(x, k, i):
        assert x.shape[1:] == (4, 6, 7)
        y = x * 2
        row, before = y[:, 1], y.clone()
        row.mul_(3).sub_(1)
        y[..., ::2] += 1
        y[:, i[0, :1]] = 7.0
        y[y > 5] = -1
        y.transpose(2, 3)[:, 0, 1].copy_(x[:, 1, :, 0])
        y.view(y.shape[0], -1)[:, :3].zero_()
        return {
            "y": y,
            "row": row,
            "before": before,
            "k": k.clone().clamp_(0).masked_fill_(k > 4, 1),
        }

    assert_agree(Function(outputs))


@pytest.mark.parametrize("in_place", [False, True])
def test_no_grad_and_detach_stop_the_gradient(in_place):
    def outputs(x, k, i):
        with torch.no_grad():
            scale = x.abs().max(1, True).values
            with torch.enable_grad():
                kept = x.sin()
        y = x / scale + kept + x.detach() ** 2 + x.data.cos()
        return {"y": y.add_(k[4]) if in_place else y}

    assert_agree(Function(outputs))


def test_recurrent_and_transformer_layers():
    class Layers(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(7, 5, 2, proj_size=3, bias=False)
            self.gru = nn.GRU(7, 7, bidirectional=True, batch_first=True)
            self.rnn, self.cell = nn.RNN(7, 2, nonlinearity="relu"), nn.LSTMCell(7, 3)
            self.block = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
            self.attention = nn.MultiheadAttention(7, 1, batch_first=True)

        def forward(self, x, k, i):
            m = x[:, :, 0]
            y, (h, c) = self.lstm(m)
            padding = torch.arange(4) > i[:, :1]
            found = y, h, c, *self.gru(m, m.transpose(0, 1)[:2]), *self.rnn(m), *self.cell(m[:, 0])
            found += self.block(x[..., 0], src_key_padding_mask=padding), *self.attention(m, m, m)
            return {str(n): y for n, y in enumerate(found)}

    assert_agree(Layers().double().eval())


def test_shapes_that_depend_on_values_run_eagerly():
    ours = nb.from_torch(Function(lambda x: (x[x > 0], x.nonzero())), torch.randn(5))
    positive, places = ours(np.float32([1, 0, -2, 3]))
    assert positive.tolist() == [1, 3] and places.tolist() == [[0], [2], [3]]


def test_gumbel_softmax_draws_each_class_with_its_probability():
    ours = nb.from_torch(Function(lambda x: F.gumbel_softmax(x, hard=True)), torch.zeros(2, 3))
    nb.seed(0)
    odds = np.float32([0.1, 0.2, 0.7])
    assert_allclose(ours(np.log(np.tile(odds, (4000, 1)))).mean(0), odds, atol=0.03)
