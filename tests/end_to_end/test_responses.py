import os
from typing import Literal

import openai
import pydantic
import pytest
from http_calls import HELLO, RESPONSES, http, post, wait_until
from langchain_openai import ChatOpenAI
from openai.types.responses import Response, ResponseStreamEvent
from servers import all_gone, serving
from tiny_models import EOS

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
LOGPROBS = "message.output_text.logprobs"
BASE = {"model": "tiny", "temperature": 0}
BRIEF = {"logit_bias": {EOS: 100, 109: 50}}  # end, or else write "}", as soon as that is allowed


class Weather(pydantic.BaseModel):
    sky: Literal["clear", "snow"]
    windy: bool


@pytest.fixture(scope="module")
def client(tiny_url):
    with openai.OpenAI(base_url=f"{tiny_url}/v1", api_key="none", max_retries=0) as client:
        yield client


def checked_events(client, **fields):
    """A stream's events, validated against the client's own types."""
    events = list(client.responses.create(**BASE, **fields, stream=True))
    for number, event in enumerate(events):
        valid = EVENT.validate_python(event.to_dict())
        assert valid.sequence_number == number
    return events


def test_text_is_what_chat_gives(client):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    chat = client.chat.completions.create(**BASE, messages=messages, max_tokens=5)
    fields = {"instructions": "Be brief.", "input": "Hi", "max_output_tokens": 5}
    response = client.responses.create(**BASE, **fields, store=False)
    Response.model_validate(response.to_dict())
    assert response.output_text == chat.choices[0].message.content
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert (response.usage.input_tokens, response.usage.output_tokens) == (
        chat.usage.prompt_tokens,
        5,
    )

    events = checked_events(client, **fields)
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == events[-1].response.output_text == response.output_text
    assert [
        event.type.removeprefix("response.") for event in events if "delta" not in event.type
    ] == [
        "created",
        "in_progress",
        "output_item.added",
        "content_part.added",
        "output_text.done",
        "content_part.done",
        "output_item.done",
        "incomplete",
    ]


def test_parse_and_the_stream_helper(client):
    fields = BASE | {"input": "Hi", "text_format": Weather, "max_output_tokens": 99}
    parsed = client.responses.parse(**fields).output_parsed
    assert isinstance(parsed, Weather)
    with client.responses.stream(**fields) as stream:
        assert stream.get_final_response().output_parsed == parsed


def test_a_call_and_its_output_go_back_as_in_chat(client):
    function = {"name": "report", "parameters": Weather.model_json_schema(), "strict": True}
    tools, choice = [{"type": "function", **function}], {"type": "function", "name": "report"}
    fields = {"input": "Hi", "tools": tools, "tool_choice": choice, "extra_body": BRIEF}
    (call,) = client.responses.parse(**BASE, **fields).output
    Weather.model_validate_json(call.arguments)
    events = checked_events(client, **fields)
    assert "".join(event.delta for event in events if "delta" in event.type) == call.arguments

    hi = {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
    output = {"type": "function_call_output", "call_id": call.call_id, "output": "done"}
    second = client.responses.create(
        **BASE, input=[hi, call, output], tools=tools, max_output_tokens=4
    )
    past = {
        "id": "1",
        "type": "function",
        "function": {"name": "report", "arguments": call.arguments},
    }
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "tool_calls": [past]},
        {"role": "tool", "tool_call_id": "1", "content": "done"},
    ]
    tools = [{"type": "function", "function": function}]
    chat = client.chat.completions.create(**BASE, messages=messages, tools=tools, max_tokens=4)
    assert second.usage.input_tokens == chat.usage.prompt_tokens
    assert second.output_text == chat.choices[0].message.content


def test_an_earlier_answer_goes_back_as_it_came(client):
    hi = {"role": "user", "content": "Hi"}
    first = client.responses.create(**BASE, input=[hi], max_output_tokens=3)
    counts = {
        client.responses.create(
            **BASE, input=[hi, *turn, hi], max_output_tokens=1
        ).usage.input_tokens
        for turn in (first.output, [{"role": "assistant", "content": first.output_text}])
    }
    assert len(counts) == 1


def test_langchain_over_responses(tiny_url):
    options = {"use_responses_api": True, "max_tokens": 99, "max_retries": 0}
    llm = ChatOpenAI(base_url=f"{tiny_url}/v1", api_key="none", **BASE, **options)
    assert isinstance(llm.with_structured_output(Weather).invoke("Hi"), Weather)


def test_logprobs_are_chats_without_the_end_token(client):
    options = BASE | {"extra_body": {"regex": "Snow in 雪"}, "top_logprobs": 3}
    messages = [{"role": "user", "content": "Hi"}]
    chat = client.chat.completions.create(**options, messages=messages, logprobs=True)
    response = client.responses.create(**options, input="Hi")
    Response.model_validate(response.to_dict())
    ours, theirs = response.output[0].content[0].logprobs, chat.choices[0].logprobs.content[:-1]
    assert bytes(byte for each in ours for byte in each.bytes).decode() == response.output_text
    assert [each.logprob for each in ours] == pytest.approx([e.logprob for e in theirs], abs=1e-4)
    events = checked_events(client, input="Hi", include=[LOGPROBS], max_output_tokens=4)
    assert sum(len(event.logprobs) for event in events if "delta" in event.type) == 4


def test_a_stored_response_is_served_by_every_front_and_outlives_them(tiny_model, tmp_path):
    flags = "--device=cpu --grammar-backend=none --api-server-count=2 --served-model-name=tiny"
    with serving(tiny_model, *flags.split(), env=os.environ | {"TMPDIR": tmp_path}) as server:
        url, brief = server.url + RESPONSES, BASE | {"max_output_tokens": 3}
        post(url, "", input="Hi", **brief)
        assert not list(tmp_path.glob("*/responses*"))
        first = post(url, "", input="Hi", store=True, **brief)
        (file,) = tmp_path.glob("*/responses*")
        assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
        wait_until(lambda: sum(server.metric("stored_responses_total")) == 1)

        fronts = server.processes("front")
        for front in fronts:
            front.kill()
        wait_until(lambda: all_gone(fronts))
        for _ in range(16):  # each new connection may go to either front
            fetched = http.get(f"{url}/{first['id']}", headers={"Connection": "close"})
            assert fetched.json() == first
        again = {"role": "user", "content": "Again"}
        continued = post(url, "", input=[again], previous_response_id=first["id"], **brief)
        resent = post(
            url, "", input=[HELLO[0] | {"content": "Hi"}, *first["output"], again], **brief
        )
        assert continued["output"][0]["content"] == resent["output"][0]["content"]
        assert continued["usage"]["input_tokens"] == resent["usage"]["input_tokens"]
    wait_until(lambda: not file.exists())


@pytest.mark.parametrize(
    "fields, named",
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"top_logprobs": 65}, "top_logprobs"),
        ({"n": 2}, "`n`"),
        ({"tools": [{"type": "funtion", "name": "f"}]}, "tools.type"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "forces"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "at least one tool"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"input": []}, "input"),
        ({"input": [{"type": "function_call_output", "output": "x"}]}, "call_id"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"input": "a " * 9000}, "`input`"),
        ({"max_output_tokens": 9000}, "`max_output_tokens`"),
    ],
)
def test_refusals_name_the_field(client, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        client.responses.create(**BASE, input="Hi", extra_body=fields)
