"""The host's time for a decoding step, by batch size, queue depth and context length.

    python bench/host_time.py MODEL_FOLDER

The scheduler and a GPU worker run in one process. The worker's wait for the GPU is left out.
"""

import random
import statistics
import sys
import time
from collections import deque

import torch
from msgspec.structs import replace
from step_profile import queue_up, start_worker

from stretto.protocol.metrics import Meter
from stretto.scheduler.scheduler import Scheduler

STEPS = 96
CASES = [  # rows, context, waiting
    *((rows, 128, 0) for rows in (1, 16, 64, 256, 1024)),
    *((256, 128, waiting) for waiting in (100, 10_000)),
    *((16, context, 0) for context in (2000, 8000)),
]


def microseconds(scheduler, worker, reports, rows):
    """The scheduler's and the worker's mean, over steps in which all rows decode.

    Not the median: a step in which some row takes a new page costs more.
    """
    times = []
    while len(times) < STEPS:
        started = time.perf_counter()
        while reports:
            scheduler.update(reports.popleft(), 0)
            scheduler.outbox.take()
        step = scheduler.schedule(0)
        scheduling = time.perf_counter() - started
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        started = time.perf_counter()
        worker.step(step)
        if len(step.decode_rows) == rows:
            times.append((scheduling, time.perf_counter() - started))
    for request in list(scheduler.table.requests.values()):
        scheduler.end(request, "abort")
    worker.step(scheduler.running.changes.build(step.decode_rows[:0], [], None))
    reports.clear()
    return [statistics.mean(column) * 1e6 for column in zip(*times, strict=True)]


@torch.inference_mode()
def main():
    reports = deque()
    settings, model, spec, worker = start_worker(
        sys.argv[1], reports.append, max_num_seqs=1024, kv_cache_tokens=270_000
    )
    print(" rows  context  waiting  scheduler µs  worker µs")
    for rows, context, waiting in CASES:
        scheduler = Scheduler(
            replace(settings, max_num_seqs=rows), model, spec, Meter(0), lambda *_: None
        )
        for i in range(rows + waiting):  # lengths differ, so that pages fill in different steps
            queue_up(scheduler, 1, context + random.randrange(settings.block_size), STEPS + 32, i)
        scheduler_time, worker_time = microseconds(scheduler, worker, reports, rows)
        print(f"{rows:5} {context:8} {waiting:8} {scheduler_time:13.0f} {worker_time:10.0f}")


if __name__ == "__main__":
    main()
