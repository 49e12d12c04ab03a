"""`stretto batch`: answer a file in OpenAI's batch format, and resume where a run stopped."""

import argparse
import asyncio
import contextlib
import random
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace
from rich import progress
from rich.console import Console

from ...protocol.settings import Settings
from ..config.flags import FLAGS, add_flags, settings_from_flags
from ..launching import launch
from . import CommandError
from .batch_files import Error, Output, PendingLine, Record, RecordResponse, read_input
from .batch_limits import with_max_tokens
from .inputs import positive, printable
from .remote import Refused, Remote, Unreachable, add_server

_TRANSIENT = (429, 502, 503, 504)  # statuses that are the server's fault, and are retried


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s IN.jsonl OUT.jsonl (--url URL | --model MODEL) [options]"
    parser.epilog = (
        "The options from --config on are `stretto serve`'s, for a server that it starts."
    )
    add = parser.add_argument
    add("input", type=Path, metavar="IN.jsonl", help="Requests: custom_id, method, url, body.")
    add("output", type=Path, metavar="OUT.jsonl", help="Records. Run again to resume.")
    add_server(parser, default=None)
    add(
        "--concurrency",
        type=positive(int),
        default=512,
        metavar="N",
        help="Requests open at once. Default: 512.",
    )
    add("--retry-failed", action="store_true", help="Drop the error records and try them again.")
    add(
        "--retry-cut-off",
        type=positive(int),
        default=0,
        metavar="MAX_TOKENS",
        help="Send the requests whose replies were cut off again, with this larger limit.",
    )
    add(
        "--retry-for",
        type=positive(float),
        default=120,
        metavar="SECONDS",
        help="How long to wait for a server that has gone away. Default: 120.",
    )
    add(
        "--timeout",
        type=positive(float),
        default=3600,
        metavar="SECONDS",
        help="When a request without an answer is sent again. Default: 3600.",
    )
    add_flags(parser, other_positionals=True)


def run(arguments: argparse.Namespace) -> int:
    settings = _server_settings(arguments)
    ids = {item.id for item in read_input(arguments.input)}
    with contextlib.ExitStack() as stack:
        output = Output(stack, arguments.output, ids, arguments.retry_failed)
        stack.callback(_print_summary, output, output.total - len(output.pending))
        limit = arguments.retry_cut_off
        to_redo = sum(tokens < limit for tokens in output.cut_off.values())
        if output.pending or to_redo:
            url = stack.enter_context(_serving(settings)) if settings else arguments.url
            remote = Remote(url, (settings or arguments).api_key, arguments.timeout)
            batch = BatchRun(remote, output, arguments.retry_for, limit)
            lines = len(output.pending) + to_redo
            asyncio.run(batch.run(read_input(arguments.input), lines, arguments.concurrency))
    if output.pending:
        raise CommandError(f"{arguments.input} changed while it was read")
    return int(0 < output.total == output.failed)


def _server_settings(arguments: argparse.Namespace) -> Settings | None:
    names = ["positional_model", "config", *(flag.setting for flag in FLAGS)]
    given = [name for name in names if name != "api_key" and getattr(arguments, name) is not None]
    if arguments.url and given:
        flag = given[0].removeprefix("positional_").replace("_", "-")
        raise CommandError(f"--{flag} is for starting a server, and doesn't go with --url")
    if arguments.url:
        return None
    if not given:
        raise CommandError("give --url for a running server, or --model to start one")
    # A log line for each request would bury the progress bar.
    own = {"port": 0, "log_level": "warning"}
    own = {name: value for name, value in own.items() if name not in given}
    return settings_from_flags(argparse.Namespace(**vars(arguments) | own))


@contextlib.contextmanager
def _serving(settings: Settings) -> Iterator[str]:
    print(f"Starting {settings.model}", file=sys.stderr)
    given = {name: v for name, v in msgspec.structs.asdict(settings).items() if v is not None}
    with launch(**given) as client:
        yield client.server_info()["url"]


