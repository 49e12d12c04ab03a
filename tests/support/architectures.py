"""A tiny random checkpoint of any architecture, written by transformers."""

import copy

import torch
import transformers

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
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.263,
    "logits_scaling": 0.7,
}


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
    "MistralForCausalLM": {"": {"sliding_window": None}},
    "Qwen2ForCausalLM": {"": {"tie_word_embeddings": True}},
    "Qwen3ForCausalLM": {
        "yarn": rope("yarn", factor=4.0, original_max_position_embeddings=40) | {"head_dim": 80}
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


def write_checkpoint(folder, architecture, **fields):
    """Returns transformers' model."""
    model_class = getattr(transformers, architecture)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**copy.deepcopy(TINY | fields))).eval()
    with torch.no_grad():
        # The default initialisation leaves norms at 1 and biases at 0, which would hide faults.
        for name, parameter in model.named_parameters():
            spread = 1.5 / parameter.shape[-1] ** 0.5 if parameter.ndim > 1 else 0.2
            parameter.normal_(1.0 if "norm" in name else 0.0, spread)
            parameter.copy_(parameter.bfloat16())  # so that a GPU gets the very same weights
    model.save_pretrained(folder)
    return model
