"""Rewrites messages for chat templates that handle tools in a limited way, or not at all."""

import json
from typing import Any

from ...formats import ToolFormat, mistral_call_id

Json = dict[str, Any]


def with_mistral_ids(message: Json) -> Json:
    fitted = dict(message)
    if "tool_call_id" in message:
        fitted["tool_call_id"] = mistral_call_id(message["tool_call_id"])
    if calls := message.get("tool_calls"):
        fitted["tool_calls"] = [
            call | {"id": mistral_call_id(call.get("id", ""))} for call in calls
        ]
    return fitted


def with_one_call_each(messages: list[Json]) -> list[Json]:
    """Split messages that have several calls, which Llama 3's templates refuse."""
    split: list[Json] = []
    for message in messages:
        calls = message.get("tool_calls", ())
        split += [message | {"tool_calls": [call]} for call in calls] or [message]
    return split


def whole_tool(tool: Json) -> Json:
    """Add the optional fields, for a template that fails without them."""
    function = tool["function"]
    parameters = {"type": "object", "properties": {}} | function.get("parameters", {})
    whole = {"name": function["name"], "description": function.get("description", "")}
    return tool | {"function": whole | {"parameters": parameters}}


def with_calls_as_text(messages: list[Json], tool_format: ToolFormat) -> list[Json]:
    """Write earlier calls into the assistant's text."""
    written: list[Json] = []
    for message in messages:
        if "tool_calls" in message:
            key = tool_format.arguments_key
            functions = (call["function"] for call in message["tool_calls"])
            calls = [_dumps({"name": f["name"], key: f["arguments"]}) for f in functions]
            parts = filter(None, [message["content"], tool_format.write(calls)])
            message = {"role": message["role"], "content": "\n".join(parts)}
        written.append(message)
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
    """Describe the tools in the system message or, without a system role, in the first message."""
    example = f'{{"name": "function_name", "{tool_format.arguments_key}": {{"key": "value"}}}}'
    lines = [
        "You can call these functions:",
        *(_dumps(tool["function"]) for tool in tools),
        "To call one, write:",
        tool_format.write([example]),
    ]
    description = "\n".join(lines)
    if messages and (messages[0]["role"] == "system" or not has_system_role):
        first = messages[0]
        parts = [first["content"], description]
        content = "\n\n".join(parts if first["role"] == "system" else reversed(parts))
        return [first | {"content": content}, *messages[1:]]
    return [{"role": "system", "content": description}, *messages]


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
