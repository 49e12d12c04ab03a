"""What is special to recurrent layers: their quantised projections, their memory and their bits."""

import random

import pytest
from architectures import CASES, DELTA, SHARED_EXPERT, TWO_LAYERS, VOCAB, write_checkpoint
from checkpoints import OUTPUT, Checkpoint
from local_engine import LocalEngine
from quantized import quantize_folder

from stretto.deploy.config.checkpoint import read_checkpoint
from stretto.deploy.config.speculation import resolve_speculation
from stretto.protocol.errors import StartError
from stretto.protocol.settings import Settings

RNG = random.Random(0)
PROMPTS = [[RNG.randrange(VOCAB) for _ in range(length)] for length in (70, 9, 130, 33, 57)]
# Wide enough for FP8's blocks.
WIDE = DELTA | TWO_LAYERS | SHARED_EXPERT | {"hidden_size": 256, "head_dim": 64}
WIDE |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "max_position_embeddings": 512}
WIDE |= {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256, "num_experts": 4}
ON_GPU = {"device": "cuda", "dtype": "bfloat16", "max_num_seqs": 32, "sampling_backend": "triton"}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return Checkpoint(tmp_path_factory.mktemp("model"), *CASES["Qwen3_5ForCausalLM"])


def in_fp8(tmp_path, architecture, **options):
    write_checkpoint(tmp_path / "source", architecture, **WIDE)
    plain = quantize_folder(tmp_path / "source", tmp_path / "fp8", "fp8-blocks", **options)
    return Checkpoint.of(plain), tmp_path / "fp8"


@pytest.mark.parametrize(
    ("architecture", "in_16_bits"),
    [("Qwen3_5MoeForCausalLM", "none"), ("Qwen3NextForCausalLM", "shared_expert")],
)
def test_fp8_blocks_on_two_ranks(tmp_path, architecture, in_16_bits):
    judge, folder = in_fp8(tmp_path, architecture, only=lambda name: in_16_bits not in name)
    judge.check(LocalEngine(folder, tensor_parallel_size=2).generate(PROMPTS[:1], OUTPUT))


def test_the_least_cache_serves_a_hit_though_it_has_no_room_for_a_copy(checkpoint):
    spec = LocalEngine(checkpoint.folder).runner.spec
    tokens = spec.cache_tokens_for(80, 16) + 16 * spec.state.pages  # so two states, at first
    engine = LocalEngine(checkpoint.folder, kv_cache_tokens=tokens)
    assert "Sequences that fit: 1 of 160 tokens" in engine.said[-1]
    engine.generate(PROMPTS[:1], 1)
    checkpoint.check(outputs := engine.generate([PROMPTS[0] + PROMPTS[4]], OUTPUT))
    assert outputs[0].cached_tokens == 32
    with pytest.raises(StartError, match="raise --kv-cache-tokens"):
        LocalEngine(checkpoint.folder, kv_cache_tokens=16 * spec.state.pages)


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"tensor_parallel_size": 4}, "doesn't divide the 2 linear_num_key_heads"),
        ({"hf_overrides": {"layer_types": ["linear_attention"] * 3}}, "any full_attention"),
        ({"hf_overrides": {"linear_num_value_heads": 3}}, "must divide linear_num_value_heads"),
        ({"draft_model": "itself"}, "recurrent layers can't be the one that drafts"),
    ],
)
def test_refusals(checkpoint, asked, cause):
    folder = str(checkpoint.folder)
    asked = {name: folder if value == "itself" else value for name, value in asked.items()}
    settings = Settings(model=folder, skip_tokenizer_init=True, **asked)
    with pytest.raises(StartError, match=cause):
        resolve_speculation(settings, read_checkpoint(settings))


@pytest.mark.gpu
@pytest.mark.parametrize("weights", ["fp8", "source"])
def test_deterministic_bits_in_any_batch_chunking_and_cache_state(tmp_path, weights):
    judge, _ = in_fp8(tmp_path, "Qwen3_5MoeForCausalLM")
    folder, flags, length = tmp_path / weights, ON_GPU | {"deterministic": True}, 100

    def bits(outputs):
        return [(output.token_ids, output.top) for output in outputs]

    roomy = LocalEngine(folder, max_num_batched_tokens=128, kv_cache_tokens=65536, **flags)
    alone = [roomy.generate([prompt], length)[0] for prompt in PROMPTS]
    assert bits(cached := roomy.generate(PROMPTS, length)) == bits(alone)
    assert cached[2].cached_tokens == 96
    for output in alone:
        (rest,) = roomy.generate([output.prompt + output.token_ids[:-5]], 5)
        assert rest.cached_tokens > len(output.prompt) and rest.top == output.top[-5:]
        (scored,) = roomy.generate([output.prompt + output.token_ids], 1, score_prompts=True)
        assert scored.prompt_logprobs[-length:] == [top[0] for top in output.top]
    if weights == "fp8":  # rounding only the dense layers' inputs to FP8 costs transformers 0.19
        exact = judge.logprobs(alone[0])[0]
        assert (exact - exact.new_tensor(alone[0].top)).abs().median() < 0.3

    known = [output.prompt + output.token_ids for output in alone]
    drafting = {"late_masks": True, "drafts_from": known, "max_num_batched_tokens": 50}
    cramped = LocalEngine(folder, kv_cache_tokens=65536, **drafting, **flags)
    pool = cramped.scheduler.cache.pool
    pool.allocate(pool.size - 3 * cramped.runner.spec.state.pages - 24, False)
    assert bits(cramped.generate(PROMPTS, length)) == bits(alone)
    assert cramped.scheduler.preemptions and cramped.totals().accepted
