"""Multi-head attention and the layers of a Transformer. Inputs are (..., sequence, d_model).

Under a mask each layer sets aside the rows that are not finite, as `heads` explains. Otherwise
they would still reach the gradients of the weights that are applied before the mask.
"""

from __future__ import annotations

from typing import Any

from ..ops.shaping import swapaxes
from ..tensors.handle import ArrayLike, broadcast_shapes, same_size, tensor_of
from ..tensors.tensor import Tensor
from . import functional as F
from .checks import check_probability, configure, positive, require_features
from .heads import reached, set_aside, spoiled, visibility
from .layers import Dropout, Linear
from .module import Module
from .noise import using_key
from .normalization import LayerNorm


class RotaryEmbedding(Module):
    """`functional.rotary_embedding`. It has no weights."""

    def __init__(self, base: float = 10000.0, interleaved: bool = False) -> None:
        self.base, self.interleaved = base, interleaved

    def forward(self, x: ArrayLike, positions: ArrayLike = None) -> Tensor:
        return F.rotary_embedding(x, positions, base=self.base, interleaved=self.interleaved)

    def extra_repr(self) -> str:
        return f"base={self.base}, interleaved={self.interleaved}"


class MultiHeadAttention(Module):
    """Attention in `num_heads` heads. A mask broadcasts to (..., heads, queries, keys).

    With `num_kv_heads`, groups of consecutive heads share their keys and values. A `rotary`
    embedding turns each head's queries and keys, by the call's `positions` (..., sequence).
    Keys that are not at the queries' positions need `key_positions` too.
    """

    num_kv_heads: int | None = None
    rotary: RotaryEmbedding | None = None

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        num_kv_heads: int | None = None,
        rotary: RotaryEmbedding | None = None,
        dtype: Any = None,
        key: ArrayLike = None,
    ) -> None:
        name, shared = "MultiHeadAttention", num_heads if num_kv_heads is None else num_kv_heads
        self.d_model, self.num_heads, shared = positive(
            self, d_model=d_model, num_heads=num_heads, num_kv_heads=shared
        )
        if d_model % num_heads:
            raise ValueError(f"{name}: {num_heads} heads do not divide {d_model}")
        if num_heads % shared:
            raise ValueError(f"{name}: {shared} key and value heads do not divide {num_heads}")
        if rotary is not None and not callable(rotary):
            raise TypeError(
                f"{name}: rotary must be a layer like nn.RotaryEmbedding(), not {rotary}"
            )
        self.head_dim = d_model // num_heads
        self.dropout = check_probability(name, dropout)
        with using_key(key):
            self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
                Linear(d_model, heads * self.head_dim, bias, dtype=dtype)
                for heads in (num_heads, shared, shared, num_heads)
            )
        configure(self, num_kv_heads=num_kv_heads, rotary=rotary)

    def _heads(self, projection: Module, x: ArrayLike) -> Tensor:
        y = projection(x)
        heads = y.shape[-1] // self.head_dim
        return swapaxes(y.reshape(*y.shape[:-1], heads, self.head_dim), -2, -3)

    def _turned(self, x: Tensor, positions: ArrayLike) -> Tensor:
        if positions is not None and (positions := tensor_of(positions)).ndim > 1:
            positions = positions[..., None, :]  # the same for every head
        return self.rotary(x, positions)  # type: ignore[misc]

    def _reached(self, mask: ArrayLike, is_causal: bool, queries: Tensor, keys: Tensor) -> Tensor:
        """`heads.reached`, for any of the heads."""
        name = type(self).__name__
        batch = broadcast_shapes(name, queries._shape[:-2], keys._shape[:-2])
        scores = (*batch, self.num_heads, queries._shape[-2], keys._shape[-2])
        if (visible := visibility(name, mask, is_causal, scores)) is None:
            return queries | keys.any(-2, keepdims=True)
        if visible.ndim > 2 and visible._shape[-3] not in (1, self.num_heads):
            raise ValueError(
                f"{name}: axis -3 of a mask is the heads', of which there is 1, but the mask has "
                f"shape {tensor_of(mask).shape}; for a mask for each example, pass mask[:, None]"
            )
        return reached(visible.any(-3) if visible.ndim > 2 else visible, queries, keys)

    def forward(
        self,
        query: ArrayLike,
        key: ArrayLike,
        value: ArrayLike,
        attn_mask: ArrayLike = None,
        is_causal: bool = False,
        *,
        positions: ArrayLike = None,
        key_positions: ArrayLike = None,
        dropout_key: ArrayLike = None,
    ) -> Tensor:
        for x in query, key, value:
            require_features(self, x, self.d_model, rank=2)
        if (keys := tensor_of(key)._shape)[-2] != (values := tensor_of(value)._shape)[-2]:
            raise ValueError(
                f"MultiHeadAttention: key {keys} and value {values} must have the same length"
            )
        flags = None
        if attn_mask is not None or is_causal:
            (query, bad_q), (key, bad_k), (value, bad_v) = map(set_aside, (query, key, value))
            flags = self._reached(attn_mask, is_causal, bad_q, bad_k | bad_v)
        q, k, v = map(self._heads, (self.q_proj, self.k_proj, self.v_proj), (query, key, value))
        if self.rotary is not None:
            if key_positions is None and same_size(q._shape[-2], k._shape[-2]):
                key_positions = positions
            elif positions is None or key_positions is None:
                raise ValueError(
                    f"MultiHeadAttention: to place {q._shape[-2]} queries among {k._shape[-2]} "
                    "keys, rotary needs both positions= and key_positions="
                )
            q, k = self._turned(q, positions), self._turned(k, key_positions)
        elif positions is not None or key_positions is not None:
            raise ValueError("MultiHeadAttention: positions need a layer built with rotary=")
        options = {"enable_gqa": self.num_kv_heads is not None, "dropout_key": dropout_key}
        y = F.scaled_dot_product_attention(
            q, k, v, attn_mask, self.dropout, is_causal, self.training, **options
        )
        y = swapaxes(y, -2, -3)
        y = self.out_proj(y.reshape(*y.shape[:-2], self.d_model))
        return y if flags is None else spoiled(y, flags)

    def extra_repr(self) -> str:
        shared = f", num_kv_heads={self.num_kv_heads}" * (self.num_kv_heads is not None)
        return f"d_model={self.d_model}, num_heads={self.num_heads}, dropout={self.dropout}{shared}"


