"""The experts that a reply returns are those that transformers chooses for the same tokens."""

import random

import numpy as np
import pytest
from architectures import CASES, VOCAB
from checkpoints import OUTPUT, Checkpoint
from local_engine import LocalEngine
from reference import routed_experts

from stretto.protocol.errors import StartError

RNG = random.Random(0)
PROMPTS = [[RNG.randrange(VOCAB) for _ in range(length)] for length in (1, 70, 41, 33)]
FLAGS = {"enable_return_routed_experts": True, "max_num_batched_tokens": 32, "block_size": 4}
MODELS = {
    "a-dense-layer-and-300-experts": ("Qwen3MoeForCausalLM", {"num_experts": 300}),
    "only-windows": ("MixtralForCausalLM-stacked", {"sliding_window": 6}),
    "mixed-layers": ("Gemma4ForConditionalGeneration-experts", {}),
}


@pytest.fixture(scope="module", params=MODELS)
def checkpoint(request, tmp_path_factory):
    case, changes = MODELS[request.param]
    architecture, fields = CASES[case]
    return Checkpoint(tmp_path_factory.mktemp("model"), architecture, fields | changes)


def share_of_agreement(checkpoint, engine, outputs):
    same = []
    for output in outputs:
        expected = routed_experts(checkpoint.reference, output.prompt + output.token_ids[:-1])
        ours = np.frombuffer(output.routed_experts, engine.runner.spec.routing.dtype)
        same.append((np.sort(ours.reshape(expected.shape)) == expected).all(2))
    return np.concatenate(same).mean()


def test_chunked_cached_preempted_and_with_late_masks(checkpoint):
    engine = LocalEngine(checkpoint.folder, late_masks=True, kv_cache_tokens=128, **FLAGS)
    outputs = engine.generate([*PROMPTS, *(PROMPTS[1][at : at + 9] for at in range(5))], OUTPUT)
    for prompt in (PROMPTS[1], PROMPTS[1]):
        outputs += engine.generate([prompt], OUTPUT)
    assert engine.scheduler.preemptions and outputs[-1].cached_tokens == 68
    assert share_of_agreement(checkpoint, engine, outputs) == 1


def test_with_drafts_on_two_ranks(checkpoint):
    plain = LocalEngine(checkpoint.folder).generate(PROMPTS, OUTPUT)
    known = [output.prompt + output.token_ids for output in plain]
    engine = LocalEngine(checkpoint.folder, drafts_from=known, tensor_parallel_size=2, **FLAGS)
    outputs = engine.generate(PROMPTS, OUTPUT)
    totals = engine.totals()
    assert 0 < totals.accepted < totals.drafted
    assert share_of_agreement(checkpoint, engine, outputs) == 1


@pytest.mark.gpu
def test_from_cuda_graphs_but_for_near_ties(checkpoint):
    settings = {"device": "cuda", "dtype": "bfloat16", "sampling_backend": "torch"}
    engine = LocalEngine(checkpoint.folder, max_num_seqs=4, **settings, **FLAGS)
    outputs = engine.generate(PROMPTS, OUTPUT) + engine.generate(PROMPTS[1:2], OUTPUT)
    print(share := share_of_agreement(checkpoint, engine, outputs))
    assert share > 0.8 and outputs[-1].cached_tokens == 68


def test_a_dense_model_refuses_the_flag(tiny_model):
    with pytest.raises(StartError, match="needs a model with experts"):
        LocalEngine(tiny_model, **FLAGS)
