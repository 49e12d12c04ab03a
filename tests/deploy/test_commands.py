import io
import json
import re
import shlex
import subprocess
import sys
import threading
import time
from pathlib import Path

import jsonschema
import pytest
from http_calls import CHAT, post
from rich.console import Console
from stand_in import event, nobody_listening, stand_in

from stretto.deploy.cli import COMMANDS, command_parser, execute, parse
from stretto.deploy.commands.bench import Timing, summary
from stretto.deploy.commands.inputs import printable
from stretto.deploy.commands.remote import Usage, server_url
from stretto.deploy.commands.top import Reading, frame
from stretto.deploy.monitoring.exposition import Totals
from stretto.protocol.metrics import Meter
from stretto.protocol.settings import Settings

MANUAL = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
SCHEMA = {
    "type": "object",
    "properties": {"k": {"type": "boolean"}},
    "required": ["k"],
    "additionalProperties": False,
}


@pytest.fixture
def stretto(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that holds k.json: (status, output, complaints)."""
    monkeypatch.chdir(tmp_path)
    Path("k.json").write_text(json.dumps(SCHEMA, indent=2), "utf-8-sig")

    def run(command, stdin=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(stdin))
        return execute(shlex.split(command)), *capsys.readouterr()

    return run


def said(text, finish=None):
    return event(choices=[{"delta": {"content": text}, "finish_reason": finish}])


def test_the_manual_has_every_flag_and_its_examples_parse():
    serve_flags = set(re.findall(r"--[\w-]+", command_parser("serve")[0].format_help()))
    for name in COMMANDS.keys() - {"serve"}:
        flags = set(re.findall(r"--[\w-]+", command_parser(name)[0].format_help()))
        assert flags - serve_flags <= set(re.findall(r"--[\w-]+", MANUAL)), name
    examples = re.findall(r"^stretto (.*)", MANUAL, re.MULTILINE)
    assert {example.split()[0] for example in examples} >= COMMANDS.keys() - {"serve"}
    for example in examples:
        parse(shlex.split(example, comments=True))


@pytest.mark.parametrize("name", COMMANDS)
def test_a_mistyped_flag_gets_the_right_one_suggested(name, capsys):
    required = {"batch": ["in", "out"], "grammar": ["check", "k.json"]}.get(name, [])
    flags = re.findall(r"^  (?:-h, )?--([\w-]+)", command_parser(name)[0].format_help(), re.M)
    assert len(flags) > 2
    for flag in flags:
        with pytest.raises(SystemExit):
            parse([name, *required, f"--{flag}q"])
        assert capsys.readouterr().err.endswith(f"--{flag}q; did you mean {flag}?\n")


def test_serve_imports_none_of_the_tools():
    program = "import sys, stretto.deploy.cli as cli; cli.parse(['serve']); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", program], text=True).split()
    assert not {"stretto.deploy.commands.remote", "rich.console"} & set(loaded)


@pytest.mark.parametrize(
    "command", ["top", "bench", "chat --url", "grammar check k.json --url", "batch k.json o --url"]
)
def test_an_absent_server_is_named(stretto, command):
    with nobody_listening() as url:
        status, _, complaint = stretto(f"{command} {url}")
    assert status == 2
    assert complaint.endswith(f"stretto: can't connect to {url}: is the server running?\n")


@pytest.mark.parametrize("command", ["top", "bench", "chat --url", "grammar check k.json --url"])
def test_another_kind_of_server_gives_one_line(stretto, command):
    page = b"<html>\n\xff"
    with stand_in(lambda _: (200, page), {"/metrics": page, "/v1/models": page}) as server:
        status, _, complaint = stretto(f"{command} {server.url}")
    assert (status, complaint.count("\n")) == (2, 1)
    assert server.url in complaint


@pytest.mark.parametrize("given", ["h:1", "http://h:1/", "http://h:1/v1/", "h:1/metrics"])
def test_urls_are_taken_as_people_paste_them(given):
    assert server_url(given) == "http://h:1"


def test_the_key_comes_from_the_flag_or_the_environment(stretto, monkeypatch):
    monkeypatch.setenv("STRETTO_API_KEY", "variable")
    with stand_in(lambda _: (200, [said("", "stop")])) as server:
        stretto(f"chat -q hi --url {server.url}")
        stretto(f"chat -q hi --url {server.url} --api-key flag")
    assert server.keys == {"Bearer variable", "Bearer flag"}


def test_escape_sequences_are_shown_and_not_obeyed():
    assert printable("é\x1b[2J\x9b\r\n\t") == "é\\x1b[2J\\x9b\\r\n\t"


def test_chat_remembers_until_it_is_reset(stretto, tiny_url):
    def reply(*texts):
        roles = ["system", "user", "assistant", "user"]
        messages = [{"role": r, "content": t} for r, t in zip(roles, ["S", *texts], strict=False)]
        answer = post(tiny_url, CHAT, messages=messages, temperature=0, max_tokens=6)
        return answer["choices"][0]["message"]["content"]

    command = f"chat --url {tiny_url} --system S --temperature 0 --max-tokens 6"
    status, output, notes = stretto(command, "one\n\ntwo\n/reset\ntwo\n")
    expected = [reply("one"), reply("one", reply("one"), "two"), reply("two")]
    assert expected[1] != expected[2]
    assert (status, output) == (0, "\n".join(expected) + "\n")
    assert notes.count("cut off: length") == 3


def test_chat_follows_a_schema(stretto, tiny_url):
    status, output, _ = stretto(f"chat --url {tiny_url} --schema k.json -q Hello")
    assert status == 0
    jsonschema.validate(json.loads(output), SCHEMA)


def test_grammar_check_tells_ci_what_is_wrong(stretto, tiny_url):
    Path("good.json").write_text('{\r\n\t"k": true\r\n}\r\n', "utf-16")
    Path("digits.regex").write_bytes(b"[0-9]+\r\n")
    Path("broken.regex").write_text("[a-")
    Path("yes.gbnf").write_text('root ::= "yes"\n')
    Path("colours.txt").write_bytes(b"red\r\ngreen\r\n")
    for words, expected, verdicts in [
        ("k.json good.json '{\"k\": false}' --reject '{}'", 0, "ok ok ok ok"),
        ("k.json '{\"k\": false}' --disable-any-whitespace good.json", 1, "ok FAIL ok"),
        ("k.json --reject good.json", 1, "ok FAIL"),
        ("digits.regex 12 '12\n' ''", 1, "ok ok FAIL FAIL"),
        ("yes.gbnf yes --reject ye", 0, "ok ok ok"),
        ("colours.txt red green --kind choice", 0, "ok ok ok"),
        ("broken.regex", 1, "FAIL"),
        ("colours.txt", 2, ""),
        ("missing.json", 2, ""),
    ]:
        status, output, _ = stretto(f"grammar check {words} --url {tiny_url}")
        assert [line.split()[0] for line in output.splitlines()] == verdicts.split(), words
        assert status == expected, words


@pytest.mark.parametrize("load", ["--concurrency 1,3", "--rate 50,100 --route completions"])
def test_bench_counts_what_a_real_server_generated(stretto, tiny_url, load):
    sizes = "--requests 4 --max-tokens 5 --prompt-tokens 20"
    status, output, _ = stretto(f"bench {tiny_url} {load} {sizes} --json")
    runs = json.loads(output)["runs"]
    assert status == 0
    assert [(run["failed"], run["output_tokens"]) for run in runs] == [(0, 20), (0, 20)]
    assert "rate" not in load or runs[0]["prompt_tokens"] == 80


def test_bench_computes_its_figures_from_the_timings():
    steady = Timing(0, 4, [1, 2, 4], Usage(prompt_tokens=10, completion_tokens=7))
    figures = summary([steady, Timing(1, 4, [4]), Timing(1, 10, [2], error="lost")])
    assert (figures["failed"], figures["errors"]) == (1, {"lost": 1})
    assert (figures["requests_per_second"], figures["output_tokens_per_second"]) == (0.2, 0.8)
    assert figures["time_to_first_token_ms"]["p50"] == 2000
    assert figures["inter_token_latency_ms"]["mean"] == 1500
    assert figures["time_per_output_token_ms"]["p99"] == 500


def test_bench_holds_its_concurrency_and_waits_for_a_real_token(stretto):
    together = threading.Barrier(3, timeout=20)

    def stream():
        yield b": a comment\n\n" + event(choices=[{"delta": {"role": "assistant", "content": ""}}])
        if len(server.bodies) > 1:  # the warm-up comes alone
            together.wait()
        time.sleep(0.05)
        yield said("a") + said("b") + said("", "length")

    with stand_in(lambda _: (200, stream())) as server:
        flags = "--concurrency 3 --requests 6 --json --extra-body '{\"ignore_eos\": null}'"
        (run,) = json.loads(stretto(f"bench {server.url} {flags}")[1])["runs"]
    assert (run["failed"], run["output_tokens"], run["replies_without_usage"]) == (0, 12, 6)
    assert run["time_to_first_token_ms"]["p50"] >= 50
    assert not any("ignore_eos" in body for body in server.bodies)


def test_bench_counts_broken_streams_as_failures(stretto):
    whole, error = [said("a", "stop")], event(error={"message": "it died"})
    streams = iter([whole, whole, [said("a")], [said("a"), error, b"data: [DONE]\n\n"]])
    with stand_in(lambda _: (200, next(streams))) as server:
        status, output, complaints = stretto(f"bench {server.url} --concurrency 1 --requests 3")
    assert status == 1
    assert "2/3" in output
    assert "it died" in complaints
    assert "ended before its reply did" in complaints


def test_top_shows_each_replica_over_the_window():
    settings = Settings(served_model_name="[red]m", data_parallel_size=2)
    totals, meter = Totals(settings), Meter(1)
    meter.add("generation_tokens_total", 1000)
    meter.observe("request_seconds", 2)
    meter.observe("time_to_first_token_seconds", 20)
    totals.add(meter.take())
    old = Reading(totals.render(settings).decode(), when=10)
    gains = {"replica_up": 1, "requests_running": 3, "requests_waiting_grammar": 5}
    gains |= {"kv_cache_usage_ratio": 0.25, "generation_tokens_total": 600}
    for name, amount in (
        gains | {"draft_tokens_total": 8, "accepted_draft_tokens_total": 6}
    ).items():
        meter.add(name, amount)
    meter.observe("time_to_first_token_seconds", 0.07)
    totals.add(meter.take())
    console = Console(file=io.StringIO(), width=80)
    console.print(frame("URL", old, Reading(totals.render(settings).decode(), when=14)))
    lines = [" ".join(line.split()) for line in console.file.getvalue().splitlines()]
    assert lines[0] == "[red]m at URL, 0 refused"
    assert "replica 0 DOWN 0 0 0 0% 0 0" in lines
    assert "replica 1 up 3 0 5 25% 0 0" in lines
    assert "replica 1 0 0.0 0.0 150 - - 75%" in lines
    assert "replica 1 - 75/100 - 1750/2485*" in lines


def test_every_command_that_asks_a_server_takes_url():
    own = {"batch": "--served-model-name a in out", "grammar": "check k.json"}
    for name in COMMANDS.keys() - {"serve"}:
        arguments, _ = parse([name, *own.get(name, "").split(), "--url", "localhost:1"])
        assert arguments.url == "http://localhost:1", name
    for name in ("top", "bench"):
        assert parse([name, "localhost:2"])[0].url == "http://localhost:2"
        assert parse([name])[0].url == "http://127.0.0.1:8000"


def test_top_and_doctor_reach_the_server_of_url(stretto, tiny_url):
    status, output, _ = stretto(f"top --once --interval 0.1 --url {tiny_url}")
    assert status == 0 and f"tiny at {tiny_url}" in output
    assert re.search(f"ok +Server +{tiny_url} serves", stretto(f"doctor --url {tiny_url}")[1])
