"""Inject faults into a server under load, and check that no client notices more than a pause.

    python bench/chaos.py [--requests 2000] [--faults 50] [--scale 1] [FLAGS OF stretto serve]

Starts its own server on the CPU, with a random two-layer Llama and TCP links as under Ray. The
faults include updates between two sets of weights. Each request is then sent to a fresh server that
has the weights that its reply named, and must get an equal reply. It needs Linux.
"""

import argparse
import asyncio
import contextlib
import hashlib
import itertools
import json
import math
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

import aiohttp
from faults import FAULTS, VERSIONS, FaultInjector, count_recoveries, update_weights
from huggingface_hub import hf_hub_download
from largest import COMPLETIONS, KINDS, LargeRequest, make

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for its tokenizer and chat template
CONTEXT, VOCAB = 8192, 4096  # on a CPU, sampling from the whole vocabulary would take hours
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
ENDLESS_SECONDS = 5  # that a client stays with a request that would take hours
STREAM_TAIL_BYTES = 2**16
# `stretto serve`, with the links that it has on a Ray cluster.
SERVE_OVER_TCP = """
import zmq
from stretto.deploy import cli
from stretto.deploy.launchers.local import LocalLauncher
from stretto.protocol.control import Network

LocalLauncher.network = Network("127.0.0.1", zmq.curve_keypair()[1].decode())
cli.main()
"""


class Reply(NamedTuple):
    versions: set  # of the weights, as it names them
    exact: object  # what must be equal
    floats: dict  # what a new prefill may round differently


def own_schema(number, rng):
    words = [f"{number} {rng.getrandbits(24):x}" for _ in range(rng.choice([20, 20, 200, 2000]))]
    return {"json_schema": {"type": "array", "items": {"enum": words}, "minItems": 8}}


def make_requests(count, rng, scale):
    """One in three has a schema of its own. `scale` adds the largest of each kind."""
    requests = [
        {
            "prompt": f"Story {i}. " + "Once upon a time there was a fox. " * rng.randint(0, 4),
            "max_tokens": rng.randint(8, 80),
            "seed": i,
            "stream": rng.random() < 0.6,
            "return_token_ids": True,
            **(OPTIONS[i % len(OPTIONS)] if i % 3 else own_schema(i, rng)),
        }
        for i in range(count)
    ]
    if scale:
        for place, kind in zip(rng.sample(range(count), len(KINDS)), KINDS, strict=True):
            requests[place] = make(kind, CONTEXT, VOCAB, scale)
    return requests


async def complete(session, body):
    async with session.post(COMPLETIONS, json=body) as response:
        payload = await response.text()
    assert response.status == 200, payload
    events = [payload]
    if body["stream"]:
        *events, done = [line[6:] for line in payload.split("\n") if line]
        assert done == "[DONE]", done
    versions, exact, floats = set(), {}, {}
    for event in map(json.loads, events):
        assert "error" not in event, event
        versions.add(event.get("weight_version"))
        for part in event["choices"]:
            reasons = [part["finish_reason"]] if part["finish_reason"] else []
            for name, values in (part | {"finish_reason": reasons}).items():
                if name in ("token_ids", "text", "finish_reason"):
                    exact.setdefault((part["index"], name), []).extend(values)
            columns = part.get("observations") or {}
            columns["logprobs"] = (part["logprobs"] or {}).get("token_logprobs", [])
            for name, values in columns.items():
                floats.setdefault((part["index"], name), []).extend(each or 0.0 for each in values)
    return Reply(versions - {None}, exact, floats)


async def complete_large(session, request):
    """Only the status and the texts are compared, and a stream must only end well."""
    headers = {"Content-Type": "application/json"}
    with contextlib.suppress(TimeoutError):
        async with (
            asyncio.timeout(ENDLESS_SECONDS if request.endless else None),
            session.post(request.path, data=request.body, headers=headers) as response,
        ):
            is_stream, payload = response.content_type == "text/event-stream", bytearray()
            async for chunk in response.content.iter_any():
                payload += chunk
                if is_stream:  # a cumulative one comes to gigabytes
                    del payload[:-STREAM_TAIL_BYTES]
    if request.endless:
        return Reply(set(), None, {})
    assert response.status in (200, request.status) or b"--allow-weight" in payload, payload[:300]
    if is_stream:
        assert b'"error":{' not in payload, payload[-300:]
        texts = []  # how a stream is cut into events differs
    else:
        texts = re.findall(rb'"(?:text|content|finish_reason)":("(?:[^"\\]++|\\.)*+")', payload)
    versions = {each.decode() for each in re.findall(rb'"weight_version":"(.*?)"', payload)}
    return Reply(versions, (response.status, hashlib.sha256(b"".join(texts)).digest()), {})


def same(expected, actual):
    (_, our_exact, ours), (_, their_exact, theirs) = expected, actual
    return (our_exact, ours.keys()) == (their_exact, theirs.keys()) and all(
        len(values) == len(theirs[key])
        and all(math.isclose(a, b, abs_tol=1e-3) for a, b in zip(values, theirs[key], strict=True))
        for key, values in ours.items()
    )


