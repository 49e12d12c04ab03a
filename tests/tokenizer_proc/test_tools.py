"""How tools and thinking change a chat's messages, and which replies the grammar then allows."""

import json
import re

import pytest
from tiny_models import smollm2_folder

from stretto.deploy.config.checkpoint import describe
from stretto.grammar.engines import Engines
from stretto.protocol.errors import RequestError, StartError
from stretto.protocol.options import Constraint, TextOptions
from stretto.protocol.settings import Settings
from stretto.tokenizer_proc.formats.ids import call_id
from stretto.tokenizer_proc.front.prepare.chat_formats import ChatFormats, ChatPlan
from stretto.tokenizer_proc.front.prepare.templates import ChatTemplate
from stretto.tokenizer_proc.front.request import Conversation, Function, NamedTool, Tool

K = {
    "type": "object",
    "properties": {"k": {"type": "boolean"}},
    "required": ["k"],
    "additionalProperties": False,
}
TOOLS = [Tool(Function("f", "Flips.", K)), Tool(Function("g"))]
STRICT = [Tool(Function("f", "Flips.", K, strict=True)), Tool(Function("g"))]
NAMED = NamedTool(Function("f"))
ANSWER = Constraint("json_schema", json.dumps(K))
HI = {"role": "user", "content": "Hi"}
HISTORY = [
    HI,
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "call_1", "function": {"name": "f", "arguments": {"k": True}}}],
    },
    {"role": "tool", "content": "done", "tool_call_id": "call_1"},
    HI,
]


def writing(call):
    """A template that shows the tools, and writes each call `c` in this way."""
    return (
        "{{ tools }}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
        "{% for c in m.tool_calls | map(attribute='function') %}" + call + "{% endfor %}"
        "{% endfor %}<assistant>"
    )


LLAMA = writing('{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }} }')
MISTRAL = writing("[TOOL_CALLS][{{ c | tojson }}]")
ASKS = '{{ tools }} Write <tool_call>{"name": ..., "arguments": ...}</tool_call>'


class Formats(ChatFormats):
    def plan_for(self, messages, tools, choice, parallel, answer):
        options = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}
        return self.plan(messages, Conversation(messages=[], **options), answer)


def formats(template=None, **settings):
    return Formats(Settings(**settings), ChatTemplate("/nowhere", template))


@pytest.mark.parametrize(
    "template, tool_format, shown",
    [
        (writing("<tool_call>{{ c | tojson }}</tool_call>"), "hermes", True),
        (ASKS, "hermes", True),
        (LLAMA, "llama3", True),
        (MISTRAL, "mistral", True),
        (MISTRAL.replace("{{ tools }}", ""), "mistral", False),
        (
            "<|start_header_id|>ipython"
            + writing("<function={{ c.name }}>{{ c.arguments | tojson }}</function>"),
            "hermes",
            False,
        ),
        ("{{ messages }}", "hermes", False),
    ],
)
def test_the_format_comes_from_the_template(template, tool_format, shown):
    plan = formats(template).plan_for([HI], TOOLS, None, True, None)
    assert (plan.tool_format, plan.constraint) == (tool_format, None)
    if shown:
        function = {"name": "f", "description": "Flips.", "parameters": K}
        assert plan.messages == [HI]
        assert plan.template_tools[0] == {"type": "function", "function": function}
    else:
        assert plan.template_tools is None
        assert plan.messages[0]["role"] == "system"
        assert json.dumps(K) in plan.messages[0]["content"]


@pytest.mark.parametrize("flag", ["tool_call_parser", "reasoning_parser"])
def test_an_unknown_parser_lists_the_known(flag):
    with pytest.raises(StartError, match=r"nonesuch.*mistral"):
        formats(**{flag: "nonesuch"})


def test_a_template_that_needs_them_gets_a_description_and_parameters():
    needy = "{% for t in tools or () %}{{ t.function.description + t.function.parameters.type }}"
    template = needy + "{% endfor %}" + MISTRAL
    plan = formats(template).plan_for([HI], TOOLS, None, True, None)
    assert "Flips.objectobject" in ChatTemplate("", template).render([HI], plan.template_tools, {})
    plain = formats(MISTRAL).plan_for([HI], TOOLS, None, True, None)
    assert plain.template_tools[1]["function"] == {"name": "g"}


def test_calls_that_a_template_would_drop_become_text():
    template = ASKS + "{% for m in messages %}{{ m.content }}{% endfor %}"
    messages = formats(template).plan_for(HISTORY, TOOLS, None, True, None).messages
    assert messages[1]["content"].startswith('<tool_call>\n{"name": "f"')
    assert messages[2:] == HISTORY[2:]


def test_history_is_written_out_for_a_template_without_tools():
    assert formats().plan_for(HISTORY, TOOLS, "none", True, None).messages == [
        HI,
        {
            "role": "assistant",
            "content": '<tool_call>\n{"name": "f", "arguments": {"k": true}}\n</tool_call>',
        },
        {"role": "user", "content": "<tool_response>\ndone\n</tool_response>\nHi"},
    ]


