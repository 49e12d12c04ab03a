"""The two routes that SageMaker calls, as in vLLM."""

from aiohttp import web

from ..bodies import BodyReader, RawBody
from ..prepare.choices import PreparedRequest
from ..prepare.preparer import RequestPreparer
from ..transport import validation
from ..transport.http_server import HttpCall, Route
from . import admin, openai_chat, openai_completions
from .openai_common import ReplyOptions


async def invocations(call: HttpCall) -> web.StreamResponse:
    is_chat, prepared, options = await call.read(_read)
    answer = openai_chat.answer if is_chat else openai_completions.answer
    return await answer(call, prepared, options)


@BodyReader
def _read(raw: RawBody, preparer: RequestPreparer) -> tuple[bool, PreparedRequest, ReplyOptions]:
    fields = validation.decode(raw)
    if fields.get("messages") is not None:
        chat, raw.ignored = validation.parse(fields, openai_chat.ChatRequest)
        return True, *openai_chat.prepare(chat, raw, preparer)
    body, raw.ignored = validation.parse(fields, openai_completions.CompletionRequest)
    return False, *openai_completions.prepare(body, raw.request_id, preparer)


ROUTES = [
    Route("GET POST", "/ping", admin.health, "See whether some replica serves", keyless=True),
    Route("POST", "/invocations", invocations, "Answer a chat, or continue prompts"),
]
