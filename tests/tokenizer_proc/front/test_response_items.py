"""/v1/responses: its kinds of tools and items, truncation and verbosity."""

import json

import openai
import pytest
from agent_requests import CODEX_TOOLS, PATH
from http_calls import MESSAGES, RESPONSES, http, refusal
from hypothesis import given, settings
from hypothesis import strategies as st

from stretto.protocol.sequences import Segment
from stretto.tokenizer_proc.front.api.responses.custom_input import InputDecoder
from stretto.tokenizer_proc.front.transport.validation import MAX_TOOLS

ASK = {"model": "m", "input": "Hi", "tools": CODEX_TOOLS}
FUNCTIONS = ["shell", "apply_patch", "mcp__docs__read", "mcp__docs__purge", "tool_search", "late"]


@pytest.fixture(scope="module")
def client(front):
    with openai.OpenAI(base_url=front.url + "/v1", api_key="none", max_retries=0) as client:
        yield client


def shown(prompt):
    return [name for name in FUNCTIONS if f'"{name}"' in prompt.partition("<|im_end|>")[0]]


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize("stream", [False, True])
def test_each_kind_of_call_comes_back_as_its_item_and_goes_in_again(front, client, stream):
    def create():
        if not stream:
            return client.responses.create(**ASK)
        with client.responses.stream(**ASK) as events:
            return events.get_final_response()

    calls = {
        "mcp__docs__read": '{"path": "a"}',
        "apply_patch": '{"input": "BEGIN\\n\\"雪\\""}',
        "tool_search": '{"path": "b"}',
    }
    segments = [
        Segment("tool_call", char, index, None if i else name)
        for index, (name, arguments) in enumerate(calls.items())
        for i, char in enumerate(arguments)
    ]
    response = front.answer(create, *segments)
    read, patch, search = response.output
    assert (read.type, read.namespace, read.name) == ("function_call", "mcp__docs__", "read")
    assert (patch.type, patch.input) == ("custom_tool_call", 'BEGIN\n"雪"')
    assert (search.type, search.execution) == ("tool_search_call", "client")
    assert search.arguments == {"path": "b"}

    history = [user("Hi"), *(item.to_dict() for item in response.output)]
    prompt = front.prompt(RESPONSES, **ASK | {"input": history})
    for name, arguments in calls.items():
        assert f'{{"name": "{name}", "arguments": {arguments}}}' in prompt


@given(st.text(), st.booleans(), st.integers(1, 7))
@settings(derandomize=True, deadline=None, max_examples=100)
def test_a_custom_tools_input_is_decoded_however_it_is_cut(text, escaped, size):
    arguments, decoder = json.dumps({"input": text}, ensure_ascii=escaped, indent=1), InputDecoder()
    pieces = [decoder.feed(arguments[i : i + size]) for i in range(0, len(arguments), size)]
    assert "".join(pieces) == text


def test_deferred_tools_are_shown_once_a_search_has_loaded_them(front):
    visible = ["shell", "apply_patch", "mcp__docs__read", "tool_search"]
    assert shown(front.prompt(RESPONSES, **ASK)) == visible
    late = {"type": "function", "name": "late", "parameters": PATH, "defer_loading": True}
    items = [
        user("Hi"),
        {"type": "tool_search_call", "call_id": "c", "execution": "client", "arguments": {}},
        {"type": "tool_search_output", "call_id": "c", "tools": [CODEX_TOOLS[2], late]},
    ]
    prompt = front.prompt(RESPONSES, **ASK | {"input": items})
    assert shown(prompt) == FUNCTIONS
    assert "available: mcp__docs__read, mcp__docs__purge, late" in prompt
    assert prompt.count("Tools of the docs server.") == 1


def test_without_a_search_that_the_client_runs_nothing_is_deferred(front):
    body = ASK | {"tools": [CODEX_TOOLS[2], {"type": "tool_search"}]}
    assert shown(front.prompt(RESPONSES, **body)) == ["mcp__docs__read", "mcp__docs__purge"]
    response = front.answer(lambda: http.post(front.url + RESPONSES, json=body))
    assert response.headers["X-Stretto-Ignored"] == "tools.tool_search"


