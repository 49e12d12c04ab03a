"""Plain HTTP calls to a server, with strict JSON."""

import json
import socket
import time
from urllib.parse import urlsplit

import httpx

COMPLETIONS, CHAT, GENERATE = "/v1/completions", "/v1/chat/completions", "/generate"
MESSAGES, RESPONSES, TOKENS = "/v1/messages", "/v1/responses", "/inference/v1/generate"
HELLO = [{"role": "user", "content": "Hello"}]
# Only a failing test waits this long, so it is ample even on a busy machine.
WAIT_SECONDS = 150

http = httpx.Client(timeout=WAIT_SECONDS, trust_env=False)


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def post(url, path, **body):
    response = http.post(url + path, json=body)
    assert response.status_code == 200, response.text
    return strict_json(response.text)


def refusal(url, path, status=400, **body):
    response = http.post(url + path, json=body)
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error["code"] == status
    return error


def parse_events(text):
    *events, done, nothing = text.split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "")
    assert all(event.startswith("data: ") for event in events)
    return [strict_json(event.removeprefix("data: ")) for event in events]


def events(url, path, **body):
    response = http.post(url + path, json=body | {"stream": True})
    assert response.status_code == 200, response.text
    assert response.headers["Content-Type"] == "text/event-stream"
    return parse_events(response.text)


def send_only(url, path, **body):
    """Send a request, and return its socket with the reply unread."""
    address, payload = urlsplit(url), json.dumps(body).encode()
    connection = socket.create_connection((address.hostname, address.port), WAIT_SECONDS)
    head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(payload)}\r\n\r\n"
    connection.sendall(head.encode() + payload)
    return connection


def load(url):
    return http.get(url + "/server_info").json()["load"]


def wait_until(condition, seconds=WAIT_SECONDS):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def named_events(response):
    """The events of a Responses or Messages stream, each of which is named by its `type`."""
    assert response.status_code == 200, response.text
    assert response.headers["Content-Type"] == "text/event-stream"
    *blocks, nothing = response.text.split("\n\n")
    lines = [block.split("\n") for block in blocks]
    parsed = [strict_json(data.removeprefix("data: ")) for _, data in lines]
    assert ([f"event: {each['type']}" for each in parsed], nothing) == ([n for n, _ in lines], "")
    return parsed
