"""/tokenize, /detokenize and /tokenizer_info, as in vLLM and SGLang."""

from typing import Annotated, Any

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from ....protocol.errors import RequestError
from ..bodies import BodyReader, RawBody
from ..prepare.preparer import RequestPreparer
from ..prepare.prompts import PromptEncoder
from ..request import FieldNames, GenerationRequest, SamplingOptions
from ..transport import validation
from ..transport.http_server import HttpCall, Route
from .constraints import constraint_of
from .fields import MAX_PROMPTS, split_prompts
from .openai_chat import ChatMessage, ChatRequest, to_conversation

MAX_TOKENIZED = 2**20


class TokenizeRequest(ChatRequest, kw_only=True):
    """A prompt, or a whole chat request, whose prompt is then exactly what chat would use."""

    prompt: str | Annotated[list[str], Meta(max_length=MAX_PROMPTS)] | None = None
    messages: list[ChatMessage] = []
    # By default, true for a prompt and false for messages.
    add_special_tokens: bool | None = None  # type: ignore[assignment]
    return_token_strs: bool = False


class DetokenizeRequest(Struct, kw_only=True):
    model: str | None = None
    tokens: Annotated[list[int | list[int]], Meta(max_length=MAX_TOKENIZED)]
    skip_special_tokens: bool | None = None


async def tokenize(call: HttpCall) -> web.Response:
    return call.reply(await call.read(_tokenize), "application/json")


@BodyReader
def _tokenize(raw: RawBody, preparer: RequestPreparer) -> bytes:
    body = validation.read(raw, TokenizeRequest)
    preparer.check_model(body.model)
    if (body.prompt is None) != bool(body.messages):
        raise RequestError("Give exactly one of `prompt` and `messages`.", "prompt")
    batch = _encode(body, preparer)
    token_str = preparer.encoder.require_tokenizer("prompt").id_to_token
    columns: dict[str, list[Any]] = {"count": list(map(len, batch)), "tokens": batch}
    if body.return_token_strs:
        columns["token_strs"] = [list(map(token_str, tokens)) for tokens in batch]
    reply = {"max_model_len": preparer.settings.max_model_len, "token_strs": None}
    return msgspec.json.encode(reply | _unbatched(columns, isinstance(body.prompt, list)))


def _unbatched(columns: dict[str, list[Any]], is_batch: bool) -> dict[str, Any]:
    return columns if is_batch else {name: values[0] for name, values in columns.items()}


def _encode(body: TokenizeRequest, preparer: RequestPreparer) -> list[list[int]]:
    if body.prompt is None:
        request = GenerationRequest(
            request_id="",
            model=body.model,
            input=to_conversation(body),
            field_names=FieldNames(input="messages"),
            add_special_tokens=body.add_special_tokens is True,
            sampling=SamplingOptions(),
            constraint=constraint_of(body),
            cache_salt=body.cache_salt,
        )
        return [encode_chat(request, preparer)]
    texts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    return _encode_texts(texts, preparer.encoder, "prompt", body.add_special_tokens is not False)


def encode_chat(request: GenerationRequest, preparer: RequestPreparer) -> list[int]:
    """Tokenize a conversation that need not fit the context."""
    if len(token_ids := preparer.chat_token_ids(request, MAX_TOKENIZED)) > MAX_TOKENIZED:
        raise RequestError(f"The text has more than {MAX_TOKENIZED} tokens.", "messages")
    return token_ids


def _encode_texts(
    texts: list[str], encoder: PromptEncoder, field: str, special: bool
) -> list[list[int]]:
    """Tokenize texts that need not fit the context."""
    batch, room = [], MAX_TOKENIZED
    for text in texts:
        batch.append(encoder.encode_up_to(room, text, field, special))
        if (room := room - len(batch[-1])) < 0:
            raise RequestError(f"The text has more than {MAX_TOKENIZED} tokens.", field)
    return batch


async def detokenize(call: HttpCall) -> web.Response:
    return call.reply(await call.read(_detokenize), "application/json")


@BodyReader
def _detokenize(raw: RawBody, preparer: RequestPreparer) -> bytes:
    body = validation.read(raw, DetokenizeRequest)
    preparer.check_model(body.model)
    tokenizer = preparer.encoder.require_tokenizer("tokens")
    batch: list[Any] = split_prompts(body.tokens, "tokens") if body.tokens else [[]]
    if sum(map(len, batch)) > MAX_TOKENIZED:
        raise RequestError(f"`tokens` has more than {MAX_TOKENIZED} tokens.", "tokens")
    for tokens in batch:
        preparer.encoder.check_ids(tokens, "tokens")
    # vLLM's `prompt` keeps special tokens by default, and SGLang's `text` skips them.
    skips = {
        "prompt": body.skip_special_tokens is True,
        "text": body.skip_special_tokens is not False,
    }
    # Only the batch method releases the GIL.
    columns = {
        name: tokenizer.decode_batch(batch, skip_special_tokens=skips[name]) for name in skips
    }
    is_batch = bool(body.tokens) and isinstance(body.tokens[0], list)
    return msgspec.json.encode(_unbatched(columns, is_batch))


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
    Route("POST", "/v1/tokenize", tokenize, "SGLang's name for /tokenize", TokenizeRequest),
    Route("POST", "/v1/detokenize", detokenize, "SGLang's name for /detokenize", DetokenizeRequest),
    Route("GET", "/tokenizer_info", tokenizer_info, "Get special tokens and the chat template"),
]
