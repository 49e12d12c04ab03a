"""Grafana's dashboards. `python -m stretto.deploy.monitoring.dashboards` writes their JSON."""

import itertools
import string
from pathlib import Path
from typing import NamedTuple

from grafana_foundation_sdk.builders import common, dashboard, prometheus, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import DataSourceRef
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DashboardLinkType,
    VariableOption,
    VariableRefresh,
)

from ...protocol.metrics import METRICS, PREFIX

FOLDER = Path(__file__).parent / "grafana" / "dashboards"

_SOURCE = DataSourceRef(type_val="prometheus", uid="${source}")
_REPLICA = "instance, replica"
_EACH_REPLICA = "{{instance}} #{{replica}}"


class Panel(NamedTuple):
    title: str
    unit: str
    queries: dict[str, str]  # by legend
    description: str = ""


def _select(name: str, suffix: str = "") -> str:
    if name not in METRICS:
        raise KeyError(f"the server has no metric {name}")
    return f'{PREFIX}{name}{suffix}{{model_name=~"$model", instance=~"$instance"}}'


def _sum(expression: str, by: str) -> str:
    return f"sum by ({by}) ({expression})" if by else f"sum({expression})"


def level(name: str, by: str = "") -> str:
    return _sum(_select(name), by)


def rate(name: str, by: str = "", suffix: str = "") -> str:
    return _sum(f"rate({_select(name, suffix)}[$__rate_interval])", by)


def percentile(name: str, percent: int, by: str = "") -> str:
    buckets = rate(name, f"le, {by}" if by else "le", "_bucket")
    return f"histogram_quantile({percent / 100}, {buckets})"


def percentiles(title: str, name: str, unit: str = "s") -> Panel:
    queries = {f"p{percent}": percentile(name, percent) for percent in (50, 90, 99)}
    return Panel(title, unit, queries, METRICS[name].help)


def split(title: str, name: str, unit: str, label: str = "") -> Panel:
    """One line for each value of the label, or else for each replica."""
    measure = level if METRICS[name].kind == "gauge" else rate
    legend = f"{{{{{label}}}}}" if label else _EACH_REPLICA
    return Panel(title, unit, {legend: measure(name, label or _REPLICA)}, METRICS[name].help)


def rates(title: str, **names: str) -> Panel:
    return Panel(title, "cps", {legend: rate(name) for legend, name in names.items()})


def ratio(title: str, part: str, whole: str) -> Panel:
    query = f"{rate(part)} / clamp_min({rate(whole)}, 1e-9)"
    return Panel(title, "percentunit", {"share": query}, "0 while there are none.")


