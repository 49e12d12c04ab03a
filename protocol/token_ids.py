"""Reads every token's id from tokenizer.json, much faster than loading a tokenizer."""

from pathlib import Path
from typing import Any

import msgspec

from .errors import StartError


class AddedToken(msgspec.Struct):
    content: str
    special: bool


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]  # Unigram lists pieces with their scores


class _File(msgspec.Struct):
    model: _Model
    added_tokens: list[AddedToken] = []
    decoder: dict[str, Any] | None = None


class TokenIds:
    def __init__(self, folder: str | Path) -> None:
        path = Path(folder, "tokenizer.json")
        try:
            file = msgspec.json.decode(path.read_bytes(), type=_File)
        except (OSError, ValueError) as error:
            hint = "name another with --tokenizer, or serve token ids with --skip-tokenizer-init"
            raise StartError(f"can't read {path} ({error}); {hint}") from None
        vocab, size = file.model.vocab, len(file.model.vocab)
        if isinstance(vocab, list):
            vocab = {piece: index for index, (piece, _) in enumerate(vocab)}
        self.decoder = file.decoder
        self.added = [token for token in file.added_tokens if token.content]
        self.by_piece = vocab
        # New added tokens are numbered in order, whatever ids the file gives them, as the
        # `tokenizers` library does.
        new = dict.fromkeys(token.content for token in self.added if token.content not in vocab)
        vocab.update(zip(new, range(size, size + len(new)), strict=True))
