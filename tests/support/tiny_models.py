"""Models for tests: SmolLM2, and tiny random ones that borrow its tokenizer."""

import functools
import os
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 49152
EOS = 2

VARIANTS = {
    "llama": (
        "LlamaConfig",
        {
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 500.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            },
            "attention_bias": True,
            "mlp_bias": True,
        },
    ),
    "qwen3": ("Qwen3Config", {"head_dim": 32, "vocab_size": VOCAB + 64}),  # padded embedding
}


@functools.cache
def smollm2_folder():
    if prepared := os.environ.get("STRETTO_TEST_SMOLLM2"):  # for hosts without a network
        return Path(prepared)
    return Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"]))


def write_tiny_model(folder, variant="llama", max_shard_size="1GB", **overrides):
    import torch
    import transformers

    class_name, extras = VARIANTS[variant]
    fields = {
        "vocab_size": VOCAB,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 8192,
        "bos_token_id": 1,
        "eos_token_id": EOS,
    }
    torch.manual_seed(0)
    config = getattr(transformers, class_name)(**fields | extras | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        # The default initialisation leaves norms at 1 and biases at 0, which would hide faults.
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.2)
        model.get_output_embeddings().weight[VOCAB:] = 0
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return add_tokenizer(folder)


def write_with_tokenizer(folder, case, **overrides):
    """One of `architectures.CASES`, fit for a server."""
    from architectures import CASES, write_checkpoint

    architecture, fields = CASES[case]
    fields = fields | {"vocab_size": VOCAB, "max_position_embeddings": 8192} | overrides
    write_checkpoint(Path(folder), architecture, **fields)
    return add_tokenizer(folder)


def add_tokenizer(folder):
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copy(smollm2_folder() / name, folder)
    return Path(folder)
