"""Who holds which row and pages, and what the workers have yet to hear of it."""

import numpy as np

from ..protocol.settings import Settings
from ..protocol.steps import Chunk, Seat, Step
from .job import Job
from .pages import PagePool, extend_digests


class Seating:
    """Per-row state is kept in columns, so that a step's work on all rows is array work."""

    def __init__(self, settings: Settings, vocab_size: int) -> None:
        rows, max_len = settings.max_num_seqs, settings.max_model_len
        assert rows and max_len and settings.kv_cache_tokens
        self.page_size = settings.block_size
        self.pool = PagePool(settings.kv_cache_tokens // self.page_size)
        self._caches_prefixes = settings.enable_prefix_caching
        self._free_rows = list(range(rows))[::-1]
        self._seatings = 0

        self.jobs: dict[int, Job] = {}  # by row
        self.tokens = np.empty((rows, max_len), np.int32)
        self.length = np.zeros(rows, np.int32)  # committed tokens, the prompt's included
        self.ahead = np.zeros(rows, np.int32)  # the most that steps in flight may add
        self.limit = np.zeros(rows, np.int32)  # the length at which it ends
        self.capacity = np.zeros(rows, np.int32)  # tokens that its pages hold
        self.decoding = np.zeros(rows, bool)
        self.searching = np.zeros(rows, bool)  # it is a beam
        self.ticket = np.zeros(rows, np.int64)  # tells a row's occupants apart; 0 when vacant
        self.sequence_id = np.zeros(rows, np.int64)
        self.front = np.zeros(rows, np.int32)
        self.stalled_since = np.full(rows, np.inf)  # when it began to sit steps out
        self.last_token_at = np.zeros(rows)  # at first, when it arrived
        self.awaits_first = np.zeros(rows, bool)  # it has no output yet
        self.stop_id_users = np.zeros(vocab_size, np.int32)  # by token id

        self._vacated_rows: list[int] = []
        self._ended_ids: list[int] = []
        self._evicted: list[int] = []
        self._seats: list[Seat] = []
        self._new_pages: list[tuple[int, int, int]] = []
        self._copied_pages: list[tuple[int, int]] = []

    def find_room(self, job: Job) -> list[int] | None:
        """The cached pages that `job` would start from, or None if it doesn't fit now."""
        if not self._free_rows:
            return None
        self._name_pages(job, job.token_ids)
        cached = self.pool.lookup(job.digests[: job.reusable_tokens // self.page_size])
        needed = -(-len(job.token_ids) // self.page_size) - len(cached)
        # A spare page for each running row, or it would be preempted as soon as it is seated.
        return cached if needed + len(self.jobs) <= self.pool.available_beside(cached) else None

    def seat(self, job: Job, cached: list[int], parent_row: int | None = None) -> None:
        """Give it a row, and pages for all its known tokens."""
        sequence = job.sequence
        row = job.row = self._free_rows.pop()
        self.jobs[row] = job
        self._seatings += 1
        self.ticket[row] = self._seatings
        self.tokens[row, : len(job.token_ids)] = job.token_ids
        self.length[row] = len(job.token_ids)
        self.ahead[row] = 0
        self.limit[row] = job.prompt_len + sequence.sampling.max_tokens
        self.searching[row] = job.search is not None
        if job.search:
            self.limit[row] = len(job.token_ids) + 1
        self.sequence_id[row] = sequence.id
        self.front[row] = sequence.front
        self.stalled_since[row] = np.inf
        self.last_token_at[row] = job.last_token_at
        self.awaits_first[row] = len(job.token_ids) == job.prompt_len
        self.stop_id_users[list(sequence.sampling.stop_token_ids)] += 1

        self.pool.hold(cached)
        job.pages = list(cached)
        job.prefilled = self.capacity[row] = len(cached) * self.page_size
        self._new_pages += [(row, index, page) for index, page in enumerate(cached)]
        while self.capacity[row] < len(job.token_ids):
            self.add_page(row)
        self._seats.append(
            Seat(
                row=row,
                sequence_id=sequence.id,
                token_ids=job.token_ids,
                prompt_len=job.prompt_len,
                sampling=sequence.sampling,
                logprobs=job.logprobs,
                grammar_id=job.grammar_id,
                observers=sequence.observers,
                parent_row=parent_row,
            )
        )

    def fork(self, beam: Job, parent_row: int, parent_pages: list[int]) -> bool:
        """Seat it on its parent's full pages and a copy of the last, if there is room."""
        if not self._free_rows or not self.pool.available:
            return False
        computed = len(beam.token_ids) - 1
        full = computed // self.page_size
        self.seat(beam, parent_pages[:full], parent_row)
        assert beam.row is not None
        if computed % self.page_size:
            self._copied_pages.append((parent_pages[full], beam.pages[full]))
        beam.prefilled = computed
        self.decoding[beam.row] = True
        return True

    def add_page(self, row: int) -> None:
        pages = self.jobs[row].pages
        pages.append(self.pool.allocate())
        self._new_pages.append((row, len(pages) - 1, pages[-1]))
        self.capacity[row] += self.page_size

    def advance_prefill(self, job: Job, computed: int) -> None:
        """Record that the KV of its first `computed` tokens is planned, and offer it to others."""
        pages = slice(job.prefilled // self.page_size, computed // self.page_size)
        job.prefilled = computed
        if self._caches_prefixes:
            self.pool.publish(job.pages[pages], job.digests[pages])

    def vacate(self, job: Job) -> None:
        """Free its row and pages. Tokens still in flight for it will be dropped."""
        row = job.row
        assert row is not None
        job.token_ids = self.tokens[row, : self.length[row]].copy()
        job.last_token_at = self.last_token_at[row]
        if (computed := len(job.token_ids) - 1) > job.prefilled and self.decoding[row]:
            self._name_pages(job, job.token_ids)
            self.advance_prefill(job, computed)
        if job.search:  # a beam may be seated, and then vacated, between two steps
            self._seats = [seat for seat in self._seats if seat.row != row]
            self._new_pages = [entry for entry in self._new_pages if entry[0] != row]
            self._copied_pages = [pair for pair in self._copied_pages if pair[1] != job.pages[-1]]
        self.pool.release(job.pages)
        job.row, job.pages = None, []
        del self.jobs[row]
        self.ticket[row] = 0
        self.decoding[row] = False
        self.stop_id_users[list(job.sequence.sampling.stop_token_ids)] -= 1
        self._free_rows.append(row)
        self._vacated_rows.append(row)

    def note_ended(self, job: Job) -> None:
        self._ended_ids.append(job.sequence.id)

    def note_evicted(self, grammar_id: int) -> None:
        """It travels with a step, so that it can't overtake a seat that needs the grammar."""
        self._evicted.append(grammar_id)

    def make_step(
        self, decode_rows: np.ndarray, chunks: list[Chunk], draft_limits: np.ndarray | None
    ) -> Step:
        pages = np.array(self._new_pages, np.int32).reshape(-1, 3).T
        changes = self._vacated_rows, self._ended_ids, self._evicted, self._seats
        self._vacated_rows, self._ended_ids, self._evicted, self._seats = [], [], [], []
        self._new_pages, copies, self._copied_pages = [], self._copied_pages, []
        return Step(*changes, pages, copies, decode_rows, chunks, draft_limits)

    def _name_pages(self, job: Job, token_ids: np.ndarray) -> None:
        if self._caches_prefixes:
            extend_digests(job.digests, token_ids, self.page_size, job.sequence.cache_salt)
