"""Rotary position embeddings: a table of cosines and sines, which the attention layers share."""

import math

import torch

from ..forward_batch import ForwardBatch, Rotations
from ..models.rope_config import RopeConfig
from ..rows import RowTables


class Rotary:
    def __init__(self, rope: RopeConfig, head_dim: int, tables: RowTables) -> None:
        self._lengths = tables.lengths
        max_len, dim = tables.max_len, rope.rotary_dim(head_dim)
        original = rope.original_max_position_embeddings
        # LongRoPE chooses its frequencies by the sequence's length, as transformers does. The
        # table then has the short sequences' positions first, and the long ones' after them.
        switches = rope.rope_type == "longrope" and max_len > original
        self.switch_length = original if switches else None
        angles = _angles(frequencies(rope, dim), original if switches else max_len)
        if switches:
            angles = torch.cat([angles, _angles(frequencies(rope, dim, long=True), max_len)])
        table = torch.cat([angles.cos(), angles.sin()], dim=1) * attention_factor(rope)
        self._table = table.to(tables.device)
        self._query_scales = None
        if beta := rope.llama_4_scaling_beta:  # queries grow with each original context passed
            scales = 1 + beta * (torch.arange(max_len) // original).log1p()
            self._query_scales = scales.to(tables.device)

    def look_up(self, batch: ForwardBatch) -> Rotations:
        lines = batch.positions if batch.rope_positions is None else batch.rope_positions
        if lines.ndim > 1:
            return Rotations(self._table.gather(0, lines.repeat(1, 2).long()))
        if self.switch_length:
            is_long = self._lengths.index_select(0, batch.rows) > self.switch_length
            lines = lines + is_long * self.switch_length
        scales = self._query_scales
        scales = None if scales is None else scales.index_select(0, batch.positions)
        return Rotations(self._table.index_select(0, lines), scales)


def frequencies(rope: RopeConfig, dim: int, long: bool = False) -> torch.Tensor:
    """Radians a position, for each pair of dimensions."""
    plain: torch.Tensor = 1.0 / rope.rope_theta ** (torch.arange(0, dim, 2).float() / dim)
    match rope.rope_type:
        case "linear":
            return plain / rope.factor
        case "proportional":  # only the first pairs turn, at the frequencies of a whole head
            turning = torch.arange(dim // 2) < int(rope.partial_rotary_factor * dim // 2)
            return plain * turning / (rope.factor or 1)
        case "longrope":
            return plain / torch.tensor(rope.long_factor if long else rope.short_factor)
        case "llama3":
            # Slows the pairs that turn only a few times over the original context.
            turns = plain * rope.original_max_position_embeddings / (2 * math.pi)
            band = rope.high_freq_factor - rope.low_freq_factor
            kept = ((turns - rope.low_freq_factor) / band).clamp(0, 1)
            return torch.lerp(plain / rope.factor, plain, kept)
        case "yarn":
            return torch.lerp(plain, plain / rope.factor, _yarn_ramp(rope, dim))
    return plain


def attention_factor(rope: RopeConfig) -> float:
    """Scales queries and keys, to offset the flatter attention of a longer context."""
    if rope.rope_type not in ("yarn", "longrope"):
        return 1.0
    if rope.attention_factor:
        return rope.attention_factor
    stretch = math.log(max(rope.factor, 1))
    if rope.rope_type == "longrope":
        return math.sqrt(1 + stretch / math.log(rope.original_max_position_embeddings))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + 0.1 * rope.mscale * stretch) / (1 + 0.1 * rope.mscale_all_dim * stretch)
    return 1 + 0.1 * stretch


def _yarn_ramp(rope: RopeConfig, dim: int) -> torch.Tensor:
    """How far each pair is slowed: 0 if it turns `beta_fast` times a context, 1 at `beta_slow`."""

    def pair_with(turns: float) -> float:
        wavelength = rope.original_max_position_embeddings / turns
        return dim / 2 * math.log(wavelength / (2 * math.pi), rope.rope_theta)

    first, last = pair_with(rope.beta_fast), pair_with(rope.beta_slow)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    return ((torch.arange(dim // 2) - first) / ((last - first) or 0.001)).clamp(0, 1)


def _angles(radians: torch.Tensor, length: int) -> torch.Tensor:
    return torch.outer(torch.arange(length, dtype=torch.float32), radians)
