"""`stretto bench`: throughput and latency of any OpenAI-compatible server."""

import argparse
import asyncio
import itertools
import json
import random
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from . import CommandError, CommandParser
from .inputs import Number, positive, printable, response_format
from .remote import Remote, StreamChoice, Usage, add_server

Json = dict[str, Any]

_ROUTES = {"chat": "/v1/chat/completions", "completions": "/v1/completions"}
_PERCENTILES = (50, 90, 99)
_LATENCIES = {
    "time_to_first_token_ms": "first token",
    "inter_token_latency_ms": "inter-token",
    "time_per_output_token_ms": "per token",
    "request_latency_ms": "request",
}
# Common enough to be one token each in most vocabularies.
_WORDS = """time year day way man world life hand part child eye place work week case point number
group fact water room night home story book word side head house friend power hour game line end law
car city name team idea body face door art war party air""".split()  # noqa: SIM905


def add_arguments(parser: CommandParser) -> None:
    add_server(parser, positional=True)
    load = parser.exclusive_group()
    load("--concurrency", type=_list(int), metavar="N,…", help="Open requests. Default: 8.")
    load("--rate", type=_list(float), metavar="R,…", help="Poisson arrivals a second.")
    add = parser.add_argument
    for name, default, text in [
        ("--requests", 64, "Requests at each load."),
        ("--prompt-tokens", 128, "Random words in a prompt, about a token each."),
        ("--max-tokens", 128, "Tokens in a reply."),
        ("--timeout", 600, "Seconds of silence that fail a request."),
    ]:
        add(
            name,
            type=positive(int),
            default=default,
            metavar="N",
            help=f"{text} Default: {default}.",
        )
    add("--route", choices=list(_ROUTES), default="chat", help="Default: chat.")
    add("--model", help="Default: the first that the server lists.")
    add("--schema", type=Path, metavar="FILE", help="JSON Schema that every reply follows.")
    add("--extra-body", type=_object, default={}, metavar="JSON", help="More request fields.")
    add("--seed", type=int, help="Of prompts and arrivals. Default: new, so that no cache helps.")
    add("--json", action="store_true", help="Print JSON, and not a table.")


def _list(kind: type[Number]) -> Callable[[str], list[Number]]:
    def numbers(text: str) -> list[Number]:
        return [positive(kind)(part) for part in text.split(",")]

    return numbers


def _object(text: str) -> Json:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not JSON: {error}") from None
    raise argparse.ArgumentTypeError("not a JSON object")


def run(arguments: argparse.Namespace) -> int:
    if max(arguments.concurrency or [0]) > arguments.requests:
        raise CommandError(f"--requests {arguments.requests} is too few for that --concurrency")
    report = asyncio.run(Bench(arguments).run())
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        _print_table(report)
    errors = sum((Counter(one["errors"]) for one in report["runs"]), Counter[str]())
    for error, count in errors.most_common(5):
        print(printable(f"{count} failed: {error}"), file=sys.stderr)
    return int(bool(errors))


@dataclass
class Timing:
    start: float
    end: float = 0
    arrivals: list[float] = field(default_factory=list)  # the times of the events with output
    usage: Usage | None = None
    error: str | None = None

    @property
    def tokens(self) -> int:
        return self.usage.completion_tokens if self.usage else len(self.arrivals)


