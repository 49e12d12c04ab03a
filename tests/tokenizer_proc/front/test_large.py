"""Large bodies and replies: they are served like small ones, and hold up nobody else."""

import json
import threading

import psutil
import pytest
from http_calls import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    HELLO,
    http,
    parse_events,
    refusal,
    send_only,
    wait_until,
)
from largest import make

from stretto.client import Client
from stretto.protocol.errors import RequestError
from stretto.protocol.mailbox import encode
from stretto.protocol.sequences import Delta, Deltas, Drop, Finish, Submit
from stretto.protocol.sharing import with_repeats
from stretto.tokenizer_proc.front import offload
from stretto.tokenizer_proc.front.engine import generation
from stretto.tokenizer_proc.front.prepare import prompts, templates
from stretto.tokenizer_proc.front.transport import json_reply

LENGTH = Finish("length")
PADDING = {"user": "x" * offload.THREAD_BYTES}
# Quadratic in the number of messages, and with no output until the end.
QUADRATIC = (
    "{% for a in messages %}{% for b in messages if b.role == 'x' %}{% endfor %}{% endfor %}a"
)


def helpers():
    children = psutil.Process().children()
    alive = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in alive if "front.helper" in " ".join(child.cmdline())]


def without_ids(sequences):
    return [encode(each).split(b"request_id")[1].split(b"front")[1] for each in sequences]


def test_a_helper_reads_a_body_as_the_front_does(front):
    shared = {"n": 2, "stop": ["é"], "logit_bias": {"5": 1}, "bad_words": ["ice"], "regex": "a+"}
    for path, body in [
        (COMPLETIONS, {"prompt": ["a", [5, 6]], "seed": 1, "logprobs": 2, **shared}),
        (CHAT, {"messages": HELLO, "seed": 1, **shared}),
        (GENERATE, {"text": ["a", "b"], "sampling_params": {"sampling_seed": 1, **shared}}),
        ("/v1/responses", {"input": "a", "seed": 1}),
    ]:
        small, large = (front.submitted(path, **body, **more) for more in ({}, PADDING))
        assert without_ids(small) == without_ids(large)
    assert len(helpers()) == 1

    response = http.post(front.url + COMPLETIONS, json={"rid": "mine", "prompt": [], **PADDING})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "prompt")
    assert (response.headers["X-Request-Id"], response.headers["X-Stretto-Ignored"]) == (
        "mine",
        "user",
    )
    with Client(front.endpoint) as client, pytest.raises(ValueError, match="context length"):
        client.generate("a " * offload.THREAD_BYTES)


def test_a_helper_that_died_is_replaced(front, caplog):
    def tokens():
        return http.post(front.url + "/tokenize", json={"prompt": "a", **PADDING}).json()["tokens"]

    before = tokens()
    (helper,) = helpers()
    helper.kill()
    assert tokens() == before == [81]
    assert "helper died" in caplog.text


def test_a_bug_in_a_reader_is_a_recovery_whose_line_quotes_no_prompt(front, monkeypatch, caplog):
    monkeypatch.setattr(prompts.PromptEncoder, "encode", lambda _, text, *more: int(text))
    assert "ValueError" in refusal(front.url, COMPLETIONS, 500, prompt="Snowdrift")["message"]
    (record,) = [record for record in caplog.records if record.levelname == "ERROR"]
    assert record.fields["recovery"] == "internal_error" and "Snowdrift" not in str(vars(record))


def test_a_client_that_leaves_frees_its_thread_or_helper(start_front, monkeypatch):
    monkeypatch.setattr(templates, "MAX_RENDER_SECONDS", 1000)
    front, rendering = start_front(chat_template=QUADRATIC), set()
    check = templates.check_cancelled
    monkeypatch.setattr(
        templates, "check_cancelled", lambda: rendering.add(threading.get_ident()) or check()
    )
    clients = [send_only(front.url, CHAT, messages=HELLO * 25_000) for _ in range(offload.WORKERS)]
    wait_until(lambda: len(rendering) == offload.WORKERS)
    for client in clients:
        client.close()
    assert front.submitted(COMPLETIONS, prompt="a", user="x" * offload.INLINE_BYTES)

    others = helpers()
    with send_only(front.url, CHAT, messages=HELLO * 65_000):
        wait_until(lambda: len(helpers()) > len(others))
    wait_until(lambda: helpers() == others)


def test_a_template_gets_only_so_much_time(monkeypatch, tmp_path):
    monkeypatch.setattr(templates, "MAX_RENDER_SECONDS", 0.05)
    template = templates.ChatTemplate(str(tmp_path), QUADRATIC)
    with pytest.raises(RequestError, match=r"^The chat template takes more than 0.05 s"):
        template.render(HELLO * 25_000, None, {})
    assert template.render(HELLO, None, {}) == "a"


def test_many_tool_messages_are_refused_for_their_length(front):
    message = {"role": "tool", "tool_call_id": "1", "content": "snow " * 80}
    assert "context length" in refusal(front.url, CHAT, messages=[message] * 20_000)["message"]


