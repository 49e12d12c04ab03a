"""Collects the changes that the workers have yet to hear of, until the next `Step`."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import chain

import numpy as np

from ..protocol.steps import Chunk, NewRequest, StateChanges, Step
from .request import Request
from .speculation import DraftPlan


class StepBuilder:
    def __init__(self, adapter_slots: Mapping[int, int]) -> None:
        self._adapter_slots = adapter_slots  # see `AdapterSlots.slots`
        self._start_afresh()

    def add_request(self, row: int, request: Request, parent_row: int | None) -> None:
        serial = request.sequence.adapter_serial
        self._new_requests[row] = NewRequest(
            row=row,
            sequence_id=request.sequence.id,
            token_ids=request.token_ids,
            prompt_len=request.prompt_len,
            images=request.sequence.images,
            sampling=request.sequence.sampling,
            logprobs=request.logprobs,
            grammar_id=request.grammar_id,
            observers=request.sequence.observers,
            adapter_slot=self._adapter_slots[serial] if serial else 0,
            parent_row=parent_row,
        )

    def remove_row(self, row: int) -> None:
        """Also withdraws its unsent changes, which would overwrite those of its next holder."""
        self._removed_rows.append(row)
        for changes in (self._new_requests, self._new_pages, self._copied_pages, self._states):
            changes.pop(row, None)

    def add_pages(self, row: int, page_table: int, first_index: int, pages: list[int]) -> None:
        entries = enumerate(pages, first_index)
        self._new_pages[row] += [(page_table, row, index, page) for index, page in entries]

    def copy_page(self, row: int, source: int, target: int) -> None:
        self._copied_pages[row].append((source, target))

    def set_state(self, row: int, pages: list[int], number: int = 0, position: int = -1) -> None:
        """See `StateChanges.assigned`."""
        self._states[row].append([row, number, position, *pages])

    def copy_state(self, source: list[int], target: list[int]) -> None:
        self._copied_states.append((source, target))

    def end_request(self, request: Request) -> None:
        self._ended_ids.append(request.sequence.id)

    def evict_grammar(self, grammar_id: int) -> None:
        """An eviction travels with a step, so it can't overtake a request that uses the grammar."""
        self._evicted_grammars.append(grammar_id)

    def build(self, decode_rows: np.ndarray, chunks: list[Chunk], drafts: DraftPlan | None) -> Step:
        limits, depth, trees = drafts or (None, 0, False)
        step = Step(
            self._removed_rows,
            self._ended_ids,
            self._evicted_grammars,
            [*self._new_requests.values()],
            np.array([*chain(*self._new_pages.values())], np.int32).reshape(-1, 4).T,
            [*chain(*self._copied_pages.values())],
            decode_rows,
            chunks,
            limits,
            depth,
            trees,
            states=self._state_changes() if self._states or self._copied_states else None,
        )
        self._start_afresh()
        return step

    def _state_changes(self) -> StateChanges:
        assigned = np.array([*chain(*self._states.values())], np.int32)
        return StateChanges(assigned, np.array(self._copied_states, np.int32))

    def _start_afresh(self) -> None:
        self._removed_rows: list[int] = []
        self._ended_ids: list[int] = []
        self._evicted_grammars: list[int] = []
        self._copied_states: list[tuple[list[int], list[int]]] = []
        # By row:
        self._states: defaultdict[int, list[list[int]]] = defaultdict(list)
        self._new_requests: dict[int, NewRequest] = {}
        self._new_pages: defaultdict[int, list[tuple[int, int, int, int]]] = defaultdict(list)
        self._copied_pages: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
