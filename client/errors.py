"""The exceptions that the SDK raises."""

from ..protocol.errors import Failure


class StrettoError(Exception):
    def __init__(self, message: str, status: int | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status  # as in HTTP; None if the server gave no answer
        self.param = param  # the option at fault


class BadRequestError(StrettoError, ValueError):
    """The request is at fault (4xx)."""


class AuthenticationError(BadRequestError):
    """The API key is missing or wrong (401)."""


class ServerError(StrettoError):
    """The server could not finish the request (5xx)."""


class ServerUnavailableError(ServerError, ConnectionError):
    """The server can't be reached, has gone, is shutting down or is too busy (503, 429)."""


class RequestTimeoutError(StrettoError, TimeoutError):
    """The call's `timeout` ran out. The server has been told to drop the request."""


class ParseError(StrettoError, ValueError):
    """`parsed` was read on a reply that is no instance of its type."""


class CutOffError(ParseError):
    """`parsed` was read on a reply that `max_tokens` or an abort has cut off."""


def error_for(failure: Failure) -> StrettoError:
    special = {401: AuthenticationError, 429: ServerUnavailableError, 503: ServerUnavailableError}
    kind = special.get(failure.status, BadRequestError if failure.status < 500 else ServerError)
    return kind(failure.message, failure.status, failure.param)
