"""The fields of config.json that all decoders share. Defaults are those of transformers."""

from typing import Annotated, Any, ClassVar

import msgspec

from ...protocol.errors import StartError
from .rope_config import RopeConfig

Size = Annotated[int, msgspec.Meta(ge=1)]

# Fields that matter only through `rope`, `window` or `context`.
_SUMMARISED = (
    *("rope_parameters", "rope_scaling", "original_max_position_embeddings"),
    *("layer_types", "use_sliding_window", "max_window_layers", "max_position_embeddings"),
)


class DecoderConfig(msgspec.Struct, frozen=True, kw_only=True):
    """A model's subclass adds its own fields and defaults, and refuses values it can't honour."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    quantization_config: dict[str, Any] | None = None
    # transformers 5 writes `rope_parameters`. Earlier versions spread it over the other fields.
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_theta: float = 10_000.0
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: Size | None = None

    has_partial_rotary: ClassVar[bool] = False

    @property
    def num_kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> RopeConfig:
        return self.parse_rope(self.rope_scaling or self.rope_parameters or {})

    @property
    def context(self) -> int:
        return self.rope.extended_context(self.max_position_embeddings)

    def window(self, layer: int) -> int | None:
        """The sliding window of a layer's attention: how many tokens each one sees."""
        return None

    def parse_rope(self, stated: dict[str, Any]) -> RopeConfig:
        defaults = {
            "rope_type": stated.get("type", "default"),
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor,
            "original_max_position_embeddings": self.max_position_embeddings,
        }
        fields = {name: value for part in (defaults, stated) for name, value in _given(part)}
        if self.original_max_position_embeddings:
            fields["original_max_position_embeddings"] = self.original_max_position_embeddings
        if fields["rope_type"] in ("yarn", "longrope"):
            ratio = self.max_position_embeddings / fields["original_max_position_embeddings"]
            fields.setdefault("factor", ratio)
        return msgspec.convert(fields, RopeConfig)

    def validate(self) -> None:
        if self.quantization_config:
            method = self.quantization_config.get("quant_method", "unnamed")
            raise StartError(f"quantisation ({method}) is not supported; use unquantised weights")
        if self.hidden_act != "silu":
            raise StartError(f"activation {self.hidden_act} is not supported; silu is")
        if self.num_attention_heads % self.num_kv_heads:
            raise StartError("num_key_value_heads must divide num_attention_heads")
        if self.rope.partial_rotary_factor != 1 and not self.has_partial_rotary:
            raise StartError("partial_rotary_factor is not supported for this architecture")
        self.rope.validate(self.head_size)

    def check_serving(self, max_model_len: int | None, tensor_parallel_size: int) -> None:
        """Refuse flags that don't suit the model."""
        if (max_model_len or 0) > self.context:
            raise StartError(
                f"--max-model-len {max_model_len} is over the model's context of {self.context}"
            )
        window = min(filter(None, map(self.window, range(self.num_hidden_layers))), default=None)
        if window and window < (max_model_len or self.context):
            raise StartError(
                f"a sliding window ({window} tokens) below the context is not supported; "
                f"serve with --max-model-len {window}"
            )
        # Each rank gets equally many heads. KV heads are divided too, or else replicated.
        heads, kv_heads = self.num_attention_heads, self.num_kv_heads
        fitting = [
            n for n in range(1, heads + 1) if heads % n == 0 and 0 in (kv_heads % n, n % kv_heads)
        ]
        if tensor_parallel_size not in fitting:
            raise StartError(
                f"--tensor-parallel-size {tensor_parallel_size} doesn't fit {heads} heads and "
                f"{kv_heads} KV heads; these do: {', '.join(map(str, fitting))}"
            )

    def summary(self) -> dict[str, Any]:
        """What shapes the forward pass, however it was spelled. Weight updates must keep it."""
        layers = range(self.num_hidden_layers)
        fields = msgspec.structs.asdict(self)
        for name in _SUMMARISED:
            fields.pop(name, None)
        rope = msgspec.structs.asdict(self.rope)
        if self.rope.rope_type in ("default", "linear"):
            del rope["original_max_position_embeddings"]
        resolved = {"num_key_value_heads": self.num_kv_heads, "head_dim": self.head_size}
        return fields | rope | resolved | {"sliding_window": [*map(self.window, layers)]}

    def check_per_layer(self, *names: str) -> None:
        """Refuse lists that don't have an entry for each layer."""
        for name in names:
            if (entries := getattr(self, name)) and len(entries) < self.num_hidden_layers:
                raise StartError(f"{name} has fewer entries than num_hidden_layers")


def _given(fields: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in fields.items() if value is not None]
