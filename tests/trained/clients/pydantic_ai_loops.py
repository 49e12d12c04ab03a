import asyncio

import pydantic
import pytest
from pydantic_ai import Agent, UsageLimits
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider
from weather import KEY, MODEL, QUESTION, URL, assert_answered, get_weather

APIS = {
    "chat": (OpenAIChatModel, OpenAIProvider, "/v1"),
    "responses": (OpenAIResponsesModel, OpenAIProvider, "/v1"),
    "messages": (AnthropicModel, AnthropicProvider, ""),
}
pytestmark = [
    pytest.mark.parametrize("stream", [False, True]),
    pytest.mark.parametrize("api", APIS),
]


class Place(pydantic.BaseModel):
    city: str


def run(api, stream, **options):
    async def loop():
        kind, provider, path = APIS[api]
        model = kind(MODEL, provider=provider(base_url=URL + path, api_key=KEY))
        settings = {"max_tokens": 200, "extra_body": {"temperature": 0}}
        agent = Agent(model, model_settings=settings, **options)
        limits = UsageLimits(request_limit=3)
        if not stream:
            return (await agent.run(QUESTION, usage_limits=limits)).output
        async with agent.run_stream(QUESTION, usage_limits=limits) as result:
            return await result.get_output()

    return asyncio.run(loop())


def test_a_tool_loop(api, stream):
    assert_answered(run(api, stream, tools=[get_weather]))


def test_a_typed_output(api, stream):
    assert run(api, stream, output_type=Place).city.startswith("Oslo")