@pytest.mark.parametrize(
    ("choice", "allowed"),
    [
        ({"type": "function", "name": "read"}, ["mcp__docs__read"]),
        ({"type": "function", "name": "purge", "namespace": "mcp__docs__"}, ["mcp__docs__purge"]),
        ({"type": "custom", "name": "apply_patch"}, ["apply_patch"]),
        ({"type": "tool_search"}, ["tool_search"]),
        (
            {
                "type": "allowed_tools",
                "mode": "auto",
                "tools": [{"type": "function", "name": "shell"}, {"type": "web_search"}],
            },
            ["shell"],
        ),
    ],
)
def test_a_tool_choice_names_tools_as_the_caller_does(front, choice, allowed):
    (sequence,) = front.submitted(RESPONSES, **ASK, tool_choice=choice)
    assert [name for name in FUNCTIONS if f'\\"{name}\\"' in sequence.constraint.text] == allowed


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tool_choice": {"type": "custom", "name": "shell"}}, "'shell'"),
        ({"tools": CODEX_TOOLS[:1] * 2}, "same name"),
        ({"tools": [CODEX_TOOLS[2], {"name": "mcp__docs__read"}]}, "would have the name"),
        ({"tools": [{"type": "custom", "name": "f", "format": {"type": "grammar"}}]}, "`syntax`"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "'item_reference'"),
        ({"input": "a " * 9000, "stream": True}, "maximum context length"),
        ({"input": "a " * 9000, "client_metadata": {"a": "b"}}, "maximum context length"),
    ],
)
def test_refusals(front, fields, words):
    assert words in refusal(front.url, RESPONSES, **ASK | fields)["message"]


def test_verbosity_is_asked_for_in_the_instructions(front):
    def prompt(verbosity):
        return front.prompt(RESPONSES, input="Hi", instructions="A.", text={"verbosity": verbosity})

    assert "A.<|im_end|>" in prompt("medium")
    assert "A.\nKeep your answers brief." in prompt("low") and "thorough" in prompt("high")


def test_truncation_drops_the_oldest_turns_and_then_the_oldest_calls(start_front):
    front, filler = start_front(max_model_len=400), " a" * 100

    def kept(items, room):
        body = {"input": items, "instructions": "Rules", "max_output_tokens": room}
        prompt = front.prompt(RESPONSES, **body, truncation="auto")
        assert "Rules" in prompt
        return [name for name in ("Q0", "Q1", "Q2", "R0", "R1", "R2") if name in prompt]

    answer = {"role": "assistant", "content": "Yes"}
    turns = [user(f"Q0{filler}"), answer, user(f"Q1{filler}"), answer, user("Q2")]
    assert kept(turns, 10) == ["Q0", "Q1", "Q2"]
    assert kept(turns, 200) == ["Q1", "Q2"]
    for i in range(3):
        turns.append({"type": "function_call", "name": "f", "call_id": str(i)})
        turns.append({"type": "function_call_output", "call_id": str(i), "output": f"R{i}{filler}"})
    assert kept(turns, 10) == ["Q2", "R1", "R2"]
    error = refusal(front.url, RESPONSES, input=filler * 5, truncation="auto")
    assert "maximum context length" in error["message"]


def test_too_many_tools_are_refused_before_any_is_read(front):
    members = [{"type": "unknown"}] * (MAX_TOOLS // 2)
    namespace = {"type": "namespace", "name": "n", "tools": [{"name": "f"}] * (MAX_TOOLS // 2)}
    loaded = {"type": "additional_tools", "tools": members}
    for path, body in [
        (RESPONSES, {"input": "Hi", "tools": [namespace | {"tools": members * 2}]}),
        (RESPONSES, {"tools": [namespace], "input": [loaded]}),
        (MESSAGES, {"messages": [user("Hi")], "tools": members * 3}),
    ]:
        response = http.post(front.url + path, json=body)
        assert response.status_code == 400 and f"more than {MAX_TOOLS} tools" in response.text


def test_a_namespaces_name_is_bounded_since_every_member_repeats_it(front):
    tools = [{"type": "namespace", "name": "n" * 257, "tools": [{"name": "f"}]}]
    response = http.post(front.url + RESPONSES, json={"input": "Hi", "tools": tools})
    assert response.json()["error"]["param"] == "tools[0].name"


def test_every_reasoning_item_of_a_turn_reaches_the_template(start_front):
    front = start_front(chat_template="{% for m in messages %}<{{ m.reasoning }}>{% endfor %}")
    first, second = ({"type": "reasoning", "content": text} for text in ("One", "Two"))
    history = [user("Hi"), first, {"role": "assistant", "content": "So"}, second, user("And?")]
    assert front.prompt(RESPONSES, input=history) == "<><One\nTwo><>"
