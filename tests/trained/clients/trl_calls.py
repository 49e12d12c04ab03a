"""TRL's own clients against a server: `trl_calls.py URL FOLDER [--send]`.

They import vLLM, but use it only to send weights. So without --send, empty modules stand in for it.
With it, this process needs vLLM's sender and a GPU, and sends the folder's model with new values.
"""

import importlib.abc
import importlib.machinery
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import requests
import torch
import transformers

URL, FOLDER, SENDS = *sys.argv[1:3], "--send" in sys.argv
PROMPT, TEMPERATURE = list(range(500, 520)), 0.7


class EmptyVllm(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, *_):
        if name.partition(".")[0] == "vllm":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module):
        module.__getattr__ = lambda name: getattr(mock.Mock(), name)


def stand_in_for_vllm(folder):
    Path(folder, "vllm-0.35.0.dist-info").mkdir()
    Path(folder, "vllm-0.35.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.35.0\n")
    Path(folder, "vllm-0.35.0.dist-info/top_level.txt").write_text("vllm\n")
    sys.path.append(folder)
    sys.meta_path.insert(0, EmptyVllm())


@torch.no_grad()
def gap(client, model, **options):
    """How far the logprobs that TRL gets are from those that its trainer would compute."""
    reply = client.generate([PROMPT], n=2, temperature=TEMPERATURE, max_tokens=8, **options)
    gaps = []
    for i, output in enumerate(reply["completion_ids"]):
        ids = torch.tensor([PROMPT + output[:-1]], device=model.device)
        logits = model(ids, logits_to_keep=len(output)).logits[0].float() / TEMPERATURE
        for position, token_id in enumerate(output):
            kept = reply["sampling_mask"][i][position] if "sampling_mask" in reply else slice(None)
            own = logits[position, token_id] - logits[position, kept].logsumexp(0)
            gaps.append(abs(own.item() - reply["logprobs"][i][position][0]))
    return max(gaps)


def check_pause(client, other):
    other.pause()
    with ThreadPoolExecutor(1) as thread:
        held = thread.submit(client.generate, [PROMPT], max_tokens=1)
        time.sleep(1)
        assert not held.done() and requests.get(f"{URL}/is_paused").json()["is_paused"]
        other.resume()
        assert len(held.result()["completion_ids"][0]) == 1


def check_weights(client, other):
    config = transformers.AutoConfig.from_pretrained(FOLDER)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    client.init_communicator(0)
    for _ in range(2):
        for parameter in model.parameters():
            parameter.data.add_(torch.randn_like(parameter), alpha=0.01)
        before, started = gap(client, model), time.monotonic()
        other.pause()
        client.update_model_params(model)
        other.resume()
        seconds, after = time.monotonic() - started, gap(client, model)
        size = sum(parameter.nbytes for parameter in model.parameters())
        print(f"{size / 1e9:.2f} GB in {seconds:.2f} s. Logprobs were off by {before}, now {after}")
        assert after < 0.5 < 1 < before  # both sides' logits are rounded to bfloat16
    client.reset_prefix_cache()


with tempfile.TemporaryDirectory() as scratch:
    if not SENDS:
        stand_in_for_vllm(scratch)
    from trl.generation.async_vllm_client import AsyncVLLMClient
    from trl.generation.vllm_client import VLLMClient

    client, other = VLLMClient(URL), AsyncVLLMClient(URL)
    config = client.get_server_info()
    assert config["weight_transfer_config"] and client.get_world_size() == other.get_world_size()
    assert config["model_config"]["logprobs_mode"] == "processed_logprobs"
    check_pause(client, other)
    if SENDS:
        check_weights(client, other)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(FOLDER, dtype=torch.float32)
        gaps = gap(client, model), gap(client, model, top_p=0.9, return_sampling_mask=True)
        print("Logprobs are off by", gaps)
        assert max(gaps) < 1e-4
