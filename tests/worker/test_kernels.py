"""The Triton kernels against plain float64 torch: on the GPU if there is one, else interpreted."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from stretto.protocol.steps import Chunk
from stretto.worker.attention.flashinfer_backend import FlashInferPrefill
from stretto.worker.forward_batch import TokenInputs
from stretto.worker.kernels.decode import DecodeAttention
from stretto.worker.kernels.gemm import choose_tiles
from stretto.worker.kernels.ops import FusedOps
from stretto.worker.kernels.prefill import PrefillAttention
from stretto.worker.kv_cache import AttentionSpec
from stretto.worker.layers.ops import LinearWeights, NormWeights, Ops, Residual
from stretto.worker.model_runner import _GEMM_WARM_UP_SIZES
from stretto.worker.rows import RowTables
from stretto.worker.transfer import Event, to_device, upload

plain, fused = Ops(), FusedOps(invariant=False)
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPES = [torch.float16, torch.bfloat16] if ON_GPU else [torch.float16]


@pytest.fixture(params=DTYPES, ids=str)
def randn(request):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, device=DEVICE).to(request.param)


def assert_close(ours, expected):
    tolerance = 4 * torch.finfo(ours.dtype).eps
    torch.testing.assert_close(ours.double(), expected, rtol=tolerance, atol=tolerance)


def exact(value):
    """A float64 copy of a tensor, or of the tensors in a named tuple."""
    if isinstance(value, tuple):
        return type(value)(*map(exact, value))
    return value.double() if isinstance(value, torch.Tensor) else value


def spec_of(heads, kv_heads, dim):
    return AttentionSpec(heads, kv_heads, dim, dim**-0.5)


@pytest.mark.parametrize("width", [576, 4096])
@pytest.mark.parametrize(("adds", "scale"), [(False, 1.0), (True, 1.0), (True, 0.3)])
def test_add_norm(randn, width, adds, scale):
    x = Residual(randn(3, width), randn(3, width) if adds else None, scale)
    norm, exact_x = NormWeights(randn(width), 1e-5, scale), exact(x)
    assert_close(fused.add_norm(x, norm), plain.add_norm(exact_x, exact(norm)))
    assert_close(x.stream, exact_x.stream)


@pytest.mark.parametrize(
    ("rows", "invariant"),
    [(1, False), (3, False), (16, False), (20, False), (520, False), (9, True), (70, True)],
)
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("op", ["linear", "gated_linear"])
@pytest.mark.parametrize("depth", [320, 328])  # only a multiple of 64 is prefetched
def test_gemms(randn, op, rows, invariant, biased, depth):
    x = randn(rows, depth) / 32
    layer = LinearWeights(randn(2 * 41, depth), randn(2 * 41) / 2 if biased else None)
    ours = getattr(FusedOps(invariant), op)(x, layer)
    assert_close(ours, getattr(plain, op)(exact(x), exact(layer)))


@pytest.mark.parametrize(
    ("rows", "depth"),
    [(1, 576), (1, 1024), (2, 576), pytest.param(1, 12288, marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize(
    ("adds", "biased", "scale"), [(False, False, 1.0), (True, False, 1.0), (True, True, 0.7)]
)
@pytest.mark.parametrize("gated", [False, True])
def test_a_linear_layer_after_a_norm(randn, rows, depth, adds, biased, scale, gated):
    x = Residual(randn(rows, depth), randn(rows, depth) if adds else None, scale)
    norm, bias = NormWeights(randn(depth), 1e-5, scale), randn(2 * 41) / 2 if biased else None
    layer = LinearWeights(randn(2 * 41, depth) / depth**0.5 / 2, bias)
    expected, summed = plain.normed_linear(exact(x), exact(norm), exact(layer), gated)
    ours, our_sum = fused.normed_linear(x, norm, layer, gated)
    assert_close(ours, expected)
    assert_close(our_sum.stream, summed.stream)


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["linear", "gated_linear"])
@pytest.mark.parametrize("width", [1024, 4096])
def test_an_invariant_gemm_gives_a_row_the_same_bits_in_any_batch(randn, op, width):
    x, layer = randn(3000, 1024) / 32, LinearWeights(randn(width, 1024), None)
    invariant = getattr(FusedOps(invariant=True), op)
    assert_close(whole := invariant(x, layer), getattr(plain, op)(exact(x), exact(layer)))
    for count in (1, 65, 130, 300, 800, 1500):
        assert torch.equal(invariant(x[-count:], layer), whole[-count:])


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("width", [576, 896, 1024, 1536, 2048, 4096, 6144, 24576, 151936])
def test_warm_up_compiles_every_gemm_kernel(width, invariant):
    def kernel(count):
        tiles = choose_tiles(count, width, invariant)
        return tiles, count >= tiles.rows

    assert set(map(kernel, range(2, 4097))) == set(map(kernel, [2, *_GEMM_WARM_UP_SIZES]))


def test_prepare_inputs():
    tables = RowTables(3, 40, 8, DEVICE)
    tables.tokens.random_(1000)
    tables.pages.random_(100)
    tables.lengths[:3] = torch.tensor([5, 17, 30])
    columns = [(1, 0, 1, -1), (1, 1, 1, 77), (2, 9, 0, -1), (0, -1, 1, -1)]
    inputs = TokenInputs(torch.tensor(columns, dtype=torch.int32, device=DEVICE).T.contiguous())
    prepared = torch.stack(fused.prepare_inputs(tables, inputs))
    assert prepared[1].tolist() == [16, 17, 9, 3] and tables.tokens[1, 17] == 77
    assert torch.equal(prepared, torch.stack(plain.prepare_inputs(tables, inputs)))


def exact_attention(query, kv, slots):
    keys, values = kv[:, slots].double().repeat_interleave(len(query) // kv.shape[2], dim=2)
    weights = (torch.einsum("hd,nhd->hn", query.double(), keys) / query.shape[1] ** 0.5).softmax(-1)
    return torch.einsum("hn,nhd->hd", weights, values)


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "start", "count"),
    [
        (6, 2, 64, 121, 30),
        (2, 1, 80, 60, 9),
        pytest.param(8, 8, 96, 1000, 100, marks=pytest.mark.gpu),
        pytest.param(16, 8, 128, 0, 300, marks=pytest.mark.gpu),
        pytest.param(28, 4, 128, 3000, 200, marks=pytest.mark.gpu),
        pytest.param(32, 1, 256, 500, 20, marks=pytest.mark.gpu),
    ],
)
def test_prefill_attention(randn, heads, kv_heads, dim, start, count, invariant):
    """When invariant, a chunk has the very bits of decoding."""
    tables = RowTables(count, start + count + 99, 16, DEVICE)
    tables.pages[1] = torch.randperm(tables.pages.shape[1])
    positions = torch.arange(start + count, dtype=torch.int32, device=DEVICE)
    rows = torch.ones_like(positions)
    slots, queries = tables.slots(rows, positions), 2 * randn(count, heads, dim)
    kv = randn(1).new_full((2, tables.pages.shape[1] * 16, kv_heads, dim), torch.nan)
    kv[:, slots] = randn(2, len(slots), kv_heads, dim)
    expected = [
        exact_attention(query, kv, slots[: start + i + 1]) for i, query in enumerate(queries)
    ]

    # As in a graph: the first two tokens decode, and there are more query tiles than are needed.
    decode = DecodeAttention(tables, spec_of(heads, kv_heads, dim), invariant)
    chunked = PrefillAttention(tables, spec_of(heads, kv_heads, dim), invariant)
    out, decoded = torch.full_like(queries, torch.nan), torch.full_like(queries, torch.nan)
    query_tiles = chunked.plan_query_tiles(
        2, [Chunk(1, start + 2, 3, False), Chunk(1, start + 5, count - 5, True)]
    )
    query_tiles = torch.nn.functional.pad(torch.from_numpy(query_tiles), (0, 0, 0, 2)).to(DEVICE)
    decode.plan(rows[:count], positions[start:].clone(), (positions[:count] < 2).int())
    decode.run(count, queries, kv, out)
    assert out[2:].isnan().all()
    chunked.run(query_tiles, queries, kv, out)
    assert_close(out, torch.stack(expected))
    if invariant and ON_GPU:  # NumPy's products depend on the row
        decode.plan(rows[:count], positions[start:].clone())
        decode.run(count, queries, kv, decoded)
        assert torch.equal(decoded, out)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "rotary_dim"),
    [
        (9, 3, 64, 64),
        (32, 8, 128, 128),
        (4, 2, 96, 96),
        (4, 4, 80, 32),
        (6, 2, 128, 96),
        (2, 1, 64, 0),
    ],
)
@pytest.mark.parametrize("normalises", [False, True])
def test_rope_and_cache(randn, heads, kv_heads, dim, rotary_dim, normalises):
    qkv, kv = randn(3, heads + 2 * kv_heads, dim), randn(2, 8, kv_heads, dim)
    norm = NormWeights(randn(2, dim), 1e-6) if normalises else None
    rotations = randn(3, rotary_dim).float() if rotary_dim else None
    slots, exact_kv = torch.tensor([5, 0, 7], dtype=torch.int32, device=DEVICE), exact(kv)
    expected = plain.rope_and_cache(exact(qkv), exact(norm), exact(rotations), slots, exact_kv)
    ours = fused.rope_and_cache(qkv, norm, rotations, slots, kv)
    assert_close(ours.queries, expected.queries)
    assert_close(kv, exact_kv)
    assert torch.equal(torch.stack([ours.keys, ours.values]), kv[:, slots])


@pytest.mark.gpu
def test_prefills_with_and_without_pages_beside_a_prompt_that_is_not_finite():
    heads, kv_heads, dim = 16, 8, 128
    chunks = [Chunk(0, 0, 40, True), Chunk(1, 70, 90, True), Chunk(2, 0, 150, True)]
    chunks += [Chunk(3, 0, 1, True), Chunk(4, 0, 33, True)]
    tables = RowTables(5, 160, 16, DEVICE)
    tables.add_pages(np.array([(i // 10, i % 10, 50 - i) for i in range(50)], np.int32).T)
    places = [(0, 0)] * 3 + [(c.row, c.start + i) for c in chunks for i in range(c.count)]
    rows, positions = torch.tensor(places, dtype=torch.int32, device=DEVICE).T
    kv = torch.randn(2, 51 * 16, kv_heads, dim, device=DEVICE).bfloat16()
    qkv = torch.randn(len(places), heads + 2 * kv_heads, dim, device=DEVICE).bfloat16()
    qkv[-33:] = torch.nan
    slots = tables.slots(rows, positions)
    slots[:3] = 0  # they stand for decoding rows
    rotations = torch.rand(len(places), dim, device=DEVICE)
    queries, keys, values = fused.rope_and_cache(qkv, None, rotations, slots, kv)

    out = torch.zeros_like(queries)
    prefills = FlashInferPrefill(spec_of(heads, kv_heads, dim), tables, qkv.dtype).plan(3, chunks)
    for prefill in prefills:
        prefill(queries, keys, values, kv, out)
    assert len(prefills) == 2 and not out[:3].any() and not out[-33:].isfinite().all()
    expected = [
        exact_attention(queries[i], kv, tables.slots(rows[i], torch.arange(at + 1, device=DEVICE)))
        for i, (_, at) in enumerate(places[3:-33], 3)
    ]
    assert_close(out[3:-33], torch.stack(expected))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [4, 16_384, 16_385])
def test_an_upload_does_not_wait_for_the_device(size):
    array = np.arange(size, dtype=np.int32)
    target = to_device(array, DEVICE)
    torch.cuda._sleep(2 * 10**9)  # cycles
    busy = Event(DEVICE)
    for _ in range(8):
        array += 1
        upload(target, array)
    array[:] = 0
    assert not busy.query()
    assert target.tolist() == [*range(8, size + 8)]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "page", "lengths"),
    [
        (9, 3, 64, 16, [1, 64, 65, 200]),
        (2, 2, 96, 16, [90, 5]),
        (8, 1, 128, 5, [700, 3]),  # more splits than are merged at once
        (2, 1, 64, 16, [520] * 9),  # more splits than a few rows are cut into
        pytest.param(32, 8, 128, 16, [8000, *range(1, 1000, 7)], marks=pytest.mark.gpu),
        pytest.param(28, 4, 128, 1, [5000], marks=pytest.mark.gpu),
        pytest.param(32, 1, 256, 32, [100, 3000], marks=pytest.mark.gpu),
    ],
)
def test_decode_attention(randn, monkeypatch, heads, kv_heads, dim, page, lengths):
    if not ON_GPU:
        monkeypatch.setattr(DecodeAttention, "PROGRAMS", 16)  # the interpreter is slow
    count = len(lengths)
    tables = RowTables(count, max(lengths), page, DEVICE)
    tables.pages[:] = torch.randperm(tables.pages.numel()).view_as(tables.pages)
    rows = torch.randperm(count).to(DEVICE, torch.int32)
    tables.lengths[rows] = torch.tensor(lengths, dtype=torch.int32, device=DEVICE)
    kv = randn(1).new_full((2, tables.pages.numel() * page, kv_heads, dim), torch.nan)
    queries = randn(count, heads, dim)
    expected = []
    for query, row, length in zip(queries, rows, lengths, strict=True):
        slots = tables.slots(row[None], torch.arange(length, device=DEVICE))
        kv[:, slots] = randn(2, length, kv_heads, dim)
        expected.append(exact_attention(query, kv, slots))

    attention = DecodeAttention(tables, spec_of(heads, kv_heads, dim))
    attention.plan(rows, tables.lengths[rows] - 1)
    for _ in range(200 if ON_GPU else 2):  # every layer reuses the plan and the arrival counts
        out = torch.full_like(queries, torch.nan)
        attention.run(count, queries, kv, out)
        assert_close(out, torch.stack(expected))
