"""The adapter for llguidance, which compiles a JSON list of Lark grammars."""

import collections
import copy
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par

from ..protocol.grammars import GrammarSource
from .interface import Masks, Matcher
from .syntax import EngineRefusal
from .vocabulary import Vocabulary

# These limits are above llguidance's defaults, at which ordinary patterns fail in the middle of an
# output. Verbose errors are off because they would quote the output.
LIMITS = LLParserLimits(
    max_items_in_row=20_000, step_max_items=200_000, step_lexer_fuel=2_000_000, verbose_errors=False
)
MAX_LEXERS = 8
MATCHERS_PER_LEXER = 2
TOKENS_PER_REFUEL = 256
# Memory for each character of a grammar's source. It was measured on large grammars, since
# llguidance reports no size.
_BYTES_PER_CHARACTER = 32


class _Tokens(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        return []  # only forced tokens need tokenizing, and all our grammars turn them off


def _tokenizer_of(tokens: list[bytes], eos_ids: list[int]) -> LLTokenizer:
    # llguidance recognises special tokens by a leading 0xFF, which no UTF-8 text has.
    spelled = [token or b"\xff<[%d]>" % index for index, token in enumerate(tokens)]
    source = _Tokens(tokens=spelled, eos_token_id=eos_ids[0], bos_token_id=None)
    return LLTokenizer(TokenizerWrapper(source), eos_token=eos_ids)


@functools.cache
def _byte_tokenizer() -> LLTokenizer:
    return _tokenizer_of([bytes([byte]) for byte in range(255)] + [b""], [255])


def has_text(source: str) -> bool:
    """Whether a grammar of one lexeme matches any text. Also True if llguidance can't tell."""
    matcher = LLMatcher(_byte_tokenizer(), source, log_level=0, limits=LIMITS)
    matcher.compute_bitmask()
    return not matcher.get_error().startswith("NoExtension")


class LlguidanceGrammar:
    """A compiled grammar, held as native matchers in their start state, which sequences copy.

    A copy costs nothing, but shares the original's lexer, with its lock and its limits. So a
    grammar that many sequences use is compiled several times, to let their masks be filled in
    parallel, and a lexer that has hit a limit is replaced.
    """

    def __init__(
        self, compile_: Callable[[], LLMatcher], vocabulary: Vocabulary, size: int
    ) -> None:
        self.compile = compile_
        self.size = size
        self.vocabulary = vocabulary
        self._prototypes = collections.deque([compile_()])
        self._matchers = weakref.WeakSet[LlguidanceMatcher]()
        self._growing = threading.Lock()

    def matcher(self) -> "LlguidanceMatcher":
        self._prototypes.rotate()
        matcher = LlguidanceMatcher(self, self._prototypes[0])
        self._matchers.add(matcher)
        if self._needs_more_lexers() and self._growing.acquire(blocking=False):
            threading.Thread(target=self._grow, name="grammar-copies", daemon=True).start()
        return matcher

    def _needs_more_lexers(self) -> bool:
        return len(self._prototypes) < min(MAX_LEXERS, len(self._matchers) // MATCHERS_PER_LEXER)

    def _grow(self) -> None:
        while self._needs_more_lexers():
            self._prototypes.append(self.compile())
        self._growing.release()

    def replace_lexer(self, start: LLMatcher) -> None:
        with self._growing:
            if start in list(self._prototypes):
                self._prototypes = collections.deque(
                    self.compile() if other is start else other for other in list(self._prototypes)
                )


class LlguidanceMatcher(Matcher):
    engine = "llguidance"

    def __init__(self, grammar: LlguidanceGrammar, start: LLMatcher) -> None:
        super().__init__(grammar.vocabulary)
        self.native = start.deep_copy()
        self.history: list[int] = []
        self._grammar = grammar
        self._prototype: LLMatcher | None = start

    def _consume(self, token_ids: list[int]) -> bool:
        self.history += token_ids
        return self._feed(token_ids) or self.recover()

    def _feed(self, token_ids: list[int]) -> bool:
        for first in range(0, len(token_ids), TOKENS_PER_REFUEL):
            if first:
                self.native.compute_bitmask()  # only computing a mask resets the lexer's fuel limit
            self.native.consume_tokens(token_ids[first : first + TOKENS_PER_REFUEL])
        return not self.native.is_error()

    def recover(self) -> bool:
        """If the shared lexer has hit a limit, replay the history on a new one.

        Another request may have exhausted the lexer. Returns whether the matcher works again.
        """
        start, self._prototype = self._prototype, None
        if start is None:
            return False
        probe = start.deep_copy()
        probe.compute_bitmask()
        if not probe.is_error():
            return False
        self._grammar.replace_lexer(start)
        self.native = self._grammar.compile()
        return self._feed(self.history)

    def fork(self) -> "LlguidanceMatcher":
        clone = copy.copy(self)
        clone.native, clone.history = self.native.deep_copy(), list(self.history)
        return clone

    def error(self) -> str:
        return self.native.get_error().partition("\n")[0] or super().error()

    def _is_satisfied(self) -> bool:
        return self.native.is_accepting()

    def _undo(self, count: int) -> None:
        del self.history[-count:]
        self.native.rollback(count)

    def forced_text(self) -> bytes:
        # Ask a copy, since this call advances the parser. 0xFF starts a special token.
        return self.native.deep_copy().compute_ff_bytes().partition(b"\xff")[0]


class LlguidanceBatch:
    def __init__(self, threads: int) -> None:
        self._executor = LLExecutor(threads)

    def fill(self, matchers: Sequence[Any], rows: list[int], out: Masks) -> list[int]:
        pairs = [(matchers[row].native, row) for row in rows]
        fill_next_token_bitmask_par(self._executor, pairs, out)
        failed = [row for native, row in pairs if native.is_error()]
        for row in failed:
            if matchers[row].recover():
                fill_next_token_bitmask(matchers[row].native, out, row)
        return [row for row in failed if matchers[row].native.is_error()]

    def advance(
        self, matchers: Sequence[Any], rows: list[int], token_ids: Sequence[int]
    ) -> list[int]:
        for row in rows:
            matchers[row].history.append(token_ids[row])
        pairs = [(matchers[row].native, token_ids[row]) for row in rows]
        accepted = zip(rows, self._executor.consume_token_par(pairs), strict=True)
        return [row for row, ok in accepted if not (ok or matchers[row].recover())]

    def prepare(
        self, matchers: Sequence[Any], token_ids: list[int], out: Masks
    ) -> Callable[[], Iterable[int]]:
        rows = list(range(len(matchers)))
        return lambda: {*self.advance(matchers, rows, token_ids), *self.fill(matchers, rows, out)}


class Llguidance:
    batch = LlguidanceBatch

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tokenizer = _tokenizer_of(vocabulary.tokens, vocabulary.eos_ids)

    def compile(self, grammar_source: GrammarSource) -> LlguidanceGrammar:
        start = functools.partial(self._compile_matcher, grammar_source.text)
        return LlguidanceGrammar(
            start, self._vocabulary, _BYTES_PER_CHARACTER * len(grammar_source.text)
        )

    def _compile_matcher(self, source: str) -> LLMatcher:
        start = LLMatcher(self._tokenizer, source, log_level=0, limits=LIMITS)
        if start.is_error():
            raise EngineRefusal(f"llguidance can't compile the grammar: {start.get_error()[:300]}")
        return start
