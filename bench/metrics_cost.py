"""What collecting metrics costs the scheduler, as a share of a decoding step.

    python bench/metrics_cost.py [--rows 256] [--step-ms 2.5]

The real scheduler handles one step in which every row gets a token. Its calls of the meter are
recorded, and then replayed on a real one and timed. It needs no model and no GPU.
"""

import argparse
import time
import timeit
from collections import defaultdict
from unittest.mock import Mock

import numpy as np

from stretto.protocol.metrics import Meter
from stretto.protocol.model import ModelSpec
from stretto.protocol.options import Sampling
from stretto.protocol.sequences import SamplerOutput, Sequence
from stretto.protocol.settings import EngineConfig
from stretto.protocol.steps import StepReport
from stretto.scheduler.request import Request
from stretto.scheduler.scheduler import Scheduler

WARM_STEPS = 3  # a request's first steps also count its prompt, its wait and its first token


def scheduler_calls(settings, sequences):
    meter = Mock(Meter)
    scheduler = Scheduler(settings, Mock(vocab_size=100, eos_ids=(0,)), ModelSpec(), meter, Mock())
    for number, sequence in enumerate(sequences):
        scheduler.waiting.push(Request(sequence, number))
    for number in range(WARM_STEPS):
        meter.reset_mock()
        ones = np.ones(len(scheduler.schedule(number / 400).sampled_rows()), np.int32)
        scheduler.update(StepReport(ones, SamplerOutput(ones)), (number + 1) / 400)
        scheduler.outbox.take()
    assert len(ones) == len(sequences)
    for name in ("step_seconds", "mask_seconds"):  # the loop around the scheduler adds these
        meter.observe(name, 0.002)
    return meter.method_calls


def microseconds(calls):
    """CPU time, the least of many tries."""
    meter = Meter(0)
    bound = [(getattr(meter, method), arguments) for method, arguments, _ in calls]

    def replay():
        for method, arguments in bound:
            method(*arguments)

    return min(timeit.repeat(replay, timer=time.process_time, number=200, repeat=25)) / 200 * 1e6


def report(process, calls, step_ms):
    kinds = defaultdict(list)
    for call in calls:
        kinds[f"{call[0]}({call.args[0]})"].append(call)
    total = microseconds(calls)
    print(f"{process}: {total:.1f} µs a step, {total / 1000 / step_ms:.2%} of {step_ms:g} ms")
    for kind, alike in kinds.items():
        print(f"  {microseconds(alike):6.1f} µs  {len(alike):4} x {kind}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--step-ms", type=float, default=2.5)
    arguments = parser.parse_args()
    rows = arguments.rows
    settings = EngineConfig(
        served_model_name="",
        device="cpu",
        dtype="float32",
        max_num_seqs=rows,
        max_num_batched_tokens=rows,
        max_model_len=16,
        kv_cache_tokens=64 * rows,
    )
    prompt, sampling = np.ones(1, np.int32), Sampling(max_tokens=8)
    sequences = [
        Sequence(id=number, request_id="", front=0, prompt_ids=prompt, sampling=sampling)
        for number in range(rows)
    ]
    report("scheduler", scheduler_calls(settings, sequences), arguments.step_ms)


if __name__ == "__main__":
    main()
