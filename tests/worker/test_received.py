"""Which of a trainer's tensors a model takes."""

import pytest
from architectures import CASES, write_checkpoint
from local_engine import LocalEngine

from stretto.protocol.errors import StartError
from stretto.protocol.transfers import SentTensor
from stretto.worker.loading.received import ReceivedLoader


@pytest.mark.parametrize("family", ["Gemma3", "Mistral3"])
def test_a_tower_that_is_not_served_may_come_under_transformers_names(tmp_path, family):
    architecture, fields = CASES[f"{family}ForConditionalGeneration"]
    parameters = write_checkpoint(tmp_path, architecture, **fields).named_parameters()
    loader = ReceivedLoader(LocalEngine(tmp_path).runner.weights, str(tmp_path))
    loader.check([SentTensor(name, "float32", tuple(each.shape)) for name, each in parameters])
    for name in ("model.layers.9.mlp.up_proj.weight", "model.audio_tower.weight"):
        with pytest.raises(StartError, match=f"has no tensor {name}"):
            loader.check([SentTensor(name, "float32", (4,))])
