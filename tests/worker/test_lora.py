"""Adapters on quantised weights and from graphs. test_architectures.py has them on every model."""

import random

import pytest
import torch
from architectures import VOCAB, write_checkpoint
from checkpoints import OUTPUT, Checkpoint
from local_engine import LocalEngine
from peft_adapters import adapted
from quantized import quantize_folder

from stretto.deploy.config.adapters import read_adapter

RNG = random.Random(0)
PROMPTS = [[RNG.randrange(VOCAB) for _ in range(length)] for length in (9, 70, 33, 40)]
SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return Checkpoint(tmp_path_factory.mktemp("base"), "Qwen3ForCausalLM", {})


def engine_with(folder, *judges, **settings):
    engine = LocalEngine(folder, **LORA | settings)
    engine.adapters = {i: read_adapter(j.folder, engine.model) for i, j in enumerate(judges, 1)}
    return engine


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", [None, "awq"])
def test_a_mixed_batch_on_16_and_4_bits(tmp_path, name, device):
    write_checkpoint(folder := tmp_path / "source", "Qwen3ForCausalLM", **SIZES)
    base = Checkpoint.of(quantize_folder(folder, tmp_path / name, name) if name else folder)
    judges = [base, *(adapted(base, tmp_path / str(seed), seed=seed) for seed in (1, 2, 3))]
    settings = {"device": device, "max_num_batched_tokens": 64}
    engine = engine_with(tmp_path / (name or "source"), *judges[1:], **settings)
    outputs = engine.generate(PROMPTS, OUTPUT, serials=range(4))
    if device == "cuda":
        base.check_against_bfloat16(outputs, judges)
    else:
        for judge, output in zip(judges, outputs, strict=True):
            judge.check([output])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rslora_and_patterns_in_a_file_of_16_bits(base, tmp_path, dtype):
    patterns = {"rank_pattern": {"q_proj": 8, r"layers\.1\..*": 2}, "alpha_pattern": {"up_proj": 3}}
    judge = adapted(base, tmp_path, dtype=dtype, use_rslora=True, **patterns)
    judge.check(engine_with(base.folder, judge).generate(PROMPTS, OUTPUT, serials=[1] * 4))


def test_the_prefix_cache_keeps_adapters_apart(base, tmp_path):
    judges = [base, *(adapted(base, tmp_path / str(seed), seed=seed) for seed in (1, 2))]
    engine = engine_with(base.folder, *judges[1:], max_loras=1)
    for cached in (0, 64):
        for serial, judge in enumerate(judges):
            judge.check(outputs := engine.generate(PROMPTS[1:2], OUTPUT, serials=[serial]))
            assert outputs[0].cached_tokens == cached


def test_drafts_late_masks_and_preemption(base, tmp_path):
    judge = adapted(base, tmp_path)
    plain = engine_with(base.folder, judge).generate(PROMPTS, OUTPUT, serials=[1, 0, 1, 1])
    known = [output.prompt + output.token_ids for output in plain]
    cramped = {"kv_cache_tokens": 128, "block_size": 4, "max_num_batched_tokens": 32}
    engine = engine_with(base.folder, judge, drafts_from=known, late_masks=True, **cramped)
    first, second, *others = engine.generate(PROMPTS, OUTPUT, serials=[1, 0, 1, 1])
    base.check([second])
    judge.check([first, *others])
    assert engine.scheduler.preemptions > 0 < engine.totals().accepted


@pytest.mark.gpu
def test_deterministic_mode_on_fp8_blocks(tmp_path):
    write_checkpoint(source := tmp_path / "source", "Qwen3ForCausalLM", **SIZES)
    base = Checkpoint.of(quantize_folder(source, tmp_path / "fp8", "fp8-blocks"))
    judges = [adapted(base, tmp_path / str(seed), seed=seed) for seed in (1, 2, 3)]
    settings = {"device": "cuda", "max_num_batched_tokens": 64, "enable_prefix_caching": False}
    engine = engine_with(tmp_path / "fp8", *judges, deterministic=True, **settings)
    alone = [engine.generate([p], OUTPUT, serials=[i])[0] for i, p in enumerate(PROMPTS)]
    assert engine.generate(PROMPTS, OUTPUT, serials=range(4)) == alone
    assert engine.generate(PROMPTS[1:2], OUTPUT)[0] != alone[1]
