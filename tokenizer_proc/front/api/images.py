"""The forms in which the APIs give an image."""

import re
import urllib.parse

from msgspec import Struct

from ....protocol.errors import RequestError
from ..request import ImagePart

_SCHEME = re.compile(r"[a-zA-Z][\w+.-]{0,30}:")
_MAX_PATH_CHARS = 4096


class ImageUrl(Struct):
    url: str


ImageData = str | ImageUrl


def image_part(given: ImageData | None, kind: str, field: str) -> ImagePart:
    if not (url := given.url if isinstance(given, ImageUrl) else given):
        raise RequestError(f"A part of the type {kind} needs the image's URL.", field)
    return ImagePart(url, kind)


def from_image_data(given: ImageData | list[ImageData] | None) -> list[ImagePart]:
    """SGLang takes a URL, a path or bare base64. That of a JPEG starts like a path."""
    parts = [image_part(each, "image_data", "image_data") for each in _listed(given)]
    for part in parts:
        url = part.url
        if url.startswith("/") and not url.startswith("/9j/") and len(url) < _MAX_PATH_CHARS:
            part.url = "file://" + urllib.parse.quote(url)
        elif not _SCHEME.match(url):
            part.url = "data:;base64," + url
    return parts


def _listed(given: ImageData | list[ImageData] | None) -> list[ImageData]:
    return given if isinstance(given, list) else [given] if given else []
