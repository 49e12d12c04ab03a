"""Two NCCL ranks under CUDA graphs. With only one GPU, they share it."""

import json
import os

import pytest
import torch
from servers import importing, serving
from tiny_models import write_tiny_model

pytestmark = pytest.mark.gpu

FLAGS = ["--max-num-seqs=4", "--max-num-batched-tokens=64", "--kv-cache-tokens=4096"]
FLAGS += ["--grammar-compilers=1", "--api-server-count=1", "--watchdog-timeout=60"]
SCHEMA = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 999}}
SCHEMA |= {"minItems": 12, "maxItems": 12}
GREEDY = {"temperature": 0, "logprobs": 0, "logprobs_mode": "masked"}
REQUESTS = [
    {"prompt": [*range(300, 400)], "max_tokens": 24, "ignore_eos": True, **GREEDY},
    {"prompt": "Numbers:", "max_tokens": 200, "json_schema": SCHEMA, **GREEDY},
]


def environment():
    return os.environ if torch.cuda.device_count() > 1 else importing("shared_gpu")


def assert_same_until_a_near_tie(ours, theirs):
    """The ranks' sums round differently, so a close race may go the other way."""
    tokens = [*zip(ours["token_ids"], theirs["token_ids"], strict=False)]
    same = next((i for i, (a, b) in enumerate(tokens) if a != b), len(tokens))
    print(f"{same} of {len(tokens)} tokens are the same")
    assert same >= 4
    assert ours["logprobs"][: same + 1] == pytest.approx(theirs["logprobs"][: same + 1], abs=0.05)


def test_two_ranks_agree_with_one_and_outlive_the_loss_of_a_rank(tmp_path):
    model, flags = write_tiny_model(tmp_path, "qwen3", head_dim=96), [*FLAGS, "--dtype=float16"]
    with serving(model, *flags) as server:
        alone = [server.stream(**body) for body in REQUESTS]
    with serving(model, "-tp", "2", *flags, env=environment()) as server:
        settings = server.info()["settings"]
        assert (settings["tensor_parallel_backend"], settings["enforce_eager"]) == ("nccl", False)
        sharded = [server.stream(**body) for body in REQUESTS]
        for pair in zip(sharded, alone, strict=True):
            assert_same_until_a_near_tie(*pair)
        assert len(json.loads(sharded[1]["text"])) == 12
        assert server.restarts() == 0

        resumed = server.stream(server.processes("worker")[1].kill, **REQUESTS[1])
        assert server.restarts() == 1
    assert_same_until_a_near_tie(resumed, sharded[1])
    assert len(json.loads(resumed["text"])) == 12
