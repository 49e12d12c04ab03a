"""A request's raw body, and the readers that turn one into what its handler needs.

A reader does all the work that grows with the body: parsing, validating, rendering and
tokenizing. It may run in another process (offload.py), so it sees only its arguments, and returns
only what msgpack can carry. Decoding that result holds up the front, so keep bulk in arrays or
bytes.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar, get_type_hints

from msgspec import Struct

from ...protocol.mailbox import decoder
from .prepare.preparer import RequestPreparer
from .request import ImageLayout

Value = TypeVar("Value")


class RawBody(Struct):
    """Parsing fills in `request_id` and `ignored`, even if it then refuses the body."""

    data: bytes
    has_request_id: bool  # the caller gave one outside the body, which wins
    request_id: str
    ignored: list[str] = []  # the names of unknown fields
    # By their sources' keys. Only the second reading of a body with images has them.
    images: dict[bytes, ImageLayout] = {}


class BodyReader(Generic[Value]):
    """Decorates a module's function, and registers it so that a helper process can find it."""

    def __init__(self, read: Callable[[RawBody, RequestPreparer], Value]) -> None:
        self.function = read
        self.name = f"{read.__module__}.{read.__name__}"
        self.decode: Callable[[bytes], Value] = decoder(get_type_hints(read)["return"]).decode
        READERS[self.name] = self

    def read(self, body: RawBody, preparer: RequestPreparer) -> Value:
        """Raises `ImagesNeeded` if the body has images that `body.images` lacks."""
        return self.function(body, preparer.with_images(body.images) if body.images else preparer)


READERS: dict[str, BodyReader[Any]] = {}
