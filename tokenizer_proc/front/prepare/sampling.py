"""Fills in sampling defaults, and checks the options against the model and sampling provider."""

from typing import Any

from ....protocol.control import EngineInfo
from ....protocol.errors import RequestError
from ....protocol.model import ModelInfo
from ....protocol.options import (
    FEATURES,
    MAX_BAD_WORD_TOKENS,
    Sampling,
    pack_bias,
    pack_ids,
    pack_words,
)
from ..request import FieldNames, SamplingOptions
from .prompts import PromptEncoder

GREEDY_BELOW = 1e-5  # a lower temperature means greedy decoding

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
# The floor for top_p and min_p. It is a normal float32, and filters just as smaller values do.
_TINY = 1e-30


class SamplingResolver:
    def __init__(self, engine: EngineInfo, model: ModelInfo, encoder: PromptEncoder) -> None:
        self._engine = engine
        self._model = model
        self._encoder = encoder
        self._unsupported = sorted(FEATURES - engine.sampling_features)
        # A default that the provider doesn't support is dropped, so that it refuses no request.
        dropped = {name: getattr(_NEUTRAL, name) for name in _DEFAULTS if name in self._unsupported}
        own = {name: model.generation_defaults.get(name, _DEFAULTS[name]) for name in _DEFAULTS}
        self._model_defaults, self._neutral_defaults = own | dropped, _DEFAULTS | dropped

    def resolve(self, options: SamplingOptions, names: FieldNames) -> Sampling:
        """Resolve all but `max_tokens` and `seed`, which differ between a request's sequences."""
        for field in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
            self._encoder.check_ids(getattr(options, field) or (), field)
        allowed, bad_words = (
            set(options.allowed_token_ids or ()),
            self._bad_words(options.bad_words),
        )
        sampling = Sampling(
            max_tokens=0,
            **self._numbers(options),
            logit_bias=pack_bias(options.logit_bias),
            allowed_token_ids=pack_ids(sorted(allowed)),
            bad_words=pack_words(bad_words),
            min_tokens=options.min_tokens,
            ignore_eos=options.ignore_eos,
            stop_token_ids=tuple(sorted(set(options.stop_token_ids))),
        )
        for feature in self._unsupported:
            if getattr(sampling, feature, None) != getattr(_NEUTRAL, feature, None):
                self.require(feature, names.min_tokens if feature == "min_tokens" else feature)
        if allowed:
            self._check_some_token_is_left(sampling, allowed, bad_words)
        return sampling

    def require(self, feature: str, field: str) -> None:
        """Refuse `field` if the sampling provider lacks the feature that it needs."""
        if feature in self._unsupported:
            backend = self._engine.settings.sampling_backend
            raise RequestError(
                f"The sampling backend {backend!r} does not support `{field}`.", field
            )

    def _numbers(self, options: SamplingOptions) -> dict[str, Any]:
        defaults = self._model_defaults if options.model_defaults else self._neutral_defaults
        numbers = {
            name: default if (given := getattr(options, name)) is None else given
            for name, default in defaults.items()
        }
        if numbers["temperature"] < GREEDY_BELOW:
            return numbers | {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
        top_k = int(numbers["top_k"])
        return numbers | {
            "top_k": top_k if 0 < top_k < self._model.tokenizer_vocab_size else 0,
            "top_p": max(numbers["top_p"], _TINY),
            "min_p": numbers["min_p"] and max(numbers["min_p"], _TINY),
        }

    def _bad_words(self, words: list[str]) -> list[tuple[int, ...]]:
        """Tokenize each word with and without a leading space, since the tokens differ."""
        sequences: set[tuple[int, ...]] = set()
        for word in set(words):
            bare = word.lstrip(" ")
            for variant in (bare, " " + bare) if bare else (word,):
                if token_ids := self._encoder.encode_continuation(variant, "bad_words"):
                    self._encoder.check_ids(token_ids, "bad_words")
                    sequences.add(tuple(token_ids))
            if sum(map(len, sequences)) > MAX_BAD_WORD_TOKENS:
                raise RequestError(
                    f"`bad_words`, with and without a leading space, come to more than "
                    f"{MAX_BAD_WORD_TOKENS} tokens.",
                    "bad_words",
                )
        return sorted(sequences)

    def _check_some_token_is_left(
        self, sampling: Sampling, allowed: set[int], bad_words: list[tuple[int, ...]]
    ) -> None:
        banned = {word[0] for word in bad_words if len(word) == 1}
        if sampling.min_tokens:
            banned.update(
                sampling.stop_token_ids, () if sampling.ignore_eos else self._model.eos_ids
            )
        if banned >= allowed:
            raise RequestError(
                "`bad_words` or `min_tokens` forbid every one of `allowed_token_ids`.",
                "allowed_token_ids",
            )
