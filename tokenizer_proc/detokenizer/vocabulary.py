"""Every token's true bytes, and the way from bytes to text."""

import codecs
import functools
import json
import re
from collections.abc import Callable
from typing import Any

import msgspec
from tokenizers import Tokenizer

from ...protocol.errors import StartError

# Byte-level BPE writes printable bytes as themselves, and the others as letters from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_STRIP_FIRST_SPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}

# Byte fallback shows one U+FFFD for each stray byte, not one for each broken character.
_EACH_BYTE = "stretto.each_byte"
codecs.register_error(_EACH_BYTE, lambda error: ("\ufffd", error.start + 1))


class Utf8:
    """Decodes bytes as they come, and keeps an unfinished character for later."""

    def __init__(self, errors: str) -> None:
        self._errors = errors
        self.unfinished = b""

    def decode(self, data: bytes, final: bool = False) -> str:
        data = self.unfinished + data
        text, used = codecs.utf_8_decode(data, self._errors, final)
        self.unfinished = data[used:]
        return text


class Vocabulary:
    """Token ids index its lists. Embedding padding has no bytes."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer = tokenizer
        steps = _decoder_steps(tokenizer)
        kinds = [step["type"] for step in steps]
        to_bytes = _piece_reader(steps)
        self.pieces = [to_bytes(tokenizer.id_to_token(i) or "") for i in range(size)]
        added = tokenizer.get_added_tokens_decoder()
        for i, token in added.items():
            # The byte-level decoder garbles an added "café". A grammar takes it as written.
            if kinds == ["ByteLevel"] and i < size and "\ufffd" in tokenizer.decode([i], False):
                self.pieces[i] = token.content.encode()
        self.errors = _EACH_BYTE if "ByteFallback" in kinds else "replace"
        self.texts = [piece.decode(errors=self.errors) for piece in self.pieces]
        self.trims_first_token = kinds[-1] in ("Strip", "Metaspace")
        self.special_ids = frozenset(i for i, token in added.items() if token.special and i < size)
        self.added_start: list[int] = tokenizer.encode("").ids[:1]  # BOS, if prompts are given one
        # Each of these is worked out once.
        self.without = functools.cache(self._without)
        self.special_ids_outside = functools.cache(self._special_ids_outside)
        self.exact_text = functools.cache(self._exact_text)
        self.json_bytes = functools.cache(self._json_bytes)

    def trim_first(self, token_ids: list[int], pieces: list[bytes]) -> None:
        """SentencePiece puts a space before a text, and takes it off again when decoding."""
        first = next((i for i, piece in enumerate(pieces) if piece), None)
        if first is not None and b" " in pieces[first]:
            pieces[first] = self._tokenizer.decode([token_ids[first]], False).encode()

    def _without(self, hidden_ids: frozenset[int]) -> list[bytes]:
        return [b"" if i in hidden_ids else piece for i, piece in enumerate(self.pieces)]

    def _special_ids_outside(self, markers: str) -> frozenset[int]:
        return frozenset(i for i in self.special_ids if self.texts[i] not in markers)

    def _exact_text(self, token_id: int) -> str:
        """Part of a character is spelled out, as OpenAI's completions do."""
        piece, text = self.pieces[token_id], self.texts[token_id]
        return text if text.encode() == piece else "bytes:" + "".join(f"\\x{b:02x}" for b in piece)

    def _json_bytes(self, token_id: int) -> msgspec.Raw:
        return msgspec.Raw(msgspec.json.encode(list(self.pieces[token_id])))


def _decoder_steps(tokenizer: Tokenizer) -> list[dict[str, Any]]:
    if tokenizer.decoder is None:
        return []
    decoder = json.loads(tokenizer.decoder.__getstate__())
    return list(decoder.get("decoders", [decoder]))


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
