"""Builds the response object from deltas. In a stream, each change also emits an event."""

import itertools
import time
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct

from .....protocol.errors import Failure
from .....protocol.sequences import Delta, Segment
from ...engine.generation import Generation
from ...service import Service
from ...transport import json_reply
from ...transport.errors import error_body
from ...transport.json_reply import Encoded
from ..blocks import BlockWriter, Json, arguments_object
from ..replies import stop_reason, tool_call_id
from .custom_input import InputDecoder
from .tools import ToolOrigin

# For each type of output item: its id's prefix, and the name of its text in events and parts.
_ITEM_TYPES = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input"),
    "tool_search_call": ("tsc", ""),
}
_split_array = msgspec.json.Decoder(list[msgspec.Raw]).decode


class ResponseOptions(Struct):
    """What the reply needs to know of the body."""

    stream: bool
    echoed: dict[str, bytes]  # the fields that a response repeats, as JSON since they may be large
    origins: dict[str, ToolOrigin]
    context: bytes | None  # with `store`: all the input items so far, as a JSON array


def _problem(failure: Failure) -> Json:
    code = "context_length_exceeded" if failure.too_long else "server_error"
    return {"code": code, "message": failure.message}


def early_failure_events(failure: Failure, response_id: str) -> Iterable[bytes]:
    """Return the whole stream of a request that was refused before it started."""
    response = {"id": response_id, "object": "response", "status": "failed", "output": []}
    event = {"type": "response.failed", "sequence_number": 0}
    event["response"] = response | {"error": _problem(failure)}
    return json_reply.pieces(event, b"event: response.failed\ndata: %b\n\n")