def test_tools_are_described_after_the_system_text_or_before_the_users():
    system = {"role": "system", "content": "Be brief."}
    first, second = formats().plan_for([system, HI], TOOLS, None, True, None).messages
    assert (first["content"].startswith("Be brief.\n\nYou can call"), second) == (True, HI)
    no_system = formats("{{ raise_exception('Only user and assistant roles') }}")
    (only,) = no_system.plan_for([HI], TOOLS, None, True, None).messages
    assert (only["role"], only["content"][-4:]) == ("user", "\n\nHi")


def test_llama_gets_one_call_a_message():
    both = HISTORY[1] | {"tool_calls": HISTORY[1]["tool_calls"] * 2}
    plan = formats(LLAMA).plan_for([HI, both], TOOLS, None, True, None)
    assert plan.messages == [HI, HISTORY[1], HISTORY[1]]


def test_mistral_gets_ids_of_nine_characters():
    messages = formats(MISTRAL).plan_for(HISTORY, TOOLS, None, True, None).messages
    assert messages[1]["tool_calls"][0]["id"] == messages[2]["tool_call_id"]
    ids = {messages[2]["tool_call_id"]}
    ids |= {call_id("r", choice, index, "mistral") for choice in (0, 1) for index in (0, 1)}
    assert len(ids) == 5
    assert all(re.fullmatch("[0-9a-zA-Z]{9}", each) for each in ids)


@pytest.mark.parametrize(
    "tools, choice, constraint, message",
    [
        (None, "required", None, "at least one"),
        (TOOLS[1:], NAMED, None, "not in tools"),
        (TOOLS * 2, None, None, r"tools\[2\].function.name"),
        ([Tool(Function("f", parameters={"type": "array"}))], None, None, "parameters"),
        (TOOLS, "auto", Constraint("json_schema", "{"), "not valid JSON"),
        (TOOLS, "auto", Constraint("regex", "a"), "JSON schema"),
    ],
)
def test_refusals(tools, choice, constraint, message):
    with pytest.raises(RequestError, match=message):
        formats().plan_for([HI], tools, choice, True, constraint)


@pytest.mark.parametrize(
    "ending, parsed, opened, markers",
    [
        ("", "qwen3", False, ("<think>", "</think>")),
        ("<think>\n", "qwen3", True, ("", "</think>")),
        ("<think>\n\n</think>\n\n", None, False, ("", "")),
    ],
)
def test_the_prompts_end_decides_about_thinking(ending, parsed, opened, markers):
    prompt = f"user: <think>\nassistant: {ending}"
    constraint, text = formats(reasoning_parser="qwen3").reply_options(
        ChatPlan([], constraint=ANSWER), prompt, TextOptions()
    )
    assert (text.reasoning_format, text.starts_thinking) == (parsed, opened)
    assert (constraint.think_start, constraint.think_end) == markers


@pytest.fixture(scope="module", params=["xgrammar", "llguidance"])
def engines(request):
    return Engines(describe(smollm2_folder(), Settings()), request.param)


WRITERS = {
    "hermes": lambda *calls: "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls),
    "llama3_json": lambda *calls: (
        "<|python_tag|>" + "; ".join(calls).replace("arguments", "parameters")
    ),
    "mistral": lambda *calls: f"[TOOL_CALLS] [{', '.join(calls)}]",
}


@pytest.mark.parametrize("parser", WRITERS)
@pytest.mark.parametrize(
    "tools, choice, parallel, answer, accepted",
    [
        (TOOLS, "required", True, None, {"f", "g", "both"}),
        (TOOLS, "required", False, None, {"f", "g"}),
        (TOOLS, NAMED, True, None, {"f"}),
        (TOOLS, NAMED, True, ANSWER, {"f"}),
        (STRICT, "auto", True, None, {"f", "g", "both", "loose g", "text", "text, f"}),
        (
            TOOLS,
            "auto",
            False,
            None,
            {"f", "g", "wrong f", "loose g", "text", "text, f", "text, wrong f"},
        ),
        (STRICT, "auto", True, ANSWER, {"f", "g", "both", "loose g", "json"}),
    ],
)
def test_what_each_choice_allows(engines, parser, tools, choice, parallel, answer, accepted):
    write = WRITERS[parser]
    f, g = '{"name": "f", "arguments": {"k": true}}', '{"name": "g", "arguments": {}}'
    replies = {
        "f": write(f),
        "g": write(g),
        "both": write(f, g),
        "wrong f": write(f.replace("true", "7")),
        "loose g": write(g.replace("{}", '{"x": 1}')),
        "unknown": write(g.replace('"g"', '"h"')),
        "text": "Hello.",
        "text, f": "Hello. " + write(f),
        "text, wrong f": "Hello. " + write(f.replace("true", "7")),
    }
    if answer:
        replies["json"] = '{"k": true}'
    if parser == "llama3_json" and not (
        answer and choice == "auto"
    ):  # a reply may start with a call that has no marker
        bare = {
            f"bare {name}": replies[name].removeprefix("<|python_tag|>")
            for name in ("f", "wrong f")
        }
        accepted = accepted | {name for name in bare if name.removeprefix("bare ") in accepted}
        replies |= bare
    plan = formats(tool_call_parser=parser).plan_for([HI], tools, choice, parallel, answer)
    _, grammar = engines.choose(plan.constraint)
    assert {name for name, reply in replies.items() if engines.accepts(grammar, reply)} == accepted
