"""The attention kernels against the definition of attention."""

import numpy as np
import pytest
import torch
from kernel_checks import DEVICE, ON_GPU, assert_close

pytest.importorskip("triton")

from stretto.protocol.steps import Chunk
from stretto.worker.attention import flashinfer_backend
from stretto.worker.attention.flashinfer_backend import FlashInferPrefill
from stretto.worker.forward_batch import Rotations
from stretto.worker.kernels.decode import DecodeAttention
from stretto.worker.kernels.prefill import PrefillAttention
from stretto.worker.kernels.rope_kv import rope_and_cache
from stretto.worker.kernels.shared_prefix import SharedPrefixAttention
from stretto.worker.kv_cache import AttentionSpec, LayerCache
from stretto.worker.rows import RowTables


def spec_of(heads, kv_heads, dim, **options):
    return AttentionSpec(heads, kv_heads, dim, dim**-0.5, **options)


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


GPT_OSS = spec_of(64, 8, 64, window=128, has_sinks=True)
GEMMA_WINDOW, GEMMA_FULL = spec_of(16, 8, 256, window=1024), spec_of(16, 2, 512)


def empty_cache(randn, spec, tables):
    """All NaN, and beside another layer's columns."""
    cache = LayerCache(spec, 0, None)
    slots = tables.pages.numel() * tables.page_size
    plane = randn(1).new_full((2, slots, spec.kv_heads + 1, spec.head_dim), torch.nan)
    cache.tensor = plane[:, :, 1:]
    return cache


def exact_attention(spec, query, kv, slots, sinks=None):
    """`slots` are those of all the tokens up to the query's own."""
    slots = slots[-(spec.window or len(slots)) :]
    keys, values = kv[:, slots].double().repeat_interleave(spec.heads // spec.kv_heads, dim=2)
    scores = torch.einsum("hd,nhd->hn", query.double(), keys) * spec.scale
    if spec.soft_cap:
        scores = spec.soft_cap * (scores / spec.soft_cap).tanh()
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None]], dim=1)
    return torch.einsum("hn,nhd->hd", scores.softmax(-1)[:, : len(slots)], values)


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize(
    ("spec", "start", "count"),
    [
        (spec_of(6, 2, 64), 121, 30),
        (spec_of(2, 1, 80, window=20, has_sinks=True, soft_cap=3.0), 75, 12),
        on_gpu(spec_of(8, 8, 96), 1000, 100),
        on_gpu(spec_of(16, 8, 128), 0, 300),
        on_gpu(spec_of(28, 4, 128), 3000, 200),
        on_gpu(spec_of(32, 1, 256), 500, 20),
        on_gpu(GPT_OSS, 100, 200),
        on_gpu(GEMMA_WINDOW, 1000, 200),
        on_gpu(GEMMA_FULL, 700, 100),
    ],
)
def test_prefill_attention(randn, monkeypatch, spec, start, count, invariant):
    """When invariant, a chunk has the very bits of decoding."""
    if not ON_GPU:
        monkeypatch.setattr(DecodeAttention, "PROGRAMS", 4)  # the interpreter is slow
    tables = RowTables(count, start + count + 99, 16, DEVICE)
    tables.pages[0, 1] = torch.randperm(tables.max_pages)
    positions = torch.arange(start + count, dtype=torch.int32, device=DEVICE)
    rows = torch.ones_like(positions)
    (slots,), queries = tables.slots(rows, positions), 2 * randn(count, spec.heads, spec.head_dim)
    cache, sinks = (
        empty_cache(randn, spec, tables),
        3 * randn(spec.heads) if spec.has_sinks else None,
    )
    seen = slots[max(start + 1 - spec.window, 0) :] if spec.window else slots
    cache.tensor[:, seen] = randn(2, len(seen), spec.kv_heads, spec.head_dim)
    expected = [
        exact_attention(spec, query, cache.tensor, slots[: start + i + 1], sinks)
        for i, query in enumerate(queries)
    ]

    # As in a graph: the first two tokens decode, and there are more query tiles than are needed.
    decode, prefill = (
        kind(tables, spec, invariant) for kind in (DecodeAttention, PrefillAttention)
    )
    chunks = [Chunk(1, start + 2, 3, False), Chunk(1, start + 5, count - 5, True)]
    tiles = np.pad(prefill.plan_query_tiles(2, chunks), ((0, 2), (0, 0)))
    decode.plan(rows[:count], positions[start:].clone(), (positions[:count] < 2).int())
    out = torch.full_like(queries, torch.nan)
    decode.run(count, queries, cache, sinks, out)
    assert out[2:].isnan().all()
    operands, tiles = (queries, cache, sinks, out.fill_(torch.nan)), rows.new_tensor(tiles)
    decode.run(count, *operands, lambda: prefill.run(tiles, *operands))
    assert_close(out, torch.stack(expected))
    if invariant and ON_GPU:  # the interpreter's matrix products depend on the row
        decode.plan(rows[:count], positions[start:].clone())
        decoded = torch.full_like(queries, torch.nan)
        decode.run(count, queries, cache, sinks, decoded)
        assert torch.equal(decoded, out)


