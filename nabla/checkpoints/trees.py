"""Any pytree in one safetensors file.

Each array is stored under its path in the tree. One metadata entry holds the rest as JSON: the
format's version, the containers, the Python leaves, a CRC-32 of each array, and one of the entry.
"""

from __future__ import annotations

import json
import os
import zlib
from collections import Counter
from typing import Any

import numpy as np

from ..errors import FormatError
from ..ir import ArrayType
from ..ir.serial.files import replacing
from ..ir.types import DTYPES, accumulator
from ..pytrees.roles import BUFFER, leaf_roles
from ..pytrees.tree import PyTreeDef, tree_flatten
from ..tensors.devices import place
from ..tensors.handle import is_array, is_tensor, tensor_of, value_of, wrap
from ..tensors.tape import make_leaf, own_leaf, refuse_under_transforms
from .files import array_in, opened, read_shards, read_weights, weights_in
from .outline import NeedsLike, from_outline, from_paths, outline_of

VERSION = 1
COMPLEX_VERSION = 2  # only for a file with complex leaves, which a reader of 1 would take for pairs
_ENTRY = "nabla.checkpoint"
_PYTHON = (bool, int, float, complex, str)


def _paths(name: str, treedef: PyTreeDef) -> list[str]:
    paths = treedef.paths("tree")
    if repeated := [path for path, count in Counter(paths).items() if count > 1]:
        raise ValueError(f"{name}: two leaves have the path {repeated[0]}; give them distinct keys")
    return paths


def _is_stored_as_array(name: str, path: str, leaf: Any) -> bool:
    if is_array(leaf) or isinstance(leaf, np.generic):
        return True
    if type(leaf) in _PYTHON:
        return False
    raise TypeError(
        f"{name}: {path} is a {type(leaf).__name__}, but a checkpoint holds only tensors, arrays, "
        "numbers, bools and strings. For an optimizer, use its state_dict()."
    )


def _is_plain(leaf: Any) -> bool:
    """Whether it can be read where it lies. A tensor of it would be a copy."""
    return type(leaf) is np.ndarray and leaf.dtype in DTYPES


def _host(name: str, path: str, leaf: Any) -> np.ndarray:
    if _is_plain(leaf):
        return np.require(leaf, requirements=["C", "A"])
    try:
        tensor = tensor_of(leaf)
    except TypeError as error:
        raise TypeError(f"{name}: {path}: {error}") from None
    return np.asarray(value_of(tensor, name), order="C")


def _array_crc(array: np.ndarray) -> int:
    header = zlib.crc32(f"{array.dtype.name}{array.shape}".encode())
    return zlib.crc32(array.reshape(-1).view(np.uint8).data, header)


def _json_crc(value: Any) -> int:
    return zlib.crc32(json.dumps(value).encode())


def save_checkpoint(path: str | os.PathLike[str], tree: Any) -> None:
    """Writes a pytree to a file. Whatever happens, `path` holds the old file or all of the new.

    Leaves may be tensors, arrays, numbers, bools and strings. To resume the random stream too, put
    `nb.random.get_state()` in the tree.
    """
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    name = "save_checkpoint"
    refuse_under_transforms(name)
    leaves, treedef = tree_flatten(tree)
    arrays, values, pairs = {}, {}, {}
    for key, leaf in zip(_paths(name, treedef), leaves):
        if _is_stored_as_array(name, key, leaf):
            arrays[key] = _host(name, key, leaf)
        elif type(leaf) is complex:
            arrays[key] = np.array(leaf)
        else:
            values[key] = leaf
        if key in arrays and (z := arrays[key]).dtype.kind == "c":  # safetensors lacks complex128
            arrays[key] = z[..., None].view(z.real.dtype)
            pairs[key] = "number" if type(leaf) is complex else "array"
    contents: Any = {"arrays": {key: _array_crc(x) for key, x in arrays.items()}, "values": values}
    contents["outline"] = outline_of(treedef, iter(leaves))
    contents |= {"complex": pairs} if pairs else {}
    version = COMPLEX_VERSION if pairs else VERSION
    entry = json.dumps({"version": version, "crc32": _json_crc(contents), "contents": contents})

    try:
        with replacing(path) as partial:
            save_file(arrays, partial, {_ENTRY: entry})
    except SafetensorError as error:
        raise OSError(f"{name}: could not write {path}: {error}") from None


def _contents(path: Any, metadata: dict[str, str] | None) -> dict[str, Any]:
    if _ENTRY not in (metadata or {}):
        raise FormatError(
            f"load_checkpoint: {path} is a safetensors file, but not a Nabla checkpoint; without "
            "`like`, it gives a dict of tensors for a module's load_state_dict"
        )
    try:
        entry = json.loads((metadata or {})[_ENTRY])
        version = entry["version"]
        if type(version) is not int or version in (VERSION, COMPLEX_VERSION):
            contents = entry["contents"]
            intact = (
                type(version) is int
                and entry["crc32"] == _json_crc(contents)
                and type(contents["arrays"]) is dict
                and contents.get("complex", {}).keys() <= contents["arrays"].keys()
                and all(type(value) in _PYTHON for value in contents["values"].values())
            )
            if intact:
                return contents
            raise ValueError
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise FormatError(f"load_checkpoint: the metadata of {path} is damaged") from None
    raise FormatError(
        f"load_checkpoint: {path} has format version {version}, but this Nabla reads up to "
        f"{COMPLEX_VERSION}; load it with the release that wrote it"
    )


