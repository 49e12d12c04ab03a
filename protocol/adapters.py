"""Messages about LoRA adapters.

The supervisor holds every adapter's matrices, and lists the current adapters in the `Directory`.
A scheduler that gives one a slot fetches it in parts, and passes each on to its workers. So the
writes to a slot and the steps that read it arrive in one order, and no node needs the files.
"""

import msgspec
import numpy as np

from .control import Message
from .sequences import Call


class LoraMatrices(msgspec.Struct, frozen=True):
    """One module's update is `b @ a`. Both are float32, and `b` includes the scaling."""

    module: str  # a key of `ModelSpec.lora_modules`
    a: np.ndarray  # [rank, inputs]
    b: np.ndarray  # [outputs, rank]


class LoadAdapter(Call, frozen=True):
    """To the supervisor. Like `UnloadAdapter`, it is answered once every front knows."""

    name: str
    path: str
    replaces: bool  # an adapter of that name, if there is one


class UnloadAdapter(Call, frozen=True):
    name: str


class AdaptersInUse(Message, frozen=True):
    """A front's reply to a new list. The supervisor keeps these for a restarted replica."""

    sender: int
    version: int  # of the `AdapterList`
    unlisted: frozenset[
        int
    ]  # the serials of replaced and unloaded adapters that requests still use


class FetchAdapter(Message, frozen=True):
    reply_to: str
    serial: int
    index: int  # of the part


class AdapterPart(Message, frozen=True):
    serial: int
    index: int
    count: int  # of all parts; 0 if no front has a request for it any more
    matrices: list[LoraMatrices]


class WriteAdapter(Message, frozen=True):
    """From a scheduler to its workers. No row uses the slot."""

    slot: int
    is_first: bool  # the slot's old matrices are cleared
    matrices: list[LoraMatrices]
