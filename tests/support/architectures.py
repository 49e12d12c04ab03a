"""A tiny random checkpoint of any architecture, written by transformers."""

import copy
import json

import safetensors.torch
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from stretto.worker.models.registry import ARCHITECTURES

VOCAB, CONTEXT = 251, 160
TINY = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 98,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.263,
    "logits_scaling": 0.7,
}

EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
MIXED = {"sliding_window": 12, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]}
GEMMA4 = MIXED | {"head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 5.0}
GEMMA4 |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": VOCAB}
K_EQ_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1}
QWEN_TOWER |= {"out_hidden_size": 64, "num_position_embeddings": 16}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 32}
DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 32, "num_hidden_layers": 3}
DELTA |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
SHARED_EXPERT = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
SHARED_EXPERT |= {"shared_expert_intermediate_size": 24}
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": None, "full_attention_interval": 2}


def rope(rope_type, **parameters):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 500.0, **parameters}}


def longrope(pairs):
    factors = {
        "short_factor": [1 + pair / 8 for pair in range(pairs)],
        "long_factor": [1.5 + pair for pair in range(pairs)],
    }
    # Some test prompts are longer than this, and some grow past it.
    return rope("longrope", **factors) | {"original_max_position_embeddings": 48}


# Config fields beyond TINY, by architecture and variant. One that isn't here is tested with none.
VARIANTS = {
    "LlamaForCausalLM": {
        "biases": {"attention_bias": True, "mlp_bias": True}
        | rope(
            "llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=64,
        ),
        "linear": rope("linear", factor=2.0) | {"num_key_value_heads": 1},
    },
    "MistralForCausalLM": {"": {"sliding_window": 17}},
    "MinistralForCausalLM": {"": MIXED | {"head_dim": 16}},
    "Qwen2ForCausalLM": {
        "": {"tie_word_embeddings": True, "use_sliding_window": True}
        | {"sliding_window": 8, "max_window_layers": 1}
    },
    "Qwen3MoeForCausalLM": {
        "": {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 22}
        | {"mlp_only_layers": [1]},
    },
    "MixtralForCausalLM": {"stacked": EXPERTS | {"original_format": False}},
    "MiniMaxM2ForCausalLM": {
        "": EXPERTS
        | rope("default", partial_rotary_factor=0.5)
        | {"head_dim": 32, "num_key_value_heads": 1}
    },
    "Glm4MoeForCausalLM": {
        "": {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
        | {"moe_intermediate_size": 24, "routed_scaling_factor": 2.5, "head_dim": 32}
        | {"use_qk_norm": True, "attention_bias": True}
    },
    "GraniteMoeForCausalLM": {"": GRANITE | EXPERTS},
    "GptOssForCausalLM": {
        name: EXPERTS | {"sliding_window": 10, "head_dim": 16, "intermediate_size": 96} | extra
        for name, extra in (("", {}), ("mxfp4", {"mxfp4": True}))
    },
    "Gemma2ForCausalLM": {
        "": {"sliding_window": 12, "head_dim": 16, "query_pre_attn_scalar": 12}
        | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}
    },
    "Gemma3ForCausalLM": {"": MIXED | {"head_dim": 32, "query_pre_attn_scalar": 200}},
    "Gemma3ForConditionalGeneration": {
        "": MIXED | {"head_dim": 16, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    },
    "Gemma4ForCausalLM": {
        "shared-kv": GEMMA4
        | {"num_hidden_layers": 6, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2}
        | {"hidden_size_per_layer_input": 8}
    },
    "Gemma4ForConditionalGeneration": {
        "experts": GEMMA4
        | K_EQ_V
        | {
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 22,
        }
        | {"num_key_value_heads": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    },
    "Gemma4UnifiedForConditionalGeneration": {"": GEMMA4 | K_EQ_V},
    "Ministral3ForCausalLM": {
        "": rope(
            "yarn",
            factor=5.0,
            original_max_position_embeddings=32,
            llama_4_scaling_beta=0.3,
            mscale=1.0,
            mscale_all_dim=1.0,
        )
        | {"head_dim": 16}
    },
    "Mistral3ForConditionalGeneration": {"": {"head_dim": 16, "sliding_window": None}},
    "Qwen3ForCausalLM": {
        "yarn": rope("yarn", factor=4.0, original_max_position_embeddings=40) | {"head_dim": 80}
    },
    "Idefics3ForConditionalGeneration": {"": {"num_hidden_layers": 2}},
    "Qwen3VLForConditionalGeneration": {"": {"head_dim": 32, "num_hidden_layers": 3}},
    "Qwen3VLMoeForConditionalGeneration": {
        "": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 22}
        | {"num_hidden_layers": 3}
    },
    "Qwen3_5ForCausalLM": {"": DELTA | {"attention_bias": True, "linear_num_value_heads": 2}},
    "Qwen3_5ForConditionalGeneration": {"": DELTA | TWO_LAYERS | {"tie_word_embeddings": True}},
    "Qwen3_5MoeForCausalLM": {"": DELTA | TWO_LAYERS | SHARED_EXPERT},
    "Qwen3_5MoeForConditionalGeneration": {"": DELTA | SHARED_EXPERT},
    "Qwen3NextForCausalLM": {
        "": DELTA
        | SHARED_EXPERT
        | {"mlp_only_layers": [1], "norm_topk_prob": False, "shared_expert_intermediate_size": 26}
    },
    "Phi3ForCausalLM": {
        "longrope": longrope(12) | {"hidden_size": 128, "partial_rotary_factor": 0.75},
        "heads-of-96": {"hidden_size": 192, "num_attention_heads": 2},
    },
    "GraniteForCausalLM": {"": GRANITE},
    "GraniteMoeHybridForCausalLM": {
        "": GRANITE
        | {
            "layer_types": ["attention"] * 4,
            "num_local_experts": 0,
            "shared_intermediate_size": 70,
            "position_embedding_type": "rope",
            "tie_word_embeddings": True,
        }
    },
}
CASES = {
    f"{architecture}-{name}".strip("-"): (architecture, fields)
    for architecture in ARCHITECTURES
    for name, fields in VARIANTS.get(architecture, {"": {}}).items()
}


def write_checkpoint(
    folder, architecture, original_format=True, mxfp4=False, device="cpu", outer=None, **fields
):
    """Returns transformers' model. With `original_format`, tensors have their published names.

    `outer` has the fields beside a `text_config`.
    """
    model_class, fields = getattr(transformers, architecture), copy.deepcopy(TINY | fields)
    if "text_config" in model_class.config_class.sub_configs:
        has_tower = not architecture.startswith("Gemma4Unified")
        tower = QWEN_TOWER if architecture.startswith("Qwen") else TOWER
        fields = {"text_config": fields, "vision_config": dict(tower) if has_tower else None}
        fields |= copy.deepcopy(outer or {})
    torch.manual_seed(0)
    config = model_class.config_class(
        **fields, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.device(device):
        model = model_class(config).eval()
    with torch.no_grad():
        # The default initialisation leaves norms at 1 and biases at 0, which would hide faults.
        for name, tensor in model.state_dict().items():
            spread = 1.5 / tensor.shape[-1] ** 0.5 if tensor.ndim > 1 else 0.2
            neutral = 1.0 if "norm" in name or "scal" in name else 0.0
            if architecture.startswith("Gemma4") and name.endswith("q_norm.weight"):
                neutral = spread = len(tensor) ** -0.5  # its attention has no scale of its own
            if name.endswith("A_log"):  # heads that forget within tokens, and ones that barely do
                neutral = torch.linspace(-5, 0, len(tensor), device=device)
            tensor.normal_(0, spread).add_(neutral)
            if name.endswith(("put_min", "put_max")):  # the bounds of Gemma 4's tower
                tensor.add_(2 if name.endswith("max") else -2)
            tensor.copy_(tensor.bfloat16())  # so that a GPU gets the very same weights
        if outer:  # transformers can't take an image token that has been sampled
            model.get_output_embeddings().weight[config.image_token_id] = 0
    stored_dtype = torch.float32 if device == "cpu" else torch.bfloat16
    for parameter in model.parameters():
        parameter.data = parameter.data.to(stored_dtype)
    model.save_pretrained(folder, save_original_format=original_format)
    if mxfp4:
        quantise_experts(folder, model)
    return model


def quantise_experts(folder, model):
    """Store random MXFP4 experts, and give the model transformers' reading of them."""
    path = folder / "model.safetensors"
    stored = safetensors.torch.load(path.read_bytes())
    for name, weight in model.state_dict().items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = stored.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            low = 124 - inputs.bit_length() // 2
            scales = torch.randint(low, low + 5, blocks.shape[:3], dtype=torch.uint8)
            stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            on_device = blocks.to(weight.device), scales.to(weight.device)
            weight.copy_(convert_moe_packed_tensors(*on_device, dtype=torch.float32))
    safetensors.torch.save_file(stored, path)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config))
