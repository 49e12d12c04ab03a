"""What the routes for embeddings, classes and scores share: their options, and their vectors."""

import time
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct

from ....protocol.errors import RequestError
from ....protocol.pooling import PoolingActivation, PoolingSpec
from ..engine.generation import Generation
from ..prepare.choices import PreparedRequest
from ..prepare.pooling_prompts import PoolingPrompts, TextLayout
from ..prepare.preparer import RequestPreparer
from ..request import (
    Conversation,
    FieldNames,
    GenerationRequest,
    Prompt,
    SamplingOptions,
)
from ..service import Service
from ..transport.validation import RequestId
from .fields import LoraPath, Priority, Salt

Json = dict[str, Any]


class PoolingRequest(Struct, kw_only=True):
    model: str | None = None
    user: str | None = None
    request_id: RequestId | None = None
    priority: Priority = 0
    cache_salt: Salt = ""
    lora_path: LoraPath = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None  # -1 for the context
    truncation_side: Literal["left", "right"] = "right"
    instruction: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    use_activation: bool | None = None  # normalise an embedding, or turn logits into probabilities
    # vLLM's earlier names for `use_activation`.
    normalize: bool | None = None
    softmax: bool | None = None
    activation: bool | None = None


class PooledInput(Struct):
    vector: np.ndarray  # float32, before its activation
    prompt_tokens: int
    cached_tokens: int


class PooledRequest(Struct):
    """The vector of each input, and what every reply says about them."""

    inputs: list[PooledInput]
    request_id: str
    model: str
    weight_version: str | None

    def envelope(self, id_prefix: str) -> Json:
        tokens = sum(each.prompt_tokens for each in self.inputs)
        details = {"cached_tokens": sum(each.cached_tokens for each in self.inputs)}
        usage = {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0}
        return {
            "id": id_prefix + self.request_id,
            "object": "list",
            "created": int(time.time()),
            "model": self.model,
            "weight_version": self.weight_version,
            "usage": usage | {"prompt_tokens_details": details},
        }


def pooling_of(
    preparer: RequestPreparer, body: PoolingRequest, task: str | None = None
) -> tuple[PoolingSpec, PoolingPrompts]:
    """Refuse the request unless the model does this task, or with None, either."""
    preparer.check_model(body.model)
    if (spec := preparer.pooling) is None:
        raise RequestError(
            "This model generates text. For embeddings and scores, serve a model that pools, or "
            "pass --runner pooling.",
            "model",
        )
    if task not in (None, spec.task):
        route = "/v1/embeddings" if spec.task == "embed" else "/classify"
        raise RequestError(f"This model can't {task}. It serves {route}.", "model")
    assert preparer.pooling_prompts
    return spec, preparer.pooling_prompts


def token_limit(body: PoolingRequest, preparer: RequestPreparer) -> int | None:
    context, limit = preparer.settings.max_model_len, body.truncate_prompt_tokens
    if limit is not None and not (limit == -1 or 0 < limit <= context):
        field = "truncate_prompt_tokens"
        raise RequestError(f"`{field}` must be -1, or from 1 to {context}.", field)
    return context if limit == -1 else limit


def text_layout(
    body: PoolingRequest, preparer: RequestPreparer, field: str, **options: Any
) -> TextLayout:
    return TextLayout(
        field=field,
        max_tokens=token_limit(body, preparer),
        side=body.truncation_side,
        instruction=body.instruction,
        variables=body.chat_template_kwargs,
        **options,
    )


def to_request(
    body: PoolingRequest, request_id: str, given: list[Prompt] | Conversation, field: str
) -> GenerationRequest:
    return GenerationRequest(
        request_id=request_id,
        model=body.model,
        lora_path=body.lora_path,
        input=given,
        field_names=FieldNames(input=field),
        sampling=SamplingOptions(model_defaults=False, max_tokens=0, temperature=0, seed=0),
        pools=True,
        priority=body.priority,
        cache_salt=body.cache_salt,
    )


async def pool(service: Service, prepared: PreparedRequest) -> PooledRequest:
    with await service.start(prepared) as generation:
        return await collect(service, generation)


async def collect(service: Service, generation: Generation) -> PooledRequest:
    inputs = []
    for choice, delta in await generation.results():
        if not delta.pooled:
            raise RequestError("The request was aborted.", status=409)
        vector = np.frombuffer(delta.pooled, np.float32)
        inputs.append(PooledInput(vector, len(choice.sequence.prompt_ids), choice.cached_tokens))
    name = service.name_of(generation)
    return PooledRequest(inputs, generation.request_id, name, generation.weight_version)


def activated(vector: np.ndarray, activation: PoolingActivation) -> np.ndarray:
    match activation:
        case "normalize":
            vector = vector / max(float(np.linalg.norm(vector)), 1e-12)
        case "sigmoid":  # in float64, so that the best documents don't tie at 1
            vector = np.exp(-np.logaddexp(0, -vector.astype(np.float64)))
        case "softmax":
            vector = np.exp(vector - np.logaddexp.reduce(vector.astype(np.float64)))
    return vector


def activation_for(spec: PoolingSpec, body: PoolingRequest) -> PoolingActivation:
    """By default the checkpoint's. True normalises an embedding even if the checkpoint doesn't."""
    given = {body.use_activation, body.normalize, body.softmax, body.activation}
    if given >= {True, False}:
        raise RequestError(
            "`use_activation`, `normalize`, `softmax` and `activation` are one option, and differ.",
            "use_activation",
        )
    if False in given:
        return "identity"
    return "normalize" if True in given and spec.task == "embed" else spec.activation
