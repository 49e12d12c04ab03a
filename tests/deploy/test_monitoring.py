import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import prometheus_client
import pytest
import yaml
from fake_engine import engine_config
from prometheus_client.parser import text_string_to_metric_families

from stretto.deploy.monitoring import dashboards, exposition
from stretto.deploy.monitoring.exposition import ALIASES, Totals
from stretto.protocol.metrics import METRICS, PREFIX, Meter, Series

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "deploy" / "monitoring"
MANUAL = (ROOT / "docs" / "operations.md").read_text()
RULES = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]

needs_promtool = pytest.mark.skipif(
    not shutil.which("promtool"), reason="needs promtool, from Debian's prometheus package"
)


def settings(peer=None):
    name = 'a "b"\\\né'
    return engine_config(
        served_model_name=name, data_parallel_size=2, metrics_compat=peer, kv_cache_tokens=1600
    )


def samples(text):
    families = text_string_to_metric_families(text.decode())
    return [sample for family in families for sample in family.samples]


def values(totals, name, peer=None, **labels):
    found = samples(totals.render(settings(peer)))
    return [s.value for s in found if s.name == name and labels.items() <= s.labels.items()]


def test_every_series_starts_at_zero_and_traffic_adds_none():
    totals = Totals(settings())
    before = samples(totals.render(settings()))
    assert {sample.value for sample in before} == {0}
    assert {sample.labels["model_name"] for sample in before} == {settings().served_model_name}
    for name, metric in METRICS.items():
        meter = Meter(None if "The replica label is empty" in metric.help else 1)
        record = meter.observe if metric.kind == "histogram" else meter.add
        record(name, 1, *(choices[-1] for choices in metric.labels.values()))
        totals.add(meter.take())
    after = samples(totals.render(settings()))
    assert [sample[:2] for sample in after] == [sample[:2] for sample in before]
    moved = {re.sub("_(bucket|count|sum)$", "", sample.name) for sample in after if sample.value}
    assert moved == {PREFIX + name for name in METRICS}


def test_a_histogram_equals_the_librarys_own():
    name, totals, meter = "request_seconds", Totals(settings()), Meter(0)
    reference = prometheus_client.Histogram("h", "", buckets=METRICS[name].buckets, registry=None)
    drawn = np.random.default_rng(0).lognormal(0, 6, 300)
    for part in (drawn, np.array(METRICS[name].buckets)):
        meter.observe_all(name, part)
        totals.add(meter.take())
        for value in part:
            reference.observe(value)
    for sample in reference.collect()[0].samples:
        if sample.name != "h_created":
            ours = values(totals, PREFIX + name + sample.name[1:], replica="0", **sample.labels)
            assert ours == [pytest.approx(sample.value)]


def test_counters_outlive_a_replica_and_gauges_do_not():
    totals = Totals(settings())
    for amount in (5, 3):
        names = ("requests_running", "prompt_tokens_total")
        totals.add([Series(name, replica, (), amount) for name in names for replica in (0, 1)])
    totals.replica_down(0)
    assert values(totals, "stretto_requests_running") == [0, 3]
    assert values(totals, "stretto_prompt_tokens_total") == [8, 8]


def test_vllms_names_mean_what_they_mean_there():
    totals = Totals(settings("vllm"))
    totals.add([Series("requests_total", 1, (why,), 2) for why in ("stop", "tool_calls", "length")])
    totals.add([Series("requests_waiting", 1, (), 3), Series("requests_waiting_grammar", 1, (), 4)])
    assert values(totals, "vllm:request_success_total", "vllm", finished_reason="stop") == [0, 4]
    assert values(totals, "vllm:num_requests_waiting", "vllm", engine="1") == [7]
    shape = {"block_size": "16", "num_gpu_blocks": "100"}
    assert values(totals, "vllm:cache_config_info", "vllm", **shape) == [1, 1]


def test_sglangs_rates_fall_to_zero_when_idle(monkeypatch):
    totals = Totals(settings("sglang"))
    monkeypatch.setattr(exposition.time, "monotonic", lambda: 100)
    gains = {"generation": 500, "prefix_cache_hit": 30, "prefix_cache_queried": 40}
    totals.add([Series(f"{name}_tokens_total", 0, (), gain) for name, gain in gains.items()])
    assert values(totals, "sglang:gen_throughput", "sglang") == [50, 0]
    assert values(totals, "sglang:cache_hit_rate", "sglang") == [0.75, 0]
    monkeypatch.setattr(exposition.time, "monotonic", lambda: 111)
    assert values(totals, "sglang:gen_throughput", "sglang") == [0, 0]


@pytest.mark.parametrize("name", dashboards.DASHBOARDS)
def test_the_committed_dashboards_are_current(name):
    committed = (dashboards.FOLDER / f"{name}.json").read_text()
    assert committed == dashboards.generate(name), "python -m stretto.deploy.monitoring.dashboards"


def test_every_metric_is_on_a_dashboard():
    boards = "".join(map(dashboards.generate, dashboards.DASHBOARDS))
    assert [name for name in METRICS if PREFIX + name not in boards] == []


def test_every_alert_is_tested_documented_and_reads_real_metrics():
    exposed = {sample.name for sample in samples(Totals(settings()).render(settings()))}
    cases = yaml.safe_load((FOLDER / "alerts_test.yml").read_text())["tests"]
    fired = {t["alertname"] for case in cases for t in case["alert_rule_test"] if "exp_alerts" in t}
    assert {rule["alert"] for rule in RULES} == fired == set(re.findall(r"`(Stretto\w+)`", MANUAL))
    for rule in RULES:
        assert set(re.findall(r"stretto_\w+", rule["expr"])) <= exposed


def test_the_manual_lists_the_metrics_of_the_code():
    rows = []
    for name, metric in METRICS.items():
        labels = "".join(f" `{label}`: {', '.join(of)}." for label, of in metric.labels.items())
        rows.append(f"| `{name}` | {metric.kind} | {metric.help}{labels} |")
    assert re.findall(r"^\| `\w+` \| (?:gauge|counter|histogram) .*", MANUAL, re.MULTILINE) == rows
    names = {alias.name for aliases in ALIASES.values() for alias in aliases}
    assert names <= set(re.findall(r"`(\w+)`", MANUAL))


@needs_promtool
@pytest.mark.parametrize("words", ["check config prometheus.yml", "test rules alerts_test.yml"])
def test_promtool_passes(words):
    subprocess.run(["promtool", *words.split()], cwd=FOLDER, check=True)


@needs_promtool
def test_promtool_finds_the_exposition_well_formed():
    text = Totals(settings()).render(settings())
    subprocess.run(["promtool", "check", "metrics"], input=text, check=True)
