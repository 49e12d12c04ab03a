"""Decides when a short prompt is cut into small chunks that piggyback on decoding steps.

Decoding waits for memory, so such a chunk costs less than its share of a large prefill step.
"""

from ..protocol.model import MAX_OVERLAPPED_PAIRS, ModelSpec
from .request import Request, WaitingQueue
from .request_table import RequestTable

MAX_TOKENS = 1024  # that the prompt has left to prefill
MIN_HIT_RATIO = 4  # of its cached tokens to those, as in a chat's turn
MIN_DECODING_RATIO = 8  # of the decoding rows' contexts to its own, or they hide too little
_MAX_LOAD = 1.25  # above 1, since the requests that wait don't all decode at once
_MAX_OVERRUN = 1.25  # of a step's budget
_RECENT_REPLIES = 16


class PiggybackPolicy:
    def __init__(self, spec: ModelSpec, table: RequestTable, waiting: WaitingQueue) -> None:
        self._step_tokens, self._table, self._waiting = spec.piggyback_step_tokens, table, waiting
        self._reply_length = 0.0  # a moving average

    def note_reply(self, length: int) -> None:
        self._reply_length += (length - self._reply_length) / _RECENT_REPLIES

    def is_full(self, step_tokens: int) -> bool:
        return step_tokens >= self._step_tokens

    def chunk_size(self, request: Request, computed: int, num_decoding: int, used: int) -> int:
        """What a step with `used` prompt tokens takes of the request. 0 if it can't piggyback."""
        if not 0 < num_decoding <= (budget := self._step_tokens - num_decoding):
            return 0
        table, length = self._table, len(request.token_ids)
        left, requests = length - computed, len(table.requests) + len(self._waiting)
        if (
            left > min(MAX_TOKENS, computed // MIN_HIT_RATIO)
            or min(left, budget) * length > MAX_OVERLAPPED_PAIRS
            # A reply's steps must hold such a turn for every request, or the queue would grow.
            or requests * left > _MAX_LOAD * budget * self._reply_length
            or int(table.length[table.decoding].sum()) < MIN_DECODING_RATIO * computed
            or request.sequence.images  # some can't be cut
        ):
            return 0
        # A small rest isn't worth a step of its own, since each chunk reads the whole context.
        is_last = not len(self._waiting) and used + left <= _MAX_OVERRUN * budget
        return left if is_last else min(left, budget - used)
