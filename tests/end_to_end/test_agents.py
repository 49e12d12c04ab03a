"""The requests of Codex and Claude Code, answered by a real server."""

import json
import re

import pydantic
import pytest
from agent_requests import CLAUDE_CODE_HEADERS, CODEX, CODEX_HEADERS, claude_code
from anthropic.types import RawMessageStreamEvent
from http_calls import HELLO, MESSAGES, RESPONSES, http, named_events, post
from openai.types.responses import ResponseStreamEvent
from tiny_models import EOS

RESPONSE_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
MESSAGE_EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
# Neither agent sets a limit that a random model would soon reach.
SOON_DONE = {"model": "tiny", "temperature": 0, "min_tokens": 3, "logit_bias": {EOS: 100}}


def codex(url, **changes):
    response = http.post(url + RESPONSES, json=CODEX | SOON_DONE | changes, headers=CODEX_HEADERS)
    return named_events(response), response.headers.get("X-Stretto-Ignored", "").split(", ")


def claude(url, body):
    path = url + MESSAGES + "?beta=true"
    response = http.post(path, json=body | SOON_DONE, headers=CLAUDE_CODE_HEADERS)
    return named_events(response), response.headers["X-Stretto-Ignored"].split(", ")


def test_codex_gets_a_whole_response(tiny_url):
    events, ignored = codex(tiny_url)
    for event in events:
        RESPONSE_EVENT.validate_python(event)
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert (events[-1]["type"], events[-1]["response"]["output"]) == ("response.completed", done)
    assert events[-1]["response"]["usage"]["output_tokens"] == 4
    hosted = {"tools.web_search", "tools.local_shell", "tools.image_generation"}
    assert hosted | {"input.web_search_call", "input.output.input_image"} <= set(ignored)


def test_codex_gets_a_patch_that_follows_its_grammar(tiny_url):
    forced = {"type": "custom", "name": "apply_patch"}
    steered = {"complete_within_budget": True, "max_output_tokens": 70}
    events, _ = codex(tiny_url, tool_choice=forced, **steered)
    for event in events:
        RESPONSE_EVENT.validate_python(event)
    (call,) = events[-1]["response"]["output"]
    assert (call["type"], call["status"]) == ("custom_tool_call", "completed"), call
    assert re.fullmatch(r"BEGIN\n(new .+\n(\+.*\n)+|drop .+\n)+END\n?", call["input"])
    assert events[-1]["response"]["stop_reason"] == "budget"
    assert "".join(event.get("delta", "") for event in events) == call["input"]


def test_codex_learns_of_a_full_context_in_its_stream(tiny_url):
    (failed,), _ = codex(tiny_url, input="a " * 9000)
    assert failed["type"] == "response.failed"
    assert failed["response"]["error"]["code"] == "context_length_exceeded"


def test_claude_code_gets_a_message_and_reuses_its_prefix(tiny_url):
    events, ignored = claude(tiny_url, claude_code("11111"))
    for event in events:
        if event["type"] != "ping":
            MESSAGE_EVENT.validate_python(event)
    assert [event["type"] for event in events if event["type"] != "content_block_delta"] == [
        *("message_start", "ping", "content_block_start", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]
    assert events[-2]["delta"]["stop_reason"] == "end_turn"
    assert {"context_management", "metadata", "tools.web_search_20250305"} <= set(ignored)

    counted = post(tiny_url, MESSAGES + "/count_tokens", **claude_code())["input_tokens"]
    usage = claude(tiny_url, claude_code("22222"))[0][0]["message"]["usage"]
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == counted
    assert usage["input_tokens"] <= 16 < usage["cache_read_input_tokens"]


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "report"}, None])
def test_a_forced_call_or_a_format_is_enforced_on_messages(tiny_url, choice):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    schema["additionalProperties"] = False
    fields = {"tools": [{"name": "report", "input_schema": schema}], "tool_choice": choice}
    if not choice:
        fields = {"output_config": {"format": {"type": "json_schema", "schema": schema}}}
    messages = [{"role": "user", "content": "Hi"}]
    reply = post(tiny_url, MESSAGES, messages=messages, max_tokens=99, **SOON_DONE, **fields)
    (block,) = reply["content"]
    assert (block["input"] if choice else json.loads(block["text"]))["ok"] in (True, False)
    assert reply["stop_reason"] == ("tool_use" if choice else "end_turn")


def test_a_message_that_was_steered_to_its_end_says_so(tiny_url):
    steered = {"complete_within_budget": True, "temperature": 0}
    text = {"type": "object", "properties": {"a": {"type": "string", "minLength": 9}}}
    wanted = {"type": "json_schema", "schema": text | {"required": ["a"]}}
    fields = {"messages": HELLO, "max_tokens": 12, "output_config": {"format": wanted}}
    message = post(tiny_url, MESSAGES, **fields, **steered)
    assert (message["stop_reason"], message["stretto_stop_reason"]) == ("end_turn", "budget")
    assert len(json.loads(message["content"][0]["text"])["a"]) >= 9
