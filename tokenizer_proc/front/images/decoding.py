"""Turns an image file into the picture that a viewer would show. Only image processes import it."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ....protocol.errors import RequestError

MAX_PIXELS = 100_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")

Image.MAX_IMAGE_PIXELS = None  # the check below names the size


def decode(data: bytes) -> Image.Image:
    """Return the first frame, upright and in RGB, with any transparency on white."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            size = f"{image.width} by {image.height}"
            raise RequestError(f"has {size} pixels, and the limit is {MAX_PIXELS} in all.")
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return _on_white(_in_8_bits(image))
    except UnidentifiedImageError:
        raise RequestError(f"is not a file of these formats: {', '.join(FORMATS)}.") from None
    except RequestError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        raise RequestError(f"is a broken file: {error!s:.200}") from None


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip 16-bit grey to white."""
    if image.mode == "F":
        raise RequestError("has floating-point pixels, whose range is unknown.")
    if not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    grey = (values.clip(0, 65535) >> 8).astype(np.uint8)
    if (transparent := image.info.get("transparency")) is not None:
        grey[values == transparent] = 255
    return Image.fromarray(grey)


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
