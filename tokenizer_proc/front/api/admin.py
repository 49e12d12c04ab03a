"""Health, metrics, information about the server, cache resets and weight updates."""

from typing import Annotated, Any, Literal

from aiohttp import web
from msgspec import Meta, Struct
from msgspec.structs import replace

from ....protocol import VERSION
from ....protocol.control import Directory
from ....protocol.errors import RequestError
from ....protocol.metrics import Scrape
from ....protocol.pauses import PauseServer
from ....protocol.sequences import Answer, FlushCaches, Load, Ping
from ....protocol.weights import UpdateWeights, WeightsUpdated
from ..bodies import BodyReader, RawBody
from ..engine.rpc import with_timeout
from ..prepare.preparer import RequestPreparer
from ..request import FieldNames, GenerationRequest, SamplingOptions
from ..service import Service
from ..transport import validation
from ..transport.errors import sglang_error_body
from ..transport.http_server import HttpCall, Route
from .peer_info import peer_settings

WeightsPath = Annotated[str, Meta(min_length=1, max_length=4096)]
WeightVersion = Annotated[str, Meta(min_length=1, max_length=256)]


class UpdateWeightsRequest(Struct, kw_only=True):
    model_path: WeightsPath
    weight_version: WeightVersion | None = None
    abort_all_requests: bool = False
    keep_pause: bool = False
    flush_cache: bool = True  # cached prefixes are forgotten either way
    # SGLang's other fields are accepted only with the values that describe what Stretto does.
    load_format: Literal["auto", "safetensors"] = "auto"
    is_async: Literal[False] = False


async def health(call: HttpCall) -> web.Response:
    engine = call.service.engine
    return call.reply(status=200 if engine.can_serve and not engine.shutdown_failure else 503)


async def live(call: HttpCall) -> web.Response:
    return call.reply()


async def health_generate(call: HttpCall) -> web.Response:
    if not call.service.engine.can_serve:
        raise RequestError("No replica or no detokenizer is up.", status=503)
    if call.service.engine.directory.pause:  # a probe must not take a pause for a hang
        return call.reply()
    pools = call.service.model.pooling is not None
    probe = GenerationRequest(
        request_id=call.request_id,
        model=None,
        input=[[0]],
        field_names=FieldNames(),
        sampling=SamplingOptions(max_tokens=0 if pools else 1, temperature=0, seed=0),
        pools=pools,
        priority=-(2**31),  # ahead of every waiting request
    )
    with await call.service.start(call.service.preparer.prepare([probe])) as generation:
        await with_timeout(20, generation.results())
    return call.reply()


async def metrics(call: HttpCall) -> web.Response:
    scraped = await call.service.engine.ask_supervisor(Scrape)
    return call.reply(scraped.text, "text/plain; version=0.0.4; charset=utf-8")


async def version(call: HttpCall) -> web.Response:
    return call.json({"version": VERSION})


async def server_info(call: HttpCall) -> web.Response:
    return call.json(peer_settings(call.service.settings) | await describe_server(call.service))


async def reset_prefix_cache(call: HttpCall) -> web.Response:
    if call.request.query.get("reset_running_requests", "").lower() in ("true", "1"):
        raise RequestError("`reset_running_requests` is not supported.", "reset_running_requests")
    await call.service.engine.ask_each(FlushCaches)
    return call.json({"success": True})


async def flush_cache(call: HttpCall) -> web.Response:
    await call.service.engine.ask_each(FlushCaches)
    return call.reply(b"Cache flushed.\n")


@BodyReader
def _read_update(raw: RawBody, _: RequestPreparer) -> UpdateWeightsRequest:
    return validation.read(raw, UpdateWeightsRequest)


async def update_weights_from_disk(call: HttpCall) -> web.Response:
    version = await update_weights(call.service, await call.read(_read_update))
    return call.json({"success": True, "message": "Updated.", "weight_version": version})


async def update_weights(service: Service, body: UpdateWeightsRequest) -> str:
    """Load new weights, and return their version once every replica has them."""
    if not service.settings.allow_weight_updates:
        raise RequestError("This server runs without --allow-weight-updates.", status=404)
    if body.abort_all_requests:
        service.engine.abort_requests("")
    if body.keep_pause:
        await service.engine.ask_supervisor(PauseServer, mode="wait", clears_cache=False)
    updated: WeightsUpdated = await service.engine.ask_supervisor(
        UpdateWeights, folder=body.model_path, version=body.weight_version
    )
    return updated.version


async def describe_server(service: Service) -> dict[str, Any]:
    load = await _total_load(service)
    directory, settings, keys = service.engine.directory, service.settings, service.keys
    shown = ("role", "replica", "rank", "host", "pid")
    return {
        "version": VERSION,
        "url": directory.url,
        "zmq_endpoint": settings.zmq_endpoint,
        "zmq_server_key": keys.curve_public,
        "settings": replace(settings, api_key="(hidden)" if keys.required else None),
        "processes": [{name: getattr(peer, name) for name in shown} for peer in directory.peers],
        "sampling_features": sorted(directory.engine.sampling_features),
        "observers": directory.engine.observers,
        "weight_version": directory.weights.version,
        "state": _state(directory),
        "load": load,
    }


def _state(directory: Directory) -> str:
    if directory.state != "serving" or not (pause := directory.pause):
        return directory.state
    return "asleep" if pause.released else "paused" if pause.stopped else "pausing"


async def _total_load(service: Service) -> dict[str, int]:
    """Sum the load of the replicas that are up."""
    loads = await with_timeout(10, service.engine.ask_each(Ping))
    names = [name for name in Load.__struct_fields__ if name not in Answer.__struct_fields__]
    return {name: sum(getattr(load, name) for load in loads) for name in names}


ROUTES = [
    Route("GET HEAD", "/health", health, "See whether some replica serves", keyless=True),
    Route("GET HEAD", "/live", live, "See whether the front answers", keyless=True),
    Route("GET", "/health_generate", health_generate, "Generate one token"),
    Route("GET", "/metrics", metrics, "Get metrics in Prometheus's format", keyless=True),
    Route("GET", "/version", version, "Get the server's version"),
    Route("GET", "/server_info", server_info, "Get the settings, processes and load"),
    Route("GET", "/get_server_info", server_info, "Get the same, at SGLang's older path"),
    Route("POST", "/reset_prefix_cache", reset_prefix_cache, "Forget cached prefixes"),
    Route("GET POST", "/flush_cache", flush_cache, "Forget cached prefixes"),
    Route(
        "POST",
        "/update_weights_from_disk",
        update_weights_from_disk,
        "Load new weights in place",
        UpdateWeightsRequest,
        error_body=sglang_error_body,
    ),
]
