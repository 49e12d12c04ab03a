"""Decides when a short prompt is cut into small chunks that piggyback on decoding steps.

Decoding waits for memory, so such a chunk costs less than its share of a large prefill step.
"""

from ..protocol.model import ModelSpec
from .request import Request, WaitingQueue
from .request_table import RequestTable

MAX_TOKENS = 1024  # that the prompt has left to prefill
MIN_HIT_RATIO = 4  # of its cached tokens to those, as in a chat's turn
MIN_DECODING_RATIO = 8  # of the decoding rows' contexts to its own, or they hide too little
_SLACK = 1.25
_RECENT_REPLIES = 16


class PiggybackPolicy:
    def __init__(self, spec: ModelSpec, table: RequestTable, waiting: WaitingQueue) -> None:
        self._step_tokens, self._table, self._waiting = spec.piggyback_step_tokens, table, waiting
        self._reply_length = 0.0  # a moving average

    def note_reply(self, length: int) -> None:
        self._reply_length += (length - self._reply_length) / _RECENT_REPLIES

    def budget(self, num_decoding: int) -> int:
        """The prompt tokens that a step can hide. 0 for none, or too few to be worth cutting."""
        return self._step_tokens - num_decoding if 0 < 2 * num_decoding <= self._step_tokens else 0

    def chunk_size(self, request: Request, computed: int, budget: int, used: int) -> int:
        """What a step takes of the request, after `used` of its `budget`. 0 if it doesn't suit."""
        table, left = self._table, len(request.token_ids) - computed
        # Were every request followed by one like this, the steps of a reply must hold them all.
        # Otherwise the queue would grow, and large steps are better.
        demand = (len(table.requests) + len(self._waiting)) * left
        if (
            left > min(MAX_TOKENS, computed // MIN_HIT_RATIO)
            or demand > _SLACK * budget * self._reply_length
            or int(table.length[table.decoding].sum()) < MIN_DECODING_RATIO * computed
            or request.sequence.images  # some can't be cut
        ):
            return 0
        # A small rest isn't worth a step of its own, since each chunk reads the whole context.
        is_last = not len(self._waiting) and used + left <= _SLACK * budget
        return left if is_last else min(left, budget - used)
