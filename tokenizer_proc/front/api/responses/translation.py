"""Translates a Responses body into the internal request."""

from .....protocol.errors import RequestError
from .....protocol.options import Constraint, LogprobOptions, TextOptions
from ...request import (
    Conversation,
    ConversationMessage,
    ConversationToolCall,
    FieldNames,
    GenerationRequest,
    ImagePart,
    LogprobRequest,
)
from ..blocks import merged, omitted
from ..constraints import ANY_OBJECT, constraint_of, validates
from ..fields import sampling_options
from ..images import image_part
from .body import (
    LOGPROBS,
    AdditionalToolsItem,
    CallItem,
    CustomCallItem,
    FunctionOutputItem,
    Item,
    MessageItem,
    Part,
    ReasoningItem,
    ResponsesRequest,
    SearchCallItem,
    SearchOutputItem,
)
from .tools import SEARCH, ToolTable, function_name

_UNSUPPORTED = (
    "background",
    "conversation",
    "prompt",
    "context_management",
    "max_tool_calls",
    "observers",
)
# No open model has a control for this, so it is asked in the instructions.
_VERBOSITY = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}


def input_items(body: ResponsesRequest) -> list[Item]:
    if not body.input and not body.previous_response_id:
        raise RequestError("`input` must not be empty.", "input")
    if isinstance(body.input, str):
        return [MessageItem(role="user", content=body.input)] if body.input else []
    return body.input


def to_request(
    body: ResponsesRequest,
    items: list[Item],
    tools: ToolTable,
    request_id: str,
    ignored: list[str],
    reads_images: bool,
) -> GenerationRequest:
    """`items` is the whole conversation. What is left out of it is added to `ignored`."""
    for field in _UNSUPPORTED:
        if getattr(body, field):
            raise RequestError(f"`{field}` is not supported on /v1/responses.", field)
    if body.n != 1:
        raise RequestError("`n` must be 1 on /v1/responses.", "n")
    history = _ItemReader(tools, body.instructions, reads_images)
    for item in items:
        history.add(item)
    if wish := _VERBOSITY.get(body.text.verbosity):
        history.add_instruction(wish)
    if not history.messages:
        raise RequestError("`input` has no message.", "input")
    conversation = Conversation(
        messages=merged(history.messages, ["assistant"]),
        adapt_roles=True,
        parallel_tool_calls=body.parallel_tool_calls,
        validate_arguments=validates(body),
        reasoning_effort=body.reasoning.effort,
        chat_template_kwargs=body.chat_template_kwargs,
    )
    tools.fill_in(conversation, body.tool_choice)
    ignored += sorted(history.ignored) + [f"tools.{SEARCH}"] * tools.has_hosted_search

    limit_field = "max_tokens" if body.max_output_tokens is None else "max_output_tokens"
    logprobs = _logprobs(body)
    return GenerationRequest(
        request_id=request_id,
        model=body.model,
        input=conversation,
        field_names=FieldNames(input="input", max_tokens=limit_field),
        truncate_messages=body.truncation == "auto",
        sampling=sampling_options(body, getattr(body, limit_field)),
        constraint=_constraint(body),
        stream=body.stream or logprobs.wanted,  # logprobs are sorted into items as they come
        logprobs=logprobs,
        priority=body.priority,
        cache_salt=body.cache_salt,
    )


def _logprobs(body: ResponsesRequest) -> LogprobRequest:
    if not (body.logprobs or body.top_logprobs or LOGPROBS in body.include):
        return LogprobRequest()
    rendering = TextOptions(dialects=("chat",), locates_text=True)
    return LogprobRequest(LogprobOptions(top=body.top_logprobs), rendering, body.logprobs_mode)


def _constraint(body: ResponsesRequest) -> Constraint | None:
    given = body.text.format
    if (given.type == "json_schema") != (given.schema is not None):
        raise RequestError('`text.format.schema` goes with the type "json_schema".', "text.format")
    if given.type == "text":
        return constraint_of(body)
    if body.response_format:
        raise RequestError("Give only one of `text.format` and `response_format`.", "text.format")
    schema = ANY_OBJECT if given.schema is None else given.schema
    return constraint_of(body, ("text.format", "json_schema", schema))


class _ItemReader:
    """Makes a message of each item."""

    def __init__(self, tools: ToolTable, instructions: str | None, reads_images: bool) -> None:
        self.messages = [ConversationMessage("system", [instructions])] if instructions else []
        self.ignored: set[str] = set()
        self._tools, self._reads_images = tools, reads_images

    def add(self, item: Item) -> None:
        match item:
            case MessageItem():
                self.messages.append(ConversationMessage(item.role, self._parts(item.content)))
            case ReasoningItem():
                if text := "\n".join(p for p in self._parts(item.content) if isinstance(p, str)):
                    self.messages.append(ConversationMessage("assistant", reasoning=text))
            case FunctionOutputItem():
                self._add_result(item.call_id, *self._parts(item.output, is_result=True))
            case AdditionalToolsItem() | SearchOutputItem(execution="server"):
                self._tools.load(item.tools)
            case SearchOutputItem():
                names = ", ".join(self._tools.load(item.tools))
                found = f"These tools are now available: {names}" if names else "No tool was found."
                self._add_result(item.call_id, found)
            case SearchCallItem(execution="server"):
                self.ignored.add("input.tool_search_call")
            case _:
                self.messages.append(ConversationMessage("assistant", tool_calls=[_call(item)]))

    def add_instruction(self, text: str) -> None:
        if not (self.messages and self.messages[0].role in ("system", "developer")):
            self.messages.insert(0, ConversationMessage("system"))
        self.messages[0].parts.append(text)

    def _add_result(self, call_id: str | None, *parts: str | ImagePart) -> None:
        self.messages.append(ConversationMessage("tool", [*parts], tool_call_id=call_id))

    def _parts(self, content: str | list[Part], is_result: bool = False) -> list[str | ImagePart]:
        if isinstance(content, str):
            return [content]
        return [self._part(part, is_result) for part in content] or [""]

    def _part(self, part: Part, is_result: bool) -> str | ImagePart:
        if part.type == "input_image" and self._reads_images and (part.image_url or not is_result):
            return image_part(part.image_url, part.type, "input")
        if part.type in ("input_image", "input_file", "input_audio", "input_video"):
            if not is_result:
                raise RequestError(f"This model reads no {part.type}.", "input")
            self.ignored.add(f"input.output.{part.type}")
            return omitted(part.type.removeprefix("input_"), self._reads_images)
        field = "refusal" if part.type == "refusal" else "text"
        if (text := getattr(part, field)) is None:
            raise RequestError(f"A part of the type {part.type} needs `{field}`.", "input")
        return str(text)


def _call(item: CallItem) -> ConversationToolCall:
    if isinstance(item, SearchCallItem):
        return ConversationToolCall(item.call_id, SEARCH, item.arguments)
    arguments = {"input": item.input} if isinstance(item, CustomCallItem) else item.arguments
    return ConversationToolCall(item.call_id, function_name(item.name, item.namespace), arguments)
