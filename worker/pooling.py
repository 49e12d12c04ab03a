"""Pools a prompt's final hidden states into an embedding or a classifier's logits."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..protocol.pooling import PoolingSpec, Projection
from ..protocol.steps import Chunk, NewRequest
from .layers.builder import Axis, Builder
from .loading.loader import DUMMY_BIAS, DUMMY_MATRIX, Source
from .models.base import CausalLM
from .models.config import DecoderConfig
from .transfer import to_device, to_host

# transformers saves a model without a head with no "model." before its tensors' names.
HEADLESS_RENAMES = {f"^{name}.": f"model.{name}." for name in ("embed_tokens", "layers", "norm")}
HEADLESS_RENAMES["^language_model."] = "model."  # beside a vision tower

# Runs a step's chunks, and returns the hidden states of the tokens at these indices, or of all.
RunChunks = Callable[[Sequence[Chunk], np.ndarray | None], torch.Tensor]
Transform = Callable[[torch.Tensor], torch.Tensor]


class Pooler:
    """It works in float32. Every rank has all its weights."""

    def __init__(
        self,
        spec: PoolingSpec,
        config: DecoderConfig,
        model: CausalLM[Any],
        build: Builder,
        invariant: bool,
    ) -> None:
        self._mode, self._invariant = spec.mode, invariant
        self._lengths: dict[int, int] = {}  # of the prompts, by row
        self._device = build.tables.device
        if spec.mode != "lasttoken":
            shape = (build.tables.padding_row, config.hidden_size)
            self._sums = torch.zeros(shape, device=self._device)
        self._transforms: list[Transform] = []
        if spec.token_ids:
            self._transforms.append(_token_logits(spec, config, model.embedding.name, build))
        elif model.logit_scale != 1:  # the final norm has applied it
            self._transforms.append(lambda x: x / model.logit_scale)
        width = config.hidden_size
        for projection in spec.projections:
            self._transforms.append(_linear(projection, width, build.at(projection.module)))
            width = projection.outputs

    def add(self, new_requests: list[NewRequest]) -> None:
        self._lengths |= {request.row: request.prompt_len for request in new_requests}

    def run(self, chunks: Sequence[Chunk], forward: RunChunks) -> torch.Tensor | None:
        """Start copying to the host a vector for each chunk that `pools`."""
        done = [chunk.pools for chunk in chunks]
        if self._mode == "lasttoken":
            pooled = forward(chunks, np.cumsum([chunk.count for chunk in chunks])[done] - 1)
        else:
            pooled = self._means(chunks, done, forward(chunks, None))
        if not any(done):
            return None
        # cuBLAS rounds by the number of rows, so `--deterministic` gives it one at a time.
        parts = pooled.float().split(1 if self._invariant and self._transforms else len(pooled))
        return to_host(torch.cat([self._transform(part) for part in parts]))

    def _transform(self, x: torch.Tensor) -> torch.Tensor:
        for transform in self._transforms:
            x = transform(x)
        return x

    def _means(
        self, chunks: Sequence[Chunk], done: list[bool], hidden: torch.Tensor
    ) -> torch.Tensor:
        """Prefix caching is off, so a prompt's first chunk starts at 0, also after a preemption."""
        counts = np.array([chunk.count for chunk in chunks])
        rows, starts = np.array([(chunk.row, chunk.start) for chunk in chunks]).T
        lengths = np.array([self._lengths[chunk.row] for chunk in chunks], np.float64).repeat(
            counts
        )
        weights = 1 / lengths
        if self._mode == "weightedmean":  # a token weighs its position, counted from 1
            places = (
                np.arange(counts.sum()) + (starts + counts - counts.cumsum()).repeat(counts) + 1
            )
            weights = places * 2 / (lengths * (lengths + 1))
        device = self._device
        weighted = hidden[: len(weights)] * to_device(weights.astype(np.float32), device)[:, None]
        self._sums.index_fill_(0, to_device(rows[starts == 0], device), 0)
        self._sums.index_add_(0, to_device(rows.repeat(counts), device), weighted)
        return self._sums[to_device(rows[done], device)]


def _linear(projection: Projection, inputs: int, build: Builder) -> Transform:
    outputs, dtype = Axis.whole(projection.outputs), torch.float32
    weight = build.weight(
        [("weight", outputs)], Axis.whole(inputs), dummy=DUMMY_MATRIX, dtype=dtype
    )
    bias = None
    if projection.bias:
        bias = build.weight([("bias", outputs)], dummy=DUMMY_BIAS, dtype=dtype)
    activation: Transform = getattr(torch.nn, projection.activation)()
    return lambda x: activation(torch.nn.functional.linear(x, weight, bias))


def _token_logits(
    spec: PoolingSpec, config: DecoderConfig, embedding: str, build: Builder
) -> Transform:
    """Only these tokens' rows of the LM head are loaded."""
    weight = build.empty(len(spec.token_ids), config.hidden_size, dtype=torch.float32)
    shape, cap = (config.vocab_size, config.hidden_size), config.logit_soft_cap
    names = [embedding] if config.tie_word_embeddings else ["lm_head.weight"]
    for token_id, row in zip(spec.token_ids, weight.split(1), strict=True):
        build.parts.weights.add_alternatives(
            *(
                [Source(name, shape, (slice(token_id, token_id + 1),), row, DUMMY_MATRIX)]
                for name in names + [embedding] * config.head_may_be_tied
            )
        )

    def logits(hidden: torch.Tensor) -> torch.Tensor:
        found = hidden @ weight.T
        found = (found / cap).tanh() * cap if cap else found
        return found.diff() if spec.width < len(weight) else found

    return logits
