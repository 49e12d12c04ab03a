"""Every token's true bytes, and the way from bytes to text."""

import codecs
import functools
import json

import msgspec
from tokenizers import Tokenizer

from ...protocol.token_bytes import TokenBytes

# Byte fallback shows one U+FFFD for each stray byte, not one for each broken character.
_EACH_BYTE = "stretto.each_byte"
codecs.register_error(_EACH_BYTE, lambda error: ("\ufffd", error.start + 1))


class Utf8Decoder:
    """Decodes bytes as they come, and keeps an unfinished character for later."""

    def __init__(self, errors: str) -> None:
        self._errors = errors
        self.unfinished = b""

    def decode(self, data: bytes, final: bool = False) -> str:
        data = self.unfinished + data
        text, used = codecs.utf_8_decode(data, self._errors, final)
        self.unfinished = data[used:]
        return text


class DecodingVocabulary:
    """Token ids index its lists. Embedding padding has no bytes."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer = tokenizer
        reader = TokenBytes(tokenizer.decoder and json.loads(tokenizer.decoder.__getstate__()))
        self.pieces = [reader.of_piece(tokenizer.id_to_token(i) or "") for i in range(size)]
        added = tokenizer.get_added_tokens_decoder()
        for i, token in added.items():
            if i < size:
                self.pieces[i] = reader.of_added(token.content)
        self.errors = _EACH_BYTE if "ByteFallback" in reader.kinds else "replace"
        self.texts = [piece.decode(errors=self.errors) for piece in self.pieces]
        self.trims_first_token = reader.kinds[-1] in ("Strip", "Metaspace")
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
