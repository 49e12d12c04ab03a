"""The rows of the running requests. State is in columns, so a step's work is NumPy work."""

import numpy as np

from ..protocol.model import ModelInfo
from ..protocol.settings import EngineConfig
from ..protocol.stopping import StopRule
from .request import Request


class RequestTable:
    """Anyone may read the columns. Only its own methods write them."""

    def __init__(self, config: EngineConfig, model: ModelInfo) -> None:
        rows = config.max_num_seqs
        self._eos_ids = model.eos_ids
        self._free_rows = list(range(rows))[::-1]
        self._generations = 0

        self.requests: dict[int, Request] = {}  # by row
        self.stop_rules: dict[int, StopRule] = {}
        self.tokens = np.empty((rows, config.max_model_len), np.int32)
        self.length = np.zeros(rows, np.int32)  # committed tokens, the prompt's included
        self.num_pending_tokens = np.zeros(rows, np.int32)  # the most that steps in flight add
        self.max_length = np.zeros(rows, np.int32)  # it decodes no further in this row
        self.decoding = np.zeros(rows, bool)  # its prefill has been scheduled to the end
        self.is_beam = np.zeros(rows, bool)
        # Differs for each request that has held the row, so that a late report can't be
        # mistaken for the next holder's. 0 while the row is free.
        self.generation = np.zeros(rows, np.int64)
        self.sequence_id = np.zeros(rows, np.int64)
        self.front = np.zeros(rows, np.int32)
        self._last_token_at = np.zeros(rows)  # before the first token, when it arrived
        self._awaits_first_token = np.zeros(rows, bool)
        # By token id: how many rows it might stop. Few tokens then need a look at a `StopRule`.
        self.stop_id_users = np.zeros(model.vocab_size, np.int32)
        self.stop_id_users[list(model.eos_ids)] += 1

    @property
    def full(self) -> bool:
        return not self._free_rows

    def add(self, request: Request, max_length: int) -> int:
        sequence, length = request.sequence, len(request.token_ids)
        row = request.row = self._free_rows.pop()
        self.requests[row] = request
        self.stop_rules[row] = StopRule(sequence.sampling, self._eos_ids, bool(sequence.constraint))
        self._generations += 1
        self.generation[row] = self._generations
        self.tokens[row, :length] = request.token_ids
        self.length[row] = length
        self.num_pending_tokens[row] = 0
        self.max_length[row] = max_length
        self.is_beam[row] = request.search is not None
        self.sequence_id[row] = sequence.id
        self.front[row] = sequence.front
        self._last_token_at[row] = request.last_token_at
        self._awaits_first_token[row] = length == request.prompt_len
        self.stop_id_users[list(sequence.sampling.stop_token_ids)] += 1
        return row

    def remove(self, row: int) -> None:
        """The request takes its committed tokens along. Those still in flight will be dropped."""
        request = self.requests.pop(row)
        del self.stop_rules[row]
        request.row = None
        request.token_ids = self.tokens[row, : self.length[row]].copy()
        request.last_token_at = self._last_token_at[row]
        self.generation[row] = 0
        self.decoding[row] = False
        self.stop_id_users[list(request.sequence.sampling.stop_token_ids)] -= 1
        self._free_rows.append(row)

    def start_decoding(self, row: int) -> None:
        self.decoding[row] = True

    def stop_decoding(self, row: int) -> None:
        """The request keeps its row and its pages."""
        self.max_length[row] = self.length[row]

    def add_pending_tokens(self, rows: np.ndarray, counts: np.ndarray) -> None:
        self.num_pending_tokens[rows] += counts

    def append_tokens(self, rows: np.ndarray, positions: np.ndarray, token_ids: np.ndarray) -> None:
        """The arrays have an entry for each token."""
        self.tokens[rows, positions] = token_ids
        np.add.at(self.length, rows, np.int32(1))

    def time_tokens(self, rows: np.ndarray, now: float) -> tuple[np.ndarray, np.ndarray]:
        """These rows got tokens now. Returns how long each waited, and which got their first."""
        waits, first = now - self._last_token_at[rows], self._awaits_first_token[rows]
        self._last_token_at[rows] = now
        if np.count_nonzero(first):
            self._awaits_first_token[rows] = False
        return waits, first
