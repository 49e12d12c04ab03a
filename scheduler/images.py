"""Gets images' pixels from the fronts, and decides what the vision encoder runs and keeps.

Pixels are fetched only for images that neither the prefix cache nor the encoder cache has. So an
agent's earlier screenshots don't travel again with each turn.
"""

from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from ..protocol.metrics import Meter
from ..protocol.settings import EngineConfig
from ..protocol.vision import EncoderWork, ImageSpan, Pixels, VisionSpec
from .request import Request

ImageKey = tuple[int, bytes]  # the id of the front that has it, and its digest

_MAX_STEP_BYTES = 32 << 20  # of pixels, since copying them holds up the streams


@dataclass
class _HeldImage:
    pixels: Pixels | None = None  # None until they arrive
    holders: set[Request] = field(default_factory=set)


class PixelStore:
    """Holds pixels from a request's arrival to the end of its prefill."""

    def __init__(self, on_ready: Callable[[Request], None]) -> None:
        self.to_fetch = deque[ImageKey]()  # the caller must ask their fronts
        self._on_ready = on_ready
        self._images: dict[ImageKey, _HeldImage] = {}
        self._held: dict[Request, set[ImageKey]] = {}
        self._missing: dict[Request, set[ImageKey]] = {}  # of the requests that wait here

    @property
    def num_waiting(self) -> int:
        return len(self._missing)

    def hold(self, request: Request, spans: list[ImageSpan]) -> None:
        """Call `on_ready` once these images have arrived, so that a late one delays no other."""
        front = request.sequence.front
        if missing := {(front, s.digest) for s in spans if self.get(request, s) is None}:
            self._missing[request] = missing
        else:
            self._on_ready(request)

    def get(self, request: Request, span: ImageSpan) -> Pixels | None:
        """None while they are under way."""
        key = (request.sequence.front, span.digest)
        if key not in self._images:
            self._images[key] = _HeldImage()
            self.to_fetch.append(key)
        self._images[key].holders.add(request)
        self._held.setdefault(request, set()).add(key)
        return self._images[key].pixels

    def receive(self, front: int, pixels: Pixels) -> None:
        if (image := self._images.get(key := (front, pixels.digest))) is None:
            return  # its requests have ended
        image.pixels = pixels
        for request in image.holders & self._missing.keys():
            self._missing[request].discard(key)
            if not self._missing[request]:
                del self._missing[request]
                self._on_ready(request)

    def release(self, request: Request) -> None:
        self._missing.pop(request, None)
        for key in self._held.pop(request, ()):
            self._images[key].holders.remove(request)
            if not self._images[key].holders:
                del self._images[key]


class EncoderCache:
    """The images whose features the workers hold, and the encoder's budget for each step.

    The device runs steps in order, so an image is pinned only for the step that reads it.
    """

    def __init__(
        self, config: EngineConfig, spec: VisionSpec, pixels: PixelStore, meter: Meter
    ) -> None:
        assert config.max_num_encoder_tokens and config.encoder_cache_tokens
        self.lacks_pixels = False  # a chunk of this step has stopped short for that reason
        self._budget = config.max_num_encoder_tokens
        self._capacity = self._free = config.encoder_cache_tokens
        self._bidirectional, self._pixels, self._meter = spec.bidirectional, pixels, meter
        self._tokens = OrderedDict[bytes, int]()  # by digest, the least recently used first
        self._evicted: list[bytes] = []
        self._to_encode: list[Pixels] = []
        self._pinned: dict[bytes, int] = {}
        self._flushes = 0

    def start_step(self, flushes: int) -> None:
        """It is flushed with the prefix cache, which counts its `flushes`."""
        self._pinned, self.lacks_pixels = {}, False
        while flushes != self._flushes and self._tokens:
            self._evict_oldest()
        self._flushes = flushes

    def uncached(self, request: Request, start: int) -> list[ImageSpan]:
        """The images that a prefill from `start` would have to encode."""
        spans = request.sequence.images
        return [span for span in spans if span.end > start and span.digest not in self._tokens]

    def schedule(self, request: Request, start: int, end: int) -> int:
        """Provide the features for a chunk. Returns how far it can go, which may be `start`."""
        for span in request.sequence.images:
            if span.end <= start or end <= span.start:
                continue
            if (self._bidirectional and end < span.end) or not self._provide(request, span):
                return max(span.start, start)
        if end == len(request.token_ids):
            self._pixels.release(request)
        return end

    def whole_images(self, request: Request, start: int, end: int) -> tuple[tuple[int, int], ...]:
        """For `Chunk.bidirectional`."""
        spans = request.sequence.images if self._bidirectional else ()
        return tuple((max(s.start, start), s.end) for s in spans if start < s.end <= end)

    def finish_step(self) -> EncoderWork | None:
        if not self._to_encode:
            return None
        work = EncoderWork(self._evicted, self._to_encode)
        self._evicted, self._to_encode = [], []
        return work

    def _provide(self, request: Request, span: ImageSpan) -> bool:
        if span.digest in self._tokens:
            self._tokens.move_to_end(span.digest)
        elif (pixels := self._pixels.get(request, span)) is None:
            self.lacks_pixels = True
            return False
        elif not self._encode(pixels):
            return False
        self._pinned[span.digest] = span.tokens
        return True

    def _encode(self, pixels: Pixels) -> bool:
        """A step's first image may exceed the budget, since an image can't be encoded in parts."""
        batch = [*self._to_encode, pixels]
        if self._to_encode and (
            sum(each.tokens for each in batch) > self._budget
            or sum(each.patches.nbytes for each in batch) > _MAX_STEP_BYTES
        ):
            return False
        if sum(self._pinned.values()) + pixels.tokens > self._capacity:
            return False
        while self._free < pixels.tokens:  # the pinned ones are the most recently used
            self._evict_oldest()
        self._tokens[pixels.digest] = pixels.tokens
        self._free -= pixels.tokens
        self._to_encode.append(pixels)
        self._meter.add("encoded_images_total")
        self._meter.add("encoded_image_tokens_total", pixels.tokens)
        return True

    def _evict_oldest(self) -> None:
        digest, tokens = self._tokens.popitem(last=False)
        self._free += tokens
        self._evicted.append(digest)
