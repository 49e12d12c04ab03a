"""The route table, and the routes that generate nothing."""

import time
from typing import Any

from aiohttp import web

from ...protocol import VERSION
from ...protocol.errors import RequestError
from ...protocol.grammars import CheckGrammar
from ...protocol.metrics import Scrape
from ...protocol.sdk import MAX_BODY_BYTES
from ...protocol.sequences import FlushCaches
from . import openai, responses, sglang
from .constraints import constraint_of
from .exchange import Exchange, Handler, serve
from .requests import CompileRequest, DetokenizeRequest, TokenizeRequest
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
    limits = {"model_max_length": service.context, "vocab_size": service.model.token_count}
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


async def unknown(exchange: Exchange) -> web.Response:
    path = exchange.request.rel_url.raw_path[:200]
    for methods, known, _ in ROUTES:
        if known == path:
            raise RequestError(f"{path} takes {' or '.join(methods.split())}.", status=405)
    raise RequestError(f"There is no route {path}.", status=404)


ROUTES: list[tuple[str, str, Handler]] = [
    ("POST", "/v1/completions", openai.completions),
    ("POST", "/v1/chat/completions", openai.chat_completions),
    ("POST", "/v1/responses", responses.responses),
    ("GET", "/v1/models", models),
    ("GET", "/v1/models/{id:.+}", model),
    ("POST", "/tokenize", tokenize),
    ("POST", "/detokenize", detokenize),
    ("GET", "/tokenizer_info", tokenizer_info),
    ("GET HEAD", "/health", health),
    ("GET HEAD", "/live", live),
    ("GET", "/metrics", metrics),
    ("GET", "/version", version),
    ("GET", "/server_info", server_info),
    ("POST", "/reset_prefix_cache", reset_prefix_cache),
    ("POST", "/grammar/compile", compile_grammar),
    ("POST", "/grammar/flush", flush_grammars),
    ("POST PUT", "/generate", sglang.generate),
    ("POST", "/abort_request", sglang.abort_request),
    ("GET POST", "/flush_cache", sglang.flush_cache),
    ("POST", "/update_weights_from_disk", sglang.update_weights_from_disk),
    ("GET", "/health_generate", sglang.health_generate),
    ("GET", "/model_info", sglang.model_info),
    ("GET", "/get_model_info", sglang.model_info),
]


def application(service: Service) -> web.Application:
    app = web.Application(client_max_size=MAX_BODY_BYTES)
    for methods, path, handler in [*ROUTES, ("*", "/{path:.*}", unknown)]:
        for method in methods.split():
            app.router.add_route(method, path, serve(handler, service))
    return app
