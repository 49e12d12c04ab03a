"""Joins a trainer's group: torch.distributed's, or the bare NCCL communicator of vLLM's senders."""

import ctypes
import datetime
import pickletools
from collections.abc import Callable

import torch
from torch.distributed import Store, TCPStore  # type: ignore[attr-defined]

from ...protocol.collectives import join_named_group
from ...protocol.transfers import TrainerGroup

# Fills a tensor of bytes with the next broadcast of a rank, and waits for it.
Broadcast = Callable[[torch.Tensor, int], None]

_NCCL_ID_BYTES = 128
_NCCL_UINT8, _NCCL_FLOAT32, _NCCL_SUM = 1, 7, 0


class _NcclId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * _NCCL_ID_BYTES),)


def join_trainer(group: TrainerGroup, index: int, seconds: float) -> tuple[Broadcast, Store | None]:
    """Blocks until all members have joined. `index` counts this server's receivers."""
    rank = group.rank_offset + index
    if group.nccl_id:
        return _join_nccl(group.nccl_id, rank, group.world_size), None
    store = TCPStore(
        group.host, group.port, group.world_size, False, datetime.timedelta(seconds=seconds)
    )
    if group.backend == "vllm":
        nccl_id = pickled_nccl_id(store.get("broadcast_from/0/0"))
        return _join_nccl(nccl_id, rank, group.world_size), store
    joined = join_named_group(store, group, rank)

    def broadcast(data: torch.Tensor, source: int) -> None:
        joined.broadcast(data, source).wait()
        if data.is_cuda:
            torch.cuda.current_stream().synchronize()

    return broadcast, store


def pickled_nccl_id(pickled: bytes) -> bytes:
    """vLLM pickles the id. This only lists the opcodes' arguments, and runs none of them."""
    for _, argument, _ in pickletools.genops(pickled):
        if isinstance(argument, bytes) and len(argument) == _NCCL_ID_BYTES:
            return argument
    raise ValueError("the trainer's store has no NCCL id where vLLM's sender puts it")


def _join_nccl(nccl_id: bytes, rank: int, size: int) -> Broadcast:
    nccl = ctypes.CDLL("libnccl.so.2")  # the one that torch has loaded
    nccl.ncclGetErrorString.restype = ctypes.c_char_p
    communicator, stream = ctypes.c_void_p(), torch.cuda.current_stream()

    def check(status: int) -> None:
        if status:
            raise RuntimeError(f"NCCL: {nccl.ncclGetErrorString(status).decode()}")

    def in_place(function: str, data: torch.Tensor, *options: int) -> None:
        address, count = ctypes.c_void_p(data.data_ptr()), ctypes.c_size_t(len(data))
        handle = ctypes.c_void_p(stream.cuda_stream)
        check(nccl[function](address, address, count, *options, communicator, handle))
        stream.synchronize()
        status = ctypes.c_int()  # a kernel that NCCL has given up on ends as if all were well
        check(nccl.ncclCommGetAsyncError(communicator, ctypes.byref(status)) or status.value)

    warm_up = torch.zeros(1, device="cuda")
    unique_id = _NcclId.from_buffer_copy(nccl_id)
    check(nccl.ncclCommInitRank(ctypes.byref(communicator), size, unique_id, rank))
    in_place("ncclAllReduce", warm_up, _NCCL_FLOAT32, _NCCL_SUM)  # as every member of vLLM's does
    return lambda data, source: in_place("ncclBroadcast", data, _NCCL_UINT8, source)
