"""An FP8 KV cache gives the logprobs of transformers with its keys and values rounded alike."""

import random

import pytest
import safetensors.torch
import torch
import transformers
from architectures import CASES, VOCAB
from checkpoints import OUTPUT, Checkpoint
from local_engine import LocalEngine
from transformers.models.llama.modeling_llama import eager_attention_forward

from stretto.protocol.errors import StartError

RNG = random.Random(0)
PROMPTS = [[RNG.randrange(VOCAB) for _ in range(length)] for length in (9, 70, 41)]
SETTINGS = {"kv_cache_dtype": "fp8", "max_num_batched_tokens": 32, "block_size": 4}


def scales_of(layer):
    return (0.004, 0.03) if layer % 2 else (1.0, 1.0)  # the first is so small that keys saturate


def rounding_attention(module, query, *rest, **options):
    rounded = [
        (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).to(x.dtype) * scale
        for x, scale in zip(rest, scales_of(module.layer_idx), strict=False)
    ]
    return eager_attention_forward(module, query, *rounded, *rest[2:], **options)


def store_scales(folder, scales_of):
    stored = safetensors.torch.load((path := folder / "model.safetensors").read_bytes())
    for layer, names in ((1, ("k_scale", "v_scale")), (3, ("k_proj.k_scale", "v_proj.v_scale"))):
        for name, scale in zip(names, scales_of(layer), strict=True):
            stored[f"model.layers.{layer}.self_attn.{name}"] = torch.tensor(scale)
    safetensors.torch.save_file(stored, path)


@pytest.fixture
def checkpoint(tmp_path):
    checkpoint = Checkpoint(tmp_path, *CASES["Qwen2ForCausalLM"])
    store_scales(tmp_path, scales_of)
    transformers.AttentionInterface.register("rounding", rounding_attention)
    transformers.AttentionMaskInterface.register("rounding", transformers.masking_utils.eager_mask)
    checkpoint.reference.set_attn_implementation("rounding")
    return checkpoint


def median_error(checkpoint, outputs):
    """The median, since the last bit of a float32 now and then decides how a value is rounded."""
    errors = [torch.tensor(each.top) - checkpoint.logprobs(each)[0] for each in outputs]
    return torch.cat(errors).abs().median()


def test_with_the_checkpoints_scales_in_half_the_memory(checkpoint):
    engine = LocalEngine(checkpoint.folder, tensor_parallel_size=2, **SETTINGS)
    outputs = engine.generate(PROMPTS, OUTPUT) + engine.generate(PROMPTS[1:2], OUTPUT)
    assert outputs[-1].cached_tokens == 68
    assert median_error(checkpoint, outputs) < 1e-4
    assert engine.runner.kv_cache.bytes_per_page == 2 * 4 * 16  # keys and values, tokens, a head


def test_a_scale_must_be_positive(checkpoint):
    store_scales(checkpoint.folder, lambda _: (1.0, 0.0))
    with pytest.raises(StartError, match=r"v_scale is 0\.0"):
        LocalEngine(checkpoint.folder, **SETTINGS)


@pytest.mark.gpu
def test_on_a_gpu_a_cache_hit_changes_no_bit(checkpoint):
    settings = {"device": "cuda", "dtype": "float16", "max_num_seqs": 4, "deterministic": True}
    engine = LocalEngine(checkpoint.folder, **SETTINGS, **settings)
    first, (again,) = engine.generate(PROMPTS, OUTPUT), engine.generate(PROMPTS[1:2], OUTPUT)
    assert (again.cached_tokens, again.top) == (68, first[1].top)
    print(error := median_error(checkpoint, first))
    assert error < 0.03
