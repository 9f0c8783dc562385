"""Tensors cross to other libraries and back."""

import gc

import numpy as np
import pytest

import nabla as nb

VALUES = np.array([[1.5, 0, 3], [96, 1, 0.25]])
DTYPES = ["bfloat16", "float16", "float32", "int32", "uint16", "bool"]


class Producer:
    """Has nothing but DLPack. From a "GPU" it gives its array only as a copy on the host."""

    def __init__(self, array, on_gpu=False):
        self.array, self.on_gpu, self.asked = array, on_gpu, None

    def __dlpack_device__(self):
        return 2 if self.on_gpu else 1, 0

    def __dlpack__(self, **options):
        self.asked = options
        if self.on_gpu and (options.get("dl_device") != (1, 0) or options.get("copy") is False):
            raise BufferError("this array is on a GPU")
        return self.array.__dlpack__(**options)


def assert_same(found, expected):
    assert found.dtype == expected.dtype and found.tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("library", ["jax.numpy", pytest.param("torch", marks=pytest.mark.peers)])
def test_a_tensor_crosses_and_comes_back(library, dtype):
    other = pytest.importorskip(library, reason=f"{library} is not installed")
    x = nb.asarray(VALUES, dtype).T
    theirs = other.from_dlpack(x * True)
    gc.collect()
    assert str(theirs.dtype).removeprefix("torch.") == dtype and theirs.tolist() == x.tolist()
    for source in (theirs, Producer(theirs)):
        assert_same(nb.from_dlpack(source), x)
        assert_same(nb.from_dlpack(source, copy=False), x)


def test_bfloat16_crosses_in_the_capsule_that_has_no_version():
    class Old:
        def __dlpack__(self, stream=None):
            return x.__dlpack__()

    x = nb.asarray(VALUES, "bfloat16")
    assert_same(nb.from_dlpack(Old()), x)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_producer_on_another_device_is_asked_for_the_copy(dtype):
    x = nb.asarray(VALUES, dtype)
    assert_same(nb.from_dlpack(producer := Producer(x, on_gpu=True), device="cpu"), x)
    assert producer.asked["dl_device"] == (1, 0)
    for options in ({}, {"device": "cpu", "copy": False}):
        with pytest.raises(BufferError):
            nb.from_dlpack(producer, **options)


@pytest.mark.peers
def test_neither_side_sees_the_others_writes():
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    x = nb.ones(3, nb.bfloat16)
    theirs = torch.from_dlpack(x).add_(1)
    back, shared = nb.from_dlpack(Producer(theirs)), nb.from_dlpack(Producer(theirs), copy=False)
    theirs.add_(1)
    assert [y[0].item() for y in (x, back, shared)] == [1, 2, 3]
