"""ibm-granite/granite-4.0-350m: a small model that was trained to call tools."""

import json

import openai
import pydantic
import pytest
import transformers
from reference import greedy, load_reference
from servers import serving

pytestmark = pytest.mark.trained

MODEL = "ibm-granite/granite-4.0-350m"
WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}


@pytest.fixture(scope="module")
def client():
    with serving(MODEL, "--device=cpu") as server:
        yield openai.OpenAI(base_url=server.url + "/v1", api_key="unused")


def test_greedy_tokens_are_those_of_transformers(client):
    tokenizer, reference = transformers.AutoTokenizer.from_pretrained(MODEL), load_reference(MODEL)
    for question in ("Why is the sky blue?", "Write a Python function that reverses a list."):
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        extra = {"return_token_ids": True, "ignore_eos": True}
        reply = client.chat.completions.create(
            model=MODEL, messages=messages, max_tokens=40, temperature=0, extra_body=extra
        )
        assert reply.prompt_token_ids == prompt
        assert reply.choices[0].token_ids == greedy(reference, prompt, 40)


def test_a_tool_loop(client):
    messages = [{"role": "user", "content": "What is the weather in Oslo right now?"}]
    options = {"model": MODEL, "tools": [{"type": "function", "function": WEATHER}]}
    options |= {"tool_choice": "auto", "temperature": 0, "max_tokens": 100}
    first = client.chat.completions.create(messages=messages, **options).choices[0]
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}

    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": -7, "sky": "snow"}'}
    second = client.chat.completions.create(messages=[*messages, first.message, result], **options)
    assert second.choices[0].finish_reason == "stop"
    assert "-7" in second.choices[0].message.content


def test_a_long_answer_is_completed_within_its_budget(client):
    class Story(pydantic.BaseModel):
        text: str
        title: str

    options = {"model": MODEL, "response_format": Story, "temperature": 0, "max_tokens": 30}
    options["messages"] = [{"role": "user", "content": "Write a long story about a fox, as JSON."}]
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(**options)
    reply = client.chat.completions.parse(**options, extra_body={"complete_within_budget": True})
    assert reply.choices[0].stop_reason == "budget"
    assert len(reply.choices[0].message.parsed.text.split()) > 10
