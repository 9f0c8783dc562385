import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import nabla as nb
from nabla.__main__ import main
from nabla.backends import cache, executable
from nabla.backends import numpy as numpy_backend
from nabla.errors import BackendError
from nabla.interpreters.core import EVAL
from nabla.ir import ArrayType, Device, DeviceArray, Equation, Program
from nabla.primitives import stop_gradient, transfer
from nabla.primitives.shape import Transfer
from nabla.tensors import devices

X = np.arange(6, dtype="float32").reshape(2, 3)
GPU = Device("gpu")


class FakeArray(DeviceArray):
    copies = 0

    def to_host(self):
        FakeArray.copies += 1
        return self.buffer.copy()

    @classmethod
    def from_host(cls, array, device):
        FakeArray.copies += 1
        return cls(np.array(array), ArrayType(array.shape, array.dtype, device))


def on_fake_gpu(program, exact):
    equations = [
        Equation(stop_gradient, e.inputs, e.outputs, {}) if e.primitive is transfer else e
        for e in program.equations
    ]
    run = numpy_backend.lower(Program(program.inputs, equations, program.outputs))
    placed = lambda *args: [
        FakeArray(x, t) if t.device.kind == "gpu" else x
        for x, t in zip(run(*[getattr(x, "buffer", x) for x in args]), program.out_types)
    ]
    ready = {"lacks_engine": bool, "lacks_graphs": bool, "specialise": lambda *_: True}
    return SimpleNamespace(load=lambda: placed, **ready)


@pytest.fixture
def two_fake_gpus(monkeypatch):
    monkeypatch.setattr(devices, "_found", lambda: 2)
    monkeypatch.setenv("NABLA_METAL", "1")
    monkeypatch.setattr(Transfer, "upload", FakeArray.from_host)
    monkeypatch.setattr(executable, "planned", on_fake_gpu)
    monkeypatch.setattr(DeviceArray, "in_use", DeviceArray.in_use)
    monkeypatch.setattr(EVAL, "warned", True, raising=False)


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.max)])
def gpu(request):
    if request.param == "fake":
        request.getfixturevalue("two_fake_gpus")
    elif not nb.accelerator_count():
        pytest.skip("needs a GPU")
    return nb.accelerator()


def test_names(two_fake_gpus):
    assert nb.cpu() == nb.CPU() == nb.device("cpu") == nb.device("cpu:0") == nb.cpu(X).device
    assert nb.accelerator() == nb.Accelerator() == nb.device("gpu") == nb.device("cuda") == GPU
    second = nb.accelerator(1), nb.accelerator(device_id=1), nb.accelerator(X, 1).device
    assert {*second, nb.device("cuda:1")} == {Device("gpu", 1)}
    with pytest.raises(BackendError, match="GPU 2 was asked for, but MAX finds only 2"):
        nb.accelerator(2)


@pytest.mark.parametrize("bad", ["tpu", "gpu:-1", "cpu:1", "gpu:", "", Device("gpu", -1), 0, None])
def test_bad_names(bad):
    with pytest.raises((ValueError, TypeError), match="expected a device"):
        nb.device(bad)


def test_the_devices_of_max_are_understood():
    from max import driver

    assert nb.device(driver.CPU()) == nb.cpu()


def test_without_a_gpu_asking_for_one_is_an_error(monkeypatch):
    monkeypatch.setattr(devices, "_found", lambda: 0)
    x = nb.asarray(X)
    for ask in (nb.accelerator, lambda: nb.gpu(x), lambda: x.to("cuda")):
        with pytest.raises(BackendError, match="MAX finds no GPU"):
            ask()


