"""Every mode that instructor has for OpenAI's and Anthropic's clients, the older names included."""

from collections.abc import Iterable

import anthropic
import instructor
import openai
import pydantic
import pytest
from instructor import Mode, Provider
from instructor.v2.core.registry import mode_registry
from weather import KEY, MODEL, URL

OLDER_NAMES = {
    Provider.OPENAI: ["FUNCTIONS", "TOOLS_STRICT", "JSON_O1", "RESPONSES_TOOLS_WITH_INBUILT_TOOLS"],
    Provider.ANTHROPIC: [mode.name for mode in Mode if mode.name.startswith("ANTHROPIC_")],
}
MODES = [
    pytest.param(provider, mode, stream, id=f"{provider.value}-{mode.name}-{stream}")
    for provider, older in OLDER_NAMES.items()
    for mode in [*mode_registry.get_modes_for_provider(provider), *(Mode[name] for name in older)]
    for stream in (False, True)
    if not (stream and "PARALLEL" in mode.name)  # instructor refuses that pair itself
]


class Person(pydantic.BaseModel):
    name: str
    age: int


@pytest.mark.parametrize(("provider", "mode", "stream"), MODES)
def test_extraction(provider, mode, stream):
    messages = [{"role": "user", "content": "Extract the person: Ada is 36 years old."}]
    options = {"model": MODEL, "messages": messages, "max_tokens": 200, "max_retries": 2}
    options["extra_body"] = {"temperature": 0}
    if provider is Provider.OPENAI:
        client = instructor.from_openai(openai.OpenAI(base_url=URL + "/v1", api_key=KEY), mode)
    else:
        client = instructor.from_anthropic(anthropic.Anthropic(base_url=URL, api_key=KEY), mode)
    if "PARALLEL" in mode.name:
        (person,) = client.create(response_model=Iterable[Person], **options)
    elif stream:
        *_, person = client.create_partial(response_model=Person, **options)
    else:
        person = client.create(response_model=Person, **options)
    assert (person.name, person.age) == ("Ada", 36)