class Bench:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._remote = Remote(arguments.url, arguments.api_key, arguments.timeout)
        self._seed = random.randrange(2**31) if arguments.seed is None else arguments.seed
        self._random = random.Random(self._seed)
        fields = {"max_tokens": arguments.max_tokens, "stream_options": {"include_usage": True}}
        if arguments.schema:
            fields["response_format"] = response_format(arguments.schema)
        else:
            fields["ignore_eos"] = True
        self._fields = {k: v for k, v in (fields | arguments.extra_body).items() if v is not None}

    async def run(self) -> Json:
        arguments, runs = self._arguments, []
        async with self._remote:
            if "model" not in self._fields:
                self._fields["model"] = arguments.model or await self._remote.model()
            if error := (await self._time(self._body(), time.perf_counter())).error:
                raise CommandError(f"the warm-up request failed: {error}")
            default = [min(8, arguments.requests)]
            for load in arguments.rate or arguments.concurrency or default:
                bodies = [self._body() for _ in range(arguments.requests)]
                send = self._at_rate if arguments.rate else self._at_concurrency
                label = {"rate" if arguments.rate else "concurrency": load}
                runs.append(label | summary(await send(bodies, load)))
        return {
            "url": arguments.url,
            "model": self._fields["model"],
            "seed": self._seed,
            "runs": runs,
        }

    async def _at_concurrency(self, bodies: list[Json], concurrency: int) -> list[Timing]:
        unsent = iter(bodies)

        async def user() -> list[Timing]:
            return [await self._time(body, time.perf_counter()) for body in unsent]

        return list(itertools.chain(*await asyncio.gather(*(user() for _ in range(concurrency)))))

    async def _at_rate(self, bodies: list[Json], rate: float) -> list[Timing]:
        """Poisson arrivals. Latency counts from when a request was due, not from when it was sent.

        That avoids coordinated omission, in which a late sender hides a slow server.
        """
        due, tasks = time.perf_counter(), []
        for body in bodies:
            await asyncio.sleep(due - time.perf_counter())
            tasks.append(asyncio.create_task(self._time(body, due)))
            due += self._random.expovariate(rate)
        return await asyncio.gather(*tasks)

    def _body(self) -> Json:
        text = " ".join(self._random.choices(_WORDS, k=self._arguments.prompt_tokens))
        if self._arguments.route == "chat":
            return {"messages": [{"role": "user", "content": text}]} | self._fields
        return {"prompt": text} | self._fields

    async def _time(self, body: Json, start: float) -> Timing:
        timing = Timing(start)
        try:
            async for chunk in self._remote.stream(_ROUTES[self._arguments.route], body):
                if any(map(_has_output, chunk.choices or ())):
                    timing.arrivals.append(time.perf_counter())
                timing.usage = chunk.usage or timing.usage
        except CommandError as error:
            timing.error = str(error)
        timing.end = time.perf_counter()
        return timing


def _has_output(choice: StreamChoice) -> bool:
    """Some servers send the role before they have a token."""
    delta = choice.delta
    return any(
        [choice.text, delta.content, delta.reasoning, delta.reasoning_content, delta.tool_calls]
    )


def summary(timings: list[Timing]) -> Json:
    seconds = max(one.end for one in timings) - min(one.start for one in timings)
    good = [one for one in timings if one.error is None]
    with_output = [one for one in good if one.arrivals]
    output_tokens = sum(one.tokens for one in good)
    return {
        "requests": len(timings),
        "failed": len(timings) - len(good),
        "seconds": seconds,
        "prompt_tokens": sum(one.usage.prompt_tokens for one in good if one.usage),
        "output_tokens": output_tokens,
        "replies_without_usage": sum(one.usage is None for one in good),
        "requests_per_second": len(good) / seconds,
        "output_tokens_per_second": output_tokens / seconds,
        "time_to_first_token_ms": _statistics([one.arrivals[0] - one.start for one in with_output]),
        "inter_token_latency_ms": _statistics(
            [gap for one in with_output for gap in np.diff(one.arrivals)]
        ),
        "time_per_output_token_ms": _statistics(
            [
                (one.end - one.arrivals[0]) / (one.tokens - 1)
                for one in with_output
                if one.tokens > 1
            ]
        ),
        "request_latency_ms": _statistics([one.end - one.start for one in good]),
        "errors": Counter(one.error for one in timings if one.error),
    }


def _statistics(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    values = np.array(seconds) * 1000
    return {
        "mean": values.mean(),
        **{f"p{p}": float(np.percentile(values, p)) for p in _PERCENTILES},
    }


def _print_table(report: Json) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    load = "rate" if "rate" in report["runs"][0] else "concurrency"
    for title in [load, "failed", "req/s", "tok/s", "ms", *(f"p{p}" for p in _PERCENTILES)]:
        table.add_column(title, justify="left" if title == "ms" else "right", overflow="fold")
    for one in report["runs"]:
        speeds = [f"{one['requests_per_second']:,.2f}", f"{one['output_tokens_per_second']:,.0f}"]
        head = [f"{one[load]:g}", f"{one['failed']}/{one['requests']}", *speeds]
        for name, title in _LATENCIES.items():
            cells = [f"{one[name][f'p{p}']:,.1f}" if one[name] else "-" for p in _PERCENTILES]
            table.add_row(*head, title, *cells)
            head = [""] * len(head)
        table.add_section()
    print(printable(f"{report['model']} at {report['url']}, seed {report['seed']}"))
    Console().print(table)
    if any(one["replies_without_usage"] for one in report["runs"]):
        print("The server sent no usage, so each event was counted as one token.")
