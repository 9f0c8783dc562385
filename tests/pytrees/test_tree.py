import collections
import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nabla as nb

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Layer:
    weight: object
    name: str = dataclasses.field(default="dense", metadata={"static": True})


TREES = st.recursive(
    st.integers() | st.none(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.builds(Point, inner, inner)
        | st.builds(Layer, inner)
        | st.dictionaries(st.integers(0, 2) | st.sampled_from("abc"), inner, max_size=3)
        | st.dictionaries(st.sampled_from("abc"), inner).map(collections.OrderedDict)
        | st.dictionaries(st.sampled_from("abc"), inner).map(
            lambda d: collections.defaultdict(int, d)
        )
    ),
    max_leaves=12,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(TREES)
def test_trees_come_back_whole(tree):
    leaves, treedef = nb.tree_flatten(tree)
    assert (
        repr(nb.tree_unflatten(treedef, leaves))
        == repr(tree)
        == repr(nb.compile(lambda t: t)(tree))
    )
    assert treedef == nb.tree_structure(nb.tree_map(str, tree))
    assert [eval(path, {"tree": tree}) for path in treedef.paths("tree")] == leaves


def test_dicts_keep_their_order_and_pair_by_key():
    total = nb.tree_map(lambda a, b: a + b, {"z": 1, 0: 2}, {0: 20, "z": 10})
    assert list(total.items()) == [("z", 11), (0, 22)]
    assert nb.tree_structure({1: 0}) != nb.tree_structure({True: 0})


def test_errors_name_the_path():
    with pytest.raises(
        ValueError, match=r'\["dense"\]\[0\]\.weight: expected a list of 2, but got int'
    ):
        nb.tree_map(max, {"dense": [Layer([1, 2])]}, {"dense": [Layer(3)]})
    with pytest.raises(ValueError, match=r'with \["a"\], but got a dict with \["b"\]'):
        nb.tree_map(max, {"a": 1}, {"b": 1})
    with pytest.raises(ValueError, match="has 2 leaves, but got 1"):
        nb.tree_unflatten(nb.tree_structure([1, 2]), [1])


def test_a_cycle_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="contains itself"):
        nb.tree_leaves(loop)


def test_registered_types_may_have_unhashable_static_data():
    class Box:
        def __init__(self, tags, item):
            self.tags, self.item = tags, item

    nb.register_pytree_node(Box, lambda b: ([b.item], b.tags), lambda tags, xs: Box(tags, *xs))
    f = nb.compile(nb.grad(lambda box: box.item ** len(box.tags)))
    assert [f(Box(tags, 3.0)).item.item() for tags in (["a", "b"], ["a", "b", "c"])] == [6, 27]
    assert nb.tree_leaves([Box([], 1), [2]], is_leaf=lambda x: x == [2]) == [1, [2]]
