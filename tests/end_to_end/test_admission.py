"""Grammars that stall or crash, on real servers, with another request's stream beside them."""

import contextlib
import json
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from http_calls import COMPLETIONS, http, load, refusal, send_only, wait_until
from servers import Server, all_gone

from stretto.deploy import launch

COMPILE = "/grammar/compile"
NAME = "n" * 20_000
HARD = {
    "counted pattern": {"json_schema": {"type": "string", "pattern": "^.{1,120}$"}},
    "long name": {"json_schema": {"type": "object", "properties": {NAME: {}}, "required": [NAME]}},
    "nested counts": {"regex": "((.{1,30}){1,30}){1,30}"},
    "large multiple": {"json_schema": {"type": "integer", "multipleOf": 1000003}},
    "huge count": {"regex": "(((a{100}){100}){100}){100}"},
}


def start(model, backend, **settings):
    options = {"grammar_compile_timeout": 2, "grammar_compilers": 1, "device": "cpu"}
    return launch(model, grammar_backend=backend, **options | settings)


@pytest.fixture(scope="module")
def llguidance(tiny_model):
    with start(tiny_model, "llguidance", kv_cache_tokens=256, max_model_len=128) as client:
        yield client


@pytest.fixture(scope="module")
def xgrammar(tiny_model):
    with start(tiny_model, "xgrammar", grammar_compile_timeout=4) as client:
        yield client


def pids(client, compilers):
    processes = client.server_info()["processes"]
    return {p["pid"] for p in processes if (p["role"] == "compiler") == compilers}


@contextlib.contextmanager
def bystander(client):
    """Constrained streams run all the while, and only compilers may be replaced."""
    before, done = pids(client, compilers=False), threading.Event()

    def text():
        deltas = client.stream("a", regex=r"\d{40}", temperature=0, max_tokens=50)
        return "".join(delta.text for delta in deltas)

    def go_on():
        while not done.is_set():
            assert text() == expected

    assert re.fullmatch(r"\d{40}", expected := text())
    with ThreadPoolExecutor(1) as threads:
        streams = threads.submit(go_on)
        try:
            yield
        finally:
            done.set()
    streams.result()
    assert pids(client, compilers=False) == before


@pytest.mark.parametrize("server", ["tiny_server", "llguidance", "xgrammar"])
def test_inputs_that_stall_or_crash_an_engine_get_an_answer(request, server):
    client = request.getfixturevalue(server)
    url, statuses = client.server_info()["url"], {}

    def engine_for(regex):
        return http.post(url + COMPILE, json={"regex": regex}).json().get("engine")

    with bystander(client):
        for name, fields in HARD.items():
            response = http.post(url + COMPLETIONS, json={"prompt": "a", "max_tokens": 8, **fields})
            statuses[name] = response.status_code
            wait_until(lambda: engine_for(f"after {len(statuses)}"))  # a compiler is back
    assert set(statuses.values()) <= {200, 400}, statuses
    if server == "tiny_server":
        assert statuses["counted pattern"] == 200
    else:
        assert engine_for("a|b") == server


def the_compiler(client):
    wait_until(lambda: any(map(psutil.pid_exists, pids(client, compilers=True))))
    return psutil.Process(*pids(client, compilers=True))


def test_a_frozen_compiler_is_replaced_and_no_grammar_is_blamed(llguidance):
    server = Server(None, llguidance.server_info()["url"])
    before = server.recoveries()
    with bystander(llguidance):
        (frozen := the_compiler(llguidance)).suspend()
        assert server.stream(prompt="a", regex="thawed")["text"] == "thawed"
    assert all_gone([frozen])
    wait_until(lambda: (server.recoveries() - before)["compile_retry"] == 1)
    assert (server.recoveries() - before)["compiler_restart"] == 1


def test_a_grammar_is_blamed_for_its_cpu_time_and_for_crashes_from_within(xgrammar):
    def slow(count):
        """XGrammar takes milliseconds over each position, so many times the timeout in all."""
        return {"regex": "[ a-t]" * count}

    url, compiler = xgrammar.server_info()["url"], the_compiler(xgrammar)
    assert "did not compile within 4 s" in refusal(url, COMPILE, **slow(20_000))["message"]
    with ThreadPoolExecutor(1) as threads:
        reply = threads.submit(refusal, url, COMPLETIONS, prompt="a", **slow(20_001))
        for _ in range(2):
            wait_until(lambda old=compiler: all_gone([old]))
            compiler = the_compiler(xgrammar)
            wait_until(lambda: load(url)["waiting_grammar"])
            compiler.send_signal(signal.SIGSEGV)
        assert "crashes its compiler" in reply.result()["message"]


def test_a_waiter_that_leaves_does_not_cancel_the_compile(llguidance):
    url = llguidance.server_info()["url"]
    schema = {"enum": [f"word {i}" for i in range(3000)]}
    (compiler := the_compiler(llguidance)).suspend()
    with send_only(url, COMPLETIONS, prompt="a", json_schema=schema):
        wait_until(lambda: load(url)["waiting_grammar"] == 1)
        assert load(url)["pages_in_use"] == 0
    wait_until(lambda: load(url)["waiting_grammar"] == 0)
    with contextlib.suppress(psutil.NoSuchProcess):  # on a busy machine, it has been replaced
        compiler.resume()
    assert "missing ]" in refusal(url, COMPLETIONS, prompt="a", regex="[a-")["message"]
    assert json.loads(llguidance.generate("a", json_schema=schema).text) in schema["enum"]


def test_a_preempted_request_keeps_its_place_in_the_grammar(llguidance):
    pattern = r"\d{30}-[ab]{5}-\d{60}"
    options = {"regex": pattern, "max_tokens": 110, "seed": 4, "temperature": 1}
    prompts = [f"Prompt {i}" for i in range(6)]
    before = llguidance.server_info()["load"]["preemptions"]
    crowd = llguidance.generate(prompts, **options)
    assert llguidance.server_info()["load"]["preemptions"] > before
    assert all(re.fullmatch(pattern, result.text) for result in crowd)
    assert crowd[-1].token_ids == llguidance.generate(prompts[-1], **options).token_ids
