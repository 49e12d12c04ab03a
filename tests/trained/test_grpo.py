"""examples/grpo.py, in short."""

import runpy
from pathlib import Path

import psutil
import pytest
from reference import load_reference
from tiny_models import smollm2_folder

from stretto.deploy import launch

pytestmark = pytest.mark.trained


def test_the_reward_rises_and_logprobs_stay_exact_though_a_worker_is_killed():
    train = runpy.run_path(str(Path(__file__).parents[2] / "examples/grpo.py"))["train"]
    folder, steps, workers = smollm2_folder(), [], set()
    with launch(str(folder), device="cpu", allow_weight_transfer=True) as client:
        for step in train(client, load_reference(folder), 5):
            steps.append(step)
            (worker,) = (
                p["pid"] for p in client.server_info()["processes"] if p["role"] == "worker"
            )
            workers.add(worker)
            if len(steps) == 2:
                psutil.Process(worker).kill()
    rewards, gaps = zip(*steps, strict=True)
    print(rewards, gaps)
    assert len(workers) == 2
    assert max(gaps) < 1e-4
    assert rewards[-1] > rewards[0] + 0.1
