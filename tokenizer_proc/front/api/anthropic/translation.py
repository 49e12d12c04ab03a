"""Translates a Messages body into the internal request."""

from collections.abc import Sequence

from msgspec.structs import replace

from .....protocol.errors import RequestError
from ...prepare.preparer import RequestPreparer
from ...request import (
    Conversation,
    ConversationMessage,
    ConversationToolCall,
    FieldNames,
    Function,
    GenerationRequest,
    ImagePart,
    NamedTool,
    Tool,
    ToolChoice,
)
from ..blocks import merged, omitted
from ..constraints import constraint_of, validates
from ..fields import sampling_options
from .body import (
    AnthropicTool,
    Block,
    DocumentBlock,
    ImageBlock,
    MediaSource,
    MessagesRequest,
    SearchResultBlock,
    TextBlock,
    ThinkingBlock,
    ToolAdditionBlock,
    ToolByName,
    ToolByValue,
    ToolReferenceBlock,
    ToolRemovalBlock,
    ToolResultBlock,
    ToolUseBlock,
)

# Claude Code's first system line. It may differ in every request, so no prefix would be reused.
BILLING_LINE = "x-anthropic-billing-header"

_FIELD_NAMES = FieldNames(input="messages")


def to_request(
    body: MessagesRequest, request_id: str, preparer: RequestPreparer, ignored: list[str]
) -> GenerationRequest:
    """What the translation leaves out is added to `ignored`."""
    if body.thread and body.thread.type != "create":
        raise RequestError("This server keeps no threads. Send all the messages.", "thread", 404)
    ignored += ["thread"] if body.thread else []
    if body.compaction is not None:
        raise RequestError("`compaction` is not supported.", "compaction")
    if body.n != 1:
        raise RequestError("`n` must be 1 on /v1/messages.", "n")
    if body.stop and body.stop_sequences:
        raise RequestError("Give only one of `stop_sequences` and `stop`.", "stop_sequences")
    formats = {
        "output_config.format": body.output_config.format,
        "output_format": body.output_format,
    }
    schemas = [(field, "json_schema", each.schema) for field, each in formats.items() if each]
    request = GenerationRequest(
        request_id=request_id,
        model=body.model,
        lora_path=body.lora_path,
        input=_conversation(body, preparer, ignored),
        field_names=_FIELD_NAMES,
        sampling=sampling_options(body, body.max_tokens),
        clamp_max_tokens=True,
        constraint=constraint_of(body, *schemas),
        stream=body.stream,
        priority=body.priority,
        cache_salt=body.cache_salt,
    )
    request.sampling.stop += tuple(body.stop_sequences)
    if (budget := _thinking_budget(body, preparer)) is not None:
        if request.sampling.thinking_token_budget is not None:
            raise RequestError(
                "Give only one of `thinking` and `thinking_token_budget`.", "thinking"
            )
        request.sampling.thinking_token_budget = budget
        request.field_names = replace(_FIELD_NAMES, thinking_token_budget="thinking")
    return request


def _thinking_budget(body: MessagesRequest, preparer: RequestPreparer) -> int | None:
    if body.thinking and body.thinking.type == "disabled":  # not all templates have a switch
        return 0 if preparer.enforces_grammars else None
    return body.thinking.budget_tokens if body.thinking else None


def _conversation(
    body: MessagesRequest, preparer: RequestPreparer, ignored: list[str]
) -> Conversation:
    history = _MessageReader(body.tools, preparer.reads_images)
    history.add("system", body.system)
    for message in body.messages:
        history.add(message.role, message.content)
    ignored += sorted(history.ignored)
    messages = merged(history.messages, ("system", "user", "assistant"))  # as Anthropic does
    if not messages:
        raise RequestError("`messages` has no content.", "messages")
    if messages[-1].role == "assistant" != body.messages[-1].role:
        # The last message is empty, and the one before it is not to be continued.
        messages.append(ConversationMessage("user", [""]))
    continued = messages[-1].role == "assistant" and not messages[-1].tool_calls

    choice = _tool_choice(body)
    if isinstance(choice, NamedTool):
        history.loaded.add(choice.function.name)
    tools = history.shown_tools(any(n.startswith("tools.tool_search_tool") for n in ignored))
    # A call's `input` must be an object, and clients parse it as it streams. A grammar over all
    # the tools guarantees that, and leaves text and arguments otherwise free.
    restricted = choice == "auto" and preparer.enforces_grammars
    return Conversation(
        messages=messages,
        adapt_roles=True,
        shows_schema=True,
        tools=tools,
        tool_choice=choice,
        allowed_tools=[tool.function.name for tool in tools] if restricted else None,
        parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
        validate_arguments=validates(body),
        reasoning_effort=body.output_config.effort,
        chat_template_kwargs=_thinking_switch(body, preparer) | body.chat_template_kwargs,
        add_generation_prompt=not continued,
        continue_final_message=continued,
    )


def _thinking_switch(body: MessagesRequest, preparer: RequestPreparer) -> dict[str, bool]:
    """In this API, thinking is off unless it is asked for. The server's own default wins."""
    if body.thinking:
        return {"enable_thinking": body.thinking.type != "disabled"}
    return {"enable_thinking": preparer.encoder.default_variables.get("enable_thinking", False)}


