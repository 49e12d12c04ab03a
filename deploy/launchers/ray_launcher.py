"""Places replicas on an existing Ray cluster. Requests and steps never pass through Ray."""

import functools
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec
import ray
import zmq
from msgspec.structs import replace
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ...protocol import VERSION
from ...protocol.control import Network, ProcessConfig
from ...protocol.errors import StartError
from ...protocol.logs import log
from ...protocol.settings import Settings
from .local import Process
from .ray_node import NodeActor

_WAIT_SECONDS = 5  # by then, a server that has just stopped has released its resources
_JOIN_SECONDS = 10  # after one node, the wait for the next
_POLL_SECONDS = 0.25  # Ray's view of the free resources lags by less than this

# Reserves a replica's placement group. It returns None if the event is set first.
Place = Callable[[threading.Event], PlacementGroup | None]


class RayLauncher:
    """Each worker reserves one CPU and, on GPUs, one GPU."""

    network: Network | None

    def __init__(self, settings: Settings) -> None:
        assert settings.ray_address is not None
        _join(settings.ray_address)
        host = ray.util.get_node_ip_address()
        if ":" in host:
            raise StartError(f"--ray-address needs IPv4 nodes, and this one is {host}")
        self.network = Network(host, zmq.curve_keypair()[1].decode())
        self._ranks = settings.tensor_parallel_size
        self._device = "cpu" if settings.device == "cpu" else "cuda"
        # So that two replicas don't count the same resources.
        self._placement_lock = threading.Lock()
        self._latest: dict[int | None, RayReplica] = {}

        workers = self._ranks * settings.data_parallel_size
        self._await_nodes(workers, settings.restart_timeout)
        if settings.device == "auto" and not ray.cluster_resources().get("GPU"):
            log.warning("SERVING ON CPUS: the Ray cluster has no GPU. To wait less: --device cpu")
            self._device = "cpu"
        if sum(self._free_workers_by_node()) < workers:
            raise StartError(f"the server {self._describe_shortage(workers)}")

    @property
    def _kinds(self) -> tuple[str, ...]:
        return ("GPU", "CPU") if self._device == "cuda" else ("CPU",)

    def _await_nodes(self, workers: int, empty_timeout: float) -> None:
        """Wait until the workers fit, or the cluster has stopped growing.

        Under KubeRay, the server's pod may well be up before those that have the GPUs.
        """
        offered, deadline = None, 0.0
        while sum(self._free_workers_by_node()) < workers:
            totals = ray.cluster_resources()
            if (now_offered := (totals.get("CPU", 0), totals.get("GPU", 0))) != offered:
                offered = now_offered
                deadline = time.monotonic() + (_JOIN_SECONDS if any(offered) else empty_timeout)
                log.info("Waiting for nodes: the server %s", self._describe_shortage(workers))
            if time.monotonic() > deadline:
                return
            time.sleep(_POLL_SECONDS)

    def start_replica(self, members: list[ProcessConfig]) -> list[Process]:
        replica = members[0].replica
        members = [replace(m, settings=replace(m.settings, device=self._device)) for m in members]
        place = functools.partial(self._place, self._latest.get(replica))
        self._latest[replica] = RayReplica(members, place)
        return [self._latest[replica]] * len(members)

    def keep_spares(self, members: list[ProcessConfig]) -> None:
        """It keeps none, since Ray may place the next replica on any node."""

    def close(self) -> None:
        for replica in self._latest.values():
            replica.stop()
            replica.thread.join(_WAIT_SECONDS)
        ray.shutdown()  # Ray then frees this job's resources, as it also does if we are killed

    def _place(
        self, predecessor: "RayReplica | None", stopped: threading.Event
    ) -> PlacementGroup | None:
        """Reserve a placement group with one bundle for each node.

        A first start fails if resources are short. A restart waits for them, however long that
        takes.
        """
        if predecessor:  # wait for its resources, or the ranks might span nodes needlessly
            predecessor.thread.join()
            time.sleep(_POLL_SECONDS)
        deadline = time.monotonic() + _WAIT_SECONDS
        while (group := self._try_to_place()) is None:
            if time.monotonic() > deadline:
                if not predecessor:
                    raise StartError(f"it {self._describe_shortage(self._ranks)}")
                log.warning(
                    "Waiting for room: %s %s", predecessor, self._describe_shortage(self._ranks)
                )
                deadline += 60
            if stopped.wait(_POLL_SECONDS):
                break
        return group

    def _try_to_place(self) -> PlacementGroup | None:
        with self._placement_lock:
            shares = split(self._ranks, self._free_workers_by_node())
            if shares is None:
                return None
            bundles = [dict.fromkeys(self._kinds, float(share)) for share in shares]
            group: PlacementGroup = placement_group(bundles, strategy="PACK")
            if group.wait(_WAIT_SECONDS):
                time.sleep(_POLL_SECONDS)
                return group
            remove_placement_group(group)
            return None

    def _free_workers_by_node(self) -> list[int]:
        """How many more workers fit on each node."""
        nodes = free_resources_by_node().values()
        return [int(min(free.get(kind, 0) for kind in self._kinds)) for free in nodes]

    def _describe_shortage(self, workers: int) -> str:
        hosts = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
        needed = " and ".join(f"{workers} {kind}s" for kind in self._kinds)
        free = [
            " and ".join(f"{amounts.get(kind, 0):g} {kind}s" for kind in self._kinds)
            + f" on {hosts.get(node)}"
            for node, amounts in free_resources_by_node().items()
        ]
        return f"needs {needed} of the Ray cluster, and these are free: {'; '.join(sorted(free))}"


