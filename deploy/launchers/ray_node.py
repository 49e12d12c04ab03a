"""The actor that runs a replica's processes on one Ray node. They die with it."""

import os
import select
import socket
from pathlib import Path

import msgspec
import psutil
import ray
from huggingface_hub.constants import HF_HUB_CACHE
from msgspec.structs import replace

from ...protocol import VERSION
from ...protocol.control import ProcessConfig, Weights
from ...protocol.errors import StartError
from ..config.checkpoint import DESCRIPTIONS, download, download_weights
from ..preflight import check_host
from .local import LocalProcess


class NodeActor:
    def __init__(self, version: str, threads: str | None) -> None:
        self._version = version
        self._threads = threads
        self._host: str = ray.util.get_node_ip_address()
        self._rendezvous: socket.socket | None = None

    def open_rendezvous(self) -> str:
        """On the node of rank 0, which inherits the socket."""
        self._rendezvous = socket.create_server((self._host, 0), backlog=1024)
        return f"tcp://{self._host}:{self._rendezvous.getsockname()[1]}"

    def run(self, encoded: bytes) -> str:
        """Returns when the first process ends, and says how."""
        try:
            if self._version != VERSION:
                raise StartError(f"it has stretto {VERSION}, and the launcher {self._version}")
            self._prepare_environment()
            members = msgspec.json.decode(encoded, type=list[ProcessConfig])
            check_host(members[0].settings, sum(each.role == "worker" for each in members))
            members = list(map(self._localize, members))
        except StartError as error:
            return f"can't start on {self._host}: {error}"
        processes = {process.exit_fd: process for process in map(LocalProcess, members)}
        exits = select.poll()
        for exit_fd in processes:
            exits.register(exit_fd, select.POLLIN)
        first = processes[exits.poll()[0][0]]
        return f"lost {first} on {self._host}, which {first.stop(grace=1)}"

    def _localize(self, member: ProcessConfig) -> ProcessConfig:
        """Fill in what only this node knows."""
        assert member.network
        member = replace(member, network=replace(member.network, host=self._host))
        if member.role != "worker":
            return member
        if self._rendezvous and member.rank == 0:
            member = replace(member, rendezvous_fd=self._rendezvous.fileno())
        return _with_local_models(member)

    def _prepare_environment(self) -> None:
        # Ray sets this too, except under RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES.
        if gpus := ray.get_gpu_ids():
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, gpus))
        # Ray has set this to the CPUs reserved, which would leave a GPU worker one mask thread.
        os.environ.pop("OMP_NUM_THREADS", None)
        if self._threads:
            os.environ["OMP_NUM_THREADS"] = self._threads
        for name, addresses in psutil.net_if_addrs().items():
            if any(entry.address == self._host for entry in addresses):
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")


def _with_local_models(worker: ProcessConfig) -> ProcessConfig:
    assert worker.weights
    settings = worker.settings
    with_weights = settings.load_format != "dummy"
    folder = tokenizer_folder = _local(worker.model.folder, settings.model, with_weights)
    if worker.model.tokenizer_folder != worker.model.folder and settings.tokenizer:
        tokenizer_folder = _local(worker.model.tokenizer_folder, settings.tokenizer, False)
    model = replace(worker.model, folder=folder, tokenizer_folder=tokenizer_folder)
    if model.draft and settings.draft_model:
        is_head = settings.speculator == "eagle3"
        draft_folder = _local(model.draft.folder, settings.draft_model, with_weights, is_head)
        model = replace(model, draft=replace(model.draft, folder=draft_folder))
    weights = worker.weights if worker.weights.serial else Weights(folder)
    return replace(worker, model=model, weights=weights)


def _local(launchers_folder: str, name: str, with_weights: bool, is_head: bool = False) -> str:
    """A hub model is fetched into this node's own cache, at the launcher's commit."""
    folder = Path(launchers_folder)
    from_hub = folder.parent.parent.name == "models--" + name.replace("/", "--")
    # In this node's own cache, a folder of the same name may be incomplete.
    if folder.is_dir() and not (from_hub and folder.is_relative_to(HF_HUB_CACHE)):
        return launchers_folder
    if not from_hub:
        raise StartError(f"it has no {folder}: a model's folder must be on every node")
    own = download(name, folder.name, DESCRIPTIONS)
    return str(download_weights(name, folder.name, own, is_head) if with_weights else own)
