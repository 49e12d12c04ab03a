"""/v1/messages: what a body becomes, and what Anthropic's own client makes of the reply."""

import anthropic
import pytest
from agent_requests import PATH
from http_calls import CHAT, HELLO, MESSAGES, http, named_events, post

from stretto.protocol.errors import Failure
from stretto.protocol.sequences import Delta, Deltas, Finish, Segment, Submit
from stretto.tokenizer_proc.front.api.anthropic import reply

ASK = {"model": "m", "max_tokens": 9, "messages": HELLO}
TOOLS = [{"name": "read", "description": "Read.", "input_schema": PATH}]
HIDDEN = {"name": "purge", "input_schema": PATH, "defer_loading": True}
CALL = {"type": "tool_use", "id": "c", "name": "read", "input": {"path": "雪"}}
IMAGE = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}


@pytest.fixture(scope="module")
def client(front):
    with anthropic.Anthropic(base_url=front.url, api_key="none", max_retries=0) as client:
        yield client


def text(words):
    return {"type": "text", "text": words}


def with_result(*content):
    result = {"type": "tool_result", "tool_use_id": "c", "content": list(content)}
    return [*HELLO, {"role": "assistant", "content": [CALL]}, {"role": "user", "content": [result]}]


def both_ways(front, client, *segments, finish=None):
    """The unstreamed message, once the stream has been seen to build the same."""

    def streamed():
        with client.messages.stream(**ASK, tools=TOOLS) as stream:
            return stream.get_final_message()

    def essence(message):
        varying = {"id", "signature", "parsed_output"}
        blocks = [block.model_dump(exclude=varying, exclude_none=True) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    whole = front.answer(
        lambda: client.messages.create(**ASK, tools=TOOLS), *segments, finish=finish
    )
    anthropic.types.Message.model_validate(whole.to_dict())
    assert essence(front.answer(streamed, *segments, finish=finish)) == essence(whole)
    return whole


def test_a_conversation_has_the_prompt_of_the_same_chat(front):
    result = {"type": "tool_result", "tool_use_id": "c", "content": "Gone.", "is_error": True}
    messages = [
        *HELLO,
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, text("So.")]},
        {"role": "assistant", "content": [CALL]},
        {"role": "user", "content": [text("Well?"), result]},
    ]
    system = [text("x-anthropic-billing-header: cch=1;"), text("Be"), text("brief.")]
    function = {"name": "read", "description": "Read.", "parameters": PATH}
    call = {"id": "c", "function": {"name": "read", "arguments": '{"path": "雪"}'}}
    chat = [
        {"role": "system", "content": "Be\nbrief."},
        *HELLO,
        {"role": "assistant", "content": "So.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "Error: Gone."},
        {"role": "user", "content": "Well?"},
    ]
    expected = front.prompt(CHAT, messages=chat, tools=[{"function": function}])
    assert front.prompt(MESSAGES, messages=messages, system=system, tools=TOOLS) == expected


def test_a_last_assistant_message_is_continued(front):
    started = [*HELLO, {"role": "assistant", "content": "It is ("}]
    assert front.prompt(MESSAGES, messages=started).endswith("assistant\nIt is (")


def test_documents_are_read_and_a_results_image_is_left_out(front):
    source = {"type": "text", "media_type": "text/plain", "data": "Its body."}
    found = {"type": "search_result", "source": "a.txt", "title": "Hit", "content": [text("Snip")]}
    messages = with_result({"type": "document", "title": "Notes", "source": source}, found, IMAGE)
    expected = "Notes\nIts body.\nHit\na.txt\nSnip\n[The image is omitted"
    assert expected in front.prompt(MESSAGES, messages=messages)


def test_a_deferred_tool_is_shown_once_it_is_loaded(front):
    def shown(messages, *tools):
        prompt = front.prompt(MESSAGES, messages=messages, tools=[*TOOLS, HIDDEN, *tools])
        system = prompt.partition("Hello")[0]
        return [name for name in ("read", "purge", "extra") if f'"{name}"' in system]

    def changed(kind, tool):
        return [*HELLO, {"role": "system", "content": [{"type": kind, "tool": tool}]}]

    assert shown(HELLO) == ["read"]
    assert shown(with_result({"type": "tool_reference", "tool_name": "purge"})) == ["read", "purge"]
    hosted_search = {"type": "tool_search_tool_regex_20251119", "name": "search"}
    assert shown(HELLO, hosted_search) == ["read", "purge"]
    extra = {"type": "tool_definition", "definition": {"name": "extra", "input_schema": PATH}}
    assert shown(changed("tool_addition", extra)) == ["read", "extra"]
    assert shown(changed("tool_removal", {"type": "tool_reference", "name": "read"})) == ["purge"]


@pytest.mark.parametrize(
    ("choice", "chat"),
    [
        ({"type": "any"}, {"tool_choice": "required"}),
        ({"type": "tool", "name": "read"}, {"tool_choice": {"function": {"name": "read"}}}),
        ({"type": "none"}, {"tool_choice": "none"}),
        ({"type": "auto", "disable_parallel_tool_use": True}, {"parallel_tool_calls": False}),
    ],
)
def test_each_tool_choice_has_the_grammar_of_chats(front, choice, chat):
    (ours,) = front.submitted(MESSAGES, **ASK, tools=TOOLS, tool_choice=choice)
    function = {"name": "read", "parameters": PATH}
    (theirs,) = front.submitted(CHAT, **ASK, tools=[{"function": function}], **chat)
    assert (ours.constraint, ours.text.tool_format) == (theirs.constraint, theirs.text.tool_format)


def test_calls_are_kept_well_formed_if_the_server_has_grammars(front, start_front):
    assert front.submitted(MESSAGES, **ASK, tools=TOOLS)[0].constraint
    (plain,) = start_front(grammar_backend="none").submitted(MESSAGES, **ASK, tools=TOOLS)
    assert plain.constraint is None and plain.text.tool_format


def test_thinking_is_off_unless_it_is_asked_for(start_front):
    template = "{{ enable_thinking }} {{ reasoning_effort }}<think>"
    front = start_front(chat_template=template, reasoning_parser="qwen3")
    for fields, prompt, budget in [
        ({}, "False <think>", None),
        ({"thinking": {"type": "disabled"}}, "False <think>", 0),
        ({"thinking": {"type": "enabled", "budget_tokens": 5}}, "True <think>", 5),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "True low", None),
    ]:
        assert front.prompt(MESSAGES, **ASK, **fields).startswith(prompt)
        limit = front.submitted(MESSAGES, **ASK, **fields)[0].sampling.thinking
        assert (limit and limit.tokens) == budget


