"""What clients get when the engine answers, fails or stops, and what happens when they leave."""

import json
import time

import openai
import pytest
import zmq
from http_calls import CHAT, COMPLETIONS, HELLO, http, parse_events, send_only
from tiny_models import EOS

from stretto.client import (
    BadRequestError,
    Client,
    RequestTimeoutError,
    ServerError,
    ServerUnavailableError,
)
from stretto.protocol.errors import Failure
from stretto.protocol.grammars import CheckGrammar, GrammarChecked, ValidateText
from stretto.protocol.options import Constraint
from stretto.protocol.sequences import (
    Answer,
    Delta,
    Deltas,
    Drop,
    Finish,
    FlushCaches,
    Segment,
    Submit,
)
from stretto.tokenizer_proc.front import process
from stretto.tokenizer_proc.front.transport import http_server, zmq_server

STOP = Finish("stop", EOS)
TOOLS = [{"type": "function", "function": {"name": name}} for name in "fg"]


def failed(sequence, status, message):
    return Delta(sequence.id, finish=Finish("error", failure=Failure(status, message)))


def open_stream(front, **body):
    """Open a stream and send its first token. Return its sequence and its response."""
    request = http.build_request("POST", front.url + COMPLETIONS, json=body | {"stream": True})
    response = front.call(http.send, request, stream=True)
    (sequence,) = front.expect(Submit).sequences
    front.send(Deltas([Delta(sequence.id, [5], "first")]))
    return sequence, response.result(20)


