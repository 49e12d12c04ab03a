"""Writes a generation as one message, or as its events, and failures as Anthropic's errors."""

import time
from collections.abc import AsyncIterator, Iterable

from .....protocol.errors import Failure, RequestError
from .....protocol.sequences import Delta, Finish, Segment
from ...engine.generation import Generation
from ..blocks import BlockWriter, Json, arguments_object
from ..replies import BUDGET, tool_call_id

PING_SECONDS = 15  # Claude Code and proxies drop a stream that stays silent

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
# For each kind of segment: the type of its deltas, and the key of their text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "tool_call": ("input_json_delta", "partial_json"),
}


def error_body(failure: Failure) -> Json:
    kind = "invalid_request_error" if failure.status < 500 else "api_error"
    # Claude Code compacts its conversation when it reads these words.
    message = ("prompt is too long: " if failure.too_long else "") + failure.message
    error: Json = {"type": _ERROR_TYPES.get(failure.status, kind), "message": message}
    if failure.param == "thread" and failure.status == 404:
        error["details"] = {"error_code": "thread_not_found"}  # the SDK then sends its history
    return {"type": "error", "error": error}


class MessageWriter(BlockWriter):
    def __init__(self, generation: Generation, model: str, streamed: bool) -> None:
        super().__init__(generation, streamed)
        self._blocks: list[Json] = []
        self.message: Json = {
            "id": f"msg_{generation.nonce}",  # Claude Code joins messages that share an id
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
        }

    async def stream(self) -> AsyncIterator[Iterable[bytes]]:
        """The first events wait for a token, or for the first ping if that comes sooner."""
        written_at = None
        async for updates in self.generation.updates(idle_seconds=PING_SECONDS):
            if written_at is None:
                usage = self._usage() | {"output_tokens": 0, "output_tokens_details": None}
                self.emit("message_start", message=self.message | {"usage": usage})
            if not (updates and written_at and time.monotonic() - written_at < PING_SECONDS):
                self.emit("ping")
            for _, delta in updates:
                self.add(delta)
            if events := self.take_events():
                yield events
                written_at = time.monotonic()

    def failure_events(self, failure: Failure) -> Iterable[bytes]:
        self.emit("error", error=error_body(failure)["error"])
        return self.take_events()

    def add(self, delta: Delta) -> None:
        self.add_segments(delta)
        if delta.finish:
            self.close(whole=delta.finish.reason == "stop")
            ending, usage = self._ending(delta.finish), self._usage()
            self.message |= ending | {"usage": usage}
            self.message["weight_version"] = self.generation.weight_version
            if self.generation.mixes_versions:
                self.message["weight_versions"] = self.generation.choices[0].weight_versions
            self.emit("message_delta", delta=ending, usage=usage)
            self.emit("message_stop")

    def start_block(self, first: Segment) -> None:
        block: Json = {"type": "text", "text": ""}
        if first.kind == "reasoning":
            block = {"type": "thinking", "thinking": "", "signature": ""}
        elif first.kind == "tool_call":
            call_id = tool_call_id(self.choice, first)
            block = {"type": "tool_use", "id": call_id, "name": first.name, "input": {}}
        self._blocks.append(block)
        self._emit_in_block("start", content_block=block)

    def write(self, segment: Segment) -> None:
        kind, key = _DELTAS[segment.kind]
        self._emit_in_block("delta", delta={"type": kind, key: segment.text})

    def end_block(self, text: str, whole: bool) -> None:
        block = self._blocks[-1]
        if self.open_kind == "tool_call":
            block["input"] = None if self.streamed else arguments_object(text)
        elif self.open_kind == "reasoning":
            # The signature proves nothing, but clients send back only thinking that has one.
            signature = {"signature": self.generation.nonce}
            block |= {"thinking": text, **signature}
            self._emit_in_block("delta", delta={"type": "signature_delta", **signature})
        else:
            block["text"] = text
        self._emit_in_block("stop")

    def _emit_in_block(self, name: str, **fields: Json) -> None:
        self.emit(f"content_block_{name}", index=len(self._blocks) - 1, **fields)

    def _ending(self, finish: Finish) -> Json:
        if finish.reason == "abort":  # every stop reason of this API would say something else
            raise RequestError("The request was aborted.", status=499)
        reason, matched = "end_turn", None
        if finish.reason == "length":
            reason = "max_tokens"
        elif isinstance(finish.matched, str):
            reason, matched = "stop_sequence", finish.matched
        elif self.choice.calls_tools:
            reason = "tool_use"
        # Clients' loops branch on `stop_reason`, so a steered end is marked beside it.
        steered = {"stretto_stop_reason": BUDGET} if finish.steered else {}
        return {"stop_reason": reason, "stop_sequence": matched, **steered}

    def _usage(self) -> Json:
        """In this API, `input_tokens` leaves out those that were read from the cache."""
        generation = self.generation
        return {
            "input_tokens": generation.prompt_tokens - generation.cached_tokens,
            "cache_read_input_tokens": generation.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": generation.completion_tokens,
            "output_tokens_details": {"thinking_tokens": generation.reasoning_tokens},
        }
