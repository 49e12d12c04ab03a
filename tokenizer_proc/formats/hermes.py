"""Hermes, Qwen2.5, Qwen3, SmolLM3 and Granite 4: a JSON object in `<tool_call>` tags."""

from .json_calls import JsonCalls

HERMES = JsonCalls(
    name="hermes",
    marker="<tool_call>",
    opening="\n",
    closing="\n</tool_call>",
    lead="\n",
    hints=("<tool_call>", '"arguments"'),
)
