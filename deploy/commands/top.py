"""`stretto top`: a live view of each replica, from the server's /metrics."""

import argparse
import asyncio
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample
from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ...protocol.metrics import PREFIX
from . import CommandError
from .inputs import positive, printable
from .remote import Remote, add_server

_WINDOW_SECONDS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server(parser, positional=True)
    parser.add_argument("--once", action="store_true", help="Print one frame and exit.")
    parser.add_argument(
        "--interval",
        type=positive(float),
        default=1,
        metavar="SECONDS",
        help="Between two readings. Default: 1.",
    )


def run(arguments: argparse.Namespace) -> int:
    console = Console()
    once = arguments.once or not console.is_terminal
    remote = Remote(arguments.url, arguments.api_key, silence=10)
    asyncio.run(_watch(remote, console, arguments.interval, once))
    return 0


class Reading:
    """One scrape."""

    def __init__(self, text: str, when: float) -> None:
        self.when = when
        self.samples: defaultdict[str, list[Sample]] = defaultdict(list)
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                self.samples[sample.name].append(sample)
        self.replicas = [sample.labels for sample in self.samples[PREFIX + "replica_up"]]

    def total(self, name: str, **labels: str) -> float:
        samples = self.samples[PREFIX + name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def buckets(self, name: str, replica: str) -> dict[float, float]:
        counts: defaultdict[float, float] = defaultdict(float)
        for sample in self.samples[f"{PREFIX}{name}_bucket"]:
            if sample.labels["replica"] == replica:
                counts[float(sample.labels["le"])] += sample.value
        return counts


class Window:
    """One replica's table cells, for the time between two readings.

    If a metric didn't change in that time, its cell covers the time since the server started.
    """

    def __init__(self, old: Reading, new: Reading, replica: str) -> None:
        self._old, self._new, self._replica = old, new, replica

    def now(self, name: str, **labels: str) -> float:
        return self._new.total(name, replica=self._replica, **labels)

    def gain(self, name: str) -> float:
        return self.now(name) - self._old.total(name, replica=self._replica)

    def count(self, name: str, style: str = "", **labels: str) -> Text:
        return _number(self.now(name, **labels), style)

    def rate(self, name: str) -> Text:
        rate = self.gain(name) / (self._new.when - self._old.when)
        return Text(f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}")

    def ratio(self, part: str, whole: str, form: str = ".0%") -> Text:
        if self.gain(whole):
            return Text(format(self.gain(part) / self.gain(whole), form))
        if self.now(whole):
            return Text(format(self.now(part) / self.now(whole), form) + "*", "dim")
        return Text("-")

    def latency(self, name: str) -> Text:
        ever, before = (one.buckets(name, self._replica) for one in (self._new, self._old))
        recent = {bound: count - before[bound] for bound, count in ever.items()}
        for counts, mark, style in [(recent, "", ""), (ever, "*", "dim")]:
            if counts.get(math.inf):
                both = "/".join(_milliseconds(quantile(q, counts)) for q in (0.5, 0.99))
                return Text(both + mark, style)
        return Text("-")


def quantile(share: float, cumulative: dict[float, float]) -> float:
    """Linear within a bucket, as Prometheus does it."""
    rank, low, below = share * cumulative[math.inf], 0.0, 0.0
    for high, count in sorted(cumulative.items()):
        if count >= rank and high < math.inf:
            return low + (high - low) * (rank - below) / (count - below)
        low, below = (high if high < math.inf else low), count
    return low


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.{1 if seconds < 0.01 else 0}f}"


def _number(value: float, style_unless_zero: str) -> Text:
    return Text(f"{value:,.0f}", style_unless_zero if value else "")


def _failed_compiles(window: Window) -> Text:
    ready = window.now("grammar_compiles_total", outcome="ready")
    return _number(window.now("grammar_compiles_total") - ready, "red")


