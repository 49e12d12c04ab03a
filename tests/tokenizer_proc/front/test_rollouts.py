"""What RL trainers send, and what they read about the server."""

import pytest
from http_calls import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    HELLO,
    MESSAGES,
    RESPONSES,
    TOKENS,
    http,
    refusal,
)
from msgspec.structs import replace

from stretto.protocol.control import Weights
from stretto.protocol.sequences import Delta, Deltas, Finish, Load, Ping


def get_with_load(front, path):
    pending = front.call(http.get, front.url + path)
    counts = {"running": 2, "waiting": 3, "waiting_grammar": 1, "pages_in_use": 64}
    front.send(
        Load(call_id=front.expect(Ping).call_id, **counts, generated_tokens=0, preemptions=0)
    )
    return pending.result(20).json()


def modes(front, mode):
    """The mode that each route computes for a request with this `logprobs_mode`."""
    chosen = {"logprobs_mode": mode}
    bodies = {
        COMPLETIONS: {"prompt": "a", "logprobs": 0, **chosen},
        CHAT: {"messages": HELLO, "logprobs": True, **chosen},
        RESPONSES: {"input": "a", "top_logprobs": 1, "store": False, **chosen},
        TOKENS: {"token_ids": [5], "sampling_params": {"logprobs": 0, **chosen}},
        GENERATE: {"text": "a", "return_logprob": True, **chosen},
    }
    return [front.submitted(path, **body)[0].logprobs.mode for path, body in bodies.items()]


def test_logprobs_modes_under_vllms_names(front):
    assert modes(front, None) == ["masked"] * 4 + ["tempered"]
    assert modes(front, "raw_logprobs") == ["masked"] * 5
    assert modes(front, "processed_logprobs") == ["sampled"] * 5
    error = refusal(front.url, COMPLETIONS, prompt="a", logprobs_mode="raw_logits")
    assert "'raw_logprobs'" in error["message"]


def test_the_flag_sets_the_default_mode_of_every_route(start_front):
    front = start_front(logprobs_mode="processed_logprobs")
    assert modes(front, None) == ["sampled"] * 5
    assert modes(front, "model") == ["model"] * 5
    config = get_with_load(front, "/server_info")["vllm_config"]
    assert config["model_config"]["logprobs_mode"] == "processed_logprobs"

    search = {"prompt": "a", "use_beam_search": True}
    assert front.submitted(COMPLETIONS, **search)
    assert "--logprobs-mode" in refusal(front.url, COMPLETIONS, **search, logprobs=0)["message"]
    assert front.submitted(COMPLETIONS, **search, logprobs=0, logprobs_mode="raw_logprobs")


def test_tools_that_may_not_be_called_are_shown_or_named_as_ignored(front, start_front):
    showing = start_front(exclude_tools_when_tool_choice_none=False)
    tool = {"type": "function", "function": {"name": "look"}}
    bodies = {
        CHAT: {"messages": HELLO, "tools": [tool]},
        RESPONSES: {"input": "a", "store": False, "tools": [{"type": "function", "name": "look"}]},
        MESSAGES: {
            "messages": HELLO,
            "max_tokens": 5,
            "tools": [{"name": "look", "input_schema": {"type": "object"}}],
        },
    }
    for path, body in bodies.items():
        none = {"type": "none"} if path == MESSAGES else "none"
        for server, like, header in ((front, {"tools": None}, "tools"), (showing, {}, None)):
            response, (sequence,) = server.begin(path, **body, tool_choice=none)
            server.send(Deltas([Delta(sequence.id, finish=Finish("length"))]))
            assert response.result(20).headers.get("X-Stretto-Ignored") == header
            assert (sequence.constraint, sequence.text.tool_format) == (None, None)
            (expected,) = front.submitted(path, **body | like)
            assert sequence.prompt_ids.tolist() == expected.prompt_ids.tolist()


def test_the_tokens_route_takes_no_sampling_default_from_the_model(start_front):
    front = start_front(defaults={"temperature": 0.5, "top_k": 20})
    (plain,) = front.submitted(COMPLETIONS, prompt=[5])
    (rollout,) = front.submitted(TOKENS, token_ids=[5], sampling_params={})
    assert (plain.sampling.temperature, plain.sampling.top_k) == (0.5, 20)
    assert (rollout.sampling.temperature, rollout.sampling.top_k) == (1, 0)
    assert rollout.sampling.max_tokens == 8191


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"token_ids": []}, "token_ids"),
        ({"token_ids": [-1]}, "token_ids"),
        ({"max_tokens": 1}, "max_tokens"),
        ({"features": {"mm_hashes": {}}}, "features"),
        ({"kv_transfer_params": {"do_remote_decode": True}}, "kv_transfer_params"),
        ({"stream_options": {"include_usage": True}}, "stream_options"),
        ({"sampling_params": {"max_new_tokens": 1}}, "sampling_params.max_new_tokens"),
        ({"sampling_params": {"logprobs": 65}}, "logprobs"),
    ],
)
def test_the_tokens_route_refuses_by_name(front, fields, param):
    assert refusal(front.url, TOKENS, **{"token_ids": [5]} | fields)["param"] == param


def test_other_routes_ignore_the_fields_of_the_tokens_route(front):
    assert front.submitted(COMPLETIONS, prompt="a", detokenize=True, token_ids=[5])


def test_what_trl_and_slime_read_of_the_settings(start_front):
    front = start_front(tensor_parallel_size=2, data_parallel_size=3)
    info = get_with_load(front, "/server_info?config_format=json")
    config = info["vllm_config"]
    model = [config["model_config"][key] for key in ("dtype", "logprobs_mode")]
    assert model == ["torch.float32", "raw_logprobs"]
    assert config["model_config"]["return_sampling_mask"] is False
    assert config["parallel_config"]["data_parallel_size"] == 3
    assert config["lora_config"] is config["weight_transfer_config"] is None
    assert (info["tp_size"], info["pp_size"]) == (2, 1)
    assert info["enable_memory_saver"] is info["enable_return_routed_experts"] is False

    sizes = [http.get(f"{front.url}/get_world_size{q}") for q in ("", "?include_dp=False")]
    assert [size.json() for size in sizes] == [{"world_size": 6}, {"world_size": 2}]
    assert http.get(front.url + "/get_world_size?include_dp=some").status_code == 400


def test_loads_and_the_weight_version(start_front):
    front = start_front(data_parallel_size=3)  # of which only the first is up
    front.send(replace(front.directory, weights=Weights("", "step-7")))
    (load,) = get_with_load(front, "/v1/loads?include=core,disagg,queues")["loads"]
    assert (load["dp_rank"], load["num_running_reqs"], load["num_waiting_reqs"]) == (0, 2, 4)
    assert (load["num_used_tokens"], load["token_usage"]) == (1024, 0.25)
    assert load["queues"] == {"waiting": 3, "grammar": 1}
    for query, status in (("dp_rank=1", 503), ("dp_rank=3", 400), ("format=prometheus", 400)):
        assert http.get(f"{front.url}/v1/loads?{query}").status_code == status
    assert http.get(front.url + "/get_weight_version").json() == {"weight_version": "step-7"}
