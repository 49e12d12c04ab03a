"""Processes are killed and frozen under real requests, and clients notice only a pause."""

import asyncio
import contextlib
import os
import random
import re
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import chaos
import httpx
import psutil
import pytest
from http_calls import COMPLETIONS, http, load, post, refusal, send_only, wait_until
from servers import (
    all_gone,
    assert_same_reply,
    await_replacement,
    importing,
    listening_hosts,
    serving,
)

PLAIN = ["--device=cpu", "--grammar-backend=none", "--api-server-count=1"]
LONG = {
    "prompt": "Once upon a time",
    "max_tokens": 150,
    "ignore_eos": True,
    "seed": 7,
    "frequency_penalty": 0.5,
    "logprobs": 1,
    "observers": ["entropy"],
}
POISONED = importing(".", "poisoned")
ENDLESS = {"prompt": "Snow", "max_tokens": 8000, "ignore_eos": True}


class TestWithGrammars:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tiny_model):
        flags = "--device=cpu --api-server-count=2 --grammar-compilers=1 --watchdog-timeout=6"
        with serving(tiny_model, *flags.split()) as server:
            yield server

    def test_an_idle_server_sleeps_and_listens_only_on_loopback(self, server):
        server.stream(prompt="Hi", regex="[a-z]+")
        processes = [psutil.Process(server.popen.pid), *server.processes()]
        assert listening_hosts(processes) == {"127.0.0.1"}
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(2)
        assert sum(sum(process.cpu_times()[:2]) for process in processes) - before < 0.3

    def test_a_stream_outlives_its_worker_and_health_tells(self, server):
        body = LONG | {"regex": "([a-z]{1,6} 🦉 ){200}"}
        calm, (worker,) = server.stream(**body), server.processes("worker")

        def kill():
            worker.kill()
            wait_until(lambda: server.status("/health") == 503)
            assert server.status("/live") == 200

        assert_same_reply(server.stream(kill, **body), calm)
        assert (server.status("/health"), server.restarts()) == (200, 1)
        assert server.metric("resumed_requests_total") == [1]

    def test_a_worker_that_freezes_while_idle_does_not_hold_up_a_grammar(self, server):
        server.processes("worker")[0].suspend()
        assert server.stream(prompt="Say", regex="thawed")["text"] == "thawed"

    def test_a_dead_compiler_loses_no_request(self, server):
        (compiler,) = server.processes("compiler")
        compiler.suspend()
        with ThreadPoolExecutor() as threads:
            reply = threads.submit(server.stream, prompt="Say", regex="compiled")
            wait_until(lambda: load(server.url)["waiting_grammar"])
            compiler.kill()
            assert reply.result()["text"] == "compiled"

    def test_a_dead_front_costs_only_its_own_connections(self, server):
        everyone, victim = server.processes(), server.processes("front")[1]
        with contextlib.ExitStack() as stack:
            connections = {}  # by whether the victim has it
            for _ in range(40):
                connection = send_only(server.url, COMPLETIONS, stream=True, **ENDLESS)
                assert b" 200 " in connection.recv(100)
                clients = {each.raddr for each in victim.net_connections()}
                if (doomed := connection.getsockname() in clients) in connections:
                    connection.close()
                    continue
                connections[doomed] = stack.enter_context(connection)
                if len(connections) == 2:
                    break
            victim.kill()
            with contextlib.suppress(ConnectionResetError):
                while connections[True].recv(1 << 20):
                    pass
            with contextlib.suppress(httpx.TransportError):  # the pool may have one of its own
                server.status("/live")
            await_replacement(server, victim, len(everyone))
            wait_until(lambda: load(server.url)["running"] == 1)
            connections[False].setblocking(False)
            with pytest.raises(BlockingIOError):  # and no end
                while chunk := connections[False].recv(1 << 20):
                    assert b'"error":{' not in chunk
        wait_until(lambda: load(server.url)["pages_in_use"] == 0)

    def test_chaos(self, server):
        faults = ["kill worker", "kill compiler", "kill scheduler", "kill detokenizer"]
        rng = random.Random(0)
        requests = chaos.make_requests(24, rng, scale=0)
        sending = chaos.send_with_faults(server.url, server.popen.pid, requests, faults, rng, 6)
        replies, problems = asyncio.run(sending)
        assert problems + asyncio.run(chaos.check_replies(server.url, requests, replies, 8)) == []


