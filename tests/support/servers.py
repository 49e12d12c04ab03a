"""`stretto serve` as an operator runs it."""

import contextlib
import re
import subprocess
import sys

import psutil
from http_calls import http


class Server:
    def __init__(self, popen, url):
        self.popen, self.url = popen, url

    def processes(self, role=None):
        listed = http.get(self.url + "/server_info").json()["processes"]
        return [psutil.Process(p["pid"]) for p in listed if role in (None, p["role"])]


@contextlib.contextmanager
def serving(model, *flags, **popen_options):
    command = [sys.executable, "-m", "stretto.deploy", "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **popen_options) as popen:
        try:
            banner = next((line for line in popen.stdout if line.startswith("Serving")), "")
            yield Server(popen, re.search(r"http://[\d.:]+\d", banner).group())
        finally:
            popen.terminate()


def all_gone(processes):
    def gone(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(gone, processes))
