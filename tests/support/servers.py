"""`stretto serve` as an operator runs it."""

import contextlib
import ipaddress
import os
import re
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import psutil
from http_calls import COMPLETIONS, http, strict_json, wait_until


def importing(*folders):
    """The environment, with these folders of tests/support first on the import path."""
    paths = [*(str(Path(__file__).parent / folder) for folder in folders), os.getenv("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


PLUG_INS = importing(".")  # so that a server finds the plug-ins of this folder


class Server:
    def __init__(self, popen, url):
        self.popen, self.url = popen, url

    def info(self):
        return http.get(self.url + "/server_info").json()

    def processes(self, role=None):
        listed = self.info()["processes"]
        return [psutil.Process(p["pid"]) for p in listed if role in (None, p["role"])]

    def status(self, path):
        return http.get(self.url + path).status_code

    def metric(self, name):
        """Its value for each set of labels, in the order of the labels."""
        lines = sorted(http.get(self.url + "/metrics").text.splitlines())
        return [float(line.split()[-1]) for line in lines if re.match(rf"stretto.{name}\b", line)]

    def restarts(self):
        return sum(self.metric("replica_restarts_total"))

    def recoveries(self):
        text = http.get(self.url + "/metrics").text
        found = re.findall(r'^stretto_recoveries_total{kind="(\w+)".* (\S+)$', text, re.MULTILINE)
        return Counter({kind: float(count) for kind, count in found})

    def stream(self, midway=lambda: None, **body):
        """One choice, joined. `midway` is called once its first tokens have come."""
        joined = {"token_ids": [], "text": "", "logprobs": [], "entropy": [], "versions": set()}
        body |= {"stream": True, "return_token_ids": True}
        with http.stream("POST", self.url + COMPLETIONS, json=body) as response:
            assert response.status_code == 200, response.read()
            for line in filter(None, response.iter_lines()):
                if line == "data: [DONE]":
                    return joined
                event = strict_json(line.removeprefix("data: "))
                assert "error" not in event, event
                if not joined["token_ids"]:
                    midway()
                (choice,) = event["choices"]
                joined["token_ids"] += choice["token_ids"]
                joined["text"] += choice["text"]
                joined["logprobs"] += (choice["logprobs"] or {}).get("token_logprobs", [])
                joined["entropy"] += choice.get("observations", {}).get("entropy", [])
                joined["routed_experts"] = choice.get("routed_experts")
                joined["versions"] |= {event.get("weight_version")} - {None}
        raise AssertionError("the stream has no end")


def serve_command(model, *flags):
    return [sys.executable, "-m", "stretto.deploy", "serve", str(model), "--port", "0", *flags]


@contextlib.contextmanager
def serving(model, *flags, prefix=(), **popen_options):
    command = [*prefix, *serve_command(model, *flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **popen_options) as popen:
        try:
            banner = next((line for line in popen.stdout if line.startswith("Serving")), None)
            assert banner, "the server did not start"
            yield Server(popen, re.search(r"http://[\d.:]+\d", banner).group())
        finally:
            popen.send_signal(signal.SIGINT)


def all_gone(processes):
    def gone(process):
        try:
            # A leader turns zombie before its other threads have ended, and they hold its sockets.
            zombie = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
            return zombie or not process.is_running()
        except psutil.NoSuchProcess:
            return True

    return all(map(gone, processes))


def await_replacement(server, process, count):
    """Until it is gone, and the server lists `count` processes again."""

    def replaced():
        pids = [listed["pid"] for listed in server.info()["processes"]]
        return process.pid not in pids and len(pids) == count

    wait_until(replaced)


def listening_hosts(processes):
    """In each process's own network namespace, which psutil doesn't look at."""
    hosts = set()
    for folder in (Path(f"/proc/{process.pid}") for process in processes):
        held = set()
        for link in (folder / "fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                held.add(os.readlink(link))
        for table in (folder / "net").glob("tcp*"):
            for row in map(str.split, table.read_text().splitlines()[1:]):
                if row[3] == "0A" and f"socket:[{row[9]}]" in held:
                    address = bytes.fromhex(row[1].partition(":")[0])
                    hosts.add(str(ipaddress.ip_address(address[::-1])))
    return hosts


def assert_same_reply(ours, theirs):
    assert ours["token_ids"] and ours["token_ids"] == theirs["token_ids"]
    assert ours["text"] == theirs["text"]
    for column in ("logprobs", "entropy"):
        pairs = zip(ours[column], theirs[column], strict=True)
        assert max((abs(a - b) for a, b in pairs if a != b), default=0) < 1e-3, column