class TestWithoutGrammars:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tiny_model):
        flags = "--watchdog-timeout=5 --observer=poison:Poison --max-num-seqs=4"
        flags += " --max-queued-requests=1"
        with serving(tiny_model, *PLAIN, *flags.split(), env=POISONED) as server:
            yield server

    @pytest.mark.parametrize("role", ["worker", "scheduler", "detokenizer"])
    def test_a_frozen_process_is_replaced(self, server, role):
        calm, (process,) = server.stream(**LONG), server.processes(role)
        assert_same_reply(server.stream(process.suspend, **LONG), calm)
        assert all_gone([process])

    def test_a_full_queue_refuses_until_there_is_room(self, server):
        with send_only(server.url, COMPLETIONS, n=5, **ENDLESS):
            wait_until(lambda: load(server.url)["waiting"] == 1)
            for stream in (False, True):
                response = http.post(server.url + COMPLETIONS, json=LONG | {"stream": stream})
                assert response.status_code == 429
                assert int(response.headers["Retry-After"]) > 0
                assert "--max-queued-requests 1" in response.json()["error"]["message"]
        wait_until(lambda: load(server.url)["running"] == 0)
        post(server.url, COMPLETIONS, prompt="Hi")

    @pytest.mark.parametrize(
        ("fields", "restart"),
        [
            ({"observers": ["poison"]}, "replica_restart"),
            ({"cache_salt": "scheduler"}, "replica_restart"),
            ({"cache_salt": "detokenizer"}, "detokenizer_restart"),
        ],
        ids=["worker", "scheduler", "detokenizer"],
    )
    def test_a_request_that_crashes_a_process_fails_alone(self, server, fields, restart):
        calm, before = server.stream(**LONG), server.recoveries()
        with ThreadPoolExecutor() as threads:
            refused = []

            def poison():
                refused.append(
                    threads.submit(refusal, server.url, COMPLETIONS, 500, prompt="Hi", **fields)
                )

            with send_only(server.url, COMPLETIONS, **ENDLESS):
                assert_same_reply(server.stream(poison, **LONG), calm)
                assert "crashes the engine" in refused[0].result()["message"]
                wait_until(lambda: load(server.url)["running"] == 1)
        gained = server.recoveries() - before
        assert gained.pop("quarantine") >= 2
        assert gained == {restart: 4, "crashing_request": 1}

    def test_a_body_that_crashes_a_front_is_read_apart_the_next_time(self, server):
        before, body = server.recoveries(), {"prompt": "Hi", "cache_salt": "front"}
        with pytest.raises(httpx.TransportError):
            httpx.post(server.url + COMPLETIONS, json=body, timeout=60)
        for _ in range(2):
            assert httpx.post(server.url + COMPLETIONS, json=body, timeout=60).status_code == 500
        wait_until(lambda: (server.recoveries() - before)["crashing_request"] == 2)
        assert (server.recoveries() - before)["front_restart"] == 1


def workers_of(server):
    """Those that are still starting too."""
    with contextlib.suppress(psutil.NoSuchProcess):
        children = psutil.Process(server.popen.pid).children()
        return [child for child in children if child.cmdline()[-1:] == ["worker"]]
    return []


def test_a_restart_that_hangs_is_tried_again(tiny_model):
    with serving(tiny_model, *PLAIN, "--restart-timeout=5", stderr=subprocess.PIPE) as server:
        calm, (first,) = server.stream(**LONG), workers_of(server)

        def freeze_the_replacement():
            first.kill()
            wait_until(lambda: set(workers_of(server)) - {first})
            workers_of(server)[0].suspend()

        assert_same_reply(server.stream(freeze_the_replacement, **LONG), calm)
        server.popen.terminate()
        assert re.search(r"worker.* is not ready after \d+ s", server.popen.stderr.read())


def test_a_replica_that_keeps_dying_ends_the_server(tiny_model):
    with serving(tiny_model, *PLAIN, "--log-level=error", stderr=subprocess.PIPE) as server:
        everyone = server.processes()

        def kill_workers():
            with contextlib.suppress(psutil.NoSuchProcess):
                for worker in workers_of(server):
                    worker.kill()
            return server.popen.poll() is not None

        with send_only(server.url, COMPLETIONS, **ENDLESS) as waiting:
            wait_until(lambda: load(server.url)["running"])
            wait_until(kill_workers)
            assert b" 503 " in waiting.recv(100)
        assert server.popen.returncode == 1
        assert "giving up after 6 failures in a row" in server.popen.stderr.read()
        assert all_gone(everyone)


def test_sigterm_drains_until_the_timeout(tiny_model):
    with serving(tiny_model, *PLAIN, "--shutdown-timeout=6") as server:
        everyone, (worker,) = server.processes(), server.processes("worker")

        def terminate():
            worker.suspend()
            server.popen.terminate()
            wait_until(lambda: server.status("/health") == 503)
            assert "shutting down" in refusal(server.url, COMPLETIONS, 503, prompt="Hi")["message"]
            worker.resume()

        with send_only(server.url, COMPLETIONS, n=16, **ENDLESS, priority=1) as too_long:
            wait_until(lambda: load(server.url)["running"])
            reply = server.stream(terminate, **LONG | {"max_tokens": 10})
            assert len(reply["token_ids"]) == 10
            assert b" 503 " in too_long.recv(100)
        assert server.popen.wait() == 0
        assert all_gone(everyone)


def test_the_key_outlives_a_front_and_nothing_outlives_the_supervisor(tiny_model, tmp_path_factory):
    temporary, key = tmp_path_factory.mktemp("t"), {"Authorization": "Bearer open-sesame"}
    env = os.environ | {"TMPDIR": temporary, "STRETTO_API_KEY": "open-sesame"}
    with serving(tiny_model, *PLAIN, env=env) as server:
        supervisor = psutil.Process(server.popen.pid)
        children = {child.cmdline()[-1]: child for child in supervisor.children()}
        assert not any("open-sesame" in str([c.environ(), c.cmdline()]) for c in children.values())
        children["front"].kill()
        wait_until(lambda: all_gone([children["front"]]))
        assert server.status("/v1/models") == 401  # the connection has waited for the new front
        assert http.get(server.url + "/v1/models", headers=key).status_code == 200

        everyone = supervisor.children(recursive=True)
        assert list(temporary.glob("stretto-*/supervisor"))
        children["worker"].suspend()
        supervisor.kill()
        wait_until(lambda: all_gone(everyone))
    assert not list(temporary.glob("stretto-*"))
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", urlsplit(server.url).port))
