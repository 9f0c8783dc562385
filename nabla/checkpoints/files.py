"""Reads safetensors files, also as PyTorch and Hugging Face write them."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import FormatError
from ..ir.types import DTYPES
from ..tensors.devices import place
from ..tensors.handle import wrap
from ..tensors.tensor import Tensor


@contextlib.contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    if not os.path.isfile(path):
        raise FileNotFoundError(f"load_checkpoint: there is no file {path}")
    try:
        # A mapped file would be resident too, beside the arrays that are copied out of it.
        with safe_open(path, "numpy", backend="pread") as file:
            yield file
    except SafetensorError as error:
        raise FormatError(
            f"load_checkpoint: {path} is cut short, damaged or not a safetensors file: {error}"
        ) from None


def array_in(file: Any, key: str) -> np.ndarray | None:
    """None for a dtype or a rank that a tensor cannot have."""
    try:
        array = file.get_tensor(key)
    except (TypeError, AttributeError, ValueError):
        return None
    return array if array.dtype in DTYPES else None


def read_weights(path: Any, file: Any) -> dict[str, Tensor]:
    """Each tensor of an open file, under all of its names."""
    weights = {}
    for key in file.keys():
        if (array := array_in(file, key)) is None:
            found = file.get_slice(key)
            raise FormatError(
                f"load_checkpoint: {key} in {path} is {found.get_dtype()}{found.get_shape()}, "
                "which a tensor cannot hold"
            )
        weights[key] = wrap(place(array))
    return _with_ties(weights, file.metadata() or {})


def _with_ties(weights: dict[str, Tensor], notes: dict[str, Any]) -> dict[str, Tensor]:
    """PyTorch and Hugging Face store a tied weight once, and note {name dropped: name kept}."""
    ties = {name: kept for name, kept in notes.items() if type(kept) is str and name != "format"}
    return {name: weights[kept].copy() for name, kept in ties.items() if kept in weights} | weights


def read_shards(index: str) -> dict[str, Tensor]:
    """The tensors of the files that an index, such as `model.safetensors.index.json`, lists."""
    try:
        contents = json.loads(Path(index).read_bytes())
        places, notes = contents["weight_map"], dict(contents.get("metadata") or {})
        shards = dict.fromkeys(places.values())
        if any(os.path.basename(shard) != shard for shard in shards):
            raise ValueError
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise FormatError(
            f"load_checkpoint: {index} is no index of shards, whose weight_map gives a file in the "
            "same folder for each name"
        ) from None
    weights: dict[str, Tensor] = {}
    for shard in shards:
        with opened(path := Path(index).parent / shard) as file:
            listed = {name for name, where in places.items() if where == shard}
            if stray := sorted(listed ^ set(file.keys())):
                raise FormatError(f"load_checkpoint: {index} and {path} disagree about {stray[0]}")
            weights |= read_weights(path, file)
    return _with_ties(weights, notes)


def weights_in(folder: str | os.PathLike[str]) -> str:
    """A folder's one index, or else its one safetensors file."""
    found = [*Path(folder).glob("*.safetensors.index.json")] or [
        *Path(folder).glob("*.safetensors")
    ]
    if not found:
        raise FileNotFoundError(f"load_checkpoint: there is no safetensors file in {folder}")
    if len(found) > 1 or "-of-0" in found[0].name:
        names = ", ".join(sorted(path.name for path in found))
        raise ValueError(
            f"load_checkpoint: {folder} holds {names:.200}; name one file, or the shards' index"
        )
    return str(found[0])
