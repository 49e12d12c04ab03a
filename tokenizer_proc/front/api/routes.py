"""The route table, and the routes that generate nothing."""

import functools
import time
from typing import Any

import msgspec
from aiohttp import web

from ....protocol import VERSION
from ....protocol.errors import RequestError
from ....protocol.grammars import CheckGrammar
from ....protocol.metrics import Scrape
from ....protocol.sdk import MAX_BODY_BYTES
from ....protocol.sequences import FlushCaches
from ..service import Service
from ..transport.http_server import HttpCall, Route, serve
from . import openai, openapi, responses, sglang
from .constraints import constraint_of
from .fields import (
    AbortRequest,
    ChatRequest,
    CompileRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerateRequest,
    TokenizeRequest,
    UpdateWeightsRequest,
)

MAX_TOKENIZED = 2**20

_STARTED = int(time.time())


async def health(call: HttpCall) -> web.Response:
    engine = call.service.engine
    return call.reply(status=200 if engine.schedulers and not engine.shutdown_failure else 503)


async def live(call: HttpCall) -> web.Response:
    return call.reply()


async def metrics(call: HttpCall) -> web.Response:
    scraped = await call.service.engine.ask_supervisor(Scrape)
    return call.reply(scraped.text, "text/plain; version=0.0.4; charset=utf-8")


async def version(call: HttpCall) -> web.Response:
    return call.json({"version": VERSION})


async def server_info(call: HttpCall) -> web.Response:
    return call.json(await call.service.server_info())


async def models(call: HttpCall) -> web.Response:
    return call.json({"object": "list", "data": [_model_card(call.service)]})


async def model(call: HttpCall) -> web.Response:
    call.service.check_model(call.request.match_info["id"])
    return call.json(_model_card(call.service))


def _model_card(service: Service) -> dict[str, Any]:
    return {
        "id": service.model_name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "stretto",
        "root": service.settings.model,
        "max_model_len": service.context,
    }


async def tokenize(call: HttpCall) -> web.Response:
    request = await call.read(TokenizeRequest)
    service, encoder = call.service, call.service.encoder
    service.check_model(request.model)
    if (request.prompt is None) != bool(request.messages):
        raise RequestError("Give exactly one of `prompt` and `messages`.", "prompt")

    def work() -> dict[str, Any]:
        text, special = request.prompt, request.add_special_tokens
        if text is None:
            text, special = encoder.render_chat(request, constraint_of(request))[0], bool(special)
        tokens = encoder.encode_up_to(MAX_TOKENIZED, text, "prompt", special is not False)
        if len(tokens) > MAX_TOKENIZED:
            raise RequestError(f"The text has more than {MAX_TOKENIZED} tokens.", "prompt")
        spell = encoder.tokenizer("prompt").id_to_token
        return {
            "count": len(tokens),
            "max_model_len": service.context,
            "tokens": tokens,
            "token_strs": list(map(spell, tokens)) if request.return_token_strs else None,
        }

    return call.json(await service.off_loop(call.body_size, work))


async def detokenize(call: HttpCall) -> web.Response:
    request = await call.read(DetokenizeRequest)
    service = call.service
    service.check_model(request.model)
    tokenizer = service.encoder.tokenizer("tokens")
    service.encoder.check_ids(request.tokens, "tokens")
    (text,) = await service.off_loop(
        call.body_size,
        lambda: tokenizer.decode_batch([request.tokens], skip_special_tokens=False),
    )
    return call.json({"prompt": text})


async def tokenizer_info(call: HttpCall) -> web.Response:
    service = call.service
    service.encoder.tokenizer("tokenizer_info")
    template = service.encoder.template
    limits = {"model_max_length": service.context, "vocab_size": service.model.tokenizer_vocab_size}
    return call.json({**template.special_tokens, **limits, "chat_template": template.source})


async def reset_prefix_cache(call: HttpCall) -> web.Response:
    if call.request.query.get("reset_running_requests", "").lower() in ("true", "1"):
        raise RequestError("`reset_running_requests` is not supported.", "reset_running_requests")
    await call.service.engine.ask_each(FlushCaches)
    return call.json({"success": True})


