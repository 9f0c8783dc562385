"""What the ranks run in test_mpi.py: `mpiexec -n N python mpi_job.py JOB FOLDER`."""

import os
import signal
import sys
from pathlib import Path

import mesh_checks
import numpy as np
import pytest
from mesh_checks import assert_same, example

import nabla as nb
from nabla import P, passes
from nabla.primitives import mpi

STEPS, LAST_STEP = 9, 6


def data_mesh():
    return nb.DeviceMesh("replicas", (nb.process_count(),), ("data",))


def training(folder):
    return example("data_parallel").train(data_mesh(), STEPS, folder / "run.safetensors")


def interrupted(folder, how):
    for step, _, _ in training(folder):
        if step == LAST_STEP and nb.process_index() == 1:
            how()


def raises(folder):
    interrupted(folder, lambda: open(folder / "absent shard"))


def killed(folder):
    interrupted(folder, lambda: os.kill(os.getpid(), signal.SIGKILL))


def exits(folder):
    interrupted(folder, sys.exit)


def raises_at_once(folder):
    if os.environ["PMI_RANK"] == "1":
        raise ValueError("no data here")
    data_mesh()


def resumes(folder):
    start = example("data_parallel").SAVE_EVERY
    assert_same(list(training(folder)), list(mesh_checks.clipped_training(STEPS))[start:], 1e-5)


def messages(f, *args):
    """The name and the number of operands of each equation that talks to other ranks."""
    equations = passes.optimize(nb.trace(f, *args)).walk()
    return [(e.primitive.name, len(e.inputs)) for e in equations if e.primitive.effect]


def gradients_travel_together(line):
    params = [nb.ones((3, 3)) * i for i in range(6)]
    x = nb.shard(nb.ones((line.size, 3)), line, P("i"))
    loss = lambda params, x: sum(nb.sum(nb.tanh(x @ w)) for w in params)
    mean = lambda params, x: nb.pmean(loss(params, x), "i")
    leaf_by_leaf = lambda *args: [nb.pmean(g, "i") * 2 for g in nb.grad(loss)(*args)]
    mapped = lambda f: nb.shard_map(f, line, (P(), P("i")), P())
    assert messages(mapped(leaf_by_leaf), params, x) == [("psum", 6)]
    assert messages(mapped(nb.grad(mean)), params, x) == [("psum", 7)]
    assert messages(nb.grad(mapped(mean)), params, x) == [("psum", 1), ("psum", 1), ("total", 6)]


def mistakes_are_caught(line, folder):
    with pytest.raises(ValueError, match=f"needs 3 ranks, but the job has {line.size}"):
        nb.DeviceMesh("odd", (3,), ("i",))
    uneven = np.ones(line.size * (1 + nb.process_index()))
    with pytest.raises(RuntimeError, match="psum: the ranks disagree"):
        nb.shard_map(lambda x: nb.psum(x, "i"), line, P("i"), P())(uneven)
    x = nb.shard(np.arange(8.0), line, P("i"))
    if nb.process_index() == 0:
        nb.save_checkpoint(folder / "block", x)
    nb.unshard(x)
    if nb.process_index() > 0:
        with pytest.raises(ValueError, match="local@0of"):
            nb.load_checkpoint(folder / "block", x)


class SmallCounts:
    """A communicator that refuses a long buffer, as Open MPI 4 does one of over 2 GiB."""

    LIMIT = 100

    def __init__(self, comm):
        self.comm, self.rank = comm, comm.rank

    def __getattr__(self, name):
        def call(*args):
            assert all(x.nbytes <= self.LIMIT for x in args if type(x) is np.ndarray), name
            return getattr(self.comm, name)(*args)

        return call


def long_messages_go_in_pieces(line):
    n, me, group, connect = line.size, nb.process_index(), line._group(["i"]), mpi.connect
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mpi, "_MOST_BYTES", SmallCounts.LIMIT)
        patch.setattr(mpi, "connect", lambda group: SmallCounts(connect(group)))
        for shape, dtype in [
            ((7, 11), "f8"),
            ((67,), "f2"),
            ((9,), "c16"),
            ((), "i4"),
            ((0,), "f4"),
        ]:
            held = np.random.default_rng(0).integers(99, size=(n, n, *shape)).astype(dtype)
            mine, ring = held[me], [(i, (i + 1) % n) for i in range(n)]
            for found, expected in [
                (mpi.all_reduce([mine, mine.T], group)[1], held.sum(0, dtype).T),
                (mpi.all_gather(mine.T, group), np.stack([x.T for x in held])),
                (mpi.reduce_scatter(mine, group), held.sum(0, dtype)[me]),
                (mpi.all_to_all(mine, group), held[:, me]),
                (mpi.permute(mine, group, ring), held[me - 1]),
            ]:
                np.testing.assert_array_equal(found, expected, strict=True)


def everything(folder):
    line, grid = mesh_checks.meshes(nb.process_count(), simulate=False)
    assert line.is_distributed and "MPI ranks" in repr(line)
    resumes(folder)
    for check in mesh_checks.CHECKS:
        check(line, grid)
    gradients_travel_together(line)
    long_messages_go_in_pieces(line)
    mistakes_are_caught(line, folder)


def on_max(folder):
    """First both ranks run on MAX, and then one on MAX and one on NumPy."""
    from nabla.backends.max import compiler

    e, mesh = example("data_parallel"), data_mesh()
    build = compiler.build

    def counted(*args, **kwargs):
        (folder / f"compiled by {nb.process_index()}").touch()
        return build(*args, **kwargs)

    compiler.build = counted

    def block(params, rows):
        loss, grads = e.loss_and_grads(params, rows)
        return 2 * loss, grads, nb.all_gather(nb.axis_index("data"), "data")

    f = nb.shard_map(block, mesh, (P(), P("data")), P())
    args = e.initial_params(), e.read_rows(0, slice(0, e.BATCH))
    _, loss, grads = next(mesh_checks.clipped_training(1))
    for backend in ("max", ["max", "numpy"][nb.process_index()]):
        compiled = nb.compile(f, backend=backend)
        assert_same(compiled(*args), (2 * loss, grads, np.arange(2)), 1e-5)
        assert compiled.backend == backend


if __name__ == "__main__":
    folder = Path(sys.argv[2])
    globals()[sys.argv[1]](folder)
    (folder / f"{sys.argv[1]} finished on {nb.process_index()}").touch()