class _TransformerLayer(Module):
    def __init__(
        self,
        d_model: int,
        num_heads: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        *,
        num_kv_heads: int | None = None,
        rotary: RotaryEmbedding | None = None,
        dtype: Any = None,
        key: ArrayLike = None,
    ) -> None:
        options = {"num_kv_heads": num_kv_heads, "dtype": dtype}
        with using_key(key):
            self.self_attn = MultiHeadAttention(
                d_model, num_heads, dropout, rotary=rotary, **options
            )
            self.linear1 = Linear(d_model, dim_feedforward, dtype=dtype)
            self.linear2 = Linear(dim_feedforward, d_model, dtype=dtype)
            self.norm1, self.norm2 = (LayerNorm(d_model, dtype=dtype) for _ in range(2))
            self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
            if isinstance(self, TransformerDecoderLayer):
                self.cross_attn = MultiHeadAttention(d_model, num_heads, dropout, **options)
                self.norm3, self.dropout3 = LayerNorm(d_model, dtype=dtype), Dropout(dropout)

    def _attend_to_self(
        self, x: ArrayLike, mask: ArrayLike, is_causal: bool, positions: ArrayLike
    ) -> Tensor:
        y = self._by_row(self.norm1, x, mask is not None or is_causal)
        options = {} if positions is None else {"positions": positions}
        return self.dropout1(self.self_attn(y, y, y, mask, is_causal, **options)) + x

    def _feed_forward(self, norm: Module, x: Tensor, masked: bool) -> Tensor:
        return self._by_row(lambda x: self.linear2(F.gelu(self.linear1(norm(x)))), x, masked)

    @staticmethod
    def _by_row(function: Any, x: ArrayLike, masked: bool) -> Tensor:
        if not masked:
            return function(x)
        x, flags = set_aside(x)
        return spoiled(function(x), flags)


class TransformerEncoderLayer(_TransformerLayer):
    """Self-attention and then a GELU network, each a residual branch that normalizes first."""

    def forward(
        self,
        src: ArrayLike,
        src_mask: ArrayLike = None,
        is_causal: bool = False,
        *,
        positions: ArrayLike = None,
        dropout_key: ArrayLike = None,
    ) -> Tensor:
        masked = src_mask is not None or is_causal
        with using_key(dropout_key):
            x = self._attend_to_self(src, src_mask, is_causal, positions)
            return x + self.dropout2(self._feed_forward(self.norm2, x, masked))


class TransformerDecoderLayer(_TransformerLayer):
    """An encoder layer with attention to `memory`, which it does not normalize, in the middle.

    A `rotary` embedding applies to the self-attention alone.
    """

    def forward(
        self,
        tgt: ArrayLike,
        memory: ArrayLike,
        tgt_mask: ArrayLike = None,
        memory_mask: ArrayLike = None,
        is_causal: bool = False,
        *,
        positions: ArrayLike = None,
        dropout_key: ArrayLike = None,
    ) -> Tensor:
        masked = tgt_mask is not None or memory_mask is not None or is_causal
        across = lambda x: self.cross_attn(self.norm2(x), memory, memory, memory_mask)
        with using_key(dropout_key):
            x = self._attend_to_self(tgt, tgt_mask, is_causal, positions)
            x = x + self.dropout2(self._by_row(across, x, masked))
            return x + self.dropout3(self._feed_forward(self.norm3, x, masked))
