"""The bytes of every token, and incremental UTF-8 decoding."""

import codecs
import functools

import msgspec
from tokenizers import Tokenizer

from ..tokenizer import token_bytes

# Byte-fallback tokenizers decode each invalid byte as one U+FFFD. Python's "replace" writes one
# for each incomplete character.
_EACH_BYTE = "stretto.each_byte"
codecs.register_error(_EACH_BYTE, lambda error: ("\ufffd", error.start + 1))


class Utf8Decoder:
    """Decodes bytes as they arrive, and buffers an incomplete character."""

    def __init__(self, errors: str) -> None:
        self._errors = errors
        self.unfinished = b""

    def decode(self, data: bytes, final: bool = False) -> str:
        data = self.unfinished + data
        text, used = codecs.utf_8_decode(data, self._errors, final)
        self.unfinished = data[used:]
        return text


class DecodingVocabulary:
    """Each token's bytes and text, by id. Ids that only pad the embedding have no bytes."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer = tokenizer
        reader = token_bytes(tokenizer)
        self.pieces = [reader.of_piece(tokenizer.id_to_token(i) or "") for i in range(size)]
        added = tokenizer.get_added_tokens_decoder()
        for i, token in added.items():
            if i < size:
                self.pieces[i] = reader.of_added(token.content)
        self.errors = _EACH_BYTE if "ByteFallback" in reader.kinds else "replace"
        self.texts = [piece.decode(errors=self.errors) for piece in self.pieces]
        self.trims_first_token = reader.drops_first_space
        self.special_ids = frozenset(i for i, token in added.items() if token.special and i < size)
        self.added_start: list[int] = tokenizer.encode("").ids[:1]  # BOS, if the tokenizer adds one
        # Cached for each instance.
        self.without = functools.cache(self._without)
        self.special_ids_outside = functools.cache(self._special_ids_outside)
        self.exact_text = functools.cache(self._exact_text)
        self.json_bytes = functools.cache(self._json_bytes)

    def trim_first(self, token_ids: list[int], pieces: list[bytes]) -> None:
        """Remove the space that SentencePiece puts before a text, as its own decoder does."""
        first = next((i for i, piece in enumerate(pieces) if piece), None)
        if first is not None and b" " in pieces[first]:
            pieces[first] = self._tokenizer.decode([token_ids[first]], False).encode()

    def _without(self, hidden_ids: frozenset[int]) -> list[bytes]:
        """Return the table of token bytes, with these tokens emptied."""
        return [b"" if i in hidden_ids else piece for i, piece in enumerate(self.pieces)]

    def _special_ids_outside(self, markers: str) -> frozenset[int]:
        return frozenset(i for i in self.special_ids if self.texts[i] not in markers)

    def _exact_text(self, token_id: int) -> str:
        """Return the token's text or, if it isn't valid UTF-8, its bytes in OpenAI's notation."""
        piece, text = self.pieces[token_id], self.texts[token_id]
        return text if text.encode() == piece else "bytes:" + "".join(f"\\x{b:02x}" for b in piece)

    def _json_bytes(self, token_id: int) -> msgspec.Raw:
        return msgspec.Raw(msgspec.json.encode(list(self.pieces[token_id])))
