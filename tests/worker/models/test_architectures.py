"""Every registered architecture gives transformers' logprobs, however the engine gets there."""

import random

import pytest
import torch
from architectures import CASES, VOCAB
from checkpoints import OUTPUT, Checkpoint
from local_engine import LocalEngine
from peft_adapters import adapted, linear_modules

from stretto.deploy.config.adapters import read_adapter
from stretto.deploy.config.checkpoint import read_checkpoint
from stretto.protocol.settings import Settings
from stretto.worker.models.registry import parse_config

RNG = random.Random(0)
PROMPTS = [[RNG.randrange(VOCAB) for _ in range(length)] for length in (9, 100, 41, 33)]
CRAMPED = {"max_num_batched_tokens": 16, "block_size": 4}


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
    hits = [0, 64, 0, 0, 112] if engine.runner.spec.state else [8, 96, 40, 32, 116]
    assert [output.cached_tokens for output in again] == hits


def test_preempted(checkpoint):
    sizes = CRAMPED | {"max_num_batched_tokens": 32, "kv_cache_tokens": 128}
    if hasattr(checkpoint.reference.config.get_text_config(), "linear_num_key_heads"):
        pages = LocalEngine(checkpoint.folder, **CRAMPED).runner.spec.state.pages
        sizes["kv_cache_tokens"] = 3 * pages * CRAMPED["block_size"] + 48
    engine = LocalEngine(checkpoint.folder, **sizes)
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


def test_more_adapters_than_slots_on_two_ranks(checkpoint, tmp_path):
    """The last adapter has fewer modules, so it shows what an earlier one left in its slot."""
    few = {"r": 2, "target_modules": linear_modules(checkpoint.reference)[-3:]}
    judges = [adapted(checkpoint, tmp_path / "all"), adapted(checkpoint, tmp_path / "few", **few)]
    lora = {"max_loras": 1, "max_lora_rank": 4}
    engine = LocalEngine(checkpoint.folder, tensor_parallel_size=2, **lora)
    engine.adapters = {i: read_adapter(j.folder, engine.model) for i, j in enumerate(judges, 1)}
    outputs = engine.generate(PROMPTS[:3], OUTPUT, serials=[0, 1, 2])
    for judge, output in zip([checkpoint, *judges], outputs, strict=True):
        judge.check([output])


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
    assert outputs[-1].cached_tokens == (64 if engine.runner.spec.state else 96)
    checkpoint.check_against_bfloat16(outputs)
