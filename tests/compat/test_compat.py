"""nabla-ml's spellings, of both generations."""

import numpy as np
import pytest

import nabla as nb

X = np.arange(24, dtype="float32").reshape(2, 3, 4)

# nabla-ml's spelling on the left, and NumPy's on the right.
SAME = """
    nb.arange(3) = np.arange(3, dtype='f')
    nb.ndarange((2, 3, 4)) = x
    nb.array(np.arange(2.0)) = np.arange(2, dtype='f')
    nb.full((2,), 3) = np.full(2, 3, 'f')
    nb.Tensor.ones((2,), dtype=nb.DType.int32) = np.ones(2, 'i')
    nb.Array.from_numpy(np.ones(2)) = np.ones(2)
    nb.hann_window(4) = np.array([0, 0.5, 1, 0.5], 'f')
    nb.div(nb.mul(nb.sub(x, 1), nb.neg(x)), 2) = (1 - x) * x / 2
    nb.sum(x, axes=[0, 1], keep_dims=True) = x.sum((0, 1), keepdims=True)
    x.sum(axes=1) + x.mean(1, False) = x.sum(1) + x.mean(1)
    nb.ops.reduce_max(x, axis=1) = x.max(1)
    nb.argmax(x) = x.argmax(-1)
    nb.minmax(x)['max'] = x.max()
    nb.cumsum(x, exclusive=True) = x.cumsum(-1) - x
    nb.cumsum(x, 1, True, True) = x.sum(1, keepdims=True) - x.cumsum(1)
    nb.squeeze(x[:1, :1]) = x[0, :1]
    nb.unsqueeze(x, axes=[0, -1]) = x[None, ..., None]
    nb.transpose(x) + nb.transpose(x, 1, 2) = 2 * x.mT
    nb.transpose(x, (2, 0, 1)) + x.permute(2, 0, 1) = 2 * x.transpose(2, 0, 1)
    x.transpose(0, 2) + x.transpose((2, 1, 0)) = 2 * x.T
    nb.flatten(x, 1) + x.view(2, -1) = 2 * x.reshape(2, 12)
    x[:, :1].expand(5, -1, 3, 4) = np.broadcast_to(x[:, :1], (5, 2, 3, 4))
    nb.split(x, [1, 3], 2)[1] = x[..., 1:]
    nb.chunk(x, 2, 1)[1] + nb.unbind(x, 1)[2].unsqueeze(1) = 2 * x[:, 2:]
    nb.pad(x[0], [(1, 0), (0, 2)], value=7) = np.pad(x[0], [(1, 0), (0, 2)], constant_values=7)
    nb.pad(x[0, 0], [slice(1, 5)], (6,)) = np.pad(x[0, 0], 1)
    nb.slice_tensor(x, (1, nb.constant(1), -2), (1, 2, 2)) = x[1:, 1:, 2:]
    nb.slice_update(x[0], -1, nb.constant([1, 0]), (2, 4)) = np.where(x[0] < 4, x[0], -1)
    nb.gather(x, nb.constant([1, 1])) = x[[1, 1]]
    nb.scatter(x, [0], x[1:]) = x[[1, 1]]
    nb.scatter((2,), [1], x[0, 0, 3:]) + x[0, 0, :2].at(0, 5) = np.array([5, 4], 'f')
    nb.view_as_real_interleaved(nb.as_interleaved_complex(x).flip(-1)) = x[..., [1, 0, 3, 2]]
    nb.rebind(x, (2, 3, 4)).to('float64').to('cpu').cpu() = x.astype(float)
    x.cast('int8').new_ones((2,)).type_as(x) = np.ones(2, 'f')
    x.logsoftmax().exp().sum(-1) = np.ones((2, 3), 'f')
    nb.realize_all(x, x)[1].realize() * x.numel() * x.rank = x * 72
"""


@pytest.mark.parametrize("line", SAME.strip().splitlines(), ids=str.strip)
def test_spellings(line):
    ours, numpys = (eval(f"lambda x: {code}") for code in line.split(" = "))
    for f in (ours, nb.djit(ours)):
        np.testing.assert_allclose(f(nb.asarray(X)), numpys(X), 1e-6, 1e-7, strict=True)


def test_t_warns_where_the_two_meanings_part():
    with pytest.warns(nb.errors.NablaWarning, match="mT"):
        assert nb.asarray(X).T.shape == (2, 4, 3)


def test_printing():
    assert repr(nb.arange(1, 4)) == "Tensor([1. 2. 3.] : f32[3])"
    assert str(nb.ones((2, 1), "uint8")) == "Tensor(\n  [[1]\n   [1]] : ui8[2,1]\n)"
    assert "sin" in nb.xpr(nb.sin, nb.ones(2))


def test_re_exports_and_housekeeping():
    from nabla.ops import matmul, slice_tensor
    from nabla.transforms import compile, vmap

    assert (matmul, slice_tensor, compile, vmap) == (
        nb.matmul,
        nb.slice_tensor,
        nb.compile,
        nb.vmap,
    )
    x, traces = nb.ones(2, "float16"), []
    assert [id(leaf) for leaf in nb.tensor_leaves({"a": x, "b": [1, "c"]})] == [id(x)]
    with nb.defaults_like(x), nb.config.eager_max_graph_context(True):
        assert nb.zeros(1).dtype == x.dtype and nb.config.EAGER_MAX_GRAPH
    f = nb.compile(lambda x: traces.append(1) or x)
    f(x), f(x), nb._clear_caches(), f(x)
    assert len(traces) == 2
