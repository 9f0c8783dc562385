"""LoRA (Hu et al., 2021) and 4-bit NormalFloat weights (Dettmers et al., 2023).

An adapter is a dict `{"A": (in, rank), "B": (rank, out)}`, which stands for A B alpha / rank.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from ..checkpoints.trees import read_checkpoint, restore, save_checkpoint
from ..errors import FormatError
from ..ops.contraction import matmul
from ..ops.creation import asarray, zeros
from ..ops.elementwise import add, subtract
from ..pytrees.tree import tree_flatten, tree_map
from ..random.keyless import normal
from ..tensors.devices import to_device
from ..tensors.dtypes import DType
from ..tensors.handle import ArrayLike, as_size, is_tensor
from ..tensors.tensor import Tensor
from .layers import Linear
from .module import Module
from .noise import using_key
from .optim import adamw_init, adamw_update

__all__ = [
    "NF4_CODEBOOK",
    "LoRALinear",
    "adamw_init",
    "adamw_update",
    "dequantize_nf4",
    "init_lora_adapter",
    "load_finetune_checkpoint",
    "lora_delta",
    "lora_linear",
    "merge_lora_weight",
    "qlora_linear",
    "quantize_nf4",
    "save_finetune_checkpoint",
    "tree_lora_delta",
    "unmerge_lora_weight",
]

Adapter = dict[str, Tensor]

NF4_CODEBOOK = np.array(
    [-1, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0]
    + [0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.723, 1],
    np.float32,
)
NF4_CODEBOOK.flags.writeable = False
_FILE = "checkpoint.safetensors"


def _matrix(name: str, weight: ArrayLike, size: str, value: int) -> Tensor:
    weight = asarray(weight)
    if weight.ndim != 2:
        raise ValueError(f"{name}: the weight must be a matrix, but has shape {weight.shape}")
    if as_size(name, value) < 1:
        raise ValueError(f"{name}: {size} must be at least 1, but is {value}")
    return weight


def init_lora_adapter(
    weight: ArrayLike,
    rank: int,
    init_std: float = 0.01,
    dtype: Any = None,
    *,
    key: ArrayLike = None,
) -> Adapter:
    """An adapter for a weight (in, out). B starts at zero, so at first it changes nothing."""
    weight = _matrix("init_lora_adapter", weight, "rank", rank)
    dtype = weight.dtype if dtype is None else dtype
    with using_key(key):
        a = normal((weight.shape[0], rank), 0.0, init_std, dtype=dtype, device=weight.device)
    b = to_device(zeros((rank, weight.shape[1]), dtype), weight.device)
    return {"A": a, "B": b}


def lora_delta(adapter: Adapter, alpha: float = 1.0) -> Tensor:
    """A B alpha / rank."""
    return matmul(adapter["A"], adapter["B"]) * (alpha / adapter["A"].shape[-1])


def _is_adapter(node: Any) -> bool:
    return type(node) is dict and node.keys() == {"A", "B"} and all(map(is_tensor, node.values()))


def tree_lora_delta(
    adapters: Any, alpha: float = 1.0, *, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """The tree with `lora_delta` in place of each adapter, or of those that `is_leaf` selects."""
    convert = lambda node: lora_delta(node, alpha) if _is_adapter(node) else node
    return tree_map(convert, adapters, is_leaf=is_leaf or _is_adapter)


def _low_rank(x: ArrayLike, adapter: Adapter, alpha: float) -> Tensor:
    return (matmul(x, adapter["A"]) * (alpha / adapter["A"].shape[-1])) @ adapter["B"]


def _adapted(name: str, weight: ArrayLike, adapter: Adapter) -> Tensor:
    """The weight, if the adapter is one for it: a size of 1 would otherwise broadcast."""
    weight, shape = asarray(weight), (adapter["A"].shape[-2], adapter["B"].shape[-1])
    if weight.shape[-2:] != shape:
        raise ValueError(f"{name}: the adapter is for a weight {shape}, not {weight.shape}")
    return weight


def lora_linear(
    x: ArrayLike, frozen_weight: ArrayLike, adapter: Adapter, alpha: float = 1.0
) -> Tensor:
    """x (W + delta), without forming the delta."""
    return matmul(x, _adapted("lora_linear", frozen_weight, adapter)) + _low_rank(x, adapter, alpha)


def merge_lora_weight(frozen_weight: ArrayLike, adapter: Adapter, alpha: float = 1.0) -> Tensor:
    """W + delta."""
    return add(_adapted("merge_lora_weight", frozen_weight, adapter), lora_delta(adapter, alpha))


def unmerge_lora_weight(merged_weight: ArrayLike, adapter: Adapter, alpha: float = 1.0) -> Tensor:
    """W - delta."""
    return subtract(
        _adapted("unmerge_lora_weight", merged_weight, adapter), lora_delta(adapter, alpha)
    )


class LoRALinear(Module):
    """A `Linear`, which this freezes, beside a trainable `adapter`."""

    def __init__(
        self,
        base: Linear,
        rank: int,
        alpha: float = 1.0,
        init_std: float = 0.01,
        *,
        key: ArrayLike = None,
    ) -> None:
        if not isinstance(base, Linear):
            raise TypeError(
                f"LoRALinear: the base must be a Linear, but is a {type(base).__name__}; for "
                "another layer, use init_lora_adapter and merge_lora_weight on its weight"
            )
        adapter = init_lora_adapter(base.weight, rank, init_std, key=key)
        self.base, self.alpha = base.freeze(), alpha
        self.adapter = {key: x.requires_grad_() for key, x in adapter.items()}

    def forward(self, x: ArrayLike) -> Tensor:
        return self.base(x) + _low_rank(x, self.adapter, self.alpha)

    def merged(self) -> Linear:
        """A `Linear` that computes the same."""
        layer = tree_map(Tensor.detach, self.base)
        layer.weight = merge_lora_weight(self.base.weight, self.adapter, self.alpha).detach()
        return layer.unfreeze()


def quantize_nf4(weight: ArrayLike, block_size: int = 64) -> dict[str, Any]:
    """Each block of a matrix, in row-major order, as its largest magnitude and the nearest codes.

    `indices` holds one code in each byte.
    """
    weight = _matrix("quantize_nf4", weight, "block_size", block_size)
    flat = weight.to_numpy().astype(np.float32).ravel()
    if not np.isfinite(flat).all():
        raise ValueError("quantize_nf4: the weight holds a NaN or an infinity")
    blocks = np.pad(flat, (0, -flat.size % block_size)).reshape(-1, block_size)
    scales = np.abs(blocks).max(axis=1)
    scales[scales == 0] = 1
    codes = np.searchsorted((NF4_CODEBOOK[1:] + NF4_CODEBOOK[:-1]) / 2, blocks / scales[:, None])
    return {
        "indices": to_device(codes.astype(np.uint8).ravel(), weight.device),
        "scales": to_device(scales, weight.device),
        "original_shape": weight.shape,
        "original_numel": flat.size,
        "padded_numel": blocks.size,
        "block_size": block_size,
    }


def dequantize_nf4(qweight: dict[str, Any], *, dtype: Any = DType.float32) -> Tensor:
    """The matrix that a result of `quantize_nf4` stands for."""
    scales, shape = asarray(qweight["scales"]), tuple(map(int, qweight["original_shape"]))
    values = asarray(NF4_CODEBOOK)[asarray(qweight["indices"], dtype=DType.int64)]
    blocks = values.reshape(scales.shape[0], int(qweight["block_size"])) * scales[:, None]
    return blocks.reshape(blocks.size)[: math.prod(shape)].reshape(shape).astype(dtype)


def qlora_linear(
    x: ArrayLike,
    qweight: dict[str, Any],
    adapter: Adapter,
    *,
    alpha: float = 1.0,
    compute_dtype: Any = DType.float32,
) -> Tensor:
    """`lora_linear` with a quantized weight."""
    return lora_linear(x, dequantize_nf4(qweight, dtype=compute_dtype), adapter, alpha)


def save_finetune_checkpoint(
    path: str | os.PathLike[str],
    *,
    lora_params: Any,
    optimizer_state: Any = None,
    metadata: Any = None,
) -> None:
    """Saves a checkpoint into the folder `path`. `metadata` is anything that JSON can hold."""
    meta = {
        "step": int((optimizer_state or {}).get("step", 0)),
        "has_optimizer": optimizer_state is not None,
        "user_metadata": {} if metadata is None else metadata,
        "tensor_keys": tree_flatten(lora_params)[1].paths("lora"),
    }
    tree = {"lora": lora_params, "optimizer": optimizer_state, "meta": json.dumps(meta)}
    save_checkpoint(os.path.join(path, _FILE), tree)


def load_finetune_checkpoint(
    path: str | os.PathLike[str], *, lora_template: Any, optimizer_template: Any = None
) -> tuple[Any, Any, dict[str, Any]]:
    """`(adapters, optimizer state or None, meta)`, in the templates' structures and dtypes."""
    file = os.path.join(path, _FILE)
    stored = read_checkpoint(file)
    try:
        meta = json.loads(stored.pop('tree["meta"]'))
        optimizer = optimizer_template if meta["has_optimizer"] else None
    except (KeyError, TypeError, ValueError):
        raise FormatError(f"{file} was not written by save_finetune_checkpoint") from None
    if optimizer is None:
        stored = {key: x for key, x in stored.items() if not key.startswith('tree["optimizer"]')}
    like = {"lora": lora_template, "optimizer": optimizer}
    leaves, treedef = tree_flatten(like)
    for key, leaf in zip(treedef.paths("tree"), leaves):
        if is_tensor(leaf) and type(stored.get(key)) is np.ndarray:
            stored[key] = stored[key].astype(leaf.dtype)
    tree = restore(file, stored, like)
    return tree["lora"], tree["optimizer"], meta