def free_resources_by_node() -> dict[str, dict[str, float]]:
    """The amount of each resource that is free on each live node, by node id.

    This is Ray's private API, so pyproject.toml has a ceiling for Ray. The public
    `ray.available_resources` gives only the sum over all nodes.
    """
    from ray._private.state import available_resources_per_node

    return dict(available_resources_per_node())


def split(ranks: int, capacities: list[int]) -> list[int] | None:
    """Split the ranks over as few nodes as possible. Returns None if they don't fit."""
    shares: list[int] = []
    for free in sorted(capacities, reverse=True):
        shares.append(min(free, ranks - sum(shares)))
        if sum(shares) == ranks:
            return shares
    return None


class RayReplica:
    """A replica's remote processes, as one `Process`. A thread watches them, so no call blocks."""

    def __init__(self, members: list[ProcessConfig], place: Place) -> None:
        self._members = members
        self._exit_reason = "was stopped"
        self.started_at: float | None = None
        self._stopped = threading.Event()
        self.exit_fd, self._write_fd = os.pipe()
        self.thread = threading.Thread(target=self._supervise, args=[place], daemon=True)
        self.thread.start()

    def __str__(self) -> str:
        return f"replica {self._members[0].replica}"

    def stop(self, grace: float = 0) -> str:
        if not self._stopped.is_set():
            self._stopped.set()
            os.close(self.exit_fd)
        return self._exit_reason

    def _supervise(self, place: Place) -> None:
        try:
            if group := place(self._stopped):
                self.started_at = time.monotonic()
                try:
                    self._run(group)
                finally:
                    remove_placement_group(group)  # which kills its actors
        except StartError as error:
            self._exit_reason = f"can't start: {error}"
        except Exception as error:  # Ray's errors have no common base
            self._exit_reason = f"was lost by Ray: {' '.join(str(error).split())}"
        finally:
            os.close(self._write_fd)

    def _run(self, group: PlacementGroup) -> None:
        nodes = [_start_node(group, index) for index in range(group.bundle_count)]
        rendezvous = self._first_of([nodes[0].open_rendezvous.remote()])
        if rendezvous is None:
            return
        scheduler, *workers = (replace(each, rendezvous=rendezvous) for each in self._members)
        runs: list[Any] = []
        for node, bundle in zip(nodes, group.bundle_specs, strict=True):
            local = [replace(workers.pop(0), gpu=gpu) for gpu in range(int(bundle["CPU"]))]
            runs.append(
                node.run.remote(msgspec.json.encode(local if runs else [scheduler, *local]))
            )
        self._exit_reason = self._first_of(runs) or self._exit_reason

    def _first_of(self, results: list[Any]) -> Any:
        """The first result to arrive, or None if the replica is stopped before then."""
        while not self._stopped.is_set():
            if ready := ray.wait(results, timeout=_POLL_SECONDS)[0]:
                return ray.get(ready[0])
        return None


def _start_node(group: PlacementGroup, index: int) -> Any:
    bundle = group.bundle_specs[index]
    options = ray.remote(NodeActor).options(
        num_cpus=bundle["CPU"],
        num_gpus=bundle.get("GPU", 0),
        scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
    )
    return options.remote(VERSION, os.environ.get("OMP_NUM_THREADS"))


def _join(address: str) -> None:
    """Connect to an existing cluster. Ray reads the user's token itself.

    The address is checked first, because given "local" or nothing, Ray would start a new cluster.
    """
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or "auto"
    host, _, port = address.rpartition(":")
    if address != "auto" and ("/" in host or not (host and port.isdecimal())):
        raise StartError(f"--ray-address must be auto or the head's HOST:PORT, not {address!r}")
    try:
        if address != "auto":  # fail fast, where Ray would retry for minutes
            socket.create_connection((host, int(port)), _WAIT_SECONDS).close()
        ray.init(address, logging_level=logging.WARNING)
    except Exception as error:
        raise StartError(f"can't join the Ray cluster at {address}: {error}") from None
