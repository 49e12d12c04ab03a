"""Time the decode attention kernel on a GPU, in a CUDA graph, as terabytes of KV read a second.

python bench/attention.py [PROGRAMS,WARPS,STAGES ...]
"""

import sys

import torch
import triton

from stretto.worker.kernels.decode import DecodeAttention
from stretto.worker.kv_cache import AttentionSpec, LayerCache
from stretto.worker.rows import RowTables

KV_HEADS, HEAD_DIM, PAGE, LAYERS = 8, 128, 16, 8
LENGTHS = {
    "1x400": [400],
    "1x8000": [8000],
    "32x1000": [1000] * 32,
    "256x160": [160] * 256,
    "256xmixed": [1700 - 6 * i for i in range(256)],
    "8000+255x100": [8000] + [100] * 255,
}


def microseconds(heads: int, lengths: list[int], kv_cache: torch.Tensor) -> float:
    tables = RowTables(512, 8192, PAGE, torch.device("cuda"))
    counts = torch.tensor(lengths).add(PAGE - 1) // PAGE
    for row, pages in enumerate(torch.randperm(int(counts.sum())).split(counts.tolist())):
        tables.pages[0, row, : len(pages)] = pages
    tables.lengths[: len(lengths)] = torch.tensor(lengths)
    spec = AttentionSpec(heads, KV_HEADS, HEAD_DIM, HEAD_DIM**-0.5)
    attention, cache = DecodeAttention(tables, spec), LayerCache(spec, 0, None)
    rows = torch.arange(len(lengths), dtype=torch.int32, device="cuda")
    attention.plan(rows, tables.lengths[rows] - 1)
    queries = torch.randn(len(lengths), heads, HEAD_DIM, device="cuda").bfloat16()
    out = torch.empty_like(queries)

    def all_layers() -> None:
        for cache.tensor in kv_cache:
            attention.run(len(lengths), queries, cache, None, out)

    return triton.testing.do_bench_cudagraph(all_layers, rep=5) * 1000 / LAYERS


def main() -> None:
    kv_cache = torch.randn(LAYERS, 2, 1 << 18, KV_HEADS, HEAD_DIM, device="cuda").bfloat16()
    for variant in sys.argv[1:] or [""]:
        names = ("PROGRAMS", "WARPS", "STAGES")
        for name, value in zip(names, filter(None, variant.split(",")), strict=False):
            setattr(DecodeAttention, name, int(value))
        cells = []
        for case, lengths in LENGTHS.items():
            took = microseconds(32, lengths, kv_cache)
            rate = sum(lengths) * KV_HEADS * HEAD_DIM * 4 / took / 1e6
            cells.append(f"{case} {took:.1f} µs {rate:.2f}")
        print(variant, " | ".join(cells), flush=True)


if __name__ == "__main__":
    main()