_TABLES: dict[str, dict[str, Callable[[Window], Text]]] = {
    "Queues": {
        "state": lambda w: Text("up", "green") if w.now("replica_up") else Text("DOWN", "bold red"),
        "running": lambda w: w.count("requests_running"),
        "wait GPU": lambda w: w.count("requests_waiting", "bold yellow"),
        "wait grammar": lambda w: w.count("requests_waiting_grammar", "bold yellow"),
        "KV use": lambda w: Text(f"{w.now('kv_cache_usage_ratio'):.0%}"),
        "preempted": lambda w: w.count("preemptions_total"),
        "restarts": lambda w: w.count("replica_restarts_total", "red"),
    },
    "Traffic": {
        "finished": lambda w: w.count("requests_total"),
        "req/s": lambda w: w.rate("requests_total"),
        "in tok/s": lambda w: w.rate("prompt_tokens_total"),
        "out tok/s": lambda w: w.rate("generation_tokens_total"),
        "batch": lambda w: w.ratio("batch_size_sum", "batch_size_count", ".1f"),
        "cached": lambda w: w.ratio(
            "prefix_cache_hit_tokens_total", "prefix_cache_queried_tokens_total"
        ),
        "drafts kept": lambda w: w.ratio("accepted_draft_tokens_total", "draft_tokens_total"),
    },
    "Latency": {
        "queue": lambda w: w.latency("queue_wait_seconds"),
        "first token": lambda w: w.latency("time_to_first_token_seconds"),
        "inter-token": lambda w: w.latency("inter_token_latency_seconds"),
        "request": lambda w: w.latency("request_seconds"),
    },
    "Grammar": {
        "compiles": lambda w: w.count("grammar_compiles_total"),
        "failed": _failed_compiles,
        "cache hits": lambda w: w.count("grammar_cache_hits_total"),
        "wait": lambda w: w.latency("grammar_wait_seconds"),
        "compile": lambda w: w.latency("grammar_compile_seconds"),
        "mask": lambda w: w.latency("mask_seconds"),
    },
}


def frame(url: str, old: Reading, new: Reading) -> Group:
    model = printable(new.replicas[0]["model_name"])
    refused = f"{new.total('refusals_total'):,.0f} refused"
    parts: list[Text | Table] = [Text.assemble((model, "bold"), f" at {url}, {refused}")]
    for title, columns in _TABLES.items():
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, expand=True, padding=0)
        table.add_column(title, header_style="bold cyan", no_wrap=True)
        for name in columns:
            table.add_column(name, justify="right", overflow="fold")
        for replica in (labels["replica"] for labels in new.replicas):
            window = Window(old, new, replica)
            table.add_row(Text(f"replica {replica}"), *(cell(window) for cell in columns.values()))
        parts += [Text(), table]
    legend = f"Times are p50/p99 in ms, over the last {new.when - old.when:.0f} s (* since start)."
    return Group(*parts, Text(), Text(legend, "dim"))


async def _read(remote: Remote) -> Reading:
    async with remote.request("/metrics") as response:
        text = (await response.read()).decode()
    try:
        if (reading := Reading(text, time.monotonic())).replicas:
            return reading
    except ValueError:
        pass
    raise CommandError(f"{remote.url}/metrics are not those of a Stretto server")


async def _watch(remote: Remote, console: Console, interval: float, once: bool) -> None:
    async with remote:
        readings = deque([await _read(remote)], maxlen=math.ceil(_WINDOW_SECONDS / interval) + 1)
        if once:
            await asyncio.sleep(interval)
            console.print(frame(remote.url, readings[0], await _read(remote)))
            return
        with Live("Reading…", console=console, screen=True, auto_refresh=False) as live:
            live.refresh()
            while True:
                await asyncio.sleep(interval)
                try:
                    new = await _read(remote)
                except CommandError as error:
                    live.update(Text(printable(f"{error}\nStill trying."), "red"), refresh=True)
                    readings.clear()
                    continue
                if readings and _restarted(readings[-1], new):
                    readings.clear()
                readings.append(new)
                if len(readings) > 1:
                    live.update(frame(remote.url, readings[0], new), refresh=True)


def _restarted(old: Reading, new: Reading) -> bool:
    steps = "batch_size_count"
    return new.replicas != old.replicas or new.total(steps) < old.total(steps)
