"""Sleep under CUDA graphs, and weights over NCCL. With only one GPU, the trainer shares it."""

import contextlib

import pytest
import torch
from http_calls import COMPLETIONS, TOKENS, post
from reference import load_reference, logprobs_of_output
from servers import importing, serving
from sglang_trainer import SglangTrainer, halves
from tiny_models import write_tiny_model
from trainers import PROMPT, Rollout, assert_serves, die_halfway, trained, weights_of

from stretto.client import Client
from stretto.client.trainer import WeightSender

pytestmark = pytest.mark.gpu

FLAGS = ["--max-num-seqs=4", "--max-num-batched-tokens=64", "--kv-cache-tokens=65536"]
FLAGS += ["--grammar-backend=none", "--api-server-count=1", "--watchdog-timeout=60"]
FLAGS += ["--allow-weight-transfer", "--enable-sleep-mode", "--zmq-endpoint=tcp://127.0.0.1:*"]
SEEDED = {"prompt": PROMPT, "max_tokens": 24, "seed": 1, "logprobs": 3, "ignore_eos": True}


@contextlib.contextmanager
def started(folder, *flags):
    write_tiny_model(folder, "qwen3", head_dim=96, hidden_size=128, intermediate_size=256)
    with (
        serving(folder, *FLAGS, "--dtype=float16", *flags, env=importing("shared_gpu")) as server,
        Client(server.info()["zmq_endpoint"]) as client,
    ):
        yield server, client, load_reference(folder, device="cuda")


def seeded_reply(server):
    post(server.url, "/reset_prefix_cache")
    return post(server.url, COMPLETIONS, **SEEDED)["choices"]


@pytest.mark.parametrize(
    ("flags", "ranks", "tolerance"),
    [((), 1, 0.1), (("-tp=2",), 2, 0.1), (("--quantization=fp8",), 1, 1.5)],
    ids=["plain", "two_ranks", "fp8"],
)
def test_weights_come_over_nccl_and_outlast_sleep(tmp_path, flags, ranks, tolerance):
    with started(tmp_path, *flags) as (server, client, model):
        before, rollout = seeded_reply(server), Rollout(client)
        client.sleep()
        client.wake_up(["weights"])
        with WeightSender(client, "nccl") as sender:
            sender.send(model.named_parameters(), "same")
        client.wake_up()
        assert len(rollout.end_after("same")) == 2
        assert seeded_reply(server) == before

        client.sleep()
        trainer, model = SglangTrainer(server.url, ranks, "nccl"), trained(model, 1)
        for half in halves(weights_of(model.half())):
            trainer.send(half, flush_cache=False, weight_version="new")
        client.wake_up()
        assert_serves(server.url, model, "new", tolerance=tolerance)
        assert seeded_reply(server) != before and server.restarts() == 0


def test_a_trainer_that_dies_in_a_broadcast_harms_nothing_and_masks_are_right(tmp_path):
    with started(tmp_path) as (server, _, model):
        before = seeded_reply(server)
        die_halfway(server, trained(model, 2), tmp_path, backend="nccl")
        assert seeded_reply(server) == before and server.restarts() == 0

        params = {"top_p": 0.5, "max_tokens": 16, "n": 3, "return_sampling_mask": True}
        params |= {"logprobs": 0, "logprobs_mode": "sampled"}
        for choice in post(server.url, TOKENS, token_ids=PROMPT, sampling_params=params)["choices"]:
            rows = logprobs_of_output(model, PROMPT, choice["token_ids"])
            entries = zip(rows, choice["sampling_mask"], choice["logprobs"]["content"], strict=True)
            for row, mask, entry in entries:
                mass = row[mask].logsumexp(0).item()
                assert 0.48 < torch.e**mass < 0.52 + row[mask].min().exp()
                assert entry["logprob"] == pytest.approx(
                    row[entry["token_id"]].item() - mass, abs=0.1
                )
