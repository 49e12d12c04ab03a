"""The table of rotary position embeddings."""

import math

import torch

from ...protocol.model import ModelConfig


def rope_table(shape: ModelConfig, length: int) -> torch.Tensor:
    """float32 [length, head_dim]: each position's cosines, then its sines."""
    exponents = torch.arange(0, shape.head_dim, 2, dtype=torch.float32) / shape.head_dim
    frequencies = 1.0 / shape.rope_theta**exponents
    if scaling := shape.rope_scaling:
        # Llama 3 slows the waves that turn only a few times over the original context.
        turns = frequencies * scaling.original_max_position_embeddings / (2 * math.pi)
        band = scaling.high_freq_factor - scaling.low_freq_factor
        kept = ((turns - scaling.low_freq_factor) / band).clamp(0, 1)
        frequencies = torch.lerp(frequencies / scaling.factor, frequencies, kept)
    angles = torch.outer(torch.arange(length, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1)
