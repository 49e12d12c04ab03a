"""Expands each prompt into its `n` choices, and limits how large that makes a request."""

import hashlib
import random
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ....protocol.errors import RequestError
from ....protocol.mailbox import encode
from ....protocol.sequences import Sequence
from ....protocol.sharing import with_repeats, without_repeats
from .cancellation import check_cancelled

MAX_CHOICES = 16384  # over all of a request's prompts
MAX_SUBMIT_BYTES = 256 * 2**20  # they are sent once, but each choice's row gets its own copy


class PreparedPrompt(NamedTuple):
    """A prompt's sequence, before it is copied and seeded for each choice."""

    sequence: Sequence
    n: int
    seed: int | None


class PreparedRequest(Struct):
    """All of a request's prompts, in a form that is cheap to send between processes."""

    sequences: list[Sequence]  # without repeats
    counts: list[int]
    seeds: list[int | None]

    def choices(self, request_number: int, seeds: random.Random) -> list[list[Sequence]]:
        """Return the sequences of each prompt. `seeds` serves the prompts that have no seed."""
        numbered = (replace(s, request_number=request_number) for s in with_repeats(self.sequences))
        prompts = map(PreparedPrompt, numbered, self.counts, self.seeds)
        return [_expand_choices(prompt, seeds) for prompt in prompts]


def collect_within_limits(prepared: Iterable[PreparedPrompt]) -> PreparedRequest:
    """List the prompts. A request that is too large is refused before the rest is tokenized."""
    prompts, choices, size = [], 0, 0
    for prompt in prepared:
        check_cancelled()
        prompts.append(prompt)
        choices += prompt.n
        size += prompt.n * len(encode(prompt.sequence)) if choices > 1 else 0
        if choices > MAX_CHOICES:
            raise RequestError(f"Prompts times `n` must be at most {MAX_CHOICES}.", "n")
        if size > MAX_SUBMIT_BYTES:
            raise RequestError(
                f"With a copy of its prompt and options for each choice, the request is over "
                f"{MAX_SUBMIT_BYTES} bytes. Send fewer prompts at once, or lower `n`.",
                "n",
            )
    sequences, counts, seeds = zip(*prompts, strict=True)
    return PreparedRequest(without_repeats(sequences), list(counts), list(seeds))


def _expand_choices(prompt: PreparedPrompt, seeds: random.Random) -> list[Sequence]:
    """Return a sequence for each choice, with its own seed or its own rank in a beam search.

    A request without a seed gets one here, so that it samples the same tokens if it is resumed.
    """
    sequence, choices = prompt.sequence, range(prompt.n)
    if beam := sequence.beam:
        return [replace(sequence, beam=replace(beam, rank=rank)) for rank in choices]
    seed = seeds.getrandbits(63) if prompt.seed is None or prompt.seed == -1 else prompt.seed
    return [
        replace(sequence, sampling=replace(sequence.sampling, seed=_choice_seed(seed, choice)))
        for choice in choices
    ]


def _choice_seed(seed: int, choice: int) -> int:
    """Hash the pair. With a sum, choice 1 of one seed would repeat choice 0 of the next."""
    digest = hashlib.blake2b(f"{seed}/{choice}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