def _tool_choice(body: MessagesRequest) -> ToolChoice:
    match body.tool_choice.type, body.tool_choice.name:
        case "tool", None:
            raise RequestError('A `tool_choice` of the type "tool" needs `name`.', "tool_choice")
        case "tool", str(name):
            return NamedTool(Function(name))
        case "any", _:
            return "required"
        case "none", _:
            return "none"
    return "auto"


class _MessageReader:
    """Collects the messages, and what their blocks do to the list of tools."""

    def __init__(self, tools: list[AnthropicTool], reads_images: bool) -> None:
        self._reads_images = reads_images
        self.messages: list[ConversationMessage] = []
        self.ignored: set[str] = set()
        self.loaded: set[str] = set()  # the names of tools that are no longer deferred
        self._tools = {tool.name: tool for tool in tools}
        self._removed: set[str] = set()
        if len(self._tools) < len(tools):
            raise RequestError("Two of `tools` have the same name.", "tools")

    def shown_tools(self, search_is_hosted: bool) -> list[Tool]:
        """A deferred tool stays hidden only if the client has a tool that could load it."""
        tools = [tool for name, tool in self._tools.items() if name not in self._removed]
        if not (search_is_hosted or all(tool.defer_loading for tool in tools)):
            tools = [tool for tool in tools if not tool.defer_loading or tool.name in self.loaded]
        return [Tool(Function(t.name, t.description, t.input_schema, t.strict)) for t in tools]

    def add(self, role: str, content: str | Sequence[Block]) -> None:
        """A user's results come before the text, since templates expect them after the calls."""
        message, thinking = ConversationMessage(role), []
        for block in [TextBlock(text=content)] if isinstance(content, str) else content:
            match block:
                case ToolResultBlock() if role == "user":
                    self._add_result(block)
                case ToolUseBlock() if role == "assistant":
                    self.loaded.add(block.name)
                    message.tool_calls.append(
                        ConversationToolCall(block.id, block.name, block.input)
                    )
                case ThinkingBlock() if role == "assistant":
                    thinking.append(block.thinking)
                case ToolAdditionBlock(tool=ToolByValue(definition=tool)):
                    self._tools[tool.name] = tool
                    self._load(tool.name)
                case ToolAdditionBlock(tool=ToolByName(name=name)):
                    self._load(name)
                case ToolRemovalBlock():
                    self._removed.add(block.tool.name)
                case ImageBlock() if self._reads_images:
                    message.parts.append(_image(block))
                case _:
                    text = self._text(block, role)
                    if text := self._without_billing_line(text) if role == "system" else text:
                        message.parts.append(text)
        message.reasoning = "\n".join(filter(None, thinking))
        if message.parts or message.tool_calls or message.reasoning:
            self.messages.append(message)

    def _add_result(self, result: ToolResultBlock) -> None:
        blocks = (
            [TextBlock(text=result.content)] if isinstance(result.content, str) else result.content
        )
        parts = [
            _image(b) if isinstance(b, ImageBlock) and self._reads_images else self._text(b, "tool")
            for b in blocks
        ]
        if result.is_error:
            text = parts.pop(0) if parts and isinstance(parts[0], str) else ""
            parts.insert(0, f"Error: {text}")
        self.messages.append(ConversationMessage("tool", parts, tool_call_id=result.tool_use_id))

    def _load(self, name: str) -> None:
        self.loaded.add(name)
        self._removed.discard(name)

    def _text(self, block: Block, role: str) -> str:
        kind = str(block.__struct_config__.tag)
        match block:
            case TextBlock():
                return block.text
            case SearchResultBlock():
                return _lines(block.title, block.source, *(each.text for each in block.content))
            case DocumentBlock(source=source) if source.type in ("text", "content"):
                parts = source.content
                texts = [parts] if isinstance(parts, str) else [each.text for each in parts]
                return _lines(block.title, block.context, source.data, *texts)
            case ToolReferenceBlock():
                self._load(block.tool_name)
                return f"The tool {block.tool_name} is now available."
            case ImageBlock() | DocumentBlock() if role == "tool":
                self.ignored.add(f"messages.content.content.{kind}")
                return omitted(kind, self._reads_images)
            case ImageBlock() | DocumentBlock():
                raise RequestError(f"This model reads no such {kind}.", "messages")
        raise RequestError(f"A message of the role {role} can't have a {kind} block.", "messages")

    def _without_billing_line(self, text: str) -> str:
        if not text.startswith(BILLING_LINE):
            return text
        self.ignored.add(f"system.{BILLING_LINE}")
        return text.partition("\n")[2]


def _image(block: ImageBlock) -> ImagePart:
    match block.source:
        case MediaSource(type="base64", data=data):
            return ImagePart(f"data:;base64,{data}")
        case MediaSource(type="url", url=url):
            return ImagePart(url)
    raise RequestError('An image needs a `source` of the type "base64" or "url".', "messages")


def _lines(*texts: str) -> str:
    return "\n".join(filter(None, texts))
