"""Forced calls on a random model whose template knows no tools, through the real clients."""

import json
from typing import Annotated, Literal

import jsonschema
import openai
import pydantic
import pytest
from langchain_openai import ChatOpenAI
from tiny_models import EOS

K = {
    "type": "object",
    "properties": {"k": {"type": "boolean"}},
    "required": ["k"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": K}} for name in "fg"]
NAMED = {"type": "function", "function": {"name": "f"}}
HI = {"role": "user", "content": "Hi"}
BRIEF = {EOS: 100, 109: 50}  # end, or else write "}", as soon as that is allowed


class Weather(pydantic.BaseModel):
    """Report the weather."""

    sky: Literal["clear", "snow"]
    windy: bool


@pytest.fixture(scope="module")
def client(tiny_url):
    with openai.OpenAI(base_url=f"{tiny_url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def langchain(tiny_url):
    options = {"temperature": 0, "max_tokens": 99, "logit_bias": BRIEF, "max_retries": 0}
    return ChatOpenAI(base_url=f"{tiny_url}/v1", api_key="none", model="tiny", **options)


def request(**fields):
    return {"model": "tiny", "messages": [HI], "temperature": 0, "max_tokens": 99} | fields


def calls_of(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]


@pytest.mark.parametrize("tool_choice, names", [("required", "fg"), (NAMED, "f")])
def test_a_forced_call_is_the_same_streamed_or_not(client, tool_choice, names):
    tools = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
    fields = request(tools=tools, tool_choice=tool_choice, logit_bias=BRIEF)
    whole = client.chat.completions.create(**fields).choices[0]
    with client.chat.completions.stream(**fields) as stream:
        streamed = stream.get_final_completion().choices[0]
    ((name, arguments),) = calls_of(whole)
    assert name in names
    jsonschema.validate(json.loads(arguments), K)
    assert calls_of(streamed) == calls_of(whole)
    assert (whole.finish_reason, streamed.finish_reason) == ("tool_calls", "tool_calls")
    assert whole.message.content is None
    assert not streamed.message.content


def test_parallel_calls_happen_unless_forbidden(client):
    fields = request(tools=TOOLS, tool_choice="required", logit_bias={EOS: -100, 109: 50})
    endless = client.chat.completions.create(**fields).choices[0]
    assert endless.finish_reason == "length"
    assert len({call.id for call in endless.message.tool_calls}) > 1
    single = client.chat.completions.create(**fields, parallel_tool_calls=False).choices[0]
    assert (single.finish_reason, len(calls_of(single))) == ("tool_calls", 1)


def test_each_choice_gets_valid_arguments_and_its_logprobs(client):
    tools = [openai.pydantic_function_tool(Weather)]
    fields = request(
        tools=tools, tool_choice="required", parallel_tool_calls=False, temperature=1.5
    )
    reply = client.chat.completions.parse(
        **fields | {"max_tokens": 300}, n=3, seed=1, logprobs=True
    )
    for choice in reply.choices:
        (call,) = choice.message.tool_calls
        assert isinstance(call.function.parsed_arguments, Weather)
        assert call.function.arguments in "".join(
            record.token for record in choice.logprobs.content
        )
    assert len({choice.message.tool_calls[0].id for choice in reply.choices}) == 3


def test_a_reply_can_be_sent_back(client):
    fields = request(tools=TOOLS, tool_choice=NAMED, logit_bias=BRIEF)
    first = client.chat.completions.create(**fields)
    message = first.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "done"}
    counts = {
        client.chat.completions.create(
            **request(messages=[HI, turn, result], tools=TOOLS, max_tokens=1)
        ).usage.prompt_tokens
        for turn in (message, message.model_dump() | {"content": ""})
    }
    (count,) = counts
    assert count > first.usage.prompt_tokens + 20


def test_beside_tools_the_text_keeps_its_schema(client):
    fields = request(tools=[openai.pydantic_function_tool(Weather)], response_format=Weather)
    opening_brace = 107
    reply = client.chat.completions.parse(**fields, logit_bias=BRIEF | {opening_brace: 50})
    assert isinstance(reply.choices[0].message.parsed, Weather)


def test_arguments_that_cant_be_enforced_are_refused(client):
    broken = {"type": "object", "properties": {"a": {"$ref": "#/nowhere"}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": broken}}]
    with pytest.raises(openai.BadRequestError, match="/properties/a/"):
        client.chat.completions.create(**request(tools=tools, tool_choice="required"))
    assert client.chat.completions.create(**request(tools=tools, max_tokens=1)).choices


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_structured_output(langchain, method):
    assert isinstance(
        langchain.with_structured_output(Weather, method=method).invoke("Hi"), Weather
    )


def test_langchain_json_mode(langchain):
    assert isinstance(langchain.with_structured_output(method="json_mode").invoke("Hi"), dict)


def test_langchain_bind_tools(langchain):
    bound = langchain.bind_tools([Weather], tool_choice="any")
    (call,) = bound.invoke("Hi").tool_calls
    first, *chunks = bound.stream("Hi")
    (streamed,) = sum(chunks, first).tool_calls
    assert (call["name"], Weather(**call["args"])) == ("Weather", Weather(**streamed["args"]))


def test_a_forced_call_beside_a_response_format_is_the_call(client):
    fields = request(tools=TOOLS, tool_choice=NAMED, logit_bias=BRIEF)
    formatted = client.chat.completions.create(**fields, response_format={"type": "json_object"})
    assert calls_of(formatted.choices[0]) == calls_of(
        client.chat.completions.create(**fields).choices[0]
    )


class Tagged(pydantic.BaseModel, extra="forbid"):
    tags: set[Annotated[str, pydantic.Field(max_length=0)]] = pydantic.Field(
        min_length=2, max_length=2
    )


def test_what_a_forced_tools_grammar_leaves_out_is_named_or_validated(client):
    function = {"name": "f", "parameters": Tagged.model_json_schema()}
    pointer = 'tools["f"].parameters#/properties/tags/uniqueItems'
    loose = request(
        tools=[{"type": "function", "function": function}], tool_choice=NAMED, logit_bias=BRIEF
    )
    raw = client.chat.completions.with_raw_response
    whole, streamed = raw.create(**loose), raw.create(**loose, stream=True)
    response = client.responses.with_raw_response.create(
        model="tiny",
        input="Hi",
        tools=[{"type": "function", **function}],
        tool_choice="required",
        max_output_tokens=1,
    )
    assert {each.headers["X-Stretto-Unenforced"] for each in (whole, streamed, response)} == {
        pointer
    }
    assert json.loads(calls_of(whole.parse().choices[0])[0][1])["tags"] == ["", ""]
    streamed.parse().close()

    strict = loose | {"tools": [{"type": "function", "function": function | {"strict": True}}]}
    with pytest.raises(openai.BadRequestError, match="unenforceable"):
        client.chat.completions.create(**strict)
    for fields in (loose, strict):
        with pytest.raises(openai.BadRequestError, match="the output at #/tags fails") as caught:
            client.chat.completions.create(**fields, extra_body={"unenforceable": "validate"})
        assert pointer in caught.value.body["message"]
    valid = request(tools=TOOLS, tool_choice=NAMED, logit_bias=BRIEF)
    reply = raw.create(**valid, extra_body={"unenforceable": "validate"})
    assert reply.parse().choices[0].finish_reason == "tool_calls"
    assert "X-Stretto-Unenforced" not in reply.headers


def test_a_prefill_and_its_reply_are_one_value(client):
    def continued(prefill):
        messages = [HI, {"role": "assistant", "content": prefill}]
        extra = {"continue_final_message": True, "json_schema": K}
        reply = client.chat.completions.create(**request(messages=messages), extra_body=extra, n=2)
        return [prefill + choice.message.content for choice in reply.choices]

    for text in continued('{"k":') + continued('{"k": true}'):
        jsonschema.validate(json.loads(text), K)
    with pytest.raises(openai.BadRequestError, match="final message"):
        continued('{"x":')
