"""/v1/responses: creating a response, and fetching, deleting or continuing a stored one."""

import codecs
import secrets
from collections.abc import AsyncIterator, Iterable

import msgspec
from aiohttp import web

from .....protocol.errors import Failure, RequestError
from .....protocol.sdk import MAX_BODY_BYTES
from ...bodies import BodyReader, RawBody
from ...prepare.choices import PreparedRequest
from ...prepare.preparer import RequestPreparer
from ...transport import json_body, json_reply, validation
from ...transport.errors import record_refusal
from ...transport.http_server import HttpCall, Route
from .body import TOLERANCE, Item, ResponsesRequest
from .reply import ResponseOptions, ResponseWriter, early_failure_events
from .tools import ToolTable
from .translation import input_items, to_request

_ECHOED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "store",
    "text",
    "tool_choice",
    "tools",
    "top_logprobs",
    "truncation",
)

# The failure is that of a stream whose prompt is too long. All others are raised.
_Prepared = tuple[PreparedRequest, ResponseOptions] | Failure


async def create(call: HttpCall) -> web.StreamResponse:
    if isinstance(outcome := await _prepare(call), Failure):
        return _refuse_long_stream(call, outcome)
    prepared, options = outcome
    # A caller chooses the request id, so it must not be what gives access to a stored response.
    response_id = f"resp_{secrets.token_hex(24) if options.context else call.request_id}"
    with await call.service.start(prepared) as generation:
        call.unenforced = generation.unenforced
        writer = ResponseWriter(call.service, options, generation, response_id)
        if options.stream:
            return await call.stream(_events(call, writer, options), writer.failure_events)
        async for updates in generation.updates(kept=True):
            for _, delta in updates:
                writer.add(delta)
        await _store(call, writer, options)
        return await call.send_json(writer.response)


async def _prepare(call: HttpCall) -> _Prepared:
    """A body that continues a response is read twice: to learn the id, and with the history."""
    data = await call.receive()
    outcome = await call.read(_read, data)
    if isinstance(outcome, str):
        history = await call.service.response_store.context(outcome)
        if history is None:
            raise RequestError(
                f"Invalid `previous_response_id`. {_not_stored(outcome)}", "previous_response_id"
            )
        if len(history) + len(data) > MAX_BODY_BYTES:
            message = f"The body and its stored history are over {MAX_BODY_BYTES} bytes."
            raise RequestError(message, "previous_response_id", 413)
        both = b'{"history":%b,"body":%b}' % (history, data.removeprefix(codecs.BOM_UTF8))
        outcome = await call.read(_read_with_history, both)
    if not isinstance(outcome, Failure) and (context := outcome[1].context):
        call.service.response_store.check_size(len(context))
    return outcome


@BodyReader
def _read(raw: RawBody, preparer: RequestPreparer) -> _Prepared | str:
    body = validation.read(raw, ResponsesRequest, TOLERANCE)
    return body.previous_response_id or _translate(body, [], raw, preparer)


@BodyReader
def _read_with_history(raw: RawBody, preparer: RequestPreparer) -> _Prepared:
    both = json_body.decode(raw.data)
    body, raw.ignored = validation.parse(both["body"], ResponsesRequest, TOLERANCE)
    return _translate(body, msgspec.convert(both["history"], list[Item]), raw, preparer)


def _translate(
    body: ResponsesRequest, history: list[Item], raw: RawBody, preparer: RequestPreparer
) -> _Prepared:
    preparer.check_model(body.model)
    items, tools = history + input_items(body), ToolTable(body.tools)
    try:
        request = to_request(body, items, tools, raw.request_id, raw.ignored, preparer.reads_images)
        raw.ignored += preparer.ignored_fields(request.input)
        prepared = preparer.prepare([request])
    except RequestError as error:
        if body.stream and error.failure.too_long:
            return error.failure
        raise
    echoed = {name: msgspec.json.encode(getattr(body, name)) for name in _ECHOED}
    context = msgspec.json.encode(items) if body.store else None
    return prepared, ResponseOptions(body.stream, echoed, tools.origins, context)


async def _events(
    call: HttpCall, writer: ResponseWriter, options: ResponseOptions
) -> AsyncIterator[Iterable[bytes]]:
    writer.emit_status("created")
    writer.emit_status("in_progress")
    async for updates in writer.generation.updates(kept=writer.with_logprobs):
        for _, delta in updates:
            writer.add(delta)
        if writer.generation.running and (events := writer.take_events()):
            yield events
    await _store(call, writer, options)  # a client may continue as soon as it has the last event
    writer.emit_status("completed" if writer.response["status"] == "completed" else "incomplete")
    yield writer.take_events()


async def _store(call: HttpCall, writer: ResponseWriter, options: ResponseOptions) -> None:
    """Each response holds its whole conversation, so it outlives those that it continues."""
    if options.context:
        comma = b"," if options.context != b"[]" else b""
        context = [options.context[:-1], comma, writer.output_as_input()[1:]]
        response = list(json_reply.pieces(writer.response))
        await call.service.response_store.put(writer.response["id"], context, response)


def _refuse_long_stream(call: HttpCall, failure: Failure) -> web.Response:
    """Codex recognises a full context only by an event. Other clients get the HTTP error."""
    if not ("originator" in call.request.headers or "client_metadata" in call.ignored):
        raise RequestError.of(failure)
    record_refusal(call.service.engine, call.request_id, failure)
    events = early_failure_events(failure, f"resp_{call.request_id}")
    return call.reply(b"".join(events), "text/event-stream")


async def retrieve(call: HttpCall) -> web.StreamResponse:
    if call.request.query.get("stream", "false").lower() != "false":
        raise RequestError("A stored response can't be streamed again.", "stream")
    response_id = call.request.match_info["id"]
    if (response := await call.service.response_store.response(response_id)) is None:
        raise RequestError(_not_stored(response_id), "id", 404)
    return await call.send_json(json_reply.Encoded([response]))


async def delete(call: HttpCall) -> web.Response:
    response_id = call.request.match_info["id"]
    if not await call.service.response_store.delete(response_id):
        raise RequestError(_not_stored(response_id), "id", 404)
    return call.json({"id": response_id, "object": "response", "deleted": True})


def _not_stored(response_id: str) -> str:
    return (
        f"No response {response_id[:128]!r} is stored. A response is kept only if its request has "
        "`store: true`, and until it is deleted, expires or makes room for newer ones."
    )


ROUTES = [
    Route("POST", "/v1/responses", create, "Respond", ResponsesRequest),
    Route("GET", "/v1/responses/{id}", retrieve, "Fetch a stored response"),
    Route("DELETE", "/v1/responses/{id}", delete, "Delete a stored response"),
]
