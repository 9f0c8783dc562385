"""The converted module: its state, its modes, its shapes, its errors and its files."""

import collections
import copy
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch_models
from numpy.testing import assert_allclose
from torch_models import Function, torch

import nabla as nb
from nabla.interop.torch.rules import table

pytestmark = pytest.mark.peers
nn = torch.nn
IDS = torch.tensor([[1, 2, 3], [4, 0, 1]])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(5, 4), nn.Linear(4, 5, bias=False)
        self.head.weight = self.embed.weight
        shared = nn.Linear(4, 4)
        self.layers = nn.Sequential(shared, nn.Tanh(), nn.Dropout(0.5), shared, nn.LayerNorm(4))
        self.layers[4].bias.requires_grad = False
        self.register_buffer("shift", torch.randn(4))
        self.register_buffer("scale", torch.rand(4), persistent=False)
        self.constant = torch.randn(5)

    def forward(self, ids, power=1):
        return (
            self.head(self.layers(self.embed(ids) * self.scale + self.shift)) ** power
            + self.constant
        )


@pytest.fixture(scope="module")
def converted():
    return nb.from_torch(Net().eval(), IDS)


@pytest.fixture
def ours(converted):
    return copy.deepcopy(converted)


def loss(model, ids):
    return (model(ids) ** 2).mean()


def test_names_ties_buffers_and_frozen_flags_are_kept(ours):
    theirs = Net()
    flags = lambda module: {name: x.requires_grad for name, x in module.named_parameters()}
    assert flags(ours) == flags(theirs) and list(ours.state_dict()) == list(theirs.state_dict())
    assert [name for name, _ in ours.named_buffers()] == ["shift", "scale"]
    assert ours.layers[0] is ours.layers[3] and ours.head.weight is ours.embed.weight
    assert not nb.grad(loss)(ours, IDS).layers[-1].bias.any()


@pytest.mark.parametrize("style", ["functional", "imperative"])
def test_training_follows_pytorchs_and_the_weights_go_back(ours, style):
    theirs, back, optim = Net().eval(), Net().eval(), nb.nn.optim
    optimizer, state = torch.optim.SGD(theirs.parameters(), 0.1), optim.sgd_init(ours)
    step = nb.compile(lambda m, s: optim.sgd_update(m, nb.grad(loss)(m, IDS), s, lr=0.1))
    for _ in range(3):
        optimizer.zero_grad(), loss(theirs, IDS).backward(), optimizer.step()
        if style == "functional":
            ours, state = step(ours, state)
        else:
            loss(ours, IDS).backward(), optim.SGD(ours.parameters(), lr=0.1).step()
    back.load_state_dict({k: torch.from_dlpack(x) for k, x in ours.state_dict().items()})
    torch.testing.assert_close(back.state_dict(), theirs.state_dict())
    ours.load_state_dict(Net().state_dict())
    assert_allclose(loss(ours, IDS).item(), loss(Net().eval(), IDS).item(), rtol=1e-5)
    assert step.stats.misses <= 1


def test_forward_mode_hessian_products_and_vmap(ours):
    theirs, name = Net().eval(), "layers.0.weight"
    f = lambda w: (torch.func.functional_call(theirs, {name: w}, IDS) ** 2).mean()
    w, v = theirs.layers[0].weight.detach(), torch.randn(4, 4)
    direction = nb.tree_map(nb.zeros_like, ours)
    direction.layers[0].weight = nb.asarray(v)
    _, slope = nb.jvp(lambda m: loss(m, IDS), (ours,), (direction,))
    assert_allclose(slope.item(), torch.autograd.functional.jvp(f, w, v)[1], rtol=1e-4)
    product = nb.jvp(nb.grad(lambda m: loss(m, IDS)), (ours,), (direction,))[1]
    assert_allclose(
        product.layers[0].weight.detach(), torch.autograd.functional.hvp(f, w, v)[1], 1e-3, 1e-5
    )
    assert_allclose(nb.vmap(lambda x: ours(x[None])[0])(IDS).detach(), theirs(IDS).detach(), 1e-4)
    with pytest.raises(ValueError, match=r"ids\[None\]"):
        nb.vmap(ours)(IDS)


def test_one_trace_serves_dynamic_sizes(ours):
    f = nb.compile(lambda ids: ours(ids), dynamic_dims={0: {0: "batch", 1: "length"}})
    for ids in (IDS, IDS[:1], IDS.repeat(2, 3)):
        assert_allclose(f(ids).detach(), Net().eval()(ids).detach(), 1e-4)
    assert f.stats.misses == 1


