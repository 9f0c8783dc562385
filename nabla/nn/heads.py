"""Attention and rotary embeddings as functions of (..., sequence, d), in at least 32 bits.

A mask gives a hidden position the weight zero, but zero times NaN is NaN, in the products and in
their gradients. So a row that is not finite is *set aside*: zeros are computed with in its place,
and NaN is added at the end to just those results that could see it.
"""

from __future__ import annotations

import functools
import math
from typing import Any

from ..ir import Shape, is_float
from ..ops.creation import asarray, iota
from ..ops.elementwise import cos, isfinite, logical_and, sin, where
from ..ops.reduction import accumulating
from ..ops.shaping import broadcast_to, concatenate, stack, swapaxes
from ..ops.special import constant, softmax
from ..tensors.dtypes import DType
from ..tensors.handle import ArrayLike, broadcast_shapes, promote, same_shape, same_size, wrap
from ..tensors.tensor import Tensor
from .checks import broadcasts_to, integers
from .noise import dropout


def visibility(name: str, mask: ArrayLike, is_causal: bool, scores: Shape) -> Tensor | None:
    """Which keys each query may see, as bools (..., queries, keys); None if there is no mask."""
    rows, columns = scores[-2:]
    visible = iota(rows)[:, None] >= iota(columns) if is_causal else None
    if mask is None:
        return visible
    mask = asarray(mask)
    if mask.dtype != DType.bool and not is_float(mask.dtype):
        raise TypeError(
            f"{name}: a mask of {mask.dtype} is ambiguous; make it bool to select, or float to add"
        )
    pairs = zip(mask._shape[-3::-1], scores[-3::-1])
    if not broadcasts_to(mask._shape[-2:], scores[-2:]) or not all(
        m == 1 or n == 1 or same_size(m, n) for m, n in pairs
    ):
        raise ValueError(
            f"{name}: a mask of shape {mask.shape} does not broadcast to the scores' {scores}, "
            "which is (..., heads, queries, keys); for padding of shape (batch, keys), pass "
            "mask[:, None, None, :]"
        )
    mask = mask != -math.inf if is_float(mask.dtype) else mask
    mask = broadcast_to(mask, (*mask._shape[:-2], rows, columns))
    return mask if visible is None else mask & visible


def set_aside(x: ArrayLike) -> tuple[Tensor, Tensor]:
    """x with zeros for each row that is not finite, and flags (..., rows, 1) for those rows."""
    x = asarray(x)
    broken = ~isfinite(abs(constant(x)).max(-1, keepdims=True, initial=0))
    return where(broken, 0, x), broken


