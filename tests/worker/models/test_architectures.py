"""Every registered architecture gives transformers' logprobs, however the engine gets there."""

import copy
import functools
import random

import pytest
import torch
from architectures import CASES, VOCAB, write_checkpoint
from local_engine import LocalEngine

from stretto.deploy.config.checkpoint import read_checkpoint
from stretto.protocol.settings import Settings
from stretto.worker.models.registry import parse_config

RNG = random.Random(0)
PROMPTS = [[RNG.randrange(VOCAB) for _ in range(length)] for length in (9, 100, 41, 33)]
OUTPUT = 20
CRAMPED = {"max_num_batched_tokens": 16, "block_size": 4}


class Checkpoint:
    def __init__(self, folder, architecture, fields):
        self.folder, self.reference = folder, write_checkpoint(folder, architecture, **fields)
        self.forward = functools.cache(self._forward)

    @torch.inference_mode()
    def _forward(self, token_ids, dtype=torch.float32):
        model = self.reference
        if dtype != torch.float32:
            model = self.rounded
        return model(torch.tensor([token_ids])).logits[0].float().log_softmax(-1)

    @functools.cached_property
    def rounded(self):
        model = copy.deepcopy(self.reference)
        for parameter in model.parameters():  # rotary frequencies are buffers, and stay exact
            parameter.data = parameter.data.bfloat16()
        return model

    def logprobs(self, output, dtype=torch.float32):
        """transformers' logprobs of the alternatives that we gave for each output token."""
        tokens, first = (*output.prompt, *output.token_ids), len(output.prompt)
        # With LongRoPE, a token's logits depend on the length that the sequence had.
        switch = getattr(self.reference.config, "original_max_position_embeddings", 0)
        rows = [
            self.forward(tokens[: switch if length <= switch else -1], dtype)[length - 1]
            for length in range(first, len(tokens))
        ]
        return torch.stack(rows).gather(1, torch.tensor(output.top_ids)), torch.stack(rows)

    def check(self, outputs):
        for output in outputs:
            expected, whole = self.logprobs(output)
            assert len(output.token_ids) == OUTPUT
            torch.testing.assert_close(torch.tensor(output.top), expected, atol=2e-4, rtol=0)
            torch.testing.assert_close(expected[:, 0], whole.amax(1), atol=2e-4, rtol=0)


@pytest.fixture(scope="module", params=CASES)
def checkpoint(request, tmp_path_factory):
    return Checkpoint(tmp_path_factory.mktemp("model"), *CASES[request.param])


def test_whole_prompts_and_their_logprobs(checkpoint):
    engine = LocalEngine(checkpoint.folder)
    checkpoint.check(outputs := engine.generate(PROMPTS, OUTPUT, score_prompts=True))
    for output in outputs:
        prompt = torch.tensor(output.prompt)
        expected = checkpoint.forward(tuple(output.prompt))[:-1].gather(1, prompt[1:, None])
        assert output.prompt_logprobs == pytest.approx(expected[:, 0].tolist(), abs=2e-4)
    unused = [line for line in engine.said if "not loaded" in line]
    assert not unused or "ConditionalGeneration" in engine.model.architecture


def test_chunked_and_then_cached(checkpoint):
    engine = LocalEngine(checkpoint.folder, **CRAMPED)
    checkpoint.check(first := engine.generate(PROMPTS, OUTPUT))
    next_turn = [*PROMPTS[1], *first[1].token_ids, 7, 8]
    checkpoint.check(again := engine.generate([*PROMPTS, next_turn], OUTPUT))
    assert [output.cached_tokens for output in first] == [0, 0, 0, 0]
    assert [output.cached_tokens for output in again] == [8, 96, 40, 32, 116]


def test_preempted(checkpoint):
    engine = LocalEngine(
        checkpoint.folder, kv_cache_tokens=128, **CRAMPED | {"max_num_batched_tokens": 32}
    )
    prompts = [PROMPTS[0], *(PROMPTS[1][at : at + 9] for at in range(6)), *PROMPTS[1:]]
    checkpoint.check(engine.generate(prompts, OUTPUT))
    assert engine.scheduler.preemptions > 0


def test_late_masks(checkpoint):
    engine = LocalEngine(checkpoint.folder, late_masks=True, **CRAMPED)
    checkpoint.check(engine.generate(PROMPTS, OUTPUT))
    assert engine.late_masks.late_rows > 10


def test_drafts(checkpoint):
    plain = LocalEngine(checkpoint.folder).generate(PROMPTS, OUTPUT)
    known = [output.prompt + output.token_ids for output in plain]
    engine = LocalEngine(checkpoint.folder, drafts_from=known, block_size=4)
    checkpoint.check(engine.generate(PROMPTS, OUTPUT))
    totals = engine.totals()
    assert 10 < totals.accepted < totals.drafted


def test_two_ranks(checkpoint):
    engine = LocalEngine(checkpoint.folder, tensor_parallel_size=2, max_num_batched_tokens=64)
    checkpoint.check(engine.generate(PROMPTS, OUTPUT))


def test_experts_spread_over_two_ranks(checkpoint):
    if not parse_config(
        read_checkpoint(Settings(model=str(checkpoint.folder), skip_tokenizer_init=True)).config
    ).expert_count:
        pytest.skip("it has no experts")
    engine = LocalEngine(checkpoint.folder, tensor_parallel_size=2, enable_expert_parallel=True)
    checkpoint.check(engine.generate(PROMPTS, OUTPUT))


@pytest.mark.gpu
def test_from_cuda_graphs_it_is_as_exact_as_transformers_in_bfloat16(checkpoint):
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "sampling_backend": "torch"}
    engine = LocalEngine(checkpoint.folder, device="cuda", dtype="bfloat16", **sizes)
    outputs = engine.generate(PROMPTS, OUTPUT) + engine.generate(PROMPTS[1:2], OUTPUT)
    assert outputs[-1].cached_tokens == 96
    exact = torch.cat([checkpoint.logprobs(output)[0] for output in outputs])
    theirs = torch.cat([checkpoint.logprobs(output, torch.bfloat16)[0] for output in outputs])
    ours = torch.cat([torch.tensor(output.top) for output in outputs])
    ours, theirs = (ours - exact).abs(), (theirs - exact).abs()
    print(f"mean error: ours {ours.mean():.4f}, transformers' {theirs.mean():.4f}")
    assert ours.median() < 1.25 * theirs.median()
    assert ours.mean() < 2 * theirs.mean()  # the few tokens whose experts change weigh heavily
