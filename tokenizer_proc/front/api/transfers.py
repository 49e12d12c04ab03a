"""vLLM's and SGLang's routes that take weights from a trainer's memory."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web
from msgspec.structs import asdict
from packaging.version import Version

from ....protocol.errors import RequestError
from ....protocol.transfers import (
    BeginTransfer,
    FinishTransfer,
    JoinTrainer,
    LeaveTrainer,
    Packing,
    ReceiveWeights,
    RenameWeights,
    TrainerGroup,
    WeightsReceived,
)
from ..bodies import BodyReader
from ..service import Service
from ..transport.errors import sglang_error_body
from ..transport.http_server import HttpCall, Route
from . import admin
from . import transfer_bodies as bodies

Json = dict[str, Any]
Operation = Callable[[Service, Any], Awaitable[Json]]

_FIRST_VLLM_THAT_STREAMS = (0, 35)


async def init_group(service: Service, body: bodies.InitGroupRequest) -> Json:
    group = TrainerGroup(
        name=body.group_name,
        backend=body.backend,
        host=body.master_address.strip("[]"),
        port=int(body.master_port),
        rank_offset=body.rank_offset,
        world_size=body.world_size,
    )
    return await _join(service, group)


async def _init_engine(service: Service, body: bodies.InitEngineRequest) -> Json:
    _check_allowed(service)
    info, settings = body.init_info, service.settings
    on_gpu, nccl_id = settings.device == "cuda", info.nccl_unique_id_b64 or b""
    if bool(nccl_id) == bool(info.master_address and info.master_port):
        message = "Give `master_address` and `master_port`, or else `nccl_unique_id_b64`."
        raise RequestError(f"{message} {bodies.NO_IPC}", "init_info")
    packing = Packing()
    if info.packed:
        streams = Version(settings.trainer_vllm_version or "0").release >= _FIRST_VLLM_THAT_STREAMS
        packing = Packing("stream" if streams else "whole", info.packed_buffer_size_bytes)
    group = TrainerGroup(
        backend="vllm" if on_gpu or nccl_id else "gloo",
        host=(info.master_address or "").strip("[]"),
        port=int(info.master_port or 0),
        nccl_id=nccl_id,
        rank_offset=info.rank_offset,
        world_size=info.world_size,
        packing=packing,
    )
    joined = await _join(service, group)
    if info.packed and not settings.trainer_vllm_version:
        # Only now, since a trainer reads the reply once its group is whole.
        await service.engine.ask_supervisor(LeaveTrainer, group=group.name)
        raise RequestError(
            "vLLM 0.35 changed how it packs tensors, and a sender doesn't say which way it uses. "
            "Start the server with --trainer-vllm-version.",
            "init_info.packed",
        )
    return joined


async def _join(service: Service, group: TrainerGroup) -> Json:
    _check_allowed(service)
    settings = service.settings
    ranks = settings.tensor_parallel_size * settings.data_parallel_size
    if group.backend != "gloo" and settings.device == "cpu":
        raise RequestError("A server on CPUs takes weights over gloo, not NCCL.", "backend")
    if group.port > 65535:
        raise RequestError("`master_port` must be at most 65535.", "master_port")
    if not 0 < group.rank_offset <= group.world_size - ranks:
        raise RequestError(
            f"This server joins with {ranks} ranks, from `rank_offset` on. They must come after "
            "the trainer's rank 0, and fit `world_size`.",
            "world_size",
        )
    await service.engine.ask_supervisor(JoinTrainer, group=group)
    return {"message": "Joined."}


async def destroy_group(service: Service, body: bodies.DestroyGroupRequest) -> Json:
    _check_allowed(service)
    await service.engine.ask_supervisor(LeaveTrainer, group=body.group_name)
    return {"message": "Left."}


async def start_update(service: Service, _: bodies.StartUpdateRequest) -> Json:
    _check_allowed(service)
    await service.engine.ask_supervisor(BeginTransfer)
    return {"message": "Started."}


async def receive(service: Service, body: bodies.TensorsToReceive | str) -> Json:
    if isinstance(body, str):
        request = admin.UpdateWeightsRequest(model_path=body)
        return _updated(await admin.update_weights(service, request))
    _check_allowed(service)
    fields = asdict(body)
    if fields.pop("aborts"):
        service.engine.abort_requests("")
    answer = await service.engine.ask_supervisor(ReceiveWeights, **fields)
    if not isinstance(answer, WeightsReceived):
        return _updated(answer.version)
    message = "Received. The weights change when the update ends."
    return {"message": message, "missing_tensors": answer.missing}


async def finish_update(service: Service, body: bodies.FinishUpdateRequest) -> Json:
    _check_allowed(service)
    answer = await service.engine.ask_supervisor(FinishTransfer, version=body.weight_version)
    return _updated(answer.version)


async def _rename(service: Service, body: bodies.NewVersionRequest) -> Json:
    if not service.settings.allow_weight_updates:
        _check_allowed(service)
    if body.abort_all_requests:
        service.engine.abort_requests("")
    await service.engine.ask_supervisor(RenameWeights, version=body.new_version)
    return _updated(body.new_version) | {"new_version": body.new_version}


def _updated(version: str) -> Json:
    return {"message": "Updated.", "weight_version": version}


def _check_allowed(service: Service) -> None:
    if not service.settings.allow_weight_transfer:
        raise RequestError("This server runs without --allow-weight-transfer.", status=404)


async def _handle(reader: BodyReader[Any], operation: Operation, call: HttpCall) -> web.Response:
    """In SGLang's shape. vLLM's clients read only the status."""
    return call.json({"success": True} | await operation(call.service, await call.read(reader)))


async def _refuse_pickles(call: HttpCall) -> web.Response:
    raise RequestError(bodies.NO_IPC)


_JOIN = bodies.read_init_group, init_group, bodies.InitGroupRequest, "Join a trainer's group"
_LEAVE = bodies.read_destroy_group, destroy_group, bodies.DestroyGroupRequest, "Leave the group"
_START = bodies.read_start, start_update, bodies.StartUpdateRequest, "Start an update"
_FINISH = bodies.read_finish, finish_update, bodies.FinishUpdateRequest, "Load what was received"
_OPERATIONS: dict[str, tuple[BodyReader[Any], Operation, Any, str]] = {
    "/init_weights_update_group": _JOIN,
    "/begin_weight_update": _START,
    "/update_weights_from_distributed": (
        bodies.read_distributed_update,
        receive,
        bodies.DistributedUpdateRequest,
        "Receive tensors",
    ),
    "/end_weight_update": _FINISH,
    "/destroy_weights_update_group": _LEAVE,
    "/init_weight_transfer_engine": (
        bodies.read_init_engine,
        _init_engine,
        bodies.InitEngineRequest,
        "Join the group of vLLM's sender",
    ),
    "/start_weight_update": _START,
    "/update_weights": (
        bodies.read_engine_update,
        receive,
        bodies.EngineUpdateRequest,
        "Receive tensors, or load a folder",
    ),
    "/finish_weight_update": _FINISH,
    "/shutdown_weight_transfer_engine": _LEAVE,
    "/update_weight_version": (
        bodies.read_new_version,
        _rename,
        bodies.NewVersionRequest,
        "Give the weights another version",
    ),
}

ROUTES = [
    Route(
        "POST",
        path,
        functools.partial(_handle, reader, operation),
        summary,
        body,
        error_body=sglang_error_body,
    )
    for path, (reader, operation, body, summary) in _OPERATIONS.items()
]
ROUTES += [
    Route("POST", path, _refuse_pickles, "Refused: pickled", error_body=sglang_error_body)
    for path in ("/update_weights_from_tensor", "/update_weights_from_ipc")
]
