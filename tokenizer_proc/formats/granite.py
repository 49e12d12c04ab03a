"""Granite 3: a JSON list after `<|tool_call|>`. Granite 4 writes Hermes's format."""

from .json_calls import JsonCalls
from .thinking import ThinkFormat

GRANITE = JsonCalls(
    name="granite",
    marker="<|tool_call|>",
    other_markers=("<tool_call>",),  # Granite 3.1 writes this, though its prompt asks for the other
    opening="[",
    separator=", ",
    closing="]",
    hints=("<|tool_call|>", "JSON list"),
    thinking="granite",
)
GRANITE_THINKING = ThinkFormat(
    name="granite", start="Here is my thought process:", end="Here is my response:"
)
