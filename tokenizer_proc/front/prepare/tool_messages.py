"""Rewrites messages for chat templates that handle tools in a limited way, or not at all."""

import json
from typing import Any

from ...formats.calls import ToolFormat, last_user_index
from ...formats.ids import short_call_id
from ...formats.thinking import ThinkFormat

Json = dict[str, Any]


def with_short_ids(message: Json) -> Json:
    fitted = dict(message)
    if "tool_call_id" in message:
        fitted["tool_call_id"] = short_call_id(message["tool_call_id"])
    if calls := message.get("tool_calls"):
        fitted["tool_calls"] = [call | {"id": short_call_id(call.get("id", ""))} for call in calls]
    return fitted


def with_thinking_block(message: Json) -> Json:
    """Move the thinking into the content, where Mistral's templates look for it."""
    if "reasoning" not in message:
        return message
    thinking = {"type": "thinking", "thinking": message["reasoning"]}
    return message | {"content": [thinking, {"type": "text", "text": message["content"]}]}


def whole_tool(tool: Json) -> Json:
    """Add the optional fields, for a template that fails without them."""
    function = tool["function"]
    parameters = {"type": "object", "properties": {}} | function.get("parameters", {})
    whole = {"name": function["name"], "description": function.get("description", "")}
    return tool | {"function": whole | {"parameters": parameters}}


def with_calls_as_text(
    messages: list[Json], tool_format: ToolFormat, think: ThinkFormat | None
) -> list[Json]:
    """Write earlier calls into the assistant's text and, with `think`, this turn's thinking too."""
    written, last_user = list(messages), last_user_index(messages)
    for i, message in enumerate(messages):
        if "tool_calls" in message:
            functions = (call["function"] for call in message["tool_calls"])
            calls = tool_format.write([(f["name"], f["arguments"]) for f in functions])
            lead = "\n" if tool_format.bare else tool_format.lead
            content = lead.join(filter(None, [message["content"], calls]))
            if think and "reasoning" in message and i > last_user:
                content = think.write(message["reasoning"]) + content
            written[i] = {k: v for k, v in message.items() if k != "tool_calls"}
            written[i]["content"] = content
    return written


def with_results_as_text(messages: list[Json]) -> list[Json]:
    """Write the results of calls into user messages."""
    written: list[Json] = []
    run: list[str] = []  # results and a user's text share a message, as roles may have to alternate
    for message in messages:
        if message["role"] == "tool":
            run.append(f"<tool_response>\n{message['content']}\n</tool_response>")
            continue
        if run:
            joins = message["role"] == "user"
            run += [message["content"]] if joins else []
            written.append({"role": "user", "content": "\n".join(run)})
            run = []
            if joins:
                continue
        written.append(message)
    return [*written, {"role": "user", "content": "\n".join(run)}] if run else written


def with_tools_described(
    messages: list[Json], tools: list[Json], tool_format: ToolFormat, has_system_role: bool
) -> list[Json]:
    lines = [
        "You can call these functions:",
        *(_dumps(tool["function"]) for tool in tools),
        "To call one, write:",
        tool_format.write([("function_name", {"key": "value"})]),
    ]
    return with_instruction(messages, "\n".join(lines), has_system_role)


def with_instruction(messages: list[Json], description: str, has_system_role: bool) -> list[Json]:
    """Add a text to the system message or, without a system role, to the first message."""
    if messages and (messages[0]["role"] == "system" or not has_system_role):
        first = messages[0]
        parts = [first["content"], description]
        content = "\n\n".join(parts if first["role"] == "system" else reversed(parts))
        return [first | {"content": content}, *messages[1:]]
    return [{"role": "system", "content": description}, *messages]


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
