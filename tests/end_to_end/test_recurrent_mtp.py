"""All that could corrupt a recurrent state, at once and on a real server."""

import functools
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from draft_heads import write_with_mtp
from local_engine import LocalEngine
from reference import logprobs_of_output
from servers import assert_same_reply, importing, serving
from tiny_models import VOCAB, add_tokenizer

pytestmark = pytest.mark.trained

SYSTEM, PATTERN = [*range(300, 440)], "(( one| two) is a number,){40}"
COMMON = {"max_tokens": 60, "logprobs": 0, "logprobs_mode": "model", "temperature": 2}
FREE = {"allowed_token_ids": [500, 501, 502]}  # so that a random head is often right
BODIES = [
    COMMON
    | {"prompt": [*SYSTEM, 7 + seed], "seed": seed}
    | (FREE if seed % 2 else {"regex": PATTERN})
    for seed in range(6)
]


def test_prefix_hits_mtp_a_grammar_with_late_masks_preemption_and_a_crash(tmp_path):
    sizes = {"vocab_size": VOCAB, "max_position_embeddings": 512}
    target = write_with_mtp(tmp_path, "Qwen3_5MoeForCausalLM", **sizes).target
    mtp = {"speculative_algorithm": "mtp", "speculative_tokens": 3, "block_size": 4}
    state_tokens = 4 * LocalEngine(tmp_path, **mtp).runner.spec.state.pages
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in mtp.items()]
    flags += [f"--kv-cache-tokens={4 * state_tokens + len(SYSTEM) + 130}", "--device=cpu"]
    flags += ["--no-speculative-adaptive", "--grammar-compilers=1", "--api-server-count=1"]
    with serving(add_tokenizer(tmp_path), *flags, env=importing("slow_masks")) as server:
        calm = [server.stream(**BODIES[1])]
        assert sum(server.metric("accepted_draft_tokens_total")) > 10  # only MTP drafts for it
        calm.insert(0, server.stream(**BODIES[0]))

        def counts():
            names = "prefix_cache_hit_tokens_total", "preemptions_total", "draft_tokens_total"
            totals = [sum(server.metric(name)) for name in names]
            return torch.tensor([*totals, server.recoveries()["late_masks"]])

        before, (worker,) = counts(), server.processes("worker")
        crashing = functools.partial(server.stream, worker.kill, **BODIES[0])
        with ThreadPoolExecutor(len(BODIES)) as threads:
            futures = [threads.submit(crashing)]
            futures += [threads.submit(server.stream, **body) for body in BODIES[1:]]
            replies = [future.result() for future in futures]
        assert (counts() > before).all(), counts() - before
        assert server.restarts() == 1 and sum(server.metric("resumed_requests_total")) > 1

    for ours, alone in zip(replies, calm, strict=False):
        assert_same_reply(ours, alone)
    for body, reply in zip(BODIES, replies, strict=True):
        token_ids = reply["token_ids"]
        expected = logprobs_of_output(target, body["prompt"], token_ids)[range(60), token_ids]
        assert reply["logprobs"] == pytest.approx(expected.tolist(), abs=1e-3)
        assert "regex" not in body or re.match("(( one| two) is a number,){3}", reply["text"])
