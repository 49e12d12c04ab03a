"""Turns exceptions into failures, and failures into error bodies, log lines and metrics."""

import logging
import traceback
from typing import Any

from ....protocol.errors import Failure, RequestError
from ....protocol.logs import event
from ....protocol.metrics import METRICS
from ....protocol.recoveries import recovered
from ..engine.client import EngineClient

_ERROR_TYPES = {
    401: "AuthenticationError",
    404: "NotFoundError",
    429: "RateLimitError",
    503: "ServiceUnavailableError",
}


def failure_of(error: Exception) -> Failure:
    """Return what the client is told. Anything but a `RequestError` is a bug, and is logged."""
    if isinstance(error, RequestError):
        return error.failure
    # The exception's message is left out, because it may quote a prompt.
    where = "".join(traceback.format_tb(error.__traceback__))
    recovered("internal_error", f"A request raised {type(error).__name__}", traceback=where)
    return Failure(500, f"The server met an internal error ({type(error).__name__}).")


def error_body(failure: Failure) -> dict[str, Any]:
    """Return the JSON body of an HTTP error, in OpenAI's shape."""
    kind = "BadRequestError" if failure.status < 500 else "InternalServerError"
    return {
        "error": {
            "message": failure.message,
            "type": _ERROR_TYPES.get(failure.status, kind),
            "param": failure.param,
            "code": failure.status,
        }
    }


def sglang_error_body(failure: Failure) -> dict[str, Any]:
    """SGLang's clients read `success` and `message`."""
    return {"success": False, "message": failure.message} | error_body(failure)


def record_refusal(engine: EngineClient, request_id: str, failure: Failure) -> None:
    """Count and log a refusal. Its message is not logged, because it may quote the request."""
    status = str(failure.status)
    known = status in METRICS["refusals_total"].labels["status"]
    engine.meters[None].add("refusals_total", 1, status if known else "other")
    event(logging.INFO, "Request refused", request_id=request_id, status=failure.status)
