"""The prefix cache's keys: a SHA-256 chain with one link for each full page of a sequence."""

import hashlib
from dataclasses import dataclass, field

import numpy as np

from ...protocol.vision import ImageSpan


@dataclass
class PageHashes:
    salt: str
    adapter_serial: int
    long_rope: bool  # see `ModelSpec.rope_switch_length`: the same tokens then have other KV
    images: tuple[ImageSpan, ...] = ()
    hashes: list[bytes] = field(default_factory=list)

    def extend(self, token_ids: np.ndarray, page_size: int) -> None:
        """Hash the full pages that have no hash yet. Each covers all tokens up to its end."""
        hashes = self.hashes
        digest = hashes[-1] if hashes else self._root()
        data = token_ids[len(hashes) * page_size :].tobytes()
        width = page_size * token_ids.itemsize
        images: dict[int, bytes] = {}  # by the page where each starts; the chain does the rest
        for span in self.images:
            page = span.start // page_size
            images[page] = images.get(page, b"") + span.digest + span.start.to_bytes(4)
        for end in range(width, len(data) + 1, width):
            if images:
                digest += images.get(len(hashes), b"")
            digest = hashlib.sha256(digest + data[end - width : end]).digest()
            hashes.append(digest)

    def _root(self) -> bytes:
        fixed = bytes([self.long_rope]) + self.adapter_serial.to_bytes(8)
        return hashlib.sha256(fixed + self.salt.encode()).digest()
