"""Both engines behind one interface."""

import functools
import json
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import msgspec
import numpy as np

from ..protocol.cores import usable_cores
from ..protocol.errors import RequestError
from ..protocol.grammars import GrammarSource
from ..protocol.model import ModelInfo
from ..protocol.options import Constraint
from .ebnf import PREFERRED
from .interface import Grammar, Masks, Matcher, MatcherBatch
from .llguidance_engine import Llguidance
from .syntax import EngineRefusal, Unenforceable
from .translation import Translation
from .vocabulary import Vocabulary
from .xgrammar_engine import XGrammar

__all__ = ["Engines", "Filler", "Grammar", "Matcher"]

FIRST_MASKS = 4
_CORES_TO_SPARE = 8


class Filler:
    """Masks and advances many matchers at once, without the GIL. Threads may share one."""

    def __init__(self, batches: dict[str, MatcherBatch], vocabulary: Vocabulary) -> None:
        self._batches = batches
        self._vocabulary = vocabulary

    def fill(self, matchers: Sequence[Matcher], out: Masks) -> list[int]:
        """Write matcher i's mask to row i. Returns the indices of the matchers that failed."""
        ended = [row for row, matcher in enumerate(matchers) if matcher.ends]
        if ended:
            out[ended] = self._vocabulary.end_mask
        groups = self._by_engine(matchers, set(ended))
        return sorted(row for batch, rows in groups for row in batch.fill(matchers, rows, out))

    def advance(self, matchers: Sequence[Matcher], token_ids: Sequence[int]) -> list[int]:
        """Give each matcher one token. Returns the indices of the matchers that failed."""
        eos_ids = self._vocabulary.eos_ids
        ending = {
            i for i, matcher in enumerate(matchers) if matcher.ends or token_ids[i] in eos_ids
        }
        failed = [row for row in ending if not matchers[row].advance([token_ids[row]])]
        for batch, rows in self._by_engine(matchers, ending):
            failed += batch.advance(matchers, rows, token_ids)
        return sorted(failed)

    def prepare(
        self, matchers: Sequence[Matcher], token_ids: list[int], out: Masks
    ) -> Callable[[], Iterable[int]] | None:
        """`advance` and then `fill` as one call, if one engine can take all the matchers."""
        kinds = {(matcher.engine, matcher.ends) for matcher in matchers}
        engine = matchers[0].engine
        if kinds != {(engine, 0)} or not set(token_ids).isdisjoint(self._vocabulary.eos_ids):
            return None
        return self._batches[engine].prepare(matchers, token_ids, out[: len(matchers)])

    def _by_engine(
        self, matchers: Sequence[Matcher], less: set[int]
    ) -> list[tuple[MatcherBatch, list[int]]]:
        return [
            (batch, rows)
            for engine, batch in self._batches.items()
            if (rows := [i for i, m in enumerate(matchers) if m.engine == engine and i not in less])
        ]


class Engines:
    def __init__(
        self, model: ModelInfo, backend: Literal["auto", "xgrammar", "llguidance"]
    ) -> None:
        self.vocabulary = Vocabulary(model)
        self._engines: dict[str, XGrammar | Llguidance] = {}
        if backend != "llguidance":
            self._engines["xgrammar"] = XGrammar(self.vocabulary)
        if backend != "xgrammar":
            self._engines["llguidance"] = Llguidance(self.vocabulary)

    def warm_up(self) -> None:
        """Start on the bounded strings that all schemas share, which take XGrammar seconds."""
        if "xgrammar" in self._engines and usable_cores() >= _CORES_TO_SPARE:
            schema = {"items": {"type": "string", "maxLength": PREFERRED.string_length}}
            constraint = Constraint("json_schema", json.dumps(schema | {"type": "array"}))
            source = Translation(constraint, self.vocabulary, False, False).ebnf(last_resort=False)
            grammar_source = GrammarSource("xgrammar", source)
            threading.Thread(target=self.compile, args=[grammar_source], daemon=True).start()

    def choose(self, constraint: Constraint) -> tuple[GrammarSource, Grammar]:
        """Compile for the engine that suits best. It may stall or crash: use a helper process."""
        try:
            return self._first_exact(constraint, relaxed=False)
        except Unenforceable:
            if not constraint.lenient or constraint.kind != "json_schema":
                raise
        try:
            return self._first_exact(constraint, relaxed=True)
        except Unenforceable:
            return self._first_exact(msgspec.structs.replace(constraint, text="{}"), relaxed=True)

    def _first_exact(self, constraint: Constraint, relaxed: bool) -> tuple[GrammarSource, Grammar]:
        """XGrammar where it compiles quickly, then llguidance, then XGrammar at any fair cost."""
        translation = Translation(
            constraint, self.vocabulary, relaxed, self._must_think(constraint)
        )
        attempts: list[tuple[Literal["xgrammar", "llguidance"], Callable[[], str], bool]] = [
            ("xgrammar", lambda: translation.ebnf(last_resort=False), constraint.kind == "ebnf"),
            ("llguidance", translation.lark, False),
            ("xgrammar", lambda: translation.ebnf(last_resort=True), True),
        ]
        refusals = {}
        for engine, write, large in attempts:
            if engine in self._engines:
                try:
                    grammar_source = GrammarSource(engine, write(), exact=not relaxed, large=large)
                    return grammar_source, self._tried(self.compile(grammar_source))
                except EngineRefusal as refusal:
                    refusals[engine] = str(refusal)
                except RecursionError:
                    raise RequestError("the constraint is nested too deeply") from None
        raise Unenforceable("; ".join(refusals.values()))

    def _must_think(self, constraint: Constraint) -> bool:
        """An answer that starts as thinking does would be parsed as that, and lost.

        JSON never starts so, and a tag that does is taken to mean the thinking.
        """
        if not constraint.think_start or constraint.kind in ("json_schema", "structural_tag"):
            return False
        _, answer = self.choose(Constraint(constraint.kind, constraint.text))
        return answer.matcher().advance(self.vocabulary.encode(constraint.think_start.encode()))

    def _tried(self, grammar: Grammar) -> Grammar:
        """Walk a few masks, so that a grammar that starts badly fails here and not in a batch."""
        matcher, mask = grammar.matcher(), np.zeros((1, self.vocabulary.mask_words), np.int32)
        for _ in range(FIRST_MASKS):
            if self._filler.fill([matcher], mask) or not mask.any():
                raise EngineRefusal(f"{matcher.engine} found no way on: {matcher.error()}")
            word = int(np.flatnonzero(mask[0])[-1])
            token_id = 32 * word + (int(mask[0, word]) & 0xFFFFFFFF).bit_length() - 1
            if token_id in self.vocabulary.eos_ids or not matcher.advance([token_id]):
                break
        return grammar

    @functools.cached_property
    def _filler(self) -> Filler:
        return self.filler(1)

    def compile(self, grammar_source: GrammarSource) -> Grammar:
        return self._engines[grammar_source.engine].compile(grammar_source)

    def accepts(self, grammar: Grammar, text: str) -> bool:
        """Special tokens that `text` names are spelled out, as every grammar also allows."""
        spelled = text.encode(errors="surrogatepass")
        token_ids = self.vocabulary.encode(spelled)
        whole = sum(len(self.vocabulary.tokens[token]) for token in token_ids) == len(spelled)
        return whole and grammar.matcher().advance([*token_ids, self.vocabulary.eos_ids[0]])

    def filler(self, threads: int) -> Filler:
        batches: dict[str, MatcherBatch] = {
            name: e.batch(threads) for name, e in self._engines.items()
        }
        return Filler(batches, self.vocabulary)
