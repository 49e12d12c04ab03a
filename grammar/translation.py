"""From a constraint to the source that an engine compiles."""

import functools
from typing import Any

import msgspec

from ..protocol.errors import RequestError
from ..protocol.options import Constraint
from .ebnf import LAST_RESORT, PREFERRED, write_ebnf
from .gbnf import parse_grammar
from .lark import write_lark
from .regexes import parse_regex
from .schema.builder import SchemaGrammarBuilder
from .syntax import Expr, Literal, Rules, alt, lexeme, optional, seq
from .tags import TagReader
from .vocabulary import Vocabulary


def decode_json(constraint: Constraint, kind: Any = Any) -> Any:
    try:
        return msgspec.json.decode(constraint.text, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"invalid {constraint.kind}: {error}") from None


class Translation:
    """Translates one constraint for either engine, by way of the common grammar.

    With `relaxed`, a schema's keywords that can't be enforced are left out.
    """

    def __init__(
        self, constraint: Constraint, vocabulary: Vocabulary, relaxed: bool, must_think: bool
    ) -> None:
        self._must_think = must_think
        self._constraint = constraint
        self._vocabulary = vocabulary
        self._relaxed = relaxed
        self._parse = functools.cache(self._parse_uncached)

    def ebnf(self, last_resort: bool) -> str:
        """The source for XGrammar.

        With `last_resort`, the compile may take longer, and an object's keys have a fixed order.
        """
        rules, places = self._parse(not last_resort, False)
        # llguidance reads recursive GBNF a character at a time, so it is the worse choice.
        recursive = self._constraint.kind == "ebnf" and len(rules) > 1
        return write_ebnf(rules, places, LAST_RESORT if last_resort or recursive else PREFERRED)

    def lark(self) -> str:
        may_hold_gbnf = self._constraint.kind in ("ebnf", "structural_tag")
        return write_lark(self._parse(True, may_hold_gbnf)[0])

    def _parse_uncached(
        self, any_order: bool, greedy_lexer: bool
    ) -> tuple[dict[int, Expr], list[str]]:
        constraint, rules = self._constraint, Rules()
        builder = SchemaGrammarBuilder(
            rules, compact=constraint.compact, lenient=self._relaxed, any_order=any_order
        )
        grammar = functools.partial(parse_grammar, rules=rules, greedy_lexer=greedy_lexer)
        tags = TagReader(rules, self._vocabulary, builder.schema, grammar)
        match constraint.kind:
            case "json_schema":
                body = builder.schema(decode_json(constraint))
            case "regex":
                body = lexeme(parse_regex(constraint.text))
            case "choice":
                body = lexeme(alt(*map(Literal, decode_json(constraint, list[str]))))
            case "ebnf":
                body = grammar(constraint.text)
            case "structural_tag":
                body = tags.structural_tag(decode_json(constraint))
        if end := constraint.think_end:
            thought = tags.text_until(end, (end,), constraint.think_gap)
            if constraint.think_start:
                thought = seq(tags.marker(constraint.think_start), thought)
                thought = thought if self._must_think else optional(thought)
            body = seq(thought, body)
        return rules.trimmed(body), rules.places
