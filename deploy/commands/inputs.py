"""Reads users' files and numbers, and makes text safe to print on a terminal."""

import argparse
import codecs
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from . import CommandError

Number = TypeVar("Number", int, float)

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def encoding_of(start: bytes) -> str:
    """UTF-8, unless a byte-order mark says otherwise, as in the files of Windows PowerShell."""
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def read_text(path: Path) -> str:
    content = path.read_bytes()
    try:
        return content.decode(encoding_of(content))
    except UnicodeError as error:
        raise CommandError(f"{path} is not UTF-8: {error}") from None


def response_format(schema_file: Path) -> dict[str, Any]:
    try:
        schema = msgspec.json.decode(read_text(schema_file), type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError) as error:
        raise CommandError(f"{schema_file}: {error}") from None
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def positive(kind: type[Number]) -> Callable[[str], Number]:
    def number(text: str) -> Number:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a number above 0")
        return kind(text)

    return number


def printable(text: str) -> str:
    """Escape control characters, so that a model's or a server's text can't drive the terminal."""
    return _CONTROLS.sub(lambda found: ascii(found.group())[1:-1], text)
