"""What a forward pass is given. It is passed explicitly, and never kept in a global."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from ..protocol.steps import Chunk

if TYPE_CHECKING:
    from .attention.backend import AttentionPlan
    from .attention.delta_backend import DeltaPlan
    from .layers.decoder_layer import DecoderLayer
    from .layers.rotary import Rotary


class TokenInputs:
    """What the host says of each token: first those that decode, then the chunks', then padding.

    The host doesn't know a decoding row's last token or its position yet, since the step that
    samples it is still running. `Ops.prepare_inputs` looks both up on the device.
    """

    def __init__(self, packed: torch.Tensor) -> None:
        self.packed = packed  # int32 [4, tokens], so that one copy uploads all four lines

    @staticmethod
    def pack_decoding(
        rows: np.ndarray, offsets: np.ndarray | int, draft_ids: np.ndarray | int
    ) -> np.ndarray:
        packed = np.empty((4, len(rows)), np.int32)
        packed[0], packed[1], packed[2], packed[3] = rows, offsets, 1, draft_ids
        return packed

    @staticmethod
    def pack(
        size: int,
        padding_row: int,
        decoding: np.ndarray | None = None,
        chunks: Sequence[Chunk] = (),
    ) -> np.ndarray:
        """Padded to `size` and a little beyond, so that each line starts at an aligned address."""
        packed = np.array([[padding_row], [0], [0], [-1]], np.int32).repeat(-(-size // 4) * 4, 1)
        first = 0 if decoding is None else decoding.shape[1]
        if decoding is not None:
            packed[:, :first] = decoding
        for chunk in chunks:
            tokens = slice(first, first := first + chunk.count)
            packed[0, tokens] = chunk.row
            packed[1, tokens] = np.arange(chunk.start, chunk.start + chunk.count)
        return packed

    @property
    def rows(self) -> torch.Tensor:
        return self.packed[0]

    @property
    def offsets(self) -> torch.Tensor:
        """The position; for a token that decodes, counted from its row's last token."""
        return self.packed[1]

    @property
    def decodes(self) -> torch.Tensor:
        """1 for a row's last token and its drafts, and 0 for prefill and padding."""
        return self.packed[2]

    @property
    def draft_ids(self) -> torch.Tensor:
        """A draft token's id, and -1 for a token that its row already holds."""
        return self.packed[3]


class QKV(NamedTuple):
    """Each is [tokens, heads, head_dim]. Keys and values are as they were cached."""

    queries: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    gates: torch.Tensor | None = None  # their sigmoids multiply the output

    def select(self, tokens: torch.Tensor) -> "QKV":
        """These tokens' queries, for attention that reads all keys and values from the cache."""
        gates = None if self.gates is None else self.gates.index_select(0, tokens)
        return QKV(self.queries.index_select(0, tokens), self.keys[:0], self.values[:0], gates)


class Rotations(NamedTuple):
    cos_sin: torch.Tensor  # float32 [tokens, rotary_dim]: cosines, then sines
    query_scales: torch.Tensor | None = None  # float32 [tokens]


class ImageFeatures(NamedTuple):
    is_image: torch.Tensor  # bool [tokens]
    # [tokens, n, hidden], and zeros for text: the embedding, then what is added after each layer.
    values: torch.Tensor


# From tokens' rows and positions, the plans of every attention back end.
PlanAttention = Callable[[torch.Tensor, torch.Tensor], "list[AttentionPlan]"]


@dataclass
class ForwardBatch:
    """The tensors are on the device, int32, with an entry for each token."""

    rows: torch.Tensor  # in the `RowTables`; padding has their padding row
    token_ids: torch.Tensor
    positions: torch.Tensor
    slots: Sequence[torch.Tensor]  # by page table: where in the KV cache its keys and values go
    attention: "list[AttentionPlan]"  # by `LayerCache.backend_index`
    plan_decoding: PlanAttention
    # The tokens whose hidden states are wanted. None for all.
    output_indices: torch.Tensor | None = None
    rotations: "dict[Rotary, Rotations]" = field(default_factory=dict)  # filled by the model
    images: ImageFeatures | None = None  # with a vision tower, in steps that have chunks
    # With M-RoPE: [tokens], or [tokens, pairs] with a position for each pair of dimensions.
    rope_positions: torch.Tensor | None = None
    layer_inputs: torch.Tensor | None = None  # [tokens, layers, size]: per-layer embeddings
    routed_experts: dict[int, torch.Tensor] | None = None  # if given, MoE layers add their ids
    adapter_slots: torch.Tensor | None = None  # with --enable-lora
    recurrence: "DeltaPlan | None" = None  # for a model with recurrent layers
    # For a draft head: where to copy these layers' inputs.
    taps: "dict[DecoderLayer, list[torch.Tensor]]" = field(default_factory=dict)

    @classmethod
    def without_attention(
        cls,
        rows: torch.Tensor,
        token_ids: torch.Tensor,
        positions: torch.Tensor,
        slots: Sequence[torch.Tensor],
    ) -> "ForwardBatch":
        return cls(rows, token_ids, positions, slots, [], lambda *_: [])

    def of_outputs(self) -> "ForwardBatch":
        """The batch of the wanted tokens, as if each decoded. It voids this batch's plans."""
        rows, positions = self.rows[self.output_indices], self.positions[self.output_indices]
        attention = self.plan_decoding(rows, positions)
        inputs, adapter_slots = (
            None if each is None else each[self.output_indices]
            for each in (self.layer_inputs, self.adapter_slots)
        )
        batch = replace(self, rows=rows, positions=positions, attention=attention)
        return replace(batch, layer_inputs=inputs, adapter_slots=adapter_slots)
