"""A deterministic automaton over bytes, whose states are built when they are first reached.

A state stands for all the parser's stacks that the text so far allows. It maps each top item to
the state below it, so stacks share their tails, and an ambiguous grammar doesn't multiply them.
"""

import functools
import heapq
from collections import defaultdict
from collections.abc import Iterable
from typing import TypeAlias

from ...protocol.errors import RequestError
from .nodes import (
    BYTE_ORDER,
    IntersectionNode,
    Item,
    Items,
    Nodes,
    RepeatNode,
    joined,
    shortest_of,
)

DEAD, END = 0, 1  # the state with no stack, and the one with only the empty stack
MAX_SEARCHED = 10_000  # states of an intersection, in one search

ByteSet: TypeAlias = int  # bit r is the byte BYTE_ORDER[r]
States: TypeAlias = tuple[int, ...]
_Tops: TypeAlias = frozenset[tuple[Item, int]]

_ALL_BYTES = 2**256 - 1
_BITS = [1 << BYTE_ORDER.index(byte) for byte in range(256)]
_STATE_BYTES = 1000  # roughly what a state and its cached moves take


@functools.lru_cache(4096)
def _byte_set(members: bytes) -> ByteSet:
    return sum(_BITS[byte] for byte in members)


class Automaton:
    def __init__(self, nodes: Nodes) -> None:
        self.size = 0  # roughly how many bytes of memory it holds
        self._nodes = nodes
        # By state: whether it has the empty stack, and the top items of its other stacks.
        self._states: list[tuple[bool, _Tops]] = [(False, frozenset()), (True, frozenset())]
        self._ids = {state: i for i, state in enumerate(self._states)}
        self._completions: dict[int, bytes | None] = {DEAD: None, END: b""}
        self._searched: dict[tuple[int, States], bytes | None] = {}
        self._first_cache: dict[Item, list[tuple[ByteSet, Items]]] = {}
        self._moves_cache: dict[int, dict[ByteSet, list[tuple[Items, int]]]] = {}
        self._edges: dict[int, list[tuple[ByteSet, int]]] = {}
        self._steps: dict[int, int] = {}  # by 256 * state + byte
        self._unions: dict[frozenset[int], int] = {}

    def start(self, node: int) -> int:
        return self._push(((node, 0),), END)

    def follow(self, state: int, text: bytes) -> int:
        for byte in text:
            if (key := 256 * state + byte) not in self._steps:
                self._steps[key] = self._after(state, _BITS[byte])
            state = self._steps[key]
        return state

    def edges(self, state: int) -> list[tuple[ByteSet, int]]:
        """The disjoint sets of bytes that may come next, each with the state after it."""
        if state not in self._edges:
            classes: list[ByteSet] = []
            covered = 0
            for each in self._moves(state):
                if each & covered:
                    classes = [
                        part for old in classes for part in (old & each, old & ~each) if part
                    ]
                if each & ~covered:
                    classes.append(each & ~covered)
                covered |= each
            self._edges[state] = [(each, self._after(state, each)) for each in classes]
        return self._edges[state]

    def completion(self, state: int) -> bytes | None:
        """The shortest text that leads from the state to an end."""
        known, pending = self._completions, [state]
        while state not in known:  # not by recursion, since an output may nest to any depth
            final, tops = self._states[pending[-1]]
            if below := [rest for _, rest in tops if rest not in known]:
                pending += below
                continue
            texts = (joined([self.item_completion(item), known[rest]]) for item, rest in tops)
            text = known[pending.pop()] = b"" if final else shortest_of(texts)
            self.size += len(text or b"")
        return known[state]

    def item_completion(self, item: Item, afresh: bool = False) -> bytes | None:
        index, progress = item
        node = self._nodes[index]
        if not progress and not afresh:
            return node.shortest
        if isinstance(node, IntersectionNode):
            return self._search(index, node, progress or tuple(map(self.start, node.children())))
        return node.completion(self._nodes, progress)

    def _state(self, final: bool, tops: Iterable[tuple[Item, int]]) -> int:
        state = final, frozenset(tops)
        if state not in self._ids:
            self._ids[state] = len(self._states)
            self._states.append(state)
            self.size += _STATE_BYTES
        return self._ids[state]

    def _push(self, items: Items, state: int) -> int:
        for item in reversed(items):
            state = self._state(False, [(item, state)])
        return state

    def _union(self, states: list[int]) -> int:
        if len(states) < 2:
            return states[0] if states else DEAD
        if (key := frozenset(states)) not in self._unions:
            below = defaultdict(set)
            for state in key:
                for item, rest in self._states[state][1]:
                    below[item].add(rest)
            final = any(self._states[state][0] for state in key)
            tops = [(item, self._union(list(rests))) for item, rests in below.items()]
            self._unions[key] = self._state(final, tops)
        return self._unions[key]

    def _after(self, state: int, alike: ByteSet) -> int:
        moves = (moves for each, moves in self._moves(state).items() if each & alike)
        return self._union([self._push(*move) for some in moves for move in some])

    def _moves(self, state: int) -> dict[ByteSet, list[tuple[Items, int]]]:
        """For each set of next bytes: the items that they leave, and the state below those."""
        if state not in self._moves_cache:
            moves, pending, seen = defaultdict(list), [state], {state}
            while pending:
                for item, rest in self._states[pending.pop()][1]:
                    for each, items in self._first(item):
                        moves[each].append((items, rest))
                    if rest not in seen and self.item_completion(item) == b"":
                        seen.add(rest)
                        pending.append(rest)
            self._moves_cache[state] = moves
        return self._moves_cache[state]

    def _first(self, item: Item) -> list[tuple[ByteSet, Items]]:
        """The bytes that an item's text can start with, and what is left of it after each."""
        if item in self._first_cache:
            return self._first_cache[item]
        index, progress = item
        node = self._nodes[index]
        found = [(_byte_set(members), rest) for members, rest in node.next_bytes(*item)]
        if isinstance(node, IntersectionNode):
            edges = self._product(node, progress or tuple(map(self.start, node.children())))
            alive = (edge for edge in edges if self._search(index, node, edge[1]) is not None)
            found = [(each, ((index, states),)) for each, states in alive]
        for items in node.productions(*item):
            for i, part in enumerate(items):
                found += [(each, left + items[i + 1 :]) for each, left in self._first(part)]
                # An empty repetition changes nothing, and would never end.
                if isinstance(node, RepeatNode) or self.item_completion(part) != b"":
                    break
        found = self._first_cache[item] = list(dict.fromkeys(found))
        self.size += 100 * len(found)
        return found

    def _product(self, node: IntersectionNode, states: States) -> list[tuple[ByteSet, States]]:
        found: list[tuple[ByteSet, States]] = [(_ALL_BYTES, ())]
        for i, state in enumerate(states):
            edges = self.edges(state)
            if i >= len(node.parts):  # a negated part is satisfied once it is dead
                edges = [*edges, (_ALL_BYTES - sum(each for each, _ in edges), DEAD)]
            found = [(a & b, (*some, to)) for a, some in found for b, to in edges if a & b]
        return found

    def _search(self, index: int, node: IntersectionNode, start: States) -> bytes | None:
        """A* for an intersection's completion. Earlier results are exact estimates."""
        known, wanted = self._searched, len(node.parts)
        if (index, start) in known:
            return known[index, start]
        # Each entry has an estimate, the ranks of its text, its states and those before them.
        heap: list[tuple[int, bytes, States, States]] = [(0, b"", start, ())]
        parents: dict[States, States] = {}
        while heap:
            _, ranks, states, parent = heapq.heappop(heap)
            if states in parents:
                continue
            parents[states] = parent
            if len(parents) > MAX_SEARCHED:
                raise RequestError(
                    "`complete_within_budget` can't find a string's shortest value: it has too "
                    "many conditions",
                    "complete_within_budget",
                )
            ends = [self.completion(state) == b"" for state in states]
            rest = b"" if all(ends[:wanted]) and not any(ends[wanted:]) else None
            if (rest := known.get((index, states), rest)) is not None:
                text = ranks.translate(BYTE_ORDER) + rest
                for done in reversed(range(len(ranks) + 1)):
                    known[index, states], states = text[done:], parents[states]
                self.size += (len(ranks) + 1) * (len(text) + 200)
                return text
            for each, after in self._product(node, states):
                if after in parents:
                    continue
                if (index, after) in known:
                    bounds = [known[index, after]]
                else:
                    bounds = list(map(self.completion, after[:wanted]))
                if None not in bounds:
                    longer = ranks + bytes([(each & -each).bit_length() - 1])
                    estimate = len(longer) + max(len(bound or b"") for bound in bounds)
                    heapq.heappush(heap, (estimate, longer, after, states))
        known.update(dict.fromkeys([(index, states) for states in parents]))
        self.size += 200 * len(parents)
        return None
