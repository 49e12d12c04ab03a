"""Reads the ids that each token could have been drawn from, for the requests that return them.

Trainers normalise their own logprobs over these sets. The reference provider computes them beside
any other, outside the graphs, so a step without such a request costs nothing more.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch

from ...protocol.sampling_masks import pack_masks
from ...protocol.steps import NewRequest
from ..transfer import to_device, to_host
from .provider import Batch
from .tables import Tables
from .torch_provider import TorchProvider

_ROWS_AT_ONCE = 32  # sorting a row takes megabytes


@dataclass
class PendingSamplingMasks:
    """Valid once the step's event has completed."""

    logit_rows: np.ndarray
    bits: torch.Tensor  # uint8, on the host: a line of whole 64-bit words for each of those

    def collect(self, token_ids: np.ndarray, kept: np.ndarray) -> list[bytes | None]:
        """An entry for each logit row that is `kept`."""
        bits, drawn = self.bits.numpy(), token_ids[self.logit_rows].clip(min=0)
        # Another provider may round the edge of top_p's nucleus differently.
        bits[np.arange(len(bits)), drawn // 8] |= (1 << drawn % 8).astype(np.uint8)
        masks: list[bytes | None] = [None] * len(kept)
        for row, mask in zip(self.logit_rows, pack_masks(bits.view(np.uint64)), strict=True):
            masks[row] = mask
        return [mask for mask, keep in zip(masks, kept.tolist(), strict=True) if keep]


class SamplingMaskReader:
    def __init__(self, tables: Tables) -> None:
        self._provider = TorchProvider(tables)
        self.rows: set[int] = set()  # the table rows that want them

    def add(self, new_requests: list[NewRequest]) -> None:
        self.rows.update(each.row for each in new_requests if each.sampling.returns_mask)

    def read(
        self, rows: np.ndarray, logits: torch.Tensor, batch: Batch
    ) -> PendingSamplingMasks | None:
        """Call it before the draw, which changes the penalties' counts."""
        wanted = np.isin(rows, list(self.rows)).nonzero()[0]
        if not len(wanted):
            return None
        values = (1 << torch.arange(8, device=logits.device)).to(torch.uint8)
        bits = []
        for index in to_device(wanted, logits.device).split(_ROWS_AT_ONCE):
            part = replace(
                batch,
                rows=batch.rows[index],
                mask_index=batch.mask_index[index],
                offsets=batch.offsets[index],
            )
            support = self._provider.support(logits[index], part)
            padded = torch.nn.functional.pad(support, (0, -batch.token_count % 64))
            bits.append((padded.unflatten(1, (-1, 8)) * values).sum(2, dtype=torch.uint8))
        return PendingSamplingMasks(wanted, to_host(torch.cat(bits)))
