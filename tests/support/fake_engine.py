"""Settings and a model description for tests that need no weights."""

import numpy as np

from stretto.protocol.model import ModelInfo
from stretto.protocol.options import Sampling
from stretto.protocol.sequences import Sequence
from stretto.protocol.settings import EngineConfig

FAKE_VOCAB, FAKE_EOS = 50, 0

FAKE_MODEL = ModelInfo(
    folder="",
    tokenizer_folder="",
    architecture="",
    model_type="",
    stored_dtype="float32",
    context=64,
    vocab_size=FAKE_VOCAB,
    tokenizer_vocab_size=FAKE_VOCAB,
    eos_ids=(FAKE_EOS,),
    generation_defaults={},
)


def engine_config(**settings):
    defaults = {"served_model_name": "m", "device": "cpu", "dtype": "float32"}
    defaults |= {"max_model_len": FAKE_MODEL.context, "kv_cache_tokens": 4096}
    return EngineConfig(**defaults | {"max_num_seqs": 32, "max_num_batched_tokens": 512} | settings)


def make_sequence(sequence_id, prompt, max_tokens, sampling=None, **fields):
    return Sequence(
        id=sequence_id,
        request_id=str(sequence_id),
        prompt_ids=np.array(prompt, np.int32),
        sampling=Sampling(max_tokens=max_tokens, **sampling or {}),
        **{"front": 0} | fields,
    )
