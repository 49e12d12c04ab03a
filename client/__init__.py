"""The ZMQ SDK. It needs only pyzmq and msgspec. Everything named here is public."""

from ..protocol.sdk import Logprob, PoolingResult, Result, ToolCall
from .asynchronous import AsyncClient
from .blocking import Client
from .errors import (
    AuthenticationError,
    BadRequestError,
    CutOffError,
    ParseError,
    RequestTimeoutError,
    ServerError,
    ServerUnavailableError,
    StrettoError,
)
from .typed import TypedResult

__all__ = [
    "AsyncClient",
    "AuthenticationError",
    "BadRequestError",
    "Client",
    "CutOffError",
    "Logprob",
    "ParseError",
    "PoolingResult",
    "RequestTimeoutError",
    "Result",
    "ServerError",
    "ServerUnavailableError",
    "StrettoError",
    "ToolCall",
    "TypedResult",
]
