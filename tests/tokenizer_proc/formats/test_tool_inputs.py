"""A custom tool's grammar holds for its input, in every format's own way of writing a string."""

import json
import re

import lark
import pytest
from agent_requests import PATCH
from chat_templates import TEMPLATES, Chat

from stretto.protocol.errors import RequestError
from stretto.tokenizer_proc.front.request import Function, InputGrammar, NamedTool, Tool

INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
NESTED = r"""start: value
?value: "(" [value ("," value)~0..2] ")" | NAME | "nil"i | sum
sum: sum "\\" DIGIT | "\"" DIGIT
NAME: "a".."c"
%import common.DIGIT
%ignore "\n"
"""
GRAMMARS = {
    "regex": (InputGrammar("regex", r'(?i)[a"\\\n]{1,4}=\d'), re.compile(r'(?i)[a"\\\n]{1,4}=\d')),
    "regular": (
        InputGrammar("lark", PATCH.replace("(.+)", "(.{1,3})").replace("(.*)", "(.?)")),
        re.compile(r"BEGIN\n(new .{1,3}\n(\+.?\n)+|drop .{1,3}\n)+END\n?"),
    ),
    "recursive": (InputGrammar("lark", NESTED), lark.Lark(NESTED)),
}


def chat_with(grammar, name="hermes"):
    template = TEMPLATES[name].replace("(assistant)<think>", "(assistant)</think>")
    return Chat(
        template + ("<channel|>" if name == "gemma4" else ""),
        settings={"reasoning_parser": None},
        tools=[Tool(Function("f", parameters=INPUT, strict=True))],
        tool_choice=NamedTool(Function("f")),
        input_grammars={"f": grammar},
    )


@pytest.mark.parametrize("name", ["hermes", "qwen3_xml", "glm45", "gemma4"])
@pytest.mark.parametrize("backend", ["auto", "llguidance"])
@pytest.mark.parametrize("kind", GRAMMARS)
def test_random_walks_give_inputs_that_a_reference_accepts(grammars_of, name, backend, kind):
    engines, walker = grammars_of(backend)
    given, reference = GRAMMARS[kind]
    chat = chat_with(given, name)
    grammar = engines.choose(chat.constraint)[1]
    for seed in range(5):
        walk = walker.walk(grammar, seed, steps=2000)
        assert (walk.error, walk.finished) == ("", True), walk.text
        (call,) = chat.feed([walk.text]).tool_calls
        text = json.loads(call.text)["input"]
        assert reference.parse(text) if kind == "recursive" else reference.fullmatch(text), text


@pytest.mark.parametrize("backend", ["xgrammar", "llguidance"])
@pytest.mark.parametrize(
    ("source", "valid", "invalid"),
    [
        (NESTED, ["(" * 40 + ")" * 40, '(NIL,\n"1\\2,b)'], ["(()", "(a,a,a,a)", ""]),
        (PATCH, ['BEGIN\nnew 雪\n+\n+\t"a\\"\nEND'], ["BEGIN\nEND", "BEGIN\nnew a\nb\nEND"]),
        ("start: ESCAPED_STRING\n%import common (ESCAPED_STRING)", ['"a\\"b"'], ['"a"b"']),
        ('start: "a" start | "b"', ["b", "aaab"], ["a", "ba"]),
    ],
    ids=["nested", "patch", "string", "tail"],
)
def test_the_whole_language_is_allowed_and_no_more(allows, backend, source, valid, invalid):
    chat = chat_with(InputGrammar("lark", source))
    for text in valid + invalid:
        reply = chat.formats.tools.write([("f", {"input": text})])
        assert allows(chat.constraint, reply, backend) == (text in valid), text


@pytest.mark.parametrize(
    ("syntax", "source", "words"),
    [
        ("lark", "start: missing", "missing"),
        ("lark", 'other: "a"', "'start' is not defined"),
        ("lark", "start: (", "Unclosed|Unexpected"),
        ("lark", "start: A\n%import .local.A", "only from `common`"),
        ("lark", "start: A\n%import common.inner.A", "only from `common`"),
        ("lark", "start: A\n%declare A", "'A' is not defined"),
        ("lark", 'start: /(?!ab)[a-z]+/ "."', "lookahead"),
        ("regex", r"(a)\1", "backreference"),
        ("lark", 'start: "(" start ")" | /.+/', "recursive and may allow '</parameter>'"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(grammars_of, syntax, source, words):
    constraint = chat_with(InputGrammar(syntax, source), "qwen3_xml").constraint
    with pytest.raises(RequestError, match=f"the tool 'f' .*({words})"):
        grammars_of("auto")[0].choose(constraint)
