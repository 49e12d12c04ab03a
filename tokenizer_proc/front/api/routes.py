"""The table of all HTTP routes. A new dialect adds its `ROUTES` here."""

import functools

import msgspec
from aiohttp import web

from ..transport.http_server import HttpCall, Route
from . import (
    adapters,
    admin,
    embeddings,
    grammars,
    models,
    openai_chat,
    openai_completions,
    openapi,
    pauses,
    peer_info,
    sagemaker,
    scores,
    sglang,
    tokenization,
    transfers,
    vllm_tokens,
)
from .anthropic import routes as anthropic
from .responses import routes as responses


async def describe_api(call: HttpCall) -> web.Response:
    return call.reply(_openapi_json(call.service.keys.required), "application/json")


@functools.cache
def _openapi_json(key_required: bool) -> bytes:
    return msgspec.json.encode(openapi.document(ROUTES, key_required))


ROUTES: list[Route] = [
    *openai_completions.ROUTES,
    *openai_chat.ROUTES,
    *responses.ROUTES,
    *anthropic.ROUTES,
    *sglang.ROUTES,
    *vllm_tokens.ROUTES,
    *embeddings.ROUTES,
    *scores.ROUTES,
    *sagemaker.ROUTES,
    *models.ROUTES,
    *tokenization.ROUTES,
    *grammars.ROUTES,
    *admin.ROUTES,
    *adapters.ROUTES,
    *pauses.ROUTES,
    *transfers.ROUTES,
    *peer_info.ROUTES,
    Route("GET", "/openapi.json", describe_api, "Get this document"),
]
