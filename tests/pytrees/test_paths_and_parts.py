"""JAX's pytree namespaces, against JAX; and the trainable part of a module."""

import collections
import dataclasses
import functools
import operator
import pickle

import jax
import jax.flatten_util
import numpy as np
import pytest

import nabla as nb
from nabla import nn, tree_util

Point = collections.namedtuple("Point", "y x")
TREES = [
    {"b": [1.0, (2.0, None)], "a": {"z": 3.0, 'say "x".y': 4.0}},
    {2: 1.0, 1: Point(2.0, [3.0])},
    collections.OrderedDict(b=1.0, a=2.0),
    collections.defaultdict(list, b=[1.0], a=[2.0]),
    5.0,
    [None, {}],
]


def spelled(library, pairs):
    keystr = library.tree_util.keystr
    return [
        (keystr(p), keystr(p, simple=True, separator="/"), [type(k).__name__ for k in p], x)
        for p, x in pairs
    ]


@pytest.mark.parametrize("tree", TREES)
def test_each_function_gives_what_jax_gives(tree):
    def results(library):
        t, util = library.tree, library.tree_util
        leaves, structure = t.flatten(tree)
        doubled = t.map(lambda x: [x, -x], tree)
        return [
            leaves,
            repr(t.unflatten(structure, range(len(leaves)))),
            repr(t.map(operator.add, tree, tree)),
            repr(t.map_with_path(lambda p, x, y: (util.keystr(p), x * y), tree, tree)),
            spelled(library, t.leaves_with_path(tree)),
            t.leaves(tree, is_leaf=lambda x: isinstance(x, list)),
            t.reduce(operator.sub, tree, 0),
            t.reduce_associative(operator.add, tree, identity=0)
            if hasattr(t, "reduce_associative")  # the last JAX for Python 3.10 has none
            else sum(leaves),
            t.all(tree),
            leaves and t.transpose(structure, t.structure([0, 0]), doubled),
            t.broadcast(tree, doubled),
            structure.compose(t.structure([0, 0])) == t.structure(doubled),
            (structure.num_leaves, structure.num_nodes, util.treedef_is_leaf(structure)),
            util.treedef_tuple([structure] * 2) == t.structure((tree, tree)),
            [child.num_leaves for child in util.treedef_children(structure)],
            util.all_leaves([tree, 1]),
            library.flatten_util.ravel_pytree(tree)[0].tolist(),
        ]

    assert results(nb) == results(jax)


def registered(util):
    @util.register_pytree_node_class
    class Plain:
        def __init__(self, x):
            self.x = x

        def tree_flatten(self):
            return (self.x,), "static"

        @classmethod
        def tree_unflatten(cls, static, children):
            return cls(*children)

    @util.register_pytree_with_keys_class
    class Named(Plain):
        def tree_flatten_with_keys(self):
            return [(util.GetAttrKey("x"), self.x)], None

    @functools.partial(util.register_dataclass, data_fields=["x"], meta_fields=["size"])
    @dataclasses.dataclass
    class Sized:
        size: int
        x: float

    @util.register_static
    class Mode(str):
        pass

    inner = functools.partial(lambda a, b, c, d: a * b * c * d, 2)
    return [Plain(1.0), Named(2.0), Sized(7, 3.0), Mode("on"), util.Partial(inner, 4.0, d=5.0)]


def test_registered_types_behave_as_in_jax():
    ours, theirs = registered(tree_util), registered(jax.tree_util)
    assert spelled(nb, nb.tree.leaves_with_path(ours)) == spelled(
        jax, jax.tree.leaves_with_path(theirs)
    )
    f = lambda t: t[0].x * t[1].x * t[2].x * t[2].size * len(t[3]) * t[4](1.0)
    slopes = nb.tree.leaves(nb.compile(nb.grad(f))(ours))
    np.testing.assert_allclose(slopes, jax.tree.leaves(jax.grad(f)(theirs)))


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="cannot be sorted"):
        nb.tree.leaves({1: 0, "a": 0})
    with pytest.raises(ValueError, match=r"\['x'\] must be both"):
        tree_util.register_dataclass(dataclasses.make_dataclass("D", ["x"]), [], [])
    with pytest.raises(TypeError, match=r'must give a bool for tree\["a"\]'):
        nb.partition({"a": 1.0}, {"a": "yes"})
    with pytest.raises(TypeError, match="needs an nn.Module"):
        nb.trainable({"a": 1.0})
    with pytest.raises(ValueError, match=r'tree\["w"\] has shape \(3, 2\)'):
        nb.ravel({"w": nb.ones((3, 2))}, like={"w": nb.ones((2, 3))})


def test_ravel_pytree_takes_integers_and_restores_dtypes():
    vector, unravel = nb.flatten_util.ravel_pytree({"n": np.int32([1, 2]), "a": np.float32(0.5)})
    assert vector.tolist() == [0.5, 1, 2] and unravel(vector)["n"].dtype == np.int32
    _, unravel = nb.flatten_util.ravel_pytree([np.float32(1)])
    assert unravel(np.float64([1]))[0].dtype == np.float64


def test_ravel_pairs_dicts_by_key():
    like = {"w": nb.ones(2), "n": 3, "b": nb.ones(())}
    vector, unravel = nb.ravel({"b": nb.asarray(5.0), "n": None, "w": nb.zeros(2)}, like=like)
    assert vector.tolist() == [0, 0, 5] and unravel(vector)["b"] == 5


