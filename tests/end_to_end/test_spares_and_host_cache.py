"""A server with a second cache tier, whose replica restarts from spare processes."""

import psutil
import pytest
from http_calls import COMPLETIONS, post, wait_until
from servers import all_gone, assert_same_reply, serving

FLAGS = "--device=cpu --api-server-count=1 --grammar-backend=none --spare-processes"
FLAGS += " --kv-cache-tokens=256 --kv-offloading-size=0.05"


def spares_of(server):
    children, serving = psutil.Process(server.popen.pid).children(), server.processes()
    return [each for each in children if each not in serving and each.cmdline()[-1:] == ["spare"]]


@pytest.fixture(scope="module")
def server(tiny_model):
    with serving(tiny_model, *FLAGS.split()) as server:
        yield server
        spares = spares_of(server)
    wait_until(lambda: all_gone(spares))


def test_evicted_prompts_come_back_from_the_host(server):
    def complete(token):
        body = {"prompt": [token] * 200, "max_tokens": 8, "temperature": 0}
        reply = post(server.url, COMPLETIONS, **body)
        return reply["choices"][0]["text"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    first = [complete(token) for token in (11, 12, 13)]
    assert [complete(token) for token in (11, 12, 13)] == [(text, 192) for text, _ in first]
    assert server.metric("host_cache_loaded_pages_total")[0] >= 24
    assert 0 < server.metric("host_cache_usage_ratio")[0] < 1


def test_a_stream_goes_on_in_the_spares_and_new_ones_are_made(server):
    body = {"prompt": "Once", "max_tokens": 200, "ignore_eos": True, "seed": 7, "logprobs": 1}
    calm, spares = server.stream(**body), spares_of(server)
    assert_same_reply(server.stream(server.processes("worker")[0].kill, **body), calm)
    assert {*server.processes("scheduler"), *server.processes("worker")} == {*spares}
    wait_until(lambda: len(spares_of(server)) == 2)