def test_dropout_follows_the_mode_and_differs_between_examples_and_calls():
    ours = nb.from_torch(
        nn.Sequential(nn.Dropout(0.25), nn.Dropout1d(0.5)), x := torch.ones(2, 200, 20)
    )
    f = nb.compile(nb.vmap(lambda x: ours(x[None])[0]))
    first = np.asarray(f(x))
    assert_allclose(np.unique(first), [0, 8 / 3], 1e-6)
    assert abs(first.any(-1).mean() - 0.5) < 0.1 and abs(first.mean() - 1) < 0.2
    assert (first[0] != first[1]).any() and (first != f(x)).any()
    ours[0].eval()
    with pytest.raises(RuntimeError, match="some parts are in training"):
        ours(x)
    assert (ours.eval()(x) == 1).all() and (f(x) == 1).all()


def test_the_original_is_unchanged_and_its_mixture_of_modes_is_kept():
    theirs = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(3).eval(), nn.BatchNorm1d(3))
    x, before = torch.randn(4, 3), copy.deepcopy(theirs.state_dict())
    example, seed = x.clone(), torch.get_rng_state()
    ours = nb.from_torch(theirs, example)
    found = ours(example)
    torch.testing.assert_close((theirs.state_dict(), example), (before, x))
    assert [m.training for m in theirs] == [True, False, True] and seed.equal(torch.get_rng_state())
    assert_allclose(found.detach(), theirs(x).detach(), atol=1e-5)
    assert [ours[i].num_batches_tracked.item() for i in (1, 2)] == [0, 1]
    with pytest.raises(ValueError, match="shape|fewer than two"):
        ours(x[:1])


