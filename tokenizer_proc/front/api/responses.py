"""OpenAI's /v1/responses, without stored state: every request brings its whole conversation."""

import itertools
import time
from collections.abc import AsyncIterator, Iterable
from typing import Any, Literal

import msgspec
from aiohttp import web
from msgspec import Struct

from ....protocol.errors import Failure, RequestError
from ....protocol.options import Constraint
from ....protocol.sequences import Delta
from ..bodies import BodyReader, RawBody
from ..engine.generation import Generation
from ..prepare.choices import PreparedRequest
from ..prepare.preparer import RequestPreparer
from ..request import (
    Conversation,
    ConversationMessage,
    ConversationToolCall,
    FieldNames,
    Function,
    GenerationRequest,
    NamedTool,
    Tool,
)
from ..service import Service
from ..transport import json_reply, validation
from ..transport.errors import error_body
from ..transport.http_server import HttpCall, Route
from ..transport.json_reply import Encoded
from ..transport.validation import RequestId
from .constraints import ANY_OBJECT, constraint_of, validates
from .fields import Count, Priority, Salt, SamplingFields, sampling_options
from .replies import tool_call_id

Json = dict[str, Any]

_STATEFUL = ("store", "background", "previous_response_id", "conversation", "prompt")
_UNSUPPORTED = ("context_management", "max_tool_calls", "top_logprobs", "logprobs", "observers")
# The request fields that a response object repeats.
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


class ResponsesRequest(SamplingFields, kw_only=True):
    input: str | list[Item]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    text: Text = msgspec.field(default_factory=Text)
    tools: list[FlatTool] = []
    tool_choice: Literal["none", "auto", "required"] | FlatTool = "auto"
    reasoning: Reasoning = msgspec.field(default_factory=Reasoning)
    metadata: dict[str, str] = {}
    include: list[Literal["reasoning.encrypted_content"]] = []  # accepted; reasoning is plain text
    truncation: Literal["disabled"] = "disabled"
    # These mean the same as in a chat request.
    model: str | None = None
    request_id: RequestId | None = None
    stream: bool = False
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = {}
    priority: Priority = 0
    cache_salt: Salt = ""
    # These are refused unless they are empty or false.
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


class _ResponseOptions(Struct):
    stream: bool
    echoed: dict[str, bytes]  # as JSON, since they may be large


async def responses(call: HttpCall) -> web.StreamResponse:
    prepared, options = await call.read(_read)
    with await call.service.start(prepared) as generation:
        call.unenforced = generation.unenforced
        reply = _ResponsesReply(call.service, options, generation)
        if options.stream:
            return await call.stream(reply.stream(), reply.failure_events)
        ((_, delta),) = await generation.results()
        reply.add(delta)
        return await call.send_json(reply.response)


@BodyReader
def _read(raw: RawBody, preparer: RequestPreparer) -> tuple[PreparedRequest, _ResponseOptions]:
    body = validation.read(raw, ResponsesRequest)
    _refuse_unsupported(body)
    preparer.check_model(body.model)
    prepared = preparer.prepare([_to_request(body, raw.request_id)])
    echoed = {name: msgspec.json.encode(getattr(body, name)) for name in _ECHOED}
    return prepared, _ResponseOptions(body.stream, echoed)


def _refuse_unsupported(body: ResponsesRequest) -> None:
    for field in _STATEFUL:
        if getattr(body, field):
            raise RequestError(
                f"`{field}` is not supported: this server keeps nothing between requests. Send "
                "the whole conversation as `input`.",
                field,
            )
    for field in _UNSUPPORTED:
        if getattr(body, field):
            raise RequestError(f"`{field}` is not supported on /v1/responses.", field)
    if body.n != 1:
        raise RequestError("`n` must be 1 on /v1/responses.", "n")


def _to_request(body: ResponsesRequest, request_id: str) -> GenerationRequest:
    choice = body.tool_choice
    conversation = Conversation(
        messages=_messages(body),
        tools=[Tool(_function(tool)) for tool in body.tools],
        tool_choice=choice if isinstance(choice, str) else NamedTool(_function(choice)),
        parallel_tool_calls=body.parallel_tool_calls,
        validate_arguments=validates(body),
        reasoning_effort=body.reasoning.effort,
        chat_template_kwargs=body.chat_template_kwargs,
    )
    limit_field = "max_tokens" if body.max_output_tokens is None else "max_output_tokens"
    return GenerationRequest(
        request_id=request_id,
        input=conversation,
        field_names=FieldNames(input="input", max_tokens=limit_field),
        sampling=sampling_options(body, getattr(body, limit_field)),
        constraint=_constraint(body),
        stream=body.stream,
        priority=body.priority,
        cache_salt=body.cache_salt,
    )


def _function(tool: FlatTool) -> Function:
    return Function(tool.name, tool.description, tool.parameters, tool.strict)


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