def _checked(path: Any, file: Any, contents: dict[str, Any]) -> dict[str, Any]:
    if stray := sorted(set(file.keys()) ^ set(contents["arrays"])):
        raise FormatError(f"load_checkpoint: {path} is damaged in its list of {stray[0]}")
    stored = {}
    for key, crc in contents["arrays"].items():
        stored[key] = array = array_in(file, key)
        if array is None or _array_crc(array) != crc:
            raise FormatError(f"load_checkpoint: {key} in {path} is damaged")
    for key, kind in contents.get("complex", {}).items():
        pair = stored[key]
        if pair is None or pair.shape[-1:] != (2,) or pair.dtype not in (np.float32, np.float64):
            raise FormatError(f"load_checkpoint: {key} in {path} is damaged")
        z = pair.view(f"c{2 * pair.itemsize}")[..., 0]
        stored[key] = z.item() if kind == "number" and not z.shape else z
    return stored | contents["values"]


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Every stored leaf by its path, checked against its checksum."""
    with opened(path) as file:
        return _checked(path, file, _contents(path, file.metadata()))


def _describe(x: Any) -> str:
    return (
        f"a Python {type(x).__name__}" if type(x) in _PYTHON else str(ArrayType(x.shape, x.dtype))
    )


def _restored(path: Any, key: str, stored: Any, like: Any) -> Any:
    name = "load_checkpoint"
    if _is_stored_as_array(name, key, like):
        expected = like if is_tensor(like) or _is_plain(like) else _host(name, key, like)
        fits = type(stored) is np.ndarray and _describe(stored) == _describe(expected)
    else:
        expected = like
        if type(like) in (int, float, complex) and type(stored) is np.ndarray and not stored.shape:
            return wrap(stored)  # a counter that a loop such as `scan` has turned into a tensor
        fits = type(stored) is type(like) or {type(stored), type(like)} == {int, float}
    if not fits:
        raise ValueError(
            f"{name}: {key} is {_describe(stored)} in {path}, but {_describe(expected)} in `like`"
        )
    if not is_tensor(like):
        return stored[()] if isinstance(like, np.generic) else stored
    tensor = wrap(place(stored, like.device))
    if leaf := own_leaf(like):
        make_leaf(tensor, leaf.parameter)
    return tensor


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")


def restore(path: Any, stored: dict[str, Any], like: Any) -> Any:
    """A tree like `like` from the stored leaves; `path` names the file in errors."""
    leaves, treedef = tree_flatten(like)
    keys = _paths("load_checkpoint", treedef)
    missing, extra = [key for key in keys if key not in stored], sorted(stored.keys() - set(keys))
    if missing or extra:
        faults = [f"lacks {_some(missing)}"] * bool(missing)
        faults += [f"holds {_some(extra)}, which `like` lacks"] * bool(extra)
        raise ValueError(f"load_checkpoint: {path} {'; and it '.join(faults)}")
    for key, x, role in zip(keys, leaves, leaf_roles(treedef)):
        # Earlier releases saved the statistics of a 16-bit BatchNorm in 16 bits.
        if role == BUFFER and is_tensor(x) and type(old := stored[key]) is np.ndarray:
            if old.dtype != x.dtype == accumulator(old.dtype):
                stored = stored | {key: old.astype(x.dtype)}
    return treedef.unflatten(_restored(path, k, stored[k], x) for k, x in zip(keys, leaves))


def load_checkpoint(path: str | os.PathLike[str], like: Any = None) -> Any:
    """The pytree in a file. A damaged one raises `errors.FormatError`.

    Dicts, lists and tuples come back by themselves; modules and other classes need `like`, a tree
    of the same structure. Each leaf must then have the path, shape and dtype that it was saved
    with, or a ValueError names it, and tensors go to the devices of those in `like`.

    Another library's safetensors file, an index of shards, or a folder with either, gives a dict of
    tensors by name.
    """
    refuse_under_transforms("load_checkpoint")
    if like is not None:
        return restore(path, read_checkpoint(path), like)
    if (path := weights_in(path) if os.path.isdir(path) else os.fspath(path)).endswith(".json"):
        return read_shards(path)
    with opened(path) as file:
        if _ENTRY not in (file.metadata() or {}):
            return read_weights(path, file)
        contents = _contents(path, file.metadata())
        stored = _checked(path, file, contents)
    try:
        if "outline" in contents:
            return from_outline(contents["outline"], stored)
        return from_paths(stored)
    except NeedsLike as error:
        raise TypeError(
            f"load_checkpoint: {error} in {path}, and a file cannot build that; pass like=, a tree "
            "of the same structure"
        ) from None
    except (ValueError, TypeError, LookupError, RecursionError):
        raise FormatError(f"load_checkpoint: the metadata of {path} is damaged") from None
