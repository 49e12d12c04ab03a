"""Times sleep and wake, and measures the GPU memory that a server's workers give back.

    stretto serve MODEL --enable-sleep-mode --deterministic &
    python bench/sleep.py http://127.0.0.1:8000

It also compares a reply's tokens and logprobs before and after, bit for bit.
"""

import json
import subprocess
import sys
import time
import urllib.request

URL = sys.argv[1]
REQUEST = {"prompt": list(range(500, 700)), "max_tokens": 64, "ignore_eos": True, "seed": 1, "n": 4}
REQUEST |= {"logprobs": 5, "return_token_ids": True, "temperature": 1, "top_p": 0.9}


def call(path, body=None):
    data = None if body is None else json.dumps(body).encode()
    with urllib.request.urlopen(URL + path, data) as response:
        return json.load(response)


def timed(path):
    started = time.monotonic()
    call(path, {})
    return time.monotonic() - started


def mib_by_process():
    query = ["--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    lines = subprocess.check_output(["nvidia-smi", *query], text=True).splitlines()
    return {int(pid): int(mib) for pid, mib in (line.split(",") for line in lines)}


def main():
    workers = [p["pid"] for p in call("/server_info")["processes"] if p["role"] == "worker"]
    first = call("/v1/completions", REQUEST)["choices"]
    for _ in range(3):
        awake = mib_by_process()
        sleeping = timed("/sleep")
        asleep = mib_by_process()
        waking = timed("/wake_up")
        same = call("/v1/completions", REQUEST)["choices"] == first
        print(f"sleep {sleeping:.2f} s, wake {waking:.2f} s, same bits: {same}")
        # In a container, nvidia-smi may have other process ids. Ours are those that shrank most.
        shrunk = sorted(awake.keys() & asleep.keys(), key=lambda pid: asleep[pid] - awake[pid])
        pids = workers if awake.keys() >= set(workers) else shrunk[: len(workers)]
        before, after = (sum(each[pid] for pid in pids) for each in (awake, asleep))
        print(f"  {before} MiB awake, {after} MiB asleep: {1 - after / max(before, 1):.1%} freed")


main()
