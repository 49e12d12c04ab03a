"""/v1/completions and /v1/chat/completions: a generation in OpenAI's shapes."""

import time
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web

from ....protocol.errors import RequestError
from ....protocol.sequences import Delta, ToolCallDelta
from ..engine.generation import Choice, Generation
from ..prepare.tools import call_id
from ..service import Service
from ..transport.http_server import DONE, HttpCall, event
from .fields import ChatRequest, CompletionRequest, OpenAIRequest, StreamOptions
from .logprobs import column

Json = dict[str, Any]

_COMPLETION_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


async def completions(call: HttpCall) -> web.StreamResponse:
    request = await call.read(CompletionRequest)
    _check_stream_options(request)
    with await call.service.complete(request, call.request_id) as generation:
        return await _Completion(call.service, request, generation).send(call)


async def chat_completions(call: HttpCall) -> web.StreamResponse:
    request = await call.read(ChatRequest)
    _check_stream_options(request)
    with await call.service.chat(request, call.request_id) as generation:
        return await _Chat(call.service, request, generation).send(call)


def _check_stream_options(request: OpenAIRequest) -> None:
    if request.stream_options not in (None, StreamOptions()) and not request.stream:
        raise RequestError("`stream_options` needs `stream` to be true.", "stream_options")


def usage(generation: Generation) -> Json:
    return {
        "prompt_tokens": generation.prompt_tokens,
        "completion_tokens": generation.completion_tokens,
        "total_tokens": generation.prompt_tokens + generation.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
    }


def tool_call_id(choice: Choice, call: ToolCallDelta) -> str:
    sequence = choice.sequence
    return call_id(sequence.request_id, choice.index, call.index, sequence.text.tool_format)


class _OpenAIReply:
    """What the two routes share."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, service: Service, request: OpenAIRequest, generation: Generation) -> None:
        self.service = service
        self.request = request
        self.generation = generation
        self.with_token_ids = request.return_token_ids or service.settings.skip_tokenizer_init
        self.head: Json = {
            "id": self.id_prefix + generation.request_id,
            "object": self.chunk_object if request.stream else self.whole_object,
            "created": int(time.time()),
            "model": service.model_name,
        }

    async def send(self, call: HttpCall) -> web.StreamResponse:
        if self.request.stream:
            return await call.stream(self._events())
        body = self.whole(await self.generation.results())
        tail = {"usage": usage(self.generation), "weight_version": self.generation.weight_version}
        return call.json(self.head | body | tail)

    def whole(self, results: list[tuple[Choice, Delta]]) -> Json:
        raise NotImplementedError

    def chunks(self, choice: Choice, delta: Delta, first: bool) -> list[Json]:
        raise NotImplementedError

    def entry(self, choice: Choice, delta: Delta, content: Json) -> Json:
        """An item of `choices`."""
        entry = {"index": choice.index, **content, "finish_reason": None}
        if delta.finish:
            entry["finish_reason"] = choice.finish_reason(delta)
            entry["stop_reason"] = self.service.stop_reason(delta.finish.matched)
        if self.with_token_ids:
            entry["token_ids"] = delta.token_ids
        if choice.sequence.observers:
            entry["observations"] = choice.observations(delta)
        return entry

    def prompt_fields(self, choice: Choice, delta: Delta, first: bool) -> Json:
        fields: Json = {}
        if first and self.request.return_token_ids:
            fields["prompt_token_ids"] = choice.sequence.prompt_ids.tolist()
        if "prompt_logprobs" in delta.logprobs:
            fields["prompt_logprobs"] = column(delta, "prompt_logprobs")
        return fields

    async def _events(self) -> AsyncIterator[bytes]:
        generation, head = self.generation, self.head
        options = self.request.stream_options or StreamOptions()
        opened: set[Choice] = set()
        async for updates in generation.updates():
            tail = {"usage": usage(generation)} if options.continuous_usage_stats else {}
            head["weight_version"] = generation.weight_version
            events = []
            for choice, delta in updates:
                for chunk in self.chunks(choice, delta, choice not in opened):
                    events.append(event({**head, **chunk, **tail}))
                opened.add(choice)
            if not generation.running and not generation.failure:
                if options.include_usage:
                    events.append(event(head | {"choices": [], "usage": usage(generation)}))
                events.append(DONE)
            yield b"".join(events)


class _Completion(_OpenAIReply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def whole(self, results: list[tuple[Choice, Delta]]) -> Json:
        return {"choices": [self._choice(choice, delta, True) for choice, delta in results]}

    def chunks(self, choice: Choice, delta: Delta, first: bool) -> list[Json]:
        return [{"choices": [self._choice(choice, delta, first)]}]

    def _choice(self, choice: Choice, delta: Delta, first: bool) -> Json:
        content: Json = {"text": delta.text, "logprobs": None}
        if "completions" in choice.sequence.text.dialects:
            content["logprobs"] = {name: column(delta, name) for name in _COMPLETION_COLUMNS}
        if first or delta.logprobs:
            content |= self.prompt_fields(choice, delta, first)
        return self.entry(choice, delta, content)


class _Chat(_OpenAIReply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    request: ChatRequest

    def whole(self, results: list[tuple[Choice, Delta]]) -> Json:
        entries = []
        for choice, delta in results:
            content = delta.text or (None if delta.tool_calls else "")
            message = {"role": "assistant", "content": content} | self._parsed(choice, delta)
            entries.append(self._choice(choice, delta, "message", message))
        return {"choices": entries} | self.prompt_fields(*results[0], True)

    def chunks(self, choice: Choice, delta: Delta, first: bool) -> list[Json]:
        message = self._parsed(choice, delta) if delta.reasoning or delta.tool_calls else {}
        if delta.text or not message:
            message["content"] = delta.text
        chunk: Json = {"choices": [self._choice(choice, delta, "delta", message)]}
        if choice.index == 0 and (first or delta.logprobs):
            chunk |= self.prompt_fields(choice, delta, first)
        if not first:
            return [chunk]
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        return [{"choices": [self.entry(choice, Delta(0), opening)]}, chunk]

    def _choice(self, choice: Choice, delta: Delta, key: str, message: Json) -> Json:
        scored = "chat" in choice.sequence.text.dialects
        logprobs = {"content": column(delta, "content")} if scored else None
        return self.entry(choice, delta, {key: message, "logprobs": logprobs})

    def _parsed(self, choice: Choice, delta: Delta) -> Json:
        fields: Json = {}
        if delta.reasoning and self.request.include_reasoning:
            fields["reasoning"] = fields["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            fields["tool_calls"] = [self._tool_call(choice, call) for call in delta.tool_calls]
        return fields

    def _tool_call(self, choice: Choice, call: ToolCallDelta) -> Json:
        place = {"index": call.index} if self.request.stream else {}
        if call.name is None:  # clients concatenate what is repeated
            return {**place, "function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return {**place, "id": tool_call_id(choice, call), "type": "function", "function": function}
