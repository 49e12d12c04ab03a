"""The bodies of the routes in transfers.py, and their translation."""

from collections import Counter
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from ....protocol.errors import RequestError
from ....protocol.transfers import DEFAULT_GROUP, DTYPES, Packing, SentTensor
from ..bodies import BodyReader, RawBody
from ..prepare.preparer import RequestPreparer
from ..transport import validation
from .admin import WeightsPath, WeightVersion

MAX_TENSORS = 2**17  # in one call; the largest open models have 91,000
MAX_TENSOR_BYTES = 2**36
NO_IPC = (
    "CUDA IPC handles are pickled, and Stretto unpickles nothing. Send the weights over NCCL or "
    "gloo, or save them and use /update_weights_from_disk."
)

_Host = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.:\[\]-]{1,253}$(?!\n)")]
_Port = Annotated[int, Meta(ge=1, le=65535)] | Annotated[str, Meta(pattern="^[1-9][0-9]{0,4}$")]
_Rank = Annotated[int, Meta(ge=0, le=2**20)]
_Name = Annotated[str, Meta(min_length=1, max_length=256)]
_Names = Annotated[list[_Name], Meta(max_length=MAX_TENSORS)]
_Shape = Annotated[list[Annotated[int, Meta(ge=1, le=2**40)]], Meta(max_length=8)]
_Shapes = Annotated[list[_Shape], Meta(max_length=MAX_TENSORS)]
_BufferSize = Annotated[int, Meta(ge=1024, le=MAX_TENSOR_BYTES)]


class InitGroupRequest(Struct, kw_only=True):
    master_address: _Host
    master_port: _Port
    rank_offset: _Rank
    world_size: _Rank
    group_name: _Name = DEFAULT_GROUP
    backend: Literal["nccl", "gloo"] = "nccl"


class DestroyGroupRequest(Struct, kw_only=True):
    group_name: _Name = DEFAULT_GROUP


class DistributedUpdateRequest(Struct, kw_only=True):
    names: _Names
    dtypes: _Names
    shapes: _Shapes
    group_name: _Name = DEFAULT_GROUP
    flush_cache: bool = True
    abort_all_requests: bool = False
    weight_version: WeightVersion | None = None
    load_format: Literal["flattened_bucket"] | None = None
    selector: Literal["target", "all"] = "all"


class InitInfo(Struct, kw_only=True):
    master_address: _Host | None = None
    master_port: _Port | None = None
    nccl_unique_id_b64: Annotated[bytes, Meta(min_length=128, max_length=128)] | None = None
    rank_offset: _Rank = 1
    world_size: _Rank = 0
    packed: bool = False
    packed_buffer_size_bytes: _BufferSize = 2**30
    packed_num_buffers: int = 2  # only the sender's own concern


class InitEngineRequest(Struct, kw_only=True):
    init_info: InitInfo


class UpdateInfo(Struct, kw_only=True):
    names: _Names
    dtype_names: _Names
    shapes: _Shapes
    src: _Rank = 0
    packed: bool | None = None  # up to vLLM 0.27; later ones say it in `InitInfo`
    packed_buffer_size_bytes: _BufferSize = 2**30
    packed_num_buffers: int = 2
    is_checkpoint_format: Literal[True] = True


class EngineUpdateRequest(Struct, kw_only=True):
    """vLLM's has `update_info`, and prime-rl's `weight_dir`."""

    update_info: UpdateInfo | None = None
    weight_dir: WeightsPath | None = None


class StartUpdateRequest(Struct, kw_only=True):
    is_checkpoint_format: Literal[True] = True
    selector: Literal["target", "all"] = "all"


class FinishUpdateRequest(Struct, kw_only=True):
    weight_version: WeightVersion | None = None
    baseline: None = None  # vLLM's checksums


class NewVersionRequest(Struct, kw_only=True):
    new_version: WeightVersion
    abort_all_requests: bool = False


class TensorsToReceive(Struct, kw_only=True):
    """The fields of `ReceiveWeights`, and one for the front."""

    group: str = DEFAULT_GROUP
    tensors: bytes
    packing: Packing | None = None
    source: int = 0
    version: str | None = None
    is_last: bool = True
    aborts: bool = False


@BodyReader
def read_init_group(raw: RawBody, _: RequestPreparer) -> InitGroupRequest:
    return validation.read(raw, InitGroupRequest)


@BodyReader
def read_destroy_group(raw: RawBody, _: RequestPreparer) -> DestroyGroupRequest:
    return validation.read_optional(raw, DestroyGroupRequest)


@BodyReader
def read_init_engine(raw: RawBody, _: RequestPreparer) -> InitEngineRequest:
    return validation.read(raw, InitEngineRequest)


@BodyReader
def read_start(raw: RawBody, _: RequestPreparer) -> StartUpdateRequest:
    return validation.read_optional(raw, StartUpdateRequest)


@BodyReader
def read_finish(raw: RawBody, _: RequestPreparer) -> FinishUpdateRequest:
    return validation.read_optional(raw, FinishUpdateRequest)


@BodyReader
def read_new_version(raw: RawBody, _: RequestPreparer) -> NewVersionRequest:
    return validation.read(raw, NewVersionRequest)


@BodyReader
def read_distributed_update(raw: RawBody, _: RequestPreparer) -> TensorsToReceive:
    body = validation.read(raw, DistributedUpdateRequest)
    return TensorsToReceive(
        group=body.group_name,
        tensors=_pack_tensors(body.names, body.dtypes, body.shapes, "dtypes"),
        packing=Packing("whole", 2**62 if body.load_format else 0),
        version=body.weight_version,
        is_last=body.flush_cache,
        aborts=body.abort_all_requests,
    )


@BodyReader
def read_engine_update(raw: RawBody, _: RequestPreparer) -> TensorsToReceive | str:
    """Returns the folder, if one is given."""
    fields = validation.decode(raw)
    if isinstance(given := fields.get("update_info"), dict) and any("ipc" in key for key in given):
        raise RequestError(NO_IPC, "update_info")
    body, raw.ignored = validation.parse(fields, EngineUpdateRequest)
    if (info := body.update_info) and not body.weight_dir:
        size = info.packed_buffer_size_bytes if info.packed else 0
        return TensorsToReceive(
            tensors=_pack_tensors(info.names, info.dtype_names, info.shapes, "dtype_names"),
            packing=None if info.packed is None else Packing("whole", size),
            source=info.src,
        )
    if body.weight_dir and not info:
        return body.weight_dir
    raise RequestError("Give exactly one of `update_info` and `weight_dir`.", "update_info")


def _pack_tensors(
    names: list[str], dtypes: list[str], shapes: list[list[int]], dtypes_field: str
) -> bytes:
    if not len(names) == len(dtypes) == len(shapes) > 0:
        message = f"`names`, `{dtypes_field}` and `shapes` must be equally long, and not empty."
        raise RequestError(message, "names")
    ((commonest, count),) = Counter(names).most_common(1)
    if count > 1:
        raise RequestError(f"`names` has {commonest} twice.", "names")
    tensors = []
    for name, dtype, shape in zip(names, dtypes, shapes, strict=True):
        tensors.append(sent := SentTensor(name, dtype.removeprefix("torch."), tuple(shape)))
        if sent.dtype not in DTYPES:
            raise RequestError(f"{name} has the unknown type {dtype}.", dtypes_field)
        if sent.nbytes > MAX_TENSOR_BYTES:
            raise RequestError(f"{name} has more than {MAX_TENSOR_BYTES} bytes.", "shapes")
    return msgspec.msgpack.encode(tensors)