_WAITING = Panel(
    "Waiting: for the GPU, or for a grammar?",
    "short",
    {"for the GPU": level("requests_waiting"), "for a grammar": level("requests_waiting_grammar")},
    "Sequences that wait for a row or for KV pages, and those whose grammar is compiling.",
)
_TRAFFIC = {
    "Queues": [
        _WAITING,
        Panel(
            "Time waited, p99",
            "s",
            {
                "for the GPU": percentile("queue_wait_seconds", 99),
                "for a grammar": percentile("grammar_wait_seconds", 99),
            },
        ),
        split("Running", "requests_running", "short"),
    ],
    "Traffic": [
        split("Finished", "requests_total", "reqps", "finish_reason"),
        rates("Tokens", prompt="prompt_tokens_total", output="generation_tokens_total"),
        split("Refused", "refusals_total", "reqps", "status"),
    ],
    "Agents": [
        split("Stored responses", "stored_responses_total", "reqps", "event"),
        rates("Budgets", steered="steered_requests_total", thinking="closed_thinking_total"),
        split("Tokenizer cache hits", "tokenizer_cache_hit_tokens_total", "cps", "instance"),
    ],
    "Embeddings and images": [
        split("Pooled inputs", "pooled_inputs_total", "cps"),
        split("Images", "images_total", "cps", "outcome"),
        percentiles("Decoding an image", "image_processing_seconds"),
        rates("Encoded", images="encoded_images_total", tokens="encoded_image_tokens_total"),
    ],
    "Latency": [
        percentiles("First token", "time_to_first_token_seconds"),
        percentiles("Inter-token", "inter_token_latency_seconds"),
        percentiles("Whole request", "request_seconds"),
    ],
    "KV cache": [
        split("KV cache in use", "kv_cache_usage_ratio", "percentunit"),
        ratio("Prefix hits", "prefix_cache_hit_tokens_total", "prefix_cache_queried_tokens_total"),
        split("Prefix tokens without a window", "prefix_cache_window_missed_tokens_total", "cps"),
        split("Prefix tokens without a state", "prefix_cache_state_missed_tokens_total", "cps"),
        split("Recurrent checkpoints", "state_checkpoints_total", "cps"),
        split("Host cache in use", "host_cache_usage_ratio", "percentunit"),
        split("Pages stored on the host", "host_cache_stored_pages_total", "cps"),
        split("Pages loaded from the host", "host_cache_loaded_pages_total", "cps"),
        split("KV reads saved by shared prefixes", "shared_prefix_tokens_total", "cps"),
        split("Preemptions", "preemptions_total", "cps"),
    ],
    "Steps": [
        percentiles("Step time", "step_seconds"),
        percentiles("Sequences in a step", "batch_size", "short"),
        percentiles("Tokens in a step", "step_tokens", "short"),
        split("Piggybacked prompt tokens", "piggybacked_tokens_total", "cps"),
        split("Sequences with routed experts", "routed_experts_requests_total", "cps"),
    ],
    "Speculative decoding": [
        rates(
            "Drafts and their tokens",
            drafts="drafts_total",
            trees="draft_trees_total",
            drafted="draft_tokens_total",
            accepted="accepted_draft_tokens_total",
        ),
        ratio("Drafted tokens accepted", "accepted_draft_tokens_total", "draft_tokens_total"),
    ],
    "LoRA": [
        rates(
            "Sequences and loads", sequences="adapter_requests_total", loads="adapter_loads_total"
        ),
        split("Waiting for a slot", "requests_waiting_adapter", "short"),
    ],
    "Training": [
        split("Paused", "replica_paused", "short"),
        split("Asleep", "replica_asleep", "short"),
        percentiles("Pausing, sleeping and waking", "pause_seconds"),
        split("Weight updates", "weight_updates_total", "cps", "outcome"),
        percentiles("Loading new weights", "weight_update_seconds"),
        Panel("Received from trainers", "Bps", {"bytes": rate("weight_transfer_bytes_total")}),
        rates("Sampling masks", sequences="sampling_mask_requests_total"),
    ],
    "Replicas": [
        split("Up", "replica_up", "short"),
        Panel(
            "Restarts and resumed requests, since start",
            "short",
            {
                "restarts": level("replica_restarts_total"),
                "resumed": level("resumed_requests_total"),
            },
        ),
        Panel(
            "Recoveries, since start",
            "short",
            {"{{kind}}": level("recoveries_total", "kind")},
            "Faults that the server got over. The log has a line for each.",
        ),
    ],
}
_GRAMMARS = {
    "Admission": [
        _WAITING,
        percentiles("Wait for a verdict", "grammar_wait_seconds"),
        rates(
            "Cache",
            requests="grammar_requests_total",
            hits="grammar_cache_hits_total",
            compiles="grammar_compiles_total",
        ),
    ],
    "Compiles": [
        split("By outcome", "grammar_compiles_total", "cps", "outcome"),
        split("By engine", "grammar_compiles_total", "cps", "engine"),
    ],
    "Compile time": [
        percentiles("All compiles", "grammar_compile_seconds"),
        Panel(
            "By engine and kind, p90",
            "s",
            {"{{engine}} {{kind}}": percentile("grammar_compile_seconds", 90, "engine, kind")},
        ),
    ],
    "Overhead": [
        percentiles("Consensus round", "consensus_round_seconds"),
        percentiles("Masks of a step", "mask_seconds"),
    ],
}
DASHBOARDS = {
    "traffic": ("Stretto: traffic and queues", _TRAFFIC),
    "grammars": ("Stretto: grammar admission", _GRAMMARS),
}


def _variable(name: str, label: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .datasource(_SOURCE)
        .query(f"label_values({PREFIX}replica_up, {label})")
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(VariableOption(selected=True, text="All", value="$__all"))
    )


def _panel(panel: Panel, width: int) -> timeseries.Panel:
    built = (
        timeseries.Panel()
        .title(panel.title)
        .description(panel.description)
        .datasource(_SOURCE)
        .unit(panel.unit)
        .min(0)
        .span(width)
        .height(8)
        .legend(common.VizLegendOptions().show_legend(True))
    )
    for letter, (legend, query) in zip(string.ascii_uppercase, panel.queries.items(), strict=False):
        built.with_target(prometheus.Dataquery().ref_id(letter).expr(query).legend_format(legend))
    return built


def generate(name: str) -> str:
    title, rows = DASHBOARDS[name]
    siblings = dashboard.DashboardLink("Stretto").type(DashboardLinkType.DASHBOARDS)
    board = (
        dashboard.Dashboard(title)
        .uid(f"stretto-{name}")
        .tags(["stretto"])
        .link(siblings.tags(["stretto"]).include_vars(True).keep_time(True))
        .time("now-30m", "now")
        .refresh("10s")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("source").type("prometheus"))
        .with_variable(_variable("model", "model_name"))
        .with_variable(_variable("instance", "instance"))
    )
    ids = itertools.count(1)
    for heading, panels in rows.items():
        board.with_row(dashboard.Row(heading).id(next(ids)))
        for panel in panels:
            board.with_panel(_panel(panel, 24 // len(panels)).id(next(ids)))
    return JSONEncoder(sort_keys=True, indent=1).encode(board.build()) + "\n"


if __name__ == "__main__":
    for each in DASHBOARDS:
        (FOLDER / f"{each}.json").write_text(generate(each))
