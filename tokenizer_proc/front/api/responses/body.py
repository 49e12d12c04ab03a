"""The body of /v1/responses."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from .....protocol.options import LogprobsModeName
from ...transport.validation import RequestId, Tolerance
from ..blocks import Json
from ..fields import Count, Priority, Salt, SamplingFields
from ..images import ImageData

# Tools that OpenAI runs, or whose schema only its models know. Codex sends some by default.
HOSTED = (
    r"(web_search|computer)\w*|file_search|code_interpreter|image_generation|mcp"
    r"|(local_)?shell|apply_patch|programmatic_tool_calling"
)
TOLERANCE = Tolerance(
    limits_tools=True,
    left_out={
        **dict.fromkeys(("tools.", "input.tools."), HOSTED),
        "input.": rf"({HOSTED})_call(_output)?|mcp_\w+",
    },
)


class FunctionTool(Struct, tag="function", kw_only=True):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class CustomFormat(Struct, kw_only=True, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class CustomTool(Struct, tag="custom", kw_only=True):
    """Its input is one text, not JSON."""

    name: str
    description: str | None = None
    format: CustomFormat | None = None
    defer_loading: bool | None = None


class NamespaceTool(Struct, tag="namespace", kw_only=True):
    name: Annotated[str, Meta(max_length=256)]  # each member's function repeats it
    description: str = ""
    tools: list[FunctionTool | CustomTool]


class SearchTool(Struct, tag="tool_search", kw_only=True):
    """With it, the model asks for tools that have `defer_loading`, or that only the client has."""

    execution: Literal["server", "client"] = "server"
    description: str | None = None
    parameters: Json | None = None


AnyTool = FunctionTool | CustomTool | NamespaceTool | SearchTool


class ChosenTool(Struct, frozen=True, kw_only=True, omit_defaults=True):
    type: str
    name: str | None = None
    namespace: str | None = None


class ChosenTools(ChosenTool, frozen=True, kw_only=True, omit_defaults=True):
    """One tool or, with the type "allowed_tools", several."""

    mode: Literal["auto", "required"] | None = None
    tools: list[ChosenTool] | None = None


class Part(Struct, kw_only=True):
    type: Literal[
        "input_text",
        "output_text",
        "reasoning_text",
        "text",
        "refusal",
        "input_image",
        "input_file",
        "input_audio",
        "input_video",
    ]
    text: str | None = None
    refusal: str | None = None
    annotations: Any = None
    image_url: ImageData | None = None


class BaseItem(Struct, kw_only=True, omit_defaults=True):
    id: str | None = None
    status: str | None = None


class MessageItem(BaseItem, tag="message", kw_only=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Part]


class ReasoningItem(BaseItem, tag="reasoning", kw_only=True):
    content: str | list[Part] = ""


class FunctionCallItem(BaseItem, tag="function_call", kw_only=True):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = "{}"


class CustomCallItem(BaseItem, tag="custom_tool_call", kw_only=True):
    call_id: str
    name: str
    namespace: str | None = None
    input: str


class FunctionOutputItem(BaseItem, tag="function_call_output", kw_only=True):
    call_id: str
    output: str | list[Part]


class CustomOutputItem(FunctionOutputItem, tag="custom_tool_call_output", kw_only=True):
    pass


class SearchCallItem(BaseItem, tag="tool_search_call", kw_only=True):
    call_id: str | None = None
    execution: Literal["server", "client"] = "client"
    arguments: Json | str = {}


class SearchOutputItem(BaseItem, tag="tool_search_output", kw_only=True):
    call_id: str | None = None
    execution: Literal["server", "client"] = "client"
    tools: list[AnyTool]


class AdditionalToolsItem(BaseItem, tag="additional_tools", kw_only=True):
    role: str | None = None
    tools: list[AnyTool]


CallItem = FunctionCallItem | CustomCallItem | SearchCallItem
Item = (
    MessageItem
    | ReasoningItem
    | CallItem
    | FunctionOutputItem
    | CustomOutputItem
    | SearchOutputItem
    | AdditionalToolsItem
)


class TextFormat(Struct, kw_only=True, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    schema: Json | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class Text(Struct, kw_only=True):
    format: TextFormat = msgspec.field(default_factory=lambda: TextFormat(type="text"))
    verbosity: Literal["low", "medium", "high"] = "medium"


class Reasoning(Struct, kw_only=True):
    effort: str | None = None


LOGPROBS = "message.output_text.logprobs"
# All but the first add nothing: reasoning is plain text, and the others belong to hosted tools.
Includable = Literal[
    "message.output_text.logprobs",
    "reasoning.encrypted_content",
    "message.input_image.image_url",
    "web_search_call.results",
    "web_search_call.action.sources",
    "file_search_call.results",
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
]


class ResponsesRequest(SamplingFields, kw_only=True):
    input: str | list[Item] = []
    instructions: str | None = None
    max_output_tokens: Count | None = None
    text: Text = msgspec.field(default_factory=Text)
    tools: list[AnyTool] = []
    tool_choice: Literal["none", "auto", "required"] | ChosenTools = "auto"
    reasoning: Reasoning = msgspec.field(default_factory=Reasoning)
    metadata: dict[str, str] = {}
    include: list[Includable] = []
    top_logprobs: Count = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    store: bool = False
    previous_response_id: Annotated[str, Meta(max_length=512)] | None = None
    # These mean the same as in a chat request.
    model: str | None = None
    request_id: RequestId | None = None
    stream: bool = False
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = {}
    logprobs: bool = False
    logprobs_mode: LogprobsModeName | None = None
    priority: Priority = 0
    cache_salt: Salt = ""
    # These are refused unless they are empty or false.
    background: Any = None
    conversation: Any = None
    prompt: Any = None
    context_management: Any = None
    max_tool_calls: Any = None
    observers: Any = None
