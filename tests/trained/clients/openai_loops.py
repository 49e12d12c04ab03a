import json
import re

import openai
import pytest
from weather import FUNCTION, KEY, MODEL, QUESTION, URL, assert_answered, get_weather

client = openai.OpenAI(base_url=URL + "/v1", api_key=KEY, max_retries=0)
OPTIONS = {"model": MODEL, "temperature": 0}
pytestmark = pytest.mark.parametrize("stream", [False, True])


def respond(stream, **fields):
    if not stream:
        return client.responses.create(**OPTIONS, max_output_tokens=200, **fields)
    with client.responses.stream(**OPTIONS, max_output_tokens=200, **fields) as events:
        return events.get_final_response()


def output_of(call):
    output = get_weather(**json.loads(call.arguments))
    return {"type": "function_call_output", "call_id": call.call_id, "output": output}


def test_chat(stream):
    messages = [{"role": "user", "content": QUESTION}]

    def turn():
        tools = [{"type": "function", "function": FUNCTION}]
        fields = OPTIONS | {"messages": messages, "tools": tools, "max_tokens": 200}
        if not stream:
            return client.chat.completions.create(**fields).choices[0].message
        with client.chat.completions.stream(**fields) as events:
            return events.get_final_completion().choices[0].message

    messages.append(message := turn())
    for call in message.tool_calls:
        result = get_weather(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    assert_answered(turn().content)


def test_stored_responses(stream):
    tools = [{"type": "function", **FUNCTION}]
    first = respond(stream, input=QUESTION, tools=tools, store=True)
    outputs = list(map(output_of, first.output))
    second = respond(stream, input=outputs, tools=tools, previous_response_id=first.id)
    assert_answered(second.output_text)


def test_a_namespace_beside_a_hosted_tool(stream):
    members = [{"type": "function", **FUNCTION}]
    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": members}]
    tools.append({"type": "web_search"})
    question = {"role": "user", "content": QUESTION}
    (call,) = respond(stream, input=[question], tools=tools).output
    assert (call.namespace, call.name) == ("sky", "get_weather")
    assert_answered(
        respond(stream, input=[question, call, output_of(call)], tools=tools).output_text
    )


def test_a_custom_tool_with_a_grammar(stream):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "city=" /[A-Z][a-z]+/'}
    tools = [{"type": "custom", "name": "get_weather", "description": FUNCTION["description"]}]
    tools[0]["format"] = grammar
    question = {"role": "user", "content": QUESTION}
    (call,) = respond(stream, input=[question], tools=tools).output
    result = get_weather(re.fullmatch("city=(.*)", call.input)[1])
    output = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": result}
    assert_answered(respond(stream, input=[question, call, output], tools=tools).output_text)