def _print_summary(output: Output, earlier: int) -> None:
    if output.first_error:
        print(printable(output.first_error.message[:500]), file=sys.stderr)
    done = output.total - len(output.pending)
    text = f"{output.path}: {done:,} of {output.total:,} lines done, {output.failed:,} failed"
    text += f", {len(output.cut_off):,} cut off" if output.cut_off else ""
    text += f" ({earlier:,} from earlier runs)" if earlier else ""
    print(text + (". Run the same command to resume." if output.pending else "."), file=sys.stderr)
    if output.cut_off and not output.pending:
        print("To redo the cut-off replies, give --retry-cut-off a larger limit.", file=sys.stderr)


class BatchRun:
    def __init__(self, remote: Remote, output: Output, retry_for: float, redo_limit: int) -> None:
        """Replies that were cut off below `redo_limit` tokens are redone with that limit."""
        self._remote, self._output, self._retry_for = remote, output, retry_for
        self._redo_limit = redo_limit
        self._failed_redos: list[Error] = []
        self._last_answer = time.monotonic()
        console = Console(stderr=True)
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}"),
            console=console,
            transient=True,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("", total=output.total)

    async def run(
        self, items: Iterator[PendingLine | Record], lines: int, concurrency: int
    ) -> None:
        """`lines` is how many of `items` have work left."""
        self._bar.reset(self._task, completed=self._output.total - lines)
        items = (i for i in items if i.id in self._output.pending or self._needs_redo(i.id))
        async with self._remote:
            await self._remote.model()  # a wrong URL or key fails now, and not after a wait
            count = min(concurrency, lines)
            workers = [asyncio.create_task(self._work(items)) for _ in range(count)]
            try:
                with self._bar:
                    await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()
                await asyncio.gather(*workers, return_exceptions=True)
        if failed := self._failed_redos:
            reason = printable(failed[0].message[:500])
            print(f"{len(failed):,} cut-off replies stay as they were. {reason}", file=sys.stderr)

    async def _work(self, items: Iterator[PendingLine | Record]) -> None:
        for item in items:
            if isinstance(item, Record):
                self._output.write(item)
            else:
                if item.id in self._output.pending:
                    self._output.write(await self._answer(item))
                if self._needs_redo(item.id):
                    await self._redo(item)
            self._bar.update(self._task, advance=1, description=f"{self._output.failed:,} failed")

    def _needs_redo(self, line_id: str) -> bool:
        return self._output.cut_off.get(line_id, self._redo_limit) < self._redo_limit

    async def _redo(self, item: PendingLine) -> None:
        """An error doesn't replace the cut-off reply: the new limit may not fit the context."""
        body = with_max_tokens(item.request.url, item.request.body, self._redo_limit)
        if body is None:
            return
        record = await self._answer(item._replace(request=replace(item.request, body=body)))
        if record.error:
            self._failed_redos.append(record.error)
        else:
            self._output.write(replace(record, max_tokens=self._redo_limit))

    async def _answer(self, item: PendingLine) -> Record:
        """Send one line, retrying transient errors.

        Those are never recorded as the line's failure: either they end, or the run stops.
        """
        pause, failing_since = 0.1, None
        while True:
            try:
                record = await self._send(item)
            except (Unreachable, Refused) as error:
                status = error.status if isinstance(error, Refused) else None
                now = time.monotonic()
                failing_since = now if status == 429 else failing_since or now
                silence = now - max(failing_since, self._last_answer)
                if status not in (None, *_TRANSIENT) or silence > self._retry_for:
                    raise
                self._bar.update(self._task, description="waiting for the server")
                await asyncio.sleep(pause * random.uniform(0.5, 1))
                pause = min(pause * 2, 5)
            else:
                self._last_answer = time.monotonic()
                return record

    async def _send(self, item: PendingLine) -> Record:
        try:
            async with self._remote.request(item.request.url, item.request.body) as reply:
                status, headers, body = 200, reply.headers, _one_line(await reply.read())
                error = None
        except Refused as refusal:
            if refusal.status in (401, 403, *_TRANSIENT):
                raise
            status, headers = refusal.status, refusal.headers
            error = Error(f"http_{status}", f"Line {item.line}: {refusal.reason}", item.line)
            try:
                body = _one_line(refusal.body)
            except ValueError:
                body = msgspec.Raw(b"null")  # it is not JSON, such as a proxy's error page
        response = RecordResponse(status, headers.get("X-Request-Id", ""), body)
        return Record(item.id, item.request.custom_id, response, error)


def _one_line(body: bytes) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.format(body.decode(), indent=-1))
