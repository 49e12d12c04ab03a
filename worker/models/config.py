"""The fields of config.json that all decoders share. Defaults are those of transformers."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from ...protocol.errors import StartError
from ...protocol.settings import Settings
from ..quantization.schemes import Scheme, parse_scheme
from .rope_config import RopeConfig

Size = Annotated[int, msgspec.Meta(ge=1)]
LayerTypes = tuple[Literal["full_attention", "sliding_attention"], ...]

_ACTIVATIONS = ("silu", "gelu_pytorch_tanh")
# Fields that matter only through the values that `summary` gives in their place.
_SUMMARISED = (
    *("num_key_value_heads", "head_dim", "global_head_dim", "num_global_key_value_heads"),
    *("per_layer_config", "rope_parameters", "rope_scaling", "rope_theta", "rope_local_base_freq"),
    *("partial_rotary_factor", "rotary_dim", "original_max_position_embeddings"),
    *("sliding_window", "sliding_window_pattern", "use_sliding_window", "max_window_layers"),
    *("layer_types", "max_position_embeddings", "num_experts", "num_local_experts"),
    *("text_model_type", "num_nextn_predict_layers", "mtp_num_hidden_layers"),
)
_OUTER_FIELDS = (
    "architectures",
    "model_type",
    "dtype",
    "torch_dtype",
    "eos_token_id",
    "quantization_config",
)


def text_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint with a vision tower nests its decoder's fields. This gives them flat."""
    if not isinstance(text := fields.get("text_config"), dict):
        return fields
    outer = {name: value for name, value in _given(fields) if name in _OUTER_FIELDS}
    untied = {"tie_word_embeddings": False} if fields.get("tie_word_embeddings") is False else {}
    nesting = {"outer_tie_word_embeddings": not untied, "text_model_type": text.get("model_type")}
    return text | outer | untied | nesting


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
    suppress_tokens: tuple[int, ...] | None = None  # never drawn; from generation_config.json
    # transformers 5 writes `rope_parameters`. Earlier versions spread it over the other fields.
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_theta: float = 10_000.0
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: Size | None = None

    has_partial_rotary: ClassVar[bool] = False
    overflows_float16: ClassVar[bool] = False
    may_transpose_experts: ClassVar[bool] = False  # stacked ones may be stored as [inputs, outputs]
    norm_offset: ClassVar[float] = 0.0  # added to the weights of RMS norms

    def num_kv_heads(self, layer: int) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    def head_size(self, layer: int) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def activation(self) -> str:
        return self.hidden_act

    @property
    def expert_count(self) -> int:
        return 0

    @property
    def mtp_layers(self) -> int:
        """Layers for multi-token prediction, which the checkpoint has beside the model's own."""
        return 0

    @property
    def logit_soft_cap(self) -> float | None:
        return None

    @property
    def head_may_be_tied(self) -> bool:
        """Without `tie_word_embeddings`: whether the embedding stands in for a missing LM head."""
        return False

    @property
    def rope(self) -> RopeConfig:
        return self.parse_rope(self.rope_scaling or self.rope_parameters or {})

    @property
    def context(self) -> int:
        return self.rope.extended_context(self.max_position_embeddings)

    @property
    def scheme(self) -> Scheme | None:
        return parse_scheme(self.quantization_config) if self.quantization_config else None

    def layer_rope(self, layer: int) -> RopeConfig:
        return self.rope

    def window(self, layer: int) -> int | None:
        """The sliding window of a layer's attention: how many tokens each one sees."""
        return None

    def is_recurrent(self, layer: int) -> bool:
        return False

    def is_bidirectional_in_images(self, layer: int) -> bool:
        """Whether an image's tokens all see each other in this layer."""
        return False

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
        _ = self.scheme  # refuses an unknown one
        if self.activation not in _ACTIVATIONS:
            raise StartError(
                f"activation {self.activation} is not supported; {' and '.join(_ACTIVATIONS)} are"
            )
        if not all(0 <= token_id < self.vocab_size for token_id in self.suppress_tokens or ()):
            raise StartError(f"suppress_tokens must be from 0 to {self.vocab_size - 1}")
        for layer in range(self.num_hidden_layers):
            if self.num_attention_heads % self.num_kv_heads(layer):
                raise StartError("num_key_value_heads must divide num_attention_heads")
            if self.head_size(layer) > 512:
                raise StartError("heads of over 512 dimensions are not supported")
            if self.layer_rope(layer).partial_rotary_factor != 1 and not self.has_partial_rotary:
                raise StartError("partial_rotary_factor is not supported for this architecture")
            self.layer_rope(layer).validate(self.head_size(layer))

    def check_serving(self, settings: Settings) -> None:
        """Refuse flags that don't suit the model."""
        length, ranks = settings.max_model_len or 0, settings.tensor_parallel_size
        if length > self.context:
            raise StartError(
                f"--max-model-len {length} is over the model's context of {self.context}"
            )
        if self.overflows_float16 and settings.dtype in ("float16", "half"):
            raise StartError("this model's activations overflow --dtype float16; use bfloat16")
        # Each rank gets equally many heads. KV heads are divided too, or else replicated.
        heads = self.num_attention_heads
        kv_heads = sorted(set(map(self.num_kv_heads, range(self.num_hidden_layers))))
        fitting = [
            n
            for n in range(1, heads + 1)
            if heads % n == 0 and all(0 in (count % n, n % count) for count in kv_heads)
        ]
        if ranks not in fitting:
            raise StartError(
                f"--tensor-parallel-size {ranks} doesn't fit {heads} heads and "
                f"{' or '.join(map(str, kv_heads))} KV heads; "
                f"these do: {', '.join(map(str, fitting))}"
            )
        if settings.quantization:
            self._check_quantization(settings.quantization)
        if settings.enable_return_routed_experts and not self.expert_count:
            raise StartError("--enable-return-routed-experts needs a model with experts")
        if settings.enable_expert_parallel and self.expert_count < ranks:
            raise StartError(
                f"--enable-expert-parallel needs an expert for each of {ranks} ranks, "
                f"and the model has {self.expert_count}"
            )

    def _check_quantization(self, asked: str) -> None:
        """The flag converts a 16-bit checkpoint to FP8. Of any other, it can only name the kind."""
        stored = (self.quantization_config or {}).get("quant_method")
        same = stored and asked.lower().startswith(str(stored).lower())  # such as "awq_marlin"
        if asked == "fp8" and (scheme := self.scheme):
            same = scheme.default.kind == "fp8"
        if stored and not same:
            raise StartError(f"--quantization {asked}: the checkpoint is quantised with {stored}")
        if not stored and asked != "fp8":
            raise StartError(f"--quantization {asked}: 16-bit weights can only be converted to fp8")

    def summary(self) -> dict[str, Any]:
        """What shapes the forward pass, however it was spelled. Weight updates must keep it."""
        fields = msgspec.structs.asdict(self)
        for name in _SUMMARISED:
            fields.pop(name, None)
        by_layer: dict[str, Callable[[int], object]] = {
            "num_key_value_heads": self.num_kv_heads,
            "head_dim": self.head_size,
            "sliding_window": self.window,
            "rope_parameters": lambda layer: self.layer_rope(layer).essentials(),
        }
        layers = range(self.num_hidden_layers)
        scheme = self.scheme and self.scheme._replace(ignored=())  # the loader checks each matrix
        return (
            fields
            | {"num_experts": self.expert_count, "quantization_config": scheme}
            | {name: [*map(value, layers)] for name, value in by_layer.items()}
        )

    def check_experts(self, top_k: int) -> None:
        if top_k > self.expert_count > 0:
            raise StartError(f"a token can't choose {top_k} of {self.expert_count} experts")

    def check_per_layer(self, *names: str) -> None:
        """Refuse lists that don't have an entry for each layer."""
        for name in names:
            if (entries := getattr(self, name)) and len(entries) < self.num_hidden_layers:
                raise StartError(f"{name} has fewer entries than num_hidden_layers")


def _given(fields: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in fields.items() if value is not None]