def test_the_variable_sets_the_default():
    code = "import nabla as nb; print('imported'); nb.zeros(1)"
    environment = os.environ | {"NABLA_DEFAULT_DEVICE": "tpu"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert done.stdout == b"imported\n" and b"NABLA_DEFAULT_DEVICE is 'tpu'" in done.stderr


def test_there_and_back(gpu):
    moved = nb.asarray(X).to("cuda")
    assert moved.device == gpu and nb.cpu(moved).device == nb.cpu()
    np.testing.assert_array_equal(moved.to_numpy(), X)


def test_the_default_device_is_the_threads_own(gpu):
    seen = []
    with nb.default_device(gpu):
        made = [nb.zeros(2), nb.asarray(X), nb.to_device(X), nb.normal((2,)), nb.arange(3)]
        assert [x.device for x in made] == [gpu] * len(made)
        assert nb.zeros(2, device="cpu").device == nb.cpu()
        (thread := threading.Thread(target=lambda: seen.append(nb.zeros(1).device))).start()
        thread.join()
    assert seen == [nb.zeros(1).device] == [nb.cpu()]


def test_a_compiled_function_follows_the_default_device(gpu):
    make = nb.compile(lambda: nb.ones(3), backend="auto")
    assert make().device == nb.cpu()
    with nb.default_device(gpu):
        assert make().device == gpu
    assert make().device == nb.cpu()


@pytest.mark.filterwarnings("ignore:an eager op on a GPU")
def test_a_gradient_returns_to_where_its_input_lives(gpu):
    gradient = nb.grad(lambda x: (nb.gpu(x) ** 2).sum())(nb.asarray(X))
    assert gradient.device == nb.cpu()
    np.testing.assert_allclose(gradient, 2 * X)


def test_compiled_steps_keep_their_data_on_the_gpu(gpu):
    step = nb.compile(lambda w, lr: w - lr * nb.grad(lambda w: (w * w).sum())(w), backend="auto")
    w = nb.gpu(X)
    step(w, 0.25), step.wait()
    before = FakeArray.copies
    for _ in range(3):
        w = step(w, 0.25)
    assert (w.device, step.backend, FakeArray.copies) == (gpu, "max", before)
    np.testing.assert_allclose(w, X / 8)


@pytest.fixture
def compiling(two_fake_gpus, monkeypatch):
    """Every compile lasts until the test sets its `outcome`, or waits for it."""
    state = SimpleNamespace(outcome=None)

    def has_ended(deadline):
        if isinstance(state.outcome, Exception):
            raise state.outcome
        return bool(state.outcome) or deadline is None

    slow = {"lacks_graphs": lambda: True, "start_compiling": lambda: has_ended}
    plan = lambda *args: SimpleNamespace(**vars(on_fake_gpu(*args)) | slow)
    monkeypatch.setattr(executable, "planned", plan)
    monkeypatch.setattr(executable, "_noticed", set())
    return state


def test_the_cpu_answers_while_a_gpu_compiles(compiling, capsys):
    step = nb.compile(lambda w: (w / 2, nb.cpu(w.sum()), w), backend="auto")
    w = nb.gpu(X)
    for i in range(1, 5):
        compiling.outcome = i > 2
        w, total, old = step(w)
        assert step.backend == ("max" if i > 2 else "numpy")
        assert (w.device, total.device, total.item()) == (GPU, nb.cpu(), 30 / 2**i)
        np.testing.assert_array_equal([w, old], [X / 2**i, 2 * X / 2**i])
    compiling.outcome = None
    step(nb.gpu(X[0]))
    assert "compiling" in step.reason and not step.wait(0)
    assert step.wait() and step.backend == "max"
    assert capsys.readouterr().err.count("the CPU answers meanwhile") == 1


def test_moves_inside_a_loop_wait_for_no_compile(compiling):
    def sums(xs):
        return nb.scan(lambda total, x: (total + nb.gpu(x), total), nb.gpu(xs[0]), xs)[0]

    total = nb.compile(sums, backend="auto")(X)
    assert total.device == GPU and total.tolist() == (X[0] + X.sum(0)).tolist()


def test_the_cpu_goes_on_if_the_compile_fails(compiling):
    compiling.outcome = BackendError("out of memory")
    double = nb.compile(lambda x: x + x, backend="auto")
    with pytest.warns(nb.errors.NablaWarning, match="stays on the CPU.*out of memory") as seen:
        y = double(double(nb.gpu(X)))
    assert (len(seen), y.device, y.tolist(), double.wait(0)) == (1, GPU, (4 * X).tolist(), True)


def test_a_macs_gpu_counts_only_on_request(two_fake_gpus, monkeypatch):
    monkeypatch.setattr(devices, "sys", SimpleNamespace(platform="darwin"))
    assert nb.accelerator_count() == 2
    monkeypatch.delenv("NABLA_METAL")
    assert nb.accelerator_count() == 0 and nb.accelerator() == nb.device("gpu") == GPU


def test_numpy_refuses_a_gpu(gpu):
    with pytest.raises(BackendError, match="keeps data on a GPU"):
        nb.compile(nb.sin, backend="numpy")(nb.gpu(X))


def test_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("NABLA_CACHE_DIR", str(tmp_path))
    cache.write("abc", b"code")
    (tmp_path / "mine.txt").write_text("kept")
    outputs = [(main(a), capsys.readouterr().out) for a in ([], ["cache"], ["cache", "clear"])]
    assert [status for status, _ in outputs] == [0, 0, 0]
    assert np.__version__ in outputs[0][1] and "artifacts: 1" in outputs[0][1]
    assert "abc" in outputs[1][1] and os.listdir(tmp_path) == ["mine.txt"]
