"""Both engines behind one interface."""

import json
from collections.abc import Sequence
from typing import Literal

from ..protocol.grammars import Recipe
from ..protocol.model import ModelInfo
from ..protocol.options import Constraint
from .interface import Batch, Grammar, Masks, Matcher
from .llguidance_engine import Llguidance
from .vocabulary import Vocabulary
from .xgrammar_engine import XGrammar

__all__ = ["Engines", "Filler", "Grammar", "Matcher"]


class Filler:
    """Masks and advances many matchers at once, on threads of its own and without the GIL."""

    def __init__(self, batches: dict[str, Batch]) -> None:
        self._batches = batches

    def fill(self, matchers: Sequence[Matcher], out: Masks) -> list[int]:
        """Write matcher i's mask to row i. Returns the indices of the matchers that failed."""
        groups = self._by_engine(matchers)
        return sorted(row for batch, rows in groups for row in batch.fill(matchers, rows, out))

    def advance(self, matchers: Sequence[Matcher], token_ids: Sequence[int]) -> list[int]:
        """Give each matcher one token. Returns the indices of the matchers that failed."""
        groups = self._by_engine(matchers)
        return sorted(i for batch, rows in groups for i in batch.advance(matchers, rows, token_ids))

    def _by_engine(self, matchers: Sequence[Matcher]) -> list[tuple[Batch, list[int]]]:
        return [
            (batch, rows)
            for engine, batch in self._batches.items()
            if (rows := [row for row, matcher in enumerate(matchers) if matcher.engine == engine])
        ]


class Engines:
    def __init__(
        self, model: ModelInfo, backend: Literal["auto", "xgrammar", "llguidance"]
    ) -> None:
        self._vocabulary = Vocabulary(model)
        self._engines: dict[str, XGrammar | Llguidance] = {}
        if backend != "llguidance":
            self._engines["xgrammar"] = XGrammar(self._vocabulary)
        if backend != "xgrammar":
            self._engines["llguidance"] = Llguidance(self._vocabulary)

    def choose(self, constraint: Constraint) -> tuple[Recipe, Grammar]:
        from ..protocol.errors import RequestError

        if constraint.kind == "ebnf" and "xgrammar" in self._engines:
            recipe = Recipe("xgrammar", constraint.text)
            return recipe, self.compile(recipe)
        if constraint.think_end or "llguidance" not in self._engines:
            raise RequestError("this constraint is not supported yet")
        if constraint.kind == "json_schema":
            options = {"x-guidance": {"whitespace_pattern": " "}}
            body = "%json " + json.dumps(json.loads(constraint.text) | options)
        elif constraint.kind == "regex":
            body = "/" + constraint.text.replace("/", "\\/") + "/"
        elif constraint.kind == "choice":
            body = " | ".join(map(json.dumps, json.loads(constraint.text)))
        else:
            raise RequestError("this constraint is not supported yet")
        recipe = Recipe("llguidance", '%llguidance {"no_forcing": true}\nstart: ' + body)
        return recipe, self.compile(recipe)

    def compile(self, recipe: Recipe) -> Grammar:
        return self._engines[recipe.engine].compile(recipe.source)

    def accepts(self, grammar: Grammar, text: str) -> bool:
        token_ids = self._vocabulary.encode(text.encode())
        return grammar.matcher().advance([*token_ids, self._vocabulary.eos_ids[0]])

    def filler(self, threads: int) -> Filler:
        return Filler({name: engine.batch(threads) for name, engine in self._engines.items()})
