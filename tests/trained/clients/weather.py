"""The task that every client's agent gets. Only the tool knows the answer."""

import os

URL, KEY, MODEL = os.environ["STRETTO_URL"], os.environ["STRETTO_API_KEY"], "granite"
QUESTION = "What is the weather in Oslo right now?"
ABOUT = "Get the current weather in a city."
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": ABOUT, "parameters": SCHEMA}

asked = []


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    asked.append(city)
    return '{"celsius": -7, "sky": "snow"}'


def assert_answered(text):
    cities, asked[:] = list(asked), []
    assert cities == ["Oslo"] and "-7" in text, (cities, text)
