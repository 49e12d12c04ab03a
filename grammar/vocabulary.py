"""The bytes of every token, read from tokenizer.json, so that both engines see the same."""

import functools
import re
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ..protocol.model import ModelInfo


class Vocabulary:
    def __init__(self, model: ModelInfo) -> None:
        tokenizer = msgspec.json.decode((Path(model.folder) / "tokenizer.json").read_bytes())
        pieces = tokenizer["model"]["vocab"]
        if isinstance(pieces, list):  # Unigram: [piece, score]
            pieces = {piece: index for index, (piece, _) in enumerate(pieces)}
        decode = _byte_level if _has_step(tokenizer.get("decoder"), "ByteLevel") else _sentencepiece
        texts = {token_id: decode(piece) for piece, token_id in pieces.items()}
        self.eos_ids = list(model.eos_ids)
        self.markers: dict[str, int] = {}  # the special tokens that a tag may name
        for added in tokenizer.get("added_tokens") or ():
            texts[added["id"]] = b"" if added["special"] else added["content"].encode()
            nameable = added["id"] not in self.eos_ids and added["id"] < model.vocab_size
            if added["special"] and nameable:
                self.markers[added["content"]] = added["id"]
        texts.update(dict.fromkeys(self.eos_ids, b""))
        # Empty for special tokens and for embedding padding: they never match text.
        self.tokens = [texts.get(token_id, b"") for token_id in range(model.vocab_size)]
        self.mask_words = -(-model.vocab_size // 32)
        ends = np.isin(np.arange(32 * self.mask_words), self.eos_ids)
        self.end_mask = np.packbits(ends, bitorder="little").view(np.int32)

    def split(self, text: str) -> list[str | int]:
        """Plain stretches of `text`, and the ids of the special tokens that it names."""
        parts = self._marker_pattern.split(text)
        return [self.markers[part] if i % 2 else part for i, part in enumerate(parts) if part]

    def encode(self, text: bytes) -> list[int]:
        """Longest match first. It stops short at a byte that no token spells."""
        token_ids, start = [], 0
        while start < len(text):
            ends = range(min(len(text), start + 32), start, -1)
            end = next((end for end in ends if text[start:end] in self._ids), None)
            if end is None:
                break
            token_ids.append(self._ids[text[start:end]])
            start = end
        return token_ids

    @functools.cached_property
    def _ids(self) -> dict[bytes, int]:
        # The later of two equal spellings wins: byte fallbacks come first in a vocabulary.
        return {token: token_id for token_id, token in enumerate(self.tokens)}

    @functools.cached_property
    def _marker_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.markers, key=len, reverse=True)
        return re.compile("(" + ("|".join(map(re.escape, longest_first)) or "(?!)") + ")")


def _has_step(decoder: dict[str, Any] | None, kind: str) -> bool:
    if decoder is None:
        return False
    return decoder["type"] == kind or any(_has_step(d, kind) for d in decoder.get("decoders", ()))


# Byte-level BPE writes the bytes that don't print as U+0100 and up, in order.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN1 = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


def _byte_level(piece: str) -> bytes:
    try:
        return piece.translate(_TO_LATIN1).encode("latin-1")
    except UnicodeEncodeError:  # an added token, stored as it reads
        return piece.encode()


def _sentencepiece(piece: str) -> bytes:
    if re.fullmatch("<0x[0-9A-F]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    return piece.replace("▁", " ").encode()
