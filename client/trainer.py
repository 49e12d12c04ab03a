"""Sends weights from a trainer's memory to a server. Unlike the rest of the SDK, it needs torch."""

import secrets
import socket
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, Self

import torch

from ..protocol.collectives import host_store, join_named_group
from ..protocol.transfers import TrainerGroup
from .blocking import Client

_BUCKET_BYTES = 1 << 30  # of tensors in one call, which are all held at once


class WeightSender:
    """A process group with the server, which needs --allow-weight-transfer.

    `host` is this process's address, as the server reaches it. With "nccl", the current GPU must be
    none of the server's.
    """

    def __init__(
        self, client: Client, backend: Literal["gloo", "nccl"] = "gloo", host: str = "127.0.0.1"
    ) -> None:
        settings = client.server_info()["settings"]
        self._client, self._calls = client, ThreadPoolExecutor(1)
        self._device = torch.device("cpu" if backend == "gloo" else "cuda")
        if not settings["allow_weight_transfer"] or (backend, settings["device"]) == (
            "nccl",
            "cpu",
        ):
            # The server's refusal says why, and we needn't wait for a rank that won't come.
            self._join(
                TrainerGroup(backend=backend, host=host, port=1, rank_offset=1, world_size=2)
            )
        listener = socket.create_server((host, 0))
        self._group = group = TrainerGroup(
            name=secrets.token_hex(8),
            backend=backend,
            host=host,
            port=listener.getsockname()[1],
            rank_offset=1,
            world_size=1 + settings["tensor_parallel_size"] * settings["data_parallel_size"],
        )
        self._store = host_store(listener, settings["weight_transfer_timeout"])
        joined = self._calls.submit(self._join, group)
        self._members = join_named_group(self._store, group, 0)
        joined.result()

    def send(
        self, tensors: Iterable[tuple[str, torch.Tensor]], weight_version: str | None = None
    ) -> str:
        """Replace these weights, named as in a checkpoint. Returns once all replicas have them."""
        self._client.call("start_weight_update")
        bucket: dict[str, torch.Tensor] = {}
        size = 0
        for name, tensor in tensors:
            bucket[name] = tensor.detach()
            if (size := size + tensor.nbytes) >= _BUCKET_BYTES:
                self._send_bucket(bucket)
                bucket, size = {}, 0
        if bucket:
            self._send_bucket(bucket)
        finished = self._client.call("finish_weight_update", weight_version=weight_version)
        return str(finished["weight_version"])

    def close(self) -> None:
        try:
            self._client.call("destroy_weights_update_group", group_name=self._group.name)
        finally:  # also if the server is gone
            self._calls.shutdown()
            self._members.abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _join(self, group: TrainerGroup) -> None:
        self._client.call(
            "init_weights_update_group",
            master_address=group.host,
            master_port=group.port,
            rank_offset=group.rank_offset,
            world_size=group.world_size,
            group_name=group.name,
            backend=group.backend,
        )

    def _send_bucket(self, bucket: dict[str, torch.Tensor]) -> None:
        call: Callable[..., Any] = self._client.call
        received = self._calls.submit(
            call,
            "update_weights_from_distributed",
            names=[*bucket],
            dtypes=[str(tensor.dtype) for tensor in bucket.values()],
            shapes=[[*tensor.shape] for tensor in bucket.values()],
            group_name=self._group.name,
        )
        try:
            for tensor in bucket.values():
                data = tensor.to(self._device).contiguous().view(-1).view(torch.uint8)
                self._members.broadcast(data, 0).wait()
        finally:
            received.result()  # if the group broke, the server's error says why
