"""vLLM's and SGLang's routes that load and unload LoRA adapters while the server runs."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

from aiohttp import web
from msgspec import Meta, Struct

from ....protocol.adapters import LoadAdapter, UnloadAdapter
from ....protocol.errors import RequestError
from ..bodies import BodyReader, RawBody
from ..prepare.preparer import RequestPreparer
from ..transport import validation
from ..transport.errors import error_body, record_refusal
from ..transport.http_server import HttpCall, Route

_Name = Annotated[str, Meta(min_length=1, max_length=256)]


class LoadAdapterRequest(Struct, kw_only=True):
    lora_name: _Name
    lora_path: Annotated[str, Meta(min_length=1, max_length=4096)]
    load_inplace: bool = False
    pinned: Literal[False] = False  # SGLang's


class UnloadAdapterRequest(Struct, kw_only=True):
    lora_name: _Name


@BodyReader
def _read_load(raw: RawBody, _: RequestPreparer) -> LoadAdapterRequest:
    return validation.read(raw, LoadAdapterRequest)


@BodyReader
def _read_unload(raw: RawBody, _: RequestPreparer) -> UnloadAdapterRequest:
    return validation.read(raw, UnloadAdapterRequest)


async def load(call: HttpCall) -> web.Response:
    async def change() -> None:
        body = await call.read(_read_load)
        await call.service.engine.ask_supervisor(
            LoadAdapter, name=body.lora_name, path=body.lora_path, replaces=body.load_inplace
        )

    return await _answer(call, change)


async def unload(call: HttpCall) -> web.Response:
    async def change() -> None:
        body = await call.read(_read_unload)
        await call.service.engine.ask_supervisor(UnloadAdapter, name=body.lora_name)

    return await _answer(call, change)


async def _answer(call: HttpCall, change: Callable[[], Awaitable[None]]) -> web.Response:
    """In SGLang's shape. vLLM's clients read only the status."""
    settings, engine = call.service.settings, call.service.engine
    reply: dict[str, Any] = {"success": True, "error_message": ""}
    status = 200
    try:
        if not (settings.enable_lora and settings.allow_weight_updates):
            raise RequestError("This needs --enable-lora and --allow-weight-updates.", status=404)
        await change()
    except RequestError as error:
        record_refusal(engine, call.request_id, failure := error.failure)
        reply = {"success": False, "error_message": failure.message} | error_body(failure)
        status = failure.status
    loaded = {name: adapter.path for name, adapter in engine.adapters.by_name.items()}
    return call.json(reply | {"loaded_adapters": loaded}, status)


ROUTES = [
    Route("POST", prefix + path, handler, summary, body)
    for prefix in ("/v1", "")
    for path, handler, summary, body in (
        ("/load_lora_adapter", load, "Load a LoRA adapter", LoadAdapterRequest),
        ("/unload_lora_adapter", unload, "Unload a LoRA adapter", UnloadAdapterRequest),
    )
]
