"""TRL's own clients, unmodified. `make test-trained` installs them."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from servers import serving
from tiny_models import smollm2_folder

pytestmark = pytest.mark.trained

HERE = Path(__file__).parent
FLAGS = ["--allow-weight-transfer", "--logprobs-mode=processed_logprobs", "--return-sampling-mask"]
FLAGS += ["--kv-cache-tokens=4096", "--max-num-seqs=4", "--grammar-backend=none"]


def run_client(server, *arguments, **variables):
    trl = os.environ.get("STRETTO_TEST_TRL", HERE.parents[1] / ".venv/trl")
    paths = os.pathsep.join(filter(None, [str(trl), os.getenv("PYTHONPATH")]))
    command = [sys.executable, HERE / "clients/trl_calls.py", server.url, smollm2_folder()]
    variables |= {"PYTHONPATH": paths, "VLLM_HOST_IP": "127.0.0.1"}
    subprocess.run([*command, *arguments], env=os.environ | variables, check=True, timeout=200)


def test_it_gets_tempered_logprobs_and_sampling_masks_and_pauses():
    with serving(smollm2_folder(), "--device=cpu", *FLAGS) as server:
        run_client(server)


@pytest.mark.gpu
def test_it_sends_weights_over_nccl():
    pytest.importorskip("vllm")
    version = ".".join(importlib.metadata.version("vllm").split(".")[:2])
    # With one GPU, NCCL must take the two for different hosts.
    own_host = {"NCCL_HOSTID": "trainer"} if torch.cuda.device_count() == 1 else {}
    with serving(smollm2_folder(), f"--trainer-vllm-version={version}", *FLAGS) as server:
        run_client(server, "--send", **own_host or {"CUDA_VISIBLE_DEVICES": "1"})