@pytest.mark.parametrize("unit", [" ", "snow "])
def test_a_huge_text_is_refused_with_little_of_it_tokenized(encoder, monkeypatch, unit):
    tokenized, real = [], encoder.encode
    monkeypatch.setattr(encoder, "encode", lambda *a: tokenized.append(len(a[0])) or real(*a))
    with pytest.raises(RequestError, match=f"more than {prompts.MAX_TEXT_CHARS} characters"):
        encoder.encode_up_to(2**20, unit * (30_000_000 // len(unit)), "prompt", True)
    assert not tokenized
    with pytest.raises(RequestError, match="context length"):
        encoder.prompt_ids(unit * 3_000_000, "prompt", 2048)
    assert sum(tokenized) <= 2**18


@pytest.mark.parametrize(
    "kind", ["logit_bias", "allowed_token_ids", "schema", "echoed_choices", "stops_and_bad_words"]
)
def test_choices_share_one_copy_of_their_prompt_and_options(front, kind):
    request = make(kind, context=8192, vocab=49152, scale=0.1)
    response = front.call(http.post, front.url + request.path, content=request.body)
    submit = front.expect(Submit)
    first, *others = sequences = with_repeats(submit.sequences)
    assert len(others) >= 5 and len(encode(submit)) < len(encode(first)) + 400 * len(others)
    assert all(abs(len(encode(other)) - len(encode(first))) < 20 for other in others)
    front.send(Deltas([Delta(each.id, finish=LENGTH) for each in sequences]))
    assert response.result(20).status_code == 200


def test_a_long_submission_comes_in_parts_that_keep_each_search_whole(front):
    body = {"prompt": ["a"] * 40, "n": 30, "use_beam_search": True}
    response = front.call(http.post, front.url + COMPLETIONS, json=body)
    parts = [front.expect(Submit) for _ in range(3)]
    sizes = [(len(part.sequences), part.continued) for part in parts]
    assert sizes == [(540, False), (540, True), (120, True)]
    front.send(Deltas([Delta(s.id, [5], finish=LENGTH) for part in parts for s in part.sequences]))
    assert [choice["index"] for choice in response.result(20).json()["choices"]] == [*range(1200)]


def test_many_choices_are_dropped_in_parts_and_the_running_ones_last(front):
    with send_only(front.url, COMPLETIONS, prompt=["a"] * 3, n=300):
        parts = [[each.id for each in front.expect(Submit).sequences] for _ in range(2)]
    assert [front.expect(Drop).sequence_ids for _ in parts] == parts[::-1]


def test_a_prompt_may_have_only_so_many_logprobs(start_front):
    front = start_front(max_model_len=32768)
    options = {"prompt_logprobs": 64, "logprob_token_ids": list(range(256))}
    assert (
        refusal(front.url, COMPLETIONS, prompt=[5] * 32000, **options)["param"] == "prompt_logprobs"
    )
    assert front.submitted(COMPLETIONS, prompt=[5] * (1 + 2**22 // 321), **options)
    late = {"return_logprob": True, "logprob_start_len": 31000, "token_ids_logprob": [*range(256)]}
    assert front.submitted(GENERATE, input_ids=[5] * 32000, **late)


def logprob_parts(sequence, values, **fields):
    columns = ("prompt_logprobs", "input_token_logprobs")
    parts = [json.dumps(value).encode() for value in values]
    return Delta(sequence.id, logprobs={name: list(parts) for name in columns}, **fields)


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_in_blocks_is_the_same_json(front, monkeypatch, stream):
    monkeypatch.setattr(json_reply, "BLOCK_BYTES", 16)
    values = [[-0.5 * i, i, 'a\0"%b'] for i in range(30)]
    options = {"n": 3, "prompt_logprobs": 0, "return_token_ids": True, "stream": stream}

    def answer(sequences):
        front.send(Deltas([logprob_parts(each, values[:20], ahead=True) for each in sequences]))
        last = {"text": "\0%b", "finish": LENGTH}
        front.send(Deltas([logprob_parts(each, values[20:], **last) for each in sequences]))

    response, sequences = front.begin(COMPLETIONS, prompt=[5, 6], **options)
    answer(sequences)
    text = response.result(20).text
    choices = [
        c for e in (parse_events(text) if stream else [json.loads(text)]) for c in e["choices"]
    ]
    seen = [(c["text"], c["prompt_token_ids"], c["prompt_logprobs"]) for c in choices]
    assert seen == [("\0%b", [5, 6], values)] * 3

    with Client(front.endpoint) as client:
        results = front.call(client.generate, [[5], [6]], return_logprob=True, logprob_start_len=0)
        answer(front.expect(Submit).sequences)
        assert [r.input_token_logprobs for r in results.result(20)] == [[*map(tuple, values)]] * 2


def test_logprobs_sent_ahead_count_only_with_their_delta(front):
    response, (sequence,) = front.begin(COMPLETIONS, prompt="a", prompt_logprobs=0)
    front.send(Deltas([logprob_parts(sequence, [1, 2], ahead=True)]))
    front.replace_scheduler()
    (resumed,) = front.expect(Submit).sequences
    assert resumed.resumed is None
    parts = [logprob_parts(resumed, [1, 2], ahead=True), logprob_parts(resumed, [3], finish=LENGTH)]
    front.send(Deltas(parts))
    assert response.result(20).json()["choices"][0]["prompt_logprobs"] == [1, 2, 3]


def test_only_so_much_of_a_reply_may_wait_to_be_sent(front, monkeypatch):
    monkeypatch.setattr(generation, "MAX_HELD_BYTES", 100)
    response, (sequence,) = front.begin(COMPLETIONS, prompt="a")
    front.send(Deltas([Delta(sequence.id, [5], "x" * 60)] * 2))
    assert "More than" in response.result(20).json()["error"]["message"]
    assert front.expect(Drop).sequence_ids == [sequence.id]

    with Client(front.endpoint) as client:  # a stream that is read may have any length
        stream = client.stream("a")
        first = front.call(next, stream)
        (sequence,) = front.expect(Submit).sequences
        for finish in (None, None, LENGTH):
            front.send(Deltas([Delta(sequence.id, [5], "x" * 60, finish=finish)]))
            assert (first.result(20) if first else next(stream)).text == "x" * 60
            first = None
