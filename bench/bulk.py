"""Check that memory stays flat while one `client.batch` call sends many requests, on the CPU.

    python bench/bulk.py MODEL [--requests 100000] [--seconds 3600]

Each request has its own prompt, and gets one token. Use a tiny model. Compares each process's
memory at the end with that after half of the requests.
"""

import argparse
import itertools
import os
import time

from soak import memory

from stretto.client import StrettoError
from stretto.deploy import launch


def prompt_of(number):
    return [100 + int(digit) for digit in str(number)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--seconds", type=float, default=3600, help="Send no more after this.")
    args = parser.parse_args()
    options = {"max_tokens": 1, "temperature": 0, "return_token_ids": True}
    with launch(args.model, device="cpu", kv_cache_tokens=8192, max_num_seqs=128) as client:
        info = client.server_info()
        info["processes"].append({"role": "client", "pid": os.getpid()})
        started, readings = time.monotonic(), []
        numbers = itertools.takewhile(
            lambda _: time.monotonic() - started < args.seconds, range(args.requests)
        )
        requests = ({"prompt": prompt_of(number), **options} for number in numbers)
        for number, result in enumerate(client.batch(requests)):
            if isinstance(result, StrettoError):
                raise result
            assert result.prompt_token_ids == prompt_of(number), "the results are out of order"
            if (number + 1) % (args.requests // 10) == 0:
                readings.append(memory(info))
        seconds = time.monotonic() - started
    print(f"{number + 1:,} requests in {seconds:.0f} s")
    print(f"Resident MiB after every {args.requests // 10:,}:")
    for name in readings[0]:
        print(f"{name:26}", *(f"{reading[name]:5.0f}" for reading in readings))
    raise SystemExit(any(readings[-1][name] > 1.1 * mib for name, mib in readings[4].items()))


if __name__ == "__main__":
    main()