def reached(visible: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    """Flags for the queries that see a flagged key, or that are flagged and see any."""
    seen = visible.astype(DType.float32)
    return (seen @ keys.astype(DType.float32) > 0) | (queries & (seen.sum(-1, keepdims=True) > 0))


def spoiled(y: Tensor, flags: Tensor) -> Tensor:
    """NaN in the flagged rows. Unlike `where`, a sum lets a NaN cotangent back through."""
    return y + where(flags, math.nan, 0.0).astype(y.dtype)


def _shared_heads(name: str, x: Tensor, query: Tensor) -> Tensor:
    """Repeats each head for the consecutive query heads that share it."""
    if min(x.ndim, query.ndim) < 3 or x._shape[-3] == 0 or query._shape[-3] % x._shape[-3] != 0:
        raise ValueError(
            f"{name}: for shapes (..., heads, sequence, d), the heads of the query {query.shape} "
            f"must be a multiple of those of the key and the value, but one is {x.shape}"
        )
    *batch, heads, length, width = x._shape
    copies = broadcast_to(
        x[..., None, :, :], (*batch, heads, query._shape[-3] // heads, length, width)
    )
    return copies.reshape(*batch, query._shape[-3], length, width)


def scaled_dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    attn_mask: ArrayLike = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    training: bool = True,
    *,
    scale: ArrayLike = None,
    enable_gqa: bool = False,
    dropout_key: ArrayLike = None,
) -> Tensor:
    """softmax(scale q kᵀ + mask) v, for operands (..., sequence, d); `scale` defaults to 1 / √d.

    A float mask is added, and hides where it is -inf; a bool mask hides where it is False.
    `is_causal` hides key j from query i if j > i. A query that sees nothing gives zeros. With
    `enable_gqa`, key and value may have fewer heads, on axis -3, than the query.
    """
    name = "scaled_dot_product_attention"
    (q, dtype), (k, _), (v, _) = (
        accumulating(name, wrap(x)) for x in promote(query, key, value, inexact=True)
    )
    if min(q.ndim, k.ndim, v.ndim) < 2 or not (
        same_size(q._shape[-1], k._shape[-1]) and same_size(k._shape[-2], v._shape[-2])
    ):
        raise ValueError(
            f"{name}: expected the shapes (..., L, d), (..., S, d) and (..., S, e), but got "
            f"{q.shape}, {k.shape} and {v.shape}"
        )
    if enable_gqa:
        k, v = _shared_heads(name, k, q), _shared_heads(name, v, q)
    try:
        batch = broadcast_shapes(name, q._shape[:-2], k._shape[:-2], v._shape[:-2])
    except ValueError:
        raise ValueError(
            f"{name}: the leading axes of {q.shape}, {k.shape} and {v.shape} do not broadcast; for "
            "fewer key heads than query heads, pass enable_gqa=True"
        ) from None
    visible = visibility(name, attn_mask, is_causal, (*batch, q._shape[-2], k._shape[-2]))
    if visible is not None:
        (q, bad_q), (k, bad_k), (v, bad_v) = map(set_aside, (q, k, v))
    scores = (q * (q._shape[-1] ** -0.5 if scale is None else scale)) @ swapaxes(k, -1, -2)
    if attn_mask is not None and is_float((bias := asarray(attn_mask)).dtype):
        scores = scores + bias
    if visible is not None:
        scores = broadcast_to(scores, broadcast_shapes(name, scores._shape, visible._shape))
    weights = softmax(scores, where=visible).astype(v.dtype)
    out = dropout(weights, dropout_p, training, key=dropout_key) @ v
    if visible is not None:
        out = spoiled(out, reached(visible, bad_q, bad_k | bad_v))
    return out.astype(dtype)


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike = None,
    mask: ArrayLike = None,
    *,
    scale: ArrayLike = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike = None,
    key_value_seq_lengths: ArrayLike = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
) -> Tensor:
    """JAX's attention, for operands (batch, sequence, heads, d) or (sequence, heads, d).

    `bias` and the bool `mask` broadcast to (batch, heads, queries, keys). Key and value may have
    fewer heads than the query. `local_window_size` is how many keys a query sees (before, after)
    itself. A query that sees nothing gives zeros. `implementation` is only a hint to XLA.
    """
    name, (q, k, v) = "dot_product_attention", map(asarray, (query, key, value))
    if not q.ndim == k.ndim == v.ndim in (3, 4) or not same_shape(k._shape[:-1], v._shape[:-1]):
        raise ValueError(
            f"{name}: expected (batch, sequence, heads, d), with or without the batch, and as many "
            f"keys as values, but got {q.shape}, {k.shape} and {v.shape}"
        )
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(f'{name}: implementation is "xla" or "cudnn", not {implementation!r}')
    batch, rows, columns = q._shape[:-3], iota(q._shape[-3])[:, None], iota(k._shape[-3])
    scores = (*(batch or (1,)), q._shape[-2], q._shape[-3], k._shape[-3])
    for what, x in ("bias", bias), ("mask", mask):
        if x is not None and not broadcasts_to(shape := asarray(x)._shape, scores):
            raise ValueError(f"{name}: a {what} of shape {shape} does not broadcast to {scores}")
    masks = [] if mask is None else [asarray(mask)]
    if masks and masks[0].dtype != DType.bool:
        raise TypeError(f"{name}: the mask must be bools, not {masks[0].dtype}; floats are a bias")
    for places, lengths in (rows, query_seq_lengths), (columns, key_value_seq_lengths):
        if lengths is not None:
            if (lengths := integers(name, "length", lengths))._shape not in (batch, scores[:1]):
                raise ValueError(f"{name}: lengths need shape {scores[:1]}, not {lengths.shape}")
            masks.append(places < lengths[..., None, None, None])
    if (window := local_window_size) is not None:
        before, after = window if isinstance(window, (tuple, list)) else (window, window)
        masks.append((columns >= rows - before) & (columns <= rows + after))
    mask = functools.reduce(logical_and, masks) if masks else None
    if bias is not None:
        bias, _ = accumulating(name, bias)
        mask = bias if mask is None else where(mask, bias, -math.inf)
    out = scaled_dot_product_attention(
        swapaxes(q, -2, -3), swapaxes(k, -2, -3), swapaxes(v, -2, -3), mask,
        is_causal=is_causal, scale=scale, enable_gqa=True,
    )  # fmt: skip
    return swapaxes(out if out.ndim == q.ndim else out[0], -2, -3)


def rotary_embedding(
    x: ArrayLike, positions: ArrayLike = None, *, base: float = 10000.0, interleaved: bool = False
) -> Tensor:
    """Turns pair i of the features of x (..., sequence, d) by the angle position / base^(2i / d).

    Pair i is features i and i + d / 2, or with `interleaved` 2i and 2i + 1. `positions` are 0, 1,
    ... by default; they are one vector, or have an axis for each of x's but the last.
    """
    name = "rotary_embedding"
    x, dtype = accumulating(name, x)
    if x.ndim < 2 or x._shape[-1] % 2 != 0:
        raise ValueError(f"{name}: expected (..., sequence, d) with an even d, but got {x.shape}")
    if not base > 0:
        raise ValueError(f"{name}: base must be positive, but is {base}")
    length, half = x._shape[-2], x._shape[-1] // 2
    # In float32, an angle near 100,000 would be off by 0.004.
    steps: Any = asarray(iota(length) if positions is None else positions, dtype=DType.float64)
    fits = steps.ndim in (1, x.ndim - 1) and broadcasts_to(steps._shape, x._shape[:-1])
    if not fits or not same_size(steps._shape[-1], length):
        raise ValueError(
            f"{name}: for x of shape {x.shape}, positions must have shape ({length},) or "
            f"{x.shape[:-1]}, where leading axes may be 1, but have {steps.shape}"
        )
    angles = steps[..., None] * base ** (iota(half).astype(DType.float64) / -half)
    c, s = cos(angles).astype(x.dtype), sin(angles).astype(x.dtype)
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])
    turned = (stack if interleaved else concatenate)([a * c - b * s, a * s + b * c], -1)
    return turned.reshape(x._shape).astype(dtype)
