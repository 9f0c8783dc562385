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


def on_fake_gpu(program, name):
    equations = [
        Equation(stop_gradient, e.inputs, e.outputs, {}) if e.primitive is transfer else e
        for e in program.equations
    ]
    run = numpy_backend.lower(Program(program.inputs, equations, program.outputs))
    placed = lambda *args: [
        FakeArray(x, t) if t.device.kind == "gpu" else x
        for x, t in zip(run(*[getattr(x, "buffer", x) for x in args]), program.out_types)
    ]
    return SimpleNamespace(load=lambda: placed)


@pytest.fixture
def two_fake_gpus(monkeypatch):
    monkeypatch.setattr(devices, "accelerator_count", lambda: 2)
    monkeypatch.setattr(Transfer, "upload", FakeArray.from_host)
    monkeypatch.setattr(executable, "compiled_plan", on_fake_gpu)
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
    from max._core import driver

    assert nb.device(driver.CPU()) == nb.cpu()


def test_without_a_gpu_asking_for_one_is_an_error(monkeypatch):
    monkeypatch.setattr(devices, "accelerator_count", lambda: 0)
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
    before = FakeArray.copies
    for _ in range(3):
        w = step(w, 0.25)
    assert (w.device, step.backend, FakeArray.copies) == (gpu, "max", before)
    np.testing.assert_allclose(w, X / 8)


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
