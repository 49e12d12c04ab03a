"""OpenAI's /v1/embeddings and vLLM's /classify: one vector for each input."""

import base64
from typing import Annotated, Literal

import numpy as np
from aiohttp import web
from msgspec import Meta, Struct

from ....protocol.errors import RequestError
from ....protocol.pooling import PoolingActivation, PoolingSpec
from ..bodies import BodyReader, RawBody
from ..prepare.choices import PreparedRequest
from ..prepare.preparer import RequestPreparer
from ..request import Conversation, Prompt, naming_prompt
from ..transport import validation
from ..transport.http_server import HttpCall, Route
from . import pooling
from .fields import split_prompts
from .openai_chat import ChatMessage, to_message
from .pooling import Json, PoolingRequest


class ClassifyRequest(PoolingRequest, kw_only=True):
    input: str | list[int | str | list[int]] | None = None
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=65536)] | None = None
    add_special_tokens: bool | None = None  # by default, true for `input` and false for `messages`
    add_generation_prompt: bool = False
    continue_final_message: bool = False


class EmbeddingRequest(ClassifyRequest, kw_only=True):
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"  # of base64
    endianness: Literal["native", "little", "big"] = "native"


class VectorFormat(Struct):
    activation: PoolingActivation
    dimensions: int | None = None
    base64_dtype: str | None = None

    def values(self, vector: np.ndarray) -> np.ndarray:
        """It is cut first, so that a shortened embedding has unit length too."""
        return pooling.activated(vector[: self.dimensions], self.activation)


Prepared = tuple[PreparedRequest, VectorFormat]


async def embeddings(call: HttpCall) -> web.StreamResponse:
    prepared, layout = await call.read(_read_embeddings)
    pooled = await pooling.pool(call.service, prepared)

    def entry(index: int, vector: np.ndarray) -> Json:
        values: np.ndarray | str = layout.values(vector)
        if layout.base64_dtype:
            values = base64.b64encode(np.asarray(values, layout.base64_dtype).tobytes()).decode()
        return {"index": index, "object": "embedding", "embedding": values}

    data = (entry(index, each.vector) for index, each in enumerate(pooled.inputs))
    return await call.send_json(pooled.envelope("embd-") | {"data": data})


async def classify(call: HttpCall) -> web.StreamResponse:
    prepared, layout = await call.read(_read_classify)
    pooled, spec = await pooling.pool(call.service, prepared), call.service.model.pooling
    assert spec
    data = (
        {"index": index, "num_classes": spec.width} | classes(spec, layout, each.vector)
        for index, each in enumerate(pooled.inputs)
    )
    return await call.send_json(pooled.envelope("classify-") | {"data": data})


def classes(spec: PoolingSpec, layout: VectorFormat, logits: np.ndarray) -> Json:
    label = spec.labels[logits.argmax()] if spec.labels else None
    return {"label": label, "probs": layout.values(logits)}


@BodyReader
def _read_embeddings(raw: RawBody, preparer: RequestPreparer) -> Prepared:
    return prepare(validation.read(raw, EmbeddingRequest), raw.request_id, preparer)


@BodyReader
def _read_classify(raw: RawBody, preparer: RequestPreparer) -> Prepared:
    return prepare(validation.read(raw, ClassifyRequest), raw.request_id, preparer)


def prepare(body: ClassifyRequest, request_id: str, preparer: RequestPreparer) -> Prepared:
    task = "embed" if isinstance(body, EmbeddingRequest) else "classify"
    spec, prompts = pooling.pooling_of(preparer, body, task)
    layout = VectorFormat(pooling.activation_for(spec, body))
    if isinstance(body, EmbeddingRequest):
        layout.dimensions = _dimensions(body.dimensions, spec)
        if body.encoding_format == "base64":
            order: Literal[">", "<"] = ">" if body.endianness == "big" else "<"
            layout.base64_dtype = np.dtype(body.embed_dtype).newbyteorder(order).str
    if (body.input is None) == (body.messages is None):
        raise RequestError("Give exactly one of `input` and `messages`.", "input")
    if body.input is None:
        if body.instruction is not None:
            raise RequestError(
                "With `messages`, `instruction` must be a system message.", "instruction"
            )
        request = pooling.to_request(body, request_id, _conversation(body), "messages")
        request.add_special_tokens = body.add_special_tokens is True
        request.truncate_prompt_tokens = pooling.token_limit(body, preparer)
        request.truncation_side = body.truncation_side
        return preparer.prepare([request]), layout
    for field in ("add_generation_prompt", "continue_final_message"):
        if getattr(body, field):
            raise RequestError(f"`{field}` goes only with `messages`.", field)
    special = body.add_special_tokens is not False
    text_layout = pooling.text_layout(body, preparer, "input", add_special_tokens=special)
    inputs: list[Prompt] = split_prompts(body.input, "input")
    for index, each in enumerate(inputs):
        with naming_prompt(index if len(inputs) > 1 else None):
            inputs[index] = prompts.single(each, text_layout)
    return preparer.prepare([pooling.to_request(body, request_id, inputs, "input")]), layout


def _conversation(body: ClassifyRequest) -> Conversation:
    return Conversation(
        messages=list(map(to_message, body.messages or ())),
        chat_template_kwargs=body.chat_template_kwargs,
        add_generation_prompt=body.add_generation_prompt and not body.continue_final_message,
        continue_final_message=body.continue_final_message,
    )


def _dimensions(asked: int | None, spec: PoolingSpec) -> int | None:
    if asked is not None and asked > spec.width:
        raise RequestError(f"`dimensions` must be at most {spec.width}.", "dimensions")
    if spec.dimensions and asked not in (None, *spec.dimensions):
        sizes = ", ".join(map(str, spec.dimensions))
        raise RequestError(f"`dimensions` must be one of {sizes} for this model.", "dimensions")
    return asked


ROUTES = [
    Route("POST", "/v1/embeddings", embeddings, "Embed texts", EmbeddingRequest),
    Route("POST", "/classify", classify, "Classify texts, or get rewards", ClassifyRequest),
]
