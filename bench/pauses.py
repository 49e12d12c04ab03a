"""Send the largest allowed request of each kind beside a stream, and report its longest pause.

    python bench/pauses.py [KIND ...] [--scale 0.1]

Starts its own server on the CPU. The model has one small layer and random weights, so that its
steps, which the pauses include, are short. The exit status is 1 if a pause reaches 0.5 s, a
request gets the wrong status, or a process restarts.

"pause" is wall time, so it includes any wait for a core on a busy host. The next two are CPU times
within one gap of the stream, which leave that out. "work" is the most that the front, detokenizer
and scheduler used together, with the one that used most, and "step" is the worker's most. "cpu" and
"MiB" are the totals of those three and the front's helpers: compare them at two scales to see that
they grow linearly.
"""

import argparse
import contextlib
import http.client
import json
import os
import socket
import threading
import time
from urllib.parse import urlsplit

import psutil
import zmq
from largest import COMPLETIONS, KINDS, make

from stretto.deploy import launch

LIMIT_SECONDS = 0.5
VOCAB = 49152
SMALL_MODEL = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}
WATCHED = ("front", "detokenizer", "scheduler", "worker")
OVER_SDK = ["token_batch", "echoed_choices", "prompt_logprobs", "tool_parameters"]
ALL = [*KINDS, *(f"sdk:{kind}" for kind in OVER_SDK), "sdk:empty_frames"]
ENDLESS_SECONDS = 2  # that a client stays once its request is queued


def cpu_seconds(process, ended_children=False):
    return sum(process.cpu_times()[: 4 if ended_children else 2])


class Stream(threading.Thread):
    """Reads tokens until it is told to stop, and samples the processes at each."""

    def __init__(self, address, processes):
        super().__init__(daemon=True)
        self.address, self.processes = address, processes
        self.flowing, self.stopping = threading.Event(), threading.Event()
        self.pause, self.step, self.work = 0.0, 0.0, (0.0, "")

    def tokens(self):
        body = {"prompt": "Hi", "max_tokens": 4000, "ignore_eos": True, "temperature": 0}
        body |= {"stream": True, "priority": -1}
        while True:
            with contextlib.closing(http.client.HTTPConnection(self.address)) as connection:
                connection.request("POST", COMPLETIONS, json.dumps(body))
                yield from (line for line in connection.getresponse() if b'"text"' in line)

    def run(self):
        last = None
        for _ in self.tokens():
            now = time.monotonic(), {role: cpu_seconds(p) for role, p in self.processes.items()}
            if last:
                self.pause = max(self.pause, now[0] - last[0])
                used = {role: now[1][role] - last[1][role] for role in WATCHED}
                self.step = max(self.step, used.pop("worker"))
                self.work = max(self.work, (sum(used.values()), max(used, key=used.get)))
            last = now
            self.flowing.set()
            if self.stopping.is_set():
                return


class Usage(threading.Thread):
    """The CPU time and the peak growth in memory of these processes and the front's helpers."""

    def __init__(self, processes):
        super().__init__(daemon=True)
        self.processes, self.stopping = processes, threading.Event()
        self.cpu, self.first_memory = self.sample()
        self.memory = 0

    def sample(self):
        cpu = memory = 0
        for process in (*self.processes.values(), *self.processes["front"].children()):
            with contextlib.suppress(psutil.Error):
                cpu += cpu_seconds(process, ended_children=True)
                memory += process.memory_info().rss
        return cpu, memory

    def run(self):
        while not self.stopping.wait(0.1):
            self.memory = max(self.memory, self.sample()[1] - self.first_memory)
        self.cpu = self.sample()[0] - self.cpu


def queued(load):
    return load["waiting"] + load["waiting_grammar"]


def await_queued(client):
    while not queued(client.server_info()["load"]):
        time.sleep(0.2)
    time.sleep(ENDLESS_SECONDS)


def await_idle(client, running=0):
    while queued(load := client.server_info()["load"]) or load["running"] > running:
        time.sleep(0.05)


