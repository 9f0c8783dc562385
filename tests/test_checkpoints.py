"""Checkpoints: round trips, mismatches, damage and interrupted writes."""

import json
import os
import random
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import nabla as nb
from nabla import nn
from nabla.errors import FormatError
from nabla.nn import finetune

VERSION_1 = Path(__file__).parent / "data" / "checkpoint_v1.safetensors"


def sample():
    return {
        "w": nb.arange(6).reshape(2, 3).T,
        "more": [nb.asarray(1.5, "bfloat16"), nb.zeros((0, 2)), np.array([True]), np.int8(-3)],
        7: (None, 2**70, -0.0, float("inf"), True, 'é"\n'),
    }


def spelled(tree):
    return [
        (type(x), x.dtype, x.shape, np.asarray(x).tobytes()) if hasattr(x, "dtype") else repr(x)
        for x in nb.tree_leaves(tree)
    ]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def test_every_kind_of_leaf_comes_back_from_a_new_file_and_from_version_1(path):
    nb.save_checkpoint(path, sample())
    like = nb.tree_map(lambda x: x * 0 if isinstance(x, (nb.Tensor, str)) else x, sample())
    for file in path, VERSION_1:
        assert spelled(nb.load_checkpoint(file, like)) == spelled(sample())
    assert safetensors.numpy.load_file(path)['tree["w"]'].tolist() == [[0, 3], [1, 4], [2, 5]]


def test_imperative_training_resumes_with_the_same_bits(path):
    def start():
        model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(), nn.BatchNorm(3))
        return model, nn.optim.Adam(model, lr=0.1)

    def train(model, optimizer):
        for _ in range(2):
            (model(nb.normal((4, 3))) ** 3).sum().backward()
            optimizer.step()
        return model.state_dict(), optimizer.state_dict(), nb.random.get_state()

    first = start()
    nb.save_checkpoint(path, like := train(*first))
    unbroken = train(*first)
    model, optimizer = start()
    weights, state, stream = nb.load_checkpoint(path, like)
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    nb.random.set_state(stream)
    assert spelled(train(model, optimizer)) == spelled(unbroken)


@pytest.mark.parametrize(
    "like, text",
    [
        (nn.Linear(2, 4), r"tree.bias is f32\[1,3\] in .*, but f32\[1,4\]"),
        (nn.Linear(2, 3, dtype="float64"), r"tree.bias is f32\[1,3\] in .*, but f64\[1,3\]"),
        (nn.Linear(2, 3, bias=False), "holds tree.bias, which `like` lacks"),
        ({"w": 1}, r'lacks tree\["w"\]'),
    ],
)
def test_a_mismatch_names_the_leaf(path, like, text):
    nb.save_checkpoint(path, nn.Linear(2, 3))
    with pytest.raises(ValueError, match=text):
        nb.load_checkpoint(path, like)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def dies(arrays, file, metadata):
        Path(file).write_bytes(b"half")
        raise KeyboardInterrupt

    nb.save_checkpoint(path, 1)
    with pytest.raises(TypeError, match=r'tree\["f"\] is a function'):
        nb.save_checkpoint(path, {"f": dies})
    monkeypatch.setattr(safetensors.numpy, "save_file", dies)
    with pytest.raises(KeyboardInterrupt):
        nb.save_checkpoint(path, 2)
    assert nb.load_checkpoint(path, 0) == 1 and os.listdir(path.parent) == [path.name]


def loads_exactly_or_is_refused(path):
    try:
        loaded = nb.load_checkpoint(path, sample())
    except FormatError as error:
        assert path.name in str(error)
        return False
    assert spelled(loaded) == spelled(sample())
    return True


def test_damaged_bytes_never_load_as_something_else(path):
    rng, good, loaded = random.Random(0), VERSION_1.read_bytes(), 0
    for _ in range(600):
        data, at = bytearray(good), rng.randrange(len(good))
        match rng.randrange(4):
            case 0:
                del data[at:]
            case 1:
                data[at] ^= 1 << rng.randrange(8)
            case 2:
                data[at:at] = rng.randbytes(3)
            case 3:
                data[at] = rng.choice(b'0123456789"[]{},-')
        path.write_bytes(data)
        loaded += loads_exactly_or_is_refused(path)
    assert loaded < 30
    path.write_bytes(good[:-8] + b"\xff" + good[-7:])
    with pytest.raises(FormatError, match=r'tree\["w"\] in .* is damaged'):
        nb.load_checkpoint(path, sample())