@pytest.mark.parametrize(
    ("spec", "page", "lengths"),
    [
        (spec_of(9, 3, 64), 16, [1, 64, 65, 200]),
        (spec_of(2, 2, 96, window=100, has_sinks=True), 16, [190, 5]),
        (spec_of(8, 1, 128), 5, [700, 3]),  # more splits than are merged at once
        (spec_of(2, 1, 64), 16, [520] * 9),  # more splits than a few rows are cut into
        on_gpu(spec_of(32, 8, 128), 16, [8000, *range(1, 1000, 7)]),
        on_gpu(spec_of(28, 4, 128), 1, [5000]),
        on_gpu(spec_of(32, 1, 256), 32, [100, 3000]),
        on_gpu(GPT_OSS, 16, [1, 127, 128, 129, 3000]),
        on_gpu(GEMMA_WINDOW, 16, [5000, 30]),
        on_gpu(GEMMA_FULL, 16, [5000, 30]),
    ],
)
def test_decode_attention(randn, monkeypatch, spec, page, lengths):
    if not ON_GPU:
        monkeypatch.setattr(DecodeAttention, "PROGRAMS", 16)
    count = len(lengths)
    tables = RowTables(count, max(lengths), page, DEVICE)
    tables.pages[:] = torch.randperm(tables.pages.numel()).view_as(tables.pages)
    rows = torch.randperm(count).to(DEVICE, torch.int32)
    tables.lengths[rows] = torch.tensor(lengths, dtype=torch.int32, device=DEVICE)
    cache, sinks = (
        empty_cache(randn, spec, tables),
        3 * randn(spec.heads) if spec.has_sinks else None,
    )
    queries, expected = randn(count, spec.heads, spec.head_dim), []
    for query, row, length in zip(queries, rows, lengths, strict=True):
        (slots,) = tables.slots(row[None], torch.arange(length, device=DEVICE))
        seen = slots[-(spec.window or length) :]
        cache.tensor[:, seen] = randn(2, len(seen), spec.kv_heads, spec.head_dim)
        expected.append(exact_attention(spec, query, cache.tensor, slots, sinks))

    attention = DecodeAttention(tables, spec)
    attention.plan(rows, tables.lengths[rows] - 1)
    for _ in range(200 if ON_GPU else 2):  # every layer reuses the plan and the arrival counts
        out = torch.full_like(queries, torch.nan)
        attention.run(count, queries, cache, sinks, out)
        assert_close(out, torch.stack(expected))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "spec", [spec_of(16, 8, 128), spec_of(8, 8, 96), GPT_OSS, GEMMA_WINDOW, GEMMA_FULL]
)
def test_decode_attention_over_fp8(spec):
    def randn(*shape):
        return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)

    tables, lengths = RowTables(3, 3000, 16, DEVICE), [3000, 33, 1]
    tables.pages[:] = torch.randperm(tables.pages.numel()).view_as(tables.pages)
    rows = torch.arange(3, dtype=torch.int32, device=DEVICE)
    cache, sinks = LayerCache(spec, 0, None), 3 * randn(spec.heads) if spec.has_sinks else None
    kv = randn(2, 16 * tables.pages.numel(), spec.kv_heads, spec.head_dim).fill_(torch.nan)
    queries, expected = randn(3, spec.heads, spec.head_dim), []
    for query, row, length in zip(queries, rows, lengths, strict=True):
        (slots,) = tables.slots(row[None], torch.arange(length, device=DEVICE))
        kv[:, slots] = randn(2, length, *kv.shape[2:]).to(torch.float8_e4m3fn).to(kv)
        expected.append(exact_attention(spec, query, kv, slots, sinks) / 2)
    cache.tensor, cache.scales = kv.to(torch.float8_e4m3fn), torch.tensor([1, 0.5], device=DEVICE)

    attention = DecodeAttention(tables, spec)
    attention.plan(rows, rows.new_tensor(lengths) - 1)
    out = torch.full_like(queries, torch.nan)
    attention.run(3, queries, cache, sinks, out)
    assert_close(out, torch.stack(expected))


