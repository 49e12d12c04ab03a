"""`stretto chat`: talk to a running server."""

import argparse
import asyncio
import contextlib
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import Console

from . import CommandError
from .inputs import positive, printable, response_format
from .remote import Remote, add_server

_notes = Console(
    stderr=True, style="dim", markup=False, emoji=False, highlight=False, soft_wrap=True
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server(parser)
    add = parser.add_argument
    add("--model", help="Default: the first that the server lists.")
    add("--system", "--system-prompt", metavar="TEXT", help="System message.")
    add("--schema", type=Path, metavar="FILE", help="JSON Schema that every reply follows.")
    add("--max-tokens", type=positive(int), metavar="N", help="Longest reply.")
    add("--temperature", type=float, metavar="T", help="Default: the server's.")
    add("-q", "--quick", metavar="MESSAGE", help="Answer this one message and exit.")


def run(arguments: argparse.Namespace) -> int:
    remote = Remote(arguments.url, arguments.api_key)
    given = {"max_tokens": arguments.max_tokens, "temperature": arguments.temperature}
    options = {name: value for name, value in given.items() if value is not None}
    if arguments.schema:
        options["response_format"] = response_format(arguments.schema)
    options["model"] = arguments.model or asyncio.run(_model(remote))
    opening = [{"role": "system", "content": arguments.system}] if arguments.system else []
    interactive = arguments.quick is None and sys.stdin.isatty()
    if interactive:
        _notes.print(printable(f"Talking to {options['model']}. /reset forgets, Ctrl-D leaves."))

    history = opening
    for line in _lines(interactive) if arguments.quick is None else [arguments.quick]:
        if line.strip() == "/reset":
            history = opening
            continue
        asked = [*history, {"role": "user", "content": line}]
        try:
            answer = asyncio.run(_answer(remote, options | {"messages": asked}))
            history = [*asked, {"role": "assistant", "content": answer}]
        except (CommandError, KeyboardInterrupt) as error:
            if not interactive:
                raise
            _notes.print(printable(f"[{str(error) or 'interrupted'}; that turn is forgotten]"))
    return 0


def _lines(interactive: bool) -> Iterator[str]:
    if interactive:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` editing and history
    with contextlib.suppress(EOFError):
        while True:
            if (line := input("> " if interactive else "")).strip():
                yield line


async def _model(remote: Remote) -> str:
    async with remote:
        return await remote.model()


async def _answer(remote: Remote, body: dict[str, Any]) -> str:
    """Only the reply goes to standard output, so that it can be piped."""
    parts, finish = [], None
    try:
        async with remote:
            async for chunk in remote.stream("/v1/chat/completions", body):
                for choice in chunk.choices or ():
                    if thought := choice.delta.reasoning or choice.delta.reasoning_content:
                        _notes.print(printable(thought), end="")
                    parts.append(text := choice.delta.content or "")
                    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
                    finish = choice.finish_reason or finish
    finally:
        if parts:
            print(flush=True)
    if finish != "stop":
        _notes.print(printable(f"[cut off: {finish}]"))
    return "".join(parts)