def test_damaged_headers_never_load_as_something_else(path):
    good = VERSION_1.read_bytes()
    end, rng = 8 + int.from_bytes(good[:8], "little"), random.Random(0)
    junk = [None, [], {}, "", -1, 1.0, True, 2**64, [[1]], [1] * 99, "I32", "F8_E4M3", "[" * 9999]
    for _ in range(400):
        header = json.loads(good[8:end])
        entry = json.loads(header["__metadata__"]["nabla.checkpoint"])
        node = root = rng.choice([header, entry])
        while type(node[key := rng.choice(list(node))]) is dict and rng.random() < 0.8:
            node = node[key]
        node[key] = rng.choice(junk)
        if rng.random() < 0.2:
            del node[key]
        if root is entry:
            header["__metadata__"]["nabla.checkpoint"] = json.dumps(entry)
        text = json.dumps(header).encode()
        path.write_bytes(len(text).to_bytes(8, "little") + text + good[end:])
        loads_exactly_or_is_refused(path)


def test_other_files_are_told_apart(path):
    with pytest.raises(FileNotFoundError):
        nb.load_checkpoint(path, 0)
    for metadata, text in [
        (None, "not a Nabla"),
        ({"nabla.checkpoint": '{"version": 3}'}, "version 3"),
    ]:
        safetensors.numpy.save_file({}, path, metadata)
        with pytest.raises(FormatError, match=text):
            nb.load_checkpoint(path, 0)


def test_a_finetune_checkpoint_takes_the_dtypes_of_its_templates(tmp_path):
    lora = finetune.init_lora_adapter(nb.ones((3, 2)), 2)
    lora, state = finetune.adamw_update(lora, lora, finetune.adamw_init(lora), lr=0.1)
    finetune.save_finetune_checkpoint(
        tmp_path, lora_params=lora, optimizer_state=state, metadata={"rank": 2}
    )
    *loaded, meta = finetune.load_finetune_checkpoint(
        tmp_path, lora_template=lora, optimizer_template=finetune.adamw_init(lora)
    )
    assert spelled(loaded) == spelled([lora, state])
    assert (meta["step"], meta["user_metadata"]) == (1, {"rank": 2})
    half = nb.tree_map(lambda x: x.astype("float16"), lora)
    loaded = finetune.load_finetune_checkpoint(tmp_path, lora_template=half)
    assert spelled(loaded[:2]) == spelled(half)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "action", ["nb.load_checkpoint(path, w)", "nb.export(lambda x: x * w, 1.0).save(path)"]
)
def test_a_large_array_is_held_only_once_more(tmp_path, action):
    code = f"""if True:
        import re, sys, nabla as nb
        megabytes = lambda name: int(re.search(name + r":\\s*(\\d+)", open(status).read())[1]) >> 10
        w, path, status = nb.ones(1 << 25) + 1, sys.argv[1], "/proc/self/status"
        nb.save_checkpoint(path, w)
        open("/proc/self/clear_refs", "w").write("5")
        before = megabytes("VmRSS")
        {action}
        print(megabytes("VmHWM") - before)
    """
    assert int(subprocess.check_output([sys.executable, "-c", code, tmp_path / "file"])) < 128 * 1.3


def test_plain_containers_load_without_like(path):
    tree = {**sample(), "odd": OrderedDict({(1, "]"): [], None: {}, 0: ((),)})}
    nb.save_checkpoint(path, tree)
    loaded = nb.load_checkpoint(path)
    assert nb.tree_structure(loaded) == nb.tree_structure(tree) and spelled(loaded) == spelled(tree)
    nb.save_checkpoint(path, {"model": nn.Linear(1, 1), "step": np.int8(1)})
    with pytest.raises(TypeError, match=r'tree\["model"\] is a Linear in .*pass like='):
        nb.load_checkpoint(path)


