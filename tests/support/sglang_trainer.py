"""A trainer's side of SGLang's weight transfer. As a program, it dies halfway through one."""

import datetime
import os
import secrets
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import safetensors.torch
import torch.distributed as dist
from http_calls import WAIT_SECONDS, http, post
from torch.distributed import distributed_c10d


class SglangTrainer:
    """Rank 0 of a group that torch.distributed makes beside the default one, as slime does."""

    def __init__(self, url, ranks=1, backend="gloo", route="/init_weights_update_group"):
        self.url, self.calls = url, ThreadPoolExecutor(1)
        self.name = secrets.token_hex(4) if "group" in route else "weight_update_group"
        listener = socket.create_server(("127.0.0.1", 0))
        port, timeout = listener.getsockname()[1], datetime.timedelta(seconds=WAIT_SECONDS)
        info = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1}
        info["world_size"] = ranks + 1
        body = info | {"group_name": self.name, "backend": backend}
        joined = self.calls.submit(
            post, url, route, **(body if "group" in route else {"init_info": info})
        )
        store = dist.TCPStore(
            "127.0.0.1", port, ranks + 1, True, timeout, master_listen_fd=listener.detach()
        )
        self.group, _ = distributed_c10d._new_process_group_helper(
            ranks + 1,
            0,
            [],
            backend,
            dist.PrefixStore(self.name, store),
            self.name,
            timeout=timeout,
        )
        joined.result()

    def announce(self, tensors, **fields):
        """The future of the reply, which comes when the tensors have."""
        body = {"names": [*tensors], "group_name": self.name, **fields}
        body["dtypes"] = [str(each.dtype).removeprefix("torch.") for each in tensors.values()]
        body["shapes"] = [each.shape for each in tensors.values()]
        return self.calls.submit(
            http.post, self.url + "/update_weights_from_distributed", json=body
        )

    def broadcast(self, tensors):
        for tensor in tensors:
            self.group.broadcast([tensor]).wait()

    def send(self, tensors, status=200, **fields):
        reply = self.announce(tensors, **fields)
        self.broadcast(tensors.values())
        assert reply.result().status_code == status, reply.result().text
        return reply.result().json()


def halves(tensors):
    names = [*tensors]
    return [{name: tensors[name] for name in names[start::2]} for start in (0, 1)]


if __name__ == "__main__":
    url, path, ranks, backend, sent = sys.argv[1:]
    device = "cuda" if backend == "nccl" else "cpu"
    trainer = SglangTrainer(url, int(ranks), backend)
    first, second = halves(safetensors.torch.load_file(path, device))
    trainer.send(first, flush_cache=False)
    if int(sent):  # it dies in a call, and not between two
        trainer.announce(second, flush_cache=False)
        trainer.broadcast([*second.values()][: int(sent)])
    os.kill(os.getpid(), signal.SIGKILL)
