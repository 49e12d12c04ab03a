"""A request's sampling options, defaulted and checked against the model and the provider."""

from typing import Any

from ....protocol.control import EngineInfo
from ....protocol.errors import RequestError
from ....protocol.model import ModelInfo
from ....protocol.options import FEATURES, MAX_BAD_WORD_TOKENS, Sampling
from ..api.fields import SamplingFields
from .prompts import PromptEncoder

GREEDY_BELOW = 1e-5

_NEUTRAL = Sampling(max_tokens=0)
_DEFAULTS = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
}
_TINY = 1e-30  # still a normal float32, and as a filter no different from anything smaller


class SamplingRules:
    def __init__(self, engine: EngineInfo, model: ModelInfo, encoder: PromptEncoder) -> None:
        self._engine = engine
        self._model = model
        self._encoder = encoder
        self._unsupported = sorted(FEATURES - engine.sampling_features)
        # A default never gets a request refused: whoever chose the provider chose its limits.
        self._defaults = {
            name: model.generation_defaults.get(name, default)
            if name in engine.sampling_features
            else getattr(_NEUTRAL, name)
            for name, default in _DEFAULTS.items()
        }

    def resolve(self, request: SamplingFields) -> Sampling:
        """All but `max_tokens` and `seed`, which differ between a request's sequences."""
        for field in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
            self._encoder.check_ids(getattr(request, field) or (), field)
        sampling = Sampling(
            max_tokens=0,
            **self._numbers(request),
            logit_bias=request.logit_bias,
            allowed_token_ids=tuple(sorted(set(request.allowed_token_ids or ()))),
            bad_words=self._bad_words(request.bad_words),
            min_tokens=request.min_tokens,
            ignore_eos=request.ignore_eos,
            stop_token_ids=tuple(sorted(set(request.stop_token_ids))),
        )
        for feature in self._unsupported:
            if getattr(sampling, feature, None) != getattr(_NEUTRAL, feature, None):
                self.require(feature, request.spelling(feature))
        if sampling.allowed_token_ids:
            self._check_some_token_is_left(sampling)
        return sampling

    def require(self, feature: str, field: str) -> None:
        if feature in self._unsupported:
            backend = self._engine.settings.sampling_backend
            raise RequestError(
                f"The sampling backend {backend!r} does not support `{field}`.", field
            )

    def _numbers(self, request: SamplingFields) -> dict[str, Any]:
        numbers = {
            name: default if (given := getattr(request, name)) is None else given
            for name, default in self._defaults.items()
        }
        if numbers["temperature"] < GREEDY_BELOW:
            return numbers | {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
        top_k = int(numbers["top_k"])
        return numbers | {
            "top_k": top_k if 0 < top_k < self._model.tokenizer_vocab_size else 0,
            "top_p": max(numbers["top_p"], _TINY),
            "min_p": numbers["min_p"] and max(numbers["min_p"], _TINY),
        }

    def _bad_words(self, words: list[str]) -> tuple[tuple[int, ...], ...]:
        """A word is other tokens at the start of a text than after a space, so both are banned."""
        runs: set[tuple[int, ...]] = set()
        for word in words:
            bare = word.lstrip(" ")
            for spelling in (bare, " " + bare) if bare else (word,):
                if run := self._encoder.encode(spelling, "bad_words"):
                    self._encoder.check_ids(run, "bad_words")
                    runs.add(tuple(run))
            if sum(map(len, runs)) > MAX_BAD_WORD_TOKENS:
                raise RequestError(
                    f"`bad_words`, with and without a leading space, come to more than "
                    f"{MAX_BAD_WORD_TOKENS} tokens.",
                    "bad_words",
                )
        return tuple(sorted(runs))

    def _check_some_token_is_left(self, sampling: Sampling) -> None:
        banned = {run[0] for run in sampling.bad_words if len(run) == 1}
        if sampling.min_tokens:
            banned.update(
                sampling.stop_token_ids, () if sampling.ignore_eos else self._model.eos_ids
            )
        if banned.issuperset(sampling.allowed_token_ids):
            raise RequestError(
                "`bad_words` or `min_tokens` forbid every one of `allowed_token_ids`.",
                "allowed_token_ids",
            )
