"""Whatever a format's grammar allows, its parser reads as arguments that satisfy the schema."""

import json

import pytest
from chat_templates import HI, TEMPLATES, Chat, calls_of
from grammar_walks import schema_errors
from msgspec.structs import replace

from stretto.grammar.validation import validate
from stretto.protocol.errors import RequestError
from stretto.protocol.options import Constraint
from stretto.tokenizer_proc.formats import TOOL_FORMATS, tags
from stretto.tokenizer_proc.front.request import ConversationMessage, Function, NamedTool, Tool

OWN_NOTATION = ["qwen3_xml", "glm45", "glm47", "minimax_m2", "gemma4"]
NO_THINKING = {"reasoning_parser": None}


def closed(**properties):
    required = list(properties)
    return {"type": "object", "properties": properties, "required": required} | {
        "additionalProperties": False
    }


def either(*schemas):
    return {"anyOf": list(schemas)}


SHORT = {"type": "string", "maxLength": 4}
K = closed(k={"type": "boolean"})
SCHEMAS = [
    closed(a=SHORT, b={"type": "integer", "minimum": 5}, c={"type": ["boolean", "null"]}),
    closed(a=either(SHORT, {"type": "integer", "minimum": 50}), b=either(SHORT, {"const": True})),
    closed(
        a={"enum": ["1", 2, "null", "x y", None]}, b={"pattern": "^[a-c<>/]+$", "type": "string"}
    ),
    closed(a=either({"type": "array", "items": SHORT, "maxItems": 2}, SHORT), b=K),
    {"oneOf": [closed(kind={"const": "a"}, v=SHORT), closed(kind={"const": "b"}, v={"const": 1})]},
    {"properties": {"a": {"type": "null"}}, "additionalProperties": {"type": "boolean"}}
    | {"propertyNames": {"pattern": "^[ab]{1,2}$"}, "minProperties": 1},
]


def without_thinking(name, **conversation):
    """The prompt leaves no room for thinking, which would take up a random walk."""
    template = TEMPLATES[name].replace("(assistant)<think>", "(assistant)</think>")
    return Chat(
        template + ("<channel|>" if name == "gemma4" else ""), settings=NO_THINKING, **conversation
    )


@pytest.mark.parametrize("name", OWN_NOTATION)
@pytest.mark.parametrize("special", [True, False])
def test_random_walks_give_valid_arguments(grammars_of, name, special):
    engines, walker = grammars_of("auto", special)
    for schema in SCHEMAS:
        tools = [Tool(Function("f", parameters=schema, strict=True))]
        chat = without_thinking(name, tools=tools, tool_choice=NamedTool(Function("f")))
        grammar = engines.choose(chat.constraint)[1]
        for seed in range(6):
            walk = walker.walk(grammar, seed, steps=600)
            assert (walk.error, walk.finished) == ("", True), walk.text
            parsed = chat.feed([walk.text])
            (call,) = parsed.tool_calls
            assert (parsed.text, schema_errors(schema, call.text)) == ("", []), walk.text


@pytest.mark.parametrize("name", OWN_NOTATION)
@pytest.mark.parametrize("backend", ["xgrammar", "llguidance"])
@pytest.mark.parametrize("special", [True, False])
def test_keys_and_values_in_the_models_notation(allows, name, backend, special):
    types = {"ab": "integer", "list": "array", "text": ["string", "null"]}
    schema = {
        "properties": {key: {"type": each} for key, each in types.items()},
        "required": ["ab"],
    }
    chat = without_thinking(name, tools=[Tool(Function("f", None, schema))], tool_choice="required")
    ends = "</parameter></function></invoke></tool_call>" + ("" if special else "</arg_value>")
    for arguments, valid in [
        ({"ab": 1}, True),
        ({"ab": 1, "text": "name <b>\n"}, True),
        ({"ab": 1, "list": [ends, {"k": None}], "text": None}, True),
        ({"ab": 1, "a": "x", "abc": [2], "two words": 3}, True),
        ({"ab": "x"}, False),
        ({"text": "x"}, False),
        ({"ab": 1, "list": "x"}, False),
    ]:
        reply = chat.formats.tools.write([("f", arguments)])
        assert allows(chat.constraint, reply, backend, special) == valid, reply
        if valid:
            assert calls_of(chat.parse(reply)) == [("f", arguments)]


@pytest.mark.parametrize("name", ["qwen3_xml", "glm47", "gemma4"])
@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("pattern, text", [({}, "<b>a</b>\n"), ({"pattern": r"\S"}, "a b")])
def test_a_long_strings_bounds(allows, name, special, pattern, text):
    bounded = {"type": "string", "minLength": 2, "maxLength": 4096} | pattern
    tools = [Tool(Function("f", None, closed(a=bounded, b=bounded), True))]
    chat = without_thinking(name, tools=tools, tool_choice="required")
    end = getattr(chat.formats.tools, "value_end", '<|"|>')
    for value, valid in [
        (text, True),
        ("a" * 4096, True),
        ("a" * 4097, False),
        ("a", False),
        (f"{end}a", False),
    ]:
        reply = chat.formats.tools.write([("f", {"a": text, "b": value})])
        assert allows(chat.constraint, reply, "llguidance", special) == valid, value[:20]


