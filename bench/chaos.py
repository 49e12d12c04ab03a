"""Kill a server's processes under load, and check that no client notices more than a pause.

    python bench/chaos.py [MODEL] [--requests 500] [--kills 10]

Starts its own server on the CPU, and signals only processes that this server lists. The same
seeded requests are sent twice, first without kills and then with them, and must get equal replies.
"""

import argparse
import asyncio
import contextlib
import json
import math
import os
import random
import signal
import time

import aiohttp

from stretto.deploy import launch

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 30}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
OPTIONS = [
    {"temperature": 0},
    {"top_p": 0.9, "top_k": 40},
    {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "min_tokens": 8},
    {"logprobs": 2, "echo": True},
    {"json_schema": SCHEMA, "logprobs": 0},
    {"regex": "([a-z]{1,8} ){12}🦉", "observers": ["entropy", "masked_mass"]},
    {"stop": ["the end", "er."], "n": 2},
    {"use_beam_search": True, "n": 2, "max_tokens": 8, "stream": False},
]
VICTIMS = ["worker", "scheduler", "detokenizer"]


def make_requests(count, rng):
    return [
        {
            "prompt": f"Story {i}. " + "Once upon a time there was a fox. " * rng.randint(0, 4),
            "max_tokens": rng.randint(8, 80),
            "seed": i,
            "stream": rng.random() < 0.6,
            "return_token_ids": True,
            **OPTIONS[i % len(OPTIONS)],
        }
        for i in range(count)
    ]


async def complete(session, body):
    """Each choice's token ids, text, finish reasons and floats, which a new prefill may round."""
    async with session.post("/v1/completions", json=body) as response:
        payload = await response.text()
    assert response.status == 200, payload
    events = [payload]
    if body["stream"]:
        *events, done = [line[6:] for line in payload.split("\n") if line]
        assert done == "[DONE]"
    choices = [([], "", [], {}) for _ in range(body.get("n", 1))]
    for event in map(json.loads, events):
        assert "error" not in event, event
        for part in event["choices"]:
            token_ids, text, reasons, numbers = choices[part["index"]]
            columns = part.get("observations", {})
            columns["logprobs"] = (part["logprobs"] or {}).get("token_logprobs", [])
            for name, values in columns.items():
                numbers.setdefault(name, []).extend(value or 0.0 for value in values)
            reasons += filter(None, [part["finish_reason"]])
            choices[part["index"]] = (
                token_ids + part["token_ids"],
                text + part["text"],
                reasons,
                numbers,
            )
    return choices


def same(expected, actual):
    return all(
        ours[:3] == theirs[:3]
        and all(
            len(values) == len(theirs[3][name])
            and all(
                math.isclose(a, b, abs_tol=1e-3)
                for a, b in zip(values, theirs[3][name], strict=True)
            )
            for name, values in ours[3].items()
        )
        for ours, theirs in zip(expected, actual, strict=True)
    )


async def send_all(url, bodies, kills, rng, concurrency):
    """The kills are spread evenly over the requests' completion."""
    timeout = aiohttp.ClientTimeout(total=1800)
    async with aiohttp.ClientSession(url, timeout=timeout) as session:
        slots = asyncio.Semaphore(concurrency)

        async def send(body):
            async with slots:
                return await complete(session, body)

        tasks = [asyncio.create_task(send(body)) for body in bodies]
        killed = set()
        while len(killed) < kills:
            await asyncio.sleep(0.01)
            done = sum(task.done() for task in tasks)
            assert done < len(tasks), "the requests ended before the kills did"
            if done < (len(killed) + 0.2) * len(tasks) / (kills + 1):
                continue
            async with session.get("/server_info") as response:
                processes = (await response.json())["processes"]
            role = VICTIMS[len(killed) % len(VICTIMS)]
            if pids := [
                p["pid"] for p in processes if p["role"] == role and p["pid"] not in killed
            ]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid := rng.choice(pids), signal.SIGKILL)
                    killed.add(pid)
                    print(f"killed a {role} after {done} replies", flush=True)
        return await asyncio.gather(*tasks)


def run(url, requests, kills, seed=0, concurrency=32):
    """Returns the requests whose replies differ."""
    rng = random.Random(seed)
    bodies = make_requests(requests, rng)
    expected, actual = (asyncio.run(send_all(url, bodies, n, rng, concurrency)) for n in (0, kills))
    return [
        body for body, *replies in zip(bodies, expected, actual, strict=True) if not same(*replies)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--data-parallel-size", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    start = time.monotonic()
    with launch(args.model, device="cpu", data_parallel_size=args.data_parallel_size) as client:
        different = run(client.server_info()["url"], args.requests, args.kills, args.seed)
    print(*different, sep="\n")
    print(f"{args.requests} answered, {len(different)} differ, {time.monotonic() - start:.0f} s")
    raise SystemExit(bool(different))


if __name__ == "__main__":
    main()
