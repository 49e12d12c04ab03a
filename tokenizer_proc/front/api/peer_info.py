"""The server's settings and load in the shapes of vLLM and SGLang, which RL trainers read."""

import asyncio
from typing import Any

from aiohttp import web

from ....protocol.errors import RequestError
from ....protocol.options import VLLM_LOGPROBS_MODES, logprobs_mode
from ....protocol.sequences import Load, Ping
from ....protocol.settings import EngineConfig
from ..engine.rpc import with_timeout
from ..service import Service
from ..transport.http_server import HttpCall, Route

Json = dict[str, Any]

# What SGLang's clients read at the top level of /server_info, and our setting for each.
_SGLANG_SETTINGS = {
    "model_path": "model",
    "served_model_name": "served_model_name",
    "host": "host",
    "port": "port",
    "device": "device",
    "dtype": "dtype",
    "tp_size": "tensor_parallel_size",
    "dp_size": "data_parallel_size",
    "context_length": "max_model_len",
    "max_running_requests": "max_num_seqs",
    "max_total_num_tokens": "kv_cache_tokens",
    "chunked_prefill_size": "max_num_batched_tokens",
    "page_size": "block_size",
    "skip_tokenizer_init": "skip_tokenizer_init",
    "enable_return_routed_experts": "enable_return_routed_experts",
}


def peer_settings(settings: EngineConfig) -> Json:
    """The keys that /server_info has beside our own."""
    sglang = {theirs: getattr(settings, ours) for theirs, ours in _SGLANG_SETTINGS.items()}
    sglang |= {"pp_size": 1, "enable_memory_saver": bool(settings.enable_sleep_mode)}
    # slime makes room for this many ranks in its group.
    sglang["num_gpus"] = settings.tensor_parallel_size * settings.data_parallel_size
    return sglang | {"vllm_config": _vllm_config(settings)}


def _vllm_config(settings: EngineConfig) -> Json:
    mode = logprobs_mode(settings.logprobs_mode or "masked")
    vllm_names = {ours: theirs for theirs, ours in VLLM_LOGPROBS_MODES.items()}
    lora = {"max_loras": settings.max_loras, "max_lora_rank": settings.max_lora_rank}
    transfer = {"backend": "nccl" if settings.device == "cuda" else "gloo"}
    return {
        "model_config": {
            "model": settings.model,
            "served_model_name": settings.served_model_name,
            "dtype": f"torch.{settings.dtype}",
            "max_model_len": settings.max_model_len,
            "logprobs_mode": vllm_names.get(mode, mode),
            "enable_return_routed_experts": settings.enable_return_routed_experts,
            "enable_sleep_mode": bool(settings.enable_sleep_mode),
            "return_sampling_mask": settings.return_sampling_mask,
        },
        "parallel_config": {
            "tensor_parallel_size": settings.tensor_parallel_size,
            "pipeline_parallel_size": 1,
            "data_parallel_size": settings.data_parallel_size,
        },
        "lora_config": lora if settings.enable_lora else None,
        "weight_transfer_config": transfer if settings.allow_weight_transfer else None,
    }


async def get_weight_version(call: HttpCall) -> web.Response:
    return call.json({"weight_version": call.service.engine.directory.weights.version})


async def get_world_size(call: HttpCall) -> web.Response:
    include_dp = call.request.query.get("include_dp", "true").lower()
    if include_dp not in ("true", "1", "false", "0"):
        raise RequestError("`include_dp` must be true or false.", "include_dp")
    settings = call.service.settings
    replicas = settings.data_parallel_size if include_dp in ("true", "1") else 1
    return call.json({"world_size": settings.tensor_parallel_size * replicas})


async def loads(call: HttpCall) -> web.Response:
    service, query = call.service, call.request.query
    if query.get("format", "json") != "json":
        raise RequestError("`format` must be json. For Prometheus, use /metrics.", "format")
    replicas = [str(replica) for replica in range(service.settings.data_parallel_size)]
    if (only := query.get("dp_rank")) not in (None, *replicas):
        raise RequestError(f"`dp_rank` must be from 0 to {replicas[-1]}.", "dp_rank")
    peers = [peer for peer in service.engine.schedulers if only in (None, str(peer.replica))]
    asked = asyncio.gather(*(service.engine.rpc.ask(peer.address, Ping, {}) for peer in peers))
    answers = zip(peers, await with_timeout(10, asked), strict=True)
    found = [{"dp_rank": p.replica, **_sglang_load(load, service)} for p, load in answers if load]
    if not found:  # an empty list would read as idle, while requests wait for the restart
        raise RequestError("No replica is up.", status=503)
    return call.json({"loads": found})


def _sglang_load(load: Load, service: Service) -> Json:
    settings, page_tables = service.settings, service.engine.directory.engine.spec.page_tables
    used = load.pages_in_use * settings.block_size // page_tables
    return {
        "num_running_reqs": load.running,
        # Those that wait for a grammar count too, so that two zeros mean an idle replica.
        "num_waiting_reqs": load.waiting + load.waiting_grammar,
        "max_running_requests": settings.max_num_seqs,
        "num_used_tokens": used,
        "max_total_num_tokens": settings.kv_cache_tokens,
        "token_usage": used / settings.kv_cache_tokens,
        "queues": {"waiting": load.waiting, "grammar": load.waiting_grammar},
    }


ROUTES = [
    Route("GET", "/get_weight_version", get_weight_version, "Get the version of the weights"),
    Route("GET", "/weight_info", get_weight_version, "Get the same, at vLLM's path"),
    Route("GET", "/get_world_size", get_world_size, "Count the ranks of all replicas"),
    Route("GET", "/v1/loads", loads, "Get each replica's load"),
]
