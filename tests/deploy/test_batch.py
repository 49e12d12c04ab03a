import itertools
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from http_calls import CHAT, COMPLETIONS, HELLO, RESPONSES, post, wait_until
from stand_in import stand_in

from stretto.deploy.cli import execute


def line(name, prompt=None, **fields):
    body = {"prompt": prompt or f"é {name}"}
    request = {"custom_id": name, "method": "POST", "url": COMPLETIONS, "body": body} | fields
    return json.dumps(request, ensure_ascii=False)


def echo(body):
    return 200, {"echo": body["prompt"]}


class Files:
    def __init__(self, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"

    def write(self, *lines):
        self.input.write_text("".join(f"{one}\n" for one in lines))

    def words(self, server, *flags):
        return ["batch", str(self.input), str(self.output), "--url", server.url, *flags]

    def run(self, server, *flags):
        return execute(self.words(server, *flags))

    def records(self):
        assert self.output.read_bytes().endswith(b"\n")
        return [json.loads(one) for one in self.output.read_bytes().splitlines()]

    def echoes(self):
        good = [record for record in self.records() if not record["error"]]
        return sorted((one["custom_id"], one["response"]["body"]["echo"]) for one in good)

    def errors(self):
        return {one["error"]["line"]: one for one in self.records() if one["error"]}


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


@pytest.fixture
def server():
    with stand_in(echo) as server:
        yield server


def test_it_starts_a_server_whose_answers_are_those_of_direct_requests(files, tiny_model, tiny_url):
    chat = {"model": "tiny", "messages": HELLO, "max_tokens": 5, "temperature": 0}
    files.write(line("chat", url=CHAT, body=chat), line("bad", body={"prompt": "a", "top_p": 2}))
    flags = ["--model", str(tiny_model), "--served-model-name", "tiny", "--device", "cpu"]
    flags += ["--api-key", "secret"]
    assert execute(["batch", *flags, str(files.input), str(files.output)]) == 0
    records = {record["custom_id"]: record for record in files.records()}
    assert records["chat"]["response"]["body"]["choices"] == post(tiny_url, CHAT, **chat)["choices"]
    assert records["chat"]["response"]["request_id"]
    assert records["bad"]["response"]["status_code"] == 400
    assert records["bad"]["error"]["line"] == 2
    assert "top_p" in records["bad"]["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_marks_line_endings_and_blank_lines_are_fine(files, server, encoding, newline):
    lines = [line("a"), "", " \t", "{", "\ufeff" + line(7, "x\u2028y\x85z")]
    files.input.write_bytes(newline.join(lines).encode(encoding))
    assert files.run(server) == 0
    assert sorted(body["prompt"] for body in server.bodies) == ["x\u2028y\x85z", "é a"]
    assert {record["custom_id"] for record in files.records()} == {"a", 7, None}
    assert list(files.errors()) == [4]


def test_each_bad_line_gets_a_record_and_harms_no_other(files, server):
    bad = {
        "[1]": (None, "Expected `object`"),
        line("a", "again"): (None, "already on line 1"),
        json.dumps({"url": CHAT, "body": {}}): (None, "custom_id"),
        line("b", url="/reset_prefix_cache"): ("b", "`url` must be one of"),
        line("c", method="GET"): ("c", "method"),
        line("d", body="text"): ("d", "must be an object"),
        line("e", body={"stream": True}): ("e", "stream"),
        line("f", max_tokens=1): ("f", "max_tokens"),
        line("g", "\udce9"): (None, "not UTF-8"),
        '{"body":' + "[" * 100_000: (None, "recursion"),
    }
    text = "\n".join([line("a"), *bad, line("z")])
    files.input.write_bytes(text.encode(errors="surrogateescape"))
    for _ in range(2):
        assert files.run(server) == 0
        assert files.echoes() == [("a", "é a"), ("z", "é z")]
        assert (len(server.bodies), len(files.records())) == (2, 2 + len(bad))
    for number, (custom_id, reason) in enumerate(bad.values(), 2):
        record = files.errors()[number]
        assert (record["custom_id"], record["response"]) == (custom_id, None)
        assert reason in record["error"]["message"]


def test_it_resumes_from_an_output_cut_at_any_byte(files, server):
    files.write(line("a"), "{", line("b"))
    files.run(server)
    whole = files.output.read_bytes()
    ends = [index for index, byte in enumerate(whole) if byte == ord("\n")]
    near_ends = [end + step for end in ends for step in (-1, 0, 1, 2)]
    for size in [*range(0, len(whole), 23), *near_ends]:
        files.output.write_bytes(whole[:size])
        server.bodies.clear()
        assert files.run(server) == 0
        assert sorted(files.output.read_bytes().splitlines()) == sorted(whole.splitlines())
        assert len(server.bodies) == sum(end > size for end in ends[1:])  # the bad line came first


def test_a_killed_run_loses_nothing_and_a_live_one_keeps_others_out(files, server, capsys):
    names = [f"{number:03}" for number in range(60)]
    files.write(*map(line, names))
    released = threading.Event()
    server.answer = lambda body: (body["prompt"] < "é 025" or released.wait()) and echo(body)
    words = files.words(server, "--concurrency", "4")
    with subprocess.Popen([sys.executable, "-m", "stretto.deploy", *words]) as first:
        try:
            wait_until(lambda: len(server.bodies) == 29)
            assert files.run(server) == 2
            assert "another run is writing" in capsys.readouterr().err
        finally:
            first.kill()
            released.set()
    server.bodies.clear()
    assert files.run(server) == 0
    assert files.echoes() == [(name, f"é {name}") for name in names]
    assert len(server.bodies) == 35


def test_lines_may_be_moved_added_and_mended_between_runs(files, server):
    files.write(line("a"), line("b")[:-1], line("c"))
    files.run(server)
    respaced = json.dumps(json.loads(line("a")), separators=(",", ":"), ensure_ascii=False)
    files.write(line("new"), line("c"), line("b"), respaced)
    assert files.run(server) == 0
    assert [name for name, _ in files.echoes()] == ["a", "b", "c", "new"]
    assert (len(files.records()), len(server.bodies)) == (4, 4)
    assert sorted(files.input.parent.iterdir()) == [files.input, files.output]


@pytest.mark.parametrize("lines", [[line("a"), line("b", "changed")], [line("a")]])
def test_an_answer_to_a_request_that_changed_stops_the_run(files, server, capsys, lines):
    files.write(line("a"), line("b"))
    files.run(server)
    before = files.output.read_bytes()
    files.write(*lines)
    assert files.run(server) == 2
    assert "answers 'b', whose request has changed" in capsys.readouterr().err
    assert files.output.read_bytes() == before


@pytest.mark.parametrize("content", ["notes without a newline", line("a"), '{"id":"x"}\n'])
def test_another_kind_of_file_is_never_written_to(files, server, capsys, content):
    files.write(line("a"))
    files.output.write_text(content)
    assert files.run(server) == 2
    assert "line 1 is not a record" in capsys.readouterr().err
    assert files.output.read_text() == content


def test_trouble_that_passes_is_waited_out(files, server):
    troubles = itertools.chain(
        [None, (503, b""), (429, b""), None, (502, b"")], itertools.repeat(0)
    )
    server.answer = lambda body: echo(body) if (trouble := next(troubles)) == 0 else trouble
    files.write(*map(line, "abc"))
    assert files.run(server) == 0
    assert [name for name, _ in files.echoes()] == list("abc")
    assert len(files.records()) == 3


@pytest.mark.parametrize("trouble", [None, (503, b""), (401, b""), (200, b"<html>")])
def test_a_server_that_goes_away_is_not_blamed_on_the_lines(files, server, capsys, trouble):
    server.answer = lambda body: echo(body) if body["prompt"] == "é a" else trouble
    files.write(*map(line, "abc"))
    assert files.run(server, "--retry-for", "0.1", "--concurrency", "1") == 2
    assert "1 of 3 lines done" in capsys.readouterr().err
    server.answer = echo
    assert files.run(server) == 0
    assert len(files.echoes()) == len(files.records()) == 3


def test_failures_stay_recorded_until_asked_to_retry(files, server):
    server.answer = lambda body: echo(body) if body["prompt"] == "é a" else (500, b"<b>\nOops</b>")
    files.write(line("a"), line("b"))
    files.run(server)
    server.answer = echo
    files.run(server)
    assert files.errors()[2]["error"]["message"] == "Line 2: <b> Oops</b>"
    assert files.run(server, "--retry-failed") == 0
    assert (len(files.echoes()), len(files.records()), len(server.bodies)) == (2, 2, 3)


def test_flags_of_serve_are_refused_beside_a_url(files, server, capsys):
    files.write(line("a"))
    assert files.run(server, "--max-model-len", "9") == 2
    assert "--max-model-len is for starting a server" in capsys.readouterr().err


def test_a_file_without_one_good_line_is_a_failure(files, server, capsys):
    files.write(f"[{line('a')}]")
    assert files.run(server) == 1
    assert "Line 1: Expected `object`, got `array`" in capsys.readouterr().err


def needs_tokens(body):
    """Each prompt is the number of tokens that its whole reply has. The context holds 100."""
    limit = body.get("max_completion_tokens") or body["max_tokens"]
    if limit > 100:
        return 400, {"error": {"message": "Too long."}}
    choice = {"finish_reason": "length" if limit < int(body["prompt"]) else "stop"}
    usage = {"completion_tokens": min(limit, int(body["prompt"]))}
    return 200, {"choices": [choice], "usage": usage}


def tokens_by_name(files):
    usages = [(one["custom_id"], one["response"]["body"]["usage"]) for one in files.records()]
    return sorted((name, usage["completion_tokens"]) for name, usage in usages)


def test_cut_off_replies_are_counted_and_only_they_are_redone(files, server, capsys):
    bodies = {
        "a": {"prompt": "3", "max_tokens": 5},
        "b": {"prompt": "9", "max_tokens": 5},
        "c": {"prompt": "99", "max_tokens": 70, "max_completion_tokens": 5},
        "d": {"prompt": "99", "max_tokens": 50},
        "e": {"prompt": "99", "max_tokens": 0},
    }
    files.write(*(line(name, body=body) for name, body in bodies.items()))
    server.answer = needs_tokens
    files.run(server)
    assert "0 failed, 3 cut off" in capsys.readouterr().err
    first = files.output.read_bytes()

    assert files.run(server, "--retry-cut-off", "101") == 0
    assert "3 cut-off replies stay as they were" in capsys.readouterr().err
    assert files.output.read_bytes() == first

    server.bodies.clear()
    for flags in (["--retry-cut-off", "20"], ["--retry-cut-off", "20"], []):
        assert files.run(server, *flags) == 0
        assert "0 failed, 2 cut off" in capsys.readouterr().err
        assert tokens_by_name(files) == [("a", 3), ("b", 9), ("c", 20), ("d", 50), ("e", 0)]
        assert len(server.bodies) == 2
    whole = files.output.read_bytes()

    # A killed run leaves the old records, and after them the new ones.
    new = [one for one in whole.splitlines(True) if one not in first]
    files.output.write_bytes(first + b"".join(new))
    assert files.run(server) == 0
    assert (files.output.read_bytes(), len(server.bodies)) == (whole, 2)

    files.output.unlink()
    assert files.run(server, "--retry-cut-off", "20") == 0
    assert sorted(files.output.read_bytes().splitlines()) == sorted(whole.splitlines())


def test_an_output_of_the_first_release_resumes_and_is_redone(files, tiny_url, capsys):
    """The release 52c249a wrote the file, for all of these lines but the last."""
    files.write(
        line("text", body={"prompt": "Snow", "max_tokens": 2, "ignore_eos": True}),
        line("chat", url=CHAT, body={"messages": HELLO, "max_tokens": 2, "ignore_eos": True}),
        line(
            "response",
            url=RESPONSES,
            body={"input": "Hi", "max_output_tokens": 2, "temperature": 0},
        ),
        line("whole", body={"prompt": "Snow", "choice": ["a"]}),
        line("refused", body={"prompt": "Snow", "top_p": 2}),
        "{",
        line("new", body={"prompt": "Rain", "choice": ["b"]}),
    )
    earlier = Path(__file__).with_name("batch_output_52c249a.jsonl").read_bytes()
    files.output.write_bytes(earlier)
    words = ["batch", str(files.input), str(files.output), "--url", tiny_url]
    assert execute(words) == 0
    assert "7 of 7 lines done, 2 failed, 3 cut off (6 from earlier runs)" in capsys.readouterr().err
    assert files.output.read_bytes().startswith(earlier)

    assert execute([*words, "--retry-cut-off", "4"]) == 0
    redone = {r["custom_id"]: r["response"]["body"] for r in files.records() if "max_tokens" in r}
    usages = {name: body["usage"] for name, body in redone.items()}
    assert {n: u.get("output_tokens") or u["completion_tokens"] for n, u in usages.items()} == {
        "text": 4,
        "chat": 4,
        "response": 4,
    }
    assert len(files.records()) == 7
