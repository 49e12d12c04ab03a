"""Chat templates render as they do in transformers."""

import json
import shutil

import pytest
from http_calls import HELLO
from tiny_models import smollm2_folder
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from stretto.protocol.errors import RequestError, StartError
from stretto.tokenizer_proc.front.api.openai_chat import ChatMessage, to_message
from stretto.tokenizer_proc.front.prepare.templates import ChatTemplate, template_message
from stretto.tokenizer_proc.front.transport.validation import parse
from stretto.tokenizer_proc.tokenizer import load_tokenizer

MESSAGES = [
    {"role": "system", "content": "{{ 7 * 7 }} {% raw %}"},
    {"role": "user", "content": "<b>é</b> & 雪"},
    {"role": "assistant", "content": " Well, "},
]
TOOLS = [{"type": "function", "function": {"name": "z<é>", "description": "a", "parameters": {}}}]
DEMANDING = """{{ bos_token }}{{ strftime_now("%Y") }} {{ mood | default("calm") }}
{% if tools is not none %}{{ tools | tojson }}{{ tools | tojson(indent=2) }}{% endif %}
{{ documents is none }}
{% for message in messages %}
    {% if message.role == "system" %}{% continue %}{% endif %}
    {% if loop.index > 5 %}{% break %}{% endif %}
  {% generation %}
[{{ message.content | trim }}]{{ eos_token }}
  {% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}go{% endif %}
"""


@pytest.fixture
def folder(tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copy(smollm2_folder() / name, tmp_path)
    return tmp_path


def store(folder, template):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": template}))


@pytest.mark.parametrize("where", ["model", "config", "file", "named"])
def test_as_transformers_renders(folder, where):
    if where == "config":
        store(folder, DEMANDING)
    elif where == "file":
        (folder / "chat_template.jinja").write_text(DEMANDING)
    elif where == "named":
        templates = {"default": DEMANDING, "tool_use": "Tools! " + DEMANDING}
        store(folder, [{"name": name, "template": text} for name, text in templates.items()])
    ours, theirs = ChatTemplate(str(folder), None), AutoTokenizer.from_pretrained(folder)
    for tools in (None, TOOLS):
        for continued in (False, True):
            variables = {"add_generation_prompt": not continued, "mood": "merry"}
            expected = theirs.apply_chat_template(
                MESSAGES, tools, tokenize=False, continue_final_message=continued, **variables
            )
            assert ours.render(MESSAGES, tools, variables, continued) == expected


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ 1 + messages }}", "unsupported operand"),
    ],
)
def test_a_template_that_fails_refuses_the_request(folder, source, words):
    with pytest.raises(RequestError, match=words):
        ChatTemplate(str(folder), source).render(HELLO, None, {})


def test_a_processors_template_serves_where_the_tokenizer_has_none(folder):
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "{{ 1 + 1 }}"}))
    assert "Hello" in ChatTemplate(str(folder), None).render(HELLO, None, {})
    store(folder, None)
    assert ChatTemplate(str(folder), None).render(HELLO, None, {}) == "2"


def test_templates_that_cannot_work(folder):
    with pytest.raises(StartError, match="line 1"):
        ChatTemplate(str(folder), "{% if %}")
    with pytest.raises(StartError, match="neither a file"):
        ChatTemplate(str(folder), "missing.jinja")
    store(folder, None)
    with pytest.raises(RequestError, match="--chat-template"):
        ChatTemplate(str(folder), None).render(HELLO, None, {})


def test_a_past_tool_call_is_given_to_templates_with_parsed_arguments():
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    sent = {"role": "assistant", "content": None, "refusal": None, "tool_calls": [call]}
    assert template_message(to_message(parse(sent, ChatMessage)[0])) == {
        "role": "assistant",
        "content": "",
        "tool_calls": [call | {"function": {"name": "f", "arguments": {"a": 1}}}],
    }


def test_stored_truncation_and_padding_are_turned_off(folder):
    path = folder / "tokenizer.json"
    tokenizer = Tokenizer.from_file(str(path))
    expected = tokenizer.encode("one two three four").ids
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=9)
    tokenizer.save(str(path))
    assert load_tokenizer(str(folder)).encode("one two three four").ids == expected
    path.unlink()
    with pytest.raises(StartError, match="--skip-tokenizer-init"):
        load_tokenizer(str(folder))