@pytest.mark.parametrize("backend", ["xgrammar", "llguidance"])
def test_gemmas_keys_come_in_its_templates_order(allows, backend):
    tools = [Tool(Function("f", None, closed(z=K, B=K, a=K)))]
    chat = without_thinking("gemma4", tools=tools, tool_choice="required")
    assert allows(
        chat.constraint,
        chat.formats.tools.write([("f", {key: {"k": True} for key in "aBz"})]),
        backend,
    )


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("backend", ["xgrammar", "llguidance"])
def test_structured_output_after_the_thinking(allows, name, backend):
    for constraint, answer in [
        (Constraint("json_schema", json.dumps(K)), '{"k": true}'),
        (Constraint("regex", r" a<\|end\|>"), " a<|end|>"),
    ]:
        chat = Chat(TEMPLATES[name], constraint=constraint)
        think = chat.formats.think
        thought = (think.write("Hm.") + think.answer_start) if think else ""
        if chat.options.starts_thinking:
            thought = thought.removeprefix(think.start)
        special = "<|end|>" not in answer  # a regex matches text, and never a special token
        assert allows(chat.constraint, thought + answer, backend, special)
        assert not allows(chat.constraint, thought + "No", backend, special)
        parsed = chat.parse(thought + answer)
        assert (parsed.reasoning, parsed.text) == ("Hm." if think else "", answer)


@pytest.mark.parametrize("backend", ["xgrammar", "llguidance"])
def test_what_a_harmony_reply_may_be(allows, backend):
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    call = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"k": true}'
    replies = {
        "call": call,
        "recipient first": ' to=functions.f<|channel|>commentary json<|message|>{"k": true}',
        "wrong call": call.replace("true", "1"),
        "preamble": "<|channel|>commentary<|message|>Well.<|end|><|start|>assistant" + call,
        "text": "<|channel|>final<|message|>Hello.",
        "json": '<|channel|>final<|message|>{"k": true}',
        "no header": "Hello.",
        "nothing": "",
    }
    calls = {"call", "recipient first"}
    answer = Constraint("json_schema", json.dumps(K))
    for options, allowed in [
        ({}, calls | {"preamble", "text", "json"}),
        ({"tool_choice": "required"}, calls),
        ({"constraint": answer}, calls | {"json"}),
    ]:
        chat = Chat(TEMPLATES["harmony"], tools=[Tool(Function("f", None, K, True))], **options)
        for start in ("", thought):
            found = {k for k, v in replies.items() if allows(chat.constraint, start + v, backend)}
            assert found == allowed
            for name in allowed & {*calls, "preamble"}:
                assert calls_of(chat.parse(start + replies[name])) == [("f", {"k": True})]


@pytest.mark.parametrize("backend", ["xgrammar", "llguidance"])
def test_no_call_escapes_its_grammar_within_the_thinking(allows, backend):
    chat = Chat(TEMPLATES["glm47"], tools=[Tool(Function("f", None, K, True))])
    call = chat.formats.tools.write([("f", {"k": True})])
    assert allows(chat.constraint, f"Hm.</think>{call}", backend)
    assert not allows(chat.constraint, f"Hm.{call.replace('true', '7')}</think>", backend)


@pytest.mark.parametrize("name", ["hermes", "qwen3_xml", "gemma4", "harmony"])
def test_a_call_can_have_one_string_under_a_grammar(allows, name):
    tool_format, text = TOOL_FORMATS[name], "a+a"
    begin, end = {
        "qwen3_xml": ("<parameter=input>\n", "\n</parameter>\n"),
        "gemma4": ('{input:<|"|>', '<|"|>}'),
    }.get(name, ('{"input": "', '"}'))
    sums = {"type": "grammar", "grammar": 'root ::= "a" ("+" root)?'}
    call = tool_format.call_tag("f", tags.enclosed(begin, sums, end))
    tag = {"type": "structural_tag", "format": tool_format.reply_tag([call], True, False, None)}
    constraint, reply = (
        Constraint("structural_tag", json.dumps(tag)),
        tool_format.write([("f", {"input": text})]),
    )
    assert allows(constraint, reply)
    assert not allows(constraint, reply.replace(text, "a+"))


SET = closed(tags={"type": "array", "items": {"type": "string"}, "uniqueItems": True})
UNIQUE = 'tools["f"].parameters#/properties/tags/uniqueItems'


