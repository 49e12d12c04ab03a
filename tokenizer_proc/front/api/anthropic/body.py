"""The body of /v1/messages and /v1/messages/count_tokens."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ...transport.validation import RequestId, Tolerance
from ..fields import Count, LoraPath, Phrase, Priority, Salt, SamplingFields

# Claude Code gains fields with each release, and can't go on if one is refused. Tools that
# Anthropic defines or runs have a date in their type.
TOLERANCE = Tolerance(
    any_field=True,
    limits_tools=True,
    left_out={
        "tools.": r"\w+_\d{8}|tool_search_tool_\w+|mcp_toolset",
        "messages.content.": r"(server|mcp)_tool_use|\w+_tool_result|redacted_thinking",
    },
)


class TextBlock(Struct, tag="text", kw_only=True):
    text: str


class MediaSource(Struct, kw_only=True):
    type: str
    data: str = ""
    media_type: str = ""  # not read, since the file says what it is
    url: str = ""
    content: str | list[TextBlock] = ""


class ImageBlock(Struct, tag="image", kw_only=True):
    source: MediaSource | None = None


class DocumentBlock(Struct, tag="document", kw_only=True):
    source: MediaSource
    title: str = ""
    context: str = ""


class SearchResultBlock(Struct, tag="search_result", kw_only=True):
    content: list[TextBlock]
    source: str = ""
    title: str = ""


class ToolReferenceBlock(Struct, tag="tool_reference", kw_only=True):
    """Loads a tool that has `defer_loading`."""

    tool_name: str


Readable = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock


class ThinkingBlock(Struct, tag="thinking", kw_only=True):
    thinking: str
    signature: str = ""  # not checked: a caller may write any history


class ToolUseBlock(Struct, tag="tool_use", kw_only=True):
    id: str
    name: str
    input: dict[str, Any] | str = {}


class ToolResultBlock(Struct, tag="tool_result", kw_only=True):
    tool_use_id: str
    content: str | list[Readable] = ""
    is_error: bool = False


class AnthropicTool(Struct, tag="custom", kw_only=True):
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool = False


class ToolByName(Struct, tag="tool_reference", kw_only=True):
    name: str


class ToolByValue(Struct, tag="tool_definition", kw_only=True):
    definition: AnthropicTool


class ToolAdditionBlock(Struct, tag="tool_addition", kw_only=True):
    tool: ToolByName | ToolByValue


class ToolRemovalBlock(Struct, tag="tool_removal", kw_only=True):
    tool: ToolByName


Block = (
    Readable | ThinkingBlock | ToolUseBlock | ToolResultBlock | ToolAdditionBlock | ToolRemovalBlock
)


class AnthropicMessage(Struct, kw_only=True):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


class AnthropicToolChoice(Struct, kw_only=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Struct, kw_only=True):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None


class OutputFormat(Struct, kw_only=True):
    type: Literal["json_schema"] = "json_schema"
    schema: dict[str, Any]


class OutputConfig(Struct, kw_only=True):
    effort: str | None = None
    format: OutputFormat | None = None


class ThreadConfig(Struct, kw_only=True):
    type: str = "create"


class MessagesRequest(SamplingFields, kw_only=True):
    messages: Annotated[list[AnthropicMessage], Meta(min_length=1, max_length=65536)]
    system: str | list[TextBlock] = ""
    tools: list[AnthropicTool] = []
    tool_choice: AnthropicToolChoice = msgspec.field(default_factory=AnthropicToolChoice)
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # the beta's name for `output_config.format`
    stop_sequences: Annotated[list[Phrase], Meta(max_length=128)] = []
    # These can't be ignored, since the reply would answer another request than the one meant.
    thread: ThreadConfig | None = None
    compaction: Any = None
    # These mean the same as in a chat request.
    model: str | None = None
    request_id: RequestId | None = None
    stream: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    priority: Priority = 0
    cache_salt: Salt = ""
    lora_path: LoraPath = None
