"""Gloo and NCCL groups. Unlike the rest of this package, this module needs torch."""

import datetime
import os

import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, Store

from .control import Assignment

# A timeout breaks a group for good, so it is long: dead peers are the supervisor's to notice.
_TIMEOUT = datetime.timedelta(hours=1)


def _store(assignment: Assignment, name: str) -> Store:
    store = FileStore(f"{assignment.rendezvous}-{name}", -1)
    store.set_timeout(_TIMEOUT)
    return store


def join_gloo(assignment: Assignment, name: str, member: int, size: int) -> dist.ProcessGroupGloo:
    """Blocks until all `size` members of this replica's group `name` have joined."""
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = _TIMEOUT
    options._threads = 1
    return dist.ProcessGroupGloo(_store(assignment, name), member, size, options)


def join_nccl(assignment: Assignment, member: int, size: int) -> "dist.ProcessGroupNCCL":
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # its bootstrap would listen on any interface
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = _TIMEOUT
    return dist.ProcessGroupNCCL(_store(assignment, "nccl"), member, size, options)
