"""vLLM's /score and /rerank. A classifier reads each pair; an embedding model compares the two."""

import asyncio
from typing import Annotated, NamedTuple

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from ....protocol.errors import RequestError
from ....protocol.pooling import PoolingActivation
from ..bodies import BodyReader, RawBody
from ..prepare.choices import PreparedRequest
from ..prepare.preparer import RequestPreparer
from ..request import Prompt, naming_prompt
from ..transport import validation
from ..transport.http_server import HttpCall, Route
from . import pooling
from .fields import MAX_PROMPTS, Count
from .pooling import PooledRequest, PoolingRequest

Texts = str | Annotated[list[str], Meta(min_length=1, max_length=MAX_PROMPTS)]

_INLINE_SCORES = 256  # more are computed on a thread
# vLLM's names for the two sides of the pairs.
_SIDES = [
    ("queries", "documents"),
    ("queries", "items"),
    ("text_1", "text_2"),
    ("data_1", "data_2"),
]


class PairFields(PoolingRequest, kw_only=True):
    max_tokens_per_query: Count = 0  # 0 cuts nothing
    max_tokens_per_doc: Count = 0


class ScoreRequest(PairFields, kw_only=True):
    queries: Texts | None = None
    documents: Texts | None = None
    items: Texts | None = None
    text_1: Texts | None = None
    text_2: Texts | None = None
    data_1: Texts | None = None
    data_2: Texts | None = None


class TextDocument(Struct):
    text: str


class RerankRequest(PairFields, kw_only=True):
    query: str
    documents: str | Annotated[list[str | TextDocument], Meta(min_length=1, max_length=MAX_PROMPTS)]
    top_n: Count = 0  # 0 returns all
    return_documents: bool = True


class ScoreFormat(Struct):
    activation: PoolingActivation
    embedded_queries: int  # with an embedding model, this many inputs come before the documents
    top_n: int | None = None  # None keeps the order; 0 sorts all
    documents: list[bytes] = []  # as JSON strings, if the reply repeats them


class PairScore(NamedTuple):
    document: int  # its index
    score: float
    prompt_tokens: int
    cached_tokens: int


Prepared = tuple[PreparedRequest, ScoreFormat]


async def score(call: HttpCall) -> web.StreamResponse:
    prepared, layout = await call.read(_read_score)
    pooled = await pooling.pool(call.service, prepared)
    data = [
        {"index": each.document, "object": "score", "score": each.score}
        for each in await scores(pooled, layout)
    ]
    return await call.send_json(pooled.envelope("score-") | {"data": data})


async def rerank(call: HttpCall) -> web.StreamResponse:
    prepared, layout = await call.read(_read_rerank)
    pooled = await pooling.pool(call.service, prepared)

    def entry(each: PairScore) -> pooling.Json:
        found: pooling.Json = {"index": each.document, "relevance_score": each.score}
        if layout.documents:
            found["document"] = {"text": msgspec.Raw(layout.documents[each.document])}
        return found

    results = (entry(each) for each in await scores(pooled, layout))
    return await call.send_json(pooled.envelope("rerank-") | {"results": results})


async def scores(pooled: PooledRequest, layout: ScoreFormat) -> list[PairScore]:
    few = len(pooled.inputs) <= _INLINE_SCORES
    return _scores(pooled, layout) if few else await asyncio.to_thread(_scores, pooled, layout)


def _scores(pooled: PooledRequest, layout: ScoreFormat) -> list[PairScore]:
    first = layout.embedded_queries
    queries, found = pooled.inputs[:first], []
    for index, each in enumerate(pooled.inputs[first:]):
        vector = pooling.activated(each.vector, layout.activation)
        if queries:
            value = vector @ pooling.activated(queries[index % first].vector, "normalize")
        else:
            value = vector[0]
        found.append(PairScore(index, float(value), each.prompt_tokens, each.cached_tokens))
    if layout.top_n is None:
        return found
    return sorted(found, key=lambda each: -each.score)[: layout.top_n or None]


@BodyReader
def _read_score(raw: RawBody, preparer: RequestPreparer) -> Prepared:
    return prepare(validation.read(raw, ScoreRequest), raw.request_id, preparer)


@BodyReader
def _read_rerank(raw: RawBody, preparer: RequestPreparer) -> Prepared:
    return prepare(validation.read(raw, RerankRequest), raw.request_id, preparer)


def prepare(
    body: ScoreRequest | RerankRequest, request_id: str, preparer: RequestPreparer
) -> Prepared:
    spec, prompts = pooling.pooling_of(preparer, body)
    if spec.task == "classify" and spec.width != 1:
        raise RequestError(f"A score needs a model with one label, not {spec.width}.", "model")
    queries, documents, field = _sides(body)
    layout = ScoreFormat(pooling.activation_for(spec, body), 0)
    if isinstance(body, RerankRequest):
        layout.top_n = body.top_n
        layout.documents = list(map(msgspec.json.encode, documents * body.return_documents))
    if body.max_tokens_per_query:
        queries = [prompts.shortened(each, body.max_tokens_per_query, field) for each in queries]
    if body.max_tokens_per_doc:
        documents = [prompts.shortened(each, body.max_tokens_per_doc, field) for each in documents]
    text_layout = pooling.text_layout(body, preparer, field)
    inputs: list[Prompt] = []
    if spec.task == "embed":
        layout.activation, layout.embedded_queries = "normalize", len(queries)
        inputs = [prompts.single(text, text_layout) for text in queries + documents]
    else:
        for index, document in enumerate(documents):
            with naming_prompt(index):
                inputs.append(prompts.pair(queries[index % len(queries)], document, text_layout))
    return preparer.prepare([pooling.to_request(body, request_id, inputs, field)]), layout


def _sides(body: ScoreRequest | RerankRequest) -> tuple[list[str], list[str], str]:
    """Return the queries, the documents, and the name of the documents' field."""
    if isinstance(body, RerankRequest):
        listed = [body.documents] if isinstance(body.documents, str) else body.documents
        return [body.query], [d if isinstance(d, str) else d.text for d in listed], "documents"
    given = {name for names in _SIDES for name in names if getattr(body, name) is not None}
    names = next((names for names in _SIDES if given == set(names)), None)
    if names is None:
        raise RequestError("Give `queries` and `documents`, or `text_1` and `text_2`.", "queries")
    sides = (getattr(body, name) for name in names)
    queries, documents = ([side] if isinstance(side, str) else side for side in sides)
    if len(queries) not in (1, len(documents)):
        raise RequestError(f"`{names[0]}` must be one text, or as many as `{names[1]}`.", names[0])
    return queries, documents, names[1]


ROUTES = [
    *(
        Route("POST", path, score, "Score pairs of texts", ScoreRequest)
        for path in ("/score", "/v1/score")
    ),
    *(
        Route("POST", path, rerank, "Sort documents by their relevance", RerankRequest)
        for path in ("/rerank", "/v1/rerank", "/v2/rerank")
    ),
]
