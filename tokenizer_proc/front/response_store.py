"""The responses that callers asked to keep, in one SQLite file that all fronts share.

Fronts always run on the supervisor's host, also under Ray. The file of --response-store is a
stored format: a change of its table, or of the JSON in it, needs a new `FORMAT_VERSION`.
"""

import asyncio
import contextlib
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from ...protocol.errors import RequestError, StartError
from ...protocol.logs import log
from ...protocol.settings import Settings

FORMAT_VERSION = 1
SWEEP_SECONDS = 60  # between two removals of what has expired

_APPLICATION_ID = int.from_bytes(b"StRs")
_BUSY_SECONDS = 30  # to wait for another front's transaction
_RESERVED_BYTES = 2**15  # for the pages that a new row takes beyond its own size
_SCHEMA = (
    # `context` is a JSON array of all input and output items, and `response` is as it was sent.
    "CREATE TABLE responses (id TEXT PRIMARY KEY, created REAL, context BLOB, response BLOB)",
    "CREATE INDEX by_age ON responses (created)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)

Value = TypeVar("Value")


def check_store_file(path: Path) -> None:
    """Create the file of --response-store, or refuse one that can't be used."""
    try:
        with _transaction(path, durable=True):
            path.chmod(0o600)
    except (OSError, sqlite3.Error) as error:
        raise StartError(f"--response-store {path} can't be used: {error}") from None


class ResponseStore:
    """One front's access, on a thread of its own. `count` takes an event's name and its number."""

    def __init__(self, settings: Settings, folder: str, count: Callable[[str, int], None]) -> None:
        self._path = Path(settings.response_store or f"{folder}/responses.sqlite").expanduser()
        self._durable = settings.response_store is not None
        self._max_bytes = settings.response_store_mib * 2**20
        self._max_seconds = settings.response_store_ttl
        self._count = count
        self._thread = ThreadPoolExecutor(1, "store")

    def check_size(self, size: int) -> None:
        if _with_overhead(size) + _RESERVED_BYTES > self._max_bytes:
            raise RequestError(
                "The conversation is larger than the whole store (--response-store-mib).", "store"
            )

    async def put(self, response_id: str, context: list[bytes], response: list[bytes]) -> None:
        """Store the two texts, which come in pieces. The oldest responses make room."""
        self.check_size(size := sum(map(len, context + response)))

        def insert(db: sqlite3.Connection) -> int:
            evicted, oldest = 0, "SELECT id FROM responses ORDER BY created LIMIT 1"
            while _used_bytes(db) + _with_overhead(size) > self._max_bytes:
                if not db.execute(f"DELETE FROM responses WHERE id = ({oldest})").rowcount:
                    break
                evicted += 1
            row = response_id, time.time(), b"".join(context), b"".join(response)
            db.execute("INSERT INTO responses VALUES (?, ?, ?, ?)", row)
            return evicted

        self._count("evicted", await self._run(insert))
        self._count("stored", 1)

    async def context(self, response_id: str) -> bytes | None:
        return await self._read("context", response_id)

    async def response(self, response_id: str) -> bytes | None:
        return await self._read("response", response_id)

    async def delete(self, response_id: str) -> bool:
        query = "DELETE FROM responses WHERE id = ?"
        if not self._may_hold(response_id):
            return False
        deleted = await self._run(lambda db: db.execute(query, [response_id]).rowcount)
        self._count("deleted", deleted)
        return deleted > 0

    async def sweep_forever(self) -> None:
        """Every access removes what has expired. This does it for a store that lies idle."""
        while True:
            if self._path.exists():
                with contextlib.suppress(RequestError):
                    await self._run(lambda _: None)
            await asyncio.sleep(SWEEP_SECONDS)

    def _may_hold(self, response_id: str) -> bool:
        return response_id.isascii() and self._path.exists()

    async def _read(self, column: str, response_id: str) -> bytes | None:
        if not self._may_hold(response_id):
            return None
        query = f"SELECT {column} FROM responses WHERE id = ?"
        row = await self._run(lambda db: db.execute(query, [response_id]).fetchone())
        self._count("read", row is not None)
        return row[0] if row else None

    async def _run(self, work: Callable[[sqlite3.Connection], Value]) -> Value:
        def in_transaction() -> tuple[int, Value]:
            with _transaction(self._path, self._durable) as db:
                cutoff = time.time() - self._max_seconds
                expired = db.execute("DELETE FROM responses WHERE created < ?", [cutoff]).rowcount
                return expired, work(db)

        try:
            loop = asyncio.get_running_loop()
            expired, result = await loop.run_in_executor(self._thread, in_transaction)
        except (OSError, sqlite3.Error) as error:
            log.error("The store of responses failed: %s", error)
            raise RequestError("The store of responses can't be used now.", status=503) from None
        self._count("expired", expired)
        return result


@contextlib.contextmanager
def _transaction(path: Path, durable: bool) -> Iterator[sqlite3.Connection]:
    """Open the store, and make it if it is new. SQLite gives its journal the file's own mode."""
    path = path.absolute()  # to SQLite, a bare ":memory:" is a database that is lost on closing
    with contextlib.suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    with contextlib.closing(sqlite3.connect(path, _BUSY_SECONDS, isolation_level=None)) as db:
        if not _pragma(db, "page_count"):
            db.execute("PRAGMA auto_vacuum = FULL")  # the file shrinks when rows go
        db.execute("PRAGMA secure_delete = ON")
        db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'OFF'}")
        db.execute("BEGIN IMMEDIATE")
        if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
            for statement in _SCHEMA:
                db.execute(statement)
        if _pragma(db, "application_id") != _APPLICATION_ID:
            raise sqlite3.DatabaseError("it is another program's database")
        if (version := _pragma(db, "user_version")) != FORMAT_VERSION:
            raise sqlite3.DatabaseError(f"its format is version {version}, not {FORMAT_VERSION}")
        yield db
        db.execute("COMMIT")


def _pragma(db: sqlite3.Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchone()[0])


def _used_bytes(db: sqlite3.Connection) -> int:
    return (_pragma(db, "page_count") - _pragma(db, "freelist_count")) * _pragma(db, "page_size")


def _with_overhead(size: int) -> int:
    return size + size // 256 + _RESERVED_BYTES
