import json
import logging
import shlex

import pytest

from stretto.protocol import logs
from stretto.protocol.settings import Settings

HOSTILE = 'a\nlevel=error "b"\r\x1b[2J\x85\u2028\udc80%s'


@pytest.fixture
def written(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logs.log, "level", logs.log.level)

    def write(log_format):
        logs.configure(Settings(log_format=log_format), "front 0")
        logs.event(logging.INFO, "Request ended", request_id=HOSTILE, completion_tokens=3)
        logs.event(logging.DEBUG, "Below the level")
        logs.log.error("Stopping: %s", HOSTILE, exc_info=ValueError(HOSTILE))
        lines = capsys.readouterr().err.splitlines()
        assert all(line.isprintable() for line in lines)
        return lines

    yield write
    logging.captureWarnings(False)


def test_text_is_one_line_an_event(written):
    ended, stopping = written("text")
    _, *words, request_id, tokens = shlex.split(ended)
    assert words == ["info", "front", "0:", "Request", "ended"]
    assert (request_id[:12], tokens) == ("request_id=a", "completion_tokens=3")
    assert json.dumps(HOSTILE) in ended and "traceback=" in stopping


def test_json_is_one_line_an_event(written):
    ended, stopping = map(json.loads, written("json"))
    assert (ended["request_id"], ended["completion_tokens"], ended["level"]) == (HOSTILE, 3, "info")
    assert (stopping["message"], stopping["process"]) == (f"Stopping: {HOSTILE}", "front 0")
