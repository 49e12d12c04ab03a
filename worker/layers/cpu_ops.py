"""`Ops` on a CPU, in the forms that are quickest for a few tokens.

Each matrix evicts torch's code from the caches, so even a view costs microseconds. These forms
therefore make few calls.
"""

import math

import torch

from ..forward_batch import Rotations, TokenInputs
from ..rows import RowTables
from .ops import LinearWeights, NormWeights, Ops, Residual

_FEW_ROWS = 128
_ZERO = torch.zeros((), device="cpu")


class CpuOps(Ops):
    def __init__(self) -> None:
        # The last rotations, with a cosine and a signed sine for each dimension.
        self._widened: tuple[Rotations, torch.Tensor, torch.Tensor] | None = None

    def add_norm(
        self,
        x: Residual,
        norm: NormWeights,
        base: torch.Tensor | None = None,
        multiplier: torch.Tensor | None = None,
    ) -> torch.Tensor:
        stream, width = x.stream, x.stream.shape[-1]
        if stream.numel() != width or norm.offset or base is not None or multiplier is not None:
            return super().add_norm(x, norm, base, multiplier)
        if x.pending is not None:
            stream.add_(x.pending, alpha=x.pending_scale)
        mean_square = torch.linalg.vector_norm(stream).item() ** 2 / width
        scale = norm.scale / math.sqrt(mean_square + norm.eps)
        return torch.addcmul(_ZERO, stream, norm.weight, value=scale)

    def linear(
        self, x: torch.Tensor, layer: LinearWeights, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        (rows, depth), weight = x.shape, layer.weight
        if rows == 1:  # MKL's GEMV may use only one thread, so each thread gets a batch of lines
            parts = math.gcd(torch.get_num_threads(), weight.shape[0])
            columns = x.as_strided((parts, depth, 1), (0, x.stride(1), depth))
            product = torch.bmm(weight.view(parts, -1, depth), columns).view(1, -1)
        elif rows <= _FEW_ROWS:  # MKL is up to twice as quick with the weights on the left
            product = torch.mm(weight, x.T).T
        else:
            return super().linear(x, layer, out)
        out = product.contiguous() if out is None else out.copy_(product)
        return out if layer.bias is None else out.add_(layer.bias)

    def prepare_inputs(self, tables: RowTables, inputs: TokenInputs) -> tuple[torch.Tensor, ...]:
        """Each layer's write to the cache needs the slots in int64."""
        token_ids, positions, *slots = super().prepare_inputs(tables, inputs)
        return token_ids, positions, *(each.long() for each in slots)

    def rotate(self, qk: torch.Tensor, rotations: Rotations) -> torch.Tensor:
        if qk.shape[2] != rotations.cos_sin.shape[1]:
            return super().rotate(qk, rotations)
        if self._widened is None or self._widened[0] is not rotations:
            cos, sin = rotations.cos_sin[:, None].chunk(2, dim=-1)
            self._widened = rotations, torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
        _, cos, sin = self._widened
        return qk.roll(qk.shape[2] // 2, 2).mul_(sin).addcmul_(qk, cos)
