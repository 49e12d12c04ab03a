"""/v1/responses, stateless: its request becomes a chat request, and the reply becomes items."""

import itertools
import time
from collections.abc import AsyncIterator
from typing import Any, Literal

import msgspec
from aiohttp import web
from msgspec import Struct

from ....protocol.errors import Failure, RequestError
from ....protocol.sequences import Delta
from ..engine.generation import Generation
from ..prepare.tools import Function, NamedTool, Tool
from ..service import Service
from ..transport.http_server import HttpCall, error_body, event
from . import fields
from .fields import CalledFunction, ChatMessage, ChatRequest, PastToolCall, TextPart
from .openai import tool_call_id

Json = dict[str, Any]

_STATEFUL = ("store", "background", "previous_response_id", "conversation", "prompt")
_UNBUILT = ("context_management", "max_tool_calls", "top_logprobs", "logprobs", "observers")
_ECHOED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "reasoning",
    "text",
    "tool_choice",
    "tools",
    "truncation",
)
_OUR_NAMES = {"messages": "input", "max_completion_tokens": "max_output_tokens"}


class Part(Struct, kw_only=True):
    type: Literal["input_text", "output_text", "reasoning_text", "text"]
    text: str
    annotations: Any = None


class Item(Struct, kw_only=True):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    id: str | None = None
    status: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str = "{}"
    output: str | list[Part] | None = None


