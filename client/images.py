"""Turns the images of a call, as bytes or PIL images, into data URLs. It imports no Pillow."""

import base64
import io
from collections.abc import Mapping
from typing import Any

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def with_data_urls(body: dict[str, Any]) -> dict[str, Any]:
    """Looks in `image_data`, and in the messages' parts. The caller's objects stay as they are."""
    changed = {}
    if "image_data" in body:
        changed["image_data"] = _converted(body["image_data"])
    if isinstance(messages := body.get("messages"), list | tuple):
        changed["messages"] = [
            {**each, "content": [*map(_part, each["content"])]} if _has_parts(each) else each
            for each in messages
        ]
    return body | changed


def _has_parts(message: Any) -> bool:
    return isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple)


def _part(part: Any) -> Any:
    if not isinstance(part, Mapping):
        return part
    if part.get("type") == "image_pil":  # as vLLM's offline API has it
        part = {"type": "image", "image": part.get("image_pil")}
    return {**part, **{key: _converted(part[key]) for key in ("image", "image_url") if key in part}}


def _converted(image: Any) -> Any:
    if isinstance(image, list | tuple):
        return [*map(_converted, image)]
    if isinstance(image, Mapping) and "url" in image:
        return {**image, "url": _converted(image["url"])}
    if hasattr(image, "getexif"):  # both formats are lossless, and keep its orientation
        file = io.BytesIO()
        options = {"format": "PNG", "compress_level": 1}
        if image.mode not in _PNG_MODES:
            options = {"format": "TIFF", "compression": "tiff_adobe_deflate"}
        image.save(file, exif=image.getexif(), **options)
        image = file.getvalue()
    if isinstance(image, bytes | bytearray | memoryview):
        return "data:;base64," + base64.b64encode(image).decode()
    return image
