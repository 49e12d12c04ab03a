"""Messages that bring weights from a trainer's memory.

For each of a trainer's groups, the supervisor starts one receiver process for each worker. They
write what the trainer broadcasts to safetensors files. When all has come, an ordinary weight update
(weights.py) loads those files, and a replica that restarts reads them too.
"""

import math
from typing import Literal

import msgspec

from .control import Message, Weights
from .sequences import Answer, Call

DEFAULT_GROUP = "weight_update_group"
# By torch's name: safetensors' name, and the bytes of an element.
DTYPES = {
    "float32": ("F32", 4),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "uint8": ("U8", 1),
    "int32": ("I32", 4),
    "int64": ("I64", 8),
    # No model stores these. They are known so that a refusal can still take in the broadcast.
    "float64": ("F64", 8),
    "float8_e5m2": ("F8_E5M2", 1),
    "int16": ("I16", 2),
    "int8": ("I8", 1),
    "bool": ("BOOL", 1),
}


class SentTensor(msgspec.Struct, frozen=True, array_like=True):
    name: str
    dtype: str  # a key of `DTYPES`
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype][1]


class Packing(msgspec.Struct, frozen=True):
    """How a trainer puts tensors into broadcasts.

    whole   A broadcast ends with the tensor that takes it over `size` bytes. With 0, each has one.
    stream  Tensors start at multiples of 16 bytes, and the stream is cut every `size` bytes.
    """

    kind: Literal["whole", "stream"] = "whole"
    size: int = 0


class TrainerGroup(msgspec.Struct, frozen=True, kw_only=True):
    name: str = DEFAULT_GROUP
    # The first two are torch.distributed's. vLLM's senders have a bare NCCL communicator.
    backend: Literal["gloo", "nccl", "vllm"]
    host: str = ""  # of the trainer's TCPStore
    port: int = 0
    nccl_id: bytes = b""  # in place of the store
    rank_offset: int
    world_size: int
    packing: Packing = Packing()


class JoinTrainer(Call, frozen=True):
    """Answered once all receivers are in the group. It replaces a group of the same name."""

    group: TrainerGroup


class LeaveTrainer(Call, frozen=True):
    group: str


class BeginTransfer(Call, frozen=True):
    """Until `FinishTransfer`, the tensors that arrive form one update."""


class ReceiveWeights(Call, frozen=True, kw_only=True):
    """Answered with `WeightsUpdated` if it ends an update, and otherwise with `WeightsReceived`."""

    group: str
    tensors: bytes  # a list of `SentTensor` as msgpack, which a front needn't decode
    packing: Packing | None = None  # by default the group's
    source: int = 0  # the rank that broadcasts
    version: str | None = None
    is_last: bool = False  # it ends the update, unless the server is paused or one was begun


class WeightsReceived(Answer, frozen=True, kw_only=True):
    missing: int  # how many of the model's tensors the update still lacks


class FinishTransfer(Call, frozen=True):
    """Answered with `WeightsUpdated`."""

    version: str | None


class RenameWeights(Call, frozen=True):
    """Gives the current weights another version. Answered with `WeightsUpdated`."""

    version: str


class CheckTensors(Message, frozen=True):
    serial: int
    weights: Weights  # the current ones
    tensors: list[SentTensor]
    earlier: list[str]  # the names that the update has so far


class TensorsChecked(Message, frozen=True):
    sender: int
    serial: int
    problem: str | None
    missing: int


class JoinGroup(Message, frozen=True):
    """A receiver's first message."""

    group: TrainerGroup


class ReceiveTensors(Message, frozen=True):
    tensors: list[SentTensor]
    packing: Packing
    source: int
    files: dict[str, tuple[int, int]]  # that this receiver writes, each with a range of `tensors`


class ReceiverStatus(Message, frozen=True):
    sender: int
    state: Literal["busy", "done", "lost"]  # "lost": the group can't be used again
    problem: str | None = None
