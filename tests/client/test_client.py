"""The SDK against a bare socket."""

import asyncio
import json
import subprocess
import sys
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
