"""The common grammar over bytes, as a list of nodes that refer to each other by index.

Of two equally short texts, the first in `BYTE_ORDER` is always taken. So the rest of a shortest
text is again the shortest one, and a completion that fits still does after its first token.
"""

import bisect
import math
import operator
import string
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from msgspec import Struct

MAX_TEXT_BYTES = 2**16  # a longer completion counts as none

# Letters come first, since vocabularies have tokens for runs of them.
_PREFERRED = (string.ascii_lowercase + string.digits + string.ascii_uppercase + " ").encode()
BYTE_ORDER = bytes(dict.fromkeys([*_PREFERRED, *range(0x21, 0x100), *range(0x21)]))
RANKS = bytes.maketrans(BYTE_ORDER, bytes(range(256)))

Item: TypeAlias = tuple[int, Any]  # a node's index, and the progress within it, which starts at 0
Items: TypeAlias = tuple[Item, ...]


def shortest_of(texts: Iterable[bytes | None]) -> bytes | None:
    found = [text for text in texts if text is not None]
    if len(found) == 1:
        return found[0]
    return min(found, key=lambda text: (len(text), text.translate(RANKS)), default=None)


def joined(texts: Sequence[Any]) -> bytes | None:
    """Concatenate texts, any of which may be None."""
    return None if None in texts or sum(map(len, texts)) > MAX_TEXT_BYTES else b"".join(texts)


class ByteNode(Struct, tag=True, array_like=True, kw_only=True, gc=False):
    shortest: bytes | None = None  # None if it matches no text

    def children(self) -> Sequence[int]:
        return ()

    def next_bytes(self, index: int, progress: Any) -> list[tuple[bytes, Items]]:
        """For a terminal: the bytes that may come next, and what is left after one of them."""
        return []

    def productions(self, index: int, progress: Any) -> list[Items]:
        """For any other node: the sequences that its rest may be."""
        return []

    def completion(self, nodes: "Nodes", progress: Any) -> bytes | None:
        """The shortest text that completes it."""
        raise NotImplementedError

    def reserve(self, lengths: list[int], reserves: list[int]) -> int:
        """The longest that `completion` can get, given the same and `shortest` for each child."""
        return max(reserves, default=len(self.shortest or b""))


class TextNode(ByteNode):
    text: bytes

    def next_bytes(self, index: int, progress: int) -> list[tuple[bytes, Items]]:
        rest = ((index, progress + 1),) if progress + 1 < len(self.text) else ()
        return [(self.text[progress : progress + 1], rest)]

    def completion(self, nodes: "Nodes", progress: int) -> bytes:
        return self.text[progress:]


class ChoiceNode(ByteNode):
    """One of many texts. An `AltNode` would visit all of a large enum's texts for one byte.

    Its progress is the number of bytes so far, and the range of the texts that start with them.
    """

    texts: list[bytes]  # sorted

    def next_bytes(self, index: int, progress: Any) -> list[tuple[bytes, Items]]:
        depth, start, end = progress or (0, 0, len(self.texts))
        next_byte = operator.itemgetter(slice(depth, depth + 1))
        found: list[tuple[bytes, Items]] = []
        while start < end:
            byte = next_byte(self.texts[start])
            stop = bisect.bisect_right(self.texts, byte, start, end, key=next_byte)
            if byte:
                ends = stop - start == 1 and len(self.texts[start]) == depth + 1
                found.append((byte, () if ends else ((index, (depth + 1, start, stop)),)))
            start = stop
        return found

    def completion(self, nodes: "Nodes", progress: Any) -> bytes | None:
        depth, start, end = progress or (0, 0, len(self.texts))
        fewest = min(map(len, texts := self.texts[start:end]))
        return shortest_of(text[depth:] for text in texts if len(text) == fewest)

    def reserve(self, lengths: list[int], reserves: list[int]) -> int:
        return max(map(len, self.texts))


class ClassNode(ByteNode):
    members: bytes

    def next_bytes(self, index: int, progress: int) -> list[tuple[bytes, Items]]:
        return [(self.members, ())]

    def completion(self, nodes: "Nodes", progress: int) -> bytes:
        return bytes([min(self.members, key=RANKS.__getitem__)])


class SeqNode(ByteNode):
    parts: list[int]

    def children(self) -> list[int]:
        return self.parts

    def productions(self, index: int, progress: int) -> list[Items]:
        return [tuple((part, 0) for part in self.parts)]

    def completion(self, nodes: "Nodes", progress: int) -> bytes | None:
        return joined([nodes[part].shortest for part in self.parts])

    def reserve(self, lengths: list[int], reserves: list[int]) -> int:
        most = 0
        for length, reserve in zip(lengths, reserves, strict=True):
            most = max(most + length, reserve)
        return most


class AltNode(ByteNode):
    parts: list[int]

    def children(self) -> list[int]:
        return self.parts

    def productions(self, index: int, progress: int) -> list[Items]:
        return [((part, 0),) for part in self.parts]

    def completion(self, nodes: "Nodes", progress: int) -> bytes | None:
        return shortest_of(nodes[part].shortest for part in self.parts)