class FlatTool(Struct, kw_only=True):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class TextFormat(Struct, kw_only=True, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    schema: Json | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class Text(Struct, kw_only=True):
    format: TextFormat = msgspec.field(default_factory=lambda: TextFormat(type="text"))


class Reasoning(Struct, kw_only=True):
    effort: str | None = None


class ResponsesRequest(fields.SamplingFields, kw_only=True):
    input: str | list[Item]
    instructions: str | None = None
    max_output_tokens: fields.Count | None = None
    text: Text = msgspec.field(default_factory=Text)
    tools: list[FlatTool] = []
    tool_choice: Literal["none", "auto", "required"] | FlatTool = "auto"
    reasoning: Reasoning = msgspec.field(default_factory=Reasoning)
    metadata: dict[str, str] = {}
    include: list[Literal["reasoning.encrypted_content"]] = []  # nothing here is encrypted
    truncation: Literal["disabled"] = "disabled"
    # As in a chat request:
    model: str | None = None
    request_id: fields.RequestId | None = None
    stream: bool = False
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = {}
    priority: fields.Priority = 0
    cache_salt: fields.Salt = ""
    # Refused when set:
    store: Any = None
    background: Any = None
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    context_management: Any = None
    max_tool_calls: Any = None
    top_logprobs: Any = None
    logprobs: Any = None
    observers: Any = None


async def responses(call: HttpCall) -> web.StreamResponse:
    request = await call.read(ResponsesRequest)
    service = call.service
    chat = await service.off_loop(call.body_size, lambda: _as_chat(request))
    try:
        generation = await service.chat(chat, call.request_id)
    except RequestError as error:
        raise _in_our_names(error.failure) from None
    with generation:
        response = _ResponsesReply(service, request, generation)
        if request.stream:
            return await call.stream(response.stream(), response.failed)
        ((_, delta),) = await generation.results()
        response.add(delta)
        return call.json(response.body)


def _as_chat(request: ResponsesRequest) -> ChatRequest:
    for field in _STATEFUL:
        if getattr(request, field):
            raise RequestError(
                f"`{field}` is not supported: this server keeps nothing between fields. Send "
                "the whole conversation as `input`.",
                field,
            )
    for field in _UNBUILT:
        if getattr(request, field):
            raise RequestError(f"`{field}` is not supported on /v1/responses.", field)
    if request.n != 1:
        raise RequestError("`n` must be 1 on /v1/responses.", "n")
    choice = request.tool_choice
    translated = {
        "messages": _messages(request),
        "max_completion_tokens": request.max_output_tokens,
        "response_format": _response_format(request),
        "tools": [Tool(_function(tool)) for tool in request.tools],
        "tool_choice": choice if isinstance(choice, str) else NamedTool(_function(choice)),
        "reasoning_effort": request.reasoning.effort,
    }
    shared = set(ChatRequest.__struct_fields__) & set(request.__struct_fields__) - set(_UNBUILT)
    fields: Json = {name: getattr(request, name) for name in shared} | translated
    return ChatRequest(**fields)


def _function(tool: FlatTool) -> Function:
    return Function(tool.name, tool.description, tool.parameters, tool.strict)


def _response_format(request: ResponsesRequest) -> fields.ResponseFormat | None:
    given = request.text.format
    if (given.type == "json_schema") != (given.schema is not None):
        raise RequestError('`text.format.schema` goes with the type "json_schema".', "text.format")
    if given.type == "text":
        return request.response_format
    if request.response_format:
        raise RequestError("Give only one of `text.format` and `response_format`.", "text.format")
    named = None if given.schema is None else fields.NamedSchema(schema=given.schema)
    return fields.ResponseFormat(type=given.type, json_schema=named)


def _messages(request: ResponsesRequest) -> list[ChatMessage]:
    """An assistant's thinking, text and calls are separate items, and become one message."""
    if not request.input:
        raise RequestError("`input` must not be empty.", "input")
    given = request.input
    items = [Item(role="user", content=given)] if isinstance(given, str) else given
    messages = []
    if request.instructions:
        messages.append(ChatMessage(role="system", content=request.instructions))
    for i, item in enumerate(items):
        if item.type == "function_call_output":
            output = _needed(item, "output", i)
            call_id = _needed(item, "call_id", i)
            messages.append(ChatMessage(role="tool", content=_text(output), tool_call_id=call_id))
        elif item.type == "message" and _needed(item, "role", i) != "assistant":
            content = _text(_needed(item, "content", i))
            messages.append(ChatMessage(role=item.role or "user", content=content))
        else:
            if not messages or messages[-1].role != "assistant":
                messages.append(ChatMessage(role="assistant"))
            _add_to_turn(messages[-1], item, i)
    return messages


def _add_to_turn(turn: ChatMessage, item: Item, i: int) -> None:
    if item.type == "function_call":
        function = CalledFunction(name=_needed(item, "name", i), arguments=item.arguments)
        turn.tool_calls.append(PastToolCall(id=_needed(item, "call_id", i), function=function))
    elif item.type == "reasoning":
        turn.reasoning = _text(item.content or "")
    else:
        turn.content = turn.content if isinstance(turn.content, list) else []
        turn.content.append(TextPart(type="text", text=_text(_needed(item, "content", i))))


def _needed(item: Item, field: str, i: int) -> Any:
    if (value := getattr(item, field)) is None:
        raise RequestError(f"`input[{i}]` is a {item.type}, and needs `{field}`.", "input")
    return value


def _text(content: str | list[Part]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


def _in_our_names(failure: Failure) -> RequestError:
    message, param = failure.message, failure.param
    if param in _OUR_NAMES:
        message, param = message.replace(f"`{param}`", f"`{_OUR_NAMES[param]}`"), _OUR_NAMES[param]
    return RequestError(message, param, failure.status)


# For each type of output item: its id's prefix, and the name of its text in events and parts.
_ITEM_TYPES = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
}


class _ResponsesReply:
    """Builds the response object, and the events that tell of each step."""

    def __init__(self, service: Service, request: ResponsesRequest, generation: Generation) -> None:
        self._service, self._generation, self._streamed = service, generation, request.stream
        self._events: list[bytes] = []
        self._numbers = itertools.count()
        self._items: list[Json] = []
        self._open: Json = {}  # the last item, while it grows
        self._pieces: list[str] = []  # its text so far
        self._reasoning_tokens = 0
        sampling = generation.choices[0].sequence.sampling
        self.body: Json = {
            "id": f"resp_{generation.request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": service.model_name,
            "status": "in_progress",
            "output": self._items,
            "store": False,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            **dict.fromkeys(("error", "incomplete_details", "usage", "weight_version")),
            **{name: getattr(request, name) for name in _ECHOED},
        }

    async def stream(self) -> AsyncIterator[bytes]:
        self._emit("response.created", response=self.body)
        self._emit("response.in_progress", response=self.body)
        async for updates in self._generation.updates():
            for _, delta in updates:
                self.add(delta)
            if self._events:
                yield self._take_events()

    def failed(self, failure: Failure) -> bytes:
        problem = {"code": "server_error", "message": failure.message}
        self._emit("response.failed", response=self.body | {"status": "failed", "error": problem})
        self._emit("error", **problem, param=failure.param, **error_body(failure))
        return self._take_events()

    def add(self, delta: Delta) -> None:
        self.body["weight_version"] = self._generation.weight_version
        self._write("reasoning", delta.reasoning)
        for call in delta.tool_calls:
            if call.name is None:  # the open call goes on, before any text that follows it
                self._write("function_call", call.arguments)
        self._write("message", delta.text)
        for call in delta.tool_calls:
            if call.name is not None:
                identity = tool_call_id(self._generation.choices[0], call)
                self._begin("function_call", call_id=identity, name=call.name, arguments="")
                self._write("function_call", call.arguments)
        if delta.finish:
            self._finish(delta.finish.reason)

    def _begin(self, kind: str, **fields: Any) -> None:
        self._end("completed")
        identity = f"{_ITEM_TYPES[kind][0]}_{self._generation.request_id}_{len(self._items)}"
        if kind != "function_call":
            fields = {"role": "assistant"} if kind == "message" else {"summary": []}
            fields["content"] = []
        self._open = {"id": identity, "type": kind, "status": "in_progress", **fields}
        self._items.append(self._open)
        self._emit("response.output_item.added", output_index=len(self._items) - 1, item=self._open)
        if kind != "function_call":
            self._emit_in_item("content_part.added", part=self._part(""))

    def _write(self, kind: str, text: str) -> None:
        if text:
            if self._open.get("type") != kind:
                self._begin(kind)
            self._pieces.append(text)
            self._emit_in_item(f"{_ITEM_TYPES[kind][1]}.delta", delta=text)

    def _end(self, status: str) -> None:
        if not (item := self._open):
            return
        text, self._pieces = "".join(self._pieces), []
        done = f"{_ITEM_TYPES[item['type']][1]}.done"
        if item["type"] == "function_call":
            item["arguments"] = text
            self._emit_in_item(done, name=item["name"], arguments=text)
        else:
            item["content"] = [self._part(text)]
            self._emit_in_item(done, text=text)
            self._emit_in_item("content_part.done", part=self._part(text))
        if item["type"] == "reasoning":
            self._reasoning_tokens = len(self._service.encoder.encode(text, "reasoning"))
        item["status"] = status
        self._emit("response.output_item.done", output_index=len(self._items) - 1, item=item)

    def _finish(self, reason: str) -> None:
        status = "completed" if reason == "stop" else "incomplete"
        if not self._items:
            self._begin("message")
        self._end(status)
        generation = self._generation
        read, written = generation.prompt_tokens, generation.completion_tokens
        cached = {"cached_tokens": generation.cached_tokens, "cache_write_tokens": 0}
        self.body["status"] = "cancelled" if reason == "abort" else status
        if reason == "length":
            self.body["incomplete_details"] = {"reason": "max_output_tokens"}
        self.body["usage"] = {
            "input_tokens": read,
            "input_tokens_details": cached,
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": min(self._reasoning_tokens, written)},
            "total_tokens": read + written,
        }
        self._emit(f"response.{status}", response=self.body)

    def _part(self, text: str) -> Json:
        kind = self._open["type"]
        part: Json = {"type": _ITEM_TYPES[kind][1], "text": text}
        return part | {"annotations": []} if kind == "message" else part

    def _emit_in_item(self, name: str, /, **fields: Any) -> None:
        if self._open["type"] != "function_call":
            fields["content_index"] = 0
        if name.startswith("output_text"):
            fields["logprobs"] = []
        place = {"item_id": self._open["id"], "output_index": len(self._items) - 1}
        self._emit(f"response.{name}", **place, **fields)

    def _emit(self, name: str, /, **fields: Any) -> None:
        if self._streamed:
            data = event({"type": name, "sequence_number": next(self._numbers), **fields})
            self._events.append(b"event: %b\n%b" % (name.encode(), data))

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)
