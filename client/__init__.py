"""The ZMQ SDK. It needs only pyzmq and msgspec. Everything named here is public."""

from ..protocol.sdk import Logprob, Result, ToolCall
from .asynchronous import AsyncClient
from .blocking import Client
from .errors import (
    AuthenticationError,
    BadRequestError,
    RequestTimeoutError,
    ServerError,
    ServerUnavailableError,
    StrettoError,
)

__all__ = [
    "AsyncClient",
    "AuthenticationError",
    "BadRequestError",
    "Client",
    "Logprob",
    "RequestTimeoutError",
    "Result",
    "ServerError",
    "ServerUnavailableError",
    "StrettoError",
    "ToolCall",
]
