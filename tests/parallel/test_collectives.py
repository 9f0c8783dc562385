"""Collectives under vmap, and shard_map on a simulated mesh."""

import json
import os
import subprocess
import sys

import jax
import mesh_checks
import numpy as np
import pytest
from jax_reference import from_jax
from mesh_checks import assert_same

import nabla as nb
from nabla import P
from nabla.passes.fuse_collectives import fuse_collectives

LINE, GRID = mesh_checks.meshes(4, simulate=True)


@pytest.mark.parametrize("check", mesh_checks.CHECKS)
def test_on_a_simulated_mesh(check):
    check(LINE, GRID)


def under_vmap(lib, ops, sin, scatter):
    def lane(x, w):
        y = sin(x * w)
        return [
            *ops.psum([y, w], "i"),
            ops.pmean(y, ("i", "j")),
            y * ops.axis_index(("j", "i")) * ops.psum(1, "i"),
            ops.all_gather(y, "i", axis=1),
            ops.all_gather(w, "j", axis=1, tiled=True),
            scatter(y, "i"),
            scatter(y, "j", scatter_dimension=1, tiled=True),
            ops.all_to_all(y, "i", 0, 0),
            ops.all_to_all(y, "j", 1, 0, tiled=True),
            ops.ppermute(y, "i", [(0, 2), (2, 1), (1, 0)]),
        ]

    def over(f):
        return lib.vmap(lib.vmap(f, (0, None), axis_name="j"), (0, None), axis_name="i")

    def scalar(f):
        return lambda x, w: sum(sin(y).sum() for y in f(x, w))

    def results(x, w):
        outside = lib.grad(scalar(over(lane)), (0, 1))
        inside = over(lib.grad(scalar(lane), (0, 1)))
        return over(lane)(x, w), lib.jvp(outside, (x, w), (x, w)), lib.jvp(inside, (x, w), (x, w))

    return results


def test_values_and_derivatives_under_vmap_are_those_of_jax():
    x, w = map(np.asarray, mesh_checks.randoms((3, 2, 3, 4), (3, 4)))
    expected = from_jax(under_vmap(jax, jax.lax, jax.numpy.sin, jax.lax.psum_scatter), x, w)
    assert_same(under_vmap(nb, nb, nb.sin, nb.reduce_scatter)(x, w), expected)


def test_all_to_all_stacks_along_another_axis():
    x = np.arange(72.0).reshape(3, 2, 3, 4)
    found = nb.vmap(lambda x: nb.all_to_all(x, "i", 1, 2), axis_name="i")(x)
    assert_same(found, x.transpose(2, 1, 3, 0))


def on_a_mesh(lib, ops, tanh, shard_map, P):
    """Gradients inside and outside shard_map. JAX runs this too, in a process with 4 devices."""
    rng = np.random.default_rng(0)
    args = [rng.standard_normal(shape) for shape in [(3, 4), (4, 3), (3,), (4, 3)]]
    specs, every = (P(None, "b"), P("b"), P(), P("a")), (0, 1, 2, 3)

    def loss(w1, w2, scale, x):
        return ops.pmean(((ops.psum(tanh(x * scale @ w1) @ w2, "b") + scale) ** 2).mean(), "a")

    outside = lib.grad(shard_map(loss, in_specs=specs, out_specs=P()), every)
    inside = shard_map(lib.grad(loss, every), in_specs=specs, out_specs=specs)
    every_copy = (P("a", "b"), P(("a", "b")), P(("a", "b")), P("a", "b"))
    raw = shard_map(lib.grad(loss, every), in_specs=specs, out_specs=every_copy, check_vma=False)
    size = lambda *args: sum((g * g).sum() for g in inside(*args))
    results = lib.jit(lambda *a: (outside(*a), inside(*a), raw(*a), lib.grad(size, every)(*a)))
    return [np.asarray(g).tolist() for group in results(*args) for g in group]


def test_gradients_on_a_mesh_are_those_of_jax():
    variables = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_ENABLE_X64": "1"}
    variables["PYTHONPATH"] = os.pathsep.join(sys.path)
    done = subprocess.run(
        [sys.executable, __file__], env=os.environ | variables, stdout=subprocess.PIPE, check=True
    )
    found = on_a_mesh(nb, nb, nb.tanh, lambda f, **specs: nb.shard_map(f, GRID, **specs), P)
    assert_same([*map(np.array, found)], [*map(np.array, json.loads(done.stdout))])


def test_a_compiled_function_follows_the_size_of_its_axis():
    f = nb.compile(lambda x, w: nb.pmean(x, "i") + nb.psum(w, "i") + nb.axis_size("i"))
    for n in (2, 3, 2):
        found = nb.vmap(f, (0, None), axis_name="i")(np.arange(float(n)), np.ones(()))
        assert_same(found, np.full(n, (n - 1) / 2 + 2 * n))
    assert (f.stats.misses, f.stats.hits) == (2, 1)
    with pytest.raises(NameError, match="no axis named 'i'"):
        f(np.ones(()), np.ones(()))