async def send_all(session, requests, concurrency, injector=None, faults=()):
    """Returns a reply or an exception for each. The faults are spread evenly over the requests."""
    tasks, open_tasks, pending = [], set(), deque(faults)
    for number, request in enumerate(requests, 1):
        if len(open_tasks) == concurrency:
            await asyncio.wait(open_tasks, return_when=asyncio.FIRST_COMPLETED)
        send = complete_large if isinstance(request, LargeRequest) else complete
        tasks.append(task := asyncio.create_task(send(session, request)))
        open_tasks.add(task)
        task.add_done_callback(open_tasks.discard)
        due = number * (len(faults) + 1) // len(requests)
        while pending and open_tasks and len(faults) - len(pending) < due:
            if await injector.inject(pending[0]):
                print(f"{pending.popleft()}: {number} sent, {len(open_tasks)} open", flush=True)
                break
            await asyncio.sleep(0.1)
    replies = await asyncio.gather(*tasks, return_exceptions=True)
    assert not pending, "the requests ended before the faults did"
    return replies


def connect(url):
    timeout, connector = aiohttp.ClientTimeout(total=3600), aiohttp.TCPConnector(force_close=True)
    return aiohttp.ClientSession(url, timeout=timeout, connector=connector)


async def send_with_faults(url, supervisor, requests, faults, rng, concurrency):
    """`supervisor` is the server's pid. Returns the replies, and what went wrong beside them."""
    async with connect(url) as session:
        injector, before = FaultInjector(session, supervisor, rng), await count_recoveries(session)
        replies = await send_all(session, requests, concurrency, injector, faults)
        return replies, await injector.finish(before)


async def check_replies(url, requests, replies, concurrency):
    """Send the requests again, without faults. Returns those that were lost or changed."""
    problems, by_version = [], {}
    for number, reply in enumerate(replies):
        if isinstance(reply, Exception):
            problems.append(f"lost {number}: {reply!r}")
        elif len(reply.versions) > 1:
            problems.append(f"mixed {number}: {reply.versions}")
        elif reply.exact:
            by_version.setdefault(min(reply.versions, default="default"), []).append(number)
    async with connect(url) as session:
        for version in ("default", *VERSIONS):
            if not (numbers := by_version.pop(version, None)):
                continue
            print(f"checking {len(numbers)} replies under the weights {version}", flush=True)
            if version != "default":
                await update_weights(session, version)
            calm = await send_all(session, [requests[n] for n in numbers], concurrency)
            for number, expected in zip(numbers, calm, strict=True):
                if isinstance(expected, Exception):
                    problems.append(f"lost {number} without faults: {expected!r}")
                elif not same(expected, replies[number]):
                    problems.append(f"changed {number}, under the weights {version}")
    return problems + [f"unknown weights {version}" for version in by_version]


def write_model(folder, seed):
    """Its tokenizer is the start of SmolLM2's, whose tokens are in the order of its merges."""
    import torch
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCAB}
    config = transformers.AutoConfig.from_pretrained(
        MODEL, tie_word_embeddings=False, initializer_range=0.2, **sizes
    )
    torch.manual_seed(seed)
    transformers.logging.disable_progress_bar()
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    shutil.copy(hf_hub_download(MODEL, "tokenizer_config.json"), folder)
    tokenizer = json.loads(Path(hf_hub_download(MODEL, "tokenizer.json")).read_bytes())
    bpe = tokenizer["model"]
    bpe["vocab"] = {token: i for token, i in bpe["vocab"].items() if i < VOCAB}
    bpe["merges"] = [merge for merge in bpe["merges"] if merge.replace(" ", "") in bpe["vocab"]]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


@contextlib.contextmanager
def serving(folder, flags):
    """Yields the server's URL and pid."""
    command = [sys.executable, "-P", "-c", SERVE_OVER_TCP, "serve", f"{folder}/{VERSIONS[0]}"]
    command += ["--port=0", "--device=cpu", "--log-level=warning"]
    command += [f"--allow-weight-updates={folder}", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            banner = next(line for line in server.stdout if line.startswith("Serving"))
            yield re.search(r"http://[\d.:]+\d", banner)[0], server.pid
        finally:
            server.send_signal(signal.SIGCONT)
            server.send_signal(signal.SIGINT)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--scale", type=float, default=1, help="of the largest requests; 0: none")
    parser.add_argument("--concurrency", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    args, flags = parser.parse_known_args()
    rng, start = random.Random(args.seed), time.monotonic()
    requests = make_requests(args.requests, rng, args.scale)
    faults = list(itertools.islice(itertools.cycle(FAULTS), args.faults))
    rng.shuffle(faults)
    with tempfile.TemporaryDirectory() as folder:
        for seed, version in enumerate(VERSIONS):
            write_model(Path(folder, version), seed)
        with serving(folder, flags) as (url, pid):
            sending = send_with_faults(url, pid, requests, faults, rng, args.concurrency)
            replies, problems = asyncio.run(sending)
        with serving(folder, flags) as (url, _):
            problems += asyncio.run(check_replies(url, requests, replies, args.concurrency))
    print(*problems, sep="\n")
    seconds = time.monotonic() - start
    print(
        f"{len(requests)} requests, {len(faults)} faults, {len(problems)} problems, {seconds:.0f} s"
    )
    raise SystemExit(bool(problems))


if __name__ == "__main__":
    main()
