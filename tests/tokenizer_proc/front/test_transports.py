"""The API key, oversized ZeroMQ messages, and the OpenAPI document."""

import contextlib
import functools
import gzip
import inspect
import re
import socket

import jsonschema
import openai
import openapi_spec_validator
import pytest
import zmq
from http_calls import CHAT, COMPLETIONS, HELLO, http, wait_until

from stretto.client import AuthenticationError, Client, ServerUnavailableError
from stretto.protocol.credentials import Keys
from stretto.protocol.errors import Failure, StartError
from stretto.protocol.sequences import Delta, Deltas, Finish, Submit
from stretto.protocol.settings import Settings
from stretto.tokenizer_proc.front.api.routes import ROUTES
from stretto.tokenizer_proc.front.transport import message_size, zmq_server

KEY = "sk-Snow_1"
GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0")
READY = b"\x04\x1c\x05READY\x0bSocket-Type\0\0\0\x06DEALER"


def test_the_key_guards_all_but_probes_and_metrics(start_front):
    front = start_front(api_key=KEY)
    keyless = {route.path for route in ROUTES if route.keyless}
    assert keyless == {"/health", "/ping", "/live", "/metrics"}
    protected = [(m, r.path) for r in ROUTES if not r.keyless for m in r.methods.split()]
    for method, path in [
        *protected,
        ("GET", "/nothing"),
        ("POST", "/health"),
        ("GET", "//version"),
    ]:
        response = http.request(method, front.url + path, json={"prompt": "a"})
        assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert [http.get(front.url + path).status_code for path in ("/health", "/live")] == [200, 200]

    def status(authorization):
        return http.get(
            front.url + "/version", headers={"Authorization": authorization}
        ).status_code

    wrong = [KEY, f"Basic {KEY}", "Bearer", f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", b"Bearer \xff"]
    assert set(map(status, wrong)) == {401}
    assert [status(f"Bearer {KEY}"), status(f"bearer  {KEY}")] == [200, 200]
    for key in (None, "other", "é"):
        with Client(front.endpoint, api_key=key) as client, pytest.raises(AuthenticationError):
            client.generate("a")
    assert front.sent_nothing()
    with Client(front.endpoint, api_key=KEY) as client:
        client.abort("nothing")


@pytest.mark.parametrize("key", ["", " ", "two words", "clé", 271828, ["sk-a", "sk-b"]])
def test_a_key_that_cannot_work_is_refused_and_not_quoted(key):
    with pytest.raises(StartError, match=r"^--api-key \(or STRETTO_API_KEY\) must .* ASCII$"):
        Keys(Settings(api_key=key))


@pytest.mark.parametrize("content", [b"", b"short", b"~" * 40, b"\xff" * 40, b"a" * 45])
def test_a_bad_curve_key_file_is_refused(tmp_path, content):
    (path := tmp_path / "key").write_bytes(content)
    with pytest.raises(StartError, match="40 characters"):
        Keys(Settings(zmq_endpoint="tcp://127.0.0.1:*", zmq_curve_key_file=str(path)))
    assert path.read_bytes() == content


def raw_dealer(front):
    connection = socket.create_connection(("127.0.0.1", int(front.endpoint.split(":")[2])), 20)
    connection.sendall(GREETING)
    assert len(connection.recv(64, socket.MSG_WAITALL)) > 0
    connection.sendall(READY)
    return connection


def test_a_message_of_very_many_frames_gets_an_error(front):
    with raw_dealer(front) as connection, Client(front.endpoint) as client:
        connection.sendall((b"\x01\x10" + bytes(16)) * 50_000 + b"\x00\x00")
        received = b""
        while b"Send two JSON frames" not in received:
            received += (piece := connection.recv(4096))
            assert piece
        client.abort("nothing")


SHORTEST_CALL = b'\x01\x14{"id":1,"method":""}\x00\x01{'


@pytest.mark.parametrize(
    ("unit", "is_cut"), [(b"\x01\x00", True), (b"\x01\x03abc", True), (SHORTEST_CALL, False)]
)
def test_a_flood_of_tiny_frames_is_cut_before_it_is_read(unit, is_cut):
    """A plain socket stands in for ZeroMQ's, so that the bytes are sure to be still waiting."""
    sdk_socket = zmq_server.bind("tcp://127.0.0.1:*")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        guard = message_size.MessageSizeGuard(sdk_socket)
        guard._port = str(listener.getsockname()[1])
        with (
            socket.create_connection(listener.getsockname()) as client,
            listener.accept()[0] as end,
        ):
            client.sendall(unit * (8192 // len(unit)))
            wait_until(lambda: len(end.recv(4096, socket.MSG_PEEK)) == 4096)
            guard._check(end.fileno(), message_size._ByteCount())
            with contextlib.suppress(BrokenPipeError):
                end.send(b"open")
            assert client.recv(4) == (b"" if is_cut else b"open")
    sdk_socket.context.destroy(linger=0)


def test_a_message_that_never_ends_costs_only_its_connection(front, monkeypatch):
    monkeypatch.setattr(message_size, "MAX_MESSAGE_BYTES", 100_000)
    with raw_dealer(front) as connection, Client(front.endpoint) as client:
        sent = []

        def was_disconnected():
            with pytest.raises(ValueError, match="request_id"):  # large, but a complete message
                client.abort("a" * 60_000)
            try:
                sent.append(connection.send((b"\x01\xff" + bytes(255)) * 100))
            except ConnectionError:
                return True

        wait_until(was_disconnected)
        assert sum(sent) > 100_000
        client.abort("nothing")


def test_a_client_may_hold_only_so_many_bytes_open(front, monkeypatch):
    monkeypatch.setattr(zmq_server, "MAX_OPEN_BYTES", 1000)
    with Client(front.endpoint) as client:
        for _ in range(2):
            first = front.call(client.generate, "a" * 600)
            (sequence,) = front.expect(Submit).sequences
            with pytest.raises(ServerUnavailableError, match="1000 bytes") as refusal:
                client.generate("a" * 600)
            front.send(Deltas([Delta(sequence.id, finish=Finish("length"))]))
            assert (refusal.value.status, first.result(20).finish_reason) == (429, "length")


def test_a_frame_over_the_limit_closes_its_connection(front):
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger = 0
        with dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED) as closed:
            dealer.connect(front.endpoint)
            dealer.send_multipart([b'{"id":1,"method":"generate"}', bytes(33 * 2**20)])
            assert closed.poll(20_000)
    assert front.sent_nothing()


def test_the_openapi_document_is_valid_and_true(front):
    document = http.get(front.url + "/openapi.json").json()
    openapi_spec_validator.validate(document)
    listed = {(m.upper(), path) for path, item in document["paths"].items() for m in item}
    served = {(m, r.path.replace(":.+", "")) for r in ROUTES for m in r.methods.split()}
    assert listed == served
    for route in ROUTES:
        given_reader = isinstance(route.handler, functools.partial)
        source = inspect.getsource(
            route.handler.args[0].function if given_reader else route.handler
        )
        if "_prepare(call)" in source:
            source = inspect.getsource(route.handler.__globals__["_prepare"])
        if named := re.search(r"call\.read\((\w+)", source):
            source = inspect.getsource(route.handler.__globals__[named[1]].function)
        if route.path != "/invocations":  # it takes the bodies of two other routes
            reads = route.body and re.search(rf"\((raw|fields), {route.body.__name__}\b", source)
            assert reads if route.body else not named

    def fits(value, part):
        schema = part["content"]["application/json"]["schema"] | {
            "components": document["components"]
        }
        return jsonschema.Draft202012Validator(schema).is_valid(value)

    chat = document["paths"][CHAT]["post"]
    good = {"messages": HELLO, "top_p": 0.5, "logit_bias": {"5": 1}, "stop": ["a"]}
    assert fits(good, chat["requestBody"])
    for bad in ({"top_p": 2}, {"n": 0}, {"messages": [{"role": "a pope"}]}, {"stop": [""]}):
        response = http.post(front.url + CHAT, json=good | bad)
        assert response.status_code == 400 and not fits(good | bad, chat["requestBody"])
        assert fits(response.json(), chat["responses"]["default"])


def test_a_refusal_carries_the_request_id_of_the_body(front):
    response = http.post(front.url + COMPLETIONS, json={"request_id": "mine", "prompt": 1.5})
    assert (response.status_code, response.headers["X-Request-Id"]) == (400, "mine")


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (CHAT, {"messages": HELLO, "tool_choice": {"type": "a"}}, "'function', 'allowed_tools'"),
        (CHAT, {"messages": HELLO, "tool_choice": "any"}, "'auto', 'none', 'required'"),
        (COMPLETIONS, {"prompt": "a", "logprobs_mode": "raw"}, "'masked', 'model'"),
        ("/generate", {"text": []}, "`text` must not be empty"),
    ],
)
def test_a_refusal_says_what_is_allowed(front, path, body, words):
    assert words in http.post(front.url + path, json=body).json()["error"]["message"]