class Net(nn.Module):
    def __init__(self):
        self.layers = [nn.Linear(2, 3).freeze(), nn.Linear(3, 1)]
        self.heads = {"a.b": nb.ones(1, requires_grad=True)}
        self.tied = self.layers[1].weight
        self.register_buffer("gain", nb.full((1,), 2.0))

    def forward(self, x):
        hidden = nb.tanh(self.layers[0](x))
        return nb.sin(self.layers[1](hidden) + hidden @ self.tied) * self.gain * self.heads["a.b"]


X = nb.asarray([[0.5, -1.0], [1.0, 2.0]])
TRAINED = 3 + 1 + 1


def loss(model):
    return (model(X) ** 2).sum()


def test_a_modules_paths_lead_to_its_tensors():
    model = Net()
    for path, leaf in nb.tree.leaves_with_path(model):
        found = model
        for key in path:
            (step,) = vars(key).values()
            found = getattr(found, step) if type(key) is tree_util.GetAttrKey else found[step]
        assert found is leaf


def test_a_raveled_frozen_parameter_stays_frozen():
    model = Net()
    for ravel in (nb.ravel, nb.flatten_util.ravel_pytree):
        vector, unravel = ravel(model)
        matrix = nb.hessian(lambda v, unravel=unravel: loss(unravel(v)))(vector)
        product = nb.hvp(loss, (model,), (unravel(nb.ones(vector.shape)),))
        np.testing.assert_allclose(matrix.sum(1), ravel(product)[0], atol=1e-4)
        assert not unravel(matrix.sum(0)).layers[0].weight.any()


@pytest.mark.parametrize("wrap", [lambda f: f, nb.compile], ids=["eager", "compiled"])
def test_partition_leaves_buffers_and_frozen_parameters_alone(wrap):
    def shifted(model):
        params, rest = nb.partition(model)
        return nb.combine(nb.tree_map(lambda p: p - 9, params), rest)

    old = Net()
    new = wrap(shifted)(old)
    assert new.tied is new.layers[1].weight and (new.tied == old.tied - 9).all()
    assert new.gain == 2 and (new.layers[0].weight == old.layers[0].weight).all()
    assert sum(p.size for p in new.trainable_parameters()) == TRAINED


def test_partition_by_a_function_or_a_prefix():
    tree = {"a": [1.0, 2], "b": 3.0, "c": None}
    assert nb.partition(tree)[0] == {"a": [1.0, None], "b": 3.0, "c": None}
    assert nb.partition(tree, lambda x: x > 1)[1] == {"a": [1.0, None], "b": None, "c": None}
    halves = nb.partition(tree, {"b": False, "a": True, "c": False})
    assert halves[0]["a"] == [1.0, 2] and nb.combine(*halves) == tree
    model = Net()
    matrices, _ = nb.partition(model, nb.tree_map(lambda x: x.shape == (2, 3), model))
    assert nb.tree_leaves(matrices) == [model.layers[0].weight]


@pytest.mark.parametrize("wrap", [lambda f: f, nb.compile], ids=["eager", "compiled"])
def test_a_view_of_the_trainable_leaves_has_no_other_variables(wrap):
    model = Net()
    view, (params, rest) = nb.trainable(model), nb.partition(model)
    vector, unravel = nb.ravel(params)
    by_hand = lambda v: loss(nb.combine(unravel(v), rest))
    dense = np.asarray(nb.hessian(by_hand)(vector))
    assert nb.ravel(view)[0].tolist() == vector.tolist() and dense.shape == (TRAINED, TRAINED)

    slopes = wrap(nb.grad(loss))(view)
    assert slopes.gain is None and slopes.layers[0].weight is None
    np.testing.assert_allclose(nb.ravel(slopes)[0], nb.grad(by_hand)(vector), rtol=1e-5)
    assert sum(x.size for x in nb.tree_leaves(wrap(nb.hessian(loss))(view))) == dense.size
    operator = nb.hessian_operator(loss)(view)
    np.testing.assert_allclose(operator.matvec(np.ones(TRAINED)), dense.sum(1), rtol=1e-4)
    assert nb.gauss_newton_operator(lambda m: m(X))(view).matvec(np.ones(TRAINED)).shape == (5,)
    spectrum = wrap(lambda v: nb.lanczos(nb.hessian_operator(loss)(v), v, TRAINED).values)(view)
    np.testing.assert_allclose(spectrum, np.linalg.eigvalsh(dense), atol=1e-3)
    assert loss(pickle.loads(pickle.dumps(view))) == loss(model)


def test_a_view_trains_and_sees_its_modules_frozen_weights_change():
    @nb.compile
    def step(view):
        return nn.optim.sgd_update(view, nb.grad(loss)(view), nn.optim.sgd_init(view), lr=0.01)[0]

    model = Net()
    view = step(step(nb.trainable(model)))
    assert loss(view.module) < loss(model) and step.stats.misses == 1
    captured = nb.compile(lambda: loss(view) + view.gain)
    captured()
    view.gain = nb.zeros(1)
    assert captured() == 0


@pytest.mark.parametrize("again", [lambda m: pickle.loads(pickle.dumps(m)), lambda m: m.eval()])
def test_a_half_remembers_a_tie_where_it_holds_none(again):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[2].weight = model[0].weight
    model[1].bias = model[0].bias
    halves = nb.partition(model, lambda x: x is model[0].weight)
    whole = nb.combine(*(again(again(half)) for half in halves))
    assert whole[0].weight is whole[1].weight is whole[2].weight
    assert whole[0].bias is whole[1].bias is not whole[2].bias
    assert nb.tree.structure(whole) == nb.tree.structure(again(model))
