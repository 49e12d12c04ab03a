"""Where a step's time goes on a GPU: the worker and the scheduler in one process, under a profiler.

python bench/step_profile.py MODEL_FOLDER ROWS,PROMPT,OUTPUT [...]

A folder without weights gets dummy ones.
"""

import sys
import time
from collections import deque
from pathlib import Path

import numpy as np
import torch

from stretto.deploy.config.checkpoint import read_checkpoint
from stretto.protocol.control import ProcessConfig
from stretto.protocol.metrics import Meter
from stretto.protocol.options import Sampling
from stretto.protocol.sequences import Sequence
from stretto.protocol.settings import Settings
from stretto.scheduler.request import Request
from stretto.scheduler.scheduler import Scheduler
from stretto.worker.host_tokens import HostTokenTable
from stretto.worker.startup import build
from stretto.worker.step import StepExecutor


def start_worker(folder, report, **asked):
    settings = Settings(model=folder, max_model_len=8192, **asked)
    model = read_checkpoint(settings)
    process_config = ProcessConfig(
        role="worker", replica=0, rank=0, settings=settings, model=model, supervisor="", folder=""
    )
    settings, (runner,), sampler = build(process_config, print)
    host_tokens = HostTokenTable(settings.table_rows, settings.max_model_len)
    return (
        settings,
        model,
        runner.spec,
        StepExecutor(runner, sampler, host_tokens, None, None, report),
    )


def queue_up(scheduler, count, prompt_len, output_len, first_id=0):
    sampling = Sampling(max_tokens=output_len, ignore_eos=True, temperature=0.8 * (count > 1))
    for i in range(first_id, first_id + count):
        prompt = np.random.randint(1000, 40_000, prompt_len, np.int32)
        sequence = Sequence(id=i, request_id="", front=0, prompt_ids=prompt, sampling=sampling)
        scheduler.waiting.push(Request(sequence, i))


def generate(scheduler, worker, reports, *sizes):
    """Run the requests to their end, and return the number of steps."""
    queue_up(scheduler, *sizes)
    steps = 0
    while len(scheduler.waiting) or scheduler.table.requests or scheduler.in_flight:
        worker.step(step := scheduler.schedule(0))
        steps += step.runs
        while reports:
            scheduler.update(reports.popleft(), 0)
            scheduler.outbox.take()
    return steps


@torch.inference_mode()
def main():
    reports = deque()
    load_format = "auto" if any(Path(sys.argv[1]).glob("*.safetensors")) else "dummy"
    settings, model, spec, worker = start_worker(
        sys.argv[1], reports.append, kv_cache_tokens=200_000, load_format=load_format
    )
    engine = Scheduler(settings, model, spec, Meter(0), lambda *_: None), worker
    for case in sys.argv[2:]:
        sizes = [int(size) for size in case.split(",")]
        generate(*engine, reports, *sizes)
        start = time.perf_counter()
        steps = generate(*engine, reports, *sizes)
        wall = (time.perf_counter() - start) * 1e6 / steps
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            generate(*engine, reports, *sizes)
        kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total)
        busy = sum(kernel.device_time_total for kernel in kernels) / steps
        print(f"\n{case}: {steps} steps of {wall:.0f} µs, of which kernels take {busy:.0f}")
        for kernel in kernels[:14]:
            micros, calls = kernel.device_time_total / steps, kernel.count / steps
            print(f"{micros:9.1f} µs {calls:6.1f} calls  {kernel.key[:60]}")


if __name__ == "__main__":
    main()
