"""OpenAI's /v1/chat/completions, with vLLM's extensions."""

from typing import Annotated, Any, Literal

from aiohttp import web
from msgspec import Meta, Struct

from ....protocol.errors import RequestError
from ....protocol.sequences import Delta, Segment
from ..bodies import BodyReader, RawBody
from ..engine.generation import Choice
from ..prepare.choices import PreparedRequest
from ..prepare.preparer import RequestPreparer
from ..request import (
    Conversation,
    ConversationMessage,
    ConversationToolCall,
    FieldNames,
    Function,
    GenerationRequest,
    ImagePart,
    NamedTool,
    Tool,
)
from ..transport import validation
from ..transport.http_server import HttpCall, Route
from ..transport.validation import generation_options
from .constraints import JsonOrText, validates
from .fields import Count
from .images import ImageData, image_part
from .openai_common import (
    Json,
    OpenAIReply,
    OpenAIRequest,
    ReplyOptions,
    check_stream_options,
    logprob_request,
    reply_options,
    shared_request,
)
from .replies import logprob_column, tool_call_id

MAX_ECHOED_CHARS = 2**24  # over all choices

_FIELD_NAMES = FieldNames(input="messages")


class ContentPart(Struct, kw_only=True):
    type: str
    image_url: ImageData | None = None
    image: ImageData | None = None  # with the type "image", as transformers writes it
    text: str | None = None
    refusal: str | None = None


class CalledFunction(Struct, kw_only=True):
    name: str
    arguments: JsonOrText = "{}"


class PastToolCall(Struct, kw_only=True):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Struct, kw_only=True):
    role: Annotated[str, Meta(pattern=r"^[\w.-]+$(?!\n)", max_length=64)]
    content: str | list[ContentPart] | None = None
    refusal: str | None = None
    name: str | None = None
    tool_calls: list[PastToolCall] = []
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class ChosenFunction(Struct, tag="function", kw_only=True):
    function: Function


class AllowedFunctions(Struct, kw_only=True):
    mode: Literal["auto", "required"] = "auto"
    tools: list[ChosenFunction]


class AllowedChoice(Struct, tag="allowed_tools", kw_only=True):
    allowed_tools: AllowedFunctions


