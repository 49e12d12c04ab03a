"""The route table, and the routes that generate nothing."""

import functools
import time
from typing import Any

import msgspec
from aiohttp import web

from ...protocol import VERSION
from ...protocol.errors import RequestError
from ...protocol.grammars import CheckGrammar
from ...protocol.metrics import Scrape
from ...protocol.sdk import MAX_BODY_BYTES
from ...protocol.sequences import FlushCaches
from . import openai, openapi, responses, sglang
from .constraints import constraint_of
from .exchange import Exchange, Route, serve
from .requests import (
    AbortRequest,
    ChatRequest,
    CompileRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerateRequest,
    TokenizeRequest,
    UpdateWeightsRequest,
)
from .service import Service

MAX_TOKENIZED = 2**20

_STARTED = int(time.time())


async def health(exchange: Exchange) -> web.Response:
    link = exchange.service.link
    return exchange.reply(status=200 if link.schedulers and not link.refusing else 503)


async def live(exchange: Exchange) -> web.Response:
    return exchange.reply()


async def metrics(exchange: Exchange) -> web.Response:
    scraped = await exchange.service.link.ask_supervisor(Scrape)
    return exchange.reply(scraped.text, "text/plain; version=0.0.4; charset=utf-8")


async def version(exchange: Exchange) -> web.Response:
    return exchange.json({"version": VERSION})


async def server_info(exchange: Exchange) -> web.Response:
    return exchange.json(await exchange.service.server_info())


async def models(exchange: Exchange) -> web.Response:
    return exchange.json({"object": "list", "data": [_model_card(exchange.service)]})


async def model(exchange: Exchange) -> web.Response:
    exchange.service.check_model(exchange.request.match_info["id"])
    return exchange.json(_model_card(exchange.service))


def _model_card(service: Service) -> dict[str, Any]:
    return {
        "id": service.model_name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "stretto",
        "root": service.settings.model,
        "max_model_len": service.context,
    }


async def tokenize(exchange: Exchange) -> web.Response:
    request = await exchange.read(TokenizeRequest)
    service, prompter = exchange.service, exchange.service.prompter
    service.check_model(request.model)
    if (request.prompt is None) != bool(request.messages):
        raise RequestError("Give exactly one of `prompt` and `messages`.", "prompt")

    def work() -> dict[str, Any]:
        text, special = request.prompt, request.add_special_tokens
        if text is None:
            text, special = prompter.render_chat(request, constraint_of(request))[0], bool(special)
        tokens = prompter.encode_up_to(MAX_TOKENIZED, text, "prompt", special is not False)
        if len(tokens) > MAX_TOKENIZED:
            raise RequestError(f"The text has more than {MAX_TOKENIZED} tokens.", "prompt")
        spell = prompter.tokenizer("prompt").id_to_token
        return {
            "count": len(tokens),
            "max_model_len": service.context,
            "tokens": tokens,
            "token_strs": list(map(spell, tokens)) if request.return_token_strs else None,
        }

    return exchange.json(await service.off_loop(exchange.body_size, work))


async def detokenize(exchange: Exchange) -> web.Response:
    request = await exchange.read(DetokenizeRequest)
    service = exchange.service
    service.check_model(request.model)
    tokenizer = service.prompter.tokenizer("tokens")
    service.prompter.check_ids(request.tokens, "tokens")
    (text,) = await service.off_loop(
        exchange.body_size,
        lambda: tokenizer.decode_batch([request.tokens], skip_special_tokens=False),
    )
    return exchange.json({"prompt": text})


async def tokenizer_info(exchange: Exchange) -> web.Response:
    service = exchange.service
    service.prompter.tokenizer("tokenizer_info")
    template = service.prompter.template
    limits = {"model_max_length": service.context, "vocab_size": service.model.tokenizer_vocab_size}
    return exchange.json({**template.special_tokens, **limits, "chat_template": template.source})


async def reset_prefix_cache(exchange: Exchange) -> web.Response:
    if exchange.request.query.get("reset_running_requests", "").lower() in ("true", "1"):
        raise RequestError("`reset_running_requests` is not supported.", "reset_running_requests")
    await exchange.service.link.ask_each(FlushCaches)
    return exchange.json({"success": True})


async def compile_grammar(exchange: Exchange) -> web.Response:
    request = await exchange.read(CompileRequest)
    if (constraint := constraint_of(request)) is None:
        raise RequestError(
            "Give one of `json_schema`, `regex`, `choice`, `ebnf`, `structural_tag`."
        )
    exchange.service.check_constraint(constraint)
    checked = await exchange.service.link.ask_any(
        CheckGrammar, each=True, constraint=constraint, samples=tuple(request.samples)
    )
    shown = ("engine", "cached", "compile_seconds", "accepted")
    return exchange.json({name: getattr(checked, name) for name in shown})


async def flush_grammars(exchange: Exchange) -> web.Response:
    await exchange.service.link.ask_each(FlushCaches, prefixes=False, grammars=True)
    return exchange.json({"success": True})


async def describe_api(exchange: Exchange) -> web.Response:
    return exchange.reply(_description(exchange.service.keys.required), "application/json")


@functools.cache
def _description(guarded: bool) -> bytes:
    return msgspec.json.encode(openapi.document(ROUTES, guarded))


async def unknown(exchange: Exchange) -> web.Response:
    path = exchange.request.rel_url.raw_path[:200]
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
