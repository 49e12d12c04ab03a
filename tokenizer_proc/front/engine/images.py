"""Keeps the pixels of open requests, which a scheduler may ask for until they end."""

from collections import Counter

from ....protocol.vision import Pixels
from .generation import Generation


class OpenImages:
    def __init__(self) -> None:
        self.by_digest: dict[bytes, Pixels] = {}
        self.num_bytes = 0
        self._holders = Counter[bytes]()
        self._held: dict[Generation, list[bytes]] = {}

    def hold(self, generation: Generation, images: dict[bytes, Pixels]) -> None:
        self._held[generation] = list(images)
        self._holders.update(images.keys())
        for digest in images.keys() - self.by_digest.keys():
            self.by_digest[digest] = images[digest]
            self.num_bytes += images[digest].patches.nbytes

    def release(self, generation: Generation) -> None:
        for digest in self._held.pop(generation, ()):
            self._holders[digest] -= 1
            if not self._holders[digest]:
                del self._holders[digest]
                self.num_bytes -= self.by_digest.pop(digest).patches.nbytes
