"""The bytes that a token stands for. Grammars and the detokenizer must agree on them."""

import re
from collections.abc import Callable
from typing import Any

from .errors import StartError

# Byte-level BPE writes printable bytes as themselves, and the others as letters from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_STRIP_FIRST_SPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}


class TokenBytes:
    def __init__(self, decoder: dict[str, Any] | None) -> None:
        """`decoder` is that entry of tokenizer.json."""
        steps = decoder.get("decoders", [decoder]) if decoder else []
        self.kinds: list[str] = [step["type"] for step in steps]
        self.of_piece = _piece_reader(steps)
        # SentencePiece encodes a text with a leading space, and decodes it without.
        self.drops_first_space = (
            self.kinds[-1] in ("Strip", "Metaspace") and steps[-1].get("prepend_scheme") != "never"
        )

    def of_added(self, content: str) -> bytes:
        """An added token's bytes. One that ByteLevel would garble, like "café", is taken as is."""
        piece = self.of_piece(content)
        garbled = self.kinds == ["ByteLevel"] and "\ufffd" in piece.decode(errors="replace")
        return content.encode() if garbled else piece


def _piece_reader(steps: list[dict[str, Any]]) -> Callable[[str], bytes]:
    match steps:
        case [{"type": "ByteLevel"}]:
            return _read_byte_level
        case [{"type": "Metaspace", "replacement": space}]:
            return lambda token: token.replace(space, " ").encode()
        case [
            {"type": "Replace", "pattern": {"String": space}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            *rest,
        ] if rest in ([], [_STRIP_FIRST_SPACE]):
            return lambda token: _read_byte_fallback(token.replace(space, " "))
    names = " + ".join(step["type"] for step in steps) or "none"
    raise StartError(
        f"The tokenizer's decoder ({names}) is not supported: only those of byte-level BPE and "
        "SentencePiece are. Pass --skip-tokenizer-init to work with token ids only."
    )


def _read_byte_level(token: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF_LETTER.__getitem__, token))
    except KeyError:  # an added token, written as plain text
        return token.encode()


def _read_byte_fallback(token: str) -> bytes:
    byte = _FALLBACK_BYTE.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.encode()
