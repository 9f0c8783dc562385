"""Well-known models give PyTorch's outputs, gradients and per-example norms."""

import functools

import numpy as np
import pytest
import torch_models
from numpy.testing import assert_allclose
from torch_models import batch, torch

import nabla as nb
from nabla.passes import optimize

pytestmark = pytest.mark.peers
NAMES = ["bert", "gpt2", "llama", "t5", "vit", "resnet", "lstm"]
VIEWS = {"broadcast", "reshape", "transpose", "slice", "windows"}


@functools.cache
def pair(name):
    theirs = torch_models.model(name)
    return theirs, nb.from_torch(theirs, **batch(name, 2, 5))


def loss(model, inputs):
    return (model(**inputs)["logits"] + 1).sin().sum()


def example_loss(model, inputs):
    return nb.sin(model(**{k: x[None] for k, x in inputs.items()})["logits"] + 1).sum()


def our_loss(model, inputs):
    return nb.sin(model(**inputs)["logits"] + 1).sum()


def gradients(theirs, inputs):
    names, weights = zip(*theirs.named_parameters())
    return dict(zip(names, torch.autograd.grad(loss(theirs, inputs), weights)))


def assert_close(found, expected):
    """Two dicts. Some gradients are zero but for rounding, so errors count against the largest."""
    scale = max(float(x.abs().max()) for x in expected.values())
    for name, x in expected.items():
        assert_allclose(found[name].detach(), x, rtol=1e-3, atol=2e-5 * scale, err_msg=name)


@pytest.mark.parametrize("name", NAMES)
def test_outputs_and_gradients_at_other_sizes(name):
    theirs, ours = pair(name)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert dict(ours.named_parameters()).keys() == dict(theirs.named_parameters()).keys()
    for size, length in [(1, 3), (3, 9)]:
        inputs = batch(name, size, length)
        assert_close(ours(**inputs), {"logits": theirs(**inputs)["logits"].detach()})
    found = nb.compile(nb.grad(our_loss), fullgraph=True)(ours, inputs)
    assert_close(found.state_dict(), gradients(theirs, inputs))


@pytest.mark.parametrize("name", NAMES)
def test_per_example_norms_and_the_clipped_sum(name):
    (theirs, ours), inputs = pair(name), batch(name, 3, 4)
    each = [gradients(theirs, {k: x[i : i + 1] for k, x in inputs.items()}) for i in range(3)]
    norms = [float(torch.cat([g.flatten() for g in grads.values()]).norm()) for grads in each]
    bound = float(np.median(norms))
    clipped = nb.compile(nb.clipped_grad(example_loss, bound, return_norms=True), fullgraph=True)
    total, found = clipped(ours, inputs)
    assert_allclose(found, norms, rtol=1e-4)
    expected = {k: sum(g[k] * min(1, bound / n) for g, n in zip(each, norms)) for k in each[0]}
    assert_close(total.state_dict(), expected)


def largest_array(program):
    made = (v for e in program.walk() if e.primitive.name not in VIEWS for v in e.outputs)
    return max(v.type.size for v in made)


@pytest.mark.parametrize("name", NAMES[:-1])
def test_clipping_builds_no_gradient_of_the_large_weights(name):
    ours, inputs = pair(name)[1], batch(name, 53, 3)
    program = nb.trace(nb.clipped_grad(example_loss, 1.0), ours, inputs)
    limit = 53 * (4096 if name == "resnet" else 1024)  # 1024 is a 32 by 32 matrix
    assert largest_array(optimize(program)) < limit <= largest_array(program)


def test_clipping_an_lstm_builds_only_the_gradients_that_a_loop_sums():
    ours, inputs = pair("lstm")[1], batch("lstm", 53, 3)
    program = nb.trace(nb.clipped_grad(example_loss, 1.0), ours, inputs)
    assert largest_array(program) == 53 * ours.lstm.weight_ih_l1.size
    assert largest_array(optimize(program)) <= 53 * ours.lstm.weight_hh_l1.size


@pytest.mark.parametrize("name", NAMES[:5])
def test_training_mode_runs_and_is_the_evaluation_but_for_dropout(name):
    ours, inputs = pair(name)[1], batch(name, 2, 4)
    expected = ours(**inputs).logits.detach()
    try:
        found = ours.train()(**inputs).logits.detach()
    finally:
        ours.eval()
    has_dropout = name not in ("llama", "vit")
    assert bool(nb.allclose(found, expected, atol=1e-6)) != has_dropout


def test_a_resnet_in_training_moves_its_statistics_as_pytorch_does():
    theirs, inputs = torch_models.model("resnet").train(), batch("resnet", 4, 0)
    ours = nb.tree_map(nb.copy, pair("resnet")[1]).train()
    with pytest.raises(RuntimeError, match=r"model\.apply"):
        nb.grad(our_loss)(ours, inputs)

    def loss_and_model(model):
        output, model = model.apply(**inputs)
        return nb.sin(output.logits + 1).sum(), model

    grads, ours = nb.compile(nb.grad(loss_and_model, has_aux=True))(ours)
    assert_close(grads.state_dict(), gradients(theirs, inputs))
    for call in (ours, nb.compile(lambda **inputs: ours(**inputs))):
        call(**inputs), theirs(**inputs)
    assert_close(ours.state_dict(), dict(theirs.named_buffers()))
    assert ours.resnet.embedder.embedder.normalization.num_batches_tracked.item() == 3


def test_labels_give_the_loss_and_the_output_reads_like_hugging_faces():
    theirs, inputs = torch_models.model("gpt2"), batch("gpt2", 3, 6)
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    ours = nb.from_torch(theirs, **inputs, output_hidden_states=True)
    assert theirs.config.use_cache and ours.lm_head.weight is ours.transformer.wte.weight
    out = nb.compile(lambda model: model(**inputs, output_hidden_states=True))(ours)
    expected = theirs(**inputs, output_hidden_states=True)
    assert_allclose(out.loss.item(), expected.loss.item(), rtol=1e-5)
    assert_allclose(out.hidden_states[1].detach(), expected.hidden_states[1].detach(), atol=1e-5)
    assert out[0] is out["loss"] is out.to_tuple()[0] and out.attentions is None
    assert list(out) == ["loss", "logits", "hidden_states"]


def test_a_sequence_longer_than_the_model_allows_is_an_error():
    with pytest.raises(ValueError, match=r"traced for .*16.*input_ids has shape \(2, 17\)"):
        pair("bert")[1](**batch("bert", 2, 17))
