import asyncio

import agents
import openai
import pydantic
import pytest
from weather import KEY, MODEL, QUESTION, URL, assert_answered, get_weather

agents.set_tracing_disabled(True)
APIS = {"responses": agents.OpenAIResponsesModel, "chat": agents.OpenAIChatCompletionsModel}
pytestmark = pytest.mark.parametrize("stream", [False, True])


class Report(pydantic.BaseModel):
    city: str
    celsius: int


def run(api, stream, output_type=None, settings=None, **options):
    async def loop():
        async with openai.AsyncOpenAI(base_url=URL + "/v1", api_key=KEY, max_retries=0) as client:
            agent = agents.Agent(
                name="Forecaster",
                model=APIS[api](MODEL, client),
                model_settings=agents.ModelSettings(
                    temperature=0, max_tokens=200, **settings or {}
                ),
                tools=[agents.function_tool(get_weather)],
                output_type=output_type,
            )
            if not stream:
                return await agents.Runner.run(agent, QUESTION, max_turns=3, **options)
            result = agents.Runner.run_streamed(agent, QUESTION, max_turns=3, **options)
            assert [event async for event in result.stream_events()]
            return result

    return asyncio.run(loop()).final_output


@pytest.mark.parametrize("api", APIS)
def test_a_tool_loop(api, stream):
    assert_answered(run(api, stream))


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("api", APIS)
def test_a_call_and_then_a_typed_output(api, stream, choice):
    assert_answered(str(run(api, stream, Report, {"tool_choice": choice}).celsius))


def test_a_loop_over_stored_responses(stream):
    assert_answered(run("responses", stream, None, {"store": True}, auto_previous_response_id=True))
