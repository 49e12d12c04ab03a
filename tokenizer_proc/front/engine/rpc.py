"""Remote calls from a front to a scheduler or the supervisor, matched with their answers."""

import asyncio
import itertools
from collections.abc import Awaitable
from typing import Any, TypeVar

from ....protocol.errors import Failure, RequestError
from ....protocol.mailbox import ProcessMailbox
from ....protocol.sequences import Answer, Call

Value = TypeVar("Value")


async def with_timeout(seconds: int, answer: Awaitable[Value]) -> Value:
    try:
        return await asyncio.wait_for(answer, seconds)
    except TimeoutError:
        raise RequestError(f"The engine gave no answer in {seconds} s.", status=503) from None


class RpcClient:
    def __init__(self, mailbox: ProcessMailbox[Any]) -> None:
        self._mailbox = mailbox
        self._ids = itertools.count()
        self._open: dict[int, tuple[str, asyncio.Future[Answer | None]]] = {}

    async def ask(self, address: str, question: type[Call], fields: dict[str, Any]) -> Any:
        """Return the answer, or None if the process dies first. Raise if the call fails."""
        if address in self._mailbox.gone:
            return None
        call_id, future = next(self._ids), asyncio.Future[Answer | None]()
        self._open[call_id] = address, future
        self._mailbox.send(address, question(self._mailbox.address, call_id, **fields))
        try:
            answer = await future
        finally:
            del self._open[call_id]
        if answer and answer.failure:
            raise RequestError.of(answer.failure)
        return answer

    def receive(self, answer: Answer) -> None:
        self._resolve(answer.call_id, answer)

    def abandon(self, addresses: set[str]) -> None:
        """Answer the calls to these dead processes with None."""
        for call_id, (address, _) in self._open.items():
            if address in addresses:
                self._resolve(call_id, None)

    def fail_all(self, failure: Failure) -> None:
        for call_id in self._open:
            self._resolve(call_id, Answer(call_id=call_id, failure=failure))

    def _resolve(self, call_id: int, answer: Answer | None) -> None:
        if call_id in self._open and not (future := self._open[call_id][1]).done():
            future.set_result(answer)