def test_a_budget_holds_beside_tools_without_a_reasoning_parser(start_front):
    thinking = {"type": "enabled", "budget_tokens": 5}
    front = start_front(chat_template="{{ messages }}<think>")
    (sequence,) = front.submitted(MESSAGES, **ASK, tools=TOOLS, thinking=thinking)
    assert sequence.constraint and sequence.sampling.thinking.tokens == 5


def test_max_tokens_is_cut_to_what_fits_and_counting_has_no_such_limit(front, client):
    (sequence,) = front.submitted(MESSAGES, **ASK | {"max_tokens": 32000}, stop_sequences=["a"])
    assert sequence.sampling.max_tokens == 8192 - len(sequence.prompt_ids)
    assert sequence.text.stop == ("a",)
    long = [{"role": "user", "content": "a " * 9000}]
    counted = client.messages.count_tokens(model="m", messages=long).input_tokens
    assert counted == post(front.url, "/tokenize", messages=long)["count"]
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.messages.create(**ASK | {"messages": long})


def test_any_unknown_field_is_named_and_tolerated(front):
    extras = {"temprature": 1, "suffix": "a"} | {f"new_{i}": i + 1 for i in range(100)}
    response = front.answer(lambda: http.post(front.url + MESSAGES, json=ASK | extras))
    assert response.status_code == 200
    assert {"temprature", "suffix"} < set(response.headers["X-Stretto-Ignored"].split(", "))


def test_blocks_keep_their_order(front, client):
    message = both_ways(
        front,
        client,
        *(Segment("reasoning", "Hm"), Segment("reasoning", "m."), Segment("text", "So")),
        *(Segment("tool_call", '{"path":\n', 0, "read"), Segment("tool_call", '"雪"}', 0)),
        *(Segment("tool_call", "{}", 1, "read"), Segment("text", "Done")),
    )
    thought, said, first, second, last = message.content
    assert (thought.thinking, said.text, last.text) == ("Hmm.", "So", "Done")
    assert (first.input, second.input, message.stop_reason) == ({"path": "雪"}, {}, "tool_use")
    assert first.id != second.id


@pytest.mark.parametrize(
    ("finish", "reason", "sequence"),
    [
        (Finish("stop", 2), "end_turn", None),
        (Finish("stop", "END"), "stop_sequence", "END"),
        (Finish("length"), "max_tokens", None),
    ],
)
def test_stop_reasons(front, client, finish, reason, sequence):
    message = both_ways(front, client, Segment("text", "Hi"), finish=finish)
    assert (message.stop_reason, message.stop_sequence) == (reason, sequence)


