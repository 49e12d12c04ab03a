"""The formats of tool calls and thinking. The front enforces them; the detokenizer parses them."""

import hashlib

import msgspec


class ToolFormat(msgspec.Struct, frozen=True, kw_only=True):
    """Calls are JSON objects with a name and arguments, in blocks that start with `marker`."""

    marker: str
    opening: str = ""  # between the marker and a block's first call
    separator: str = ""  # between a block's calls; empty when each call has its own block
    closing: str = ""
    arguments_key: str = "arguments"
    bare: bool = False  # the marker is optional before a block that starts the reply
    leading: bool = False  # calls only count at the start of a reply; a later marker is text

    def write(self, calls: list[str]) -> str:
        blocks = [self.separator.join(calls)] if self.separator else calls
        marker = "" if self.bare else self.marker
        return "\n".join(marker + self.opening + block + self.closing for block in blocks)


class ThinkFormat(msgspec.Struct, frozen=True):
    start: str
    end: str
    gap: str = ""  # what the model writes between `end` and its answer


TOOL_FORMATS = {
    "hermes": ToolFormat(marker="<tool_call>", opening="\n", closing="\n</tool_call>"),
    "llama3": ToolFormat(
        marker="<|python_tag|>", separator="; ", arguments_key="parameters", bare=True
    ),
    "mistral": ToolFormat(marker="[TOOL_CALLS]", opening="[", separator=", ", closing="]"),
}
# Each format has a variant for a reply that is either tool calls or JSON under a schema. It needs
# the marker at the very start, so that the JSON is never mistaken for a call.
OR_JSON = "_or_json"
TOOL_FORMATS |= {
    name + OR_JSON: msgspec.structs.replace(tool_format, bare=False, leading=True)
    for name, tool_format in TOOL_FORMATS.items()
}

THINK_FORMATS = {
    "qwen3": ThinkFormat("<think>", "</think>", "\n\n"),
    "deepseek_r1": ThinkFormat("<think>", "</think>", "\n\n"),
    "mistral": ThinkFormat("[THINK]", "[/THINK]"),
}


def call_id(request_id: str, choice: int, index: int, tool_format: str | None) -> str:
    """Return a tool call's id. It is a hash, so it stays the same if the request is resumed."""
    key = f"{request_id}/{choice}/{index}"
    if (tool_format or "").startswith("mistral"):
        return mistral_call_id(key)
    return f"call_{_hex_digest(key)}"


def mistral_call_id(key: str) -> str:
    """Return an id of nine letters or digits, which Mistral's templates insist on."""
    return key if len(key) == 9 and key.isalnum() else _hex_digest(key)[:9]


def _hex_digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:24]
