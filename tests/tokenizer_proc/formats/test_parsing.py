"""What models write when nothing constrains them."""

import random
import sys

import pytest
from chat_templates import HI, SPECIAL_TOKENS, TEMPLATES, Chat, calls_of

from stretto.protocol.errors import RequestError, StartError
from stretto.tokenizer_proc.formats.parameter_types import parameter_types
from stretto.tokenizer_proc.formats.reader import TextReader
from stretto.tokenizer_proc.front.request import (
    ConversationMessage,
    ConversationToolCall,
    Function,
    Tool,
)

TYPES = {"s": "string", "i": "integer", "b": "boolean", "o": "object", "u": ["string", "integer"]}
TOOLS = [Tool(Function("f", None, {"properties": {k: {"type": t} for k, t in TYPES.items()}}))]


def chat(name, **options):
    """A chat with tools, whose prompt leaves the thinking to the model."""
    template = TEMPLATES[name].replace("(assistant)<think>", "(assistant)")
    return Chat(template, tools=TOOLS, **options)


def qwen(key, value, end="\n</function>\n</tool_call>"):
    return f"<tool_call>\n<function=f>\n<parameter={key}>\n{value}\n</parameter>{end}"


def gemma(arguments):
    return f"<|tool_call>call:f{{{arguments}}}<tool_call|>"


@pytest.mark.parametrize(
    "name, reply, arguments",
    [
        ("qwen3_xml", qwen("s", "[1]"), {"s": "[1]"}),
        ("qwen3_xml", qwen("s", "a </parameter> b"), {"s": "a </parameter> b"}),
        ("qwen3_xml", qwen("i", " 7 "), {"i": 7}),
        ("qwen3_xml", qwen("i", "seven"), {"i": "seven"}),
        ("qwen3_xml", qwen("b", "False"), {"b": False}),
        ("qwen3_xml", qwen("o", '{"a": "</parameter>"}'), {"o": {"a": "</parameter>"}}),
        ("qwen3_xml", qwen("o", '{"a": "b}'), {"o": '{"a": "b}'}),
        ("qwen3_xml", qwen("u", "7"), {"u": 7}),
        ("qwen3_xml", qwen("u", "7.5"), {"u": "7.5"}),
        ("qwen3_xml", qwen("unknown", "[true]"), {"unknown": [True]}),
        ("qwen3_xml", qwen("s", "a", ""), {"s": "a"}),
        ("qwen3_xml", qwen("s", "a", "\n</tool_call>"), {"s": "a"}),
        ("qwen3_xml", qwen("s", "a").replace("\n", ""), {"s": "a"}),
        ("gemma4", gemma('s:12345, i:<|"|>7<|"|>,'), {"s": "12345", "i": 7}),
        (
            "gemma4",
            gemma('"s": "a\\n", <|"|>x:y<|"|>:[None,a b]'),
            {"s": "a\n", "x:y": [None, "a b"]},
        ),
        ("mistral_args", '[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"s": "<"}', {"s": "<"}),
        ("granite", '<tool_call>[{"arguments": {}, "name": "f"}]', {}),
        ("harmony", "<|channel|>analysis to=functions.f code<|message|>{}", {}),
    ],
)
def test_arguments(name, reply, arguments):
    parsed = chat(name).parse(reply)
    assert (parsed.text, calls_of(parsed)) == ("", [("f", arguments)])


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_string_is_streamed_as_it_comes(name):
    tools = chat(name).formats.tools
    reply = tools.write([("f", {"s": "one two three"})]).partition(" three")[0]
    assert chat(name).feed([reply], "length").tool_calls[0].text == '{"s": "one two'


@pytest.mark.parametrize(
    "name, reply",
    [
        ("qwen3_xml", "Use <tool_call> tags.\n\n"),
        ("glm47", "Put it in <tool_call> and </tool_call>."),
        ("minimax_m2", "<minimax:tool_call> <invoke>"),
        ("mistral_args", "[TOOL_CALLS]no call"),
        ("harmony", "No header to= here."),
    ],
)
def test_what_is_no_call_stays_text(name, reply):
    assert chat(name).parse(reply).text == reply


