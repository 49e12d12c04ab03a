"""A few layers with a published model's widths, experts and heads, from CUDA graphs."""

import gc
import random
import shutil

import pytest
import torch
from architectures import VOCAB, rope
from checkpoints import OUTPUT, Checkpoint
from local_engine import LocalEngine

pytestmark = pytest.mark.gpu

PAIR = {"layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = {"global_head_dim": 512, "final_logit_softcapping": 30.0}
GEMMA4 |= {"vocab_size_per_layer_input": VOCAB}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}


def sizes(hidden, inner, heads, kv_heads, head_dim, layers=2):
    return {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "num_hidden_layers": layers,
        "max_position_embeddings": 4096,
    }


SHAPES = {
    "gpt-oss-20b": (
        "GptOssForCausalLM",
        sizes(2880, 2880, 64, 8, 64)
        | {"sliding_window": 128, "num_local_experts": 32, "num_experts_per_tok": 4, "mxfp4": True},
    ),
    "gemma-4-26b-a4b": (
        "Gemma4ForCausalLM",
        sizes(2816, 2112, 16, 8, 256)
        | PAIR
        | GEMMA4
        | {"sliding_window": 1024, "attention_k_eq_v": True, "num_global_key_value_heads": 2}
        | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
        | {"moe_intermediate_size": 704, "hidden_size_per_layer_input": 0},
    ),
    "gemma-4-e2b": (
        "Gemma4ForCausalLM",
        sizes(1536, 6144, 8, 1, 256, layers=4)
        | GEMMA4
        | {"sliding_window": 512, "layer_types": PAIR["layer_types"] * 2}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma-3-27b": (
        "Gemma3ForCausalLM",
        sizes(5376, 21504, 32, 16, 128)
        | PAIR
        | {"sliding_window": 1024, "query_pre_attn_scalar": 168},
    ),
    "qwen3-30b-a3b": (
        "Qwen3MoeForCausalLM",
        sizes(2048, 6144, 32, 4, 128)
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
        | {"norm_topk_prob": True},
    ),
    "qwen3.5-35b-a3b": ("Qwen3_5MoeForCausalLM", sizes(2048, 512, 16, 2, 256) | HYBRID),
    "qwen3.5-27b": (
        "Qwen3_5ForCausalLM",
        sizes(5120, 17408, 24, 4, 256, layers=4) | {"linear_num_value_heads": 48},
    ),
    "qwen3-next-80b-a3b": ("Qwen3NextForCausalLM", sizes(2048, 5120, 16, 2, 256) | HYBRID),
    "granite-3.1-1b-a400m": (
        "GraniteMoeForCausalLM",
        sizes(1024, 512, 16, 8, 64, layers=4)
        | {"num_local_experts": 32, "num_experts_per_tok": 8, "attention_multiplier": 1 / 64}
        | {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 6.0},
    ),
    "ministral-3-8b": (
        "Ministral3ForCausalLM",
        sizes(4096, 14336, 32, 8, 128)
        | rope("yarn", factor=4.0, original_max_position_embeddings=1024, llama_4_scaling_beta=0.1),
    ),
    "mixtral-8x7b": (
        "MixtralForCausalLM",
        sizes(4096, 14336, 32, 8, 128) | {"num_local_experts": 8, "num_experts_per_tok": 2},
    ),
    "glm-4.5-air": (
        "Glm4MoeForCausalLM",
        sizes(4096, 10944, 96, 8, 128)
        | {"n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408}
        | {"attention_bias": True},
    ),
    "minimax-m2": (
        "MiniMaxM2ForCausalLM",
        sizes(3072, 1536, 48, 8, 128)
        | rope("default", partial_rotary_factor=0.5)
        | {"num_local_experts": 256, "num_experts_per_tok": 8},
    ),
}


@pytest.fixture(params=SHAPES)
def checkpoint(request, tmp_path):
    gc.collect()
    torch.cuda.empty_cache()  # the largest takes 50 GB
    architecture, fields = SHAPES[request.param]
    yield Checkpoint(tmp_path, architecture, fields | {"device": "cuda"})
    shutil.rmtree(tmp_path)


def test_it_is_as_exact_as_transformers_in_bfloat16(checkpoint):
    rng = random.Random(0)
    lengths = 3300, 700, 130, *rng.choices(range(1, 60), k=9)
    prompts = [rng.choices(range(VOCAB), k=length) for length in lengths]
    settings = {"max_num_seqs": 16, "max_num_batched_tokens": 3072, "kv_cache_tokens": 65536}
    engine = LocalEngine(
        checkpoint.folder, device="cuda", dtype="bfloat16", sampling_backend="torch", **settings
    )
    together = engine.generate(prompts, OUTPUT)
    alone = [engine.generate([prompt], OUTPUT)[0] for prompt in prompts[:4]]
    assert alone[0].cached_tokens == (3264 if engine.runner.spec.state else 3296)
    checkpoint.check_against_bfloat16(together)
    checkpoint.check_against_bfloat16(alone)
