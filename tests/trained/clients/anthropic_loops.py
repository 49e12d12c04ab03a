import anthropic
import pydantic
import pytest
from weather import KEY, MODEL, QUESTION, URL, assert_answered, get_weather

client = anthropic.Anthropic(base_url=URL, api_key=KEY, max_retries=0)
OPTIONS = {"model": MODEL, "max_tokens": 200, "extra_body": {"temperature": 0}}
MESSAGES = [{"role": "user", "content": QUESTION}]


class Place(pydantic.BaseModel):
    city: str


@pytest.mark.parametrize("stream", [False, True])
def test_the_tool_runner(stream):
    tools = [anthropic.beta_tool(get_weather)]
    runner = client.beta.messages.tool_runner(
        messages=MESSAGES, tools=tools, stream=stream, max_iterations=3, **OPTIONS
    )
    final = runner.until_done()
    assert final.stop_reason == "end_turn" and final.usage.cache_read_input_tokens > 0
    assert_answered(final.content[0].text)


def test_structured_output():
    parsed = client.messages.parse(messages=MESSAGES, output_format=Place, **OPTIONS)
    assert parsed.parsed_output.city.startswith("Oslo")
    with client.messages.stream(messages=MESSAGES, output_format=Place, **OPTIONS) as stream:
        assert stream.get_final_message().parsed_output == parsed.parsed_output