def test_a_call_that_was_cut_off_still_has_an_object(front, client):
    cut = Segment("tool_call", '{"pa', 0, "read")
    message = front.answer(lambda: client.messages.create(**ASK), cut, finish=Finish("length"))
    assert (message.content[0].input, message.stop_reason) == ({"arguments": '{"pa'}, "max_tokens")


def test_a_silent_stream_gets_pings_and_a_late_failure_is_an_event(front, monkeypatch):
    monkeypatch.setattr(reply, "PING_SECONDS", 0.01)
    request = http.build_request("POST", front.url + MESSAGES, json=ASK | {"stream": True})
    pending = front.call(http.send, request, stream=True)
    (sequence,) = front.expect(Submit).sequences
    lines = pending.result(20).iter_lines()
    names = (line.removeprefix("event: ") for line in lines if line.startswith("event: "))
    assert [next(names) for _ in range(4)] == ["message_start", "ping", "ping", "ping"]
    failure = Failure(503, "No replica.")
    front.send(Deltas([Delta(sequence.id, finish=Finish("error", failure=failure))]))
    *_, last = filter(None, lines)
    error = '{"type":"overloaded_error","message":"No replica."}'
    assert last == f'data: {{"type":"error","error":{error}}}'


def test_usage_counts_cache_reads_apart(front):
    pending, (sequence,) = front.begin(MESSAGES, **ASK, stream=True)
    front.send(Deltas([Delta(sequence.id, [5], "Hi", cached_tokens=16, finish=Finish("length"))]))
    start, *_, end, _ = named_events(pending.result(20))
    for usage, output_tokens in ((start["message"]["usage"], 0), (end["usage"], 1)):
        assert usage["input_tokens"] == len(sequence.prompt_ids) - 16
        assert (usage["cache_read_input_tokens"], usage["output_tokens"]) == (16, output_tokens)


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"model": "other"}, 404, "'other'"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user", "content": []}]}, 400, "no content"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, 400, "image"),
        ({"messages": [{"role": "user", "content": [CALL]}]}, 400, "tool_use"),
        ({"messages": [{"role": "user", "content": [{"type": "audio"}]}]}, 400, "'audio'"),
        ({"tools": TOOLS * 2}, 400, "same name"),
        ({"tool_choice": {"type": "tool"}}, 400, "`name`"),
        ({"tool_choice": {"type": "tool", "name": "web_search"}}, 400, "'web_search'"),
        ({"thinking": {"type": "deep"}}, 400, "thinking.type"),
        ({"compaction": {"type": "summarize"}}, 400, "compaction"),
        ({"n": 2}, 400, "`n`"),
    ],
)
def test_errors_have_anthropics_shape(front, fields, status, words):
    response = http.post(front.url + MESSAGES, json=ASK | fields, timeout=20)
    kind = "not_found_error" if status == 404 else "invalid_request_error"
    parsed = anthropic.types.ErrorResponse.model_validate(response.json())
    assert (response.status_code, parsed.error.type) == (status, kind)
    assert words in parsed.error.message


def test_the_sdk_replays_a_thread_that_the_server_does_not_hold(front, client):
    @anthropic.beta_tool
    def read(path: str) -> str:
        """Read."""
        return "Its text."

    pending = front.call(client.beta.messages.tool_runner(**ASK, tools=[read]).until_done)
    prompts = []
    for segment in (Segment("tool_call", '{"path": "a"}', 0, "read"), Segment("text", "Done")):
        (sequence,) = front.expect(Submit).sequences
        prompts.append(sequence.prompt_ids.tolist())
        front.send(Deltas([Delta(sequence.id, [5], segments=[segment], finish=Finish("stop", 2))]))
    assert pending.result(20).content[0].text == "Done"
    assert prompts[1][: len(prompts[0])] == prompts[0]


def test_the_key_may_be_in_either_header(start_front):
    front = start_front(api_key="secret")

    def count(**keys):
        with anthropic.Anthropic(base_url=front.url, max_retries=0, **keys) as client:
            return client.messages.count_tokens(model="m", messages=HELLO).input_tokens

    both = {"auth_token": "secret", "default_headers": {"X-Api-Key": "other"}}
    assert count(api_key="secret") == count(**both) > 0
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error") as refused:
        count(api_key="other")
    assert refused.value.request_id


def test_an_empty_last_message_does_not_continue_the_one_before_it(front):
    messages = [*HELLO, {"role": "assistant", "content": "Done"}, {"role": "user", "content": ""}]
    prompt = front.prompt(MESSAGES, **ASK | {"messages": messages})
    assert "Done<|im_end|>" in prompt and prompt.endswith("<|im_start|>assistant\n")