@generation_options
class ChatRequest(OpenAIRequest, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=65536)]
    tools: list[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | ChosenFunction | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    documents: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None  # by default, unless `continue_final_message`
    continue_final_message: bool = False
    add_special_tokens: bool = False
    reasoning_effort: str | None = None
    include_reasoning: bool = True
    echo: bool = False  # the reply starts with the last message, if that is the assistant's
    logprobs: bool = False
    top_logprobs: Count | None = None


async def chat_completions(call: HttpCall) -> web.StreamResponse:
    return await answer(call, *await call.read(_read))


async def answer(
    call: HttpCall, prepared: PreparedRequest, options: ReplyOptions
) -> web.StreamResponse:
    with await call.service.start(prepared) as generation:
        return await _ChatReply(call.service, options, generation).send(call)


@BodyReader
def _read(raw: RawBody, preparer: RequestPreparer) -> tuple[PreparedRequest, ReplyOptions]:
    return prepare(validation.read(raw, ChatRequest), raw, preparer)


def prepare(
    body: ChatRequest, raw: RawBody, preparer: RequestPreparer
) -> tuple[PreparedRequest, ReplyOptions]:
    check_stream_options(body)
    preparer.check_model(body.model)
    request = to_request(body, raw.request_id)
    raw.ignored += preparer.ignored_fields(request.input)
    return preparer.prepare([request]), chat_reply_options(body)


def chat_reply_options(body: ChatRequest) -> ReplyOptions:
    options = reply_options(body, body.include_reasoning)
    if body.echo and body.messages[-1].role == "assistant":
        options.echoed = "\n".join(map(str, to_message(body.messages[-1]).parts))
        if len(options.echoed) * body.n > MAX_ECHOED_CHARS:
            raise RequestError(f"`echo` may repeat {MAX_ECHOED_CHARS} characters in all.", "echo")
    return options


def to_request(body: ChatRequest, request_id: str) -> GenerationRequest:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    logprobs = logprob_request(body, "chat", (body.top_logprobs or 0) if body.logprobs else None)
    request = shared_request(body, request_id, to_conversation(body), logprobs, _FIELD_NAMES)
    request.add_special_tokens = body.add_special_tokens
    return request


def to_conversation(body: ChatRequest) -> Conversation:
    continued = body.continue_final_message
    if body.add_generation_prompt and continued:
        raise RequestError(
            "`continue_final_message` and `add_generation_prompt` exclude each other.",
            "continue_final_message",
        )
    given, allowed = body.tool_choice, None
    if isinstance(given, AllowedChoice):
        allowed = [tool.function.name for tool in given.allowed_tools.tools]
        given = given.allowed_tools.mode
    return Conversation(
        messages=list(map(to_message, body.messages)),
        tools=body.tools,
        tool_choice=NamedTool(given.function) if isinstance(given, ChosenFunction) else given,
        allowed_tools=allowed,
        parallel_tool_calls=body.parallel_tool_calls,
        validate_arguments=validates(body),
        documents=body.documents,
        reasoning_effort=body.reasoning_effort,
        chat_template_kwargs=body.chat_template_kwargs,
        add_generation_prompt=body.add_generation_prompt is not False and not continued,
        continue_final_message=continued,
    )


def to_message(message: ChatMessage) -> ConversationMessage:
    content = message.refusal if message.content is None else message.content
    if content is None and message.role != "assistant":
        raise RequestError(f"A {message.role} message needs `content`.", "messages")
    return ConversationMessage(
        message.role,
        [content] if isinstance(content, str) else list(map(_to_part, content or ())),
        name=message.name,
        reasoning=message.reasoning or message.reasoning_content,
        tool_calls=list(map(_to_tool_call, message.tool_calls)),
        tool_call_id=message.tool_call_id,
    )


def _to_tool_call(call: PastToolCall) -> ConversationToolCall:
    return ConversationToolCall(call.id, call.function.name, call.function.arguments)


def _to_part(part: ContentPart) -> str | ImagePart:
    if part.type in ("image_url", "image", "input_image"):
        return image_part(part.image_url or part.image, part.type, "messages")
    if media := next((each for each in ("video", "audio") if each in part.type), None):
        raise RequestError(f"Stretto reads no {media}: got a part {part.type[:64]!r}.", "messages")
    if part.type == "refusal" and part.refusal is not None:
        return part.refusal
    if part.type != "text" or part.text is None:
        raise RequestError(
            f'Content parts must be {{"type": "text", "text": ...}} or of the type "image_url"; '
            f"got type {part.type[:64]!r}.",
            "messages",
        )
    return part.text


class _ChatReply(OpenAIReply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _opened = False  # the stream's first chunk has been made

    def whole(self, results: list[tuple[Choice, Delta]]) -> Json:
        entries = (self._whole_choice(choice, delta) for choice, delta in results)
        return {"choices": entries} | self.prompt_fields(*results[0], True)

    def usage(self) -> Json:
        details = {"reasoning_tokens": self.generation.reasoning_tokens}
        return super().usage() | {"completion_tokens_details": details}

    def _whole_choice(self, choice: Choice, delta: Delta) -> Json:
        text = self.options.echoed + delta.text
        message = {"role": "assistant", "content": text or (None if delta.tool_calls else "")}
        message |= self._reasoning_and_calls(choice, delta)
        return self._choice(choice, delta, "message", message)

    def chunks(self, choice: Choice, delta: Delta, first: bool) -> list[Json]:
        message = self._reasoning_and_calls(choice, delta) if delta.segments else {}
        if delta.text or not message:
            message["content"] = delta.text
        chunk: Json = {"choices": [self._choice(choice, delta, "delta", message)]}
        if choice.index == 0 and delta.logprobs:
            chunk |= self.prompt_fields(choice, delta, False)
        return [self._role_chunk(choice), chunk] if first else [chunk]

    def _role_chunk(self, choice: Choice) -> Json:
        """Open a choice. The chunk has no token yet, so its `usage` counts none."""
        opening = {"delta": {"role": "assistant", "content": self.options.echoed}, "logprobs": None}
        chunk: Json = {"choices": [self.entry(choice, Delta(0), opening)]}
        if not self._opened:
            self._opened = True
            chunk |= self.prompt_fields(choice, Delta(0), True)
        if self.usage_in_every_chunk:
            chunk["usage"] = self.usage() | {
                "completion_tokens": 0,
                "total_tokens": self.generation.prompt_tokens,
                "completion_tokens_details": {"reasoning_tokens": 0},
            }
        return chunk

    def _choice(self, choice: Choice, delta: Delta, key: str, message: Json) -> Json:
        with_logprobs = "chat" in choice.sequence.text.dialects
        logprobs = {"content": logprob_column(delta, "content")} if with_logprobs else None
        return self.entry(choice, delta, {key: message, "logprobs": logprobs})

    def _reasoning_and_calls(self, choice: Choice, delta: Delta) -> Json:
        fields: Json = {}
        if delta.reasoning and self.options.include_reasoning:
            fields["reasoning"] = fields["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            fields["tool_calls"] = [self._tool_call(choice, call) for call in delta.tool_calls]
        return fields

    def _tool_call(self, choice: Choice, call: Segment) -> Json:
        index = {"index": call.index} if self.options.stream else {}
        if call.name is None:  # send the id and name once: clients would concatenate repeats
            return {**index, "function": {"arguments": call.text}}
        function = {"name": call.name, "arguments": call.text}
        return {**index, "id": tool_call_id(choice, call), "type": "function", "function": function}


ROUTES = [Route("POST", "/v1/chat/completions", chat_completions, "Answer a chat", ChatRequest)]
