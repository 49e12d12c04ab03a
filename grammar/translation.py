"""From a constraint to the source that an engine compiles."""

import enum
import functools
from typing import Any

import msgspec

from ..protocol.errors import RequestError
from ..protocol.grammars import CompletionSource
from ..protocol.options import Constraint
from .completion.lowering import completion_source
from .ebnf import LAST_RESORT, PREFERRED, write_ebnf
from .gbnf import parse_grammar
from .lark import write_lark
from .markers import Markers
from .regexes import parse_regex
from .schema.builder import SchemaGrammarBuilder
from .schema.notations import (
    BareKeysGrammarBuilder,
    BareKeysNotation,
    XmlGrammarBuilder,
    XmlNotation,
)
from .schema.solver import Solver
from .syntax import Expr, Literal, Rules, alt, lexeme, optional, seq
from .tags import SchemaPart, TagReader
from .tool_input import InputLanguage
from .vocabulary import Vocabulary


def decode_json(constraint: Constraint, kind: Any = Any) -> Any:
    try:
        return msgspec.json.decode(constraint.text, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"invalid {constraint.kind}: {error}") from None


class Relaxation(enum.Enum):
    """How much of a lenient schema is left out."""

    NOTHING = enum.auto()
    KEYWORDS = enum.auto()  # those that can't be enforced
    EVERYTHING = enum.auto()


class Translation:
    """Translates one constraint for either engine, by way of the common grammar."""

    def __init__(
        self,
        constraint: Constraint,
        vocabulary: Vocabulary,
        relaxed: Relaxation = Relaxation.NOTHING,
        must_think: bool = False,
    ) -> None:
        # What translating has met so far:
        self.lenient = False  # a schema that may be relaxed
        self.could_be_lenient = False  # one that the request could have had validated instead
        self.unenforced: dict[str, None] = {}  # the pointers of what was left out
        self._written: dict[int, Expr] = {}  # the rules of the last source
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
        self._written = rules
        # llguidance reads recursive GBNF a character at a time, so it is the worse choice.
        recursive = self._constraint.kind == "ebnf" and len(rules) > 1
        return write_ebnf(rules, places, LAST_RESORT if last_resort or recursive else PREFERRED)

    def lark(self) -> str:
        may_hold_gbnf = self._constraint.kind in ("ebnf", "structural_tag")
        self._written = self._parse(True, may_hold_gbnf)[0]
        return write_lark(self._written)

    def completion(self, engine: str) -> CompletionSource:
        """For steering under the source that was written last, which is for `engine`."""
        return completion_source(self._written, self._vocabulary, engine, self._constraint.prefill)

    def _parse_uncached(
        self, any_order: bool, greedy_lexer: bool
    ) -> tuple[dict[int, Expr], list[str]]:
        constraint, rules = self._constraint, Rules()
        markers = Markers(self._vocabulary)
        builders = [
            SchemaGrammarBuilder(
                rules, Solver(lenient), compact=constraint.compact, any_order=any_order
            )
            for lenient in (False, True)
        ]
        schema = functools.partial(self._schema, builders, markers, greedy_lexer)
        grammar = functools.partial(self._grammar, rules, greedy_lexer)
        tags = TagReader(rules, markers, schema, grammar)
        match constraint.kind:
            case "json_schema":
                whole = SchemaPart(decode_json(constraint), x_tool="", x_lenient=constraint.lenient)
                body = schema(whole, "#")
            case "regex":
                body = lexeme(parse_regex(constraint.text))
            case "choice":
                body = lexeme(alt(*map(Literal, decode_json(constraint, list[str]))))
            case "ebnf":
                body = grammar(constraint.text)
            case "structural_tag":
                body = tags.structural_tag(decode_json(constraint))
        body = seq(markers.marker(constraint.answer_start), body)
        if end := constraint.think_end:
            excludes = (end, *constraint.think_excludes)
            thought = markers.text_until(end, excludes, constraint.think_gap)
            if constraint.think_start:
                thought = seq(markers.marker(constraint.think_start), thought)
                thought = thought if self._must_think else optional(thought)
            body = seq(thought, body)
        if constraint.starts_text:
            body = seq(optional(Literal(" ")), body)
        self.unenforced |= builders[True].solver.unenforced
        return rules.trimmed(body), rules.places

    def _grammar(self, rules: Rules, greedy_lexer: bool, source: str) -> Expr:
        if self._constraint.completes:  # its recursion has no bound that is cheap to check
            raise RequestError(
                "`complete_within_budget` does not go with a GBNF or Lark grammar",
                "complete_within_budget",
            )
        return parse_grammar(source, rules=rules, greedy_lexer=greedy_lexer)

    def _schema(
        self,
        builders: list[SchemaGrammarBuilder],
        markers: Markers,
        greedy_lexer: bool,
        part: SchemaPart,
        pointer: str,
    ) -> Expr:
        """`builders` are an exact and a lenient one."""
        self.lenient |= part.x_lenient
        self.could_be_lenient |= part.x_tool is not None and not part.x_lenient
        schema = part.json_schema
        if part.x_input:
            language, rules = InputLanguage(part.x_input, part.x_tool or ""), builders[0].rules
            if not (schema := language.schema() or {}):
                if self._constraint.completes:
                    raise RequestError(
                        "`complete_within_budget` does not go with a tool's recursive grammar",
                        "complete_within_budget",
                    )
                return language.recursive_arguments(rules, markers, part.x_notation, greedy_lexer)
        if part.x_lenient and self._relaxed is Relaxation.EVERYTHING:
            schema, self.unenforced[pointer] = {"type": "object"} if part.x_tool else {}, None
        builder = builders[part.x_lenient and self._relaxed is Relaxation.KEYWORDS]
        match part.x_notation:
            case XmlNotation():
                builder = XmlGrammarBuilder(builder, markers, part.x_notation)
            case BareKeysNotation():
                builder = BareKeysGrammarBuilder(builder, markers, part.x_notation)
        return builder.schema(schema, pointer)
