"""Stored responses: who can get them, how long they stay, and the file that holds them."""

import asyncio
import contextlib
import json
import sqlite3
import time

import openai
import pytest
from http_calls import RESPONSES, http, refusal, wait_until

from stretto.protocol.errors import StartError
from stretto.protocol.sequences import Segment
from stretto.protocol.settings import Settings
from stretto.tokenizer_proc.front import offload, response_store
from stretto.tokenizer_proc.front.response_store import ResponseStore, check_store_file

TOOLS = [{"type": "custom", "name": "note"}]


def create(front, reply="Hello", headers=None, **body):
    def send():
        return http.post(front.url + RESPONSES, json={"input": "Hi"} | body, headers=headers)

    response = front.answer(send, Segment("text", reply))
    assert response.status_code == 200, response.text
    return response.json()


def status(front, response):
    return http.get(f"{front.url}{RESPONSES}/{response['id']}").status_code


def write_version_1(path, version=1, application_id=0x53745273):
    """The stored format, spelled out: a later release must still open this."""
    context = [
        {"type": "message", "role": "user", "content": "Old question"},
        {"type": "custom_tool_call", "call_id": "c", "name": "note", "input": "Old note"},
    ]
    row = time.time(), json.dumps(context).encode(), b'{"id": "resp_old"}'
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute(f"PRAGMA application_id = {application_id}")
        db.execute(f"PRAGMA user_version = {version}")
        db.execute("CREATE TABLE responses (id TEXT PRIMARY KEY, created, context, response)")
        db.execute("INSERT INTO responses VALUES ('resp_old', ?, ?, ?)", row)
    return path


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_is_fetched_continued_and_deleted(front, stream):
    with openai.OpenAI(base_url=front.url + "/v1", api_key="none", max_retries=0) as client:

        def respond(**fields):
            reply = client.responses.create(model="m", store=True, stream=stream, **fields)
            return list(reply)[-1].response if stream else reply

        said = Segment("reasoning", "Hm"), Segment("tool_call", '{"input": "雪"}', 0, "note")
        first = front.answer(lambda: respond(input="Hi", instructions="Old", tools=TOOLS), *said)
        assert client.responses.retrieve(first.id) == first
        call = first.output[1]
        output = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Noted"}
        second = front.answer(
            lambda: respond(input=[output], previous_response_id=first.id), Segment("text", "Done")
        )
        assert second.previous_response_id == first.id
        client.responses.delete(first.id)
        for gone in (client.responses.retrieve, client.responses.delete):
            with pytest.raises(openai.NotFoundError):
                gone(first.id)

    turns = [{"role": "user", "content": "Hi"}, *first.to_dict()["output"], output]
    turns += [*second.to_dict()["output"], {"role": "user", "content": "More"}]
    continued = front.prompt(RESPONSES, input="More", previous_response_id=second.id)
    assert continued == front.prompt(RESPONSES, input=turns) and "Old" not in continued


def test_a_history_that_needs_a_helper_process(front):
    padded = [{"role": "user", "content": "Hi", "id": "x" * offload.THREAD_BYTES}]
    first = create(front, "First reply", input=padded, store=True)
    assert "First reply" in front.prompt(RESPONSES, input="More", previous_response_id=first["id"])


def test_nothing_is_stored_unasked_and_no_id_comes_from_the_caller(front):
    unstored = create(front)
    assert (unstored["store"], status(front, unstored)) == (False, 404)
    error = refusal(front.url, RESPONSES, input="a", previous_response_id=unstored["id"])
    assert "`store: true`" in error["message"]
    first, second = (create(front, headers={"X-Request-Id": "mine"}, store=True) for _ in range(2))
    assert first["id"] != second["id"] and len(first["id"]) == len("resp_") + 48
    assert [status(front, {"id": other}) for other in ("resp_mine", "' OR 1=1 --", "雪")] == [
        404
    ] * 3


def test_the_oldest_responses_make_room(start_front, tmp_path):
    front = start_front(response_store=str(file := tmp_path / "store"), response_store_mib=1)
    responses = []
    for _ in range(6):
        responses.append(create(front, store=True, metadata={"pad": "x" * 300_000}))
        assert file.stat().st_size <= 2**20
    assert [status(front, each) for each in responses] == [404] * 3 + [200] * 3
    huge = [{"role": "user", "content": "Hi", "id": "x" * 2**20}]
    assert "whole store" in refusal(front.url, RESPONSES, input=huge, store=True)["message"]
    assert status(front, responses[-1]) == 200


def test_fronts_that_write_at_once_lose_nothing(tmp_path):
    async def write_and_read():
        stores = [ResponseStore(Settings(), str(tmp_path), lambda *_: None) for _ in range(4)]
        texts = {str(i): b"%d" % i for i in range(40)}
        await asyncio.gather(*(stores[int(k) % 4].put(k, [b"[]"], [v]) for k, v in texts.items()))
        assert {key: await stores[0].response(key) for key in texts} == texts

    asyncio.run(write_and_read())


def test_an_expired_response_leaves_the_file_unasked(start_front, tmp_path, monkeypatch):
    monkeypatch.setattr(response_store, "SWEEP_SECONDS", 0.01)
    front = start_front(response_store=str(file := tmp_path / "store"), response_store_ttl=3600)
    old, new = (create(front, reply, store=True) for reply in ("Old secret", "New"))
    with contextlib.closing(sqlite3.connect(file)) as db, db:
        db.execute("PRAGMA secure_delete = ON")
        db.execute("UPDATE responses SET created = created - 3601 WHERE id = ?", [old["id"]])
    wait_until(lambda: b"Old secret" not in file.read_bytes())
    assert (status(front, old), status(front, new)) == (404, 200)


def test_a_named_file_is_made_private_and_serves_the_next_server(start_front, tmp_path):
    check_store_file(file := write_version_1(tmp_path / "store"))
    assert file.stat().st_mode & 0o777 == 0o600
    front = start_front(response_store=str(file))
    assert http.get(f"{front.url}{RESPONSES}/resp_old").json() == {"id": "resp_old"}
    prompt = front.prompt(RESPONSES, previous_response_id="resp_old")
    assert "Old question" in prompt and "Old note" in prompt


def test_a_file_that_is_no_store_is_refused_and_left_alone(tmp_path):
    (text := tmp_path / "text").write_text("Some notes. " * 100)
    for path, words in [
        (text, "not a database"),
        (write_version_1(tmp_path / "other", application_id=0), "another program"),
        (write_version_1(tmp_path / "newer", version=2), "version 2"),
    ]:
        before = path.read_bytes(), path.stat().st_mode
        with pytest.raises(StartError, match=words):
            check_store_file(path)
        assert (path.read_bytes(), path.stat().st_mode) == before
    with pytest.raises(StartError, match="No such file"):
        check_store_file(tmp_path / "missing" / "store")


def test_a_broken_store_fails_only_those_who_need_it(start_front, tmp_path):
    (file := tmp_path / "store").write_text("Damaged. " * 100)
    front = start_front(response_store=str(file))
    body = {"input": "Hi", "store": True}
    assert front.answer(lambda: http.post(front.url + RESPONSES, json=body)).status_code == 503
    assert create(front)["status"] == "completed"


def test_a_name_that_is_special_to_sqlite_is_a_file_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = ResponseStore(Settings(response_store=":memory:"), "", lambda *_: None)
    asyncio.run(store.put("resp_a", [b"[]"], [b"{}"]))
    assert asyncio.run(store.response("resp_a")) == b"{}"