class ResponseWriter(BlockWriter):
    def __init__(
        self, service: Service, options: ResponseOptions, generation: Generation, response_id: str
    ) -> None:
        super().__init__(generation, options.stream)
        self.with_logprobs = self.choice.sequence.text.locates_text
        self._model, self._origins = service.model, options.origins
        self._numbers = itertools.count()
        self._items: list[Json] = []
        self._input, self._input_pieces = InputDecoder(), list[str]()  # of the open custom call
        self._logprobs: list[bytes] = []  # the JSON of each token so far
        self._placed = 0  # the tokens before this one are in some message, or in none
        self._message_logprobs: list[bytes] = []  # of the open message, in runs
        sampling = self.choice.sequence.sampling
        self.response: Json = {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": service.name_of(generation),
            "status": "in_progress",
            "output": self._items,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            **dict.fromkeys(("error", "incomplete_details", "usage", "weight_version")),
            "stop_reason": None,
            **{name: Encoded([text]) for name, text in options.echoed.items()},
        }

    def emit(self, name: str, /, **fields: Any) -> None:
        super().emit(name, sequence_number=next(self._numbers), **fields)

    def emit_status(self, name: str) -> None:
        self.emit(f"response.{name}", response=self.response)

    def failure_events(self, failure: Failure) -> Iterable[bytes]:
        problem = _problem(failure)
        self.response |= {"status": "failed", "error": problem}
        self.emit_status("failed")
        self.emit("error", **problem, param=failure.param, **error_body(failure))
        return self.take_events()

    def add(self, delta: Delta) -> None:
        """After the last delta, the response is whole, and only its last event is still to come."""
        self.response["weight_version"] = self.generation.weight_version
        if self.generation.mixes_versions:
            self.response["weight_versions"] = self.generation.choices[0].weight_versions
        if self.with_logprobs:
            self._keep_logprobs(delta)
        self.add_segments(delta)
        if delta.finish:
            self._finish(delta, delta.finish.reason)

    def output_as_input(self) -> bytes:
        """Return the output items as a JSON array, without what a next turn has no use for."""

        def bare(item: Json) -> Json:
            if "content" not in item:
                return item
            parts = [{"type": part["type"], "text": part["text"]} for part in item["content"]]
            return item | {"content": parts}

        return msgspec.json.encode(list(map(bare, self._items)))

    def start_block(self, first: Segment) -> None:
        item: Json = {"type": "message", "role": "assistant", "content": []}
        if first.kind == "reasoning":
            item = {"type": "reasoning", "summary": [], "content": []}
        elif first.name is not None:
            item = self._call_item(first.name) | {"call_id": tool_call_id(self.choice, first)}
        index = len(self._items)
        item["id"] = f"{_ITEM_TYPES[item['type']][0]}_{self.generation.nonce}_{index}"
        item["status"] = "in_progress"
        self._items.append(item)
        self._message_logprobs = []
        self.emit("response.output_item.added", output_index=index, item=item)
        if "content" in item:
            self._emit_in_item("content_part.added", part=self._part(""))

    def _call_item(self, function: str) -> Json:
        origin = self._origins.get(function) or ToolOrigin("function", function)
        if origin.kind == "tool_search":
            return {"type": "tool_search_call", "execution": "client", "arguments": {}}
        named = {"name": origin.name} | (
            {"namespace": origin.namespace} if origin.namespace else {}
        )
        if origin.kind == "function":
            return {"type": "function_call", **named, "arguments": ""}
        self._input, self._input_pieces = InputDecoder(), []
        return {"type": "custom_tool_call", **named, "input": ""}

    def write(self, segment: Segment) -> None:
        kind, text, extra = self._items[-1]["type"], segment.text, {}
        if kind == "message":
            extra["logprobs"] = Encoded(self._place_logprobs(segment), array=True)
        elif kind == "custom_tool_call":
            self._input_pieces.append(text := self._input.feed(text))
        if text and kind != "tool_search_call":  # its arguments are an object, and don't stream
            self._emit_in_item(f"{_ITEM_TYPES[kind][1]}.delta", delta=text, **extra)

    def end_block(self, text: str, whole: bool) -> None:
        item = self._items[-1]
        done = f"{_ITEM_TYPES[item['type']][1]}.done"
        match item["type"]:
            case "tool_search_call":
                item["arguments"] = arguments_object(text)
            case "function_call":
                item["arguments"] = text
                self._emit_in_item(done, name=item["name"], arguments=text)
            case "custom_tool_call":
                item["input"] = "".join(self._input_pieces)
                self._emit_in_item(done, input=item["input"])
            case kind:
                item["content"] = [part := self._part(text)]
                extra = {"logprobs": part.get("logprobs", [])} if kind == "message" else {}
                self._emit_in_item(done, text=text, **extra)
                self._emit_in_item("content_part.done", part=part)
        item["status"] = "completed" if whole else "incomplete"
        self.emit("response.output_item.done", output_index=len(self._items) - 1, item=item)

    def _keep_logprobs(self, delta: Delta) -> None:
        for part in delta.logprobs.get("content", ()):
            self._logprobs += map(bytes, _split_array(b"[%b]" % part))
        stop_id = delta.finish and isinstance(delta.finish.matched, int)
        if stop_id and not self.choice.sequence.text.include_stop:  # it has no text
            del self._logprobs[-1:]

    def _place_logprobs(self, segment: Segment) -> list[bytes]:
        """Add a text's logprobs to the open message, and return them as at most one run."""
        first, end = segment.tokens or (0, len(self._logprobs))  # without a parser, all is text
        entries, self._placed = self._logprobs[max(first, self._placed) : end], end
        runs = [b",".join(entries)] if entries else []
        self._message_logprobs += runs
        return runs

    def _finish(self, delta: Delta, reason: str) -> None:
        if not self._items:
            self.open(Segment("text", ""))
        self.close(whole=reason == "stop")
        generation = self.generation
        inputs, outputs = generation.prompt_tokens, generation.completion_tokens
        cached = {"cached_tokens": generation.cached_tokens, "cache_write_tokens": 0}
        self.response |= {
            "status": {"stop": "completed", "abort": "cancelled"}.get(reason, "incomplete"),
            "stop_reason": stop_reason(delta, self._model),
            "incomplete_details": {"reason": "max_output_tokens"} if reason == "length" else None,
            "usage": {
                "input_tokens": inputs,
                "input_tokens_details": cached,
                "output_tokens": outputs,
                "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
                "total_tokens": inputs + outputs,
            },
        }

    def _part(self, text: str) -> Json:
        kind = self._items[-1]["type"]
        part: Json = {"type": _ITEM_TYPES[kind][1], "text": text}
        if kind == "message":
            part["annotations"] = []
            if self.with_logprobs:
                part["logprobs"] = Encoded(self._message_logprobs, array=True)
        return part

    def _emit_in_item(self, name: str, /, **fields: Any) -> None:
        item = self._items[-1]
        if "content" in item:
            fields["content_index"] = 0
        position = {"item_id": item["id"], "output_index": len(self._items) - 1}
        self.emit(f"response.{name}", **position, **fields)
