"""A compiled function notices when something that it reads from outside is replaced."""

import types

import pytest

import nabla as nb
from nabla import nn

ONE = nb.ones(())


class Settings:
    scale = 1.0

    def scaled(self, x):
        return x * self.scale

    @property
    def factor(self):
        return self.scale

    compiled = nb.compile(scaled)


def total(tree):
    return sum(nb.tree_leaves(tree))


@pytest.mark.parametrize(
    "read",
    [
        lambda s: lambda x: x * s.scale,
        lambda s: lambda x: x * s.factor,
        lambda s: lambda x: s.scaled(x),
        lambda s: lambda x: s.compiled(x),
        lambda s: s.scaled,
        lambda s: nb.grad(lambda x: (lambda: x * s.scale)()),
    ],
)
def test_an_attribute(read):
    s = Settings()
    f = nb.compile(read(s))
    assert f(ONE).item() == 1
    s.unrelated = 5
    assert (f(ONE).item(), f.stats.misses) == (1, 1)
    for s.scale in (2.0, 3 * ONE):
        assert f(ONE).item() == float(s.scale)


def test_an_attribute_of_an_argument():
    s = Settings()
    assert [s.compiled(ONE).item() for s.scale in (2.0, 3.0)] == [2, 3]


def test_an_item_and_no_other():
    config = types.SimpleNamespace(params={"w": ONE, "step": 0})
    f = nb.compile(lambda x: x * config.params["w"])
    assert [f(ONE).item() for config.params["step"] in range(3)] == [1, 1, 1]
    assert f.stats.misses == 1
    config.params["w"] = 2 * ONE
    assert f(ONE).item() == 2


def test_a_container_that_is_used_whole():
    params = {"layers": [(ONE, ONE)]}
    f = nb.compile(lambda x: x * total(params))
    assert f(ONE).item() == 2
    params["layers"].append(ONE)
    assert f(ONE).item() == 3
    params = {"layers": list(params["layers"])}  # equal, but another
    assert f(ONE).item() == 3
    params["layers"][1] = 5.0
    assert (f(ONE).item(), f(ONE).item(), f.stats.misses) == (7, 7, 4)


def test_a_module_in_a_list_and_one_in_an_optimizer():
    layers = [nn.Dropout(0.5)]
    f = nb.compile(lambda x: layers[0].forward(x))
    assert f(ONE).item() in (0, 2)
    layers[0].eval()
    assert f(ONE).item() == 1
    optimizer = nn.optim.SGD([ONE], lr=1.0)
    g = nb.compile(lambda: 1 * optimizer.params[0])
    assert g().item() == 1
    optimizer.step([ONE])
    assert g().item() == 0


def test_a_new_custom_rule():
    identity = nb.custom_jvp(lambda x: x)
    f = nb.compile(nb.grad(identity))
    for slope in (1, 2):
        identity.defjvp(lambda xs, ts, slope=slope: (xs[0], slope * ts[0]))
        assert f(ONE).item() == slope


def test_what_the_function_changes_itself_is_not_watched():
    count, counts, log = 0, [0], []

    @nb.compile
    def f(x):
        nonlocal count
        count += 1
        counts[0] += 1
        log.append(None)
        return x

    for n in (1, 2, 1, 2, 1):
        f(nb.ones(n))
    assert count == counts[0] == len(log) == 2


@pytest.mark.parametrize("kind", [nn.optim.SGD, nn.optim.AdamW, nn.optim.RMSProp])
def test_an_optimizers_learning_rate(kind):
    optimizer = kind([ONE], lr=0.5)
    step = nb.compile(lambda w, state: optimizer.update([w], [w], state)[0][0])
    assert step(ONE, optimizer.state).item() < 1
    optimizer.lr = 0.0
    assert step(ONE, optimizer.state).item() == 1
