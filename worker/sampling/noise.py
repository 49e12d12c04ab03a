"""The noise of every draw: a pure function of seed, position and token id.

A draw is a race. Each token gets an independent Exp(1) time, and the lowest time divided by
probability wins; this is Gumbel-max with the logarithm taken late. Times are made top down: each
group of 64 ids first gets its lowest time and the id that holds it, and the other 63 add a time of
their own, which leaves them independent because Exp(1) has no memory. A provider can therefore
rule out a whole group from its best logit and one random word. Words come from SplitMix64.
"""

import torch

GROUP = 64
# The purposes of a position's streams. Times take two: the groups', and then the tokens'.
GROUP_NOISE, TOKEN_NOISE, RESIDUAL_NOISE, ACCEPTANCE, PURPOSES = 0, 1, 2, 4, 16
# SplitMix64's constants, as signed numbers.
GOLDEN = 0x9E3779B97F4A7C15 - 2**64
MIX_1 = 0xBF58476D1CE4E5B9 - 2**64
MIX_2 = 0x94D049BB133111EB - 2**64
UNIFORM_BITS = 23  # with the half that is added, as many as float32 holds exactly


def exponential_noise(
    seeds: torch.Tensor, positions: torch.Tensor, token_count: int, purpose: int = GROUP_NOISE
) -> torch.Tensor:
    """float32 [rows, token_count], all positive and finite."""
    groups = -(-token_count // GROUP)
    ids = torch.arange(groups * GROUP, device=seeds.device)
    streams = positions.long() * PURPOSES + purpose
    keys = random_words(seeds, 0)
    heads = random_words(random_words(keys, streams + GROUP_NOISE)[:, None], ids[:groups])
    tails = random_words(random_words(keys, streams + TOKEN_NOISE)[:, None], ids)
    extra = exponential(tails).view(-1, groups, GROUP)
    extra.scatter_(2, heads[:, :, None] & (GROUP - 1), 0.0)
    return extra.add_(exponential(heads)[:, :, None] / GROUP).flatten(1)[:, :token_count]


def acceptance(seeds: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """float32 [rows], uniform inside (0, 1)."""
    words = random_words(random_words(seeds, 0), positions.long() * PURPOSES + ACCEPTANCE)
    return exponential(words).neg_().exp_()


def random_words(key: torch.Tensor, counter: torch.Tensor | int) -> torch.Tensor:
    """Output number `counter`, from 0, of SplitMix64 seeded with `key`."""
    word = key + (counter + 1) * GOLDEN
    word.bitwise_xor_(_high_bits(word, 34)).mul_(MIX_1)
    word.bitwise_xor_(_high_bits(word, 37)).mul_(MIX_2)
    return word.bitwise_xor_(_high_bits(word, 33))


def exponential(words: torch.Tensor) -> torch.Tensor:
    """Exp(1) from a uniform that is never 0 or 1."""
    return _high_bits(words, UNIFORM_BITS).float().add_(0.5).mul_(2.0**-UNIFORM_BITS).log_().neg_()


def _high_bits(words: torch.Tensor, count: int) -> torch.Tensor:
    return (words >> (64 - count)).bitwise_and_(2**count - 1)  # torch shifts the sign in
