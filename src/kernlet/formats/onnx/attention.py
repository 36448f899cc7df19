"""Converters for rotary embeddings, and for the forms of attention in the domain com.microsoft.

Tokens are [batch, positions, heads * features], and heads [batch, heads, positions, features].
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.errors import UnsupportedError
from kernlet.core.sizes import Size
from kernlet.formats import contents
from kernlet.formats.onnx import quantized
from kernlet.formats.onnx.binding import padded, with_attributes_of
from kernlet.formats.onnx.fused import real_sum
from kernlet.graph import primitives as p
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops import attention, products, shapes
from kernlet.ops.indexing import index


def _heads(x: Value, count: Size) -> Value:
    return p.transpose(p.reshape(x, (*x.shape[:2], count, x.shape[2] // count)), (0, 2, 1, 3))


def _tokens(x: Value) -> Value:
    return shapes.flatten(p.transpose(x, (0, 2, 1, 3)), 2)


def _seen(mask: Value, batch: Size, length: Size) -> Value:
    """From ones and zeros for each key, or from where the keys of each batch end, and perhaps start."""
    if mask.rank in (2, 3):
        return p.reshape(mask > 0, (mask.shape[0], 1, mask.shape[1] if mask.rank == 3 else 1, mask.shape[-1]))
    if mask.rank != 1 or sizes.quotient(mask.shape[0], batch) not in (1, 2, None):
        raise UnsupportedError(f"a mask of shape {mask.shape}")
    keys = p.iota(length, 3, 4)
    if mask.shape[0] == 2 * batch:
        ends, starts = shapes.unstack(p.reshape(mask, (2, batch, 1, 1, 1)))
        return (keys < ends) & (keys >= starts)
    return keys < p.reshape(mask, (batch, 1, 1, 1))


def _attend(
    heads: Sequence[Value],
    mask: Value | None,
    bias: Value | None,
    past: Sequence[Value | None],
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0,
    unidirectional: int = 0,
) -> list[Value]:
    """The tokens, and all keys and values."""
    query, key, value = heads
    if mask is not None:
        length = key.shape[2] + (0 if past[0] is None else past[0].shape[2])
        hidden = p.cast(~_seen(mask, query.shape[0], length), dt.float32)
        bias = real_sum(hidden * mask_filter_value, bias)
    options: dict[str, Any] = {"causal": bool(unidirectional), "past_key": past[0], "past_value": past[1]}
    results = attention.attention(query, key, value, bias, scale=scale or None, **options)
    mixed, key, value = (results, key, value) if past[0] is None else results
    return [_tokens(mixed), key, value]


@with_attributes_of(_attend)
def _self_attention(
    projected: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None = None,
    *,
    do_rotary: Literal[0] = 0,
    num_heads: int,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    **attributes: Any,
) -> list[Value | None]:
    heads = [_heads(x, num_heads) for x in shapes.split(projected, qkv_hidden_sizes or 3, 2)]
    tokens, key, value = _attend(
        heads, mask, bias, (None, None) if past is None else shapes.unstack(past), **attributes
    )
    return [tokens, shapes.stack([key, value]) if key.shape == value.shape else None]


@with_attributes_of(_self_attention)
def self_attention(*inputs: Value, **attributes: Any) -> list[Value | None]:
    x, weights, bias, mask, past, scores_bias = padded(inputs, 6)
    projected = p.cast(real_sum(products.matmul(x, weights), bias), x.dtype)
    return _self_attention(projected, mask, past, scores_bias, **attributes)


@with_attributes_of(_self_attention)
def quantized_attention(*inputs: Value, **attributes: Any) -> list[Value | None]:
    x, weights, bias, x_scale, w_scale, mask, x_zero, w_zero, past = padded(inputs, 9)
    projected = quantized.matmul_to_float(x, weights, x_scale, w_scale, x_zero, w_zero, bias)
    return _self_attention(projected, mask, past, **attributes)


@with_attributes_of(_attend)
def multi_head_attention(*inputs: Value, num_heads: int, **attributes: Any) -> list[Value]:
    if len(inputs) > 8:
        raise UnsupportedError("a cache that is shared between calls")
    *parts, bias, mask, scores_bias, past_key, past_value = padded(inputs, 8)
    if parts[1] is None:  # [batch, positions, heads, 3, features]
        parts = [shapes.flatten(x, 2) for x in shapes.unstack(parts[0], 3)]
    elif parts[2] is None:  # the same, for the keys and values alone
        parts[1:] = [shapes.flatten(x, 2) for x in shapes.unstack(parts[1], 3)]
    widths = [x.shape[2] if x.rank == 3 else x.shape[1] * x.shape[3] for x in parts]
    biases = [None] * 3 if bias is None else shapes.split(bias, widths)
    heads = [
        _heads(p.cast(real_sum(x, own), x.dtype), num_heads) if x.rank == 3 else x
        for x, own in zip(parts, biases, strict=True)
    ]
    return _attend(heads, mask, scores_bias, (past_key, past_value), **attributes)


def group_query_attention(
    *inputs: Value,
    causal: Literal[1] = 1,
    do_rotary: int = 0,
    kv_num_heads: int,
    local_window_size: int = -1,
    num_heads: int,
    rotary_interleaved: int = 0,
    scale: float = 0,
    smooth_softmax: Literal[0, -1] = 0,
    softcap: float = 0,
) -> list[Value]:
    """Each batch has its own number of keys in the cache, which is as long as the longest or was longer."""
    if len(inputs) > 11:
        raise UnsupportedError("sinks, a quantized cache or normalised heads")
    query, key, value, past_key, past_value, last, total, cos, sin, positions, bias = padded(inputs, 11)
    counts = [num_heads, kv_num_heads, kv_num_heads]
    if key is None:
        query, key, value = shapes.split(_heads(query, sum(counts)), counts, 1)
    else:
        query, key, value = map(_heads, (query, key, value), counts)
    batch, _, count, _ = query.shape
    starts = p.apply("at_least", p.reshape(last, (batch,)) + (1 - count), 0)  # a first prompt may be padded
    if do_rotary:
        positions = p.reshape(starts, (batch, 1)) + p.iota(count) if positions is None else positions
        query, key = (
            rotary_embedding(x, positions, cos, sin, interleaved=rotary_interleaved) for x in (query, key)
        )
    if past_key is not None:
        room = sizes.maximum(contents.size(total, "a length") - past_key.shape[2], 0)
        margins = [(0, 0), (0, 0), (0, room), (0, 0)]
        key, value = (
            attention.update_cache(p.pad(past, margins, p.literal(0, past.dtype)), new, starts)
            for past, new in ((past_key, key), (past_value, value))
        )
    if bias is not None:
        bias = p.pad(bias, [(0, 0)] * 3 + [(0, key.shape[2] - bias.shape[3])], p.literal(0, bias.dtype))
    window = (local_window_size - 1, 0) if local_window_size > 0 else (None, 0)
    options: dict[str, Any] = {"scale": scale or None, "softcap": softcap or None, "window": window}
    return [
        _tokens(attention.attention(query, key, value, bias, lengths=starts + count, **options)),
        key,
        value,
    ]


def rotary_embedding(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: Literal[1] = 1,
) -> Value:
    """A single position is that of the first token."""
    heads = x if x.rank == 4 else _heads(x, num_heads or x.shape[2] // (2 * cos.shape[1]))
    if positions.rank < 2:
        positions = p.cast(p.reshape(positions, ()), dt.int32) + p.iota(heads.shape[2])
    if rotary_embedding_dim:
        cos, sin = (index(table, (..., slice(rotary_embedding_dim // 2))) for table in (cos, sin))
    turned = attention.rotary_embedding(heads, cos, sin, positions, interleaved=bool(interleaved))
    return turned if x.rank == 4 else _tokens(turned)


def standard_rotary_embedding(
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int,
    num_heads: int = 0,
    rotary_embedding_dim: int,
) -> Value:
    """ONNX's own. Its function body takes five kernels."""
    heads = x if x.rank == 4 else _heads(x, num_heads)
    turning = rotary_embedding_dim or heads.shape[3]
    require(
        sizes.equal(2 * cos.shape[-1], turning), "got angles {}, expected {} pairs", cos.shape, turning // 2
    )
    turned = attention.rotary_embedding(heads, cos, sin, positions, interleaved=bool(interleaved))
    return turned if x.rank == 4 else _tokens(turned)
