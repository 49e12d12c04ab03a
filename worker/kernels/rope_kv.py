"""One kernel for QK norm, rotary embeddings, and writing keys and values to the paged cache."""

import torch
import triton
import triton.language as tl

from ..forward_batch import QKV, Rotations
from ..layers.ops import HeadNorms
from ..quantization.matrix import FP8_MAX
from .norm import shifted
from .pdl import PDL_LAUNCH, pdl_launch_dependents, pdl_wait

_FP8_MAX = tl.constexpr(FP8_MAX)


@triton.jit
def _as_cached(x, kv_scales, WHICH: tl.constexpr):
    if kv_scales is not None:
        x /= tl.load(kv_scales + WHICH)
        x = tl.where(tl.abs(x) > _FP8_MAX, tl.where(x > 0, _FP8_MAX, -_FP8_MAX), x)  # NaN stays
    return x


@triton.jit
def _rope_and_cache(
    qkv,
    qk_norm,
    eps,
    rotations,
    query_scales,
    slots,
    keys,
    values,
    kv_scales,
    queries,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    NORM_OFFSET: tl.constexpr,
    NORM_VALUES: tl.constexpr,
    GATED: tl.constexpr,
    PAIRS: tl.constexpr,  # DIM // 2, rounded up to a power of two
    BLOCK: tl.constexpr,
):
    """One program for BLOCK of a token's heads, counted through queries, keys and values."""
    pdl_launch_dependents()
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    # A head is held as pairs of a low and a high dimension. Those that don't rotate pair up too.
    pair = tl.arange(0, PAIRS)[None, :]
    in_head = (pair < DIM // 2) | (PAIRS == DIM // 2)
    rotates = (pair < ROTARY_DIM // 2) | (PAIRS == ROTARY_DIM // 2)
    low_at, gap = pair, DIM // 2
    if ROTARY_DIM != DIM:
        low_at = pair + tl.where(rotates, 0, ROTARY_DIM // 2)
        gap = tl.where(rotates, ROTARY_DIM // 2, (DIM - ROTARY_DIM) // 2)
    inside = (heads < HEADS + 2 * KV_HEADS) & in_head
    is_query = (heads < HEADS) & in_head
    is_key = (heads >= HEADS) & (heads < HEADS + KV_HEADS) & in_head
    is_value = (heads >= HEADS + KV_HEADS) & inside

    source = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * DIM + low_at
    if GATED:  # skip the gates of earlier tokens and of earlier heads
        source += (token * HEADS + tl.minimum(heads, HEADS)) * DIM
    low = tl.load(source, inside, other=0.0).to(tl.float32)
    high = tl.load(source + gap, inside, other=0.0).to(tl.float32)
    if rotations is not None:
        cos = tl.load(rotations + token * ROTARY_DIM + pair, rotates, other=1.0)
        sin = tl.load(rotations + token * ROTARY_DIM + ROTARY_DIM // 2 + pair, rotates, other=0.0)
    slot = tl.load(slots + token).to(tl.int64)

    if qk_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, axis=1, keep_dims=True) / DIM + eps)
    if NORM_VALUES:
        low, high = tl.where(is_value, low * scale, low), tl.where(is_value, high * scale, high)
        tl.store(source, low, is_value)
        tl.store(source + gap, high, is_value)
    target = values + slot * SLOT_STRIDE + (heads - HEADS - KV_HEADS) * DIM + low_at
    tl.store(target, _as_cached(low, kv_scales, 1), is_value)
    tl.store(target + gap, _as_cached(high, kv_scales, 1), is_value)
    # Ragged attention reads `qkv`, where a tile may reach into the next request's values. It gives
    # them no weight, but zero times NaN is NaN. So values that aren't finite become 0 there.
    tl.store(source, 0.0, is_value & (low - low != 0))
    tl.store(source + gap, 0.0, is_value & (high - high != 0))

    if qk_norm is not None:
        weight = qk_norm + tl.where(heads < HEADS, 0, DIM if KV_HEADS else 0) + low_at
        low *= scale * shifted(tl.load(weight, in_head).to(tl.float32), NORM_OFFSET)
        high *= scale * shifted(tl.load(weight + gap, in_head).to(tl.float32), NORM_OFFSET)
    if rotations is not None:
        low, high = low * cos - high * sin, high * cos + low * sin
    if query_scales is not None:
        factor = tl.where(heads < HEADS, tl.load(query_scales + token), 1.0)
        low, high = low * factor, high * factor

    target = queries + (token * HEADS + heads) * DIM + low_at
    key_scale = 1.0 if kv_scales is None else tl.load(kv_scales)
    tl.store(target, low * key_scale, is_query)
    tl.store(target + gap, high * key_scale, is_query)
    target = keys + slot * SLOT_STRIDE + (heads - HEADS) * DIM + low_at
    tl.store(target, _as_cached(low, kv_scales, 0), is_key)
    tl.store(target + gap, _as_cached(high, kv_scales, 0), is_key)
    tl.store(source, low, is_key)
    tl.store(source + gap, high, is_key)


def rope_and_cache(
    qkv: torch.Tensor,
    norms: HeadNorms | None,
    rotations: Rotations | None,
    slots: torch.Tensor,
    kv: torch.Tensor,
    kv_scales: torch.Tensor | None,
    gated: bool,
) -> QKV:
    """The keys and values that it returns are views of `qkv`, which it rewrites."""
    tokens, all_heads, head_dim = qkv.shape
    kv_heads, block = kv.shape[2], 16 if head_dim <= 128 else 8
    keys_at = all_heads - 2 * kv_heads
    heads = keys_at // (1 + gated)
    queries = qkv.new_empty(tokens, heads, head_dim)
    _rope_and_cache[(tokens, -(-(heads + 2 * kv_heads) // block))](
        qkv,
        norms.weight if norms else None,
        norms.eps if norms else 0.0,
        *(rotations or (None, None)),
        slots,
        kv[0],
        kv[1],
        kv_scales,
        queries,
        heads,
        kv_heads,
        head_dim,
        rotations.cos_sin.shape[1] if rotations else head_dim,
        kv.stride(1),
        norms.offset if norms else 0.0,
        bool(norms and norms.values),
        gated,
        1 << (head_dim // 2 - 1).bit_length(),
        block,
        **PDL_LAUNCH,
    )
    keys, values = qkv[:, keys_at : keys_at + kv_heads], qkv[:, keys_at + kv_heads :]
    return QKV(queries, keys, values, qkv[:, 1:keys_at:2] if gated else None)
