"""Look for leaks: many requests, with random aborts and fresh schemas, on the CPU.

    python bench/soak.py MODEL [--requests 20000]

Compares each process's memory at the end with that after a tenth of the requests. Use a tiny model.
"""

import argparse
import asyncio
import contextlib
import random

import aiohttp
import psutil

from stretto.deploy import launch


def make_request(number, rng):
    body = {
        "prompt": [rng.randrange(100, 4000) for _ in range(rng.randint(1, 60))],
        "max_tokens": rng.randint(1, 8),
        "stream": rng.random() < 0.5,
        "temperature": rng.choice([0, 0, 0, 1]),
        "logprobs": rng.choice([None, None, None, 2]),
    }
    if rng.random() < 0.4:
        field = {"type": "integer", "maximum": number}
        body["json_schema"] = {"type": "object", "properties": {f"field_{number}": field}}
    return body


async def send(url, numbers, rng):
    async def client(session):
        for number in numbers:
            timeout_seconds = rng.uniform(0, 0.2) if rng.random() < 0.2 else 600
            with contextlib.suppress(TimeoutError):
                async with (
                    asyncio.timeout(timeout_seconds),
                    session.post("/v1/completions", json=make_request(number, rng)) as response,
                ):
                    reply = await response.text()
                    assert response.status == 200 and '"error":{' not in reply, reply

    async with aiohttp.ClientSession(url) as session:
        await asyncio.gather(*(client(session) for _ in range(32)))
    await asyncio.sleep(2)


def memory(info):
    return {
        f"{p['role']} (pid {p['pid']})": psutil.Process(p["pid"]).memory_info().rss / 2**20
        for p in info["processes"]
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=20_000)
    args = parser.parse_args()
    rng, readings = random.Random(0), []
    with launch(args.model, device="cpu", kv_cache_tokens=8192) as client:
        for numbers in (range(args.requests // 10), range(args.requests // 10, args.requests)):
            asyncio.run(send(client.server_info()["url"], iter(numbers), rng))
            readings.append(memory(info := client.server_info()))
    early, late = readings
    assert early.keys() == late.keys(), "a process was restarted, which would hide its leaks"
    for name in early:
        print(f"{name:26} {early[name]:6.0f} MiB → {late[name]:6.0f} MiB")
    print(info["load"])
    held = any(info["load"][n] for n in ("running", "waiting", "waiting_grammar", "pages_in_use"))
    raise SystemExit(held or any(late[name] > 1.1 * early[name] for name in early))


if __name__ == "__main__":
    main()
