"""Imports run one way, and what an earlier release named can still be found."""

import ast
import graphlib
import importlib
import pickle
from pathlib import Path

import numpy as np
import pytest

import nabla as nb

PACKAGE, DATA = Path(nb.__file__).parent, Path(__file__).parents[1] / "data"
# From the bottom up, as in docs/architecture.md. Those on one line stand side by side.
LAYERS = """
    errors hints
    tracebacks late
    ir
    interpreters
    primitives
    passes
    backends
    tensors
    ops
    pytrees
    transforms
    derivatives
    linalg
    random kernels parallel checkpoints display debug testing
    optax privacy
    nn
    numpy tree_util
    lax
    scipy experimental
    tree flatten_util
    interop
    compat config lookup
    __init__
    __main__
"""
RANKS = {name: i for i, line in enumerate(LAYERS.splitlines()) for name in line.split()}
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imports(module):
    """The modules that it imports anywhere: in functions too, and for type checking."""
    path = MODULES[module]
    package = path.relative_to(PACKAGE.parent).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parts = [*package[: len(package) + 1 - node.level]] if node.level else []
            base = ".".join(parts + ([node.module] if node.module else []))
            names = (f"{base}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else base for name in names)


@pytest.fixture(scope="module")
def imported():
    return {module: set(imports(module)) for module in MODULES}


def layer(module):
    return [*module.split("."), "__init__"][1]


def test_there_is_no_circle_of_imports(imported):
    graph = {module: MODULES.keys() & imported[module] for module in MODULES}
    assert "nabla.backends.max" in graph["nabla.backends.auto"]  # which is inside a function
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("module", MODULES)
def test_a_layer_imports_only_those_below_it(module, imported):
    for other in imported[module]:
        if other in MODULES and layer(other) != layer(module):
            assert RANKS[layer(other)] < RANKS[layer(module)], other
        assert other.split(".")[0] not in ("max", "mojo") or module.startswith("nabla.backends.max")


def test_each_public_class_and_function_is_still_where_a_release_defined_it():
    for line in (DATA / "released_paths.txt").read_text().splitlines():
        module, *names = line.split()
        for name in names:
            assert callable(getattr(importlib.import_module(module), name)), (module, name)


def test_each_module_of_a_release_can_be_imported_with_all_that_it_offered():
    for line in (DATA / "released_modules.txt").read_text().splitlines():
        module, *names = line.split()
        assert all(hasattr(importlib.import_module(module), x) for x in ["__name__", *names]), line


@pytest.fixture
def pickled():
    return pickle.loads((DATA / "pickles_v1.pickle").read_bytes())


def test_pickled_tensors_and_functions_load(pickled):
    x, leaf, narrow, whole = pickled["tensors"]
    np.testing.assert_array_equal(x, np.arange(6, dtype="float32").reshape(2, 3) / 7, strict=True)
    assert leaf.requires_grad and not x.requires_grad and x.type == pickled["type"]
    assert (narrow.dtype, narrow.item(), whole.item()) == (nb.bfloat16, 1.5, 3)
    assert pickled["functions"][:5] == [nb.einsum, nb.sum, nb.grad, nb.hessian, nb.scan]
    assert type(solution := pickled["solution"]) is nb.Solution and solution.x.tolist() == [0.5] * 3


def test_a_pickled_module_keeps_its_values_and_roles(pickled):
    model = pickled["model"]
    np.testing.assert_allclose(model(pickled["tensors"][0]).detach(), pickled["output"], rtol=1e-5)
    assert [x.requires_grad for x in model.parameters()] == [False] + [True] * 7
    assert len([*model.buffers()]) >= 2 and not model.training


def test_a_pickled_optimizer_takes_the_step_that_it_would_have(pickled):
    layer, optimizer = pickled["trained"]
    (layer(pickled["tensors"][0]) ** 2).sum().backward()
    optimizer.step()
    expected = [[0.6350032, 0.7895693], [-0.4392739, -0.5403661], [0.06342749, -0.03384718]]
    np.testing.assert_allclose(layer.weight.detach(), expected, rtol=1e-5)
    assert optimizer.step_count == 2


def test_pickled_structures_and_sparse_matrices_load(pickled):
    trees = {"b": [0, None], "a": (0, 0)}, 0, pickled["trained"][0]
    for structure, tree in zip(pickled["structures"], trees, strict=True):
        assert structure == nb.tree_structure(tree)
        assert nb.tree_structure(structure.unflatten(nb.tree_leaves(tree))) == structure
    dense = nb.hessian(lambda v: (v[1:] * v[:-1] ** 2).sum())(nb.arange(4))
    np.testing.assert_array_equal(pickled["sparse"] @ nb.eye(4), dense)
