"""What only a willing model shows: calls of its own choosing, and thinking."""

import json

import anthropic
import openai
import pytest
from tiny_models import EOS, write_tiny_model
from tokenizers import Tokenizer

from stretto.deploy import launch

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CALL = ['\n{"name": "f", "arguments": {"k":', " 12345}}\n"]
THOUGHT = ["<think>", "Snow", " falls", "</think>"]
TEMPLATE = """{{ tools | tojson }}
{% for m in messages %}{{ m.tool_calls }}{{ m.content }}{% endfor %}{{ opening }}"""
K = {
    "type": "object",
    "properties": {"k": {"type": "boolean"}},
    "required": ["k"],
    "additionalProperties": False,
}
FUNCTION = {"name": "f", "parameters": K}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("thinker"), "qwen3")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.add_tokens(CALL)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def client(folder):
    parsers = {"tool_call_parser": "qwen25", "reasoning_parser": "qwen3"}
    with launch(
        folder, device="cpu", served_model_name="m", chat_template=TEMPLATE, **parsers
    ) as sdk:
        url = sdk.server_info()["url"]
        with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
            yield client


@pytest.fixture(scope="module")
def saying(folder):
    """Options that make the model say these tokens, as far as it may: each wins until used."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def options(*tokens, **extra):
        ids = [tokenizer.encode(token).ids[0] for token in tokens] + [EOS]
        bias = {token_id: 1000 - 50 * i for i, token_id in enumerate(ids)}
        body = {"logit_bias": bias, "repetition_penalty": 1000, "max_tokens": 99, **extra}
        return {"model": "m", "temperature": 0, "extra_body": body}

    return options


def chat(client, **fields):
    """The unstreamed choice, once its stream has been seen to say the same."""
    fields["messages"] = [{"role": "user", "content": "Hi"}]
    whole = client.chat.completions.create(**fields).choices[0]
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**fields, stream=True)]
    for key in ("content", "reasoning", "reasoning_content"):
        joined = "".join(getattr(chunk.delta, key, None) or "" for chunk in chunks)
        assert joined == (getattr(whole.message, key, None) or "")
    pieces = [call.function.arguments for chunk in chunks for call in chunk.delta.tool_calls or ()]
    assert "".join(pieces) == "".join(c.function.arguments for c in whole.message.tool_calls or ())
    assert chunks[-1].finish_reason == whole.finish_reason
    return whole


def test_auto_parses_thinking_text_and_a_call(client, saying):
    script = saying(*THOUGHT, "Well", "<tool_call>", *CALL, "</tool_call>")
    choice = chat(client, tools=[{"type": "function", "function": FUNCTION}], **script)
    message, (call,) = choice.message, choice.message.tool_calls
    assert (message.reasoning, message.content) == ("Snow falls", "Well")
    assert (call.function.arguments, choice.finish_reason) == ('{"k": 12345}', "tool_calls")


def test_auto_enforces_a_strict_tool(client, saying):
    tools = [{"type": "function", "function": FUNCTION | {"strict": True}}]
    assert chat(client, tools=tools, **saying("Well")).message.content == "Well"
    script = saying(*THOUGHT, "Well", "<tool_call>", *CALL, "</tool_call>")
    message = chat(client, tools=tools, parallel_tool_calls=False, **script).message
    assert (message.reasoning, message.content) == ("Snow falls", "Well")
    assert isinstance(json.loads(message.tool_calls[0].function.arguments)["k"], bool)


def test_with_tool_choice_none_nothing_is_a_call(client, saying):
    tools = [{"type": "function", "function": FUNCTION}]
    choice = chat(client, tools=tools, tool_choice="none", **saying("<tool_call>", *CALL))
    assert (choice.message.tool_calls, choice.message.content) == (None, "".join(CALL))


@pytest.mark.parametrize(
    "tokens, opening, reasoning",
    [
        ([*THOUGHT, "\n"], "", "Snow falls"),
        (THOUGHT[1:], "<think>\n", "Snow falls"),
        (["a"], "", None),
    ],
)
def test_the_constraint_starts_after_the_thinking(client, saying, tokens, opening, reasoning):
    script = saying(*tokens, regex="ab[cd]", chat_template_kwargs={"opening": opening})
    choice = chat(client, **script)
    assert getattr(choice.message, "reasoning", None) == reasoning
    assert (choice.message.content in ("abc", "abd"), choice.finish_reason) == (True, "stop")


def test_whitespace_that_the_constraint_asks_for_is_kept(client, saying):
    choice = chat(client, **saying(*THOUGHT, regex="\n  a"))
    assert (choice.message.reasoning, choice.message.content) == ("Snow falls", "\n  a")


def test_a_response_has_an_item_for_each_part(client, saying):
    script = saying(*THOUGHT, "Well", "<tool_call>", *CALL, "</tool_call>")
    fields = {"input": "Hi", "tools": [{"type": "function", **FUNCTION}], **script}
    whole = client.responses.create(**fields)
    with client.responses.stream(**fields) as stream:
        thought = [event.delta for event in stream if event.type == "response.reasoning_text.delta"]
        streamed = stream.get_final_response()
    assert "".join(thought) == "Snow falls"
    for response in (whole, streamed):
        reasoning, message, call = response.output
        assert (reasoning.content[0].text, message.content[0].text) == ("Snow falls", "Well")
        assert (call.name, call.arguments, response.status) == ("f", '{"k": 12345}', "completed")
        assert response.usage.output_tokens_details.reasoning_tokens == 2


def test_items_keep_their_order_however_the_deltas_are_merged(client, saying):
    script = saying("<tool_call>", *CALL, "</tool_call>", "Well")
    response = client.responses.create(
        input="Hi", tools=[{"type": "function", **FUNCTION}], **script
    )
    assert [item.type for item in response.output] == ["function_call", "message"]


def test_a_call_within_unclosed_thinking_is_made(client, saying):
    script = saying(*THOUGHT[:-1], "<tool_call>", *CALL, "</tool_call>")
    choice = chat(client, tools=[{"type": "function", "function": FUNCTION}], **script)
    assert (choice.message.reasoning, choice.finish_reason) == ("Snow falls", "tool_calls")


def test_thinking_is_continued_counted_and_not_stopped(client, saying):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<think>Let"}]
    script = saying(*THOUGHT[1:], "Well", " all", continue_final_message=True)
    fields = {"messages": messages, "stop": "all", **script}
    reply = client.chat.completions.create(**fields)
    message = reply.choices[0].message
    assert (message.reasoning, message.content) == ("Snow falls", "Well ")
    *_, last = client.chat.completions.create(
        **fields, stream=True, stream_options={"include_usage": True}
    )
    for usage in (reply.usage, last.usage):
        assert usage.completion_tokens_details.reasoning_tokens == 2


@pytest.mark.parametrize("budget", [0, 1, 7])
@pytest.mark.parametrize("opening", ["", "<think>"])
@pytest.mark.parametrize("constraint", [{}, {"json_schema": K}])
def test_thinking_is_closed_at_its_budget(client, folder, budget, opening, constraint):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    start, end = map(tokenizer.token_to_id, MARKERS[:2])
    snow, yes = (tokenizer.encode(word).ids[0] for word in ("Snow", "true"))
    reply = client.chat.completions.create(
        model="m",
        messages=[{"role": "user", "content": "Hi"}],
        temperature=0,
        max_tokens=40,
        extra_body={
            "logit_bias": {snow: 9e8, yes: 100} | ({} if opening else {start: 1e9}),
            "bad_words": ["<think><think>", "Snow<think>"],
            "thinking_token_budget": budget,
            "chat_template_kwargs": {"opening": opening},
            "return_token_ids": True,
            "disable_any_whitespace": True,
            **constraint,
        },
    )
    (choice,) = reply.choices
    thought = [start] * (not opening) + [snow] * budget + [end]
    assert choice.token_ids[: len(thought)] == thought
    assert reply.usage.completion_tokens_details.reasoning_tokens == budget
    assert (getattr(choice.message, "reasoning", None) or "") == "Snow" * budget
    assert (
        choice.message.content == '{"k":true}' if constraint else "Snow" in choice.message.content
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_responses_logprobs_are_those_of_its_text(client, saying, stream):
    script = saying(*THOUGHT, "Well", " then", "<tool_call>", *CALL, "</tool_call>", "So")
    tools = [{"type": "function", "function": FUNCTION}]
    messages = [{"role": "user", "content": "Hi"}]
    scored = client.chat.completions.create(
        messages=messages, tools=tools, logprobs=True, top_logprobs=2, **script
    )
    by_token = {each.token: each.logprob for each in scored.choices[0].logprobs.content}
    fields = {"input": "Hi", "tools": [{"type": "function", **FUNCTION}], "top_logprobs": 2}
    response = client.responses.create(**fields, **script, stream=stream)
    if stream:
        *events, last = response
        deltas = [e for e in events if e.type == "response.output_text.delta"]
        assert [each.token for e in deltas for each in e.logprobs] == ["Well", " then", "So"]
        response = last.response
    parts = [item.content[0].logprobs for item in response.output if item.type == "message"]
    assert [[each.token for each in part] for part in parts] == [["Well", " then"], ["So"]]
    for each in parts[0] + parts[1]:
        assert (each.logprob, len(each.top_logprobs)) == (pytest.approx(by_token[each.token]), 2)


@pytest.mark.parametrize(
    ("thinking", "thought"),
    [({"type": "adaptive"}, "Snow falls"), ({"type": "enabled", "budget_tokens": 1}, "Snow")],
)
def test_a_message_has_a_block_for_each_part(client, saying, thinking, thought):
    script = saying("<think>", "Snow", " falls", "</think>", "<tool_call>", *CALL, "</tool_call>")
    tools = [{"name": "f", "input_schema": K}]
    fields = {"messages": [{"role": "user", "content": "Hi"}], "tools": tools, "thinking": thinking}
    fields |= {
        "model": "m",
        "max_tokens": 99,
        "extra_body": script["extra_body"] | {"temperature": 0},
    }
    url = str(client.base_url).removesuffix("/v1/")
    with anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as other:
        whole = other.messages.create(**fields)
        with other.messages.stream(**fields) as stream:
            streamed = stream.get_final_message()
    for message in (whole, streamed):
        first, *_, call = message.content
        assert (first.thinking, call.input, message.stop_reason) == (
            thought,
            {"k": 12345},
            "tool_use",
        )
        assert first.signature and message.usage.output_tokens_details.thinking_tokens > 0
