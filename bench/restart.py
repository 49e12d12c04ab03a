"""The pause that a stream sees when its worker is killed. The server must be on this host.

python bench/restart.py URL
"""

import json
import os
import signal
import sys
import time
import urllib.request

import numpy as np


def main(url):
    with urllib.request.urlopen(f"{url}/server_info") as response:
        worker = next(p["pid"] for p in json.load(response)["processes"] if p["role"] == "worker")
    body = {"prompt": "Once", "max_tokens": 1000, "ignore_eos": True, "stream": True}
    request = urllib.request.Request(
        f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    times = []
    with urllib.request.urlopen(request) as response:
        for line in response:
            if line.startswith(b"data: {"):
                assert b'"error"' not in line, line
                times.append(time.perf_counter())
                if len(times) == 20:
                    os.kill(worker, signal.SIGKILL)
    print(f"The longest pause was {np.diff(times).max():.1f} s")


if __name__ == "__main__":
    main(sys.argv[1])
