"""What processes other than the workers know about the model. None of it names an architecture."""

from typing import Any

import msgspec


class ModelInfo(msgspec.Struct, frozen=True, kw_only=True):
    """What the supervisor reads from the checkpoint, before any process starts."""

    folder: str  # local, with config.json and the weights
    tokenizer_folder: str  # local; the same, unless --tokenizer names another
    config: dict[str, Any] = {}  # config.json with --hf-overrides applied, for the model registry
    architecture: str  # such as "LlamaForCausalLM"
    model_type: str  # such as "llama"
    stored_dtype: str
    context: int  # the model's own limit; `max_model_len` is the one in force
    vocab_size: int  # width of the logits
    tokenizer_vocab_size: int  # ids from here up are embedding padding, and never sampled
    eos_ids: tuple[int, ...]  # the main one first
    # From generation_config.json, under the request options' names (max_tokens, top_p, ...).
    generation_defaults: dict[str, float]
    draft: "ModelInfo | None" = None


class ModelSpec(msgspec.Struct, frozen=True, kw_only=True):
    """What scheduling needs to know. A worker derives it from the layers that it has built."""

    flops_per_token: int = 0  # of one rank's GEMMs
    flops_per_pair: int = 0  # of its attention, for a token and one that it attends to
    # LongRoPE: a longer sequence has other rotary frequencies at all its positions, so a request
    # that grows past this length is prefilled again.
    rope_switch_length: int | None = None
