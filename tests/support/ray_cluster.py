"""A real Ray cluster on two hosts, which are network namespaces that reach only each other.

Ray contacts outside addresses unasked, so it runs nowhere else. They have no default route, the
file in HOME skips its probe of cloud metadata, and its usage report is given no URL to go to.
"""

import contextlib
import ctypes
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from http_calls import wait_until

HEAD, OTHER = "10.213.0.1", "10.213.0.2"
ADDRESS = f"{HEAD}:6379"
_CLONE_NEWNET = 0x40000000


def _ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


class Cluster:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.spaces = {host: f"stretto-{os.getpid()}-{i}" for i, host in enumerate([HEAD, OTHER])}
        self.disks = {host: self.folder / host for host in self.spaces}
        for disk in self.disks.values():
            disk.mkdir()
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        kept = ("PATH", "LANG", "OMP_NUM_THREADS", "LD_LIBRARY_PATH", "PYTHONPATH")
        self.env = {name: os.environ[name] for name in kept if name in os.environ} | {
            "HOME": folder,
            "HF_HUB_CACHE": self.disks[HEAD],
            "HF_HUB_OFFLINE": "1",
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "nowhere",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_enable_worker_prestart": "0",
            "RAY_worker_niceness": "0",  # at the default of 15, they starve on a busy machine
            "RAY_health_check_initial_delay_ms": "0",
            "RAY_health_check_period_ms": "500",
        }

    def connect(self):
        ours, theirs = self.spaces.values()
        _ip("-n", ours, "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", theirs)
        for host, space in self.spaces.items():
            _ip("-n", space, "address", "add", f"{host}/30", "dev", "eth0")
            for link in ("lo", "eth0"):
                _ip("-n", space, "link", "set", link, "up")
            assert "default" not in _ip("-n", space, "route")

    def on(self, host):
        """The start of a command that runs there, with mounts of its own."""
        return ["ip", "netns", "exec", self.spaces[host]]

    def start_node(self, host, cpus, gpus=0):
        """Each has a disk of its own, which is also its hub cache."""
        role = ["--address", ADDRESS]
        hide = ["sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', self.disks[HEAD]]
        if host == HEAD:
            role, hide = ["--head", "--port=6379", "--include-dashboard=false", "--no-monitor"], []
        command = [*hide, sys.executable, "-m", "ray.scripts.scripts", "start", *role]
        command += [f"--node-ip-address={host}", f"--num-cpus={cpus}", f"--num-gpus={gpus}"]
        command += ["--disable-usage-stats", f"--object-store-memory={80 << 20}"]
        env = self.env | {"HF_HUB_CACHE": self.disks[host]}
        with tempfile.TemporaryFile("w+") as output:
            status = subprocess.call(self.on(host) + command, env=env, stdout=output, stderr=output)
            output.seek(0)
            assert status == 0, output.read()

    def processes(self, host):
        """All were started by these tests, since the namespace is theirs."""
        found = []
        for pid in map(int, _ip("netns", "pids", self.spaces[host]).split()):
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [psutil.Process(pid)] if pid != os.getpid() else []
        return found

    def kill_node(self, host):
        def none_left():
            for process in (processes := self.processes(host)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            return not processes

        wait_until(none_left)

    def set_link(self, state):
        _ip("-n", self.spaces[OTHER], "link", "set", "eth0", state)

    @contextlib.contextmanager
    def entered(self):
        """This thread, and those that it starts, are on the head's host meanwhile."""
        setns = ctypes.CDLL(None).setns
        with open("/proc/thread-self/ns/net") as home:
            with open(f"/run/netns/{self.spaces[HEAD]}") as there:
                assert setns(there.fileno(), _CLONE_NEWNET) == 0
            try:
                yield
            finally:
                assert setns(home.fileno(), _CLONE_NEWNET) == 0


@contextlib.contextmanager
def two_hosts():
    if not shutil.which("ip"):
        pytest.skip("needs iproute2 to make network namespaces")
    with contextlib.ExitStack() as stack:
        # Not pytest's folder: Ray's socket paths would be too long.
        cluster = Cluster(stack.enter_context(tempfile.TemporaryDirectory(prefix="r")))
        try:
            for host, space in cluster.spaces.items():
                _ip("netns", "add", space)
                stack.callback(_ip, "netns", "delete", space)
                stack.callback(cluster.kill_node, host)
            cluster.connect()
        except subprocess.CalledProcessError as error:
            pytest.skip(f"can't make network namespaces: {error.stderr}")
        yield cluster
