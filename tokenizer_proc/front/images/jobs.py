"""What a front and its image processes say to each other."""

import base64
import binascii
import urllib.parse

from msgspec import Struct

from ....protocol.errors import RequestError


class ImageJob(Struct):
    """A job's first frame. The second is the file."""

    salt: str
    is_base64: bool


class ImageOutcome(Struct):
    """An answer's first frame. The second is the patches."""

    problem: str = ""  # the rest of a sentence about the image
    digest: bytes = b""
    tokens: int = 0
    grid: tuple[int, int] = (0, 0)
    shape: tuple[int, ...] = ()


def from_base64(text: bytes) -> bytes:
    """Takes either alphabet, with or without line breaks, padding and a URL's escapes."""
    try:
        return base64.b64decode(urllib.parse.unquote_to_bytes(text) + b"==", b"-_")
    except binascii.Error:
        raise RequestError("is not valid base64.") from None
