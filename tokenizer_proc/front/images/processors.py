"""Resizes a picture with transformers' own processor. Only image processes import this."""

import hashlib
import pkgutil
from typing import Any

import numpy as np
from PIL import Image

from ....protocol.errors import RequestError
from ....protocol.vision import Pixels, VisionSpec

Patches = tuple[np.ndarray, tuple[int, int], int]  # as in `Pixels`: patches, grid and tokens

# By their modules, since some of the package's own names for them demand torchvision.
_PROCESSORS = {
    "idefics3": "idefics3.image_processing_pil_idefics3:Idefics3ImageProcessorPil",
    "qwen": "qwen2_vl.image_processing_pil_qwen2_vl:Qwen2VLImageProcessorPil",
    "gemma3": "gemma3.image_processing_pil_gemma3:Gemma3ImageProcessorPil",
    "gemma4": "gemma4.image_processing_pil_gemma4:Gemma4ImageProcessorPil",
}


class ImageProcessor:
    def __init__(self, spec: VisionSpec) -> None:
        self._spec = spec
        options = spec.processor | {"do_rescale": False, "do_normalize": False}
        kind = pkgutil.resolve_name(f"transformers.models.{_PROCESSORS[spec.family]}")
        self._processor: Any = kind(**options)
        self._cut = {"idefics3": self._idefics3, "qwen": self._qwen, "gemma4": self._gemma4}.get(
            spec.family, self._gemma3
        )

    def __call__(self, picture: Image.Image, salt: str) -> Pixels:
        try:
            patches, grid, tokens = self._cut(picture)
        except ValueError as error:
            raise RequestError(f"has a size that this model can't take: {error!s:.200}") from None
        if tokens > self._spec.max_tokens:  # a sliver, which rounding has widened
            raise RequestError(f"needs {tokens} tokens, and one may have {self._spec.max_tokens}.")
        patches = np.ascontiguousarray(patches, np.uint8)
        digest = hashlib.sha256(repr((salt, grid, patches.shape)).encode())
        digest.update(patches.data)
        return Pixels(digest.digest(), tokens, grid, patches)

    def _idefics3(self, picture: Image.Image) -> Patches:
        found = self._processor([[picture]], do_pad=False, return_row_col_info=True)
        grid = int(found["rows"][0][0]), int(found["cols"][0][0])
        return self._tiles(np.stack(found["pixel_values"][0]), grid)

    def _gemma3(self, picture: Image.Image) -> Patches:
        return self._tiles(np.stack(self._processor([picture])["pixel_values"]), (0, 0))

    def _tiles(self, tiles: np.ndarray, grid: tuple[int, int]) -> Patches:
        size = self._spec.patch_size
        side = tiles.shape[-1] // size
        cells = tiles[..., : side * size, : side * size].reshape(-1, 3, side, size, side, size)
        patches = cells.transpose(0, 2, 4, 1, 3, 5).reshape(-1, 3, size**2)
        return patches, grid, len(tiles) * self._spec.tile_tokens

    def _qwen(self, picture: Image.Image) -> Patches:
        found = self._processor([picture], temporal_patch_size=1)  # the device repeats the frame
        rows, columns = (
            int(n) // self._processor.merge_size for n in found["image_grid_thw"][0][1:]
        )
        patches = found["pixel_values"]
        return patches.reshape(len(patches), 3, -1), (rows, columns), rows * columns

    def _gemma4(self, picture: Image.Image) -> Patches:
        found, side = self._processor([picture]), self._processor.pooling_kernel_size
        columns, rows = (int(last + 1) // side for last in found["image_position_ids"][0].max(0))
        patches = found["pixel_values"][0][: rows * columns * side**2]  # without its padding
        patches = patches.reshape(len(patches), -1, 3).transpose(0, 2, 1)
        return patches, (rows, columns), rows * columns
