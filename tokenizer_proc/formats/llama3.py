"""Llama 3: JSON objects that start the reply, or follow `<|python_tag|>`."""

from .calls import Json
from .json_calls import JsonCalls


class Llama3Calls(JsonCalls, frozen=True):
    def fit_history(self, messages: list[Json]) -> list[Json]:
        """Split messages that have several calls, which the templates refuse."""
        split: list[Json] = []
        for message in messages:
            calls = message.get("tool_calls", ())
            split += [message | {"tool_calls": [call]} for call in calls] or [message]
        return split


LLAMA3 = Llama3Calls(
    name="llama3", marker="<|python_tag|>", separator="; ", arguments_key="parameters", bare=True
)
