"""Writes that autograd does not see, and buffers that are assigned, against PyTorch."""

import pytest
from numpy.testing import assert_allclose
from torch_models import torch

import nabla as nb

pytestmark = pytest.mark.peers


class Stateful(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, torch.nn.Linear(4, 4)
        self.register_buffer("mean", torch.ones(4))

    def forward(self, x):
        return self.function(self, self.linear(x))


def assigned(self, h):
    before = self.mean
    self.mean = 0.5 * self.mean + h.detach().mean(0)
    return h * self.mean + before


def through_data(self, h):
    self.mean.data.copy_(h.mean(0))
    return h * self.mean


def under_no_grad(self, h):
    mean = h.mean(0)
    with torch.no_grad():
        self.mean.copy_(mean)
    return h * self.mean


def straight_through(self, h):
    h.data.clamp_(-0.2, 0.2)
    h.detach()[:, 0].mul_(3)
    return h * h


def detached_in_place(self, h):
    return (2 * h).detach_() * h


def likelihood(self, h):
    return torch.distributions.Normal(h, h.exp()).log_prob(2 * h)


@pytest.mark.parametrize(
    "function",
    [assigned, through_data, under_no_grad, straight_through, detached_in_place, likelihood],
)
def test_values_gradients_and_buffers(function):
    torch.manual_seed(0)
    theirs, x = Stateful(function), torch.randn(3, 4)
    ours = nb.from_torch(theirs, torch.randn(2, 4))

    def loss(model):
        y, model = model.apply(x)
        return y.sum(), model

    (value, ours), grads = nb.value_and_grad(loss, has_aux=True)(ours)
    (expected := theirs(x).sum()).backward()
    assert_allclose(value, expected.item(), 1e-5)
    assert_allclose(grads.linear.weight, theirs.linear.weight.grad, 1e-4, 1e-5)
    assert_allclose(ours.mean, theirs.mean, 1e-5, 1e-6)


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda self, h: setattr(self.mean, "data", h[0]), r"write `x.data.copy_\(y\)`"),
        (lambda self, h: h.detach().add_(h), r"write to `x.detach\(\).clone\(\)`"),
        (lambda self, h: setattr(self, "mean", h.detach()), "mean must keep its shape"),
    ],
)
def test_a_write_that_cannot_be_followed_is_refused(function, message):
    with pytest.raises(RuntimeError, match=message):
        nb.from_torch(Stateful(function), torch.randn(2, 4))


def test_a_hook_on_an_activation_warns():
    with pytest.warns(UserWarning, match="hooks that `forward` puts on tensors"):
        nb.from_torch(Stateful(lambda _, h: (h.register_hook(torch.neg), h)[1]), torch.randn(2, 4))
