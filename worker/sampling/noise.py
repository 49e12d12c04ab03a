"""The sampling noise: a pure function of seed, position and token id.

Sampling uses the Gumbel-max trick in its exponential form. Each token gets independent Exp(1)
noise, and the token with the highest probability divided by noise is chosen.

The noise is generated top down. Each group of 64 ids first gets its minimum, and the id that has
it. The other 63 ids each add Exp(1) noise of their own to that minimum. Because the exponential
distribution is memoryless, the result is still independent Exp(1) noise. A provider can therefore
rule out a whole group from its best logit and one random word.

Random words come from SplitMix64, used as a counter-based generator.
"""

import numpy as np
import torch

GROUP = 64
# Each position has several random streams. Exponential noise takes two adjacent ones, for the
# groups and for the tokens. RESIDUAL_NOISE (two streams) and ACCEPTANCE serve rejection sampling.
GROUP_NOISE, TOKEN_NOISE, RESIDUAL_NOISE, ACCEPTANCE, STREAMS_PER_POSITION = 0, 1, 2, 4, 16
# SplitMix64's constants, as signed numbers.
GOLDEN = 0x9E3779B97F4A7C15 - 2**64
MIX_1 = 0xBF58476D1CE4E5B9 - 2**64
MIX_2 = 0x94D049BB133111EB - 2**64
UNIFORM_BITS = 23  # with 0.5 added, the most that float32 holds exactly


def exponential_noise(
    seeds: torch.Tensor, positions: torch.Tensor, token_count: int, stream: int = GROUP_NOISE
) -> torch.Tensor:
    """float32 [rows, token_count], all positive and finite."""
    groups = -(-token_count // GROUP)
    ids = torch.arange(groups * GROUP, device=seeds.device)
    streams = positions.long() * STREAMS_PER_POSITION + stream
    keys = random_words(seeds, 0)
    group_words = random_words(random_words(keys, streams + GROUP_NOISE)[:, None], ids[:groups])
    token_words = random_words(random_words(keys, streams + TOKEN_NOISE)[:, None], ids)
    extra = exponential(token_words).view(-1, groups, GROUP)
    extra.scatter_(2, group_words[:, :, None] & (GROUP - 1), 0.0)
    return extra.add_(exponential(group_words)[:, :, None] / GROUP).flatten(1)[:, :token_count]


def exponential_noise_of(
    seeds: torch.Tensor, positions: torch.Tensor, ids: torch.Tensor
) -> torch.Tensor:
    """The columns of `exponential_noise` for these int64 token ids."""
    streams, keys = positions.long() * STREAMS_PER_POSITION, random_words(seeds, 0)
    group_words = random_words(random_words(keys, streams + GROUP_NOISE)[:, None], ids // GROUP)
    extra = exponential(random_words(random_words(keys, streams + TOKEN_NOISE)[:, None], ids))
    extra.masked_fill_(group_words & (GROUP - 1) == ids % GROUP, 0.0)
    return extra.add_(exponential(group_words) / GROUP)


def acceptance(seeds: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """float32 [rows], uniform inside (0, 1)."""
    words = random_words(
        random_words(seeds, 0), positions.long() * STREAMS_PER_POSITION + ACCEPTANCE
    )
    return exponential(words).neg_().exp_()


def random_words(key: torch.Tensor, counter: torch.Tensor | int) -> torch.Tensor:
    """Output number `counter`, from 0, of SplitMix64 seeded with `key`."""
    word = key + (counter + 1) * GOLDEN
    if word.is_cpu:  # NumPy has unsigned shifts, which halves the passes
        unsigned = word.numpy().view(np.uint64)
        for shift, factor in (30, MIX_1), (27, MIX_2):
            unsigned ^= unsigned >> shift
            unsigned *= factor % 2**64
        unsigned ^= unsigned >> 31
        return word
    word.bitwise_xor_(_high_bits(word, 34)).mul_(MIX_1)
    word.bitwise_xor_(_high_bits(word, 37)).mul_(MIX_2)
    return word.bitwise_xor_(_high_bits(word, 33))


def exponential(words: torch.Tensor) -> torch.Tensor:
    """Exp(1) from a uniform that is never 0 or 1."""
    return _high_bits(words, UNIFORM_BITS).float().add_(0.5).mul_(2.0**-UNIFORM_BITS).log_().neg_()


def _high_bits(words: torch.Tensor, count: int) -> torch.Tensor:
    return (words >> (64 - count)).bitwise_and_(2**count - 1)  # torch's shift is arithmetic
