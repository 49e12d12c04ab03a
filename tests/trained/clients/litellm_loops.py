import json

import litellm
import pytest
from weather import FUNCTION, KEY, MODEL, QUESTION, URL, assert_answered, get_weather

litellm.telemetry = False
litellm.disable_hf_tokenizer_download = True
PATHS = {"openai": "/v1", "hosted_vllm": "/v1", "openai/responses": "/v1", "anthropic": ""}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("provider", PATHS)
def test_a_tool_loop(provider, stream):
    messages = [{"role": "user", "content": QUESTION}]

    def turn():
        reply = litellm.completion(
            model=f"{provider}/{MODEL}",
            api_base=URL + PATHS[provider],
            api_key=KEY,
            messages=messages,
            tools=[{"type": "function", "function": FUNCTION}],
            temperature=0,
            max_tokens=200,
            stream=stream,
        )
        return (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0].message

    messages.append(message := turn())
    for call in message.tool_calls:
        result = get_weather(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    assert_answered(turn().content)
