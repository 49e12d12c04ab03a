"""What the grammars allow in one step."""

from dataclasses import dataclass

import numpy as np
import torch


@dataclass(frozen=True)
class Masks:
    # int32 [masks, ceil(vocab_size / 32)] on the host, pinned on a GPU; a set bit allows its
    # token. At most `max_num_seqs` masks, not to be rewritten until the draw is settled.
    bits: torch.Tensor
    index: np.ndarray  # int32 [rows]: the row of `bits`, which rows may share, or -1 for none
    late: np.ndarray  # bool [rows]: the mask isn't ready, so the row sits this step out
