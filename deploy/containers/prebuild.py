"""Compile the FlashInfer modules that a worker loads, into the installed FlashInfer.

Each would otherwise take minutes at first use. This needs nvcc and no GPU: the architectures
are those of FLASHINFER_CUDA_ARCH_LIST. It imports nothing of Stretto, so that an image keeps
this layer when the source changes.
"""

import argparse
import os
import shutil
from collections.abc import Iterator
from typing import Any

import torch
from flashinfer import jit


def modules(architectures: list[str], dtypes: list[str], head_sizes: list[int]) -> Iterator[Any]:
    yield jit.sampling.gen_sampling_module()
    # FlashInfer's own choice: fa3 on Hopper, fa2 elsewhere.
    for backend in sorted({"fa3" if name.startswith("9.") else "fa2" for name in architectures}):
        for dtype in (getattr(torch, name) for name in dtypes):
            for size in head_sizes:
                yield jit.gen_batch_prefill_module(
                    backend,
                    dtype_q=dtype,
                    dtype_kv=dtype,
                    dtype_o=dtype,
                    dtype_idx=torch.int32,
                    head_dim_qk=size,
                    head_dim_vo=size,
                    pos_encoding_mode=0,
                    use_sliding_window=False,
                    use_logits_soft_cap=False,
                    use_fp16_qk_reduction=False,
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", choices=["bfloat16", "float16"], required=True)
    parser.add_argument("--head-sizes", nargs="+", type=int, required=True)
    arguments = parser.parse_args()
    if not (architectures := os.environ.get("FLASHINFER_CUDA_ARCH_LIST", "").split()):
        parser.error("set FLASHINFER_CUDA_ARCH_LIST, as in '8.0 9.0a'")
    for module in modules(architectures, arguments.dtypes, arguments.head_sizes):
        print(f"Building {module.name}", flush=True)
        module.build(verbose=False)
        module.aot_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(module.jit_library_path, module.aot_path)


if __name__ == "__main__":
    main()
