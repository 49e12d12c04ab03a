"""Fault injection for chaos.py. It touches only the processes and sockets of the given server."""

import asyncio
import contextlib
import ctypes
import itertools
import os
import re
import socket
from collections import Counter

import psutil

# A pause is shorter than the watchdog's timeout, and a freeze lasts until the process is replaced.
# No front is killed or frozen, since its connections would end with it.
FAULTS = [
    *(f"kill {role}" for role in ("worker", "scheduler", "detokenizer", "compiler")),
    *(f"pause {role}" for role in ("worker", "scheduler", "detokenizer", "front", "supervisor")),
    *(f"freeze {role}" for role in ("worker", "scheduler", "detokenizer", "compiler")),
    *["reset links", "update weights"] * 3,
]
VERSIONS = ("a", "b")  # also the names of their folders
PAUSE_SECONDS = (1, 11)
_REPLICA = ("worker", "scheduler")
_PIDFD_GETFD = 438  # the number of that system call


async def update_weights(session, version):
    body = {"model_path": version, "weight_version": version}
    async with session.post("/update_weights_from_disk", json=body) as response:
        assert response.status == 200, await response.text()


async def count_recoveries(session):
    async with session.get("/metrics") as response:
        found = re.findall(r'recoveries_total{.*kind="(\w+)".* (\S+)', await response.text())
    return Counter({kind: int(float(count)) for kind, count in found})


def reset_connection(pid, connection):
    """Abort it with an RST, as a firewall would: `connect` to no address does that."""
    libc, process = ctypes.CDLL(None, use_errno=True), os.pidfd_open(pid)
    copy = libc.syscall(_PIDFD_GETFD, process, connection.fd, 0)
    os.close(process)
    if copy < 0:
        raise OSError(ctypes.get_errno(), "can't reach the server's socket")
    with socket.socket(fileno=copy) as duplicate:
        if duplicate.getpeername() == connection.raddr:  # the descriptor may have been reused
            libc.connect(copy, bytes(16), 16)


class FaultInjector:
    """Injects faults, and keeps track of the restarts that they explain."""

    def __init__(self, session, supervisor, rng):
        """`supervisor` is the server's pid."""
        self._session, self._supervisor, self._rng = session, supervisor, rng
        self._seen = {}  # roles, by process
        self._doomed = set()  # the processes that a fault has ended, or will end
        self._expected_restarts = Counter()
        self._versions = itertools.cycle(VERSIONS[::-1])
        self._tasks = []

    async def inject(self, fault):
        """Returns False if there is nothing to inject it into now."""
        verb, role = fault.split()
        live = await self._live_processes()
        if verb == "update":
            update = update_weights(self._session, next(self._versions))
            self._tasks.append(asyncio.create_task(update))
            return True
        if verb == "reset":
            return self._reset_links([process.pid for process in live])
        if not (victims := [process for process in live if live[process]["role"] == role]):
            return False
        victim = self._rng.choice(victims)
        victim.kill() if verb == "kill" else victim.suspend()
        if verb == "pause":
            self._tasks.append(asyncio.create_task(self._resume_later(victim)))
        elif role in _REPLICA:
            self._expected_restarts["replica_restart"] += 1
            self._doomed |= {
                process
                for process, listed in live.items()
                if listed["role"] in _REPLICA and listed["replica"] == live[victim]["replica"]
            }
        else:
            self._expected_restarts[f"{role}_restart"] += 1
            self._doomed.add(victim)
        return True

    async def finish(self, recoveries_before):
        """Wait for the pauses and updates. Returns those that failed, and unexplained restarts."""
        results = await asyncio.gather(*self._tasks, return_exceptions=True)
        problems = [f"a fault failed: {error!r}" for error in results if error]
        problems += [
            f"the {role} {process.pid} ended, though no fault should have ended it"
            for process, role in self._seen.items()
            if process not in self._doomed and not process.is_running()
        ]
        recoveries = await count_recoveries(self._session) - recoveries_before
        print("recoveries:", dict(recoveries), flush=True)
        extra = recoveries - self._expected_restarts
        return problems + [f"{extra[k]} too many of {k}" for k in extra if k.endswith("_restart")]

    async def _live_processes(self):
        """The entry in /server_info of each that is up, and not about to be replaced."""
        async with self._session.get("/server_info") as response:
            listed = (await response.json()).get("processes")
        if not listed:  # a scheduler doesn't answer
            return {}
        live = {}
        for entry in [*listed, {"role": "supervisor", "pid": self._supervisor}]:
            with contextlib.suppress(psutil.NoSuchProcess):
                live[psutil.Process(entry["pid"])] = entry
        self._seen |= {process: entry["role"] for process, entry in live.items()}
        return {process: entry for process, entry in live.items() if process not in self._doomed}

    async def _resume_later(self, process):
        await asyncio.sleep(self._rng.uniform(*PAUSE_SECONDS))
        with contextlib.suppress(psutil.NoSuchProcess):  # a later fault has ended it
            process.resume()

    def _reset_links(self, pids):
        """Half of all links to an inbox. The supervisor has a link to each, and none to gloo."""
        sockets = [(pid, s) for pid in pids for s in psutil.Process(pid).net_connections("tcp")]
        ends = {
            end
            for pid, s in sockets
            if pid == self._supervisor and s.raddr
            for end in (s.laddr, s.raddr)
        }
        inboxes = ends & {s.laddr for _, s in sockets if s.status == psutil.CONN_LISTEN}
        links = [(pid, s) for pid, s in sockets if s.raddr in inboxes]
        for pid, connection in self._rng.sample(links, len(links) // 2):
            reset_connection(pid, connection)
        return len(links) > 1
