"""The two files of `stretto batch`. The output is also the only record of progress.

A record's id is a digest of its request, so a later run knows what is answered however the
input's lines have moved, and notices an answer to a request that has since changed.
"""

import fcntl
import hashlib
import io
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal, NamedTuple

import msgspec

from ...protocol.sdk import MAX_BODY_BYTES
from . import CommandError
from .batch_limits import cut_off_at
from .inputs import encoding_of

CustomId = str | int

_ROUTES = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings", "/classify"),
    *("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"),
)
_RECORD_START = b'{"id":"batch_req_'


class InputLine(msgspec.Struct, forbid_unknown_fields=True):
    custom_id: CustomId
    url: str
    body: msgspec.Raw  # sent as it was written
    method: Literal["POST"] = "POST"


class RecordResponse(msgspec.Struct):
    status_code: int
    request_id: str
    body: msgspec.Raw


class Error(msgspec.Struct):
    code: str
    message: str
    line: int


class Record(msgspec.Struct, omit_defaults=True):
    id: Annotated[str, msgspec.Meta(pattern="^batch_req_")]
    custom_id: CustomId | None
    response: RecordResponse | None
    error: Error | None
    max_tokens: int | None = None  # if --retry-cut-off has replaced the limit of its line


class PendingLine(NamedTuple):
    id: str
    line: int
    request: InputLine


class _Identified(msgspec.Struct):
    id: str


class _Named(msgspec.Struct):
    custom_id: CustomId | None = None


class _Body(msgspec.Struct):
    stream: Any = None


def read_input(path: Path) -> Iterator[PendingLine | Record]:
    """For each line that isn't blank, yield its request, or an error record if it is invalid."""
    first_lines: dict[CustomId, int] = {}
    for number, line in _numbered_lines(path):
        custom_id = None
        try:
            custom_id = msgspec.json.decode(line, type=_Named).custom_id
            if custom_id is not None and first_lines.setdefault(custom_id, number) != number:
                taken, custom_id = custom_id, None  # a lookup by id must find only the real answer
                raise ValueError(f"custom_id {taken!r} is already on line {first_lines[taken]}")
            request = _request(line)
        except (ValueError, RecursionError) as error:
            reason = "the text is not UTF-8" if isinstance(error, UnicodeError) else error
            problem = Error("invalid_line", f"Line {number}: {reason}", number)
            yield Record(_id(problem.message, ascii(line)), custom_id, None, problem)
        else:
            body = msgspec.json.format(request.body, indent=-1).decode()
            yield PendingLine(_id(request.custom_id, request.url, body), number, request)


def _numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    if path.exists() and not path.is_file():
        raise CommandError(f"{path} must be a plain file, since it is read twice")
    with open(path, "rb") as file:
        encoding = encoding_of(start := file.peek(4))
        if start.startswith((b"\x1f\x8b", b"PK\x03\x04")):
            raise CommandError(f"{path} is compressed: unpack it first")
        try:
            for number, line in enumerate(io.TextIOWrapper(file, encoding, "surrogateescape"), 1):
                if line := line.lstrip("\ufeff").strip():  # concatenated files have BOMs inside
                    yield number, line
        except UnicodeError as error:
            raise CommandError(f"{path} is not valid {encoding}: {error}") from None


def _request(line: str) -> InputLine:
    request = msgspec.json.decode(line, type=InputLine)
    if request.url not in _ROUTES:
        raise ValueError(f"`url` must be one of {', '.join(_ROUTES)}")
    if len(request.body) > MAX_BODY_BYTES:
        raise ValueError(f"`body` is over {MAX_BODY_BYTES >> 20} MiB")
    if not bytes(request.body).startswith(b"{"):
        raise ValueError("`body` must be an object")
    if msgspec.json.decode(request.body, type=_Body).stream:
        raise ValueError("a batch can't `stream`")
    return request


def _id(*parts: CustomId) -> str:
    return "batch_req_" + hashlib.blake2b(msgspec.json.encode(parts), digest_size=16).hexdigest()


