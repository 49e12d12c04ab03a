"""Each family's fields of config.json and of its image processor. Defaults are transformers'.

This file imports no torch, since the supervisor reads it.
"""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from ...protocol.errors import StartError
from ...protocol.vision import ImageFamily, VisionSpec
from ..models.config import Size

Json = dict[str, Any]
Gelu = Literal["gelu_pytorch_tanh"]

_HALVES = {"do_normalize": True, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}


class MultimodalConfig(Struct, frozen=True, kw_only=True):
    """The fields beside `text_config`."""

    vision_config: Any

    family: ClassVar[ImageFamily]
    tower: ClassVar[str]  # its module and class
    weight_renames: ClassVar[dict[str, str]] = {}
    processor_defaults: ClassVar[Json]
    processor_options: ClassVar[tuple[str, ...]] = ()  # those that `--mm-processor-kwargs` may set

    def describe(self, processor: Json, text: Json) -> Json:
        """The family's own fields of the `VisionSpec`. `text` has the decoder's fields."""
        raise NotImplementedError

    def merged(self, processor: Json, options: Json) -> Json:
        return processor | options


class SiglipConfig(Struct, frozen=True, kw_only=True):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 12
    num_attention_heads: Size = 12
    num_channels: Literal[3] = 3
    image_size: Size = 224
    patch_size: Size = 16
    hidden_act: Gelu = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6

    @property
    def side(self) -> int:
        return self.image_size // self.patch_size


class Idefics3TowerConfig(SiglipConfig, frozen=True, kw_only=True):
    hidden_size: Size = 1152
    num_attention_heads: Size = 16
    patch_size: Size = 32


