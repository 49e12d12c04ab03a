"""Gloo groups. Unlike the rest of this package, this module needs torch."""

import datetime

import torch.distributed as dist
from torch._C._distributed_c10d import FileStore

from .control import Assignment

# A timeout breaks a group for good, so it is long: dead peers are the supervisor's to notice.
_TIMEOUT = datetime.timedelta(hours=1)


def join_gloo(assignment: Assignment, name: str, member: int, size: int) -> dist.ProcessGroupGloo:
    """Blocks until all `size` members of this replica's group `name` have joined."""
    store = FileStore(f"{assignment.folder}/{name}-{assignment.replica}", size)
    store.set_timeout(_TIMEOUT)
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = _TIMEOUT
    options._threads = 1
    return dist.ProcessGroupGloo(store, member, size, options)