@pytest.mark.parametrize("name", ["hermes", "qwen3_xml", "gemma4"])
def test_only_a_strict_tool_is_refused_for_what_cant_be_enforced(grammars_of, allows, name):
    engines, _ = grammars_of("auto")

    def forced(strict, **options):
        tools = [Tool(Function("f", None, SET, strict)), Tool(Function("g", None, K, True))]
        return without_thinking(name, tools=tools, tool_choice="required", **options)

    with pytest.raises(RequestError, match=r'uniqueItems.*"unenforceable": "validate"'):
        engines.choose(forced(True).constraint)
    for chat in (forced(False), forced(True, validate_arguments=True)):
        assert engines.choose(chat.constraint)[0].unenforced == (UNIQUE,)
        for values, allowed in [(["a", "a"], True), ([1], False)]:
            reply = chat.formats.tools.write([("f", {"tags": values})])
            assert allows(chat.constraint, reply) == allowed
    validate(chat.constraint, json.dumps([["f", '{"tags": ["a"]}'], ["g", '{"k": true}']]))
    with pytest.raises(RequestError) as caught:
        validate(chat.constraint, json.dumps([["f", '{"tags": ["a", "a"]}']]))
    assert UNIQUE in str(caught.value)


def test_a_schema_that_no_engine_takes_leaves_any_object(grammars_of):
    tools = [Tool(Function("f", None, closed(n={"type": "integer", "multipleOf": 7})))]
    chat = without_thinking("hermes", tools=tools, tool_choice="required")
    source, _ = grammars_of("xgrammar")[0].choose(chat.constraint)
    assert source.unenforced == ('tools["f"].parameters#',)


def continuing(name, prefill, **options):
    messages = [HI, ConversationMessage("assistant", [prefill])]
    template = TEMPLATES[name]
    return Chat(template, messages, continue_final_message=True, **options)


@pytest.mark.parametrize("name", ["hermes", "glm47", "gemma4", "harmony"])
@pytest.mark.parametrize("backend", ["xgrammar", "llguidance"])
def test_a_prefill_and_its_reply_are_one_value(allows, name, backend):
    answer = Constraint("json_schema", json.dumps(K))
    for tools in (None, [Tool(Function("f"))]):
        chat = continuing(name, '{"k":', constraint=answer, tools=tools)
        assert allows(chat.constraint, " true}", backend)
        assert not allows(chat.constraint, '{"k": true}', backend)
        assert chat.parse(" true}").ordered() == chat.feed([" true}"]).ordered()
        assert chat.parse(" true}").text == " true}"
    with pytest.raises(RequestError, match="final message is not the start"):
        allows(continuing(name, '{"x":', constraint=answer).constraint, "", backend)


@pytest.mark.parametrize(
    "prefill, reply, reasoning, text",
    [
        ("<think>\nLet me", ' see.</think>\n\n{"k": true}', " see.", '{"k": true}'),
        ("<think>", 'Hm.</think>\n\n{"k": true}', "Hm.", '{"k": true}'),
        ('<think>Hm.</think>\n\n{"k"', ": true}", "", ": true}"),
        ("", '<think>Hm.</think>\n\n{"k": true}', "Hm.", '{"k": true}'),
    ],
)
def test_a_prefill_may_end_anywhere_in_the_thinking(allows, prefill, reply, reasoning, text):
    for constraint in (None, Constraint("json_schema", json.dumps(K))):
        chat = continuing("hermes", prefill, constraint=constraint)
        parsed = chat.parse(reply)
        assert (parsed.reasoning, parsed.text) == (reasoning, text)
    assert allows(chat.constraint, reply)


def test_a_prefill_may_start_a_call(allows):
    tools = [Tool(Function("f", None, K, True))]
    chat = continuing("hermes", 'Well.\n<tool_call>\n{"name": "f", "arguments": {"k', tools=tools)
    parsed = chat.parse(reply := '": true}}\n</tool_call>')
    assert (parsed.text, calls_of(parsed)) == ("", [("f", {"k": True})])
    assert allows(chat.constraint, reply)
    assert continuing("hermes", "Well.\n", tools=tools).parse("No.").text == "No."


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_steering_completes_thinking_and_calls_in_every_format(grammars_of, name, choice):
    engines, walker = grammars_of("auto", choice == "required")
    long = closed(a={"type": "string"}, b={"type": "string", "minLength": 3, "maxLength": 80})
    for schema in (long, SCHEMAS[3]):
        tools = [Tool(Function("f", parameters=schema, strict=True))]
        chat = Chat(TEMPLATES[name], tools=tools, tool_choice=choice)
        source, grammar = engines.choose(replace(chat.constraint, completes=True))
        for spare in (0, 25, 90):
            walk = walker.steered(source, grammar, spare, spare)
            assert walk.finished, walk.text
            calls = chat.feed([walk.text]).tool_calls
            assert calls or choice == "auto", walk.text
            assert not any(schema_errors(schema, call.text) for call in calls), walk.text