class Idefics3Vision(MultimodalConfig, frozen=True, kw_only=True):
    vision_config: Idefics3TowerConfig
    image_token_id: int = 128_257
    scale_factor: Size = 2

    family: ClassVar[ImageFamily] = "idefics3"
    tower: ClassVar[str] = "siglip:Idefics3Tower"
    processor_defaults: ClassVar[Json] = _HALVES | {
        "size": {"longest_edge": 4 * 364},
        "max_image_size": {"longest_edge": 364},
        "do_image_splitting": True,
    }
    processor_options: ClassVar[tuple[str, ...]] = ("size", "do_image_splitting")

    def describe(self, processor: Json, text: Json) -> Json:
        tower = self.vision_config
        if processor["max_image_size"]["longest_edge"] != tower.image_size:
            raise StartError("the image processor's max_image_size must be the tower's image_size")
        side = -(-_size(processor["size"]["longest_edge"]) // tower.image_size)
        tiles = side**2 + 1 if side > 1 and processor["do_image_splitting"] else 1
        tokens = (tower.side // self.scale_factor) ** 2
        found = {"max_tokens": tiles * tokens, "tile_tokens": tokens}
        return found | {"image_token_id": self.image_token_id}


class Gemma3Vision(MultimodalConfig, frozen=True, kw_only=True):
    vision_config: SiglipConfig
    mm_tokens_per_image: Size = 256
    boi_token_index: int = 255_999
    eoi_token_index: int = 256_000
    image_token_index: int = 262_144

    family: ClassVar[ImageFamily] = "gemma3"
    tower: ClassVar[str] = "siglip:Gemma3Tower"
    weight_renames: ClassVar[dict[str, str]] = {
        "^model.vision_tower.": "vision_tower.",
        "^model.multi_modal_projector.": "multi_modal_projector.",
        "vision_tower.vision_model.": "vision_tower.",
    }
    processor_defaults: ClassVar[Json] = _HALVES | {"size": {"height": 224, "width": 224}}

    def describe(self, processor: Json, text: Json) -> Json:
        if {*map(processor["size"].get, ("height", "width"))} != {self.vision_config.image_size}:
            raise StartError("the image processor's size must be the tower's image_size")
        if processor.get("do_pan_and_scan"):
            raise StartError("the image processor's do_pan_and_scan is not supported")
        return {
            "image_token_id": self.image_token_index,
            "delimiter_ids": (self.boi_token_index, self.eoi_token_index),
            "max_tokens": self.mm_tokens_per_image,
            "tile_tokens": self.mm_tokens_per_image,
            "bidirectional": True,
        }


class AxialRope(Struct, frozen=True):
    rope_theta: float


class QwenTowerConfig(Struct, frozen=True, kw_only=True):
    depth: Size = 27
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    num_heads: Size = 16
    hidden_act: Gelu = "gelu_pytorch_tanh"
    in_channels: Literal[3] = 3
    patch_size: Size = 16
    spatial_merge_size: Size = 2
    temporal_patch_size: Size = 2
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)
    rope_parameters: AxialRope | None = None


class Qwen3Vision(MultimodalConfig, frozen=True, kw_only=True):
    vision_config: QwenTowerConfig
    image_token_id: int = 151_655
    vision_start_token_id: int = 151_652
    vision_end_token_id: int = 151_653

    family: ClassVar[ImageFamily] = "qwen"
    tower: ClassVar[str] = "qwen:QwenTower"
    weight_renames: ClassVar[dict[str, str]] = {"^visual.": "model.visual."}
    processor_defaults: ClassVar[Json] = {
        "do_normalize": True,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
        "size": {"shortest_edge": 56**2, "longest_edge": 1280 * 28**2},
    }
    processor_options: ClassVar[tuple[str, ...]] = ("min_pixels", "max_pixels", "size")
    default_mrope_section: ClassVar[tuple[int, ...]] = (24, 20, 20)

    @property
    def deepstack_layers(self) -> tuple[int, ...]:
        """The tower's layers whose features are added after the decoder's first layers."""
        return self.vision_config.deepstack_visual_indexes

    def merged(self, processor: Json, options: Json) -> Json:
        """`min_pixels` and `max_pixels` are other names for the two bounds in `size`."""
        options = dict(options)
        size = processor["size"] | options.pop("size", {})
        for bound, name in (("shortest_edge", "min_pixels"), ("longest_edge", "max_pixels")):
            stated = size.pop(name, size[bound])
            size[bound] = options.pop(name, stated)
        return processor | options | {"size": size}

    def describe(self, processor: Json, text: Json) -> Json:
        tower, size = self.vision_config, processor["size"]
        processor |= {"patch_size": tower.patch_size, "merge_size": tower.spatial_merge_size}
        most = _size(size["longest_edge"])
        size["shortest_edge"] = min(_size(size["shortest_edge"]), most)
        if len(self.deepstack_layers) >= text.get("num_hidden_layers", 0) > 0:
            raise StartError("deepstack_visual_indexes must be fewer than the decoder's layers")
        return {
            "image_token_id": self.image_token_id,
            "delimiter_ids": (self.vision_start_token_id, self.vision_end_token_id),
            "max_tokens": max(most // (tower.patch_size * tower.spatial_merge_size) ** 2, 1),
        }


class Qwen3_5Vision(Qwen3Vision, frozen=True, kw_only=True):
    image_token_id: int = 248_056
    vision_start_token_id: int = 248_053
    vision_end_token_id: int = 248_054

    default_mrope_section: ClassVar[tuple[int, ...]] = (11, 11, 10)

    @property
    def deepstack_layers(self) -> tuple[int, ...]:
        return ()


class Gemma4PatchConfig(Struct, frozen=True, kw_only=True):
    patch_size: Size = 16
    pooling_kernel_size: Size = 3
    rms_norm_eps: float = 1e-6


class Gemma4TowerConfig(Gemma4PatchConfig, frozen=True, kw_only=True):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 16
    num_attention_heads: Size = 12
    num_key_value_heads: Size = 12
    head_dim: Annotated[int, Meta(ge=4, multiple_of=4)] = 64
    hidden_activation: Gelu = "gelu_pytorch_tanh"
    position_embedding_size: Size = 10_240
    use_clipped_linears: bool = False
    standardize: bool = False
    rope_parameters: AxialRope | None = None


class Gemma4EmbedderConfig(Gemma4PatchConfig, frozen=True, kw_only=True):
    mm_embed_dim: Size = 3840
    mm_posemb_size: Size = 1120


class Gemma4Images(MultimodalConfig, frozen=True, kw_only=True):
    vision_config: Gemma4PatchConfig
    boi_token_id: int = 255_999
    eoi_token_id: int = 258_882
    image_token_id: int = 258_880

    family: ClassVar[ImageFamily] = "gemma4"
    processor_defaults: ClassVar[Json] = {"do_normalize": False, "max_soft_tokens": 280}
    processor_options: ClassVar[tuple[str, ...]] = ("max_soft_tokens",)

    def describe(self, processor: Json, text: Json) -> Json:
        tower = self.vision_config
        processor |= {name: getattr(tower, name) for name in ("patch_size", "pooling_kernel_size")}
        if processor["max_soft_tokens"] not in (70, 140, 280, 560, 1120):
            raise StartError("max_soft_tokens must be 70, 140, 280, 560 or 1120")
        return {
            "image_token_id": self.image_token_id,
            "delimiter_ids": (self.boi_token_id, self.eoi_token_id),
            "max_tokens": processor["max_soft_tokens"],
            "bidirectional": text.get("use_bidirectional_attention") == "vision",
        }


class Gemma4Vision(Gemma4Images, frozen=True, kw_only=True):
    vision_config: Gemma4TowerConfig

    tower: ClassVar[str] = "gemma4:Gemma4Tower"


class Gemma4UnifiedVision(Gemma4Images, frozen=True, kw_only=True):
    vision_config: Gemma4EmbedderConfig

    tower: ClassVar[str] = "gemma4:Gemma4PatchEmbedder"
    weight_renames: ClassVar[dict[str, str]] = {
        "embed_vision.multimodal_embedder.": "embed_vision.",
        "model.vision_embedder.": "model.embed_vision.",
    }

    def describe(self, processor: Json, text: Json) -> Json:
        fields = super().describe(processor, text)
        # Only here does transformers let an image's tokens see each other beyond the window.
        if fields["bidirectional"] and fields["max_tokens"] > text.get("sliding_window", 1024):
            raise StartError("max_soft_tokens must be within this model's sliding_window")
        return fields


VISION_CONFIGS: dict[str, type[MultimodalConfig]] = {
    "Gemma3ForConditionalGeneration": Gemma3Vision,
    "Gemma4ForConditionalGeneration": Gemma4Vision,
    "Gemma4UnifiedForConditionalGeneration": Gemma4UnifiedVision,
    "Idefics3ForConditionalGeneration": Idefics3Vision,
    "Qwen3VLForConditionalGeneration": Qwen3Vision,
    "Qwen3VLMoeForConditionalGeneration": Qwen3Vision,
    "Qwen3_5ForConditionalGeneration": Qwen3_5Vision,
    "Qwen3_5MoeForConditionalGeneration": Qwen3_5Vision,
}


def vision_config(architecture: str, spec: VisionSpec) -> MultimodalConfig:
    return msgspec.convert(spec.config, VISION_CONFIGS[architecture])


def _size(value: Any) -> int:
    size: int = msgspec.convert(value, Size)
    return size
