"""The SDK against a bare socket."""

import asyncio
import itertools
import json
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pydantic
import pytest
import zmq

from stretto.client import (
    AsyncClient,
    BadRequestError,
    Client,
    CutOffError,
    ParseError,
    Result,
    ServerUnavailableError,
    StrettoError,
)


@pytest.fixture
def endpoint(tmp_path):
    return f"ipc://{tmp_path}/s"


@pytest.fixture
def listen(endpoint):
    def listen():
        router = context.socket(zmq.ROUTER)
        router.linger, router.rcvtimeo = 0, 20_000
        router.bind(endpoint)
        return router

    context = zmq.Context()
    yield listen
    context.destroy()


@pytest.fixture
def in_thread():
    with ThreadPoolExecutor() as threads:
        yield threads.submit


def answer(router, data):
    identity, header, body = router.recv_multipart()
    reply = {"id": json.loads(header)["id"], "data": data}
    router.send_multipart([identity, json.dumps(reply).encode()])
    return json.loads(body)


def test_it_imports_nothing_heavy():
    heavy = "{'torch', 'numpy', 'aiohttp', 'tokenizers', 'pydantic'}"
    code = f"import sys, stretto.client; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_no_server(endpoint):
    client = Client(endpoint, connect_timeout=0.1)
    with client, pytest.raises(ServerUnavailableError, match="No server answered"):
        client.generate("a")
    with Client("http://127.0.0.1:1") as client, pytest.raises(StrettoError, match="tcp://"):
        client.generate("a")


def test_a_server_that_goes_away_fails_open_calls_and_may_come_back(endpoint, listen, in_thread):
    router = listen()
    with Client(endpoint) as client:
        calls = [in_thread(client.generate, "a"), in_thread(list, client.stream("a"))]
        for _ in calls:
            router.recv_multipart()
        router.close()
        assert [type(call.exception(20)) for call in calls] == [ServerUnavailableError] * 2

        info = in_thread(client.server_info)
        answer(router := listen(), {"back": True})
        assert info.result(20) == {"back": True}


def test_a_stranger_at_the_endpoint_is_an_error(endpoint, listen, in_thread):
    router = listen()
    with Client(endpoint) as client:
        call = in_thread(client.generate, "a")
        router.send_multipart([router.recv_multipart()[0], b"What?"])
        assert "no Stretto reply" in str(call.exception(20))


def test_closing_fails_open_and_later_calls(endpoint, listen, in_thread):
    router = listen()
    with Client(endpoint) as client:
        call = in_thread(client.generate, "a")
        router.recv_multipart()
    assert isinstance(call.exception(20), ServerUnavailableError)
    with pytest.raises(ServerUnavailableError, match="closed"):
        client.generate("a")
    client.close()


def test_cancelling_a_task_cancels_its_call(endpoint, listen):
    router = listen()

    async def main():
        async with AsyncClient(endpoint) as client:
            task = asyncio.create_task(client.generate("a"))
            _, asked, _ = await asyncio.to_thread(router.recv_multipart)
            task.cancel()
            _, cancelled, _ = await asyncio.to_thread(router.recv_multipart)
        assert json.loads(cancelled) == json.loads(asked) | {"method": "cancel"}

    asyncio.run(main())


def test_an_async_client_outlives_an_event_loop(endpoint, listen, in_thread):
    router, client = listen(), AsyncClient(endpoint)
    for run in range(2):
        in_thread(answer, router, {"run": run})
        assert asyncio.run(client.server_info()) == {"run": run}


def test_a_forked_client_says_so_and_does_not_hang(endpoint):
    code = f"import os, stretto.client as s; c = s.Client({endpoint!r})\n"
    code += "os.wait() if os.fork() else c.server_info()"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert "does not survive a fork" in ended.stderr


class Model(pydantic.BaseModel):
    age: int


class Struct(msgspec.Struct):
    age: int


def test_types_stand_for_their_schemas_and_arrays_for_their_values(endpoint, listen, in_thread):
    router = listen()
    with Client(endpoint) as client:
        in_thread(list, client.stream(np.array([1, 2]), response_format=Model, json_schema=Struct))
        body = answer(router, [])
    assert body["prompt"] == [1, 2]
    assert body["response_format"]["json_schema"]["schema"] == Model.model_json_schema()
    assert body["json_schema"] == msgspec.json.schema(Struct)


def test_a_list_of_structs_is_a_schema_too(endpoint, listen, in_thread):
    router = listen()
    with Client(endpoint) as client:
        in_thread(list, client.stream("a", response_format=list[Struct]))
        assert answer(router, [])["response_format"]["json_schema"]["schema"]["type"] == "array"


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": float("nan")},
        {"stop": "\ud800"},
        {"stop": object()},
        {"regex": "a" * 2**25},
        {"stream": True},
    ],
    ids=["nan", "surrogate", "object", "huge", "stream"],
)
def test_what_cannot_be_sent_is_refused_at_once(endpoint, options):
    with Client(endpoint) as client, pytest.raises(BadRequestError):
        client.generate("a", **options)