CALL, OTHER = qwen("s", "a"), qwen("s", "b")
THOUGHT, TEXT, CALLED = "reasoning", "text", ("tool_call", '{"s": "a"}')


@pytest.mark.parametrize(
    "name, reply, segments",
    [
        ("qwen3_xml", f"A\n\n{CALL}B", [(TEXT, "A"), CALLED, (TEXT, "B")]),
        # A call that ends the thinking is a call, whether or not the thinking is closed.
        ("qwen3_xml", f"<think>Hm.\n{CALL}\n", [(THOUGHT, "Hm."), CALLED]),
        ("qwen3_xml", f"<think>{CALL}{CALL}</think>\n\nA", [CALLED, CALLED, (TEXT, "A")]),
        # A draft stays in the thinking, unless the model has no other answer.
        ("qwen3_xml", f"<think>{OTHER}\n</think>\n\n{CALL}", [(THOUGHT, OTHER + "\n"), CALLED]),
        ("qwen3_xml", f"<think>{CALL} No.</think>A", [(THOUGHT, CALL + " No."), (TEXT, "A")]),
        ("qwen3_xml", f"<think>{CALL} Yes.</think>\n", [(THOUGHT, CALL + " Yes."), CALLED]),
        ("qwen3_xml", "<think><tool_call> Hm.</think>", [(THOUGHT, "<tool_call> Hm.")]),
        ("qwen3_xml", f"<think>{CALL[:40]}</think>A", [(THOUGHT, CALL[:40]), (TEXT, "A")]),
        (
            "gemma4",
            'A<|channel>thought\nHm.<channel|>B<channel|><|tool_call>call:f{s:<|"|>a<|"|>}',
            [(TEXT, "A"), (THOUGHT, "Hm."), (TEXT, "B"), CALLED],
        ),
        (
            "harmony",
            "<|channel|>commentary<|message|>A<|end|><|start|>assistant<|channel|>analysis"
            "<|message|>Hm.<|end|><|start|>assistant to=functions.f<|channel|>commentary"
            '<|message|>{"s": "a"}<|call|>',
            [(TEXT, "A"), (THOUGHT, "Hm."), CALLED],
        ),
        ("harmony", "<|channel|>final Hello<|end|>", [(TEXT, " Hello")]),
    ],
)
def test_thinking_text_and_calls_keep_their_order(name, reply, segments):
    assert [(each.kind, each.text) for each in chat(name).parse(reply).ordered()] == segments


def test_a_draft_is_no_call_when_the_thinking_is_cut_off():
    assert not chat("qwen3_xml").parse(f"<think>{CALL} But", "length").tool_calls


@pytest.mark.parametrize("name", TEMPLATES)
def test_jumbled_markup_parses_alike_however_it_is_cut(name):
    rng, model = random.Random(name), chat(name)
    call = model.formats.tools.write([("f", {"s": "a", "o": {"b": [1]}})])
    words = [*rng.sample(SPECIAL_TOKENS, 4), "<think>", "</think>", *'\n "{}\\']
    for _ in range(100):
        parts = [call[slice(*sorted(rng.choices(range(len(call) + 1), k=2)))] for _ in range(2)]
        parts += [call[: rng.randrange(len(call))], call, *rng.choices(words, k=3)]
        rng.shuffle(parts)
        start = rng.choice(["", model.formats.think.start if model.formats.think else ""])
        model.parse(start + "".join(parts), rng.choice(["stop", "length"]))


@pytest.mark.parametrize("name", TEMPLATES)
def test_work_is_linear_in_the_reply(name):
    """Counts the parser's calls, and the characters that its reader copies and passes."""
    model = chat(name)
    call = model.formats.tools.write([("f", {"o": {"b": "@"}, "s": "@"})])
    first, _, rest = call.partition("@")
    marker = model.formats.tools.marker

    def work(start, unit, count, streamed):
        total = 0

        def profile(frame, event, _):
            nonlocal total
            total += 1
            if event == "return" and frame.f_code is TextReader.append.__code__:
                total += len(frame.f_locals["self"]._window)
            elif event == "call" and frame.f_code is TextReader.seek.__code__:
                total += abs(frame.f_locals["self"].position - frame.f_locals["position"])

        sys.setprofile(profile)
        try:
            model.feed([start, *[unit] * count] if streamed else [start + unit * count])
        finally:
            sys.setprofile(None)
        return total

    for start, unit in [
        (call, " "),
        (first, "a"),
        (first[:-1], "["),
        ("", first),
        ("", first + '"' + rest),
        ("", marker + '{"arguments": {"a": '),
        ("<think>", call + "a"),
        ("<think>", call),
    ]:
        for streamed in (False, True):
            few, many = (work(start, unit, count, streamed) for count in (10, 50))
            assert many < 6 * few, (start, unit, streamed)