def test_closures_hooks_and_computed_weights_use_the_converted_parameters():
    class Tangled(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(2, 2), nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
            self.call, self.calls = lambda x: self.a(x), []
            self.a.register_forward_hook(lambda module, inputs, y: self.b(y))

        def forward(self, x):
            self.calls.append(1)
            return self.call(x)

    ours = nb.from_torch(theirs := Tangled(), x := torch.randn(3, 2))
    assert theirs.calls == []
    loss(theirs, x).backward()
    for name, found in nb.grad(loss)(ours, x).state_dict().items():
        assert_allclose(found, theirs.get_parameter(name).grad, 1e-4, 1e-6)


@pytest.mark.parametrize("size", [1, 3])
def test_a_branch_on_a_batch_of_one_is_traced_both_ways(size):
    theirs = Function(lambda x: x * 2 if x.shape[0] == 1 else x + x.shape[0])
    ours = nb.from_torch(theirs, torch.ones(size, 2))
    for x in (torch.ones(1, 2), torch.ones(5, 3)):
        assert ours(x).tolist() == theirs(x).tolist()


@pytest.mark.parametrize(
    "function, shape, message",
    [
        (lambda x: x if x.shape[1] < 6 else -x, (2, 6), r"shape\[1\] < 6, but .* \(2, 6\)"),
        (lambda x: x if x.shape[1] % 2 == 0 else -x, (2, 3), r"shape\[1\] % 2"),
        (lambda x: sum(x[:, t] for t in range(x.shape[1])), (2, 5), r"shape\[1\] == 4"),
        (lambda x: x.squeeze().sum(-1), (2, 1), "traced for"),
    ],
)
def test_a_shape_that_the_trace_does_not_hold_for_is_an_error(function, shape, message):
    ours = nb.from_torch(Function(function), torch.ones(2, 4))
    assert ours(x := torch.randn(3, 4)).tolist() == pytest.approx(function(x).numpy(), abs=1e-6)
    with pytest.raises(ValueError, match=message):
        ours(torch.ones(shape))


def test_arguments_go_by_name_and_must_be_like_the_examples(ours):
    assert ours(ids=IDS.int().numpy(), power=1).tolist() == ours(IDS).tolist()
    with pytest.raises(TypeError, match=r"\['ids'\], but got \['ids', 'power'\]"):
        ours(IDS, 2)
    with pytest.raises(TypeError, match="ids is float32, but the example's was int64"):
        ours(IDS.float())
    with pytest.raises(IndexError, match=r"test_torch_module.py:\d+ .* the index -1"):
        ours(IDS - 1)
    with pytest.raises(TypeError, match="runs only as a whole"):
        ours.embed(IDS)
    with pytest.raises(ValueError, match="embed.weight was converted as float32"):
        ours.to(nb.float16)(IDS)
    with pytest.raises(TypeError, match="expected a torch.nn.Module"):
        nb.from_torch(torch.relu, IDS)


def test_containers_and_constants_go_in_and_come_out():
    Pair = collections.namedtuple("Pair", "total rest")
    theirs = Function(lambda d, n: Pair(d["a"] * n + d["b"][0], [None, "text", d["a"].shape[0]]))
    x = nb.ones(2, nb.bfloat16)
    ours = nb.from_torch(theirs, {"a": x, "b": [x]}, n=3)
    out = ours({"b": [2 * x], "a": x}, n=3)
    assert (out.total.dtype, out.total.tolist(), out[1]) == (x.dtype, [5, 5], [None, "text", 2])
    with pytest.raises(ValueError, match="n was 3 in the example"):
        ours({"a": x, "b": [x]}, n=4)


def test_one_error_names_every_op_without_a_rule_and_a_user_adds_one(monkeypatch):
    monkeypatch.setattr(table, "RULES", dict(table.RULES))

    def function(x, ids):
        y = torch.special.i0e(x)
        z = torch.nn.functional.embedding(ids, x, scale_grad_by_freq=True)
        return y + torch.special.bessel_j0(x), z

    with pytest.raises(NotImplementedError) as error:
        nb.from_torch(Function(function), torch.ones(5, 2), IDS)
    first = function.__code__.co_firstlineno
    for offset, op in enumerate(["special_i0e", "embedding", "special_bessel_j0"], 1):
        assert error.match(rf"aten.{op}.*\n +at test_torch_module.py:{first + offset} ")

    @torch.library.custom_op("nabla_tests::cube", mutates_args=())
    def cube(x: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
        return scale * x**3

    cube.register_fake(lambda x, scale=1.0: torch.empty_like(x))
    nb.torch_rule(cube)(lambda x: x**3)
    ours = nb.from_torch(Function(cube), torch.ones(2))
    assert nb.grad(lambda x: ours(x).sum())(nb.asarray([1.0, 2.0])).tolist() == [3, 12]
    with pytest.raises(NotImplementedError, match="does not take argument 2"):
        nb.from_torch(Function(lambda x: cube(x, 2.0)), torch.ones(2))


def test_what_cannot_be_traced_is_an_error_in_the_mode_that_needs_it():
    class Skipping(nn.Module):
        def forward(self, x):
            return -x if self.training and x.sum() > 0 else x

    with pytest.raises(RuntimeError, match="could not export Skipping"):
        nb.from_torch(Skipping(), torch.ones(2))
    ours = nb.from_torch(Skipping().eval(), torch.ones(2))
    with pytest.raises(RuntimeError, match=r"cannot run after train\(\)"):
        ours.train()(nb.ones(2))


def test_a_backward_rule_that_is_lost_is_a_warning():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 1)
        backward = staticmethod(lambda context, grad: -grad)

    with pytest.warns(nb.errors.NablaWarning, match="without Reversed.backward"):
        nb.from_torch(Function(Reversed.apply), torch.ones(2))


def test_it_trains_and_checkpoints_where_pytorch_cannot_be_imported(ours, tmp_path):
    (tmp_path / "model").write_bytes(pickle.dumps(ours))
    code = f"""if True:
        import pickle, sys
        sys.modules["torch"] = None
        import nabla as nb
        model = pickle.load(open("model", "rb"))
        grads = nb.grad(lambda m: (m(nb.asarray({IDS.tolist()})) ** 2).mean())(model)
        nb.save_checkpoint("grads", grads)
    """
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    found = nb.load_checkpoint(tmp_path / "grads", ours)
    assert nb.tree.all(nb.tree_map(nb.allclose, found, nb.grad(loss)(ours, IDS)))


def test_the_example_trains_the_unfrozen_weights_alone():
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples/minilm_dp_sgd.py"))
    theirs, inputs = torch_models.model("bert"), torch_models.batch("bert", 8, 4)
    theirs.bert.embeddings.requires_grad_(False)
    before = copy.deepcopy(theirs.state_dict())
    main["fine_tune"](theirs, inputs, torch.arange(8) % 2, steps=2)
    changed = [name for name, x in theirs.state_dict().items() if not x.equal(before[name])]
    assert changed == [name for name, x in theirs.named_parameters() if x.requires_grad]
