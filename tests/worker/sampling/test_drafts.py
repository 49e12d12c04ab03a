"""Verifying a draft gives what drawing its positions one by one gives, with every provider."""

import numpy as np
import pytest
import torch
from sampling_rig import Rig, make_request

from stretto.protocol.options import LogprobOptions
from stretto.worker.sampling.drafts import Drafts

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from Triton's interpreter

STEPS = 4


@pytest.mark.parametrize(
    "backend", ["torch", "triton", pytest.param("flashinfer", marks=pytest.mark.gpu)]
)
def test_a_run_is_accepted_as_far_as_it_matches(backend):
    rig = Rig(backend, speculative_algorithm="ngram", speculative_tokens=STEPS - 1)
    logits = rig.random_logits(np.random.default_rng(0), STEPS, spread=1.0)
    logits[:, [10, 11, 12]] = 9, 8, 7  # so that penalties and bad words decide
    scored = LogprobOptions(mode="tempered", top=1)
    new_requests = [
        make_request(0, logprobs=scored, frequency_penalty=1.5),
        make_request(1, logprobs=scored, bad_words=((10, 10),)),
        make_request(2, logprobs=scored, temperature=3.0, seed=4),
        make_request(3, logprobs=scored, temperature=1.0, repetition_penalty=2.0),
    ]
    rig.add(new_requests)
    steps = [rig.draw(range(4), logits[[i] * 4]).collect().drawn for i in range(STEPS)]
    tokens = np.stack([step.token_ids for step in steps], 1)
    logprobs = np.stack([step.logprobs.chosen for step in steps], 1)
    assert tokens[:2].tolist() == [[10, 11, 10, 12], [10, 11, 10, 11]]

    rig.add(new_requests)
    proposed = np.c_[tokens[:, :-1], np.full(4, -1)].astype(np.int32)
    proposed[2, 1] += 1  # wrong in the middle
    proposed[3, 1:] = -1  # short
    drafts = Drafts.of(np.arange(4, dtype=np.int32), proposed, np.full_like(proposed, -1))
    rig.tables.tokens[:4, 2 : 2 + STEPS] = torch.from_numpy(proposed.clip(0))
    collected = rig.draw(drafts.rows, logits[drafts.offsets], drafts=drafts).collect()

    assert collected.counts.tolist() == [4, 4, 2, 2]
    kept = np.arange(STEPS) < collected.counts[:, None]
    assert collected.drawn.token_ids.tolist() == tokens[kept].tolist()
    assert collected.drawn.logprobs.chosen == pytest.approx(logprobs[kept], abs=1e-5)
    for row in range(4):
        assert rig.tokens(row) == [5, 6, *tokens[row, kept[row]]]
    assert rig.draw([3], logits[2:3]).collect().drawn.token_ids == tokens[3, 2]
