"""The config of an EAGLE-3 head, as the EAGLE repository, SpecForge and speculators publish it."""

from typing import Any, Literal

import msgspec

from ...protocol.errors import StartError
from .config import DecoderConfig, LayerTypes, Size

TORCH_WEIGHTS = "pytorch_model.bin"  # the EAGLE repository's heads have no other


def is_eagle3(fields: dict[str, Any]) -> bool:
    """Whether a config.json is that of a head. Some name the architecture of a whole Llama."""
    return "draft_vocab_size" in fields or "eagle3" in str(fields.get("architectures")).lower()


class _EagleOptions(msgspec.Struct, frozen=True):
    use_aux_hidden_state: bool = True  # otherwise it reads the final hidden state, and has no `fc`
    eagle_aux_hidden_state_layer_ids: tuple[int, ...] | None = None  # the layers' outputs
    use_input_layernorm_in_first_layer: Literal[True] = True
    use_last_layernorm: Literal[True] = True
    use_mtp_layernorm: Literal[False] = False


class Eagle3Config(DecoderConfig, frozen=True, kw_only=True):
    model_type: Literal["llama", "qwen3"] = "llama"  # of its decoder layer
    attention_bias: bool = False
    mlp_bias: bool = False
    layer_types: LayerTypes | None = None
    sliding_window: Size | None = None
    draft_vocab_size: Size | None = None
    target_hidden_size: Size | None = None
    norm_before_fc: bool = False  # one norm over the target's hidden states together
    fc_norm: bool = False  # a norm over each of them
    norm_before_residual: bool = False
    norm_output: bool = False  # the next draft token gets the normed hidden state
    eagle_aux_hidden_state_layer_ids: tuple[int, ...] | None = None  # the layers' inputs
    eagle_config: _EagleOptions | None = None

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> "Eagle3Config":
        """`fields` are those of config.json."""
        if isinstance(layer := fields.get("transformer_layer_config"), dict):  # by speculators
            if (kind := fields.get("speculators_model_type")) != "eagle3":
                raise StartError(f"its speculators_model_type is {kind}, not eagle3")
            fields = {"norm_before_residual": True} | fields | layer
        try:
            config = msgspec.convert(fields | {"tie_word_embeddings": False}, cls)
            config.validate()
        except msgspec.ValidationError as error:
            raise StartError(f"config.json is not that of an EAGLE-3 head: {error}") from None
        return config

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.layer_types == ("sliding_attention",) else None

    def validate(self) -> None:
        if self.num_hidden_layers != 1:
            raise StartError(
                f"an EAGLE-3 head has one layer, and this has {self.num_hidden_layers}"
            )
        super().validate()

    def tapped_layers(self, target: DecoderConfig) -> tuple[int, ...]:
        """The target's layers whose inputs it reads. None of them if it reads the final output."""
        options, count = self.eagle_config or _EagleOptions(), target.num_hidden_layers
        if not options.use_aux_hidden_state:
            return ()
        after = tuple(index + 1 for index in options.eagle_aux_hidden_state_layer_ids or ())
        return self.eagle_aux_hidden_state_layer_ids or after or (2, count // 2, count - 3)

    def check_target(self, target: DecoderConfig) -> None:
        tapped = self.tapped_layers(target)
        expected = {
            "vocab_size": self.vocab_size,
            "hidden_size": (tapped and self.target_hidden_size) or self.hidden_size,
        }
        for name, value in expected.items():
            if value != (actual := getattr(target, name)):
                raise StartError(f"it is for a model with {name} {value}, not {actual}")
        if not all(0 <= index < target.num_hidden_layers for index in tapped):
            raise StartError(
                f"it reads the inputs of layers {list(tapped)}, "
                f"and the model has {target.num_hidden_layers}"
            )
