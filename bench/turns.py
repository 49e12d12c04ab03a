"""How quick short turns stay while long prompts arrive, on any OpenAI-compatible server.

python bench/turns.py URL [SECONDS]

Eight chats have 4,000 cached tokens each. A turn adds 100, streams 16, and then pauses for 0.2 s.
Beside them, two clients each send one prompt of 30,000 tokens after another.
"""

import asyncio
import random
import sys
import time

import aiohttp
import numpy as np


def ids(count):
    return [random.randrange(1000, 40_000) for _ in range(count)]


async def main(url, seconds="10"):
    firsts, gaps, long_ones = [], [], []
    async with aiohttp.ClientSession(url) as session:
        async with session.get("/v1/models") as response:
            model = (await response.json())["data"][0]["id"]

        async def stream(prompt, tokens):
            """The time to the first event, and those between the others."""
            body = {"model": model, "prompt": prompt, "max_tokens": tokens, "ignore_eos": True}
            times = [time.perf_counter()]
            async with session.post("/v1/completions", json=body | {"stream": True}) as response:
                response.raise_for_status()
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        times.append(time.perf_counter())
            return np.diff(times)

        async def chat(history):
            await asyncio.sleep(random.random())
            while time.perf_counter() < end:
                first, *others = await stream(history + ids(100), 16)
                firsts.append(first)
                gaps.extend(others)
                await asyncio.sleep(0.2)

        async def long_prompts():
            while time.perf_counter() < end:
                long_ones.append((await stream(ids(30_000), 1))[0])

        histories = [ids(4000) for _ in range(8)]
        await asyncio.gather(*(stream(history, 1) for history in histories))
        end = time.perf_counter() + float(seconds)
        await asyncio.gather(*map(chat, histories), long_prompts(), long_prompts())
    for name, values in (("first token", firsts), ("between tokens", gaps), ("long", long_ones)):
        median, worst = 1000 * np.percentile(values, [50, 99])
        print(
            f"{name:15} median {median:6.0f} ms, 99th percentile {worst:6.0f} ms, of {len(values)}"
        )


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