@pytest.mark.parametrize(
    ("spec", "page", "scale"),
    [
        (spec_of(32, 2, 16, has_sinks=True), 16, 1),
        on_gpu(spec_of(32, 8, 128), 16, 6),
        on_gpu(spec_of(28, 4, 128), 5, 5),
        on_gpu(spec_of(16, 2, 256, soft_cap=3.0), 128, 4),
    ],
)
def test_shared_prefixes(randn, monkeypatch, spec, page, scale):
    """Five rows share a prefix, three of them a longer one, and one has a draft. One is alone."""
    monkeypatch.setattr(SharedPrefixAttention, "MIN_SAVING", 0)
    if not ON_GPU:
        monkeypatch.setattr(SharedPrefixAttention, "PROGRAMS", 12)
        monkeypatch.setattr(DecodeAttention, "PROGRAMS", 4)
    lengths = scale * np.array([470, 450, 449, 140, 200, 100], np.int32)
    tables = RowTables(8, int(lengths.max()), page, DEVICE)
    pages = np.random.default_rng(0).permutation(tables.pages.numel()).reshape(9, -1)
    pages[:5, : 128 * scale // page] = pages[0, : 128 * scale // page]
    pages[:3, : 448 * scale // page] = pages[0, : 448 * scale // page]
    tables.host_pages[:], tables.pages[0] = pages, torch.from_numpy(pages)
    tables.added_lengths[:6] = lengths - [9, 0, 0, 0, 0, 0]
    host_rows = np.array([3, 0, 0, 5, 2, 4, 1], np.int32)
    rows = torch.from_numpy(host_rows).to(DEVICE)
    positions = torch.from_numpy(lengths[host_rows] - [1, 2, 1, 1, 1, 1, 1]).to(rows)
    cache, sinks = (
        empty_cache(randn, spec, tables),
        3 * randn(spec.heads) if spec.has_sinks else None,
    )
    seen = [
        tables.slots(row[None], torch.arange(at + 1, device=DEVICE))[0]
        for row, at in zip(rows, positions.tolist(), strict=True)
    ]
    for slots in seen:
        cache.tensor[:, slots] = randn(2, len(slots), spec.kv_heads, spec.head_dim)
    queries, attention = 2 * randn(7, spec.heads, spec.head_dim), DecodeAttention(tables, spec)
    pairs = zip(queries, seen, strict=True)
    expected = torch.stack([exact_attention(spec, q, cache.tensor, s, sinks) for q, s in pairs])
    for tokens, saves in ((slice(None), True), (slice(3, 4), False)):
        saved = attention.stage_shared_prefixes(host_rows[tokens])
        assert saved >= 1500 * scale if saves else not saved
        attention.plan(rows[tokens].clone(), positions[tokens].clone(), shares_prefixes=True)
        out = torch.full_like(queries[tokens], torch.nan)
        attention.run(len(out), queries[tokens], cache, sinks, out)
        assert_close(out, expected[tokens])


@pytest.mark.gpu
@pytest.mark.parametrize(("gather_from", "calls"), [(1000, 2), (170, 3), (10, 2)])
def test_flashinfer_beside_prompts_that_are_not_finite(monkeypatch, gather_from, calls):
    """Of the chunks that need pages, none, the last or all are gathered."""
    monkeypatch.setattr(flashinfer_backend, "_GATHER_FROM", gather_from)
    heads, kv_heads, dim, *_ = spec = AttentionSpec(16, 8, 128, scale=0.05)
    chunks = [Chunk(0, 0, 40, True), Chunk(5, 3, 5, True), Chunk(1, 70, 90, True)]
    chunks += [Chunk(2, 0, 150, True), Chunk(3, 0, 1, True), Chunk(4, 0, 33, True)]
    tables = RowTables(6, 256, 16, DEVICE)
    tables.add_pages(np.array([(0, i // 10, i % 10, 60 - i) for i in range(60)], np.int32).T)
    places = [(0, 0)] * 3 + [(c.row, c.start + i) for c in chunks for i in range(c.count)]
    rows, positions = torch.tensor(places, dtype=torch.int32, device=DEVICE).T
    kv = torch.randn(2, 61 * 16, kv_heads, dim, device=DEVICE).bfloat16()
    projected = torch.randn(len(places), heads + 2 * kv_heads, dim, device=DEVICE).bfloat16()
    projected[-33:] = projected[43:48] = kv[:, 10 * 16 : 11 * 16] = torch.nan  # rows 4 and 5
    (slots,) = tables.slots(rows, positions)
    slots[:3] = 0  # they stand for decoding rows
    rotations = Rotations(torch.rand(len(places), dim, device=DEVICE))
    qkv = rope_and_cache(projected, None, rotations, slots, kv, None, False)

    out = torch.zeros_like(qkv.queries)
    prefills = FlashInferPrefill(spec, tables, kv.dtype).plan(3, chunks)
    for prefill in prefills:
        prefill(*qkv[:3], kv, out)
    assert len(prefills) == calls and not out[:3].any() and not out[-33:].isfinite().all()
    finite = [*range(3, 43), *range(48, len(places) - 33)]
    expected = [
        exact_attention(
            spec, qkv.queries[i], kv, *tables.slots(rows[i], torch.arange(at + 1, device=DEVICE))
        )
        for i, at in zip(finite, positions[finite].tolist(), strict=True)
    ]
    assert_close(out[finite], torch.stack(expected))
