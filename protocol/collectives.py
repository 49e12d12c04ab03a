"""Gloo and NCCL process groups. Unlike the rest of this package, this module needs torch."""

import datetime
import functools
import os
import socket
from typing import Any

import torch.distributed as dist
from torch.distributed import FileStore, PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from .control import ProcessConfig
from .transfers import TrainerGroup

# A timeout breaks a group permanently, so it is long. The supervisor detects dead peers.
_TIMEOUT = datetime.timedelta(hours=1)


@functools.cache  # the process that hosts the store must keep it alive
def _tcp_store(rendezvous: str, listener: int | None) -> Store:
    """The hosting process passes a bound socket: given only a port, it would listen everywhere."""
    host, port = rendezvous.removeprefix("tcp://").split(":")
    hosting = listener is not None
    return TCPStore(
        host, int(port), None, hosting, _TIMEOUT, wait_for_workers=False, master_listen_fd=listener
    )


def _spans_hosts(process_config: ProcessConfig) -> bool:
    return process_config.rendezvous.startswith("tcp://")


def _store(process_config: ProcessConfig, name: str) -> Store:
    if _spans_hosts(process_config):
        return PrefixStore(
            name, _tcp_store(process_config.rendezvous, process_config.rendezvous_fd)
        )
    store = FileStore(f"{process_config.rendezvous}-{name}", -1)
    store.set_timeout(_TIMEOUT)
    return store


def gloo_options(host: str) -> Any:
    """Options for a Gloo group that listens only on the address `host`.

    This is torch's private API, so pyproject.toml has a ceiling for torch. The public constructor
    takes no address: it uses that of the host's name, or one of an interface's.
    """
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=host)]
    options._timeout = _TIMEOUT
    options._threads = 1
    return options


def join_gloo(
    process_config: ProcessConfig, name: str, member: int, size: int
) -> dist.ProcessGroupGloo:
    """Blocks until all `size` members of this replica's group `name` have joined."""
    network = process_config.network if _spans_hosts(process_config) else None
    host = network.host if network else "127.0.0.1"
    return dist.ProcessGroupGloo(_store(process_config, name), member, size, gloo_options(host))


def join_nccl(process_config: ProcessConfig, member: int, size: int) -> "dist.ProcessGroupNCCL":
    # By default, NCCL's bootstrap listens on any interface. The Ray launcher sets this variable to
    # its node's interface.
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    store = _store(process_config, "nccl")
    # torch's type stubs lack the constructor that takes a timeout.
    return dist.ProcessGroupNCCL(store, member, size, timeout=_TIMEOUT)  # type: ignore[call-arg]


def host_store(listener: socket.socket, seconds: float) -> Store:
    """A trainer's store. It takes over the socket."""
    host, port = listener.getsockname()[:2]
    timeout = datetime.timedelta(seconds=seconds)
    return TCPStore(
        host, port, None, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def join_named_group(store: Store, group: TrainerGroup, rank: int) -> Any:
    """Join a group as trainers make it for SGLang: torch.distributed's, under the group's name."""
    device = "cpu" if group.backend == "gloo" else "cuda"
    for prefix in (group.name, f"{group.name}/", f"{device}/"):
        store = PrefixStore(prefix, store)
    if group.backend != "gloo":
        return dist.ProcessGroupNCCL(store, rank, group.world_size, timeout=_TIMEOUT)  # type: ignore[call-arg]
    # Listen only on the address by which the trainer is reached. This sends nothing.
    family, kind, _, _, trainer = socket.getaddrinfo(group.host, group.port, 0, socket.SOCK_DGRAM)[
        0
    ]
    with socket.socket(family, kind) as probe:
        probe.connect(trainer)
        options = gloo_options(probe.getsockname()[0])
    return dist.ProcessGroupGloo(store, rank, group.world_size, options)
