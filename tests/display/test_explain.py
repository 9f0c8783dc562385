"""`explain` says what is built and why, and its peak is the one that is measured."""

import tracemalloc
from xml.etree import ElementTree

import numpy as np
import pytest

import nabla as nb
from nabla import nn
from nabla.passes.notes import listener

RNG = np.random.default_rng(0)
B = 32


def normal(*shape):
    return nb.asarray(0.1 * RNG.standard_normal(shape, "float32"))


PARAMS, X = {"w": normal(300, 200), "b": normal(200)}, normal(B, 300)


def loss(params, x):
    return nb.tanh(x @ params["w"] + params["b"]).sum()


def gradients(params, x, **options):
    return nb.vmap(nb.grad(loss), in_axes=(None, 0), **options)(params, x)["w"]


def norms(params, x):
    return (gradients(params, x) ** 2).sum((1, 2))


def one_norms(params, x):
    return abs(gradients(params, x)).sum((1, 2))


def chain(x):
    return ((x[1:] - x[:-1] ** 2) ** 2).sum()


def convolution(filters, x):
    hidden = nb.relu(nb.conv2d(x[None], filters[0], padding=1))
    return (nb.conv2d(hidden, filters[1], stride=2) ** 2).sum()


def about(findings, name):
    """All that is said of the arrays with this in their names."""
    found = [f for f in findings if any(name in array.name for array in f.arrays)]
    return " ".join(f"{f.text} {f.advice}" for f in found)


@pytest.mark.parametrize("tool", [nb.fisher_diagonal, nb.ntk, nb.kfac])
def test_the_gradients_inside_a_curvature_tool_are_followed(tool):
    branch = lambda params, x: nb.cond(x[0] > 0, loss, lambda *args: -loss(*args), params, x)
    assert not about(nb.explain(tool(loss), PARAMS, X).still_built, '["w"]')
    report = nb.explain(tool(branch), PARAMS, X)
    assert "leaves the cond" in about(report.still_built, 'params["w"]')
    assert report.name == f"{tool.__name__}(<lambda>)"


def test_a_rewrite_that_fired_is_told_from_one_that_did_not():
    fired, built = nb.explain(norms, PARAMS, X), nb.explain(gradients, PARAMS, X)
    assert "never built" in about(fired.rewrites, 'params["w"]') and not fired.still_built
    assert fired.peak_bytes < B * 300 * 200 * 4 / 10 and not built.rewrites
    _, why, advice = nb.explain(one_norms, PARAMS, X).still_built[0]
    assert f"The abs at {__file__}:{one_norms.__code__.co_firstlineno + 1}" in why
    assert "2-norms" in advice
    (array,) = built.still_built[0].arrays
    assert array == built.arrays[0] and array.type.shape == (B, 300, 200)
    assert array.line.number == loss.__code__.co_firstlineno + 1 and array.line.derivative
    assert "7.68 MB  f32[32,300,200]" in str(built) and 'x @ params["w"]' in str(built)
    assert built.argument_bytes == 4 * (B * 300 + 300 * 200 + 200)


@pytest.mark.parametrize(
    "function, reason",
    [
        (gradients, "It is returned"),
        (lambda p, x: (2 * gradients(p, x)).mT.max(), "The reduce_max at"),
        (lambda p, x: nb.cond(x[0, 0] > 0, *[gradients] * 2, p, x).sum(), "It leaves the cond at"),
        (lambda p, x: nb.scan(lambda c, g: (c + g, ()), p["w"], gradients(p, x)), "goes whole"),
        (lambda p, x: (gradients(p, x).reshape(B, 200, 300) ** 2).sum(1), "lost in the reshape"),
        (nb.compile(norms, exact=True), "exact=True"),
        (lambda p, x: norms(p, nb.stack([x] * 110, 1)), "not be clearly cheaper"),
        (lambda p, x: norms(p, nb.stack([x] * 400, 1)), "no larger than the factors"),
        (nb.vmap(nb.grad(nb.checkpoint(loss)), in_axes=(None, 0)), "It is returned"),
    ],
)
def test_why_a_gradient_is_still_built(function, reason):
    assert reason in about(nb.explain(function, PARAMS, X).still_built, 'params["w"]')


def test_a_recurrent_weight():
    def recurrent(w, xs):
        return nb.scan(lambda h, x: (nb.tanh(h @ w + x), ()), xs[0], xs)[0].sum()

    clipped, w = nb.clipped_grad(recurrent, 1.0), normal(128, 128)
    short, long = (nb.explain(clipped, w, nb.zeros((B, steps, 128))) for steps in (8, 1000))
    assert "never built" in about(short.rewrites, "of w") and not short.still_built
    assert "no larger than the factors" in about(long.still_built, "of w")


def test_an_ordinary_gradient_is_no_finding():
    explanation = nb.explain(nb.grad(loss), PARAMS, X)
    assert not explanation.still_built and not explanation.rewrites
    assert "still built: none" in str(explanation)


def test_an_activation_of_a_gradients_size_is_not_taken_for_one():
    deep = lambda w, x: nb.tanh(nb.tanh(x @ w[0]) @ w[1]).sum()
    w, x = [normal(8, 256), normal(256, 8)], normal(B, 8, 8)
    explanation = nb.explain(nb.vmap(lambda x: nb.grad(deep)(w, x)[0].sum(0)), x)
    assert explanation.arrays[0].bytes == B * 8 * 256 * 4
    assert not about(explanation.still_built, "w[1]")