def test_compressed_bodies(front):
    def status(content, encoding="gzip"):
        headers = {"Content-Encoding": encoding}
        return http.post(front.url + "/tokenize", content=content, headers=headers).status_code

    good = gzip.compress(b'{"prompt": "a"}')
    assert [status(good), status(good, "br"), status(gzip.compress(bytes(2**26), 1))] == [
        200,
        415,
        413,
    ]
    assert {status(good[:-1]), status(good + good), status(b"{}")} == {400}


def test_a_response_that_fails_in_mid_stream(front):
    api = openai.OpenAI(base_url=front.url + "/v1", api_key="none", max_retries=0)
    opened = front.call(api.responses.create, model="m", input="Hi", stream=True)
    (sequence,) = front.expect(Submit).sequences
    front.send(Deltas([Delta(sequence.id, [5], "Snow", weight_version="v7")]))
    stream, seen = opened.result(20), []
    front.send(Deltas([Delta(sequence.id, finish=Finish("error", failure=Failure(500, "Oh.")))]))
    with pytest.raises(openai.APIError, match="Oh"):
        for event in stream:
            seen.append(event)
    *_, text, failed = seen
    assert (text.delta, failed.type, failed.response.status) == (
        "Snow",
        "response.failed",
        "failed",
    )
    assert (failed.response.error.message, failed.response.weight_version) == ("Oh.", "v7")
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
