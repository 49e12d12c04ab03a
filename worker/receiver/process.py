"""The receiver's message loop.

It is a process of its own, so that a trainer that dies or hangs in a collective can't take a worker
with it, and a worker that dies doesn't break the trainer's group.
"""

import contextlib
import datetime
import signal
import threading
import time
from collections.abc import Callable

import torch
from torch.distributed import DistStoreError, Store  # type: ignore[attr-defined]

from ...protocol.control import ProcessConfig
from ...protocol.mailbox import ProcessMailbox, SharedSender
from ...protocol.transfers import JoinGroup, ReceiverStatus, ReceiveTensors
from .files import TensorFiles
from .groups import Broadcast, join_trainer
from .packing import plan_broadcasts

_PROGRESS_SECONDS = 0.2


def run(process_config: ProcessConfig) -> None:
    mailbox = ProcessMailbox[JoinGroup | ReceiveTensors](process_config, JoinGroup | ReceiveTensors)
    supervisor, me = SharedSender(process_config.supervisor), process_config.id

    def watch(store: Store) -> None:
        """The trainer hosts the store. NCCL itself may never notice that a peer has gone."""
        with contextlib.suppress(RuntimeError):
            while True:
                with contextlib.suppress(DistStoreError):  # a timeout
                    store.wait(["stretto/never-set"], datetime.timedelta(days=1))
        supervisor.send(ReceiverStatus(me, "lost", "the trainer has gone"))

    try:
        joining = mailbox.receive()
        assert isinstance(joining, JoinGroup)
        device = torch.device("cpu")
        if joining.group.backend != "gloo":
            device = torch.device("cuda", process_config.gpu % torch.cuda.device_count())
            torch.cuda.set_device(device)
        timeout = process_config.settings.weight_transfer_timeout
        broadcast, store = join_trainer(joining.group, process_config.rank, timeout)
        if store:  # a connection of its own, since a wait would hold up the group's calls
            watched = store.clone()  # type: ignore[attr-defined]
            threading.Thread(target=watch, args=[watched], daemon=True).start()
        supervisor.send(ReceiverStatus(me, "done"))
        while isinstance(message := mailbox.receive(), ReceiveTensors):
            problem = _receive(
                message, broadcast, device, lambda: supervisor.send(ReceiverStatus(me, "busy"))
            )
            supervisor.send(ReceiverStatus(me, "done", problem))
    except (RuntimeError, OSError, ValueError) as error:
        supervisor.send(ReceiverStatus(me, "lost", str(error).partition("\n")[0][:300]))
        signal.pause()  # wait to be killed, so that the supervisor reports the reason


def _receive(
    message: ReceiveTensors,
    broadcast: Broadcast,
    device: torch.device,
    note_progress: Callable[[], None],
) -> str | None:
    """Takes every broadcast even if a file can't be written, or the trainer would hang."""
    noted_at = time.monotonic()
    with TensorFiles(message.tensors, message.files) as files:
        for size, pieces in plan_broadcasts(message.tensors, message.packing):
            data = torch.empty(size, dtype=torch.uint8, device=device)
            broadcast(data, message.source)
            for piece in pieces:
                files.write(piece.tensor, piece.start, data[piece.at : piece.at + piece.size])
            del data
            if time.monotonic() > noted_at + _PROGRESS_SECONDS:
                noted_at = time.monotonic()
                note_progress()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return files.problem