async def compile_grammar(call: HttpCall) -> web.Response:
    request = await call.read(CompileRequest)
    if (constraint := constraint_of(request)) is None:
        raise RequestError(
            "Give one of `json_schema`, `regex`, `choice`, `ebnf`, `structural_tag`."
        )
    call.service.check_constraint(constraint)
    checked = await call.service.engine.ask_any(
        CheckGrammar, each=True, constraint=constraint, samples=tuple(request.samples)
    )
    shown = ("engine", "cached", "compile_seconds", "accepted")
    return call.json({name: getattr(checked, name) for name in shown})


async def flush_grammars(call: HttpCall) -> web.Response:
    await call.service.engine.ask_each(FlushCaches, prefixes=False, grammars=True)
    return call.json({"success": True})


async def describe_api(call: HttpCall) -> web.Response:
    return call.reply(_description(call.service.keys.required), "application/json")


@functools.cache
def _description(guarded: bool) -> bytes:
    return msgspec.json.encode(openapi.document(ROUTES, guarded))


async def unknown(call: HttpCall) -> web.Response:
    path = call.request.rel_url.raw_path[:200]
    for route in ROUTES:
        if route.path == path:
            raise RequestError(f"{path} takes {' or '.join(route.methods.split())}.", status=405)
    raise RequestError(f"There is no route {path}.", status=404)


ROUTES = [
    Route("POST", "/v1/completions", openai.completions, "Continue prompts", CompletionRequest),
    Route("POST", "/v1/chat/completions", openai.chat_completions, "Answer a chat", ChatRequest),
    Route("POST", "/v1/responses", responses.responses, "Respond", responses.ResponsesRequest),
    Route("GET", "/v1/models", models, "List the served model"),
    Route("GET", "/v1/models/{id:.+}", model, "Describe the served model"),
    Route("POST", "/tokenize", tokenize, "Turn a text or a chat into tokens", TokenizeRequest),
    Route("POST", "/detokenize", detokenize, "Turn tokens into text", DetokenizeRequest),
    Route("GET", "/tokenizer_info", tokenizer_info, "Get special tokens and the chat template"),
    Route("GET HEAD", "/health", health, "See whether some replica serves", keyless=True),
    Route("GET HEAD", "/live", live, "See whether the front answers", keyless=True),
    Route("GET", "/metrics", metrics, "Get metrics in Prometheus's format", keyless=True),
    Route("GET", "/version", version, "Get the server's version"),
    Route("GET", "/server_info", server_info, "Get the settings, processes and load"),
    Route("GET", "/openapi.json", describe_api, "Get this document"),
    Route("POST", "/reset_prefix_cache", reset_prefix_cache, "Forget cached prefixes"),
    Route("POST", "/grammar/compile", compile_grammar, "Compile and try a grammar", CompileRequest),
    Route("POST", "/grammar/flush", flush_grammars, "Forget compiled and refused grammars"),
    Route("POST PUT", "/generate", sglang.generate, "Generate as SGLang does", GenerateRequest),
    Route("POST", "/abort_request", sglang.abort_request, "End requests early", AbortRequest),
    Route("GET POST", "/flush_cache", sglang.flush_cache, "Forget cached prefixes"),
    Route(
        "POST",
        "/update_weights_from_disk",
        sglang.update_weights_from_disk,
        "Load new weights in place",
        UpdateWeightsRequest,
    ),
    Route("GET", "/health_generate", sglang.health_generate, "Generate one token"),
    Route("GET", "/model_info", sglang.model_info, "Describe the model as SGLang does"),
    Route("GET", "/get_model_info", sglang.model_info, "Describe the model as SGLang did"),
]


def application(service: Service) -> web.Application:
    app = web.Application(client_max_size=MAX_BODY_BYTES)
    for route in [*ROUTES, Route("*", "/{path:.*}", unknown, "")]:
        for method in route.methods.split():
            app.router.add_route(method, route.path, serve(route, service))
    return app
