"""A sampler with its tables and logits, driven as the worker drives it."""

import numpy as np
import torch
from fake_engine import engine_config

from stretto.protocol.model import ModelInfo
from stretto.protocol.options import Sampling, pack_bias, pack_ids, pack_words
from stretto.protocol.steps import NewRequest
from stretto.worker.cuda_graphs import CudaGraphs
from stretto.worker.rows import RowTables
from stretto.worker.sampling.masks import Masks
from stretto.worker.sampling.sampler import Sampler

ON_GPU = torch.cuda.is_available()
EOS_IDS = (2, 70)


class Rig:
    def __init__(
        self, backend, vocab=4504, token_count=4491, rows=16, dtype=None, reports=True, **settings
    ):
        settings = engine_config(sampling_backend=backend, max_num_seqs=rows, **settings)
        self.device = torch.device("cuda" if ON_GPU else "cpu")
        self.vocab, self.token_count, self.rows = vocab, token_count, rows
        model = ModelInfo(
            folder="",
            tokenizer_folder="",
            architecture="",
            model_type="",
            stored_dtype="",
            context=256,
            vocab_size=vocab,
            tokenizer_vocab_size=token_count,
            eos_ids=EOS_IDS,
            generation_defaults={},
        )
        dtype = dtype or (torch.bfloat16 if ON_GPU else torch.float32)
        self.logits = torch.zeros(rows, vocab, dtype=dtype, device=self.device)
        self.tables = RowTables(rows, model.context, 16, self.device)
        graphs = CudaGraphs(rows, ON_GPU and not settings.enforce_eager)
        self.sampler = Sampler(settings, model, self.tables, graphs, self.logits, reports)
        self.sampler.warm_up()

    def add(self, new_requests):
        self.tables.add(new_requests)
        self.sampler.add(new_requests)

    def draw(self, rows, logits, masks=None, late=None, drafts=None):
        """`logits` is [rows, token_count]; `masks` has a bool array or None for each row."""
        self.logits[:, self.token_count :] = 1000.0  # embedding padding must never win
        self.logits[: len(rows), : self.token_count] = torch.as_tensor(logits)
        return self.sampler.draw(np.array(rows, np.int32), self._packed(masks, late), drafts)

    def tokens(self, row):
        return self.tables.tokens[row, : self.tables.lengths[row]].tolist()

    def _packed(self, masks, late):
        if masks is None:
            return None
        distinct = {id(mask): mask for mask in masks if mask is not None}
        flags = np.ones((len(distinct), -(-self.vocab // 32) * 32), bool)
        for line, mask in zip(flags, distinct.values(), strict=True):
            line[: len(mask)] = mask
        bits = torch.from_numpy(np.packbits(flags, 1, bitorder="little").view(np.int32))
        index = [-1 if mask is None else list(distinct).index(id(mask)) for mask in masks]
        late = np.array(late or [False] * len(masks))
        return Masks(bits.pin_memory() if ON_GPU else bits, np.array(index, np.int32), late)

    def random_logits(self, rng, rows, spread=4.0):
        """Values that bfloat16 and float16 both hold, so ties are common."""
        values = torch.from_numpy(spread * rng.standard_normal((rows, self.token_count)))
        return values.half().bfloat16().float().numpy()


def make_request(
    row, prompt=(5, 6), output=(), logprobs=None, grammar=False, observers=(), **options
):
    packers = {"logit_bias": pack_bias, "allowed_token_ids": pack_ids, "bad_words": pack_words}
    options |= {name: pack(options[name]) for name, pack in packers.items() if name in options}
    return NewRequest(
        row=row,
        sequence_id=options.pop("sequence_id", 1000 + row),
        token_ids=np.array([*prompt, *output], np.int32),
        prompt_len=len(prompt),
        sampling=Sampling(max_tokens=100, **options),
        logprobs=logprobs,
        grammar_id=0 if grammar else None,
        observers=observers,
    )
