"""Time /v1/embeddings on any server, in prompt tokens and inputs a second.

    python bench/embeddings.py http://127.0.0.1:8000 [--repeats 3]

`long` has the prompts of load.py's `prefill`, so the two rates compare. Every request of a workload
is sent at once. A workload runs once to warm up, and then on new prompts; the median is printed.
"""

import argparse
import asyncio
import json
import random
import statistics
import time

import aiohttp

# Requests, inputs in each, and tokens in each input.
WORKLOADS = {"long": (32, 1, 4096), "passages": (32, 32, 256), "queries": (64, 64, 16)}


async def embed(session, body):
    async with session.post("/v1/embeddings", data=body) as response:
        response.raise_for_status()
        return await response.read()


async def seconds_for(session, requests, inputs, tokens):
    def body():
        prompts = [random.choices(range(1000, 40_000), k=tokens) for _ in range(inputs)]
        return json.dumps({"input": prompts, "encoding_format": "base64"})

    bodies = [body() for _ in range(requests)]
    start = time.perf_counter()
    replies = await asyncio.gather(*(embed(session, each) for each in bodies))
    seconds = time.perf_counter() - start
    assert all(len(json.loads(reply)["data"]) == inputs for reply in replies)
    return seconds


async def main(args):
    headers = {"Content-Type": "application/json"}
    async with aiohttp.ClientSession(args.url, headers=headers) as session:
        for name, (requests, inputs, tokens) in WORKLOADS.items():
            runs = [await seconds_for(session, *WORKLOADS[name]) for _ in range(args.repeats + 1)]
            rate = requests * inputs / statistics.median(runs[1:])
            print(f"{name:9} {rate * tokens:>9,.0f} tok/s {rate:>8,.0f} inputs/s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url")
    parser.add_argument("--repeats", type=int, default=3)
    asyncio.run(main(parser.parse_args()))