class Output:
    """The output file, locked for this run. It keeps the earlier records that are still valid.

    `pending` starts as the ids of all the input's lines, and ends as those without a record.

    A cut-off reply is replaced by appending its successor, and removed only when the run ends. So
    a run that is killed loses neither.
    """

    def __init__(self, stack: ExitStack, path: Path, pending: set[str], retry_failed: bool) -> None:
        if path.exists() and not path.is_file():
            raise CommandError(f"{path} must be a plain file, since a later run resumes from it")
        self.path, self.pending = path, pending
        self.total, self.failed = len(pending), 0
        self.first_error: Error | None = None
        self.cut_off: dict[str, int] = {}  # by id, the tokens at which its reply was cut off
        self._replaced = Counter[str]()  # by id, how many of its records have a successor
        self._stack = stack
        self._file = self._locked(path)
        if dropped := self._load_earlier_records(retry_failed):
            self._rewrite(without=dropped)
        stack.callback(self._finish)

    def write(self, record: Record) -> None:
        self._file.write(msgspec.json.encode(record) + b"\n")
        self._file.flush()
        self._count(record)

    def _count(self, record: Record) -> None:
        self.pending.discard(record.id)
        self.failed += record.error is not None
        self.first_error = self.first_error or record.error
        if self.cut_off.pop(record.id, None):
            self._replaced[record.id] += 1
        if record.response and not record.error and (tokens := cut_off_at(record.response.body)):
            self.cut_off[record.id] = max(tokens, record.max_tokens or 0)

    def _finish(self) -> None:
        if self._replaced:
            self._rewrite(without=set(self._replaced_lines()))
        os.fsync(self._file.fileno())

    def _replaced_lines(self) -> Iterator[int]:
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            with suppress(ValueError):  # a blank line, or one that a full disk has torn
                if self._replaced[found := msgspec.json.decode(line, type=_Identified).id]:
                    self._replaced[found] -= 1
                    yield number

    def _locked(self, path: Path) -> BinaryIO:
        file = self._stack.enter_context(open(path, "a+b"))  # noqa: SIM115
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CommandError(f"another run is writing {self.path}") from None
        return file

    def _load_earlier_records(self, retry_failed: bool) -> set[int]:
        """Returns the numbers of the lines to drop.

        An unexpected line leaves the file unchanged.
        """
        dropped, torn, line = set(), 0, b""
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            try:
                record = msgspec.json.decode(line, type=Record)
            except ValueError:
                if not line.endswith(b"\n") and _RECORD_START.startswith(
                    line[: len(_RECORD_START)]
                ):
                    torn = len(line)  # a run was killed as it wrote this
                elif line.strip():
                    problem = "is not a record of `stretto batch`: name another output file"
                    raise CommandError(f"{self.path}, line {number} {problem}") from None
                continue
            if record.error and (retry_failed or record.id not in self.pending):
                dropped.add(number)
            elif record.id in self.pending or (record.max_tokens and record.id in self.cut_off):
                self._count(record)
            else:
                raise CommandError(
                    f"{self.path}, line {number} answers {record.custom_id!r}, whose request has "
                    "changed or left the input, or was answered above: delete that line, or name "
                    "another output file"
                )
        if torn:
            self._file.truncate(self._file.tell() - torn)
        elif line and not line.endswith(b"\n"):
            self._file.write(b"\n")
        self._file.flush()
        return dropped

    def _rewrite(self, without: set[int]) -> None:
        target = self.path.resolve()
        temporary = target.with_name(f".{target.name}.draft")
        temporary.unlink(missing_ok=True)
        # The old file stays locked too, in case another run has opened it.
        kept = self._locked(temporary)
        shutil.copymode(target, temporary)
        self._file.seek(0)
        kept.writelines(line for n, line in enumerate(self._file, 1) if n not in without)
        kept.flush()
        os.fsync(kept.fileno())
        temporary.replace(target)
        self._file = kept
