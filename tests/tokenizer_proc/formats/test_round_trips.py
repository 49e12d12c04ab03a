"""A call that a template renders parses back to itself, and the next prompt extends the last.

To check real templates too, name a folder of `.jinja` files in STRETTO_TEST_TEMPLATES.
"""

import os
import re
from pathlib import Path

import pytest
from chat_templates import HI, TEMPLATES, Chat, calls_of

from stretto.tokenizer_proc.front.request import (
    ConversationMessage,
    ConversationToolCall,
    Function,
    Tool,
)

FOLDER = os.environ.get("STRETTO_TEST_TEMPLATES")
REAL = {path.stem: path for path in sorted(Path(FOLDER).glob("*.jinja"))} if FOLDER else {}
ALL = [
    *(pytest.param(template, id=name) for name, template in TEMPLATES.items()),
    *(pytest.param(str(path), id=name) for name, path in REAL.items()),
    *([] if FOLDER else [pytest.param("", marks=pytest.mark.skip("needs STRETTO_TEST_TEMPLATES"))]),
]
EOS = (
    *("</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "[e~[", "<|call|>"),
    *("<|observation|>", "<|tool_response>", "<\uff5cend▁of▁sentence\uff5c>"),
)

ARGUMENTS = {
    "code": "  if a < b:\n\tprint(\"}\\\\\", '雪')\n\n",
    "count": -12,
    "digits": "007",
    "empty": "",
    "flag": True,
    "nested": {"list": [1.5, None, "x, y", {"z": False}], "none": {}},
    "nothing": None,
    "number": "12",
    "object": '{"a": 1}',
    "optional": "nullable",
    "word": "true",
}
STRING, NULLABLE = {"type": "string"}, {"anyOf": [{"type": "string"}, {"type": "null"}]}
PROPERTIES = dict.fromkeys(ARGUMENTS, STRING) | {
    "count": {"type": "integer"},
    "flag": {"type": "boolean"},
    "nested": {"type": "object"},
    "nothing": NULLABLE,
    "object": {"$ref": "#/$defs/text"},
    "optional": NULLABLE,
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "$defs": {"text": STRING}}
TOOLS = [Tool(Function("run", "Runs.", SCHEMA)), Tool(Function("run_all"))]
CALLS = [("run", ARGUMENTS), ("run_all", {})]


def after(template, calls, text="", reasoning=None):
    """The chat that follows these calls and their results."""
    made = [ConversationToolCall(f"call_{i}", *call) for i, call in enumerate(calls)]
    said = ConversationMessage("assistant", [text], reasoning=reasoning, tool_calls=made)
    results = [ConversationMessage("tool", ["Done"], tool_call_id=call.id) for call in made]
    return Chat(template, [HI, said, *results], tools=TOOLS)


def reply_in(chat, later):
    """Return the reply that the later prompt holds, and whether that extends the first."""
    shared = os.path.commonprefix([chat.prompt, later.prompt])  # noqa: RUF071
    reply = re.split("|".join(map(re.escape, EOS)), later.prompt[len(shared) :])[0]
    if shared == chat.prompt:
        return reply, True
    # The template opens the thinking in a prompt, and then drops it from the history.
    assert chat.prompt[len(shared) :] in ("<think>\n", "hink>\n")
    reply = later.prompt[chat.prompt.rindex("<think>") : len(shared)] + reply
    return "</think>\n\n" + reply.lstrip(), False


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_formats_come_from_the_template(name):
    formats = Chat(TEMPLATES[name]).formats
    thinking = {"hermes": "qwen3", "qwen3_xml": "qwen3", "mistral_args": "mistral"}
    thinking |= dict.fromkeys(("llama3", "mistral", "granite"))
    assert formats.tools.name == name
    assert (formats.think and formats.think.name) == thinking.get(name, name)


@pytest.mark.parametrize("template", ALL)
@pytest.mark.parametrize("calls, text", [(CALLS[:1], ""), (CALLS, ""), (CALLS[1:], "Let me see.")])
def test_calls_parse_back_and_extend_the_prompt(template, calls, text):
    chat = Chat(template, tools=TOOLS)
    if chat.formats.tools.bare:  # Llama 3 has no calls after text
        text = ""
    reply, extends = reply_in(chat, after(template, calls, text, "Hm."))
    parsed = chat.parse(reply)
    one_call = chat.formats.tools.name in ("harmony", "llama3")
    assert calls_of(parsed) == (calls[:1] if one_call else calls)
    assert parsed.reasoning.split() == re.findall(r"Hm\.", reply) + (
        text.split() if text in parsed.reasoning else []
    )
    assert parsed.text == (text if text in reply and text not in parsed.reasoning else "")

    sent_back = [(call.name, call.text) for call in parsed.tool_calls]
    later = after(template, sent_back, parsed.text, parsed.reasoning)
    assert later.prompt.startswith(chat.prompt + reply) == extends


@pytest.mark.parametrize("template", ALL)
@pytest.mark.parametrize("backend", ["auto", "xgrammar"])
def test_the_grammar_allows_the_templates_own_calls(allows, template, backend):
    chat = Chat(template, tools=TOOLS, tool_choice="required")
    reply, _ = reply_in(chat, after(template, CALLS, reasoning="Hm."))
    assert allows(chat.constraint, reply, backend)
    assert calls_of(chat.parse(reply))[0] == CALLS[0]
    assert not allows(chat.constraint, reply.replace("-12", "-1.5"), backend)
    assert not allows(chat.constraint, reply.replace("run", "walk"), backend)


@pytest.mark.parametrize("template", ALL)
def test_a_reply_that_is_cut_off_shows_no_markup_and_can_be_sent_back(template):
    chat = Chat(template, tools=TOOLS)
    calls = [("run", {"code": "a", "count": 1, "nested": {"b": [2]}})]
    reply, _ = reply_in(chat, after(template, calls, reasoning="Hm."))
    whole = chat.parse(reply).tool_calls[0].text
    # Real tokenizers have one token for each of these markers.
    tokens = re.findall(
        r"</?think>|<[|\w:]*(?:tool_call|channel|start|end|message)\|?>|\[/?[A-Z_]+\]|[\s\S]", reply
    )
    for count in range(len(tokens)):
        parsed = chat.feed(tokens[:count], "length")
        if not chat.formats.tools.bare:
            assert not parsed.text.strip()
        assert "Hm.".startswith(parsed.reasoning.strip())
        arguments = "".join(call.text for call in parsed.tool_calls)
        assert arguments.endswith("}") <= (arguments.rstrip("}") == whole.rstrip("}"))
    assert "run" in after(template, [("run", whole[:12])]).prompt[len(chat.prompt) - 20 :]
