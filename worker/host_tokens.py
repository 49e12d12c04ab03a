"""The host's copy of each row's tokens, for grammar matchers and draft proposers."""

import numpy as np

from ..protocol.steps import NewRequest


class HostTokenTable:
    """Holds only collected tokens, so it is one step behind the device's tables."""

    def __init__(self, rows: int, max_len: int) -> None:
        self.tokens = np.empty((rows, max_len + 2), np.int32)  # 2 steps may overrun
        self.lengths = np.zeros(rows, np.int32)
        self.prompt_lens = np.zeros(rows, np.int32)

    def add(self, new_requests: list[NewRequest]) -> None:
        for request in new_requests:
            self.tokens[request.row, : len(request.token_ids)] = request.token_ids
            self.lengths[request.row] = len(request.token_ids)
            self.prompt_lens[request.row] = request.prompt_len

    def append(self, rows: np.ndarray, token_ids: np.ndarray, offsets: np.ndarray | int) -> None:
        """One entry for each token. `offsets` counts its row's tokens that come before it."""
        self.tokens[rows, self.lengths[rows] + offsets] = token_ids
        np.add.at(self.lengths, rows, np.int32(1))  # a Python int takes a slow path

    def since(self, row: int, start: int) -> list[int]:
        token_ids: list[int] = self.tokens[row, start : self.lengths[row]].tolist()
        return token_ids
