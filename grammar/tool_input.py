"""The grammar of a tool whose one argument, `input`, is a text in the caller's own grammar.

That text is a string in the model's notation, so in JSON it is escaped. llguidance can't do that to
a Lark grammar. So the `lark` package reads it here, and it joins the common grammar. Its terminals
then match any text that they can, not only the longest.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Literal

import msgspec

from ..protocol.errors import RequestError
from . import syntax
from .gbnf import Inliner, with_cheap_masks
from .markers import Markers
from .regexes import parse_regex, write_regex
from .schema.notations import BareKeysNotation, Notation, XmlNotation, may_hold
from .schema.strings import json_escaped
from .syntax import (
    EMPTY,
    Alt,
    Expr,
    Intersection,
    Ref,
    Repeat,
    Rules,
    Seq,
    alt,
    chars,
    descendants,
    points,
    repeat,
    seq,
)

# Any other import would read one of the server's files.
_FOREIGN_IMPORT = re.compile(r"%import(?!\s+common\s*(\(|\.\s*\w++(?!\s*\.)))")
# The inside of `common.ESCAPED_STRING`, and the same without its lookbehind.
_STRING_BODY = r".*?(?<!\\)(\\\\)*?", r'(?:[^"\\\n]|\\.)*'


class ToolInput(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    syntax: Literal["lark", "regex"]
    definition: str


class InputLanguage:
    """Errors are never `Unenforceable`, since checking the finished text is no way round them."""

    def __init__(self, given: ToolInput, tool: str) -> None:
        self._where = f"the grammar of the tool {tool[:128]!r}"
        self._terminals: dict[str, Expr] = {}
        self._productions: defaultdict[str, list[list[str]]] = defaultdict(list)
        self._ignored = EMPTY
        try:
            if given.syntax == "regex":
                self._regular: Expr | None = parse_regex(given.definition)
            else:
                self._read_lark(given.definition)
                start = self._add_rules(scratch := Rules(), lambda terminal: terminal)
                self._regular = Inliner(scratch).regular(start)
        except RequestError as error:
            raise RequestError(f"{self._where} can't be used: {error}", "tools") from None

    def schema(self) -> dict[str, Any] | None:
        """Return the arguments' schema, unless the grammar is recursive and so has no pattern."""
        if self._regular is None:
            return None
        text = {"type": "string", "pattern": f"^{write_regex(self._regular)}$"}
        only = {"required": ["input"], "additionalProperties": False}
        return {"type": "object", "properties": {"input": text}, **only}

    def recursive_arguments(
        self, rules: Rules, markers: Markers, notation: Notation | None, greedy_lexer: bool
    ) -> Expr:
        match notation:
            case XmlNotation(value_end=closer):
                before = f"{notation.key_start}input{notation.key_end}"
                after = notation.pad + closer + notation.gap
            case BareKeysNotation(quote=closer):
                before, after = "{input:" + closer, closer + "}"
            case None:
                before, after, closer = '{"input": "', '"}', ""
        anything = alt(*self._terminals.values())
        if closer and all(may_hold(anything, char) for char in closer):
            raise RequestError(
                f"{self._where} is recursive and may allow {closer!r}, which would end the text "
                "in this model's calls",
                "tools",
            )

        def spell(terminal: Expr) -> Expr:
            terminal = terminal if notation else json_escaped(terminal)
            return _by_character(terminal) if greedy_lexer else terminal

        text = with_cheap_masks(self._add_rules(rules, spell), rules, greedy_lexer)
        return seq(markers.marker(before), text, markers.marker(after))

    def _read_lark(self, source: str) -> None:
        from lark.load_grammar import load_grammar  # few grammars need it

        if _FOREIGN_IMPORT.search(source):
            raise RequestError("it may import only from `common`")
        try:
            # `Lark` itself would refuse a terminal that may be empty, and Codex's grammar has some.
            grammar, _ = load_grammar(source, "<tool>", [], False)
            terminals, productions, ignored = grammar.compile(["start"], set())
        except Exception as error:  # lark lets other errors than its own escape
            raise RequestError(str(error).strip().partition("\n")[0][:300]) from None
        for terminal in terminals:
            pattern = terminal.pattern
            text = re.escape(pattern.value) if pattern.type == "str" else pattern.value
            flags = f"(?{''.join(sorted(pattern.flags))})" if pattern.flags else ""
            self._terminals[terminal.name] = expr = parse_regex(flags + text.replace(*_STRING_BODY))
            if any(isinstance(part, Intersection) for part in descendants(expr)):
                raise RequestError(f"the terminal {text[:80]!r} has a lookahead")
        for production in productions:
            names = [str(symbol.name) for symbol in production.expansion]
            self._productions[str(production.origin.name)].append(names)
        used = {name for each in self._productions.values() for names in each for name in names}
        if missing := ({"start"} | used) - self._terminals.keys() - self._productions.keys():
            raise RequestError(f"{min(missing)[:80]!r} is not defined")
        self._ignored = repeat(alt(*(self._terminals[name] for name in ignored)))

    def _add_rules(self, rules: Rules, spell: Callable[[Expr], Expr]) -> Ref:
        """lark has turned each repeat into a recursion. Those become repeats again."""
        start, refs = rules.add(), {name: rules.add() for name in self._productions}
        symbols = {name: spell(seq(e, self._ignored)) for name, e in self._terminals.items()} | refs

        def any_of(productions: list[list[str]]) -> Expr:
            return alt(*(seq(*(symbols[name] for name in names)) for names in productions))

        for name, own in self._productions.items():
            suffixes = [names[1:] for names in own if names[:1] == [name]]
            own = [names for names in own if names[:1] != [name]]
            prefixes = [names[:-1] for names in own if names[-1:] == [name]]
            middle = any_of([names for names in own if names[-1:] != [name]])
            body = seq(repeat(any_of(prefixes)), middle, repeat(any_of(suffixes)))
            rules.bodies[refs[name].rule] = body
        rules.bodies[start.rule] = seq(spell(self._ignored), refs["start"])
        return start


def _by_character(expr: Expr) -> Expr:
    """A greedy lexer is exact only with lexemes of one character."""
    match expr:
        case syntax.Literal(text):
            return seq(*(chars(points(char)) for char in text))
        case Seq(parts):
            return seq(*map(_by_character, parts))
        case Alt(parts):
            return alt(*map(_by_character, parts))
        case Repeat(part, low, high):
            return repeat(_by_character(part), low, high)
    return expr
