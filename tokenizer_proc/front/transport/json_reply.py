"""Encodes a reply piece by piece, so that the event loop can turn while a large one is written.

Beside plain JSON values, a reply may hold:

    an `Encoded` value    which is copied
    a NumPy array         which becomes a list only when its turn comes
    a generator           which becomes an array, one item at a time
"""

import base64
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import msgspec
import numpy as np

BLOCK_BYTES = 2**18

# Stands for a value that is written later. JSON never has this byte unescaped.
_HOLE = b"\0"


class Encoded:
    """JSON text. With `array`, the parts are runs of an array's items, without the brackets."""

    __slots__ = ("array", "parts")

    def __init__(self, parts: list[bytes], array: bool = False) -> None:
        self.parts, self.array = parts, array

    def pieces(self) -> Iterator[bytes]:
        if not self.array:
            yield from self.parts
            return
        yield b"["
        for i, part in enumerate(self.parts):
            yield from (b",", part) if i else (part,)
        yield b"]"


class Base64(Encoded):
    """A string of these bytes, each slice of which is made only when its turn comes, and once."""

    def __init__(self, slices: Iterable[bytes]) -> None:
        super().__init__([])
        self._slices = slices

    def pieces(self) -> Iterator[bytes]:
        yield b'"'
        rest = b""
        for data in self._slices:
            data = rest + data
            whole = len(data) // 3 * 3  # any other length would be padded
            yield base64.b64encode(data[:whole])
            rest = data[whole:]
        yield base64.b64encode(rest) + b'"'


def array(runs: list[bytes]) -> msgspec.Raw | Encoded:
    """An array, from runs of its encoded items. A small one is joined at once, which is faster."""
    if len(runs) == 1 and len(runs[0]) < BLOCK_BYTES:  # a streamed token's
        return msgspec.Raw(b"[%b]" % runs[0])
    return Encoded(runs, array=True)


_deferred: list[Encoded | Generator[Any, None, None]] = []  # the values of one encoding's holes


def _encode_or_defer(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, Encoded) and value.array and sum(map(len, value.parts)) < BLOCK_BYTES:
        return msgspec.Raw(b"[%b]" % b",".join(value.parts))
    _deferred.append(value)
    return msgspec.Raw(_HOLE)


_encode = msgspec.json.Encoder(enc_hook=_encode_or_defer).encode


def pieces(data: Any, frame: bytes = b"%b") -> Iterable[bytes]:
    """Encode `data` into the `%b` of `frame`. Call it only on the event loop's thread."""
    _deferred.clear()
    outline = frame % _encode(data)
    if not _deferred:
        return (outline,)
    values = _deferred.copy()
    _deferred.clear()
    return _filled(outline.split(_HOLE), values)


def _filled(
    outline: list[bytes], values: list[Encoded | Generator[Any, None, None]]
) -> Iterator[bytes]:
    for before, value in zip(outline, values, strict=False):
        yield before
        if isinstance(value, Encoded):
            yield from value.pieces()
        else:
            yield b"["
            for i, item in enumerate(value):
                yield from pieces(item, b",%b" if i else b"%b")
            yield b"]"
    yield outline[-1]


def blocks(text: Iterable[bytes]) -> Iterator[bytes]:
    """Join pieces into blocks. Only the last has fewer than `BLOCK_BYTES`."""
    block, size = [], 0
    for piece in text:
        block.append(piece)
        if (size := size + len(piece)) >= BLOCK_BYTES:
            yield b"".join(block)
            block, size = [], 0
    if size:
        yield b"".join(block)
