"""XGrammar and llguidance behind one interface, and the choice between them for a constraint."""

import functools
import json
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import numpy as np
from msgspec.structs import replace

from ..protocol.cores import usable_cores
from ..protocol.errors import RequestError
from ..protocol.grammars import GrammarSource
from ..protocol.model import ModelInfo
from ..protocol.options import Constraint
from .ebnf import PREFERRED
from .interface import Grammar, Masks, Matcher, MatcherBatch
from .llguidance_engine import Llguidance
from .syntax import EngineRefusal, Unenforceable
from .translation import Relaxation, Translation
from .vocabulary import Vocabulary
from .xgrammar_engine import XGrammar

__all__ = ["Engines", "Filler", "Grammar", "Matcher"]

TRIAL_MASKS = 4
MAX_UNENFORCED = 32  # pointers that are reported
_MIN_CORES_FOR_WARM_UP = 8


class Filler:
    """Advances many matchers and fills their masks at once, without the GIL.

    Threads may share one.
    """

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
        """Return one call that does `advance` and then `fill` for all the matchers.

        Returns None if the matchers are of different engines, or if any has met an EOS token.
        """
        kinds = {(matcher.engine, matcher.ends) for matcher in matchers}
        engine = matchers[0].engine
        if kinds != {(engine, 0)} or not set(token_ids).isdisjoint(self._vocabulary.eos_ids):
            return None
        return self._batches[engine].prepare(matchers, token_ids, out[: len(matchers)])

    def _by_engine(
        self, matchers: Sequence[Matcher], skipped: set[int]
    ) -> list[tuple[MatcherBatch, list[int]]]:
        return [
            (batch, rows)
            for engine, batch in self._batches.items()
            if (
                rows := [
                    i for i, m in enumerate(matchers) if m.engine == engine and i not in skipped
                ]
            )
        ]


class _ContinuedGrammar:
    """A grammar whose matchers start after a text that the prompt already has."""

    def __init__(self, start: Matcher, size: int) -> None:
        self.matcher, self.size = start.fork, size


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
        """Compile, in the background, the rules for bounded strings that all schemas share.

        XGrammar takes seconds over them the first time.
        """
        if "xgrammar" in self._engines and usable_cores() >= _MIN_CORES_FOR_WARM_UP:
            schema = {"items": {"type": "string", "maxLength": PREFERRED.string_length}}
            constraint = Constraint("json_schema", json.dumps(schema | {"type": "array"}))
            source = Translation(constraint, self.vocabulary).ebnf(last_resort=False)
            grammar_source = GrammarSource("xgrammar", source)
            threading.Thread(target=self.compile, args=[grammar_source], daemon=True).start()

    def choose(self, constraint: Constraint) -> tuple[GrammarSource, Grammar]:
        """Compile for the engine that suits the constraint best.

        This may stall or crash, so call it only in a compiler process.
        """
        if constraint.starts_text:
            source, grammar = self._compile_as_strictly_as_possible(constraint)
            # If the text itself may start with a space, a leading one could be either. Then it is
            # taken as text, and no other is allowed.
            if not grammar.matcher().advance(self.vocabulary.encode(b" ") * 2):
                return replace(source, skips_space=True), grammar
        return self._compile_as_strictly_as_possible(replace(constraint, starts_text=False))

    def _compile_as_strictly_as_possible(
        self, constraint: Constraint
    ) -> tuple[GrammarSource, Grammar]:
        """A lenient schema is tried in full, without the keywords at fault, and as any JSON."""
        must_think = self._must_think(constraint)
        for relaxed in Relaxation:
            translation = Translation(constraint, self.vocabulary, relaxed, must_think)
            try:
                return self._compile_with_best_engine(constraint, translation)
            except Unenforceable as error:
                refusal = str(error)
            if not translation.lenient:
                break
        if translation.could_be_lenient:
            refusal += (
                '. To have the finished text checked instead, send "unenforceable": "validate"'
            )
        raise Unenforceable(refusal)

    def _compile_with_best_engine(
        self, constraint: Constraint, translation: Translation
    ) -> tuple[GrammarSource, Grammar]:
        """Try XGrammar on a small compile budget, then llguidance, then XGrammar on a large one."""
        prefill = constraint.prefill
        attempts: list[tuple[Literal["xgrammar", "llguidance"], Callable[[], str], bool]] = [
            ("xgrammar", lambda: translation.ebnf(last_resort=False), constraint.kind == "ebnf"),
            ("llguidance", translation.lark, False),
            ("xgrammar", lambda: translation.ebnf(last_resort=True), True),
        ]
        refusals = {}
        for engine, write, large in attempts:
            if engine in self._engines:
                try:
                    grammar_source = GrammarSource(
                        engine,
                        write(),
                        large,
                        prefill,
                        tuple(translation.unenforced)[:MAX_UNENFORCED],
                    )
                    grammar = self._check_first_masks(self.compile(grammar_source))
                    completion = translation.completion(engine) if constraint.completes else None
                    return replace(grammar_source, completion=completion), grammar
                except EngineRefusal as refusal:
                    refusals[engine] = str(refusal)
                except RecursionError:
                    raise RequestError("the constraint is nested too deeply") from None
        raise Unenforceable("; ".join(refusals.values()))

    def _must_think(self, constraint: Constraint) -> bool:
        """Whether the output must begin with thinking, because an answer could pass for thinking.

        An answer that starts with the thinking marker would be parsed as thinking, and lost. JSON
        never starts that way, and a structural tag that does is taken to describe the thinking.
        """
        if constraint.answer_start or not constraint.think_start:
            return False
        if constraint.kind in ("json_schema", "structural_tag"):
            return False
        _, answer = self.choose(Constraint(constraint.kind, constraint.text))
        return answer.matcher().advance(self.vocabulary.encode(constraint.think_start.encode()))

    def _check_first_masks(self, grammar: Grammar) -> Grammar:
        """Fill the first few masks, so that an early dead end fails here and not in a batch."""
        matcher, mask = grammar.matcher(), np.zeros((1, self.vocabulary.mask_words), np.int32)
        for _ in range(TRIAL_MASKS):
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
        grammar = self._engines[grammar_source.engine].compile(grammar_source)
        if not grammar_source.prefill:
            return grammar
        matcher, token_ids = grammar.matcher(), self._tokenized(grammar_source.prefill)
        if token_ids is None or not matcher.advance(token_ids):
            raise RequestError(
                "the final message is not the start of any text that satisfies the constraint",
                "continue_final_message",
            )
        return _ContinuedGrammar(matcher, grammar.size)

    def accepts(self, grammar: Grammar, text: str) -> bool:
        """Whether the grammar accepts all of `text`.

        The name of a special token in `text` is fed as plain text, which every grammar also allows.
        """
        token_ids, eos_id = self._tokenized(text), self.vocabulary.eos_ids[0]
        return token_ids is not None and grammar.matcher().advance([*token_ids, eos_id])

    def _tokenized(self, text: str) -> list[int] | None:
        spelled = text.encode(errors="surrogatepass")
        token_ids = self.vocabulary.encode(spelled)
        whole = sum(len(self.vocabulary.tokens[token]) for token in token_ids) == len(spelled)
        return token_ids if whole else None

    def filler(self, threads: int) -> Filler:
        batches: dict[str, MatcherBatch] = {
            name: e.batch(threads) for name, e in self._engines.items()
        }
        return Filler(batches, self.vocabulary)