def test_a_file_with_no_outline_is_built_from_its_paths():
    loaded, saved = nb.load_checkpoint(VERSION_1), sample()
    assert list(loaded) == list(saved) and type(loaded["more"]) is list
    assert loaded[7] == dict(enumerate(saved[7][1:], 1))
    assert spelled(loaded) == spelled([saved["w"], [*map(nb.Tensor, saved["more"][:3])]]) + spelled(
        [nb.asarray(-3, "int8"), saved[7]]
    )


class Tied(nn.Module):
    def __init__(self):
        self.wte, self.head = nn.Embedding(5, 3), nn.Embedding(5, 3)
        self.head.weight = self.wte.weight
        self.norms = [nn.LayerNorm(3)] * 2


@pytest.mark.parametrize("form", ["save_model", "every name", "other name", "shards"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_pytorchs_files_load_with_tied_weights(path, form, dtype):
    torch = pytest.importorskip("torch", reason="PyTorch writes the files")
    from safetensors.torch import save_file, save_model

    theirs = torch.nn.Module()
    theirs.wte, theirs.head = torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5, bias=False)
    theirs.head.weight = theirs.wte.weight
    theirs.norms = torch.nn.ModuleList([torch.nn.LayerNorm(3)] * 2)
    torch.nn.init.normal_(theirs.norms[0].bias)
    state = {k: x.clone() for k, x in theirs.to(getattr(torch, dtype)).state_dict().items()}
    if form == "save_model":
        save_model(theirs, path)
    elif form == "shards":
        places = {k: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, k in enumerate(state)}
        del places["wte.weight"]  # as huggingface_hub.save_torch_model does
        for shard in set(places.values()):
            part = {k: x for k, x in state.items() if places.get(k) == shard}
            save_file(part, path.parent / shard, {"format": "pt"})
        index = {"metadata": {"total_size": 0, "wte.weight": "head.weight"}, "weight_map": places}
        (path := path.parent / "model.safetensors.index.json").write_text(json.dumps(index))
    else:
        dropped = ("wte", "norms.0") if form == "other name" else ()
        save_file({k: x for k, x in state.items() if not k.startswith(dropped)}, path)
    for source in nb.load_checkpoint(path), nb.load_checkpoint(path.parent), state:
        assert form == "other name" or source.keys() == state.keys()
        (ours := Tied()).load_state_dict(source)
        assert ours.head.weight is ours.wte.weight
        assert ours.wte.weight.tolist() == theirs.wte.weight.tolist()
        assert ours.norms[1].bias.tolist() == theirs.norms[1].bias.tolist()
    with pytest.raises(ValueError, match="wte.weight and head.weight are one tensor here"):
        ours.load_state_dict(state | {"head.weight": state["wte.weight"] + 1})
    save_file({"w": torch.zeros(2, dtype=torch.float8_e4m3fn)}, small := path.parent / "small")
    with pytest.raises(FormatError, match=r"w in .* is F8_E4M3\[2\]"):
        nb.load_checkpoint(small)


@pytest.mark.parametrize(
    "places, error, text",
    [
        ({"a": "one.safetensors", "b": "two.safetensors"}, FileNotFoundError, "two.safetensors"),
        ({"a": "one.safetensors", "b": "one.safetensors"}, FormatError, "disagree about b"),
        ({"a": "sub/one.safetensors"}, FormatError, "no index of shards"),
        (None, FormatError, "no index of shards"),
    ],
)
def test_an_index_must_fit_its_shards(tmp_path, places, error, text):
    safetensors.numpy.save_file({"a": np.zeros(1)}, tmp_path / "one.safetensors")
    (tmp_path / "m.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    with pytest.raises(error, match=text):
        nb.load_checkpoint(tmp_path)


def test_version_2_still_opens():
    loaded = nb.load_checkpoint(VERSION_1.with_name("checkpoint_v2.safetensors"))
    assert loaded.pop("c") == 0.25 - 2j
    assert {key: (x.dtype, x.tolist()) for key, x in loaded.items()} == {
        "z": ("complex64", [1 + 2j, -0.5j]),
        "n": ("complex128", [[3 - 1j]]),
        "x": ("float32", [1.5, 2.0]),
    }
