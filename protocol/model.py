"""What every process knows about the model. The supervisor reads it from the checkpoint."""

import msgspec


class Llama3Rope(msgspec.Struct, frozen=True):
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    """All that tells the supported architectures apart."""

    num_layers: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    rope_theta: float
    rope_scaling: Llama3Rope | None
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_embeddings: bool

    @property
    def layer_weights(self) -> int:
        """In one layer's matrices."""
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_dim
        return self.hidden_size * (attention + 3 * self.intermediate_size)


class ModelInfo(msgspec.Struct, frozen=True, kw_only=True):
    folder: str  # local, with config.json and the weights
    tokenizer_folder: str  # local; the same, unless --tokenizer names another
    architecture: str  # such as "LlamaForCausalLM"
    model_type: str  # such as "llama"
    shape: ModelConfig = None  # type: ignore[assignment]
    stored_dtype: str
    context: int  # the model's own limit; `max_model_len` is the one in force
    vocab_size: int  # width of the logits
    tokenizer_vocab_size: int  # ids from here up are embedding padding, and never sampled
    eos_ids: tuple[int, ...]  # the main one first
    # From generation_config.json, under the request options' names (max_tokens, top_p, ...).
    generation_defaults: dict[str, float]
    draft: "ModelInfo | None" = None
