"""A server with an API key and CURVE, and what it writes to its log."""

import json
import os
import socket
import stat
from urllib.parse import urlsplit

import httpx
import openai
import psutil
import pytest
import zmq
from http_calls import CHAT, COMPLETIONS, http, wait_until
from servers import serving

from stretto.client import AuthenticationError, BadRequestError, Client, ServerUnavailableError
from stretto.deploy import launch

KEY, PROMPT = "sk-Avalanche", "Snowdrift"
BEARER = {"Authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("transports")


@pytest.fixture(scope="module")
def info(tiny_model, folder):
    flags = ["--zmq-endpoint", "tcp://127.0.0.1:*", "--zmq-curve-key-file", folder / "curve"]
    flags += ["--device", "cpu", "--grammar-backend", "none", "--log-format", "json"]
    flags += ["--max-num-seqs", "1", "--max-queued-requests", "0", "--api-server-count", "1"]
    with (
        open(folder / "log", "w") as log,
        serving(
            tiny_model, *flags, stderr=log, env=os.environ | {"STRETTO_API_KEY": KEY}
        ) as server,
    ):
        yield http.get(server.url + "/server_info", headers=BEARER).json()


@pytest.fixture
def client(info):
    with Client(info["zmq_endpoint"], api_key=KEY, server_key=info["zmq_server_key"]) as client:
        yield client


def test_both_transports_need_the_key_and_the_sdks_needs_curve(info, client, folder):
    with openai.OpenAI(base_url=info["url"] + "/v1", api_key=KEY) as api:
        options = {"prompt": "a", "max_tokens": 3, "temperature": 0}
        reply = api.completions.create(model=info["settings"]["served_model_name"], **options)
        assert reply.choices[0].text == client.generate(**options).text
        with pytest.raises(openai.AuthenticationError):
            api.with_options(api_key="other").models.list()
    assert "stretto_requests_total" in http.get(info["url"] + "/metrics").text
    assert stat.S_IMODE((folder / "curve").stat().st_mode) == 0o600

    keyless = Client(info["zmq_endpoint"], server_key=info["zmq_server_key"])
    with keyless, pytest.raises(AuthenticationError):
        keyless.server_info()

    def handshake_fails(server_key):
        """On a busy machine, the time may be up before the handshake."""
        stranger = Client(
            info["zmq_endpoint"], api_key=KEY, server_key=server_key, connect_timeout=0.7
        )
        with stranger, pytest.raises(ServerUnavailableError) as refused:
            stranger.server_info()
        return "handshake failed" in str(refused.value)

    wait_until(lambda: handshake_fails(None))
    wait_until(lambda: handshake_fails(zmq.curve_keypair()[0].decode()))


def test_a_full_queue_says_when_to_try_again(info, client):
    running = client.stream("a", max_tokens=8000, ignore_eos=True)
    next(running)
    response = http.post(info["url"] + COMPLETIONS, json={"prompt": "a"}, headers=BEARER)
    assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
    with pytest.raises(ServerUnavailableError, match="max-queued-requests"):
        client.generate("a")
    running.close()
    wait_until(lambda: not client.server_info()["load"]["running"])


def test_a_request_that_is_submitted_in_parts_is_accepted_whole(info, client):
    wait_until(lambda: not client.server_info()["load"]["running"])
    options = {"prompt": ["a"] * 3, "n": 1024, "max_tokens": 8000, "ignore_eos": True}
    with http.stream(
        "POST", info["url"] + COMPLETIONS, json=options | {"stream": True}, headers=BEARER
    ) as response:
        assert response.status_code == 200
        wait_until(lambda: client.server_info()["load"]["waiting"] > 3000)
    wait_until(lambda: not client.server_info()["load"]["running"])


def test_without_a_grammar_backend_constraints_are_refused(info, client):
    tools = {"tools": [{"function": {"name": "f"}}], "tool_choice": "required"}
    for options in ({"regex": "a"}, tools):
        with pytest.raises(BadRequestError, match="--grammar-backend none"):
            client.chat([{"role": "user", "content": "a"}], **options)
    response = http.post(info["url"] + "/grammar/compile", json={"regex": "a"}, headers=BEARER)
    assert response.status_code == 400


def test_the_log_has_a_line_for_each_request_and_no_secrets(info, client, folder):
    def post(request_id, path=COMPLETIONS, **body):
        http.post(info["url"] + path, json=body, headers=BEARER | {"X-Request-Id": request_id})

    address = urlsplit(info["url"])
    for garbled in (
        f"Authorization: Bearer {KEY}\1",
        f"Transfer-Encoding: chunked\r\n\r\n{PROMPT}",
    ):
        with socket.create_connection((address.hostname, address.port), 20) as connection:
            connection.sendall(f"POST /generate HTTP/1.1\r\nHost: a\r\n{garbled}\r\n\r\n".encode())
            assert b" 40" in connection.recv(20)
    post("served", prompt=PROMPT, max_tokens=2, ignore_eos=True)
    post('a "b"\t\x85'.encode(), prompt=PROMPT, max_tokens=1)
    post("refused", CHAT, messages=[{"role": PROMPT}])
    client.generate(PROMPT, request_id="sdk-served")
    with pytest.raises(BadRequestError):
        client.generate(PROMPT, request_id="sdk-refused", top_p=PROMPT)

    text = (folder / "log").read_text()
    events = [json.loads(line) for line in text.splitlines()]
    by_id = {e["request_id"]: e for e in events if "request_id" in e}
    for request_id in ("served", "refused", "sdk-served", "sdk-refused", 'a%20"b"%09%C2%85'):
        assert text.count(f'"request_id": {json.dumps(request_id)}') == 1
    assert (by_id["served"]["finish_reason"], by_id["served"]["completion_tokens"]) == ("length", 2)
    assert by_id["refused"]["status"] == by_id["sdk-refused"]["status"] == 400
    commands = [psutil.Process(process["pid"]).cmdline() for process in info["processes"]]
    for secret in (KEY, PROMPT, (folder / "curve").read_text().strip()):
        assert secret not in text + json.dumps([info, commands])


def test_launch_hands_the_keys_on_and_a_new_front_keeps_them(tiny_model, tmp_path):
    keys = {"api_key": KEY, "zmq_curve_key_file": tmp_path / "curve", "api_server_count": 1}
    with launch(tiny_model, device="cpu", grammar_backend="none", **keys) as client:
        info = client.server_info()
        processes = [psutil.Process(process["pid"]) for process in info["processes"]]
        assert KEY not in str([info, *(p.cmdline() for p in [*processes, processes[0].parent()])])
        next(p for p in processes if p.cmdline()[-1] == "front").kill()

        def is_back():
            try:
                return client.generate("a", max_tokens=1)
            except ServerUnavailableError:
                return False

        wait_until(is_back)
        assert httpx.get(info["url"] + "/version", trust_env=False).status_code == 401
