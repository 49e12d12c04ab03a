"""A prefix that comes back from host memory gives transformers' logprobs."""

import random

import pytest
from architectures import CASES, VOCAB
from checkpoints import OUTPUT, Checkpoint
from draft_heads import write_with_mtp
from local_engine import LocalEngine

from stretto.deploy.launchers.local import LocalLauncher
from stretto.protocol.errors import StartError
from stretto.protocol.settings import Settings

RNG = random.Random(0)
PROMPTS = [[RNG.randrange(VOCAB) for _ in range(100)] for _ in range(6)]
SMALL = {"kv_cache_tokens": 256, "max_model_len": 128, "max_num_seqs": 2}
ROUTED = {"enable_return_routed_experts": True}


def twice(engine):
    """The second time, all but the last prompts have left the device's cache."""
    return [[engine.generate([prompt], OUTPUT)[0] for prompt in PROMPTS] for _ in range(2)]


@pytest.mark.parametrize(
    ("case", "settings", "hit"),
    [
        ("Qwen3MoeForCausalLM", ROUTED | {"tensor_parallel_size": 2}, 96),
        ("Gemma3ForCausalLM", {}, 96),
        ("Qwen3_5ForCausalLM", {"kv_cache_tokens": 480}, 64),
    ],
)
def test_pages_windows_and_states(tmp_path, monkeypatch, case, settings, hit):
    monkeypatch.setattr("stretto.worker.host_cache._BUFFER_BYTES", 1 << 15)
    checkpoint = Checkpoint(tmp_path, *CASES[case])
    engine = LocalEngine(tmp_path, kv_offloading_size=0.02, **SMALL | settings)
    first, again = twice(engine)
    checkpoint.check(again)
    assert [output.cached_tokens for output in again] == [hit] * 6
    assert [each.routed_experts for each in again] == [each.routed_experts for each in first]
    assert any(series.name == "host_cache_loaded_pages_total" for series in engine.meter.take())


def test_a_draft_head_drafts_as_before(tmp_path):
    write_with_mtp(tmp_path, "Glm4MoeForCausalLM")
    drafts = {"speculative_algorithm": "mtp", "speculative_adaptive": False}
    engine, accepted = LocalEngine(tmp_path, kv_offloading_size=0.02, **SMALL | drafts), []
    for hit in (0, 96):
        for prompt in PROMPTS:
            (output,) = engine.generate([prompt], OUTPUT, sampling={"temperature": 3.0, "seed": 3})
            assert output.cached_tokens == hit
            accepted.append(engine.totals().accepted)
    assert accepted[:6] == accepted[6:] and sum(accepted)


@pytest.mark.gpu
def test_it_keeps_the_bits(tmp_path):
    Checkpoint(tmp_path, *CASES["Qwen3ForCausalLM-yarn"])
    settings = SMALL | {"device": "cuda", "deterministic": True, "max_num_batched_tokens": 64}
    first, again = twice(LocalEngine(tmp_path, kv_offloading_size=0.02, **settings))
    assert [output.cached_tokens for output in again] == [96] * 6
    assert [output.top for output in again] == [output.top for output in first]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"kv_offloading_size": 1e-9}, "holds no page"),
        ({"kv_offloading_size": 1e6}, "and the host has"),
        ({"kv_offloading_size": 1, "enable_prefix_caching": False}, "needs the prefix cache"),
    ],
)
def test_refusals(tiny_model, settings, cause):
    with pytest.raises(StartError, match=f"--kv-offloading-size .*{cause}"):
        LocalEngine(tiny_model, **settings)


def test_all_replicas_together_must_fit_a_containers_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("stretto.deploy.launchers.local._MEMORY_LIMIT", limit := tmp_path / "max")
    settings = Settings(model="m", kv_offloading_size=0.1, data_parallel_size=3)
    limit.write_text("max\n")
    LocalLauncher(settings, "")
    limit.write_text(f"{2**28}\n")
    with pytest.raises(StartError, match=r"--kv-offloading-size needs 0\.3 GiB"):
        LocalLauncher(settings, "")
