"""The one definition of which tokens end a sequence. Stop strings are the detokenizer's."""

from .options import Sampling

FOR_EVER = 2**31 - 1


class StopRule:
    __slots__ = ("_constrained", "_model_eos_ids", "_sampling", "eos_ids")

    def __init__(self, sampling: Sampling, eos_ids: tuple[int, ...], constrained: bool) -> None:
        self._sampling, self._model_eos_ids, self._constrained = sampling, eos_ids, constrained
        # A grammar can't go on after EOS, so there `ignore_eos` only suppresses it.
        self.eos_ids = eos_ids if constrained or not sampling.ignore_eos else ()

    @property
    def token_ids(self) -> tuple[int, ...]:
        """Every id for which `stops` can be true."""
        return self.eos_ids + self._sampling.stop_token_ids

    def stops(self, token_id: int, output_index: int, satisfied: bool) -> bool:
        """`satisfied`: the output before this token is complete under its grammar, or has none."""
        sampling = self._sampling
        return satisfied and (
            token_id in self.eos_ids
            or (output_index >= sampling.min_tokens and token_id in sampling.stop_token_ids)
        )

    def suppressed(self) -> tuple[tuple[int, ...], int]:
        """The ids that the sampler must not draw yet, and for how many output tokens.

        Under a grammar, stop ids are not among them: the grammar may need them as text.
        """
        sampling = self._sampling
        if self._constrained:
            return self.eos_ids, FOR_EVER if sampling.ignore_eos else sampling.min_tokens
        return self._model_eos_ids + sampling.stop_token_ids, sampling.min_tokens
