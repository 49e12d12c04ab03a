"""Failures, as they cross the wire and as they are raised."""

import msgspec


class Failure(msgspec.Struct, frozen=True):
    """Why a request was refused or could not finish, in words meant for its sender."""

    status: int  # as in HTTP
    message: str
    param: str | None = None  # the request field at fault


class RequestError(Exception):
    """Fails one request and harms no other."""

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.failure = Failure(status, message, param)


class StartError(Exception):
    """The server can't start as configured. Shown to the operator without a traceback."""
