"""What a mixture-of-experts layer consists of, and its arithmetic in plain torch."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch.nn import functional

if TYPE_CHECKING:
    from ..quantization.gemm import QuantizedGemm
    from .ops import Activation

MXFP4_BLOCK = 32  # weights that share a scale
MXFP4_SCALES_ALIGNMENT = 16  # rows of scales are padded to it, so that kernels can load them whole
_E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
_E2M1 += [-value for value in _E2M1]
_MXFP4_PAIRS = torch.tensor([[_E2M1[byte % 16], _E2M1[byte // 16]] for byte in range(256)])


def repack_mxfp4(blocks: torch.Tensor) -> torch.Tensor:
    """Reorder the nibbles of each stored block: uint8 [..., 16], the low nibble first.

    Weight 8j + 2w + h goes to nibble 4h + j of word w. A word is then just what one thread gives
    to a tensor core, and each of its pairs lies 16 bits apart.
    """
    stored = blocks.unflatten(-1, (4, 4)).transpose(-1, -2)  # [..., w, j]
    even, odd = stored[..., ::2], stored[..., 1::2]
    return torch.cat([even & 15 | odd << 4, even >> 4 | odd & 240], -1).flatten(-2)


class Routing(NamedTuple):
    """How a router's logits become experts and their weights.

    Weights are a softmax of the logits. With a `selection_bias` they are sigmoids instead, and the
    bias is added only to choose.
    """

    top_k: int
    renormalize: bool = True  # the chosen experts' weights are made to sum to 1
    selection_bias: torch.Tensor | None = None  # float32 [experts]
    groups: int = 1  # only the experts of the best `kept_groups` can be chosen
    kept_groups: int = 1
    scale: float = 1.0
    expert_scales: torch.Tensor | None = None  # [experts]
    # The last expert is shared: every token's further choice, weighted by its logit's sigmoid.
    has_shared: bool = False

    def choose(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's experts, best first, and their weights."""
        if self.has_shared:
            ids, weights = self._replace(has_shared=False).choose(logits[:, :-1])
            ids = functional.pad(ids, (0, 1), value=logits.shape[1] - 1)
            return ids, torch.cat([weights, logits[:, -1:].sigmoid()], 1)
        if self.selection_bias is None:
            weights, scores = logits.softmax(1), logits
        else:
            weights = logits.sigmoid()
            scores = weights + self.selection_bias
        if self.groups > 1:
            grouped = scores.unflatten(1, (self.groups, -1))
            worst = grouped.topk(2).values.sum(2).argsort(1, descending=True)[:, self.kept_groups :]
            dropped = torch.zeros(grouped.shape[:2], dtype=torch.bool, device=logits.device)
            dropped.scatter_(1, worst, True)
            scores = grouped.masked_fill(dropped[:, :, None], -torch.inf).flatten(1)
        ids = scores.topk(self.top_k).indices
        weights = weights.gather(1, ids)
        if self.renormalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        if self.expert_scales is not None:
            weights = weights * self.expert_scales[ids]
        return ids, weights * self.scale


class ExpertWeights(NamedTuple):
    """One projection of all of a rank's experts."""

    weight: torch.Tensor  # [experts, outputs, inputs]; in MXFP4, uint8 from `repack_mxfp4`
    # For MXFP4, uint8 [experts, outputs, inputs / 32, padded]. For FP8 blocks, see `kernels.fp8`.
    scales: torch.Tensor | None
    bias: torch.Tensor | None  # [experts, outputs]
    gemm: "QuantizedGemm | None" = None  # for other quantised formats; `weight` is then empty

    @property
    def is_mxfp4(self) -> bool:
        return self.weight.dtype == torch.uint8

    def project(self, expert: int, x: torch.Tensor) -> torch.Tensor:
        weight = self.weight[expert]
        if self.scales is not None:
            words = _MXFP4_PAIRS.to(x)[weight.int()].view(len(weight), -1, 4, 2, 4)
            blocks = words.permute(0, 1, 4, 2, 3).flatten(2)
            exponents = self.scales[expert, :, : blocks.shape[1], None].to(x) - 127
            weight = blocks.mul_(exponents.exp2()).flatten(1)
        return functional.linear(x, weight, None if self.bias is None else self.bias[expert])


class Experts(NamedTuple):
    gate_up: ExpertWeights  # an expert's rows are its gate's, and then its up projection's
    down: ExpertWeights
    activation: "Activation"
    local: range  # this rank's experts
    total: int

    @property
    def inner_size(self) -> int:
        return self.gate_up.weight.shape[1] // 2

    def run(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """This rank's part of each token's weighted sum. Only chosen experts are computed."""
        out = torch.zeros_like(x)
        for chosen in ids.unique().tolist():
            if chosen in self.local:
                tokens, ranks = (ids == chosen).nonzero(as_tuple=True)
                expert = chosen - self.local.start
                inner = self.activation(*self.gate_up.project(expert, x[tokens]).chunk(2, dim=-1))
                output = self.down.project(expert, inner) * weights[tokens, ranks, None]
                out.index_add_(0, tokens, output)
        return out