def over_http(client, address, request):
    with contextlib.closing(http.client.HTTPConnection(address)) as connection:
        connection.request("POST", request.path, request.body)
        if request.endless:
            await_queued(client)
            return 200
        response = connection.getresponse()
        while response.read(2**20):
            pass
        return response.status


def over_sdk(client, endpoint, request):
    method = "generate" if request.path == COMPLETIONS else "chat"
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger = 0
        dealer.connect(endpoint)
        dealer.send_multipart([json.dumps({"id": 1, "method": method}).encode(), request.body])
        if request.endless:
            await_queued(client)
            return 200
        while len(reply := dealer.recv(copy=False).buffer) == 2:  # a probe
            pass
        return (
            200 if b'"data"' in bytes(reply[:20]) else json.loads(bytes(reply))["error"]["status"]
        )


def empty_frames(client, endpoint, scale):
    """One message of 16 million frames. Either an error or a closed connection refuses it."""
    address = urlsplit(endpoint)
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0"))
        connection.recv(64, socket.MSG_WAITALL)
        connection.sendall(b"\x04\x1c\x05READY\x0bSocket-Type\0\0\0\x06DEALER")
        with contextlib.suppress(ConnectionError):
            connection.sendall(b"\x01\x00" * int(16_000_000 * scale) + b"\x00\x00")
            while (received := connection.recv(4096)) and b"error" not in received:
                pass
    client.server_info()  # the SDK answers again
    return 400


def sender(client, name, context, scale):
    """Return a function that sends the request and gives its status, and the right status."""
    info, kind = client.server_info(), name.removeprefix("sdk:")
    if kind == "empty_frames":
        return lambda: empty_frames(client, info["zmq_endpoint"], scale), 400
    request = make(kind, context, VOCAB, scale)
    if kind != name:
        return lambda: over_sdk(client, info["zmq_endpoint"], request), request.status
    return lambda: over_http(client, urlsplit(info["url"]).netloc, request), request.status


def measure(client, name, context, scale):
    """Print one line, and return whether all is well."""
    info, (send, expected) = client.server_info(), sender(client, name, context, scale)
    processes = {
        p["role"]: psutil.Process(p["pid"]) for p in info["processes"] if p["role"] in WATCHED
    }
    stream = Stream(urlsplit(info["url"]).netloc, processes)
    usage = Usage({role: each for role, each in processes.items() if role != "worker"})
    stream.start()
    stream.flowing.wait()
    usage.start()
    started = time.monotonic()
    status = send()
    took = time.monotonic() - started
    await_idle(client, running=1)
    time.sleep(0.2)  # for the other processes to finish with it
    for thread in (stream, usage):
        thread.stopping.set()
        thread.join()
    await_idle(client)
    work, role = stream.work
    print(
        f"{name:28}{status:6}{took:8.1f}{stream.pause:8.2f}{work:7.2f} {role:12}"
        f"{stream.step:7.2f}{usage.cpu:6.1f}{usage.memory / 2**20:8.0f}",
        flush=True,
    )
    restarted = client.server_info()["processes"] != info["processes"]
    return stream.pause < LIMIT_SECONDS and not restarted and (status == expected or scale < 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=f"of {', '.join(ALL)}")
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--context", type=int, default=32768)
    parser.add_argument("--max-num-seqs", type=int, default=40)
    args = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with launch(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        device="cpu",
        load_format="dummy",
        hf_overrides=json.dumps(SMALL_MODEL | {"max_position_embeddings": args.context}),
        max_num_seqs=args.max_num_seqs,
        max_num_batched_tokens=max(64, args.max_num_seqs),
        api_server_count=1,
        zmq_endpoint="tcp://127.0.0.1:*",
        allow_weight_transfer=True,
        allow_weight_updates=os.path.dirname(os.path.abspath(__file__)),
        enable_lora=True,
    ) as client:
        print(f"{'':28}status  took s pause s work s {'':12} step s cpu s     MiB")
        failed = [n for n in args.kinds or ALL if not measure(client, n, args.context, args.scale)]
    print(f"Load {os.getloadavg()[1]:.1f} on {os.cpu_count()} cores. Failed: {failed or None}")
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
