"""The adapter for llguidance. A recipe's source is its JSON list of Lark grammars."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace

from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.numpy import fill_next_token_bitmask_par

from .interface import Masks, Matcher
from .syntax import EngineRefusal
from .vocabulary import Vocabulary

# Above the defaults, at which ordinary patterns fail in mid-text. Verbose errors would quote it.
LIMITS = LLParserLimits(
    max_items_in_row=20_000, step_max_items=200_000, step_lexer_fuel=2_000_000, verbose_errors=False
)


class _Tokens(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        return []  # only forcing needs a tokenizer, and every grammar turns forcing off


def tokenizer_of(tokens: list[bytes], eos_ids: list[int]) -> LLTokenizer:
    # A leading 0xFF, which no UTF-8 text has, is how llguidance tells special tokens.
    spelled = [token or b"\xff<[%d]>" % index for index, token in enumerate(tokens)]
    source = _Tokens(tokens=spelled, eos_token_id=eos_ids[0], bos_token_id=None)
    return LLTokenizer(TokenizerWrapper(source), eos_token=eos_ids)


@functools.cache
def _byte_tokenizer() -> LLTokenizer:
    return tokenizer_of([bytes([byte]) for byte in range(255)] + [b""], [255])


def has_text(source: str) -> bool:
    """Whether a grammar of one lexeme matches anything; True if that is too hard to tell."""
    matcher = LLMatcher(_byte_tokenizer(), source, log_level=0, limits=LIMITS)
    matcher.compute_bitmask()
    return not matcher.get_error().startswith("NoExtension")


class LlguidanceMatcher:
    engine = "llguidance"

    def __init__(self, native: LLMatcher, vocabulary: Vocabulary) -> None:
        self.native = native
        self._vocabulary = vocabulary

    def advance(self, token_ids: list[int]) -> bool:
        return self.native.consume_tokens(token_ids)

    def error(self) -> str:
        return self.native.get_error().partition("\n")[0]

    def rollback(self, count: int) -> None:
        self.native.rollback(count)

    def forced_tokens(self) -> list[int]:
        # On a copy, since asking moves the parser. 0xFF starts a special token.
        forced = self.native.deep_copy().compute_ff_bytes().partition(b"\xff")[0]
        return self._vocabulary.encode(forced)[:-1]  # the last might merge with what follows


class LlguidanceGrammar:
    def __init__(self, start: LLMatcher, vocabulary: Vocabulary) -> None:
        self._start = start
        self._vocabulary = vocabulary

    def matcher(self) -> LlguidanceMatcher:
        return LlguidanceMatcher(self._start.deep_copy(), self._vocabulary)


class LlguidanceBatch:
    def __init__(self, threads: int) -> None:
        self._executor = LLExecutor(threads)

    def fill(self, matchers: Sequence[Matcher], rows: list[int], out: Masks) -> list[int]:
        pairs = [(matchers[row].native, row) for row in rows]
        fill_next_token_bitmask_par(self._executor, pairs, out)
        return [row for native, row in pairs if native.is_error()]

    def advance(
        self, matchers: Sequence[Matcher], rows: list[int], token_ids: Sequence[int]
    ) -> list[int]:
        pairs = [(matchers[row].native, token_ids[row]) for row in rows]
        accepted = self._executor.consume_token_par(pairs)
        return [row for row, ok in zip(rows, accepted, strict=True) if not ok]


class Llguidance:
    batch = LlguidanceBatch

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tokenizer = tokenizer_of(vocabulary.tokens, vocabulary.eos_ids)

    def compile(self, source: str) -> LlguidanceGrammar:
        start = LLMatcher(self._tokenizer, source, log_level=0, limits=LIMITS)
        if start.is_error():
            raise EngineRefusal(f"llguidance can't compile the grammar: {start.get_error()[:300]}")
        return LlguidanceGrammar(start, self._vocabulary)