def _messages(body: ResponsesRequest) -> list[ConversationMessage]:
    """Translate the input. An assistant's reasoning, text and calls merge into one message."""
    if not body.input:
        raise RequestError("`input` must not be empty.", "input")
    items = [Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    messages = [ConversationMessage("system", [body.instructions])] if body.instructions else []
    for i, item in enumerate(items):
        if item.type == "function_call_output":
            output, call_id = _text(_required(item, "output", i)), _required(item, "call_id", i)
            messages.append(ConversationMessage("tool", [output], tool_call_id=call_id))
        elif item.type == "message" and (role := _required(item, "role", i)) != "assistant":
            messages.append(ConversationMessage(role, [_text(_required(item, "content", i))]))
        else:
            if not messages or messages[-1].role != "assistant":
                messages.append(ConversationMessage("assistant"))
            _add_assistant_item(messages[-1], item, i)
    return messages


def _add_assistant_item(message: ConversationMessage, item: Item, i: int) -> None:
    if item.type == "function_call":
        name, call_id = _required(item, "name", i), _required(item, "call_id", i)
        message.tool_calls.append(ConversationToolCall(call_id, name, item.arguments))
    elif item.type == "reasoning":
        message.reasoning = _text(item.content or "")
    else:
        message.parts.append(_text(_required(item, "content", i)))


def _required(item: Item, field: str, i: int) -> Any:
    if (value := getattr(item, field)) is None:
        raise RequestError(f"`input[{i}]` is a {item.type}, and needs `{field}`.", "input")
    return value


def _text(content: str | list[Part]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


# For each type of output item: its id's prefix, and the name of its text in events and parts.
_ITEM_TYPES = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
}
_ITEM_OF_SEGMENT = {"reasoning": "reasoning", "text": "message", "tool_call": "function_call"}


class _ResponsesReply:
    """Builds the response object from deltas. In a stream, each change also emits an event."""

    def __init__(self, service: Service, options: _ResponseOptions, generation: Generation) -> None:
        self._generation, self._streamed = generation, options.stream
        self._events: list[bytes] = []
        self._numbers = itertools.count()
        self._items: list[Json] = []
        self._open: Json = {}  # the output item that is being written
        self._pieces: list[str] = []  # that item's text so far
        sampling = generation.choices[0].sequence.sampling
        self.response: Json = {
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
            **{name: Encoded([text]) for name, text in options.echoed.items()},
        }

    async def stream(self) -> AsyncIterator[Iterable[bytes]]:
        self._emit("response.created", response=self.response)
        self._emit("response.in_progress", response=self.response)
        async for updates in self._generation.updates():
            for _, delta in updates:
                self.add(delta)
            if self._events:
                yield self._take_events()

    def failure_events(self, failure: Failure) -> Iterable[bytes]:
        problem = {"code": "server_error", "message": failure.message}
        self._emit(
            "response.failed", response=self.response | {"status": "failed", "error": problem}
        )
        self._emit("error", **problem, param=failure.param, **error_body(failure))
        return self._take_events()

    def add(self, delta: Delta) -> None:
        self.response["weight_version"] = self._generation.weight_version
        for segment in delta.ordered():
            if segment.name is not None:
                call_id = tool_call_id(self._generation.choices[0], segment)
                self._begin_item("function_call", call_id=call_id, name=segment.name, arguments="")
            self._write(_ITEM_OF_SEGMENT[segment.kind], segment.text)
        if delta.finish:
            self._finish(delta.finish.reason)

    def _begin_item(self, kind: str, **fields: Any) -> None:
        self._end_item("completed")
        item_id = f"{_ITEM_TYPES[kind][0]}_{self._generation.request_id}_{len(self._items)}"
        if kind != "function_call":
            fields = {"role": "assistant"} if kind == "message" else {"summary": []}
            fields["content"] = []
        self._open = {"id": item_id, "type": kind, "status": "in_progress", **fields}
        self._items.append(self._open)
        self._emit("response.output_item.added", output_index=len(self._items) - 1, item=self._open)
        if kind != "function_call":
            self._emit_in_item("content_part.added", part=self._part(""))

    def _write(self, kind: str, text: str) -> None:
        if text:
            if self._open.get("type") != kind:
                self._begin_item(kind)
            self._pieces.append(text)
            self._emit_in_item(f"{_ITEM_TYPES[kind][1]}.delta", delta=text)

    def _end_item(self, status: str) -> None:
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
        item["status"] = status
        self._emit("response.output_item.done", output_index=len(self._items) - 1, item=item)

    def _finish(self, reason: str) -> None:
        status = "completed" if reason == "stop" else "incomplete"
        if not self._items:
            self._begin_item("message")
        self._end_item(status)
        generation = self._generation
        inputs, outputs = generation.prompt_tokens, generation.completion_tokens
        cached = {"cached_tokens": generation.cached_tokens, "cache_write_tokens": 0}
        self.response["status"] = "cancelled" if reason == "abort" else status
        if reason == "length":
            self.response["incomplete_details"] = {"reason": "max_output_tokens"}
        self.response["usage"] = {
            "input_tokens": inputs,
            "input_tokens_details": cached,
            "output_tokens": outputs,
            "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
            "total_tokens": inputs + outputs,
        }
        self._emit(f"response.{status}", response=self.response)

    def _part(self, text: str) -> Json:
        kind = self._open["type"]
        part: Json = {"type": _ITEM_TYPES[kind][1], "text": text}
        return part | {"annotations": []} if kind == "message" else part

    def _emit_in_item(self, name: str, /, **fields: Any) -> None:
        if self._open["type"] != "function_call":
            fields["content_index"] = 0
        if name.startswith("output_text"):
            fields["logprobs"] = []
        position = {"item_id": self._open["id"], "output_index": len(self._items) - 1}
        self._emit(f"response.{name}", **position, **fields)

    def _emit(self, name: str, /, **fields: Any) -> None:
        if self._streamed:
            event = {"type": name, "sequence_number": next(self._numbers), **fields}
            self._events += json_reply.pieces(event, b"event: %b\ndata: %%b\n\n" % name.encode())

    def _take_events(self) -> list[bytes]:
        events, self._events = self._events, []
        return events


ROUTES = [Route("POST", "/v1/responses", responses, "Respond", ResponsesRequest)]
