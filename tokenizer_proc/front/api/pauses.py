"""vLLM's and SGLang's routes that pause and resume, and that release and restore GPU memory."""

from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from ....protocol.control import MemoryTag
from ....protocol.errors import RequestError
from ....protocol.pauses import (
    ALL_MEMORY,
    PauseMode,
    PauseServer,
    ResumeServer,
    SleepServer,
    WakeServer,
)
from ..bodies import BodyReader, RawBody
from ..prepare.preparer import RequestPreparer
from ..service import Service
from ..transport import validation
from ..transport.errors import sglang_error_body
from ..transport.http_server import HttpCall, Route

_Tags = Annotated[list[MemoryTag], Meta(max_length=16)]


class PauseOptions(Struct, kw_only=True):
    mode: PauseMode = "abort"
    clear_cache: bool = True
    wait_for_inflight_requests: bool = False  # vLLM's older name for the mode "wait"


class SleepOptions(Struct, kw_only=True):
    mode: PauseMode = "abort"
    level: Annotated[int, Meta(ge=0, le=2)] = 1
    tags: _Tags = []  # none means all


class PauseGenerationRequest(Struct, kw_only=True):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class MemoryOccupationRequest(Struct, kw_only=True):
    tags: _Tags = []


@BodyReader
def read_pause(raw: RawBody, _: RequestPreparer) -> PauseOptions:
    return validation.read_optional(raw, PauseOptions)


@BodyReader
def read_sleep(raw: RawBody, _: RequestPreparer) -> SleepOptions:
    return validation.read_optional(raw, SleepOptions)


@BodyReader
def _read_pause_generation(raw: RawBody, _: RequestPreparer) -> PauseGenerationRequest:
    return validation.read_optional(raw, PauseGenerationRequest)


@BodyReader
def read_tags(raw: RawBody, _: RequestPreparer) -> MemoryOccupationRequest:
    return validation.read_optional(raw, MemoryOccupationRequest)


async def pause(service: Service, options: PauseOptions) -> None:
    _check_allowed(service)
    mode = "wait" if options.wait_for_inflight_requests else options.mode
    await service.engine.ask_supervisor(PauseServer, mode=mode, clears_cache=options.clear_cache)


async def resume(service: Service) -> None:
    _check_allowed(service)
    await service.engine.ask_supervisor(ResumeServer)


async def sleep(service: Service, options: SleepOptions) -> None:
    _check_allowed(service)
    if options.level and not service.settings.enable_sleep_mode:
        raise RequestError(
            "This server can't sleep. --enable-sleep-mode would say why.", status=404
        )
    tags = tuple(options.tags or ALL_MEMORY) if options.level else ("scheduling",)
    await service.engine.ask_supervisor(SleepServer, mode=options.mode, tags=tags)


async def wake_up(service: Service, options: MemoryOccupationRequest) -> None:
    _check_allowed(service)
    await service.engine.ask_supervisor(WakeServer, tags=tuple(options.tags) or None)


def _check_allowed(service: Service) -> None:
    if not service.settings.may_pause:
        message = "This needs --allow-weight-transfer or --allow-weight-updates."
        raise RequestError(message, status=404)


async def _options(call: HttpCall, reader: BodyReader[validation.Body]) -> validation.Body:
    """vLLM takes them in the query. They may be in the body instead."""
    query = call.request.query
    if not query:
        return await call.read(reader)
    words = {"true": True, "false": False} | {str(digit): digit for digit in range(10)}
    fields: dict[str, Any] = {name: words.get(text.lower(), text) for name, text in query.items()}
    for name in fields.keys() & {"clear_cache", "wait_for_inflight_requests"}:
        fields[name] = {0: False, 1: True}.get(fields[name], fields[name])
    if "tags" in fields:
        fields["tags"] = query.getall("tags")
    return await call.read(reader, msgspec.json.encode(fields))


def _is_sleeping(call: HttpCall) -> bool:
    pause = call.service.engine.directory.pause
    return bool(pause and pause.released)


async def _pause(call: HttpCall) -> web.Response:
    await pause(call.service, await _options(call, read_pause))
    return call.json({"status": "paused"})


async def _resume(call: HttpCall) -> web.Response:
    await resume(call.service)
    return call.json({"status": "resumed"})


async def _is_paused(call: HttpCall) -> web.Response:
    pause = call.service.engine.directory.pause
    return call.json({"is_paused": bool(pause and pause.stopped)})


async def _sleep(call: HttpCall) -> web.Response:
    await sleep(call.service, options := await _options(call, read_sleep))
    return call.json({"status": "sleeping", "level": options.level})


async def _wake_up(call: HttpCall) -> web.Response:
    await wake_up(call.service, options := await _options(call, read_tags))
    status = "sleeping" if _is_sleeping(call) else "awake"
    return call.json({"status": status, "tags": options.tags or None})


async def _get_is_sleeping(call: HttpCall) -> web.Response:
    return call.json({"is_sleeping": _is_sleeping(call)})


async def _pause_generation(call: HttpCall) -> web.Response:
    mode = (await call.read(_read_pause_generation)).mode
    options = PauseOptions(
        mode="abort" if mode == "abort" else "keep", clear_cache=mode == "retract"
    )
    await pause(call.service, options)
    return call.json({"status": "ok", "message": "Paused."})


async def _continue_generation(call: HttpCall) -> web.Response:
    await resume(call.service)
    return call.json({"status": "ok", "message": "Resumed."})


async def _release_memory(call: HttpCall) -> web.Response:
    await sleep(call.service, SleepOptions(mode="keep", tags=(await call.read(read_tags)).tags))
    return call.json({"success": True, "message": "Released."})


async def _resume_memory(call: HttpCall) -> web.Response:
    await wake_up(call.service, await call.read(read_tags))
    return call.json({"success": True, "message": "Restored."})


ROUTES = [
    Route("POST", "/pause", _pause, "Stop generating"),
    Route("POST", "/resume", _resume, "Go on generating"),
    Route("GET", "/is_paused", _is_paused, "See whether the server is paused or asleep"),
    Route("POST", "/sleep", _sleep, "Release the GPU's memory"),
    Route("POST", "/wake_up", _wake_up, "Take the GPU's memory back"),
    Route("GET", "/is_sleeping", _get_is_sleeping, "See whether any memory is released"),
    Route("POST", "/pause_generation", _pause_generation, "Pause", PauseGenerationRequest),
    Route("POST", "/continue_generation", _continue_generation, "Resume"),
    *(
        Route("POST", path, handler, summary, MemoryOccupationRequest, error_body=sglang_error_body)
        for path, handler, summary in (
            ("/release_memory_occupation", _release_memory, "Release the GPU's memory"),
            ("/resume_memory_occupation", _resume_memory, "Take the GPU's memory back"),
        )
    ),
]
