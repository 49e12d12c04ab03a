"""How images are described between processes: by the model, in a prompt, and as pixels."""

from typing import Any, Literal

import msgspec
import numpy as np

ImageFamily = Literal["idefics3", "qwen", "gemma3", "gemma4"]


class VisionSpec(msgspec.Struct, frozen=True, kw_only=True):
    """What the supervisor reads from a checkpoint whose vision tower is served."""

    family: ImageFamily  # chooses the image processor, and the tokens around an image
    config: dict[str, Any]  # config.json without its `text_config`
    processor: dict[str, Any]  # the arguments of transformers' image processor
    image_token_id: int  # an image's features take the place of these tokens
    delimiter_ids: tuple[int, ...] = ()  # the tokens that start and end an image
    max_tokens: int  # of one image
    patch_size: int  # in pixels
    tile_tokens: int = 0  # of each tile, if images are cut into tiles
    bidirectional: bool = False  # an image's tokens see each other, so no chunk ends inside one

    @property
    def placeholder_id(self) -> int:
        """The token that a chat template writes for an image."""
        return self.delimiter_ids[0] if self.family == "gemma3" else self.image_token_id


class ImageSpan(msgspec.Struct, frozen=True, array_like=True):
    """An image in a prompt, from its first image token to its last. Text may lie between tiles."""

    digest: bytes
    start: int
    end: int
    tokens: int  # the image tokens in it
    grid: tuple[int, int]


class Pixels(msgspec.Struct, frozen=True):
    """A decoded and resized image. The device normalises it, so that it travels as bytes."""

    digest: bytes  # SHA-256 of all that follows, and of the request's `cache_salt`
    tokens: int
    grid: tuple[int, int]  # rows and columns of tokens; for Idefics3 of tiles, or zeros if uncut
    patches: np.ndarray  # uint8 [patches, 3, pixels in a patch]


class EncoderWork(msgspec.Struct, frozen=True):
    """What a step changes in the encoder cache, before its forward pass."""

    evicted: list[bytes]  # digests
    images: list[Pixels]
