"""Compiles the kernels with the largest tiles for a GPU that isn't here, and prints their needs.

python shared_memory.py MAJOR MINOR
"""

import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

from stretto.worker.kv_cache import AttentionSpec, LayerCache
from stretto.worker.layers.experts import ExpertWeights
from stretto.worker.layers.ops import Activation, LinearWeights
from stretto.worker.rows import RowTables


def pretend(major, minor):
    target, run = GPUTarget("cuda", 10 * major + minor, 32), triton.JITFunction.run

    def compile_only(kernel, *arguments, grid, warmup, **options):
        compiled = run(kernel, *arguments, grid=grid, warmup=True, **options)
        print(kernel.__name__, compiled.metadata.shared)

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
        )
    )
    triton.JITFunction.run, CUDABackend.make_cubin = compile_only, lambda *_: b""
    return mock.patch.multiple(
        torch.cuda, is_available=lambda: True, get_device_capability=lambda: (major, minor)
    )


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def main():
    with pretend(*map(int, sys.argv[1:])):
        from stretto.worker.kernels import moe_gemm, ops, prefill, routing

    ops.FusedOps(False).router_logits(empty(2048, 2048), LinearWeights(empty(128, 2048), None))
    tables, tiles = RowTables(8, 1024, 16, torch.device("cpu")), empty(1, 4, dtype=torch.int32)
    for spec in (AttentionSpec(16, 8, 256, 1.0, 1024), AttentionSpec(16, 2, 512, 1.0)):
        cache, queries = LayerCache(spec, 0, None), empty(8, spec.heads, spec.head_dim)
        cache.tensor = empty(2, 64, spec.kv_heads, spec.head_dim)
        prefill.PrefillAttention(tables, spec, False).run(tiles, queries, cache, None, queries)
    lists = routing.ExpertLists(empty(2, 8, dtype=torch.int32), empty(2, 4096, dtype=torch.int32))
    experts = ExpertWeights(empty(2, 1536, 2048), None, None)
    moe_gemm.grouped_gemm(empty(4096, 2048), experts, Activation("silu"), lists, (4096, 4, 32))


if __name__ == "__main__":
    main()