def test_a_module_is_named_by_its_parameters():
    model = nn.Sequential(nn.Linear(300, 200), nn.Tanh(), nn.Linear(200, 100).freeze())
    step = nb.private_grad(lambda net, x: net(x).sum(), 1.0, 1.0, B, chunk_size=16)
    explanation = nb.explain(step, model, X)
    assert "never built" in about(explanation.rewrites, "net.0.weight")
    assert [a.name for f in explanation.still_built for a in f.arrays] == [
        "gradients of net.0.bias"
    ]


def test_jacobians():
    x = normal(400)
    banded = nb.explain(nb.hessian(chain), x)
    assert "3 passes in place of 400" in about(banded.rewrites, "chain")
    assert "Use sparse_jacobian or sparse_hessian" in about(banded.still_built, "chain")
    assert banded.still_built[0].arrays[0].type.shape == (400, 400)
    assert not nb.explain(nb.sparse_hessian(chain), x).still_built
    for function, size, reason in [
        (nb.jacfwd(nb.softmax), 40, "More than half of its entries"),
        (nb.jacrev(nb.softmax), 10, "under 32 passes"),
        (nb.compile(nb.hessian(chain), exact=True), 40, "exact=True"),
    ]:
        assert reason in about(nb.explain(function, x[:size]).still_built, "matrix of")

    def kernel(w):
        jacobian = nb.jacrev(lambda w: nb.tanh(X @ w).sum(1))(w)
        return nb.einsum("aij,bij->ab", jacobian, jacobian)

    factored = nb.explain(kernel, PARAMS["w"])
    assert "never built" in about(factored.rewrites, "jacrev") and not factored.still_built


CASES = {
    "clipped": (nb.clipped_grad(loss, 1.0), PARAMS, normal(128, 300)),
    "built": (one_norms, PARAMS, X),
    "chunks": (lambda p, x: gradients(p, x, chunk_size=8), PARAMS, X),
    "hessian": (nb.hessian(lambda x: nb.logsumexp(x * x)), normal(600)),
    "blocks": (nb.grad(lambda w, x: nb.tanh(x @ w).sum()), normal(32, 64), normal(20000, 32)),
    "bfloat16": (nb.matmul, *[normal(400, 400).astype("bfloat16")] * 2),
    "transposed": (lambda x: nb.cond(x[0, 0] > 9, nb.ravel, lambda x: -x.T.ravel(), x), X.T @ X),
    "convolution": (
        nb.clipped_grad(convolution, 1.0),
        [normal(3, 3, 3, 16), normal(3, 3, 16, 16)],
        normal(16, 20, 20, 3),
    ),
}


@pytest.mark.parametrize("backend", ["numpy", pytest.param("max", marks=pytest.mark.max)])
@pytest.mark.parametrize("case", CASES)
def test_the_peak_is_the_measured_one(case, backend):
    function, *args = CASES[case]
    compiled = nb.compile(function, backend=backend)
    predicted = nb.explain(compiled, *args).peak_bytes
    compiled.lower(*args)
    compiled.wait(0)
    if backend == "max":
        from nabla.backends.max.cpu import results, runner

        runner._Workspace.idle.clear()  # which would be used again
        results._shared.blocks.clear()
    tracemalloc.start()
    compiled(*args)
    measured = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert predicted == pytest.approx(measured, rel=0.15, abs=100_000)


@pytest.mark.max
def test_max_says_what_it_fuses():
    explanation = nb.explain(nb.compile(one_norms, backend="max"), PARAMS, X)
    assert "does not store" in about(explanation.still_built, 'params["w"]')
    assert explanation.backend == "MAX" and explanation.arrays[0].bytes < B * 300 * 200


def test_nothing_runs_and_nothing_is_left_behind(capsys):
    def noisy(x, scale):
        nb.debug.print("ran")
        return nb.exp(x[:, None] * x + nb.normal()) * scale

    state, compiled = (
        nb.random.get_state().tolist(),
        nb.compile(noisy, dynamic_dims={"x": {0: "n"}}),
    )
    explanation = nb.explain(compiled, nb.ShapeDtypeStruct((10**6,), "float32"), scale=2.0)
    assert explanation.peak_bytes == pytest.approx(4e12) and "about 4 TB" in str(explanation)
    assert not capsys.readouterr().out and nb.random.get_state().tolist() == state
    assert compiled.stats.misses == 0 and not listener.on
    assert nb.explain(lambda: 1).peak_bytes == 0
    with pytest.raises(nb.errors.ConcretizationError):
        nb.explain(lambda x: x if x.sum() > 0 else -x, X)
    assert not listener.on
    with pytest.raises(RuntimeError, match="cannot run under grad"):
        nb.grad(lambda x: nb.explain(chain, x))(X)


def test_users_text_stays_text():
    name = "<b x='1'>&$a$</b>"
    source = compile("lambda p, x: abs(x @ [*p.values()][0]).sum()", name, "eval")
    function = nb.vmap(nb.grad(eval(source)), in_axes=(None, 0))
    function.__name__ = name
    explanation = nb.explain(function, {name: PARAMS["w"]}, X)
    page = ElementTree.fromstring(explanation._repr_html_().replace(" open", ""))
    words = "".join(page.itertext())
    assert words.count(name) == str(explanation).count(name) >= 3 and "It is returned" in words
    assert not page.findall(".//*[@x]") and not any(t.count("$") > 1 for t in page.itertext())
