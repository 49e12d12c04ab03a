"""Errors: the struct that carries one between processes, and the exceptions."""

import msgspec


class Failure(msgspec.Struct, frozen=True):
    """Why a request was refused or could not finish, in words meant for its sender."""

    status: int  # as in HTTP
    message: str
    param: str | None = None  # the request field at fault
    too_long: bool = False  # the prompt doesn't fit the context, which agents can mend

    def of_prompt(self, index: int) -> "Failure":
        """Name which of a request's several prompts has failed."""
        return msgspec.structs.replace(self, message=f"The prompt at index {index}: {self.message}")

    @staticmethod
    def queue_full(limit: int) -> "Failure":
        return Failure(429, f"The queue is full (--max-queued-requests {limit}). Try again later.")


class RequestError(Exception):
    """Fails one request and harms no other."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, too_long: bool = False
    ) -> None:
        super().__init__(message)
        self.failure = Failure(status, message, param, too_long)

    @staticmethod
    def of(failure: Failure) -> "RequestError":
        return RequestError(failure.message, failure.param, failure.status, failure.too_long)


class StartError(Exception):
    """The server can't start as configured. Shown to the operator without a traceback."""


class Fault(Exception):
    """The process must exit, so that the supervisor restarts it. Logged without a traceback."""
