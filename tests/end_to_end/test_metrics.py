"""/metrics of a server with two fronts and two replicas, read directly and by Prometheus."""

import itertools
import json
import math
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import yaml
from http_calls import CHAT, COMPLETIONS, HELLO, http, post, refusal, send_only, wait_until
from prometheus_client.parser import text_string_to_metric_families
from servers import serving

from stretto.deploy.cli import execute
from stretto.deploy.monitoring import dashboards

FLAGS = "--served-model-name tiny --device cpu --max-num-seqs 2 --metrics-compat vllm"
FLAGS += " --api-server-count 2 --data-parallel-size 2 --grammar-compilers 1 --log-level warning"
FLAGS += " --speculative-algorithm ngram --speculative-tokens 6 --no-speculative-adaptive"
ENDLESS = {"prompt": [5, 6], "max_tokens": 8000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny_model):
    with serving(tiny_model, *FLAGS.split()) as server:
        yield server


@pytest.fixture
def prometheus(server, tmp_path):
    """With the shipped configuration, but for its target and its pace."""
    if not shutil.which("prometheus"):
        pytest.skip("needs Debian's prometheus package")
    folder = dashboards.FOLDER.parents[1]
    config = yaml.safe_load((folder / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(folder / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [server.url.split("//")[1]]}]
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    command = ["prometheus", "--web.listen-address=127.0.0.1:0", "--config.file=prometheus.yml"]
    command.append("--storage.tsdb.path=data")
    log = tmp_path / "log"
    with log.open("w") as file, subprocess.Popen(command, cwd=tmp_path, stderr=file) as process:
        try:
            wait_until(lambda: "ready to receive" in log.read_text())
            address = re.search(r'"Listening on".* address=(\S+)', log.read_text())[1]
            yield f"http://{address}/api/v1"
        finally:
            process.kill()


class Scrape:
    def __init__(self, server):
        # A new connection each time, so that either front may answer.
        text = http.get(server.url + "/metrics", headers={"Connection": "close"}).text
        self.samples = [
            s for family in text_string_to_metric_families(text) for s in family.samples
        ]

    def __call__(self, name, **labels):
        name = name if ":" in name else f"stretto_{name}"
        found = [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]
        assert found, name
        return sum(sample.value for sample in found)


def gains(server):
    """Returns a function that scrapes again, and gives what each metric has gained."""
    before = Scrape(server)

    def since():
        after = Scrape(server)
        return lambda name, **labels: after(name, **labels) - before(name, **labels)

    return since


def idle(server):
    now = Scrape(server)
    return now("requests_running") == now("requests_waiting") == now("kv_cache_usage_ratio") == 0


def test_counters_equal_what_clients_were_told(server):
    def ask(number):
        body = {"messages": HELLO, "max_tokens": 3 + number, "ignore_eos": True, "n": 2}
        with httpx.Client(timeout=60, trust_env=False) as own:
            return own.post(server.url + CHAT, json=body).json()["usage"]

    since = gains(server)
    with ThreadPoolExecutor(6) as pool:
        usages = list(pool.map(ask, range(6)))
    refusal(server.url, COMPLETIONS, prompt="a", top_p=2)
    refusal(server.url, COMPLETIONS, 404, prompt="a", model="another")
    for gained in (since(), since(), since()):
        for prefix in ("", "vllm:"):
            assert gained(prefix + "prompt_tokens_total") == sum(u["prompt_tokens"] for u in usages)
            assert gained(prefix + "generation_tokens_total") == 2 * sum(range(3, 9))
        assert gained("requests_total") == gained("requests_total", finish_reason="length") == 12
        for name in ("queue_wait", "time_to_first_token", "request"):
            assert gained(f"{name}_seconds_count") == 12
        assert gained("refusals_total", status="400") == gained("refusals_total", status="404") == 1
    wait_until(lambda: idle(server))


def test_drafts_are_counted_and_top_shows_them(server, capsys):
    since = gains(server)
    # Bound to one token, it accepts every draft: after the first token, three runs of 6 + 1.
    post(server.url, COMPLETIONS, prompt=[500] * 9, allowed_token_ids=[500], max_tokens=22)
    gained = since()
    for name, count in [("drafts", 3), ("draft_tokens", 18), ("accepted_draft_tokens", 18)]:
        vllm_name = "vllm:spec_decode_num_" + name.replace("accepted_draft", "accepted")
        assert gained(f"{name}_total") == gained(f"{vllm_name}_total") == count

    since = gains(server)
    coin = {"allowed_token_ids": [500, 501], "temperature": 2, "seed": 1, "max_tokens": 60}
    post(server.url, COMPLETIONS, prompt=[500, 501] * 4, **coin)
    gained = since()
    assert 0 < gained("accepted_draft_tokens_total") < gained("draft_tokens_total")
    assert gained("generation_tokens_total") == 60

    assert execute(["top", server.url, "--once", "--interval", "0.1"]) == 0
    traffic = capsys.readouterr().out.partition("drafts kept")[2].partition("Latency")[0]
    shown, now = dict(re.findall(r"replica (\d) .* (\S+) *\n", traffic)), Scrape(server)
    for replica in "01":
        kept, drafted = (now(f"{x}draft_tokens_total", replica=replica) for x in ("accepted_", ""))
        assert shown[replica] == (f"{kept / drafted:.0%}*" if drafted else "-")


def test_compiles_are_counted_once_and_by_outcome(server):
    since = gains(server)
    for _ in range(2):
        post(server.url, COMPLETIONS, prompt="a", regex="yes|no")
    refusal(server.url, COMPLETIONS, prompt="a", regex="[a-")
    gained = since()
    ready = gained("grammar_compiles_total", outcome="ready")  # on one replica, or on both
    assert ready == gained("grammar_compile_seconds_count", kind="regex") >= 1
    assert ready + gained("grammar_cache_hits_total") == 2
    assert gained("grammar_requests_total") == 3
    assert gained("grammar_compiles_total", outcome="invalid") == 1
    assert Scrape(server)("requests_waiting_grammar") == 0


def test_gauges_follow_the_queues_and_top_shows_them(server, capsys):
    since = gains(server)
    with send_only(server.url, COMPLETIONS, **ENDLESS | {"prompt": [[n] for n in range(5, 11)]}):
        wait_until(lambda: Scrape(server)("requests_waiting") >= 2)
        busy = Scrape(server)
        assert busy("requests_running") + busy("requests_waiting") == 6
        assert busy("vllm:num_requests_waiting") == busy("requests_waiting")
        assert 0 < busy("kv_cache_usage_ratio") < 1
        assert execute(["top", server.url, "--once", "--interval", "0.2"]) == 0
    rows = re.findall(r"replica \d +up +(\d) +(\d) +0", capsys.readouterr().out)
    assert (len(rows), sum(map(int, itertools.chain(*rows)))) == (2, 6)
    wait_until(lambda: idle(server))
    assert since()("requests_total", finish_reason="abort") == 6


def queries():
    for path in dashboards.FOLDER.glob("*.json"):
        for panel in json.loads(path.read_text())["panels"]:
            for target in panel.get("targets", ()):
                query = target["expr"].replace("$__rate_interval", "1m")
                yield query.replace("$model", "tiny").replace("$instance", ".*")


def test_every_panel_has_data_and_every_rule_evaluates(server, prometheus):
    def has_data(query):
        answer = http.get(prometheus + "/query", params={"query": query}).json()
        assert answer["status"] == "success", answer
        values = [float(one["value"][1]) for one in answer["data"]["result"]]
        # This server does none of these, so their histograms have series but no percentiles.
        if re.search("image_processing|pause_seconds|weight_update_seconds", query):
            return bool(values)
        return any(map(math.isfinite, values))

    empty = set(queries())
    assert len(empty) > 40
    for number in range(300):
        post(server.url, COMPLETIONS, prompt="a b " * 20, regex=f"{number}( a b){{4}}")
        if has_data("sum(rate(stretto_requests_total[1m])) > 0"):
            empty = {query for query in empty if not has_data(query)}
            if not empty or has_data("count_over_time(up[1m]) > 8"):
                break
    assert not empty
    (group,) = http.get(prometheus + "/rules").json()["data"]["groups"]
    assert {(rule["health"], rule["state"]) for rule in group["rules"]} == {("ok", "inactive")}


def test_a_restart_is_counted_and_resets_nothing(server):
    post(server.url, COMPLETIONS, prompt="a", max_tokens=2)
    since = gains(server)
    server.processes("worker")[0].kill()
    wait_until(lambda: Scrape(server)("replica_up") == 1)
    wait_until(lambda: Scrape(server)("replica_up") == 2)
    gained = since()
    assert gained("replica_restarts_total") == 1
    assert gained("generation_tokens_total") == gained("time_to_first_token_seconds_count") == 0
