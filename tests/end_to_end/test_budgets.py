"""`complete_within_budget` through a server. test_speculation.py has drafts, preemption and TP."""

import json

import openai
import pytest
from grammar_walks import schema_errors
from http_calls import CHAT, COMPLETIONS, GENERATE, HELLO, events, post, refusal
from servers import Server, serving

STEER = {"complete_within_budget": True}
TEXT = {"type": "string"}
NOTE = {
    "type": "object",
    "properties": {"title": TEXT, "tags": {"type": "array", "items": TEXT, "minItems": 1}},
    "required": ["title", "tags"],
    "additionalProperties": False,
}
THINKER = ["--device=cpu", "--grammar-compilers=1", "--chat-template={{ messages }}<think>"]
TOOLS = [{"type": "function", "function": {"name": "note", "parameters": NOTE}}]


def test_every_choice_is_valid_and_says_that_it_was_steered(tiny_url):
    body = {"messages": HELLO, "json_schema": NOTE, "max_tokens": 20, "n": 4, "seed": 1}
    assert {c["finish_reason"] for c in post(tiny_url, CHAT, **body)["choices"]} == {"length"}
    (before,) = Server(None, tiny_url).metric("steered_requests_total")
    for choice in post(tiny_url, CHAT, **body, **STEER)["choices"]:
        assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", "budget")
        assert schema_errors(NOTE, choice["message"]["content"]) == []
    assert Server(None, tiny_url).metric("steered_requests_total") == [before + 4]


def test_the_model_is_free_until_the_budget_binds(tiny_server):
    options = {"json_schema": NOTE, "max_tokens": 60, "seed": 2}
    free, steered = (tiny_server.generate("Hi", **options | more) for more in ({}, STEER))
    assert (steered.stop_reason, len(steered.token_ids)) == ("budget", 60)
    assert steered.token_ids[:50] == free.token_ids[:50]

    options["json_schema"] = {"type": "array", "items": {"type": "boolean"}, "maxItems": 1}
    free, steered = (tiny_server.generate("Hi", **options | more) for more in ({}, STEER))
    assert (steered.token_ids, steered.stop_reason) == (free.token_ids, None)


def test_the_other_routes(tiny_url):
    options = {"json_schema": json.dumps(NOTE), "ignore_eos": True, **STEER}
    chunks = events(tiny_url, COMPLETIONS, prompt="Hi", max_tokens=20, **options)
    assert chunks[-1]["choices"][0]["stop_reason"] == "budget"
    assert schema_errors(NOTE, "".join(chunk["choices"][0]["text"] for chunk in chunks)) == []
    reply = post(tiny_url, GENERATE, text="Hi", sampling_params=options | {"max_new_tokens": 20})
    assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": "budget"}
    assert schema_errors(NOTE, reply["text"]) == []


def test_the_shortest_reply_fits_exactly_and_less_is_refused_before_any_token(tiny_url):
    body = {"prompt": "Hi", "json_schema": {"const": "the end"}, **STEER}  # ", the, end, " and EOS
    (choice,) = post(tiny_url, COMPLETIONS, **body, max_tokens=5)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ('"the end"', "stop")
    for stream in (False, True):
        error = refusal(tiny_url, COMPLETIONS, **body, max_tokens=4, stream=stream)
        assert "the shortest takes 5 tokens" in error["message"]


@pytest.mark.parametrize("field", ["complete_within_budget", "thinking_token_budget"])
@pytest.mark.parametrize("other", [{"allowed_token_ids": [5]}, {"use_beam_search": True}])
def test_conflicts_are_refused_by_name(tiny_url, field, other):
    other = other | {field: True if field in STEER else 5}
    message = refusal(tiny_url, CHAT, messages=HELLO, regex="a+", **other)["message"]
    assert all(name in message for name in other)


def test_a_budget_needs_something_to_apply_to(tiny_url):
    assert "needs a constraint" in refusal(tiny_url, CHAT, messages=HELLO, **STEER)["message"]
    error = refusal(tiny_url, COMPLETIONS, prompt="Hi", thinking_token_budget=5)
    assert "needs `messages`" in error["message"]


def test_without_a_parser_the_start_suggests_one_and_the_budget_holds(tiny_model, tmp_path):
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    options = {"logit_bias": {81: 100}, "thinking_token_budget": 3, "max_tokens": 9}  # 81 is "a"
    with (
        open(tmp_path / "log", "w") as log,
        serving(tiny_model, *THINKER, stderr=log) as server,
    ):
        for tools in (None, strict):
            (choice,) = post(server.url, CHAT, messages=HELLO, tools=tools, **options)["choices"]
            assert choice["message"]["content"].startswith("aaa</think>\n\na")
    assert "Pass --reasoning-parser auto" in (tmp_path / "log").read_text()


class TestAsTheDefaultWithThinking:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tiny_model):
        flags = "--complete-within-budget", "--reasoning-parser=auto"
        with serving(tiny_model, *THINKER, *flags) as server:
            yield server

    def test_thinking_leaves_room_for_a_call(self, server):
        client = openai.OpenAI(base_url=server.url + "/v1", api_key="none")
        reply = client.chat.completions.create(
            model="", messages=HELLO, tools=TOOLS, tool_choice="required", max_tokens=130, seed=0
        )
        (choice,) = reply.choices
        assert (choice.finish_reason, choice.stop_reason) == ("tool_calls", "budget")
        (call,) = choice.message.tool_calls
        assert schema_errors(NOTE, call.function.arguments) == []
        assert len(json.loads(call.function.arguments)["title"]) > 20
        assert 60 < reply.usage.completion_tokens_details.reasoning_tokens < 85
        assert server.metric("closed_thinking_total") == [1]

    @pytest.mark.parametrize(
        "options",
        [
            {},
            {"regex": "[a-z ]{99}"},
            {"json_schema": NOTE, "bad_words": ["no"]},
            {"json_schema": NOTE, "complete_within_budget": False},
        ],
    )
    def test_other_requests_are_left_alone(self, server, options):
        reply = post(server.url, CHAT, messages=HELLO, max_tokens=3, seed=0, **options)
        assert reply["choices"][0]["finish_reason"] == "length"

    def test_a_crash_changes_neither_the_reply_nor_its_stop_reason(self, server):
        """Only the first token is steered, and the new worker never sees that one."""
        body = {"prompt": "Hi", "regex": "a{9000}|(b ){300}", "max_tokens": 700, "seed": 0}
        body |= {"logit_bias": {81: 100}, **STEER}  # 81 is "a"
        (calm,), (worker,) = (
            post(server.url, COMPLETIONS, **body)["choices"],
            server.processes("worker"),
        )
        client = openai.OpenAI(base_url=server.url + "/v1", api_key="none")
        stream = client.completions.create(model="", prompt="", stream=True, extra_body=body)
        chunks = [next(stream).choices[0]]
        worker.kill()
        chunks += [chunk.choices[0] for chunk in stream]
        assert "".join(chunk.text for chunk in chunks) == calm["text"] == "b " * 300
        assert (chunks[-1].stop_reason, server.metric("resumed_requests_total")) == ("budget", [1])
