#!/usr/bin/env python3
"""Time the sampling providers beside `sampler_baseline.py`, on its cases and its logits.

    python bench/sampler.py [--backends triton,flashinfer,torch] [--spread 4]

A provider's time includes appending the token to its sequence, which the baseline leaves out.
`--spread` is the logits' standard deviation: 4 leaves about 100 tokens in the nucleus, and 0.5,
like a model with random weights, most of the vocabulary.
"""

import argparse
import statistics
import time
from functools import partial

import numpy as np
import sampler_baseline as baseline
import torch

from stretto.protocol.model import ModelInfo
from stretto.protocol.options import LogprobOptions, Sampling
from stretto.protocol.settings import EngineConfig
from stretto.protocol.steps import NewRequest
from stretto.worker.cuda_graphs import CudaGraphs
from stretto.worker.rows import RowTables
from stretto.worker.sampling import Needs
from stretto.worker.sampling.masks import Masks
from stretto.worker.sampling.sampler import Sampler

VOCAB, ROWS = baseline.VOCAB, max(baseline.BATCHES)
FILTERED = Needs.NOISE | Needs.FILTERS
PENALTIES = {"repetition_penalty": 1.05, "frequency_penalty": 0.1, "presence_penalty": 0.1}
CASES = {
    "greedy": (Needs(0), {}),
    "temperature": (Needs.NOISE, {"temperature": 0.8}),
    "top-p": (FILTERED, {"temperature": 0.8, "top_p": 0.9}),
    "top-k+top-p": (FILTERED, {"temperature": 0.8, "top_k": 50, "top_p": 0.9}),
    "everything": (
        FILTERED | Needs.GRAMMAR | Needs.PENALTIES | Needs.LOGPROBS,
        {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.02, **PENALTIES},
    ),
}


class Bench:
    def __init__(self, backend: str, graphs: bool = False) -> None:
        model = ModelInfo(
            folder="",
            tokenizer_folder="",
            architecture="",
            model_type="",
            stored_dtype="bfloat16",
            context=1024,
            vocab_size=VOCAB,
            tokenizer_vocab_size=VOCAB,
            eos_ids=(0,),
            generation_defaults={},
        )
        self.tables = RowTables(ROWS, model.context, 16, torch.device("cuda"))
        self.logits = baseline.make_logits(ROWS)
        settings = EngineConfig(
            served_model_name="",
            device="cuda",
            dtype="bfloat16",
            max_model_len=model.context,
            max_num_seqs=ROWS,
            max_num_batched_tokens=ROWS,
            kv_cache_tokens=0,
            sampling_backend=backend,
        )
        self.sampler = Sampler(
            settings, model, self.tables, CudaGraphs(ROWS, graphs), self.logits, reports=True
        )
        self.bits = torch.randint(-(2**31), 2**31 - 1, (ROWS, VOCAB // 32)).int().pin_memory()

    def prepare(self, batch: int, case: str) -> tuple[np.ndarray, Masks | None]:
        """Add the requests, and sample once so that the device has their inputs."""
        needs, options = CASES[case]
        rng = np.random.default_rng(0)
        new_requests = [
            NewRequest(
                row=row,
                sequence_id=row,
                token_ids=rng.integers(VOCAB, size=VOCAB // 500, dtype=np.int32),
                prompt_len=1,
                sampling=Sampling(max_tokens=512, seed=row, **options),
                logprobs=LogprobOptions(top=5) if needs & Needs.LOGPROBS else None,
            )
            for row in range(batch)
        ]
        self.tables.add(new_requests)
        self.sampler.add(new_requests)
        self.logits.copy_(baseline.make_logits(ROWS))
        rows = np.arange(batch, dtype=np.int32)
        masks = Masks(self.bits, rows, np.zeros(batch, bool)) if needs & Needs.GRAMMAR else None
        assert self.sampler.draw(rows, masks).collect().counts.all()
        return rows, masks

    def device_micros(self, batch: int, case: str) -> float:
        self.prepare(batch, case)
        return baseline.graph_micros(partial(self.sampler.compute, batch, CASES[case][0]))

    def host_micros(self, batch: int, case: str) -> float:
        """The host's time in `draw` and `collect`, without the wait between them."""
        rows, masks = self.prepare(batch, case)
        times = []
        for _ in range(101):
            start = time.perf_counter()
            draw = self.sampler.draw(rows, masks)
            launched = time.perf_counter()
            torch.cuda.synchronize()
            ready = time.perf_counter()
            draw.collect()
            times.append(launched - start + time.perf_counter() - ready)
        return 1e6 * statistics.median(times)


def show(batch: int, name: str, micros: list[float]) -> None:
    print(f"| {batch} | {name} | " + " | ".join(f"{m:,.0f}" for m in micros) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", default="triton,flashinfer,torch")
    parser.add_argument("--spread", type=float, default=4.0)
    args = parser.parse_args()
    baseline.make_logits = lambda n: (args.spread * torch.randn(n, VOCAB, device="cuda")).bfloat16()
    benches = {name: Bench(name) for name in args.backends.split(",")}

    print(f"{torch.cuda.get_device_name()}, spread {args.spread}; microseconds a step")
    print("| Rows | Sampler | " + " | ".join(CASES) + " |")
    for batch in baseline.BATCHES:
        steps = baseline.cases(batch)
        show(batch, "baseline", [baseline.graph_micros(steps[case]) for case in CASES])
        for name, bench in benches.items():
            show(batch, name, [bench.device_micros(batch, case) for case in CASES])

    served = Bench(next(iter(benches)), graphs=True)
    start = time.perf_counter()
    served.sampler.warm_up()
    print(f"warm-up of {served.sampler.backend}: {time.perf_counter() - start:.1f} s")
    for batch in baseline.BATCHES:
        show(batch, "host", [served.host_micros(batch, case) for case in CASES])


if __name__ == "__main__":
    main()
