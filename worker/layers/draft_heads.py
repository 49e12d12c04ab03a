"""Draft heads: one decoder layer that predicts a token from the target model's hidden states.

A head's input at a position is that position's token, and the features of the position before it.
Features come from the target's hidden states, or for a draft token from the head's own last output.
So a head's KV depends only on the tokens up to its position, and is shared like the target's.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple, Protocol

import msgspec
import torch

from ...protocol.errors import StartError
from ..forward_batch import QKV, ForwardBatch
from ..loading.loader import ComputedSource, Needed
from ..loading.safetensors import StoredTensor
from ..models.eagle3 import Eagle3Config
from .attention import Attention
from .builder import Axis, Builder
from .decoder_layer import DecoderLayer
from .embedding import Embedding, LMHead
from .linear import Linear
from .mlp import GatedMLP
from .norm import RMSNorm
from .ops import Residual


class TargetModel(Protocol):
    """What a head may share with the model that it drafts for."""

    embedding: Embedding
    lm_head: LMHead


class DraftHead(ABC):
    tapped_layers: tuple[int, ...] = ()  # whose inputs it reads; without any, the final output
    lm_head: LMHead
    vocabulary: torch.Tensor | None = None  # int64: the token id of each logit, if they differ

    def features(self, hidden: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        """`hidden` has the target's hidden states side by side."""
        return hidden

    @abstractmethod
    def cache_kv(self, previous: torch.Tensor, batch: ForwardBatch) -> tuple[QKV, Residual]:
        """`previous` are the features of the position before each token. It may change them."""

    @abstractmethod
    def finish(
        self, qkv: QKV, x: Residual, batch: ForwardBatch
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The LM head's input, and each token's features."""


class MtpNames(NamedTuple):
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str


class MtpHead(DraftHead):
    """Multi-token prediction: a layer like the model's own, with its embedding and LM head."""

    def __init__(
        self, build: Builder, names: MtpNames, layer: DecoderLayer, target: TargetModel
    ) -> None:
        self._embedding, self.lm_head = target.embedding, target.lm_head
        self._embedding_norm = RMSNorm(build.at(names.embedding_norm))
        self._hidden_norm = RMSNorm(build.at(names.hidden_norm))
        outputs = [(names.projection, build.hidden)]
        self._projection = Linear(build, outputs, build.hidden.times(2), is_sensitive=True)
        self._layer = layer
        self._final_norm = RMSNorm(build.at(names.final_norm), final=True)

    def cache_kv(self, previous: torch.Tensor, batch: ForwardBatch) -> tuple[QKV, Residual]:
        embedded = self._embedding_norm(Residual(self._embedding(batch.token_ids)))
        both = torch.cat([embedded, self._hidden_norm(Residual(previous))], 1)
        return self._layer.cache_kv(Residual(self._projection(both, batch)), batch)

    def finish(
        self, qkv: QKV, x: Residual, batch: ForwardBatch
    ) -> tuple[torch.Tensor, torch.Tensor]:
        normed = self._final_norm(self._layer.finish(qkv, x, batch))
        return normed, normed


class Eagle3Head(DraftHead):
    """A Llama layer whose attention reads the token's embedding and the features side by side."""

    ignorable_weights = ("t2d", r".*\.rotary_emb\.inv_freq")
    weight_renames = {"^model.": "^", "midlayer.": "layers.0."}

    def __init__(
        self,
        build: Builder,
        tapped_layers: tuple[int, ...],
        target: TargetModel,
        stored: Collection[str] | None,  # the checkpoint's tensors; None for dummy weights
    ) -> None:
        config = build.config
        assert isinstance(config, Eagle3Config)
        self._config, self.tapped_layers = config, tapped_layers
        build.parts.weights.claim("")
        self._embedding, self.lm_head = target.embedding, target.lm_head
        target_size = self._embedding.weight.shape[1]
        if "embed_tokens.weight" in (stored or ()) or target_size != config.hidden_size:
            self._embedding = Embedding(build.at("embed_tokens"))
        self._build_lm_head(build, stored)

        if tapped_layers:
            tapped = Axis.whole(target_size * len(tapped_layers))
            self._fc = Linear(build, [("fc", build.hidden)], tapped, is_sensitive=True)
            self._input_norm = None
            if config.norm_before_fc:
                self._input_norm = RMSNorm(build.at("input_norm"), size=tapped.size)
            self._part_norms = [
                RMSNorm(build.at(f"fc_norm.{index}"), size=target_size)
                for index in range(len(tapped_layers) * config.fc_norm)
            ]
        layer = build.layer("layers.0")
        self._embedding_norm = RMSNorm(layer.at("input_layernorm"))
        self._hidden_norm = RMSNorm(layer.at("hidden_norm"))
        self._attention = Attention(
            layer.at("self_attn"),
            config.rope,
            bias=config.attention_bias,
            qk_norm="each_head" if config.model_type == "qwen3" else None,
            inputs=build.hidden.times(2),
        )
        self._mlp_norm = RMSNorm(layer.at("post_attention_layernorm"))
        self._mlp = GatedMLP(layer.at("mlp"), config.intermediate_size, config.mlp_bias)
        self._final_norm = RMSNorm(build.at("norm"), final=True)

    def features(self, hidden: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        if not self.tapped_layers:
            return hidden
        if self._input_norm:
            hidden = self._input_norm(Residual(hidden))
        if norms := self._part_norms:
            parts = zip(norms, hidden.chunk(len(norms), 1), strict=True)
            hidden = torch.cat([norm(Residual(part.contiguous())) for norm, part in parts], 1)
        return self._fc(hidden, batch)

    def cache_kv(self, previous: torch.Tensor, batch: ForwardBatch) -> tuple[QKV, Residual]:
        embedded = self._embedding_norm(Residual(self._embedding(batch.token_ids)))
        normed = self._hidden_norm(Residual(previous))
        qkv = self._attention.cache_kv_of_normed(torch.cat([embedded, normed], 1), batch)
        return qkv, Residual(normed if self._config.norm_before_residual else previous)

    def finish(
        self, qkv: QKV, x: Residual, batch: ForwardBatch
    ) -> tuple[torch.Tensor, torch.Tensor]:
        update, x = self._mlp(x.add(self._attention.attend(qkv, batch)), self._mlp_norm, batch)
        normed = self._final_norm(x.add(update))  # which leaves the sum in the stream
        return normed, normed if self._config.norm_output else x.stream

    def _build_lm_head(self, build: Builder, stored: Collection[str] | None) -> None:
        config, weights = self._config, build.parts.weights
        size = config.draft_vocab_size or config.vocab_size
        if size != config.vocab_size or "d2t" in (stored or ()):
            self.vocabulary = torch.arange(size, device=build.tables.device)
            needed = Needed("d2t", ((size,),), ("I64", "I32"))
            weights.add_computed(ComputedSource([needed], 8 * size, self._load_vocabulary))
        if self.vocabulary is not None or stored is None or "lm_head.weight" in stored:
            reduced = replace(build, config=msgspec.structs.replace(config, vocab_size=size))
            self.lm_head = LMHead(reduced.at("lm_head"), self._embedding)

    def _load_vocabulary(self, stored: Mapping[str, StoredTensor] | None) -> None:
        """`d2t` holds how far each token id is above its logit's index."""
        assert self.vocabulary is not None
        ids = torch.arange(len(self.vocabulary)) + (stored["d2t"][...] if stored else 0)
        if ids.min() < 0 or ids.max() >= self._config.vocab_size or len(ids.unique()) < len(ids):
            raise StartError("the EAGLE-3 head's d2t must lead to distinct ids of the vocabulary")
        self.vocabulary.copy_(ids)
