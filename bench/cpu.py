"""Output tokens a second for one request and for eight at once, on servers that take turns.

python bench/cpu.py URL [URL ...]

Each request has a short prompt that no cache has seen, and samples 64 tokens at temperature 0.7.
"""

import json
import random
import statistics
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

ROUNDS, TOKENS = 7, 64


def complete(url):
    prompt = f"{random.randrange(1000)} years ago, in a small town by the sea, there lived"
    body = {"prompt": prompt, "max_tokens": TOKENS, "ignore_eos": True, "temperature": 0.7}
    body |= {"top_k": 0, "top_p": 1, "min_p": 0}  # llama.cpp has filters by default
    request = urllib.request.Request(
        f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request) as response:
        return json.load(response)["usage"]["completion_tokens"]


def rate(url, requests):
    started = time.perf_counter()
    with ThreadPoolExecutor(requests) as threads:
        tokens = sum(threads.map(complete, [url] * requests))
    return tokens / (time.perf_counter() - started)


def main(urls):
    for requests in (1, 8):
        rounds = [[rate(url, requests) for url in urls] for _ in range(ROUNDS)]
        for url, rates in zip(urls, zip(*rounds, strict=True), strict=True):
            spread = f"{min(rates):.1f} to {max(rates):.1f}"
            print(f"{requests} at once, {url}: {statistics.median(rates):.1f} ({spread})")


if __name__ == "__main__":
    main(sys.argv[1:])
