"""Who holds which row and pages, and what the workers have yet to hear of it."""

import numpy as np

from ..protocol.settings import EngineConfig
from ..protocol.steps import Chunk, NewRequest, Step
from .cache.pool import PagePool, extend_page_hashes
from .request import Request


class RequestTable:
    """Per-row state is kept in columns, so that a step's work on all rows is array work."""

    def __init__(self, settings: EngineConfig, vocab_size: int) -> None:
        rows, max_len = settings.max_num_seqs, settings.max_model_len
        self.page_size = settings.block_size
        self.pool = PagePool(settings.kv_cache_tokens // self.page_size)
        self._caches_prefixes = settings.enable_prefix_caching
        self._free_rows = list(range(rows))[::-1]
        self._generations = 0

        self.requests: dict[int, Request] = {}  # by row
        self.tokens = np.empty((rows, max_len), np.int32)
        self.length = np.zeros(rows, np.int32)  # committed tokens, the prompt's included
        self.num_pending_tokens = np.zeros(rows, np.int32)  # the most that steps in flight may add
        self.max_length = np.zeros(rows, np.int32)  # the length at which it ends
        self.capacity = np.zeros(rows, np.int32)  # tokens that its pages hold
        self.decoding = np.zeros(rows, bool)
        self.searching = np.zeros(rows, bool)  # it is a beam
        self.generation = np.zeros(rows, np.int64)  # tells a row's occupants apart; 0 when vacant
        self.sequence_id = np.zeros(rows, np.int64)
        self.front = np.zeros(rows, np.int32)
        self.stalled_since = np.full(rows, np.inf)  # when it began to sit steps out
        self.last_token_at = np.zeros(rows)  # at first, when it arrived
        self.awaits_first = np.zeros(rows, bool)  # it has no output yet
        self.stop_id_users = np.zeros(vocab_size, np.int32)  # by token id

        self._removed_rows: list[int] = []
        self._ended_ids: list[int] = []
        self._evicted: list[int] = []
        self._new_requests: list[NewRequest] = []
        self._new_pages: list[tuple[int, int, int]] = []
        self._copied_pages: list[tuple[int, int]] = []

    def find_room(self, request: Request) -> list[int] | None:
        """The cached pages that `request` would start from, or None if it doesn't fit now."""
        if not self._free_rows:
            return None
        self._name_pages(request, request.token_ids)
        cached = self.pool.lookup(request.page_hashes[: request.reusable_tokens // self.page_size])
        needed = -(-len(request.token_ids) // self.page_size) - len(cached)
        # A spare page for each running row, or it would be preempted as soon as it is seated.
        return cached if needed + len(self.requests) <= self.pool.available_beside(cached) else None

    def add(self, request: Request, cached: list[int], parent_row: int | None = None) -> None:
        """Give it a row, and pages for all its known tokens."""
        sequence = request.sequence
        row = request.row = self._free_rows.pop()
        self.requests[row] = request
        self._generations += 1
        self.generation[row] = self._generations
        self.tokens[row, : len(request.token_ids)] = request.token_ids
        self.length[row] = len(request.token_ids)
        self.num_pending_tokens[row] = 0
        self.max_length[row] = request.prompt_len + sequence.sampling.max_tokens
        self.searching[row] = request.search is not None
        if request.search:
            self.max_length[row] = len(request.token_ids) + 1
        self.sequence_id[row] = sequence.id
        self.front[row] = sequence.front
        self.stalled_since[row] = np.inf
        self.last_token_at[row] = request.last_token_at
        self.awaits_first[row] = len(request.token_ids) == request.prompt_len
        self.stop_id_users[list(sequence.sampling.stop_token_ids)] += 1

        self.pool.hold(cached)
        request.pages = list(cached)
        request.prefilled = self.capacity[row] = len(cached) * self.page_size
        self._new_pages += [(row, index, page) for index, page in enumerate(cached)]
        while self.capacity[row] < len(request.token_ids):
            self.add_page(row)
        self._new_requests.append(
            NewRequest(
                row=row,
                sequence_id=sequence.id,
                token_ids=request.token_ids,
                prompt_len=request.prompt_len,
                sampling=sequence.sampling,
                logprobs=request.logprobs,
                grammar_id=request.grammar_id,
                observers=sequence.observers,
                parent_row=parent_row,
            )
        )

    def fork(self, beam: Request, parent_row: int, parent_pages: list[int]) -> bool:
        """Seat it on its parent's full pages and a copy of the last, if there is room."""
        if not self._free_rows or not self.pool.available:
            return False
        computed = len(beam.token_ids) - 1
        full = computed // self.page_size
        self.add(beam, parent_pages[:full], parent_row)
        assert beam.row is not None
        if computed % self.page_size:
            self._copied_pages.append((parent_pages[full], beam.pages[full]))
        beam.prefilled = computed
        self.decoding[beam.row] = True
        return True

    def add_page(self, row: int) -> None:
        pages = self.requests[row].pages
        pages.append(self.pool.allocate())
        self._new_pages.append((row, len(pages) - 1, pages[-1]))
        self.capacity[row] += self.page_size

    def advance_prefill(self, request: Request, computed: int) -> None:
        """Record that the KV of its first `computed` tokens is planned, and offer it to others."""
        pages = slice(request.prefilled // self.page_size, computed // self.page_size)
        request.prefilled = computed
        if self._caches_prefixes:
            self.pool.publish(request.pages[pages], request.page_hashes[pages])

    def remove(self, request: Request) -> None:
        """Free its row and pages. Tokens still in flight for it will be dropped."""
        row = request.row
        assert row is not None
        request.token_ids = self.tokens[row, : self.length[row]].copy()
        request.last_token_at = self.last_token_at[row]
        if (computed := len(request.token_ids) - 1) > request.prefilled and self.decoding[row]:
            self._name_pages(request, request.token_ids)
            self.advance_prefill(request, computed)
        if request.search:  # a beam may be seated, and then vacated, between two steps
            self._new_requests = [
                new_request for new_request in self._new_requests if new_request.row != row
            ]
            self._new_pages = [entry for entry in self._new_pages if entry[0] != row]
            self._copied_pages = [
                pair for pair in self._copied_pages if pair[1] != request.pages[-1]
            ]
        self.pool.release(request.pages)
        request.row, request.pages = None, []
        del self.requests[row]
        self.generation[row] = 0
        self.decoding[row] = False
        self.stop_id_users[list(request.sequence.sampling.stop_token_ids)] -= 1
        self._free_rows.append(row)
        self._removed_rows.append(row)

    def note_ended(self, request: Request) -> None:
        self._ended_ids.append(request.sequence.id)

    def note_evicted(self, grammar_id: int) -> None:
        """It travels with a step, so that it can't overtake a seat that needs the grammar."""
        self._evicted.append(grammar_id)

    def make_step(
        self, decode_rows: np.ndarray, chunks: list[Chunk], draft_limits: np.ndarray | None
    ) -> Step:
        pages = np.array(self._new_pages, np.int32).reshape(-1, 3).T
        changes = self._removed_rows, self._ended_ids, self._evicted, self._new_requests
        self._removed_rows, self._ended_ids, self._evicted, self._new_requests = [], [], [], []
        self._new_pages, copies, self._copied_pages = [], self._copied_pages, []
        return Step(*changes, pages, copies, decode_rows, chunks, draft_limits)

    def _name_pages(self, request: Request, token_ids: np.ndarray) -> None:
        if self._caches_prefixes:
            extend_page_hashes(
                request.page_hashes, token_ids, self.page_size, request.sequence.cache_salt
            )
