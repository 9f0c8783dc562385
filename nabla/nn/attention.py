"""Multi-head attention and the layers of a Transformer. Inputs are (..., sequence, d_model)."""

from __future__ import annotations

from typing import Any

from ..ops.shaping import swapaxes
from ..tensors.handle import ArrayLike
from ..tensors.tensor import Tensor
from . import functional as F
from .layers import Dropout, Linear, positive, require_features
from .module import Module
from .normalization import LayerNorm


class MultiHeadAttention(Module):
    """Attention in `num_heads` heads. A mask broadcasts to (..., heads, queries, keys)."""

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        dtype: Any = None,
    ) -> None:
        self.d_model, self.num_heads = positive(self, d_model=d_model, num_heads=num_heads)
        if d_model % num_heads:
            raise ValueError(f"MultiHeadAttention: {num_heads} heads do not divide {d_model}")
        self.head_dim = d_model // num_heads
        self.dropout = F.check_probability("MultiHeadAttention", dropout)
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            Linear(d_model, d_model, bias, dtype=dtype) for _ in range(4)
        )

    def _heads(self, projection: Module, x: ArrayLike) -> Tensor:
        require_features(self, x, self.d_model, rank=2)
        y = projection(x)
        return swapaxes(y.reshape(*y.shape[:-1], self.num_heads, self.head_dim), -2, -3)

    def forward(
        self,
        query: ArrayLike,
        key: ArrayLike,
        value: ArrayLike,
        attn_mask: ArrayLike = None,
        is_causal: bool = False,
    ) -> Tensor:
        q, k, v = map(self._heads, (self.q_proj, self.k_proj, self.v_proj), (query, key, value))
        y = F.scaled_dot_product_attention(
            q, k, v, attn_mask, self.dropout, is_causal, self.training
        )
        y = swapaxes(y, -2, -3)
        return self.out_proj(y.reshape(*y.shape[:-2], self.d_model))

    def extra_repr(self) -> str:
        return f"d_model={self.d_model}, num_heads={self.num_heads}, dropout={self.dropout}"


class _TransformerLayer(Module):
    def __init__(
        self,
        d_model: int,
        num_heads: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        *,
        dtype: Any = None,
    ) -> None:
        self.self_attn = MultiHeadAttention(d_model, num_heads, dropout, dtype=dtype)
        self.linear1 = Linear(d_model, dim_feedforward, dtype=dtype)
        self.linear2 = Linear(dim_feedforward, d_model, dtype=dtype)
        self.norm1, self.norm2 = LayerNorm(d_model, dtype=dtype), LayerNorm(d_model, dtype=dtype)
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)

    def _attend_to_self(self, x: ArrayLike, mask: ArrayLike, is_causal: bool) -> Tensor:
        y = self.norm1(x)
        return self.dropout1(self.self_attn(y, y, y, mask, is_causal)) + x

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self.linear2(F.gelu(self.linear1(x)))


class TransformerEncoderLayer(_TransformerLayer):
    """Self-attention and then a GELU network, each a residual branch that normalizes first."""

    def forward(
        self, src: ArrayLike, src_mask: ArrayLike = None, is_causal: bool = False
    ) -> Tensor:
        x = self._attend_to_self(src, src_mask, is_causal)
        return x + self.dropout2(self._feed_forward(self.norm2(x)))


class TransformerDecoderLayer(_TransformerLayer):
    """An encoder layer with attention to `memory`, which it does not normalize, in the middle."""

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        *,
        dtype: Any = None,
    ) -> None:
        super().__init__(d_model, num_heads, dim_feedforward, dropout, dtype=dtype)
        self.cross_attn = MultiHeadAttention(d_model, num_heads, dropout, dtype=dtype)
        self.norm3, self.dropout3 = LayerNorm(d_model, dtype=dtype), Dropout(dropout)

    def forward(
        self,
        tgt: ArrayLike,
        memory: ArrayLike,
        tgt_mask: ArrayLike = None,
        memory_mask: ArrayLike = None,
        is_causal: bool = False,
    ) -> Tensor:
        x = self._attend_to_self(tgt, tgt_mask, is_causal)
        x = x + self.dropout2(self.cross_attn(self.norm2(x), memory, memory, memory_mask))
        return x + self.dropout3(self._feed_forward(self.norm3(x)))
