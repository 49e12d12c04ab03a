"""What RL trainers do to a server, and the checks of its rollouts against their own model."""

import copy
import itertools
import os
import secrets
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from http_calls import GENERATE, post, wait_until
from reference import logprobs_of_output

PROMPT = list(range(500, 540))


def trained(model, seed):
    """A copy with other weights."""
    model, noise = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=noise).to(parameter)
    return model


def weights_of(model):
    return {name: parameter.data for name, parameter in model.named_parameters()}


def expected_logprobs(model, prompt, output, temperature=1.0):
    logprobs = (logprobs_of_output(model, prompt, output) / temperature).log_softmax(-1)
    return logprobs[range(len(output)), output].tolist()


def assert_serves(url, model, version=None, n=1, tolerance=1e-4, **body):
    params = {"max_new_tokens": 6, "ignore_eos": True, "temperature": 1, "n": n}
    reply = post(
        url, GENERATE, input_ids=PROMPT, sampling_params=params, return_logprob=True, **body
    )
    for each in reply if n > 1 else [reply]:
        served = [logprob for logprob, *_ in each["meta_info"]["output_token_logprobs"]]
        expected = expected_logprobs(model, PROMPT, each["output_ids"])
        assert served == pytest.approx(expected, abs=tolerance)
        assert version in (None, each["meta_info"]["weight_version"])


class Rollout:
    """An endless request through the SDK, which has started."""

    def __init__(self, client, **options):
        self.token_ids, self.logprobs, self.last = [], [], None
        self._client, self._id = client, secrets.token_hex(8)
        options = {"max_tokens": 8000, "ignore_eos": True, "temperature": 1, "seed": 1} | options
        self._deltas = client.stream(PROMPT, request_id=self._id, return_logprob=True, **options)
        self.read(1)

    def read(self, count=None):
        for delta in itertools.islice(self._deltas, count):
            self.last = delta
            self.token_ids += self.last.token_ids
            self.logprobs += [logprob for logprob, *_ in self.last.output_token_logprobs]

    def end_after(self, version):
        """Returns its spans, once that version has drawn some tokens."""
        while self.last.weight_version != version:
            self.read(1)
        self.read(4)
        self._client.abort(self._id)
        self.read()
        return self.last.weight_versions


def die_halfway(server, model, folder, ranks=1, backend="gloo", sent=3, **variables):
    """Returns once the server has noticed."""
    before, path = server.recoveries()["weight_transfer_dropped"], folder / "doomed.safetensors"
    safetensors.torch.save_file(weights_of(model), path)
    arguments = [
        Path(__file__).with_name("sglang_trainer.py"),
        server.url,
        path,
        ranks,
        backend,
        sent,
    ]
    ended = subprocess.run([sys.executable, *map(str, arguments)], env=os.environ | variables)
    assert ended.returncode == -signal.SIGKILL
    wait_until(lambda: server.recoveries()["weight_transfer_dropped"] > before)