def test_waiting_deltas_become_one_event(front):
    response, (sequence,) = front.begin(COMPLETIONS, prompt="a", stream=True, logprobs=0)
    deltas = [Delta(sequence.id, [i], str(i), logprobs={"tokens": [b'"%d"' % i]}) for i in range(3)]
    front.send(Deltas([*deltas, Delta(sequence.id, finish=Finish("stop", "3"))]))
    (event,) = parse_events(response.result(20).text)
    (choice,) = event["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("012", ["0", "1", "2"])
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", "3")


def test_an_inbox_that_is_read_in_turns_loses_nothing(front, monkeypatch):
    monkeypatch.setattr(process, "READ_SECONDS", 0)
    response, (sequence,) = front.begin(COMPLETIONS, prompt="a", stream=True)
    for i in range(500):
        front.send(Deltas([Delta(sequence.id, [i], f"{i} ", finish=STOP if i == 499 else None)]))
    text = "".join(event["choices"][0]["text"] for event in parse_events(response.result(20).text))
    assert text.split() == list(map(str, range(500)))


def test_a_failure_before_the_first_token_is_an_http_error_and_drops_the_other_choices(front):
    response, (first, second) = front.begin(COMPLETIONS, prompt="a", stream=True, n=2)
    front.send(Deltas([failed(first, 400, "Bad grammar.")]))
    assert response.result(20).status_code == 400
    assert response.result().json()["error"]["message"] == "Bad grammar."
    assert front.expect(Drop).sequence_ids == [second.id]


def test_a_later_failure_is_an_event_after_all_that_came_before(front):
    sequence, response = open_stream(front, prompt="a")
    front.send(Deltas([Delta(sequence.id, [6], " second"), failed(sequence, 500, "NaN.")]))
    *texts, last = parse_events(response.read().decode())
    assert [event["choices"][0]["text"] for event in texts] == ["first", " second"]
    assert last["error"]["message"] == "NaN."


@pytest.mark.parametrize("failure", [None, Failure(400, "Not unique.")])
def test_a_lenient_constraint_ends_only_once_its_text_is_validated(front, failure):
    sequence, response = open_stream(front, prompt="a", json_schema={}, unenforceable="validate")
    front.send(Deltas([Delta(sequence.id, [6, EOS], " last", finish=STOP)]))
    question = front.expect(ValidateText)
    assert (question.text, question.constraint) == ("first last", sequence.constraint)
    front.send(Answer(call_id=question.call_id, failure=failure))
    _, last = parse_events(response.read().decode())
    if failure:
        assert last["error"]["message"] == failure.message
    else:
        assert last["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(("finish", "reason"), [(STOP, "tool_calls"), (Finish("length"), "length")])
def test_tool_calls_and_thinking_as_the_openai_package_reads_them(front, streamed, finish, reason):
    chat = openai.OpenAI(base_url=front.url + "/v1", api_key="none").chat.completions
    options = {"model": "m", "messages": HELLO, "tools": TOOLS}

    def read_stream():
        with chat.stream(**options) as stream:
            return stream.until_done().current_completion_snapshot

    reply = front.call(read_stream) if streamed else front.call(chat.create, **options)
    (sequence,) = front.expect(Submit).sequences
    for fields in (
        {"segments": [Segment("reasoning", "Hm.")]},
        {"segments": [Segment("tool_call", '{"a":', 0, "f")]},
        {"segments": [Segment("tool_call", "1}"), Segment("tool_call", "{}", 1, "g")]},
        {"finish": finish},
    ):
        front.send(Deltas([Delta(sequence.id, [5], **fields)]))
        assert front.sent_nothing()
    (choice,) = reply.result(20).choices
    calls = choice.message.tool_calls
    assert [(c.function.name, c.function.arguments) for c in calls] == [
        ("f", '{"a":1}'),
        ("g", "{}"),
    ]
    assert len({call.id for call in calls}) == 2
    assert choice.message.reasoning == choice.message.reasoning_content == "Hm."
    assert (choice.finish_reason, choice.message.content or None) == (reason, None)


def test_grammar_routes(front):
    body = {"json_schema": {}, "samples": ["1"], "disable_any_whitespace": True}
    response = front.call(http.post, front.url + "/grammar/compile", json=body)
    question = front.expect(CheckGrammar)
    assert question.constraint == Constraint("json_schema", "{}", compact=True)
    verdict = {"engine": "xgrammar", "cached": False, "compile_seconds": 0.5, "accepted": [True]}
    front.send(GrammarChecked(call_id=question.call_id, **verdict))
    assert response.result(20).json() == verdict

    response = front.call(http.post, front.url + "/grammar/flush")
    question = front.expect(FlushCaches)
    assert (question.grammars, question.prefixes) == (True, False)
    front.send(Answer(call_id=question.call_id, failure=Failure(503, "Busy.")))
    assert response.result(20).status_code == 503


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_frees_its_request(front, stream):
    with send_only(front.url, CHAT, messages=HELLO, stream=stream, n=2):
        sequences = front.expect(Submit).sequences
    assert front.expect(Drop).sequence_ids == [sequence.id for sequence in sequences]


def feed_until_dropped(front):
    (sequence,) = front.expect(Submit).sequences
    for _ in range(300):
        for _ in range(20):
            front.send(Deltas([Delta(sequence.id, [5], "x" * 20_000)]))
            time.sleep(0.001)  # otherwise the deltas would merge into a few replies
        if not front.sent_nothing():
            break
    assert front.expect(Drop).sequence_ids == [sequence.id]


def test_an_http_reader_that_has_stopped_is_dropped(front, monkeypatch):
    monkeypatch.setattr(http_server, "STALL_SECONDS", 0.2)
    with send_only(front.url, COMPLETIONS, prompt="a", stream=True):
        feed_until_dropped(front)


@pytest.fixture
def dealer(front):
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger, dealer.rcvtimeo, dealer.rcvhwm = 0, 20_000, 1
        dealer.connect(front.endpoint)
        yield dealer


def test_a_zmq_reader_that_has_stopped_is_dropped(front, dealer, monkeypatch):
    monkeypatch.setattr(zmq_server, "STALL_SECONDS", 0.2)
    dealer.send_multipart([b'{"id":1,"method":"generate"}', b'{"prompt":"a","stream":true}'])
    feed_until_dropped(front)


def test_a_zmq_client_that_vanishes_frees_its_request(front, dealer):
    dealer.send_multipart([b'{"id":1,"method":"generate"}', b'{"prompt":"a"}'])
    (sequence,) = front.expect(Submit).sequences
    dealer.close()
    assert front.expect(Drop).sequence_ids == [sequence.id]


@pytest.mark.parametrize(
    ("frames", "call_id"),
    [
        ([b""], None),
        ([b"\x80\x04pickle", b"{}"], None),
        ([b'{"id":1,"method":"\xff"}', b"{}"], None),
        ([b'{"id":1,"method":"chat"}', b"{}", b"{}"], None),
        ([b'{"id":1,"x":' + b"[" * 100_000, b"{}"], None),
        ([b'{"id":2,"method":"dance"}', b"{}"], 2),
        ([b'{"id":3,"method":"generate"}', b"[" * 100_000], 3),
        ([b'{"id":4,"method":"abort"}', b"{}"], 4),
    ],
    ids=lambda value: str(value)[:30],
)
def test_malformed_zmq_frames_get_an_error(dealer, frames, call_id):
    dealer.send_multipart(frames)
    while not (reply := json.loads(dealer.recv())):
        pass
    assert (reply.get("id"), reply["error"]["status"] // 100) == (call_id, 4)


def test_the_sdk_drops_what_it_no_longer_wants(front):
    with Client(front.endpoint) as client:
        stream = client.stream("a")
        first = front.call(next, stream)
        (sequence,) = front.expect(Submit).sequences
        front.send(Deltas([Delta(sequence.id, [5], "x")]))
        assert first.result(20).text == "x"
        stream.close()
        assert front.expect(Drop).sequence_ids == [sequence.id]

        with pytest.raises(RequestTimeoutError):  # it is connected by now, so this is sent
            client.generate("a", timeout=1)
        (sequence,) = front.expect(Submit).sequences
        assert front.expect(Drop).sequence_ids == [sequence.id]


@pytest.mark.parametrize(("status", "kind"), [(400, BadRequestError), (500, ServerError)])
def test_the_sdk_raises_typed_errors(front, status, kind):
    with Client(front.endpoint) as client:
        result = front.call(client.generate, "a")
        front.send(Deltas([failed(front.expect(Submit).sequences[0], status, "No.")]))
        error = result.exception(20)
    assert (type(error), error.status, str(error)) == (kind, status, "No.")


def test_shutdown_ends_every_open_request(start_front):
    front = start_front()
    whole, _ = front.begin(COMPLETIONS, prompt="a")
    _, stream = open_stream(front, prompt="a")
    question = front.call(http.post, front.url + "/grammar/compile", json={"regex": "a"})
    front.expect(CheckGrammar)
    with Client(front.endpoint) as client:
        result = front.call(client.generate, "a")
        front.expect(Submit)
        front.stop()
        with pytest.raises(ServerUnavailableError, match="The test is over"):
            result.result(20)
    assert whole.result(20).status_code == question.result(20).status_code == 503
    assert parse_events(stream.read().decode())[-1]["error"]["code"] == 503
