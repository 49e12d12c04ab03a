"""Adapters on quantised weights and from graphs. test_architectures.py has them on every model."""

import random

import pytest
import torch
from architectures import DELTA, TWO_LAYERS, VOCAB, write_checkpoint
from checkpoints import OUTPUT, Checkpoint
from draft_heads import write_eagle3
from local_engine import LocalEngine
from peft_adapters import adapted, write_adapter
from quantized import quantize_folder

from stretto.deploy.config.adapters import read_adapter

RNG = random.Random(0)
PROMPTS = [[RNG.randrange(VOCAB) for _ in range(length)] for length in (9, 70, 33, 40)]
SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
RECURRENT = DELTA | TWO_LAYERS | SIZES | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return Checkpoint(tmp_path_factory.mktemp("base"), "Qwen3ForCausalLM", {})


def engine_with(folder, *judges, **settings):
    engine = LocalEngine(folder, **LORA | settings)
    engine.adapters = {i: read_adapter(j.folder, engine.model) for i, j in enumerate(judges, 1)}
    return engine


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("name", "recurrent"), [(None, False), ("awq", False), ("awq", True)])
def test_a_mixed_batch_on_16_and_4_bits(tmp_path, name, recurrent, device):
    """Quantised recurrent layers keep their gates in 16 bits, with a GEMM of their own."""
    architecture = "Qwen3_5ForCausalLM" if recurrent else "Qwen3ForCausalLM"
    write_checkpoint(
        folder := tmp_path / "source", architecture, **RECURRENT if recurrent else SIZES
    )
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


def test_trees_of_drafts_and_hits_in_host_memory(base, tmp_path):
    write_eagle3(tmp_path / "head", base.reference)
    judges = [base, adapted(base, tmp_path / "adapter")]
    settings = {"speculative_algorithm": "eagle3", "draft_model": str(tmp_path / "head")}
    settings |= {"speculative_eagle_topk": 2, "kv_offloading_size": 0.01, "kv_cache_tokens": 128}
    engine = engine_with(base.folder, judges[1], **settings)
    for cached in (0, 64):
        for serial, judge in enumerate(judges):
            judge.check(outputs := engine.generate(PROMPTS[1:2], OUTPUT, serials=[serial]))
            assert outputs[0].cached_tokens == cached
    totals = {series.name: series.value for series in engine.meter.take()}
    assert totals["draft_trees_total"] and totals["host_cache_loaded_pages_total"]


def test_an_embedding_models_adapter_has_no_outer_model(base, tmp_path):
    base.reference.model.save_pretrained(tmp_path)
    judge = write_adapter(base.reference.model, tmp_path / "adapter")
    engine = engine_with(tmp_path, Checkpoint.judged_by(judge, tmp_path / "adapter"))
    (output,) = engine.generate(PROMPTS[:1], 0, serials=[1])
    expected = judge(torch.tensor(PROMPTS[:1])).last_hidden_state[0, -1]
    assert output.pooled == pytest.approx(expected.tolist(), abs=2e-4)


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
