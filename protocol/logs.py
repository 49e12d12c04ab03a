"""The log: one line for each event, as text or JSON. It never holds a prompt or a reply."""

import json
import logging
import re
import time
from typing import Any

from .settings import Settings

log = logging.getLogger("stretto")


def event(level: int, message: str, **fields: Any) -> None:
    log.log(level, message, extra={"fields": fields})


class _Formatter(logging.Formatter):
    def __init__(self, process: str, as_json: bool) -> None:
        super().__init__()
        self._process, self._as_json = process, as_json

    def format(self, record: logging.LogRecord) -> str:
        moment = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        moment += f".{int(record.msecs):03}Z"
        level, message = record.levelname.lower(), record.getMessage()
        fields = dict(getattr(record, "fields", {}))
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        if self._as_json:
            head = {"time": moment, "level": level, "process": self._process, "message": message}
            return json.dumps(head | fields)
        shown = message if message.isprintable() else json.dumps(message)
        pairs = (f"{name}={_quoted(str(value))}" for name, value in fields.items())
        return " ".join([moment, level, f"{self._process}:", shown, *pairs])


def _quoted(value: str) -> str:
    return value if re.fullmatch(r"[\w./:-]+", value, re.ASCII) else json.dumps(value)


def configure(settings: Settings, process: str = "supervisor") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(process, settings.log_format == "json"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    log.setLevel(settings.log_level.upper())
