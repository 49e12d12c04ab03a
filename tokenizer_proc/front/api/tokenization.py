"""/tokenize, /detokenize and /tokenizer_info, as in vLLM."""

from typing import Annotated

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from ....protocol.errors import RequestError
from ..bodies import BodyReader, RawBody
from ..prepare.preparer import RequestPreparer
from ..prepare.prompts import PromptEncoder
from ..transport import validation
from ..transport.http_server import HttpCall, Route
from .constraints import constraint_of
from .openai_chat import ChatMessage, ChatRequest, to_conversation

MAX_TOKENIZED = 2**20


class TokenizeRequest(ChatRequest, kw_only=True):
    """A prompt, or a whole chat request, whose prompt is then exactly what chat would use."""

    prompt: str | None = None
    messages: list[ChatMessage] = []
    # By default, true for a prompt and false for messages.
    add_special_tokens: bool | None = None  # type: ignore[assignment]
    return_token_strs: bool = False


class DetokenizeRequest(Struct, kw_only=True):
    model: str | None = None
    tokens: Annotated[list[int], Meta(max_length=2**20)]


async def tokenize(call: HttpCall) -> web.Response:
    return call.reply(await call.read(_tokenize), "application/json")


@BodyReader
def _tokenize(raw: RawBody, preparer: RequestPreparer) -> bytes:
    body = validation.read(raw, TokenizeRequest)
    preparer.check_model(body.model)
    if (body.prompt is None) != bool(body.messages):
        raise RequestError("Give exactly one of `prompt` and `messages`.", "prompt")
    tokens = _encode(body, preparer.encoder)
    token_str = preparer.encoder.require_tokenizer("prompt").id_to_token
    reply = {
        "count": len(tokens),
        "max_model_len": preparer.settings.max_model_len,
        "tokens": tokens,
        "token_strs": list(map(token_str, tokens)) if body.return_token_strs else None,
    }
    return msgspec.json.encode(reply)


def _encode(body: TokenizeRequest, encoder: PromptEncoder) -> list[int]:
    if body.prompt is None:
        constraint = constraint_of(body)
        text, _ = encoder.render_chat(to_conversation(body), constraint, "messages")
        special = body.add_special_tokens is True
    else:
        text, special = body.prompt, body.add_special_tokens is not False
    tokens = encoder.encode_up_to(MAX_TOKENIZED, text, "prompt", special)
    if len(tokens) > MAX_TOKENIZED:
        raise RequestError(f"The text has more than {MAX_TOKENIZED} tokens.", "prompt")
    return tokens


async def detokenize(call: HttpCall) -> web.Response:
    return call.reply(await call.read(_detokenize), "application/json")


@BodyReader
def _detokenize(raw: RawBody, preparer: RequestPreparer) -> bytes:
    body = validation.read(raw, DetokenizeRequest)
    preparer.check_model(body.model)
    tokenizer = preparer.encoder.require_tokenizer("tokens")
    preparer.encoder.check_ids(body.tokens, "tokens")
    # Only the batch method releases the GIL.
    (text,) = tokenizer.decode_batch([body.tokens], skip_special_tokens=False)
    return msgspec.json.encode({"prompt": text})


async def tokenizer_info(call: HttpCall) -> web.Response:
    service = call.service
    service.encoder.require_tokenizer("tokenizer_info")
    template = service.encoder.template
    limits = {
        "model_max_length": service.settings.max_model_len,
        "vocab_size": service.model.tokenizer_vocab_size,
    }
    return call.json({**template.special_tokens, **limits, "chat_template": template.source})


ROUTES = [
    Route("POST", "/tokenize", tokenize, "Turn a text or a chat into tokens", TokenizeRequest),
    Route("POST", "/detokenize", detokenize, "Turn tokens into text", DetokenizeRequest),
    Route("GET", "/tokenizer_info", tokenizer_info, "Get special tokens and the chat template"),
]