class RepeatNode(ByteNode):
    """Its progress is the number of repetitions so far."""

    part: int
    low: int
    high: int | None

    def children(self) -> list[int]:
        return [self.part]

    def productions(self, index: int, progress: int) -> list[Items]:
        count = min(progress + 1, self.low) if self.high is None else progress + 1
        return [((self.part, 0),) if count == self.high else ((self.part, 0), (index, count))]

    def completion(self, nodes: "Nodes", progress: int) -> bytes | None:
        count, text = self.low - progress, nodes[self.part].shortest
        if count <= 0:
            return b""
        return None if text is None or count * len(text) > MAX_TEXT_BYTES else count * text

    def reserve(self, lengths: list[int], reserves: list[int]) -> int:
        return reserves[0] + max(self.low - 1, 0) * lengths[0]


class AnyOrderNode(ByteNode):
    """`syntax.AnyOrder`. Its progress has bit 0 once it has begun, and bit i + 1 for member i."""

    members: list[int]
    required: int
    extra: int
    separator: int
    low: int
    high: int | None
    required_in_order: bool

    def children(self) -> list[int]:
        return [self.separator, self.extra, *self.members]

    def productions(self, index: int, progress: int) -> list[Items]:
        seen, lead = progress >> 1, ((self.separator, 0),) * (progress & 1)
        missing, others = self._unseen(seen)
        due = missing[:1] if self.required_in_order else missing
        room = self.high is None or seen.bit_count() < self.high
        steps = [(self.members[i], 2 << i) for i in due + others if room]
        if not missing and seen.bit_count() >= self.low:
            steps.append((self.extra, 0))
        return [(*lead, (part, 0), (index, progress | bit | 1)) for part, bit in steps]

    def completion(self, nodes: "Nodes", progress: int) -> bytes | None:
        seen, separator = progress >> 1, nodes[self.separator].shortest or b""
        missing, others = self._unseen(seen)
        texts: list[Any] = [nodes[self.members[i]].shortest for i in missing]
        if (more := self.low - seen.bit_count() - len(missing)) > 0:
            spare = filter(None, (nodes[self.members[i]].shortest for i in others))
            by_length = sorted(spare, key=lambda text: (len(text), text.translate(RANKS)))
            texts += [*by_length, *[None] * more][:more]
        if None in texts:
            return None
        if not self.required_in_order:
            texts.sort(key=lambda text: (text + separator).translate(RANKS))
        return joined([separator.join([b""] * (progress & 1) + texts)])

    def reserve(self, lengths: list[int], reserves: list[int]) -> int:
        return 2 * reserves[0] + max(reserves[1:]) + len(self.shortest or b"")

    def _unseen(self, seen: int) -> tuple[list[int], list[int]]:
        """The required members that have not come yet, and the optional ones."""
        unseen = [i for i in range(len(self.members)) if not seen >> i & 1]
        return [i for i in unseen if i < self.required], [i for i in unseen if i >= self.required]


class MultipleNode(ByteNode):
    """The decimal numbers that are multiples of `divisor` / 10**`places`.

    As in llguidance, one has either no point or all its places.
    Its progress is the remainder of the digits so far, and how many follow the point: -1 without a
    point. An intersection with a regex supplies the rest of a number's syntax.
    """

    divisor: int
    places: int

    def next_bytes(self, index: int, progress: Any) -> list[tuple[bytes, Items]]:
        rest, decimals = progress or (0, -1)
        if decimals == self.places:
            return []
        after = {
            b"%d" % digit: ((10 * rest + digit) % self.divisor, decimals + (decimals >= 0))
            for digit in range(10)
        }
        if decimals < 0:
            after |= {b"-": (rest, -1), b".": (rest, 0)}
        return [(byte, ((index, each),)) for byte, each in after.items()]

    def completion(self, nodes: "Nodes", progress: Any) -> bytes | None:
        rest, decimals = progress or (0, -1)
        divisor, places = self.divisor, self.places - max(decimals, 0)
        texts = []
        for before in range(len(str(divisor)) + 1 if decimals < 0 else 1):
            for after in {places, 0 if decimals < 0 else places}:
                # Solve scale * digits = wanted, modulo the divisor.
                scale, wanted = 10 ** (places - after), -rest * 10 ** (before + places)
                if wanted % (common := math.gcd(scale, divisor)):
                    continue
                modulus = divisor // common
                digits = wanted // common * pow(scale // common, -1, modulus) % modulus
                if digits < 10 ** (before + after):
                    text = (b"%d" % (10 ** (before + after) + digits))[1:]
                    point = b"." if after and decimals < 0 else b""
                    texts.append(text[:before] + point + text[before:])
        return shortest_of(texts)

    def reserve(self, lengths: list[int], reserves: list[int]) -> int:
        return len(str(self.divisor)) + 1 + self.places


class IntersectionNode(ByteNode):
    """Its progress is a state for each child, so the `Automaton` follows and completes it."""

    parts: list[int]
    without: list[int]

    def children(self) -> list[int]:
        return self.parts + self.without

    def reserve(self, lengths: list[int], reserves: list[int]) -> int:
        """An estimate: an exact bound would take a search of all its states."""
        return sum(reserves[: len(self.parts)]) + len(self.shortest or b"") + 8


AnyNode: TypeAlias = (
    TextNode
    | ChoiceNode
    | ClassNode
    | SeqNode
    | AltNode
    | RepeatNode
    | AnyOrderNode
    | MultipleNode
    | IntersectionNode
)
Nodes: TypeAlias = list[AnyNode]