def test_types_follow_references_and_branches():
    schema = {
        "properties": {
            "ref": {"$ref": "#/$defs/a~1b"},
            "loop": {"$ref": "#/properties/loop"},
            "both": {"allOf": [{"type": "number"}, {"enum": [1, "a"]}]},
            "broken": {"type": [{}], "anyOf": 3},
        },
        "anyOf": [{"properties": {"v": {"const": None}}}, {"properties": {"v": {"type": "array"}}}],
        "additionalProperties": {"type": "string"},
        "$defs": {"a/b": {"oneOf": [{"type": "integer"}, {"type": "number"}]}},
    }
    anything = ("array", "boolean", "null", "number", "object", "string")
    assert parameter_types(schema) == {
        "ref": ("number",),
        "loop": anything,
        "both": ("integer",),
        "broken": anything,
        "v": ("array", "null"),
        "": ("string",),
    }


@pytest.mark.parametrize(
    "template, flags, tools, thinking",
    [
        ("qwen3_xml", {}, "qwen3_xml", None),
        ("gemma4", {}, "gemma4", "gemma4"),
        ("harmony", {}, "harmony", "harmony"),
        (
            "harmony",
            {"tool_call_parser": "gpt-oss", "reasoning_parser": "openai_gptoss"},
            "harmony",
            "harmony",
        ),
        ("glm47", {"tool_call_parser": "glm45", "reasoning_parser": "glm45"}, "glm47", "glm47"),
        ("mistral_args", {"tool_call_parser": "mistral"}, "mistral_args", None),
        ("hermes", {"tool_call_parser": "granite"}, "hermes", None),
        (
            "hermes",
            {"tool_call_parser": "qwen3_coder", "reasoning_parser": "deepseek-r1"},
            "qwen3_xml",
            "qwen3",
        ),
    ],
)
def test_the_flags_take_the_peers_names(template, flags, tools, thinking):
    formats = Chat(TEMPLATES[template], settings={"reasoning_parser": None} | flags).formats
    assert (formats.tools.name, formats.think and formats.think.name) == (tools, thinking)


def test_harmony_goes_with_no_other_format():
    for template, parser in [("harmony", "qwen3"), ("hermes", "gpt-oss")]:
        with pytest.raises(StartError, match="does not go with"):
            Chat(TEMPLATES[template], settings={"reasoning_parser": parser})


def test_a_name_that_the_format_cant_hold_is_refused():
    with pytest.raises(RequestError, match=r"tools\[0\].function.name"):
        Chat(TEMPLATES["qwen3_xml"], tools=[Tool(Function("a>b"))])


def test_harmony_gets_each_call_before_its_result_and_one_system_message():
    calls = [ConversationToolCall(name, name, "{}") for name in "fg"]
    said = ConversationMessage("assistant", ["Well."], reasoning="Hm.", tool_calls=calls)
    results = [ConversationMessage("tool", [name.upper()], tool_call_id=name) for name in "gf"]
    system = [ConversationMessage(role, [role]) for role in ("system", "developer")]
    prompt = Chat(TEMPLATES["harmony"], [system[0], HI, system[1], said, *results]).prompt
    bodies = [message.partition("<|message|>")[2] for message in prompt.split("<|start|>")[1:-1]]
    assert [body.partition("<|")[0] for body in bodies] == [
        *("system\n\ndeveloper", "Hi", "Hm.\nWell.", "{}", "G", "{}", "F")
    ]
    assert prompt.index("functions.g") < prompt.index("functions.f")
