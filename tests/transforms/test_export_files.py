"""Damaged and forged files: each loads as a sound function, or raises FormatError."""

import collections
import copy
import os
import random
import struct

import numpy as np
import pytest

import nabla as nb
from nabla.errors import FormatError
from nabla.ir.serial import container

X = np.linspace(0.1, 1, 6, dtype="float32").reshape(2, 3)
Pair = collections.namedtuple("Pair", "left right")
ODD = [
    None, True, -1, 0, 1, 2, 3, 7, 2**40, 2**63, -(2**70), 1.5, "", "x", "add", "mojo", "callback",
    "__class__", [], [[]], [0], [1, 0], [-1, 2**62], {}, {"out": 0}, {"rule": 0}, {"dtype": "O"},
    {"dtype": "int8"}, {"float": "nan"}, {"scalar": 0}, {"device": ["gpu", -1]},
    {"dim": [[["n"], -1]]}, {"dim": [[["n", "n"], 1], [[], -9]]}, {"dim": [[["m"], 1]]},
]  # fmt: skip


def sample(tree, scale):
    x = tree["x"]
    _, y = nb.scan(lambda c, row: (c + row, nb.softplus(c)), x[0], x)
    z = nb.cond(y.sum() > 0, nb.sin, nb.cos, y @ X.T)[:, nb.asarray([1, 0])]
    return Pair(z * (1 - scale), [z > 0, scale * 2, "done"])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "f.nabla"
    nb.export(sample, {"x": X}, 0.5, dynamic_dims={0: {0: "n"}}).save(path)
    return path.read_bytes(), *container.read(path)


@pytest.fixture
def load(saved, tmp_path, monkeypatch):
    """Loads a header with a correct checksum, as a forger would write it."""
    monkeypatch.setattr(os, "fsync", lambda _: None)

    def forged(header):
        container.write(tmp_path / "f", header, [saved[2].data])
        return nb.load(tmp_path / "f")

    return forged


def test_any_damage_to_the_bytes_is_noticed(saved, tmp_path):
    whole, rng = saved[0], random.Random(0)
    places = [*range(70), *rng.sample(range(len(whole)), 100)]
    flipped = [whole[:i] + bytes([whole[i] ^ 1 << i % 8]) + whole[i + 1 :] for i in places]
    for damaged in [*flipped, *(whole[:i] for i in places), whole + b"\0"]:
        (tmp_path / "f").write_bytes(damaged)
        with pytest.raises(FormatError):
            nb.load(tmp_path / "f")


def test_a_later_version_is_named(saved, tmp_path):
    (tmp_path / "f").write_bytes(saved[0][:14] + struct.pack("<H", 2) + saved[0][16:])
    with pytest.raises(FormatError, match="version 2, and this Nabla reads 1"):
        nb.load(tmp_path / "f")


def places(node):
    for key in list(node) if type(node) is dict else range(len(node)):
        yield node, key
        if type(node[key]) in (list, dict):
            yield from places(node[key])


def test_forged_headers(saved, load):
    rng, outcomes = random.Random(0), collections.Counter()
    for _ in range(int(os.environ.get("NABLA_FUZZ_CASES", 400))):
        header = copy.deepcopy(saved[1])
        (node, key), (other, other_key) = rng.sample(list(places(header)), 2)
        if (choice := rng.random()) < 0.15:
            del node[key]
        else:
            node[key] = copy.deepcopy(other[other_key] if choice < 0.45 else rng.choice(ODD))
        try:
            loaded = load(header)
        except FormatError:
            outcomes["refused"] += 1
            continue
        outcomes["loaded"] += 1
        try:
            loaded({"x": X}, 0.25)
            outcomes["ran"] += 1
        except (TypeError, ValueError, IndexError, RuntimeError) as error:
            # It may now take other arguments, or fail one of its own checks.
            assert type(error) is IndexError or "<exported" in str(error) or "differ" in str(error)
    assert outcomes["refused"] and outcomes["ran"]  # or the mutations reach too little


def with_equation(header, equation):
    header = copy.deepcopy(header)
    header["program"][1].append(equation)
    return header


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("callback", {"function": "print", "results": []}, "runs code"),
        ("mojo", {"package": ".", "name": "k", "results": [], "parameters": []}, "runs code"),
        ("psum", {"over": "x", "size": 2}, "needs processes"),
        ("exp", {"dtype": {"dtype": "float64"}}, "does not take"),
        ("broadcast", {"shape": [-1], "axes": []}, "does not take"),
        ("system", {}, "unknown primitive"),
    ],
)
def test_equations_that_a_file_may_not_hold(saved, load, name, params, message):
    with pytest.raises(FormatError, match=message):
        load(with_equation(saved[1], [name, [0], [0], params]))


def test_limits_are_met_before_the_work(saved, load):
    header = saved[1]
    deep = [[], [], []]
    for _ in range(100):
        deep = [[], [["checkpoint", [], [], {"body": {"program": deep}, "again": False}]], []]
    wide = [{"dim": [[["n"] * k, 1] for k in range(16)]}] * 60
    for change, message in [
        ({"program": deep}, "nested more than"),
        ({"types": [[wide, "float32", "cpu", 0]]}, "impossible shape"),
        ({"types": [[[2**40], "float32", "cpu", 0]], "arrays": [0]}, "runs past its end"),
        ({"artifact": ["key", 2**40]}, "runs past its end"),
        ({"results": ["record", "R", ["a; b"], [None]]}, "not a valid"),
    ]:
        with pytest.raises(FormatError, match=message):
            load(header | change)