def test_shard_map_inside_a_named_vmap():
    x = np.arange(24.0).reshape(3, 8)
    f = nb.shard_map(lambda x: nb.psum(x, ("v", "i")), LINE, P("i"), P())
    assert_same(nb.vmap(f, axis_name="v", out_axes=None)(x), x.reshape(12, 2).sum(0))


def test_a_backward_rule_may_use_vjp():
    plain = lambda x: nb.psum(nb.sum(nb.sin(x)), "i")
    custom = nb.custom_vjp(plain)
    custom.defvjp(lambda x: (plain(x), x), lambda x, g: nb.vjp(plain, x)[1](g))
    x = np.arange(4.0)
    assert_same(nb.shard_map(nb.grad(custom), LINE, P("i"), P("i"))(x), np.cos(x))


def test_fusion_keeps_dependent_psums_and_other_collectives_in_order():
    programs = []

    def f(x):
        first = nb.psum(x, "i")
        gathered = nb.all_gather(first, "i")
        return nb.psum(x * first, "i"), nb.psum(2 * x, "i"), gathered, nb.ppermute(x, "i", [])

    def block(x):
        programs.append(nb.trace(f, x))
        return x

    nb.shard_map(block, LINE, P("i"), P("i"))(np.ones(4))
    fused = fuse_collectives(programs[0])
    nb.ir.check_program(fused)
    found = [(e.primitive.name, len(e.inputs)) for e in fused.equations if e.effects]
    assert found == [("psum", 2), ("all_gather", 1), ("ppermute", 1), ("psum", 1)]


def test_a_simulated_mesh_says_so():
    with pytest.warns(nb.errors.NablaWarning, match="simulated.*mpiexec -n 6"):
        mesh = nb.DeviceMesh("m", (2, 3), ("a", "b"))
    assert not mesh.is_distributed and "simulated" in repr(mesh)
    assert [mesh.get_coordinate(5, name) for name in "ab"] == [1, 2]
    assert (mesh.get_axis_size("b"), nb.process_count(), nb.process_index()) == (3, 1, 0)


def mapped(f, in_specs=P("i"), out_specs=P("i")):  # noqa: B008
    return lambda: nb.shard_map(f, LINE, in_specs, out_specs)(np.ones((4, 3)))


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: nb.psum(1.0, "i"), NameError, "no axis named 'i'"),
        (lambda: nb.DeviceMesh((2,), ("a",), "m"), TypeError, "the name is"),
        (lambda: nb.DeviceMesh("m", (2, 2), ("a", "a")), ValueError, "a name of its own"),
        (lambda: nb.DeviceMesh("m", (2,), "a", simulate=False), ValueError, "mpiexec -n 2"),
        (lambda: P("a", ("b", "a")), ValueError, "twice"),
        (lambda: nb.shard_map(abs, LINE, P()), TypeError, "out_specs"),
        (lambda: nb.shard_map(abs, LINE, P("i"), P())(1.0), ValueError, "not an array"),
        (lambda: nb.sum(nb.shard(np.ones(4), LINE, P("i"))), TypeError, "unshard"),
        (lambda: nb.load_sharded((4,), LINE, P("i"), lambda _: [1]), ValueError, "have shape"),
        (mapped(lambda x: x, P(None, "i")), ValueError, r"x has shape \(4, 3\).*does not divide"),
        (mapped(lambda x: x, P("j")), ValueError, "lacks 'j'"),
        (mapped(lambda x: x, "i"), TypeError, "needs a spec"),
        (mapped(lambda x: x.sum()), ValueError, "the output has 0 dimensions"),
        (mapped(lambda x: nb.psum(x, ("i", "i"))), ValueError, "twice"),
        (mapped(lambda x: nb.ppermute(x, "i", [(0, 4)])), ValueError, "from 0 to 3"),
        (mapped(lambda x: nb.ppermute(x, "i", [(0, 1), (2, 1)])), ValueError, "twice"),
        (mapped(lambda x: nb.reduce_scatter(x, "i")), ValueError, "4 participants"),
        (mapped(lambda x: nb.all_to_all(x, "i", 1, 0, tiled=True)), ValueError, "a multiple"),
        (mapped(lambda x: mapped(abs)()), ValueError, "inside another shard_map"),
        (
            mapped(lambda x: nb.while_loop(lambda x: x.sum() < 9, lambda x: nb.psum(x, "i"), x)),
            ValueError,
            "while_loop.*wait forever",
        ),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


if __name__ == "__main__":
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))
    shard_map = lambda f, **specs: jax.shard_map(f, mesh=mesh, **specs)
    print(
        json.dumps(on_a_mesh(jax, jax.lax, jax.numpy.tanh, shard_map, jax.sharding.PartitionSpec))
    )
