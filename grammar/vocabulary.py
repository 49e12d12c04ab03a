"""The bytes of every token, read from tokenizer.json, so that both engines see one vocabulary."""

import functools
import re

import numpy as np

from ..protocol.model import ModelInfo
from ..protocol.token_bytes import TokenBytes
from ..protocol.token_ids import TokenIds


class Vocabulary:
    def __init__(self, model: ModelInfo) -> None:
        ids = TokenIds(model.tokenizer_folder)
        reader = TokenBytes(ids.decoder)
        texts = {token_id: reader.of_piece(piece) for piece, token_id in ids.by_piece.items()}
        self.eos_ids = list(model.eos_ids)
        self.markers: dict[str, int] = {}  # the special tokens that a structural tag may name
        for added in ids.added:
            token_id = ids.by_piece[added.content]
            texts[token_id] = b"" if added.special else reader.of_added(added.content)
            if added.special and token_id not in self.eos_ids and token_id < model.vocab_size:
                self.markers[added.content] = token_id
        texts.update(dict.fromkeys(self.eos_ids, b""))
        # Empty for special tokens and for embedding padding: they never match text.
        self.tokens = [texts.get(token_id, b"") for token_id in range(model.vocab_size)]
        self.mask_words = -(-model.vocab_size // 32)
        self.end_mask = self.mask_of(self.eos_ids)
        self.spelled = list(self.tokens)  # the same, but a marker has the bytes of its name
        for name, token_id in self.markers.items():
            self.spelled[token_id] = name.encode()
        # The tokens that can only go on with a UTF-8 character.
        self.continuation_ids = [
            i for i, token in enumerate(self.tokens) if len(token) == 1 and token[0] >> 6 == 2
        ]

    def mask_of(self, token_ids: list[int] | np.ndarray) -> np.ndarray:
        allowed = np.zeros(32 * self.mask_words, bool)
        allowed[token_ids] = True
        return np.packbits(allowed, bitorder="little").view(np.int32)

    def split(self, text: str) -> list[str | int]:
        """Split `text` into plain strings and the ids of the special tokens that it names."""
        parts = self._marker_pattern.split(text)
        return [self.markers[part] if i % 2 else part for i, part in enumerate(parts) if part]

    def encode(self, text: bytes) -> list[int]:
        """Tokenize by longest match. Stops early at a byte that no token covers."""
        token_ids, start = [], 0
        while start < len(text):
            ends = range(min(len(text), start + 32), start, -1)
            end = next((end for end in ends if text[start:end] in self._ids), None)
            if end is None:
                break
            token_ids.append(self._ids[text[start:end]])
            start = end
        return token_ids

    def encode_markup(self, text: str) -> list[int]:
        """Like `encode`, but the name of a special token becomes that token."""
        parts = ([p] if isinstance(p, int) else self.encode(p.encode()) for p in self.split(text))
        return [token_id for part in parts for token_id in part]

    @functools.cached_property
    def spellings(self) -> frozenset[bytes]:
        return frozenset(self.spelled)

    @functools.cached_property
    def packed(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The bytes of `spelled` in one array, and each token's start and length in it."""
        lengths = np.fromiter(map(len, self.spelled), np.uint16)
        starts = lengths.cumsum(dtype=np.intp) - lengths
        return np.frombuffer(b"".join(self.spelled), np.uint8), starts, lengths

    @functools.cached_property
    def brackets(self) -> tuple[np.ndarray, int]:
        """How many of [ and { each token has, and the most that any has."""
        data, starts, lengths = self.packed
        before = np.append(0, np.isin(data, list(b"[{")).cumsum())
        counts = before[starts + lengths] - before[starts]
        return counts, int(counts.max())

    @functools.cached_property
    def _ids(self) -> dict[bytes, int]:
        # Of two tokens with the same bytes, the later wins, since byte-fallback tokens come first
        # in a vocabulary.
        return {token: token_id for token_id, token in enumerate(self.tokens)}

    @functools.cached_property
    def _marker_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.markers, key=len, reverse=True)
        return re.compile("(" + ("|".join(map(re.escape, longest_first)) or "(?!)") + ")")
