"""/v1/messages and /v1/messages/count_tokens."""

from aiohttp import web

from ...bodies import BodyReader, RawBody
from ...prepare.choices import PreparedRequest
from ...prepare.preparer import RequestPreparer
from ...transport import validation
from ...transport.http_server import HttpCall, Route
from ..tokenization import encode_chat
from .body import TOLERANCE, MessagesRequest
from .reply import MessageWriter, error_body
from .translation import to_request


async def messages(call: HttpCall) -> web.StreamResponse:
    prepared, streamed = await call.read(_read)
    with await call.service.start(prepared) as generation:
        call.unenforced = generation.unenforced
        writer = MessageWriter(generation, call.service.name_of(generation), streamed)
        if streamed:
            return await call.stream(writer.stream(), writer.failure_events)
        ((_, delta),) = await generation.results()
        writer.add(delta)
        return await call.send_json(writer.message)


@BodyReader
def _read(raw: RawBody, preparer: RequestPreparer) -> tuple[PreparedRequest, bool]:
    body = validation.read(raw, MessagesRequest, TOLERANCE)
    preparer.check_model(body.model)
    request = to_request(body, raw.request_id, preparer, raw.ignored)
    raw.ignored += preparer.ignored_fields(request.input)
    return preparer.prepare([request]), body.stream


async def count_tokens(call: HttpCall) -> web.Response:
    return call.json({"input_tokens": await call.read(_count)})


@BodyReader
def _count(raw: RawBody, preparer: RequestPreparer) -> int:
    """The prompt need not fit the context: a client counts to find out whether it does."""
    body = validation.read(raw, MessagesRequest, TOLERANCE)
    preparer.check_model(body.model)
    request = to_request(body, raw.request_id, preparer, raw.ignored)
    return len(encode_chat(request, preparer))


ROUTES = [
    Route("POST", path, handler, summary, MessagesRequest, error_body=error_body)
    for path, handler, summary in (
        ("/v1/messages", messages, "Answer as Anthropic's API does"),
        ("/v1/messages/count_tokens", count_tokens, "Count the tokens of such a request"),
    )
]
