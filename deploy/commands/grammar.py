"""`stretto grammar check`: does a server enforce this grammar, and accept these texts?"""

import argparse
import asyncio
import contextlib
import os
from pathlib import Path
from typing import Any

import msgspec

from . import CommandError
from .inputs import printable, read_text
from .remote import Refused, Remote, add_server

_KINDS = {
    ".json": "json_schema",
    ".regex": "regex",
    ".ebnf": "ebnf",
    ".gbnf": "ebnf",
    ".lark": "ebnf",
}


class Verdict(msgspec.Struct):
    engine: str
    cached: bool
    compile_seconds: float
    accepted: list[bool]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", choices=["check"])
    add("file", type=Path, metavar="FILE", help=f"The grammar: {', '.join(_KINDS)}.")
    add("samples", nargs="*", default=[], metavar="SAMPLE", help="A file or a text to be accepted.")
    add("--reject", action="append", default=[], metavar="SAMPLE", help="One to be rejected.")
    add(
        "--kind",
        choices=["json_schema", "regex", "choice", "ebnf", "structural_tag"],
        help="Default: by the file's extension.",
    )
    add("--disable-any-whitespace", action="store_true", help="Compact JSON only.")
    add_server(parser)


def run(arguments: argparse.Namespace) -> int:
    kind, grammar = _read_grammar(arguments.file, arguments.kind)
    wanted = [(one, True) for one in arguments.samples] + [(one, False) for one in arguments.reject]
    body = {
        kind: grammar,
        "samples": [_read_sample(sample, kind) for sample, _ in wanted],
        "disable_any_whitespace": arguments.disable_any_whitespace,
    }
    try:
        verdict = asyncio.run(_compile(Remote(arguments.url, arguments.api_key), body))
    except Refused as refusal:
        if refusal.status not in (400, 413):
            raise
        print(printable(f"FAIL {arguments.file} is refused: {refusal.reason}"))
        return 1
    how = "cached" if verdict.cached else f"compiled in {verdict.compile_seconds:.3f} s"
    print(printable(f"ok   {arguments.file} is enforced by {verdict.engine} ({how})"))
    for (sample, expected), accepted in zip(wanted, verdict.accepted, strict=True):
        name = sample if _is_file(sample) else f"the text {sample!r}"
        outcome = "accepted" if accepted else "rejected"
        print(printable(f"{'ok  ' if accepted == expected else 'FAIL'} {name} is {outcome}"))
    return int(verdict.accepted != [expected for _, expected in wanted])


async def _compile(remote: Remote, body: dict[str, Any]) -> Verdict:
    async with remote, remote.request("/grammar/compile", body) as response:
        return msgspec.json.decode(await response.read(), type=Verdict)


def _read_grammar(path: Path, kind: str | None) -> tuple[str, str | list[str]]:
    text = _without_last_newline(read_text(path))
    if kind == "choice":
        return kind, text.replace("\r\n", "\n").split("\n")
    if kind:
        return kind, text
    if path.suffix.lower() not in _KINDS:
        raise CommandError(f"the name of {path} doesn't tell what it holds: give --kind")
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        if msgspec.json.decode(text)["type"] == "structural_tag":
            return "structural_tag", text
    return _KINDS[path.suffix.lower()], text


def _read_sample(sample: str, kind: str) -> str:
    """A text is taken as typed. A file loses its last newline, and its JSON is made compact."""
    if not _is_file(sample):
        return sample
    text = _without_last_newline(read_text(Path(sample)))
    if kind == "json_schema":
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.format(text, indent=-1)
    return text


def _is_file(sample: str) -> bool:
    return os.path.exists(sample) and not os.path.isdir(sample)


def _without_last_newline(text: str) -> str:
    return text[:-1].removesuffix("\r") if text.endswith("\n") else text