def reply_to(router, call, text=None, finish="stop", status=None):
    """Answer a received call with one result, whose text is by default its prompt."""
    identity, header, body = call
    result = {"request_id": "r", "index": 0, "token_ids": [5], "finish_reason": finish}
    result |= {"stop_reason": None, "prompt_tokens": 1, "cached_tokens": 0}
    result["text"] = json.loads(body)["prompt"] if text is None else text
    outcome = {"error": {"status": status, "message": "No."}} if status else {"data": [result]}
    router.send_multipart(
        [identity, json.dumps({"id": json.loads(header)["id"], **outcome}).encode()]
    )


@pytest.fixture(params=["blocking", "async"])
def batch(request, endpoint):
    """Run a batch, and append to `into` what it yields, up to `stop` items."""

    def blocking(into, requests, stop=None, **options):
        with Client(endpoint) as client:
            into.extend(itertools.islice(client.batch(requests, **options), stop))

    async def concurrent(into, requests, stop=None, **options):
        async with AsyncClient(endpoint) as client:
            async for outcome in client.batch(requests, **options):
                into.append(outcome)
                if len(into) == stop:
                    break

    if request.param == "blocking":
        return blocking
    return lambda *arguments, **options: asyncio.run(concurrent(*arguments, **options))


def test_a_batch_keeps_its_order_and_its_window(listen, in_thread, batch):
    router, outcomes, shared = listen(), [], {}

    def endless():
        for number in itertools.count():
            assert number - len(outcomes) < 4
            shared["prompt"] = str(number)  # one dict, changed while its requests are open
            yield shared

    done = in_thread(batch, outcomes, endless(), stop=12, window=4)
    for _ in range(3):
        for call in reversed([router.recv_multipart() for _ in range(4)]):
            reply_to(router, call)
    done.result(20)
    assert [result.text for result in outcomes] == [str(number) for number in range(12)]


def test_each_bad_request_of_a_batch_gets_its_error_and_a_full_queue_is_waited_out(
    listen, in_thread, batch
):
    router, outcomes = listen(), []
    unsent = ["a", {}, {1: 2}, {"prompt": "a", "messages": []}, {"prompt": object()}]
    unsent += [{"prompt": "a", "stream": True}, {"prompt": "a", "timeout": "soon"}]

    def requests():
        yield from [*unsent, {"prompt": "refused"}, {"prompt": "late", "messages": None}]
        raise OSError("The input has gone.")

    done = in_thread(batch, outcomes, requests())
    statuses = {"refused": [400], "late": [429, 429, None]}
    while any(statuses.values()):
        call = router.recv_multipart()
        reply_to(router, call, status=statuses[json.loads(call[2])["prompt"]].pop(0))
    assert isinstance(done.exception(20), OSError)
    assert [type(each) for each in outcomes] == [BadRequestError] * (len(unsent) + 1) + [Result]
    assert outcomes[-1].text == "late"


def test_closing_a_batch_cancels_its_open_requests(endpoint, listen, in_thread):
    router = listen()

    def requests():
        for prompt in "abc":
            assert threading.current_thread().name != "stretto"
            yield {"prompt": prompt}

    with Client(endpoint) as client:
        first = in_thread(next, results := client.batch(requests()))
        calls = sorted((router.recv_multipart() for _ in range(3)), key=lambda call: call[2])
        reply_to(router, calls[0])
        assert first.result(20).text == "a"
        results.close()
        cancelled = [json.loads(router.recv_multipart()[1]) for _ in range(2)]
    assert all(json.loads(call[1]) | {"method": "cancel"} in cancelled for call in calls[1:])


def test_a_batch_shows_progress_only_on_a_terminal(batch, capsys, monkeypatch):
    batch([], [{}, {}])
    assert capsys.readouterr() == ("", "")
    screen, terminal = os.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "w") as stderr:
        monkeypatch.setattr(sys, "stderr", stderr)
        batch([], [{}] * 7, progress=False)
        batch([], [{}, {}])
        monkeypatch.undo()
        text = shown.readline().decode()
    assert "2 of 2 done, 2 failed" in text
    assert "of 7" not in text


@pytest.mark.parametrize(
    ("options", "text", "finish", "expected"),
    [
        ({"response_format": Model}, '{"age": 3}', "stop", Model(age=3)),
        ({"structured_outputs": {"json": list[Struct]}}, '[{"age": 3}]', "stop", [Struct(3)]),
        ({"json_schema": int}, "12", "length", CutOffError),
        ({"guided_json": Struct}, '{"age"', "abort", CutOffError),
        ({"response_format": Model}, '{"age": "old"}', "stop", ParseError),
        ({"response_format": Struct}, "", "tool_calls", ParseError),
        ({"json_schema": {"type": "integer"}}, "12", "stop", AttributeError),
    ],
)
def test_parsed(endpoint, listen, in_thread, options, text, finish, expected):
    router = listen()
    with Client(endpoint) as client:
        call = in_thread(client.generate, "a", **options)
        reply_to(router, router.recv_multipart(), text, finish)
        result = call.result(20)
    if isinstance(expected, type):
        with pytest.raises(expected) as raised:
            _ = result.parsed
        assert raised.type is expected
    else:
        assert result.parsed == expected
    assert isinstance(result, Result)
    assert msgspec.to_builtins(result).keys() == set(Result.__struct_fields__)
    assert pickle.loads(pickle.dumps(result)) == result
